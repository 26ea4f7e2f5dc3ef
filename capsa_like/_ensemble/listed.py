"""An ensemble of the user's own trained models."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .._data.first_look import Seen
from .._errors import ModelError
from .._methods.fit import Fit
from .._methods.needs import NOTHING_NEEDED
from .._methods.whole_model import WholeModel
from .._model import offsets
from .._model.inputs import Inputs
from .._model.outputs import Returned
from .._model.task import FlatOutputs, Task, stack
from .._model.trunk import Trunk, common_modules, harmless
from .._model.twins import borrowed
from .._runtime.torch_private import has_values, is_symbolic


class Listed(WholeModel):
    sources = ("seeds",)
    needs = NOTHING_NEEDED
    has_members = True

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.n_draws = len(self.models)
        self._trunks: dict[Any, list[str]] = {}

    @property
    def models(self) -> list[nn.Module]:
        assert isinstance(self.model, nn.ModuleList)
        return list(self.model)

    def infer_task(self, seen: Seen) -> Task:
        first, *others = results = [returned for returned, _ in seen[: len(self.models)]]
        _require_one_shape(results)
        if first.output.any() and any(torch.equal(first.output, other.output) for other in others):
            raise ModelError(
                "Two members give the same outputs, so `epistemic` would be too small. List each model once, and load "
                "each one's weights into a module of its own."
            )
        return super().infer_task(seen)

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        def read(trunk: Trunk) -> FlatOutputs:
            with ExitStack() as lent:

                def member(number: int, model: nn.Module) -> Callable[..., Any]:
                    return (
                        trunk.member(model, {}, first=not number)
                        if trunk
                        else lent.enter_context(borrowed(model)).module
                    )

                results = list(self.runner.each(itertools.starmap(member, enumerate(self.models)), inputs))
            _require_one_shape(results)
            return stack([fit.task.read(result) for result in results])

        def noted(draws: FlatOutputs) -> FlatOutputs:
            offsets.note(self.models[0], fit.task, draws.outputs[0])
            return draws

        common = common_modules(self.models)
        if not common or is_symbolic(inputs.rows) or not all(map(has_values, inputs.tensors)):
            yield noted(read(Trunk([])))
            return
        key = tuple(common), tuple(inputs.kwargs)
        if key not in self._trunks and _is_telling(inputs):
            with torch.no_grad():
                self._trunks[key] = harmless(common, lambda trunk: read(trunk).outputs)
        yield noted(read(Trunk(self._trunks.get(key, []))))


def _is_telling(inputs: Inputs) -> bool:
    """On a warm-up of zeros, members could agree in a trunk that they use in different ways."""
    return any(bool((values != values[:1]).any()) for values in (t.to_dense().flatten() for t in inputs.tensors))


def _require_one_shape(results: list[Returned]) -> None:
    shapes = [tuple(result.output.shape) for result in results]
    if any(shape != shapes[0] for shape in shapes):
        raise ModelError(f"Every member must return one shape, but they returned {shapes}.")
