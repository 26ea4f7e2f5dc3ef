"""Microaggregation: rows are replaced by the means of small groups of close ones, so that none is kept."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import budgets

SMALLEST_GROUP = 5
_POWER_STEPS = 4


def distinct(ids: Tensor) -> Tensor:
    """The index of the first row with each id. Five copies of a row would have that row as their mean."""
    inverse, order = ids.unique(return_inverse=True)[1], torch.arange(len(ids), device=ids.device)
    return order.new_full((int(inverse.max()) + 1,), len(ids)).scatter_reduce(0, inverse, order, "amin")


def group_size(rows: int) -> int:
    return max(SMALLEST_GROUP, -(-rows // budgets.CENTRES))


def centres(points: Tensor, size: int) -> Tensor:
    """Unit vectors along the means of groups of `size` or more. Each cut is across a group's main direction."""
    found, waiting = [], [points]
    while waiting:
        own = waiting.pop()
        mean, groups = own.mean(0), len(own) // size
        if groups < 2:
            found.append(mean)
            continue
        centred = own - mean
        direction = centred[centred.norm(dim=1).argmax()]
        for _ in range(_POWER_STEPS):
            direction = F.normalize((centred @ direction) @ centred, dim=0)
        order = (centred @ direction).argsort(stable=True)
        waiting += [own[half] for half in order.tensor_split([groups // 2 * len(own) // groups])]
    return F.normalize(torch.stack(found))
