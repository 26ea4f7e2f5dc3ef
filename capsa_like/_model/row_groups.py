"""Cut a batch into groups of rows, where the whole of it would take too much memory."""

import torch
from torch import Tensor, nn

from .._chunks import chunks
from .._torch_private import is_symbolic
from .batches import Batch, Inputs
from .outputs import Runner, alike
from .twin import twin

VALUES = 2**24
"""About how many output values one group has."""


def size(inputs: Inputs) -> int:
    """What the cost of a batch is taken to be proportional to."""
    return max(1, sum(tensor.numel() for tensor, own in zip(inputs.tensors, batched(inputs), strict=True) if own))


def batched(inputs: Inputs) -> list[bool]:
    """Which of the tensors have rows."""
    return [tensor.shape[:1] == (inputs.rows,) for tensor in inputs.tensors]


def row_groups(inputs: Inputs, cost: float) -> list[slice]:
    """`cost` is the number of values held per value of the inputs."""
    rows = inputs.rows or 1
    return [slice(0, rows)] if is_symbolic(rows) else chunks(rows, cost=int(cost * size(inputs) / rows), budget=VALUES)


def independent_rows(model: nn.Module, runner: Runner, inputs: Inputs) -> bool | None:
    """Whether a row's output ignores the other rows, and is on axis 0. `None` if rows cannot be picked out."""
    trial = inputs.trial_rows
    try:
        together, *apart = (_output(model, runner, inputs.select(r)) for r in (trial, *([r, r] for r in trial[1:])))
    except Exception:  # these rows do not make a batch; any other fault comes up again on the whole one
        return None
    if len(together) != len(trial) or any(len(pair) != 2 for pair in apart):
        return None
    return alike(together[1:], torch.stack([pair[0] for pair in apart]))


def _output(model: nn.Module, runner: Runner, inputs: Inputs) -> Tensor:
    return runner(twin(model), inputs.map(Tensor.detach)).output


class Splitter:
    """Measures the output on one row, once, and tests that rows are independent only if it has to split them."""

    def __init__(self, model: nn.Module, runner: Runner):
        self._model, self._runner = model, runner
        self.cost = 0.0
        self._measured = False
        self._independent: dict[tuple[bool, ...], bool | None] = {}

    def values(self, inputs: Inputs) -> float:
        """An estimate of the values that these inputs lead to."""
        if not self._measured:
            self._measured = True
            try:
                row = inputs.select(slice(0, 1))
                self.cost = max(self.cost, _output(self._model, self._runner, row).numel() / size(row))
            except Exception:  # as in `independent_rows`
                return 0.0
        return self.cost * size(inputs)

    def groups(self, inputs: Inputs) -> list[slice]:
        """No groups if the rows stay together."""
        if self.values(inputs) <= VALUES or len(groups := row_groups(inputs, self.cost)) < 2:
            return []
        form = tuple(batched(inputs))
        if form not in self._independent:
            self._independent[form] = independent_rows(self._model, self._runner, inputs)
        return groups if self._independent[form] else []

    def batches(self, batch: Batch) -> list[Batch]:
        beside = (tensor for tensor in (batch.targets, batch.examples) if tensor is not None)
        if any(tensor.shape[:1] != (batch.inputs.rows,) for tensor in beside):
            return [batch]
        return [batch.select(rows) for rows in self.groups(batch.inputs)] or [batch]
