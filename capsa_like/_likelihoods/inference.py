"""The likelihood that a model's outputs and its targets suggest, where no option says.

What a wrapper's options say of the task, before any data is seen. Options that disagree are refused.
"""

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


def likelihood_for_task(task: Any) -> Likelihood:
    check_choice("task", task, registry.built_in("likelihood"))
    return likelihood_named(task)


def spec_from_options(options: Mapping[str, Any]) -> LossSpec:
    """`options` are those that the user set."""
    task, loss = options.get("task"), options.get("loss")
    meaning = LossSpec() if loss is None else spec_of_loss(loss)
    stated, from_logits = f"loss={loss!r}", options.get("from_logits")
    if meaning is None:
        if task is None:
            raise OptionError("A function as loss does not say what the outputs are. Pass task too.")
        if (own := likelihood_for_task(task)).predicts_noise:
            raise OptionError(f"A function as loss cannot be honoured for task={task!r}. Use nn.GaussianNLLLoss.")
        meaning = LossSpec(own, FunctionLoss(options["loss"], own, from_logits=from_logits is not False))
        if isinstance(index := getattr(loss, "ignore_index", None), int) and index != IGNORED:
            meaning = replace(meaning, ignore_index=index)
    elif meaning.likelihood is None:
        meaning, stated = LossSpec(task and likelihood_for_task(task)), f"task={task!r}"
    else:
        if task not in (None, meaning.likelihood.name):
            if not isinstance(own := likelihood_for_task(task), type(meaning.likelihood)):
                raise OptionError(f"{stated} is for {meaning.likelihood.name}, but task={task!r}. Leave task out.")
            meaning = replace(meaning, likelihood=own)
        if from_logits not in (None, meaning.from_logits):
            raise OptionError(f"{stated} means from_logits={meaning.from_logits}. Leave from_logits out.")
    index = options.get("ignore_index", meaning.ignore_index)
    if meaning.ignore_index not in (None, index):
        raise OptionError(f"The loss has ignore_index={meaning.ignore_index}, and the wrapper has {index}. Set one.")
    likelihood = meaning.likelihood
    for name, implied in (("noise_std", Regression()), ("variance", Heteroscedastic())):
        if name in options:
            likelihood, stated = (implied, name + " is given") if likelihood is None else (likelihood, stated)
            if (likelihood.fits_noise, likelihood.predicts_noise) != (implied.fits_noise, implied.predicts_noise):
                raise OptionError(f'{name} is for task="{implied.name}", but {stated}. Leave it out.')
    logits = meaning.from_logits if from_logits is None else from_logits
    variance = None if options.get("variance") == "variance" else options.get("variance")
    meaning = replace(meaning, checks_variance=task is None and "variance" not in options)
    return replace(meaning, likelihood=likelihood, from_logits=logits, ignore_index=index, variance=variance)


_PROBLEM_TYPES = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


class TwoValues(DataError):
    """The targets seen so far could be binary labels in another coding."""


def likelihood_for_problem_type(problem_type: str | None) -> Likelihood | None:
    """That of a Hugging Face config."""
    return likelihood_named(_PROBLEM_TYPES[problem_type]) if problem_type in _PROBLEM_TYPES else None


def infer_from_outputs(layout: Layout, from_logits: bool) -> Likelihood:
    if layout.axis is None and from_logits:
        raise ModelError(
            f"The model returned shape {layout.shape}: one output per row, which could be a logit or a regression. "
            'Pass task="binary" or task="regression", or call fit with targets.'
        )
    return Binary() if layout.axis is None else Categorical()


def resolution_advice(outputs: Sequence[int], targets: Sequence[int]) -> str:
    """The fix, if these are the shapes of a map (rows, channels, *size) and of targets at another resolution."""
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


def infer_from_targets(outputs: Tensor, targets: Tensor, second: Tensor | None, from_logits: bool) -> Likelihood:
    """All are (P, C), and `second` is the model's second output, if it has one of that shape."""
    present, several = (targets != IGNORED) & ~targets.isnan(), outputs.shape[1] > 1
    labels, whole = Multilabel() if several else Binary(), present.all(-1)
    if several and whole.equal(present.any(-1)) and Categorical().explains(targets[whole]):
        return Categorical()
    if not from_logits or labels.explains(targets[present]):
        return labels
    if second is not None:
        if second.min() > 0:
            return Heteroscedastic()
        check_second_output((outputs - targets).square().where(present, torch.nan), second, as_variance=False)
    outputs, targets = outputs[present], targets[present]
    values = targets.unique().tolist()
    if values in ([-1, 1], [1, 2], [0, 255]):
        raise TwoValues(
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


from_task = likelihood_for_task  # RENAMED
declared = spec_from_options  # RENAMED
from_problem_type = likelihood_for_problem_type  # RENAMED
without_targets = infer_from_outputs  # RENAMED
from_targets = infer_from_targets  # RENAMED
