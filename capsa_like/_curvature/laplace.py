"""From linearised training rows to a posterior, choosing the prior and the noise where they are not given."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._errors import ModelError
from .._kernel import from_draws
from .._likelihoods import REGRESSION, TASKS
from .._linearised import Linearised
from .._noise import squared_residuals
from .._output import chunks
from .._seeds import generator
from .._spread import matched_normal
from .posterior import Curvature, Posterior

_STEP = 0.25  # between the priors tried on validation data, in powers of ten
_STEPS = 12
_DRAWS = 64


@dataclass(frozen=True)
class Solution:
    posterior: Posterior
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

    def solve(self, prior: float | str | None, *, biased: bool, rows: Linearised | None, held_out: bool) -> Solution:
        """`rows` are labelled rows for the noise, and for the prior too if they are `held_out`."""
        norms = self._row_norms(biased)
        # An automatic prior is relative to each output's own weights, so that outputs may differ in their units.
        relative = self._task in REGRESSION and not isinstance(prior, float)
        units = torch.where(norms > 0, norms, 1) if relative else torch.ones_like(norms)
        squared_norm = float((norms / units).square().sum())
        rows = None if rows is None else rows.map(Tensor.double)
        solution = self._settle(prior if isinstance(prior, float) else None, units, squared_norm, rows)
        if prior is None and held_out and rows is not None:
            solution = self._settle(self._validated(solution, rows), units, squared_norm, rows)
        return solution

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
            solution = Solution(Posterior(basis, 1 / (eigenvalues + delta + floor), units), delta, noise)
            if squared is None or rows is None or not delta:
                break
            misfit = (squared / (noise + solution.posterior.spread(rows).variances())).mean(0)
            if (misfit - 1).abs().max() < 1e-5:
                break
            noise = (noise * misfit).maximum(1e-4 * squared.mean(0))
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

    def _validated(self, start: Solution, rows: Linearised) -> float:
        """Descends from the evidence's δ on validation loss + ½ log₁₀²(δ / its δ).

        Validation loss alone often falls all the way to δ = ∞, where `epistemic` is 0. The second term, a
        log-normal prior on δ, stops the descent where the gain is no more than noise.
        """
        eigenvalues = (1 / start.posterior.variances - start.precision).clamp(min=0)

        def objective(decades: float) -> float:
            variances = 1 / (eigenvalues + start.precision * 10**decades)
            posterior = Posterior(start.posterior.basis, variances, start.posterior.units)
            return self._predictive_loss(posterior, start.noise, rows) + decades**2 / 2

        best, lowest = 0.0, objective(0.0)
        for direction in (_STEP, -_STEP):
            for step in range(1, _STEPS + 1):
                if (value := objective(step * direction)) >= lowest:
                    break
                best, lowest = step * direction, value
        return start.precision * 10**best

    def _predictive_loss(self, posterior: Posterior, noise: Tensor, rows: Linearised) -> float:
        assert rows.targets is not None
        prediction, variance = rows.outputs, rows.noise(noise)
        if self._task in REGRESSION:
            variance = variance + posterior.spread(rows).variances()
            if self._finds_noise:  # the noise would be refitted under this prior
                variance = variance * (squared_residuals(prediction, rows.targets) / variance).mean(0)
        else:
            normal = matched_normal(_DRAWS, len(posterior.units), generator(0, "prior")).to(prediction)
            parts = [rows[part] for part in chunks(len(rows), cost=_DRAWS * len(posterior.units))]
            draws = (part.outputs + posterior.spread(part).offsets(normal) for part in parts)
            prediction = torch.cat([from_draws(d, ["posterior"], self._task, None).logits for d in draws])
        return float(TASKS[self._task].loss(prediction, rows.targets, variance)[0].sum())


def maximise_evidence(eigenvalues: Tensor, squared_norm: float) -> float:
    """MacKay's condition δ‖θ‖² = Σ λ / (λ + δ). It has one root, found here by bisection on log δ."""
    low, high = 1e-12, 1e12
    while high / low > 1 + 1e-9:
        delta = math.sqrt(low * high)
        if float((eigenvalues / (eigenvalues + delta)).sum()) > delta * squared_norm:
            low = delta
        else:
            high = delta
    return high
