"""Real targets with Gaussian noise, and the robust losses that such a model may be trained with.

Regression is what remains when no other task fits, so a mistake easily passes for one. The checks at the end refuse
an inferred regression if another common reading of the outputs fits the targets far better. Shapes (P, C) are
for P positions with C outputs each, and r is a residual.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError, check_positive, warn
from .._kernel.distributions import ShapedNormal
from .._kernel.output import UncertaintyOutput
from .criteria import LossSpec, criterion
from .likelihood import Likelihood
from .loss import Loss, RankOneHessian

MIN_CHECKED_TARGETS = 30
_MAX_CHECKED_OUTPUTS = 64

VARIANCE_FORMS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "variance": (lambda second: second.masked_fill(second < 0, math.nan), lambda variance: variance),
    "log": (torch.exp, torch.log),
    "std": (lambda second: second.masked_fill(second < 0, math.nan).square(), torch.sqrt),
}
"""For each value of the option `variance`: how to turn a model's second output into a variance, and back."""

# What else a second output could be, commonest first: the option to suggest, and the variance that it then gives.
_SECOND_OUTPUTS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "a log variance": ('variance="log"', torch.exp),
    "a log standard deviation": ("output_fn=lambda out: (out[0], (2 * out[1]).exp())", lambda s: (2 * s).exp()),
    "a standard deviation": ('variance="std"', lambda second: second.clamp(min=0).square()),
    "a variance before its softplus": ("output_fn=lambda out: (out[0], F.softplus(out[1]))", F.softplus),
    "a standard deviation before its softplus": (
        "output_fn=lambda out: (out[0], F.softplus(out[1]) ** 2)",
        lambda second: F.softplus(second) ** 2,
    ),
}


class Gaussian(Likelihood, abstract=True):
    """y ~ N(z, σ²), where z is the output and σ² is `noise`."""

    has_distribution = has_residual_shape = True

    def distribution(self, out: UncertaintyOutput) -> ShapedNormal:
        dtype = torch.promote_types(out.prediction.dtype, torch.float32)
        return ShapedNormal.of(out.prediction.to(dtype), out.total.to(dtype), out.residual_shape)

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return self.value_and_gradient(outputs, targets, noise)[0]

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return ½ (r²/σ² + log σ²), which lacks the constant ½ log 2π, and its gradient r/σ²."""
        missing = targets.isnan()
        residuals = (outputs - targets).masked_fill(missing, 0)
        gradient = residuals / noise
        return (gradient * residuals + noise.log() * ~missing).sum(-1) / 2, gradient

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> RankOneHessian:
        return RankOneHessian.of_diagonal(noise.reciprocal().expand_as(outputs))

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        squared = (outputs - targets).square()
        target_variance = (targets - targets.nanmean(0)).square().nanmean(0)
        mse = squared.nanmean(0)
        if guessed:
            _check_target_scale(outputs, targets)
        if guessed and variance is not None:
            check_second_output(squared, variance, as_variance=True)
        if ((mse > 10 * target_variance) & (target_variance > 1e-9 * targets.square().nanmean(0))).any():
            warn(
                f"The model's squared error is {(mse / target_variance).max():.3g} times the targets' "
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
    """A Gaussian with one noise variance for each output, which `fit` finds."""

    fits_noise = True
    summed_criterion = nn.MSELoss


class Heteroscedastic(Gaussian):
    """A Gaussian whose noise variance the model predicts, as its second output."""

    predicts_noise = True


def log_likelihood(
    likelihood: Likelihood, summed: Tensor, counts: Tensor, noise: Tensor, *, of_residuals: bool
) -> float:
    """Return log p(D | θ) with its constant, for `counts` (C,) targets of each output.

    `summed` is their total loss or, with `of_residuals`, each output's sum of squared residuals, (C,).
    """
    loss = float((summed / noise + counts * noise.log()).sum() / 2 if of_residuals else summed)
    if isinstance(likelihood, Gaussian):
        loss += float(counts.sum()) * math.log(2 * math.pi) / 2
    return -loss


class Huber(Loss):
    """½r² up to |r| = δ, and linear beyond. Its Hessian is 1 or 0."""

    scale_is_arbitrary = True

    def __init__(self, delta: float, gain: float = 1.0):
        self._delta, self._gain = delta, gain

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        residuals = outputs - targets
        size, delta = residuals.abs(), self._delta
        return self._gain * torch.where(size <= delta, residuals.square() / 2, delta * (size - delta / 2))


class Absolute(Loss):
    smooth = False

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).abs()


@criterion(nn.MSELoss, F.mse_loss)
def _squared() -> LossSpec:
    return LossSpec(Regression())


@criterion(nn.L1Loss, F.l1_loss)
def _absolute() -> LossSpec:
    return LossSpec(Regression(), Absolute())


@criterion(nn.HuberLoss, F.huber_loss, "delta")
def _huber(delta: float) -> LossSpec:
    return LossSpec(Regression(), Huber(check_positive("The loss's delta", delta)))


@criterion(nn.SmoothL1Loss, F.smooth_l1_loss, "beta")
def _smooth_absolute(beta: float) -> LossSpec:
    return LossSpec(Regression(), Huber(check_positive("The loss's beta", beta), 1 / beta) if beta else Absolute())


@criterion(nn.GaussianNLLLoss, F.gaussian_nll_loss, "eps")
def _gaussian(eps: float) -> LossSpec:
    return LossSpec(Heteroscedastic(), min_variance=eps)


def check_second_output(squared: Tensor, second: Tensor, *, as_variance: bool) -> None:
    """Raise if the model's second output explains the squared residuals, both (P, C), better in another form.

    The baseline is that output itself if `as_variance`, and otherwise a constant noise.
    """
    present = ~squared.isnan()
    if present.sum() < MIN_CHECKED_TARGETS:
        return

    def nll(variance: Tensor) -> Tensor:
        return (squared / variance + variance.log())[present] / 2

    losses = {
        form: float(nll(to_variance(second)).mean().nan_to_num(math.inf))
        for form, (_, to_variance) in _SECOND_OUTPUTS.items()
    }
    form = next(form for form in losses if losses[form] <= min(losses.values()) + 0.05)  # the commonest near the best
    option, to_variance = _SECOND_OUTPUTS[form]
    variance = to_variance(second)
    gain = nll(second if as_variance else squared.nanmean(0).expand_as(second)) - nll(variance)
    standard_error = float(gain.std()) / len(gain) ** 0.5
    # A log variance that is the same everywhere gains nothing over a constant, but its size gives it away.
    min_gain = max(0.01, 2 * standard_error) if as_variance else -0.02 - 2 * standard_error
    if 0.5 < float((squared / variance).nanmean()) < 2 and gain.mean() > min_gain:
        raise DataError(
            f"The model's second output fits its residuals as {form}. Pass {option}. "
            + ('If it is one already, pass task="heteroscedastic".' if as_variance else 'Or pass task="regression".')
        )


def _check_target_scale(outputs: Tensor, targets: Tensor) -> None:
    """Raise if an output z fits its targets y far better after a transform. Each detector returns advice, or `None`."""
    for z, y in zip(outputs.T[:_MAX_CHECKED_OUTPUTS].double(), targets.T.double(), strict=False):
        present = ~y.isnan()
        if present.sum() < MIN_CHECKED_TARGETS:
            continue
        for detect in (_labels_with_gaps, _scaled_labels, _log_link, _other_units):
            if advice := detect(z[present], y[present]):
                raise DataError(
                    f'{advice} If the outputs do predict these targets as they are, pass task="regression".'
                )


def _labels_with_gaps(z: Tensor, y: Tensor) -> str | None:
    """Detect logits of 0/1 labels, among which a third value marks the missing ones."""
    labelled = (y == 0) | (y == 1)
    if len(gaps := y[~labelled].unique()) != 1 or not _fits_better(z[labelled].sigmoid(), z[labelled], y[labelled]):
        return None
    return (
        f"The targets are 0, 1 and {gaps[0]:g}, and the outputs fit the first two as logits. If {gaps[0]:g} marks a "
        f"missing label, pass ignore_index={gaps[0]:g}, or set it to NaN."
    )


def _scaled_labels(z: Tensor, y: Tensor) -> str | None:
    """Detect logits of labels that run over another range than 0 to 1."""
    low, high = float(y.min()), float(y.max())
    mostly_two_values = ((y == low) | (y == high)).double().mean() >= 0.8
    scales = [(low, high)] if mostly_two_values else []
    scales += [(0, top) for top in (1, 100, 255) if low >= 0 and top / 4 < high <= top]
    for low, high in scales:
        if _fits_better(low + (high - low) * z.sigmoid(), z, y):
            return (
                f"The outputs fit the targets as logits of labels from {low:g} to {high:g}. Rescale the labels to run "
                'from 0 to 1, and pass task="binary", or task="multilabel" for several outputs.'
            )
    return None


def _log_link(z: Tensor, y: Tensor) -> str | None:
    """Detect outputs that are the logarithms of the targets."""
    if y.min() < 0:
        return None
    share = 0.75 if y.equal(y.round()) else 0.5  # a rate near 1 is no further from its log than from its counts
    inverse = torch.exp if F.mse_loss(z.exp(), y) <= F.mse_loss(z.expm1(), y) else torch.expm1
    if not _fits_better(inverse(z), z, y, share):
        return None
    return (
        "The outputs fit the targets as their logarithms, such as the log rates of Poisson counts. "
        f'For those pass task="count". Otherwise pass output_fn=torch.{inverse.__name__}, or the targets\' logarithms '
        "if the model was trained on those."
    )


def _other_units(z: Tensor, y: Tensor) -> str | None:
    """Detect outputs that correlate with the targets, and yet do worse than a constant.

    An untrained model can correlate with its targets by chance, so the scales must be far apart, or the outputs must
    match the standardised or min-max scaled targets.
    """
    explained = float(torch.corrcoef(torch.stack([z, y]))[0, 1].clamp(min=0)) ** 2  # R² of the best rising line
    slope, error = explained**0.5 * float(y.std() / z.std()), float(F.mse_loss(z, y) / y.var())
    fitted = y.mean() + slope * (z - z.mean())
    scalers = ((fitted - y.mean()) / y.std(), (fitted - y.min()) / (y.max() - y.min()))
    scaled = any((z - rescaled).square().mean() < rescaled.var() / 10 for rescaled in scalers)
    if not (explained > 0.5 and error > 0.5 and (scaled or error > 10 or (slope > 30 and explained > 0.8))):
        return None
    return (
        f"The targets are close to {slope:.3g} × the outputs {y.mean() - slope * z.mean():+.3g}, so the two are in "
        "different units. Pass the targets as the model was trained on them, or convert the outputs with output_fn."
    )


def _fits_better(other: Tensor, z: Tensor, y: Tensor, share: float = 0.5) -> bool:
    """Whether `other` has less than `share` of the outputs' squared error, and beats a constant too.

    The constant matters because an untrained model can come close to one.
    """
    return bool(F.mse_loss(other, y) < min(share * F.mse_loss(z, y), y.var(correction=0)))
