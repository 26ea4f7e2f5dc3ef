"""What the wrappers whose draws are passes of the whole model share. They can work without a `fit`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._kernel import from_draws
from .._layout import Layout
from .._likelihoods import ROWS_TO_TELL
from .._model.audit import Audit
from .._model.batches import Inputs
from .._model.data import Data
from .._model.row_groups import Splitter
from .._model.task import Reading, Task, require_finite, stack
from .._model.twin import twin
from .._noise import fit_noise, squared_residuals
from .._output import UncertaintyOutput, concatenate
from .._pooling import pool
from .base import Wrapper
from .fit import Fit
from .options import SharedOptions


class WholeModelWrapper(Wrapper):
    """A subclass supplies `_source` and `_draws`."""

    _source: ClassVar[str]

    def __init__(self, model: nn.Module, own: dict[str, Any], shared: SharedOptions):
        super().__init__(model, own, shared)
        self._first_call: tuple[Task, int] | None = None  # the task, and how many rows it was checked on

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[Reading]:
        """All draws, for one group of rows after another."""
        raise NotImplementedError

    def _without_fit(self, inputs: Inputs) -> Fit:
        known, rows = self._first_call, min(inputs.rows or 0, ROWS_TO_TELL)
        if known is None or rows > known[1]:
            with torch.no_grad():
                groups = Splitter(self._first_model, self._runner).groups(inputs)
                some = inputs.select(groups[0]) if groups else inputs
                seen = [(self._runner(twin(model), some, watch=True), None) for model in self._models()]
            known = self._first_call = self._infer_task(list(seen)), rows
        return Fit(known[0], self._given_noise(known[0]))

    def _decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        return concatenate([layout.restore_output(out) for layout, out in self._splits(inputs, fit, fit)])

    def _splits(self, inputs: Inputs, fit: Fit, noise: Fit) -> Iterator[tuple[Layout, UncertaintyOutput]]:
        """The flat decomposition of each group of rows, under the noise of `noise`."""
        out, count = None, 0
        for draws in self._draws(inputs, fit):
            variance = noise.noise_for(draws.outputs, draws.variance)
            new = from_draws(draws.outputs, [self._source], fit.task.name, variance)
            count += len(draws.outputs)
            out = new if out is None else pool(out, new, len(draws.outputs) / count)
            if not draws.partial:
                yield draws.layout, out
                out, count = None, 0

    def _sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        groups, parts = [], []
        for draws in self._draws(inputs, fit):
            parts.append(draws)
            if not draws.partial:
                groups.append(draws.layout.restore(stack(parts).outputs))
                parts = []
        return torch.cat(groups, 1)

    def _check(self, task: Task, data: Data) -> None:
        """A pass that only looks for mistakes."""
        audit = Audit(task, data.name)
        data.split_for(self._first_model, self._runner)
        for batch in data:
            for returned in self._runner.each(map(twin, self._models()), batch.inputs):
                audit.targets(batch, task.read(returned))
        audit.finish()

    def _with_noise(self, fit: Fit, data: Data) -> Fit:
        """One pass, which checks the data too."""
        task, noiseless = fit.task, replace(fit, noise=torch.zeros((), device=self._device))
        predictions, targets, epistemic = [], [], []
        plain, audit = twin(self._first_model), Audit(task, data.name)
        data.split_for(self._first_model, self._runner)
        for batch in data:
            own, keep = audit.targets(batch, task.read(self._runner(plain, batch.inputs)))
            out = concatenate([part for _, part in self._splits(batch.inputs, fit, noiseless)])
            require_finite("model's outputs", batch, out.prediction)
            targets.append(own[keep])
            predictions.append(out.prediction[keep])
            epistemic.append(out.epistemic[keep])
        audit.finish()
        squared = squared_residuals(torch.cat(predictions), torch.cat(targets))
        return replace(fit, noise=fit_noise(squared, torch.cat(epistemic)))

    def _learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        fit = Fit(task, self._given_noise(task))
        *others, judged = [data] if validation is None else [data, validation]
        next(self._draws(data.preview()[0].inputs, fit))  # a model that cannot be drawn from fails here, not later
        for other in others:
            self._check(task, other)
        if task.name == "regression" and fit.noise is None:
            return self._with_noise(fit, judged)
        self._check(task, judged)
        return fit
