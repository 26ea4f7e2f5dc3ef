"""A test martingale for a change in a stream of scores, at an unknown row.

Order statistics of n held-out scores cut each score's range into bins. If nothing changes, the stream's bins are
exactly a Pólya urn: after t rows, the next falls in bin b with chance q_b = (gaps_b + count_b) / (n + 1 + t), where
gaps_b is the number of gaps between held-out scores that the bin spans. So the reference grows with the stream, in a
table of counts. A bet is a ratio r over the bins, and pays r_b / Σ q r, whose expectation is 1.

Each bet starts at every row j with a stake π_j, and the stakes sum to 1. So the wealth is a martingale that starts at
1, and by Ville's inequality it ever reaches 1/α with a chance of at most α. Each score has a separate martingale.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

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
