"""Real targets with Gaussian noise around the outputs, and the robust losses that such a model may be trained with."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError, check_positive, warn
from .criteria import Meaning, criterion
from .hessians import RankOneHessian
from .likelihood import Likelihood
from .loss import Loss
from .misreadings import require_plain_regression, require_variance_reading

VARIANCES: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "variance": (lambda second: second.masked_fill(second < 0, math.nan), lambda variance: variance),
    "log": (torch.exp, torch.log),
    "std": (lambda second: second.masked_fill(second < 0, math.nan).square(), torch.sqrt),
}
"""For each meaning of a model's second output: the variance that it stands for, and the way back."""


class Gaussian(Likelihood, abstract=True):
    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return self.value_and_gradient(outputs, targets, noise)[0]

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Less the constant ½ log 2π."""
        missing = targets.isnan()
        residuals = (outputs - targets).masked_fill(missing, 0)
        gradient = residuals / noise
        return (gradient * residuals + noise.log() * ~missing).sum(-1) / 2, gradient

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> RankOneHessian:
        return RankOneHessian.of_diagonal(noise.reciprocal().expand_as(outputs))

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        squared, spread = (outputs - targets).square(), (targets - targets.nanmean(0)).square().nanmean(0)
        if guessed:
            require_plain_regression(outputs, targets)
        if guessed and variance is not None:
            require_variance_reading(squared, variance, as_variance=True)
        if ((squared.nanmean(0) > 10 * spread) & (spread > 1e-9 * targets.square().nanmean(0))).any():
            warn(
                f"The model's squared error is {(squared.nanmean(0) / spread).max():.3g} times the targets' "
                "variance, so the two may be on different scales. Pass the targets as the model was trained on them, "
                "and check task."
            )
        elif guessed and variance is not None:
            ratios = (squared / variance).nanmean(0)
            if (ratios.log().abs() > math.log(5)).any():
                raise DataError(
                    f"Squared residuals average {ratios.mean():.3g} times the model's second output, where a variance "
                    'would give 1. Say what it is with variance="log" or "std", or pass task="regression" to leave it '
                    'out, or task="heteroscedastic" to take it as the variance that it is.'
                )


class Regression(Gaussian):
    fits_noise = True
    summed_criterion = nn.MSELoss


class Heteroscedastic(Gaussian):
    predicts_noise = True


def log_likelihood(
    likelihood: Likelihood, summed: Tensor, counts: Tensor, noise: Tensor, *, of_residuals: bool
) -> float:
    """With its constant. Each output has `counts` targets. `summed` is their loss, or its squared residuals, (C,)."""
    loss = (summed / noise + counts * noise.log()).sum() / 2 if of_residuals else summed
    return -float(loss) - isinstance(likelihood, Gaussian) * float(counts.sum()) * math.log(2 * math.pi) / 2


class Huber(Loss):
    """½r² up to |r| = δ, and linear beyond. Its Hessian is 1 or 0."""

    scale_is_arbitrary = True

    def __init__(self, delta: float, gain: float = 1.0):
        self._delta, self._gain = delta, gain

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        size = (outputs - targets).abs()
        return self._gain * torch.where(
            size <= self._delta, (outputs - targets).square() / 2, self._delta * (size - self._delta / 2)
        )


class Absolute(Loss):
    smooth = False

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).abs()


@criterion(nn.MSELoss, F.mse_loss)
def _squared() -> Meaning:
    return Meaning(Regression())


@criterion(nn.L1Loss, F.l1_loss)
def _absolute() -> Meaning:
    return Meaning(Regression(), Absolute())


@criterion(nn.HuberLoss, F.huber_loss, "delta")
def _huber(delta: float) -> Meaning:
    return Meaning(Regression(), Huber(check_positive("The loss's delta", delta)))


@criterion(nn.SmoothL1Loss, F.smooth_l1_loss, "beta")
def _smooth_absolute(beta: float) -> Meaning:
    return Meaning(Regression(), Huber(check_positive("The loss's beta", beta), 1 / beta) if beta else Absolute())


@criterion(nn.GaussianNLLLoss, F.gaussian_nll_loss, "eps")
def _gaussian(eps: float) -> Meaning:
    return Meaning(Heteroscedastic(), least_variance=eps)
