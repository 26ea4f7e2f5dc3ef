"""Whether a result is for rows that its wrapper learnt from, on which a rule's threshold would be optimistic.

`fit` sketches the wrapper's results on a sample of those rows. Every later result carries the sketches, as JSON in its
`learnt_rows`, and only a rule's `fit` reads them.

A sketch that recognises a set of rows from a few numbers about each, and keeps none of those numbers.

Each row's rounded numbers are hashed to a bucket, and the sketch lists the buckets in use (a Bloom filter with one
hash). There are four buckets for each row of the data, so a hit makes it at most about five times as likely that a
single row was in the data. Many hits together leave no doubt.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor

from .._kernel.output import UncertaintyOutput
from .labelled import counted, layout_of, on_host, row_means

_STEPS_PER_DEVIATION = 2048  # far coarser than float32's rounding, which differs between batch sizes
_SMALLEST_STEP = 1e-4  # of a column's mean, for one that hardly varies
_BUCKETS_PER_ROW = 4
_LOG_FALSE_ALARM = -12.0  # the log chance that new rows are taken for the sketched ones, at most
_MULTIPLIER = 0x5851F42D4C957F2D


@dataclass(frozen=True)
class RowSketch:
    """A summary of a sample of a data set's rows. JSON can hold its fields, whose names are in saved files."""

    steps: list[float]
    """What each column is rounded to."""
    n_buckets: int
    buckets: list[int]
    sampled_share: float
    """The share of the data set that the sample holds."""
    repeat_chance: float
    """An upper estimate of the chance that a new row equals a sketched one, as happens in discrete data."""

    @classmethod
    def of(cls, sample: Tensor, n_rows: int) -> Self:
        """Sketch `sample`, shaped (rows, columns), which stands for a data set of `n_rows`.

        Rows that repeat within the sample will come again by nature, so they are left out. A new row equals one of
        the others with a chance of 2 N₂ / rows, where N₂ rows occur twice (Good and Turing).
        """
        sample = sample.to("cpu", torch.float64).nan_to_num(0, 0, 0)
        steps = (sample.std(0, correction=0) / _STEPS_PER_DEVIATION).maximum(_SMALLEST_STEP * sample.mean(0).abs())
        steps = steps.clamp(min=1e-30)
        hashes, counts = _hashes(sample, steps).unique(return_counts=True)
        pairs, n_buckets = int((counts == 2).sum()), _BUCKETS_PER_ROW * n_rows
        repeat_chance = 2 * (pairs + 2 * math.sqrt(pairs) + 1) / len(sample)
        buckets = (hashes[counts == 1] % n_buckets).unique().tolist()
        return cls(steps.tolist(), n_buckets, buckets, min(1.0, len(sample) / n_rows), repeat_chance)

    def overlap(self, rows: Tensor) -> float:
        """The estimated share of `rows` that are in the data set, or 0 if chance could explain their hits."""
        rows = rows.to("cpu", torch.float64).nan_to_num(0, 0, 0)
        hashes = _hashes(rows, rows.new_tensor(self.steps)).unique()
        hit_rate = float(torch.isin(hashes % self.n_buckets, hashes.new_tensor(self.buckets)).double().mean())
        filled = len(self.buckets) / self.n_buckets
        by_chance = filled + (1 - filled) * self.repeat_chance * len(rows) / len(hashes)
        if hit_rate <= by_chance or -len(hashes) * _bernoulli_kl(hit_rate, by_chance) > _LOG_FALSE_ALARM:  # Chernoff
            return 0.0
        return min(1.0, (hit_rate - by_chance) / (1 - by_chance) / self.sampled_share)


def _hashes(rows: Tensor, steps: Tensor) -> Tensor:
    """One non-negative integer for each row, from its rounded values. Products wrap around."""
    hashes = torch.zeros(len(rows), dtype=torch.int64, device="cpu")
    for column in (rows / steps).clamp(-1e15, 1e15).round().long().T:
        hashes = (hashes + column) * _MULTIPLIER
        hashes = (hashes ^ (hashes >> 29)) * _MULTIPLIER
    return (hashes >> 8).abs()


def _bernoulli_kl(p: float, q: float) -> float:
    return sum(a * math.log(a / b) for a, b in ((p, q), (1 - p, 1 - q)) if a > 0)


_TOLERATED_OVERLAP = 0.25
_LARGEST_LOGIT = 1e30  # beyond which a logit is that of a masked class


@dataclass(frozen=True)
class LearntRows:
    """One data set of a `fit`. The names of these fields are in saved files."""

    name: str
    sketch: RowSketch
    optimism: float | None
    """How many times larger the errors on new rows are than on these. `None` if no ratio can make up for it."""
    is_reference: bool
    """Whether `epistemic` or `novelty` measures how far a row is from these."""


def sketched_values(out: UncertaintyOutput) -> Tensor:
    """What tells the rows of a result apart, (rows, 3). It depends on neither padding nor the measure."""
    out = on_host(out)
    real, axis = counted(out), layout_of(out).axis
    logits = out.logits.where(out.logits.abs() < _LARGEST_LOGIT, 0)
    columns = logits, logits.abs().sqrt(), out.prediction_std
    if logits.shape != real.shape:
        return torch.stack([row_means(column.mean(axis), real) for column in columns], 1)
    return torch.stack([row_means(column, real) for column in columns], 1)


def encoded(sets: Iterable[LearntRows]) -> str:
    return json.dumps(list(map(asdict, sets)))


def learnt_sets(out: UncertaintyOutput) -> list[LearntRows]:
    """The data sets of the wrapper's `fit` that a large share of this result's rows come from."""
    sets = [
        LearntRows(**each | {"sketch": RowSketch(**each["sketch"])}) for each in json.loads(out.learnt_rows or "[]")
    ]
    return [each for each in sets if each.sketch.overlap(sketched_values(out)) > _TOLERATED_OVERLAP]
