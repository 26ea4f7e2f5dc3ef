"""What the methods that decompose explicit draws share."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from .._layout import Layout
from .._model.audit import Audit
from .._model.batches import Inputs
from .._model.data import Data
from .._model.task import Task, require_finite
from .._model.twin import twin
from .._noise import fit_noise, squared_residuals
from .._output import UncertaintyOutput, concatenate
from .fit import Fit
from .method import Method


class Drawn(Method):
    def splits(self, inputs: Inputs, fit: Fit, noise: Fit) -> Iterator[tuple[Layout, UncertaintyOutput]]:
        """The flat decomposition of each group of rows, under the noise of `noise`."""
        raise NotImplementedError

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        return concatenate([layout.restore_output(out) for layout, out in self.splits(inputs, fit, fit)])

    def _check(self, task: Task, data: Data) -> None:
        """A pass that only looks for mistakes."""
        audit = Audit(task, data)
        data.split_for(self.models[0], self.runner)
        for batch in data:
            for returned in self.runner.each(map(twin, self.models), batch.inputs):
                audit.targets(batch, task.read(returned))
        audit.finish()

    def _with_noise(self, fit: Fit, data: Data) -> Fit:
        """One pass, which checks the data too."""
        task, noiseless = fit.task, replace(fit, noise=torch.zeros((), device=self.device))
        predictions, targets, epistemic = [], [], []
        plain, audit = twin(self.models[0]), Audit(task, data)
        data.split_for(self.models[0], self.runner)
        for batch in data:
            reading = task.read(self.runner(plain, batch.inputs))
            out = concatenate([part for _, part in self.splits(batch.inputs, fit, noiseless)])
            require_finite("model's outputs", batch, out.prediction)
            own, keep = audit.targets(batch, reading, out.prediction)
            targets.append(own[keep])
            predictions.append(out.prediction[keep])
            epistemic.append(out.epistemic[keep])
        audit.finish()
        local = [list(map(torch.cat, (predictions, targets, epistemic)))] if targets else []
        prediction, target, variance = map(torch.cat, zip(*data.ranks.joined("the residuals", local), strict=True))
        return replace(fit, noise=fit_noise(squared_residuals(prediction, target), variance))
