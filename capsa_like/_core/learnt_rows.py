"""Tell whether a result is for rows that its wrapper was fitted on, where a rule's threshold would be optimistic.

`fit` sketches the wrapper's results on a sample of each data set. Every later result carries the sketches, as JSON in
its `learnt_rows`, and only a rule's `fit` reads them. The fields of both dataclasses are keys in saved files.

A sketch is a Bloom filter with one hash: it lists the buckets that the rows' rounded values hash to, and keeps none of
the values. With four buckets for each row of the data, a hit makes it at most about five times as likely that a single
row was in the data, while many hits together are conclusive.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor

from .._kernel.output import UncertaintyOutput
from .labelled import layout_of, on_host, row_means, valid_mask

_STEPS_PER_STD = 2048  # far coarser than float32's rounding, which differs between batch sizes
_MIN_RELATIVE_STEP = 1e-4  # of a column's mean, for a column that hardly varies
_BUCKETS_PER_ROW = 4
_LOG_FALSE_POSITIVE_RATE = -12.0  # bounds the chance that new rows are taken for the sketched ones
_HASH_MULTIPLIER = 0x5851F42D4C957F2D
_TOLERATED_OVERLAP = 0.25
_MASKED_LOGIT = 1e30  # a logit of at least this size belongs to a masked class


@dataclass(frozen=True)
class RowSketch:
    """A Bloom filter of a sample of a data set's rows."""

    steps: list[float]  # each column is rounded to a multiple of its step
    n_buckets: int
    buckets: list[int]  # the buckets that a sampled row hashes to
    sampled_share: float  # the share of the data set that was sampled
    repeat_chance: float  # an upper estimate of the chance that a new row equals a sketched one, as in discrete data

    @classmethod
    def of(cls, sample: Tensor, n_rows: int) -> Self:
        """Sketch `sample`, shaped (rows, columns), which stands for a data set of `n_rows`.

        Rows that repeat within the sample will recur in new data too, so they are left out. A new row equals one of
        the others with a chance of 2 N₂ / rows, where N₂ rows occur twice (the Good-Turing estimate).
        """
        sample = sample.to("cpu", torch.float64).nan_to_num(0, 0, 0)
        steps = (sample.std(0, correction=0) / _STEPS_PER_STD).maximum(_MIN_RELATIVE_STEP * sample.mean(0).abs())
        steps = steps.clamp(min=1e-30)
        hashes, counts = _hash_rows(sample, steps).unique(return_counts=True)
        pairs, n_buckets = int((counts == 2).sum()), _BUCKETS_PER_ROW * n_rows
        repeat_chance = 2 * (pairs + 2 * math.sqrt(pairs) + 1) / len(sample)
        buckets = (hashes[counts == 1] % n_buckets).unique().tolist()
        return cls(steps.tolist(), n_buckets, buckets, min(1.0, len(sample) / n_rows), repeat_chance)

    def overlap(self, rows: Tensor) -> float:
        """Estimate the share of `rows` in the data set. It is 0 if chance could explain the hits (Chernoff's bound)."""
        rows = rows.to("cpu", torch.float64).nan_to_num(0, 0, 0)
        hashes = _hash_rows(rows, rows.new_tensor(self.steps)).unique()
        hit_rate = float(torch.isin(hashes % self.n_buckets, hashes.new_tensor(self.buckets)).double().mean())
        filled = len(self.buckets) / self.n_buckets
        by_chance = filled + (1 - filled) * self.repeat_chance * len(rows) / len(hashes)
        if hit_rate <= by_chance or -len(hashes) * _bernoulli_kl(hit_rate, by_chance) > _LOG_FALSE_POSITIVE_RATE:
            return 0.0
        return min(1.0, (hit_rate - by_chance) / (1 - by_chance) / self.sampled_share)


@dataclass(frozen=True)
class SketchedData:
    """One data set of a `fit`, such as its training data or its held-out data."""

    name: str
    sketch: RowSketch
    optimism: float | None  # the errors on new rows over those on these rows. `None` if no ratio can correct them
    is_reference: bool  # whether `epistemic` or `novelty` measures how far a row is from these rows


def sketched_values(out: UncertaintyOutput) -> Tensor:
    """Summarise each row of a result in three numbers, which depend on neither padding nor the measure."""
    out = on_host(out)
    valid = valid_mask(out)
    logits = out.logits.where(out.logits.abs() < _MASKED_LOGIT, 0)
    columns = [logits, logits.abs().sqrt(), out.prediction_std]
    if logits.shape != valid.shape:
        columns = [column.mean(layout_of(out).axis) for column in columns]
    return torch.stack([row_means(column, valid) for column in columns], 1)


def sketches_to_json(sets: Iterable[SketchedData]) -> str:
    return json.dumps(list(map(asdict, sets)))


def overlapping_sets(out: UncertaintyOutput) -> list[SketchedData]:
    """Find the data sets of the wrapper's `fit` that a large share of this result's rows come from."""
    records = json.loads(out.learnt_rows or "[]")
    sets = [SketchedData(**record | {"sketch": RowSketch(**record["sketch"])}) for record in records]
    return [data for data in sets if data.sketch.overlap(sketched_values(out)) > _TOLERATED_OVERLAP]


def _hash_rows(rows: Tensor, steps: Tensor) -> Tensor:
    """Hash each row's rounded values to a non-negative integer. The products wrap around in int64."""
    hashes = torch.zeros(len(rows), dtype=torch.int64, device="cpu")
    for column in (rows / steps).clamp(-1e15, 1e15).round().long().T:
        hashes = (hashes + column) * _HASH_MULTIPLIER
        hashes = (hashes ^ (hashes >> 29)) * _HASH_MULTIPLIER
    return (hashes >> 8).abs()


def _bernoulli_kl(p: float, q: float) -> float:
    return sum(a * math.log(a / b) for a, b in ((p, q), (1 - p, 1 - q)) if a > 0)
