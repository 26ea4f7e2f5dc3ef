"""How much each training example counts in one bootstrap member. The weights sum to n."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._runtime.seeds import derive

WEIGHTS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "dirichlet": lambda source, n: n * source.dirichlet(np.ones(n)),
    "multinomial": lambda source, n: np.bincount(source.integers(n, size=n), minlength=n),
}


def example_weights(kind: str, n_examples: int, seed: int, member: int) -> Tensor:
    source = np.random.default_rng(derive(seed, "weights", member))
    return torch.from_numpy(WEIGHTS[kind](source, n_examples)).double()


def dataset_weights(kind: str, examples: Tensor, seed: int, member: int) -> Tensor:
    """The same by index in the dataset, given the mask of the `examples` that are used. The others get 0."""
    weights = example_weights(kind, int(examples.sum()), seed, member)
    return weights.new_zeros(len(examples)).masked_scatter_(examples.cpu(), weights)
