"""When to run members together under `vmap`. That saves the cost of calling each operation, and nothing else."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import CapsaError
from . import autocast
from .batches import Inputs
from .outputs import Runner
from .task import Reading
from .twin import twin

SMALL = 2**18  # values in one member's pass, above which a CPU is as fast in a loop
_STACKED = 2**21  # values in the pass of a whole stack
_MOST_MEMBERS = 256
_ACCELERATED = 32  # how much larger both may be on another device


def is_small(values: float, device: torch.device) -> bool:
    """Never under autocast, which `vmap` ignores for some operations."""
    return values <= SMALL * _gain(device) and not autocast.is_held()


def stack_size(values: float, device: torch.device) -> int:
    return max(2, min(_MOST_MEMBERS, int(_STACKED * _gain(device) / max(1, values))))


def _gain(device: torch.device) -> int:
    return 1 if device.type == "cpu" else _ACCELERATED


def activations(model: nn.Module, runner: Runner, inputs: Inputs) -> int:
    """How many values the operations of one pass return."""
    module = twin(model)
    with _Counter() as counter:
        runner(module, inputs)
    return counter.values


def vectorises(trial: Callable[[], bool]) -> bool:
    """Whether a trial under `vmap` passes, with no operation that falls back to a loop."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        try:
            return trial()
        except (RuntimeError, UserWarning, TypeError, ValueError, IndexError, CapsaError):
            return False  # a fault that is not vmap's comes up again in the loop


def read_together(read: Callable[..., Reading], *batched: Any, randomness: str = "error") -> Reading:
    """`read` under `vmap`, as draws."""
    layouts = []

    def fields(*own: Any) -> tuple[Tensor, ...]:
        reading = read(*own)
        layouts.append(reading.layout)
        return (reading.outputs,) if reading.variance is None else (reading.outputs, reading.variance)

    outputs, *variance = torch.func.vmap(fields, randomness=randomness)(*batched)
    return Reading(layouts[0], outputs, variance[0] if variance else None)


class _Counter(TorchFunctionMode):
    values = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        self.values += first.numel() if isinstance(first, Tensor) else 0
        return result
