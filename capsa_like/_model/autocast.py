"""The caller's autocast applies to their model, and never to the statistics."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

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
