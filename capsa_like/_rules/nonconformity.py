"""Quantile tracking (Angelopoulos, Candès and Tibshirani, 2023), for feedback that comes in batches of any sizes.

A threshold moves by step × (misses − miss × rows), in asinh(threshold / unit): by a ratio where it is large, and still
able to cross 0. A large batch needs a smaller step, or the threshold would oscillate. But then its rows count for less,
and the share of misses over all rows can settle anywhere.

So each threshold has an anchor, which moves by the smallest step so far, and the threshold stays within a fixed
distance of it. The anchor is bounded and its steps never grow, so the share of misses over all rows tends to `miss`.
Within that distance the threshold moves as suits the batch at hand. From above it is drawn back gradually, so that sets
can still widen quickly after one huge batch.

An index from rows to their entries, so that a group's entries are found without a pass over all of them.

How badly each possible target suits a prediction. A set or an interval holds those that suit well enough.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.labelled import Labelled, is_categorical, log_probabilities
from .._errors import DataError, OptionError
from .reading import Reading, Score
from .rule import Limit, conformal_limit, worth_of

ADAPTIVE = "adaptive"
_FREE_RANKS, _PENALTY = 5, 0.01
_NO_CELL = -1


class Entries(NamedTuple):
    """One for each held-out target, or for each class that a soft one has. All are (E,)."""

    rows: Tensor
    cells: Tensor
    """The class, or 2 × the label + its value. A target that is out of scope has none, and an infinite score."""
    scores: Tensor
    mass: Tensor

    def some(self, index: Tensor) -> "Entries":
        return Entries(*(own[index] for own in self))

    @property
    def in_scope(self) -> Tensor:
        return self.cells != _NO_CELL

    def worst_of_each_row(self, rows: int) -> "Entries":
        worst = self.scores.new_zeros(rows).scatter_reduce(0, self.rows, self.scores, "amax", include_self=False)
        used = self.rows.unique()
        cells = torch.zeros_like(used).masked_fill(torch.isin(used, self.rows[~self.in_scope]), _NO_CELL)
        return Entries(used, cells, worst[used], torch.ones_like(worst[used]))

    def row_weights(self, weights: Tensor) -> Tensor:
        """0 for a row that has none of these entries."""
        return weights * self.rows.bincount(self.mass, len(weights)).clamp(max=1)

    def shares(self, weights: Tensor) -> Tensor:
        """A row's entries share its weight."""
        return self.mass * (weights / self.rows.bincount(self.mass, len(weights)).clamp(min=1))[self.rows]

    def limit(self, weights: Tensor, miss: float, *, each_alike: bool = False) -> Limit:
        """`each_alike`: a row with more entries counts for more."""
        shares = self.mass * weights[self.rows] if each_alike else self.shares(weights)
        worth = worth_of(self.row_weights(weights))
        return conformal_limit(self.scores, shares * (worth / shares.sum()), worth, miss)


def entries_of(labelled: Labelled, scores: Tensor) -> Entries:
    """From the scores (P, L, K) of every label, or those (P, L, 1) of the real targets."""
    mass = labelled.present[..., None].to(scores.dtype)
    mass = mass[:, : scores.shape[1]] if labelled.regression else mass * labelled.distributions
    position, label, value = used = mass.nonzero(as_tuple=True)
    (outside,), per_row = labelled.out_of_scope.nonzero(as_tuple=True), len(mass) // len(labelled.out)
    if rows := (position[scores[used].isnan()] // per_row).unique().tolist():
        raise DataError(f"The score is NaN in {len(rows)} held-out rows, first in row {rows[0]}.")
    return Entries(
        torch.cat([position, outside]) // per_row,
        torch.cat([label * scores.shape[2] + value, torch.full_like(outside, _NO_CELL)]),
        torch.cat([scores[used], scores.new_full(outside.shape, torch.inf)]),
        torch.cat([mass[used], scores.new_full(outside.shape, scores.shape[1])]),
    )


def label_scores(reading: Reading, score: Score) -> tuple[Tensor, Tensor]:
    """The scores (P, L, K), as `log_probabilities` lays them out, and those log probabilities."""
    out, layout = reading.out, reading.layout
    log_p = log_probabilities(out, layout)
    if score is None:
        return -log_p * reading.optimism, log_p
    if score == ADAPTIVE:
        return _adaptive(log_p), log_p
    values = reading.values(score)
    if callable(score) and values.shape == (layout.shape if is_categorical(out) else (*layout.shape, 2)):
        flat = layout.flatten(values)[:, None] if is_categorical(out) else layout.flatten(values.movedim(-1, 0))
        return (flat if is_categorical(out) else flat.movedim(0, -1)) + 0 * log_p.clamp(min=-1), log_p
    spread = _spread(reading, values)
    spread = spread.reshape(-1, 1) if is_categorical(out) else layout.flatten(spread)
    return _ratio(-log_p * reading.optimism, spread[..., None]), log_p


def _adaptive(log_p: Tensor) -> Tensor:
    """The probability of the likelier classes, and a penalty for a low rank (Angelopoulos et al., 2021)."""
    ordered, order = log_p.sort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(1, 1 + log_p.shape[-1], dtype=log_p.dtype, device=log_p.device)
    scores = ordered.exp().cumsum(-1) - ordered.exp() + _PENALTY * (ranks - _FREE_RANKS).clamp(min=0)
    return torch.empty_like(scores).scatter_(-1, order, scores)


def band(reading: Reading, score: Score, coverage: float, *, on_host: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For real targets: the ends of the interval that the model gives, and the unit in which they move apart."""
    if score == ADAPTIVE:
        raise OptionError(f'score="adaptive" is for classes, but out has task={reading.out.task!r}. Leave it out.')
    lower, upper, variance = reading.likelihood.interval(reading.out if on_host else reading.result, coverage)
    if score is not None:
        variance = _spread(reading, reading.values(score)).to(variance)
        variance = variance if variance.shape == lower.shape else variance.mean(reading.layout.axis, keepdim=True)
    return lower, upper, variance.sqrt()


def miss_scores(reading: Reading, labelled: Labelled, score: Score, coverage: float) -> Tensor:
    """(P, L, 1): how many units each target lies outside its band."""
    (lower, upper, unit), layout = band(reading, score, coverage, on_host=True), labelled.layout
    y = layout.restore(labelled.targets)
    flat = layout.flatten(_ratio((lower - y).maximum(y - upper), unit)) * reading.optimism
    return flat[:, : layout.n_outputs if lower.shape == y.shape else 1, None]


def _spread(reading: Reading, values: Tensor) -> Tensor:
    if (values < 0).any():
        raise DataError(
            f"This score scales the set or the interval, so it cannot be negative, but is {values.min():g}."
        )
    return reading.as_total(values)


def _ratio(miss: Tensor, unit: Tensor) -> Tensor:
    return (miss / unit).where((miss != 0) | unit.isnan(), 0)


class EntriesByRow:
    def __init__(self, entries: Entries, n_rows: int):
        self.entries, self.order = entries, entries.rows.argsort(stable=True)
        self.counts = entries.rows.bincount(minlength=n_rows)
        self.starts = self.counts.cumsum(0) - self.counts

    def select(self, rows: Tensor) -> tuple[Entries, Tensor]:
        """The entries of these ascending rows, which are renumbered from 0, and their indices among all entries."""
        counts = self.counts[rows]
        shifts = (self.starts[rows] - (counts.cumsum(0) - counts)).repeat_interleave(counts)
        index = self.order[shifts + torch.arange(len(shifts), device="cpu")].sort().values
        entries = self.entries.some(index)
        return entries._replace(rows=torch.searchsorted(rows, entries.rows)), index


_STEP = 0.05  # for each row
_FULL_BATCH = 40  # a larger batch takes the step of this many rows
_MEMORY = 0.9  # of a batch's size, from one update to the next
_LEASH, _FURTHEST = 1.0, 12.0  # how far a threshold may be from its anchor, and the anchor from 0
_PULL = 10  # above its leash, a threshold is drawn back over the rows of the largest batch divided by this
_HALVINGS = 10


class Tracker(NamedTuple):
    """Each field is (groups, cells), and is saved under its name."""

    threshold: Tensor
    unit: Tensor
    anchor: Tensor
    """In asinh(threshold / unit)."""
    largest_batch: Tensor
    recent_batch: Tensor
    """The largest batch of late: each update shrinks it."""


class Feedback(NamedTuple):
    """Each field has one value for each target of a batch."""

    places: Tensor
    """The index of its threshold, among the flattened ones."""
    scores: Tensor
    shares: Tensor
    """Of its row."""

    def total(self, values: Tensor, like: Tensor) -> Tensor:
        """The sum of `values` for each threshold."""
        return self.places.bincount(values, like.numel()).view_as(like).to(like.dtype)

    def excess(self, threshold: Tensor, miss: float) -> Tensor:
        """misses − miss × rows, for each threshold."""
        missed = self.scores > threshold.flatten()[self.places]
        return self.total(self.shares * (missed.double() - miss), threshold)


def new_tracker(threshold: Tensor, unit: Tensor) -> Tracker:
    batch = torch.full_like(threshold, _FULL_BATCH)
    return Tracker(threshold, unit, _position(threshold, unit), batch, batch.clone())


def tracked(tracker: Tracker, feedback: Feedback, miss: float) -> Tracker:
    """The tracker after one batch. A threshold that the batch has no rows for stays as it is."""
    threshold, unit = tracker.threshold, tracker.unit
    rows, excess = feedback.total(feedback.shares, threshold), feedback.excess(threshold, miss)
    largest = tracker.largest_batch.maximum(rows)
    recent = (_MEMORY * tracker.recent_batch).maximum(rows).clamp(min=_FULL_BATCH)
    anchor = (tracker.anchor + _STEP * _FULL_BATCH / largest * excess).clamp(-_FURTHEST, _FURTHEST)

    position, move = _position(threshold, unit), _STEP * _FULL_BATCH / recent * excess
    too_long = rows > _FULL_BATCH
    for _ in range(_HALVINGS):  # where scores are dense, even half of the move can pass the batch's own quantile
        if not too_long.any():
            break
        too_long &= feedback.excess(unit * (position + move / 2).sinh(), miss) * excess < 0
        move = (move / 2).where(too_long, move)

    position = (position + move).maximum(anchor - _LEASH)
    position = position - (_PULL * rows / largest).clamp(max=1) * (position - anchor - _LEASH).clamp(min=0)
    moved = unit * position.sinh()
    seen = rows > 0
    return Tracker(moved.where(seen, threshold), unit, anchor, largest, recent.where(seen, tracker.recent_batch))


def _position(threshold: Tensor, unit: Tensor) -> Tensor:
    return (threshold / unit).asinh().clamp(-_FURTHEST, _FURTHEST)
