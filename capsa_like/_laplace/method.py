"""Linearised Laplace, by the engine that suits the layers."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from torch import Tensor, nn

from .._autodiff.head_search import find_last_layer
from .._core.fit import Fit
from .._core.method import Method, Needs, with_tuned_loss
from .._core.predictive import RowGroup
from .._data.data import Data
from .._errors import ModelError, NoFastRule
from .._model.inputs import Inputs
from .._model.task import Task
from .curvatures import CURVATURES
from .engine import Engine, Gradients, Settings
from .last_layer import LastLayerLaplace
from .network import NetworkLaplace


class Laplace(Method):
    assumes_noise = True

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        settings = Settings(**{field.name: options[field.name] for field in fields(Settings)})
        self.needs = Needs(targets=False, passes=CURVATURES[settings.curvature].passes if settings.curvature else 1)
        self._last = LastLayerLaplace(model, self.runner, settings)
        self._network = NetworkLaplace(model, self.runner, settings)

    def engine(self, fit: Fit) -> Engine:
        return self._network if "factors" in fit.metadata else self._last

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        """The curvature of a likelihood does not depend on the targets, but its evidence does."""
        if not task.loss_is_nll:
            data.preview()[0].required_targets()
        fit = self._learnt(task, data, validation)
        if data.has_targets:
            return fit
        return replace(fit, metadata={name: value for name, value in fit.metadata.items() if name != "log_evidence"})

    def _learnt(self, task: Task, data: Data, validation: Data | None) -> Fit:
        arguments = with_tuned_loss(self, task, data, local=True), data, validation, self.given_noise(task)
        if self.options["layers"] != "last":
            return self._network.learn(*arguments)
        try:
            if self.options["backend"] == "native":
                return self._last.learn(*arguments)
            names = find_last_layer(self.model, self.runner, data.preview()[0].inputs).parameters
        except NoFastRule as error:
            names = error.parameters
        return self._network.learn_on(names, *arguments)

    def curvature(self, fit: Fit) -> str:
        """Return the name of the curvature's structure, which `fit` may have chosen."""
        return fit.metadata["curvature"]

    def passes_once(self, fit: Fit) -> bool:
        return self.engine(fit) is self._last

    def require_exportable(self, fit: Fit) -> None:
        if self.engine(fit) is self._network:
            raise ModelError(
                "Laplace can be exported only on a linear last layer, with layers='last' and backend='native'. This "
                "fit needs backward passes through the model. Use save and load, or an influence bootstrap."
            )

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        return self.engine(fit).predictive(inputs, fit)

    def is_tapped(self, fit: Fit) -> bool:
        return self.engine(fit) is self._last

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self.engine(fit).sample(inputs, fit)

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        return self.engine(fit).gradients(fit, data)
