"""An index from rows to their entries, so that a group's entries are found without a pass over all of them."""

import torch
from torch import Tensor

from .nonconformity import Entries


class EntriesByRow:
    def __init__(self, entries: Entries, n_rows: int):
        self.entries, self.order = entries, entries.rows.argsort(stable=True)
        self.counts = entries.rows.bincount(minlength=n_rows)
        self.starts = self.counts.cumsum(0) - self.counts

    def select(self, rows: Tensor) -> tuple[Entries, Tensor]:
        """The entries of these ascending rows, which are renumbered from 0, and their indices among all entries."""
        counts = self.counts[rows]
        shifts = (self.starts[rows] - (counts.cumsum(0) - counts)).repeat_interleave(counts)
        index = self.order[shifts + torch.arange(len(shifts), device="cpu")].sort().values
        entries = self.entries.some(index)
        return entries._replace(rows=torch.searchsorted(rows, entries.rows)), index
