"""Calibration of a regression, which multiplies each output's noise variance by a factor.

- "temperature": one gain for each output.
- "noise": also a factor whose log is linear in the features. Ridge Gamma regressions of the squared residuals give
  candidates, under several penalties and raised to several powers. Held-out rows weigh those, so that few rows leave
  the factor near a constant.
- "dispersion": counts get the variance rate · (gain + quadratic · rate), where Poisson's is the rate.

A candidate's optimism is how many times larger its z-scores are on new rows than on those that fitted it.

Shapes: N positions, D features and C outputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method
from .._core.pipeline import Pipeline
from .._core.stage import Learner, ObservedBatch, Sets, Stage
from .._errors import OptionError
from .._kernel.distributions import negative_binomial_nll
from .._likelihoods.noise import solve_noise, squared_residuals
from .._runtime import budgets
from .._runtime.state import stored
from . import cross_validation as cv
from .cross_validation import CalibrationState, Candidate
from .features import Rows, Sample, covariance, map_rows, sketch_features

_MARGIN_ERRORS, _TRAINING_MARGIN_ERRORS = 1.0, 2.0  # standard errors by which a candidate has to win
_DISPERSION_NATS = 2.0  # by which "dispersion" has to win

_PENALTIES = (0.003, 0.03, 0.3, 3.0)  # for each row, on standardised features
_POWERS = torch.linspace(0, 1.5, 11, dtype=torch.float64, device="cpu")
_N_COMPONENTS = 128
_SCORING_STEPS = 20
_MAX_RATIO = 25.0  # a squared residual counts as at most this many times its variance
_EXTREME_SHARE = 0.01  # of the rows at each end, beyond which the factor stops changing
_MIN_QUIET_ROWS = 20  # the least noisy rows, which all get the lowest factor
_MANY_POSITIONS = 2000  # from which on the optimism is too small to matter
_OOD_START, _OOD_END = 5.0, 8.0  # the novelties between which a low factor rises to the mean


@stored("local noise factor")
@dataclass(frozen=True)
class LocalFactor:
    """The factor exp((features − origin) · weights) on each output's noise, with its log held within `limits`."""

    origin: Tensor
    weights: Tensor
    """(D, C)"""
    limits: Tensor
    """(2, C)"""
    mean: Tensor | None = None
    """The mean factor of the held-out rows, (C,), to which a low one rises far from those rows."""
    lowest: Tensor | None = None
    """Their lowest log factor before the limits, (C,)."""

    def at(self, features: Tensor) -> Tensor:
        """Return the factor, (N, C). Nothing says that the noise goes on falling past `lowest`, so it rises again."""
        logs, (low, high) = (features - self.origin) @ self.weights, self.limits
        factor = logs.maximum(low).minimum(high).exp()
        if self.lowest is None:
            return factor
        return self._raised(factor, 2 * (self.lowest - logs) / (high - low).clamp(min=1e-6))

    def raised_by_novelty(self, factor: Tensor, novelty: Tensor) -> Tensor:
        """Raise the factor (N, C) to at least its mean in the rows whose `novelty` (rows,) is high."""
        by_row = factor.unflatten(0, (novelty.shape[0], factor.shape[0] // max(1, novelty.shape[0])))
        return self._raised(by_row, (novelty[:, None, None] - _OOD_START) / (_OOD_END - _OOD_START)).flatten(0, 1)

    def _raised(self, factor: Tensor, share: Tensor) -> Tensor:
        """Return at least `share` of the mean factor. While candidates are being fitted there is no mean."""
        return factor if self.mean is None else factor.maximum(share.clamp(0, 1) * self.mean)


@stored("noise scaling")
@dataclass(frozen=True)
class NoiseScaling:
    """Turns a noise variance v into v · gain · local factor, or for counts into v · (gain + quadratic · v)."""

    gain: Tensor
    """(C,)"""
    local: LocalFactor | None = None
    quadratic: Tensor | None = None

    def apply(self, variance: Tensor, local_factor: Tensor | None, novelty: Tensor | None) -> Tensor:
        """Return the calibrated variance, (N, C). `local_factor` is from `local.at`."""
        if self.quadratic is not None:
            return variance * (self.gain + self.quadratic * variance)
        if self.local is None or local_factor is None:
            return variance * self.gain
        if novelty is not None:
            local_factor = self.local.raised_by_novelty(local_factor, novelty)
        return variance * (self.gain * local_factor)


@dataclass(frozen=True)
class _Residuals(Rows):
    ids: Tensor
    features: Tensor
    """(N, D), with no columns unless "noise" is tried."""
    squared: Tensor
    """(N, C), with NaN where there is no target."""


@dataclass(frozen=True)
class _ScoredRows(_Residuals):
    """Residuals with the wrapper's variances, on which candidates are fitted and compared. All are (N, C)."""

    targets: Tensor
    noise: Tensor
    epistemic: Tensor

    def total(self, factor: Tensor | float) -> Tensor:
        return self.noise * factor + self.epistemic


class NoiseCalibrator(Learner):
    """Fits a regression's calibration on the held-out rows, or else on the training rows, where it only widens."""

    def __init__(
        self, requested: str, method: Method, inner: Sequence[Stage], fit: Fit, sets: Sets, one_position_per_row: bool
    ):
        likelihood = fit.task.likelihood
        if requested == "noise" and not likelihood.fits_noise:
            raise OptionError('method="noise" is for a model with no variance output. Use "temperature" or "auto".')
        self._requested, self._fit, self._held_out = requested, fit, sets.labelled_held_out
        self._one_position_per_row = one_position_per_row
        self._has_counts = not (likelihood.fits_noise or likelihood.predicts_noise)
        self.reads_features = likelihood.fits_noise and requested != "temperature"
        self.reads_training = self.reads_features or self._held_out is None
        self._pipeline = Pipeline(method, tuple(stage for stage in inner if not stage.needs.data))
        max_rows = min(budgets.NOISE_RESIDUALS // fit.task.n_outputs, budgets.SAMPLED_ROWS)
        self._sample = Sample[_ScoredRows](self._held_out or sets.first, method.seed, budgets.RESERVOIR, max_rows)
        self._training_sample: Sample[_Residuals] | None = None
        if self._held_out and sets.training and sets.training.has_targets:
            self._training_sample = Sample(sets.training, method.seed, budgets.RESERVOIR, max_rows)

    def observe(self, observed: ObservedBatch, *, held_out: bool) -> None:
        # Candidates are scored on the held-out rows if there are any, and otherwise on the training rows.
        layers, is_scored = observed.layers, held_out == (self._held_out is not None)
        if (sample := self._sample if is_scored else self._training_sample) is None:
            return
        n_features = min(layers.features.shape[1], budgets.MAX_FEATURES)
        at = observed.labelled[sample.choose(len(observed.labelled), n_features)]
        if not len(at):
            return
        ids, targets = observed.ids_at(at), observed.targets[at]
        features = sketch_features(layers.features[at]) if self.reads_features else targets[:, :0]
        if is_scored:
            out = layers.layout.flatten_output(self._pipeline.decompose(observed.batch.inputs, self._fit))
            squared = squared_residuals(out.prediction[at], targets)
            self._sample.add(_ScoredRows(ids, features, squared, targets, out.aleatoric[at], out.epistemic[at]))
        elif self._training_sample is not None:
            self._training_sample.add(_Residuals(ids, features, squared_residuals(layers.outputs[at], targets)))

    def state(self, fit: Fit) -> CalibrationState | None:
        rows, held_out = self._sample.rows(), self._held_out is not None
        if self._held_out is not None:
            cv.require_enough_rows("CalibrationWrapper", rows.ids, self._held_out, fit.task, by_position=True)
        elif len(rows.ids.unique()) < cv.MIN_HELD_OUT:
            return None
        if self.reads_features and self._one_position_per_row:
            rows = rows[cv.distinct_rows(rows.features, rows.ids)]
        dtype = rows.noise.dtype
        rows = map_rows(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, rows)
        candidates = _count_candidates(rows) if self._has_counts else _gain_candidates(rows, held_out=held_out)
        if self.reads_features:
            training = [] if self._training_sample is None else [self._training_sample.rows()]
            candidates["noise"] = _local_candidate(rows, training)
        method = self._requested if held_out and self._requested != "auto" else cv.best_candidate(candidates, rows.ids)
        return cv.calibration_state(candidates, method, dtype, held_out=held_out)


def _gain_candidates(rows: _ScoredRows, *, held_out: bool) -> dict[str, Candidate]:
    def fit_scaling(part: _ScoredRows) -> NoiseScaling:
        return NoiseScaling(_fit_gain(part, factor=1.0).clamp(min=0 if held_out else 1))

    losses = _gaussian_nll(rows, _out_of_fold_factors(rows, fit_scaling))
    margin = _MARGIN_ERRORS if held_out else _TRAINING_MARGIN_ERRORS
    temperature = Candidate(fit_scaling(rows), losses, margin_errors=margin)
    return {"none": Candidate(None, _gaussian_nll(rows, factor=1.0)), "temperature": temperature}


def _local_candidate(rows: _ScoredRows, training: list[_Residuals]) -> Candidate:
    """Fit "noise". Regressions are fitted on any training rows, and on the held-out ones in case of memorisation."""
    origin, basis = _principal_components(torch.cat([part.features.double() for part in (rows, *training)]))
    rows = replace(rows, features=(rows.features - origin) @ basis)
    from_training = [_gamma_regressions((part.features - origin) @ basis, part.squared) for part in training]

    def fit_scaling(part: _ScoredRows) -> NoiseScaling:
        features, squared = part.features, part.squared
        out_of_fold = features.new_empty(len(_PENALTIES), *squared.shape)
        for fold in cv.make_folds(part.ids):
            out_of_fold[:, fold] = features[fold] @ _gamma_regressions(features[~fold], squared[~fold])
        logs = torch.cat([*(features @ weights for weights in from_training), out_of_fold])
        powers = _posterior_powers(part, logs)[:, None]
        weights = (powers * torch.cat([*from_training, _gamma_regressions(features, squared)])).sum(0)
        limits = _limits(features @ weights)
        gain = _fit_gain(part, (powers * logs).sum(0).clamp(*limits).exp())
        return NoiseScaling(gain, LocalFactor(origin.new_zeros(()), weights, limits))

    def mean_z_score(factors: Tensor) -> Tensor:
        return (rows.squared / rows.total(factors)).sqrt().nanmean()

    factors, scaling, optimism = _out_of_fold_factors(rows, fit_scaling), fit_scaling(rows), 1.0
    if len(factors) < _MANY_POSITIONS:
        optimism = float((mean_z_score(factors) / mean_z_score(_factors(rows, scaling))).nan_to_num(1, 1).clamp(min=1))
    assert scaling.local is not None
    weights, limits = scaling.local.weights, scaling.local.limits
    logs = rows.features @ weights
    local = LocalFactor(origin, basis @ weights, limits, logs.clamp(*limits).exp().mean(0), logs.amin(0))
    losses = _gaussian_nll(rows, factors)
    return Candidate(NoiseScaling(scaling.gain, local), losses, margin_errors=_MARGIN_ERRORS, optimism=optimism)


def _factors(rows: _ScoredRows, scaling: NoiseScaling) -> Tensor:
    return scaling.gain if scaling.local is None else scaling.gain * scaling.local.at(rows.features)


def _out_of_fold_factors(rows: _ScoredRows, fit_scaling: Callable[[_ScoredRows], NoiseScaling]) -> Tensor:
    """Return each position's factor (N, C) under a scaling that was fitted on the other folds."""
    factors = torch.empty_like(rows.squared)
    for fold in cv.make_folds(rows.ids):
        factors[fold] = _factors(rows[fold], fit_scaling(rows[~fold]))
    return factors


def _gaussian_nll(rows: _ScoredRows, factor: Tensor | float) -> Tensor:
    total = rows.total(factor)
    return (rows.squared / total + (2 * math.pi * total).log()).nanmean(1) / 2


def _fit_gain(rows: _ScoredRows, factor: Tensor | float) -> Tensor:
    """Return the gain on `factor` at which each output's squared residuals, divided by `total`, average 1."""
    noise = rows.noise * factor

    def mean_ratio(gain: Tensor) -> Tensor:
        return (rows.squared / (gain * noise + rows.epistemic)).nanmean(0).nan_to_num(1)

    return solve_noise((rows.squared / noise).nanmean(0).nan_to_num(1), mean_ratio, tolerance=1e-8, min_share=0.1)


def _principal_components(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean, and the map from centred features to the leading components of the standardised ones."""
    mean, std = features.mean(0), features.std(0)
    scale = torch.where(std > 1e-6 * features.abs().amax(0), 1 / std.clamp(min=0.1 * float(std.mean())), 0)
    return mean, scale[:, None] * torch.linalg.eigh(covariance((features - mean) * scale))[1][:, -_N_COMPONENTS:]


def _limits(logs: Tensor) -> Tensor:
    """Return the quantiles at which log factors (..., N, C) are clamped. Too small a noise is the worse error."""
    low = min(0.4, max(_EXTREME_SHARE, _MIN_QUIET_ROWS / logs.shape[-2]))
    return logs.quantile(logs.new_tensor([low, 1 - _EXTREME_SHARE]), -2)


def _gamma_regressions(features: Tensor, squared: Tensor) -> Tensor:
    """Return the weights of log E[r²] on the features, (penalties, D, C), by Fisher scoring with its fixed matrix."""
    centred = features - features.mean(0)
    values, basis = torch.linalg.eigh(covariance(centred))
    rotated, penalties = centred @ basis, values.new_tensor(_PENALTIES)[:, None, None]
    weights = values.new_zeros(len(_PENALTIES), len(values), squared.shape[1])
    for _ in range(_SCORING_STEPS):
        ratios = squared / (rotated @ weights).clamp(-20, 20).exp()
        ratios = (ratios / ratios.nanmean(1, keepdim=True)).clamp(max=_MAX_RATIO)
        gradient = rotated.T @ (ratios / ratios.nanmean(1, keepdim=True) - 1).nan_to_num() / len(squared)
        weights += 0.5 * (gradient - penalties * weights) / (values[:, None] + penalties)
    return basis @ weights


def _posterior_powers(rows: _ScoredRows, logs: Tensor) -> Tensor:
    """Return the posterior mean of the power of each of K candidate log factors (K, N, C), as (K, C)."""
    logs, powers, present = logs.clamp(*_limits(logs)[:, :, None]), _POWERS.to(logs), ~rows.squared.isnan()
    nll, tail_weights = [], []
    for power in powers:
        total = rows.total((power * logs).exp())
        ratios = rows.squared / total
        level = ratios.nanmean(1)
        nll.append((present.sum(0) * level.log() + (total.log() * present).sum(1)) / 2)
        tail_weights.append((ratios / level[:, None] - 1).square().nanmean(1) / 2)
    # A difference in NLL means less under heavy tails, and where rows depend on each other.
    temperature = torch.stack(tail_weights).amin((0, 1)).clamp(min=1)
    temperature = temperature * cv.design_effect((rows.squared / rows.noise).sqrt().nanmean(1), rows.ids)
    posterior = (-torch.stack(nll) / temperature - powers[:, None, None]).nan_to_num().flatten(0, 1).softmax(0)
    return (powers[:, None, None] * posterior.unflatten(0, (len(powers), -1))).sum(0)


def _count_candidates(rows: _ScoredRows) -> dict[str, Candidate]:
    poisson = _count_nll(rows, gain=1.0, quadratic=0.0)
    losses = torch.empty_like(poisson)
    for fold in cv.make_folds(rows.ids):
        losses[fold] = _count_nll(rows[fold], *_fit_dispersion(rows[~fold]))
    gain, quadratic = _fit_dispersion(rows)
    dispersion = Candidate(NoiseScaling(gain, quadratic=quadratic), losses, margin_nats=_DISPERSION_NATS)
    return {"none": Candidate(None, poisson), "dispersion": dispersion}


def _count_nll(rows: _ScoredRows, gain: Tensor | float, quadratic: Tensor | float) -> Tensor:
    """Return the NLL at each position, under the variance rate · (gain + quadratic · rate) + epistemic."""
    rate, counts = rows.noise.clamp(min=1e-30), rows.targets.nan_to_num()
    excess = (gain - 1 + quadratic * rate + rows.epistemic / rate).clamp(min=1e-8)
    return negative_binomial_nll(counts, rate / excess, excess).masked_fill(rows.targets.isnan(), 0).sum(1)


def _fit_dispersion(rows: _ScoredRows) -> tuple[Tensor, Tensor]:
    """Return each output's gain and quadratic term, at the MAP under a wide prior on their logs."""
    mean_rate = rows.noise.mean(0).clamp(min=1e-30)

    def terms(logs: Tensor) -> tuple[Tensor, Tensor]:
        linear, quadratic = logs.clamp(-20, 20).exp()
        return 1 + linear, quadratic / mean_rate

    def objective(logs: Tensor) -> Tensor:
        return (_count_nll(rows, *terms(logs)).sum() + (logs / 4).square().sum() / 2) / len(rows.noise)

    return terms(cv.minimise(objective, mean_rate.new_zeros(2, len(mean_rate)), tolerance=1e-7))
