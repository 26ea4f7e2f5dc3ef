"""What a rule is given, in one form: a wrapper's result, bare logits or generated text, and groups and weights."""

from collections.abc import Callable, Iterable, Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from .._core.labelled import field_of, join_targets, layout_of, on_host, row_means, row_scores, valid_mask
from .._core.structured import StructuredResult
from .._data.batches import is_array, to_tensor
from .._data.targets import squeezed
from .._errors import DataError, ModelError, OptionError, check_choice
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput, with_fields
from .._likelihoods.classification import MIN_ROWS_TO_DETECT, Categorical, Multilabel, are_distributions, are_fractions
from .._likelihoods.inference import infer_from_outputs, infer_from_targets
from .._likelihoods.likelihood import OUT_OF_SCOPE, Likelihood, likelihood_named, likelihood_of
from .._model.inputs import expand_mask
from .._text.confidence import Confidence
from .._text.generation import join_generations, origin_of
from .._tools.results import decompose

Score = str | Callable[[Any], Any] | None
Group = str | int | float
BareFormat = list[Any]
"""How a model's bare outputs are read: [the task's name, the class axis]."""

UNCERTAINTY = "uncertainty"
"""The default score of generated text."""
_USE_DECOMPOSE = "Pass capsa_like.decompose(logits[None], task=..., class_dim=...) in their place."


@dataclass(frozen=True)
class ResultView:
    """A batch of predictions, from which a rule takes its scores."""

    raw: Any
    """What the user passed, and what a `score` function gets."""
    on_device: UncertaintyOutput
    out: UncertaintyOutput
    """The same in float64 on the CPU. A mask that the user passed takes the place of the result's."""
    layout: Layout
    bare: BareFormat | None
    """`None` unless `raw` is a model's bare outputs."""
    has_user_mask: bool = False
    optimism: float = 1.0
    """How many times higher new rows would score than these. It is above 1 only if the wrapper was fitted on them."""

    calibration_advice: ClassVar[str] = (
        "Fit it on separate calibration data. "
        "A rule can reuse the validation rows only of a wrapper that also had training data."
    )
    """The remedy for a rule that is given rows from which the wrapper learnt."""

    @classmethod
    def of(cls, raw: Any, bare: BareFormat | None, mask: Any = None) -> Self:
        on_device = raw if bare is None else _result_from_logits(raw, *bare)
        out = on_host(on_device)
        if mask is not None:
            valid_mask(out, mask)  # refuses a mask of the wrong shape or values
            out = with_fields(out, mask=to_tensor(mask, "The values of mask").to("cpu", torch.bool))
        return cls(raw, on_device, out, layout_of(out), bare, has_user_mask=mask is not None)

    @classmethod
    def infer(cls, raw: Any, targets: Any, mask: Any, *, binary: bool) -> Self:
        """View a calibration set. With `binary`, targets shaped as bare logits are binary labels, and never one-hot."""
        return cls.of(raw, _infer_format(raw, targets, binary) if is_array(raw) else None, mask)

    def __len__(self) -> int:
        return len(self.out)

    @property
    def likelihood(self) -> Likelihood:
        return likelihood_of(self.out)

    @property
    def device(self) -> torch.device:
        return self.on_device.total.device

    @property
    def valid(self) -> Tensor:
        """A mask that is shaped as `total`, and is `False` at padding."""
        return valid_mask(self.out)

    def kind(self, *, masked: bool) -> str:
        """Describe what a threshold's meaning depends on. The numbers of tokens or pixels may vary.

        Saved rules hold this text and are compared with it, so its wording is part of their format.
        """
        likelihood, ndim = self.likelihood, self.out.logits.ndim
        varies = likelihood.classes_vary or (likelihood.family is Family.BERNOULLI and ndim > 2)
        count = 1 if varies else self.layout.n_outputs
        return f"task={self.out.task!r}, {count} outputs on {ndim} axes and {'a' if masked else 'no'} mask"

    def values(self, score: str | Callable[[Any], Any]) -> Tensor:
        """Return the named field, or what the user's function gives, with the rows on axis 0."""
        if isinstance(score, str):
            return field_of(self.out, score)
        values = score(self.raw)
        if not is_array(values) or values.shape[:1] != (len(self),):
            got = f"shape {tuple(values.shape)}" if is_array(values) else f"a {type(values).__name__}"
            raise DataError(f"score must return a tensor with the {len(self)} rows on axis 0, but it returned {got}.")
        return to_tensor(values, "The values of score").to("cpu", torch.float64)

    def row_scores(self, score: str | Callable[[Any], Any]) -> Tensor:
        """Return each row's mean score over its valid tokens or outputs, (rows,). It is NaN where the result is."""
        if isinstance(score, str):
            return row_scores(self.out, score)
        values = self.values(score)
        values = values.flatten() if values.numel() == len(self) else row_means(self.like_total(values), self.valid)
        field = "novelty" if self.likelihood.is_embedding else "epistemic"
        return values.where(~row_scores(self.out, field).isnan(), torch.nan)

    def like_total(self, values: Tensor) -> Tensor:
        """Broadcast one value for each row to the shape of `total`, unless the values have that shape."""
        shape = self.out.total.shape
        if values.numel() != len(self) and values.shape != shape:
            raise DataError(
                f"score must give a value for each of the {len(self)} rows, or be shaped as total, {tuple(shape)}, "
                f"but it has shape {tuple(values.shape)}."
            )
        return values if values.shape == shape else expand_mask(values.flatten(), shape)


@dataclass(frozen=True)
class TextView(ResultView):
    """Generated answers: `raw` is a `Generation`, and `out` has its tokens."""

    @classmethod
    def of_text(cls, raw: Any) -> Self:
        gen = join_generations(raw)
        return cls(gen, gen.tokens, on_host(gen.tokens), Layout(tuple(gen.answers.shape), axis=None), bare=None)

    def kind(self, *, masked: bool) -> str:
        return origin_of(self.raw)

    def row_scores(self, score: str | Callable[[Any], Any]) -> Tensor:
        if isinstance(score, Confidence):  # which is high where a score is low
            return 1 - self.values(score)
        if callable(score):
            return super().row_scores(score)
        scores = {UNCERTAINTY: self.raw.uncertainty} | self.raw.scores
        check_choice("score", score, scores)
        return scores[score].to("cpu", torch.float64)


@dataclass(frozen=True)
class StructuredView(ResultView):
    """A result such as a detector's: `raw` is all of it, and `out` has the novelty of each row."""

    calibration_advice = "Fit it on separate calibration data."  # its wrapper takes no training data

    @classmethod
    def of_structured(cls, raw: StructuredResult) -> Self:
        return replace(cls.of(raw._by_row, None), raw=raw)

    def kind(self, *, masked: bool) -> str:
        return type(self.raw).__name__

    def row_scores(self, score: str | Callable[[Any], Any]) -> Tensor:
        if isinstance(score, str):
            check_choice("score", score, ["novelty"])
        return super().row_scores(score)


def _result_from_logits(raw: Any, task: str, class_dim: int | None) -> UncertaintyOutput:
    """Make a result of one draw. A regression's variance is taken as 1, so its intervals all have one width."""
    outputs = to_tensor(raw, "The logits")
    if outputs.ndim < 1 + (class_dim is not None) or not outputs.is_floating_point():
        raise DataError(
            f"Bare logits must be floats with the rows on axis 0, but these are {outputs.dtype} of shape "
            f"{tuple(outputs.shape)}. Give one row as in logits[:1]."
        )
    likelihood = likelihood_named(task)
    if likelihood.family is not Family.MOMENTS and _are_probabilities(outputs, class_dim):
        raise DataError(
            "These values all lie between 0 and 1, so they look like probabilities, but a rule takes logits. Pass the "
            "model's outputs before the softmax or the sigmoid."
        )
    variance = 1.0 if likelihood.fits_noise else None
    out = decompose(outputs[None], sources=["model"], task=likelihood, class_dim=class_dim, variance=variance)
    return with_fields(out, method="bare logits")


def _are_probabilities(values: Tensor, class_dim: int | None) -> bool:
    if not values.numel() or not are_fractions(values) or values.min() == values.max():
        return False
    sum_to_one = class_dim is not None and are_distributions(values.movedim(class_dim, -1)) and bool(values.min() > 0)
    return sum_to_one or values.numel() >= MIN_ROWS_TO_DETECT


def _infer_format(raw: Any, targets: Any, binary: bool) -> BareFormat:
    """Infer the task and the class axis of bare outputs, from their shape and their targets."""
    outputs = to_tensor(raw, "The logits").to("cpu", torch.float64)
    shape = tuple(outputs.shape)
    layout = Layout(shape, -1 if len(shape) == 2 and shape[1] > 1 else None)
    if not outputs.numel() or not shape:
        raise DataError(f"The logits have no rows: their shape is {shape}.")
    if targets is None:
        try:
            return [infer_from_outputs(layout, from_logits=True).name, -1]
        except ModelError:
            raise DataError(
                f"Bare outputs of shape {shape} do not tell their task. {_USE_DECOMPOSE} If these are scores from a "
                "result, pass the result, and name them in score=."
            ) from None
    y = join_targets(targets, shape[0], left=False).double()
    if y.shape[:1] != shape[:1]:
        raise DataError(f"The logits have {shape[0]} rows, but the targets have shape {tuple(y.shape)}.")
    if y.numel() != outputs.numel():
        candidates = (Layout(shape, -axis) for axis in range(1, len(shape)) if shape[-axis] > 1)
        axes = [candidate.axis for candidate in candidates if squeezed(candidate.positions) == squeezed(y.shape)]
        if len(axes) != 1:
            raise DataError(f"Logits {shape} and targets {tuple(y.shape)} do not tell the class axis. {_USE_DECOMPOSE}")
        return [Categorical.name, axes[0]]
    y = y.masked_fill(y == OUT_OF_SCOPE, torch.nan).reshape(shape)
    long_axes = [axis for axis in range(1, len(shape)) if shape[axis] > 1]
    if not binary and len(shape) > 2 and any((y.sum(axis) == 1).all() for axis in long_axes):
        raise DataError(f"The targets could be one-hot classes or binary labels. {_USE_DECOMPOSE}")
    likelihood = infer_from_targets(layout.flatten(outputs), layout.flatten(y), second=None, from_logits=True)
    if likelihood.family is Family.CATEGORICAL:
        return [Multilabel.name if binary else likelihood.name, -1]
    return [likelihood.name, None]


def check_score(score: Any) -> Score:
    if not (score is None or isinstance(score, str) or callable(score)):
        raise OptionError(f"score must name a field or a component, or be a function of the result, not {score!r}.")
    return score


def require_finite(scores: Tensor) -> Tensor:
    if rows := scores.isfinite().logical_not().nonzero()[:, 0].tolist():
        raise DataError(f"The score is NaN or infinite in {len(rows)} held-out rows, first in row {rows[0]}.")
    return scores


def parse_groups(groups: Any, n_rows: int) -> list[Group]:
    """List each row's group. A lone name or number is that of every row."""
    groups = _to_python(groups)
    if isinstance(groups, Mapping | AbstractSet):
        raise DataError(f"groups must list each row's group in order, but it is a {type(groups).__name__}.")
    is_lone = isinstance(groups, str) or not isinstance(groups, Iterable)
    names = [groups] * n_rows if is_lone else list(map(_to_python, groups))
    names = [name[0] if isinstance(name, list) and len(name) == 1 else name for name in names]
    if len(names) != n_rows:
        raise DataError(f"groups needs one entry for each of the {n_rows:,} rows, but has {len(names):,}.")
    for row, name in enumerate(names):
        if not isinstance(name, str | int | float) or name != name:
            raise DataError(f"A group is a name or a number, but that of row {row} is {name!r}. Give it one.")
    return names


def _to_python(value: Any) -> Any:
    """Turn a tensor, an array or a data frame's column into lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.to_numpy().tolist() if hasattr(value, "to_numpy") else value


def group_indices(groups: Any, fitted: list[Group] | None, n_rows: int) -> Tensor:
    """Return each row's index among the groups of a fit. A fit without groups has one, for all rows."""
    if (groups is None) != (fitted is None):
        raise DataError(f"The rule was fitted {'without' if fitted is None else 'with'} groups, so call it that way.")
    if fitted is None:
        return torch.zeros(n_rows, dtype=torch.long, device="cpu")
    index = {name: number for number, name in enumerate(fitted)}
    try:
        return torch.tensor([index[name] for name in parse_groups(groups, n_rows)], dtype=torch.long, device="cpu")
    except KeyError as error:
        shown = ", ".join(map(repr, fitted[:10])) + (", …" if len(fitted) > 10 else "")
        raise DataError(
            f"The group {error} had no held-out rows, so it has no threshold. These had: {shown}."
        ) from None


def parse_weights(weights: Any, rows: int) -> Tensor:
    if weights is None:
        return torch.ones(rows, dtype=torch.float64, device="cpu")
    values = to_tensor(weights, "The weights").to("cpu", torch.float64)
    if values.shape not in ((rows,), (rows, 1)):
        raise DataError(f"weights needs one number for each of the {rows:,} rows, but has shape {tuple(values.shape)}.")
    if not (values.isfinite().all() and (values >= 0).all() and values.any()):
        raise DataError("weights must be finite and at least 0, and not all 0.")
    return values.flatten()
