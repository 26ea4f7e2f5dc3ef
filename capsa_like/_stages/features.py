"""Rows that are not independent: near-copies, such as views of one image, and runs, such as windows of a series.

Cross-validation would take them for new rows, so every fold is made here, and keeps them together.

Shrunk covariances, and the maps that whiten them.

Microaggregation: rows are replaced by the means of small groups of close ones, so that none is kept.

A bounded, uniform sample of rows or positions, each with some tensors.

It is held on the CPU, where the many small steps of learning from it are quicker, and repeat exactly.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.stage import joined
from .._data.data import Data
from .._errors import DataError
from .._runtime import budgets
from .._runtime.randomness import Reservoir, generator, stream

Table = dict[str, Tensor]
"""Tensors of one length."""

FEWEST_HELD_OUT = 20
FOLDS = 5
_FEWEST_KEPT = 256


class Sample:
    def __init__(self, data: Data, seed: int, values: int, most: int = budgets.SAMPLED_ROWS):
        """It holds up to `values`, in at `most` so many units."""
        self._source, self._ranks = stream(seed, "stages", data.start), data.ranks
        self._reservoir: Reservoir = Reservoir(_take, [values, most], fewest=_FEWEST_KEPT, join=joined)

    def add(self, count: int, width: int, units: Callable[[Tensor], Table]) -> None:
        """`units` makes those of the `count` that are wanted, from their indices. Each has `width` values."""
        self._reservoir.add(units, self._source.random(count), np.tile([float(width), 1], (count, 1)))

    def table(self) -> Table:
        """Of all ranks. It is empty if nothing was added."""
        self._reservoir.merge(self._ranks)
        return joined([part.units for part in self._reservoir.parts()] or [{}])


def _take(units: Table | Callable[[Tensor], Table], chosen: np.ndarray) -> Table:
    if not callable(units):
        return some(units, torch.from_numpy(chosen))
    return {name: tensor.cpu() for name, tensor in units(torch.from_numpy(chosen)).items()}


def some(table: Table, index: Tensor) -> Table:
    return {name: tensor[index] for name, tensor in table.items()}


def require_rows(who: str, ids: Tensor | None, data: Data, *, positions: bool = False) -> None:
    """With `positions`, a row may count several times."""
    count, distinct = (0, 0) if ids is None else (len(ids), len(ids.unique()))
    if count < FEWEST_HELD_OUT or distinct < (FOLDS if positions else 2 * FOLDS):
        raise DataError(
            f"{who} needs at least {FEWEST_HELD_OUT} {'labelled predictions' if positions else 'rows'} in the "
            f"{data.name}, from {FOLDS if positions else 2 * FOLDS} or more different rows, and does well from a few "
            f"hundred. There are {count}, from {distinct}. Pass more rows as validation, or use LaplaceWrapper alone."
        )


def narrowed(features: Tensor, most: int = budgets.FEATURES) -> Tensor:
    """At most so many columns. Blocks of that width are added, under signs that look random."""
    if (width := features.shape[1]) <= most:
        return features
    index = torch.arange(width, device=features.device)
    signs = 1 - 2 * (index * index % 8191 * index % 8191 % 2)
    return F.pad(features * signs, (0, -width % most)).unflatten(1, (-1, most)).sum(1)


SMALLEST_GROUP = 5
_POWER_STEPS = 4


def first_of_each(ids: Tensor) -> Tensor:
    """The index of the first row with each id, by rising id. Five copies of a row would have that row as their mean."""
    inverse, order = ids.unique(return_inverse=True)[1], torch.arange(len(ids), device=ids.device)
    return order.new_full((int(inverse.max()) + 1,), len(ids)).scatter_reduce(0, inverse, order, "amin")


def group_size(rows: int) -> int:
    return max(SMALLEST_GROUP, -(-rows // budgets.CENTRES))


def centres(points: Tensor, size: int) -> Tensor:
    """Unit vectors along the means of groups of `size` or more close points."""
    return F.normalize(torch.stack([points[group].mean(0) for group in bisected(points, size)]))


def bisected(points: Tensor, size: int) -> Iterator[Tensor]:
    """The indices of groups of `size` or more close points. Each cut is across a group's main direction."""
    waiting = [torch.arange(len(points), device=points.device)]
    while waiting:
        index = waiting.pop()
        if (groups := len(index) // size) < 2:
            yield index
            continue
        centred = (members := points[index]) - members.mean(0)
        direction = centred[centred.norm(dim=1).argmax()]
        for _ in range(_POWER_STEPS):
            direction = F.normalize((centred @ direction) @ centred, dim=0)
        order = index[(centred @ direction).argsort(stable=True)]
        waiting += order.tensor_split([groups // 2 * len(index) // groups])


def covariance(centred: Tensor) -> Tensor:
    """In float64."""
    parts = map(Tensor.double, centred.split(max(1, budgets.LARGE_CHUNK // centred.shape[1])))
    return sum((part.T @ part for part in parts), centred.new_zeros((), dtype=torch.float64)) / len(centred)


def ledoit_wolf(centred: Tensor, matrix: Tensor) -> float:
    """The shrinkage towards a multiple of I with the least expected error (Ledoit and Wolf, 2004)."""
    squared = matrix.square().sum()
    noise = (centred.norm(dim=1).double().pow(4).mean() - squared) / len(centred)
    return float((noise / (squared - matrix.trace().square() / len(matrix))).nan_to_num(1).clamp(0, 1))


def whitening(matrix: Tensor, shrinkage: float) -> Tensor:
    """W with W Wᵀ = ((1 − s) Σ + s · mean(diag Σ) I)⁻¹."""
    eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    level = float(matrix.trace()) / len(matrix) or 1.0
    root = torch.linalg.cholesky((1 - shrinkage) * matrix + shrinkage * level * eye)
    return torch.linalg.solve_triangular(root, eye, upper=False).T


_MOST_COPIES = 32
_LEAST_JUMP, _LARGE_JUMP = 1.5, 4.0  # from the distance of a row's furthest near-copy to that of the next row
_UNLIKELY = 12.0  # minus the log of the chance that independent rows make a jump
_LEAST_GAP = 0.15  # of the median distance. Chance makes large jumps among the close rows of few dimensions
_BY_CHANCE = 0.15  # the share of independent rows that may pass for near-copies, in few dimensions
_COLUMNS = 256
_BLOCK = 2048  # rows that are compared with each other, up to twice this many
_RUNS = 10


def with_near_copies_joined(rows: Table, classes: Tensor | None = None) -> Table:
    """The table with one id for each row and its near-copies, going by its "features".

    A row's near-copies are the few neighbours that come before a large jump in distance. They are joined only if each
    of them finds the same set, so that clusters never chain. Views that differ in brightness or loudness are close only
    in direction, so a classifier's features are also tried at length 1.
    """
    ids = rows["ids"].unique(return_inverse=True)[1]
    first = first_of_each(ids)
    points = narrowed(rows["features"][first], _COLUMNS)
    leaders = torch.arange(len(first), device=ids.device)
    for block in bisected(points, _BLOCK):
        found = [_leaders(points[block])]
        if classes is not None and points.shape[1] > 3:
            found.append(_leaders(F.normalize(points[block], dim=1)))
        leaders[block] = block[min(found, key=lambda each: len(each.unique()))]
    if classes is not None and len(leaders.unique()) < 2 * len(classes.unique()):
        return rows  # the clusters are the classes, as where training has collapsed the features
    return rows | {"ids": leaders[ids]}


def without_near_copies(rows: Table, classes: Tensor | None = None) -> Table:
    """The table with the first of each set of near-copies. Exact repeats stay, as their targets may differ."""
    groups = with_near_copies_joined(rows, classes)["ids"].unique(return_inverse=True)[1]
    kept = rows["ids"] == rows["ids"][first_of_each(groups)][groups]
    if kept.double().mean() > 1 - _BY_CHANCE:
        return rows
    if (count := int(groups.max()) + 1) < FOLDS:
        raise DataError(
            f"The validation rows are near-copies of only {count} different ones, and calibration needs {FOLDS}. Pass "
            "rows of more subjects."
        )
    return some(rows, kept)


def _leaders(points: Tensor) -> Tensor:
    """The index of the first of each point's near-copies, which is its own if it has none."""
    index = torch.arange(len(points), device=points.device)
    if len(points) < 3:
        return index
    centred = points.double() - points.double().mean(0)
    distances = torch.cdist(centred, centred)
    nearest, neighbours = distances.topk(min(_MOST_COPIES + 1, (len(points) + 1) // 2), largest=False)
    gap = _LEAST_GAP * distances[:: 1 + len(points) // 64].median()
    ranks = torch.arange(nearest.shape[1], device=points.device)
    # For independent rows in d dimensions, k·log(r[k+1] / r[k]) is exponential with mean 1/d (Levina and Bickel, 2004).
    ratios = (nearest[:, 1:] / nearest[:, :-1]).nan_to_num(1)
    inverse_dimension = (ranks[:-1] * ratios.log()).median() / math.log(2)
    unlikely = (ratios > _LEAST_JUMP) & (ranks[:-1] * ratios.log() > _UNLIKELY * inverse_dimension)
    jumps = (unlikely & (inverse_dimension > 0)) | ((ratios > _LARGE_JUMP) & (nearest[:, 1:] > gap))
    sizes = (jumps * ranks[1:]).amax(1, keepdim=True).clamp(min=1)
    members = neighbours.where(ranks < sizes, index[:, None])
    leaders = members.amin(1)
    return leaders.where((leaders[members] == leaders[:, None]).all(1), index)


def folds(ids: Tensor, classes: Tensor | None = None) -> list[Tensor]:
    """Masks of the folds. Rows with one id stay together, and each fold is a run of rows in their given order.

    The runs are cut within each class, so that data which is sorted by class is safe. A class's share of a fold varies
    as by chance: equal shares would tell the other folds its class mix.
    """
    numbers = _runs(ids, classes, FOLDS)
    return [numbers == fold for fold in range(FOLDS)]


def _runs(ids: Tensor, classes: Tensor | None, count: int) -> Tensor:
    """The number of each row's run, out of `count` that have equally many ids."""
    ids = ids.unique(return_inverse=True)[1]
    first = first_of_each(ids)
    strata = torch.zeros_like(first) if classes is None else classes[first]
    order = (strata * len(ids) + first).argsort()
    dealt = torch.randperm(len(first), generator=generator(0, "folds"), device="cpu").to(ids.device) % count
    rising = (strata[order] * count + dealt).sort().values % count
    return rising[order.argsort()][ids]


def design_effect(values: Tensor, ids: Tensor, classes: Tensor | None = None) -> float:
    """How many rows are worth one independent row, for the mean of these values (Kish, 1965).

    It is the variance of their sums over ids, or over runs of neighbours, against what independent rows would give.
    """
    strata = torch.zeros_like(ids) if classes is None else classes.unique(return_inverse=True)[1]
    within_classes = values - (_sums(values, strata) / strata.bincount())[strata]  # or sorted classes would be runs
    pairs = (values - values.mean(), ids.unique(return_inverse=True)[1]), (within_classes, _runs(ids, classes, _RUNS))
    ratios = [_sums(centred, clusters).square().sum() / centred.square().sum() for centred, clusters in pairs]
    return float(torch.stack(ratios).nan_to_num(1).max().clamp(min=1))


def _sums(values: Tensor, groups: Tensor) -> Tensor:
    return values.new_zeros(int(groups.max()) + 1).index_add_(0, groups, values)
