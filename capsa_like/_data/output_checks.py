"""Signs, over a whole pass, that the outputs do not mean what the task takes them to mean."""

from dataclasses import replace

import torch
from torch import Tensor

from .._errors import DataError
from .._likelihoods.likelihood import IGNORED
from .._likelihoods.misreadings import FEWEST, require_variance_reading
from .._model.task import FlatOutputs, Task
from .._runtime import budgets
from .._runtime.reservoir import Thinned
from .batches import Batch
from .data import TRAINING, Data
from .residuals import RowSample, Steps
from .targets import flat_targets


class OutputChecks:
    """A model that is merely poor, or untrained, passes. Only the training data is judged: other data may differ."""

    def __init__(self, task: Task, data: Data):
        self._task, self._data_name, self._ranks = task, data.name, data.ranks
        self._sample = Thinned(budgets.CHECKED_OUTPUTS, fewest=8 * FEWEST)  # of outputs, targets and any variance
        self._kept, likelihood = data.kept, task.likelihood
        self._judges = (data.name == TRAINING or data.is_judged) and not data.labels_itself
        self._judges &= not likelihood.classes_vary
        self._keeping: dict[str, RowSample | Steps] = {"steps": Steps()} if likelihood.fits_noise else {}
        if (likelihood.fits_noise or likelihood.predicts_noise) and data.name == TRAINING and self._judges:
            self._keeping["rows"] = RowSample(data.start)

    def targets(self, batch: Batch, reading: FlatOutputs, prediction: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`flat_targets`, with the batch noted. `prediction` is the wrapper's, if that is not the model's."""
        targets, keep = flat_targets(self._task, batch, reading)
        for keeper in self._keeping.values():
            keeper.add(batch, reading if prediction is None else replace(reading, outputs=prediction), targets)
        some = self._sample.choose(keep)
        if self._judges:
            fields = reading.outputs, targets, reading.variance
            self._sample.add(torch.stack([field[some] for field in fields if field is not None], 1))
        return targets, keep

    def finish(self) -> None:
        task, own = self._task, (self._sample.seen, self._sample.parts)
        counts, samples = zip(*self._ranks.gather(f"a pass over the {self._data_name}", own), strict=True)
        if not sum(counts):
            code = IGNORED if task.declared.ignore_index is None else f"{task.declared.ignore_index}, {IGNORED}"
            raise DataError(f"Every target of the {self._data_name} is {code}, NaN or padding, and so is ignored.")
        for keeper in self._keeping.values():
            keeper.merge(self._ranks)
        self._kept |= self._keeping
        if sum(counts) >= FEWEST and self._judges:
            outputs, y, *second = torch.cat([rows for sample in samples for rows in sample]).double().unbind(1)
            variance = second[0] if second else None
            if variance is not None and task.declared.checks_variance and not task.guessed:
                require_variance_reading((outputs - y).square(), variance, as_variance=True)
            task.likelihood.check_fit(outputs, y, variance, guessed=task.guessed, raw=task.from_logits)
