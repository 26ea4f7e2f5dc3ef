"""How many held-out rows are worth one independent row, so that the monitor can thin the stream by that much.

Windows of a series, frames of a video and runs of one subject show as autocorrelation. Near-copies in any order show as
a jump in the distances to a row's neighbours. Rows that are merely sorted are independent, and are told apart.
"""

import math

import numpy as np
import torch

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
