"""Corrections to the one noise level that a method finds for each output of a regression.

The model's error beyond a stated noise. `noise_std` says how exact the targets are, not how good the model is.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._core.fit import Fit, FitResult
from .._core.method import NOTHING_NEEDED, Method, check_data, residuals_and_epistemic
from .._core.stage import Readings, Stage
from .._data.checks import RowSample
from .._data.data import Data, Role
from .._errors import DataError
from .._kernel.covariance import safe_sqrt
from .._kernel.output import UncertaintyOutput
from .._likelihoods.noise import fit_misfit
from .memorisation import NoiseRows, can_memorise, error_on_new_rows, mixtures_of, results_on

MISFIT = "misfit"


def find_misfit(
    method: Method, fit: Fit, sample: RowSample | None, data: Data, validation: Data | None
) -> Tensor | None:
    """The variance that `total` lacks on new rows, (C,). `None` if there is nothing to measure it on."""
    assert fit.noise is not None
    if validation is not None and validation.repeats:
        return _shortfall(*residuals_and_epistemic(method, fit, validation)[:2], fit.noise)
    if not data.has_targets:
        return None
    if sample is None and data.role is Role.TRAINING and data.repeats:
        sample = check_data(method, fit.task, data).rows
    if sample is None or (rows := results_on(sample, method, fit)) is None:
        return _shortfall(*residuals_and_epistemic(method, fit, data)[:2], fit.noise) if data.repeats else None
    squared = (rows.targets - rows.predictions).square().where(rows.present, torch.nan)
    misfit = _shortfall(squared.flatten(0, 1), rows.epistemic.flatten(0, 1), fit.noise)
    model = method.trained_model(fit)
    if not can_memorise(model, method.runner, sample):
        return misfit
    expected = error_on_new_rows(model, method.runner, fit.task, rows, sample, fit.noise)
    if expected is None:
        return misfit
    epistemic = _epistemic_between(rows, method, fit)
    return misfit.maximum(_shortfall(expected.expand_as(epistemic), epistemic, fit.noise))


def with_misfit(fit: Fit, misfit: Tensor | None) -> Fit:
    if misfit is None or not misfit.any():
        return fit
    return fit.with_stage(MISFIT, {"variance": misfit.to(fit.noise)}, {})


def misfit_of(fit: Fit) -> Tensor | None:
    return fit.stages.get(f"{MISFIT}/variance")


def add_misfit(out: UncertaintyOutput, fit: Fit) -> UncertaintyOutput:
    """The result with the fit's misfit, if it has any, as one more component of `epistemic`."""
    if (variance := misfit_of(fit)) is None:
        return out
    layout = fit.task.layout(out.prediction.shape)
    misfit = layout.restore(0 * layout.flatten(out.epistemic) + variance.to(out.epistemic)).contiguous()  # keeps NaN
    epistemic = out.epistemic + misfit
    return replace(
        out,
        components=out.components | {MISFIT: misfit},
        epistemic=epistemic,
        total=out.aleatoric + epistemic,
        prediction_std=safe_sqrt(epistemic),
    )


def _shortfall(squared: Tensor, epistemic: Tensor, noise: Tensor) -> Tensor:
    return fit_misfit(squared, noise.to(squared) + epistemic)


def _epistemic_between(rows: NoiseRows, method: Method, fit: Fit) -> Tensor:
    """`epistemic` between the training rows, where new ones will fall, or else on them: (P, C)."""
    if (mixed := mixtures_of(rows.inputs)) is None:
        return rows.epistemic.flatten(0, 1)
    epistemic = method.decompose(rows.inputs[0].map(lambda _: mixed), fit).epistemic
    return fit.task.layout(epistemic.shape).flatten(epistemic).to(rows.epistemic).nan_to_num()


class NoiseCorrection(Stage):
    """For a model that has memorised its rows or errs by more than a stated noise, and for noise along a row."""

    needs = NOTHING_NEEDED

    def summary(self, fit: Fit) -> str | None:
        if (misfit := misfit_of(fit)) is None:
            return None
        sizes = ", ".join(f"{std:.3g}" for std in misfit.sqrt().tolist())
        return f"Misfit: the model errs by more than noise_std, so epistemic includes a standard deviation of {sizes}."

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        """Rows of another shape than in training keep the common level."""
        out = add_misfit(out, fit)
        scale, predicted = fit.noise_scale, fit.task.likelihood.predicts_noise
        if scale is None or not (predicted or scale.shape == out.prediction.shape[1:]):
            return out
        scale = scale.to(out.aleatoric)
        if predicted:
            layout = fit.task.layout(out.prediction.shape)
            aleatoric = layout.restore(layout.flatten(out.aleatoric) * scale).contiguous()
        else:
            aleatoric = out.aleatoric * scale
        return replace(out, aleatoric=aleatoric, total=aleatoric + out.epistemic)


def correct_noise(method: Method, result: FitResult, data: Data, validation: Data | None) -> Fit:
    """Return a method's fit with its regression noise corrected, from the residuals that its passes gathered."""
    fit, likelihood = result.fit, result.fit.task.likelihood
    if likelihood.predicts_noise:
        return unmemorised(method, result, data)
    if not likelihood.fits_noise:
        return fit
    if method.options["noise_std"] is None:
        fit = unmemorised(method, result, data) if validation is None else fit
        residuals = result.training if validation is None else result.validation
        return replace(fit, noise_scale=_profile(fit, residuals.sums_by_position))
    if method.options.get("prior_precision") is not None:  # the user has stated the whole Bayesian model
        return fit
    return with_misfit(fit, find_misfit(method, fit, result.training.rows, data, validation))


def unmemorised(method: Method, result: FitResult, data: Data) -> Fit:
    """The fit under the noise to expect on new rows. It is the same object if the model has not memorised its own."""
    fit = result.fit
    sample, model = result.training.rows, method.trained_model(fit)
    if sample is None or not can_memorise(model, method.runner, sample):
        return fit
    if (rows := results_on(sample, method, fit)) is None:
        return fit
    claimed = rows.aleatoric.mean((0, 1))
    expected = data.ranks.first("the noise", error_on_new_rows(model, method.runner, fit.task, rows, sample, None))
    if expected is None or (expected <= claimed).all():
        return fit
    if fit.noise is None:
        return replace(fit, noise_scale=(expected / claimed).clamp(min=1).to(method.device))
    noise = fit.noise.maximum(expected.to(fit.noise))
    if not method.assumes_noise:
        return replace(fit, noise=noise)
    if not data.repeats:
        raise DataError(
            "The model has memorised its training targets, and correcting the noise takes a second pass, but the data "
            "can be read only once. Pass validation data, noise_std, or a DataLoader, a Dataset or a list of batches."
        )
    return method.fit(fit.task, data, None, noise).fit


def with_mean_corrections(fit: Fit, members: Sequence[Fit]) -> Fit:
    """The fit of a list of fitted wrappers, with the mean of what this stage has learnt for each."""
    scales = [member.noise_scale for member in members if member.noise_scale is not None]
    if scales and len({scale.shape for scale in scales}) == 1:
        fit = replace(fit, noise_scale=1 + (torch.stack(scales) - 1).sum(0) / len(members))
    misfits = [misfit for misfit in map(misfit_of, members) if misfit is not None]
    return with_misfit(fit, torch.stack(misfits).sum(0) / len(members)) if misfits else fit


def _profile(fit: Fit, sums: Tensor | None) -> Tensor | None:
    """Each place's mean squared residual over its output's, drawn towards 1 by the share of that which is chance."""
    if sums is None:
        return None
    layout = fit.task.layout(torch.Size([1, *sums.shape[1:]]))
    counts, squared, fourth = layout.flatten(sums[:, None])  # (places, C)
    level = squared.sum(0) / counts.sum(0)
    ratios = (squared / counts / level).nan_to_num(1, 1, 1)
    chance = ((fourth / counts / level.square() - ratios.square()) / (counts - 1)).nan_to_num(torch.inf)
    chance = chance.maximum(2 * ratios.square() / counts)  # no less than under normal noise
    spread, expected = (ratios - 1).square().mean(0), chance.masked_fill(counts < 2, torch.nan).nanmean(0)
    real = spread > expected * (1 + 4 * (2 / len(ratios)) ** 0.5)
    if not real.any():
        return None
    trust = ((spread - expected) / (spread - expected + chance.maximum(expected * (counts < 30)))).nan_to_num()
    return layout.restore(torch.where(real, 1 + trust * (ratios - 1), 1))[0].contiguous()
