"""What the methods whose draws are passes of the whole model share. They can work without a `fit`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._kernel import from_draws
from .._kernel.pooling import pool
from .._layout import Layout
from .._memory import require_draws
from .._model.batches import Inputs
from .._model.data import Data
from .._model.row_groups import Splitter
from .._model.task import Reading, Task, stack
from .._model.twin import twin
from .._output import UncertaintyOutput
from .._probabilities import ROWS_TO_TELL
from .drawn import Drawn
from .fit import Fit


class WholeModel(Drawn):
    """A subclass supplies `sources`, `n_draws` and `_draws`."""

    sources: Sequence[str]
    n_draws: int

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self._first_call: tuple[Task, int] | None = None  # the task, and how many rows it was checked on

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[Reading]:
        """All draws, with an axis for each source, for one group of rows after another."""
        raise NotImplementedError

    def without_fit(self, inputs: Inputs) -> Fit | None:
        known, rows = self._first_call, min(inputs.rows or 0, ROWS_TO_TELL)
        if known is None or rows > known[1]:
            with torch.no_grad():
                groups = Splitter(self.models[0], self.runner).groups(inputs)
                some = inputs.select(groups[0]) if groups else inputs
                seen = [(self.runner(twin(model), some, watch=True), None) for model in self.models]
            known = self._first_call = self.infer_task(list(seen)), rows
        return Fit(known[0], self.given_noise(known[0]))

    def splits(self, inputs: Inputs, fit: Fit, noise: Fit) -> Iterator[tuple[Layout, UncertaintyOutput]]:
        out, count = None, 0
        for draws in self._draws(inputs, fit):
            variance = noise.noise_for(draws.outputs, draws.variance)
            new = from_draws(draws.outputs, self.sources, fit.task.name, variance)
            count += len(draws.outputs)
            out = new if out is None else pool(out, new, len(draws.outputs) / count)
            if not draws.partial:
                yield draws.layout, out
                out, count = None, 0

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        groups: list[Tensor] = []
        parts: list[Reading] = []
        for draws in self._draws(inputs, fit):
            if not groups and not parts:
                one = draws.outputs[(0,) * len(self.sources)]
                require_draws(
                    self.n_draws, one.expand(max(1, (inputs.rows or 1) // max(1, draws.layout.shape[0])), -1, -1)
                )
            parts.append(draws)
            if not draws.partial:
                groups.append(draws.layout.restore(stack(parts).outputs))
                parts = []
        return torch.cat(groups, len(self.sources))

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        fit = Fit(task, self.given_noise(task))
        *others, judged = [data] if validation is None else [data, validation]
        next(self._draws(data.preview()[0].inputs, fit))  # a model that cannot be drawn from fails here, not later
        for other in others:
            self._check(task, other)
        if task.name == "regression" and fit.noise is None:
            return self._with_noise(fit, judged)
        self._check(task, judged)
        return fit
