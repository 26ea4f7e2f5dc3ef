"""Tells whether a model still computes what it did at `fit`.

1. Each call checks that nothing at all has happened to the model. That reads no whole weight and waits for no device.
2. A weight that was written to or replaced is read whole, since loading the same values again, or a cast, is no change.
   Any other value is one: the rows of a probe could miss it.
3. After any other change, such as to an attribute, a hook, a buffer or a class, the probe decides.
"""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .._runtime import budgets
from .._runtime.digest import text_digest
from .._runtime.torch_private import local_part, unwrap, version, versions
from . import fingerprint
from .checksums import checksums_of, is_among, is_readable, is_weight
from .identity import describe, settings
from .linear_maps import LinearMap, linear_maps, unexplained
from .snapshot import placements
from .state import Place, State, named_modules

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
        return f"{describe(module)}{sorted(settings(module).items())}{sorted(floats.items())}"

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
