"""Labels: one class out of several, a span of tokens, and independent binary labels. The outputs z are logits.

ℓ is the loss, Λ = ∂²ℓ/∂z² its Hessian, and C the number of classes or labels.
"""

import json
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError, ModelError, OptionError, warn
from .._kernel.decomposition import LOG_ZERO, Family
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput, with_fields
from .._runtime.budgets import chunks
from .criteria import LossSpec, criterion
from .likelihood import IGNORED, Likelihood
from .loss import Loss, RankOneHessian

MIN_ROWS_TO_DETECT = 32  # with fewer rows, probabilities cannot be told from logits by their values


class Labels(Likelihood, abstract=True):
    """The base of the likelihoods whose outputs are logits."""

    unit = "nats"

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return self.value_and_gradient(outputs, targets, noise)[0]

    def sensitivities(self, outputs: Tensor) -> Tensor:
        """Return the columns of a root of Λ: a small change d in z adds ½ dᵀΛd to `epistemic` (Jain and Bates)."""
        eye = torch.eye(self.rank(outputs.shape[1]), dtype=outputs.dtype, device=outputs.device)
        hessian = self.hessian(outputs, outputs, eye[0, 0])  # the targets play no part in it
        return hessian.root_times(eye[:, None]).transpose(0, 1)

    def check_outputs(self, outputs: Tensor, *, from_logits: bool, activated: bool) -> None:
        if from_logits and (activated or look_like_probabilities(outputs, self.family)):
            raise ModelError("The model returned probabilities, not logits. Pass from_logits=False.")
        if not from_logits and not are_fractions(outputs):
            raise ModelError(
                f"from_logits=False needs probabilities, but the model's outputs span {outputs.min():.3g} to "
                f"{outputs.max():.3g}. Leave from_logits=True for logits and for log-probabilities."
            )

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        """Refuse a guessed task if the outputs, as they are, beat both their reading as logits and a constant."""
        as_is, as_logits, constant = (_brier(p, targets) for p in (outputs, self.mean(outputs), targets.nanmean(0)))
        if guessed and raw and as_is < min(as_logits / 2, 0.8 * constant):
            raise DataError(
                f"The targets suggest task={self.name!r}, but the model's outputs match them as they are, not as "
                'logits. Pass task="regression", or from_logits=False for probabilities, or that task for logits.'
            )

    def explains(self, targets: Tensor) -> bool:
        """Whether these targets, which hold no NaN, are unambiguously of this task."""
        raise NotImplementedError

    def _require_fractions(self, targets: Tensor, name: str, guessed: bool) -> None:
        if guessed and not self.explains(targets):
            raise DataError(f"The first targets suggest task={self.name!r}, but not those of {name}. Pass task.")
        if ((targets < 0) | (targets > 1)).any():
            raise DataError(
                f"task={self.name!r} needs targets from 0 to 1, but those of {name} span {targets.min():g} to "
                f'{targets.max():g}. Recode the labels, or pass task="regression" for real values.'
            )


class Categorical(Labels):
    """One class out of C: p = softmax(z), ℓ = −Σ y log p and Λ = diag p − ppᵀ. A target y is a distribution."""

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
        """Return C − 1, since a shift of all logits changes no probability."""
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
        parts = chunks(len(outputs), cost=outputs.shape[1], device=outputs.device)
        if not from_logits and not all(are_distributions(outputs[part]) for part in parts):
            raise ModelError(
                "With from_logits=False, class probabilities must sum to 1, and the model's do not. "
                'For independent sigmoids pass task="multilabel"; otherwise check class_dim.'
            )

    def must_be_finite(self, outputs: Tensor) -> Tensor:
        """Return the top logit: any other may be −∞, for a class that the model rules out."""
        return outputs.amax(-1, keepdim=True)

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        super().check_fit(outputs, targets, variance, guessed=guessed, raw=raw)
        n_used, classes = int((targets > 0).any(0).sum()), targets.shape[1]
        most_are_unused = len(targets) > 10 * classes and n_used < classes / 2
        if most_are_unused and _brier(self.mean(outputs), targets) > _brier(targets.nanmean(0), targets):
            warn(
                f"The model has {classes} outputs, the labels use {n_used}, and it predicts them worse than a "
                "constant. If these outputs are not its logits, pick those with output_fn."
            )

    def from_one_target(self, targets: Tensor, n_outputs: int, name: str) -> Tensor:
        """One-hot encode class indices. A missing one becomes class 0, and the caller leaves its position out."""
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

    def checked_targets(self, targets: Tensor, name: str, *, guessed: bool) -> tuple[Tensor, Tensor]:
        keep = ~targets.isnan().any(-1)
        labelled = targets[keep]
        self._require_fractions(labelled, name, guessed)
        if not self.explains(labelled):
            raise DataError(
                f"One-hot or soft class targets must sum to 1, and those of {name} do not. "
                'For several labels per row pass task="multilabel", and for real values task="regression".'
            )
        return (targets / targets.sum(-1, keepdim=True)).masked_fill(~keep[:, None], 0), keep

    def explains(self, targets: Tensor) -> bool:
        return bool((targets >= 0).all() and ((targets.sum(-1) - 1).abs() <= 0.01).all())

    def layout_of(self, out: UncertaintyOutput) -> Layout:
        """Find the axis that `total` lacks. If several are as long, take the one along which the result sums to 1."""
        layouts = [Layout(tuple(out.prediction.shape), -axis) for axis in range(1, out.prediction.ndim)]
        candidates = [layout for layout in layouts if layout.positions == out.total.shape]
        if not candidates:
            raise DataError(
                "This result has only the chosen tokens' probabilities, as gen.tokens does. Pass the whole of gen."
            )
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=lambda layout: float((out.prediction.sum(layout.axis) - 1).abs().nansum()))

    def span(self, out: UncertaintyOutput, start: Any, end: Any, score: str) -> Tensor:
        if out.total.ndim != 2:
            return super().span(out, start, end, score)
        real = torch.ones_like(out.total, dtype=torch.bool) if out.mask is None else out.mask
        first, past = _span_bounds(start, end, real)
        if score != "nll":
            values = getattr(out, score)
        else:
            values = -(out.logits if out.logits.ndim == 2 else out.logits.amax(self.layout_of(out).axis or -1))
        positions = torch.arange(values.shape[1], device=values.device)
        return values.where((positions >= first) & (positions < past), 0).sum(1)


class Span(Categorical):
    """Two choices among a row's tokens, (rows, 2, tokens): where the answer starts, and its last token."""

    classes_vary = True

    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        if len(layout.shape) != 3 or layout.shape[1] != 2 or layout.axis != -1:
            raise ModelError(
                f'task="span" needs the logits of the start and of the end as (rows, 2, tokens), but the model '
                f"returned shape {layout.shape}."
            )
        return self

    def layout_of(self, out: UncertaintyOutput) -> Layout:
        return Layout(tuple(out.prediction.shape), -1)

    def span(self, out: UncertaintyOutput, start: Any, end: Any, score: str) -> Tensor:
        if out.logits.ndim != 3:
            raise DataError("This is one row without its row axis. Index it with a slice, as in out[:1].")
        first, past = _span_bounds(start, end, out.logits[:, 0] != -torch.inf)
        if score != "nll":
            return getattr(out, score).sum(1).expand(len(first))
        return out.logits.expand(len(first), -1, -1).gather(2, torch.stack([first, past - 1], 1)).sum((1, 2)).abs()


class Bernoulli(Labels, abstract=True):
    """Independent labels y from 0 to 1: p = sigmoid(z), ℓ = −y log p − (1 − y) log(1 − p) and Λ = p (1 − p).

    `for_outputs` narrows it to `Binary` or `Multilabel`.
    """

    name = "binary or multilabel"
    family = Family.BERNOULLI
    activation = "sigmoid"

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        missing = targets.isnan()
        z, y = outputs.masked_fill(missing, 0), targets.masked_fill(missing, 0.5)
        return ((1 - y) * z - F.logsigmoid(z)).masked_fill(missing, 0).sum(-1), z.sigmoid() - y

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> RankOneHessian:
        return RankOneHessian.of_diagonal(outputs.sigmoid() * (-outputs).sigmoid())

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def link(self, mean: Tensor) -> Tensor:
        limits = torch.finfo(mean.dtype)
        return mean.clamp(limits.tiny, 1 - limits.eps).logit()

    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        return Binary() if layout.axis is None else Multilabel()

    def checked_targets(self, targets: Tensor, name: str, *, guessed: bool) -> tuple[Tensor, Tensor]:
        present = ~targets.isnan()
        self._require_fractions(targets[present], name, guessed)
        return targets, present.any(-1)

    def explains(self, targets: Tensor) -> bool:
        return bool(((targets == 0) | (targets == 1)).all())


class Binary(Bernoulli):
    """One label for each position, so that the outputs have no class axis."""

    summed_criterion = nn.BCEWithLogitsLoss

    def has_class_axis(self) -> bool:
        return False

    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        if not labelled and layout.shape[1:] == (2,):
            raise ModelError(
                f'task="binary" is for a single logit, but the model returned shape {layout.shape}. '
                'Pass task="classification" for two classes, or task="multilabel" for two labels.'
            )
        return self


class Multilabel(Bernoulli):
    """Several labels for each position."""

    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        return self

    def with_layout(self, out: UncertaintyOutput, layout: Layout) -> UncertaintyOutput:
        dense = layout.axis is not None and len(layout.shape) > 2
        return with_fields(out, task_config=f'{{"class_dim": {layout.axis}}}') if dense else out

    def layout_of(self, out: UncertaintyOutput) -> Layout:
        axis = json.loads(out.task_config).get("class_dim") if out.task_config else None
        return super().layout_of(out) if axis is None else Layout(tuple(out.prediction.shape), axis)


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


class WeightedBinaryCrossEntropy(Loss):
    """The loss −weight (pos_weight · y log σ(z) + (1 − y) log σ(−z))."""

    scale_is_arbitrary = True

    def __init__(self, weight: Any, pos_weight: Any):
        self._weight, self._positive = OutputWeights("weight", weight), OutputWeights("pos_weight", pos_weight)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        positive = self._positive.like(outputs) * targets * F.logsigmoid(outputs)
        return -self._weight.like(outputs) * (positive + (1 - targets) * F.logsigmoid(-outputs))

    def require_suited(self, layout: Layout) -> None:
        for weights in (self._weight, self._positive):
            weights.require_suited(layout, broadcast=True)


class OutputWeights:
    """A criterion's weight for each class or label."""

    def __init__(self, name: str, values: Any):
        self._name = name
        self._values = torch.tensor(1 if values is None else values, dtype=torch.float64, device="cpu")
        if not (self._values.isfinite().all() and (self._values >= 0).all() and self._values.any()):
            raise OptionError(f"The loss's {name} must be finite and at least 0, and not all 0.")

    def require_suited(self, layout: Layout, *, broadcast: bool) -> None:
        """Raise unless there is one weight, or one for each output. With `broadcast`, torch aligns the last axes."""
        values, axis = self._values, layout.axis or -1
        on_class_axis = not broadcast or (values.ndim >= -axis and values.shape[axis] == values.numel())
        if values.numel() > 1 and not (values.numel() == layout.n_outputs and on_class_axis):
            raise OptionError(
                f"The loss's {self._name} has shape {tuple(values.shape)}, but it can only have one value for each of "
                f"the {layout.n_outputs} outputs on axis {axis} of {layout.shape}. Check it and class_dim."
            )

    def like(self, outputs: Tensor) -> Tensor:
        return self._values.flatten().to(outputs)


@criterion(nn.CrossEntropyLoss, F.cross_entropy, "weight", "ignore_index", "label_smoothing")
def _cross_entropy(weight: Any, ignore_index: int, label_smoothing: float) -> LossSpec:
    if not 0 <= label_smoothing < 1:
        raise OptionError(f"The loss's label_smoothing must be from 0 to below 1, but it is {label_smoothing}.")
    loss = None if weight is None and not label_smoothing else WeightedCrossEntropy(weight, label_smoothing)
    return LossSpec(Categorical(), loss, ignore_index=None if ignore_index == IGNORED else ignore_index)


@criterion(nn.NLLLoss, F.nll_loss, "weight", "ignore_index")
def _nll(weight: Any, ignore_index: int) -> LossSpec:
    return replace(_cross_entropy(weight, ignore_index, 0.0), needs_log_probabilities=True)


@criterion(nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits, "weight", "pos_weight")
def _with_logits(weight: Any, pos_weight: Any) -> LossSpec:
    plain = weight is None and pos_weight is None
    return LossSpec(Bernoulli(), None if plain else WeightedBinaryCrossEntropy(weight, pos_weight))


@criterion(nn.BCELoss, F.binary_cross_entropy, "weight")
def _with_probabilities(weight: Any) -> LossSpec:
    return replace(_with_logits(weight, None), from_logits=False)


def look_like_probabilities(values: Tensor, family: Family) -> bool:
    """Whether there are enough of these supposed logits, (..., C), to tell that they are probabilities."""
    if family is Family.CATEGORICAL:
        return values[..., 0].numel() >= 4 and are_distributions(values) and bool(values.min() < values.max())
    if values.numel() < MIN_ROWS_TO_DETECT:
        return False
    return are_fractions(values) and bool(values.min() < 0.1 < 0.9 < values.max())


def are_fractions(values: Tensor) -> bool:
    """Whether all values lie from 0 to 1, up to rounding."""
    return bool(((values >= 0) & (values <= 1 + _tolerance(values))).all())


def are_distributions(values: Tensor) -> bool:
    """Whether the values are probabilities that sum to 1 along the last axis, up to rounding."""
    return are_fractions(values) and bool(((values.double().sum(-1) - 1).abs() <= _tolerance(values)).all())


def one_target_advice(n_outputs: int) -> str:
    """Return advice for a model with several outputs and one real target."""
    advice = " If they are its quantiles, pass loss=QuantileLoss(levels)."
    if n_outputs == 2:
        advice += ' For a mean and a log variance, pass output_fn=lambda out: out.chunk(2, -1) and variance="log".'
    return advice


def _tolerance(values: Tensor) -> float:
    return max(1e-4, 4 * torch.finfo(values.dtype).eps)


def _log_softmax(outputs: Tensor) -> Tensor:
    return outputs.mT.log_softmax(-2).mT.clamp(min=LOG_ZERO)  # several times faster than along a short last axis


def _brier(probabilities: Tensor, targets: Tensor) -> Tensor:
    return (probabilities - targets).square().nanmean(0).nansum()


def _span_bounds(start: Any, end: Any, real: Tensor) -> tuple[Tensor, Tensor]:
    """Validate the bounds and return both as (spans, 1). `real` (rows, tokens) is `False` at padding.

    Each row has one span, but a single row may have many.
    """
    bounds = [torch.as_tensor(torch.nan if bound is None else bound, device=real.device) for bound in (start, end)]
    real = real.expand(max(map(Tensor.numel, bounds)), -1) if len(real) == 1 else real
    rows, width = real.shape
    if any(bound.is_floating_point() or bound.numel() not in (1, rows) for bound in bounds):
        raise DataError(f"start and end must each be a token's position, or one for each of the {rows} rows.")
    first, past = (bound.long().reshape(-1, 1).expand(rows, 1) for bound in bounds)
    inside = (first >= 0) & (first < past) & (past <= width)
    inside &= real.gather(1, first.clamp(0, width - 1)) & real.gather(1, (past - 1).clamp(0, width - 1))
    if not inside.all():
        row = int((~inside).nonzero()[0, 0])
        hint = " For a model's end position, add 1." if first[row] == past[row] else ""
        raise DataError(
            f"The span from {int(first[row])} to {int(past[row])} is empty, or leaves the {int(real[row].sum())} real "
            f"tokens of row {row}. As in a slice, end is one past the last token.{hint}"
        )
    return first, past
