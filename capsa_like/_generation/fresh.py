"""Copy the user's logits processors and stopping criteria, so that each run of `generate` starts afresh."""

import copy
from collections import deque
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_DEPTH = 5  # of objects in objects. What lies deeper is shared, as a large table of allowed answers should be


def has_processors(options: dict[str, Any]) -> bool:
    return bool(options.get("logits_processor") or options.get("prefix_allowed_tokens_fn"))


def with_fresh_callbacks(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `generate`, with callbacks that share no counter or parser with the given ones."""
    copies: dict[int, Any] = {}
    return options | {name: _copied(options[name], copies, _DEPTH) for name in _CALLBACKS if name in options}


def _copied(value: Any, copies: dict[int, Any], depth: int) -> Any:
    """Unlike `deepcopy`, it follows closures, and shares models, tokenizers and whatever cannot be copied."""
    if not depth or isinstance(value, int | float | str | type | ModuleType) or _is_large(value):
        return value
    if id(value) not in copies:
        copies[id(value)] = value  # for references back to it
        copies[id(value)] = _rebuilt(value, copies, depth - 1)
    return copies[id(value)]


def _is_large(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    return hasattr(type(value), "convert_ids_to_tokens")


def _rebuilt(value: Any, copies: dict[int, Any], depth: int) -> Any:
    def inner(part: Any) -> Any:
        return _copied(part, copies, depth)

    if isinstance(value, Tensor):
        return value.clone()
    if type(value) is tuple:
        return tuple(map(inner, value))
    if isinstance(value, MethodType):
        return MethodType(value.__func__, inner(value.__self__))
    if isinstance(value, CellType):
        return value if value == CellType() else CellType(inner(value.cell_contents))
    if isinstance(value, FunctionType):
        cells = tuple(_copied(cell, copies, depth + 1) for cell in value.__closure__ or ())
        result = FunctionType(value.__code__, value.__globals__, value.__name__, inner(value.__defaults__), cells)
        result.__kwdefaults__ = value.__kwdefaults__
        vars(result).update(vars(value))
        return result
    try:
        result = copy.copy(value)
    except (TypeError, RuntimeError, copy.Error):  # such as a lock, or an object of an extension
        return value
    if result is value:
        return value
    if isinstance(result, list | deque | dict):
        for key in list(result) if isinstance(result, dict) else range(len(result)):
            result[key] = inner(result[key])
    if hasattr(result, "__dict__"):
        vars(result).update({name: inner(part) for name, part in vars(value).items()})
    return result
