"""The caller's autocast applies to their model, and never to the statistics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._runtime.torch_private import tree_map_only

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "prelu"}
_PRODUCTS |= {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}

_held: ContextVar[tuple[str, torch.dtype] | None] = ContextVar("autocast", default=None)


@contextmanager
def held_back(device: torch.device) -> Iterator[None]:
    kind = device.type
    if not torch.is_autocast_enabled(kind):
        yield
        return
    token = _held.set((kind, torch.get_autocast_dtype(kind)))
    try:
        with torch.autocast(kind, enabled=False):
            yield
    finally:
        _held.reset(token)


def is_held() -> bool:
    return _held.get() is not None


def given_back() -> AbstractContextManager[Any]:
    held = _held.get()
    return nullcontext() if held is None else torch.autocast(*held, cache_enabled=False)


class _CastsUnderVmap(TorchFunctionMode):
    """`vmap` turns these into operations that autocast does not meet, and their operands' types would then differ."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        held, kwargs = _held.get(), kwargs or {}
        if held and getattr(func, "__name__", "").strip("_") in _PRODUCTS and torch.is_autocast_enabled(held[0]):
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(held[1]) if t.dtype == torch.float32 else t, (args, kwargs)
            )
        return func(*args, **kwargs)


def under_vmap() -> AbstractContextManager[Any]:
    return _CastsUnderVmap() if is_held() else nullcontext()
