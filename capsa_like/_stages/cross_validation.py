"""Cross-validation on rows that may not be independent, and the choice of a calibration by it.

Near-copies, such as views of one image, and runs, such as windows of a series, would pass for new rows. So near-copies
get one id, a fold is a run of ids, and a gain in NLL is discounted by Kish's design effect. A row's id starts as a hash
of its inputs. A candidate's margins are by how much it must beat the simpler ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._data.data import Data
from .._errors import DataError
from .._model.task import Task
from .._runtime.randomness import generator
from .._runtime.state import map_tensors, stored
from .features import bisect_into_clusters, first_with_each_id, sketch_features

MIN_HELD_OUT = 20
_N_FOLDS = 5
_N_RUNS = 10  # of neighbouring rows, whose sums give the design effect

# Near-copies.
_MAX_COPIES = 32
_MIN_JUMP, _LARGE_JUMP = 1.5, 4.0  # from the distance of a row's furthest near-copy to that of the next row
_UNLIKELY_NATS = 12.0  # minus the log of the chance that independent rows make a jump
_MIN_GAP = 0.15  # of the median distance. Chance makes large jumps among the close rows of few dimensions
_COPIES_BY_CHANCE = 0.15  # the share of independent rows that may pass for near-copies, in few dimensions
_COMPARED_FEATURES = 256
_COMPARED_ROWS = 2048  # that are compared with each other, up to twice this many


class Candidate(NamedTuple):
    """A fitted calibration that may be chosen."""

    correction: Any
    """A `LogitCorrection` or a `NoiseScaling`, or `None` for no calibration."""
    losses: Tensor
    """The cross-validated NLL at each position."""
    margin_nats: float = 0.0
    """By how much it has to lower the NLL of all positions together, if they are independent."""
    margin_errors: float = 0.0
    """By how many standard errors it has to win, besides."""
    optimism: float = 1.0
    """How many times larger its errors are on new rows than on those that it was fitted on."""
    scaled_sample: Any = None
    """A classifier's `LogitSample` with the `Scaling` that this candidate applies to it."""


@stored("calibration")
@dataclass(frozen=True)
class CalibrationState:
    """The chosen calibration, and how every candidate did."""

    method: str
    correction: Any
    """The chosen candidate's."""
    nll: dict[str, float]
    """The mean cross-validated NLL of each method that was tried."""
    n_positions: int
    optimism: float
    held_out: bool
    """Whether it was fitted on held-out rows, as against training rows."""
    source_shares: Tensor | None = None
    """The classes' shares that the calibrated probabilities stand for, if each row has one class."""
    target_shares: Tensor | None = None
    """The shares that `adapt` has moved them to."""


def minimise(objective: Callable[[Tensor], Tensor], start: Tensor, tolerance: float = 1e-9) -> Tensor:
    """Return the parameters that minimise `objective`, by L-BFGS from `start`."""
    parameters = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([parameters], max_iter=60, tolerance_change=tolerance, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimiser.zero_grad()
        value = objective(parameters)
        value.backward()
        return value.detach()

    optimiser.step(closure)
    return parameters.detach()


def best_candidate(candidates: dict[str, Candidate], ids: Tensor, classes: Tensor | None = None) -> str:
    """Return the winner's name. From the simplest on, each candidate has to beat the best before it by its margins."""
    best = "none"
    for name, candidate in candidates.items():
        gains = candidates[best].losses - candidate.losses
        effect = design_effect(gains, ids, classes)
        error = float(gains.std()) * (effect * len(gains)) ** 0.5
        if gains.sum() > candidate.margin_nats * effect + candidate.margin_errors * error:
            best = name
    return best


def calibration_state(
    candidates: dict[str, Candidate], method: str, dtype: torch.dtype, *, held_out: bool
) -> CalibrationState | None:
    """Return the state that applies `method`. On training rows, "none" leaves calibration out."""
    if method == "none" and not held_out:
        return None
    chosen = candidates[method]
    correction = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, chosen.correction)
    nll = {name: float(candidate.losses.mean()) for name, candidate in candidates.items()}
    return CalibrationState(method, correction, nll, len(chosen.losses), chosen.optimism, held_out)


def require_enough_rows(wrapper: str, ids: Tensor, data: Data, task: Task, *, by_position: bool = False) -> None:
    """Refuse too small a sample. With `by_position`, a row counts once for each of its labelled positions."""
    n_distinct, needed = len(ids.unique()), _N_FOLDS if by_position else 2 * _N_FOLDS
    if len(ids) < MIN_HELD_OUT or n_distinct < needed:
        alternative = "" if task.likelihood.is_embedding else ", or use LaplaceWrapper alone"
        raise DataError(
            f"{wrapper} needs at least {MIN_HELD_OUT} {'labelled predictions' if by_position else 'rows'} in the "
            f"{data.name}, from {needed} or more different rows, and does well from a few hundred. There are "
            f"{len(ids)}, from {n_distinct}. Pass more rows{alternative}."
        )


def make_folds(ids: Tensor, classes: Tensor | None = None) -> list[Tensor]:
    """Return a mask for each fold. Rows with one id stay together, and a fold is a run of rows in their given order.

    The runs are cut within each class, so that data which is sorted by class is safe. A class's share of a fold varies
    as by chance: equal shares would tell the other folds its class mix.
    """
    runs = _cut_into_runs(ids, classes, _N_FOLDS)
    return [runs == fold for fold in range(_N_FOLDS)]


def _cut_into_runs(ids: Tensor, classes: Tensor | None, n_runs: int) -> Tensor:
    """Return the number of each row's run. All runs have equally many ids."""
    ids = ids.unique(return_inverse=True)[1]
    first = first_with_each_id(ids)
    strata = torch.zeros_like(first) if classes is None else classes[first]
    order = (strata * len(ids) + first).argsort()
    # Deal the ids out at random, and then sort the deal within each class, which makes each run consecutive.
    dealt = torch.randperm(len(first), generator=generator(0, "folds"), device="cpu").to(ids.device) % n_runs
    rising = (strata[order] * n_runs + dealt).sort().values % n_runs
    return rising[order.argsort()][ids]


def design_effect(values: Tensor, ids: Tensor, classes: Tensor | None = None) -> float:
    """Return how many rows are worth one independent row, for the mean of these values (Kish, 1965).

    It is the variance of their sums over ids, or over runs of neighbours, against what independent rows would give.
    """

    def inflation(centred: Tensor, groups: Tensor) -> Tensor:
        return groups.bincount(centred).square().sum() / centred.square().sum()

    strata = torch.zeros_like(ids) if classes is None else classes.unique(return_inverse=True)[1]
    within_classes = values - (strata.bincount(values) / strata.bincount())[strata]  # or classes would be runs
    by_id = inflation(values - values.mean(), ids.unique(return_inverse=True)[1])
    by_run = inflation(within_classes, _cut_into_runs(ids, classes, _N_RUNS))
    return float(torch.stack([by_id, by_run]).nan_to_num(1).max().clamp(min=1))


def near_copy_ids(features: Tensor, ids: Tensor, classes: Tensor | None = None) -> Tensor:
    """Return new ids, with one for each row and its near-copies.

    A row's near-copies are the few neighbours that come before a large jump in distance. They are joined only if each
    of them finds the same set, so that clusters never chain. Views that differ in brightness or loudness are close only
    in direction, so a classifier's features are also tried at length 1.
    """
    first = first_with_each_id(ids)
    points = sketch_features(features[first], _COMPARED_FEATURES)
    leaders = torch.arange(len(first), device=ids.device)
    for block in bisect_into_clusters(points, _COMPARED_ROWS):
        groupings = [_first_near_copies(points[block])]
        if classes is not None and points.shape[1] > 3:
            groupings.append(_first_near_copies(F.normalize(points[block], dim=1)))
        leaders[block] = block[min(groupings, key=lambda grouping: len(grouping.unique()))]
    if classes is not None and len(leaders.unique()) < 2 * len(classes.unique()):
        return ids  # the clusters are the classes, as where training has collapsed the features
    return leaders[ids.unique(return_inverse=True)[1]]


def distinct_rows(features: Tensor, ids: Tensor, classes: Tensor | None = None) -> Tensor:
    """Return a mask of the first row in each set of near-copies. Exact repeats stay, as their targets may differ."""
    groups = near_copy_ids(features, ids, classes).unique(return_inverse=True)[1]
    is_first = ids == ids[first_with_each_id(groups)][groups]
    if is_first.double().mean() > 1 - _COPIES_BY_CHANCE:
        return torch.ones_like(is_first)
    if (count := int(groups.max()) + 1) < _N_FOLDS:
        raise DataError(
            f"The validation rows are near-copies of only {count} different ones, and calibration needs {_N_FOLDS}. "
            "Pass rows of more subjects."
        )
    return is_first


def _first_near_copies(points: Tensor) -> Tensor:
    """Return the index of the first of each point's near-copies, which is its own index if it has none."""
    index = torch.arange(len(points), device=points.device)
    if len(points) < 3:
        return index
    centred = points.double() - points.double().mean(0)
    distances = torch.cdist(centred, centred)
    nearest, neighbours = distances.topk(min(_MAX_COPIES + 1, (len(points) + 1) // 2), largest=False)
    gap = _MIN_GAP * distances[:: 1 + len(points) // 64].median()
    ranks = torch.arange(nearest.shape[1], device=points.device)
    # For independent rows in d dimensions, k·log(r[k+1] / r[k]) is exponential with mean 1/d (Levina and Bickel, 2004).
    ratios = (nearest[:, 1:] / nearest[:, :-1]).nan_to_num(1)
    inverse_dimension = (ranks[:-1] * ratios.log()).median() / math.log(2)  # an exponential's median is log 2 · mean
    unlikely = (ratios > _MIN_JUMP) & (ranks[:-1] * ratios.log() > _UNLIKELY_NATS * inverse_dimension)
    jumps = (unlikely & (inverse_dimension > 0)) | ((ratios > _LARGE_JUMP) & (nearest[:, 1:] > gap))
    sizes = (jumps * ranks[1:]).amax(1, keepdim=True).clamp(min=1)
    members = neighbours.where(ranks < sizes, index[:, None])
    leaders = members.amin(1)
    return leaders.where((leaders[members] == leaders[:, None]).all(1), index)
