"""Flatten a batch's targets to (P, C), for P positions with C outputs each, and check them against the outputs.

A missing target is NaN. Inputs may hold NaN or infinite values too, if the model fills them in before they meet a
weight.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._likelihoods.classification import one_target_advice
from .._likelihoods.inference import resolution_advice
from .._likelihoods.likelihood import IGNORED, is_out_of_scope
from .._model.inputs import Inputs, expand_mask, token_mask_from_arguments
from .._model.operations import differentiable_copy
from .._model.run import RecurrentBackward, Runner
from .._model.task import FlatOutputs, Task
from .._model.trials import try_or_none
from .batches import Batch


def flat_targets(task: Task, batch: Batch, reading: FlatOutputs, real: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Check a training batch. Return its targets, (P, C), and a mask of the positions that have any, (P,).

    Outside classification, an output with no target gets NaN. `real` marks the positions or the outputs that are
    not padding, where the batch's own mask does not say.
    """
    likelihood, layout, outputs = task.likelihood, reading.layout, reading.outputs
    given = None if batch.self_labelled else batch.required_targets()
    require_finite("model's outputs", batch, outputs if is_finite(outputs) else likelihood.must_be_finite(outputs))
    require_finite("model's outputs", batch, reading.variance)
    arguments = batch.inputs.by_name(batch.argument_names)
    if real is None and (tokens := token_mask_from_arguments(arguments, layout)) is not None:
        real = expand_mask(tokens.to(outputs.device), layout.positions)
    if given is None:  # the model's predictions stand for the targets
        mask = outputs.new_ones(len(outputs), dtype=torch.bool) if real is None else real.flatten()
        return likelihood.mean(outputs), mask
    require_no_infinite_targets(batch)
    if is_out_of_scope(given).any():
        raise DataError(
            f"Some targets in {batch.name} are OUT_OF_SCOPE, which a fit cannot learn from. Leave them out."
        )
    if layout.axis is not None and squeezed(given.shape) == squeezed(layout.positions):
        labels = _one_per_position(task, given.reshape(layout.positions), layout, outputs.dtype, real)
        if (flat := likelihood.from_one_target(labels, layout.n_outputs, batch.name)) is not None:
            return flat, ~labels.isnan()
    if squeezed(given.shape) != squeezed(layout.shape):
        advice = resolution_advice(layout.shape, given.shape)
        if task.family is Family.MOMENTS and given.numel() == len(outputs):
            advice = one_target_advice(layout.n_outputs) + advice
        raise DataError(
            f"The targets of {batch.name} have shape {tuple(given.shape)}, which does not suit "
            f"task={likelihood.name!r} with outputs of shape {layout.shape}. Check task and class_dim, "
            f"or reshape the outputs with output_fn.{advice}"
        )
    flat = layout.flatten(given.reshape(layout.shape)).to(outputs.dtype)
    is_one_hot = task.family is Family.CATEGORICAL
    flat = _mask_ignored(task, flat, layout, use_ignore_index=not is_one_hot)
    if real is not None:
        flat = flat.masked_fill(~real.reshape(len(flat), -1), math.nan)
    return likelihood.checked_targets(flat, batch.name, guessed=task.is_guessed)


def _one_per_position(task: Task, targets: Tensor, layout: Layout, dtype: torch.dtype, real: Tensor | None) -> Tensor:
    """Flatten targets such as class labels to (P,), with NaN for a missing one. A language model's are shifted."""
    targets = _mask_ignored(task, targets.to(dtype), layout, use_ignore_index=True)
    padding = None if real is None else ~real.reshape(targets.numel(), -1)[:, 0].view(targets.shape)

    def without_padding(values: Tensor) -> Tensor:
        return values if padding is None else values.masked_fill(padding, math.nan)

    targets = without_padding(targets)
    if task.next_token:  # a prediction counts only if both its token and the next are real
        targets = without_padding(F.pad(targets[..., 1:], (0, 1), value=math.nan))
    return targets.flatten()


def _mask_ignored(task: Task, targets: Tensor, layout: Layout, *, use_ignore_index: bool) -> Tensor:
    """Replace −100 by NaN, except in a regression with one position per row, where it is an ordinary value."""
    if not (task.likelihood.in_target_units and layout.one_position_per_row):
        targets = targets.masked_fill(targets == IGNORED, math.nan)
    if use_ignore_index and (index := task.loss_spec.ignore_index) is not None:
        targets = targets.masked_fill(targets == index, math.nan)
    return targets


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def is_finite(tensor: Tensor) -> bool:
    """Return whether all values are finite. A finite sum settles that with no copy of a large tensor."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def require_no_infinite_targets(batch: Batch) -> None:
    if (targets := batch.required_targets()).is_floating_point() and targets.isinf().any():
        raise DataError(f"The targets in {batch.name} hold infinite values. Set them to NaN to leave them out.")


def require_finite(what: str, batch: Batch, *tensors: Tensor | None) -> None:
    """Refuse values computed from a batch that are not finite. Its inputs may hold NaN, if the model fills that in."""
    if all(tensor is None or is_finite(tensor) for tensor in tensors):
        return
    if all(is_finite(tensor) for tensor in batch.inputs.tensors if tensor.is_floating_point()):
        raise DataError(f"The {what} in {batch.name} hold NaN or infinite values. Remove or repair those rows.")
    raise DataError(
        f"The inputs in {batch.name} hold NaN or infinite values, and so do the {what}. Remove or repair those rows, "
        "or fill the values in at the start of the model's forward."
    )


class MissingValues:
    """Checks that the model fills in NaN and infinite inputs before they meet a weight.

    A model that masks them only later has finite outputs, but NaN in its features or its gradients. One backward pass
    shows that. It runs only on rows where a column is NaN, or infinite, for the first time.
    """

    def __init__(self, model: nn.Module, runner: Runner):
        self._model, self._runner = model, runner
        self._tried: set[tuple[int, str, int]] = set()  # (an input's number, "nan" or "inf", a column)

    def require_filled(self, batch: Batch) -> None:
        rows = self._untried_rows(batch.inputs)
        if not rows:
            return
        if try_or_none("give its gradients", lambda: self._has_bad_gradients(batch.inputs.select(rows))):
            raise DataError(
                f"The inputs in {batch.name} hold NaN or infinite values, which reach the model's weights. Remove or "
                "repair those rows, or fill the values in at the start of the model's forward."
            )

    def _untried_rows(self, inputs: Inputs) -> list[int]:
        """Return one row for each column that is NaN or infinite for the first time."""
        rows = set()
        for number, tensor in enumerate(inputs.tensors):
            if not tensor.is_floating_point() or not inputs.has_rows(tensor) or is_finite(tensor):
                continue
            values = tensor.to_dense().reshape(len(tensor), -1, tensor.shape[-1] if tensor.ndim > 1 else 1)
            for kind, mask in (("nan", values.isnan().any(1).cpu()), ("inf", values.isinf().any(1).cpu())):
                for column in mask.any(0).nonzero()[:, 0].tolist():
                    if (number, kind, column) not in self._tried:
                        self._tried.add((number, kind, column))
                        rows.add(int(mask[:, column].nonzero()[0]))
        return sorted(rows)

    def _has_bad_gradients(self, inputs: Inputs) -> bool:
        def is_weight(name: str, tensor: Tensor) -> bool:
            return isinstance(tensor, nn.Parameter) and tensor.is_floating_point()

        with torch.enable_grad(), RecurrentBackward():
            module, weights = differentiable_copy(self._model, is_weight)
            output = self._runner(module, inputs).output
            gradients = torch.autograd.grad(output, list(weights.values()), torch.ones_like(output), allow_unused=True)
        return not all(is_finite(gradient) for gradient in gradients if gradient is not None)
