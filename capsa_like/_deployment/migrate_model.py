"""Part of migrations.py."""

from typing import Any

from torch import Tensor


def model_record(marks: dict[str, Any] | None, fingerprint: Tensor | None, probe: dict[str, Tensor]) -> Any:
    """Return the record of the model."""
    return None
