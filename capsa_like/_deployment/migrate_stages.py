"""Part of migrations.py."""

from typing import Any

from torch import Tensor

from .._core.fit import Fit


def stage_states(
    tensors: dict[str, dict[str, Tensor]], facts: dict[str, Any], noise_scale: Tensor | None, fit: Fit
) -> list[Any]:
    """Return the states of the stages. The tensors and facts are by stage."""
    return []
