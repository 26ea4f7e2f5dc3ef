"""Part of migrations.py."""

from typing import Any

from torch import Tensor

from .._autodiff.last_layer import LastLayerSpec


def laplace_state(tensors: dict[str, Tensor], facts: dict[str, Any], last_layer: LastLayerSpec | None) -> Any:
    """Return the state of a Laplace fit, or None if these are not one's."""
    return None
