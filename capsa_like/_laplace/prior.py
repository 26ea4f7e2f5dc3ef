"""The evidence, which depends on the curvature through its eigenvalues alone.

The automatic prior precision δ, for both engines. Each supplies trials of its posterior on a sample of the data.

The guard of every automatic prior: draws must leave the model's predictions for its training data alone.

The evidence trusts a quadratic loss. A confident classifier's loss is flat at the trained weights and steep further
out, so the evidence allows draws that wash out predictions which the model gets right. That harm is measured here.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autodiff.head_jacobian import Linearised
from .._core.predictive import Draws, Predictive, split
from .._kernel.decomposition import Family, distortion
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.noise import fit_misfit, squared_residuals
from .._model.task import Task
from .._runtime import budgets
from .._runtime.budgets import chunks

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


_STEPS = 30

Trials = Callable[[float], Iterable[Trial]]
"""Under a δ, with the same standard draws each time."""


@dataclass(frozen=True)
class PriorTuner:
    task: Task
    step: float
    """Between the priors that are tried on held-out data, in powers of ten."""
    refits_noise: bool

    def guarded(self, evidence: float, training: Trials, count: int, *, guess: float = 1.0) -> float:
        """The least δ from the evidence's up that does no harm, on a sample of `count` training positions."""
        return least_passing(
            lambda delta: guard_criterion(training(delta), count, self.task.likelihood), evidence, guess * evidence
        )

    def validated(self, start: float, held_out: Trials) -> float:
        """Minimises the loss of the predictions on held-out rows + ½ log₁₀²(δ / start).

        That loss alone often falls all the way to δ = ∞, where `epistemic` is 0. The second term, a log-normal
        prior on δ, stops the descent where the gain is no more than noise.
        """
        return _descend(
            lambda delta: self._loss(held_out(delta)) + math.log10(delta / start) ** 2 / 2, start, self.step
        )

    def _loss(self, trials: Iterable[Trial]) -> float:
        """The user's own loss for labels. That of a real target ignores the variance, so there it is the NLL."""
        likelihood = self.task.likelihood
        if likelihood.fits_noise or likelihood.predicts_noise:
            squared, total = residuals(trials)
            if self.refits_noise:
                total = total * (squared / total).nanmean(0)
            elif likelihood.fits_noise:  # or a wide prior would have to explain the error beyond a stated noise
                total = total + fit_misfit(squared, total)
            return float((squared / total + total.log()).nansum()) / 2

        def losses(trial: Trial) -> Tensor:
            if likelihood.family is Family.MOMENTS:
                return next(iter(likelihood.scores(trial.out, trial.targets).values()))
            return self.task.loss.value(trial.out.logits, trial.targets, trial.outputs.new_ones(()))

        return sum(float(losses(trial)[trial.keep].nansum()) for trial in trials)


def residuals(trials: Iterable[Trial]) -> tuple[Tensor, Tensor]:
    """Squared residuals and predicted variances, both (P, C). An output with no target has NaN for the first."""
    pairs = [(squared_residuals(outputs[keep], y[keep]), out.total[keep]) for outputs, y, keep, out in trials]
    squared, total = (torch.cat(column).double() for column in zip(*pairs, strict=True))
    return squared, total


def _descend(objective: Callable[[float], float], start: float, step: float) -> float:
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


_BINS = 2**15
_LOG_RANGE = 80.0  # so a bin is 0.5% wide, and the sums below are right to about 1e-6


@dataclass(frozen=True)
class Spectrum:
    """Eigenvalues λ and how often each occurs, in float64 on the CPU. Many are pooled, so each trial δ is cheap."""

    values: Tensor
    counts: Tensor

    @classmethod
    def of(cls, eigenvalues: Tensor) -> "Spectrum":
        flat = eigenvalues.flatten()
        if len(flat) <= _BINS:
            values = flat.to("cpu", torch.float64)
            return cls(values, torch.ones_like(values))
        sums, counts = torch.zeros(2, _BINS, dtype=torch.float64, device="cpu")
        for part in flat.split(budgets.LARGE_CHUNK):
            part = part.cpu()
            bins = part.log().add_(_LOG_RANGE).mul_(_BINS / (2 * _LOG_RANGE)).clamp_(0, _BINS - 1).long()
            sums += torch.bincount(bins, part.double(), _BINS)
            counts += torch.bincount(bins, minlength=_BINS)
        return cls((sums / counts)[counts > 0], counts[counts > 0])

    @classmethod
    def join(cls, parts: Sequence["Spectrum"]) -> "Spectrum":
        return cls(torch.cat([part.values for part in parts]), torch.cat([part.counts for part in parts]))

    def scaled(self, factor: float) -> "Spectrum":
        return Spectrum(self.values * factor, self.counts)

    def effective_parameters(self, delta: float) -> float:
        """Σ λ / (λ + δ): how many parameters the data determines."""
        return float(self.counts @ (self.values / (self.values + delta)))

    def log_determinant(self, delta: float) -> float:
        """log det (I + H / δ)"""
        return float(self.counts @ (self.values / delta).log1p())

    def best_precision(self, squared_norm: float) -> float:
        """MacKay's condition δ‖θ‖² = Σ λ / (λ + δ). It has one root, found here by bisection on log δ."""
        low, high = 1e-12, 1e12
        while high / low > 1 + 1e-9:
            delta = math.sqrt(low * high)
            low, high = (delta, high) if self.effective_parameters(delta) > delta * squared_norm else (low, delta)
        return high

    def negative_log_occam(self, delta: float, squared_norm: float) -> float:
        """The log likelihood less the log evidence."""
        return (delta * squared_norm + self.log_determinant(delta)) / 2
