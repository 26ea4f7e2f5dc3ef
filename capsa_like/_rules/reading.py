"""What a user says of each row: its group, and its weight.

Generated text, as a rule reads it.

A result, or a model's bare outputs, as a rule reads it.
"""

from collections.abc import Callable, Iterable, Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .._core.labelled import counted, field_of, joined_targets, layout_of, on_host, row_means, row_scores
from .._data.batches import is_array, to_tensor
from .._data.targets import squeezed
from .._errors import DataError, ModelError, OptionError, check_choice
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput, with_fields
from .._likelihoods.classification import ROWS_TO_TELL, Categorical, Multilabel, are_distributions, are_fractions
from .._likelihoods.inference import from_targets, without_targets
from .._likelihoods.likelihood import OUT_OF_SCOPE, Likelihood, likelihood_of, named
from .._model.inputs import spread_over
from .._text.confidence import Confidence
from .._text.generation import is_binary, joined, quality_of
from .._tools.results import decompose

Score = str | Callable[[Any], Any] | None
Bare = list[Any]
"""How bare outputs are read: their task and their class axis."""

_DECOMPOSE = "Pass capsa_like.decompose(logits[None], task=..., class_dim=...) in their place."


def checked_score(score: Any) -> Score:
    if not (score is None or isinstance(score, str) or callable(score)):
        raise OptionError(f"score must name a field or a component, or be a function of the result, not {score!r}.")
    return score


@dataclass(frozen=True)
class Reading:
    given: Any
    """What the user passed."""
    result: UncertaintyOutput
    """On its own device."""
    out: UncertaintyOutput
    """In float64 on the CPU."""
    layout: Layout
    bare: Bare | None
    mask: Any = None
    """The user's, in place of the result's own."""
    optimism: float = 1.0
    """Above 1 for rows that the wrapper was calibrated on: by this ratio, new rows have higher scores."""

    @classmethod
    def of(cls, given: Any, bare: Bare | None, mask: Any = None) -> Self:
        result = given if bare is None else _as_result(given, *bare)
        return cls(given, result, out := on_host(result), layout_of(out), bare, mask)

    @classmethod
    def held_out(cls, given: Any, targets: Any = None, mask: Any = None, *, labels: bool = False) -> Self:
        """`labels`: targets that are shaped as the outputs are binary labels, even if each row has just one."""
        return cls.of(given, _inferred(given, targets, labels) if is_array(given) else None, mask)

    def __len__(self) -> int:
        return len(self.out)

    @property
    def likelihood(self) -> Likelihood:
        return likelihood_of(self.out)

    @property
    def real(self) -> Tensor:
        return counted(self.out, self.mask)

    def called(self, function: Callable[[Any], Any]) -> Tensor:
        values = function(self.given)
        if not is_array(values) or values.shape[:1] != (len(self),):
            found = f"shape {tuple(values.shape)}" if is_array(values) else f"a {type(values).__name__}"
            raise DataError(f"score must return a tensor with the {len(self)} rows on axis 0, but it returned {found}.")
        return to_tensor(values, "The values of score").to("cpu", torch.float64)

    def row_scores(self, score: str | Callable[[Any], Any]) -> Tensor:
        """(rows,): the mean over a row's real tokens or outputs."""
        if isinstance(score, str):
            return row_scores(self.out, score, self.mask)
        values = self.called(score)
        values = values.flatten() if values.numel() == len(self) else row_means(self.as_total(values), self.real)
        return values.where(~row_scores(self.out, "epistemic", self.mask).isnan(), torch.nan)

    def values(self, score: str | Callable[[Any], Any]) -> Tensor:
        return field_of(self.out, score) if isinstance(score, str) else self.called(score)

    def as_total(self, values: Tensor) -> Tensor:
        shape = self.out.total.shape
        if values.numel() != len(self) and values.shape != shape:
            raise DataError(
                f"score must give a value for each of the {len(self)} rows, or be shaped as total, {tuple(shape)}, "
                f"but it has shape {tuple(values.shape)}."
            )
        return values if values.shape == shape else spread_over(values.flatten(), shape)


def _as_result(given: Any, task: str, class_dim: int | None) -> UncertaintyOutput:
    """A regression's variance is taken as 1, so its intervals all have one width."""
    outputs = to_tensor(given, "The logits")
    if outputs.ndim < 1 + (class_dim is not None) or not outputs.is_floating_point():
        raise DataError(
            f"Bare logits must be floats with the rows on axis 0, but these are {outputs.dtype} of shape "
            f"{tuple(outputs.shape)}. Give one row as in logits[:1]."
        )
    if named(task).family is not Family.MOMENTS and _are_probabilities(outputs, class_dim):
        raise DataError(
            "These values all lie between 0 and 1, so they look like probabilities, but a rule takes logits. Pass the "
            "model's outputs before the softmax or the sigmoid."
        )
    variance = 1.0 if named(task).fits_noise else None
    out = decompose(outputs[None], sources=["model"], task=named(task), class_dim=class_dim, variance=variance)
    return with_fields(out, method="bare logits")


def _are_probabilities(values: Tensor, class_dim: int | None) -> bool:
    if not values.numel() or not are_fractions(values) or values.min() == values.max():
        return False
    sums = class_dim is not None and are_distributions(values.movedim(class_dim, -1)) and bool(values.min() > 0)
    return sums or values.numel() >= ROWS_TO_TELL


def _inferred(given: Any, targets: Any, labels: bool) -> Bare:
    outputs = to_tensor(given, "The logits").to("cpu", torch.float64)
    shape = tuple(outputs.shape)
    layout = Layout(shape, -1 if len(shape) == 2 and shape[1] > 1 else None)
    if not outputs.numel() or not shape:
        raise DataError(f"The logits have no rows: their shape is {shape}.")
    if targets is None:
        try:
            return [without_targets(layout, from_logits=True).name, -1]
        except ModelError:
            raise DataError(
                f"Bare outputs of shape {shape} do not tell their task. {_DECOMPOSE} If these are scores from a "
                "result, pass the result, and name them in score=."
            ) from None
    y = joined_targets(targets, shape[0], left=False).double()
    if y.shape[:1] != shape[:1]:
        raise DataError(f"The logits have {shape[0]} rows, but the targets have shape {tuple(y.shape)}.")
    if y.numel() != outputs.numel():
        each = (Layout(shape, -axis) for axis in range(1, len(shape)))
        axes = [own.axis for own in each if squeezed(own.positions) == squeezed(y.shape) and own.n_outputs > 1]
        if len(axes) != 1:
            raise DataError(f"Logits {shape} and targets {tuple(y.shape)} do not tell the class axis. {_DECOMPOSE}")
        return [Categorical.name, axes[0]]
    y = y.masked_fill(y == OUT_OF_SCOPE, torch.nan).reshape(shape)
    long = [axis for axis in range(1, len(shape)) if shape[axis] > 1]
    if not labels and len(shape) > 2 and any((y.sum(axis) == 1).all() for axis in long):
        raise DataError(f"The targets could be one-hot classes or binary labels. {_DECOMPOSE}")
    found = from_targets(layout.flatten(outputs), layout.flatten(y), None, from_logits=True)
    if found.family is Family.CATEGORICAL:
        return [Multilabel.name if labels else found.name, -1]
    return [found.name, None]


UNCERTAINTY = "uncertainty"


@dataclass(frozen=True)
class TextReading(Reading):
    """`given` is a `Generation`, and `out` has its tokens."""

    @classmethod
    def of_text(cls, given: Any, mask: Any) -> Self:
        if mask is not None:
            raise OptionError("Generated text has its own mask. Leave mask out.")
        gen = joined(given)
        return cls(gen, gen.tokens, on_host(gen.tokens), Layout(tuple(gen.answers.shape), None), None)

    def row_scores(self, score: str | Callable[[Any], Any]) -> Tensor:
        if isinstance(score, Confidence):  # which is high where a score is low
            return 1 - self.called(score)
        if callable(score):
            return super().row_scores(score)
        named = {UNCERTAINTY: self.given.uncertainty} | self.given.scores
        check_choice("score", score, named)
        return named[score].to("cpu", torch.float64)

    def errors(self, correct: Any) -> tuple[Tensor, Tensor]:
        """Which answers are wrong, and which were judged."""
        if not is_binary(quality := quality_of(correct, len(self))):
            raise DataError("A rule counts errors, so each answer is right or wrong. Pass, say, quality >= 0.5.")
        return quality == 0, ~quality.isnan()


Group = str | int | float


def groups_of(groups: Any, rows: int) -> list[Group]:
    """A lone name or number is that of every row."""
    given = _plain(groups)
    if isinstance(given, Mapping | AbstractSet):
        raise DataError(f"groups must list each row's group in order, but it is a {type(given).__name__}.")
    names = [given] * rows if isinstance(given, str) or not isinstance(given, Iterable) else list(map(_plain, given))
    names = [name[0] if isinstance(name, list) and len(name) == 1 else name for name in names]
    if len(names) != rows:
        raise DataError(f"groups needs one entry for each of the {rows:,} rows, but has {len(names):,}.")
    for row, name in enumerate(names):
        if not isinstance(name, str | int | float) or name != name:
            raise DataError(f"A group is a name or a number, but that of row {row} is {name!r}. Give it one.")
    return names


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value.to_numpy().tolist() if _is_column(value) else value


def _is_column(value: Any) -> bool:
    return hasattr(value, "to_numpy")


def places(groups: Any, known: list[Group] | None, rows: int) -> Tensor:
    """Each row's place among the groups of a fit. A fit without any has one."""
    if (groups is None) != (known is None):
        raise DataError(f"The rule was fitted {'without' if known is None else 'with'} groups, so call it that way.")
    if known is None:
        return torch.zeros(rows, dtype=torch.long, device="cpu")
    index = {name: place for place, name in enumerate(known)}
    try:
        return torch.tensor([index[name] for name in groups_of(groups, rows)], dtype=torch.long, device="cpu")
    except KeyError as error:
        listed = ", ".join(map(repr, known[:10])) + ", …" * (len(known) > 10)
        raise DataError(
            f"The group {error} had no held-out rows, so it has no threshold. These had: {listed}."
        ) from None


def weights_of(weights: Any, rows: int) -> Tensor:
    if weights is None:
        return torch.ones(rows, dtype=torch.float64, device="cpu")
    values = to_tensor(weights, "The weights").to("cpu", torch.float64)
    if values.shape not in ((rows,), (rows, 1)):
        raise DataError(f"weights needs one number for each of the {rows:,} rows, but has shape {tuple(values.shape)}.")
    if not (values.isfinite().all() and (values >= 0).all() and values.any()):
        raise DataError("weights must be finite and at least 0, and not all 0.")
    return values.flatten()
