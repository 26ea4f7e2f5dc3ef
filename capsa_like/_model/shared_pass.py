"""What a stage may read of one plain pass through the model.

One pass for several wrappers of one model: the first runs its trunk, and the others get copies of the results.

Run the layers that members share once per call.

The first member records what goes into and comes out of each shared module. A later member that passes equal inputs
gets a copy of the result, and any other runs the module itself.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from .._kernel.layout import Layout
from .._runtime.torch_private import intercept, release, tree_leaves, tree_map_only, unwrap, version
from .early_layers import Reader, Site, Summaries
from .functional_copy import Snapshot, functional_copy, named_tensors, unwrapped_tree, with_tensors
from .inputs import Inputs, expand_mask, output_token_mask
from .parameters import placement
from .run import Runner, around_passes, nearly_equal
from .trials import try_or_none

_PLAIN = (int, float, bool, str, type(None))


def shared_modules(module: nn.Module, own: Collection[str]) -> list[str]:
    """Those that hold no tensor with these names, if any of them has parameters."""
    tensors = dict(named_tensors(module))
    mine = {id(tensors[name]) for name in own if name in tensors}
    held = ((name, {id(t) for t in (*part.parameters(), *part.buffers())}) for name, part in module.named_modules())
    shared = [name for name, ids in held if not ids & mine]
    return shared if any(list(module.get_submodule(name).parameters()) for name in shared) else []


def common_modules(models: Sequence[nn.Module]) -> list[str]:
    """The outermost modules with parameters that are one object in all these models."""
    found = []
    children = [dict(unwrap(model).named_children()) for model in models]
    for name, child in children[0].items():
        own = [each[name] for each in children if name in each]
        if len(own) < len(models):
            continue
        if any(other is not child for other in own):
            found += [f"{name}.{inner}" for inner in common_modules(own)]
        elif next(child.parameters(), None) is not None:
            found.append(name)
    return found


def reusable_modules(names: Collection[str], outputs: Callable[["Trunk"], Tensor]) -> list[str]:
    """Those of these modules that members reuse, if their `outputs` are then those of a plain loop."""
    trunk = Trunk(names)
    if (shared := try_or_none("do without a side effect of a shared module", lambda: outputs(trunk))) is None:
        return []
    return sorted(trunk.reused) if trunk.reused and nearly_equal(shared, outputs(Trunk([]))) else []


@dataclass(frozen=True)
class _Call:
    arguments: list[Any]
    versions: list[int]
    result: Any

    def suits(self, arguments: list[Any]) -> bool:
        untouched = self.versions == _versions(self.arguments)
        return untouched and len(arguments) == len(self.arguments) and all(map(same, arguments, self.arguments))


class Trunk:
    """For one call of the wrapper."""

    def __init__(self, names: Collection[str]):
        self._names, self._inside = names, False
        self._calls: dict[tuple[str, int], _Call] = {}
        self.reused: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._names)

    def member(self, model: nn.Module, own: Mapping[str, Tensor], *, first: bool) -> Callable[..., Any]:
        """A functional copy, to be called once, with its shared modules taken over."""
        return self.over(with_tensors(model, own, isolated=bool(self._names)), first=first)

    def over(self, member: nn.Module, *, first: bool) -> Callable[..., Any]:
        """The same for a copy that is at hand."""

        def run(*args: Any, **kwargs: Any) -> Any:
            modules = {name: member.get_submodule(name) for name in self._names}
            for name, module in modules.items():
                intercept(module, functools.partial(self._run, name, [0], first))
            graph = torch.is_grad_enabled()
            try:
                with torch.inference_mode(False), torch.set_grad_enabled(graph):  # inference tensors count no writes
                    return member(*args, **kwargs)
            finally:
                for module in modules.values():
                    release(module)

        return run if self._names else member

    def _run(self, name: str, count: list[int], first: bool, call: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        if self._inside:
            return call(*args, **kw)
        count[0] += 1
        arguments, known = [*kw, *tree_leaves((args, kw))], self._calls.get((name, count[0]))
        if known is not None and known.suits(arguments):
            self.reused.add(name)
            return _copy(known.result)
        versions, self._inside = _versions(arguments), True
        try:
            result = call(*args, **kw)
        finally:
            self._inside = False
        if first:
            self._calls[name, count[0]] = _Call(arguments, versions, _copy(result))
        return result


def _versions(arguments: list[Any]) -> list[int]:
    return [version(value) for value in arguments if isinstance(value, Tensor)]


def same(first: Any, second: Any) -> bool:
    """Other objects, such as a cache, may hold state. Equal tensors with gradients may have other histories."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return isinstance(first, _PLAIN) and type(first) is type(second) and first == second
    if first is second:
        return True
    history = first.requires_grad or second.requires_grad
    return not history and first.dtype == second.dtype and torch.equal(first, second)


def _copy(result: Any) -> Any:
    """A member may write to what it is given."""
    return tree_map_only(Tensor, Tensor.clone, result)


current: ContextVar["SharedPass | None"] = ContextVar("shared pass", default=None)


def trunk_of(model: nn.Module, heads: Collection[str]) -> list[str]:
    """The outermost modules with parameters that hold none of these. Other modules are the user's own objects."""
    tree = unwrapped_tree(model)
    names = {name for name in shared_modules(tree, heads) if list(tree.get_submodule(name).parameters())}

    def is_run(name: str) -> bool:
        return not isinstance(tree.get_submodule(name), nn.ModuleList | nn.ModuleDict)

    run = set(filter(is_run, names))
    return [name for name in sorted(run) if not any(name.startswith(f"{other}.") for other in run)]


def assigns_attributes(model: nn.Module, runner: Runner, inputs: Inputs) -> bool:
    """Whether every pass assigns to the model's attributes, as a hook that keeps a layer's result does."""
    module = functional_copy(model)
    runner(module, inputs)
    before = Snapshot(module)
    runner(module, inputs)
    return not before.holds()


@dataclass
class _Record:
    """Of one group of rows."""

    arguments: list[Any]
    trunk: Trunk | None = None
    summaries: dict[tuple[Site, ...], Summaries] = field(default_factory=dict)


class SharedPass:
    """For one call."""

    def __init__(self, names: Collection[str]):
        self._names, self._records = names, list[_Record]()

    def __enter__(self) -> Self:
        self._tokens = current.set(self), around_passes.set(self._taken_over)
        return self

    def __exit__(self, *_: object) -> None:
        current.reset(self._tokens[0])
        around_passes.reset(self._tokens[1])

    def summaries(self, sites: Sequence[Site], inputs: Inputs) -> Summaries | None:
        """Of early layers, if an earlier pass has read them. If not, the next pass runs them, so that it can."""
        record = self._record(inputs)
        if (found := record.summaries.get(tuple(sites))) is None:
            record.trunk = None
        return found

    def keep(self, sites: Sequence[Site], inputs: Inputs, summaries: Summaries) -> None:
        self._record(inputs).summaries[tuple(sites)] = summaries

    def _taken_over(self, module: Any, inputs: Inputs) -> Callable[..., Any]:
        if not isinstance(module, nn.Module):
            return module
        record = self._record(inputs)
        first, record.trunk = record.trunk is None, record.trunk or Trunk(self._names)
        return record.trunk.over(module, first=first)

    def _record(self, inputs: Inputs) -> _Record:
        arguments = [*inputs.kwargs, *tree_leaves((inputs.args, inputs.kwargs))]
        for record in self._records:
            if len(record.arguments) == len(arguments) and all(map(same, record.arguments, arguments)):
                return record
        self._records.append(_Record(arguments))
        return self._records[-1]


@dataclass(frozen=True)
class EarlyFeatures:
    early: list[Tensor]
    """For each site, (rows, statistics, channels)."""
    real: Tensor | None
    """Which positions of the output are not padding, (P,), if that is known."""


@dataclass(frozen=True)
class LayerOutputs:
    """Of some of a call's rows."""

    layout: Layout
    outputs: Tensor
    """The model's own, (P, C)."""
    variance: Tensor | None
    features: Tensor
    """The last layer's input, (P, D). A model without such a layer has its outputs here."""
    inside: EarlyFeatures | None
    """If the fit has early layers."""


class _Shaped(Protocol):
    @property
    def layout(self) -> Layout: ...


T = TypeVar("T", bound=_Shaped)


def run_with_early_features(
    sites: Sequence[Site] | None, model: nn.Module, inputs: Inputs, run: Callable[[Inputs], T]
) -> tuple[T, EarlyFeatures | None]:
    """`run` makes the pass."""
    if sites is None:
        return run(inputs), None
    shared = current.get()
    if shared is not None and (summaries := shared.summaries(sites, inputs)) is not None:
        found = run(inputs)
    else:
        with Reader(sites, model, inputs) as reader:
            found = run(inputs)
        summaries = reader.summaries()
        if shared is not None:
            shared.keep(sites, inputs, summaries)
    positions = found.layout.positions
    real = None if found.layout.one_a_row else output_token_mask(model, inputs, found.layout)
    if real is None and summaries.real is not None and summaries.real.shape == positions[:2]:
        real = summaries.real
    device = placement(model)[0]
    real = None if real is None else expand_mask(real, positions).flatten().to(device)
    return found, EarlyFeatures([own.to(device) for own in summaries.values], real)


Inside = EarlyFeatures  # RENAMED
Tapped = LayerOutputs  # RENAMED
read_inside = run_with_early_features  # RENAMED
harmless = reusable_modules  # RENAMED
keeps_notes = assigns_attributes  # RENAMED
