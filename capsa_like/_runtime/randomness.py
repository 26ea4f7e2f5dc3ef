"""Independent random streams from one seed, the bootstrap's weights, and samples of a stream in bounded memory.

The samples do not depend on how the stream is cut into batches.
"""

import itertools
import math
import random
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from .ranks import Ranks

_GLOBAL_RNG_LOCK = threading.RLock()  # two threads that overlapped would each restore the other's seed
_MAX_PENDING_PARTS = 16  # past which a reservoir joins them: many small, long-lived tensors fragment the heap

T = TypeVar("T")

WEIGHT_SAMPLERS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "dirichlet": lambda rng, n: n * rng.dirichlet(np.ones(n)),
    "multinomial": lambda rng, n: np.bincount(rng.integers(n, size=n), minlength=n),
}


def derive_seed(seed: int, *path: int | str) -> int:
    """Return a seed for the stream named by `path`, which is independent of every other stream."""
    keys = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in path]
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1, np.uint64)[0]) >> 1


def generator(seed: int, *path: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *path))


def numpy_stream(seed: int, name: str, start: int) -> np.random.Generator:
    """Return the named NumPy stream, advanced past its first `start` uniform numbers."""
    return np.random.Generator(np.random.PCG64(derive_seed(seed, name)).advance(start))


def global_rng_state() -> object:
    """Return a value that changes whenever Python's or NumPy's global generator is drawn from."""
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


@contextmanager
def seeded_globals(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that samplers, augmentation and initialisers use, and put them back afterwards."""
    devices = [] if device.type == "cpu" else [device]
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if devices:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def example_weights(kind: str, n_examples: int, seed: int, member: int) -> Tensor:
    """Draw the weight of each example in one bootstrap member, (n,), summing to n: Algorithm 1 of Jain and Bates."""
    rng = np.random.default_rng(derive_seed(seed, "weights", member))
    return torch.from_numpy(WEIGHT_SAMPLERS[kind](rng, n_examples)).double()


def dataset_weights(kind: str, examples: Tensor, seed: int, member: int) -> Tensor:
    """Return `example_weights` by index in the dataset. Rows outside the mask `examples` get 0."""
    weights = example_weights(kind, int(examples.sum()), seed, member)
    return weights.new_zeros(len(examples)).masked_scatter_(examples.cpu(), weights)


@dataclass(frozen=True)
class Part(Generic[T]):
    """A batch of the units in a `Reservoir`, such as positions or examples."""

    units: T
    keys: np.ndarray
    arrivals: np.ndarray  # their indices in the stream
    sizes: np.ndarray  # (units, limits)


class Reservoir(Generic[T]):
    """A uniform sample of a stream. Each unit has a random key, and the smallest keys stay, as many as fit `limits`.

    `take(units, indices)` copies units out of a batch, and `join` concatenates batches. `min_units` stay even if they
    exceed the limits.
    """

    def __init__(
        self,
        take: Callable[[T, np.ndarray], T],
        limits: Sequence[float],
        *,
        min_units: int = 0,
        join: Callable[[Sequence[T]], T] | None = None,
    ):
        self._take, self._join, self._min_units = take, join, min_units
        self.limits = np.array(limits, dtype=float)
        self.seen = 0
        self._parts: list[Part[T]] = []
        self._pending: list[Part[T]] = []  # added since the last join or trim
        self._total_size = np.zeros(len(limits))
        self._threshold = np.inf  # every key in the sample is below it

    def add(self, units: T, keys: np.ndarray, sizes: np.ndarray | None = None) -> None:
        """Offer a batch of units. Without `sizes` (units, limits), the one limit is on the number of units."""
        sizes = np.ones((len(keys), 1)) if sizes is None else sizes
        batch = Part(units, keys, self.seen + np.arange(len(keys)), sizes)
        self.seen += len(keys)
        if len(chosen := self.admit(keys, sizes)):
            self._pending.append(self._select(batch, chosen))
            self._total_size += sizes[chosen].sum(0)
        if self._join and len(self._pending) > _MAX_PENDING_PARTS:
            batches, *arrays = zip(*(vars(part).values() for part in self._pending), strict=True)
            self._parts = [*self._parts, Part(self._join(batches), *map(np.concatenate, arrays))]
            self._pending = []

    def admit(self, keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Make room for units with these keys and sizes, and return the indices of those that `add` would take."""
        if (self._total_size + sizes[keys < self._threshold].sum(0) > 1.25 * self.limits).any():
            self._trim([keys], [sizes])
        return np.flatnonzero(keys < self._threshold)

    def merge(self, ranks: Ranks) -> None:
        """Become a sample of the units of all ranks. No more can be added afterwards."""
        if ranks.size == 1:
            return
        local = self.parts(), self.seen, self.limits, self._threshold
        samples, seen, limits, thresholds = zip(*ranks.gather("the sample", local), strict=True)
        offsets = zip(samples, itertools.accumulate(seen, initial=0), strict=False)
        self._parts = [replace(part, arrivals=part.arrivals + start) for sample, start in offsets for part in sample]
        self.seen, self.limits, self._threshold = sum(seen), np.min(limits, 0), min(thresholds)

    def parts(self) -> list[Part[T]]:
        """Return the sample, in the stream's order."""
        self._trim()
        return self._parts

    def _trim(self, new_keys: Sequence[np.ndarray] = (), new_sizes: Sequence[np.ndarray] = ()) -> None:
        """Lower the threshold until the sample fits along with any new units, and drop the keys that reach it."""
        parts = deque([*self._parts, *self._pending])
        self._parts, self._pending = [], []
        if not parts and not new_keys:
            return
        keys = np.concatenate([*(part.keys for part in parts), *new_keys])
        sizes = np.concatenate([*(part.sizes for part in parts), *new_sizes])
        order = np.argsort(keys, kind="stable")
        n_fitting = max(self._min_units, int((sizes[order].cumsum(0) <= self.limits).all(1).sum()))
        if n_fitting < len(keys):
            self._threshold = min(self._threshold, keys[order[n_fitting]])
        while parts:
            part = parts.popleft()  # so that each is freed as soon as it has been cut
            if len(chosen := np.flatnonzero(part.keys < self._threshold)):
                self._parts.append(part if len(chosen) == len(part.keys) else self._select(part, chosen))
        self._total_size = sum((part.sizes.sum(0) for part in self._parts), np.zeros(len(self.limits)))

    def _select(self, part: Part[T], chosen: np.ndarray) -> Part[T]:
        return Part(self._take(part.units, chosen), part.keys[chosen], part.arrivals[chosen], part.sizes[chosen])


class StridedSample:
    """Every k-th position of a stream. k doubles whenever they exceed both `values` elements and `min_rows`."""

    def __init__(self, values: int, *, min_rows: int = 1):
        self._max_values, self._min_rows = values, min_rows
        self.parts: list[Tensor] = []
        self.seen = 0
        self._stride = 1
        self._n_rows = 0

    def choose(self, keep: Tensor) -> Tensor:
        """Advance the stream by the positions that the mask `keep` marks. Return the indices of those to `add`."""
        (marked,) = keep.nonzero(as_tuple=True)
        chosen = marked[-self.seen % self._stride :: self._stride]
        self.seen += len(marked)
        return chosen

    def add(self, rows: Tensor) -> None:
        self.parts.append(rows)
        self._n_rows += len(rows)
        while self._n_rows > max(self._min_rows, self._max_values // math.prod(rows.shape[1:])):
            self.parts = [torch.cat(self.parts)[::2]]
            self._stride *= 2
            self._n_rows = len(self.parts[0])
