"""What the wrappers that vary the last layer's weights share: one pass over the data, and one per call."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from .._errors import ModelError
from .._linearised import Linearised
from .._model.audit import Audit
from .._model.batches import Batch, Inputs
from .._model.data import Data
from .._model.last_layer import Capture, Head, capture, find_heads
from .._model.outputs import alike
from .._model.task import Reading, Task
from .._reservoir import Reservoir
from .base import Wrapper
from .fit import Fit


class LastLayerWrapper(Wrapper):
    @property
    def prior_precision_(self) -> Tensor:
        """The δ that `fit` used for each row of the last layer's weight. Rows differ only in regression."""
        return self._required_fit().tensors["precision"].clone()

    def _find_layer(self, task: Task, data: Data) -> tuple[list[Head], Capture]:
        inputs = data.preview()[0].inputs
        heads = find_heads(self.model, self._runner, inputs)
        first = capture(self.model, self._runner, task, heads, inputs)
        if not alike(first.rows.outputs, capture(self.model, self._runner, task, heads, inputs).rows.outputs):
            raise ModelError(
                "The model is random in eval mode, so it has no fixed features. If it calls F.dropout, pass that "
                "training=self.training, or use DropoutWrapper."
            )
        return heads, first

    def _labelled_rows(self, task: Task, heads: list[Head], data: Data) -> Iterator[tuple[Linearised, Tensor, Batch]]:
        """For each batch: its positions that have a target, and the mask that picked them, (rows, positions each)."""
        audit = Audit(task, data.name)
        for batch in data:
            captured = capture(self.model, self._runner, task, heads, batch.inputs)
            rows = captured.rows
            targets, keep = audit.targets(batch, Reading(captured.layout, rows.outputs, rows.variance))
            if keep.any():
                n_rows = captured.layout.shape[0] if batch.examples is None else len(batch.examples)
                yield replace(rows, targets=targets)[keep], keep.view(n_rows, -1), batch
        audit.finish()

    def _held_out_rows(self, task: Task, heads: list[Head], validation: Data | None) -> Linearised | None:
        if validation is None:
            return None
        reservoir = Reservoir(self._options["seed"])
        for rows, _, _ in self._labelled_rows(task, heads, validation):
            reservoir.add(rows)
        return reservoir.rows()

    def _capture(self, inputs: Inputs, fit: Fit, *, exact: bool = False) -> Capture:
        heads = [Head(**head) for head in fit.facts["heads"]]
        return capture(self.model, self._runner, fit.task, heads, inputs, exact=exact)

    @staticmethod
    def _facts(heads: list[Head]) -> dict[str, Any]:
        return {"heads": [asdict(head) for head in heads]}


def gibibytes(float64_values: int) -> float:
    return float64_values * torch.float64.itemsize / 2**30
