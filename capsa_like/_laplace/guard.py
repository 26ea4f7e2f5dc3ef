"""The guard of every automatic prior: draws must leave the model's predictions for its training data alone.

The evidence trusts a quadratic loss. A confident classifier's loss is flat at the trained weights and steep further
out, so the evidence allows draws that wash out predictions which the model gets right. That harm is measured here.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernel.draws import distortion
from .._kernel.output import UncertaintyOutput
from .._kernel.terms import Family
from .._last_layer.linearised import Linearised
from .._likelihoods.likelihood import Likelihood
from .._methods.predictive import Draws, Predictive, split
from .._runtime import budgets
from .._runtime.chunks import chunks

_TOLERANCE = 0.01  # of the model's expected loss
_TRIALS = 30
_MARGIN = 2.0  # chosen on seven classifiers and the demo


class Trial(NamedTuple):
    """A trial of draws on some labelled positions."""

    outputs: Tensor
    """The model's own, (P, C)."""
    targets: Tensor
    keep: Tensor
    """Which positions have a target."""
    out: UncertaintyOutput


def guard_criterion(sample: Iterable[Trial], count: int, likelihood: Likelihood) -> float:
    """At most 1 if draws pass two tests on a sample of `count` training positions.

    `epistemic` is at most half of `total`: in an exact posterior, no row is left less certain than its own label
    makes it. And if the model's own predictions are right, averaging adds at most `_TOLERANCE` of its loss, plus
    a tenth of a nat for the whole data set.
    """
    seen = 0
    sums: Any = 0.0
    for outputs, _, keep, out in sample:
        if likelihood.family is Family.MOMENTS:  # for each output on its own
            added = (out.prediction - likelihood.mean(outputs)).square() / out.aleatoric / 2
            parts = [out.epistemic / out.total, out.aleatoric / out.total, added, torch.full_like(added, 0.5)]
        else:
            parts = [out.epistemic, out.aleatoric, *distortion(outputs, out, likelihood.family)]
            parts = [part.reshape(len(keep), -1).sum(1) for part in parts]
        sums = sums + torch.stack([part[keep].double().sum(0) for part in parts])
        seen += int(keep.sum())
    (epistemic, aleatoric, added, expected), nat = sums, seen / count
    return float((epistemic / (aleatoric + nat)).square().maximum(added / (_TOLERANCE * expected + nat / 10)).max())


def trial_of(rows: Linearised, predictive: Predictive, likelihood: Likelihood, noise: Tensor | None) -> Trial:
    assert rows.targets is not None
    keep = rows.outputs.new_ones(len(rows), dtype=torch.bool)
    return Trial(rows.outputs, rows.targets, keep, split(predictive, likelihood, noise))


def criterion_of_heads(
    rows: Linearised, count: int, changes: Tensor, likelihood: Likelihood, noise: Tensor | None
) -> float:
    """For members that change a last layer by (M, Z, D), on `rows` out of `count`."""
    some = rows[:: max(1, len(rows) // budgets.GUARDED_POSITIONS)]
    parts = (some[part].map(Tensor.double) for part in chunks(len(some), cost=some.cost(len(changes))))
    trials = (
        trial_of(part, Draws(part.shifted(changes), ["draws"], part.variance), likelihood, noise) for part in parts
    )
    return guard_criterion(trials, count, likelihood)


def with_margin(least: float, floor: float, likelihood: Likelihood) -> float:
    """The δ of a classifier's last layer, from the `least` that passes the guard at or above `floor`.

    Where the guard binds, it alone sets the size of the draws, and averaging can cost new rows more than the training
    rows that it tries. The margin grows from 1 to `_MARGIN` with the factor by which `floor` had to rise.
    """
    return least if likelihood.family is Family.MOMENTS else least * min(least / floor, _MARGIN)


def least_passing(guard_criterion: Callable[[float], float], floor: float, guess: float) -> float:
    """The least δ ≥ `floor` whose criterion is at most 1. Its log is nearly linear in log δ, so few trials find it."""
    tried: list[tuple[float, float]] = []
    x = math.log(max(floor, guess))
    for _ in range(_TRIALS):
        found = guard_criterion(math.exp(x))
        y = math.log(max(found, 1e-30) if found < 1e30 else 1e30)  # an overflow fails
        tried.append((x, y))
        if y <= 0 and x <= math.log(floor):
            return floor
        below = max((point for point in tried if point[1] > 0), default=None)
        above = min((point for point in tried if point[1] <= 0), default=None)
        if below is None or above is None:  # it falls as 1/δ² at most, so this step overshoots if anything
            x = max(math.log(floor), x + math.copysign(min(max(abs(y), 0.3), 5), y))
            continue
        x = below[0] + (above[0] - below[0]) * below[1] / (below[1] - above[1])
        if abs(y) < 0.3 or above[0] - below[0] < 1:
            break
    return math.exp(x)
