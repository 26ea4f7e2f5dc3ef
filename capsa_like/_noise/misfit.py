"""The model's error beyond a stated noise. `noise_std` says how exact the targets are, not how good the model is."""

from dataclasses import replace

import torch
from torch import Tensor

from .._data.data import TRAINING, Data
from .._kernel.covariance import safe_sqrt
from .._kernel.output import UncertaintyOutput
from .._likelihoods.noise import fit_misfit
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.passes import check_data, residuals_and_epistemic
from .memorised import can_memorise, error_on_new_rows
from .rows import NoiseRows, results_on
from .witness import mixtures_of

MISFIT = "misfit"


def find_misfit(method: Method, fit: Fit, data: Data, validation: Data | None) -> Tensor | None:
    """The variance that `total` lacks on new rows, (C,). `None` if there is nothing to measure it on."""
    assert fit.noise is not None
    if validation is not None and validation.repeats:
        return _shortfall(*residuals_and_epistemic(method, fit, validation), fit.noise)
    if not data.has_targets:
        return None
    if "rows" not in data.kept and data.name == TRAINING and data.repeats:
        check_data(method, fit.task, data)  # which keeps a sample of the rows
    sample = data.kept.get("rows")
    if sample is None or (rows := results_on(sample, method, fit)) is None:
        return _shortfall(*residuals_and_epistemic(method, fit, data), fit.noise) if data.repeats else None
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
