"""Linearised Laplace, by the engine that suits the layers."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor, nn

from .._errors import ModelError, NoFastRule
from .._influence.gradients import Gradients
from .._last_layer.ends import find_ends
from .._model.batches import Inputs
from .._model.data import Data
from .._model.task import Task
from .._output import UncertaintyOutput
from .fit import Fit
from .laplace_engine import Engine, Settings
from .laplace_last import LastLayerLaplace
from .laplace_network import NetworkLaplace
from .method import Method


class Laplace(Method):
    assumes_noise = True

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        settings = Settings(**{field.name: options[field.name] for field in fields(Settings)})
        self._last = LastLayerLaplace(model, self.runner, settings)
        self._network = NetworkLaplace(model, self.runner, settings)

    def engine(self, fit: Fit) -> Engine:
        return self._network if "factors" in fit.facts else self._last

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        arguments = task, data, validation, self.given_noise(task)
        if self.options["curvature"] == "ekfac":
            data.require_passes()
        if self.options["layers"] != "last":
            return self._network.learn(*arguments)
        try:
            if self.options["backend"] == "native":
                return self._last.learn(*arguments)
            names = find_ends(self.model, self.runner, data.preview()[0].inputs).parameters
        except NoFastRule as error:
            names = error.parameters
        return self._network.learn_on(names, *arguments)

    def passes_once(self, fit: Fit) -> bool:
        return self.engine(fit) is self._last

    def require_exportable(self, fit: Fit) -> None:
        if self.engine(fit) is self._network:
            raise ModelError(
                "Laplace can be exported only on a linear last layer, with layers='last' and backend='native'. This "
                "fit needs backward passes through the model. Use save and load, or an influence bootstrap."
            )

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        return self.engine(fit).decompose(inputs, fit)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self.engine(fit).sample(inputs, fit)

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        return self.engine(fit).gradients(fit, data)
