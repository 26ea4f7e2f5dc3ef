"""Nonconformity scores: how badly a possible target suits a prediction. A set holds the targets that score low.

- A class or a binary label y scores −log p(y), or by regularised adaptive prediction sets (RAPS).
- A real target y scores s = max(lower − y, y − upper) / σ, so a threshold t gives [lower − t σ, upper + t σ], clipped
  to the bounds. For a model of quantiles, lower and upper are two of its outputs, and σ = 1. Otherwise σ² = total, and
  both lie midway between the predictive quantiles at (1 ± coverage) / 2. Without a fitted shape, that is the mean.

Shapes: P positions (rows, tokens or pixels), each with L choices among K values. Classification has L = 1 and K
classes. Binary labels have L labels and K = 2. Regression has L outputs and K = 1.

A view's `optimism` is 1, except on rows that the wrapper was fitted on. It scales their scores up to those of new rows.
"""

import math
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._core.labelled import Labelled, is_categorical, log_probabilities
from .._data.batches import is_array, to_tensor
from .._data.targets import squeezed
from .._errors import DataError, OptionError
from .._kernel.output import with_fields
from .result_view import ResultView, Score
from .thresholds import Threshold, conformal_threshold, effective_size

Bounds = tuple[float | None, float | None]

_ADAPTIVE = "adaptive"
_FREE_RANKS, _RANK_PENALTY = 5, 0.01  # RAPS's k_reg and λ
_NO_CATEGORY = -1
_RELATIVE_ROUNDING = 8 * torch.finfo(torch.float32).eps


def label_scores(view: ResultView, score: Score) -> tuple[Tensor, Tensor]:
    """Return the score of every possible label, and its log probability. Both are (P, L, K)."""
    layout, categorical = view.layout, is_categorical(view.out)
    log_p = log_probabilities(view.out, layout)
    if score is None:
        return -log_p * view.optimism, log_p
    if score == _ADAPTIVE:
        return _raps_scores(log_p), log_p
    values = view.values(score)
    if callable(score) and values.shape == (layout.shape if categorical else (*layout.shape, 2)):
        flat = layout.flatten(values)[:, None] if categorical else layout.flatten(values.movedim(-1, 0)).movedim(0, -1)
        return flat.where(~log_p.isnan(), torch.nan), log_p
    scale = _checked_scale(view, values)
    scale = scale.reshape(-1, 1) if categorical else layout.flatten(scale)
    return _ratio(-log_p * view.optimism, scale[..., None]), log_p


def _raps_scores(log_p: Tensor) -> Tensor:
    """Return the probability of the likelier classes, plus λ (rank − k_reg)₊ (Angelopoulos et al., 2021)."""
    ordered, order = log_p.sort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(1, 1 + log_p.shape[-1], dtype=log_p.dtype, device=log_p.device)
    scores = ordered.exp().cumsum(-1) - ordered.exp() + _RANK_PENALTY * (ranks - _FREE_RANKS).clamp(min=0)
    return torch.empty_like(scores).scatter_(-1, order, scores)


def _checked_scale(view: ResultView, values: Tensor) -> Tensor:
    """Return a score that scales sets or intervals, shaped as `total`."""
    if (values < 0).any():
        raise DataError(
            f"This score scales the set or the interval, so it cannot be negative, but is {values.min():g}."
        )
    return view.like_total(values)


def _ratio(numerator: Tensor, scale: Tensor) -> Tensor:
    """Divide, with 0 / 0 = 0."""
    return (numerator / scale).where((numerator != 0) | scale.isnan(), 0)


class Interval(NamedTuple):
    """The ends that a threshold widens, its unit σ, and the least and the greatest possible target."""

    lower: Tensor
    upper: Tensor
    sigma: Tensor
    least: float
    greatest: float

    @classmethod
    def of(
        cls, view: ResultView, score: Score, coverage: float, bounds: Bounds | None, shape: str, *, on_host: bool
    ) -> Self:
        """Start from the view's result, with `shape` as its `residual_shape`."""
        if score == _ADAPTIVE:
            raise OptionError(f'score="adaptive" is for classes, but out has task={view.out.task!r}. Leave it out.')
        out = view.out if on_host else view.on_device
        lower, upper, variance = view.likelihood.interval(out, coverage)
        if shape:
            quantiles = with_fields(out, residual_shape=shape).quantile([(1 - coverage) / 2, (1 + coverage) / 2])
            lower = upper = quantiles.mean(-1)
        if score is not None:
            variance = _checked_scale(view, view.values(score)).to(variance)
            if variance.shape != lower.shape:
                variance = variance.mean(view.layout.axis, keepdim=True)
        least, greatest = _limits(bounds)
        return cls(lower, upper, variance.sqrt(), max(least, view.likelihood.min_target), greatest)

    def with_ends(self, intervals: Any) -> Self:
        """Take the user's `(lower, upper)` as the ends."""
        ends = list(intervals) if isinstance(intervals, tuple | list) or is_array(intervals) else []
        ends = [to_tensor(end, "The ends of intervals").detach().to(self.lower) for end in ends]
        if [squeezed(end.shape) for end in ends] != [squeezed(self.lower.shape)] * 2:
            raise DataError(f"intervals must be the rule's (lower, upper), each of shape {tuple(self.lower.shape)}.")
        if (ends[0] > ends[1].reshape_as(ends[0])).any():
            raise DataError("intervals must be the rule's (lower, upper), but a lower end is above its upper end.")
        return self._replace(lower=ends[0].reshape_as(self.lower), upper=ends[1].reshape_as(self.lower))

    def scores(self, labelled: Labelled, dtype: torch.dtype) -> Tensor:
        """Return how many units σ each target lies outside the interval, (P, L, 1). `dtype` is the user's result's."""
        layout = labelled.layout
        y = layout.restore(labelled.targets)
        too_low, too_high = y < _rounded_down(self.least, dtype), y > _rounded_up(self.greatest, dtype)
        if (outside := y[too_low | too_high]).numel():
            raise DataError(
                f"{len(outside):,} of the targets, such as {outside[0]:g}, lie outside bounds=({self.least:g}, "
                f"{self.greatest:g}), where no interval can cover them. Give the bounds in the targets' units."
            )
        # An interval that lies beyond a bound is clipped to it, and then covers a target that is on it.
        middle = (self.lower + self.upper) / 2
        y = middle.where(middle.clamp(self.least, self.greatest) == y, y)
        scores = layout.flatten(_ratio((self.lower - y).maximum(y - self.upper), self.sigma))
        return scores[:, : layout.n_outputs if self.lower.shape == y.shape else 1, None]  # quantiles share one target

    def widened(self, cutoff: Tensor, has_slack: Tensor) -> tuple[Tensor, Tensor]:
        """Move both ends outwards by cutoff × σ, and clip them to the bounds.

        The ends round in proportion to their size, not to σ, so with `has_slack` they gain a few float32 ulps.
        """
        lower, upper = self.lower, self.upper
        widening = cutoff.to(lower) * self.sigma + has_slack.to(lower) * _RELATIVE_ROUNDING * lower.abs()
        widening = widening.maximum((lower - upper) / 2)  # a negative threshold narrows it to its middle at most
        bounds = self.least, self.greatest  # which round outwards, so that a target on one stays covered
        lower = (lower - widening).clamp(*(_rounded_down(bound, lower.dtype) for bound in bounds))
        upper = (upper + widening).clamp(*(_rounded_up(bound, upper.dtype) for bound in bounds))
        return lower, upper.maximum(lower)  # rounding can put the lower end above it


def check_bounds(bounds: Any) -> Bounds | None:
    """Return the bounds as a pair of floats, with `None` for a side that is open."""
    if bounds is None:
        return None
    ends = [end.tolist() if is_array(end) else end for end in bounds] if isinstance(bounds, tuple | list) else []
    if len(ends) == 2 and all(end is None or isinstance(end, Real) for end in ends):
        least, greatest = _limits((ends[0], ends[1]))
        if least < greatest:
            return None if math.isinf(least) else least, None if math.isinf(greatest) else greatest
    raise OptionError(f"bounds must be the least and the greatest target, as in (0, None) or (0, 1), not {bounds!r}.")


def _limits(bounds: Bounds | None) -> tuple[float, float]:
    least, greatest = bounds or (None, None)
    return -math.inf if least is None else float(least), math.inf if greatest is None else float(greatest)


def _rounded_up(bound: float, dtype: torch.dtype) -> float:
    """Return the least number of this dtype that is not below the bound."""
    nearest = torch.tensor(bound, dtype=dtype, device="cpu")
    return float(nearest if float(nearest) >= bound else nearest.nextafter(nearest.new_tensor(math.inf)))


def _rounded_down(bound: float, dtype: torch.dtype) -> float:
    return -_rounded_up(-bound, dtype)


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
