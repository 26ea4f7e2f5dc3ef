"""Corrections to the one noise level that a method finds for each output of a regression."""

from dataclasses import replace

import torch
from torch import Tensor

from .._data.data import Data
from .._data.residuals import RowSample
from .._data.targets import flat_targets
from .._errors import DataError
from .._kernel.output import UncertaintyOutput
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.needs import NOTHING_NEEDED
from .._methods.stage import Readings, Stage
from .._model.task import FlatOutputs
from .._model.trials import independent_rows
from .._runtime.digest import digest
from .memorised import NoiseRows, can_memorise, error_on_new_rows


class NoiseCorrection(Stage):
    """For a model that has memorised its training rows, and for noise that differs along a row of the outputs."""

    needs = NOTHING_NEEDED

    def after_method(self, method: Method, fit: Fit, data: Data, validation: Data | None) -> Fit:
        likelihood = fit.task.likelihood
        finds_noise = likelihood.fits_noise and method.options["noise_std"] is None
        if likelihood.predicts_noise or (finds_noise and validation is None):
            fit = _unmemorised(method, fit, data)
        return replace(fit, noise_scale=_profile(fit, validation or data)) if finds_noise else fit

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        """Rows of another shape than in training keep the common level."""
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


def _unmemorised(method: Method, fit: Fit, data: Data) -> Fit:
    sample, model = data.kept.get("rows"), method.trained_model(fit)
    if sample is None or not can_memorise(model, sample):
        return fit
    found = independent_rows(model, method.runner, sample.batches[0].inputs) and _rows(method, fit, sample)
    if not found:
        return fit
    rows, claimed = found
    expected = data.ranks.first("the noise", error_on_new_rows(model, method.runner, fit.task, rows, sample))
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
    informed = type(method)(method.model, {**method.options, "noise_std": noise.sqrt().tolist()})
    return informed.learn(fit.task, data, None)


def _rows(method: Method, fit: Fit, sample: RowSample) -> tuple[NoiseRows, Tensor] | None:
    """The rows of the commonest shape of outputs, and their mean `aleatoric`. A repeated row counts once."""
    by_shape: dict[torch.Size, dict[str, tuple]] = {}
    for batch in sample.batches:
        out = method.decompose(batch.inputs, fit)
        layout = fit.task.layout(out.prediction.shape)
        if layout.shape[0] != batch.inputs.rows:
            return None
        prediction, aleatoric = map(layout.flatten, (out.prediction, out.aleatoric))
        targets = flat_targets(fit.task, batch, FlatOutputs(layout, prediction, None))[0]
        each = torch.stack([targets, prediction, aleatoric], -1).to("cpu", torch.float64)
        for number, own in enumerate(each.unflatten(0, (layout.shape[0], -1))):
            row = batch.inputs.select([number])
            if not own[..., 0].isnan().all():
                by_shape.setdefault(own.shape, {})[digest([*row.tensors, own[..., 0]])] = row, own
    if not by_shape:
        return None
    inputs, values = zip(*max(by_shape.values(), key=len).values(), strict=True)
    targets, predictions, aleatoric = torch.stack(values).unbind(-1)
    present = ~targets.isnan()
    return NoiseRows(list(inputs), targets.where(present, predictions), predictions, present), aleatoric.mean((0, 1))


def _profile(fit: Fit, data: Data) -> Tensor | None:
    """Each place's mean squared residual over its output's, drawn towards 1 by the share of that which is chance."""
    sums = data.kept["steps"].sums if "steps" in data.kept else None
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
