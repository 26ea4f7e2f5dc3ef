"""The options that every wrapper takes."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from torch import Tensor

from .._errors import OptionError, WrongTypeError, check_choice, check_integer, check_positive
from .._likelihoods import TASKS
from .._model.batches import BatchFn
from .._model.outputs import OutputFn


class SharedOptions(TypedDict, total=False):
    task: str | None
    class_dim: int | None
    from_logits: bool
    noise_std: float | Sequence[float] | Tensor | None
    output_fn: OutputFn | None
    batch_fn: BatchFn | None
    seed: int


_DEFAULTS: dict[str, Any] = dict.fromkeys(SharedOptions.__annotations__) | {"from_logits": True, "seed": 0}


def checked_options(own: dict[str, Any], shared: SharedOptions) -> dict[str, Any]:
    """A wrapper's own options and the shared ones, as plain values."""
    if unknown := sorted(shared.keys() - _DEFAULTS.keys()):
        raise WrongTypeError(f"There is no option {unknown[0]!r}. The options are {', '.join([*own, *_DEFAULTS])}.")
    options: dict[str, Any] = own | _DEFAULTS | dict(shared)
    options["seed"] = check_integer("seed", options["seed"], minimum=0)
    if options["task"] is not None:
        check_choice("task", options["task"], TASKS)
    if options["class_dim"] is not None:
        options["class_dim"] = check_integer("class_dim", options["class_dim"])
    if not isinstance(options["from_logits"], bool):
        raise OptionError(f"from_logits must be True or False, but it is {options['from_logits']!r}.")
    for name in ("output_fn", "batch_fn"):
        if options[name] is not None and not callable(options[name]):
            raise WrongTypeError(f"{name} must be a function, but it is {options[name]!r}.")
    if (given := options["noise_std"]) is not None:
        if options["task"] not in (None, "regression"):
            raise OptionError(f'noise_std is for task="regression", but task={options["task"]!r}. Leave it out.')
        values = np.ravel(given.tolist() if isinstance(given, Tensor) else given).tolist()
        stds = [check_positive("noise_std", value) for value in values]
        options["noise_std"] = stds[0] if len(stds) == 1 else stds
    return options
