"""Fitted state as a tree of frozen dataclasses, whose tensors can be moved and cast together.

A tree may hold tensors, plain values, lists, tuples, dicts with strings for keys, and classes marked with `stored`.
`_core/serialization.py` saves any such tree, so a new method or stage needs no code of its own to be saved.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

STORED_CLASSES: dict[str, type] = {}
STORED_NAMES: dict[type, str] = {}


def stored(name: str) -> Callable[[type[T]], type[T]]:
    """Allow a dataclass or a named tuple in saved state, under a name that must never change.

    The names of its fields are saved too. A new field needs a default that means what earlier releases did, and a
    renamed field needs a migration.
    """

    def register(cls: type[T]) -> type[T]:
        STORED_CLASSES[name], STORED_NAMES[cls] = cls, name
        return cls

    return register


def fields_of(state: Any) -> dict[str, Any]:
    """Return the constructor's arguments of a dataclass or a named tuple."""
    if is_dataclass(state):
        return {field.name: getattr(state, field.name) for field in fields(state) if field.init}
    return state._asdict()


def tensors_in(state: Any) -> Iterator[Tensor]:
    """Yield every tensor in a tree."""
    if isinstance(state, Tensor):
        yield state
    elif type(state) in STORED_NAMES:
        yield from tensors_in(fields_of(state))
    elif isinstance(state, dict | list | tuple):
        for child in state.values() if isinstance(state, dict) else state:
            yield from tensors_in(child)


def map_tensors(function: Callable[[Tensor], Tensor], state: T) -> T:
    """Return a copy of a tree with `function` applied to each tensor."""

    def mapped(node: Any) -> Any:
        if isinstance(node, Tensor):
            return function(node)
        if type(node) in STORED_NAMES:
            return type(node)(**mapped(fields_of(node)))
        if isinstance(node, dict):
            return {key: mapped(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(mapped, node))
        return node

    with torch.inference_mode(False):  # the result is kept, and a later call may need gradients
        return mapped(state)


def with_dtype(state: T, dtype: torch.dtype) -> T:
    """Return a dataclass with its floating tensors in `dtype`. The result is cached on it, so a call can use this."""
    casts = vars(state).setdefault("_casts", {})
    if dtype not in casts:
        casts[dtype] = map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, state)
    return casts[dtype]
