"""An ensemble of the user's own trained models."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._errors import CapsaWarning, ModelError
from .._model.batches import Inputs
from .._model.first_look import Seen
from .._model.outputs import Returned
from .._model.task import Reading, Task, stack
from .._model.twin import twin
from .fit import Fit
from .whole_model import WholeModel


class Listed(WholeModel):
    sources = ("seeds",)
    learns = False

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.n_draws = len(self.models)

    @property
    def models(self) -> list[nn.Module]:
        assert isinstance(self.model, nn.ModuleList)
        return list(self.model)

    def infer_task(self, seen: Seen) -> Task:
        first, *others = results = [returned for returned, _ in seen[: len(self.models)]]
        _require_one_shape(results)
        if first.output.any() and any(torch.equal(first.output, other.output) for other in others):
            message = "Two members give the same outputs, so `epistemic` is too small. Do they share their weights?"
            warnings.warn(message, CapsaWarning, stacklevel=2)
        return super().infer_task(seen)

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[Reading]:
        results = list(self.runner.each(map(twin, self.models), inputs))
        _require_one_shape(results)
        yield stack([fit.task.read(result) for result in results])


def _require_one_shape(results: list[Returned]) -> None:
    shapes = [tuple(result.output.shape) for result in results]
    if any(shape != shapes[0] for shape in shapes):
        raise ModelError(f"Every member must return one shape, but they returned {shapes}.")
