"""What a pass over a regression's training data keeps for the checks of its noise."""

import torch
from torch import Tensor

from .._model.task import FlatOutputs
from .._runtime import budgets
from .._runtime.ranks import Ranks
from .._runtime.reservoir import Reservoir
from .._runtime.seeds import stream
from .batches import Batch

_FEWEST_ROWS = 64


class RowSample:
    """A uniform sample of whole rows, whatever the batches. It stays empty if rows cannot be taken from a batch."""

    def __init__(self, start: int):
        """`start` is how many rows other ranks hold before these."""
        self._source, self._usable = stream(0, "rows", start), True
        self._reservoir: Reservoir[Batch] = Reservoir(Batch.take, [budgets.NOISE_ROWS])
        self.targets = 0
        """How many the pass has seen."""

    def add(self, batch: Batch, reading: FlatOutputs, targets: Tensor) -> None:
        rows = batch.inputs.rows or 0
        self._usable &= rows > 0 and reading.layout.shape[:1] == (rows,)
        if self._usable:
            self.targets += int((~targets.isnan()).sum())
            width = max(1, sum(tensor.numel() for tensor in batch.inputs.tensors) // rows)
            limits = self._reservoir.limits
            limits[0] = min(limits[0], max(_FEWEST_ROWS, budgets.NOISE_INPUTS // width))
            self._reservoir.add(batch, self._source.random(rows))

    def merge(self, ranks: Ranks) -> None:
        targets, usable = zip(*ranks.gather("the rows", (self.targets, self._usable)), strict=True)
        self.targets, self._usable = sum(targets), all(usable)
        self._reservoir.merge(ranks)

    @property
    def rows(self) -> int:
        """How many the pass has seen."""
        return self._reservoir.seen

    @property
    def batches(self) -> list[Batch]:
        return [part.units for part in self._reservoir.parts()] if self._usable else []


class Steps:
    """Squared residuals at each place in a row of the outputs, such as each step of a forecast.

    `sums` has their count, their sum and the sum of their squares: (3, *a row's shape). It is `None` unless all rows
    have one shape with several positions.
    """

    def __init__(self) -> None:
        self.sums: Tensor | None = None
        self._uniform = True

    def add(self, batch: Batch, reading: FlatOutputs, targets: Tensor) -> None:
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
