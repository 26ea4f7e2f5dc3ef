"""What the methods whose members are the model with other tensors share. A fit names those "member/tensor".

What the methods whose draws are passes of the whole model share. They can work without a `fit`.

Run members that are one model with tensors of their own: together if they are small, and otherwise in turn.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.fit import Fit, by_folder
from .._core.method import Method, check_data, with_noise
from .._core.predictive import ByDraws, Draws, RowGroup
from .._data.data import Data
from .._likelihoods.classification import ROWS_TO_TELL
from .._model.committee import Committee, Shortcuts
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.task import FlatOutputs, Task, stack
from .._model.trials import Splitter
from .._runtime import registry
from .._runtime.budgets import require_draws


class WholeModel(Method):
    """A subclass supplies `sources`, `n_draws` and `_draws`."""

    sources: Sequence[str]
    n_draws: int
    first_draw_is_the_model = False

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self._first_call: tuple[Task, int] | None = None  # the task, and how many rows it was checked on

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        """All draws, with an axis for each source, for one group of rows after another."""
        raise NotImplementedError

    def without_fit(self, inputs: Inputs) -> Fit | None:
        if self.needs.data:
            return None
        known, rows = self._first_call, min(inputs.rows or 0, ROWS_TO_TELL)
        if known is None or rows > known[1]:
            with torch.no_grad():
                groups = Splitter(self.models[0], self.runner).groups(inputs)
                some = inputs.select(groups[0]) if groups else inputs
                seen = [(self.runner(functional_copy(model), some, watch=True), None) for model in self.models]
            known = self._first_call = self.infer_task(list(seen)), rows
        return Fit(known[0], self.given_noise(known[0]))

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        def parts(first: list[FlatOutputs]) -> Iterator[Draws]:
            """It takes the first out of its list, so that nothing holds a part once it has been split."""
            reading = first.pop()
            yield Draws(reading.outputs, self.sources, reading.variance)
            while reading.partial:
                reading = next(readings)
                yield Draws(reading.outputs, self.sources, reading.variance)

        readings = self._draws(inputs, fit)
        while first := list(itertools.islice(readings, 1)):
            model_outputs = first[0].outputs[0] if self.first_draw_is_the_model else None
            yield RowGroup(first[0].layout, ByDraws(parts(first)), model_outputs=model_outputs)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        groups: list[Tensor] = []
        parts: list[FlatOutputs] = []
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
        fit = self._learnt(Fit(task, self.given_noise(task)), data)
        *others, judged = [data] if validation is None else [data, validation]
        next(self._draws(data.preview()[0].inputs, fit))  # a model that cannot be drawn from fails here, not later
        for other in others:
            if other.has_targets:
                check_data(self, task, other)
        if task.likelihood.fits_noise and fit.noise is None:
            return with_noise(self, fit, judged)
        if self.needs.targets or judged.has_targets:
            check_data(self, task, judged)
        return fit

    def _learnt(self, fit: Fit, data: Data) -> Fit:
        """With whatever the draws need from the data."""
        return fit


class Copies(WholeModel):
    def __init__(self, model: nn.Module, options: Mapping[str, Any], levels: dict[str, int]):
        """`levels` has the number of members along each source."""
        super().__init__(model, options)
        self.levels, self.sources, self.n_draws = levels, tuple(levels), math.prod(levels.values())
        self._ready: tuple[dict[str, Tensor], Committee] | None = None

    def fit_of(self, members: Sequence[dict[str, Tensor]], task: Task, data: Data) -> Fit:
        shortcuts = Committee(self.model, self.runner, task, members).find_shortcuts(data.preview()[0].inputs)
        tensors = {f"{number}/{name}": tensor for number, own in enumerate(members) for name, tensor in own.items()}
        return Fit(task, self.given_noise(task), tensors, {"shortcuts": registry.to_stored(shortcuts)})

    def committee(self, fit: Fit) -> Committee:
        """Kept between calls, with the members' tensors stacked."""
        ready = self._ready
        if ready is None or ready[0] is not fit.tensors:
            folders = by_folder(fit.tensors)
            members = [folders[str(number)] for number in range(self.n_draws)]
            shortcuts = registry.from_stored(Shortcuts, fit.metadata.get("shortcuts", {}))
            ready = self._ready = fit.tensors, Committee(self.model, self.runner, fit.task, members, shortcuts)
        return ready[1]

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        if len(self.levels) == 1:
            yield from self.committee(fit).read(inputs, in_parts=True)
            return
        (draws,), counts = self.committee(fit).read(inputs), list(self.levels.values())
        variance = None if draws.variance is None else draws.variance.unflatten(0, counts)
        yield replace(draws, outputs=draws.outputs.unflatten(0, counts), variance=variance)
