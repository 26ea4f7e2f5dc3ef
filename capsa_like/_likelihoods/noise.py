"""The two scales that turn a loss into a negative log likelihood: a regression's noise, and a training loss's factor.

The noise variance σ² of an output is that at which its squared residuals r², divided by `total`, average 1. Shapes
(P, C) are for P positions with C outputs each.

An estimate that minimises any other Σ ℓ has the sandwich variance H⁻¹ B H⁻¹, with H = Σ ℓ″ and B = Σ ℓ′². The Laplace
variance of c·ℓ is (cH)⁻¹, so the two agree at c = H / B. For class weights w that is Σ w / Σ w², their effective sample
size. A loss with a kink has ℓ″ = 0. Its surrogate is the mean of ℓ″ over a window of residuals, which for a quantile is
the density of the residuals at 0 (Powell, 1991).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._errors import DataError, OptionError
from .._kernel.decomposition import Family
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.state import stored
from .likelihood import Likelihood
from .loss import Loss, OutputHessian, RankOneHessian

_MAX_ITERATIONS = 200
_MIN_NOISE_SHARE = 1e-4  # σ² is at least this share of the mean squared residual
_MIN_NOISE_SHARE_OF_DRAWS = 0.25  # the same floor where `epistemic` comes from draws, in `fit_noise`
_MIN_CURVED_SHARE = 0.25  # if a smaller share of the targets have ℓ″ > 0, the loss counts as having a kink
_MIN_SPREAD_SHARE = 0.1  # quantiles can cross, so a residual scale is at least this share of the median
_WINDOW_FACTOR = 8.0  # the window holds a share 8 (τ(1 − τ))^⅔ n^−⅓ of the residuals, of which a share τ is negative
# The curvature of c·ℓ is capped at the likelihood's times (1 + this × the share of missed targets). The cap must exceed
# the likelihood's, as a focal loss shrinks its logits, which then hold about four times the information.
_INFORMATION_PER_MISS = 100.0


def solve_noise(
    start: Tensor, misfit: Callable[[Tensor], Tensor], *, tolerance: float, min_share: float = _MIN_NOISE_SHARE
) -> Tensor:
    """Return the σ², (C,), at which `misfit(σ²)`, the mean of r² / total, is 1. It is at least `min_share · start`.

    A posterior depends on the noise and the noise on the posterior, so this iterates σ² ← σ² · misfit(σ²).
    """
    noise = start
    for _ in range(_MAX_ITERATIONS):
        previous = noise
        noise = (noise * misfit(noise)).maximum(min_share * start)
        if (noise / previous - 1).abs().max() < tolerance:
            break
    return noise


def fit_noise(squared: Tensor, epistemic: Tensor) -> Tensor:
    """Solve for σ², (C,), given r² and an `epistemic` that does not depend on σ², both (P, C).

    Draws can disagree by more than their mean misses its targets, as dropout's often do. That does not make the
    targets exact, so σ² keeps a good part of the mean squared residual.
    """

    def misfit(noise: Tensor) -> Tensor:
        return (squared / (noise + epistemic)).nanmean(0)

    return solve_noise(mse_per_output(squared), misfit, tolerance=1e-8, min_share=_MIN_NOISE_SHARE_OF_DRAWS)


def fit_extra_variance(squared: Tensor, total: Tensor) -> Tensor:
    """Return the m, (C,), at which r² / (total + m) averages 1. It is 0 where chance explains the excess."""
    too_narrow = (squared / total).nanmean(0) > max_chance_ratio(len(squared))
    if not too_narrow.any():
        return squared.new_zeros(squared.shape[1])

    def misfit(extra: Tensor) -> Tensor:
        return (squared / (total + extra)).nanmean(0).where(too_narrow, 1)

    return solve_noise(squared.nanmean(0).where(too_narrow, 1), misfit, tolerance=1e-6).where(too_narrow, 0)


def max_chance_ratio(count: int) -> float:
    """Return how high the mean of `count` squared standard normals can be by chance. An excess of 20% always passes."""
    return 1 + max(2.5 * (2 / count) ** 0.5, 0.2)


def squared_residuals(prediction: Tensor, targets: Tensor) -> Tensor:
    """Return r², (P, C), or NaN without a target. It is at least float32's rounding, so a perfect fit has noise too."""
    rounding = (1e-7 * targets.double().square().nanmean(0).nan_to_num().sqrt()).clamp(min=1e-15)
    return (prediction.double() - targets.double()).square().maximum(rounding.square())


def mse_per_output(squared: Tensor) -> Tensor:
    """Average `squared_residuals` over the positions that have a target, (P, C) -> (C,)."""
    return mse_from_sums(squared.nansum(0), (~squared.isnan()).sum(0))


def mse_from_sums(summed: Tensor, counts: Tensor) -> Tensor:
    """Return each output's mean squared residual from their sum and their number, all (C,)."""
    if not counts.all():
        raise DataError(
            f"Output {int(counts.argmin())} has no target in this data, so its noise cannot be estimated. "
            "Pass noise_std, or leave that output out with output_fn."
        )
    return summed / counts


@stored("tuning")
@dataclass(frozen=True)
class Tuning:
    """What `tune_loss` found for a training loss."""

    scale: list[float]  # c, for each output or for all
    density: list[float] | None  # for a loss with a kink, each output's surrogate ℓ″ at a residual scale of 1
    min_spread: float  # a floor under the likelihood's `residual_scale`
    local: bool  # whether c is divided by each position's residual scale: for a posterior, but not for a bootstrap
    refits: bool  # whether L-BFGS can minimise the loss. If not, a refit takes one Newton step


class TunedLoss(Loss):
    """c·ℓ, with the surrogate curvature where ℓ has a kink."""

    def __init__(self, loss: Loss, likelihood: Likelihood, tuning: Tuning):
        self._loss, self._likelihood, self._tuning = loss, likelihood, tuning

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return self.value_and_gradient(outputs, targets, noise)[0]

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        scale = self._scale(outputs)
        if scale.numel() > 1:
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
        return self._likelihood.residual_scale(outputs).clamp(min=self._tuning.min_spread)


def tune_loss(
    loss: Loss, likelihood: Likelihood, outputs: Tensor, targets: Tensor, *, rescale: bool, local: bool
) -> Tuning:
    """Find c = H / B, and the surrogate of a kink, from a sample of the training positions, (P, C) in float64.

    Without `rescale`, c is 1 unless the loss has a kink.
    """
    one = outputs.new_ones(())
    present = ~targets.isnan()
    categorical = likelihood.family is Family.CATEGORICAL

    def mean(values: Tensor) -> Tensor:  # of each output, or of all classes together
        means = (values * present).sum(0) / present.sum(0).clamp(min=1)
        return means.mean(0, keepdim=True) if categorical else means

    def sandwich_terms(objective: Loss) -> tuple[Tensor, Tensor]:  # ℓ″ at each position, and the mean of ℓ′²
        squares = objective.value_and_gradient(outputs, targets, one)[1].square()
        cost = outputs.shape[1] * min(outputs.shape[1], budgets.DENSE_LOSS_CLASSES)
        parts = chunks(len(outputs), cost=cost, device=outputs.device)
        diagonals = [objective.hessian(outputs[part], targets[part], one).diagonal() for part in parts]
        return torch.cat(diagonals), mean(squares).clamp(min=1e-300)

    curvature, squares = sandwich_terms(loss)
    spread = likelihood.residual_scale(outputs)
    min_spread = _MIN_SPREAD_SHARE * float(spread.median()) or 1.0
    has_kink = likelihood.in_target_units and bool((mean((curvature > 0).double()) < _MIN_CURVED_SHARE).any())
    if has_kink:
        spread = spread.clamp(min=min_spread)
        density = mean(_windowed_curvature(loss, outputs, targets, spread))
        curvature = density / (torch.ones_like(spread) if local else spread)
    if not ((mean(curvature) > 0) | ~present.any(0)).all():
        raise OptionError("loss has no positive curvature around the model's outputs, so it cannot be honoured.")
    scale = mean(curvature) / squares
    if likelihood.fits_noise:  # the loss will be divided by that noise
        scale = scale * mean(squared_residuals(outputs, targets).nan_to_num())
    elif not likelihood.in_target_units:
        # The likelihood has B = H unless the model overfits, which shrinks B. So its B / H corrects the loss's c. Where
        # no target is missed, B says nothing, so c·ℓ may have no more curvature than the likelihood.
        nll_curvature, nll_squares = sandwich_terms(likelihood)
        missed = likelihood.value_and_gradient(outputs, targets, one)[1].abs() > 0.5
        if categorical:
            missed = missed.any(1, keepdim=True).expand_as(missed)
        max_scale = (1 + _INFORMATION_PER_MISS * mean(missed.double())) * mean(nll_curvature) / mean(curvature)
        scale = (scale * (nll_squares / mean(nll_curvature)).clamp(max=1)).minimum(max_scale)
    scale = scale.where(scale > 0, 1) if rescale or has_kink else one[None]
    refits = not has_kink and (categorical or loss.is_elementwise(outputs[:2], targets[:2]))
    return Tuning(scale.tolist(), density.tolist() if has_kink else None, min_spread, local and has_kink, refits)


def _windowed_curvature(loss: Loss, outputs: Tensor, targets: Tensor, spread: Tensor) -> Tensor:
    """Return the central difference of ℓ′ over each output's window, per unit of `spread`, (P, C)."""
    widths = []
    for column in ((targets - outputs) / spread).T:
        residuals = column.new_ones(1) if column.isnan().all() else column[~column.isnan()]
        negative = float((residuals < 0).double().mean().clamp(0.01, 0.99))
        share = min(0.5, _WINDOW_FACTOR * (negative * (1 - negative)) ** (2 / 3) * len(residuals) ** (-1 / 3))
        width = residuals.abs().kthvalue(math.ceil(share * len(residuals))).values
        widths.append(width.maximum(1e-3 * residuals.abs().mean()).clamp(min=1e-12))
    width = torch.stack(widths)
    one = outputs.new_ones(())
    above, below = (loss.value_and_gradient(outputs + side * width * spread, targets, one)[1] for side in (1, -1))
    return (above - below) / (2 * width)
