"""A result beside its targets, in flat shapes and float64 on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._data.batches import Batch, is_array, to_tensor
from .._data.checks import EXTRAS
from .._data.targets import flat_targets
from .._errors import DataError, OptionError, WrongTypeError, check_choice, check_integer
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput, map_fields, with_fields
from .._likelihoods.classification import Multilabel
from .._likelihoods.criteria import Meaning
from .._likelihoods.likelihood import IGNORED, is_out_of_scope, likelihood_of
from .._model.inputs import Inputs, largest, padded, pads_left, spread_over
from .._model.task import FlatOutputs, Task

_FIELDS = ("epistemic", "total", "aleatoric", "prediction_std")


def on_host(out: Any, name: str = "out") -> UncertaintyOutput:
    if not isinstance(out, UncertaintyOutput):
        raise WrongTypeError(
            f"{name} must be a wrapper's result, but it is a {type(out).__name__}. Pass all that its predict, or "
            "generate, returned."
        )
    if out.total.ndim < 1 + isinstance(likelihood_of(out), Multilabel):
        raise DataError(f"{name} is one row without its row axis. Index it with a slice, as in out[:1].")
    extras = {name: _on_host(values) for name, values in out.extras.items()}
    mask = None if out.mask is None else out.mask.cpu()
    return with_fields(map_fields(_on_host, out), mask=mask, extras=extras, index=None)


def _on_host(values: Tensor) -> Tensor:
    return (values.detach() if values.requires_grad else values).to("cpu", torch.float64)


def layout_of(out: UncertaintyOutput) -> Layout:
    return likelihood_of(out).layout_of(out)


def is_categorical(out: UncertaintyOutput) -> bool:
    return likelihood_of(out).family is Family.CATEGORICAL


def has_real_targets(out: UncertaintyOutput) -> bool:
    return likelihood_of(out).family is Family.MOMENTS


def require_means(out: UncertaintyOutput, who: str) -> None:
    if not likelihood_of(out).predicts_the_mean:
        raise OptionError(
            f"{who} takes the prediction for the target's mean, which it is not under task={out.task!r}. "
            "Use evaluate, or a model that predicts the mean."
        )


def counted(out: UncertaintyOutput, mask: Any = None) -> Tensor:
    """A mask of each row's real tokens or pixels, shaped as `total`. `None` takes the result's own."""
    own = out.mask if mask is None else to_tensor(mask, "The values of mask").to(out.total.device)
    if own is None:
        return torch.ones_like(out.total, dtype=torch.bool)
    if own.ndim < 2 or own.shape != (shape := out.total.shape)[: own.ndim]:
        raise DataError(
            f"mask needs a value for each token or pixel of {tuple(out.total.shape)}, but is {tuple(own.shape)}."
        )
    if own.dtype != torch.bool and not ((own == 0) | (own == 1)).all():
        raise DataError(
            f"mask must be 1 at real tokens or pixels and 0 at padding, but it spans {own.min():g} to {own.max():g}. "
            "For an additive mask, pass mask == 0."
        )
    return spread_over(own.bool(), shape)


def by_row(values: Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values[:, None]


def field_of(out: UncertaintyOutput, name: str) -> Tensor:
    """A field or a component, shaped as `total`, or an extra, which has one value a row."""
    if name in _FIELDS:
        values = getattr(out, name)
        return values if values.shape == out.total.shape else values.mean(layout_of(out).axis)
    if name == "novelty" and out.novelty is None:
        raise DataError("This result has no novelty. Use capsa_like.wrap or NoveltyWrapper, or another score.")
    others = out.components | {key: own for key, own in out.extras.items() if key not in EXTRAS}
    check_choice("score", name, [*_FIELDS, *others])
    return others[name]


def row_scores(out: UncertaintyOutput, score: str, mask: Any = None) -> Tensor:
    """The mean of `field_of` over each row's real outputs, (rows,)."""
    values = field_of(out, score)
    used = None if values.ndim == 1 and mask is None else counted(out, mask)
    return values if used is None or values.ndim == 1 else row_means(values, used)


def row_means(values: Tensor, used: Tensor) -> Tensor:
    return by_row(values.where(used, 0)).sum(1) / by_row(used).sum(1).clamp(min=1)


def log_probabilities(out: UncertaintyOutput, layout: Layout) -> Tensor:
    """(P, L, K): one choice among C classes, or C labels that each choose between 0 and 1."""
    logits = layout.flatten(out.logits)
    return logits[:, None] if is_categorical(out) else F.logsigmoid(torch.stack([-logits, logits], -1))


def require_known(out: UncertaintyOutput, name: str = "out", score: str = "total") -> None:
    if not len(out):
        raise DataError(f"{name} has no rows.")
    if rows := row_scores(out, score).isfinite().logical_not().nonzero()[:, 0].tolist():
        raise DataError(
            f"{name} is NaN or infinite in {len(rows)} of its rows, first in row {rows[0]}. Leave them out."
        )


def joined_targets(targets: Any, rows: int, *, left: bool) -> Tensor:
    """A list of rows or of batches may differ in length."""
    if targets is None:
        raise DataError("This needs the rows' targets, but they are None.")
    if not (isinstance(targets, Sequence) and len(targets) and (is_array(targets[0]) or isinstance(targets[0], list))):
        return to_tensor(targets, "The targets").cpu()
    parts = [to_tensor(part, "The targets").cpu().double() for part in targets]
    if len({part.ndim for part in parts}) > 1:
        raise DataError("The parts of the targets differ in their numbers of axes. Pass all as rows, or as batches.")
    parts = [part[None] for part in parts] if len(parts) == rows or not parts[0].ndim else parts
    shape = largest(parts)[1:]
    return torch.cat([padded(part, shape, torch.nan, left=left) for part in parts])


def _at_real_tokens(mask: Tensor | None, targets: Tensor, ignore_index: int | None) -> Tensor:
    """Labels that are padded in another way than the result, moved to its real tokens."""
    if mask is None or mask.ndim != 2 or targets.shape[:2] != mask.shape:
        return targets
    codes = targets.isnan() | (targets == IGNORED) | (targets == (IGNORED if ignore_index is None else ignore_index))
    given, width = ~codes.reshape(*mask.shape, -1).all(2), mask.shape[1]
    (first, stop), (start, end) = _extent(given), _extent(mask)
    has_any = given.any(1, keepdim=True)
    if not (given & ~mask).any() or (has_any & (stop - first > end - start)).any():  # then padding has labels too
        return targets
    # They start at the first column, or end at the last, or have a label for a row's first and last token.
    whole = [first - start] if (~has_any | (stop - first == end - start)).all() else []
    for shifts in (*whole, -start, width - end):
        places = (torch.arange(width, device="cpu") + shifts) % width
        if not (given.gather(1, places) & ~mask).any():
            return targets.gather(1, spread_over(places, targets.shape))
    raise DataError(
        "The labels are padded in another way than the result, so they cannot be matched with its tokens. Pass them "
        "as a list of rows without padding."
    )


def _extent(marked: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first marked column, and one past its last."""
    return marked.byte().argmax(1, keepdim=True), marked.shape[1] - marked.flip(1).byte().argmax(1, keepdim=True)


@dataclass(frozen=True)
class Labelled:
    out: UncertaintyOutput
    layout: Layout
    targets: Tensor
    """(P, C), with NaN for an output that has none."""
    keep: Tensor
    """The positions that are in scope, and not ignored, (P,)."""
    out_of_scope: Tensor
    """Those for which every answer is wrong, (P,)."""
    target_axes: int
    """How many the targets had as they were given."""

    @classmethod
    def of(cls, out: Any, targets: Any, *, next_token: bool = False, ignore_index: int | None = None) -> "Labelled":
        require_known(out := on_host(out))
        index = out.ignore_index if ignore_index is None else check_integer("ignore_index", ignore_index)
        targets = _at_real_tokens(out.mask, joined_targets(targets, len(out), left=pads_left(out.mask)), index)
        if targets.numel() % len(out):
            raise DataError(f"out has {len(out)} rows, but the targets have shape {tuple(targets.shape)}.")
        layout, outside = layout_of(out), is_out_of_scope(targets)
        targets = targets.double().masked_fill(outside, torch.nan) if outside.any() else targets
        task = Task(likelihood_of(out), layout.axis, layout.n_outputs, next_token, declared=Meaning(ignore_index=index))
        batch = Batch(Inputs((), {}), targets.reshape(1) if not targets.ndim else targets, None, "the held-out data")
        real = None if out.mask is None else counted(out)
        real = real if real is None or is_categorical(out) else layout.flatten(real)
        predictions = FlatOutputs(
            layout, layout.flatten(out.prediction).nan_to_num(), None
        )  # padding can hold anything
        flat, keep = flat_targets(task, batch, predictions, real)
        each = outside.numel() == len(keep)
        outside = outside.flatten() if each else layout.flatten(outside.reshape(layout.shape)).any(1)
        outside = F.pad(outside.view(len(out), -1)[:, 1:], (0, 1)).flatten() if next_token else outside
        outside = outside if real is None else outside & real.reshape(len(keep), -1).any(1)
        flat = flat if is_categorical(out) else flat.masked_fill(outside[:, None], torch.nan)
        labelled = cls(out, layout, flat, keep & ~outside, outside, targets.ndim)
        if is_categorical(out) and len(layout.positions) == 2 and not (next_token or task.likelihood.classes_vary):
            labelled._require_aligned()
        return labelled

    def _require_aligned(self) -> None:
        """A language model's labels, as its own loss takes them, are one place behind its predictions."""
        rows, log_p = len(self.out), self.layout.flatten(self.out.logits)
        labels, keep = self.targets.argmax(1).view(rows, -1, 1), self.keep.view(rows, -1)
        both, early = keep[:, :-1] & keep[:, 1:], log_p.unflatten(0, (rows, -1))[:, :-1]
        own, later = (-early.gather(2, part)[both].clamp(min=-50) for part in (labels[:, :-1], labels[:, 1:]))
        if len(gain := own - later) >= 10 and gain.mean() > max(0.2 * own.mean(), 4 * gain.std() / len(gain) ** 0.5):
            raise DataError(
                f"Each prediction suits the next label (NLL {later.mean():.3g}) far better than its own "
                f"({own.mean():.3g}), as a causal language model's do. Shift the labels: "
                "F.pad(labels[:, 1:], (0, 1), value=-100)."
            )

    @property
    def present(self) -> Tensor:
        """Which choices have a target, (P, L), as `log_probabilities` lays them out."""
        return self.keep[:, None] if is_categorical(self.out) else ~self.targets.isnan()

    @property
    def labelled_rows(self) -> Tensor:
        return (self.keep | self.out_of_scope).view(len(self.out), -1).any(1)

    @property
    def regression(self) -> bool:
        return has_real_targets(self.out)

    @property
    def distributions(self) -> Tensor:
        """The targets, shaped as `log_probabilities`."""
        y = self.targets.nan_to_num() * self.keep[:, None]
        return y[:, None] if is_categorical(self.out) else torch.stack([1 - y, y], -1)

    @property
    def residuals(self) -> Tensor:
        return self.targets - self.layout.flatten(self.out.prediction)

    @property
    def variances(self) -> Tensor:
        return self.layout.flatten(self.out.total)
