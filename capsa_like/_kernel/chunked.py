"""Build a result a few positions at a time."""

from collections.abc import Callable, Iterable

from torch import Tensor

from .._runtime import budgets
from .._runtime.chunks import chunks
from .output import UncertaintyOutput, concatenate, map_fields


def in_chunks(
    compute: Callable[[slice], UncertaintyOutput], rows: int, *, cost: int, budget: int = budgets.CHUNK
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


def gathered(parts: Iterable[UncertaintyOutput]) -> UncertaintyOutput:
    """Results joined along their rows as they come, in pairs. Many small ones, if kept, would fragment the heap."""
    held: list[UncertaintyOutput] = []
    for count, part in enumerate(parts, 1):
        merged = (count & -count).bit_length()  # as in a binary counter
        held[len(held) + 1 - merged :] = [concatenate([*held[len(held) + 1 - merged :], part])]
    return concatenate(held)
