"""Rows that are not independent: near-copies, such as views of one image, and runs, such as windows of a series.

Cross-validation would take them for new rows, so every fold is made here, and keeps them together.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._errors import DataError
from .._runtime.seeds import generator
from .centres import bisected, first_of_each
from .sample import FOLDS, Table, narrowed, some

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
