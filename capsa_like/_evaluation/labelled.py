"""A result beside its targets, in flat shapes and float64 on the CPU."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._errors import DataError, WrongTypeError, check_choice
from .._layout import Layout
from .._likelihoods import REGRESSION
from .._model.batches import Batch, Inputs, to_tensor
from .._model.task import Reading, Task
from .._output import UncertaintyOutput, map_fields


def on_host(out: Any, name: str = "out") -> UncertaintyOutput:
    if not isinstance(out, UncertaintyOutput):
        raise WrongTypeError(f"{name} must be a wrapper's result, but it is a {type(out).__name__}. Use its predict.")
    if out.total.ndim < 1 + (out.task == "multilabel"):
        raise DataError(f"{name} is one row without its row axis. Index it with a slice, as in out[:1].")
    return map_fields(lambda field: field.detach().cpu().double(), out)


def layout_of(out: UncertaintyOutput) -> Layout:
    """The class axis is the one that `total` lacks. If several are as long, the probabilities sum to 1 along it."""
    shape = tuple(out.prediction.shape)
    if out.task != "classification":
        return Layout(shape, -1 if len(shape) == 2 else None)
    layouts = [Layout(shape, -axis) for axis in range(1, len(shape))]
    fitting = [layout for layout in layouts if layout.positions == out.total.shape]
    return min(fitting, key=lambda layout: float((out.prediction.sum(layout.axis) - 1).abs().nansum()))


def counted(out: UncertaintyOutput, mask: Any) -> Tensor:
    """A mask of each row's real tokens or pixels, shaped as `total`. `None` counts them all."""
    if mask is None:
        return torch.ones_like(out.total, dtype=torch.bool)
    own, shape = to_tensor(mask, "The values of mask").to(out.total.device).bool(), out.total.shape
    if own.ndim < 2 or own.shape != shape[: own.ndim]:
        raise DataError(f"mask needs a value for each token or pixel of {tuple(shape)}, but is {tuple(own.shape)}.")
    return own[(..., *[None] * (len(shape) - own.ndim))].expand(shape)


def padding_mask(out: UncertaintyOutput, inputs: Inputs) -> Tensor | None:
    """The `attention_mask` of a call, if the output has a prediction for each of its tokens."""
    mask = inputs.kwargs.get("decoder_" * ("decoder_input_ids" in inputs.kwargs) + "attention_mask")
    return mask if isinstance(mask, Tensor) and out.logits.ndim > 2 and mask.shape == out.total.shape[:2] else None


def by_row(values: Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values[:, None]


def row_scores(out: UncertaintyOutput, score: str, mask: Any = None) -> Tensor:
    """The mean of "total" or "epistemic" over each row's outputs, (rows,)."""
    check_choice("score", score, ["epistemic", "total"])
    used = by_row(counted(out, mask))
    return by_row(getattr(out, score)).where(used, 0).sum(1) / used.sum(1).clamp(min=1)


def log_probabilities(out: UncertaintyOutput, layout: Layout) -> Tensor:
    """(P, L, K): one choice among C classes, or C labels that each choose between 0 and 1."""
    logits = layout.flatten(out.logits)
    return logits[:, None] if out.task == "classification" else F.logsigmoid(torch.stack([-logits, logits], -1))


def require_known(out: UncertaintyOutput, name: str = "out") -> None:
    if not len(out):
        raise DataError(f"{name} has no rows.")
    if rows := row_scores(out, "total").isfinite().logical_not().nonzero()[:, 0].tolist():
        raise DataError(
            f"{name} is NaN or infinite in {len(rows)} of its rows, first in row {rows[0]}. Leave them out."
        )


@dataclass(frozen=True)
class Labelled:
    out: UncertaintyOutput
    layout: Layout
    targets: Tensor
    """(P, C)"""
    keep: Tensor
    """The positions that are not ignored, (P,)."""

    @classmethod
    def of(cls, out: Any, targets: Any, *, next_token: bool = False) -> "Labelled":
        out, targets = on_host(out), to_tensor(targets, "The targets").cpu()
        require_known(out)
        if targets.numel() % len(out):
            raise DataError(f"out has {len(out)} rows, but the targets have shape {tuple(targets.shape)}.")
        layout = layout_of(out)
        task = Task(out.task, layout.axis, layout.n_outputs, True, next_token, False)
        batch = Batch(Inputs((out.total,), {}), targets, None, "the held-out data")
        return cls(out, layout, *task.targets(batch, Reading(layout, layout.flatten(out.prediction), None)))

    @property
    def regression(self) -> bool:
        return self.out.task in REGRESSION

    @property
    def distributions(self) -> Tensor:
        """The targets, shaped as `log_probabilities`."""
        y = self.targets * self.keep[:, None]
        return y[:, None] if self.out.task == "classification" else torch.stack([1 - y, y], -1)

    @property
    def residuals(self) -> Tensor:
        return self.targets - self.layout.flatten(self.out.prediction)

    @property
    def variances(self) -> Tensor:
        return self.layout.flatten(self.out.total)
