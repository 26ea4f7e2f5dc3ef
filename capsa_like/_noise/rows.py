"""A method's results on the sample of training rows that its own pass has kept."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._data.residuals import RowSample
from .._data.targets import flat_targets
from .._methods.fit import Fit
from .._methods.method import Method
from .._model.inputs import Inputs
from .._model.task import FlatOutputs
from .._runtime.digest import digest


@dataclass(frozen=True)
class NoiseRows:
    """Distinct rows of the training data. The tensors are (N, positions each, C), in float64 on the CPU."""

    inputs: list[Inputs]
    """One for each."""
    targets: Tensor
    """The prediction, where there is none."""
    predictions: Tensor
    present: Tensor
    aleatoric: Tensor
    epistemic: Tensor


def results_on(sample: RowSample, method: Method, fit: Fit) -> NoiseRows | None:
    """The rows of the commonest shape of outputs. A repeated row counts once."""
    by_shape: dict[torch.Size, dict[str, tuple]] = {}
    for batch in sample.batches:
        out = method.decompose(batch.inputs, fit)
        layout = fit.task.layout(out.prediction.shape)
        if layout.shape[0] != batch.inputs.rows:
            return None
        prediction, aleatoric, epistemic = map(layout.flatten, (out.prediction, out.aleatoric, out.epistemic))
        targets = flat_targets(fit.task, batch, FlatOutputs(layout, prediction, None))[0]
        each = torch.stack([targets, prediction, aleatoric, epistemic], -1).to("cpu", torch.float64)
        for number, values in enumerate(each.unflatten(0, (layout.shape[0], -1))):
            row = batch.inputs.select([number])
            if not values[..., 0].isnan().all():
                by_shape.setdefault(values.shape, {})[digest([*row.tensors, values[..., 0]])] = row, values
    if not by_shape:
        return None
    inputs, kept = zip(*max(by_shape.values(), key=len).values(), strict=True)
    targets, predictions, aleatoric, epistemic = torch.stack(kept).unbind(-1)
    present = ~targets.isnan()
    return NoiseRows(list(inputs), targets.where(present, predictions), predictions, present, aleatoric, epistemic)
