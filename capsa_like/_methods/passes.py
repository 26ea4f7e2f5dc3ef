"""Passes over labelled data that any method may make."""

from dataclasses import replace

import torch
from torch import Tensor

from .._data.data import Data
from .._data.output_checks import OutputChecks
from .._data.targets import require_finite
from .._errors import DataError
from .._kernel.output import concatenate
from .._likelihoods.noise import fit_noise, squared_residuals
from .._likelihoods.tuning import tuning_of
from .._model.functional_copy import functional_copy
from .._model.task import Task
from .._runtime import budgets
from .._runtime.reservoir import Thinned
from .fit import Fit
from .method import Method
from .predictive import flat_result


def check_data(method: Method, task: Task, data: Data) -> None:
    """A pass that only looks for mistakes."""
    checks = OutputChecks(task, data)
    data.split_for(method.models[0], method.runner)
    for batch in data:
        for returned in method.runner.each(map(functional_copy, method.models), batch.inputs):
            checks.targets(batch, task.read(returned))
    checks.finish()


def with_noise(method: Method, fit: Fit, data: Data) -> Fit:
    """The fit with the regression noise that suits this data. The pass checks the data too."""
    return replace(fit, noise=fit_noise(*residuals_and_epistemic(method, fit, data)))


def residuals_and_epistemic(method: Method, fit: Fit, data: Data) -> tuple[Tensor, Tensor]:
    """The method's squared residuals and its `epistemic` at every labelled position, both (P, C)."""
    task, noiseless = fit.task, torch.zeros((), device=method.device)
    predictions, targets, epistemic = [], [], []
    plain, checks = functional_copy(method.models[0]), OutputChecks(task, data)
    data.split_for(method.models[0], method.runner)
    for batch in data:
        reading = task.read(method.runner(plain, batch.inputs))
        out = concatenate([flat_result(group, task, noiseless)[1] for group in method.predictive(batch.inputs, fit)])
        require_finite("model's outputs", batch, out.prediction)
        own, keep = checks.targets(batch, reading, out.prediction)
        targets.append(own[keep])
        predictions.append(out.prediction[keep])
        epistemic.append(out.epistemic[keep])
    checks.finish()
    local = [list(map(torch.cat, (predictions, targets, epistemic)))] if targets else []
    prediction, target, variance = map(torch.cat, zip(*data.ranks.joined("the residuals", local), strict=True))
    return squared_residuals(prediction, target), variance


def with_tuned_loss(method: Method, task: Task, data: Data, *, local: bool) -> Task:
    """For a method that takes the loss's curvature. Under a prior in numbers, a smooth loss counts as it is written."""
    rescale, loss = not isinstance(method.options["prior_precision"], float | dict), task.loss
    if task.tuning is not None or (loss.smooth and not (rescale and loss.scale_is_arbitrary)):
        return task
    if not data.repeats:
        raise DataError(
            f"Finding the scale of this loss takes a pass of its own, but the {data.name} can be read only once. "
            "Pass a DataLoader, a Dataset or a list of batches."
        )
    sample, plain, checks = Thinned(budgets.LOSS_SAMPLE), functional_copy(method.model), OutputChecks(task, data)
    data.split_for(method.model, method.runner)
    for batch in data:
        targets, keep = checks.targets(batch, reading := task.read(method.runner(plain, batch.inputs)))
        some = sample.choose(keep)
        sample.add(torch.stack([reading.outputs[some], targets[some]], 1))
    checks.finish()
    outputs, targets = torch.cat(data.ranks.joined("the loss's sample", sample.parts)).double().unbind(1)
    tuning = tuning_of(loss, task.likelihood, outputs, targets, rescale=rescale, local=local)
    return replace(task, tuning=data.ranks.first("the loss's scale", tuning))
