"""What your own method or your own kind of target is built on. `capsa_like.testing` checks the result."""

from typing import Any

import torch

from ._core.method import Needs
from ._kernel.output import UncertaintyOutput
from ._likelihoods.likelihood import Likelihood
from ._runtime import registry
from ._sampling.custom import TrainingBatch
from ._wrappers.sampling import SamplingWrapper

__all__ = ["Likelihood", "Needs", "SamplingWrapper", "TrainingBatch"]


@registry.makes_blanks
def blank(name: str) -> Any:
    """An empty instance of one of the library's classes. Pickles name this function, so that the classes can move."""
    kind = registry.lookup("class", name)
    return kind.__new__(kind)


# A result holds only tensors and plain values, so `torch.load` may open one under `weights_only`.
torch.serialization.add_safe_globals([blank, (UncertaintyOutput, "capsa_like.UncertaintyOutput")])
