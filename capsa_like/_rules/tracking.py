"""Quantile tracking (Angelopoulos, Candès and Tibshirani, 2023), for feedback that comes in batches of any sizes.

A threshold moves by step × (misses − miss × rows), in asinh(threshold / unit): by a ratio where it is large, and still
able to cross 0. A large batch needs a smaller step, or the threshold would oscillate. But then its rows count for less,
and the share of misses over all rows can settle anywhere.

So each threshold has an anchor, which moves by the smallest step so far, and the threshold stays within a fixed
distance of it. The anchor is bounded and its steps never grow, so the share of misses over all rows tends to `miss`.
Within that distance the threshold moves as suits the batch at hand. From above it is drawn back gradually, so that sets
can still widen quickly after one huge batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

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
