"""A short id of a model's weights, for results that no fit made. It is the same in every process, dtype and device.

A cast rounds every weight, so no hash of their values would survive it. It keeps their signs, though, and training
that moves weights by a share ε of their size flips about ε / 3 of them. So the id hashes the signs of a sample of each
tensor, with one coarse number for the size of all the samples, which tells a rescaled layer.

What tells a model from every other: a digest of each weight, and the kinds and settings of its stock layers.

A sample of a model's weights, for changes that leave version counters alone: fused optimisers, `.data` edits.

Checksums of whole tensors that survive a cast.
"""

import functools
import itertools
import math
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime import budgets
from .._runtime.files import digest, text_digest
from .._runtime.torch_private import local_part, saved_tensors, version, waiting_is_free
from .functional_copy import unwrapped_tree, whole_tensors

_CASTS = (torch.float32, torch.float16, torch.bfloat16)


def is_readable(tensor: Tensor) -> bool:
    """Offloaded weights have no values here."""
    return not tensor.is_meta and local_part(tensor).layout == torch.strided and not tensor.is_quantized


def is_weight(tensor: Tensor) -> bool:
    """Whether a saved tensor is one that a fit keeps checksums of. Counters are not."""
    return is_readable(tensor) and (tensor.is_floating_point() or local_part(tensor).numel() > 1)


def checksums_of(tensor: Tensor) -> list[int]:
    """One for each type that it might be cast to."""
    return [_checksum(local_part(tensor), dtype) for dtype in _casts(tensor)]


def is_among(tensor: Tensor, checksums: list[int]) -> bool:
    """As it is, or in a narrower type that holds it exactly: it may have been cast there and back."""
    if not checksums:
        return False
    tensor = local_part(tensor)
    kept_as = tensor.dtype if tensor.dtype in _casts(tensor) else torch.float32
    exact = (dtype for dtype in _casts(tensor) if tensor.to(dtype).to(tensor.dtype).equal(tensor))
    return any(_checksum(tensor, dtype) in checksums for dtype in itertools.chain([kept_as], exact))


def _casts(tensor: Tensor) -> tuple[torch.dtype, ...]:
    return _CASTS if tensor.is_floating_point() else (tensor.dtype,)


def _checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    total = 0
    for part in tensor.detach().flatten().split(budgets.LARGE_CHUNK):
        total = zlib.crc32(
            part.new_empty(len(part), dtype=dtype).copy_(part).cpu().view(torch.uint8).numpy().data, total
        )
    return total


_SAMPLES = 64
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, and never lock on to one column of a matrix
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(model: nn.Module) -> Tensor:
    """A few values of each weight, which fits before format 6 store."""
    return _join(_samples(model))


def matches(model: nn.Module, recorded: Tensor | None) -> bool:
    samples = _samples(model)
    if recorded is None or sum(map(len, samples)) != len(recorded):
        return False
    parts, found = recorded.split([len(sample) for sample in samples]), _join(samples)

    def cast(through: torch.dtype | None) -> Tensor:
        """Casting the model rounds its weights, and is not a change. It may have been cast there and back."""
        pairs = zip(parts, samples, strict=True)
        return _join([(part.to(through) if own.is_floating_point() else part).to(own.dtype) for part, own in pairs])

    return any(torch.equal(found, cast(through)) for through in (None, torch.bfloat16, torch.float16))


class Values:
    """Compares some values of every tensor with what they are now, in two operations for each device and size."""

    def __init__(self, tensors: Iterable[Tensor]):
        views: dict[Any, list[Tensor]] = defaultdict(list)
        with torch.inference_mode(False):
            for tensor in filter(Tensor.numel, _dense(tensors)):
                views[tensor.device, tensor.element_size()].append(_spaced(tensor).view(_BITS[tensor.element_size()]))
            self._groups = [(group, torch.cat(group), _flag(device)) for (device, _), group in views.items()]

    def unchanged(self, *, wait: bool) -> bool:
        """Unless it may `wait`, an accelerator's answer is that of an earlier call: the latest that it has finished."""
        for views, kept, flag in self._groups:
            if waiting_is_free(kept):
                if not torch.cat(views).equal(kept):
                    return False
            elif wait or flag.numpy():
                flag.numpy()[...] = differs = not torch.cat(views).equal(kept)
                if differs:
                    return False
            else:
                flag.copy_((torch.cat(views) != kept).any(), non_blocking=True)
        return True


def _flag(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")


def _spaced(tensor: Tensor) -> Tensor:
    """A view of evenly spaced elements in memory. The step shares no factor with a size, so it meets every column."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if extent != tensor.numel():  # a part of a larger tensor, whose other values may change
        own = tensor.view(tensor.shape or (1,))
        return own[(0,) * (own.ndim - 1)][:_SAMPLES]
    step = max(1, extent // _SAMPLES)
    while math.gcd(step, extent) > 1:
        step -= 1
    return tensor.as_strided([min(_SAMPLES, extent)], [step])


def _dense(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Weights that are offloaded have no values here."""
    parts = (local_part(tensor).detach() for tensor in tensors)
    return [part for part in parts if part.is_floating_point() and part.layout == torch.strided and not part.is_meta]


def sampled_bytes(tensor: Tensor) -> bytes:
    """The values that `Values` compares. This waits for the device."""
    views = [_spaced(part) for part in _dense([tensor]) if part.numel()]
    return b"".join(bytes(view.new_empty(len(view)).copy_(view).view(torch.uint8).tolist()) for view in views)


def _samples(model: nn.Module) -> list[Tensor]:
    def sample(tensor: Tensor) -> Tensor:
        indices = _indices(tensor.numel(), tensor.device)
        return tensor.view(_BITS[tensor.element_size()]).take(indices).view(tensor.dtype)  # float8 has no `take`

    return list(map(sample, _dense(saved_tensors(model))))


def _join(samples: list[Tensor]) -> Tensor:
    return torch.cat(
        [torch.zeros(0, dtype=torch.float64, device="cpu"), *(own.cpu().double() for own in samples)]
    ).nan_to_num()


@functools.lru_cache(maxsize=1024)
def _indices(size: int, device: torch.device) -> Tensor:
    indices = range(size) if size <= _SAMPLES else [int(i * _GOLDEN % 1 * size) for i in range(_SAMPLES)]
    return torch.tensor(indices, dtype=torch.long, device=device)


Identity = dict[str, dict[str, Any]]

_NO_EFFECT = ("training", "inplace", "momentum", "sparse", "scale_grad_by_freq")  # on a prediction
_HEADS = ("num_heads", "num_attention_heads")  # in any library, no weight's shape shows how many there are


def model_identity(model: nn.Module) -> Identity:
    """A cast that loses nothing changes no digest. Counters are left out."""
    tree = unwrapped_tree(model)
    tensors = ((name, t) for name, t in whole_tensors(tree) if t.is_floating_point() or t.numel() > 1)
    parts = dict(tree.named_modules(remove_duplicate=False))
    return {
        "weights": {name: f"{tuple(t.shape)} {digest([_canonical(t)])[:20]}" for name, t in tensors},
        "layers": {name: describe_layer(part) for name, part in parts.items() if _is_stock(part)},
        "settings": {name: own for name, part in parts.items() if (own := settings(part))},
    }


def model_difference(saved: Identity, given: Identity) -> str | None:
    """How the `given` model differs, as far as can be told without running it."""
    return weight_difference(saved, given) or layer_difference(saved, given)


def weight_difference(saved: Identity, given: Identity) -> str | None:
    then, now = saved["weights"], given["weights"]
    for names, verb in ((then.keys() - now.keys(), "lacks"), (now.keys() - then.keys(), "also has")):
        if names:
            return f"it {verb} {_some(sorted(names))}"
    changed = [name for name in then if then[name] != now[name]]
    for name in changed:
        if (was := then[name].rpartition(" ")[0]) != (shape := now[name].rpartition(" ")[0]):
            return f"its {name!r} has shape {shape}, not {was}"
    return f"it has other weights in {_some(changed)}" if changed else None


def layer_difference(saved: Identity, given: Identity) -> str | None:
    """Other libraries rename their own layers, so only those of torch count."""
    for name, own in saved.get("settings", {}).items():  # which files of 0.4.0 lack
        for key, was in own.items():
            if (value := given["settings"].get(name, {}).get(key, was)) != was:
                return f"its layer {name!r} has {key}={value}, not {was}"
    for name, kind in saved["layers"].items():
        if given["layers"].get(name, kind) != kind:
            return f"its layer {name!r} is a {given['layers'][name]}, not a {kind}"
    return None


def describe_layer(layer: Any) -> str:
    """Its class, and a dropout's rate, which no tensor shows."""
    return type(layer).__name__ + (str(rate) if isinstance(rate := vars(layer).get("p"), float) else "")


def settings(layer: nn.Module) -> dict[str, str]:
    """Another library's attributes may be counters or names, so only torch's are all taken."""
    of_torch = type(layer).__module__.startswith("torch.nn.modules")
    names = [name for name in vars(layer) if name in _HEADS or (of_torch and name[0] != "_" and name not in _NO_EFFECT)]
    return {name: text for name in names if (text := _text(vars(layer)[name]))}


def _text(value: Any) -> str:
    """The same for 2, 2.0 and (2, 2). Empty for what is no plain setting."""
    if isinstance(value, tuple):
        parts = list(map(_text, value))
        return "" if not all(parts) else parts[0] if len(set(parts)) == 1 else f"({', '.join(parts)})"
    return repr(value) if isinstance(value, bool | str) else f"{value:.12g}" if isinstance(value, int | float) else ""


def _is_stock(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.modules") and not list(layer.children())


def _canonical(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    narrow = tensor.detach().to_dense().float()
    return narrow if tensor.dtype != torch.float64 or narrow.double().equal(tensor.to_dense()) else tensor


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


_ID_SAMPLES = 4096  # of each tensor, for the id
_PROBES = 16  # of each tensor, to notice writes that torch does not count: `.data` edits and fused optimisers
_GOLDEN_STEP = 0.6180339887498949  # its multiples spread evenly, and never lock on to one column of a matrix
_SIZES = (1e-3, 1e4)  # within which float16 loses nothing more than its rounding


class _Known(NamedTuple):
    """It holds none of the model's tensors, so they are freed when the model is cast, moved or dropped."""

    state: list[Any]
    probes: list[Tensor]
    id: str


_KNOWN: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()


def weights_id(model: nn.Module, *, wait: bool = False, adapter: str | None = None) -> str:
    """Sixteen hex digits, or "" for unknown if the weights are offloaded or sharded, or there are none.

    A repeated call waits for no accelerator, and so misses uncounted writes there, unless it may `wait`.
    `adapter` names one of peft's, to count in place of the active ones.
    """
    tensors, settings = _in_use(model, adapter)
    if not tensors or any(tensor.is_meta or local_part(tensor) is not tensor for tensor in tensors):
        return ""
    tensors = [tensor for tensor in tensors if _is_weight(tensor)]
    state = [settings, *((id(tensor), tensor.data_ptr(), version(tensor)) for tensor in tensors)]
    known = _KNOWN.get(model)
    if known is not None and known.state == state:
        if not (wait or all(map(waiting_is_free, known.probes))):
            return known.id
        if all(map(torch.equal, _probes(tensors), known.probes)):
            return known.id
    known = _KNOWN[model] = _Known(state, _probes(tensors), _hashed(tensors, settings))
    return known.id


def _in_use(model: nn.Module, adapter: str | None) -> tuple[list[Tensor], list[str]]:
    """The saved tensors without those of peft's inactive adapters, and what else says how adapters are applied."""
    inactive: set[int] = set()
    settings: list[str] = []
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        state = vars(module)
        if "prompt_encoder" in module._modules:
            settings.append(str(state.get("active_adapter")))
        if "_active_adapter" not in state:
            continue
        active = [] if state.get("_disable_adapters") else adapter or state["_active_adapter"]
        active = [active] if isinstance(active, str) else active
        settings += [f"{scale:.6g}" for name, scale in state.get("scaling", {}).items() if name in active]
        for adapters in filter(None, map(module._modules.get, getattr(module, "adapter_layer_names", ()))):
            for name, weights in adapters.items():  # type: ignore[operator]
                if name not in active:
                    inactive.update(map(id, [weights] if isinstance(weights, Tensor) else saved_tensors(weights)))
    return [tensor for tensor in saved_tensors(model) if id(tensor) not in inactive], settings


def _is_weight(tensor: Tensor) -> bool:
    """Counters are left out, and so are tensors that cannot be sampled: sparse, packed or lazy ones."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    return is_plain and tensor.numel() > (0 if tensor.is_floating_point() else 1)


def _hashed(tensors: list[Tensor], settings: list[str]) -> str:
    if not tensors:
        return ""
    parts, log_size, count = [], 0.0, 1
    for tensor in tensors:
        sample = _sample(tensor, _ID_SAMPLES).cpu()
        sample = torch.view_as_real(sample) if sample.is_complex() else sample
        if sample.is_floating_point():
            rounded = sample.bfloat16().double().nan_to_num()
            log_size, count = log_size + float(rounded.abs().clamp(*_SIZES).log().sum()), count + len(sample)
            sample = rounded.signbit()
        parts.append(sample)
    # Going through float16 moves this quotient by about 0.001, whatever the count. Other casts do not move it.
    size = round(log_size / math.sqrt(count))
    return text_digest([digest(parts), str(size), *settings])[:16]


def _probes(tensors: list[Tensor]) -> list[Tensor]:
    """The bytes of a few values of every tensor, joined on each device."""
    samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        samples.setdefault((tensor.device, tensor.dtype), []).append(_sample(tensor, _PROBES))
    return [torch.cat(alike).view(torch.uint8) for alike in samples.values()]


def _sample(tensor: Tensor, count: int) -> Tensor:
    indices = _id_indices(tensor.numel(), count, tensor.device)
    if tensor.element_size() == 1:  # float8 has no `take`
        return tensor.detach().view(torch.uint8).take(indices).view(tensor.dtype)
    return tensor.detach().take(indices)


@functools.lru_cache(maxsize=256)
def _id_indices(size: int, count: int, device: torch.device) -> Tensor:
    steps = torch.arange(min(size, count), dtype=torch.float64, device="cpu")
    return (steps if size <= count else steps * _GOLDEN_STEP % 1 * size).long().to(device)


describe = describe_layer  # RENAMED
difference = model_difference  # RENAMED
identity = model_identity  # RENAMED
