"""The extrapolation variance: a regression's variance grows with `novelty`, as a Gaussian process's nears its prior.

With v the variance so far, and s = var y + (prediction − mean y)² the prediction's mean squared error on a target that
is drawn at random, the total becomes v¹⁻ʷ (v + s)ʷ. The weight w rises from 0 to 1 with `novelty`. A geometric path
costs a precise model little on the few in-distribution rows that look novel. Shapes: C outputs at each position.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._core.fit import Fit
from .._core.stage import ObservedBatch, Sets
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput
from .._runtime.state import stored
from .noise import with_component

_START, _END = 3.0, 12.0  # the novelties between which w rises
_TAIL_CHANCE = 0.01  # at which the training rows' novelty is compared with what it should be
EXTRAPOLATION_NOTE = "Extrapolation: on novel rows, epistemic grows towards the targets' own variance."


@stored("target moments")
@dataclass(frozen=True)
class TargetMoments:
    """The mean and the variance of each output's targets, (C,)."""

    mean: Tensor
    variance: Tensor
    start: float = _START
    """The novelty from which w rises."""

    def starting_above(self, training_novelty: Tensor) -> "TargetMoments":
        """Start later by as much as the training rows are too novel, as they are if the held-out rows were few."""
        highest = float(training_novelty.nan_to_num(0).float().quantile(1 - _TAIL_CHANCE))
        return replace(self, start=_START + max(0, highest + math.log(_TAIL_CHANCE)))


class TargetSums:
    """Accumulates a regression's `TargetMoments`. If no data set has targets, the predictions stand for them."""

    def __init__(self, fit: Fit, sets: Sets):
        likelihood = fit.task.likelihood  # under a link, as for counts, the targets' variance is no guide to one row's
        has_variance = fit.task.family is Family.MOMENTS and (fit.noise is None or not fit.noise.isnan().any())
        self._applies = has_variance and likelihood.predicts_the_mean and likelihood.in_target_units
        self._has_targets = sets.first.has_targets or sets.labelled_held_out is not None
        self._ranks, self._dtype = sets.first.ranks, torch.float32
        self._sums = torch.zeros(3, 1, dtype=torch.float64, device="cpu")  # the count, Σ y and Σ y², (3, C)

    def add(self, observed: ObservedBatch) -> None:
        if self._applies and not (self._has_targets and observed.batch.self_labelled):
            y = observed.targets[observed.labelled].cpu().double()
            self._sums = self._sums + torch.stack([y.isfinite().sum(0), y.nansum(0), y.square().nansum(0)])
            self._dtype = observed.layers.outputs.dtype

    def moments(self) -> TargetMoments | None:
        """Return the moments over all ranks, or `None` if the task has no extrapolation variance."""
        if not self._applies:
            return None
        by_rank = self._ranks.gather("the targets' moments", self._sums)
        count, total, squares = sum(by_rank, torch.zeros_like(self._sums))
        mean, mean_square = total / count.clamp(min=1), squares / count.clamp(min=1)
        return TargetMoments(mean.to(self._dtype), (mean_square - mean.square()).clamp(min=0).to(self._dtype))


def with_extrapolation(
    out: UncertaintyOutput, novelty: Tensor, targets: TargetMoments, layout: Layout
) -> UncertaintyOutput:
    """Add the component "extrapolation" to a result, from its rows' `novelty` (rows,). NaN counts as most novel."""
    weight = ((novelty - targets.start) / (_END - _START)).nan_to_num(1).clamp(0, 1)
    weight = weight.view(-1, *[1] * (out.total.ndim - 1))
    offset = layout.flatten(out.prediction) - targets.mean.to(out.total)
    error = layout.restore(offset.square() + targets.variance.to(out.total))
    limits = torch.finfo(out.total.dtype)
    variance = out.total.clamp(limits.tiny, limits.max)
    component = (variance ** (1 - weight) * (variance + error) ** weight - variance).clamp(min=0) * (weight > 0)
    return with_component(out, "extrapolation", component)
