"""Run the modules that several members, or several heads, have in common only once per call.

The first pass records what goes into and comes out of each shared module. A later pass that gives such a module equal
inputs gets a copy of the result, and any other runs the module itself. Those modules are the trunk.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._runtime.torch_private import intercept, stop_intercepting, tree_leaves, tree_map_only, unwrap, version
from .functional_copy import named_tensors, unwrapped_tree, with_tensors
from .inputs import Inputs

current_shared_pass: ContextVar["SharedPass | None"] = ContextVar("shared pass", default=None)


class _RecordedCall(NamedTuple):
    arguments: list[Any]
    versions: list[int]
    result: Any

    def matches(self, arguments: list[Any]) -> bool:
        """Return whether these equal the recorded arguments, and nothing has written to those since."""
        return self.versions == _versions(self.arguments) and _all_equal(arguments, self.arguments)


class Trunk:
    """The recorded results of the named modules, during one call of a wrapper. With no names, nothing is shared."""

    def __init__(self, names: Collection[str]):
        self._names = names
        self._is_inside = False
        self._calls: dict[tuple[str, int], _RecordedCall] = {}
        self.reused: set[str] = set()
        """The modules whose recorded result some pass has used."""

    def __bool__(self) -> bool:
        return bool(self._names)

    def member(self, model: nn.Module, tensors: Mapping[str, Tensor], *, first: bool) -> Callable[..., Any]:
        """Return a functional copy with a member's tensors, to be called once. The `first` member records."""
        return self.attach(with_tensors(model, tensors, isolated=bool(self._names)), first=first)

    def attach(self, member: nn.Module, *, first: bool) -> Callable[..., Any]:
        """Return a function that calls this functional copy with its shared modules intercepted."""

        def run(*args: Any, **kwargs: Any) -> Any:
            modules = {name: member.get_submodule(name) for name in self._names}
            for name, module in modules.items():
                intercept(module, functools.partial(self._run_or_reuse, name, itertools.count(), first))
            graph = torch.is_grad_enabled()
            try:
                with torch.inference_mode(False), torch.set_grad_enabled(graph):  # inference tensors count no writes
                    return member(*args, **kwargs)
            finally:
                for module in modules.values():
                    stop_intercepting(module)

        return run if self._names else member

    def _run_or_reuse(
        self, name: str, uses: Iterator[int], first: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:  # only the outermost shared module is recorded
            return call(*args, **kwargs)
        key, arguments = (name, next(uses)), _flat_arguments(args, kwargs)
        recorded = self._calls.get(key)
        if recorded and recorded.matches(arguments):
            self.reused.add(name)
            return tree_map_only(Tensor, Tensor.clone, recorded.result)  # a member may write to what it is given
        versions = _versions(arguments)
        self._is_inside = True
        try:
            result = call(*args, **kwargs)
        finally:
            self._is_inside = False
        if first:
            self._calls[key] = _RecordedCall(arguments, versions, tree_map_only(Tensor, Tensor.clone, result))
        return result


@dataclass
class SharedRows:
    """What the passes over one group of rows share."""

    arguments: list[Any]
    trunk: Trunk | None = None
    """`None` until a pass has recorded it."""
    summaries: dict[Any, Any] = field(default_factory=dict)
    """The statistics of early layers that a pass has read for novelty, keyed by the places that it read."""


class SharedPass:
    """A context for one call of several wrappers of one model, in which `Runner` runs the named modules once."""

    def __init__(self, names: Collection[str]):
        self._names = names
        self._groups: list[SharedRows] = []

    def __enter__(self) -> Self:
        self._token = current_shared_pass.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        current_shared_pass.reset(self._token)

    def attach(self, module: nn.Module, inputs: Inputs) -> Callable[..., Any]:
        """Return what to call in the place of a functional copy, so that it records or reuses the trunk."""
        shared = self.for_rows(inputs)
        first = shared.trunk is None
        shared.trunk = shared.trunk or Trunk(self._names)
        return shared.trunk.attach(module, first=first)

    def for_rows(self, inputs: Inputs) -> SharedRows:
        """Return what the passes over inputs that equal these share."""
        arguments = _flat_arguments(inputs.args, inputs.kwargs)
        for group in self._groups:
            if _all_equal(group.arguments, arguments):
                return group
        self._groups.append(SharedRows(arguments))
        return self._groups[-1]


def shared_modules(module: nn.Module, varying: Collection[str]) -> list[str]:
    """Return the modules that hold none of the `varying` tensors, or none at all if those have no parameters."""
    varying_ids = {id(tensor) for name, tensor in named_tensors(module) if name in varying}
    shared = {
        name: part
        for name, part in module.named_modules()
        if varying_ids.isdisjoint(map(id, (*part.parameters(), *part.buffers())))
    }
    return list(shared) if any(list(part.parameters()) for part in shared.values()) else []


def trunk_of(model: nn.Module, heads: Collection[str]) -> list[str]:
    """Return the outermost callable modules with parameters that hold none of the heads' parameters.

    A module without parameters may be the user's own object in a functional copy, so it must not be intercepted.
    """
    tree = unwrapped_tree(model)
    modules = {name: tree.get_submodule(name) for name in shared_modules(tree, heads)}
    names = [
        name
        for name, module in modules.items()
        if list(module.parameters()) and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    ]
    return [name for name in sorted(names) if not any(name.startswith(f"{outer}.") for outer in names)]


def common_modules(models: Sequence[nn.Module]) -> list[str]:
    """Return the outermost modules with parameters that are one object in all these models."""
    names = []
    all_children = [dict(unwrap(model).named_children()) for model in models]
    for name, child in all_children[0].items():
        namesakes = [children[name] for children in all_children if name in children]
        if len(namesakes) < len(models):
            continue
        if any(other is not child for other in namesakes):
            names += [f"{name}.{inner}" for inner in common_modules(namesakes)]
        elif next(child.parameters(), None) is not None:
            names.append(name)
    return names


def _flat_arguments(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [*kwargs, *tree_leaves((args, kwargs))]


def _versions(arguments: list[Any]) -> list[int]:
    return [version(value) for value in arguments if isinstance(value, Tensor)]


def _all_equal(arguments: list[Any], others: list[Any]) -> bool:
    """Compare tensors and plain values. Other objects, such as a cache, may hold state, so they never match."""

    def is_equal(first: Any, second: Any) -> bool:
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
            return isinstance(first, int | float | str | None) and type(first) is type(second) and first == second
        if first is second:
            return True
        has_history = first.requires_grad or second.requires_grad  # equal values may have different gradients
        return not has_history and first.dtype == second.dtype and torch.equal(first, second)

    return len(arguments) == len(others) and all(map(is_equal, arguments, others))
