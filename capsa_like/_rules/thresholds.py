"""Thresholds with finite-sample guarantees, from the scores of held-out rows."""

import math
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_STARTS = 5
_TESTS = 200
_ROUNDING, _TIED, _WIDEST = 1e-5, 1e-3, 0.05  # of the threshold
_STAKES = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8)


class Limit(NamedTuple):
    threshold: float
    margin: float
    """A score within this of the threshold is tied with it."""
    unit: float
    """A small part of the scores' spread."""


def _limit(scores: Tensor, threshold: float) -> Limit:
    finite = scores[scores.isfinite()]
    spread = float((finite - finite.median()).abs().mean()) / 2
    return Limit(threshold, tie_margin(scores, threshold), spread if spread > 0 else 1.0)


def complement(share: float) -> float:
    """Of the share as it was typed, so that 1 − 0.9 is a tenth."""
    return float(1 - Fraction(str(share)))


def tie_margin(scores: Tensor, threshold: float) -> float:
    """How far a score may be from the threshold and count as equal to it.

    One input's score differs by rounding between a batch and a single row. Where many rows share the threshold's
    score, that would move them all across it, so the margin reaches half way to the next score that differs.
    """
    if math.isinf(threshold):
        return 0.0
    least, distances = _ROUNDING * abs(threshold), (scores - threshold).abs()
    if (distances <= least).sum() < max(3, len(scores) / 200):
        return least
    others = distances[distances > _TIED * abs(threshold)]
    return min(_WIDEST * abs(threshold), float(others.min()) / 2 if len(others) else math.inf)


def rows_for_quantile(miss: float) -> int:
    return math.ceil(1 / miss - 1 - 1e-9)


def conformal_limit(scores: Tensor, weights: Tensor, rows: float, miss: float) -> Limit:
    """The least t for which (the weight of the scores above t + 1) / (rows + 1) ≤ miss.

    The weights sum to `rows`, and one row's to at most 1. A new row's expected weight above t is then at most `miss`
    (conformal risk control), as it is counted with the heaviest weight. With one score for each row and equal weights,
    t is the usual ⌈(n + 1)(1 − miss)⌉-th smallest.
    """
    ordered, order = scores.sort(descending=True)
    allowed = miss * (rows + 1) - 1 + 1e-9
    return _limit(scores, float(ordered[(weights[order].cumsum(0) <= allowed).sum().clamp(max=len(scores) - 1)]))


def rows_for_risk(max_error: float, doubt: float) -> int:
    """How many rows without an error show that the rate is at most `max_error`, but for a chance of `doubt`."""
    return math.ceil(math.log(doubt) / math.log1p(-max_error))


def selective_limit(scores: Tensor, wrong: Tensor, weights: Tensor, max_error: float, doubt: float) -> Limit:
    """The largest t found for which rows with a score below t err at most `max_error` often. −∞ if there is none.

    Given the (k + 1)-th smallest score, the rows below it are a sample of those that it would accept, so an exact
    binomial test applies, or with weights a bet. The tests run by rising k, and a level that passes one is carried to
    the next. A few starting points each add a share of `doubt`, so that one early error does not end the search. Any
    false claim then has a chance of at most `doubt` (the fallback procedure of Wiens). The plan depends on n alone.

    If all n rows pass, t is just above their largest score, since they say nothing of rows that are more doubtful
    still. The test holds there too: should such a t be unsafe, all n rows lie below the largest unsafe threshold, and
    are a sample of those that it accepts.
    """
    n, (ordered, order) = len(scores), scores.sort()
    count = next(m for m in range(_MOST_STARTS, 0, -1) if rows_for_risk(max_error, doubt / m) * 2 ** (m - 1) <= n)
    fewest = rows_for_risk(max_error, doubt / count)
    starts = [round(fewest * (n / fewest) ** (step / count)) for step in range(count)]
    errors, level, best = [0, *wrong[order].cumsum(0).tolist()], 0.0, -math.inf
    bets = None if weights.min() == weights.max() else _betting_p_values(wrong[order], weights[order], max_error)
    above_all = float(ordered[-1]) + max(_WIDEST * abs(float(ordered[-1])), 1e-30)
    for k in sorted({*starts, *range(n, fewest, -math.ceil(n / _TESTS))}):
        level += starts.count(k) * doubt / count
        threshold = above_all if k == n else float(ordered[k])
        below = threshold - tie_margin(ordered, threshold)
        accepted = n if k == n else int(torch.searchsorted(ordered, below))  # fewer than k, under ties
        if level and (bets[accepted] if bets else _binomial_cdf(errors[accepted], accepted, max_error)) <= level:
            best = threshold
        else:
            level = 0.0
    return _limit(scores, best)


def _betting_p_values(wrong: Tensor, weights: Tensor, max_error: float) -> list[float]:
    """For the first 0 to n rows, against a weighted error rate above `max_error`.

    Under that, a gain of w (max_error − wrong) has a mean of at most 0. So the product of (1 + stake × gain), with the
    gains scaled to stay above −1, has a mean of at most 1, and Markov's inequality makes its inverse a p-value.
    """
    gains = weights / weights.max() * (max_error - wrong.double()) / (1 - max_error)
    wealth = (gains[:, None] * gains.new_tensor(_STAKES)).log1p().cumsum(0).logsumexp(1) - math.log(len(_STAKES))
    return [1.0, *(-wealth).exp().tolist()]


def _binomial_cdf(count: int, trials: int, p: float) -> float:
    outcomes = torch.arange(count + 1, dtype=torch.float64, device="cpu")
    ways = math.lgamma(trials + 1) - (outcomes + 1).lgamma() - (trials - outcomes + 1).lgamma()
    return float((ways + outcomes * math.log(p) + (trials - outcomes) * math.log1p(-p)).exp().sum())
