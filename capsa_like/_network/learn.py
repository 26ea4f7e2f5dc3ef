"""From data to a posterior: the passes, the prior and the regression noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._curvature.guard import least_harmless
from .._curvature.prior import best_on_held_out
from .._errors import DataError
from .._likelihoods import REGRESSION
from .._model.data import Data
from .._noise import SMALLEST_SHARE
from .curvature import Curvature
from .passes import Passes
from .posterior import Posterior
from .prior import Judge
from .survey import Survey

_NOISE_ROUNDS = 4
_STEP = 0.3  # between the priors that are tried on validation data, in powers of ten


@dataclass(frozen=True)
class Solution:
    posterior: Posterior
    deltas: list[float]
    """For each block's weights, divided by their units."""
    noise: Tensor
    log_evidence: float


def learn(
    passes: Passes,
    data: Data,
    validation: Data | None,
    prior: list[float] | str | None,
    noise: Tensor | None,
    squared_norms: Callable[[], list[float]],
) -> Solution:
    """`squared_norms` gives each block's, once a pass has shown which blocks the outputs depend on."""
    task = passes.tracer.network.task
    finds_noise = task.name == "regression" and noise is None
    held_out = None if validation is None else passes.survey(validation)
    if finds_noise and task.n_outputs > 1:  # how much each output counts in the curvature depends on its noise
        if not data.repeats:
            raise DataError(
                "A second pass over the training data is needed to find the noise of several outputs, but it can be "
                "read only once. Pass noise_std, or a DataLoader, a Dataset or a list of batches."
            )
        noise = (held_out or passes.survey(data)).mean_squared
    summed_at = passes.like.new_ones(task.n_outputs, dtype=torch.float64) if noise is None else noise
    for _ in range(_NOISE_ROUNDS):
        curvature, survey = passes.curvature(data, summed_at)
        solver = _Solver(passes, curvature, squared_norms(), survey, held_out, summed_at, finds_noise)
        solution = solver.solve(prior)
        found = data.ranks.first("the noise", solution.noise)
        drift = (found / summed_at).log()
        if float(drift.max() - drift.min()) < 0.01:
            break
        summed_at = found
    return solution


@dataclass(frozen=True)
class _Solver:
    passes: Passes
    curvature: Curvature
    squared_norms: Sequence[float]
    training: Survey
    held_out: Survey | None
    summed_at: Tensor
    """The noise that the curvature was summed with."""
    finds_noise: bool

    def solve(self, prior: list[float] | str | None) -> Solution:
        judged = self.held_out or self.training
        noise = judged.mean_squared if self.finds_noise else self.summed_at
        rule = self._rule(prior, noise)
        if self.finds_noise:
            noise = self._settle(rule, judged)
        scale = self._scale(noise)
        deltas = rule(scale)
        penalty = sum(delta * norm for delta, norm in zip(deltas, self.squared_norms, strict=True))
        evidence = self.training.log_likelihood(noise) - (penalty + self.curvature.log_determinant(deltas, scale)) / 2
        return Solution(self.curvature.posterior(deltas, scale), deltas, noise, evidence)

    def _scale(self, noise: Tensor) -> float:
        return math.exp(float((self.summed_at / noise).log().mean()))

    def _rule(self, prior: list[float] | str | None, noise: Tensor) -> Callable[[float], list[float]]:
        """Each block's δ, given the scale of the curvature."""
        blocks, curvature, norms = len(self.squared_norms), self.curvature, self.squared_norms
        if isinstance(prior, list):
            # In place of δ = 0: the least that hides the rounding in directions without curvature.
            floor = (1e-12 if self.passes.like.dtype == torch.float64 else 1e-6) * float(
                curvature.spectrum.values.max()
            )
            return lambda scale: [delta or floor * scale + 1e-30 for delta in prior]
        if prior == "evidence_per_layer":
            return lambda scale: curvature.best_precisions(norms, scale)
        if prior == "evidence":
            return lambda scale: [curvature.spectrum.scaled(scale).best_precision(sum(norms))] * blocks
        ratio = self._automatic(noise) / self._scale(noise)
        return lambda scale: [ratio * scale] * blocks

    def _automatic(self, noise: Tensor) -> float:
        scale, task = self._scale(noise), self.passes.tracer.network.task.name
        spectrum, fitted = self.curvature.spectrum.scaled(scale), noise if task == "regression" else None

        def under(delta: float) -> Posterior:
            return self.curvature.posterior([delta] * len(self.squared_norms), scale)

        judge, evidence = self._judge(self.training), spectrum.best_precision(sum(self.squared_norms))
        delta = least_harmless(
            lambda d: judge.harm(under(d), fitted), evidence, evidence * (1 if task in REGRESSION else 30)
        )
        if self.held_out is None:
            return delta
        referee = self._judge(self.held_out)
        return best_on_held_out(lambda d: referee.loss(under(d), fitted, refits_noise=self.finds_noise), delta, _STEP)

    def _settle(self, rule: Callable[[float], list[float]], judged: Survey) -> Tensor:
        """The posterior depends on the noise and the noise on the posterior: iterate until they agree."""
        judge, noise = self._judge(judged), judged.mean_squared
        for _ in range(30):
            scale = self._scale(noise)
            squared, total = judge.residuals(self.curvature.posterior(rule(scale), scale), noise)
            # The whole pass gives the residuals' size, and the sample only how `total` varies with them.
            misfit = ((squared / total).nanmean(0) * judged.mean_squared / squared.nanmean(0)).nan_to_num(1)
            noise, previous = (noise * misfit).maximum(SMALLEST_SHARE * judged.mean_squared), noise
            if (noise / previous - 1).abs().max() < 1e-4:
                break
        return noise

    def _judge(self, survey: Survey) -> Judge:
        return Judge(self.passes.tracer, survey.sample(), survey.count)
