"""Run a model without touching it.

A functional copy is a copy of the module tree with its own `training` flags, whose parameters are detached aliases of
the model's. It costs no weight memory, gradients stop short of the model, and no two calls use one at a time.

Weights that are whole only while their module runs: those that accelerate offloads, and those that FSDP2 shards.
"""

import functools
import importlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._errors import ModelError
from .._runtime import budgets
from .._runtime.torch_private import (
    CHILD_REGISTRY,
    TENSOR_REGISTRIES,
    drop_hooks_of,
    is_bare,
    keep_flat,
    local_part,
    named_saved_tensors,
    own_parameters,
    saved_tensors,
    separate_state,
    unwrap,
)
from .inputs import keep_weights

_FSDP = "torch.distributed.fsdp"


def is_sharded(tensor: Tensor) -> bool:
    return local_part(tensor) is not tensor


def gather_shards(tensor: Any) -> Tensor:
    """A sharded tensor in full, which takes every rank. Any other as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def require_full_weights(model: nn.Module, what: str) -> None:
    for tensor in saved_tensors(model):
        if tensor.is_meta or is_sharded(tensor):
            raise ModelError(
                f"{what} needs the model's weights whole, and they are {'offloaded' if tensor.is_meta else 'sharded'}. "
                "Use wrap, or Laplace or the bootstrap on a linear last layer."
            )


def is_fsdp_unit(module: nn.Module) -> bool:
    kinds = type(module).__mro__
    return kinds[0].__name__.startswith("FSDP") and any(own.__module__.startswith(_FSDP) for own in kinds[1:])


def gather_in_turn(unit: nn.Module) -> None:
    """For a copy of a unit, whose own hooks would gather the weights into the user's modules and not into these."""
    drop_hooks_of(unit, _FSDP)
    unit.register_forward_pre_hook(_gather, prepend=True)
    unit.register_forward_hook(_let_go, always_call=True)


def _managed(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        yield from () if is_fsdp_unit(child) else _managed(child)


def _gather(unit: nn.Module, args: Any) -> None:
    whole = functools.cache(lambda shard: nn.Parameter(gather_shards(shard.detach()), requires_grad=False))
    places = [
        (own_parameters(part), name, own) for part in _managed(unit) for name, own in own_parameters(part).items()
    ]
    vars(unit)["_shards"] = [place for place in places if place[2] is not None and is_sharded(place[2])]
    for registry, name, shard in vars(unit)["_shards"]:
        registry[name] = whole(shard)


def _let_go(unit: nn.Module, args: Any, output: Any) -> None:
    for registry, name, shard in vars(unit).pop("_shards", ()):
        registry[name] = shard


class LazyWeights:
    """Names such a weight while it is there."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor]):
        lazy = {id(own): name for name, own in parameters.items() if own.is_meta or is_sharded(own)}
        parts = module.modules() if lazy else ()
        self._places = [
            (own_parameters(part), key, lazy[id(own)])
            for part in parts
            for key, own in own_parameters(part).items()
            if id(own) in lazy
        ]

    def __bool__(self) -> bool:
        return bool(self._places)

    def name_of(self, value: Any) -> str | None:
        places = self._places if isinstance(value, nn.Parameter) else ()
        return next((name for registry, key, name in places if registry[key] is value), None)


def whole_tensors(tree: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """`named_saved_tensors` with their values, one at a time. It writes to `tree`, which must be a functional copy."""
    for name, tensor in named_saved_tensors(tree):
        if tensor.is_meta:
            path, _, key = name.rpartition(".")
            with importlib.import_module("accelerate.utils").align_module_device(owner := tree.get_submodule(path)):
                tensor = getattr(owner, key)
        yield name, gather_shards(tensor.detach())


Substitute = Callable[[str, Tensor], Tensor]

_STATELESS = {  # these ignore the mode and hold nothing, so the copy can use the model's own
    kind
    for family in (nn.modules.activation, nn.modules.pooling, nn.modules.flatten, nn.modules.padding)
    for kind in map(vars(family).get, family.__all__)
} - {nn.RReLU, nn.PReLU, nn.MultiheadAttention}
# Layers that read nothing but their own tensors, settings and mode, so their other attributes can stay shared.
_STOCK = _STATELESS | {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Dropout, nn.LayerNorm, nn.BatchNorm2d}
_PLAIN = frozenset((int, float, bool, str, type(None)))
_HOLDERS: Any = (dict, list, tuple, set, MethodType, FunctionType, functools.partial)


def alias(name: str, tensor: Tensor) -> Tensor:
    """The default stand-in for a parameter or a buffer."""
    return tensor.detach().clone() if is_copied(tensor) else tensor.detach()


def is_copied(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.numel() <= budgets.COPIED_BUFFER


def is_small_attribute(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_meta and is_copied(value)


def functional_copy(
    model: nn.Module,
    *,
    awake: Collection[type] = (),
    substitute: Substitute = alias,
    attribute: Substitute = alias,
    apart: bool = False,
) -> nn.Module:
    """A functional copy in eval mode, but for modules whose class is in `awake`.

    `substitute(name, tensor)` supplies each parameter and buffer. Tied ones are asked for once.
    `attribute` does so for each small tensor that is a plain attribute, since `forward` may write to one.
    `apart` is for a functional copy that will be written to: it shares no layer, hook registry or tensor attribute.
    """
    copier = _Copier(awake, substitute, () if apart else _STOCK)
    root = copier.copy(model, "")
    for state in copier.states:
        for name in separate_state(state):
            value = state[name]
            if isinstance(value, Tensor) and id(value) not in copier.copies and (apart or is_small_attribute(value)):
                copier.copies[id(value)] = value.detach().clone() if apart else attribute(name, value)
            if type(value) not in _PLAIN and not (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
                state[name] = _repoint(value, copier.copies)
        keep_flat(state)
        keep_weights(state)
    for unit in copier.units:
        gather_in_turn(unit)
    return root


class _Copier:
    def __init__(self, awake: Collection[type], substitute: Substitute, stock: Collection[Any]):
        self._awake, self._substitute, self._stock, self._graph = awake, substitute, stock, torch.is_grad_enabled()
        self.copies: dict[int, Any] = {id(None): None}
        self.states: list[dict[str, Any]] = []
        self.units: list[nn.Module] = []

    def copy(self, module: nn.Module, prefix: str) -> nn.Module:
        copies = self.copies
        if id(module) in copies:
            return copies[id(module)]
        stock = type(module) in self._stock and is_bare(module)
        if stock and type(module) in _STATELESS:
            return module
        if not stock and (inner := unwrap(module)) is not module:
            return copies.setdefault(id(module), self.copy(inner, prefix))
        if not stock and isinstance(module, torch.jit.ScriptModule):
            return _scripted(module)
        kind = type(module) if stock else _uncached(module, shared=bool(self._stock))
        clone = copies[id(module)] = object.__new__(kind)
        state = vars(clone)
        state.update(vars(module), training=type(module) in self._awake or kind in self._awake)
        if not stock:
            self.states.append(state)
            self.units += [clone] if is_fsdp_unit(module) else []
        for registry in TENSOR_REGISTRIES:
            tensors = state[registry] = state[registry].copy()
            for name, tensor in tensors.items():
                if id(tensor) not in copies:
                    usable = _ordinary(tensor) if self._graph and tensor.is_inference() else tensor
                    stand_in = _placeholder(tensor) if tensor.is_meta else self._substitute(prefix + name, usable)
                    shared = state.get("max_norm") is None or stand_in.requires_grad  # such embeddings rescale rows
                    copies[id(tensor)] = stand_in if shared else stand_in.clone()
                tensors[name] = copies[id(tensor)]
        if stock:
            return clone
        children = state[CHILD_REGISTRY] = state[CHILD_REGISTRY].copy()
        for name, child in children.items():
            children[name] = self.copy(child, f"{prefix}{name}.")
        return clone


def _uncached(module: Any, *, shared: bool) -> Any:
    """Its class, or one whose computed weights ignore `parametrize.cached`, which would give all copies the same."""
    if "parametrizations" not in vars(module)[CHILD_REGISTRY]:
        return type(module)
    make = _parametrised if shared else _parametrised.__wrapped__
    return make(parametrize.type_before_parametrizations(module), type(module).__module__, *module.parametrizations)


@functools.lru_cache(maxsize=256)
def _parametrised(base: type, home: str, *names: str) -> type:
    def computed(name: str) -> property:
        return property(
            lambda self: self.parametrizations[name](), lambda self, x: self.parametrizations[name].right_inverse(x)
        )

    return type(f"Parametrized{base.__name__}", (base,), {"__module__": home} | {n: computed(n) for n in names})


def _placeholder(tensor: Tensor) -> Tensor:
    """Of an offloaded weight. accelerate gives its class and its need of a gradient to the one that it loads."""
    return nn.Parameter(tensor.detach(), requires_grad=False) if isinstance(tensor, nn.Parameter) else tensor


def _ordinary(tensor: Tensor) -> Tensor:
    """A tensor that was made under `inference_mode` can take no part in a graph, but a copy of it can."""
    copy = tensor.detach().clone()
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def _scripted(module: nn.Module) -> nn.Module:
    if any(getattr(part, "training", False) for part in module.modules()):
        raise ModelError("A TorchScript module is in train mode, and cannot be copied. Call model.eval() first.")
    return module


def _repoint(value: Any, copies: dict[int, Any], depth: int = 3) -> Any:
    """`value`, with the model's modules and tensors swapped for the copy's wherever it holds them.

    Bound methods and closures count: through one, a functional copy would run the model itself, in its own mode.
    """
    if id(value) in copies:
        return copies[id(value)]
    if not depth or not isinstance(value, _HOLDERS):
        return value
    if isinstance(value, dict):
        if not type(value).__module__.startswith(("builtins", "collections")):
            return value
        result = value.copy()
        for key, item in value.items():
            result[key] = _repoint(item, copies, depth - 1)
        return result
    if type(value) in (list, tuple, set):
        return type(value)([_repoint(item, copies, depth - 1) for item in value])
    if isinstance(value, MethodType):
        return MethodType(value.__func__, copies.get(id(value.__self__), value.__self__))
    if type(value) is functools.partial:
        function, args, keywords = (_repoint(v, copies, depth - 1) for v in (value.func, value.args, value.keywords))
        return functools.partial(function, *args, **keywords)
    if isinstance(value, FunctionType) and (value.__closure__ or value.__defaults__):
        return _repoint_function(value, copies, depth - 1)
    return value


def _repoint_function(function: FunctionType, copies: dict[int, Any], depth: int) -> FunctionType:
    def swap(value: Any) -> Any:  # a closure's own lists and dicts stay shared: hooks report through them
        return _repoint(value, copies, depth) if callable(value) or isinstance(value, Tensor) else value

    def swap_cell(cell: CellType) -> CellType:
        if cell == CellType():
            return cell
        swapped = swap(cell.cell_contents)
        return cell if swapped is cell.cell_contents else CellType(swapped)

    defaults = tuple(map(swap, function.__defaults__ or ()))
    cells = tuple(map(swap_cell, function.__closure__ or ()))
    result = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result


def with_tensors(model: nn.Module, own: Mapping[str, Tensor], *, apart: bool = False) -> nn.Module:
    """A functional copy for one call, with a member's tensors in place of the model's."""

    def substitute(name: str, tensor: Tensor) -> Tensor:
        if name not in own:
            return alias(name, tensor)
        mine = own[name].to(tensor)
        return mine if type(tensor) is nn.Parameter else mine.clone()

    return functional_copy(model, substitute=substitute, apart=apart)


def standalone_copy(model: nn.Module, own: Mapping[str, Tensor]) -> nn.Module:
    """The same as a model in its own right, whose parameters say whether they are frozen."""

    def substitute(name: str, tensor: Tensor) -> Tensor:
        if name not in own:
            return tensor
        mine = own[name].to(tensor)
        return nn.Parameter(mine, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else mine

    with torch.inference_mode(False), torch.no_grad():
        return functional_copy(model, substitute=substitute)


@torch.no_grad()
def unwrapped_tree(model: nn.Module) -> nn.Module:
    """The model's own tensors, under the names that they have inside `torch.compile` or `DataParallel`."""
    return functional_copy(model, substitute=lambda name, tensor: tensor)


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()


Arrivals = LazyWeights  # RENAMED
gathered = gather_shards  # RENAMED
require_whole = require_full_weights  # RENAMED
standing_alone = standalone_copy  # RENAMED
tree_of = unwrapped_tree  # RENAMED
