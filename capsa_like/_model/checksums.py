"""Checksums of whole tensors that survive a cast."""

import itertools
import zlib

import torch
from torch import Tensor

from .._runtime import budgets
from .._runtime.torch_private import local_part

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
