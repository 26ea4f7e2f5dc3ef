"""The model as it is: the pass that stages read, and the method of a nest that has only stages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._data.data import Data
from .._data.first_look import require_repeatable
from .._last_layer.layer import LastLayer
from .._model import offsets
from .._model.early_layers import Site
from .._model.inputs import Inputs
from .._model.outputs import Runner
from .._model.site_search import find_sites
from .._model.taps import Tapped, read_inside
from .._model.task import FlatOutputs, Task
from .._model.trials import attempt
from .._model.twins import borrowed
from .fit import Fit
from .method import Method
from .needs import NOTHING_NEEDED
from .passes import check_data, with_noise
from .predictive import ByPositions, Draws, RowGroup

_RANKS = 8


@dataclass(frozen=True)
class PlainPass:
    model: nn.Module
    runner: Runner
    task: Task
    layer: LastLayer | None
    sites: list[Site] | None

    @classmethod
    def of(cls, method: Method, fit: Fit) -> "PlainPass":
        model, stored = method.trained_model(fit), fit.stage_metadata.get("layer")
        return cls(
            model, method.runner, fit.task, stored and LastLayer.of(model, method.runner, fit.task, stored), fit.sites
        )

    @classmethod
    def found(cls, method: Method, fit: Fit, data: Data, *, features: bool, early: bool) -> "PlainPass":
        """The fit's own, with what else is asked for. Stages that were fitted before go on reading the same."""
        own, inputs = cls.of(method, fit), data.preview()[0].inputs
        if features and "layer" not in fit.stage_metadata:
            if method.is_tapped(fit) and fit.metadata:
                return cls.found(method, _noted(fit, layer=fit.metadata), data, features=features, early=early)
            require_repeatable(own.model, own.runner, inputs)
            last = attempt("show a linear last layer", lambda: LastLayer.find(own.model, own.runner, own.task, data))
            own = replace(own, layer=last and last[0])
        return replace(own, sites=find_sites(own.model, own.runner, inputs)) if early else own

    def noted(self, fit: Fit) -> Fit:
        sites = None if self.sites is None else list(map(list, self.sites))
        return _noted(fit, layer=self.layer and self.layer.metadata, sites=sites)

    def __call__(self, inputs: Inputs) -> Iterator[Tapped]:
        """For one group of rows after another."""
        if self.layer is not None:
            yield from (captured.tapped for captured in self.layer.captures(inputs, self.sites))
            return
        own, inside = read_inside(self.sites, self.model, inputs, self._read)
        offsets.note(self.model, self.task, own.outputs)
        features = own.outputs.log_softmax(1).clamp(min=-50) if self.task.likelihood.couples_outputs else own.outputs
        if self.task.likelihood.classes_vary:  # only their order tells anything
            features = F.pad(features, (0, _RANKS), value=-50).topk(_RANKS).values
        yield Tapped(own.layout, own.outputs, own.variance, features, inside)

    def _read(self, inputs: Inputs) -> FlatOutputs:
        with borrowed(self.model) as twin:
            return self.task.read(self.runner(twin.module, inputs))


def _noted(fit: Fit, **metadata: object) -> Fit:
    return replace(fit, stage_metadata=fit.stage_metadata | metadata)


class Bare(Method):
    """Its one draw is the model's output, so `epistemic` is 0."""

    needs = NOTHING_NEEDED
    needs_noise = False

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        """A regression's noise is NaN if there are no targets to tell it."""
        fit, judged = Fit(task, self.given_noise(task)), validation or data
        if task.likelihood.fits_noise and fit.noise is None:
            if judged.has_targets:
                return with_noise(self, fit, judged)
            return replace(fit, noise=torch.full((task.n_outputs,), torch.nan, device=self.device))
        if task.likelihood.predicts_noise and data.has_targets:  # which keeps rows for the check of that noise
            check_data(self, task, data)
        return fit

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        return map(_group, PlainPass.of(self, fit)(inputs))

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return torch.cat([own.layout.restore(own.outputs) for own in PlainPass.of(self, fit)(inputs)])[None]

    def is_tapped(self, fit: Fit) -> bool:
        return True

    def passes_once(self, fit: Fit) -> bool:
        return True


def _group(tapped: Tapped) -> RowGroup:
    def at(some: slice) -> Draws:
        return Draws(outputs[None, some], ["model"], None if variance is None else variance[some])

    outputs, variance = tapped.outputs, tapped.variance
    return RowGroup(tapped.layout, ByPositions(at, outputs.shape[0], outputs.shape[1]), tapped)
