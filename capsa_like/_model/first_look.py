"""Run the user's models on the first batches, to learn the task and to catch mistakes early."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError
from .._probabilities import ROWS_TO_TELL
from .._seeds import generator
from .._torch_private import saved_tensors, unwrap
from .batches import Batch, Inputs
from .data import Data
from .infer import TwoValues
from .outputs import Returned, Runner, alike
from .row_groups import size
from .task import Task, WrongGuess, require_finite, require_no_infinite_targets
from .twin import twin

_REPEATED_ROWS = 16
_REPEATED_VALUES = 2**19  # of large inputs, down to two rows

Seen = list[tuple[Returned, Tensor | None]]
Result = TypeVar("Result")


def with_task(
    models: Sequence[nn.Module],
    runner: Runner,
    data: Data,
    infer: Callable[[Seen], Task],
    work: Callable[[Task], Result],
) -> Result:
    """`work` under the task that the data suggests. It starts again if a later batch overturns that task.

    Sorted data makes this necessary: a regression can open with a thousand zeros.
    """
    data.split_for(models[0], runner)
    first = data.preview()
    seen: Seen = []
    for batch in first:
        if not _are_enough_labels(seen[:: len(models)]):
            seen += _look(models, runner, batch)
    try:
        task = infer(seen)
    except TwoValues:
        known = torch.cat([batch.required_targets().flatten() for batch in first])
        other = next((batch for batch in data if not _are_among(batch.required_targets(), known)), None)
        other = next(filter(None, data.ranks.gather("the task", other)), None)
        if other is None:
            raise
        seen += _look(models, runner, other)
        task = infer(seen)
    while True:
        try:
            with data.ranks.together():
                return work(task)
        except WrongGuess as error:
            assert error.batch is not None
            seen += _look(models, runner, error.batch)
            previous, task = task, infer(seen)
            if task == previous or not data.repeats:
                raise


def _are_among(targets: Tensor, known: Tensor) -> bool:
    return bool((torch.isin(targets, known) | targets.isnan()).all())


def _are_enough_labels(seen: Seen) -> bool:
    """Targets that are class indices leave no doubt of the task, so more rows would only cost their pass."""
    indices = all(targets is not None and targets.numel() < returned.output.numel() for returned, targets in seen)
    return indices and sum(len(returned.output) for returned, _ in seen) >= ROWS_TO_TELL


def _look(models: Sequence[nn.Module], runner: Runner, batch: Batch) -> Seen:
    require_no_infinite_targets(batch)
    require_finite("inputs", batch, *batch.inputs.tensors)
    seen: Seen = []
    for model in models:
        try:
            returned = runner(twin(model), batch.inputs, watch=True)
        except RuntimeError as error:
            given = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in batch.inputs.tensors)
            if "type" in str(error) and not any(tensor.is_floating_point() for tensor in batch.inputs.tensors):
                raise DataError(
                    f"The model cannot take the inputs of {batch.name}, which are {given}. "
                    "Convert them to floats, scaled as they were in training."
                ) from error
            error.add_note(f"The model was run on {batch.name}, whose inputs are {given}.")
            raise
        require_finite("model's outputs", batch, returned.output.clamp(min=0))  # a logit of −∞ rules a class out
        if returned.output.ndim == 3 and hasattr(unwrap(model), "config") and "labels" not in batch.inputs.kwargs:
            returned = replace(returned, next_token=_shifts_labels(model, batch.inputs.select(slice(0, 2))))
        seen.append((returned, batch.targets))
    require_batch(models[0], runner, batch)
    return seen


def _shifts_labels(model: nn.Module, inputs: Inputs) -> bool | None:
    """Asks a Hugging Face model's own loss, as its class does not tell. Two sets of labels cancel any extra term."""

    def run(**labels: Tensor) -> Any:
        own = inputs.map(Tensor.clone)
        return twin(model)(*own.args, **own.kwargs, **labels)

    try:
        log_p = run().logits.float().log_softmax(-1)
        labels = torch.randint(log_p.shape[2], (2, *log_p.shape[:2]), generator=generator(0, "labels"), device="cpu")
        labels = labels.to(log_p.device)
        own = run(labels=labels[0]).loss - run(labels=labels[1]).loss
    except Exception:  # it takes no labels, or labels of another kind
        return None

    def miss(scores: Tensor, pair: Tensor) -> Tensor:
        first, second = (-scores.gather(2, one[..., None]).mean() for one in pair)
        return (first - second - own).abs()

    shifted, aligned = miss(log_p[:, :-1], labels[..., 1:]), miss(log_p, labels)
    return True if shifted < aligned / 10 else False if aligned < shifted / 10 else None


def require_built(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, saved_tensors(model))):
        raise ModelError("The model has a lazy layer with no weights yet. Call the model once on a batch first.")


def require_batch(model: nn.Module, runner: Runner, batch: Batch) -> None:
    """A vector could be one example's features, or a batch of single values. Only the second can be cut short."""
    vectors = batch.inputs.tensors
    if vectors and all(tensor.shape == (batch.inputs.rows,) for tensor in vectors) and batch.inputs.rows != 1:
        runner(twin(model), batch.inputs)
        try:
            runner(twin(model), batch.inputs.select(slice(0, 1)))
        except RuntimeError:
            raise DataError(
                f"The inputs of {batch.name} have no batch axis, so it looks like a single example. "
                "Stack a list of examples, or put it in a DataLoader."
            ) from None


def require_repeatable(model: nn.Module, runner: Runner, inputs: Inputs) -> None:
    def repeats(rows: Inputs) -> bool:
        return alike(runner(twin(model), rows).output, runner(twin(model), rows).output)

    count = max(2, min(_REPEATED_ROWS, _REPEATED_VALUES * (inputs.rows or 1) // size(inputs)))
    try:
        fixed = repeats(inputs.select(slice(0, count)))
    except Exception:  # these rows do not make a batch; any other fault comes up again on the whole one
        fixed = repeats(inputs)
    if not fixed:
        raise ModelError(
            "The model is random in eval mode, so it has no fixed outputs. If it calls F.dropout, pass that "
            "training=self.training, or use DropoutWrapper."
        )
