"""What a wrapper's options say of the task, before any data is seen. Options that disagree are refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._errors import OptionError, check_choice
from .._runtime import registry
from .criteria import Meaning, meaning_of
from .function import FunctionLoss
from .gaussian import Heteroscedastic, Regression
from .likelihood import IGNORED, Likelihood, named


def from_task(task: Any) -> Likelihood:
    check_choice("task", task, registry.built_in("likelihood"))
    return named(task)


def declared(options: Mapping[str, Any]) -> Meaning:
    """`options` are those that the user set."""
    task, loss = options.get("task"), options.get("loss")
    meaning = Meaning() if loss is None else meaning_of(loss)
    stated, from_logits = f"loss={loss!r}", options.get("from_logits")
    if meaning is None:
        if task is None:
            raise OptionError("A function as loss does not say what the outputs are. Pass task too.")
        if (own := from_task(task)).predicts_noise:
            raise OptionError(f"A function as loss cannot be honoured for task={task!r}. Use nn.GaussianNLLLoss.")
        meaning = Meaning(own, FunctionLoss(options["loss"], own, from_logits=from_logits is not False))
        if isinstance(index := getattr(loss, "ignore_index", None), int) and index != IGNORED:
            meaning = replace(meaning, ignore_index=index)
    elif meaning.likelihood is None:
        meaning, stated = Meaning(task and from_task(task)), f"task={task!r}"
    else:
        if task not in (None, meaning.likelihood.name):
            if not isinstance(own := from_task(task), type(meaning.likelihood)):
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
