"""From linearised training rows to a posterior, choosing the prior and the noise where they are not given."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._errors import ModelError
from ..._last_layer.linearised import Linearised
from ..._likelihoods.gaussian import log_likelihood
from ..._likelihoods.noise import mean_of, solve_noise, squared_residuals
from ..._model.task import Task
from ..._runtime import budgets
from ..._runtime.chunks import chunks
from ..._runtime.ranks import ALONE, Ranks
from ..curvatures.curvature import Curvature
from ..curvatures.ekfac import EKFAC
from ..curvatures.kfac import KFAC
from ..curvatures.standard import Standard
from ..guard import with_margin
from ..prior import PriorTuner, Trials
from ..spectrum import Spectrum
from .posterior import HeadPosterior
from .trials import head_trials, under

_STEP = 0.2
_WIDER = 20  # more would gain little, and refits converge slowly under a wide prior


@dataclass(frozen=True)
class HeadSolution:
    posterior: HeadPosterior
    eigenvalues: Tensor
    spectrum: Spectrum
    squared_norm: float
    """‖θ‖², for the weights divided by `posterior.prior_scale`."""
    precision: float
    """δ, for the same."""
    noise: Tensor
    """The variance of a regression target, (C,). Ones in the other tasks."""

    @property
    def row_precisions(self) -> Tensor:
        """The prior precision of each row of the weights themselves, (Z,)."""
        return self.precision / self.posterior.prior_scale.square()


class LaplaceFit:
    """Sums curvature in float64. Regression noise, if it is unknown, is divided out afterwards."""

    def __init__(
        self,
        structure: type[Curvature],
        weights: Tensor,
        task: Task,
        noise: Tensor | None,
        ranks: Ranks = ALONE,
    ):
        """`solve` takes in the rows that were added on other `ranks`."""
        self._ranks = ranks
        self._curvature = structure(weights.shape[0], weights.shape[1], weights.device)
        self._weights, self._task = weights, task
        self._finds_noise, n_outputs = task.likelihood.fits_noise and noise is None, task.n_outputs
        self._linear = task.likelihood.in_target_units  # so that the mean of its draws is the model's prediction
        zero = weights.new_zeros((), dtype=torch.float64)
        self._noise = zero.new_ones(n_outputs) if noise is None else noise.to(zero)
        self._moments, self._count = zero.new_zeros(2, weights.shape[1]), 0  # Σ a and Σ a²
        self._counts = zero.new_zeros(n_outputs)  # of each output's targets
        self._standard: Standard | None = None
        self._loss = zero.new_zeros(n_outputs if self._finds_noise else ())  # or, without the noise, Σ residual²
        self._used = torch.zeros(len(weights), dtype=torch.bool, device=weights.device)
        self._feeds: Tensor | None = None  # (C, Z): which outputs each pre-activation reaches, if T is dense

    def add(self, rows: Linearised) -> None:
        for part in self._added(rows, self._curvature):
            assert part.targets is not None
            if self._finds_noise:
                self._loss += (part.outputs - part.targets).square().nansum(0)
            else:
                self._loss += self._task.loss.value(part.outputs, part.targets, part.noise(self._noise)).sum()
            self._moments += torch.stack([part.features.sum(0), part.features.square().sum(0)])
            self._counts += (~part.targets.isnan()).sum(0)
            self._count += len(part)
            reaches = (part.post_head != 0).any(0)
            self._used |= reaches if reaches.ndim == 1 else reaches.any(0)
            if reaches.ndim == 2:
                self._feeds = reaches if self._feeds is None else self._feeds | reaches

    def _added(self, rows: Linearised, *curvatures: Curvature) -> Iterator[Linearised]:
        """The rows in float64, a few at a time, each after its curvature has been added."""
        for some in chunks(len(rows), cost=rows.width, budget=budgets.LARGE_CHUNK):
            part = rows[some].map(Tensor.double)
            features = part.features if self._standard is None else self._standard.features(part.features)
            hessian = part.hessian(self._task.loss, self._noise)
            for curvature in curvatures:
                curvature.add(features, hessian)
            yield part

    def solve(
        self,
        prior: float | str | None,
        *,
        biased: bool,
        training: Linearised | None,
        held_out: Linearised | None,
        again: Iterable[Linearised] | None = None,
        prior_scale: tuple[Tensor, float] | None = None,
        shrunk_later: bool = False,
    ) -> HeadSolution:
        """`training` is a uniform sample of the rows that were added, if `wants_sample`.

        `again` gives all those rows once more. Only EKFAC reads it, and without it makes do with the sample.
        `prior_scale` replaces that of each row of the weights, and their squared norm on that scale.

        `shrunk_later`: the caller guards its draws by shrinking them, which keeps their shape. A classifier's automatic
        prior then has the shape that best tells unfamiliar rows: centred on the features, and wider.
        """
        self._merge()
        if prior is None:
            self._standardise(biased, centres=shrunk_later and not self._linear)
        row_scale, squared_norm = prior_scale or self._prior_scale(prior, biased)
        judged = training if held_out is None else held_out
        judged = judged.map(Tensor.double) if self._finds_noise and judged is not None else None
        if isinstance(self._curvature, EKFAC):
            scale = self._scale(row_scale, self._noise if judged is None else mean_of(_squared(judged)))
            self._second_pass(self._curvature, scale, again, training)
        solution = self._settle(prior if isinstance(prior, float) else None, row_scale, squared_norm, judged)
        if prior is not None:
            return solution
        tuner, delta = PriorTuner(self._task, _STEP, self._finds_noise), solution.precision

        def trials(rows: Linearised) -> Trials:
            return head_trials(solution.posterior, solution.eigenvalues, rows, self._task.likelihood, solution.noise)

        if not self._linear:
            assert training is not None
            guarded = with_margin(tuner.guarded(delta, trials(training), self._count), delta, self._task.likelihood)
            delta = max(delta, guarded / (_WIDER if shrunk_later else 1))
        if held_out is not None:
            delta = tuner.validated(delta, trials(held_out))
        if self._finds_noise and delta != solution.precision:
            return self._settle(delta, row_scale, squared_norm, judged)
        return replace(solution, posterior=under(solution.posterior, solution.eigenvalues, delta), precision=delta)

    def _standardise(self, biased: bool, *, centres: bool) -> None:
        mean, mean_square = self._moments / self._count
        self._standard = Standard.of(
            mean,
            mean_square,
            self._weights,
            biased=biased,
            shifts=self._curvature.shifts,
            centres=centres,
        )
        if self._standard is not None:
            self._curvature.standardise(self._standard)

    def _second_pass(
        self, ekfac: EKFAC, scale: Tensor, again: Iterable[Linearised] | None, sample: Linearised | None
    ) -> None:
        ekfac.fix_basis(scale)
        ekfac = self._curvature = self._ranks.first("the basis", ekfac)
        if again is not None:
            for rows in again:
                deque(self._added(rows, ekfac), 0)
            self._ranks.add_up("the eigenvalues", ekfac.totals())
            return
        assert sample is not None
        plain = KFAC(self._weights.shape[0], self._weights.shape[1], self._weights.device)
        deque(self._added(sample, ekfac, plain), 0)
        ekfac.extrapolate(plain)

    def _merge(self) -> None:
        self._ranks.add_up("the curvature", [*self._curvature.totals(), self._moments, self._counts, self._loss])
        counts, used, feeds = zip(*self._ranks.gather("the rows", (self._count, self._used, self._feeds)), strict=True)
        dense = [own for own in feeds if own is not None]
        self._count, self._used = sum(counts), torch.stack(used).any(0)
        self._feeds = torch.stack(dense).any(0) if dense else None

    def wants_sample(self, prior: float | str | None) -> bool:
        return self._finds_noise or (prior is None and not self._linear)

    def log_evidence(self, solution: HeadSolution) -> float:
        """log p(D | θ̂) − ½δ‖θ‖² − ½ log det(I + H / δ)"""
        fitted = log_likelihood(
            self._task.likelihood, self._loss, self._counts, solution.noise, of_residuals=self._finds_noise
        )
        return fitted - solution.spectrum.negative_log_occam(solution.precision, solution.squared_norm)

    def _prior_scale(self, prior: float | str | None, biased: bool) -> tuple[Tensor, float]:
        """An automatic prior in regression is relative to each output's own weights, so that outputs may differ
        in their units. There the bias counts as if the targets were centred, so that their zero point plays no part.
        """
        relative = self._linear and not isinstance(prior, float)
        standard, mean = self._standard, self._moments[0] / self._count
        mean = mean if standard is None else standard.features(mean)

        def row_norms(weights: Tensor) -> Tensor:
            weights = weights.to(torch.float64, copy=True)
            weights = weights if standard is None else standard.standard_weights(weights)
            if biased and relative:
                weights[:, -1] = -weights[:, :-1] @ mean[:-1]
            return weights.norm(dim=1)

        parts = self._weights.split(max(1, budgets.LARGE_CHUNK // self._weights.shape[1]))
        norms = torch.cat([row_norms(part) for part in parts]) * self._used
        prior_scale = torch.where(norms > 0, norms, 1) if relative else torch.ones_like(norms)
        return prior_scale, float((norms / prior_scale).square().sum())

    def _settle(
        self, precision: float | None, prior_scale: Tensor, squared_norm: float, rows: Linearised | None
    ) -> HeadSolution:
        """With `rows`, under the noise that suits them."""
        latest: deque[HeadSolution] = deque(maxlen=1)

        def solved(noise: Tensor) -> HeadSolution:
            eigenvalues, basis = self._curvature.eigen(self._scale(prior_scale, noise))
            spectrum = Spectrum.of(eigenvalues)
            delta = spectrum.best_precision(squared_norm) if precision is None else precision
            floor = 0.0 if delta else 1e-12 * float(eigenvalues.max()) + 1e-30
            posterior = HeadPosterior(basis, (eigenvalues + (delta + floor)).reciprocal_(), prior_scale, self._standard)
            latest.append(HeadSolution(posterior, eigenvalues, spectrum, squared_norm, delta, noise))
            return latest[0]

        if rows is None or precision == 0:
            return solved(self._noise if rows is None else mean_of(_squared(rows)))
        squared = _squared(rows)

        def misfit(noise: Tensor) -> Tensor:
            return (squared / (noise + solved(noise).posterior.output_variances(rows))).nanmean(0)

        solve_noise(mean_of(squared), misfit, tolerance=1e-5)
        return latest[0]

    def _scale(self, prior_scale: Tensor, noise: Tensor) -> Tensor:
        """`prior_scale` over the noise std of the one output that each row feeds, if that was left out: (Z,)."""
        if not self._finds_noise:
            return prior_scale
        if self._feeds is None:
            return prior_scale / noise.sqrt()
        if (self._feeds.sum(0) > 1).any():
            raise ModelError(
                "The model mixes its outputs after the last layer, so their noise cannot be estimated together with "
                "that layer's posterior. Pass noise_std, for instance the root mean square residual of each output."
            )
        return prior_scale / noise.sqrt()[self._feeds.int().argmax(0)]


def _squared(rows: Linearised) -> Tensor:
    assert rows.targets is not None
    return squared_residuals(rows.outputs, rows.targets)
