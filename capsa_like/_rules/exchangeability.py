"""Sequential tests that a stream is exchangeable with n calibration rows, and the preparation that they need.

**A test martingale for each score.** Order statistics of the calibration scores cut the score's range into bins. If
nothing changes, the stream's bins are exactly a Pólya urn: after t rows, the next falls in bin b with the chance
q_b = (gaps_b + count_b) / (n + 1 + t), where gaps_b is the number of gaps between calibration scores that the bin
spans. A bet is a likelihood ratio r over the bins, and pays r_b / Σ q r, whose expectation is 1. Each bet starts at
every row j with a stake π_j, and the stakes sum to 1. So the wealth W is a martingale that starts at 1, and by Ville's
inequality P(sup W ≥ 1/α) ≤ α.

**Fisher's exact test for the rates of events**, such as the prediction of each class. It compares a window of the
stream with all the rows before it, calibration rows included. For each period P = 64, 128, …, a window starts at every
multiple of P, and is tested after ¾ P and after P rows. Each test has a weight w that is fixed in advance, and the
weights sum to 1. Its evidence is w / p, so by the union bound P(any evidence ≥ 1/α) ≤ α.

**Preparation.** Tied scores are made equal, so that rounding cannot look like a change. Dependent rows are thinned.

Shapes: T rows of the stream, K scores, E events, and C outputs of the model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch

from .._runtime import registry

_BIN_QUANTILES = np.array([0.01, 0.03, *(step / 16 for step in range(1, 16)), 0.97, 0.99])
N_BINS = len(_BIN_QUANTILES) + 1
_STAKE_HORIZON = 1000  # rows, the scale on which the stakes π_j decay

_PERIODS = 64 * 2 ** np.arange(12)
_WINDOW_GRID = 16  # every window ends at a multiple of this
_MIX_SHARE = 0.1  # of the weights, for the test of all classes at once
_CONCENTRATIONS = (2.0, 16.0)  # of that test's beta distributions

_MIN_TIED_ROWS, _MIN_TIED_SHARE = 4, 0.02  # of the calibration rows, to make a tie
_TIE_WIDTH = 1e-4  # of a score's size
_MAX_ABSORBED_SHARE = 0.05  # of the other rows, that a tie's interval takes in

_THINNING_FACTOR = 2.0  # rows that are one autocorrelation time apart still correlate
_MIN_DESIGN_EFFECT = 1.3  # rows for each independent one. Below it, nothing is thinned
_SHORT_SERIES = 16  # a series of so few autocorrelation times shows only about half of that time
_MIN_THINNED_ROWS = 4
_MAX_COLUMNS = 32  # of the outputs
_TREND_DEGREE, _STRONG_TREND, _STRONG_CORRELATION = 3, 0.25, 0.5  # a polynomial, its share of variance, and ρ(1)
_MONOTONE_SHARE, _IN_BLOCKS_SHARE = 0.9, 0.12
_MAX_COPIES, _MAX_QUERIES = 32, 256  # the neighbours of a row, and the rows, that `_mean_cluster_size` looks at


def _bets() -> np.ndarray:
    """Return likelihood ratios (bets, bins): some rows shift as a Gaussian would, or gather in one of the octiles."""
    normal, ends = NormalDist(), np.array([0, *_BIN_QUANTILES, 1])
    widths, middles = np.diff(ends), (ends[1:] + ends[:-1]) / 2

    def shifted(by: float) -> np.ndarray:
        return np.diff([0, *(normal.cdf(normal.inv_cdf(level) - by) for level in _BIN_QUANTILES), 1]) / widths

    # Each is a share of the rows, and its shift in standard deviations.
    moves = [(1, 0.3), (1, 0.6), (0.97, 1.2), (0.97, 3.5), (0.33, 1), (0.33, 2), (0.33, 3.5), (0.1, 2), (0.1, 3.5)]
    bets = [1 - share + share * shifted(sign * by) for share, by in moves for sign in (1, -1)]
    windows = [8.0 * (np.floor(8 * middles) == eighth) for eighth in range(8)]
    return np.array([*bets, *(1 - share + share * window for window in windows for share in (0.3, 0.9))])


_BETS = _bets()
_LOG_BETS = np.log(_BETS.T)


@registry.stored_as("counts", "wealth", "best", "start")
@dataclass(frozen=True)
class Martingale:
    """The state of the K scores' test martingales."""

    counts: np.ndarray
    """(K, bins): the Pólya urn, which is the gaps plus the stream's rows."""
    log_wealth: np.ndarray
    """(K, bets): the log of what the stakes placed so far are worth."""
    log_best: np.ndarray
    """(K, bets): the same for the best single stake."""
    best_start: np.ndarray
    """(K, bets): the row at which that stake was placed, which estimates the change point."""


def quantile_bins(reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges (K, bins − 1) and the gaps (K, bins) of untied scores (n, K). Few rows leave bins empty."""
    n = len(reference)
    ranks = np.rint(_BIN_QUANTILES * (n + 1)).clip(1, n).astype(int)
    gaps = np.diff([0, *ranks, n + 1]).astype(float)
    return np.sort(reference, 0)[ranks - 1].T, np.tile(gaps, (reference.shape[1], 1))


def new_martingale(gaps: np.ndarray) -> Martingale:
    log_zero = np.full((len(gaps), len(_BETS)), -np.inf)
    return Martingale(gaps, log_zero, log_zero, np.zeros(log_zero.shape, np.int64))


def advance_martingale(state: Martingale, bins: np.ndarray, n_seen: int) -> tuple[Martingale, np.ndarray]:
    """Bet on rows with these bins (T, K), which follow `n_seen` others. Also return log W after each row, (T, K)."""
    one_hot = bins[..., None] == np.arange(N_BINS)
    after = state.counts + one_hot.cumsum(0)
    before = after - one_hot
    log_payoff = (_LOG_BETS[bins] - np.log(before @ _BETS.T / before.sum(-1, keepdims=True))).cumsum(0)
    unplaced = _unplaced_stakes(np.arange(n_seen, n_seen + len(bins) + 1))
    # A stake earns only from its own row on, so it is divided by the payoff up to there.
    earlier_payoff = np.concatenate([np.zeros_like(log_payoff[:1]), log_payoff[:-1]])
    log_stakes = np.log(unplaced[:-1] - unplaced[1:])[:, None, None] - earlier_payoff
    log_wealth = log_payoff + np.logaddexp.accumulate(np.concatenate([state.log_wealth[None], log_stakes]))[1:]
    best_start = np.where(log_stakes.max(0) > state.log_best, n_seen + log_stakes.argmax(0), state.best_start)
    log_best = np.maximum(log_stakes.max(0), state.log_best) + log_payoff[-1]
    log_total = np.log(np.exp(log_wealth.clip(max=700)).mean(-1) + unplaced[1:, None])
    return Martingale(after[-1], log_wealth[-1], log_best, best_start), log_total


def _unplaced_stakes(n_rows: np.ndarray) -> np.ndarray:
    """Return Σ π_j over the rows j that come after the first `n_rows`."""
    return (1 + n_rows / _STAKE_HORIZON) ** -0.5


class WindowTest(NamedTuple):
    """The strongest of the tests whose windows end at one row."""

    end: int
    """The window's last row."""
    start: int
    log_evidence: float
    event: int | None
    """`None` for the mix of all classes."""


def new_event_counts(calibration_counts: np.ndarray) -> np.ndarray:
    """Return counts (1 + periods, E): each event's count so far, and its count at the last start of each period."""
    return np.tile(calibration_counts, (1 + len(_PERIODS), 1))


def run_window_tests(
    counts: np.ndarray, events: np.ndarray, n_seen: int, n_calibration: float, *, exclusive: bool
) -> tuple[np.ndarray, list[WindowTest]]:
    """Count these events (T, E), which follow `n_seen` rows. Return the new counts, and the tests that end in them.

    `exclusive` says that a row has at most one event, as it has one class.
    """
    counts = counts.copy()
    tests, n_counted = [], 0
    for stop in range(n_seen - n_seen % _WINDOW_GRID + _WINDOW_GRID, n_seen + len(events) + 1, _WINDOW_GRID):
        counts[0] += events[n_counted : stop - n_seen].sum(0)
        n_counted = stop - n_seen
        lengths = (stop - 1) % _PERIODS + 1
        due = np.flatnonzero((lengths == _PERIODS) | (4 * lengths == 3 * _PERIODS))
        if not len(due):
            continue
        starts, before = stop - lengths[due], counts[1 + due]
        table = before, n_calibration + starts[:, None], counts[0] - before, lengths[due, None]
        evidence = -log_fisher_tail(*table) - math.log(2 * counts.shape[1])  # 2 for the two tails
        if exclusive:
            mix = log_mix_evidence(*table) + math.log(_MIX_SHARE)
            evidence = np.column_stack([evidence + math.log(1 - _MIX_SHARE), mix])
        weights = (_unplaced_stakes(starts) - _unplaced_stakes(starts + _PERIODS[due])) / (2 * len(_PERIODS))
        evidence += np.log(weights)[:, None]
        window, event = divmod(int(evidence.argmax()), evidence.shape[1])
        is_mix = event == counts.shape[1]
        tests.append(WindowTest(stop - 1, int(starts[window]), float(evidence.max()), None if is_mix else event))
        counts[1:][lengths == _PERIODS] = counts[0]
    counts[0] += events[n_counted:].sum(0)
    return counts, tests


def log_fisher_tail(before: np.ndarray, n_before: np.ndarray, inside: np.ndarray, n_inside: np.ndarray) -> np.ndarray:
    """Return a tight upper bound on the log of Fisher's one-sided p-value, for counts before and inside a window.

    The hypergeometric distribution is log-concave, so its tail is at most a geometric series from the observed count.
    """
    rest_before, rest_inside = n_before - before, n_inside - inside
    log_mass = _log_choose(before, inside) + _log_choose(rest_before, rest_inside) - _log_choose(n_before, n_inside)
    upwards = before * rest_inside / ((inside + 1) * (rest_before + 1))
    downwards = inside * rest_before / ((before + 1) * (rest_inside + 1))
    return log_mass - np.log1p(-np.minimum(upwards, downwards))


def log_mix_evidence(before: np.ndarray, n_before: np.ndarray, inside: np.ndarray, n_inside: np.ndarray) -> np.ndarray:
    """Return a log e-value for small changes in many classes, none of which shows alone. Counts are (windows, E).

    Given the classes' totals, each choice of the window's rows is as likely as any other. The alternative gives each
    class a chance of falling in the window that is drawn from a beta distribution. The e-value is their ratio.
    """
    before = np.column_stack([before, (n_before[:, 0] - before.sum(1)).clip(min=0)])  # and the rows of no class
    inside = np.column_stack([inside, (n_inside[:, 0] - inside.sum(1)).clip(min=0)])
    share = n_inside / (n_before + n_inside)
    priors = [(concentration * share, concentration * (1 - share)) for concentration in _CONCENTRATIONS]
    alternatives = [(_log_beta(a + inside, b + before) - _log_beta(a, b)).sum(1) for a, b in priors]
    return np.logaddexp.reduce(alternatives) - math.log(len(priors)) + _log_choose(n_before, n_inside)[:, 0]


def _log_choose(left: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Return log C(left + taken, taken)."""
    return -_log_beta(left + 1, taken + 1) - np.log(left + taken + 1)


def _log_beta(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    first, second, both = torch.from_numpy(np.stack([a, b, a + b]).astype(float)).lgamma().numpy()
    return first + second - both


def rounding_bound(scores: np.ndarray, std: np.ndarray | float) -> np.ndarray:
    """Return a generous bound on how far rounding moves these scores, given their standard deviation over all rows."""
    return 0.05 * std + 0.005 * np.abs(scores)


def tie_intervals(scores: np.ndarray, jitter: float) -> list[list[float]]:
    """Return disjoint intervals [low, high] around the tied values of one score (n,). Continuous scores have none.

    Many rows share a score when one input is a large part of the traffic. Rounding moves them all at once, by up to a
    percent under TF32, and if that took them into another bin it would look like a change.
    """
    ordered = np.sort(scores)
    stops = np.searchsorted(ordered, ordered + np.minimum(jitter, _TIE_WIDTH * np.abs(ordered)), side="right")
    tied, values = np.zeros(len(scores), bool), []
    for start in np.flatnonzero(stops - np.arange(len(scores)) >= max(_MIN_TIED_ROWS, _MIN_TIED_SHARE * len(scores))):
        if not tied[start]:
            values.append(ordered[start])
        tied[start : stops[start]] = True
    others, absorbed = ordered[~tied], int(_MAX_ABSORBED_SHARE * len(scores))
    intervals: list[list[float]] = []
    for value in values:
        radius = float(rounding_bound(value, float(scores.std())))
        if len(others) > absorbed:
            radius = min(radius, np.sort(np.abs(others - value))[absorbed])
        low, high = float(value - radius), float(value + radius)
        if intervals and low <= intervals[-1][1]:
            intervals[-1][1] = max(high, intervals[-1][1])
        else:
            intervals.append([low, high])
    return intervals


def snap_ties(scores: np.ndarray, intervals: Sequence[list[list[float]]]) -> np.ndarray:
    """Move each score (n, K) that lies in one of its column's tie intervals to the middle of that interval."""
    result = scores.copy()
    for column, of_column in enumerate(intervals):
        if of_column:
            (lows, highs), values = np.array(of_column).T, scores[:, column]
            at = np.searchsorted(highs, values).clip(max=len(highs) - 1)
            result[:, column] = np.where((lows[at] <= values) & (values <= highs[at]), (lows + highs)[at] / 2, values)
    return result


def estimate_thinning(scores: np.ndarray, logits: np.ndarray, classes: np.ndarray | None) -> int:
    """Return one in how many rows to keep, so that those are about independent. It is 1 if all rows are.

    Windows of a series, frames of a video and runs of one subject show as autocorrelation. Near-copies in any order
    show as a jump in the distances to a row's neighbours. Rows that are merely sorted count as independent.

    Args:
        scores: the watched scores (n, K), in the order that the rows were given.
        logits: the model's outputs (n, C). C can be 0.
        classes: each row's predicted class (n,), if it has one.
    """
    if classes is not None and len(classes) < 2 * _MAX_COPIES * logits.shape[1]:
        # A small class could pass for near-copies. Without its top logit, a row is no closer to others of its class.
        logits = np.where(logits == logits.max(1, keepdims=True), np.median(logits, 1, keepdims=True), logits)
    logits = logits[:, :: max(1, math.ceil(logits.shape[1] / _MAX_COLUMNS))]
    cluster_size = _mean_cluster_size(np.column_stack([scores, logits]))
    design_effect = max(_autocorrelation_time(scores, logits, classes), cluster_size)
    if design_effect < _MIN_DESIGN_EFFECT:
        return 1
    design_effect *= 1 + (_SHORT_SERIES * design_effect / len(scores)) ** 2
    return min(math.ceil(_THINNING_FACTOR * design_effect), len(scores) // _MIN_THINNED_ROWS)


def _autocorrelation_time(scores: np.ndarray, logits: np.ndarray, classes: np.ndarray | None) -> float:
    """Return the largest significant 1 + 2 Σ ρ(lag), over each score, the outputs together, and the classes, or 1."""
    if any(_is_monotone(score, classes) for score in scores.T):
        return 1.0  # sorted by a score, so the order says nothing of how they arrived
    series = [_ranks(columns) for columns in (*scores.T[..., None], logits) if columns.size]
    is_sorted = False
    if classes is not None and _in_blocks(classes):
        is_sorted, series = True, [_centred_by_class(columns, classes) for columns in series]
    elif classes is not None:  # random codes of the classes correlate as often as the classes agree
        codes = np.random.default_rng(0).standard_normal((classes.max() + 1, _MAX_COLUMNS))[classes]
        series.append(codes - codes[0])
    n, longest = len(scores), 1.0
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, n), _TREND_DEGREE + 1))[0]
    series = [columns for columns in series if columns.any()]
    residuals = [columns - basis @ (basis.T @ columns) for columns in series]  # sorting by length leaves a trend
    for residual, columns in zip(residuals, series, strict=True):
        is_sorted |= residual.var(0).sum() < (1 - _STRONG_TREND) * columns.var(0).sum()
    for residual in residuals:
        rho = _autocorrelation(residual)
        # Without dependence, each ρ has a standard error of 1 / √n. This tests lag 1, and the sum of 8 lags.
        significant = rho[0] > 4 / math.sqrt(n) or rho[:8].sum() > 5 * math.sqrt(8 / n)
        if significant and (rho[0] > _STRONG_CORRELATION or not is_sorted):  # sorting leaves a weak correlation behind
            longest = max(longest, 1 + 2 * rho[: (rho <= 0).argmax()].sum())
    return longest


def _mean_cluster_size(features: np.ndarray) -> float:
    """Return the mean size of a row's cluster of near-copies: its neighbours up to the last large jump in distance.

    Independent traffic repeats its popular inputs, exactly or nearly. So near-copies count only if clearly most rows
    have some, and equal rows only if all repeat about equally often.
    """
    features = (features - features.mean(0)) / features.std(0).clip(min=1e-30)
    _, first, repeats = np.unique(features.round(2), axis=0, return_index=True, return_counts=True)
    if len(first) <= 2 * _MIN_THINNED_ROWS:
        return 1.0
    points = torch.from_numpy(features[np.sort(first)])
    distances = torch.cdist(points[:: math.ceil(len(points) / _MAX_QUERIES)], points)
    nearest = distances.topk(min(_MAX_COPIES + 1, len(points) // 2), largest=False).values.numpy()[:, 1:]
    ranks = np.arange(1, nearest.shape[1])
    jumps = nearest[:, 1:] > (2 + 3 / ranks) * nearest[:, :-1]  # chance makes larger jumps among the first few
    sizes = 1 + (jumps * ranks).max(1)
    size = sizes.mean() if (sizes > 1).mean() > 0.5 + 0.5 / math.sqrt(len(sizes)) else 1.0
    return float(size * repeats.mean() if repeats.var() < 0.1 * repeats.mean() else size)


def _ranks(columns: np.ndarray) -> np.ndarray:
    """Rank each column on a scale of −1 to 1, with the mean rank for ties, so that a constant column is 0."""
    ranks = [
        np.searchsorted(ordered, column, "left") + np.searchsorted(ordered, column, "right")
        for ordered, column in zip(np.sort(columns, 0).T, columns.T, strict=True)
    ]
    return np.column_stack(ranks) / len(columns) - 1


def _is_monotone(score: np.ndarray, classes: np.ndarray | None) -> bool:
    """Whether nearly all steps from row to row go one way, at least within each class."""
    steps = np.sign(np.diff(score))
    net = np.abs(np.bincount(np.zeros(len(steps), int) if classes is None else classes[1:], steps))
    return bool((net - 1).clip(min=0).sum() > _MONOTONE_SHARE * np.abs(steps).sum())


def _in_blocks(classes: np.ndarray) -> bool:
    """Whether each class lies mostly in one stretch that is as long as its count, as in data sorted by its labels.

    A classifier's errors lower that share less than they lower the agreement of neighbours. Runs that recur do the
    opposite. Both are measured from what chance gives, at 0, up to 1.
    """
    sizes = np.bincount(classes)
    # A key is a row's number, with the classes set so far apart that no stretch reaches from one into the next.
    keys = np.sort(2 * len(classes) * classes + np.arange(len(classes)))
    key_classes = keys // (2 * len(classes))
    densest = np.zeros_like(sizes)
    np.maximum.at(densest, key_classes, np.searchsorted(keys, keys + sizes[key_classes]) - np.arange(len(keys)))
    others = (sizes - 1).clip(min=0)  # beside a stretch's first row
    by_chance = (others * sizes / len(classes)).sum()
    if others.sum() <= by_chance:
        return True  # one class for all rows, or one row for each class
    in_stretch = ((densest - 1).clip(min=0).sum() - by_chance) / (others.sum() - by_chance)
    agreement = ((classes[1:] == classes[:-1]).sum() - by_chance) / (others.sum() - by_chance)
    return bool(in_stretch > max(_IN_BLOCKS_SHARE, 0.8 * agreement))


def _centred_by_class(columns: np.ndarray, classes: np.ndarray) -> np.ndarray:
    sums = np.zeros((classes.max() + 1, columns.shape[1]))
    np.add.at(sums, classes, columns)
    return (columns - sums[classes] / np.bincount(classes)[classes, None]).round(12)


def _autocorrelation(columns: np.ndarray) -> np.ndarray:
    """Return the autocorrelation at lags 1 to n − 1 of the centred columns (n, D) together."""
    power = (np.abs(np.fft.rfft(columns, 2 * len(columns), axis=0)) ** 2).sum(1)
    covariances = np.fft.irfft(power)[: len(columns)]
    return covariances[1:] / covariances[0]
