"""Scores that many rows share, as when one input is a large part of the traffic.

Rounding moves all those rows at once, by up to a percent under TF32. If that took them into another bin, it would look
like a change. So each such score has an interval around it, and all scores in the interval are made equal.
"""

import numpy as np

_FEWEST, _LEAST_SHARE = 4, 0.02  # of the held-out rows, to make a tie
_TIED = 1e-4  # of a score's size
_ABSORBED = 0.05  # the most of the other rows that an interval takes in


def rounding_reach(scores: np.ndarray, spread: np.ndarray | float) -> np.ndarray:
    """A generous bound on how far rounding moves these scores, given their standard deviation over all rows."""
    return 0.05 * spread + 0.005 * np.abs(scores)


def tie_intervals(scores: np.ndarray, jitter: float) -> list[list[float]]:
    """Disjoint intervals [low, high] around the tied values of one score (n,). Continuous scores have none."""
    ordered = np.sort(scores)
    stops = np.searchsorted(ordered, ordered + np.minimum(jitter, _TIED * np.abs(ordered)), side="right")
    tied, values = np.zeros(len(scores), bool), []
    for start in np.flatnonzero(stops - np.arange(len(scores)) >= max(_FEWEST, _LEAST_SHARE * len(scores))):
        if not tied[start]:
            values.append(ordered[start])
        tied[start : stops[start]] = True
    others, absorbed, spread = ordered[~tied], int(_ABSORBED * len(scores)), float(scores.std())
    intervals: list[list[float]] = []
    for value in values:
        reach = float(rounding_reach(value, spread))
        if len(others) > absorbed:
            reach = min(reach, np.sort(np.abs(others - value))[absorbed])
        low, high = float(value - reach), float(value + reach)
        if intervals and low <= intervals[-1][1]:
            intervals[-1][1] = max(high, intervals[-1][1])
        else:
            intervals.append([low, high])
    return intervals


def snapped(scores: np.ndarray, intervals: list[list[list[float]]]) -> np.ndarray:
    """The scores (n, K), with those that lie in one of their column's intervals moved to its middle."""
    result = scores.copy()
    for column, of_column in enumerate(intervals):
        if of_column:
            (lows, highs), values = np.array(of_column).T, scores[:, column]
            at = np.searchsorted(highs, values).clip(max=len(highs) - 1)
            result[:, column] = np.where((lows[at] <= values) & (values <= highs[at]), (lows + highs)[at] / 2, values)
    return result
