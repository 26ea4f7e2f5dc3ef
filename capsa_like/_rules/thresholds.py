"""Thresholds with finite-sample guarantees, from the scores s₁ … sₙ of a calibration set. All is float64 on the CPU.

- `conformal_threshold`: P(sₙ₊₁ > t) ≤ α, if the rows are exchangeable.
- `selective_threshold`: P(error rate among rows with s < t exceeds ε) ≤ δ, if the rows are independent.
- `track_quantile`: the share of scores above a moving t tends to α, on any stream.
"""

import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._runtime import registry

_ROUNDING, _TIE_WIDTH, _MAX_MARGIN = 1e-5, 1e-3, 0.05  # of `_tie_margin`, as shares of the threshold

_MAX_STARTS = 5  # of the sequence of tests for a selective threshold
_MAX_TESTS = 200
_STAKES = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8)  # the shares of its wealth that the betting test averages over

_STEP_PER_ROW = 0.05  # of quantile tracking
_FULL_BATCH = 40  # a larger batch takes the step of this many rows
_LATE_BATCH = 80  # late misses act as a larger batch does, so they take at most the step of one of this size
_BATCH_DECAY = 0.9  # of the recent batch size, from one update to the next
_MAX_OFFSET = 1.0  # of a threshold from its anchor
_MAX_POSITION = 12.0  # of |asinh(threshold / unit)|
_PULL = 10  # a batch of n rows removes a share min(1, _PULL × n / the largest batch) of any excess over `_MAX_OFFSET`
_MAX_HALVINGS = 10


class Threshold(NamedTuple):
    value: float
    margin: float
    """A score within this of the threshold is tied with it."""
    unit: float
    """Half of the scores' mean absolute deviation, which is the scale of `track_quantile`'s steps."""

    @classmethod
    def at(cls, value: float, scores: Tensor) -> Self:
        finite = scores[scores.isfinite()]
        unit = float((finite - finite.median()).abs().mean()) / 2
        return cls(value, _tie_margin(scores, value), unit if unit > 0 else 1.0)


def _tie_margin(scores: Tensor, threshold: float) -> float:
    """Return how far a score may be from the threshold and count as equal to it.

    One input's score differs by rounding between a batch and a single row. Where many rows share the threshold's
    score, that would move them all across it, so the margin reaches half way to the next score that differs.
    """
    if math.isinf(threshold):
        return 0.0
    if threshold == 0:  # which has no size of its own to take a share of
        return max(_ROUNDING * float(scores[scores.isfinite()].abs().mean()), sys.float_info.min)
    rounding, distances = _ROUNDING * abs(threshold), (scores - threshold).abs()
    if (distances <= rounding).sum() < max(3, len(scores) / 200):
        return rounding
    others = distances[distances > _TIE_WIDTH * abs(threshold)]
    return min(_MAX_MARGIN * abs(threshold), float(others.min()) / 2 if len(others) else math.inf)


def complement(probability: float) -> float:
    """Return 1 − p in decimal arithmetic, so that 1 − 0.9 is a tenth."""
    return float(1 - Fraction(str(probability)))


def effective_size(weights: Tensor) -> float:
    """Return Σ w / max w, the number of rows that weighted ones count as."""
    return float(weights.sum() / weights.max()) if weights.any() else 0.0


def weighted_mean(values: Tensor, weights: Tensor) -> float:
    return float((values * weights).sum() / weights.sum())


def min_rows_conformal(alpha: float) -> int:
    """Return the least n with 1 / (n + 1) ≤ α."""
    return math.ceil(1 / alpha - 1 - 1e-9)


def conformal_threshold(scores: Tensor, weights: Tensor, n: float, alpha: float) -> Threshold:
    """Return the least t for which (Σ wᵢ 1[sᵢ > t] + 1) / (n + 1) ≤ α.

    The weights sum to n, and those of one row to at most 1. A new row's expected weight above t is then at most α
    (conformal risk control), as it is counted with the heaviest weight. With one score for each row and equal weights,
    t is the usual ⌈(n + 1)(1 − α)⌉-th smallest.
    """
    ordered, order = scores.sort(descending=True)
    n_above = (weights[order].cumsum(0) <= alpha * (n + 1) - 1 + 1e-9).sum()
    return Threshold.at(float(ordered[n_above.clamp(max=len(scores) - 1)]), scores)


def min_rows_selective(max_error: float, delta: float) -> int:
    """Return the least n with (1 − ε)ⁿ ≤ δ: so many rows without an error show that the rate is at most ε."""
    return math.ceil(math.log(delta) / math.log1p(-max_error))


def selective_threshold(scores: Tensor, wrong: Tensor, weights: Tensor, max_error: float, delta: float) -> Threshold:
    """Return the largest t found for which rows with a score below t err at most `max_error` often, or else −∞.

    Given the (k + 1)-th smallest score, the rows below it are a sample of those that it would accept, so an exact
    binomial test applies, or with weights a betting test. The tests run by rising k, and a level that passes one is
    carried to the next. A few starting points each add a share of δ, so that one early error does not end the search.
    Any false claim then has a chance of at most δ (the fallback procedure of Wiens). The plan depends on n alone.

    If all n rows pass, t is just above their largest score, since they say nothing of rows with higher ones. The test
    holds there too: should such a t be unsafe, all n rows lie below the largest unsafe threshold, and are a sample of
    those that it accepts.
    """
    n = len(scores)
    n_starts = max(m for m in range(1, _MAX_STARTS + 1) if min_rows_selective(max_error, delta / m) <= n / 2 ** (m - 1))
    first = min_rows_selective(max_error, delta / n_starts)
    starts = [round(first * (n / first) ** (step / n_starts)) for step in range(n_starts)]

    ordered, order = scores.sort()
    n_errors = [0, *wrong[order].cumsum(0).tolist()]
    bets = None if weights.min() == weights.max() else _betting_p_values(wrong[order], weights[order], max_error)
    level, best = 0.0, -math.inf
    for k in sorted({*starts, *range(n, first, -math.ceil(n / _MAX_TESTS))}):
        level += starts.count(k) * delta / n_starts
        if not level:
            continue
        if k == n:
            threshold, n_accepted = float(ordered[-1]) + max(_MAX_MARGIN * abs(float(ordered[-1])), 1e-30), n
        else:  # under ties, fewer than k rows are accepted
            threshold = float(ordered[k])
            n_accepted = int(torch.searchsorted(ordered, threshold - _tie_margin(ordered, threshold)))
        p_value = bets[n_accepted] if bets else _binomial_cdf(n_errors[n_accepted], n_accepted, max_error)
        if p_value <= level:
            best = threshold
        else:
            level = 0.0
    return Threshold.at(best, scores)


def _betting_p_values(wrong: Tensor, weights: Tensor, max_error: float) -> list[float]:
    """Return the p-values of the first 0 to n rows, against a weighted error rate above ε.

    Under that hypothesis the gain w (ε − wrong) has a mean of at most 0. So Π (1 + stake × gain), with the gains scaled
    to stay above −1, has a mean of at most 1, and by Markov's inequality its inverse is a p-value.
    """
    gains = weights / weights.max() * (max_error - wrong.double()) / (1 - max_error)
    log_wealth = (gains[:, None] * gains.new_tensor(_STAKES)).log1p().cumsum(0).logsumexp(1) - math.log(len(_STAKES))
    return [1.0, *(-log_wealth).exp().tolist()]


def _binomial_cdf(count: int, trials: int, p: float) -> float:
    k = torch.arange(count + 1, dtype=torch.float64, device="cpu")
    log_choose = math.lgamma(trials + 1) - (k + 1).lgamma() - (trials - k + 1).lgamma()
    return float((log_choose + k * math.log(p) + (trials - k) * math.log1p(-p)).exp().sum())


@registry.stored_as("anchor", "largest_batch", "recent_batch")
@dataclass(frozen=True)
class Tracker:
    """What `track_quantile` remembers between batches. Each field is shaped as the thresholds."""

    anchor: Tensor
    """A slow copy of the position asinh(threshold / unit), near which the position is held."""
    largest_batch: Tensor
    recent_batch: Tensor
    """A running maximum of the batch size, which decays."""


def track_quantile(
    threshold: Tensor,
    unit: Tensor,
    tracker: Tracker | None,
    scores: Tensor,
    weights: Tensor,
    index: Tensor,
    alpha: float,
    *,
    is_late: bool = False,
) -> tuple[Tensor, Tracker]:
    """Move thresholds by one batch of any size: quantile tracking (Angelopoulos, Candès and Tibshirani, 2023).

    Each of the batch's targets has a score, a weight, and the index of its threshold among the flattened ones. The
    position asinh(threshold / unit) moves by step × (misses − α × rows). So a large threshold moves by a ratio, and a
    small one can cross 0. A large batch needs a smaller step, or the threshold would oscillate. But then its rows count
    for less, and the share of misses over all rows could settle anywhere.

    So each threshold has an anchor, which moves by the smallest step so far, and the threshold stays within a fixed
    offset of it. The anchor is bounded and its steps never grow, so the share of misses over all rows tends to α.
    From above, a threshold is drawn back gradually, so that sets can still widen quickly after one huge batch.
    With `is_late`, the misses are those of earlier thresholds, and the step is smaller so as not to overshoot.
    """

    def sum_by_threshold(values: Tensor) -> Tensor:
        return index.bincount(values, threshold.numel()).view_as(threshold).to(threshold.dtype)

    def excess_misses(at: Tensor) -> Tensor:
        return sum_by_threshold(weights * ((scores > at.flatten()[index]).double() - alpha))

    position = (threshold / unit).asinh().clamp(-_MAX_POSITION, _MAX_POSITION)
    full_batch = torch.full_like(threshold, _FULL_BATCH)
    tracker = tracker or Tracker(position, full_batch, full_batch)
    n_rows, excess = sum_by_threshold(weights), excess_misses(threshold)
    batch = n_rows.clamp(min=_LATE_BATCH if is_late else _FULL_BATCH)
    largest, recent = tracker.largest_batch.maximum(batch), (_BATCH_DECAY * tracker.recent_batch).maximum(batch)
    anchor = (tracker.anchor + _STEP_PER_ROW * _FULL_BATCH / largest * excess).clamp(-_MAX_POSITION, _MAX_POSITION)

    move = _STEP_PER_ROW * _FULL_BATCH / recent * excess
    overshoots = n_rows > _FULL_BATCH
    for _ in range(_MAX_HALVINGS):  # where scores are dense, even half of the move can pass the batch's own quantile
        if not overshoots.any():
            break
        overshoots &= excess_misses(unit * (position + move / 2).sinh()) * excess < 0
        move = (move / 2).where(overshoots, move)

    position = (position + move).maximum(anchor - _MAX_OFFSET)
    position = position - (_PULL * n_rows / largest).clamp(max=1) * (position - anchor - _MAX_OFFSET).clamp(min=0)
    has_rows = n_rows > 0
    tracker = Tracker(anchor, largest, recent.where(has_rows, tracker.recent_batch))
    return (unit * position.sinh()).where(has_rows, threshold), tracker
