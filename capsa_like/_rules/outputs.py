"""What the monitor reads of each class, label or regression output, and the events whose rates it watches."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._evaluation.labelled import has_real_targets, is_categorical
from .reading import Reading
from .text import TextReading
from .ties import rounding_reach

MOST_OUTPUTS = 1024  # beyond this, outputs whose numbers differ by a multiple of it are pooled
_BANDS = np.linspace([0.05, 0.35, 0.85], [0.15, 0.65, 0.95], 5)  # (levels, cuts): quantiles among which a cut lies


class Outputs(NamedTuple):
    """For n rows and C outputs."""

    predicted: np.ndarray | None
    """(n, C): whether the row predicts the class or the label anywhere. `None` in regression."""
    means: np.ndarray
    """(n, C): a class's share of the row's tokens or pixels, or the mean prediction."""

    def events(self, cuts: np.ndarray | None) -> np.ndarray:
        """(n, kinds × C): whether each output is predicted, and whether its mean is above each cut."""
        above = [] if cuts is None else [self.means > cut for cut in cuts]
        return np.concatenate(above if self.predicted is None else [self.predicted, *above], 1)


def output_axis(reading: Reading) -> int | None:
    """The axis of `prediction` that holds several outputs with fixed meanings, counted from the end, if any does."""
    if isinstance(reading, TextReading) or reading.likelihood.classes_vary:
        return None
    shape, axis = reading.layout.shape, reading.layout.axis
    if is_categorical(reading.out):
        return axis
    if len(shape) < 2:
        return None
    if axis is None:  # channels come first or last, and are fewer than the pixels or steps
        axis = 1 - len(shape) if shape[1] < shape[-1] and bool(reading.real.all()) else -1
    is_padded = not bool((reading.real == reading.real.narrow(axis, 0, 1)).all())
    return None if is_padded or (shape[axis] == 1 and has_real_targets(reading.out)) else axis


def outputs_of(reading: Reading, axis: int) -> Outputs:
    out = reading.out
    logits = _by_position(out.logits, axis)
    width = min(logits.shape[2], MOST_OUTPUTS)
    if is_categorical(out):
        real = (reading.real & out.total.isfinite()).reshape(logits.shape[:2]).to(logits.dtype)
        counts = logits.new_zeros(len(logits), width).scatter_add_(1, logits.argmax(2) % width, real)
        shares = counts / real.sum(1, keepdim=True).clamp(min=1)
        return Outputs((counts > 0).numpy(), shares.numpy())
    real = _by_position(reading.real, axis)
    means = _pooled(_by_position(out.prediction, axis).where(real, 0)) / _pooled(real).clamp(min=1)
    return Outputs(None if has_real_targets(out) else (_pooled((logits > 0) & real) > 0).numpy(), means.numpy())


def mean_logits(reading: Reading, axis: int) -> np.ndarray:
    """(n, C): each output's mean over the row's real tokens or pixels."""
    logits = _by_position(reading.out.logits, axis)
    real = reading.real.unsqueeze(axis).expand_as(reading.out.logits) if is_categorical(reading.out) else reading.real
    used = _by_position(real, axis) & logits.isfinite()
    return (_pooled(logits.where(used, 0)) / _pooled(used).clamp(min=1)).numpy()


def cuts_of(means: np.ndarray) -> np.ndarray:
    """(3, C): a low, a middle and a high cut for each output, each in a gap so that no tied value is near it."""
    quantiles, spread = np.quantile(means, _BANDS, axis=0, method="nearest"), means.std(0)
    gaps = np.diff(quantiles, axis=0)
    low, gap = np.take_along_axis(quantiles, gaps.argmax(0)[None], 0)[0], gaps.max(0)
    is_tied = gap <= 0.01 * spread + 1e-5 * np.abs(low)
    return low + np.where(is_tied, rounding_reach(low, spread), gap / 2)


def _by_position(values: Tensor, axis: int) -> Tensor:
    """(n, positions, outputs)"""
    values = values.movedim(axis, -1)
    return values.reshape(len(values), math.prod(values.shape[1:-1]), values.shape[-1])


def _pooled(values: Tensor) -> Tensor:
    """(n, positions, outputs) -> sums (n, C)"""
    sums = values.sum(1, dtype=torch.float64)
    if sums.shape[1] <= MOST_OUTPUTS:
        return sums
    columns = torch.arange(sums.shape[1], device="cpu") % MOST_OUTPUTS
    return sums.new_zeros(len(sums), MOST_OUTPUTS).index_add_(1, columns, sums)
