import warnings
from collections.abc import Iterator
from typing import Any, Unpack

import torch
from torch import nn

from .._errors import CapsaWarning, OptionError, check_integer, check_positive
from .._model.batches import Inputs
from .._model.dropout_draws import DropoutDraws
from .._model.dropout_plan import Plan, make_plan
from .._model.task import Reading
from .fit import Fit
from .options import SharedOptions
from .whole_model import WholeModelWrapper

_PLANS_KEPT = 256


class DropoutWrapper(WholeModelWrapper):
    """Monte Carlo dropout: the model's own dropout turned on, and nothing else. Only regression needs a `fit`.

    Args:
        model: a trained module. It is never changed.
        n_samples: the number of draws.
        p: for a model without dropout, the rate of one added before its last layer.
        options: `task`, `class_dim`, `from_logits`, `noise_std`, `output_fn`, `batch_fn` and `seed`.
    """

    _source = "dropout"

    def __init__(
        self,
        model: nn.Module,
        *,
        n_samples: int = 100,
        p: float | None = None,
        **options: Unpack[SharedOptions],
    ):
        if p is not None and (p := check_positive("p", p)) >= 1:
            raise OptionError(f"p is the share of features to drop, so it must be below 1, but it is {p}.")
        super().__init__(model, {"n_samples": check_integer("n_samples", n_samples, minimum=2), "p": p}, options)
        self._plans: dict[Any, tuple[Plan, bool]] = {}

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[Reading]:
        form = inputs.form
        known = self._plans.get(form)
        if known is None:
            with torch.no_grad():
                plan, few = make_plan(self.model, self._runner, inputs, self.p)
                known = (
                    plan,
                    DropoutDraws(self.model, self._runner, fit.task, plan, self.seed).vectorises(few),
                )
            if self.p is not None and plan.added is None:
                message = f"p={self.p} is not used: the model has dropout of its own, which keeps its own rates."
                warnings.warn(message, CapsaWarning, stacklevel=2)
            self._plans = dict([*self._plans.items(), (form, known)][-_PLANS_KEPT:])
        draws = DropoutDraws(self.model, self._runner, fit.task, known[0], self.seed)
        return draws.by_rows(inputs, self.n_samples, vectorise=known[1])
