"""Make a training loss serve as a negative log likelihood: give it the right scale, and curvature if it has none.

An estimate that minimises Σ ℓ has the sandwich variance H⁻¹ B H⁻¹, with H = Σ ℓ″ and B = Σ ℓ′². The Laplace variance
of c·ℓ is (cH)⁻¹, so the two agree at c = H / B. For class weights w that is Σ w / Σ w², their effective sample size.
A loss with a kink has ℓ″ = 0. Its surrogate is the mean of ℓ″ over a window of residuals, which for a quantile is the
density of the residuals at 0 (Powell, 1991).

Regression noise: the variance per output at which squared residuals, divided by `total`, average 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._errors import DataError, OptionError
from .._kernel.decomposition import Family
from .._runtime import budgets, registry
from .._runtime.budgets import chunks
from .likelihood import Likelihood
from .loss import Loss, OutputHessian, RankOneHessian

_SMALLEST_SHARE = 1e-4  # of the mean squared residual
_MOST_STEPS = 200
_LEAST_NOISE = 0.25


def squared_residuals(prediction: Tensor, targets: Tensor) -> Tensor:
    """(P, C), no smaller than float32 rounding, so that a perfect fit still has some noise. NaN without a target."""
    rounding = (1e-7 * targets.double().square().nanmean(0).nan_to_num().sqrt()).clamp(min=1e-15)
    return (prediction.double() - targets.double()).square().maximum(rounding.square())


def mse_from_sums(summed: Tensor, counts: Tensor) -> Tensor:
    """Each output's mean squared residual, from their sum and their number, (C,)."""
    if not counts.all():
        raise DataError(
            f"Output {int(counts.argmin())} has no target in this data, so its noise cannot be estimated. "
            "Pass noise_std, or leave that output out with output_fn."
        )
    return summed / counts


def mse_per_output(squared: Tensor) -> Tensor:
    """The same, from `squared_residuals`."""
    return mse_from_sums(squared.nansum(0), (~squared.isnan()).sum(0))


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
        mse_per_output(squared),
        lambda noise: (squared / (noise + epistemic)).nanmean(0),
        tolerance=1e-8,
        least=_LEAST_NOISE,
    )


def fit_extra_variance(squared: Tensor, total: Tensor) -> Tensor:
    """The m, (C,), at which r² / (total + m) averages 1. It is 0 where chance explains the excess."""
    too_narrow = (squared / total).nanmean(0) > max_chance_ratio(len(squared))
    if not too_narrow.any():
        return squared.new_zeros(squared.shape[1])
    start = squared.nanmean(0).where(too_narrow, 1)
    misfit = solve_noise(
        start, lambda extra: (squared / (total + extra)).nanmean(0).where(too_narrow, 1), tolerance=1e-6
    )
    return misfit.where(too_narrow, 0)


def max_chance_ratio(count: int) -> float:
    """How far the mean of so many squared standard normals can exceed 1 by chance, or without mattering."""
    return 1 + max(2.5 * (2 / count) ** 0.5, 0.2)


_FEWEST_CURVED = 0.25  # of the targets. With fewer, those few would decide the whole Hessian
_WINDOW = 8.0  # it holds a share 8 (τ(1 − τ))^⅔ n^−⅓ of the residuals, of which a share τ is negative
_TRUST = 100.0  # times the share of missed targets. Focal logits are shrunk, and hold about four times the information
_NARROWEST = 0.1  # of the median spread, since quantiles can cross


@registry.stored_as("scale", "density", "least_spread", "local", "refits")
@dataclass(frozen=True)
class Tuning:
    scale: list[float]
    """c, for each output or for all."""
    density: list[float] | None
    """The surrogate curvature of each output, where the likelihood's `spread` is 1."""
    least_spread: float
    local: bool
    """Whether c is divided by each position's spread. A posterior needs that, and a bootstrap has its sandwich."""
    refits: bool
    """Whether a refit can minimise the loss. If not, it takes one Newton step."""


class TunedLoss(Loss):
    def __init__(self, loss: Loss, likelihood: Likelihood, tuning: Tuning):
        self._loss, self._likelihood, self._tuning = loss, likelihood, tuning

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return self.value_and_gradient(outputs, targets, noise)[0]

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        if (scale := self._scale(outputs)).numel() > 1:
            return self._loss.value_and_gradient(outputs, targets, noise / scale)
        value, gradient = self._loss.value_and_gradient(outputs, targets, noise)
        return scale.squeeze() * value, scale * gradient

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> OutputHessian:
        if self._tuning.density is None:
            return self._loss.hessian(outputs, targets, noise).scaled(self._scale(outputs).sqrt())
        curvature = outputs.new_tensor(self._tuning.density) / self._spread(outputs)
        return RankOneHessian.of_diagonal(self._scale(outputs) * curvature / noise)

    def _scale(self, outputs: Tensor) -> Tensor:
        scale = outputs.new_tensor(self._tuning.scale)
        return scale / self._spread(outputs) if self._tuning.local else scale

    def _spread(self, outputs: Tensor) -> Tensor:
        return self._likelihood.spread(outputs).clamp(min=self._tuning.least_spread)


def tune_loss(
    loss: Loss, likelihood: Likelihood, outputs: Tensor, targets: Tensor, *, rescale: bool, local: bool
) -> Tuning:
    """From a sample of the training positions, (P, C) in float64. Without `rescale`, only a kink is given a scale."""
    one, present, classes = outputs.new_ones(()), ~targets.isnan(), likelihood.family is Family.CATEGORICAL

    def mean(values: Tensor) -> Tensor:
        """Of each output, or of all classes."""
        means = (values * present).sum(0) / present.sum(0).clamp(min=1)
        return means.mean(0, keepdim=True) if classes else means

    def moments(own: Loss) -> tuple[Tensor, Tensor]:
        squares = own.value_and_gradient(outputs, targets, one)[1].square()
        parts = chunks(len(outputs), cost=outputs.shape[1] * min(outputs.shape[1], budgets.DENSE_LOSS_CLASSES))
        return torch.cat([own.hessian(outputs[part], targets[part], one).diagonal() for part in parts]), mean(
            squares
        ).clamp(min=1e-300)

    (curvature, squares), spread, density = moments(loss), likelihood.spread(outputs), None
    least = _NARROWEST * float(spread.median()) or 1.0
    if likelihood.in_target_units and (mean((curvature > 0).double()) < _FEWEST_CURVED).any():
        spread = spread.clamp(min=least)
        density = mean(_windowed(loss, outputs, targets, spread))
        curvature = density / (torch.ones_like(spread) if local else spread)
    if not ((mean(curvature) > 0) | ~present.any(0)).all():
        raise OptionError("loss has no positive curvature around the model's outputs, so it cannot be honoured.")
    scale = mean(curvature) / squares
    if likelihood.fits_noise:  # which it will be divided by
        scale = scale * mean(squared_residuals(outputs, targets).nan_to_num())
    elif not likelihood.in_target_units:
        # Overfitting shrinks B, as it shrinks the likelihood's own against its H. And where no target is missed, B
        # says nothing, so the loss may claim no more information than the likelihood.
        plain, plain_squares = moments(likelihood)
        missed = likelihood.value_and_gradient(outputs, targets, one)[1].abs() > 0.5
        missed = missed.any(1, keepdim=True).expand_as(missed) if classes else missed
        most = (1 + _TRUST * mean(missed.double())) * mean(plain) / mean(curvature)
        scale = (scale * (plain_squares / mean(plain)).clamp(max=1)).minimum(most)
    scale = scale.where(scale > 0, 1) if rescale or density is not None else one[None]
    refits = density is None and (classes or loss.is_elementwise(outputs[:2], targets[:2]))
    surrogate = None if density is None else density.tolist()
    return Tuning(scale.tolist(), surrogate, least, local and density is not None, refits)


def _windowed(loss: Loss, outputs: Tensor, targets: Tensor, spread: Tensor) -> Tensor:
    """The central difference of the gradient, per unit of spread."""
    widths = []
    for column in ((targets - outputs) / spread).T:
        residuals = column[~column.isnan()] if not column.isnan().all() else column.new_ones(1)
        below = float((residuals < 0).double().mean().clamp(0.01, 0.99))
        share = min(0.5, _WINDOW * (below * (1 - below)) ** (2 / 3) * len(residuals) ** (-1 / 3))
        width = residuals.abs().kthvalue(math.ceil(share * len(residuals))).values
        widths.append(width.maximum(1e-3 * residuals.abs().mean()).clamp(min=1e-12))
    width, one = torch.stack(widths), outputs.new_ones(())
    above, under = (loss.value_and_gradient(outputs + side * width * spread, targets, one)[1] for side in (1, -1))
    return (above - under) / (2 * width)


mean_squared = mse_from_sums  # RENAMED
mean_of = mse_per_output  # RENAMED
fit_misfit = fit_extra_variance  # RENAMED
chance_ratio = max_chance_ratio  # RENAMED
tuning_of = tune_loss  # RENAMED
