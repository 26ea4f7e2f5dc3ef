"""How much each training example counts in one bootstrap member. The weights sum to n."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._seeds import derive

WEIGHTS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "dirichlet": lambda source, n: n * source.dirichlet(np.ones(n)),
    "multinomial": lambda source, n: np.bincount(source.integers(n, size=n), minlength=n),
}


def example_weights(kind: str, n_examples: int, seed: int, member: int) -> Tensor:
    source = np.random.default_rng(derive(seed, "weights", member))
    return torch.from_numpy(WEIGHTS[kind](source, n_examples)).double()
