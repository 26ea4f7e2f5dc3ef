"""Thresholds with finite-sample guarantees, from the scores of held-out rows."""

import math
from fractions import Fraction

import torch
from torch import Tensor

_MOST_STARTS = 5
_TESTS = 200
_ROUNDING, _TIED, _WIDEST = 1e-5, 1e-3, 0.05  # of the threshold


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


def rows_for_quantile(miss: Fraction) -> int:
    return math.ceil(1 / miss - 1)


def conformal_quantile(scores: Tensor, weights: Tensor, rows: int, miss: Fraction) -> float:
    """The least t for which (the weight of the scores above t + 1) / (rows + 1) ≤ miss. A row's weights sum to 1.

    A new row's expected weight above t is then at most `miss` (conformal risk control). With one score for each row,
    t is the usual ⌈(n + 1)(1 − miss)⌉-th smallest.
    """
    ordered, order = scores.sort(descending=True)
    allowed = float(miss * (rows + 1) - 1) + 1e-9
    return float(ordered[(weights[order].cumsum(0) <= allowed).sum().clamp(max=len(scores) - 1)])


def rows_for_risk(max_error: float, doubt: float) -> int:
    """How many rows without an error show that the rate is at most `max_error`, but for a chance of `doubt`."""
    return math.ceil(math.log(doubt) / math.log1p(-max_error))


def selective_threshold(scores: Tensor, wrong: Tensor, max_error: float, doubt: float) -> float:
    """The largest t found for which rows with a score below t err at most `max_error` often. −∞ if there is none.

    Given the (k + 1)-th smallest score, the rows below it are a sample of those that it would accept, so an exact
    binomial test applies. The tests run by rising k, and a level that passes one is carried to the next. A few
    starting points each add a share of `doubt`, so that one early error does not end the search. Any false claim
    then has a chance of at most `doubt` (the fallback procedure of Wiens). The plan depends on n alone.
    """
    n, (ordered, order) = len(scores), scores.sort()
    count = next(m for m in range(_MOST_STARTS, 0, -1) if rows_for_risk(max_error, doubt / m) * 2 ** (m - 1) <= n)
    fewest = rows_for_risk(max_error, doubt / count)
    starts = [round(fewest * (n / fewest) ** (step / count)) for step in range(count)]
    errors, level, best = [0, *wrong[order].cumsum(0).tolist()], 0.0, -math.inf
    for k in sorted({*starts, *range(n, fewest, -math.ceil(n / _TESTS))}):
        level += starts.count(k) * doubt / count
        threshold = math.inf if k == n else float(ordered[k])
        below = threshold - tie_margin(ordered, threshold)
        accepted = n if k == n else int(torch.searchsorted(ordered, below))  # fewer than k, under ties
        if level and _binomial_cdf(errors[accepted], accepted, max_error) <= level:
            best = threshold
        else:
            level = 0.0
    return best


def _binomial_cdf(count: int, trials: int, p: float) -> float:
    outcomes = torch.arange(count + 1, dtype=torch.float64, device="cpu")
    ways = math.lgamma(trials + 1) - (outcomes + 1).lgamma() - (trials - outcomes + 1).lgamma()
    return float((ways + outcomes * math.log(p) + (trials - outcomes) * math.log1p(-p)).exp().sum())
