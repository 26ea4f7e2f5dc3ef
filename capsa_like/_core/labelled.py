"""Read a finished result: its score for each row, and its predictions beside their targets.

Metrics, plots and decision rules all start here, in float64 on the CPU. P counts the positions of all rows (a row, a
token or a pixel each), and C the outputs at one position. Labels are laid out as (P, L, K), with L choices among K
values: one choice among C classes, or C binary labels that each choose between 0 and 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._data.batches import Batch, is_array, to_tensor
from .._data.checks import SKETCH_EXTRAS
from .._data.targets import flat_targets
from .._errors import DataError, OptionError, WrongTypeError, check_choice, check_integer
from .._kernel.arrays import index_of, require_same_order
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput, map_values, with_fields
from .._likelihoods.classification import Multilabel
from .._likelihoods.criteria import LossSpec
from .._likelihoods.likelihood import IGNORED, is_out_of_scope, likelihood_of
from .._model.inputs import Inputs, expand_mask, largest_shape, pad_to_shape, pads_left
from .._model.task import FlatOutputs, Task
from .structured import StructuredResult

_SCORE_FIELDS = ("epistemic", "total", "aleatoric", "prediction_std")


@dataclass(frozen=True)
class Labelled:
    """A result with its targets, flattened to positions."""

    out: UncertaintyOutput
    layout: Layout
    targets: Tensor  # (P, C), with NaN for an output that has none
    has_target: Tensor  # (P,): the position is neither padding, ignored nor out of scope
    out_of_scope: Tensor  # (P,): every prediction is wrong here
    target_axes: int  # how many axes the user's targets had

    @classmethod
    def of(cls, out: Any, targets: Any, *, next_token: bool = False, ignore_index: int | None = None) -> "Labelled":
        """Check the user's targets as `fit` would. With `next_token`, position t predicts the label at t + 1."""
        require_aligned(out, targets)
        out = on_host(out)
        likelihood_of(out).require_targets("A comparison with targets")
        require_finite_scores(out)
        ignore_index = out.ignore_index if ignore_index is None else check_integer("ignore_index", ignore_index)
        targets = join_targets(targets, len(out), left=pads_left(out.mask))
        targets = _align_with_tokens(targets, out.mask, ignore_index)
        if targets.numel() % len(out):
            raise DataError(f"out has {len(out)} rows, but the targets have shape {tuple(targets.shape)}.")
        out_of_scope = is_out_of_scope(targets)
        if out_of_scope.any():
            targets = targets.double().masked_fill(out_of_scope, torch.nan)

        layout, likelihood, valid = layout_of(out), likelihood_of(out), None
        if out.mask is not None:
            valid = valid_mask(out) if is_categorical(out) else layout.flatten(valid_mask(out))
        task = Task(
            likelihood, layout.axis, layout.n_outputs, next_token, loss_spec=LossSpec(ignore_index=ignore_index)
        )
        batch = Batch(Inputs((), {}), torch.atleast_1d(targets), None, "the held-out data")
        predictions = layout.flatten(out.prediction).nan_to_num()  # padding can hold anything
        flat, has_target = flat_targets(task, batch, FlatOutputs(layout, predictions, None), valid)

        if out_of_scope.numel() == len(flat):
            out_of_scope = out_of_scope.flatten()
        else:
            out_of_scope = layout.flatten(out_of_scope.reshape(layout.shape)).any(1)
        if next_token:
            out_of_scope = F.pad(out_of_scope.view(len(out), -1)[:, 1:], (0, 1)).flatten()
        if valid is not None:
            out_of_scope = out_of_scope & valid.reshape(len(flat), -1).any(1)
        if not is_categorical(out):
            flat = flat.masked_fill(out_of_scope[:, None], torch.nan)
        labelled = cls(out, layout, flat, has_target & ~out_of_scope, out_of_scope, targets.ndim)
        if is_categorical(out) and len(layout.positions) == 2 and not (next_token or likelihood.classes_vary):
            labelled._require_shifted_labels()
        return labelled

    def _require_shifted_labels(self) -> None:
        """Refuse a language model's labels that are not shifted, so that each is one place behind its prediction."""
        rows = len(self.out)
        labels, has_target = self.targets.argmax(1).view(rows, -1, 1), self.has_target.view(rows, -1)
        pairs = has_target[:, :-1] & has_target[:, 1:]
        log_p = self.layout.flatten(self.out.logits).unflatten(0, (rows, -1))[:, :-1]
        same_nll, next_nll = (-log_p.gather(2, y)[pairs].clamp(min=-50) for y in (labels[:, :-1], labels[:, 1:]))
        gain = same_nll - next_nll
        if len(gain) >= 10 and gain.mean() > max(0.2 * same_nll.mean(), 4 * gain.std() / len(gain) ** 0.5):
            raise DataError(
                f"Each prediction suits the next label (NLL {next_nll.mean():.3g}) far better than its own "
                f"({same_nll.mean():.3g}), as a causal language model's do. Shift the labels: "
                "F.pad(labels[:, 1:], (0, 1), value=-100)."
            )

    @property
    def present(self) -> Tensor:
        """Which choices, (P, L), or regression outputs, (P, C), have a target."""
        return self.has_target[:, None] if is_categorical(self.out) else ~self.targets.isnan()

    @property
    def labelled_rows(self) -> Tensor:
        """Which rows have any target, counting those that are out of scope, (rows,)."""
        return (self.has_target | self.out_of_scope).view(len(self.out), -1).any(1)

    @property
    def is_regression(self) -> bool:
        return has_real_targets(self.out)

    @property
    def distributions(self) -> Tensor:
        """The labels as probabilities, (P, L, K)."""
        y = self.targets.nan_to_num() * self.has_target[:, None]
        return y[:, None] if is_categorical(self.out) else torch.stack([1 - y, y], -1)

    @property
    def residuals(self) -> Tensor:
        return self.targets - self.layout.flatten(self.out.prediction)


def require_aligned(out: Any, targets: Any) -> None:
    """Refuse pandas targets whose rows are in another order than the result's."""
    if isinstance(out, UncertaintyOutput) and out.index is not None:
        require_same_order("The result and the targets", out.index, index_of(targets))


def join_targets(targets: Any, rows: int, *, left: bool) -> Tensor:
    """Make one tensor of the targets. A list of rows or batches is padded with NaN, on the left if `left`."""
    if targets is None:
        raise DataError("This needs the rows' targets, but they are None.")
    if not is_list_of_arrays(targets):
        return to_tensor(targets, "The targets").cpu()
    parts = [to_tensor(part, "The targets").cpu().double() for part in targets]
    if len({part.ndim for part in parts}) > 1:
        raise DataError("The parts of the targets differ in their numbers of axes. Pass all as rows, or as batches.")
    if len(parts) == rows or not parts[0].ndim:
        parts = [part[None] for part in parts]
    shape = largest_shape(parts)[1:]
    return torch.cat([pad_to_shape(part, shape, torch.nan, left=left) for part in parts])


def is_list_of_arrays(values: Any) -> bool:
    return isinstance(values, Sequence) and len(values) > 0 and (is_array(values[0]) or isinstance(values[0], list))


def _align_with_tokens(targets: Tensor, mask: Tensor | None, ignore_index: int | None) -> Tensor:
    """Move each row's labels onto the real tokens of `mask`, if the two are padded on different sides."""
    if mask is None or mask.ndim != 2 or targets.shape[:2] != mask.shape:
        return targets
    missing = targets.isnan() | (targets == IGNORED)
    if ignore_index is not None:
        missing |= targets == ignore_index
    has_label, width = ~missing.reshape(*mask.shape, -1).all(2), mask.shape[1]
    (label_start, label_stop), (token_start, token_stop) = _true_range(has_label), _true_range(mask)
    surplus = ((label_stop - label_start) - (token_stop - token_start))[has_label.any(1)]
    if not (has_label & ~mask).any() or (surplus > 0).any():  # they line up already, or the padding has labels too
        return targets
    shifts = [-token_start, width - token_stop]  # the labels are padded on the right, or on the left
    if not surplus.any():  # each row's first and last token have a label
        shifts.insert(0, label_start - token_start)
    for shift in shifts:
        columns = (torch.arange(width, device="cpu") + shift) % width
        if not (has_label.gather(1, columns) & ~mask).any():
            return targets.gather(1, expand_mask(columns, targets.shape))
    raise DataError(
        "The labels are padded in another way than the result, so they cannot be matched with its tokens. Pass them "
        "as a list of rows without padding."
    )


def _true_range(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's first true column, and one past its last, both (rows, 1)."""
    return mask.byte().argmax(1, keepdim=True), mask.shape[1] - mask.flip(1).byte().argmax(1, keepdim=True)


def on_host(out: Any, name: str = "out") -> UncertaintyOutput:
    """Check that the argument `name` is a batch of results, and return it detached, in float64 on the CPU."""
    if isinstance(out, StructuredResult):
        raise WrongTypeError(
            f"This needs one prediction for each row, token or pixel, so it takes no {type(out).__name__}."
        )
    if not isinstance(out, UncertaintyOutput):
        raise WrongTypeError(
            f"{name} must be a wrapper's result, but it is a {type(out).__name__}. Pass all that its predict, or "
            "generate, returned."
        )
    if out.total.ndim < (2 if isinstance(likelihood_of(out), Multilabel) else 1):
        raise DataError(f"{name} is one row without its row axis. Index it with a slice, as in out[:1].")

    mask = None if out.mask is None else out.mask.cpu()
    return with_fields(map_values(_to_host, out), mask=mask, index=None)


def _to_host(values: Tensor) -> Tensor:
    return (values.detach() if values.requires_grad else values).to("cpu", torch.float64)


def layout_of(out: UncertaintyOutput) -> Layout:
    return likelihood_of(out).layout_of(out)


def is_categorical(out: UncertaintyOutput) -> bool:
    return likelihood_of(out).family is Family.CATEGORICAL


def has_real_targets(out: UncertaintyOutput) -> bool:
    return likelihood_of(out).family is Family.MOMENTS


def require_means(out: UncertaintyOutput, caller: str) -> None:
    likelihood_of(out).require_targets(caller)
    if not likelihood_of(out).predicts_the_mean:
        raise OptionError(
            f"{caller} takes the prediction for the target's mean, which it is not under task={out.task!r}. "
            "Use evaluate, or a model that predicts the mean."
        )


def require_finite_scores(out: UncertaintyOutput, name: str = "out", score: str = "total") -> None:
    if not len(out):
        raise DataError(f"{name} has no rows.")
    if rows := row_scores(out, score).isfinite().logical_not().nonzero()[:, 0].tolist():
        raise DataError(
            f"{name} is NaN or infinite in {len(rows)} of its rows, first in row {rows[0]}. Leave them out."
        )


def valid_mask(out: UncertaintyOutput, mask: Any = None) -> Tensor:
    """Return which entries of `out.total` are not padding, by the user's `mask` or else by `out.mask`."""
    mask = out.mask if mask is None else to_tensor(mask, "The values of mask").to(out.total.device)
    if mask is None:
        return torch.ones_like(out.total, dtype=torch.bool)
    shape = out.total.shape
    if mask.ndim < 2 or mask.shape != shape[: mask.ndim]:
        raise DataError(f"mask needs a value for each token or pixel of {tuple(shape)}, but is {tuple(mask.shape)}.")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise DataError(
            f"mask must be 1 at real tokens or pixels and 0 at padding, but it spans {mask.min():g} to {mask.max():g}. "
            "For an additive mask, pass mask == 0."
        )
    return expand_mask(mask.bool(), shape)


def field_of(out: UncertaintyOutput, name: str) -> Tensor:
    """Look up a score by name: a field or a component, shaped as `total`, or an extra, which is (rows,)."""
    if name in _SCORE_FIELDS:
        likelihood_of(out).require_targets(f"The score {name!r}")
        values = getattr(out, name)
        return values if values.shape == out.total.shape else values.mean(layout_of(out).axis)
    if name == "novelty" and out.novelty is None:
        raise DataError("This result has no novelty. Use capsa_like.wrap or NoveltyWrapper, or another score.")
    others = out.components | {key: values for key, values in out.extras.items() if key not in SKETCH_EXTRAS}
    check_choice("score", name, [*_SCORE_FIELDS, *others])
    return others[name]


def row_scores(out: UncertaintyOutput, score: str) -> Tensor:
    """Average the named score over each row's outputs, without the padding, to (rows,)."""
    values = field_of(out, score)
    return row_means(values, valid_mask(out)) if values.ndim > 1 else values


def row_means(values: Tensor, mask: Tensor) -> Tensor:
    """Average each row's values where `mask` is true. A row with none gets 0."""
    return flatten_rows(values.where(mask, 0)).sum(1) / flatten_rows(mask).sum(1).clamp(min=1)


def flatten_rows(values: Tensor) -> Tensor:
    """Reshape (rows, ...) to (rows, values in a row)."""
    return values.flatten(1) if values.ndim > 1 else values[:, None]


def log_probabilities(out: UncertaintyOutput, layout: Layout) -> Tensor:
    """Return the predicted log probability of each value of each label, (P, L, K)."""
    logits = layout.flatten(out.logits)
    return logits[:, None] if is_categorical(out) else F.logsigmoid(torch.stack([-logits, logits], -1))
