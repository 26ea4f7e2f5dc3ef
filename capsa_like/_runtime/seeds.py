"""Independent random streams from one seed, and a fence for code that draws from the global ones."""

import random
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_GLOBALS = threading.RLock()  # two threads that overlapped would each restore the other's seed


def derive(seed: int, *path: int | str) -> int:
    """A seed for the stream named by `path`, independent of every other."""
    keys = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in path]
    return int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1, np.uint64)[0]) >> 1


def generator(seed: int, *path: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(derive(seed, *path))


def stream(seed: int, name: str, start: int) -> np.random.Generator:
    """One whose first `start` uniform numbers have been drawn."""
    return np.random.Generator(np.random.PCG64(derive(seed, name)).advance(start))


def global_state() -> object:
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
