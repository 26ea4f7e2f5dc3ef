"""Microaggregation: rows are replaced by the means of small groups of close ones, so that none is kept."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import budgets

SMALLEST_GROUP = 5
_POWER_STEPS = 4


def first_of_each(ids: Tensor) -> Tensor:
    """The index of the first row with each id, by rising id. Five copies of a row would have that row as their mean."""
    inverse, order = ids.unique(return_inverse=True)[1], torch.arange(len(ids), device=ids.device)
    return order.new_full((int(inverse.max()) + 1,), len(ids)).scatter_reduce(0, inverse, order, "amin")


def group_size(rows: int) -> int:
    return max(SMALLEST_GROUP, -(-rows // budgets.CENTRES))


def centres(points: Tensor, size: int) -> Tensor:
    """Unit vectors along the means of groups of `size` or more close points."""
    return F.normalize(torch.stack([points[group].mean(0) for group in bisected(points, size)]))


def bisected(points: Tensor, size: int) -> Iterator[Tensor]:
    """The indices of groups of `size` or more close points. Each cut is across a group's main direction."""
    waiting = [torch.arange(len(points), device=points.device)]
    while waiting:
        index = waiting.pop()
        if (groups := len(index) // size) < 2:
            yield index
            continue
        centred = (members := points[index]) - members.mean(0)
        direction = centred[centred.norm(dim=1).argmax()]
        for _ in range(_POWER_STEPS):
            direction = F.normalize((centred @ direction) @ centred, dim=0)
        order = index[(centred @ direction).argsort(stable=True)]
        waiting += order.tensor_split([groups // 2 * len(index) // groups])
