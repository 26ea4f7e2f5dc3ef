"""Part of migrations.py."""

from typing import Any

from torch import Tensor

from .._autodiff.last_layer import LastLayerSpec
from .._core.fit import Fit


def sampling_state(
    tensors: dict[str, Tensor], facts: dict[str, Any], last_layer: LastLayerSpec | None, parts: tuple[Fit, ...]
) -> Any:
    """Return the state of a bootstrap, an ensemble or a user's method, or None if these are not one's."""
    return None
