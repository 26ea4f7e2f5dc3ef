"""How much each training example counts in one bootstrap member. The weights sum to n.

Samples of a stream in bounded memory, which do not depend on how the stream is cut into batches.

Independent random streams from one seed, and a fence for code that draws from the global ones.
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

_GLOBALS = threading.RLock()  # two threads that overlapped would each restore the other's seed


def derive_seed(seed: int, *path: int | str) -> int:
    """A seed for the stream named by `path`, independent of every other."""
    keys = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in path]
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1, np.uint64)[0]) >> 1


def generator(seed: int, *path: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *path))


def numpy_stream(seed: int, name: str, start: int) -> np.random.Generator:
    """One whose first `start` uniform numbers have been drawn."""
    return np.random.Generator(np.random.PCG64(derive_seed(seed, name)).advance(start))


def global_rng_state() -> object:
    """Changes whenever Python's or NumPy's global generator is drawn from."""
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


@contextmanager
def seeded_globals(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that samplers, augmentation and initialisers use, and put them back afterwards."""
    devices = [] if device.type == "cpu" else [device]
    with _GLOBALS, torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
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


T = TypeVar("T")

_LOOSE_PARTS = 256  # that wait to be joined


@dataclass(frozen=True)
class Part(Generic[T]):
    """Some of the sampled units, such as positions or examples."""

    units: T
    keys: np.ndarray
    arrivals: np.ndarray
    """Their places in the stream."""
    sizes: np.ndarray
    """(units, limits)"""


class Reservoir(Generic[T]):
    """A uniform sample. Each unit has a random key, and it keeps those with the smallest, as many as fit."""

    def __init__(
        self,
        take: Callable[[T, np.ndarray], T],
        limits: Sequence[float],
        *,
        fewest: int = 0,
        join: Callable[[Sequence[T]], T] | None = None,
    ):
        """`take` copies some units out of a batch of them. Their sizes stay within `limits`, but for the `fewest`."""
        self._take, self._join, self._fewest = take, join, fewest
        self.limits = np.array(limits, dtype=float)
        self.seen = 0
        self._parts: list[Part[T]] = []
        self._loose: list[Part[T]] = []
        self._held, self._bar = np.zeros(len(limits)), np.inf  # no key in the sample reaches the bar

    def add(self, units: T, keys: np.ndarray, sizes: np.ndarray | None = None) -> None:
        """Without `sizes`, the one limit is on the number of units."""
        sizes = np.ones((len(keys), 1)) if sizes is None else sizes
        whole = Part(units, keys, self.seen + np.arange(len(keys)), sizes)
        self.seen += len(keys)
        if (self._held + sizes[keys < self._bar].sum(0) > 1.25 * self.limits).any():
            self._trim(whole)
        if len(chosen := np.flatnonzero(keys < self._bar)):
            self._loose.append(self._some(whole, chosen))
            self._held += sizes[chosen].sum(0)
        if self._join and len(self._loose) > _LOOSE_PARTS:
            loose, *rest = zip(*(vars(part).values() for part in self._loose), strict=True)
            self._parts, self._loose = [*self._parts, Part(self._join(loose), *map(np.concatenate, rest))], []

    def merge(self, ranks: Ranks) -> None:
        """Makes it a sample of all ranks' units. No more can be added."""
        if ranks.size > 1:
            own = self.parts(), self.seen, self.limits, self._bar
            parts, seen, limits, bars = zip(*ranks.gather("the sample", own), strict=True)
            shifted = zip(parts, itertools.accumulate(seen, initial=0), strict=False)
            self._parts = [replace(part, arrivals=part.arrivals + start) for own, start in shifted for part in own]
            self.seen, self.limits, self._bar = sum(seen), np.min(limits, 0), min(bars)

    def parts(self) -> list[Part[T]]:
        """The sample, in the stream's order."""
        self._trim()
        return self._parts

    def _trim(self, *coming: Part[T]) -> None:
        parts, self._parts, self._loose = deque([*self._parts, *self._loose]), [], []
        if not (every := [*parts, *coming]):
            return
        keys, sizes = (np.concatenate([getattr(part, name) for part in every]) for name in ("keys", "sizes"))
        order = np.argsort(keys, kind="stable")
        fitting = max(self._fewest, int((sizes[order].cumsum(0) <= self.limits).all(1).sum()))
        self._bar = min(self._bar, keys[order[fitting]]) if fitting < len(keys) else self._bar
        every.clear()  # so that each part is freed as soon as it has been cut
        while parts:
            part = parts.popleft()
            if len(kept := np.flatnonzero(part.keys < self._bar)):
                self._parts.append(part if len(kept) == len(part.keys) else self._some(part, kept))
        self._held = sum((part.sizes.sum(0) for part in self._parts), np.zeros(len(self.limits)))

    def _some(self, part: Part[T], chosen: np.ndarray) -> Part[T]:
        return Part(self._take(part.units, chosen), part.keys[chosen], part.arrivals[chosen], part.sizes[chosen])


class StridedSample:
    """Every k-th position of a stream, with k doubled whenever they would be too many."""

    def __init__(self, values: int, *, fewest: int = 1):
        self.parts: list[Tensor] = []
        self.seen = 0
        self._values, self._fewest, self._stride, self._held = values, fewest, 1, 0

    def choose(self, keep: Tensor) -> Tensor:
        """The indices of the positions to `add`, among those that this mask marks."""
        (kept,) = keep.nonzero(as_tuple=True)
        some, self.seen = kept[-self.seen % self._stride :: self._stride], self.seen + len(kept)
        return some

    def add(self, rows: Tensor) -> None:
        self.parts.append(rows)
        self._held += len(rows)
        while self._held > max(self._fewest, self._values // math.prod(rows.shape[1:])):
            self.parts, self._stride = [torch.cat(self.parts)[::2]], 2 * self._stride
            self._held = len(self.parts[0])


WEIGHT_SAMPLERS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "dirichlet": lambda source, n: n * source.dirichlet(np.ones(n)),
    "multinomial": lambda source, n: np.bincount(source.integers(n, size=n), minlength=n),
}


def example_weights(kind: str, n_examples: int, seed: int, member: int) -> Tensor:
    source = np.random.default_rng(derive_seed(seed, "weights", member))
    return torch.from_numpy(WEIGHT_SAMPLERS[kind](source, n_examples)).double()


def dataset_weights(kind: str, examples: Tensor, seed: int, member: int) -> Tensor:
    """The same by index in the dataset, given the mask of the `examples` that are used. The others get 0."""
    weights = example_weights(kind, int(examples.sum()), seed, member)
    return weights.new_zeros(len(examples)).masked_scatter_(examples.cpu(), weights)


derive = derive_seed  # RENAMED
stream = numpy_stream  # RENAMED
global_state = global_rng_state  # RENAMED
Thinned = StridedSample  # RENAMED
WEIGHTS = WEIGHT_SAMPLERS  # RENAMED
