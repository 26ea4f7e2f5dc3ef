"""One class out of C. The outputs are logits, and a target is a distribution over the classes."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError, ModelError, OptionError, warn
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput
from .._kernel.terms import LOG_ZERO, Family
from .._runtime.chunks import chunks
from .criteria import Meaning, criterion
from .hessians import RankOneHessian
from .labels import Labels, OutputWeights, brier
from .likelihood import IGNORED, Likelihood
from .loss import Loss
from .probabilities import are_distributions
from .tokens import bounds_of


class Categorical(Labels):
    name = "classification"
    family = Family.CATEGORICAL
    couples_outputs = True
    activation = "softmax"
    summed_criterion = nn.CrossEntropyLoss

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        log_p = _log_softmax(outputs)
        return -(log_p * targets).sum(-1), log_p.exp() - targets

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> RankOneHessian:
        p = outputs.softmax(-1)
        return RankOneHessian(p, p)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def link(self, mean: Tensor) -> Tensor:
        return mean.clamp(min=torch.finfo(mean.dtype).tiny).log()

    def rank(self, n_outputs: int) -> int:
        """A shift of all logits changes no probability."""
        return n_outputs - 1

    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        if layout.axis is None:
            raise ModelError(
                f'task="classification" needs two or more outputs, but the model returned shape {layout.shape}. '
                'For a single logit pass task="binary".'
            )
        return self

    def check_outputs(self, outputs: Tensor, *, from_logits: bool, activated: bool) -> None:
        super().check_outputs(outputs, from_logits=from_logits, activated=activated)
        parts = chunks(len(outputs), cost=outputs.shape[1])
        if not from_logits and not all(are_distributions(outputs[part]) for part in parts):
            raise ModelError(
                "With from_logits=False, class probabilities must sum to 1, and the model's do not. "
                'For independent sigmoids pass task="multilabel"; otherwise check class_dim.'
            )

    def usable(self, outputs: Tensor) -> Tensor:
        """A logit of −∞ is a class that the model rules out."""
        return outputs.amax(-1, keepdim=True)

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        super().check_fit(outputs, targets, variance, guessed=guessed, raw=raw)
        seen, classes = int((targets > 0).any(0).sum()), targets.shape[1]
        few = len(targets) > 10 * classes and seen < classes / 2
        if few and brier(self.mean(outputs), targets) > brier(targets.nanmean(0), targets):
            warn(
                f"The model has {classes} outputs, the labels use {seen}, and it predicts them worse than a "
                "constant. If these outputs are not its logits, pick those with output_fn."
            )

    def from_one_target(self, targets: Tensor, n_outputs: int, name: str) -> Tensor:
        """Class indices. A missing one stands as class 0, for its position to be left out."""
        labels = targets.nan_to_num()
        if (labels != labels.round()).any():
            raise DataError(
                f"The model has {n_outputs} outputs, and {name} has one real-valued target for each prediction, which "
                "cannot be a class label. To use one output, pick it with output_fn." + one_target_advice(n_outputs)
            )
        if len(wrong := labels[(labels < 0) | (labels >= n_outputs)]):
            raise DataError(
                f"Label {int(wrong[0])} in {name} is out of range: the model has {n_outputs} classes, so labels "
                f"run from 0 to {n_outputs - 1}, or are {IGNORED} to be ignored. For another code, pass ignore_index."
            )
        return labels.new_zeros(len(labels), n_outputs).scatter_(1, labels.long()[:, None], 1)

    def checked(self, targets: Tensor, name: str, *, guessed: bool) -> tuple[Tensor, Tensor]:
        keep = ~targets.isnan().any(-1)
        self._require_fractions(used := targets[keep], name, guessed)
        if not self.explains(used):
            raise DataError(
                f"One-hot or soft class targets must sum to 1, and those of {name} do not. "
                'For several labels per row pass task="multilabel", and for real values task="regression".'
            )
        return (targets / targets.sum(-1, keepdim=True)).masked_fill(~keep[:, None], 0), keep

    def explains(self, targets: Tensor) -> bool:
        return bool((targets >= 0).all() and ((targets.sum(-1) - 1).abs() <= 0.01).all())

    def layout_of(self, out: UncertaintyOutput) -> Layout:
        """The class axis is the one that `total` lacks. If several are as long, the probabilities sum to 1 along it."""
        layouts = [Layout(tuple(out.prediction.shape), -axis) for axis in range(1, out.prediction.ndim)]
        fitting = [layout for layout in layouts if layout.positions == out.total.shape]
        if not fitting:
            raise DataError(
                "This result has only the chosen tokens' probabilities, as gen.tokens does. Pass the whole of gen."
            )
        if len(fitting) == 1:
            return fitting[0]
        return min(fitting, key=lambda layout: float((out.prediction.sum(layout.axis) - 1).abs().nansum()))

    def span(self, out: UncertaintyOutput, start: Any, end: Any, score: str) -> Tensor:
        if out.total.ndim != 2:
            return super().span(out, start, end, score)
        first, past = bounds_of(
            start, end, torch.ones_like(out.total, dtype=torch.bool) if out.mask is None else out.mask
        )
        if score != "nll":
            values = getattr(out, score)
        else:
            values = -(out.logits if out.logits.ndim == 2 else out.logits.amax(self.layout_of(out).axis or -1))
        places = torch.arange(values.shape[1], device=values.device)
        return values.where((places >= first) & (places < past), 0).sum(1)


class WeightedCrossEntropy(Loss):
    """−Σ t log p, with t = weight ⊙ ((1 − ε) y + ε / C). Its Hessian is Σ t times the softmax's."""

    scale_is_arbitrary = True

    def __init__(self, weight: Any, smoothing: float):
        self._weight, self._smoothing = OutputWeights("weight", weight), smoothing

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return -(_log_softmax(outputs) * self._weighted(targets)).sum(-1)

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        log_p, weighted = _log_softmax(outputs), self._weighted(targets)
        return -(log_p * weighted).sum(-1), weighted.sum(-1, keepdim=True) * log_p.exp() - weighted

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> RankOneHessian:
        weights = self._weighted(targets).sum(-1, keepdim=True)
        return Categorical().hessian(outputs, targets, noise).scaled(weights.sqrt())

    def require_suited(self, layout: Layout) -> None:
        self._weight.require_suited(layout, broadcast=False)

    def _weighted(self, targets: Tensor) -> Tensor:
        return self._weight.like(targets) * ((1 - self._smoothing) * targets + self._smoothing / targets.shape[-1])


def _log_softmax(outputs: Tensor) -> Tensor:
    return outputs.mT.log_softmax(-2).mT.clamp(min=LOG_ZERO)  # several times faster than along a short last axis


def one_target_advice(n_outputs: int) -> str:
    """For several outputs and one real target."""
    pair = ' For a mean and a log variance, pass output_fn=lambda out: out.chunk(2, -1) and variance="log".'
    return " If they are its quantiles, pass loss=QuantileLoss(levels)." + pair * (n_outputs == 2)


@criterion(nn.CrossEntropyLoss, F.cross_entropy, "weight", "ignore_index", "label_smoothing")
def _cross_entropy(weight: Any, ignore_index: int, label_smoothing: float) -> Meaning:
    if not 0 <= label_smoothing < 1:
        raise OptionError(f"The loss's label_smoothing must be from 0 to below 1, but it is {label_smoothing}.")
    own = None if weight is None and not label_smoothing else WeightedCrossEntropy(weight, label_smoothing)
    return Meaning(Categorical(), own, ignore_index=None if ignore_index == IGNORED else ignore_index)


@criterion(nn.NLLLoss, F.nll_loss, "weight", "ignore_index")
def _nll(weight: Any, ignore_index: int) -> Meaning:
    return replace(_cross_entropy(weight, ignore_index, 0.0), normalised=True)
