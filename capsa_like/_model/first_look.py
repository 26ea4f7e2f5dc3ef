"""Run the user's models on the first batches, to learn the task and to catch mistakes early."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError
from .batches import Batch, Inputs
from .data import Data
from .infer import TwoValues
from .outputs import Returned, Runner, alike
from .task import Task, WrongGuess, require_finite
from .twin import twin

_REPEATED_ROWS = 16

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
    seen = [pair for batch in first for pair in _look(models, runner, batch)]
    try:
        task = infer(seen)
    except TwoValues:
        known = torch.cat([batch.required_targets().flatten() for batch in first])
        other = next((batch for batch in data if not torch.isin(batch.required_targets(), known).all()), None)
        if other is None:
            raise
        seen += _look(models, runner, other)
        task = infer(seen)
    while True:
        try:
            return work(task)
        except WrongGuess as error:
            assert error.batch is not None
            seen += _look(models, runner, error.batch)
            previous, task = task, infer(seen)
            if task == previous or not data.repeats:
                raise


def _look(models: Sequence[nn.Module], runner: Runner, batch: Batch) -> Seen:
    require_finite("targets", batch, batch.required_targets())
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
        require_finite("model's outputs", batch, returned.output)
        seen.append((returned, batch.targets))
    require_batch(models[0], runner, batch)
    return seen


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

    try:
        fixed = repeats(inputs.select(slice(0, _REPEATED_ROWS)))
    except Exception:  # these rows do not make a batch; any other fault comes up again on the whole one
        fixed = repeats(inputs)
    if not fixed:
        raise ModelError(
            "The model is random in eval mode, so it has no fixed outputs. If it calls F.dropout, pass that "
            "training=self.training, or use DropoutWrapper."
        )
