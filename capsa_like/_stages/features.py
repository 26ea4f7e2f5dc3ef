"""Samples of a data set's rows, and the statistics that calibration and novelty take of their features (N, D).

No fit keeps a row. It keeps shrunk covariances, and centres that are each the mean of several close rows
(microaggregation).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._data.data import Data
from .._runtime import budgets
from .._runtime.randomness import Reservoir, numpy_stream

MIN_CLUSTER_SIZE = 5  # rows behind a centre
_MIN_SAMPLED_ROWS = 256  # however wide they are
_POWER_ITERATIONS = 4


class Rows:
    """The base of dataclasses whose tensors have the same rows on axis 0, so that they are indexed together."""

    def __getitem__(self, index: Tensor) -> Self:
        return map_rows(lambda tensor: tensor[index], self)


R = TypeVar("R", bound=Rows)


def map_rows(function: Callable[..., Tensor], *tables: Any) -> Any:
    """Apply `function` to the matching tensors of `Rows` of one class. A field that any of them lacks is `None`."""
    first = tables[0]
    if any(table is None for table in tables):
        return None
    if isinstance(first, Tensor):
        return function(*tables)
    if isinstance(first, list):
        return [map_rows(function, *items) for items in zip(*tables, strict=True)]
    if isinstance(first, Rows):
        return type(first)(**{name: map_rows(function, *(vars(t)[name] for t in tables)) for name in vars(first)})
    return first


def concatenate_rows(tables: Sequence[R]) -> R:
    return map_rows(lambda *tensors: torch.cat(tensors), *tables)


class Sample(Generic[R]):
    """A uniform sample of bounded size. For each batch, `choose` rows, compute only those, and `add` them.

    It is held on the CPU, where the many small steps of fitting a stage are quicker, and repeat exactly.
    """

    def __init__(self, data: Data, seed: int, max_values: int, max_rows: int = budgets.SAMPLED_ROWS):
        self._random, self._ranks = numpy_stream(seed, "stages", data.start), data.ranks
        self._reservoir: Reservoir[R] = Reservoir(
            _take_to_cpu, [max_values, max_rows], min_units=_MIN_SAMPLED_ROWS, join=concatenate_rows
        )

    def choose(self, n_rows: int, width: int) -> Tensor:
        """Return the indices of those among the next rows that enter the sample. Each counts as `width` values."""
        keys, sizes = self._random.random(n_rows), np.tile([float(width), 1], (n_rows, 1))
        chosen = self._reservoir.admit(keys, sizes)
        self._chosen = keys[chosen], sizes[chosen]
        return torch.from_numpy(chosen)

    def add(self, rows: R) -> None:
        """Add the rows that `choose` named last."""
        self._reservoir.add(rows, *self._chosen)

    def rows(self) -> R:
        """Return the sample of all ranks, in the data's order."""
        self._reservoir.merge(self._ranks)
        return concatenate_rows([part.units for part in self._reservoir.parts()])


def _take_to_cpu(rows: R, index: np.ndarray) -> R:
    return map_rows(lambda tensor: tensor[torch.from_numpy(index)].cpu(), rows)


def sketch_features(features: Tensor, max_width: int = budgets.MAX_FEATURES) -> Tensor:
    """Return at most `max_width` columns. Blocks of that width are added up, under pseudo-random signs."""
    if (width := features.shape[1]) <= max_width:
        return features
    index = torch.arange(width, device=features.device)
    signs = 1 - 2 * (index * index % 8191 * index % 8191 % 2)  # the parity of index³ modulo a prime
    return F.pad(features * signs, (0, -width % max_width)).unflatten(1, (-1, max_width)).sum(1)


def impute(x: Tensor) -> Tensor:
    """Replace each value that is not finite by the mean of its column."""
    finite = x.isfinite()
    return x.where(finite, x.where(finite, 0).sum(0) / finite.sum(0).clamp(min=1))


def first_with_each_id(ids: Tensor) -> Tensor:
    """Return the index of the first row with each id, by rising id."""
    inverse, order = ids.unique(return_inverse=True)[1], torch.arange(len(ids), device=ids.device)
    return order.new_full((int(inverse.max()) + 1,), len(ids)).scatter_reduce(0, inverse, order, "amin")


def cluster_centres(points: Tensor, n_rows: int) -> Tensor:
    """Return unit vectors along the means of clusters of points. They are some of `n_rows` that share `MAX_CENTRES`.

    The points must be distinct, since five copies of a row would have that row as their mean.
    """
    size = max(MIN_CLUSTER_SIZE, -(-n_rows // budgets.MAX_CENTRES))
    return F.normalize(torch.stack([points[cluster].mean(0) for cluster in bisect_into_clusters(points, size)]))


def bisect_into_clusters(points: Tensor, size: int) -> Iterator[Tensor]:
    """Yield the indices of clusters of `size` or more points. Each cut is across a cluster's principal direction."""
    waiting = [torch.arange(len(points), device=points.device)]
    while waiting:
        index = waiting.pop()
        if (n_clusters := len(index) // size) < 2:
            yield index
            continue
        centred = (members := points[index]) - members.mean(0)
        direction = centred[centred.norm(dim=1).argmax()]
        for _ in range(_POWER_ITERATIONS):
            direction = F.normalize((centred @ direction) @ centred, dim=0)
        order = index[(centred @ direction).argsort(stable=True)]
        waiting += order.tensor_split([n_clusters // 2 * len(index) // n_clusters])


def covariance(centred: Tensor) -> Tensor:
    """Return Σ = XᵀX / N, in float64."""
    parts = map(Tensor.double, centred.split(max(1, budgets.LARGE_CHUNK // centred.shape[1])))
    return sum((part.T @ part for part in parts), centred.new_zeros((), dtype=torch.float64)) / len(centred)


def ledoit_wolf(centred: Tensor, matrix: Tensor) -> float:
    """Return the shrinkage of Σ towards a multiple of I with the least expected error (Ledoit and Wolf, 2004)."""
    squared = matrix.square().sum()
    noise = (centred.norm(dim=1).double().pow(4).mean() - squared) / len(centred)
    return float((noise / (squared - matrix.trace().square() / len(matrix))).nan_to_num(1).clamp(0, 1))


def whitening(matrix: Tensor, shrinkage: float) -> Tensor:
    """Return W with W Wᵀ = ((1 − s) Σ + s · mean(diag Σ) I)⁻¹."""
    eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    level = float(matrix.trace()) / len(matrix) or 1.0
    root = torch.linalg.cholesky((1 - shrinkage) * matrix + shrinkage * level * eye)
    return torch.linalg.solve_triangular(root, eye, upper=False).T
