"""The bases of the methods whose draws are passes of the whole model.

A `MultiPassMethod` turns a stream of draws, (*levels, P, C) with one level for each source of uncertainty, into a
predictive. Dropout, a list of models and a user's method make their draws as they go. A `MemberMethod` keeps them in
its fit, as members: the user's model with some of its tensors replaced.

Shapes: P positions (rows, tokens or pixels), with C outputs at each.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.fit import Fit, FitResult
from .._core.method import Method, check_data, estimate_noise
from .._core.predictive import ByDraws, Draws, RowGroup
from .._data.data import Data
from .._likelihoods.classification import MIN_ROWS_TO_DETECT
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.member_runner import MemberRunner, Shortcuts
from .._model.task import FlatOutputs, Task, stack_outputs
from .._model.trials import RowSplitter
from .._runtime.budgets import require_draws
from .._runtime.state import stored


class MultiPassMethod(Method):
    """A method that runs the model once for each draw. A subclass supplies `sources`, `n_draws` and `_draws`."""

    sources: Sequence[str]
    n_draws: int
    first_draw_is_the_model = False

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self._inferred: tuple[Task, int] | None = None  # the task of calls without a fit, and the rows that showed it

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        """Yield the draws for one group of rows after another. A `partial` item is followed by more of its group."""
        raise NotImplementedError

    def _learn_state(self, task: Task, data: Data) -> Any:
        """Return whatever the draws need from the training data."""
        return None

    def fit(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult:
        fit = Fit(task, noise=noise, state=self._learn_state(task, data))
        next(self._draws(data.preview()[0].inputs, fit))  # a model that cannot be drawn from fails here, not later
        result = FitResult(fit)
        finds_noise = lacks_noise(fit)  # its pass also checks the validation data, or else the training data
        if data.has_targets and (validation is not None or not finds_noise):
            result = replace(result, training=check_data(self, task, data))
        if finds_noise:
            return with_estimated_noise(self, result, data, validation)
        if validation is not None:
            result = replace(result, validation=check_data(self, task, validation))
        return result

    def without_fit(self, inputs: Inputs) -> Fit | None:
        """Infer the task from the first call, and again from larger ones until logits can be told from probabilities.

        The passes `watch` for how the model ends: in a softmax or sigmoid, in a head, or in a hidden state.
        """
        if self.needs.data:
            return None
        inferred = self._inferred
        n_rows = min(inputs.rows or 0, MIN_ROWS_TO_DETECT)
        if inferred is None or n_rows > inferred[1]:
            with torch.no_grad():
                groups = RowSplitter(self.models[0], self.runner).groups(inputs)
                first_rows = inputs.select(groups[0]) if groups else inputs
                outputs = [self.runner(functional_copy(model), first_rows, watch=True) for model in self.models]
            inferred = self._inferred = self.infer_task([(returned, None) for returned in outputs]), n_rows
        task = inferred[0]
        return Fit(task, noise=self.stated_noise(task))

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        def parts_of_group(first: list[FlatOutputs]) -> Iterator[Draws]:
            part = first.pop()  # out of its list, so that nothing keeps a part alive once it has been used
            yield Draws(part.outputs, self.sources, part.variance)
            while part.partial:
                part = next(stream)
                yield Draws(part.outputs, self.sources, part.variance)

        stream = self._draws(inputs, fit)
        while first := list(itertools.islice(stream, 1)):
            model_outputs = first[0].outputs[0] if self.first_draw_is_the_model else None
            yield RowGroup(first[0].layout, ByDraws(parts_of_group(first)), model_outputs=model_outputs)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        groups: list[Tensor] = []
        parts: list[FlatOutputs] = []
        for part in self._draws(inputs, fit):
            if not groups and not parts:
                one_draw = part.outputs[(0,) * len(self.sources)]
                n_groups = max(1, (inputs.rows or 1) // max(1, part.layout.shape[0]))
                require_draws(self.n_draws, one_draw.expand(n_groups, -1, -1))
            parts.append(part)
            if not part.partial:
                groups.append(part.layout.restore(stack_outputs(parts).outputs))
                parts = []
        return torch.cat(groups, len(self.sources))


@stored("member tensors")
@dataclass(frozen=True)
class MemberTensors:
    """Members that are the user's model with some of its parameters and buffers replaced."""

    tensors: list[dict[str, Tensor]]
    """For each member, the tensors that differ from the model's, by name. The last level varies fastest."""
    shortcuts: Shortcuts


class MemberMethod(MultiPassMethod):
    """A method whose draws are the `MemberTensors` in `fit.state.members`."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any], levels: dict[str, int]):
        """`levels` has the number of members along each source."""
        super().__init__(model, options)
        self.levels = levels
        self.sources = tuple(levels)
        self.n_draws = math.prod(levels.values())
        self._member_runner: MemberRunner | None = None

    def member_tensors(self, tensors: list[dict[str, Tensor]], task: Task, data: Data) -> MemberTensors:
        """Return these members with the fast ways to run them, which are tried on the first batch."""
        member_runner = MemberRunner(self.model, self.runner, task, tensors)
        return MemberTensors(tensors, member_runner.find_shortcuts(data.preview()[0].inputs))

    def member_runner(self, fit: Fit) -> MemberRunner:
        """Return what runs the members. It is cached between calls, because it stacks their tensors."""
        members, member_runner = fit.state.members, self._member_runner
        if member_runner is None or member_runner.members is not members.tensors:
            member_runner = MemberRunner(self.model, self.runner, fit.task, members.tensors, members.shortcuts)
            self._member_runner = member_runner
        return member_runner

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        if len(self.levels) == 1:
            yield from self.member_runner(fit).read(inputs, in_chunks=True)
            return
        (draws,) = self.member_runner(fit).read(inputs)
        counts = list(self.levels.values())
        variance = None if draws.variance is None else draws.variance.unflatten(0, counts)
        yield replace(draws, outputs=draws.outputs.unflatten(0, counts), variance=variance)


def lacks_noise(fit: Fit) -> bool:
    """Return whether this is a regression whose noise is neither stated nor estimated yet."""
    return fit.task.likelihood.fits_noise and fit.noise is None


def with_estimated_noise(method: Method, result: FitResult, data: Data, validation: Data | None) -> FitResult:
    """Estimate the noise, if the fit lacks it, in a pass over the validation data, or else over the training data."""
    if not lacks_noise(result.fit):
        return result
    fit, residuals = estimate_noise(method, result.fit, validation or data)
    if validation is None:
        return replace(result, fit=fit, training=residuals)
    return replace(result, fit=fit, validation=residuals)
