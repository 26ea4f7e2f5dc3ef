"""A uniform sample of a stream of positions, in bounded memory."""

import numpy as np
import torch

from ._linearised import Linearised, join
from ._ranks import Ranks
from ._seeds import stream

_VALUES = 2**23
_FEWEST = 512
_FEWEST_VALUES = 2**24  # what those fewest may hold, down to a quarter of them


class Reservoir:
    """Gives each position a random key and keeps the smallest, so the sample does not depend on batch sizes."""

    def __init__(self, seed: int, start: int = 0):
        """`start` is how many positions other ranks hold before these."""
        self._source = stream(seed, "reservoir", start)
        self._slots: Linearised | None = None
        self._keys = np.zeros(0)  # of the slots in use
        self._arrivals = np.zeros(0, np.int64)  # their places in the stream
        self._waiting: list[tuple[Linearised, np.ndarray, np.ndarray]] = []
        self.seen = self._n_waiting = 0
        self._bar = 1.0  # no key in the sample is above this

    def add(self, rows: Linearised) -> None:
        keys, capacity = self._source.random(len(rows)), _capacity(rows)
        chosen = np.flatnonzero(keys < self._bar)
        chosen = chosen[np.argsort(keys[chosen])[:capacity]]
        if len(chosen):
            self._waiting.append((rows[torch.from_numpy(chosen)], keys[chosen], self.seen + chosen))
        self.seen += len(rows)
        self._n_waiting += len(chosen)
        if self._n_waiting > capacity // 16 or len(self._waiting) > 256:
            self._admit()

    def merge(self, ranks: Ranks) -> None:
        """Makes it a sample of all ranks' positions. No more can be added."""
        if ranks.size == 1:
            return
        self._admit()
        seen, own = ranks.gather("the sample's size", self.seen), []
        if self._slots is not None:
            own = [
                (
                    self._slots[torch.arange(len(self._keys), device="cpu")],
                    self._keys,
                    self._arrivals + sum(seen[: ranks.rank]),
                )
            ]
        parts, keys, arrivals = zip(*ranks.joined("the sample", own), strict=True)
        rows, self.seen = join(parts), sum(seen)
        kept = np.argsort(np.concatenate(keys), kind="stable")[: _capacity(rows)]
        self._slots, self._arrivals = rows[torch.from_numpy(kept)], np.concatenate(arrivals)[kept]

    def rows(self) -> Linearised:
        """The sample, in the stream's order."""
        self._admit()
        assert self._slots is not None
        return self._slots[torch.from_numpy(np.argsort(self._arrivals))]

    def _admit(self) -> None:
        """Write the waiting positions over those with larger keys."""
        if not self._waiting:
            return
        parts, new_keys, new_arrivals = zip(*self._waiting, strict=True)
        self._waiting, self._n_waiting = [], 0
        new, held = join(parts), len(self._keys)
        if self._slots is None:
            self._slots = new.map(lambda field: field.new_empty(_capacity(new), *field.shape[1:]))
        if self._slots.tail.ndim != new.tail.ndim:
            self._slots, new = self._slots.with_dense_tail(), new.with_dense_tail()
        keys, arrivals = np.concatenate([self._keys, *new_keys]), np.concatenate([self._arrivals, *new_arrivals])
        size = min(len(keys), len(self._slots))
        if len(keys) > size:
            self._bar = float(np.partition(keys, size - 1)[size - 1])
        entering = held + np.flatnonzero(keys[held:] <= self._bar)
        free = np.concatenate([np.flatnonzero(keys[:held] > self._bar), np.arange(held, size)])
        keys[free], arrivals[free] = keys[entering], arrivals[entering]
        self._keys, self._arrivals = keys[:size], arrivals[:size]
        for slots, field in zip(vars(self._slots).values(), vars(new).values(), strict=True):
            if slots is not None:
                slots[torch.from_numpy(free)] = field[torch.from_numpy(entering - held)]


def _capacity(rows: Linearised) -> int:
    return max(min(_FEWEST, _FEWEST_VALUES // rows.width), _FEWEST // 4, _VALUES // rows.width)
