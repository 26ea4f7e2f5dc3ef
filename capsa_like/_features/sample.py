"""A bounded, uniform sample of rows or positions, each with some tensors.

It is held on the CPU, where the many small steps of learning from it are quicker, and repeat exactly.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._data.data import Data
from .._errors import DataError
from .._methods.stage import joined
from .._runtime import budgets
from .._runtime.reservoir import Reservoir
from .._runtime.seeds import stream

Table = dict[str, Tensor]
"""Tensors of one length."""

FEWEST_HELD_OUT = 20
FOLDS = 5
_FEWEST_KEPT = 256


class Sample:
    def __init__(self, data: Data, seed: int, values: int, most: int = budgets.SAMPLED_ROWS):
        """It holds up to `values`, in at `most` so many units."""
        self._source, self._ranks = stream(seed, "stages", data.start), data.ranks
        self._reservoir: Reservoir = Reservoir(_take, [values, most], fewest=_FEWEST_KEPT, join=joined)

    def add(self, count: int, width: int, units: Callable[[Tensor], Table]) -> None:
        """`units` makes those of the `count` that are wanted, from their indices. Each has `width` values."""
        self._reservoir.add(units, self._source.random(count), np.tile([float(width), 1], (count, 1)))

    def table(self) -> Table:
        """Of all ranks. It is empty if nothing was added."""
        self._reservoir.merge(self._ranks)
        return joined([part.units for part in self._reservoir.parts()] or [{}])


def _take(units: Table | Callable[[Tensor], Table], chosen: np.ndarray) -> Table:
    if not callable(units):
        return some(units, torch.from_numpy(chosen))
    return {name: tensor.cpu() for name, tensor in units(torch.from_numpy(chosen)).items()}


def some(table: Table, index: Tensor) -> Table:
    return {name: tensor[index] for name, tensor in table.items()}


def require_rows(who: str, ids: Tensor | None, data: Data, *, positions: bool = False) -> None:
    """With `positions`, a row may count several times."""
    count, distinct = (0, 0) if ids is None else (len(ids), len(ids.unique()))
    if count < FEWEST_HELD_OUT or distinct < (FOLDS if positions else 2 * FOLDS):
        raise DataError(
            f"{who} needs at least {FEWEST_HELD_OUT} {'labelled predictions' if positions else 'rows'} in the "
            f"{data.name}, from {FOLDS if positions else 2 * FOLDS} or more different rows, and does well from a few "
            f"hundred. There are {count}, from {distinct}. Pass more rows as validation, or use LaplaceWrapper alone."
        )


def narrowed(features: Tensor, most: int = budgets.FEATURES) -> Tensor:
    """At most so many columns. Blocks of that width are added, under signs that look random."""
    if (width := features.shape[1]) <= most:
        return features
    index = torch.arange(width, device=features.device)
    signs = 1 - 2 * (index * index % 8191 * index % 8191 % 2)
    return F.pad(features * signs, (0, -width % most)).unflatten(1, (-1, most)).sum(1)
