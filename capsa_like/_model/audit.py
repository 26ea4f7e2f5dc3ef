"""Signs, over a whole pass, that the outputs do not mean what the task takes them to mean."""

import math
import warnings

import torch
from torch import Tensor

from .._chunks import chunks
from .._errors import CapsaWarning, DataError
from .._likelihoods import REGRESSION
from .batches import Batch
from .data import TRAINING, Data
from .task import IGNORED, Reading, Task

_ENOUGH = 30  # positions


class Audit:
    """A model that is merely poor, or untrained, passes. Only the training data is judged: other data may differ."""

    def __init__(self, task: Task, data: Data):
        self._task, self._data_name, self._ranks = task, data.name, data.ranks
        self._count = 0
        self._sums: Tensor | float = 0.0

    def targets(self, batch: Batch, reading: Reading) -> tuple[Tensor, Tensor]:
        """`Task.targets`, with the batch noted."""
        targets, keep = self._task.targets(batch, reading)
        self._count += int(keep.sum())
        if self._data_name != TRAINING:
            return targets, keep
        for part in chunks(len(keep), cost=targets.shape[1]):
            kept = keep[part]
            second = None if reading.variance is None else reading.variance[part][kept]
            self._note(targets[part][kept], reading.outputs[part][kept], second)
        return targets, keep

    def _note(self, y: Tensor, outputs: Tensor, second: Tensor | None) -> None:
        if self._task.name in REGRESSION:
            y, outputs = y.double(), outputs.double()
        raw = (outputs - y).square()
        if self._task.name in REGRESSION:
            judged = raw if second is None else raw / second
        else:
            judged = ((outputs.softmax(-1) if self._task.name == "classification" else outputs.sigmoid()) - y).square()
        as_std = judged if second is None else judged / second
        self._sums += torch.stack([values.sum(0) for values in (y, y.square(), raw, judged, as_std)]).double()

    def finish(self) -> None:
        counts, sums = zip(
            *self._ranks.gather(f"a pass over the {self._data_name}", (self._count, self._sums)), strict=True
        )
        self._count, self._sums = sum(counts), sum(sums)
        if not self._count:
            raise DataError(f"Every label of the {self._data_name} is {IGNORED}, which means that it is ignored.")
        if self._count < _ENOUGH or self._data_name != TRAINING:
            return
        assert isinstance(self._sums, Tensor)
        mean, square, raw, judged, as_std = self._sums / self._count
        variance, task = square - mean.square(), self._task
        if task.name in REGRESSION:
            if ((raw > 10 * variance) & (variance > 1e-9 * square)).any():
                _warn(
                    f"The model's squared error is {(raw / variance).max():.3g} times the targets' variance, so the "
                    "two may be on different scales. Pass the targets as the model was trained on them, and check task."
                )
            elif task.name == "heteroscedastic" and _not_a_variance(judged.log().abs(), as_std.log().abs()):
                _warn(
                    f"Squared residuals average {judged.mean():.3g} times the model's second output, where a variance "
                    "would give 1. If that is a standard deviation or a log variance, convert it with output_fn. "
                    'If it is something else, pass task="regression".'
                )
        elif task.guessed and task.from_logits and raw.sum() < min(judged.sum() / 2, 0.8 * variance.sum()):
            raise DataError(
                f"The targets suggest task={task.name!r}, but the model's outputs match them as they are, not as "
                'logits. Pass task="regression", or from_logits=False for probabilities, or that task for logits.'
            )
        elif task.name == "classification" and self._count > 10 * len(mean):
            seen = int((mean > 0).sum())
            if seen < len(mean) / 2 and judged.sum() > variance.sum():
                _warn(
                    f"The model has {len(mean)} outputs, the labels use {seen}, and it predicts them worse than a "
                    "constant. If these outputs are not its logits, pick those with output_fn."
                )


def _not_a_variance(misfit: Tensor, misfit_as_std: Tensor) -> bool:
    """Both are |log mean(r² / variance)|: with the second output as the variance, and with its square."""
    return bool(((misfit > math.log(5)) | (misfit > misfit_as_std + math.log(2))).any())


def _warn(message: str) -> None:
    warnings.warn(message, CapsaWarning, stacklevel=3)
