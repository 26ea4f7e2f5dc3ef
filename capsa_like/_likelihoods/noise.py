"""Regression noise: the variance per output at which squared residuals, divided by `total`, average 1."""

from collections.abc import Callable

from torch import Tensor

from .._errors import DataError

_SMALLEST_SHARE = 1e-4  # of the mean squared residual
_MOST_STEPS = 200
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


def solve_noise(
    start: Tensor, misfit: Callable[[Tensor], Tensor], *, tolerance: float, least: float = _SMALLEST_SHARE
) -> Tensor:
    """The σ², (C,), at which `misfit`, the mean of r² / total, is 1. It keeps `least` of `start`, the mean of r².

    A posterior depends on the noise and the noise on the posterior, so this iterates σ² ← σ² · misfit(σ²).
    """
    noise = start
    for _ in range(_MOST_STEPS):
        noise, previous = (noise * misfit(noise)).maximum(least * start), noise
        if (noise / previous - 1).abs().max() < tolerance:
            break
    return noise


def fit_noise(squared: Tensor, epistemic: Tensor) -> Tensor:
    """`solve_noise` for an `epistemic` that does not depend on it.

    Draws can disagree by more than their mean misses its targets, as dropout's often do. That does not make the
    targets exact, so σ² keeps `_LEAST_NOISE` of the mean squared residual.
    """
    return solve_noise(
        mean_of(squared), lambda noise: (squared / (noise + epistemic)).nanmean(0), tolerance=1e-8, least=_LEAST_NOISE
    )


def fit_misfit(squared: Tensor, total: Tensor) -> Tensor:
    """The m, (C,), at which r² / (total + m) averages 1. It is 0 where chance explains the excess."""
    too_narrow = (squared / total).nanmean(0) > chance_ratio(len(squared))
    if not too_narrow.any():
        return squared.new_zeros(squared.shape[1])
    start = squared.nanmean(0).where(too_narrow, 1)
    misfit = solve_noise(
        start, lambda extra: (squared / (total + extra)).nanmean(0).where(too_narrow, 1), tolerance=1e-6
    )
    return misfit.where(too_narrow, 0)


def chance_ratio(count: int) -> float:
    """How far the mean of so many squared standard normals can exceed 1 by chance, or without mattering."""
    return 1 + max(2.5 * (2 / count) ** 0.5, 0.2)
