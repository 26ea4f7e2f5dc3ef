"""Regression noise: the variance per output at which squared residuals, divided by `total`, average 1."""

import torch
from torch import Tensor

from ._errors import DataError

SMALLEST_SHARE = 1e-4  # of the mean squared residual
_LEAST_NOISE = 0.25


def squared_residuals(prediction: Tensor, targets: Tensor) -> Tensor:
    """(P, C), no smaller than float32 rounding, so that a perfect fit still has some noise. NaN without a target."""
    rounding = (1e-7 * targets.double().square().nanmean(0).nan_to_num().sqrt()).clamp(min=1e-15)
    return (prediction.double() - targets.double()).square().maximum(rounding.square())


def mean_squared(summed: Tensor, counts: Tensor) -> Tensor:
    """Each output's mean squared residual, from their sum and their number, (C,)."""
    if not counts.all():
        raise DataError(
            f"Output {int(counts.argmin())} has no target in this data, so its noise cannot be estimated. "
            "Pass noise_std, or leave that output out with output_fn."
        )
    return summed / counts


def mean_of(squared: Tensor) -> Tensor:
    """The same, from `squared_residuals`."""
    return mean_squared(squared.nansum(0), (~squared.isnan()).sum(0))


def fit_noise(squared: Tensor, epistemic: Tensor) -> Tensor:
    """Solves mean(r² / (σ² + epistemic)) = 1 for σ², (C,), by bisection on its log.

    Draws can disagree by more than their mean misses its targets, as dropout's often do. That does not make the
    targets exact, so σ² keeps `_LEAST_NOISE` of the mean squared residual.
    """
    high = mean_of(squared)
    low = _LEAST_NOISE * high
    for _ in range(40):
        middle = (low * high).sqrt()
        too_low = (squared / (middle + epistemic)).nanmean(0) > 1
        low, high = torch.where(too_low, middle, low), torch.where(too_low, high, middle)
    return high
