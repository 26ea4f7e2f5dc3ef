"""Checks that need a whole pass over the data.

`OutputChecks` tells whether the outputs suit the task, and gathers a regression's `Residuals`. `TargetAgreement` tells
whether validation targets are coded as the training targets are, and `require_unseen` whether their rows are new.
Flat outputs and targets are (P, C), for P positions with C outputs each.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._errors import DataError
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput
from .._likelihoods.gaussian import MIN_CHECKED_TARGETS, check_second_output
from .._likelihoods.likelihood import IGNORED
from .._model.inputs import Inputs, expand_mask, input_token_mask
from .._model.task import FlatOutputs, Task
from .._runtime import budgets
from .._runtime.randomness import Reservoir, StridedSample, numpy_stream
from .._runtime.ranks import Ranks
from .._runtime.state import stored
from .batches import Batch, ordered_tensors
from .data import Data, Role
from .targets import flat_targets

_MIN_SAMPLED_ROWS = 64
_HASH_FACTORS = (0x5851F42D4C957F2D, 0x14057B7EF767814F)  # odd, and their products wrap around
_TOLERATED_OVERLAP = 0.1  # the share of held-out rows that may be training rows, beyond what repeats explain
_MIN_KAPPA = 0.3  # Cohen's κ on the training rows, for the model to have any skill
_STANDARD_ERRORS = 4.0  # below chance, past which validation labels are taken to be numbered differently
_UNIT_ERROR = 30.0  # times the training targets' deviation, past which an error is one of units
_TOLERATED_REUSE = 0.25  # the share of a result's rows that may be validation rows of the fit
_REUSE_DEVIATIONS = 4  # standard errors by which that share must also exceed 0
SKETCH_EXTRAS = _REUSED, _OPTIMISM = "reused", "optimism"
"""The names of the extras that an `InputSketch` adds to a result."""


class RowSample:
    """A uniform sample of whole rows, whatever the batches. It stays empty if rows cannot be taken from a batch."""

    def __init__(self, start: int):
        """`start` is how many rows other ranks hold before these."""
        self._keys = numpy_stream(0, "rows", start)
        self._reservoir: Reservoir[Batch] = Reservoir(Batch.take, [budgets.NOISE_ROWS])
        self._usable = True
        self.targets = 0
        """How many targets the pass has seen."""

    def add(self, batch: Batch, reading: FlatOutputs, targets: Tensor) -> None:
        rows = batch.inputs.rows or 0
        self._usable &= rows > 0 and reading.layout.shape[:1] == (rows,)
        if self._usable:
            self.targets += int((~targets.isnan()).sum())
            width = max(1, sum(tensor.numel() for tensor in batch.inputs.tensors) // rows)
            limits = self._reservoir.limits
            limits[0] = min(limits[0], max(_MIN_SAMPLED_ROWS, budgets.NOISE_INPUTS // width))
            self._reservoir.add(batch, self._keys.random(rows))

    def merge(self, ranks: Ranks) -> None:
        """Take in the samples of the other ranks."""
        targets, usable = zip(*ranks.gather("the rows", (self.targets, self._usable)), strict=True)
        self.targets, self._usable = sum(targets), all(usable)
        self._reservoir.merge(ranks)

    @property
    def rows(self) -> int:
        """How many rows the pass has seen."""
        return self._reservoir.seen

    @property
    def batches(self) -> list[Batch]:
        return [part.units for part in self._reservoir.parts()] if self._usable else []


class _SumsByPosition:
    """Sums over the squared residuals at each position in a row, such as each step of a forecast."""

    def __init__(self) -> None:
        self._sums: Tensor | None = None
        self._has_one_shape = True

    def add(self, batch: Batch, layout: Layout, outputs: Tensor, targets: Tensor) -> None:
        self._has_one_shape &= not layout.one_position_per_row and layout.shape[0] == batch.inputs.rows
        self._has_one_shape &= self._sums is None or self._sums.shape[1:] == layout.shape[1:]
        if self._has_one_shape:
            squared = layout.restore((outputs - targets).double().square())
            sums = torch.stack([(~squared.isnan()).sum(0), squared.nansum(0), squared.square().nansum(0)])
            self._sums = sums if self._sums is None else self._sums + sums

    def total(self, ranks: Ranks) -> Tensor | None:
        """Return the sums over all ranks, or `None` unless all rows have one shape with several positions."""
        by_rank, have_one_shape = zip(*ranks.gather("the residuals", (self._sums, self._has_one_shape)), strict=True)
        parts = [sums for sums in by_rank if sums is not None]
        return torch.stack(parts).sum(0) if all(have_one_shape) and len({sums.shape for sums in parts}) == 1 else None


@dataclass(frozen=True)
class Residuals:
    """What one pass over a regression's data has gathered, from which its noise is checked and corrected."""

    rows: RowSample | None = None
    """A sample of whole rows. Only a pass over labelled training data takes one."""
    sums_by_position: Tensor | None = None
    """The count, the sum and the sum of squares of the squared residuals at each position: (3, *a row's shape).

    It is `None` unless all rows have one shape with several positions.
    """


NO_RESIDUALS = Residuals()


class OutputChecks:
    """Looks, over a whole pass, for signs that the model's outputs do not mean what the task takes them to mean.

    A model that is merely poor, or untrained, passes. Validation data is not checked, since it may differ from the
    training data, unless there is no other. Call `add` on each batch, and then `finish`.
    """

    def __init__(self, task: Task, data: Data):
        likelihood = task.likelihood
        self._task, self._data = task, data
        self._sample = StridedSample(budgets.CHECKED_OUTPUTS, min_rows=8 * MIN_CHECKED_TARGETS)
        is_main_data = data.role in (Role.TRAINING, Role.VALIDATION_ALONE)
        self._checks_task = is_main_data and not data.self_labelled and not likelihood.classes_vary
        self._by_position = _SumsByPosition() if likelihood.fits_noise else None
        has_noise = likelihood.fits_noise or likelihood.predicts_noise
        self._rows = RowSample(data.start) if has_noise and self._checks_task and data.role is Role.TRAINING else None

    def add(self, batch: Batch, reading: FlatOutputs, prediction: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Record a batch, and return its `flat_targets`. Residuals are taken from `prediction`, if that is given."""
        targets, keep = flat_targets(self._task, batch, reading)
        if self._by_position:
            self._by_position.add(batch, reading.layout, reading.outputs if prediction is None else prediction, targets)
        if self._rows:
            self._rows.add(batch, reading, targets)
        sampled = self._sample.choose(keep)
        if self._checks_task:
            fields = reading.outputs, targets, reading.variance
            self._sample.add(torch.stack([field[sampled] for field in fields if field is not None], 1))
        return targets, keep

    def finish(self) -> Residuals:
        """Raise if the pass has shown a mistake, and return its residuals."""
        task, data = self._task, self._data
        by_rank = data.ranks.gather(f"a pass over the {data.name}", (self._sample.seen, self._sample.parts))
        n_labelled = sum(count for count, _ in by_rank)
        if not n_labelled:
            code = IGNORED if task.loss_spec.ignore_index is None else f"{task.loss_spec.ignore_index}, {IGNORED}"
            raise DataError(f"Every target of the {data.name} is {code}, NaN or padding, and so is ignored.")
        sums_by_position = self._by_position.total(data.ranks) if self._by_position else None
        if self._rows:
            self._rows.merge(data.ranks)
        if n_labelled >= MIN_CHECKED_TARGETS and self._checks_task:
            outputs, targets, *others = torch.cat([rows for _, parts in by_rank for rows in parts]).double().unbind(1)
            variance = others[0] if others else None
            if variance is not None and task.loss_spec.checks_variance and not task.is_guessed:
                check_second_output((outputs - targets).square(), variance, as_variance=True)
            task.likelihood.check_fit(outputs, targets, variance, guessed=task.is_guessed, raw=task.from_logits)
        return Residuals(self._rows, sums_by_position)


class TargetAgreement:
    """Sums over a pass that tell how well the model's outputs agree with the targets."""

    def __init__(self, task: Task):
        self._has_labels = task.family is not Family.MOMENTS and not task.likelihood.classes_vary
        self._is_real = task.likelihood.predicts_the_mean and task.likelihood.in_target_units
        self._is_categorical, self._n_outputs = task.family is Family.CATEGORICAL, task.n_outputs
        self.sums = torch.zeros(4, task.n_outputs, dtype=torch.float64, device="cpu")
        """For each output: the count, Σ y, and then Σ ŷ and Σ ŷy of labels, or Σ y² and Σ (ŷ − y)² of real targets."""

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        """Add outputs and their targets, both (P, C)."""
        if outputs.shape[1] != self._n_outputs or not (self._has_labels or self._is_real):
            return
        present, targets_or_0 = ~targets.isnan(), targets.nan_to_num()
        if self._is_real:
            terms = targets_or_0.double().square(), (outputs - targets_or_0).double().square() * present
        else:
            predicted = (outputs == outputs.amax(1, keepdim=True) if self._is_categorical else outputs > 0) & present
            terms = predicted, predicted * targets_or_0
        self.sums += torch.stack([term.sum(0).cpu().double() for term in (present, targets_or_0, *terms)])

    def require_consistent_with(self, training: "TargetAgreement", ranks: Ranks) -> None:
        """Refuse validation targets that the model contradicts, though it agrees with the `training` targets."""
        local = torch.stack([self.sums.cpu(), training.sums.cpu()])
        held_out, trained = torch.stack(ranks.gather("the targets", local)).sum(0)
        if not (held_out[0].any() and trained[0].any()):
            return
        if self._is_real:
            variance = trained[2] / trained[0] - (trained[1] / trained[0]).square()
            usual = variance.maximum(trained[3] / trained[0]).clamp(min=1e-6 * trained[2] / trained[0])
            if ((held_out[3] / held_out[0] > _UNIT_ERROR**2 * usual) & (usual > 0)).any():
                raise DataError(
                    f"The model misses the validation targets by over {_UNIT_ERROR:g} times the training targets' "
                    "standard deviation. Scale the validation inputs and targets as the training data is."
                )
        elif self._kappa(trained)[0] > _MIN_KAPPA and self._kappa(held_out)[1] < -_STANDARD_ERRORS:
            raise DataError(
                "The model predicts the training labels, but is clearly worse than chance on the validation labels. "
                "Number the classes in the validation data as in the training data."
            )

    def _kappa(self, sums: Tensor) -> tuple[float, float]:
        """Return Cohen's κ, and the excess of hits over chance in standard errors."""
        count, labels, predictions, hits = sums
        by_chance = (labels * predictions / count).nansum()
        excess = hits.sum() - by_chance
        kappa = excess / ((labels.sum() + predictions.sum()) / 2 - by_chance)
        return float(kappa), float(excess / (by_chance + 1).sqrt())


def row_ids(model: nn.Module, inputs: Inputs, device: torch.device | str = "cpu") -> Tensor:
    """Return a hash of each row's inputs. Padding plays no part, if it is zeros at the end or a mask marks it."""
    rows, real = inputs.rows or 1, input_token_mask(model, inputs)
    ids = torch.zeros(rows, dtype=torch.int64, device=device)
    for tensor in ordered_tensors(inputs):
        if tensor.shape[:1] == (rows,):
            values = tensor.detach().to_dense()
            bits = (values.float().contiguous().view(torch.int32) if values.is_floating_point() else values).long()
            if real is not None and bits.shape[:2] == real.shape:
                counted = expand_mask(real, bits.shape).reshape(rows, -1)
                bits, places = bits.reshape(rows, -1) * counted, counted.cumsum(1)
            else:
                bits = bits.reshape(rows, -1)
                places = torch.arange(1, 1 + bits.shape[1], device=bits.device)
            ids = _mixed(ids + _mixed(bits * (_mixed(places) | 1)).sum(1).to(device))
    return ids


def _mixed(values: Tensor) -> Tensor:
    """Scramble the bits of integers. 0 stays 0."""
    values = values * _HASH_FACTORS[0]
    return (values ^ (values >> 29)) * _HASH_FACTORS[1]


def require_unseen(held_out: Tensor, training: Tensor) -> None:
    """Refuse validation rows that are training rows, given the `row_ids` of both.

    A new row repeats a training row about as often as training rows repeat each other (Good and Turing).
    """
    if not (len(held_out) and len(training)):
        return
    distinct, counts = training.unique(return_counts=True)
    expected = 1 - float((counts == 1).sum()) / len(training)
    overlap = float(torch.isin(held_out, distinct).double().mean())
    standard_error = (expected * (1 - expected) / len(held_out)) ** 0.5
    if overlap > expected + _TOLERATED_OVERLAP + 3 * standard_error:
        raise DataError(
            f"{overlap:.0%} of the validation rows are in the training data too. A model is more accurate on those "
            "than on new rows, so the calibration would be optimistic. Pass rows that it was not trained on."
        )


@stored("input sketch")
@dataclass(frozen=True)
class InputSketch:
    """A count sketch of a fit's validation rows, as format 5 saved it, so that a rule can tell if it is fitted on them.

    Each row's hash added ±1 to one bucket. Read back, a validation row gives 1 and a new row 0, under noise that hides
    any single row, but not a set of rows. Later formats sketch outputs, which these hashes of inputs cannot give.
    """

    table: Tensor
    natural: float
    """The share of new rows that repeat a validation row by chance."""
    optimism: float | None
    """How many times larger the errors on new rows are than on the validation rows, if that is known."""

    def read(self, ids: Tensor) -> dict[str, Tensor]:
        """Look up these `row_ids`, as a result's extras. The mean of "reused" estimates the share in the sketch."""
        # As when the table was written, bit 19 of a hash is its sign, and the bits above that choose its bucket.
        buckets, signs = (ids >> 20) % len(self.table), 2 * ((ids >> 19) & 1) - 1
        extras = {_REUSED: self.table[buckets] * signs - self.natural}
        if self.optimism is not None:
            extras[_OPTIMISM] = torch.full_like(extras[_REUSED], self.optimism)
        return extras


def optimism_of(out: UncertaintyOutput) -> float:
    """Return how many times larger the errors on new rows are than on these, from the extras of an `InputSketch`.

    That is 1 unless many of them are the fit's validation rows, and infinite if they are and the ratio is unknown.
    """
    readings = out.extras.get(_REUSED)
    if readings is None or len(readings) < 2:
        return 1.0
    # Equal rows have equal readings, so the standard error counts distinct rows. The first 64 logits stand for a row.
    n_distinct = len(out.logits.reshape(len(out), -1)[:, :64].unique(dim=0))
    if readings.mean() <= max(_TOLERATED_REUSE, _REUSE_DEVIATIONS * float(readings.std()) / n_distinct**0.5):
        return 1.0
    return float(out.extras[_OPTIMISM][0]) if _OPTIMISM in out.extras else math.inf
