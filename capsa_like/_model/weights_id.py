"""A short id of a model's weights, for results that no fit made. It is the same in every process, dtype and device.

A cast rounds every weight, so no hash of their values would survive it. It keeps their signs, though, and training
that moves weights by a share ε of their size flips about ε / 3 of them. So the id hashes the signs of a sample of each
tensor, with one coarse number for the size of all the samples, which tells a rescaled layer.
"""

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.digest import digest, text_digest
from .._runtime.torch_private import local_part, saved_tensors, version, waiting_is_free

_SAMPLES = 4096  # of each tensor, for the id
_PROBES = 16  # of each tensor, to notice writes that torch does not count: `.data` edits and fused optimisers
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, and never lock on to one column of a matrix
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
        sample = _sample(tensor, _SAMPLES).cpu()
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
    indices = _indices(tensor.numel(), count, tensor.device)
    if tensor.element_size() == 1:  # float8 has no `take`
        return tensor.detach().view(torch.uint8).take(indices).view(tensor.dtype)
    return tensor.detach().take(indices)


@functools.lru_cache(maxsize=256)
def _indices(size: int, count: int, device: torch.device) -> Tensor:
    steps = torch.arange(min(size, count), dtype=torch.float64, device="cpu")
    return (steps if size <= count else steps * _GOLDEN % 1 * size).long().to(device)
