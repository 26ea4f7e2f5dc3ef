"""On CUDA an index that is out of range ends the process, so trials on made-up inputs check their indices first."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import TorchDispatchMode, has_values

_ALONG_AN_AXIS = ("gather", "index_select", "scatter", "index_add", "index_copy", "index_fill", "index_reduce")


def checked_indices() -> AbstractContextManager[Any]:
    """A context in which such an index raises `IndexError`, as it does on the CPU."""
    return _CheckedIndices() if torch.cuda.is_initialized() else nullcontext()


class _CheckedIndices(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.lstrip("_")
        for index, size in _indices(name, args):
            if has_values(index) and ((index >= size) | (index < -size)).any():
                raise IndexError(f"An index of {name} is out of range for a size of {size}.")
        return func(*args, **(kwargs or {}))


def _indices(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    """Each tensor of indices among an operation's arguments, with the size of what it indexes."""
    if name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], len(args[0])
        if name != "embedding":
            yield args[2], len(args[1]) + 1
    elif name.startswith(_ALONG_AN_AXIS) and args[0].ndim:
        yield args[2], args[0].shape[args[1]]
    elif name == "index" or name.startswith("index_put"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[axis]
            axis += index.ndim if is_mask else 1
