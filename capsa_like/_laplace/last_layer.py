"""Collect the GGN of a linear last layer, in closed form: one forward pass, however many outputs there are.

With pre-activations z = W a, the Jacobian in W is I ⊗ aᵀ, so H = Σₚ Λₚ ⊗ aₚaₚᵀ over the labelled positions p. A
`Linearised` holds P positions: their outputs (P, C), their features a (P, D) and the Jacobian of whatever follows the
layer. Sums are in float64. An unknown regression noise is left out of them, and divided out of each row of W later.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._autodiff.blocks import Block
from .._autodiff.head_jacobian import Linearised
from .._autodiff.last_layer import LastLayer, LastLayerSpec, LastLayerWeights, PositionSample
from .._data.checks import OutputChecks
from .._data.data import Data
from .._errors import ModelError
from .._likelihoods.gaussian import log_likelihood
from .._likelihoods.noise import mse_per_output, squared_residuals
from .._model.task import Task
from .._runtime import budgets
from .._runtime.ranks import Ranks
from .._runtime.state import map_tensors, stored
from .curvatures import CURVATURES, EKFAC, KFAC, Curvature, Full
from .posterior import GGN, Factor, LaplaceState, Standardisation
from .predictive import LastLayerTrials
from .prior import LAST_LAYER_MARGIN, Collected, Search, Solution, solve

_SEARCH = Search(grid_step=0.2, noise_tolerance=1e-5, noise_only_rescales=False, margin=LAST_LAYER_MARGIN)
_BOOTSTRAP_WIDENING = 20  # a larger factor would gain little, and refits converge slowly under a wide prior


@stored("last-layer laplace")
@dataclass(frozen=True)
class LastLayerState(LaplaceState):
    """A posterior with one factor, over the weights (1, Z, D) of this layer."""

    layer: LastLayerSpec


class LastLayerCollector:
    """Makes the passes over the data for a linear last layer."""

    def __init__(self, layer: LastLayer, weights: LastLayerWeights, options: Mapping[str, Any]):
        """`options` are those of `LaplaceWrapper`."""
        self.layer, self.weights, self.options = layer, weights, options
        self.description = "for a last layer of {} × {} weights".format(*weights.matrix.shape)
        self.curvature = CURVATURES[options["curvature"] or self._default_curvature()]

    def _default_curvature(self) -> str:
        """Return the most exact structure that is cheap."""
        matrix, one_per_row = self.weights.matrix, self.weights.one_position_per_row
        if matrix.numel() <= (budgets.DENSE_PARAMETERS if one_per_row else budgets.DENSE_PARAMETERS_ON_TOKENS):
            return "full"
        return "ekfac" if len(matrix) <= budgets.DENSE_HEAD_FACTOR // 8 else "kfac"

    def peak_bytes(self, curvature: type[Curvature]) -> int:
        return torch.float64.itemsize * curvature.peak_values(*self.weights.matrix.shape)

    def collect(self, data: Data, validation: Data | None, noise: Tensor | None) -> Collected:
        """Sample the validation data, and sum the GGN over the training data."""
        layer, prior, seed = self.layer, self.options["prior_precision"], self.options["seed"]
        held_out, validation_residuals = layer.held_out_rows(validation, seed)
        sums, checks = _Sums(self.curvature, layer, self.weights, noise), OutputChecks(layer.task, data)
        # By default the data is read once, so EKFAC makes its second pass over a sample.
        extrapolates = self.curvature.passes > 1 and self.options["curvature"] is None
        # A classifier's automatic prior is tried on a sample, to see that its draws keep the predictions.
        is_guarded = prior is None and not layer.task.likelihood.in_target_units
        sample = PositionSample(seed, data.start) if extrapolates or is_guarded or sums.estimates_noise else None
        for rows, _, _ in layer.labelled_rows(data, checks):
            sums.add(rows)
            if sample is not None:
                sample.add(rows)
        training_residuals = checks.finish()
        if sample is not None:
            sample.reservoir.merge(data.ranks)
        sums.merge(data.ranks)

        collected = sums.finish(prior, None if sample is None else sample.rows(), held_out)
        if self.curvature.passes > 1:
            all_rows = None if extrapolates else (rows for rows, _, _ in layer.labelled_rows(data, None))
            collected = collected.with_corrected_eigenvalues(all_rows, data.ranks)
        return replace(collected, training_residuals=training_residuals, validation_residuals=validation_residuals)


class _Sums:
    """The running sums of one pass: the curvature, the loss and the features' moments."""

    def __init__(self, curvature: type[Curvature], layer: LastLayer, weights: LastLayerWeights, noise: Tensor | None):
        task = layer.task
        n_preactivations, n_features = weights.matrix.shape
        zero = weights.matrix.new_zeros((), dtype=torch.float64)
        self.layer, self.weights, self.task = layer, weights, task
        self.estimates_noise = task.likelihood.fits_noise and noise is None
        self.noise = zero.new_ones(task.n_outputs) if noise is None else noise.to(zero)
        self.curvature = curvature.for_last_layer(Block("last", "product", 1, n_preactivations, n_features), zero)
        self.loss = zero.new_zeros(task.n_outputs if self.estimates_noise else ())  # without the noise, Σ residual²
        self.moments = zero.new_zeros(2, n_features)  # Σ a and Σ a²
        self.n_positions = 0
        self.n_targets = zero.new_zeros(task.n_outputs)
        self.used = zero.new_zeros(n_preactivations, dtype=torch.bool)  # whether a row of W reaches any output
        self.feeds: Tensor | None = None  # (C, Z): the outputs that each row reaches, if the layer's outputs are mixed

    def add(self, rows: Linearised) -> None:
        for part in _float64_chunks(rows):
            assert part.targets is not None
            self.curvature.add_features(part.features, part.hessian(self.task.loss, self.noise))
            if self.estimates_noise:
                self.loss += (part.outputs - part.targets).square().nansum(0)
            else:
                self.loss += self.task.loss.value(part.outputs, part.targets, part.noise(self.noise)).sum()
            self.moments += torch.stack([part.features.sum(0), part.features.square().sum(0)])
            self.n_positions += len(part)
            self.n_targets += (~part.targets.isnan()).sum(0)
            reaches = (part.post_head != 0).any(0)
            self.used |= reaches if reaches.ndim == 1 else reaches.any(0)
            if reaches.ndim == 2:
                self.feeds = reaches if self.feeds is None else self.feeds | reaches

    def merge(self, ranks: Ranks) -> None:
        """Add the sums of the other ranks."""
        ranks.all_reduce("the curvature", [*self.curvature.totals(), self.moments, self.n_targets, self.loss])
        counts, used, feeds = zip(*ranks.gather("the rows", (self.n_positions, self.used, self.feeds)), strict=True)
        masks = [mask for mask in feeds if mask is not None]
        self.n_positions, self.used = sum(counts), torch.stack(used).any(0)
        self.feeds = torch.stack(masks).any(0) if masks else None

    def finish(
        self, prior: float | str | None, training: Linearised | None, held_out: Linearised | None, centre: bool = False
    ) -> "_CollectedLastLayer":
        """Return what `prior.py` needs from the sums: the scale and the norm of the weights, and a first noise.

        `prior` is δ, "evidence", "evidence_per_layer", or `None` for the automatic prior, which also standardises
        features in extreme units. With `centre`, it always centres them. `training` and `held_out` are uniform samples.
        """
        is_regression = self.task.likelihood.in_target_units
        standardisation = None
        if prior is None:
            mean, mean_square = self.moments / self.n_positions
            weights, may_shift = self.weights, self.curvature.follows_shifts
            standardisation = Standardisation.of(
                mean, mean_square, weights.matrix, biased=weights.biased, may_shift=may_shift, centre=centre
            )
        if standardisation is not None:
            self.curvature.standardise(standardisation)
        # Unless δ is a number, a regression's prior is relative to each output's weights, so their units may differ.
        relative = is_regression and not isinstance(prior, float)
        norms = self._row_norms(standardisation, centred_targets=relative)
        prior_scale = torch.where(norms > 0, norms, 1) if relative else torch.ones_like(norms)
        noise = self.noise
        if self.estimates_noise:
            rows = training if held_out is None else held_out
            assert rows is not None and rows.targets is not None
            noise = mse_per_output(squared_residuals(rows.outputs, rows.targets))
        return _CollectedLastLayer(
            task=self.task,
            prior=[prior] if isinstance(prior, float) else prior,
            search=replace(_SEARCH, guarded=not is_regression),  # averaging cannot move a linear regression's mean
            squared_norms=[float((norms / prior_scale).square().sum())],
            noise=noise,
            estimates_noise=self.estimates_noise and prior != 0,  # with no prior, the mean squared residual stands
            n_positions=self.n_positions,
            has_validation=held_out is not None,
            sums=self,
            curvature=self.curvature,
            prior_scale=prior_scale,
            standardisation=standardisation,
            training=training,
            held_out=held_out,
        )

    def _row_norms(self, standardisation: Standardisation | None, *, centred_targets: bool) -> Tensor:
        """Return the norm of each row of W, (Z,). With `centred_targets`, the targets' zero point plays no part."""
        matrix, mean = self.weights.matrix, self.moments[0] / self.n_positions
        norms = []
        if standardisation is not None:
            mean = standardisation.features(mean)
        for part in matrix.split(max(1, budgets.LARGE_CHUNK // matrix.shape[1])):
            part = part.to(torch.float64, copy=True)
            if standardisation is not None:
                part = standardisation.weights(part)
            if self.weights.biased and centred_targets:
                part[:, -1] = -part[:, :-1] @ mean[:-1]
            norms.append(part.norm(dim=1))
        return torch.cat(norms) * self.used


@dataclass(frozen=True)
class _CollectedLastLayer(Collected):
    """The finished sums, which are diagonalised anew for each noise, and samples of the cached rows."""

    sums: _Sums
    curvature: Curvature
    """The curvature to diagonalise: the one in `sums`, or EKFAC's corrected eigenvalues after its second pass."""
    prior_scale: Tensor
    """(Z,)"""
    standardisation: Standardisation | None
    training: Linearised | None
    held_out: Linearised | None

    def ggn(self, noise: Tensor) -> GGN:
        eigens = [self.curvature.eigen(self._row_scale(noise))]
        prior_scales, sizes = [self.prior_scale[None, :, None]], [self.curvature.block.size]
        return self.curvature.decomposition(eigens, prior_scales, sizes, torch.float64, self.standardisation)

    def log_likelihood(self, noise: Tensor) -> float:
        sums = self.sums
        return log_likelihood(self.task.likelihood, sums.loss, sums.n_targets, noise, of_residuals=sums.estimates_noise)

    def trials(self, *, held_out: bool) -> LastLayerTrials:
        rows = self.held_out if held_out else self.training
        assert rows is not None
        return LastLayerTrials(rows, len(self.prior_scale), self.task.likelihood)

    def state(self, solution: Solution, log_evidence: float | None) -> LastLayerState:
        sums, dtype = self.sums, self.sums.weights.matrix.dtype
        posterior = map_tensors(lambda tensor: tensor.to(dtype).contiguous(), solution.posterior)
        precisions = self.prior_precision(solution) / self.prior_scale.square()
        return LastLayerState(sums.curvature.name, posterior, precisions, log_evidence, sums.layer.spec)

    def prior_precision(self, solution: Solution) -> float:
        """Return δ. It is 0 if that was asked for, though the posterior has a tiny one in its place."""
        return self.prior[0] if isinstance(self.prior, list) else solution.deltas[0]

    def with_corrected_eigenvalues(self, all_rows: Iterable[Linearised] | None, ranks: Ranks) -> "_CollectedLastLayer":
        """Make EKFAC's second pass, which sums the diagonal of H in the eigenbasis that KFAC's first pass has found.

        It reads `all_rows`. Without those it reads the training sample, and multiplies KFAC's eigenvalues for
        all the data by the ratio of the true ones to KFAC's on that sample.
        """
        ekfac = self.curvature
        assert isinstance(ekfac, EKFAC)
        corrected = ranks.from_rank_zero("the basis", ekfac.second_pass(ekfac, self._row_scale(self.noise)))
        if all_rows is not None:
            for rows in all_rows:
                _add_rows([corrected], rows, self.task, self.sums.noise, self.standardisation)
            ranks.all_reduce("the eigenvalues", corrected.totals())
        else:
            assert self.training is not None
            on_sample = KFAC.for_last_layer(ekfac.block, ekfac.like)
            _add_rows([corrected, on_sample], self.training, self.task, self.sums.noise, self.standardisation)
            ekfac.extrapolate(corrected, on_sample)
        return replace(self, curvature=corrected)

    def _row_scale(self, noise: Tensor) -> Tensor:
        """Return the prior scale, (1, Z, 1), over the noise std of each row's output if the sums left that out."""
        scale, feeds = self.prior_scale, self.sums.feeds
        if self.sums.estimates_noise:
            if feeds is not None and (feeds.sum(0) > 1).any():
                raise ModelError(
                    "The model mixes its outputs after the last layer, so their noise cannot be estimated together "
                    "with that layer's posterior. Pass noise_std, for instance the root mean square residual of each "
                    "output."
                )
            scale = scale / (noise if feeds is None else noise[feeds.int().argmax(0)]).sqrt()
        return scale[None, :, None]


@dataclass(frozen=True)
class HeadSolution:
    """What the head bootstrap takes from Laplace, in float64: a prior, a noise, and coordinates for its refits."""

    factor: Factor
    prior_scale: Tensor
    """(Z,)"""
    precision: float
    """δ, for the weights divided by `prior_scale`."""
    noise: Tensor
    """The variance of a regression's targets, (C,). Ones in other tasks."""

    @property
    def row_precisions(self) -> Tensor:
        """The prior precision of each row of the weights themselves, (Z,)."""
        return self.precision / self.prior_scale.square()

    def with_full_ggn(self, rows: Linearised, task: Task) -> "HeadSolution":
        """Return the solution with the full GGN of `rows` in place of KFAC."""
        factor = self.factor
        full = Full(Block("last", "product", *factor.variances.shape), factor.variances)
        _add_rows([full], rows, task, self.noise, factor.standardisation)
        scale = factor.basis.prior_scale
        ggn = full.decomposition([full.eigen(scale)], [scale], [full.block.size], torch.float64, factor.standardisation)
        return replace(self, factor=ggn.posterior([self.precision or ggn.least_precision()]).factors[0])


def solve_on_rows(
    layer: LastLayer,
    weights: LastLayerWeights,
    rows: Linearised,
    held_out: Linearised | None,
    *,
    prior: float | None,
    noise: Tensor | None,
    prior_scale: tuple[Tensor, float] | None = None,
) -> HeadSolution:
    """Fit KFAC to cached rows, for the head bootstrap. `prior_scale` may replace the scale (Z,) and ‖θ̂‖² on it.

    The bootstrap later shrinks its members towards the model until they keep its predictions, so here the prior need
    not be tight enough for that. A classifier's automatic prior is chosen to detect out-of-distribution rows instead:
    it is centred on the features, and δ may be `_BOOTSTRAP_WIDENING` times smaller.
    """
    sums = _Sums(KFAC, layer, weights, noise)
    sums.add(rows)
    collected = sums.finish(prior, rows, held_out, centre=not layer.task.likelihood.in_target_units)
    collected = replace(collected, search=replace(collected.search, widening=_BOOTSTRAP_WIDENING))
    if prior_scale is not None:
        collected = replace(collected, prior_scale=prior_scale[0], squared_norms=[prior_scale[1]])
    solution = solve(collected)
    factor = solution.posterior.factors[0]
    return HeadSolution(factor, collected.prior_scale, collected.prior_precision(solution), solution.noise)


def _add_rows(
    curvatures: list[Curvature], rows: Linearised, task: Task, noise: Tensor, standardisation: Standardisation | None
) -> None:
    for part in _float64_chunks(rows):
        features = part.features if standardisation is None else standardisation.features(part.features)
        hessian = part.hessian(task.loss, noise)
        for curvature in curvatures:
            curvature.add_features(features, hessian)


def _float64_chunks(rows: Linearised) -> Iterator[Linearised]:
    return (part.map(Tensor.double) for part in rows.chunks(rows.width))
