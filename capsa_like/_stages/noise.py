"""Corrections to the one noise variance that a method finds for each output of a regression.

- A model that has memorised its training rows gets the noise to expect on new rows (`memorisation.py`).
- Where nothing can tell that noise, the method may make a fit that does without it (`Method.fit_few_rows`).
- Noise that varies along a row, as over the steps of a forecast, gets a factor for each position.
- A stated `noise_std` says how exact the targets are, not how good the model is. The model's error beyond it, the
  misfit, is added to `epistemic`.

Shapes: C outputs at each position.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._core.fit import Fit, FitResult
from .._core.method import NOTHING_NEEDED, Method, check_data, residuals_and_epistemic
from .._core.stage import Readings, Stage
from .._data.checks import RowSample
from .._data.data import Data, Role
from .._errors import DataError, ModelError, TooLargeError
from .._kernel.covariance import safe_sqrt
from .._kernel.output import UncertaintyOutput, with_fields
from .._likelihoods.noise import fit_extra_variance
from .._runtime.state import stored
from .memorisation import UnknownNoiseError, can_memorise, error_on_new_rows, interpolated_inputs, predict_training_rows


@stored("noise factor")
@dataclass(frozen=True)
class NoiseFactor:
    factor: Tensor
    """What multiplies `aleatoric`: (C,) if the model predicts its noise, and otherwise in the shape of a row."""


@stored("misfit")
@dataclass(frozen=True)
class Misfit:
    variance: Tensor
    """The model's mean squared error beyond the stated noise and the method's `epistemic`, (C,)."""


@stored("few rows")
@dataclass(frozen=True)
class FewRows:
    """Marks a fit that `Method.fit_few_rows` made."""


class NoiseCorrection(Stage):
    """The stage that applies what `correct_noise` has found."""

    needs = NOTHING_NEEDED

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        if (misfit := fit.stage_state(Misfit)) is not None:
            layout = fit.task.layout(out.prediction.shape)
            variance = 0 * layout.flatten(out.epistemic) + misfit.variance.to(out.epistemic)  # NaN stays NaN
            out = with_component(out, "misfit", layout.restore(variance).contiguous())
        if (state := fit.stage_state(NoiseFactor)) is None:
            return out
        factor = state.factor.to(out.aleatoric)
        if fit.task.likelihood.predicts_noise:
            layout = fit.task.layout(out.prediction.shape)
            aleatoric = layout.restore(layout.flatten(out.aleatoric) * factor).contiguous()
        elif factor.shape == out.prediction.shape[1:]:
            aleatoric = out.aleatoric * factor
        else:  # rows of another shape than in training keep the common level
            return out
        return with_aleatoric(out, aleatoric)

    def summary(self, fit: Fit) -> str | None:
        if (note := few_rows_note(fit)) is not None or (misfit := fit.stage_state(Misfit)) is None:
            return note
        sizes = ", ".join(f"{std:.3g}" for std in misfit.variance.sqrt().tolist())
        return f"Misfit: the model errs by more than noise_std, so epistemic includes a standard deviation of {sizes}."


def with_aleatoric(out: UncertaintyOutput, aleatoric: Tensor) -> UncertaintyOutput:
    """Return a regression's result with another noise variance."""
    return with_fields(out, aleatoric=aleatoric, total=aleatoric + out.epistemic)


def with_component(out: UncertaintyOutput, name: str, variance: Tensor) -> UncertaintyOutput:
    """Return a regression's result with one more component of `epistemic`."""
    epistemic, components = out.epistemic + variance, out.components | {name: variance}
    total, std = out.aleatoric + epistemic, safe_sqrt(epistemic)
    return with_fields(out, components=components, epistemic=epistemic, total=total, prediction_std=std)


def few_rows_note(fit: Fit) -> str | None:
    """Return the line of a summary which says that the fit, or a member's, is one for few rows."""
    if not any(part.stage_state(FewRows) for part in (fit, *fit.parts)):
        return None
    return (
        'Few rows: their residuals cannot tell the error on new ones, so fit took curvature="lowrank" over all layers. '
        "Its epistemic includes any noise, and is usually too wide. Pass validation for narrower intervals."
    )


def correct_noise(method: Method, result: FitResult, data: Data, validation: Data | None) -> Fit:
    """Return a method's fit with its regression noise corrected, from the residuals that its passes gathered."""
    fit, likelihood = result.fit, result.fit.task.likelihood
    if likelihood.predicts_noise:
        return correct_for_memorisation(method, result, data)
    if not likelihood.fits_noise:
        return fit
    if method.options["noise_std"] is None:
        if validation is not None:
            return _with_noise_by_position(fit, result.validation.sums_by_position)
        return _with_noise_by_position(correct_for_memorisation(method, result, data), result.training.sums_by_position)
    if method.options.get("prior_precision") is not None:  # the user has stated the whole Bayesian model
        return fit
    try:
        misfit = _find_misfit(method, fit, result.training.rows, data, validation)
    except UnknownNoiseError as error:
        return _fit_few_rows(method, result, data, error)
    return fit.with_stage_state(Misfit(misfit.to(fit.noise))) if misfit is not None and misfit.any() else fit


def correct_for_memorisation(method: Method, result: FitResult, data: Data) -> Fit:
    """Return the fit under the noise to expect on new rows. It is the same object if the model has not memorised."""
    fit = result.fit
    sample, model = result.training.rows, method.trained_model(fit)
    if sample is None or not can_memorise(model, method.runner, sample):
        return fit
    if (rows := predict_training_rows(sample, method, fit)) is None:
        return fit
    claimed = rows.aleatoric.mean((0, 1))
    try:
        expected = error_on_new_rows(model, method.runner, fit.task, rows, sample, stated_noise=None)
    except UnknownNoiseError as error:
        return _fit_few_rows(method, result, data, error)
    expected = data.ranks.from_rank_zero("the noise", expected)
    if expected is None or (expected <= claimed).all():
        return fit
    if fit.noise is None:  # the model predicts its own noise
        return fit.with_stage_state(NoiseFactor((expected / claimed).clamp(min=1).to(method.device)))
    noise = fit.noise.maximum(expected.to(fit.noise))
    if not method.assumes_noise:
        return replace(fit, noise=noise)
    if not data.is_repeatable:
        raise DataError(
            "The model has memorised its training targets, and correcting the noise takes a second pass, but the data "
            "can be read only once. Pass validation data, noise_std, or a DataLoader, a Dataset or a list of batches."
        )
    return method.fit(fit.task, data, validation=None, noise=noise).fit


def _fit_few_rows(method: Method, result: FitResult, data: Data, refusal: UnknownNoiseError) -> Fit:
    """Return the method's fit for rows whose residuals say nothing, or raise `refusal` if it has none."""
    if (sample := result.training.rows) is None:
        raise refusal
    try:
        fit = method.fit_few_rows(result.fit, data, sample.targets)
    except (ModelError, TooLargeError) as error:
        raise refusal from error
    if fit is None:
        raise refusal
    return fit.with_stage_state(FewRows())


def with_mean_corrections(fit: Fit, members: Sequence[Fit]) -> Fit:
    """Return the fit of a list of fitted wrappers, with the mean of the members' corrections."""
    factors = [state.factor for member in members if (state := member.stage_state(NoiseFactor))]
    if len({factor.shape for factor in factors}) == 1:
        fit = fit.with_stage_state(NoiseFactor(1 + (torch.stack(factors) - 1).sum(0) / len(members)))
    if variances := [misfit.variance for member in members if (misfit := member.stage_state(Misfit))]:
        fit = fit.with_stage_state(Misfit((torch.stack(variances).sum(0) / len(members)).to(fit.noise)))
    return fit


def _find_misfit(
    method: Method, fit: Fit, sample: RowSample | None, data: Data, validation: Data | None
) -> Tensor | None:
    """Return the variance that `total` lacks on new rows, (C,), or `None` if there is nothing to measure it on."""

    def shortfall(squared: Tensor, epistemic: Tensor) -> Tensor:
        assert fit.noise is not None
        return fit_extra_variance(squared, fit.noise.to(squared) + epistemic)

    if validation is not None and validation.is_repeatable:
        return shortfall(*residuals_and_epistemic(method, fit, validation)[:2])
    if not data.has_targets:
        return None
    if sample is None and data.role is Role.TRAINING and data.is_repeatable:
        sample = check_data(method, fit.task, data).rows
    if sample is None or (rows := predict_training_rows(sample, method, fit)) is None:
        return shortfall(*residuals_and_epistemic(method, fit, data)[:2]) if data.is_repeatable else None
    squared = (rows.targets - rows.predictions).square().where(rows.present, torch.nan)
    epistemic = rows.epistemic.flatten(0, 1)
    misfit, model = shortfall(squared.flatten(0, 1), epistemic), method.trained_model(fit)
    if not can_memorise(model, method.runner, sample):
        return misfit
    if (expected := error_on_new_rows(model, method.runner, fit.task, rows, sample, fit.noise)) is None:
        return misfit
    if (between := interpolated_inputs(rows.inputs)) is not None:  # new rows will fall between the training rows
        out = method.decompose(rows.inputs[0].map(lambda _: between), fit)
        epistemic = fit.task.layout(out.epistemic.shape).flatten(out.epistemic).to(epistemic).nan_to_num()
    return misfit.maximum(shortfall(expected.expand_as(epistemic), epistemic))


def _with_noise_by_position(fit: Fit, sums: Tensor | None) -> Fit:
    """Add a factor for each position in a row, if their noise differs by more than chance.

    `sums` has the count, Σ r² and Σ r⁴ of the residuals at each position. The factor is their mean square over that of
    all positions, shrunk towards 1 by the share of its variance that is sampling noise.
    """
    if sums is None:
        return fit
    layout = fit.task.layout(torch.Size([1, *sums.shape[1:]]))
    counts, squared, fourth = layout.flatten(sums[:, None])  # (positions, C)
    level = squared.sum(0) / counts.sum(0)
    ratios = (squared / counts / level).nan_to_num(1, 1, 1)
    sampling = ((fourth / counts / level.square() - ratios.square()) / (counts - 1)).nan_to_num(torch.inf)
    sampling = sampling.maximum(2 * ratios.square() / counts)  # no less than under normal noise
    spread, by_chance = (ratios - 1).square().mean(0), sampling.masked_fill(counts < 2, torch.nan).nanmean(0)
    significant = spread > by_chance * (1 + 4 * (2 / len(ratios)) ** 0.5)  # four standard deviations of a χ² mean
    if not significant.any():
        return fit
    signal = spread - by_chance
    weights = (signal / (signal + sampling.maximum(by_chance * (counts < 30)))).nan_to_num()
    factor = layout.restore(torch.where(significant, 1 + weights * (ratios - 1), 1))[0].contiguous()
    return fit.with_stage_state(NoiseFactor(factor))
