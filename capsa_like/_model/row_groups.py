"""Cut a batch into groups of rows, where the whole of it would take too much memory."""

from torch import nn

from .._runtime import budgets
from .._runtime.chunks import chunks
from .._runtime.torch_private import is_symbolic
from .inputs import Inputs
from .outputs import Runner
from .trials import attempt, independent_rows, plain_output


def size(inputs: Inputs) -> int:
    """What the cost of a batch is taken to be proportional to."""
    return max(1, sum(tensor.numel() for tensor, own in zip(inputs.tensors, batched(inputs), strict=True) if own))


def batched(inputs: Inputs) -> list[bool]:
    """Which of the tensors have rows."""
    return [tensor.shape[:1] == (inputs.rows,) for tensor in inputs.tensors]


def row_groups(inputs: Inputs, cost: float) -> list[slice]:
    """`cost` is the number of values held per value of the inputs."""
    rows = inputs.rows or 1
    return (
        [slice(0, rows)]
        if is_symbolic(rows)
        else chunks(rows, cost=int(cost * size(inputs) / rows), budget=budgets.ROW_GROUP)
    )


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
            if (cost := attempt("run on one row", lambda: self._cost(inputs.select(slice(0, 1))))) is None:
                return 0.0
            self.cost = max(self.cost, cost)
        return self.cost * size(inputs)

    def _cost(self, row: Inputs) -> float:
        return plain_output(self._model, self._runner, row).numel() / size(row)

    def groups(self, inputs: Inputs) -> list[slice]:
        """No groups if the rows stay together."""
        if self.values(inputs) <= budgets.ROW_GROUP or len(groups := row_groups(inputs, self.cost)) < 2:
            return []
        form = tuple(batched(inputs))
        if form not in self._independent:
            self._independent[form] = independent_rows(self._model, self._runner, inputs)
        return groups if self._independent[form] else []
