"""Everything that a model's `forward` might read besides the values of its tensors, to notice any change in it."""

import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._runtime.torch_private import local_part, saved_tensors, unwrap
from .snapshot import Snapshot

Place = tuple[int, Any]
"""The id of a container or an object, and a key in it."""

_DEPTH = 5  # from a module's attribute to a value in a nested config
_LARGEST = (
    256  # entries. A larger container is data, such as a vocabulary. Python also keeps one object for each length
)
_ENTRIES = 2048  # in all, which bounds the cost of a call if the model holds its trainer
_PLAIN = frozenset((int, float, bool, str, bytes, type(None)))
_LEAVES = _PLAIN | {*weakref.ProxyTypes}  # a proxy passes for its object, or raises once that is gone
_OPAQUE = (Tensor, type, FunctionType, MethodType, ModuleType)
_NOT_SETTINGS = ("torch", "logging", "threading", __name__.partition(".")[0])  # packages whose objects are not followed
_GLOBAL_HOOKS = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)
_LENGTH = object()


class State:
    """A `Snapshot` of the modules, and what a functional copy shares with them: config objects and classes.

    The `volatile` places are left out: they are shared ones that every pass writes to, such as a hook's counter.
    """

    def __init__(self, model: nn.Module, volatile: Collection[Place]):
        self._snapshot, modules = Snapshot(model), dict(named_modules(model))
        self.tensors: dict[str, Tensor] = {}
        """By name. The first `n_saved` are in the `state_dict`. Other buffers, attributes and arrays follow."""
        self._readers: dict[Place, Callable[[], Any]] = {}
        self._volatile, self._seen = volatile, {id(module) for module in model.modules()}
        self._add_saved(modules)
        self.n_saved = len(self.tensors)
        self._seen.update(map(id, saved_tensors(model)))

        kinds = {kind: None for module in modules.values() for kind in type(module).__mro__ if _is_users(kind)}
        level: list[Any] = [*map(vars, modules.values()), *kinds, *_GLOBAL_HOOKS]
        for _ in range(_DEPTH + 1):
            level = [found for holder in level for found in self._followed(holder)]
        self._calls = list(self._readers.values())
        self._values = list(map(operator.call, self._calls))
        held = (container for container in self._snapshot.containers.values() if container)
        self.outline = [*map(_outline, held), list(map(_token, self._values)), list(map(type, model.modules()))]
        """It is equal for two states that differ only in their modes, and in the tensors that they hold."""

    def holds(self) -> bool:
        if not self._snapshot.holds():
            return False
        try:
            return all(map(operator.is_, map(operator.call, self._calls), self._values))
        except (LookupError, AttributeError):
            return False

    def changed_places(self) -> set[Place]:
        """Of those that a functional copy shares with the model."""

        def is_changed(read: Callable[[], Any], value: Any) -> bool:
            try:
                return read() is not value
            except (LookupError, AttributeError):
                return True

        pairs = zip(self._readers.items(), self._values, strict=True)
        return {place for (place, read), value in pairs if is_changed(read, value)}

    def _add_saved(self, modules: dict[str, nn.Module]) -> None:
        """In the order of `saved_tensors`."""
        for path, part in modules.items():
            buffers = {k: b for k, b in part._buffers.items() if k not in part._non_persistent_buffers_set}
            tensors = (*part._parameters.items(), *buffers.items())
            self.tensors |= {path + name: tensor for name, tensor in tensors if tensor is not None}

    def _followed(self, holder: Any) -> list[Any]:
        """Watches the holder's entries, unless the snapshot does, and returns those to look into next."""
        is_covered = id(holder) in self._snapshot.containers or isinstance(holder, tuple)
        is_sized = isinstance(holder, dict | list | tuple | set)
        if is_sized and not is_covered and (len(holder) > _LARGEST or len(self._readers) > _ENTRIES):
            return []
        readers = _readers_of(holder)
        found = [read() for read in readers.values()]
        if not is_covered:
            readers |= {_LENGTH: partial(len, holder)} if is_sized else {}
            places = {(id(holder), key): read for key, read in readers.items()}
            self._readers |= {place: read for place, read in places.items() if place not in self._volatile}
        further = []
        for key, value in zip(readers, found, strict=False):
            if type(value) in _LEAVES or id(value) in self._seen or (id(holder), key) in self._volatile:
                continue
            self._seen.add(id(value))
            if (tensor := _as_tensor(value)) is not None:
                self.tensors[f"{id(holder)}:{key}"] = tensor
            elif isinstance(value, dict | list | tuple | set):
                further.append(value)
            elif not isinstance(value, _OPAQUE) and (_is_users(type(value)) or isinstance(value, nn.Module)):
                further += [value, vars(value)] if isinstance(getattr(value, "__dict__", None), dict) else [value]
        return further


def named_modules(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each use of a module, with the prefix that its tensors' names have inside `torch.compile` or `DataParallel`."""
    root = unwrap(root)
    yield prefix, root
    for name, child in root._modules.items():
        if child is not None:
            yield from named_modules(child, f"{prefix}{name}.")


def _is_users(kind: type) -> bool:
    return kind is not object and kind.__module__.partition(".")[0] not in _NOT_SETTINGS


def _readers_of(holder: Any) -> dict[Any, Callable[[], Any]]:
    """A function for each entry that reads it again, without running any of the user's code."""
    if isinstance(holder, dict):
        return {key: partial(dict.__getitem__, holder, key) for key in list(dict.keys(holder))}
    if isinstance(holder, type):
        return {key: partial(vars(holder).__getitem__, key) for key in list(vars(holder)) if not key.startswith("_")}
    if isinstance(holder, list | tuple):
        kind: Any = list if isinstance(holder, list) else tuple
        return {index: partial(kind.__getitem__, holder, index) for index in range(len(holder))}
    slots = [slot for kind in type(holder).__mro__ if "__slots__" in vars(kind) for slot in vars(kind).items()]
    members = {name: slot for name, slot in slots if type(slot).__name__ == "member_descriptor"}
    return {name: partial(slot.__get__, holder) for name, slot in members.items() if hasattr(holder, name)}


def _as_tensor(value: Any) -> Tensor | None:
    """A NumPy array becomes a tensor that shares its memory."""
    if type(value) is np.ndarray and value.dtype.kind in "fib" and value.itemsize <= 8 and value.flags.carray:
        return torch.from_numpy(value) if value.dtype.isnative else None
    is_plain = type(value) in (Tensor, nn.Parameter) and local_part(value) is value
    return value if is_plain and not value.is_nested else None


def _outline(container: Any) -> Any:
    if isinstance(container, dict):
        return [(key, _token(value)) for key, value in list(container.items()) if key != "training"]
    return list(map(_token, list(container)))


class _Same:
    """It equals only one that holds the very same object."""

    def __init__(self, value: Any):
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _token(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    return Tensor if issubclass(type(value), Tensor) else _Same(value)
