"""From a collected GGN to a posterior: the evidence, the prior precision δ and the regression noise σ².

The evidence, or log marginal likelihood, is

    log p(D) ≈ log p(D | θ̂) − ½ δ‖θ̂‖² − ½ log det(I + H / δ).

It trusts a quadratic loss. But a confident classifier's loss is flat at the trained weights and steep further out, so
the δ that maximises the evidence allows draws that wash out predictions which the model gets right. The automatic
prior therefore starts there, rises until the draws pass a *guard* on a sample of the training data, and then follows
the loss on validation data, if there is any. A *trial* is a posterior's prediction for such a sample.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._data.checks import NO_RESIDUALS, Residuals
from .._kernel.decomposition import Family, averaging_cost
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.noise import fit_extra_variance, solve_noise, squared_residuals
from .._model.task import Task
from .posterior import GGN, LaplaceState, Posterior

LAST_LAYER_MARGIN = 2.0  # chosen on seven classifiers and the demo
_TOLERATED_LOSS = 0.01  # the share of the model's expected loss that averaging over draws may add
_MAX_TRIALS = 30

Prior = list[float] | str | None
"""A δ for each block, "evidence", "evidence_per_layer", or `None` for the automatic prior."""


class Trial(NamedTuple):
    """A posterior's prediction for P positions."""

    outputs: Tensor
    """The model's outputs, (P, C)."""
    targets: Tensor
    labelled: Tensor
    """Which positions have a target, (P,)."""
    out: UncertaintyOutput


class Trials(Protocol):
    """Tries posteriors on one sample of the data, with the same standard normal draws each time."""

    def __call__(self, posterior: Posterior, noise: Tensor) -> Iterator[Trial]: ...

    def residuals(self, posterior: Posterior, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return a regression's squared residuals and predictive variances, as `trial_residuals` does."""


@dataclass(frozen=True)
class Search:
    """The constants with which a collector's prior and noise are searched for."""

    grid_step: float
    """The step between the δs that are tried on validation data, in powers of ten."""
    noise_tolerance: float
    noise_only_rescales: bool
    """Whether the noise is one factor on H. If not, each value of it takes an eigendecomposition."""
    guarded: bool = True
    first_guess: float = 1.0
    """Where the guard starts looking, as a multiple of the evidence's δ."""
    margin: float = 1.0
    """The largest safety factor on a δ that the guard has raised. See `with_margin`."""
    widening: float = 1.0
    """The factor by which δ may stay below what the guard asks, for a caller that shrinks its draws itself."""


@dataclass(frozen=True, kw_only=True)
class Collected:
    """The results of a collector's passes over the data, which are all that `solve` knows of the model."""

    task: Task
    prior: Prior
    search: Search
    squared_norms: list[float]
    """Each block's ‖θ̂‖², for its weights divided by their prior scale."""
    noise: Tensor
    """A regression's variance, (C,), or the mean squared residual if it `estimates_noise`. Ones in other tasks."""
    estimates_noise: bool
    n_positions: int
    """The number of labelled training positions."""
    has_validation: bool
    training_residuals: Residuals = NO_RESIDUALS
    validation_residuals: Residuals = NO_RESIDUALS

    def ggn(self, noise: Tensor) -> GGN:
        """Return the eigendecomposition of H under this noise."""
        raise NotImplementedError

    def log_likelihood(self, noise: Tensor) -> float:
        """Return log p(D | θ̂) under this noise."""
        raise NotImplementedError

    def trials(self, *, held_out: bool) -> Trials:
        """Return trials on a sample of the validation data, or of the training data."""
        raise NotImplementedError

    def recollect(self, noise: Tensor) -> "Collected | None":
        """Repeat the passes under this noise, or return `None` if `ggn` is accurate for it already."""
        return None

    def state(self, solution: "Solution", log_evidence: float | None) -> LaplaceState:
        """Return what the fit stores."""
        raise NotImplementedError


@dataclass(frozen=True)
class Solution:
    """A δ for each block and a noise, with the GGN under that noise."""

    ggn: GGN
    deltas: list[float]
    noise: Tensor

    @cached_property
    def posterior(self) -> Posterior:
        return self.ggn.posterior(self.deltas)

    def with_delta(self, delta: float) -> "Solution":
        return replace(self, deltas=[delta] * len(self.deltas))


def solve(collected: Collected) -> Solution:
    """Choose the prior precision and the noise, where they are not given."""
    prior, norms = collected.prior, collected.squared_norms

    def precisions(ggn: GGN) -> list[float]:
        if isinstance(prior, list):
            return [delta or ggn.least_precision() for delta in prior]
        if prior == "evidence_per_layer" and len(norms) > 1:
            return ggn.best_precision_per_block(norms)
        return [ggn.best_precision(norms)] * len(norms)

    if prior is not None:
        return _solve_noise(collected, precisions)
    if collected.search.noise_only_rescales:  # δ will be rescaled with H, so the noise need not be settled first
        start = _solution_at(collected, precisions, collected.noise)
    else:
        start = _solve_noise(collected, precisions)
    delta = _automatic_precision(collected, start)
    if delta == start.deltas[0] and not collected.search.noise_only_rescales:
        return start
    if not collected.estimates_noise:
        return start.with_delta(delta)
    return _solve_noise(collected, lambda ggn: [delta * ggn.scale / start.ggn.scale] * len(norms))


def log_marginal_likelihood(collected: Collected, solution: Solution) -> float:
    """Return the evidence, log p(D | θ̂) − ½ δ‖θ̂‖² − ½ log det(I + H / δ)."""
    penalty = sum(delta * norm for delta, norm in zip(solution.deltas, collected.squared_norms, strict=True))
    return collected.log_likelihood(solution.noise) - (penalty + solution.ggn.log_determinant(solution.deltas)) / 2


def _solution_at(collected: Collected, precisions: Callable[[GGN], list[float]], noise: Tensor) -> Solution:
    """Return the solution under a fixed noise. `precisions` is the rule that chooses each block's δ."""
    ggn = collected.ggn(noise)
    return Solution(ggn, precisions(ggn), noise)


def _solve_noise(collected: Collected, precisions: Callable[[GGN], list[float]]) -> Solution:
    """Return the solution under the σ² at which r² / (σ² + J Σ Jᵀ) averages 1, or under the given noise."""
    solution = _solution_at(collected, precisions, collected.noise)
    if not collected.estimates_noise:
        return solution
    trials, mse = collected.trials(held_out=collected.has_validation), collected.noise

    def misfit(noise: Tensor) -> Tensor:
        """Return the mean of r² / (σ² + J Σ Jᵀ) on the sample, rescaled to the residuals of all rows, `mse`."""
        nonlocal solution
        if noise is not solution.noise:
            solution = _solution_at(collected, precisions, noise)
        squared, total = trials.residuals(solution.posterior, noise)
        return ((squared / total).nanmean(0) * mse / squared.nanmean(0)).nan_to_num(1)

    noise = solve_noise(mse, misfit, tolerance=collected.search.noise_tolerance)
    if collected.search.noise_only_rescales:
        return _solution_at(collected, precisions, noise)
    return solution  # the last one tried is within the tolerance, and saves an eigendecomposition


def _automatic_precision(collected: Collected, start: Solution) -> float:
    """Return the automatic δ, from the solution that maximises the evidence."""
    search, likelihood = collected.search, collected.task.likelihood
    delta = evidence = start.deltas[0]

    def trials_by_delta(*, held_out: bool) -> Callable[[float], Iterator[Trial]]:
        trials = collected.trials(held_out=held_out)
        return lambda delta: trials(start.with_delta(delta).posterior, start.noise)

    if search.guarded:
        trials = trials_by_delta(held_out=False)
        least = least_passing(
            lambda delta: guard_criterion(trials(delta), collected.n_positions, likelihood),
            evidence,
            search.first_guess * evidence,
        )
        delta = max(evidence, with_margin(least, evidence, likelihood, search.margin) / search.widening)
    if collected.has_validation:
        trials = trials_by_delta(held_out=True)
        delta = _descend(lambda delta: _validation_loss(collected, trials(delta)), delta, search.grid_step)
    return delta


def guard_criterion(trials: Iterable[Trial], n_positions: int, likelihood: Likelihood) -> float:
    """Return a number that is at most 1 if draws pass two tests, on a sample of `n_positions` training positions.

    `epistemic` is at most half of `total`: in an exact posterior, no row is left less certain than its own label
    makes it. And if the model's predictions are right, averaging adds at most `_TOLERATED_LOSS` of its loss, plus a
    tenth of a nat for the whole data set.
    """
    n_sampled = 0
    sums: Any = 0.0
    for outputs, _, labelled, out in trials:
        if likelihood.family is Family.MOMENTS:  # each output is tested separately
            added = (out.prediction - likelihood.mean(outputs)).square() / out.aleatoric / 2
            parts = [out.epistemic / out.total, out.aleatoric / out.total, added, torch.full_like(added, 0.5)]
        else:
            parts = [out.epistemic, out.aleatoric, *averaging_cost(outputs, out, likelihood.family)]
            parts = [part.reshape(len(labelled), -1).sum(1) for part in parts]
        sums = sums + torch.stack([part[labelled].double().sum(0) for part in parts])
        n_sampled += int(labelled.sum())
    epistemic, aleatoric, added_loss, expected_loss = sums
    one_nat = n_sampled / n_positions  # the sample's share of one nat for the whole data set
    spread = (epistemic / (aleatoric + one_nat)).square()
    return float(spread.maximum(added_loss / (_TOLERATED_LOSS * expected_loss + one_nat / 10)).max())


def least_passing(criterion: Callable[[float], float], floor: float, guess: float) -> float:
    """Return the least δ ≥ `floor` whose criterion is at most 1.

    The search interpolates, since y = log(criterion) is nearly linear in x = log δ.
    """
    tried: list[tuple[float, float]] = []
    x = math.log(max(floor, guess))
    for _ in range(_MAX_TRIALS):
        value = criterion(math.exp(x))
        y = math.log(max(value, 1e-30) if value < 1e30 else 1e30)  # an overflow or a NaN fails
        tried.append((x, y))
        if y <= 0 and x <= math.log(floor):
            return floor
        failing = max((point for point in tried if point[1] > 0), default=None)
        passing = min((point for point in tried if point[1] <= 0), default=None)
        if failing is None or passing is None:  # no bracket yet, so take a step that tends to overshoot
            x = max(math.log(floor), x + math.copysign(min(max(abs(y), 0.3), 5), y))
            continue
        x = failing[0] + (passing[0] - failing[0]) * failing[1] / (failing[1] - passing[1])
        if abs(y) < 0.3 or passing[0] - failing[0] < 1:
            break
    return math.exp(x)


def with_margin(least: float, floor: float, likelihood: Likelihood, margin: float = LAST_LAYER_MARGIN) -> float:
    """Return a classifier's δ with a safety margin, from the `least` at or above `floor` that passes the guard.

    Where the guard binds, it alone sets the size of the draws, and averaging can cost new rows more than the training
    rows that it tries. The margin grows from 1 to `margin` with the factor by which `floor` had to rise.
    """
    return least if likelihood.family is Family.MOMENTS else least * min(least / floor, margin)


def _descend(loss: Callable[[float], float], start: float, grid_step: float) -> float:
    """Step up, or else down, a geometric grid of δ while loss(δ) + ½ log₁₀²(δ / start) falls.

    The loss alone often falls all the way to δ = ∞, where `epistemic` is 0. The second term, a log-normal prior on δ,
    stops the descent where the gain is no more than noise.
    """
    best, lowest = start, loss(start)
    for factor in (10**grid_step, 10**-grid_step):
        for _ in range(_MAX_TRIALS):
            value = loss(best * factor) + math.log10(best * factor / start) ** 2 / 2
            if not value < lowest:
                break
            best, lowest = best * factor, value
        if best != start:
            break
    return best


def _validation_loss(collected: Collected, trials: Iterable[Trial]) -> float:
    """Return the user's loss for labels, and the NLL for real targets, whose loss would ignore the variance."""
    likelihood = collected.task.likelihood
    if likelihood.fits_noise or likelihood.predicts_noise:
        squared, total = trial_residuals(trials)
        if collected.estimates_noise:
            total = total * (squared / total).nanmean(0)
        elif likelihood.fits_noise:  # or a wide prior would have to explain the error beyond a stated noise
            total = total + fit_extra_variance(squared, total)
        return float((squared / total + total.log()).nansum()) / 2
    loss = 0.0
    for outputs, targets, labelled, out in trials:
        if likelihood.family is Family.MOMENTS:
            losses, *_ = likelihood.scores(out, targets).values()  # the first is the main one, such as the NLL
        else:
            losses = collected.task.loss.value(out.logits, targets, outputs.new_ones(()))
        loss += float(losses[labelled].nansum())
    return loss


def trial_residuals(trials: Iterable[Trial]) -> tuple[Tensor, Tensor]:
    """Return squared residuals, with NaN for a missing target, and predictive variances. Both are (P, C)."""
    squared, total = [], []
    for outputs, targets, labelled, out in trials:
        squared.append(squared_residuals(outputs[labelled], targets[labelled]))
        total.append(out.total[labelled])
    return torch.cat(squared), torch.cat(total).double()
