"""The model with its own dropout turned on."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._dropout.draws import DropoutDraws
from .._dropout.plan import Plan, make_plan
from .._errors import CapsaWarning
from .._model.batches import Inputs
from .._model.task import Reading
from .fit import Fit
from .whole_model import WholeModel

_PLANS_KEPT = 256


class Dropout(WholeModel):
    sources = ("dropout",)
    learns = False

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.n_draws = options["n_samples"]
        self._plans: dict[Any, tuple[Plan, bool]] = {}

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[Reading]:
        form = inputs.form
        known = self._plans.get(form)
        if known is None:
            with torch.no_grad():
                plan, few = make_plan(self.model, self.runner, inputs, self.options["p"])
                known = (
                    plan,
                    DropoutDraws(self.model, self.runner, fit.task, plan, self.seed).vectorises(few),
                )
            if self.options["p"] is not None and plan.added is None:
                message = f"p={self.options['p']} is not used: the model has dropout of its own, which keeps its rates."
                warnings.warn(message, CapsaWarning, stacklevel=2)
            self._plans = dict([*self._plans.items(), (form, known)][-_PLANS_KEPT:])
        draws = DropoutDraws(self.model, self.runner, fit.task, known[0], self.seed)
        return draws.by_rows(inputs, self.n_draws, vectorise=known[1])
