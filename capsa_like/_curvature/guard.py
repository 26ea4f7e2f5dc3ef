"""The guard of every automatic prior: draws must leave the model's predictions for its training data alone.

The evidence trusts a quadratic loss. A confident classifier's loss is flat at the trained weights and steep further
out, so the evidence allows draws that wash out predictions which the model gets right. That harm is measured here.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._chunks import chunks
from .._kernel import distortion, from_draws
from .._likelihoods import REGRESSION
from .._linearised import Linearised
from .._output import UncertaintyOutput

_TOLERANCE = 0.01  # of the model's expected loss
_TRIALS = 30
_JUDGED = 4096  # positions

Judged = tuple[Tensor, Tensor, UncertaintyOutput]
"""The model's outputs, (P, C), which of those positions have a target, and the result of the draws."""


def harm(sample: Iterable[Judged], count: int) -> float:
    """At most 1 if draws pass two tests on a sample of `count` training positions.

    `epistemic` is at most half of `total`: in an exact posterior, no row is left less certain than its own label
    makes it. And if the model's own predictions are right, averaging adds at most `_TOLERANCE` of its loss, plus
    a tenth of a nat for the whole data set.
    """
    seen = 0
    sums: Any = 0.0
    for outputs, keep, out in sample:
        if out.task in REGRESSION:  # for each output on its own
            added = (out.prediction - outputs).square() / out.aleatoric / 2
            parts = [out.epistemic / out.total, out.aleatoric / out.total, added, torch.full_like(added, 0.5)]
        else:
            parts = [out.epistemic, out.aleatoric, *distortion(outputs, out, out.task)]
            parts = [part.reshape(len(keep), -1).sum(1) for part in parts]
        sums = sums + torch.stack([part[keep].double().sum(0) for part in parts])
        seen += int(keep.sum())
    (epistemic, aleatoric, added, expected), nat = sums, seen / count
    return float((epistemic / (aleatoric + nat)).square().maximum(added / (_TOLERANCE * expected + nat / 10)).max())


def judged(rows: Linearised, draws: Tensor, task: str, noise: Tensor | None) -> Judged:
    variance = noise if rows.variance is None else rows.variance
    out = from_draws(draws, ["draws"], task, variance if task in REGRESSION else None)
    return rows.outputs, rows.outputs.new_ones(len(rows), dtype=torch.bool), out


def harm_of_heads(rows: Linearised, count: int, changes: Tensor, task: str, noise: Tensor | None) -> float:
    """For members that change a last layer by (M, Z, D), on `rows` out of `count`."""
    some = rows[:: max(1, len(rows) // _JUDGED)]
    parts = (some[part].map(Tensor.double) for part in chunks(len(some), cost=some.cost(len(changes))))
    return harm((judged(part, part.shifted(changes), task, noise) for part in parts), count)


def least_harmless(harm: Callable[[float], float], floor: float, guess: float) -> float:
    """The least δ ≥ `floor` whose harm is at most 1. Log harm is nearly linear in log δ, so few trials find it."""
    tried: list[tuple[float, float]] = []
    x = math.log(max(floor, guess))
    for _ in range(_TRIALS):
        found = harm(math.exp(x))
        y = math.log(max(found, 1e-30) if found < 1e30 else 1e30)  # an overflow counts as great harm
        tried.append((x, y))
        if y <= 0 and x <= math.log(floor):
            return floor
        below = max((point for point in tried if point[1] > 0), default=None)
        above = min((point for point in tried if point[1] <= 0), default=None)
        if below is None or above is None:  # harm falls as 1/δ² at most, so this step overshoots if anything
            x = max(math.log(floor), x + math.copysign(min(max(abs(y), 0.3), 5), y))
            continue
        x = below[0] + (above[0] - below[0]) * below[1] / (below[1] - above[1])
        if abs(y) < 0.3 or above[0] - below[0] < 1:
            break
    return math.exp(x)
