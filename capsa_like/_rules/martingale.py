"""How many held-out rows are worth one independent row, so that the monitor can thin the stream by that much.

Windows of a series, frames of a video and runs of one subject show as autocorrelation. Near-copies in any order show as
a jump in the distances to a row's neighbours. Rows that are merely sorted are independent, and are told apart.

Tests for a change in the rates of events, such as the prediction of each class.

Windows of the stream are compared with all the rows before them, held-out ones included, by Fisher's exact test. For
each period P = 64, 128, …, a window starts at every multiple of P, and is tested after ¾ P and after P rows. Each test
has a weight w that is fixed in advance, and the weights sum to 1. Its evidence is w / p, so by the union bound any
evidence ever reaches 1/α with a chance of at most α. Only the counts at each period's last start are kept.

A test martingale for a change in a stream of scores, at an unknown row.

Order statistics of n held-out scores cut each score's range into bins. If nothing changes, the stream's bins are
exactly a Pólya urn: after t rows, the next falls in bin b with chance q_b = (gaps_b + count_b) / (n + 1 + t), where
gaps_b is the number of gaps between held-out scores that the bin spans. So the reference grows with the stream, in a
table of counts. A bet is a ratio r over the bins, and pays r_b / Σ q r, whose expectation is 1.

Each bet starts at every row j with a stake π_j, and the stakes sum to 1. So the wealth is a martingale that starts at
1, and by Ville's inequality it ever reaches 1/α with a chance of at most α. Each score has a separate martingale.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch

_LEVELS = np.array([0.01, 0.03, *(step / 16 for step in range(1, 16)), 0.97, 0.99])
BINS = len(_LEVELS) + 1
_PATIENCE = 1000  # rows


def _bets() -> np.ndarray:
    """(bets, bins): a share of the rows moves up or down as a Gaussian would, or gathers in one eighth of the range."""
    normal, ends = NormalDist(), np.array([0, *_LEVELS, 1])
    widths, middles = np.diff(ends), (ends[1:] + ends[:-1]) / 2

    def shifted(by: float) -> np.ndarray:
        return np.diff([0, *(normal.cdf(normal.inv_cdf(level) - by) for level in _LEVELS), 1]) / widths

    moves = [(1, 0.3), (1, 0.6), (0.97, 1.2), (0.97, 3.5), (0.33, 1), (0.33, 2), (0.33, 3.5), (0.1, 2), (0.1, 3.5)]
    bets = [1 - share + share * shifted(sign * by) for share, by in moves for sign in (1, -1)]
    windows = [8.0 * (np.floor(8 * middles) == eighth) for eighth in range(8)]
    return np.array([*bets, *(1 - share + share * window for window in windows for share in (0.3, 0.9))])


_BETS = _bets()
_LOG_BETS = np.log(_BETS.T)


class Urn(NamedTuple):
    """For K scores."""

    counts: np.ndarray
    """(K, bins): the gaps, and the stream's rows."""
    wealth: np.ndarray
    """(K, bets): the log of what the stakes placed so far are worth."""
    best: np.ndarray
    """(K, bets): the same for the best single stake."""
    start: np.ndarray
    """(K, bets): the row at which that was placed."""


def bins_of(reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From scores (n, K) without ties: the edges (K, bins − 1), and the gaps (K, bins). Few rows leave some empty."""
    n = len(reference)
    ranks = np.rint(_LEVELS * (n + 1)).clip(1, n).astype(int)
    gaps = np.diff([0, *ranks, n + 1]).astype(float)
    return np.sort(reference, 0)[ranks - 1].T, np.tile(gaps, (reference.shape[1], 1))


def new_urn(gaps: np.ndarray) -> Urn:
    nothing = np.full((len(gaps), len(_BETS)), -np.inf)
    return Urn(gaps, nothing, nothing, np.zeros(nothing.shape, np.int64))


def stakes_left(rows: np.ndarray) -> np.ndarray:
    """The share of the stakes that is still to be placed after so many rows."""
    return (1 + rows / _PATIENCE) ** -0.5


def advanced(urn: Urn, bins: np.ndarray, seen: int) -> tuple[Urn, np.ndarray]:
    """After the rows with these bins (T, K), which follow `seen` others. Also the log wealth after each, (T, K)."""
    drawn = bins[..., None] == np.arange(BINS)
    after = urn.counts + drawn.cumsum(0)
    before = after - drawn
    paid = (_LOG_BETS[bins] - np.log(before @ _BETS.T / before.sum(-1, keepdims=True))).cumsum(0)
    left = stakes_left(np.arange(seen, seen + len(bins) + 1))
    stakes = np.log(left[:-1] - left[1:])[:, None, None] - np.concatenate([np.zeros_like(paid[:1]), paid[:-1]])
    wealth = paid + np.logaddexp.accumulate(np.concatenate([urn.wealth[None], stakes]))[1:]
    newest, better = stakes.max(0), stakes.max(0) > urn.best
    start = np.where(better, seen + stakes.argmax(0), urn.start)
    total = np.log(np.exp(wealth.clip(max=700)).mean(-1) + left[1:, None])
    return Urn(after[-1], wealth[-1], np.maximum(newest, urn.best) + paid[-1], start), total


_PERIODS = 64 * 2 ** np.arange(12)
_GRID = 16  # every window ends at a multiple of this
_MIX_SHARE = 0.1  # of the weights, for the test of all classes at once
_CONCENTRATIONS = (2.0, 16.0)


class Finding(NamedTuple):
    end: int
    """The window's last row."""
    start: int
    log_evidence: float
    event: int | None
    """`None` for the mix of all classes."""


def new_counts(held_out: np.ndarray) -> np.ndarray:
    """(1 + periods, E): each event's count so far, and its count at the last start of each period."""
    return np.tile(held_out, (1 + len(_PERIODS), 1))


def tested(
    counts: np.ndarray, events: np.ndarray, seen: int, n_held_out: float, *, exclusive: bool
) -> tuple[np.ndarray, list[Finding]]:
    """The counts after the rows with these events (T, E), which follow `seen` others, and the tests that end in them.

    `exclusive` says that a row has at most one event, as it has one class.
    """
    counts, findings, done = counts.copy(), [], 0
    for stop in range(seen - seen % _GRID + _GRID, seen + len(events) + 1, _GRID):
        counts[0] += events[done : stop - seen].sum(0)
        done, lengths = stop - seen, (stop - 1) % _PERIODS + 1
        due = np.flatnonzero((lengths == _PERIODS) | (4 * lengths == 3 * _PERIODS))
        if not len(due):
            continue
        starts, before = stop - lengths[due], counts[1 + due]
        table = before, n_held_out + starts[:, None], counts[0] - before, lengths[due, None]
        evidence = -log_fisher_tail(*table) - math.log(2 * counts.shape[1])  # 2 for the two tails
        if exclusive:
            mix = log_mix_evidence(*table) + math.log(_MIX_SHARE)
            evidence = np.column_stack([evidence + math.log(1 - _MIX_SHARE), mix])
        weights = (stakes_left(starts) - stakes_left(starts + _PERIODS[due])) / (2 * len(_PERIODS))
        evidence += np.log(weights)[:, None]
        window, event = divmod(int(evidence.argmax()), evidence.shape[1])
        named = event if event < counts.shape[1] else None
        findings.append(Finding(stop - 1, int(starts[window]), float(evidence.max()), named))
        counts[1:][lengths == _PERIODS] = counts[0]
    counts[0] += events[done:].sum(0)
    return counts, findings


def log_fisher_tail(before: np.ndarray, n_before: np.ndarray, inside: np.ndarray, n_inside: np.ndarray) -> np.ndarray:
    """A tight upper bound on the log of Fisher's one-sided p-value, for counts before and inside a window.

    The hypergeometric distribution is log-concave, so its tail is at most a geometric series from the observed count.
    """
    rest_before, rest_inside = n_before - before, n_inside - inside
    log_mass = _log_choose(before, inside) + _log_choose(rest_before, rest_inside) - _log_choose(n_before, n_inside)
    upwards = before * rest_inside / ((inside + 1) * (rest_before + 1))
    downwards = inside * rest_before / ((before + 1) * (rest_inside + 1))
    return log_mass - np.log1p(-np.minimum(upwards, downwards))


def log_mix_evidence(before: np.ndarray, n_before: np.ndarray, inside: np.ndarray, n_inside: np.ndarray) -> np.ndarray:
    """The log of an e-value for small changes in many classes, none of which shows alone. Counts are (windows, E).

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
    """log C(left + taken, taken)"""
    return -_log_beta(left + 1, taken + 1) - np.log(left + taken + 1)


def _log_beta(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    first, second, both = torch.from_numpy(np.stack([a, b, a + b]).astype(float)).lgamma().numpy()
    return first + second - both


_SAFETY = 2.0  # rows that are one autocorrelation time apart still correlate
_LEAST_EFFECT = 1.3
_SHORT = 16  # a series of so few autocorrelation times shows only about half of that time
_FEWEST_KEPT = 4
_COLUMNS = 32  # of the outputs
_TREND_DEGREE, _STRONG_TREND, _STRONG_CORRELATION = 3, 0.25, 0.5
_MONOTONE, _IN_BLOCKS = 0.9, 0.12
_MOST_COPIES, _QUERIES = 32, 256


def thinning_of(scores: np.ndarray, logits: np.ndarray, classes: np.ndarray | None) -> int:
    """One in how many rows to keep: 1 if they are independent.

    Args:
        scores: the watched scores (n, K), in the order that the rows were given.
        logits: the model's outputs (n, C). C can be 0.
        classes: each row's predicted class (n,), if it has one.
    """
    if classes is not None and len(classes) < 2 * _MOST_COPIES * logits.shape[1]:
        # A small class could pass for near-copies. Without its top logit, a row is no closer to others of its class.
        logits = np.where(logits == logits.max(1, keepdims=True), np.median(logits, 1, keepdims=True), logits)
    logits = logits[:, :: max(1, math.ceil(logits.shape[1] / _COLUMNS))]
    effect = max(autocorrelation_time(scores, logits, classes), copies_of_each_row(np.column_stack([scores, logits])))
    if effect < _LEAST_EFFECT:
        return 1
    effect *= 1 + (_SHORT * effect / len(scores)) ** 2
    return min(math.ceil(_SAFETY * effect), len(scores) // _FEWEST_KEPT)


def autocorrelation_time(scores: np.ndarray, logits: np.ndarray, classes: np.ndarray | None) -> float:
    """The largest 1 + 2 Σ ρ(lag), over each score, the outputs together, and the classes. 1 if none is significant."""
    if any(_is_monotone(score, classes) for score in scores.T):
        return 1.0  # sorted by a score, so the order says nothing of how they arrived
    series = [_ranks(columns) for columns in (*scores.T[..., None], logits) if columns.size]
    is_sorted = False
    if classes is not None:
        is_sorted = _in_blocks(classes)
        if is_sorted:
            series = [_centred_by_class(columns, classes) for columns in series]
        else:  # random codes of the classes correlate as often as the classes agree
            codes = np.random.default_rng(0).standard_normal((classes.max() + 1, _COLUMNS))[classes]
            series.append(codes - codes[0])
    n, longest = len(scores), 1.0
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, n), _TREND_DEGREE + 1))[0]
    residuals = [columns - basis @ (basis.T @ columns) for columns in series]  # sorting by length leaves a trend
    varying = [(rest, columns.var(0).sum()) for rest, columns in zip(residuals, series, strict=True) if columns.any()]
    is_sorted |= any(rest.var(0).sum() < (1 - _STRONG_TREND) * variance for rest, variance in varying)
    for rest, _ in varying:
        rho = _autocorrelation(rest)
        significant = rho[0] > 4 / math.sqrt(n) or rho[:8].sum() > 5 * math.sqrt(8 / n)
        if significant and (rho[0] > _STRONG_CORRELATION or not is_sorted):  # sorting leaves a weak correlation behind
            longest = max(longest, 1 + 2 * rho[: (rho <= 0).argmax()].sum())
    return longest


def copies_of_each_row(features: np.ndarray) -> float:
    """The mean size of a row's cluster of near-copies: its neighbours up to the last large jump in distance.

    Independent traffic repeats its popular inputs, exactly or nearly. So near-copies count only if clearly most rows
    have some, and equal rows only if all repeat about equally often.
    """
    features = (features - features.mean(0)) / features.std(0).clip(min=1e-30)
    _, first, repeats = np.unique(features.round(2), axis=0, return_index=True, return_counts=True)
    if len(first) <= 2 * _FEWEST_KEPT:
        return 1.0
    points = torch.from_numpy(features[np.sort(first)])
    distances = torch.cdist(points[:: math.ceil(len(points) / _QUERIES)], points)
    nearest = distances.topk(min(_MOST_COPIES + 1, len(points) // 2), largest=False).values.numpy()[:, 1:]
    ranks = np.arange(1, nearest.shape[1])
    jumps = nearest[:, 1:] > (2 + 3 / ranks) * nearest[:, :-1]  # chance makes larger jumps among the first few
    sizes = 1 + (jumps * ranks).max(1)
    size = sizes.mean() if (sizes > 1).mean() > 0.5 + 0.5 / math.sqrt(len(sizes)) else 1.0
    return float(size * repeats.mean() if repeats.var() < 0.1 * repeats.mean() else size)


def _ranks(columns: np.ndarray) -> np.ndarray:
    """Centred on 0, with the mean rank for ties, so that a constant column is 0."""
    ranks = [
        np.searchsorted(ordered, column, "left") + np.searchsorted(ordered, column, "right")
        for ordered, column in zip(np.sort(columns, 0).T, columns.T, strict=True)
    ]
    return np.column_stack(ranks) / len(columns) - 1


def _is_monotone(score: np.ndarray, classes: np.ndarray | None) -> bool:
    """Whether nearly all steps from row to row go one way, at least within each class."""
    steps = np.sign(np.diff(score))
    net = np.abs(np.bincount(np.zeros(len(steps), int) if classes is None else classes[1:], steps))
    return bool((net - 1).clip(min=0).sum() > _MONOTONE * np.abs(steps).sum())


def _in_blocks(classes: np.ndarray) -> bool:
    """Whether each class lies mostly in one stretch that is as long as its count, as in data sorted by its labels.

    A classifier's errors lower that share less than they lower the agreement of neighbours. Runs that recur do the
    opposite. Both are measured from what chance gives, at 0, up to 1.
    """
    sizes = np.bincount(classes)
    places = np.sort(2 * len(classes) * classes + np.arange(len(classes)))
    of_place = places // (2 * len(classes))
    densest = np.zeros_like(sizes)
    np.maximum.at(densest, of_place, np.searchsorted(places, places + sizes[of_place]) - np.arange(len(places)))
    others = (sizes - 1).clip(min=0)  # beside a stretch's first row
    by_chance = (others * sizes / len(classes)).sum()
    if others.sum() <= by_chance:
        return True  # one class for all rows, or one row for each class
    in_stretch = ((densest - 1).clip(min=0).sum() - by_chance) / (others.sum() - by_chance)
    agreement = ((classes[1:] == classes[:-1]).sum() - by_chance) / (others.sum() - by_chance)
    return bool(in_stretch > max(_IN_BLOCKS, 0.8 * agreement))


def _centred_by_class(columns: np.ndarray, classes: np.ndarray) -> np.ndarray:
    sums = np.zeros((classes.max() + 1, columns.shape[1]))
    np.add.at(sums, classes, columns)
    return (columns - sums[classes] / np.bincount(classes)[classes, None]).round(12)


def _autocorrelation(columns: np.ndarray) -> np.ndarray:
    """(n − 1,): at lags 1, 2, …, of the centred columns (n, D) together."""
    power = (np.abs(np.fft.rfft(columns, 2 * len(columns), axis=0)) ** 2).sum(1)
    covariances = np.fft.irfft(power)[: len(columns)]
    return covariances[1:] / covariances[0]
