"""Run a model without touching it, through functional copies.

A functional copy is a copy of the module tree with its own `training` flags, whose parameters are detached aliases of
the model's. It costs no weight memory, gradients stop short of the model, and no two calls use one at a time.
`CopyCache` keeps copies between calls. Lazy weights, which accelerate offloads or FSDP2 shards, are whole only while
their module runs, in a copy as in the model.
"""

import copy
import functools
import importlib
import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
    copy_each,
    drop_hooks_of,
    is_bare,
    is_transforming,
    keep_rnn_weights_flat,
    local_shard,
    outside_modes,
    parameter_registry,
    state_tensors,
    unshare_hooks,
    unwrap,
)

PLAIN_TYPES = frozenset((int, float, bool, str, type(None)))
_STATELESS_LAYERS = {  # these ignore the mode and hold nothing, so a copy can use the model's own
    cls
    for family in (nn.modules.activation, nn.modules.pooling, nn.modules.flatten, nn.modules.padding)
    for cls in map(vars(family).get, family.__all__)
} - {nn.RReLU, nn.PReLU, nn.MultiheadAttention}
# Layers that read nothing but their own tensors, settings and mode, so their other attributes can stay shared.
_SIMPLE_LAYERS = _STATELESS_LAYERS | {
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.Dropout,
    nn.LayerNorm,
    nn.BatchNorm2d,
}
_HOLDER_TYPES: Any = (dict, list, tuple, set, MethodType, FunctionType, functools.partial)
_MUTABLE_TYPES = frozenset((dict, OrderedDict, defaultdict, list, set))
_MAX_DEPTH = 3  # of containers in containers, that a copy and a snapshot follow
_FSDP = "torch.distributed.fsdp"

Substitute = Callable[[str, Tensor], Tensor]
"""Given the name and the value of one of the model's tensors, it returns the tensor that the copy gets."""


def alias(name: str, tensor: Tensor) -> Tensor:
    """Return the default substitute: a detached alias, or a clone of a small buffer, which `forward` may write to."""
    return tensor.detach().clone() if _is_cloned(tensor) else tensor.detach()


def functional_copy(
    model: nn.Module,
    *,
    train_mode: Collection[type] = (),
    substitute: Substitute = alias,
    substitute_attribute: Substitute = alias,
    isolated: bool = False,
) -> nn.Module:
    """Return a functional copy in eval mode, except for the modules whose class is in `train_mode`.

    `substitute` supplies each parameter and buffer, once if it is tied, and `substitute_attribute` each small tensor
    that is a plain attribute. A copy that will be written to must be `isolated`: it then shares no layer, hook registry
    or tensor attribute with the model.
    """
    copier = _TreeCopier(train_mode, substitute, () if isolated else _SIMPLE_LAYERS)
    root = copier.copy(model, "")
    for state in copier.custom_states:
        for name in unshare_hooks(state):
            value = state[name]
            if isinstance(value, Tensor) and id(value) not in copier.copies:
                if isolated:
                    copier.copies[id(value)] = value.detach().clone()
                elif _is_small_attribute(value):
                    copier.copies[id(value)] = substitute_attribute(name, value)
            is_plain = type(value) in PLAIN_TYPES or (type(value) is tuple and PLAIN_TYPES.issuperset(map(type, value)))
            if not is_plain:
                state[name] = _repoint(value, copier.copies)
        keep_rnn_weights_flat(state)
        if state.get("layers_are_rescaled") is False:
            # Hugging Face's RWKV divides weights in place on its first call, and notes that in the module alone.
            # Every new copy would divide the shared weights again. Without the rescaling it is the same function.
            state["config"] = copy.copy(state["config"])
            state["config"].rescale_every = 0
    for unit in copier.fsdp_units:  # FSDP's own hooks would gather the weights into the user's modules
        drop_hooks_of(unit, _FSDP)
        unit.register_forward_pre_hook(_gather_unit, prepend=True)
        unit.register_forward_hook(_reshard_unit, always_call=True)
    return root


def with_tensors(model: nn.Module, tensors: Mapping[str, Tensor], *, isolated: bool = False) -> nn.Module:
    """Return a functional copy for one call, with these tensors in place of the model's."""

    def substitute(name: str, original: Tensor) -> Tensor:
        if name not in tensors:
            return alias(name, original)
        tensor = tensors[name].to(original)
        return tensor if type(original) is nn.Parameter else tensor.clone()

    return functional_copy(model, substitute=substitute, isolated=isolated)


def standalone_copy(model: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Return `with_tensors` as a model in its own right, whose parameters still say whether they are frozen."""

    def substitute(name: str, original: Tensor) -> Tensor:
        if name not in tensors:
            return original
        tensor = tensors[name].to(original)
        return nn.Parameter(tensor, original.requires_grad) if isinstance(original, nn.Parameter) else tensor

    with torch.inference_mode(False), torch.no_grad():
        return functional_copy(model, substitute=substitute)


@torch.no_grad()
def unwrapped_tree(model: nn.Module) -> nn.Module:
    """Return a tree of the model's own tensors, named as they are inside `torch.compile` or `DataParallel`."""
    return functional_copy(model, substitute=lambda name, tensor: tensor)


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()


def _is_cloned(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.numel() <= budgets.COPIED_BUFFER


def _is_small_attribute(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_meta and _is_cloned(value)


class _TreeCopier:
    """Copies the modules, parameters and buffers of a tree, and lists the copies that need more work."""

    def __init__(self, train_mode: Collection[type], substitute: Substitute, simple_layers: Collection[Any]):
        self._train_mode, self._substitute, self._simple_layers = train_mode, substitute, simple_layers
        self._keeps_graph = torch.is_grad_enabled()
        self.copies: dict[int, Any] = {id(None): None}
        """The copy of each module and tensor, by the id of its original."""
        self.custom_states: list[dict[str, Any]] = []
        self.fsdp_units: list[nn.Module] = []

    def copy(self, module: nn.Module, prefix: str) -> nn.Module:
        copies = self.copies
        if id(module) in copies:
            return copies[id(module)]
        is_simple = type(module) in self._simple_layers and is_bare(module)
        if is_simple and type(module) in _STATELESS_LAYERS:
            return module
        if not is_simple and (inner := unwrap(module)) is not module:
            return copies.setdefault(id(module), self.copy(inner, prefix))
        if not is_simple and isinstance(module, torch.jit.ScriptModule):
            if any(getattr(part, "training", False) for part in module.modules()):
                raise ModelError(
                    "A TorchScript module is in train mode, and cannot be copied. Call model.eval() first."
                )
            return module
        cls = type(module) if is_simple else _class_of_copy(module, may_share=bool(self._simple_layers))
        clone = copies[id(module)] = object.__new__(cls)
        state = vars(clone)
        state.update(vars(module), training=type(module) in self._train_mode or cls in self._train_mode)
        for registry in TENSOR_REGISTRIES:
            tensors = state[registry] = state[registry].copy()
            for name, tensor in tensors.items():
                if id(tensor) not in copies:
                    copies[id(tensor)] = self._stand_in(prefix + name, tensor, state)
                tensors[name] = copies[id(tensor)]
        if is_simple:
            return clone
        self.custom_states.append(state)
        if _is_fsdp_unit(module):
            self.fsdp_units.append(clone)
        children = state[CHILD_REGISTRY] = state[CHILD_REGISTRY].copy()
        for name, child in children.items():
            children[name] = self.copy(child, f"{prefix}{name}.")
        return clone

    def _stand_in(self, name: str, tensor: Tensor, state: dict[str, Any]) -> Tensor:
        """Return the copy's tensor for one of the model's. `state` is the `__dict__` of the module that holds it."""
        if tensor.is_meta:
            stand_in = _frozen_placeholder(tensor)
        elif self._keeps_graph and tensor.is_inference():
            stand_in = self._substitute(name, _outside_inference(tensor))
        else:
            stand_in = self._substitute(name, tensor)
        if state.get("max_norm") is not None and not stand_in.requires_grad:
            return stand_in.clone()  # such an embedding rescales its weight in place
        return stand_in


def _class_of_copy(module: Any, *, may_share: bool) -> Any:
    """Return the module's class, or one that ignores `parametrize.cached`, which would give all copies one weight."""
    if "parametrizations" not in vars(module)[CHILD_REGISTRY]:
        return type(module)
    make = _parametrised_class if may_share else _parametrised_class.__wrapped__
    return make(parametrize.type_before_parametrizations(module), type(module).__module__, *module.parametrizations)


@functools.lru_cache(maxsize=256)
def _parametrised_class(base: type, module_name: str, *names: str) -> type:
    def computed(name: str) -> property:
        return property(
            lambda self: self.parametrizations[name](), lambda self, x: self.parametrizations[name].right_inverse(x)
        )

    properties = {name: computed(name) for name in names}
    return type(f"Parametrized{base.__name__}", (base,), {"__module__": module_name} | properties)


def _frozen_placeholder(tensor: Tensor) -> Tensor:
    """Stand in for an offloaded weight. accelerate gives its class and `requires_grad` to the one that it loads."""
    return nn.Parameter(tensor.detach(), requires_grad=False) if isinstance(tensor, nn.Parameter) else tensor


def _outside_inference(tensor: Tensor) -> Tensor:
    """Clone a tensor that was made under `inference_mode`, so that it can take part in a graph."""
    clone = tensor.detach().clone()
    return nn.Parameter(clone, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else clone


def _repoint(value: Any, copies: dict[int, Any], depth: int = _MAX_DEPTH) -> Any:
    """Return `value` with the model's modules and tensors swapped for the copy's, wherever it holds them.

    Bound methods and closures count: through one, a functional copy would run the model itself, in its own mode.
    """
    if id(value) in copies:
        return copies[id(value)]
    if not depth or not isinstance(value, _HOLDER_TYPES):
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


# Copies that are kept between calls


class CopyCache:
    """Functional copies of one wrapper's models. Each is lent to one call at a time, and reset afterwards."""

    def __init__(self, models: Sequence[nn.Module]):
        self._idle: dict[int, dict[frozenset[type], list[CachedCopy]]] = {id(model): {} for model in models}

    def can_lend(self, model: nn.Module, *, keeps_graph: bool) -> bool:
        """Return whether `borrow` may lend a cached copy. The next call would overwrite one that is in a graph."""
        return id(model) in self._idle and not keeps_graph and not is_transforming()

    @contextmanager
    def borrow(
        self, model: nn.Module, *, keeps_graph: bool, train_mode: frozenset[type] = frozenset()
    ) -> Iterator["CachedCopy"]:
        """Lend a functional copy of the model for one call: a cached one if that is safe, and otherwise a new one."""
        if not self.can_lend(model, keeps_graph=keeps_graph):
            yield CachedCopy(model, train_mode, reusable=False)
            return
        idle, cached = self._idle[id(model)].setdefault(train_mode, []), None
        with suppress(IndexError):  # asking first would race with other threads
            cached = idle.pop()
        if cached is None or not cached.refresh():
            if not _can_be_cached(model):
                yield CachedCopy(model, train_mode, reusable=False)
                return
            cached = CachedCopy(model, train_mode, reusable=True)
        yield cached
        if cached.reset():  # a copy whose call has raised does not get here, and is not used again
            idle.append(cached)

    def clear(self) -> None:
        """Drop the copies, which keep the weights that they were made from alive."""
        self._idle = {key: {} for key in self._idle}


class CachedCopy:
    """A functional copy, `module`. If it is `reusable`, it has what is needed to prepare it for another call."""

    def __init__(self, model: nn.Module, train_mode: frozenset[type], *, reusable: bool):
        self.cache: dict[Any, Any] = {}
        """A place for what a caller has worked out about this copy."""
        if not reusable:
            self.module = functional_copy(model, train_mode=train_mode)
            return
        self._clones: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._model_snapshot = Snapshot(model)
        with torch.inference_mode(False):
            self.module = functional_copy(
                model, train_mode=train_mode, substitute=self._alias, substitute_attribute=self._alias
            )
        self._copy_snapshot = Snapshot(self.module, self._model_snapshot.containers)

    def _alias(self, name: str, tensor: Tensor) -> Tensor:
        stand_in = alias(name, tensor)
        if _is_cloned(tensor):
            clones, sources = self._clones[stand_in.device, stand_in.dtype]
            clones.append(stand_in)
            sources.append(tensor.detach())
        return stand_in

    def refresh(self) -> bool:
        """Bring the cloned buffers up to date. Return `False` if the model has changed so that a new copy is needed."""
        if not self._model_snapshot.is_current():
            return False
        for clones, sources in self._clones.values():
            copy_each(clones, sources)
        return True

    def reset(self) -> bool:
        """Undo what a call assigned in the copy. Return `False` if that cannot be done."""
        self._copy_snapshot.restore()
        return self._copy_snapshot.has_same_storages()


def _can_be_cached(model: nn.Module) -> bool:
    """Return `False` if a copy has weights of its own, which would go stale, or a snapshot would miss something."""
    if any(vars(part).get("max_norm") or isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        return False
    return all(tensor.layout == torch.strided and not tensor.is_inference() for _, tensor in named_tensors(model))


class Snapshot:
    """What a tree of modules holds, by identity, so that any assignment in it can be noticed and undone.

    It covers classes, attributes, hooks, children, and the storage of parameters and buffers, but not their values.
    A check runs no Python for each module, which is what makes it ten times quicker than a copy.
    """

    def __init__(self, root: nn.Module, leave_out: Collection[int] = ()):
        """`leave_out` has the ids of containers that belong to another tree."""
        self._modules = list(root.modules())
        self._classes = list(map(type, self._modules))
        states = [state for state in map(vars, self._modules) if id(state) not in leave_out]
        self.containers: dict[int, Any] = {id(state): state for state in states}
        level: list[Any] = states
        for _ in range(_MAX_DEPTH):
            values = itertools.chain.from_iterable(map(_values, level))
            level = [v for v in values if (type(v) in _MUTABLE_TYPES or type(v) is tuple) and id(v) not in leave_out]
            self.containers |= {id(container): container for container in level if type(container) is not tuple}
            level = list(filter(None, level))
        self._empty = [container for container in self.containers.values() if not container]
        filled = list(filter(None, self.containers.values()))
        self._originals = [(container, container.copy()) for container in filled]

        # The keys in torch's own layers stay as they are, and checking them would double the time.
        layers = [
            vars(part) for part in self._modules if not part._modules and type(part).__module__.startswith("torch.")
        ]
        fixed_keys = {id(container) for state in layers for container in (state, *map(state.get, TENSOR_REGISTRIES))}
        self._views = list(map(_values, filled))
        self._views += [
            entries.keys() for entries in filled if isinstance(entries, dict) and id(entries) not in fixed_keys
        ]
        self._views.append([object()])  # an entry more or fewer shifts this marker, so no length need be compared
        self._contents = list(itertools.chain.from_iterable(self._views))

        tensors = (tensor for state in states for name in TENSOR_REGISTRIES for tensor in state.get(name, {}).values())
        self._tensors = [t for t in tensors if t is not None and t.layout == torch.strided and not is_sharded(t)]
        self._tensors += [value for state in states for value in state.values() if _is_small_attribute(value)]
        self._storages = storage_stamps(self._tensors)

    def is_current(self) -> bool:
        """Return whether the tree is still as it was."""
        return (
            self.has_same_storages() and self._has_same_contents() and list(map(type, self._modules)) == self._classes
        )

    def has_same_storages(self) -> bool:
        return storage_stamps(self._tensors) == self._storages

    def _has_same_contents(self) -> bool:
        now = itertools.chain.from_iterable(self._views)
        return all(map(operator.is_, now, self._contents)) and not any(self._empty)

    def restore(self) -> None:
        """Put the original contents back in every container."""
        if self._has_same_contents():
            return
        for container in filter(None, self._empty):
            container.clear()
        for container, original in self._originals:
            now, before = itertools.chain(container, _values(container)), itertools.chain(original, _values(original))
            if len(container) != len(original) or not all(map(operator.is_, now, before)):
                container.clear()
                refill = container.extend if isinstance(container, list) else container.update
                refill(original)


def storage_stamps(tensors: list[Tensor]) -> list[Any]:
    """Return values that differ once a tensor has a new storage, or is another view of the same one."""
    with outside_modes():
        return [*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors), *map(Tensor.numel, tensors)]


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


# Offloaded and sharded weights


def is_sharded(tensor: Tensor) -> bool:
    return local_shard(tensor) is not tensor


def gather_shards(tensor: Any) -> Tensor:
    """Return a sharded tensor in full, for which every rank must call this, and any other tensor as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def require_full_weights(model: nn.Module, what: str) -> None:
    """Refuse an offloaded or sharded model. `what` names the work that needs its weights."""
    for tensor in state_tensors(model):
        if tensor.is_meta or is_sharded(tensor):
            raise ModelError(
                f"{what} needs the model's weights whole, and they are {'offloaded' if tensor.is_meta else 'sharded'}. "
                "Use wrap, or Laplace or the bootstrap on a linear last layer."
            )


def full_tensors(tree: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the state's tensors in full, one at a time. This writes to `tree`, which must be a functional copy."""
    in_state = set(map(id, state_tensors(tree)))
    for name, tensor in [(name, tensor) for name, tensor in named_tensors(tree) if id(tensor) in in_state]:
        if tensor.is_meta:
            path, _, key = name.rpartition(".")
            with importlib.import_module("accelerate.utils").align_module_device(owner := tree.get_submodule(path)):
                tensor = getattr(owner, key)
        yield name, gather_shards(tensor.detach())


class LazyWeights:
    """Recognises the tensors that take the place of a module's offloaded or sharded parameters while it runs."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor]):
        names = {id(tensor): name for name, tensor in parameters.items() if tensor.is_meta or is_sharded(tensor)}
        registries = map(parameter_registry, module.modules() if names else ())
        self._slots = [
            (registry, key, names[id(tensor)])
            for registry in registries
            for key, tensor in registry.items()
            if id(tensor) in names
        ]

    def __bool__(self) -> bool:
        return bool(self._slots)

    def name_of(self, value: Any) -> str | None:
        """Return the name of the parameter whose place `value` has now, if any."""
        slots = self._slots if isinstance(value, nn.Parameter) else ()
        return next((name for registry, key, name in slots if registry[key] is value), None)


def _is_fsdp_unit(module: nn.Module) -> bool:
    classes = type(module).__mro__
    return classes[0].__name__.startswith("FSDP") and any(cls.__module__.startswith(_FSDP) for cls in classes[1:])


def _modules_of_unit(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not _is_fsdp_unit(child):
            yield from _modules_of_unit(child)


def _gather_unit(unit: nn.Module, args: Any) -> None:
    gather = functools.cache(lambda shard: nn.Parameter(gather_shards(shard.detach()), requires_grad=False))
    shards = vars(unit)["_shards"] = []
    for registry in map(parameter_registry, _modules_of_unit(unit)):
        for name, tensor in registry.items():
            if tensor is not None and is_sharded(tensor):
                shards.append((registry, name, tensor))
                registry[name] = gather(tensor)


def _reshard_unit(unit: nn.Module, args: Any, output: Any) -> None:
    for registry, name, shard in vars(unit).pop("_shards", ()):
        registry[name] = shard
