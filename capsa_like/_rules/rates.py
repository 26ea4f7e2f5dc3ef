"""Tests for a change in the rates of events, such as the prediction of each class.

Windows of the stream are compared with all the rows before them, held-out ones included, by Fisher's exact test. For
each period P = 64, 128, …, a window starts at every multiple of P, and is tested after ¾ P and after P rows. Each test
has a weight w that is fixed in advance, and the weights sum to 1. Its evidence is w / p, so by the union bound any
evidence ever reaches 1/α with a chance of at most α. Only the counts at each period's last start are kept.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from .martingale import stakes_left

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
