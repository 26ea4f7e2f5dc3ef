"""Nonconformity scores: how badly a possible target suits a prediction. A set holds the targets that score low.

- A class or a binary label y scores −log p(y), or by regularised adaptive prediction sets (RAPS).
- A real target is scored in `intervals.py`.

Shapes: P positions (rows, tokens or pixels), each with L choices among K values. Classification has L = 1 and K
classes. Binary labels have L labels and K = 2. Regression has L outputs and K = 1.

A view's `optimism` is 1, except on rows that the wrapper was fitted on. It scales their scores up to those of new rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.labelled import Labelled, is_categorical, log_probabilities
from .._errors import DataError
from .result_view import ResultView, Score
from .thresholds import Threshold, conformal_threshold, effective_size

ADAPTIVE = "adaptive"
_FREE_RANKS, _RANK_PENALTY = 5, 0.01  # RAPS's k_reg and λ
_NO_CATEGORY = -1


def label_scores(view: ResultView, score: Score) -> tuple[Tensor, Tensor]:
    """Return the score of every possible label, and its log probability. Both are (P, L, K)."""
    layout, categorical = view.layout, is_categorical(view.out)
    log_p = log_probabilities(view.out, layout)
    if score is None:
        return -log_p * view.optimism, log_p
    if score == ADAPTIVE:
        return _raps_scores(log_p), log_p
    values = view.values(score)
    if callable(score) and values.shape == (layout.shape if categorical else (*layout.shape, 2)):
        flat = layout.flatten(values)[:, None] if categorical else layout.flatten(values.movedim(-1, 0)).movedim(0, -1)
        return flat.where(~log_p.isnan(), torch.nan), log_p
    scale = checked_scale(view, values)
    scale = scale.reshape(-1, 1) if categorical else layout.flatten(scale)
    return ratio(-log_p * view.optimism, scale[..., None]), log_p


def _raps_scores(log_p: Tensor) -> Tensor:
    """Return the probability of the likelier classes, plus λ (rank − k_reg)₊ (Angelopoulos et al., 2021)."""
    ordered, order = log_p.sort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(1, 1 + log_p.shape[-1], dtype=log_p.dtype, device=log_p.device)
    scores = ordered.exp().cumsum(-1) - ordered.exp() + _RANK_PENALTY * (ranks - _FREE_RANKS).clamp(min=0)
    return torch.empty_like(scores).scatter_(-1, order, scores)


def checked_scale(view: ResultView, values: Tensor) -> Tensor:
    if (values < 0).any():
        raise DataError(
            f"This score scales the set or the interval, so it cannot be negative, but is {values.min():g}."
        )
    return view.like_total(values)


def ratio(numerator: Tensor, scale: Tensor) -> Tensor:
    """Divide, with 0 / 0 = 0."""
    return (numerator / scale).where((numerator != 0) | scale.isnan(), 0)


class TargetScores(NamedTuple):
    """The scores of the true targets, as flat tensors. A soft label has one entry for each of its classes."""

    rows: Tensor
    categories: Tensor
    """The class, 2 × the label + its value, or the output. A target out of scope has none, and an infinite score."""
    scores: Tensor
    mass: Tensor
    """The target's probability of that category, which is 1 for a hard label."""

    @classmethod
    def of(cls, labelled: Labelled, scores: Tensor) -> "TargetScores":
        """Pick the targets' scores out of those of all possible targets, (P, L, K)."""
        mass = labelled.present[..., None].to(scores.dtype)
        mass = mass[:, : scores.shape[1]] if labelled.is_regression else mass * labelled.distributions
        position, label, value = used = mass.nonzero(as_tuple=True)
        outside = labelled.out_of_scope.nonzero()[:, 0]
        positions_per_row = len(mass) // len(labelled.out)
        if labelled.is_regression:
            label = position % positions_per_row * scores.shape[1] + label
        if rows := (position[scores[used].isnan()] // positions_per_row).unique().tolist():
            raise DataError(f"The score is NaN in {len(rows)} held-out rows, first in row {rows[0]}.")
        return cls(
            torch.cat([position, outside]) // positions_per_row,
            torch.cat([label * scores.shape[2] + value, torch.full_like(outside, _NO_CATEGORY)]),
            torch.cat([scores[used], scores.new_full(outside.shape, torch.inf)]),
            torch.cat([mass[used], scores.new_full(outside.shape, scores.shape[1])]),
        )

    @property
    def in_scope(self) -> Tensor:
        return self.categories != _NO_CATEGORY

    def select(self, index: Tensor) -> "TargetScores":
        return TargetScores(*(field[index] for field in self))

    def row_maxima(self, n_rows: int) -> "TargetScores":
        """Reduce each row to its highest score, so that covering that covers all of its targets."""
        worst = self.scores.new_zeros(n_rows).scatter_reduce(0, self.rows, self.scores, "amax", include_self=False)
        rows = self.rows.unique()
        categories = torch.zeros_like(rows).masked_fill(torch.isin(rows, self.rows[~self.in_scope]), _NO_CATEGORY)
        return TargetScores(rows, categories, worst[rows], torch.ones_like(worst[rows]))

    def row_weights(self, weights: Tensor) -> Tensor:
        """Return the rows' weights, each times its mass among these targets, which counts up to 1."""
        return weights * self.rows.bincount(self.mass, len(weights)).clamp(max=1)

    def target_weights(self, weights: Tensor) -> Tensor:
        """Divide each row's weight among its targets."""
        return self.mass * (weights / self.rows.bincount(self.mass, len(weights)).clamp(min=1))[self.rows]

    def threshold(self, weights: Tensor, alpha: float, *, per_target: bool = False) -> Threshold:
        """Return the conformal threshold. With `per_target`, a row counts in proportion to its number of targets."""
        shares = self.mass * weights[self.rows] if per_target else self.target_weights(weights)
        n = effective_size(self.row_weights(weights))
        return conformal_threshold(self.scores, shares * (n / shares.sum()), n, alpha)


class RowIndex:
    """An index from rows to their targets, so that a group's targets are found without a pass over all of them."""

    def __init__(self, targets: TargetScores, n_rows: int):
        self._targets = targets
        self._order = targets.rows.argsort(stable=True)
        self._counts = targets.rows.bincount(minlength=n_rows)
        self._starts = self._counts.cumsum(0) - self._counts

    def lookup(self, rows: Tensor) -> tuple[TargetScores, Tensor]:
        """Return the targets of these ascending rows, with the rows renumbered from 0, and their indices among all."""
        counts = self._counts[rows]
        shifts = (self._starts[rows] - (counts.cumsum(0) - counts)).repeat_interleave(counts)
        index = self._order[shifts + torch.arange(len(shifts), device="cpu")].sort().values
        targets = self._targets.select(index)
        return targets._replace(rows=torch.searchsorted(rows, targets.rows)), index
