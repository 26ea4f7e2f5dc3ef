"""The model with its own dropout turned on."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._errors import warn
from .._methods.fit import Fit
from .._methods.needs import NOTHING_NEEDED
from .._methods.whole_model import WholeModel
from .._model import autocast
from .._model.inputs import Inputs
from .._model.task import FlatOutputs
from .._runtime.memory import remembered
from .draws import DropoutDraws
from .plan import DropoutPlan, make_plan


class Dropout(WholeModel):
    sources = ("dropout",)
    needs = NOTHING_NEEDED

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.n_draws = options["n_samples"]
        self._plans: dict[Any, tuple[DropoutPlan, bool]] = {}

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        form = inputs.form, autocast.is_held()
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
                warn(message)
            self._plans = remembered(self._plans, form, known)
        draws = DropoutDraws(self.model, self.runner, fit.task, known[0], self.seed)
        return draws.by_rows(inputs, self.n_draws, vectorise=known[1])
