"""A sample of a model's weights, for changes that leave version counters alone: fused optimisers, `.data` edits."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_private import local_part, saved_tensors, waiting_is_free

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
