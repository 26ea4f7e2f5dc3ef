"""Laplace on a last layer, which needs only that layer's features: one forward pass, whatever the outputs.

Gradients in a last layer's weights, which are outer products with its features.

From linearised training rows to a posterior, choosing the prior and the noise where they are not given.

Trials of a last layer's posterior under other priors. They share its eigenvectors, so each is cheap.

A Gaussian over a last layer's weights W (Z, D).
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._autodiff.head_jacobian import Linearised
from .._autodiff.jacobians import FactoredJacobian
from .._autodiff.last_layer import Capture, LastLayer, PositionSample
from .._core.fit import Fit
from .._core.predictive import ByPositions, GaussianOutputs, RowGroup
from .._data.batches import Batch
from .._data.checks import OutputChecks
from .._data.data import Data
from .._errors import ModelError
from .._kernel.covariance import Covariance, matched_normal
from .._kernel.decomposition import Family
from .._likelihoods.gaussian import log_likelihood
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.noise import mean_of, solve_noise, squared_residuals
from .._model.inputs import Inputs
from .._model.task import Task
from .._runtime import budgets, registry
from .._runtime.budgets import chunks, require_draws
from .._runtime.randomness import generator
from .._runtime.ranks import ALONE, Ranks
from .curvatures import CURVATURES, EKFAC, KFAC, Curvature, HeadBasis, KroneckerBasis, Standard
from .engine import Engine, Gradients, Group, Piece, directions, loss_gradients
from .prior import PriorTuner, Spectrum, Trial, Trials, criterion_of_heads, trial_of, with_margin


@dataclass(frozen=True)
class HeadPosterior:
    """The covariance of W / prior_scale is Q diag(variances) Qᵀ, with variances = 1 / (eigenvalues + δ)."""

    basis: HeadBasis
    variances: Tensor
    prior_scale: Tensor
    """(Z,)"""
    standard: Standard | None = None
    """If given, W stands for the weights on the standard features."""

    def features(self, features: Tensor) -> Tensor:
        """As the basis takes them."""
        return features if self.standard is None else self.standard.features(features)

    def weights(self, own: Tensor) -> Tensor:
        """The layer's weights, from those that the basis describes, (..., Z, D)."""
        scaled = self.prior_scale[:, None] * own
        return scaled if self.standard is None else self.standard.weights(scaled)

    def covariance(self, rows: Linearised) -> Covariance:
        """J Σ Jᵀ at each position."""
        return rows.output_covariance(
            self.basis.covariance(self.features(rows.features), self.variances).scaled(self.prior_scale)
        )

    def output_variances(self, rows: Linearised) -> Tensor:
        """diag J Σ Jᵀ, (P, C)."""
        parts = chunks(len(rows), cost=rows.cost(1), budget=budgets.LARGE_CHUNK)
        return torch.cat([self.covariance(rows[part]).variances() for part in parts])

    def changes(self, normal: Tensor) -> Tensor:
        """Standard normal draws (S, Z, D) -> draws of W − Ŵ."""
        return self.weights(self.basis.root_times(normal, self.variances))

    def solve(self, gradients: Tensor) -> Tensor:
        """The covariance times each of S weight matrices, (S, Z, D)."""
        return self.weights(
            self.basis.root_times(self.prior_scale[:, None] * self.features(gradients), self.variances.square())
        )


_DRAWS = 32
_ROWS_PER_DRAW = 128
_FEWEST_ROWS = 64


def under(posterior: HeadPosterior, eigenvalues: Tensor, delta: float) -> HeadPosterior:
    return replace(posterior, variances=(eigenvalues + delta).reciprocal_())


def head_trials(
    posterior: HeadPosterior, eigenvalues: Tensor, rows: Linearised, likelihood: Likelihood, noise: Tensor
) -> Trials:
    draws, width = likelihood.family is not Family.MOMENTS, len(posterior.prior_scale)
    rows = (_thinned(rows, _DRAWS * width) if draws else rows).map(Tensor.double)
    size = _ROWS_PER_DRAW if draws else len(rows)

    def trials(delta: float) -> Iterator[Trial]:
        """Each group of rows has standard draws of its own."""
        own, source = under(posterior, eigenvalues, delta), generator(0, "prior")
        for group in (rows[start : start + size] for start in range(0, len(rows), size)):
            normal = matched_normal(_DRAWS, width, source).to(group.outputs) if draws else None
            for block in chunks(len(group), cost=group.cost(1), budget=budgets.LARGE_CHUNK):
                some = group[block]
                gaussian = GaussianOutputs(
                    some.outputs, own.covariance(some), normal, some.variance, cost=some.cost(_DRAWS)
                )
                yield trial_of(some, gaussian, likelihood, noise)

    return trials


def _thinned(rows: Linearised, each: int) -> Linearised:
    """`each` is the number of logits drawn for one of them."""
    wide = min(2 * _ROWS_PER_DRAW, budgets.WIDE_PRIOR_TRIAL // each)
    order = torch.randperm(len(rows), generator=generator(0, "thinning"), device="cpu")
    return rows[order[: max(budgets.PRIOR_TRIAL // each, wide, _FEWEST_ROWS)]]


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


@dataclass(frozen=True)
class LastLayerGradients:
    layer: LastLayer
    posterior: HeadPosterior
    """In float64."""
    noise: Tensor | None
    sample: PositionSample | None = None

    def sampling(self, seed: int, data: Data) -> "LastLayerGradients":
        return replace(self, sample=PositionSample(seed, data.start))

    def guard_criterion(self, steps: list[Tensor]) -> float:
        assert self.sample is not None
        rows, likelihood = self.sample.rows(), self.layer.task.likelihood
        return criterion_of_heads(rows, self.sample.reservoir.seen, steps[0][:, 0], likelihood, self.noise)

    def zeros(self, count: int) -> list[Tensor]:
        return [self.posterior.variances.new_zeros(count, 1, len(self.posterior.prior_scale), self._n_features)]

    @property
    def _n_features(self) -> int:
        return self.posterior.variances.numel() // len(self.posterior.prior_scale)

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        for labelled, keep, batch in self.layer.labelled_rows(data, None):
            if self.sample:
                self.sample.add(labelled)
            rows = labelled.map(Tensor.double)
            assert rows.targets is not None
            noise = self.noise if rows.variance is None else rows.variance
            preactivations = rows.vjp(loss_gradients(self.layer.task, rows.outputs, rows.targets, noise))
            owners = batch.owners(keep.numel())[keep.flatten().cpu()]
            yield (
                batch,
                [
                    (
                        owners[:, None],
                        [FactoredJacobian(preactivations[:, None, None, None], rows.features[:, None, None])],
                    )
                ],
            )
        if self.sample:
            self.sample.reservoir.merge(data.ranks)

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        parts = []
        for captured in self.layer.captures(inputs):
            rows = captured.rows.map(Tensor.double)
            along = directions(self.layer.task, rows.outputs, captured.layout.shape[0])
            parts.append(torch.einsum("rpz,pd->przd", rows.vjp(along.transpose(0, 1)), rows.features).flatten(0, 1))
        return [torch.cat(parts)[:, None]]

    def solve(self, vectors: list[Tensor]) -> list[Tensor]:
        return [self.posterior.solve(vectors[0][:, 0])[:, None]]


class LastLayerLaplace(Engine):
    _layer: tuple[Fit, LastLayer] | None = None
    _ready: tuple[Fit, torch.dtype, HeadPosterior] | None = None

    def learn(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> Fit:
        settings, prior = self.settings, self.settings.prior_precision
        assert not isinstance(prior, dict)
        layer, weights = LastLayer.find(self.model, self.runner, task, data)
        n_preactivations, n_features = weights.matrix.shape
        structure = settings.curvature or _default_curvature(n_preactivations, n_features, one_a_row=weights.one_a_row)
        self.require_room(
            structure,
            f"for a last layer of {n_preactivations} × {n_features} weights",
            lambda curvature: torch.float64.itemsize * CURVATURES[curvature].peak_values(n_preactivations, n_features),
        )
        laplace = LaplaceFit(CURVATURES[structure], weights.matrix, task, noise, data.ranks)
        held_out, _ = layer.held_out_rows(validation, settings.seed)
        one_pass = CURVATURES[structure].passes > 1 and settings.curvature is None
        sample = self._add(layer, data, laplace, samples=one_pass or laplace.wants_sample(prior))
        again = None if one_pass else (rows for rows, _, _ in layer.labelled_rows(data, None))
        solution = laplace.solve(prior, biased=weights.biased, training=sample, held_out=held_out, again=again)
        posterior = solution.posterior
        tensors = {
            f"basis/{name}": tensor
            for name, tensor in registry.to_stored(posterior.basis).items()
            if tensor is not None
        }
        tensors |= {"variances": posterior.variances, "units": posterior.prior_scale}
        tensors |= registry.to_stored(posterior.standard) if posterior.standard else {}
        tensors = {name: tensor.to(weights.matrix.dtype).contiguous() for name, tensor in tensors.items()}
        tensors["precision"] = solution.row_precisions
        metadata = {"last_layer": layer.spec, "log_evidence": laplace.log_evidence(solution), "curvature": structure}
        return Fit(task, solution.noise if task.likelihood.fits_noise else None, tensors, metadata)

    def _add(self, layer: LastLayer, data: Data, laplace: LaplaceFit, *, samples: bool) -> Linearised | None:
        """One pass. Gives a sample of its positions, if asked for one."""
        sample = PositionSample(self.settings.seed, data.start) if samples else None
        checks = OutputChecks(layer.task, data)
        for rows, _, _ in layer.labelled_rows(data, checks):
            laplace.add(rows)
            if sample:
                sample.add(rows)
        checks.finish()
        if sample is None:
            return None
        sample.reservoir.merge(data.ranks)
        return sample.rows()

    def _posterior(self, fit: Fit, like: Tensor) -> HeadPosterior:
        """The latest is kept for the next call."""
        if (ready := self._ready) is None or ready[0] is not fit or ready[1] != like.dtype:
            with torch.inference_mode(False):
                ready = self._ready = fit, like.dtype, self._restored(fit, like.dtype)
        return ready[2]

    def _restored(self, fit: Fit, dtype: torch.dtype) -> HeadPosterior:
        tensors = {name: tensor.to(dtype) for name, tensor in fit.tensors.items()}
        basis = {name.removeprefix("basis/"): t for name, t in tensors.items() if name.startswith("basis/")}
        standard = registry.from_stored(Standard, tensors) if "shift" in tensors else None
        kind = CURVATURES[fit.metadata["curvature"]].basis
        return HeadPosterior(registry.from_stored(kind, basis), tensors["variances"], tensors["units"], standard)

    def _captures(self, inputs: Inputs, fit: Fit, *, exact: bool) -> Iterator[Capture]:
        if (known := self._layer) is None or known[0] is not fit:
            known = self._layer = fit, LastLayer.of(self.model, self.runner, fit.task, fit.metadata["last_layer"])
        return known[1].captures(inputs, fit.sites, exact=exact)

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        return (self._group(captured, fit) for captured in self._captures(inputs, fit, exact=False))

    def _group(self, captured: Capture, fit: Fit) -> RowGroup:
        rows, posterior = captured.rows, self._posterior(fit, captured.rows.outputs)
        draws = self.settings.link == "mc" and fit.task.family is not Family.MOMENTS

        def at(block: slice) -> GaussianOutputs:
            """A covariance reads all the weights' variances, so it takes more positions at once than draws do."""
            some, normal = rows[block], self.shared_normal(len(posterior.prior_scale), rows.outputs) if draws else None
            cost = some.cost(self.settings.n_samples)
            return GaussianOutputs(some.outputs, posterior.covariance(some), normal, some.variance, cost)

        predictive = ByPositions(at, rows.positions, rows.cost(1), budgets.LARGE_CHUNK)
        return RowGroup(captured.layout, predictive, captured.tapped, captured.rows.outputs)

    def covariance(self, inputs: Inputs, fit: Fit) -> Tensor:
        def covariance(captured: Capture) -> Tensor:
            outputs = captured.rows.outputs
            self.require_covariances(len(outputs), outputs.shape[1], outputs.dtype)
            root = self._posterior(fit, outputs).covariance(captured.rows).root()
            return captured.layout.restore_covariance(root @ root.mT)

        return torch.cat([covariance(captured) for captured in self._captures(inputs, fit, exact=True)])

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        """Draws weights, where the call draws each row's logits: slower, but right between rows."""
        return torch.cat([self._sample(captured, fit) for captured in self._captures(inputs, fit, exact=True)], 1)

    def _sample(self, captured: Capture, fit: Fit) -> Tensor:
        rows, posterior = captured.rows, self._posterior(fit, captured.rows.outputs)
        require_draws(self.settings.n_samples, rows.outputs)
        shape, device = (len(posterior.prior_scale), rows.features.shape[1]), rows.outputs.device
        source, draws = generator(self.settings.seed, "weights", device=device), []
        for part in chunks(self.settings.n_samples, cost=shape[0] * shape[1], budget=budgets.HEAD_DRAWS):
            normal = torch.randn((part.stop - part.start, *shape), generator=source, dtype=torch.float32, device=device)
            draws.append(rows.shifted(posterior.changes(normal.to(rows.outputs))))
        return captured.layout.restore(torch.cat(draws))

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        layer = LastLayer.of(self.model, self.runner, fit.task, fit.metadata["last_layer"])
        posterior = self._posterior(fit, fit.tensors["precision"])
        if not fit.tensors["precision"].any():  # the pseudo-inverse: what has no curvature has no gradient either
            variances = posterior.variances
            posterior = replace(posterior, variances=variances * (variances < 1e11 * variances.min()))
        return LastLayerGradients(layer, posterior, fit.noise)

    def with_scaled_prior(self, fit: Fit, factor: float) -> Fit:
        variances, precision, prior_scale = (fit.tensors[name] for name in ("variances", "precision", "units"))
        added = (factor - 1) * float(precision[0] * prior_scale[0].square())
        return replace(
            fit, tensors=fit.tensors | {"variances": 1 / (1 / variances + added), "precision": factor * precision}
        )

    def perturb(self, fit: Fit, gradients: list[Tensor], normal: Callable[[Tensor], Tensor]) -> None:
        pull = fit.tensors["precision"].sqrt()[:, None] * normal(gradients[0])
        if "shift" in fit.tensors:  # it is on the standard weights
            pull = pull / fit.tensors["scale"] + fit.tensors["shift"] * pull[..., -1:]
        gradients[0] += pull

    def groups(self, fit: Fit) -> list[Group]:
        tensors, structure = fit.tensors, fit.metadata["curvature"]
        if CURVATURES[structure].basis is KroneckerBasis and "basis/results" not in tensors:
            structure += ", diagonal over outputs"
        name = ", ".join(LastLayer.of(self.model, self.runner, fit.task, fit.metadata["last_layer"]).names())
        precisions = tensors["precision"].unique().tolist()
        size = sum(tensor.nbytes for tensor in tensors.values())
        return [
            Group(name, structure, tensors["variances"].numel(), size, precisions[0] if len(precisions) == 1 else None)
        ]


def _default_curvature(n_preactivations: int, n_features: int, *, one_a_row: bool) -> str:
    """The most exact that is cheap for a last layer."""
    if n_preactivations * n_features <= (budgets.DENSE_PARAMETERS if one_a_row else budgets.DENSE_PARAMETERS_ON_TOKENS):
        return "full"
    return "ekfac" if n_preactivations <= budgets.DENSE_HEAD_FACTOR // 8 else "kfac"
