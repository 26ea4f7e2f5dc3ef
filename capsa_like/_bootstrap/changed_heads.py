"""Members that differ in their last layer alone. A fit holds their "changes" to it, (M, Z, D)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._errors import ModelError
from .._last_layer.capture import Capture
from .._last_layer.layer import LastLayer
from .._last_layer.linearised import Linearised
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.predictive import ByPositions, Draws, RowGroup
from .._model.inputs import Inputs
from .._runtime.memory import require_draws


class ChangedHeads(Method):
    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        for captured in self._captures(inputs, fit):
            draws = draws_of_heads(captured.rows, fit.tensors["changes"])
            yield RowGroup(captured.layout, draws, captured.tapped if self.is_tapped(fit) else None)

    def is_tapped(self, fit: Fit) -> bool:
        return bool(fit.metadata["heads"])

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        def draws(captured: Capture) -> Tensor:
            require_draws(len(changes := fit.tensors["changes"]), captured.rows.outputs)
            return captured.layout.restore(captured.rows.shifted(changes.to(captured.rows.outputs.dtype)))

        return torch.cat(list(map(draws, self._captures(inputs, fit))), 1)

    def passes_once(self, fit: Fit) -> bool:
        return True

    def require_exportable(self, fit: Fit) -> None:
        if not fit.metadata["heads"]:
            raise ModelError(
                "The model does not end in a linear layer, so each call needs a Jacobian, and cannot be exported. "
                "Use save and load, or an ensemble."
            )

    def _captures(self, inputs: Inputs, fit: Fit) -> Iterator[Capture]:
        return LastLayer.of(self.model, self.runner, fit.task, fit.metadata).captures(
            inputs, fit.sites if self.is_tapped(fit) else None
        )


def draws_of_heads(rows: Linearised, changes: Tensor) -> ByPositions:
    def at(part: slice) -> Draws:
        some = rows[part]
        return Draws(some.shifted(changes), ["bootstrap"], some.variance)

    changes = changes.to(rows.outputs.dtype)
    return ByPositions(at, rows.positions, changes.shape[0] * changes.shape[1])
