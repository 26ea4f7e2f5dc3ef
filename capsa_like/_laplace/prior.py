"""The automatic prior precision δ, for both engines. Each supplies trials of its posterior on a sample of the data."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._kernel.terms import Family
from .._likelihoods.noise import fit_misfit, squared_residuals
from .._model.task import Task
from .guard import Trial, guard_criterion, least_passing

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
