"""Find out by trial what a model supports: other batches of its rows, a trunk that runs once, and `vmap`.

Each of these saves time or memory where it gives the same outputs. A model that fails a trial takes the plain path.
A trunk is the modules that the members of an ensemble share.
"""

import functools
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import WARNING_FILTERS
from .._runtime import budgets
from .._runtime.budgets import chunks, is_out_of_memory
from .._runtime.torch_private import TorchDispatchMode, has_values, is_symbolic
from .functional_copy import Snapshot, functional_copy
from .inputs import Inputs
from .run import Runner, autocast_under_vmap, nearly_equal, rounding_tolerance
from .task import FlatOutputs
from .trunk import Trunk

EMBEDDING_OP = "embedding"  # torch's lookup of ids, and not the task
_AXIS_INDEXING_OPS = ("gather", "index_select", "scatter", "index_add", "index_copy", "index_fill", "index_reduce")
_ACCELERATOR_FACTOR = 32  # how much larger `SMALL_MEMBER` and `STACK` may be off the CPU

T = TypeVar("T")
_log = logging.getLogger("capsa_like")


def try_or_none(what: str, trial: Callable[[], T], *, valid_inputs: bool = False) -> T | None:
    """Return the trial's result, or `None` if it raises. A real fault then comes up again on the caller's plain path.

    A model can refuse with any exception, so all but a lack of memory are caught. Each is logged with its traceback.
    `valid_inputs` skips `checked_indices`, which synthetic rows, and rows that were cut from a batch, need.
    """
    try:
        with nullcontext() if valid_inputs else checked_indices():
            return trial()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        _log.debug("The model cannot %s.", what, exc_info=True)
        return None


def checked_indices() -> AbstractContextManager[Any]:
    """Return a context in which an index that is out of range raises `IndexError`. On CUDA it would end the process."""
    return _CheckedIndices() if torch.cuda.is_initialized() else nullcontext()


class _CheckedIndices(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.lstrip("_")
        for index, size in _index_arguments(name, args):
            if has_values(index) and ((index >= size) | (index < -size)).any():
                raise IndexError(f"An index of {name} is out of range for a size of {size}.")
        return func(*args, **(kwargs or {}))


def _index_arguments(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    """Yield each tensor of indices among an operation's arguments, with the size of what it indexes."""
    if name in (EMBEDDING_OP, "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], len(args[0])
        if name != EMBEDDING_OP:
            yield args[2], len(args[1]) + 1
    elif name.startswith(_AXIS_INDEXING_OPS) and args[0].ndim:
        yield args[2], args[0].shape[args[1]]
    elif name == "index" or name.startswith("index_put"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[axis]
            axis += index.ndim if is_mask else 1


def plain_output(model: nn.Module, runner: Runner, inputs: Inputs) -> Tensor:
    """Return the output of a new functional copy, without a graph to the inputs."""
    return runner(functional_copy(model), inputs.map(Tensor.detach)).output


# Other batches of the same rows


def rows_agree(
    output: Callable[[Inputs], Tensor],
    inputs: Inputs,
    together: list[int],
    apart: Sequence[list[int]],
    is_close: Callable[[Tensor, Tensor], bool],
) -> bool | None:
    """Return whether rows give the same outputs in the batch `together` as in the batches `apart`.

    It is `None` if such batches cannot be picked out, or if their outputs do not have the rows on axis 0.
    """
    batches = [together, *apart]
    outputs = try_or_none("run on some of its rows", lambda: [output(inputs.select(rows)) for rows in batches])
    if outputs is None or list(map(len, outputs)) != list(map(len, batches)):
        return None
    if len({values.shape[1:] for values in outputs}) > 1:
        return False
    positions = {row: position for position, row in enumerate(together)}
    return is_close(outputs[0][[positions[row] for rows in apart for row in rows]], torch.cat(outputs[1:]))


def rows_are_independent(model: nn.Module, runner: Runner, inputs: Inputs) -> bool | None:
    """Return whether a few rows give the same outputs together as apart, or `None` if that cannot be tried."""
    rows, output = inputs.trial_rows, functools.partial(plain_output, model, runner)
    return rows_agree(output, inputs, rows, [[row, row] for row in rows[1:]], output_comparator(model))


def output_comparator(model: nn.Module) -> Callable[[Tensor, Tensor], bool]:
    """Return `nearly_equal` with the tolerance that the model's outputs need between batches of different sizes."""
    return functools.partial(nearly_equal, tolerance=rounding_tolerance(model))


def batched_flags(inputs: Inputs) -> list[bool]:
    """Return, for each of the tensors, whether it has the rows on axis 0."""
    return list(map(inputs.has_rows, inputs.tensors))


def input_size(inputs: Inputs) -> int:
    """Return the number of values in the rows, to which the cost of a batch is taken to be proportional."""
    return max(1, sum(tensor.numel() for tensor in inputs.tensors if inputs.has_rows(tensor)))


def row_groups(inputs: Inputs, cost: float) -> list[slice]:
    """Cut the rows into groups that fit in memory. `cost` is the number of values held per input value."""
    rows = inputs.rows or 1
    if is_symbolic(rows):
        return [slice(0, rows)]
    return chunks(rows, cost=int(cost * input_size(inputs) / rows), budget=budgets.ROW_GROUP)


class RowSplitter:
    """Splits batches whose outputs would take too much memory, if a trial shows that their rows are independent."""

    def __init__(self, model: nn.Module, runner: Runner):
        self._model, self._runner = model, runner
        self.cost = 0.0
        """The number of values held per input value."""
        self._is_measured = False
        self._independent: dict[tuple[bool, ...], bool | None] = {}

    def estimate_outputs(self, inputs: Inputs) -> float:
        """Estimate how many values these inputs lead to. The first call measures the output on one row."""
        if not self._is_measured:
            self._is_measured = True
            if (cost := try_or_none("run on one row", lambda: self._measure(inputs.select(slice(0, 1))))) is None:
                return 0.0
            self.cost = max(self.cost, cost)
        return self.cost * input_size(inputs)

    def _measure(self, row: Inputs) -> float:
        return plain_output(self._model, self._runner, row).numel() / input_size(row)

    def groups(self, inputs: Inputs) -> list[slice]:
        """Return the groups of rows, or an empty list if the rows stay together."""
        if self.estimate_outputs(inputs) <= budgets.ROW_GROUP:
            return []
        groups = row_groups(inputs, self.cost)
        if len(groups) < 2:
            return []
        key = tuple(batched_flags(inputs))
        if key not in self._independent:
            self._independent[key] = rows_are_independent(self._model, self._runner, inputs)
        return groups if self._independent[key] else []


# A trunk that runs once


def reusable_modules(names: Collection[str], outputs: Callable[[Trunk], Tensor]) -> list[str]:
    """Return those of these modules that members reuse, provided that their `outputs` are those of a plain loop."""
    trunk = Trunk(names)
    if (shared := try_or_none("do without a side effect of a shared module", lambda: outputs(trunk))) is None:
        return []
    return sorted(trunk.reused) if trunk.reused and nearly_equal(shared, outputs(Trunk([]))) else []


def assigns_attributes(model: nn.Module, runner: Runner, inputs: Inputs) -> bool:
    """Return whether every pass assigns to the model's attributes, as a hook that keeps a layer's result does."""
    module = functional_copy(model)
    runner(module, inputs)
    before = Snapshot(module)
    runner(module, inputs)
    return not before.is_current()


# Members under `vmap`, which saves the overhead of calling each operation and nothing else


def works_under_vmap(trial: Callable[[], bool]) -> bool:
    """Return whether a trial under `vmap` passes, with no operation that falls back to a loop."""
    with WARNING_FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        return bool(try_or_none("run under vmap", trial, valid_inputs=True))


def read_vmapped(read: Callable[..., FlatOutputs], *batched: Any, randomness: str = "error") -> FlatOutputs:
    """Map `read` over axis 0 of its arguments, and return the results as draws."""
    layouts = []

    def read_tensors(*arguments: Any) -> tuple[Tensor, ...]:
        flat = read(*arguments)
        layouts.append(flat.layout)  # `vmap` returns only tensors
        return (flat.outputs,) if flat.variance is None else (flat.outputs, flat.variance)

    with autocast_under_vmap():
        outputs, *variance = torch.func.vmap(read_tensors, randomness=randomness)(*batched)
    return FlatOutputs(layouts[0], outputs, variance[0] if variance else None)


def is_worth_vmap(activations: float, device: torch.device) -> bool:
    """Return whether a member with this many activations is so small that the overhead of a loop matters."""
    return activations <= budgets.SMALL_MEMBER * (1 if device.type == "cpu" else _ACCELERATOR_FACTOR)


def vmap_stack_size(activations: float, device: torch.device) -> int:
    """Return how many members with this many activations to run together."""
    budget = budgets.STACK * (1 if device.type == "cpu" else _ACCELERATOR_FACTOR)
    return max(2, min(budgets.STACKED_MEMBERS, int(budget / max(1, activations))))


class ActivationCounter(TorchFunctionMode):
    """Counts the values that operations compute: `per_member` those that `vmap` batches, and `shared` all others."""

    per_member = shared = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and getattr(func, "__name__", "") not in ("detach", "clone", "__getitem__"):
            if has_values(first):
                self.shared += first.numel()
            else:
                self.per_member += first.numel()
        return result
