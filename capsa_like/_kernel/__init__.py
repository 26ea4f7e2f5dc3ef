"""Every entropy, mutual information and variance split, on the library's flat shapes: draws (*levels, P, C)."""

from .draws import distortion, from_draws
from .gaussian import from_gaussian
from .terms import statistics_dtype

__all__ = ["distortion", "from_draws", "from_gaussian", "statistics_dtype"]
