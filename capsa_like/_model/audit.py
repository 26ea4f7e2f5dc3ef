"""Signs, over a whole pass, that the outputs do not mean what the task takes them to mean."""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from .._errors import CapsaWarning, DataError
from .._likelihoods import REGRESSION
from .batches import Batch
from .data import TRAINING, Data
from .readings import FEWEST, require_plain_regression, require_variance_reading
from .residuals import RowSample, Steps
from .task import IGNORED, Reading, Task

_SAMPLED_VALUES = 2**20


class Audit:
    """A model that is merely poor, or untrained, passes. Only the training data is judged: other data may differ."""

    def __init__(self, task: Task, data: Data):
        self._task, self._data_name, self._ranks = task, data.name, data.ranks
        self._count, self._stride = 0, 1
        self._sample: list[Tensor] = []  # every `_stride`-th position's targets, outputs and variance: (P, 2 or 3, C)
        self._held = 0
        self._kept = data.kept
        self._keeping: dict[str, RowSample | Steps] = {"steps": Steps()} if task.name == "regression" else {}
        if task.name in REGRESSION and data.name == TRAINING:
            self._keeping["rows"] = RowSample(data.start)

    def targets(self, batch: Batch, reading: Reading, prediction: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`Task.targets`, with the batch noted. `prediction` is the wrapper's, if that is not the model's."""
        targets, keep = self._task.targets(batch, reading)
        for keeper in self._keeping.values():
            keeper.add(batch, reading if prediction is None else replace(reading, outputs=prediction), targets)
        (kept,) = keep.nonzero(as_tuple=True)
        if self._data_name == TRAINING:
            some = kept[-self._count % self._stride :: self._stride]
            fields = targets, reading.outputs, reading.variance
            self._note(torch.stack([field[some] for field in fields if field is not None], 1))
        self._count += len(kept)
        return targets, keep

    def _note(self, rows: Tensor) -> None:
        self._sample.append(rows)
        self._held += len(rows)
        while self._held > max(8 * FEWEST, _SAMPLED_VALUES // rows.shape[2]):
            self._sample, self._stride = [torch.cat(self._sample)[::2]], 2 * self._stride
            self._held = len(self._sample[0])

    def finish(self) -> None:
        counts, samples = zip(
            *self._ranks.gather(f"a pass over the {self._data_name}", (self._count, self._sample)), strict=True
        )
        if not sum(counts):
            raise DataError(f"Every target of the {self._data_name} is {IGNORED}, NaN or padding, and so is ignored.")
        for keeper in self._keeping.values():
            keeper.merge(self._ranks)
        self._kept |= self._keeping
        if sum(counts) < FEWEST or self._data_name != TRAINING:
            return
        y, outputs, *second = torch.cat([rows for sample in samples for rows in sample]).double().unbind(1)
        if self._task.name in REGRESSION:
            self._judge_regression(y, outputs, *second)
        else:
            self._judge_labels(y, outputs)

    def _judge_regression(self, y: Tensor, outputs: Tensor, second: Tensor | None = None) -> None:
        squared, variance = (outputs - y).square(), (y - y.nanmean(0)).square().nanmean(0)
        if self._task.guessed:
            require_plain_regression(outputs, y)
        if self._task.guessed and second is not None:
            require_variance_reading(squared, second, as_variance=True)
        if ((squared.nanmean(0) > 10 * variance) & (variance > 1e-9 * y.square().nanmean(0))).any():
            _warn(
                f"The model's squared error is {(squared.nanmean(0) / variance).max():.3g} times the targets' "
                "variance, so the two may be on different scales. Pass the targets as the model was trained on them, "
                "and check task."
            )
        elif self._task.guessed and second is not None:
            ratios = (squared / second).nanmean(0)
            if (ratios.log().abs() > math.log(5)).any():
                raise DataError(
                    f"Squared residuals average {ratios.mean():.3g} times the model's second output, where a variance "
                    'would give 1. Convert it with output_fn, or pass task="regression" to leave it out, or '
                    'task="heteroscedastic" to take it as the variance that it is.'
                )

    def _judge_labels(self, y: Tensor, outputs: Tensor) -> None:
        task = self._task
        p = outputs.softmax(-1) if task.name == "classification" else outputs.sigmoid()
        raw, judged, variance = ((guess - y).square().nanmean(0).nansum() for guess in (outputs, p, y.nanmean(0)))
        if task.guessed and task.from_logits and raw < min(judged / 2, 0.8 * variance):
            raise DataError(
                f"The targets suggest task={task.name!r}, but the model's outputs match them as they are, not as "
                'logits. Pass task="regression", or from_logits=False for probabilities, or that task for logits.'
            )
        seen, classes = int((y > 0).any(0).sum()), y.shape[1]
        if task.name == "classification" and len(y) > 10 * classes and seen < classes / 2 and judged > variance:
            _warn(
                f"The model has {classes} outputs, the labels use {seen}, and it predicts them worse than a "
                "constant. If these outputs are not its logits, pick those with output_fn."
            )


def _warn(message: str) -> None:
    warnings.warn(message, CapsaWarning, stacklevel=4)
