"""Tell whether a model still computes what it did at `fit`.

1. Each call checks that nothing at all has happened to the model. That reads no whole weight and waits for no device.
2. A weight that was written to or replaced is compared by its checksums, since a cast, or loading the same values
   again, is no change. Any other value is one, as the rows of a probe could miss it. The exception is a linear layer
   that is the same map in another form, as after merging a LoRA.
3. After any other change, such as to an attribute, a hook, a buffer or a class, the probe decides.
"""

import operator
import threading
import weakref
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from .._runtime import budgets
from .._runtime.randomness import generator
from .._runtime.torch_private import drop_hooks, state_tensors, version, versions
from .fingerprint import (
    LiveSample,
    ModelRecord,
    active_adapters,
    checksums_of,
    is_readable,
    layers_digest,
    matches_checksums,
    matches_fingerprint,
    modules_by_prefix,
    sampled_bits,
    state_by_name,
    weights_among,
)
from .functional_copy import PLAIN_TYPES, Snapshot, functional_copy, is_sharded, storage_stamps
from .parameters import input_placement
from .run import nearly_equal
from .trials import try_or_none

_MAX_DEPTH = 5  # from a module's attribute to a value in a nested config
_MAX_LENGTH = 256  # a longer container is data, such as a vocabulary. Python also keeps one object for each such length
_MAX_ENTRIES = 2048  # in all, which bounds the cost of a call if the model holds its trainer
_VALUE_TYPES = PLAIN_TYPES | {bytes}
_LEAF_TYPES = _VALUE_TYPES | {*weakref.ProxyTypes}  # a proxy passes for its object, or raises once that is gone
_OPAQUE_TYPES = (Tensor, type, FunctionType, MethodType, ModuleType)
_IGNORED_PACKAGES = ("torch", "logging", "threading", __name__.partition(".")[0])  # their objects are no settings
_GLOBAL_HOOKS = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)
_LENGTH = object()  # the key under which a container's length is watched

Checksums = dict[str, list[int]]
Entry = tuple[int, Any]
"""The id of a container or an object, and a key in it."""


class Probe(Protocol):
    """Runs the model on a few fixed rows."""

    def verdict(self) -> bool | None:
        """Return whether the model gives what it gave at `fit`, or `None` if it raises."""

    def depends_on(self, tensors: list[Tensor]) -> bool:
        """Return whether the model's outputs depend on any of these tensors."""


class _QuickCheck(NamedTuple):
    """The state that step 1 compares the model with. It keeps the model's tensors alive."""

    state: "_ModelState"
    versioned: list[Tensor]
    versions: list[int]
    sample: LiveSample


class _Baseline(NamedTuple):
    """The model as it was when it was last accepted. It keeps no weight alive."""

    structure: list[Any] | None
    stamps: dict[str, Any]
    samples: dict[str, Any]
    weights: Checksums
    extras: Checksums


_NO_BASELINE = _Baseline(None, {}, {}, {}, {})


class Watch:
    """Watches one model on behalf of one fit. Without a probe, step 3 compares only the layers and the adapters."""

    def __init__(self, model: nn.Module, record: ModelRecord, probe: Probe | None, *, verified: bool):
        """With `verified`, the model as it is now is known to be the recorded one."""
        self._model, self._record, self._probe = model, record, probe
        self._layers = layers_digest(model) if probe is None else ""
        self._adapters = record.adapters
        self._linear_maps: dict[str, _LinearMap] = {}
        self._volatile_entries: set[Entry] = set()  # which every pass writes to, such as a hook's counter
        self._volatile_tensors: set[str] = set()
        self._baseline = _NO_BASELINE
        self._quick: _QuickCheck | None = None
        self._lock = threading.RLock()
        if verified:
            state = self._read_state()
            self._accept(state, dict(zip(state.weights, record.checksums or (), strict=True)), {})

    def is_unchanged(self, *, wait: bool) -> bool:
        """Return whether the model computes what it did at `fit`.

        Without `wait`, an accelerator is not waited for, so a write that torch does not count is noticed one call late.
        """
        if self._is_untouched(wait):
            return True
        with self._lock, torch.inference_mode(False), torch.no_grad():
            return self._is_untouched(wait) or self._examine(wait)

    def clear_caches(self) -> None:
        """Drop the references to the model's tensors, which it may no longer have."""
        self._quick = None

    def _is_untouched(self, wait: bool) -> bool:
        quick = self._quick
        if quick is None or not quick.state.is_current() or versions(quick.versioned) != quick.versions:
            return False
        return quick.sample.is_unchanged(wait=wait)

    def _examine(self, wait: bool) -> bool:
        """Decide by steps 2 and 3. If the model passes, take it as the new baseline."""
        state, baseline, last = self._read_state(), self._baseline, self._quick
        stamps = _stamps(state.tensors)
        same_structure = baseline.structure == state.structure
        if last and same_structure and baseline.stamps == stamps and last.sample.is_unchanged(wait=wait):
            self._quick = _quick_check(state, last.sample)  # only the mode was set
            return True

        quick = _quick_check(state)
        recorded = self._recorded_checksums(state.weights) if baseline is _NO_BASELINE else baseline.weights
        if recorded is None:
            return False
        untouched = {
            name
            for name, tensor in state.tensors.items()
            if baseline.stamps.get(name) == stamps[name] and baseline.samples[name] == sampled_bits(tensor)
        }
        changed_weights = _changed(state.weights, recorded, untouched)
        changed_extras = _changed(state.extras, baseline.extras, untouched)
        if changed_weights and not self._are_harmless(changed_weights, state, recorded, same_structure):
            return False
        if (changed_weights or changed_extras or not same_structure) and not self._computes_the_same():
            return False

        # What the probe's pass has just written to, every call will write to, so it is no longer watched.
        entries = state.changed_entries()
        tensors = {name for name, stamp in _stamps(state.extras).items() if stamp != stamps[name]}
        if entries or tensors:
            self._volatile_entries |= entries
            self._volatile_tensors |= tensors
            state = self._read_state()
            quick = _quick_check(state)
        weights = {name: checksums for name, checksums in recorded.items() if name not in changed_weights}
        extras = {name: checksums for name, checksums in baseline.extras.items() if name not in changed_extras}
        self._accept(state, weights, extras)
        self._quick = quick
        return True

    def _read_state(self) -> "_ModelState":
        return _ModelState(self._model, self._volatile_entries, self._volatile_tensors)

    def _accept(self, state: "_ModelState", weights: Checksums, extras: Checksums) -> None:
        """Make `state` the baseline. The given checksums are kept, as a cast tensor's would not match its original."""
        if self._baseline is _NO_BASELINE and self._probe is not None:
            self._linear_maps = _linear_maps(self._model)
        self._baseline = _Baseline(
            state.structure,
            _stamps(state.tensors),
            {name: sampled_bits(tensor) for name, tensor in state.tensors.items()},
            {name: weights.get(name) or checksums_of(tensor) for name, tensor in state.weights.items()},
            {name: extras.get(name) or _checksums_if_small(tensor) for name, tensor in state.extras.items()},
        )

    def _recorded_checksums(self, weights: dict[str, Tensor]) -> Checksums | None:
        """Return the fit's checksums by the weights' present names, or `None` if these cannot be the same weights.

        Early releases saved a sample of the weights in place of checksums, and that is compared here. Where the number
        of weights is the same, they are paired in order, since a wrapper such as `torch.compile` renames them.
        """
        record = self._record
        if record.checksums is None:
            if record.fingerprint is None or not matches_fingerprint(self._model, record.fingerprint):
                return None
            return {name: checksums_of(tensor) for name, tensor in weights.items()}
        names = list(weights) if len(weights) == len(record.checksums) else record.weight_names
        return None if names is None else dict(zip(names, record.checksums, strict=True))

    def _are_harmless(self, names: set[str], state: "_ModelState", recorded: Checksums, same_structure: bool) -> bool:
        """Return whether these changed weights leave the model's function alone.

        Those of a rearranged linear layer do. Of the others, none may have been removed or be a parameter that `fit`
        saw, and the probe's outputs must not depend on them.
        """
        if self._probe is None:
            return False
        names = names - _rearranged(names, self._linear_maps, self._model, same_structure)
        if not names <= state.tensors.keys():
            return False
        if any(name in recorded and isinstance(state.tensors[name], nn.Parameter) for name in names):
            return False
        return not names or not self._probe.depends_on([state.tensors[name] for name in names])

    def _computes_the_same(self) -> bool:
        if self._probe is not None:
            return bool(self._probe.verdict())
        adapters = active_adapters(self._model)
        if self._adapters is None:
            self._adapters = adapters
        return layers_digest(self._model) == self._layers and adapters == self._adapters


def _quick_check(state: "_ModelState", sample: LiveSample | None = None) -> _QuickCheck:
    versioned = [tensor for tensor in state.tensors.values() if not tensor.is_inference()]
    return _QuickCheck(state, versioned, versions(versioned), sample or LiveSample(state.tensors.values()))


def _checksums_if_small(tensor: Tensor) -> list[int]:
    """Return no checksums for a large tensor, such as a data set, so that any write to it counts as a change."""
    return checksums_of(tensor) if tensor.numel() <= budgets.LARGE_CHUNK else []


def _stamps(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return values that differ for a new tensor, for a new storage, and after every write that torch counts."""

    def stamp(tensor: Tensor) -> Any:
        has_storage = tensor.layout == torch.strided and not is_sharded(tensor)
        return id(tensor), version(tensor), storage_stamps([tensor]) if has_storage else None

    return {name: stamp(tensor) for name, tensor in tensors.items()}


def _changed(tensors: dict[str, Tensor], checksums: Checksums, untouched: set[str]) -> set[str]:
    """Return the names of the tensors that were added or removed, or that have other values."""
    touched = (tensors.keys() & checksums.keys()) - untouched
    rewritten = {name for name in touched if not matches_checksums(tensors[name], checksums[name])}
    return (tensors.keys() ^ checksums.keys()) | rewritten


class _ModelState:
    """Everything that a model's `forward` might read, by identity, except the volatile entries and tensors.

    That is a `Snapshot` of the modules, and what a functional copy shares with them: config objects and classes.
    """

    def __init__(self, model: nn.Module, volatile_entries: Collection[Entry], volatile_tensors: Collection[str]):
        self._snapshot = Snapshot(model)
        self._volatile = volatile_entries
        self._readers: dict[Entry, Callable[[], Any]] = {}
        self._seen = set(map(id, (*model.modules(), *state_tensors(model))))
        self._tensors = state_by_name(model)
        self.weights = weights_among(self._tensors)

        modules = [module for _, module in modules_by_prefix(model)]
        classes = {cls: None for module in modules for cls in type(module).__mro__ if _is_user_class(cls)}
        holders: list[Any] = [*map(vars, modules), *classes, *_GLOBAL_HOOKS]
        for _ in range(_MAX_DEPTH + 1):
            holders = [child for holder in holders for child in self._visit(holder)]
        self._reader_list = list(self._readers.values())
        self._values = list(map(operator.call, self._reader_list))

        self.tensors = {name: tensor for name, tensor in self._tensors.items() if name not in volatile_tensors}
        self.extras = {name: t for name, t in self.tensors.items() if name not in self.weights and is_readable(t)}
        """The tensors besides the weights: counters, and buffers, attributes and arrays that no `state_dict` holds."""
        containers = filter(None, self._snapshot.containers.values())
        self.structure = [*map(_structure, containers), _structure(self._values), list(map(type, model.modules()))]
        """This is equal for two states that differ only in their modes and in the tensors that they hold."""

    def is_current(self) -> bool:
        """Return whether every watched entry still holds the same object."""
        if not self._snapshot.is_current():
            return False
        try:
            return all(map(operator.is_, map(operator.call, self._reader_list), self._values))
        except (LookupError, AttributeError):
            return False

    def changed_entries(self) -> set[Entry]:
        """Return the entries outside the snapshot that now hold another object, or none."""

        def is_changed(read: Callable[[], Any], value: Any) -> bool:
            try:
                return read() is not value
            except (LookupError, AttributeError):
                return True

        pairs = zip(self._readers.items(), self._values, strict=True)
        return {entry for (entry, read), value in pairs if is_changed(read, value)}

    def _visit(self, holder: Any) -> list[Any]:
        """Watch the holder's entries, unless the snapshot does, and return those to look into next."""
        readers_needed = id(holder) not in self._snapshot.containers and not isinstance(holder, tuple)
        is_container = isinstance(holder, dict | list | tuple | set)
        if readers_needed and is_container and (len(holder) > _MAX_LENGTH or len(self._readers) > _MAX_ENTRIES):
            return []
        readers = _entry_readers(holder)
        values = {key: read() for key, read in readers.items()}
        if readers_needed:
            if is_container:
                readers[_LENGTH] = partial(len, holder)
            entries = {(id(holder), key): read for key, read in readers.items()}
            self._readers |= {entry: read for entry, read in entries.items() if entry not in self._volatile}
        children = []
        for key, value in values.items():
            if type(value) in _LEAF_TYPES or id(value) in self._seen or (id(holder), key) in self._volatile:
                continue
            self._seen.add(id(value))
            if (tensor := _as_tensor(value)) is not None:
                self._tensors[f"{id(holder)}:{key}"] = tensor
            elif isinstance(value, dict | list | tuple | set):
                children.append(value)
            elif not isinstance(value, _OPAQUE_TYPES) and (_is_user_class(type(value)) or isinstance(value, nn.Module)):
                children += [value, vars(value)] if isinstance(getattr(value, "__dict__", None), dict) else [value]
        return children


def _is_user_class(cls: type) -> bool:
    return cls is not object and cls.__module__.partition(".")[0] not in _IGNORED_PACKAGES


def _entry_readers(holder: Any) -> dict[Any, Callable[[], Any]]:
    """Return a function for each entry that reads it again, without running any of the user's code."""
    if isinstance(holder, dict):
        return {key: partial(dict.__getitem__, holder, key) for key in list(dict.keys(holder))}
    if isinstance(holder, type):
        return {key: partial(vars(holder).__getitem__, key) for key in list(vars(holder)) if not key.startswith("_")}
    if isinstance(holder, list | tuple):
        base: Any = list if isinstance(holder, list) else tuple
        return {index: partial(base.__getitem__, holder, index) for index in range(len(holder))}
    attributes = [item for cls in type(holder).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items()]
    slots = {name: slot for name, slot in attributes if type(slot).__name__ == "member_descriptor"}
    return {name: partial(slot.__get__, holder) for name, slot in slots.items() if hasattr(holder, name)}


def _as_tensor(value: Any) -> Tensor | None:
    """Return an ordinary tensor as it is, and a NumPy array as a tensor that shares its memory."""
    if type(value) is np.ndarray and value.dtype.kind in "fib" and value.itemsize <= 8 and value.flags.carray:
        return torch.from_numpy(value) if value.dtype.isnative else None
    return value if type(value) in (Tensor, nn.Parameter) and not value.is_nested else None


class _ByIdentity:
    """A holder that equals only one that holds the very same object."""

    def __init__(self, value: Any):
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _structure(container: Any) -> list[Any]:
    """Return a form of a container in which plain values compare by value, objects by identity, and tensors equal."""

    def comparable(value: Any) -> Any:
        if type(value) in _VALUE_TYPES:
            return value
        return Tensor if issubclass(type(value), Tensor) else _ByIdentity(value)

    if isinstance(container, dict):
        return [(key, comparable(value)) for key, value in list(container.items()) if key != "training"]
    return list(map(comparable, list(container)))


class _LinearMap(NamedTuple):
    """A linear layer's response to two dense random vectors, which meet every weight, unlike a probe's rows."""

    in_features: int
    response: Tensor
    is_half_precision: bool
    is_leaf: bool


def _linear_maps(model: nn.Module) -> dict[str, _LinearMap]:
    """Return, by prefix, the maps of the outermost modules that are an `nn.Linear` or that stand for one."""
    maps: dict[str, _LinearMap] = {}
    outer = None
    for prefix, module in modules_by_prefix(model):
        if (outer is not None and prefix.startswith(outer)) or not _may_be_linear(module):
            continue
        in_features = vars(module)["in_features"]
        if (response := _affine_response(module, in_features)) is not None:
            maps[prefix] = _LinearMap(in_features, response, _is_half_precision(module), not module._modules)
            outer = prefix
    return maps


def _rearranged(names: set[str], maps: dict[str, _LinearMap], model: nn.Module, same_structure: bool) -> set[str]:
    """Return those of the changed tensors that belong to a layer which is the same linear map in another form.

    A layer that holds an embedding never counts, since two random vectors would not meet all of its rows.
    """
    modules, explained = dict(modules_by_prefix(model)), set()
    for prefix, before in maps.items():
        changed, module = {name for name in names if name.startswith(prefix)}, modules.get(prefix)
        if not changed or module is None or (before.is_leaf and not module._modules) or _has_embedding(module):
            continue
        if before.is_half_precision or _is_half_precision(module):
            if same_structure:  # only weights changed, and this tolerance would hide a step of training
                continue
            tolerance = 0.03
        else:  # on an accelerator, the merge may have been computed in TF32
            tolerance = 0.0 if input_placement(module)[0].type == "cpu" else 0.005
        response = _affine_response(module, before.in_features)
        if response is not None and nearly_equal(before.response, response, tolerance):
            explained |= changed
    return explained


def _may_be_linear(module: nn.Module) -> bool:
    if not all(isinstance(vars(module).get(name), int) for name in ("in_features", "out_features")):
        return False
    is_whole = all(type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta for tensor in state_tensors(module))
    return is_whole and not _has_embedding(module)


def _has_embedding(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())


def _is_half_precision(module: nn.Module) -> bool:
    return any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in state_tensors(module))


def _affine_response(module: nn.Module, in_features: int) -> Tensor | None:
    """Return the outputs for two random vectors, without the user's hooks, or `None` if the module is not affine."""

    def respond() -> Tensor | None:
        device, dtype = input_placement(module)
        copy = functional_copy(module, isolated=True)
        for part in copy.modules():
            drop_hooks(part)
        first, second = torch.randn(2, in_features, generator=generator(0, "linear maps"), device="cpu")
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            outputs = copy(torch.stack([first, second, (first + second) / 2]).to(device, dtype)).cpu().float()
        is_affine = nearly_equal(outputs[:2].mean(0), outputs[2], 0.05 if _is_half_precision(module) else 0.005)
        return outputs[:2] if is_affine else None

    return try_or_none("run a linear layer alone", respond)
