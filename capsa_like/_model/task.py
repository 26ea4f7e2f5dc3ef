"""What a model's outputs and a batch's targets mean, and both in the library's flat shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .._chunks import chunks
from .._errors import DataError, ModelError
from .._kernel import statistics_dtype
from .._layout import Layout
from .._likelihoods import REGRESSION
from .._probabilities import are_distributions, are_fractions, look_like_probabilities
from .batches import Batch
from .outputs import Returned
from .padding import real_tokens, spread_over

IGNORED = -100


class WrongGuess(DataError):
    """A batch has targets that the task inferred from earlier batches does not explain."""

    def __init__(self, message: str, batch: Batch | None = None):
        super().__init__(message)
        self.batch = batch


@dataclass(frozen=True)
class Reading:
    """A model's output as logits or regression means, (P, C), or draws of them, (draws, P, C)."""

    layout: Layout
    outputs: Tensor
    variance: Tensor | None
    """The noise that a heteroscedastic model predicts, shaped as `outputs`."""
    partial: bool = False
    """These are only some of the draws: the next reading has more, of the same rows."""


def stack(readings: Sequence[Reading]) -> Reading:
    """Readings of the same rows as one, along a draws axis that is added unless they have one."""
    join = torch.stack if readings[0].outputs.ndim == 2 else torch.cat
    variances = [reading.variance for reading in readings if reading.variance is not None]
    return Reading(readings[0].layout, join([r.outputs for r in readings]), join(variances) if variances else None)


@dataclass(frozen=True)
class Task:
    name: str
    class_dim: int | None
    """Counted from the end. `None`: each element of the output stands alone."""
    n_outputs: int
    from_logits: bool
    next_token: bool
    """The output at one position predicts the label at the next."""
    guessed: bool
    """The task was inferred from the values of the first targets, so later ones can overturn it."""

    def layout(self, shape: torch.Size) -> Layout:
        axis = self.class_dim
        varies = self.name in ("classification", "multilabel") and len(shape) == 2 and axis == -1
        if axis is not None and not varies and (len(shape) < -axis or shape[axis] != self.n_outputs):
            raise ModelError(
                f"The model returned shape {tuple(shape)}, where {self.n_outputs} outputs on axis {axis} were "
                "expected. Pass inputs like those of fit or of the first call, with a batch axis."
            )
        return Layout(tuple(shape), axis)

    def logits(self, returned: Returned) -> Tensor:
        """In the model's own shape."""
        output, squash = returned.output, returned.squash
        if self.from_logits:
            return output
        classes = self.name == "classification"
        if squash is not None and squash.kind == ("softmax" if classes else "sigmoid"):
            return squash.logits()
        p = output.to(statistics_dtype(output.dtype))
        limits = torch.finfo(p.dtype)
        return p.clamp(min=limits.tiny).log() if classes else p.clamp(limits.tiny, 1 - limits.eps).logit()

    def read(self, returned: Returned) -> Reading:
        logits = self.logits(returned)
        layout = self.layout(logits.shape)
        outputs = layout.flatten(logits).to(statistics_dtype(logits.dtype))
        if self.name != "heteroscedastic":
            return Reading(layout, outputs, None)
        variance = returned.second
        if variance is None or variance.numel() != logits.numel():
            got = "no variance" if variance is None else f"a variance of shape {tuple(variance.shape)}"
            raise ModelError(
                f'task="heteroscedastic" needs (mean, variance) of one shape, but the model returned a mean of shape '
                f"{tuple(logits.shape)} and {got}. Pass output_fn to return that pair."
            )
        variance = layout.flatten(variance.reshape(logits.shape)).to(outputs.dtype)
        return Reading(layout, outputs, variance.masked_fill(variance < 0, math.nan))

    def check_scale(self, returned: Returned) -> None:
        """Refuse probabilities passed as logits, the reverse, and a variance that is not one."""
        if self.name == "heteroscedastic" and returned.second is not None and (returned.second <= 0).any():
            raise ModelError(
                f"The model's variance must be positive, but it reaches {returned.second.min():.3g}. "
                "For a log variance, pass output_fn=lambda out: (out[0], out[1].exp())."
            )
        if self.name in REGRESSION:
            return
        values = self.layout(returned.output.shape).flatten(returned.output.detach())
        missing = values.isnan().any(-1)
        values = values[~missing] if missing.any() else values
        if self.from_logits:
            if returned.squash is not None or look_like_probabilities(values, self.name):
                raise ModelError("The model returned probabilities, not logits. Pass from_logits=False.")
        elif not are_fractions(values):
            raise ModelError(
                f"from_logits=False needs probabilities, but the model's outputs span {values.min():.3g} to "
                f"{values.max():.3g}. Leave from_logits=True for logits and for log-probabilities."
            )
        elif self.name == "classification" and not all(
            are_distributions(values[part]) for part in chunks(len(values), cost=values.shape[1])
        ):
            raise ModelError(
                "With from_logits=False, class probabilities must sum to 1, and the model's do not. "
                'For independent sigmoids pass task="multilabel"; otherwise check class_dim.'
            )

    def targets(self, batch: Batch, reading: Reading, real: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Checks a training batch. Gives its targets, (P, C), and which positions have any, (P,).

        Outside classification, an output with no target gets NaN. `real` marks the positions or the outputs that are
        not padding, where the batch's own mask does not say.
        """
        layout, outputs, targets = reading.layout, reading.outputs, batch.required_targets()
        require_finite("inputs", batch, *batch.inputs.tensors)
        self.require_usable(batch, outputs, reading.variance)
        require_no_infinite_targets(batch)
        if real is None and (tokens := real_tokens(batch.inputs.kwargs, layout)) is not None:
            real = spread_over(tokens, layout.positions)
        if self.name == "classification" and _squeezed(targets.shape) == _squeezed(layout.positions):
            return self._labels(targets.reshape(layout.positions), batch, outputs, real)
        if _squeezed(targets.shape) != _squeezed(layout.shape):
            raise DataError(
                f"The targets of {batch.name} have shape {tuple(targets.shape)}, which does not suit "
                f"task={self.name!r} with outputs of shape {layout.shape}. Check task and class_dim, "
                "or reshape the outputs with output_fn."
                + repeat_advice(targets.shape, layout)
                * (self.name in REGRESSION)
            )
        flat = layout.flatten(targets.reshape(layout.shape)).to(outputs.dtype)
        # Where a regression's row is one position, −100 is a value like any other.
        if self.name not in REGRESSION or not layout.one_a_row:
            flat = flat.masked_fill(flat == IGNORED, math.nan)
        if real is not None:
            flat = flat.masked_fill(~real.reshape(len(flat), -1), math.nan)
        present = ~flat.isnan()
        keep = present.all(-1) if self.name == "classification" else present.any(-1)
        if self.name in REGRESSION:
            return flat, keep
        used = flat[keep] if self.name == "classification" else flat[present]
        if self.guessed and not explains(self.name, used):
            raise WrongGuess(
                f"The first targets suggest task={self.name!r}, but not those of {batch.name}. Pass task.", batch
            )
        if ((used < 0) | (used > 1)).any():
            raise DataError(
                f"task={self.name!r} needs targets from 0 to 1, but those of {batch.name} span {used.min():g} to "
                f'{used.max():g}. Recode the labels, or pass task="regression" for real values.'
            )
        if self.name != "classification":
            return flat, keep
        if not explains(self.name, used):
            raise DataError(
                f"One-hot or soft class targets must sum to 1, and those of {batch.name} do not. "
                'For several labels per row pass task="multilabel", and for real values task="regression".'
            )
        return (flat / flat.sum(-1, keepdim=True)).masked_fill(~keep[:, None], 0), keep

    def require_usable(self, batch: Batch, outputs: Tensor, variance: Tensor | None) -> None:
        """A logit of −∞ is a class that the model rules out."""
        if self.name == "classification" and not _is_finite(outputs):
            outputs = outputs.amax(-1)
        require_finite("model's outputs", batch, outputs, variance)

    def _labels(self, labels: Tensor, batch: Batch, outputs: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        labels = labels.nan_to_num(IGNORED) if labels.is_floating_point() else labels
        if labels.is_floating_point() and (labels != labels.round()).any():
            raise DataError(
                f"The model has {outputs.shape[-1]} outputs, and {batch.name} has one real-valued target for each "
                "prediction, which cannot be a class label. To use one output, pick it with output_fn."
                + repeat_advice(labels.shape, Layout((*labels.shape, outputs.shape[-1]), -1))
            )
        labels, classes = labels.long(), outputs.shape[-1]
        padding = None if real is None else ~real.reshape(labels.shape)
        labels = labels if padding is None else labels.masked_fill(padding, IGNORED)
        if self.next_token:
            labels = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
            labels = labels if padding is None else labels.masked_fill(padding, IGNORED)
        labels = labels.flatten()
        keep = labels != IGNORED
        wrong = labels[keep & ((labels < 0) | (labels >= classes))]
        if len(wrong):
            raise DataError(
                f"Label {int(wrong[0])} in {batch.name} is out of range: the model has {classes} classes, so labels "
                f"run from 0 to {classes - 1}, or are {IGNORED} to be ignored."
            )
        return outputs.new_zeros(outputs.shape[-2:]).scatter_(1, labels.clamp(min=0)[:, None], 1), keep


def repeat_advice(targets: Sequence[int], layout: Layout) -> str:
    """For several outputs and one target."""
    if math.prod(targets) * layout.n_outputs != math.prod(layout.shape):
        return ""
    return (
        " If they all predict that target, as quantiles do, repeat it for each: "
        f"y.reshape(-1, 1).expand(-1, {layout.n_outputs})."
        + " For a mean and a log variance, pass output_fn=lambda out: (out[:, :1], out[:, 1:].exp())."
        * (layout.n_outputs == 2)
    )


def explains(task: str, targets: Tensor) -> bool:
    """Whether targets (P, C) are one-hot or soft in classification, and 0 or 1 in the other tasks with labels."""
    if task == "classification":
        return bool((targets >= 0).all() and ((targets.sum(-1) - 1).abs() <= 0.01).all())
    return bool(((targets == 0) | (targets == 1)).all())


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_finite(tensor: Tensor) -> bool:
    """A finite sum settles it with no copy of a large tensor."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def require_no_infinite_targets(batch: Batch) -> None:
    if (targets := batch.required_targets()).is_floating_point() and targets.isinf().any():
        raise DataError(f"The targets in {batch.name} hold infinite values. Set them to NaN to leave them out.")


def require_finite(what: str, batch: Batch, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.is_floating_point() and not _is_finite(tensor):
            raise DataError(f"The {what} in {batch.name} hold NaN or infinite values. Remove or repair those rows.")
