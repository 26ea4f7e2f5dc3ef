"""The sketch of the validation rows that fits of format 5 hold. It hashes inputs, so it cannot be converted.

It is a count sketch: each row added ±1 to one bucket. Read back, a row of the fit gives 1 and a new row 0, under noise
that hides any single row, but not a set. A call puts those readings in the result's extras.

Whether held-out rows are really new, from a hash of each row's inputs.

Whether the validation targets are coded as the training targets are. Calibration would learn a mistake in that.

Signs, over a whole pass, that the outputs do not mean what the task takes them to mean.

What a pass over a regression's training data keeps for the checks of its noise.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput
from .._likelihoods.gaussian import FEWEST, require_variance_reading
from .._likelihoods.likelihood import IGNORED
from .._model.inputs import Inputs, real_inputs, spread_over
from .._model.task import FlatOutputs, Task
from .._runtime import budgets
from .._runtime.randomness import Reservoir, Thinned, stream
from .._runtime.ranks import Ranks
from .._runtime.state import stored
from .batches import Batch
from .data import Data, Role
from .targets import flat_targets

_FEWEST_ROWS = 64


class RowSample:
    """A uniform sample of whole rows, whatever the batches. It stays empty if rows cannot be taken from a batch."""

    def __init__(self, start: int):
        """`start` is how many rows other ranks hold before these."""
        self._source, self._usable = stream(0, "rows", start), True
        self._reservoir: Reservoir[Batch] = Reservoir(Batch.take, [budgets.NOISE_ROWS])
        self.targets = 0
        """How many the pass has seen."""

    def add(self, batch: Batch, reading: FlatOutputs, targets: Tensor) -> None:
        rows = batch.inputs.rows or 0
        self._usable &= rows > 0 and reading.layout.shape[:1] == (rows,)
        if self._usable:
            self.targets += int((~targets.isnan()).sum())
            width = max(1, sum(tensor.numel() for tensor in batch.inputs.tensors) // rows)
            limits = self._reservoir.limits
            limits[0] = min(limits[0], max(_FEWEST_ROWS, budgets.NOISE_INPUTS // width))
            self._reservoir.add(batch, self._source.random(rows))

    def merge(self, ranks: Ranks) -> None:
        targets, usable = zip(*ranks.gather("the rows", (self.targets, self._usable)), strict=True)
        self.targets, self._usable = sum(targets), all(usable)
        self._reservoir.merge(ranks)

    @property
    def rows(self) -> int:
        """How many the pass has seen."""
        return self._reservoir.seen

    @property
    def batches(self) -> list[Batch]:
        return [part.units for part in self._reservoir.parts()] if self._usable else []


class Steps:
    """Squared residuals at each place in a row of the outputs, such as each step of a forecast.

    `sums` has their count, their sum and the sum of their squares: (3, *a row's shape). It is `None` unless all rows
    have one shape with several positions.
    """

    def __init__(self) -> None:
        self.sums: Tensor | None = None
        self._uniform = True

    def add(self, batch: Batch, reading: FlatOutputs, targets: Tensor) -> None:
        layout = reading.layout
        if layout.one_a_row or layout.shape[0] != batch.inputs.rows:
            self.sums, self._uniform = None, False
        if self._uniform:
            squared = layout.restore((reading.outputs - targets).double().square())
            self._add(torch.stack([(~squared.isnan()).sum(0), squared.nansum(0), squared.square().nansum(0)]))

    def merge(self, ranks: Ranks) -> None:
        states, self.sums = ranks.gather("the residuals", (self.sums, self._uniform)), None
        self._uniform = all(uniform for _, uniform in states)
        for sums, _ in states:
            if sums is not None and self._uniform:
                self._add(sums)

    def _add(self, sums: Tensor) -> None:
        self._uniform = self.sums is None or self.sums.shape == sums.shape
        self.sums = None if not self._uniform else sums if self.sums is None else self.sums + sums


@dataclass(frozen=True)
class Residuals:
    """What one pass over a regression's data has gathered, from which its noise is checked and corrected."""

    rows: RowSample | None = None
    """A sample of whole rows. Only a pass over labelled training data takes one."""
    sums_by_position: Tensor | None = None
    """The `sums` of `Steps`, if all rows have one shape with several positions."""


NO_RESIDUALS = Residuals()


class OutputChecks:
    """A model that is merely poor, or untrained, passes. Only the training data is judged: other data may differ."""

    def __init__(self, task: Task, data: Data):
        self._task, self._data_name, self._ranks = task, data.name, data.ranks
        self._sample = Thinned(budgets.CHECKED_OUTPUTS, fewest=8 * FEWEST)  # of outputs, targets and any variance
        self._data, likelihood = data, task.likelihood
        self._judges = (data.role in (Role.TRAINING, Role.VALIDATION_ALONE)) and not data.labels_itself
        self._judges &= not likelihood.classes_vary
        self._keeping: dict[str, RowSample | Steps] = {"steps": Steps()} if likelihood.fits_noise else {}
        if (likelihood.fits_noise or likelihood.predicts_noise) and data.role is Role.TRAINING and self._judges:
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

    def finish(self) -> Residuals:
        task, own = self._task, (self._sample.seen, self._sample.parts)
        counts, samples = zip(*self._ranks.gather(f"a pass over the {self._data_name}", own), strict=True)
        if not sum(counts):
            code = IGNORED if task.declared.ignore_index is None else f"{task.declared.ignore_index}, {IGNORED}"
            raise DataError(f"Every target of the {self._data_name} is {code}, NaN or padding, and so is ignored.")
        for keeper in self._keeping.values():
            keeper.merge(self._ranks)
        steps: Any = self._keeping.get("steps")
        rows: Any = self._keeping.get("rows")
        residuals = self._data.kept = Residuals(rows, steps and steps.sums)  # TRANSITIONAL
        if sum(counts) >= FEWEST and self._judges:
            outputs, y, *second = torch.cat([rows for sample in samples for rows in sample]).double().unbind(1)
            variance = second[0] if second else None
            if variance is not None and task.declared.checks_variance and not task.guessed:
                require_variance_reading((outputs - y).square(), variance, as_variance=True)
            task.likelihood.check_fit(outputs, y, variance, guessed=task.guessed, raw=task.from_logits)
        return residuals


_LEAST_KAPPA = 0.3  # on the training rows, for the model to have any skill
_STANDARD_ERRORS = 4.0
_SCALE = 30.0  # times the training targets' deviation, past which an error is one of units


class Agreement:
    """Sums over a pass that tell how well the model's outputs agree with the targets."""

    def __init__(self, task: Task):
        self._labels = task.family is not Family.MOMENTS and not task.likelihood.classes_vary
        self._real = task.likelihood.predicts_the_mean and task.likelihood.in_target_units
        self._classes, self._width = task.family is Family.CATEGORICAL, task.n_outputs
        self.sums = torch.zeros(4, task.n_outputs, dtype=torch.float64, device="cpu")
        """For each output: the count, Σ y, and then Σ ŷ and Σ ŷy of labels, or Σ y² and Σ (ŷ − y)² of real targets."""

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        """Both are (P, C)."""
        if outputs.shape[1] != self._width or not (self._labels or self._real):
            return
        known, y = ~targets.isnan(), targets.nan_to_num()
        if self._real:
            more = y.double().square(), (outputs - y).double().square() * known
        else:
            guess = (outputs == outputs.amax(1, keepdim=True) if self._classes else outputs > 0) & known
            more = guess, guess * y
        self.sums += torch.stack([term.sum(0).cpu().double() for term in (known, y, *more)])

    def require_like(self, training: "Agreement", ranks: Ranks) -> None:
        """Refuse validation targets that the model contradicts, though it agrees with the `training` targets."""
        pairs = ranks.gather("the targets", (self.sums.cpu(), training.sums.cpu()))
        held_out, known = (torch.stack([sums.cpu() for sums in each]).sum(0) for each in zip(*pairs, strict=True))
        if not (held_out[0].any() and known[0].any()):
            return
        if self._real:
            variance = known[2] / known[0] - (known[1] / known[0]).square()
            usual = variance.maximum(known[3] / known[0]).clamp(min=1e-6 * known[2] / known[0])
            if ((held_out[3] / held_out[0] > _SCALE**2 * usual) & (usual > 0)).any():
                raise DataError(
                    f"The model misses the validation targets by over {_SCALE:g} times the training targets' standard "
                    "deviation. Scale the validation inputs and targets as the training data is."
                )
        elif self._kappa(known)[0] > _LEAST_KAPPA and self._kappa(held_out)[1] < -_STANDARD_ERRORS:
            raise DataError(
                "The model predicts the training labels, but is clearly worse than chance on the validation labels. "
                "Number the classes in the validation data as in the training data."
            )

    def _kappa(self, sums: Tensor) -> tuple[float, float]:
        """Cohen's κ, and the excess of hits over chance in standard errors."""
        count, labels, guesses, hits = sums
        by_chance = (labels * guesses / count).nansum()
        excess = hits.sum() - by_chance
        return float(excess / ((labels.sum() + guesses.sum()) / 2 - by_chance)), float(excess / (by_chance + 1).sqrt())


_ODD = (0x5851F42D4C957F2D, 0x14057B7EF767814F)  # products wrap around
_TOLERATED = 0.1  # the share of held-out rows that may be training rows, beyond what repeats explain


def row_ids(model: nn.Module, inputs: Inputs, device: torch.device | str = "cpu") -> Tensor:
    """One integer for each row. Padding plays no part, if it is zeros at the end or a mask marks it."""
    rows, real = inputs.rows or 1, real_inputs(model, inputs)
    ids = torch.zeros(rows, dtype=torch.int64, device=device)
    named = [tensor for _, value in sorted(inputs.kwargs.items()) for tensor in Inputs((value,), {}).tensors]
    for tensor in (*Inputs(inputs.args, {}).tensors, *named):
        if tensor.shape[:1] == (rows,):
            values = tensor.detach().to_dense()
            bits = (values.float().contiguous().view(torch.int32) if values.is_floating_point() else values).long()
            if real is not None and bits.shape[:2] == real.shape:
                counted = spread_over(real, bits.shape).reshape(rows, -1)
                bits, places = bits.reshape(rows, -1) * counted, counted.cumsum(1)
            else:
                bits = bits.reshape(rows, -1)
                places = torch.arange(1, 1 + bits.shape[1], device=bits.device)
            ids = _mixed(ids + _mixed(bits * (_mixed(places) | 1)).sum(1).to(device))
    return ids


def _mixed(values: Tensor) -> Tensor:
    """It keeps 0."""
    values = values * _ODD[0]
    return (values ^ (values >> 29)) * _ODD[1]


def require_unseen(held_out: Tensor, training: Tensor) -> None:
    """A new row repeats a training row about as often as training rows repeat each other (Good and Turing)."""
    if not (len(held_out) and len(training)):
        return
    distinct, counts = training.unique(return_counts=True)
    natural, found = (
        1 - float((counts == 1).sum()) / len(training),
        float(torch.isin(held_out, distinct).double().mean()),
    )
    if found > natural + _TOLERATED + 3 * (natural * (1 - natural) / len(held_out)) ** 0.5:
        raise DataError(
            f"{found:.0%} of the validation rows are in the training data too. A model is surer of its training rows "
            "than of new ones, so they would give wrong numbers. Pass rows that it was not trained on."
        )


EXTRAS = NAME, OPTIMISM = "reused", "optimism"
_TOLERATED_REUSE, _DEVIATIONS = 0.25, 4


@stored("input sketch")
@dataclass(frozen=True)
class InputSketch:
    table: Tensor
    natural: float
    optimism: float | None

    def read(self, ids: Tensor) -> dict[str, Tensor]:
        buckets, signs = (ids >> 20) % len(self.table), 2 * ((ids >> 19) & 1) - 1
        found = self.table[buckets] * signs - self.natural
        return {NAME: found} | ({} if self.optimism is None else {OPTIMISM: torch.full_like(found, self.optimism)})


def optimism_of(out: UncertaintyOutput) -> float:
    """How many times larger the residuals of new rows are than these. It is infinite if that is unknown."""
    if (found := out.extras.get(NAME)) is None or len(found) < 2:
        return 1.0
    distinct = len(out.logits.reshape(len(out), -1)[:, :64].unique(dim=0))
    if found.mean() <= max(_TOLERATED_REUSE, _DEVIATIONS * float(found.std()) / distinct**0.5):
        return 1.0
    return float(out.extras[OPTIMISM][0]) if OPTIMISM in out.extras else math.inf
