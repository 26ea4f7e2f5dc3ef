"""Run the user's models on the first batches, to learn the task and to catch mistakes before a whole pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError
from .._likelihoods.classification import MIN_ROWS_TO_DETECT
from .._likelihoods.criteria import LossSpec
from .._likelihoods.likelihood import IGNORED
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.run import ModelOutput, Runner, nearly_equal
from .._model.trials import input_size, plain_output, try_or_none
from .._runtime import budgets
from .._runtime.randomness import generator
from .._runtime.torch_private import state_tensors, unwrap
from .batches import Batch
from .data import Data
from .targets import require_finite, require_no_infinite_targets

_REPEATED_ROWS = 16  # the most rows that are run twice

InspectedBatches = list[tuple[ModelOutput, Tensor | None]]
"""What each model returned for each inspected batch, with that batch's targets."""


def inspect_model(models: Sequence[nn.Module], runner: Runner, data: Data, loss_spec: LossSpec) -> InspectedBatches:
    """Run the models on the first batches, and return their outputs beside the targets, from which the task follows.

    Sorted data can mislead: a regression may open with a thousand zeros. Where the first targets are ambiguous,
    the first later batch that breaks their pattern is included. Finding it does not run the model.
    """
    first_batches = data.preview()
    samples: InspectedBatches = []
    for batch in first_batches:
        if not _has_enough_class_indices(samples[:: len(models)]):
            samples += _run_on_batch(models, runner, batch)
    if loss_spec.likelihood is None and data.is_repeatable and (pattern := _ambiguous_pattern(samples)) is not None:
        other = next((batch for batch in data if not pattern.matches(batch.required_targets())), None)
        other = next(filter(None, data.ranks.gather("the task", other)), None)
        if other is not None:
            samples += _run_on_batch(models, runner, other)
    return samples


@dataclass(frozen=True)
class _TargetPattern:
    """What the first targets have in common, and later ones may not."""

    values: Tensor
    one_hot_axes: list[int]

    def matches(self, targets: Tensor) -> bool:
        targets = _with_nan_for_missing(targets)
        is_known = torch.isin(targets, self.values) | targets.isnan()
        return bool(is_known.all()) and set(self.one_hot_axes) <= set(_one_hot_axes(targets))


def _ambiguous_pattern(samples: InspectedBatches) -> _TargetPattern | None:
    """Return the pattern of the first targets, or `None` if they settle the task.

    They do if they are class indices, take three values, or are independent labels that the outputs match as logits.
    One-hot rows never do, since a later row may have two labels.
    """
    pairs = [(returned.output, _with_nan_for_missing(targets)) for returned, targets in samples if targets is not None]
    if not pairs or any(outputs.numel() != targets.numel() for outputs, targets in pairs):
        return None
    one_hot_axes = set.intersection(*(set(_one_hot_axes(targets)) for _, targets in pairs))
    targets = torch.cat([targets.flatten() for _, targets in pairs])
    outputs = torch.cat([outputs.flatten() for outputs, _ in pairs]).to(targets)
    values = targets[~targets.isnan()].unique()
    if len(values) > 2:
        return None
    if not ((values == 0) | (values == 1)).all():
        return _TargetPattern(values, [])
    are_logits = (outputs.sigmoid() - targets).square().nansum() <= (outputs - targets).square().nansum()
    if len(values) == 2 and are_logits and not one_hot_axes:
        return None
    return _TargetPattern(values.new_tensor([0, 1]), sorted(one_hot_axes))


def _with_nan_for_missing(targets: Tensor) -> Tensor:
    targets = targets.to("cpu", torch.float64)
    return targets.masked_fill(targets == IGNORED, torch.nan)


def _one_hot_axes(targets: Tensor) -> list[int]:
    """Return the axes along which the targets sum to 1, wherever none is missing."""
    sums = {axis: targets.sum(axis) for axis in range(1, targets.ndim) if targets.shape[axis] > 1}
    return [axis for axis, total in sums.items() if ((total == 1) | total.isnan()).all()]


def _has_enough_class_indices(samples: InspectedBatches) -> bool:
    """Whether the targets are class indices, with enough rows to tell logits from probabilities."""
    are_indices = all(targets is None or targets.numel() < returned.output.numel() for returned, targets in samples)
    return are_indices and sum(len(returned.output) for returned, _ in samples) >= MIN_ROWS_TO_DETECT


def _run_on_batch(models: Sequence[nn.Module], runner: Runner, batch: Batch) -> InspectedBatches:
    """Run each model on one batch, and explain the usual ways in which that fails."""
    if batch.targets is not None:
        require_no_infinite_targets(batch)
    samples: InspectedBatches = []
    for model in models:
        try:
            returned = runner(functional_copy(model), batch.inputs, watch=True)
        except RuntimeError as error:
            described = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in batch.inputs.tensors)
            if "type" in str(error) and not any(tensor.is_floating_point() for tensor in batch.inputs.tensors):
                raise DataError(
                    f"The model cannot take the inputs of {batch.name}, which are {described}. "
                    "Convert them to floats, scaled as they were in training."
                ) from error
            if "does not require grad" in str(error):
                raise ModelError(
                    "The model takes a gradient in its forward, and wrappers run it under torch.no_grad(). Put that "
                    "part of forward under torch.enable_grad()."
                ) from error
            error.add_note(f"The model was run on {batch.name}, whose inputs are {described}.")
            raise
        require_finite("model's outputs", batch, returned.output.clamp(min=0))  # −∞ passes, as it may be a logit
        if returned.output.ndim == 3 and hasattr(unwrap(model), "config") and "labels" not in batch.inputs.kwargs:
            returned = replace(returned, next_token=_shifts_labels(model, batch.inputs.select(slice(0, 2))))
        shape = returned.output.shape
        if returned.second is not None and returned.second.shape == shape[:-1] == shape[1:]:
            returned = replace(returned, second_is_shared=_second_ignores_rows(model, runner, batch.inputs))
        samples.append((returned, batch.targets))
    require_batch(models[0], runner, batch)
    return samples


def _second_ignores_rows(model: nn.Module, runner: Runner, inputs: Inputs) -> bool:
    """Whether the model's second output has no row axis. With as many rows as outputs, only fewer rows can tell."""
    fewer = try_or_none(
        "run on some of its rows", lambda: runner(functional_copy(model), inputs.select(slice(1, None)))
    )
    return fewer is not None and fewer.second is not None and len(fewer.second) != len(fewer.output)


def _shifts_labels(model: nn.Module, inputs: Inputs) -> bool | None:
    """Whether a Hugging Face model's loss scores each position against the next label, or `None` if unclear.

    Its class does not tell, so its loss is compared with both alignments. An auxiliary loss cancels in the
    difference between two sets of random labels.
    """

    def run(**labels: Tensor) -> Any:
        return inputs.map(Tensor.clone).run(partial(functional_copy(model), **labels))

    def losses() -> tuple[Tensor, Tensor, Tensor]:
        log_p = run().logits.float().log_softmax(-1)
        labels = torch.randint(log_p.shape[2], (2, *log_p.shape[:2]), generator=generator(0, "labels"), device="cpu")
        labels = labels.to(log_p.device)
        return log_p, labels, run(labels=labels[0]).loss - run(labels=labels[1]).loss

    if (trial := try_or_none("take a label for each token", losses)) is None:
        return None
    log_p, labels, loss_gap = trial

    def mismatch(scores: Tensor, pair: Tensor) -> Tensor:
        first, second = (-scores.gather(2, targets[..., None]).mean() for targets in pair)
        return (first - second - loss_gap).abs()

    shifted, aligned = mismatch(log_p[:, :-1], labels[..., 1:]), mismatch(log_p, labels)
    is_clear = shifted < aligned / 10 or aligned < shifted / 10
    return bool(shifted < aligned) if is_clear else None


def require_built(model: nn.Module) -> None:
    """Refuse a model with lazy layers that have no weights yet."""
    if any(map(nn.parameter.is_lazy, state_tensors(model))):
        raise ModelError("The model has a lazy layer with no weights yet. Call the model once on a batch first.")


def require_batch(model: nn.Module, runner: Runner, batch: Batch) -> None:
    """Refuse a single example. A vector may be its features or a batch of values, and only a batch can be cut short."""
    vectors = batch.inputs.tensors
    if vectors and all(tensor.shape == (batch.inputs.rows,) for tensor in vectors) and batch.inputs.rows != 1:
        runner(functional_copy(model), batch.inputs)
        try:
            runner(functional_copy(model), batch.inputs.select(slice(0, 1)))
        except RuntimeError:
            raise DataError(
                f"The inputs of {batch.name} have no batch axis, so it looks like a single example. "
                "Stack a list of examples, or put it in a DataLoader."
            ) from None


def require_repeatable(model: nn.Module, runner: Runner, inputs: Inputs) -> None:
    """Refuse a model whose outputs are random in eval mode."""

    def repeats(rows: Inputs) -> bool:
        return nearly_equal(plain_output(model, runner, rows), plain_output(model, runner, rows))

    count = max(2, min(_REPEATED_ROWS, budgets.REPEATED_INPUTS * (inputs.rows or 1) // input_size(inputs)))
    is_repeatable = try_or_none("run on some of its rows", lambda: repeats(inputs.select(slice(0, count))))
    if not (repeats(inputs) if is_repeatable is None else is_repeatable):
        raise ModelError(
            "The model is random in eval mode, so it has no fixed outputs. If it calls F.dropout, pass that "
            "training=self.training, or use DropoutWrapper."
        )
