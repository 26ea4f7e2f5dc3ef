"""Functional copies that are kept between calls. Each is lent to one call at a time, which finds it as if new.

What a tree of modules holds, by identity, so that any assignment in it can be noticed and undone.
"""

import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_private import TENSOR_REGISTRIES, copy_each, is_transforming, local_part
from .functional_copy import alias, functional_copy, is_copied, is_small_attribute, named_tensors

_DEPTH = 3  # of containers in containers, as a functional copy follows them
_MUTABLE = frozenset((dict, OrderedDict, defaultdict, list, set))


class Snapshot:
    """It covers classes, attributes, hooks, children, and the storage of parameters and buffers, but not their values.

    A check runs no Python for each module, which is what makes it ten times quicker than a copy.
    """

    def __init__(self, root: nn.Module, leave_out: Collection[int] = ()):
        """`leave_out` has the ids of containers that belong to another tree."""
        self._modules = list(root.modules())
        self._classes = list(map(type, self._modules))
        states = [state for state in map(vars, self._modules) if id(state) not in leave_out]
        self.containers: dict[int, Any] = {id(state): state for state in states}
        level: list[Any] = states
        for _ in range(_DEPTH):
            values = itertools.chain.from_iterable(map(_values, level))
            level = [
                own for own in values if (type(own) in _MUTABLE or type(own) is tuple) and id(own) not in leave_out
            ]
            self.containers |= {id(own): own for own in level if type(own) is not tuple}
            level = list(filter(None, level))
        self._empty = [own for own in self.containers.values() if not own]
        self._filled = [(own, own.copy()) for own in self.containers.values() if own]
        # Of torch's own layers, the keys stay as they are, and checking them would double the time.
        stock = [vars(own) for own in root.modules() if not own._modules and type(own).__module__.startswith("torch.")]
        fixed = {id(own) for state in stock for own in (state, *map(state.get, TENSOR_REGISTRIES))}
        self._views = [_values(own) for own, _ in self._filled]
        self._views += [own.keys() for own, _ in self._filled if isinstance(own, dict) and id(own) not in fixed]
        self._held = list(itertools.chain.from_iterable(self._views))
        tensors = (own for state in states for name in TENSOR_REGISTRIES for own in state.get(name, {}).values())
        self._tensors = [
            own for own in tensors if own is not None and own.layout == torch.strided and local_part(own) is own
        ]
        self._tensors += [own for state in states for own in state.values() if is_small_attribute(own)]
        self._storages = placements(self._tensors)

    def holds(self) -> bool:
        return self.has_its_storages() and self._has_its_values() and list(map(type, self._modules)) == self._classes

    def has_its_storages(self) -> bool:
        return placements(self._tensors) == self._storages

    def _has_its_values(self) -> bool:
        now = list(itertools.chain.from_iterable(self._views))
        return len(now) == len(self._held) and all(map(operator.is_, now, self._held)) and not any(self._empty)

    def restore(self) -> None:
        if self._has_its_values():
            return
        for container in filter(None, self._empty):
            container.clear()
        for container, kept in self._filled:
            now, then = (itertools.chain(own, _values(own)) for own in (container, kept))
            if len(container) != len(kept) or not all(map(operator.is_, now, then)):
                container.clear()
                container.extend(kept) if isinstance(container, list) else container.update(kept)


def placements(tensors: list[Tensor]) -> list[Any]:
    """What tells a new storage, or another view of the same one."""
    return [*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors), *map(Tensor.numel, tensors)]


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


class CachedCopy:
    def __init__(self, model: nn.Module, awake: frozenset[type], *, kept: bool):
        self._pairs: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        self.notes: dict[Any, Any] = {}
        """For what a caller has worked out about this copy."""
        if not kept:
            self.module = functional_copy(model, awake=awake)
            return
        self._source = Snapshot(model)
        with torch.inference_mode(False):
            self.module = functional_copy(model, awake=awake, substitute=self._noted, attribute=self._noted)
        self._own = Snapshot(self.module, self._source.containers)

    def _noted(self, name: str, tensor: Tensor) -> Tensor:
        own = alias(name, tensor)
        if is_copied(tensor):
            copies, sources = self._pairs[own.device, own.dtype]
            copies.append(own)
            sources.append(tensor.detach())
        return own

    def renewed(self) -> bool:
        """Brings its buffers up to date. `False` if the model has changed in a way that needs a new copy."""
        if not self._source.holds():
            return False
        for copies, sources in self._pairs.values():
            copy_each(copies, sources)
        return True

    def cleared(self) -> bool:
        """Undoes what a call assigned. `False` if that cannot be done."""
        self._own.restore()
        return self._own.has_its_storages()


class CopyCache:
    """Of one wrapper's models. There are as many of each as calls have overlapped."""

    def __init__(self, models: Sequence[nn.Module]):
        self._idle: dict[int, dict[frozenset[type], list[CachedCopy]]] = {id(model): {} for model in models}

    def holds(self, model: nn.Module, *, keeps_graph: bool) -> bool:
        """Whether `borrow` may lend a cached copy. A call that keeps a graph gets none, as the next overwrites it."""
        return id(model) in self._idle and not keeps_graph and not is_transforming()

    @contextmanager
    def borrow(
        self, model: nn.Module, *, keeps_graph: bool, awake: frozenset[type] = frozenset()
    ) -> Iterator[CachedCopy]:
        """Lend a functional copy of the model for one call: a cached one if that is safe, and otherwise a new one."""
        if not self.holds(model, keeps_graph=keeps_graph):
            yield CachedCopy(model, awake, kept=False)
            return
        idle = self._idle[id(model)].setdefault(awake, [])
        try:
            twin: CachedCopy | None = idle.pop()
        except IndexError:
            twin = None
        if twin is None or not twin.renewed():
            if not _can_be_kept(model):
                yield CachedCopy(model, awake, kept=False)
                return
            twin = CachedCopy(model, awake, kept=True)
        yield twin
        if twin.cleared():  # one whose call has raised is not used again
            idle.append(twin)

    def drop(self) -> None:
        """They keep the weights that they were made from alive."""
        self._idle = {key: {} for key in self._idle}


def _can_be_kept(model: nn.Module) -> bool:
    """Not if a copy has weights of its own, which would go stale, or if a snapshot cannot see all of the model."""
    if any(vars(part).get("max_norm") or isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        return False
    return all(own.layout == torch.strided and not own.is_inference() for _, own in named_tensors(model))


Twin = CachedCopy  # RENAMED
Twins = CopyCache  # RENAMED
