"""When to run members together under `vmap`. That saves the cost of calling each operation, and nothing else.

Cut a batch into groups of rows, where the whole of it would take too much memory.

Try the model in a way that it may not support, and find out whether it treats its rows independently.

On CUDA an index that is out of range ends the process, so trials on made-up inputs check their indices first.
"""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import WARNING_FILTERS, CapsaError
from .._runtime import budgets
from .._runtime.budgets import chunks, is_out_of_memory
from .._runtime.torch_private import TorchDispatchMode, has_values, is_symbolic
from .functional_copy import functional_copy
from .inputs import Inputs
from .run import Runner, nearly_equal, rounding_tolerance, under_vmap
from .task import FlatOutputs

_ALONG_AN_AXIS = ("gather", "index_select", "scatter", "index_add", "index_copy", "index_fill", "index_reduce")


def checked_indices() -> AbstractContextManager[Any]:
    """A context in which such an index raises `IndexError`, as it does on the CPU."""
    return _CheckedIndices() if torch.cuda.is_initialized() else nullcontext()


class _CheckedIndices(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.lstrip("_")
        for index, size in _indices(name, args):
            if has_values(index) and ((index >= size) | (index < -size)).any():
                raise IndexError(f"An index of {name} is out of range for a size of {size}.")
        return func(*args, **(kwargs or {}))


def _indices(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    """Each tensor of indices among an operation's arguments, with the size of what it indexes."""
    if name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], len(args[0])
        if name != "embedding":
            yield args[2], len(args[1]) + 1
    elif name.startswith(_ALONG_AN_AXIS) and args[0].ndim:
        yield args[2], args[0].shape[args[1]]
    elif name == "index" or name.startswith("index_put"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[axis]
            axis += index.ndim if is_mask else 1


T = TypeVar("T")

_log = logging.getLogger("capsa_like")


def try_or_none(what: str, trial: Callable[[], T], *, valid_inputs: bool = False) -> T | None:
    """`None` if the trial raises. The caller then takes the plain path, on which a real fault comes up again.

    A model can refuse with any exception, so all but a lack of memory are caught. Each is logged with its traceback.
    `valid_inputs` spares the check of indices, which rows that were cut from a batch need.
    """
    try:
        with nullcontext() if valid_inputs else checked_indices():
            return trial()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        _log.debug("The model cannot %s.", what, exc_info=True)
        return None


def rows_agree(
    output: Callable[[Inputs], Tensor],
    inputs: Inputs,
    together: list[int],
    apart: Sequence[list[int]],
    same: Callable[[Tensor, Tensor], bool],
) -> bool | None:
    """Whether rows give the same outputs in the batch `together` as in the batches `apart`.

    `None` if such batches cannot be picked out, or if their outputs do not have the rows on axis 0.
    """
    batches = [together, *apart]
    found = try_or_none("run on some of its rows", lambda: [output(inputs.select(rows)) for rows in batches])
    if found is None or any(len(own) != len(rows) for own, rows in zip(found, batches, strict=True)):
        return None
    if len({own.shape[1:] for own in found}) > 1:
        return False
    places = {row: place for place, row in enumerate(together)}
    return same(found[0][[places[row] for rows in apart for row in rows]], torch.cat(found[1:]))


def rows_are_independent(model: nn.Module, runner: Runner, inputs: Inputs) -> bool | None:
    """`rows_agree`, for the rows that would interact if any do."""
    trial = inputs.trial_rows
    pairs = [[row, row] for row in trial[1:]]
    return rows_agree(lambda some: plain_output(model, runner, some), inputs, trial, pairs, output_comparator(model))


def output_comparator(model: nn.Module) -> Callable[[Tensor, Tensor], bool]:
    """`alike`, for the model's outputs in batches of different sizes."""
    return functools.partial(nearly_equal, tolerance=rounding_tolerance(model))


def plain_output(model: nn.Module, runner: Runner, inputs: Inputs) -> Tensor:
    return runner(functional_copy(model), inputs.map(Tensor.detach)).output


def input_size(inputs: Inputs) -> int:
    """What the cost of a batch is taken to be proportional to."""
    return max(1, sum(tensor.numel() for tensor, own in zip(inputs.tensors, batched_flags(inputs), strict=True) if own))


def batched_flags(inputs: Inputs) -> list[bool]:
    """Which of the tensors have rows."""
    return [tensor.shape[:1] == (inputs.rows,) for tensor in inputs.tensors]


def row_groups(inputs: Inputs, cost: float) -> list[slice]:
    """`cost` is the number of values held per value of the inputs."""
    rows = inputs.rows or 1
    return (
        [slice(0, rows)]
        if is_symbolic(rows)
        else chunks(rows, cost=int(cost * input_size(inputs) / rows), budget=budgets.ROW_GROUP)
    )


class RowSplitter:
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
            if (cost := try_or_none("run on one row", lambda: self._cost(inputs.select(slice(0, 1))))) is None:
                return 0.0
            self.cost = max(self.cost, cost)
        return self.cost * input_size(inputs)

    def _cost(self, row: Inputs) -> float:
        return plain_output(self._model, self._runner, row).numel() / input_size(row)

    def groups(self, inputs: Inputs) -> list[slice]:
        """No groups if the rows stay together."""
        if self.values(inputs) <= budgets.ROW_GROUP or len(groups := row_groups(inputs, self.cost)) < 2:
            return []
        form = tuple(batched_flags(inputs))
        if form not in self._independent:
            self._independent[form] = rows_are_independent(self._model, self._runner, inputs)
        return groups if self._independent[form] else []


_ACCELERATED = 32  # how much larger `SMALL_MEMBER` and `STACK` may be off the CPU


def is_worth_vmap(values: float, device: torch.device) -> bool:
    return values <= budgets.SMALL_MEMBER * _gain(device)


def vmap_stack_size(values: float, device: torch.device) -> int:
    return max(2, min(budgets.STACKED_MEMBERS, int(budgets.STACK * _gain(device) / max(1, values))))


def _gain(device: torch.device) -> int:
    return 1 if device.type == "cpu" else _ACCELERATED


def works_under_vmap(trial: Callable[[], bool]) -> bool:
    """Whether a trial under `vmap` passes, with no operation that falls back to a loop."""
    with WARNING_FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        try:
            return trial()
        except (RuntimeError, UserWarning, TypeError, ValueError, IndexError, CapsaError) as error:
            if is_out_of_memory(error):
                raise
            return False  # a fault that is not vmap's comes up again in the loop


def read_vmapped(read: Callable[..., FlatOutputs], *batched: Any, randomness: str = "error") -> FlatOutputs:
    """`read` under `vmap`, as draws."""
    layouts = []

    def fields(*own: Any) -> tuple[Tensor, ...]:
        reading = read(*own)
        layouts.append(reading.layout)
        return (reading.outputs,) if reading.variance is None else (reading.outputs, reading.variance)

    with under_vmap():
        outputs, *variance = torch.func.vmap(fields, randomness=randomness)(*batched)
    return FlatOutputs(layouts[0], outputs, variance[0] if variance else None)


class ActivationCounter(TorchFunctionMode):
    """Counts the values that operations compute: each member's `own` under `vmap`, and the others."""

    own = shared = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and getattr(func, "__name__", "") not in ("detach", "clone", "__getitem__"):
            if has_values(first):
                self.shared += first.numel()
            else:
                self.own += first.numel()
        return result


Activations = ActivationCounter  # RENAMED
Splitter = RowSplitter  # RENAMED
across_batches = output_comparator  # RENAMED
attempt = try_or_none  # RENAMED
batched = batched_flags  # RENAMED
size = input_size  # RENAMED
vectorises = works_under_vmap  # RENAMED
read_together = read_vmapped  # RENAMED
is_small = is_worth_vmap  # RENAMED
stack_size = vmap_stack_size  # RENAMED
independent_rows = rows_are_independent  # RENAMED
