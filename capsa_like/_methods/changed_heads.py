"""Members that differ in their last layer alone. A fit holds their "changes" to it, (M, Z, D)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._chunks import in_chunks
from .._errors import ModelError
from .._kernel import from_draws
from .._last_layer.capture import Capture
from .._last_layer.layer import LastLayer
from .._layout import Layout
from .._linearised import Linearised
from .._memory import require_draws
from .._model.batches import Inputs
from .._output import UncertaintyOutput
from .drawn import Drawn
from .fit import Fit


class ChangedHeads(Drawn):
    def splits(self, inputs: Inputs, fit: Fit, noise: Fit) -> Iterator[tuple[Layout, UncertaintyOutput]]:
        for captured in self._captures(inputs, fit):
            yield captured.layout, split(captured.rows, fit.tensors["changes"], noise)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        def draws(captured: Capture) -> Tensor:
            require_draws(len(changes := fit.tensors["changes"]), captured.rows.outputs)
            return captured.layout.restore(captured.rows.shifted(changes.to(captured.rows.outputs.dtype)))

        return torch.cat(list(map(draws, self._captures(inputs, fit))), 1)

    def passes_once(self, fit: Fit) -> bool:
        return True

    def require_exportable(self, fit: Fit) -> None:
        if not fit.facts["heads"]:
            raise ModelError(
                "The model does not end in a linear layer, so each call needs a Jacobian, and cannot be exported. "
                "Use save and load, or an ensemble."
            )

    def _captures(self, inputs: Inputs, fit: Fit) -> Iterator[Capture]:
        return LastLayer.of(self.model, self.runner, fit.task, fit.facts).captures(inputs)


def split(rows: Linearised, changes: Tensor, noise: Fit) -> UncertaintyOutput:
    def decompose(part: slice) -> UncertaintyOutput:
        some = rows[part]
        variance = noise.noise_for(some.outputs, some.variance)
        return from_draws(some.shifted(changes), ["bootstrap"], noise.task.name, variance)

    changes = changes.to(rows.outputs.dtype)
    return in_chunks(decompose, rows.positions, cost=changes.shape[0] * changes.shape[1])
