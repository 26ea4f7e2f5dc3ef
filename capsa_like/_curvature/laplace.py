"""From linearised training rows to a posterior, choosing the prior and the noise where they are not given."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._errors import ModelError
from .._likelihoods import REGRESSION, TASKS
from .._linearised import Linearised
from .._noise import SMALLEST_SHARE, squared_residuals
from .posterior import Curvature, Posterior
from .prior import PriorSearch, maximise_evidence


@dataclass(frozen=True)
class Solution:
    posterior: Posterior
    eigenvalues: Tensor
    precision: float
    """δ, for the weights divided by `posterior.units`."""
    noise: Tensor
    """The variance of a regression target, (C,). Ones in the other tasks."""

    @property
    def row_precisions(self) -> Tensor:
        """The prior precision of each row of the weights themselves, (Z,)."""
        return self.precision / self.posterior.units.square()


class LaplaceFit:
    """Sums curvature in float64. Regression noise, if it is unknown, is divided out afterwards."""

    def __init__(self, structure: type[Curvature], weights: Tensor, task: str, n_outputs: int, noise: Tensor | None):
        self._curvature = structure(weights.shape[0], weights.shape[1], weights.device)
        self._weights, self._task = weights, task
        self._finds_noise = task == "regression" and noise is None
        self._noise = weights.new_ones(n_outputs) if noise is None else noise.to(weights)
        self._feature_sum, self._count = weights.new_zeros(weights.shape[1]), 0
        self._used = torch.zeros(len(weights), dtype=torch.bool, device=weights.device)
        self._feeds: Tensor | None = None  # (C, Z): which outputs each result reaches, where the tail is dense

    def add(self, rows: Linearised) -> None:
        rows = rows.map(Tensor.double)
        hessian = TASKS[self._task].hessian(rows.outputs, rows.noise(self._noise))
        self._curvature.add(rows.features, rows.pull_hessian(hessian))
        self._feature_sum += rows.features.sum(0)
        self._count += len(rows)
        reaches = (rows.tail != 0).any(0)
        self._used |= reaches if reaches.ndim == 1 else reaches.any(0)
        if reaches.ndim == 2:
            self._feeds = reaches if self._feeds is None else self._feeds | reaches

    def solve(
        self, prior: float | str | None, *, biased: bool, training: Linearised | None, held_out: Linearised | None
    ) -> Solution:
        """`training` is a uniform sample of the rows that were added, if `wants_sample`."""
        norms = self._row_norms(biased)
        # An automatic prior is relative to each output's own weights, so that outputs may differ in their units.
        relative = self._task in REGRESSION and not isinstance(prior, float)
        units = torch.where(norms > 0, norms, 1) if relative else torch.ones_like(norms)
        squared_norm = float((norms / units).square().sum())
        training = training.map(Tensor.double) if training is not None and self.wants_sample(prior) else None
        held_out = None if held_out is None else held_out.map(Tensor.double)
        judged = training if held_out is None else held_out
        solution = self._settle(prior if isinstance(prior, float) else None, units, squared_norm, judged)
        if prior is not None:
            return solution
        search, delta = PriorSearch(solution.posterior, solution.eigenvalues, self._task), solution.precision
        if self._task not in REGRESSION:
            assert training is not None
            delta = search.maximise_bound(delta, squared_norm, training, self._count)
        if held_out is not None:
            delta = search.validate(delta, held_out, solution.noise, refits_noise=self._finds_noise)
        if self._finds_noise and delta != solution.precision:
            return self._settle(delta, units, squared_norm, judged)
        return replace(solution, posterior=search.under(delta), precision=delta)

    def wants_sample(self, prior: float | str | None) -> bool:
        return self._finds_noise or (prior is None and self._task not in REGRESSION)

    def _row_norms(self, biased: bool) -> Tensor:
        """In regression the bias counts as if the targets were centred, so that their zero point plays no part."""
        weights = self._weights.clone()
        if biased and self._task in REGRESSION:
            weights[:, -1] = -weights[:, :-1] @ self._feature_sum[:-1] / self._count
        return weights.norm(dim=1) * self._used

    def _settle(self, precision: float | None, units: Tensor, squared_norm: float, rows: Linearised | None) -> Solution:
        """The posterior depends on the noise and the noise on the posterior: iterate until they agree."""
        noise, squared = self._noise, None
        if self._finds_noise:
            assert rows is not None and rows.targets is not None
            squared = squared_residuals(rows.outputs, rows.targets)
            noise = squared.mean(0)
        for _ in range(50):
            eigenvalues, basis = self._curvature.eigen(units if squared is None else units / self._result_std(noise))
            delta = maximise_evidence(eigenvalues, squared_norm) if precision is None else precision
            floor = 0.0 if delta else 1e-12 * float(eigenvalues.max()) + 1e-30
            solution = Solution(Posterior(basis, 1 / (eigenvalues + delta + floor), units), eigenvalues, delta, noise)
            if squared is None or rows is None or not delta:
                break
            misfit = (squared / (noise + solution.posterior.spread(rows).variances())).mean(0)
            if (misfit - 1).abs().max() < 1e-5:
                break
            noise = (noise * misfit).maximum(SMALLEST_SHARE * squared.mean(0))
        return solution

    def _result_std(self, noise: Tensor) -> Tensor:
        """The noise of the one output that each of the layer's results feeds, (Z,)."""
        if self._feeds is None:
            return noise.sqrt()
        if (self._feeds.sum(0) > 1).any():
            raise ModelError(
                "The model mixes its outputs after the last layer, so their noise cannot be estimated together with "
                "that layer's posterior. Pass noise_std, for instance the root mean square residual of each output."
            )
        return noise.sqrt()[self._feeds.int().argmax(0)]
