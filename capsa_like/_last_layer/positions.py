"""A uniform sample of the positions that a pass over the data linearises."""

import numpy as np
import torch

from .._runtime import budgets
from .._runtime.reservoir import Reservoir
from .._runtime.seeds import stream
from .linearised import Linearised, join

_FEWEST = 512


class PositionSample:
    def __init__(self, seed: int, start: int = 0):
        """`start` is how many positions other ranks hold before these."""
        self._source = stream(seed, "reservoir", start)
        self.reservoir: Reservoir[Linearised] = Reservoir(_take, [np.inf], join=join)

    def add(self, rows: Linearised) -> None:
        if not self.reservoir.seen:
            fewest = max(min(_FEWEST, budgets.WIDE_RESERVOIR // rows.width), _FEWEST // 4)
            self.reservoir.limits[0] = max(fewest, budgets.RESERVOIR // rows.width)
        self.reservoir.add(rows, self._source.random(len(rows)))

    def rows(self) -> Linearised:
        """In the stream's order."""
        return join([part.units for part in self.reservoir.parts()])


def _take(rows: Linearised, chosen: np.ndarray) -> Linearised:
    return rows[torch.from_numpy(chosen)]
