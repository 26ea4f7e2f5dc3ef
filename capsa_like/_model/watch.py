"""Notices, without reading a weight, the changes to a model that torch records: a write, a new tensor, another module.

Only after one are all the weights read, since loading the same weights again, or a cast, is no change.
"""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime import budgets
from .._runtime.torch_private import saved_tensors, unwrap, version
from .identity import describe, settings

Marks = dict[str, Any]
"""What a fit keeps of its model, as JSON holds it: "checksums" and "adapters"."""

_CASTS = (torch.float32, torch.float16, torch.bfloat16)
_STOCK = {kind for kind in vars(nn).values() if isinstance(kind, type)}


def marks(model: nn.Module) -> Marks:
    checksums = [[_checksum(tensor, dtype) for dtype in _casts(tensor)] for tensor in _weights(model)]
    return {"checksums": checksums, "adapters": _adapters(_modules(model))}


class Watch:
    def __init__(self, model: nn.Module, recorded: Marks | None, *, verified: bool):
        """`verified`: the model is as `recorded` now. A fit that has no record takes the model as it first finds it."""
        self._model, self._recorded, self._layers = model, recorded or {}, _layers(model)
        self._state = self._current() if verified else None

    def unchanged(self) -> bool:
        if (state := self._current()) != self._state:
            if not self._matches():
                return False
            self._state = state
        return True

    def _current(self) -> list[Any]:
        modules, tensors = _modules(self._model), saved_tensors(self._model)
        storages = [t.data_ptr() for t in tensors if type(t) is nn.Parameter and t.layout == torch.strided]
        kinds: list[Any] = list(map(type, modules))
        stock = (vars(module) for module in modules if not module._modules and type(module) in _STOCK)
        kinds += [value for state in stock for value in state.values() if type(value) is float]  # a slope, a rate
        return [list(map(id, modules + tensors)), kinds, list(map(version, tensors)), storages, _adapters(modules)]

    def _matches(self) -> bool:
        if "checksums" not in self._recorded:
            self._recorded = marks(self._model) | self._recorded
        weights, checksums = _weights(self._model), self._recorded["checksums"]
        return (
            _layers(self._model) == self._layers
            and _adapters(_modules(self._model)) == self._recorded["adapters"]
            and len(weights) == len(checksums)
            and all(_checksum(t, _kept_as(t)) in own for t, own in zip(weights, checksums, strict=True))
        )


def _modules(root: nn.Module) -> list[nn.Module]:
    found = [unwrap(root)]
    for module in found:
        found += [unwrap(child) for child in module._modules.values() if child is not None]
    return found


def _layers(model: nn.Module) -> list[Any]:
    return [(describe(module), settings(module)) for module in _modules(model)]


def _adapters(modules: list[nn.Module]) -> list[str]:
    """Which of its adapters each of peft's layers applies."""
    states = [state for state in map(vars, modules) if "_active_adapter" in state]
    return ["" if state.get("_disable_adapters") else str(state["_active_adapter"]) for state in states]


def _weights(model: nn.Module) -> list[Tensor]:
    """Counters are left out."""
    return [t for t in saved_tensors(model) if t.layout == torch.strided and (t.is_floating_point() or t.numel() > 1)]


def _casts(tensor: Tensor) -> tuple[torch.dtype, ...]:
    return _CASTS if tensor.is_floating_point() else (tensor.dtype,)


def _kept_as(tensor: Tensor) -> torch.dtype:
    return tensor.dtype if tensor.dtype in _casts(tensor) else torch.float32


def _checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    total = 0
    for part in tensor.detach().flatten().split(budgets.LARGE_CHUNK):
        total = zlib.crc32(
            part.new_empty(len(part), dtype=dtype).copy_(part).cpu().view(torch.uint8).numpy().data, total
        )
    return total
