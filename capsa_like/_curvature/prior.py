"""Rules that choose the prior precision δ."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._chunks import chunks
from .._kernel import from_draws
from .._likelihoods import REGRESSION, TASKS
from .._linearised import Linearised
from .._noise import squared_residuals
from .._seeds import generator
from .._spread import matched_normal
from .guard import harm, judged, least_harmless
from .posterior import Posterior

_STEP = 0.2  # between the priors that are tried, in powers of ten
_STEPS = 30
_DRAWS = 32
_ROWS_PER_DRAW = 128
_VALUES = 2**22  # logits drawn for one trial, unless that leaves fewer than two groups of rows
_MOST_VALUES = 2**25  # the same with very many outputs, unless that leaves fewer than `_FEWEST_ROWS`
_FEWEST_ROWS = 64


@dataclass(frozen=True)
class PriorSearch:
    """Tries the posterior under other priors. It shares their eigenvectors, so each trial is cheap."""

    posterior: Posterior
    eigenvalues: Tensor
    task: str

    def guard(self, start: float, rows: Linearised, count: int) -> float:
        """The least δ from `start` up that does no harm to a classifier, on a sample of `count` training positions."""
        rows = self._thinned(rows)

        def harm_under(delta: float) -> float:
            return harm((judged(part, draws, self.task, None) for part, draws in self._draws(delta, rows)), count)

        return least_harmless(harm_under, start, start)

    def validate(self, start: float, rows: Linearised, noise: Tensor, *, refits_noise: bool) -> float:
        rows = rows.map(Tensor.double) if self.task in REGRESSION else self._thinned(rows)

        def loss(delta: float) -> float:
            if self.task not in REGRESSION:
                means = ((p, from_draws(d, ["posterior"], self.task, None).logits) for p, d in self._draws(delta, rows))
                return sum(self._loss(logits, part) for part, logits in means)
            assert rows.targets is not None
            total = rows.noise(noise) + self.under(delta).output_variances(rows)
            if refits_noise:
                total = total * (squared_residuals(rows.outputs, rows.targets) / total).nanmean(0)
            return self._loss(rows.outputs, replace(rows, variance=total))

        return best_on_held_out(loss, start)

    def under(self, delta: float) -> Posterior:
        return replace(self.posterior, variances=(self.eigenvalues + delta).reciprocal_())

    def _thinned(self, rows: Linearised) -> Linearised:
        each = _DRAWS * len(self.posterior.units)
        most = max(_VALUES // each, min(2 * _ROWS_PER_DRAW, _MOST_VALUES // each), _FEWEST_ROWS)
        order = torch.randperm(len(rows), generator=generator(0, "thinning"), device="cpu")
        return rows[order[:most]].map(Tensor.double)

    def _draws(self, delta: float, rows: Linearised) -> Iterator[tuple[Linearised, Tensor]]:
        """The same standard draws in every trial, and new ones for each group of rows."""
        posterior, source = self.under(delta), generator(0, "prior")
        for start in range(0, len(rows), _ROWS_PER_DRAW):
            group = rows[start : start + _ROWS_PER_DRAW]
            normal = matched_normal(_DRAWS, len(posterior.units), source).to(group.outputs)
            for block in chunks(len(group), cost=group.cost(1), budget=_VALUES):
                some = group[block]
                spread = posterior.spread(some)
                for part in chunks(len(some), cost=some.cost(_DRAWS), budget=_VALUES // 2):
                    yield some[part], spread.at(part).draw(some.outputs[part], normal)

    def _loss(self, outputs: Tensor, rows: Linearised) -> float:
        assert rows.targets is not None
        return float(TASKS[self.task].loss(outputs, rows.targets, rows.noise(outputs.new_ones(())))[0].sum())


def best_on_held_out(loss: Callable[[float], float], start: float, step: float = _STEP) -> float:
    """Minimises the loss of the predictions on held-out rows + ½ log₁₀²(δ / start).

    That loss alone often falls all the way to δ = ∞, where `epistemic` is 0. The second term, a log-normal
    prior on δ, stops the descent where the gain is no more than noise.
    """
    return _descend(lambda delta: loss(delta) + math.log10(delta / start) ** 2 / 2, start, step)


def _descend(objective: Callable[[float], float], start: float, step: float = _STEP) -> float:
    """Steps up, or else down, a geometric grid while the objective falls."""
    best, lowest = start, objective(start)
    for factor in (10**step, 10**-step):
        for _ in range(_STEPS):
            if not (value := objective(best * factor)) < lowest:
                break
            best, lowest = best * factor, value
        if best != start:
            break
    return best
