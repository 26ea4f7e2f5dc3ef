"""Work on a few items at a time, so that memory stays bounded."""

from . import budgets
from .torch_private import is_symbolic


def chunks(count: int, *, cost: int, budget: int = budgets.CHUNK) -> list[slice]:
    """Slices of `count` items that hold about `budget` values each. No items give one empty slice."""
    if is_symbolic(count) or is_symbolic(cost):  # an exported program takes its rows at once
        return [slice(0, count)]
    step = max(1, budget // max(1, cost))
    return [slice(start, min(start + step, count)) for start in range(0, max(1, count), step)]
