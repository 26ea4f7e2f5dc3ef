"""Regression noise: the variance per output at which squared residuals, divided by `total`, average 1."""

import warnings

import torch
from torch import Tensor

from ._errors import CapsaWarning, DataError

SMALLEST_SHARE = 1e-4  # of the mean squared residual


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
    """Solves mean(r² / (σ² + epistemic)) = 1 for σ², (C,), by bisection on its log."""
    high = mean_of(squared)
    low = SMALLEST_SHARE * high
    if ((squared / (low + epistemic)).nanmean(0) < 1).any():
        warnings.warn(
            "The draws disagree by more than the predictions miss their targets, so the noise is set near 0 and "
            "is not to be trusted. Pass validation data, or noise_std if you know it; with dropout, lower its rate.",
            CapsaWarning,
            stacklevel=2,
        )
    for _ in range(40):
        middle = (low * high).sqrt()
        too_low = (squared / (middle + epistemic)).nanmean(0) > 1
        low, high = torch.where(too_low, middle, low), torch.where(too_low, high, middle)
    return high
