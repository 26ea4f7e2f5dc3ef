"""Summaries of a model by which it is recognised later. `watch.py` uses them to notice changes between calls.

There are several, since reading every weight is slow, and only some uses must survive a cast to lower precision:

| summary          | reads                  | survives a cast | tells                                                  |
|------------------|------------------------|-----------------|--------------------------------------------------------|
| `model_identity` | every value            | if it is exact  | whether `load`, or another rank, has the same model    |
| `checksums_of`   | every value            | yes             | whether a weight that was written to has other values  |
| `weights_id`     | the signs of a sample  | yes             | which model made a result, where there is no fit       |
| `fingerprint`    | 64 values of a tensor  | yes             | whether weights changed, where there are no checksums  |
| `LiveSample`     | 64 values of a tensor  | no              | on each call, whether a write escaped torch's counter  |

What a model computes also depends on its attributes, hooks and code. For those, a fit keeps a probe: the model's
outputs on a few rows (`_wrappers/probe.py`). `ModelRecord` holds the checksums and the probe.
Files hold all but the last summary, so their values must never change.
"""

import functools
import itertools
import math
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime import budgets
from .._runtime.files import digest, text_digest
from .._runtime.state import stored
from .._runtime.torch_private import can_branch_cheaply, local_shard, state_tensors, unwrap, version
from .functional_copy import full_tensors, is_sharded, unwrapped_tree

_GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly, and never lock on to one column of a matrix
_SAMPLE_SIZE = 64  # values of each tensor, in a fingerprint or a live sample
_ID_SAMPLE_SIZE = 4096  # values of each tensor, in the id
_ID_CHECK_SIZE = 16  # values of each tensor that tell whether a cached id is stale
_FLOAT16_RANGE = (1e-3, 1e4)  # the magnitudes within which float16 loses nothing more than its rounding
_CAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TRAINING_SETTINGS = ("training", "inplace", "momentum", "sparse", "scale_grad_by_freq")  # no prediction reads these
_HEAD_COUNTS = ("num_heads", "num_attention_heads")  # in any library, no weight's shape shows how many there are

Identity = dict[str, dict[str, Any]]
"""The JSON that a file holds for a model: its "weights", "layers" and "settings", each by name."""


@stored("tensor range")
@dataclass(frozen=True)
class TensorRange:
    """How to draw one synthetic input tensor."""

    shape: list[int]
    bounds: Tensor
    """The lower and the upper bound of each column, (2, *shape[1:]), with size 1 on axes that share their bounds."""


@stored("probe conditions")
class ProbeConditions(NamedTuple):
    """The circumstances of a probe's pass, which decide how closely another pass must agree with it."""

    arithmetic: tuple[str, str, bool]
    """The device's type, the model's dtype, and whether autocast was on."""
    tolerance: float
    """The relative error that this arithmetic explains."""
    layers: str
    """The model's `layers_digest`, with its float attributes."""


@stored("result sample")
class ResultSample(NamedTuple):
    """Some values of these fields of a wrapper's result."""

    total: Tensor
    logits: Tensor | None = None
    epistemic: Tensor | None = None
    novelty: Tensor | None = None


@stored("probe record")
@dataclass(frozen=True)
class ProbeRecord:
    """What the model and the wrapper gave for a probe's rows at `fit`."""

    recipe: tuple[tuple[Any, ...], dict[str, Any]] | None
    """The call's args and kwargs with a `TensorRange` for each tensor. `None` for real rows, which are never saved."""
    conditions: ProbeConditions
    outputs: list[Tensor]
    """For each model, a sample of its outputs, followed by one of its variance if it predicts that."""
    result: ResultSample | None


@stored("model record")
@dataclass(frozen=True)
class ModelRecord:
    """What a fit keeps of its model, to notice that the model has changed."""

    weight_names: list[str] | None = None
    checksums: list[list[int]] | None = None
    """`checksums_of` each weight. An old fit may have checksums without names, or neither."""
    fingerprint: Tensor | None = None
    """A sample of the weights, compared where there are no checksums. Only fits before format 6 have one."""
    probe: ProbeRecord | None = None
    adapters: list[str] | None = None
    """The model's `active_adapters`, if there is no probe that would show another."""


# Walking and sampling a model


def modules_by_prefix(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each use of a module with the prefix of its tensors' names, looking through `torch.compile` and its kin."""
    root = unwrap(root)
    yield prefix, root
    for name, child in root._modules.items():
        if child is not None:
            yield from modules_by_prefix(child, f"{prefix}{name}.")


def state_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers, with a tied one under each of its names."""
    return {
        prefix + name: tensor
        for prefix, module in modules_by_prefix(model)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def is_readable(tensor: Tensor) -> bool:
    """Return whether the tensor has dense values in this process, which an offloaded weight does not."""
    return not tensor.is_meta and local_shard(tensor).layout == torch.strided and not tensor.is_quantized


def _is_counter(tensor: Tensor) -> bool:
    """Return whether it is a single integer, such as `num_batches_tracked`. No summary covers those."""
    return not tensor.is_floating_point() and tensor.numel() <= 1


def _readable_floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    shards = (local_shard(tensor).detach() for tensor in tensors)
    return [shard for shard in shards if shard.is_floating_point() and is_readable(shard)]


@functools.lru_cache(maxsize=1024)
def spread_indices(size: int, count: int, device: torch.device) -> Tensor:
    """Return `count` indices that are spread over `range(size)`, or all of them if there are no more."""
    steps = torch.arange(min(size, count), dtype=torch.float64, device="cpu")
    return (steps if size <= count else steps * _GOLDEN_RATIO % 1 * size).long().to(device)


def _sample(tensor: Tensor, count: int) -> Tensor:
    indices = spread_indices(tensor.numel(), count, tensor.device)
    if tensor.element_size() == 1:  # float8 has no `take`
        return tensor.detach().view(torch.uint8).take(indices).view(tensor.dtype)
    return tensor.detach().take(indices)


# The exact identity


def model_identity(model: nn.Module) -> Identity:
    """Return a digest of each weight, and the classes and settings of the layers."""
    tree = unwrapped_tree(model)
    weights = ((name, tensor) for name, tensor in full_tensors(tree) if not _is_counter(tensor))
    modules = dict(tree.named_modules(remove_duplicate=False))
    leaves = {name: module for name, module in modules.items() if not list(module.children())}
    return {
        "weights": {name: f"{tuple(t.shape)} {digest([_as_float32_if_exact(t)])[:20]}" for name, t in weights},
        "layers": {name: describe_layer(layer) for name, layer in leaves.items() if _is_torch_layer(layer)},
        "settings": {name: settings for name, module in modules.items() if (settings := _settings(module))},
    }


def model_difference(saved: Identity, given: Identity) -> str | None:
    """Say how the `given` model differs, as far as can be told without running it."""
    return weight_difference(saved, given) or layer_difference(saved, given)


def weight_difference(saved: Identity, given: Identity) -> str | None:
    """Say how the names, shapes or values of the `given` model's weights differ, if they do."""
    before, after = saved["weights"], given["weights"]
    for names, verb in ((before.keys() - after.keys(), "lacks"), (after.keys() - before.keys(), "also has")):
        if names:
            return f"it {verb} {_first_and_count(sorted(names))}"
    changed = [name for name in before if before[name] != after[name]]
    for name in changed:
        if (saved_shape := before[name].rpartition(" ")[0]) != (shape := after[name].rpartition(" ")[0]):
            return f"its {name!r} has shape {shape}, not {saved_shape}"
    return f"it has other weights in {_first_and_count(changed)}" if changed else None


def layer_difference(saved: Identity, given: Identity) -> str | None:
    """Say which setting or class of a layer differs. Other libraries rename their classes, so only torch's count."""
    for name, settings in saved.get("settings", {}).items():  # files of 0.4.0 hold only "weights" and "layers"
        for key, saved_value in settings.items():
            if (value := given["settings"].get(name, {}).get(key, saved_value)) != saved_value:
                return f"its layer {name!r} has {key}={value}, not {saved_value}"
    for name, description in saved["layers"].items():
        if given["layers"].get(name, description) != description:
            return f"its layer {name!r} is a {given['layers'][name]}, not a {description}"
    return None


def describe_layer(layer: nn.Module) -> str:
    """Return the layer's class name, followed by its rate if it is a dropout."""
    name, rate = type(layer).__name__, vars(layer).get("p")
    return f"{name}{rate}" if isinstance(rate, float) else name


def layers_digest(model: nn.Module, *, with_floats: bool = False) -> str:
    """Return a digest of the modules' classes and settings. `with_floats` adds all float attributes, such as rates."""

    def text(module: nn.Module) -> str:
        floats = {name: value for name, value in vars(module).items() if with_floats and type(value) is float}
        return f"{describe_layer(module)}{sorted(_settings(module).items())}{sorted(floats.items())}"

    return text_digest(text(module) for _, module in modules_by_prefix(model))[:16]


def active_adapters(model: nn.Module) -> list[str]:
    """Return which adapters each of peft's layers applies, in breadth-first order."""
    modules = [unwrap(model)]
    for module in modules:
        modules += [unwrap(child) for child in module._modules.values() if child is not None]
    states = [state for state in map(vars, modules) if "_active_adapter" in state]
    return ["" if state.get("_disable_adapters") else str(state["_active_adapter"]) for state in states]


def _is_torch_layer(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.modules")


def _settings(layer: nn.Module) -> dict[str, str]:
    """Return a torch layer's public attributes. Another library's may be counters, so take only its `_HEAD_COUNTS`."""
    names = [name for name in vars(layer) if name[0] != "_" and name not in _TRAINING_SETTINGS]
    if not _is_torch_layer(layer):
        names = [name for name in names if name in _HEAD_COUNTS]
    return {name: text for name in names if (text := _setting_text(vars(layer)[name]))}


def _setting_text(value: Any) -> str:
    """Return the same text for 2, 2.0 and (2, 2), and "" for anything that is not a plain setting."""
    if isinstance(value, tuple):
        parts = list(map(_setting_text, value))
        if not all(parts):
            return ""
        return parts[0] if len(set(parts)) == 1 else f"({', '.join(parts)})"
    if isinstance(value, bool | str):
        return repr(value)
    return f"{value:.12g}" if isinstance(value, int | float) else ""


def _as_float32_if_exact(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    single = tensor.detach().to_dense().float()
    return single if tensor.dtype != torch.float64 or single.double().equal(tensor.to_dense()) else tensor


def _first_and_count(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


# Checksums that survive a cast


def weights_among(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of `state_by_name` that a fit keeps checksums of."""
    return {
        name: tensor for name, tensor in state.items() if is_readable(tensor) and not _is_counter(local_shard(tensor))
    }


def checksums_of(tensor: Tensor) -> list[int]:
    """Return a checksum of the tensor in each dtype that it might be cast to."""
    return [_checksum(local_shard(tensor), dtype) for dtype in _cast_dtypes(tensor)]


def matches_checksums(tensor: Tensor, checksums: list[int]) -> bool:
    """Return whether the tensor has one of these checksums. It may have been cast to lower precision and back."""
    if not checksums:
        return False
    tensor = local_shard(tensor)
    dtypes = _cast_dtypes(tensor)
    nearest = tensor.dtype if tensor.dtype in dtypes else torch.float32
    lossless = (dtype for dtype in dtypes if tensor.to(dtype).to(tensor.dtype).equal(tensor))
    return any(_checksum(tensor, dtype) in checksums for dtype in itertools.chain([nearest], lossless))


def _cast_dtypes(tensor: Tensor) -> tuple[torch.dtype, ...]:
    return _CAST_DTYPES if tensor.is_floating_point() else (tensor.dtype,)


def _checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    crc = 0
    for chunk in tensor.detach().flatten().split(budgets.LARGE_CHUNK):
        cast = chunk.new_empty(len(chunk), dtype=dtype).copy_(chunk)
        crc = zlib.crc32(cast.cpu().view(torch.uint8).numpy().data, crc)
    return crc


# Samples of the weights


def fingerprint(model: nn.Module) -> Tensor:
    """Return a few values of each weight, as one float64 vector on the CPU."""
    return _as_vector(_sample_weights(model))


def matches_fingerprint(model: nn.Module, recorded: Tensor) -> bool:
    """Return whether the model has this fingerprint. It may have been cast since, or to lower precision and back."""
    samples = _sample_weights(model)
    if sum(map(len, samples)) != len(recorded):
        return False
    pairs = list(zip(recorded.split([len(sample) for sample in samples]), samples, strict=True))
    return any(
        _as_vector(samples).equal(_as_vector(part.to(through).to(sample.dtype) for part, sample in pairs))
        for through in (torch.float64, torch.bfloat16, torch.float16)
    )


def _sample_weights(model: nn.Module) -> list[Tensor]:
    return [_sample(tensor, _SAMPLE_SIZE) for tensor in _readable_floats(state_tensors(model))]


def _as_vector(samples: Iterable[Tensor]) -> Tensor:
    empty = torch.zeros(0, dtype=torch.float64, device="cpu")
    return torch.cat([empty, *(sample.cpu().double() for sample in samples)]).nan_to_num()


class LiveSample:
    """Views of a few values of each tensor, with a copy of them. They show `.data` edits and fused optimisers' steps.

    A comparison takes two operations for each device and element size, however many tensors there are.
    """

    def __init__(self, tensors: Iterable[Tensor]):
        groups: dict[Any, list[Tensor]] = defaultdict(list)
        self._groups = []
        with torch.inference_mode(False):
            for view in _views_of_bits(tensors):
                groups[view.device, view.dtype].append(view)
            for (device, _), views in groups.items():
                differs = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")
                self._groups.append((views, torch.cat(views), differs))

    def is_unchanged(self, *, wait: bool) -> bool:
        """Compare the views with their copy. Without `wait`, an accelerator gives its latest finished answer."""
        for views, original, differs in self._groups:
            if can_branch_cheaply(original):
                if not torch.cat(views).equal(original):
                    return False
            elif wait or differs.numpy():
                differs.numpy()[...] = not torch.cat(views).equal(original)
                if differs.numpy():
                    return False
            else:
                differs.copy_((torch.cat(views) != original).any(), non_blocking=True)
        return True


def sampled_bits(tensor: Tensor) -> list[list[int]]:
    """Return the values that a `LiveSample` compares, without keeping the tensor alive. This waits for the device."""
    return [view.tolist() for view in _views_of_bits([tensor])]


def _views_of_bits(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield a view of evenly spaced elements of each floating tensor, as integers, so that NaN equals itself."""
    for tensor in filter(Tensor.numel, _readable_floats(tensors)):
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if extent == tensor.numel():
            step = max(1, extent // _SAMPLE_SIZE)
            while math.gcd(step, extent) > 1:  # a step that shares no factor with any size meets every column
                step -= 1
            view = tensor.as_strided([min(_SAMPLE_SIZE, extent)], [step])
        else:  # it is part of a larger tensor, whose other values may change
            view = tensor[(0,) * (tensor.ndim - 1)][:_SAMPLE_SIZE]
        yield view.view(_INTEGER_OF_SIZE[tensor.element_size()])


# The id of the weights


class _CachedId(NamedTuple):
    """An id with what tells whether it is stale. It keeps none of the model's tensors alive."""

    stamps: list[Any]
    samples: list[Tensor]
    id: str


_CACHED_IDS: weakref.WeakKeyDictionary[nn.Module, _CachedId] = weakref.WeakKeyDictionary()


def weights_id(model: nn.Module, *, wait: bool = False, adapter: str | None = None) -> str:
    """Return 16 hex digits that are the same in every process, dtype and device, or "" if the weights cannot be read.

    A repeated call misses writes on an accelerator that torch does not count, unless it may `wait` for the device.
    `adapter` names one of peft's, to count in place of the active ones.
    """
    tensors, adapter_settings = _tensors_in_use(model, adapter)
    if any(tensor.is_meta or is_sharded(tensor) for tensor in tensors):
        return ""
    tensors = list(filter(_can_be_sampled, tensors))
    if not tensors:
        return ""
    stamps = [adapter_settings, *((id(tensor), tensor.data_ptr(), version(tensor)) for tensor in tensors)]
    cached = _CACHED_IDS.get(model)
    if cached is not None and cached.stamps == stamps:
        can_compare = wait or all(map(can_branch_cheaply, cached.samples))
        if not can_compare or all(map(torch.equal, _sampled_bytes(tensors), cached.samples)):
            return cached.id
    cached = _CACHED_IDS[model] = _CachedId(stamps, _sampled_bytes(tensors), _hash_signs(tensors, adapter_settings))
    return cached.id


def _tensors_in_use(model: nn.Module, adapter: str | None) -> tuple[list[Tensor], list[str]]:
    """Return the model's state without peft's inactive adapters, and the settings of the active ones."""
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
                    inactive.update(map(id, [weights] if isinstance(weights, Tensor) else state_tensors(weights)))
    return [tensor for tensor in state_tensors(model) if id(tensor) not in inactive], settings


def _can_be_sampled(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and tensor.numel() > 0 and not _is_counter(tensor)


def _hash_signs(tensors: list[Tensor], settings: list[str]) -> str:
    """Hash the signs of a sample of each tensor, and one coarse number for their magnitude, which shows a rescaling.

    A cast rounds every weight but keeps its sign. Moving weights by a fraction ε of their size flips about ε / 3.
    """
    signs, log_magnitude, count = [], 0.0, 1
    for tensor in tensors:
        sample = _sample(tensor, _ID_SAMPLE_SIZE).cpu()
        sample = torch.view_as_real(sample) if sample.is_complex() else sample
        if sample.is_floating_point():
            rounded = sample.bfloat16().double().nan_to_num()
            log_magnitude += float(rounded.abs().clamp(*_FLOAT16_RANGE).log().sum())
            count += len(sample)
            sample = rounded.signbit()
        signs.append(sample)
    # Going through float16 moves this quotient by about 0.001, whatever the count. Other casts do not move it.
    magnitude = round(log_magnitude / math.sqrt(count))
    return text_digest([digest(signs), str(magnitude), *settings])[:16]


def _sampled_bytes(tensors: list[Tensor]) -> list[Tensor]:
    """Return the bytes of a few values of every tensor, joined for each device and dtype."""
    groups: dict[Any, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(_sample(tensor, _ID_CHECK_SIZE))
    return [torch.cat(samples).view(torch.uint8) for samples in groups.values()]
