"""Decide the task: from a wrapper's options where they say, and otherwise from the model's outputs and the targets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._errors import DataError, ModelError, OptionError, check_choice
from .._kernel.layout import Layout
from .._runtime import registry
from .classification import Binary, Categorical, Multilabel
from .criteria import FunctionLoss, LossSpec, spec_of_loss
from .gaussian import Heteroscedastic, Regression, check_second_output
from .likelihood import IGNORED, Likelihood, likelihood_named

_PROBLEM_TYPES = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


def spec_from_options(options: Mapping[str, Any]) -> LossSpec:
    """Combine the options that the user set into one `LossSpec`. Refuse those that contradict each other."""
    task, loss = options.get("task"), options.get("loss")
    spec = _spec_from_loss_and_task(loss, task, options.get("from_logits"))
    ignore_index = options.get("ignore_index", spec.ignore_index)
    if spec.ignore_index not in (None, ignore_index):
        raise OptionError(
            f"The loss has ignore_index={spec.ignore_index}, and the wrapper has {ignore_index}. Set one."
        )
    likelihood = spec.likelihood
    reason = f"task={task!r}" if loss is None else f"loss={loss!r}"
    for name, implied in (("noise_std", Regression()), ("variance", Heteroscedastic())):
        if name not in options:
            continue
        if likelihood is None:
            likelihood, reason = implied, f"{name} is given"
        if (likelihood.fits_noise, likelihood.predicts_noise) != (implied.fits_noise, implied.predicts_noise):
            raise OptionError(f'{name} is for task="{implied.name}", but {reason}. Leave it out.')
    return replace(
        spec,
        likelihood=likelihood,
        ignore_index=ignore_index,
        variance=None if options.get("variance") == "variance" else options.get("variance"),
        checks_variance=task is None and "variance" not in options,
    )


def _spec_from_loss_and_task(loss: Any, task: str | None, from_logits: bool | None) -> LossSpec:
    logits = True if from_logits is None else from_logits
    if loss is None:
        return LossSpec(likelihood_for_task(task) if task else None, from_logits=logits)
    spec = spec_of_loss(loss)
    if spec is None:
        if task is None:
            raise OptionError("A function as loss does not say what the outputs are. Pass task too.")
        likelihood = likelihood_for_task(task)
        likelihood.require_targets("A loss")
        if likelihood.predicts_noise:
            raise OptionError(f"A function as loss cannot be honoured for task={task!r}. Use nn.GaussianNLLLoss.")
        index = getattr(loss, "ignore_index", None)
        ignore_index = index if isinstance(index, int) and index != IGNORED else None
        return LossSpec(likelihood, FunctionLoss(loss, likelihood, from_logits=logits), logits, ignore_index)
    assert spec.likelihood is not None
    if task not in (None, spec.likelihood.name):  # it may narrow the loss's, as "binary" does a BCE's
        likelihood = likelihood_for_task(task)
        if not isinstance(likelihood, type(spec.likelihood)):
            raise OptionError(f"loss={loss!r} is for {spec.likelihood.name}, but task={task!r}. Leave task out.")
        spec = replace(spec, likelihood=likelihood)
    if from_logits not in (None, spec.from_logits):
        raise OptionError(f"loss={loss!r} means from_logits={spec.from_logits}. Leave from_logits out.")
    return spec


def likelihood_for_task(task: Any) -> Likelihood:
    check_choice("task", task, registry.built_in("likelihood"))
    return likelihood_named(task)


def likelihood_for_problem_type(problem_type: str | None) -> Likelihood | None:
    """Return the likelihood that a Hugging Face config's `problem_type` names, if any."""
    return likelihood_named(_PROBLEM_TYPES[problem_type]) if problem_type in _PROBLEM_TYPES else None


def infer_from_outputs(layout: Layout, from_logits: bool) -> Likelihood:
    """Guess the task where there are no targets: classes, or one probability."""
    if layout.axis is None and from_logits:
        raise ModelError(
            f"The model returned shape {layout.shape}: one output per row, which could be a logit or a regression. "
            'Pass task="binary" or task="regression", or call fit with targets.'
        )
    return Binary() if layout.axis is None else Categorical()


def infer_from_targets(outputs: Tensor, targets: Tensor, second: Tensor | None, from_logits: bool) -> Likelihood:
    """Guess the task from outputs, targets and the model's second output if it has one, all (positions, outputs)."""
    present = (targets != IGNORED) & ~targets.isnan()
    complete = present.all(-1)
    several = outputs.shape[1] > 1
    labels = Multilabel() if several else Binary()
    if several and complete.equal(present.any(-1)) and Categorical().explains(targets[complete]):
        return Categorical()
    if not from_logits or labels.explains(targets[present]):
        return labels
    if second is not None:
        if second.min() > 0:
            return Heteroscedastic()
        check_second_output((outputs - targets).square().where(present, torch.nan), second, as_variance=False)
    outputs, targets = outputs[present], targets[present]
    values = targets.unique().tolist()
    if len(values) == 2 and len(targets) > 2:
        raise DataError(
            f"The targets take only the values {values[0]:g} and {values[1]:g}, so the task is ambiguous. "
            f'Recode them as 0 and 1 for task="{labels.name}", or pass task="regression".'
        )
    # Fractions, or labels with a few strays, are a regression if the outputs are closer to them than their sigmoid is.
    fractions = ((targets >= 0) & (targets <= 1)).double().mean() >= 0.9
    if fractions and (outputs - targets).square().sum() > (outputs.sigmoid() - targets).square().sum():
        raise DataError(
            f"The targets span {values[0]:g} to {values[-1]:g}, and all or nearly all lie between 0 and 1, so the task "
            f'is ambiguous. For labels, hard or soft, keep them from 0 to 1 and pass task="{labels.name}". '
            'For real values, pass task="regression", and for counts whose log rates the model gives, task="count".'
        )
    return Regression()


def resolution_advice(outputs: Sequence[int], targets: Sequence[int]) -> str:
    """Return advice if these are the shapes of a map (rows, channels, *size) and of targets at another resolution."""
    n_axes = len(outputs) - 2
    if n_axes not in (2, 3) or len(targets) <= n_axes or targets[0] != outputs[0]:
        return ""
    size, channels = tuple(targets[-n_axes:]), tuple(targets[1:-n_axes])
    if size == tuple(outputs[2:]) or channels not in ((), (1,), (outputs[1],)):
        return ""
    mode = "bilinear" if n_axes == 2 else "trilinear"
    return (
        " If the model predicts at another resolution than its labels have, resize its outputs as its loss does: "
        f'output_fn=lambda out: F.interpolate(out, size={size}, mode="{mode}"). For Hugging Face, use out.logits.'
    )
