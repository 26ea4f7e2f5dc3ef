"""Tell probabilities from logits by their values."""

import torch
from torch import Tensor

from .._kernel.terms import Family

ROWS_TO_TELL = 32


def are_fractions(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1 + _rounding(values))).all())


def are_distributions(values: Tensor) -> bool:
    return are_fractions(values) and bool(((values.double().sum(-1) - 1).abs() <= _rounding(values)).all())


def look_like_probabilities(values: Tensor, family: Family) -> bool:
    """Whether there are enough of these supposed logits, (..., C), to tell that they are probabilities."""
    if family is Family.CATEGORICAL:
        return values[..., 0].numel() >= 4 and are_distributions(values) and bool(values.min() < values.max())
    return values.numel() >= ROWS_TO_TELL and are_fractions(values) and bool(values.min() < 0.1 < 0.9 < values.max())


def _rounding(values: Tensor) -> float:
    return max(1e-4, 4 * torch.finfo(values.dtype).eps)
