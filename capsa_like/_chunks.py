"""Work on a few items at a time, so that memory stays bounded."""

from collections.abc import Callable

from torch import Tensor

from ._output import UncertaintyOutput, concatenate, map_fields
from ._torch_private import is_symbolic


def chunks(count: int, *, cost: int, budget: int = 2**20) -> list[slice]:
    """Slices of `count` items that hold about `budget` values each. No items give one empty slice."""
    if is_symbolic(count) or is_symbolic(cost):  # an exported program takes its rows at once
        return [slice(0, count)]
    step = max(1, budget // max(1, cost))
    return [slice(start, min(start + step, count)) for start in range(0, max(1, count), step)]


def in_chunks(
    compute: Callable[[slice], UncertaintyOutput], rows: int, *, cost: int, budget: int = 2**20
) -> UncertaintyOutput:
    """`compute` over all rows. `cost` is how many values it holds for one row.

    Each part is copied into place at once. Parts that were kept would fragment the heap.
    """
    first, *others = chunks(rows, cost=cost, budget=budget)
    part = compute(first)
    if not others or part.total.requires_grad:
        return concatenate([part, *map(compute, others)])
    whole = map_fields(lambda field: field.new_empty(rows, *field.shape[1:]), part)
    map_fields(Tensor.copy_, whole[first], part)
    for chunk in others:
        map_fields(Tensor.copy_, whole[chunk], compute(chunk))
    return whole
