"""What the methods whose members are the model with other tensors share. A fit names those "member/tensor"."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .._data.data import Data
from .._model.committee import Committee, Shortcuts
from .._model.inputs import Inputs
from .._model.task import FlatOutputs, Task
from .._runtime import registry
from .fit import Fit, by_folder
from .whole_model import WholeModel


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
