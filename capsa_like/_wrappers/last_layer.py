"""What the wrappers that vary the last layer's weights share: one pass over the data, and one per call."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ModelError
from .._linearised import Linearised
from .._model.audit import Audit
from .._model.batches import Batch, Inputs
from .._model.data import Data
from .._model.last_layer import Capture, Head, capture, find_heads
from .._model.outputs import Runner, alike
from .._model.task import Reading, Task
from .._reservoir import Reservoir
from .fit import Fit


@dataclass(frozen=True)
class LastLayer:
    model: nn.Module
    runner: Runner
    task: Task
    heads: list[Head]

    @classmethod
    def find(cls, model: nn.Module, runner: Runner, task: Task, data: Data) -> tuple["LastLayer", Capture]:
        """The layer, and its capture on the first batch."""
        inputs = data.preview()[0].inputs
        layer = cls(model, runner, task, find_heads(model, runner, inputs))
        first = layer.capture(inputs)
        if not alike(first.rows.outputs, layer.capture(inputs).rows.outputs):
            raise ModelError(
                "The model is random in eval mode, so it has no fixed features. If it calls F.dropout, pass that "
                "training=self.training, or use DropoutWrapper."
            )
        return layer, first

    @classmethod
    def of(cls, model: nn.Module, runner: Runner, fit: Fit) -> "LastLayer":
        return cls(model, runner, fit.task, [Head(**head) for head in fit.facts["heads"]])

    @property
    def facts(self) -> dict[str, Any]:
        return {"heads": [asdict(head) for head in self.heads]}

    def capture(self, inputs: Inputs, *, exact: bool = False) -> Capture:
        return capture(self.model, self.runner, self.task, self.heads, inputs, exact=exact)

    def labelled_rows(self, data: Data) -> Iterator[tuple[Linearised, Tensor, Batch]]:
        """For each batch: its positions that have a target, and the mask that picked them, (rows, positions each)."""
        audit = Audit(self.task, data.name)
        for batch in data:
            captured = self.capture(batch.inputs)
            rows = captured.rows
            targets, keep = audit.targets(batch, Reading(captured.layout, rows.outputs, rows.variance))
            if keep.any():
                n_rows = captured.layout.shape[0] if batch.examples is None else len(batch.examples)
                yield replace(rows, targets=targets)[keep], keep.view(n_rows, -1), batch
        audit.finish()

    def held_out_rows(self, validation: Data | None, seed: int) -> Linearised | None:
        if validation is None:
            return None
        reservoir = Reservoir(seed)
        for rows, _, _ in self.labelled_rows(validation):
            reservoir.add(rows)
        return reservoir.rows()


def gibibytes(float64_values: int) -> float:
    return float64_values * torch.float64.itemsize / 2**30
