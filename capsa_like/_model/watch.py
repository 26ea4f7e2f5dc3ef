"""Tells whether a model still computes what it did at `fit`.

1. Each call checks that nothing at all has happened to the model. That reads no whole weight and waits for no device.
2. A weight that was written to or replaced is read whole, since loading the same values again, or a cast, is no change.
   Any other value is one: the rows of a probe could miss it.
3. After any other change, such as to an attribute, a hook, a buffer or a class, the probe decides.

Linear layers compared as maps, so that weights which were only rearranged, as by merging a LoRA, are no change.

Unlike the rows of a probe, a dense random vector meets every weight.

Everything that a model's `forward` might read besides the values of its tensors, to notice any change in it.
"""

import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from .._runtime import budgets
from .._runtime.files import text_digest
from .._runtime.randomness import generator
from .._runtime.torch_private import drop_hooks, local_part, saved_tensors, unwrap, version, versions
from . import fingerprint
from .copy_cache import Snapshot, placements
from .fingerprint import checksums_of, describe_layer, is_among, is_readable, is_weight, settings
from .functional_copy import functional_copy
from .parameters import input_placement
from .run import nearly_equal
from .trials import try_or_none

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


@dataclass(frozen=True)
class LinearMap:
    width: int
    response: Tensor
    is_rounded: bool
    """Whether it was computed in half precision."""
    was_one_layer: bool


def linear_maps(model: nn.Module) -> dict[str, LinearMap]:
    """By prefix, the outermost modules that are an `nn.Linear`, or that stand for one."""
    found: dict[str, LinearMap] = {}
    outer = None
    for prefix, module in named_modules(model):
        if (outer is not None and prefix.startswith(outer)) or not _may_be_linear(module):
            continue
        width = vars(module)["in_features"]
        if (response := try_or_none("run a linear layer alone", partial(_response, module, width))) is not None:
            found[outer := prefix] = LinearMap(width, response, _is_rounded(module), not module._modules)
    return found


def unexplained(names: set[str], maps: dict[str, LinearMap], model: nn.Module, *, only_weights: bool) -> set[str]:
    """The changed tensors, less those of layers that are the same map in another form.

    Half precision would hide a step of training, so there a change to the `only_weights` is never explained.
    """
    modules = dict(named_modules(model))
    for prefix, known in maps.items():
        inside, module = {name for name in names if name.startswith(prefix)}, modules.get(prefix)
        if not inside or module is None or (known.was_one_layer and not module._modules) or _has_ids(module):
            continue
        is_rounded = known.is_rounded or _is_rounded(module)
        response = try_or_none("run a linear layer alone", partial(_response, module, known.width))
        if response is None or (is_rounded and only_weights):
            continue
        if nearly_equal(known.response, response, 0.03 if is_rounded else 0.0 if _is_exact(module) else 0.005):
            names = names - inside
    return names


def _may_be_linear(module: nn.Module) -> bool:
    has_sizes = all(isinstance(vars(module).get(name), int) for name in ("in_features", "out_features"))
    is_whole = has_sizes and all(type(t) in (Tensor, nn.Parameter) and not t.is_meta for t in saved_tensors(module))
    return is_whole and not _has_ids(module)


def _has_ids(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())


def _is_rounded(module: nn.Module) -> bool:
    return any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in saved_tensors(module))


def _is_exact(module: nn.Module) -> bool:
    """On an accelerator, the merge may have been computed in TF32."""
    return input_placement(module)[0].type == "cpu"


def _response(module: nn.Module, width: int) -> Tensor | None:
    """In float32 on the CPU, and without the user's hooks. `None` if the module is not affine."""
    device, dtype = input_placement(module)
    copy = functional_copy(module, apart=True)
    for part in copy.modules():
        drop_hooks(part)
    first, second = torch.randn(2, width, generator=generator(0, "linear maps"), device="cpu")
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        results = copy(torch.stack([first, second, (first + second) / 2]).to(device, dtype)).cpu().float()
    is_affine = nearly_equal(results[:2].mean(0), results[2], 0.05 if _is_rounded(module) else 0.005)
    return results[:2] if is_affine else None


Marks = dict[str, Any]
"""What a fit keeps of its model, as JSON: its weights' "names" and "checksums", and a "probe" or "adapters"."""


class Probe(Protocol):
    def agrees(self) -> bool:
        """Whether the model gives what it gave at `fit`."""

    def reads(self, tensors: list[Tensor]) -> bool:
        """Whether the model's outputs depend on any of these."""


class _Quick(NamedTuple):
    """What tells that nothing at all has happened to the model. It keeps the model's tensors alive."""

    state: State
    tensors: list[Tensor]
    versions: list[int]
    values: fingerprint.Values


class _Accepted(NamedTuple):
    """The model as it was when it last passed."""

    outline: list[Any]
    stamps: dict[str, Any]
    samples: dict[str, bytes]
    weights: dict[str, list[int]]
    others: dict[str, list[int]]
    """The checksums of counters, and of tensors that no `state_dict` holds."""


def marks(model: nn.Module) -> Marks:
    weights = _weights(State(model, ()))
    return {"names": list(weights), "checksums": list(map(checksums_of, weights.values()))}


def adapters(model: nn.Module) -> list[str]:
    """Which of its adapters each of peft's layers applies. A fit that has no probe to save keeps this."""
    modules = [unwrap(model)]
    for module in modules:
        modules += [unwrap(child) for child in module._modules.values() if child is not None]
    states = [state for state in map(vars, modules) if "_active_adapter" in state]
    return ["" if state.get("_disable_adapters") else str(state["_active_adapter"]) for state in states]


def layers(model: nn.Module, *, rates: bool = False) -> str:
    """A digest of the modules' classes and of torch's settings. With `rates`, of every float attribute too."""

    def text(module: nn.Module) -> str:
        floats = {name: value for name, value in vars(module).items() if rates and type(value) is float}
        return f"{describe_layer(module)}{sorted(settings(module).items())}{sorted(floats.items())}"

    return text_digest(text(module) for _, module in named_modules(model))[:16]


class Watch:
    def __init__(self, model: nn.Module, recorded: Marks | None, sample: Tensor | None, probe: Probe | None):
        """`sample` is the fingerprint of a fit that has no checksums. Without a `probe`, only `layers` are compared."""
        self._model, self._recorded, self._sample, self._probe = model, recorded or {}, sample, probe
        self._layers = layers(model) if probe is None else ""
        self._maps: dict[str, LinearMap] = {}
        self._volatile: set[Place] = set()
        self._written: set[str] = set()  # the tensors that `forward` writes to, and that its copies share
        self._accepted: _Accepted | None = None
        self._quick: _Quick | None = None
        self._lock = threading.RLock()

    def trust(self) -> None:
        """Take the model as it is now for the one that was recorded."""
        state = State(self._model, ())
        self._accept(state, dict(zip(_weights(state), self._recorded["checksums"], strict=True)), {})

    def unchanged(self, *, wait: bool) -> bool:
        """`wait` is as for `fingerprint.Values`."""
        if self._holds(wait):
            return True
        with self._lock, torch.inference_mode(False), torch.no_grad():
            return self._holds(wait) or self._examine(wait)

    def drop(self) -> None:
        """Lets go of the tensors, which the model may no longer have."""
        self._quick = None

    def _holds(self, wait: bool) -> bool:
        quick = self._quick
        if quick is None or not quick.state.holds() or versions(quick.tensors) != quick.versions:
            return False
        return quick.values.unchanged(wait=wait)

    def _examine(self, wait: bool) -> bool:
        state, known, quick = State(self._model, self._volatile), self._accepted, self._quick
        tensors = self._watched(state)
        counted = [tensor for tensor in tensors.values() if not tensor.is_inference()]
        counts, stamps = versions(counted), _stamps(tensors)
        is_alike = known is not None and known.outline == state.outline
        if known and quick and is_alike and known.stamps == stamps and quick.values.unchanged(wait=wait):
            self._quick = _Quick(state, counted, counts, quick.values)  # only the mode was set
            return True

        values = fingerprint.Values(tensors.values())
        weights, others = _weights(state), _others(state, self._written)
        recorded = known.weights if known else self._recorded_weights(weights)
        if recorded is None:
            return False
        untouched = {
            name
            for name, tensor in tensors.items()
            if known and known.stamps.get(name) == stamps[name]
            if known.samples[name] == fingerprint.sampled_bytes(tensor)
        }
        changed = _changed(weights, recorded, untouched)
        changed_others = _changed(others, known.others if known else {}, untouched)
        if changed and not self._are_harmless(changed, state, recorded, only_weights=is_alike):
            return False
        if (changed or changed_others or not is_alike) and not self._agrees():
            return False

        written = {name for name, stamp in _stamps(others).items() if stamp != stamps[name]}
        if (places := state.changed_places()) or written:  # by the probe's own pass, as by every call
            self._volatile |= places
            self._written |= written
            state = State(self._model, self._volatile)
            counted = [tensor for tensor in self._watched(state).values() if not tensor.is_inference()]
            counts, values = versions(counted), fingerprint.Values(self._watched(state).values())
        kept = {name: sums for name, sums in (known.others if known else {}).items() if name not in changed_others}
        self._accept(state, {name: sums for name, sums in recorded.items() if name not in changed}, kept)
        self._quick = _Quick(state, counted, counts, values)
        return True

    def _watched(self, state: State) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in state.tensors.items() if name not in self._written}

    def _accept(self, state: State, weights: dict[str, list[int]], others: dict[str, list[int]]) -> None:
        """The checksums that are given are kept, since those of a tensor that was cast would not match the original."""
        if self._accepted is None and self._probe is not None:
            self._maps = linear_maps(self._model)
        tensors = self._watched(state)
        self._accepted = _Accepted(
            state.outline,
            _stamps(tensors),
            {name: fingerprint.sampled_bytes(tensor) for name, tensor in tensors.items()},
            {name: weights.get(name) or checksums_of(tensor) for name, tensor in _weights(state).items()},
            {name: others.get(name) or _if_small(tensor) for name, tensor in _others(state, self._written).items()},
        )

    def _recorded_weights(self, weights: dict[str, Tensor]) -> dict[str, list[int]] | None:
        """`None` if they cannot be those of an earlier release's fit, which kept no names and perhaps no checksums."""
        checksums = self._recorded.get("checksums")
        if checksums is None:
            matches = fingerprint.matches(self._model, self._sample)
            return {name: checksums_of(tensor) for name, tensor in weights.items()} if matches else None
        names = list(weights) if len(weights) == len(checksums) else self._recorded.get("names")
        return None if names is None else dict(zip(names, checksums, strict=True))

    def _are_harmless(self, names: set[str], state: State, recorded: Mapping[str, Any], *, only_weights: bool) -> bool:
        """Whether these weights only rearrange a linear layer, or are additions or buffers that no output reads."""
        if self._probe is None:
            return False
        names = unexplained(names, self._maps, self._model, only_weights=only_weights)
        if not names <= state.tensors.keys():
            return False
        if any(name in recorded and isinstance(state.tensors[name], nn.Parameter) for name in names):
            return False
        return not names or not self._probe.reads([state.tensors[name] for name in names])

    def _agrees(self) -> bool:
        if self._probe is not None:
            return self._probe.agrees()
        now = adapters(self._model)
        self._recorded = {"adapters": now} | self._recorded
        return layers(self._model) == self._layers and now == self._recorded["adapters"]


def _weights(state: State) -> dict[str, Tensor]:
    saved = list(state.tensors.items())[: state.n_saved]
    return {name: tensor for name, tensor in saved if is_weight(tensor)}


def _others(state: State, written: set[str]) -> dict[str, Tensor]:
    left_out = _weights(state).keys() | written
    return {name: tensor for name, tensor in state.tensors.items() if name not in left_out and is_readable(tensor)}


def _if_small(tensor: Tensor) -> list[int]:
    """Its checksums. A large tensor, such as a data set, is not read, so any write to it counts as a change."""
    return checksums_of(tensor) if tensor.numel() <= budgets.LARGE_CHUNK else []


def _stamps(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """They tell a new tensor, a new storage, and every write that torch counts."""

    def stamp(tensor: Tensor) -> Any:
        is_plain = tensor.layout == torch.strided and local_part(tensor) is tensor
        return id(tensor), version(tensor), placements([tensor]) if is_plain else None

    return {name: stamp(tensor) for name, tensor in tensors.items()}


def _changed(tensors: dict[str, Tensor], checksums: dict[str, list[int]], untouched: set[str]) -> set[str]:
    """The names that were added or removed, or that have other values."""
    touched = (tensors.keys() & checksums.keys()) - untouched
    return (tensors.keys() ^ checksums.keys()) | {n for n in touched if not is_among(tensors[n], checksums[n])}
