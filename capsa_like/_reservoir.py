"""A uniform sample of a stream of positions, in bounded memory."""

import numpy as np
import torch

from ._linearised import Linearised, join
from ._seeds import derive

_VALUES = 2**23
_FEWEST = 512


class Reservoir:
    """Gives each position a random key and keeps the smallest, so the sample does not depend on batch sizes."""

    def __init__(self, seed: int):
        self._source = np.random.default_rng(derive(seed, "reservoir"))
        self._parts: list[Linearised] = []
        self._keys: list[np.ndarray] = []
        self._held = 0

    def add(self, rows: Linearised) -> None:
        self._parts.append(rows)
        self._keys.append(self._source.random(len(rows)))
        self._held += len(rows)
        if self._held > 2 * _capacity(rows):
            self.rows()

    def rows(self) -> Linearised:
        rows, keys = join(self._parts), np.concatenate(self._keys)
        kept = np.sort(np.argsort(keys)[: _capacity(rows)])
        self._parts, self._keys, self._held = [rows[torch.from_numpy(kept)]], [keys[kept]], len(kept)
        return self._parts[0]


def _capacity(rows: Linearised) -> int:
    return max(_FEWEST, _VALUES // rows.width)
