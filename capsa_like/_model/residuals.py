"""What a pass over a regression's training data keeps for the checks of its noise."""

import numpy as np
import torch
from torch import Tensor

from .._ranks import Ranks
from .._seeds import stream
from .batches import Batch
from .task import Reading

MOST_ROWS = 1024
_FEWEST_ROWS = 64
_INPUT_VALUES = 2**24


class RowSample:
    """A uniform sample of whole rows, whatever the batches. It stays empty if rows cannot be taken from a batch."""

    def __init__(self, start: int):
        """`start` is how many rows other ranks hold before these."""
        self._source = stream(0, "rows", start)
        self._held: list[tuple[np.ndarray, Batch]] = []
        self._bar, self._capacity = 1.0, MOST_ROWS
        self.rows = self.targets = 0
        """How many of each the pass has seen."""

    def add(self, batch: Batch, reading: Reading, targets: Tensor) -> None:
        rows = batch.inputs.rows
        if not rows or reading.layout.shape[:1] != (rows,):
            self._bar, self._held = 0.0, []
            return
        self.rows, self.targets = self.rows + rows, self.targets + int((~targets.isnan()).sum())
        width = sum(tensor.numel() for tensor in batch.inputs.tensors) // rows
        self._capacity = min(self._capacity, max(_FEWEST_ROWS, _INPUT_VALUES // max(width, 1)))
        self._hold(self._source.random(rows), batch)
        if sum(len(keys) for keys, _ in self._held) > 2 * self._capacity:
            self._trim()

    def merge(self, ranks: Ranks) -> None:
        if ranks.size > 1:
            own = self.rows, self.targets, self._bar, self._capacity, self._held
            rows, targets, bars, capacities, held = zip(*ranks.gather("the rows", own), strict=True)
            self.rows, self.targets, self._bar, self._capacity = sum(rows), sum(targets), min(bars), min(capacities)
            self._held = [entry for entries in held for entry in entries]
        self._trim()

    @property
    def batches(self) -> list[Batch]:
        return [batch for _, batch in self._held]

    def _hold(self, keys: np.ndarray, batch: Batch) -> None:
        if len(chosen := np.flatnonzero(keys < self._bar)):
            self._held.append((keys[chosen], batch.select(chosen.tolist())))

    def _trim(self) -> None:
        held, self._held = self._held, []
        every = np.sort(np.concatenate([np.zeros(0), *(keys for keys, _ in held)]))
        self._bar = min(self._bar, float(every[self._capacity])) if len(every) > self._capacity else self._bar
        for keys, batch in held:
            self._hold(keys, batch)


class Steps:
    """Squared residuals at each place in a row of the outputs, such as each step of a forecast.

    `sums` has their count, their sum and the sum of their squares: (3, *a row's shape). It is `None` unless all rows
    have one shape with several positions.
    """

    def __init__(self) -> None:
        self.sums: Tensor | None = None
        self._uniform = True

    def add(self, batch: Batch, reading: Reading, targets: Tensor) -> None:
        layout = reading.layout
        if layout.one_a_row or layout.shape[0] != batch.inputs.rows:
            self.sums, self._uniform = None, False
        if self._uniform:
            squared = layout.restore((reading.outputs - targets).double().square())
            self._add(torch.stack([(~squared.isnan()).sum(0), squared.nansum(0), squared.square().nansum(0)]))

    def merge(self, ranks: Ranks) -> None:
        states, self.sums = ranks.gather("the residuals", (self.sums, self._uniform)), None
        self._uniform = all(uniform for _, uniform in states)
        for sums, _ in states:
            if sums is not None and self._uniform:
                self._add(sums)

    def _add(self, sums: Tensor) -> None:
        self._uniform = self.sums is None or self.sums.shape == sums.shape
        self.sums = None if not self._uniform else sums if self.sums is None else self.sums + sums
