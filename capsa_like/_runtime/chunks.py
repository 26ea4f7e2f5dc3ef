"""Work on a few items at a time, so that memory stays bounded."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from . import budgets
from .torch_private import is_symbolic

_accelerated = ContextVar("accelerated", default=False)


@contextmanager
def sized_for(device: torch.device) -> Iterator[None]:
    """Small chunks keep a CPU's work in its cache. On an accelerator they would only add launches."""
    token = _accelerated.set(device.type != "cpu")
    try:
        yield
    finally:
        _accelerated.reset(token)


def chunks(count: int, *, cost: int, budget: int = budgets.CHUNK) -> list[slice]:
    """Slices of `count` items that hold about `budget` values each. No items give one empty slice."""
    if is_symbolic(count) or is_symbolic(cost):  # an exported program takes its rows at once
        return [slice(0, count)]
    budget = budgets.ACCELERATOR_CHUNK if isinstance(budget, budgets.ForACache) and _accelerated.get() else budget
    step = max(1, budget // max(1, cost))
    return [slice(start, min(start + step, count)) for start in range(0, max(1, count), step)]


def is_all(index: object, count: int) -> bool:
    """Whether it picks all `count` items, so that a small call can spare itself the views."""
    whole = isinstance(index, slice) and not index.start and index.step is None
    return whole and (index.stop is None or is_symbolic(count) or index.stop == count)  # type: ignore[attr-defined]
