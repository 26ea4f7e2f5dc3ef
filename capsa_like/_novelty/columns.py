"""How unusual the most unusual value in a table's row is, from a histogram of each column.

A column of ids has a bin for each id. Any other has even bins between its extreme quantiles. Each has three more: for
lower values, for higher ones, and for NaN. A bin's score is −log of the share of rows in bins that are as rare.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._features.sample import Table

_MOST_IDS = 2**14
_MOST_UNSEEN = 0.05  # the share of rows with an id of their own, past which a column's ids are no categories
_FEWEST_BINS, _MOST_BINS = 4, 32
_OUTSIDE = 4  # values on each side that lie beyond the even bins
_ROUNDING = 0.005  # of a value, as in bfloat16
_RANGE = 12  # steps across a column's bins, in which the distance beyond them is measured


class _Histogram(NamedTuple):
    low: float
    width: float
    n_bins: int
    scores: Tensor


def histograms(table: Tensor) -> Table:
    """What `column_scores` compares with, from the in-distribution rows (rows, columns)."""
    lows, widths, sizes, scores = zip(*map(_histogram, table.to("cpu", torch.float64).T), strict=True)
    lengths = torch.tensor(list(map(len, scores)), device=table.device)
    bins = {"column lows": lows, "column widths": widths, "column bins": sizes}
    found = {name: table.new_tensor(values) for name, values in bins.items()}
    return found | {"column starts": lengths.cumsum(0) - lengths, "column scores": torch.cat(scores).to(table)}


def column_scores(table: Tensor, reference: Table) -> Tensor:
    """The score of each value, (rows, columns). It goes on rising with the distance beyond a column's bins."""
    places, n_bins = (table - reference["column lows"]) / reference["column widths"], reference["column bins"]
    beyond = (places - n_bins).maximum(-places).clamp(min=0).nan_to_num(0, 1e30)
    scores = reference["column scores"][reference["column starts"] + _bins(places, n_bins)]
    return scores + 2 * (beyond * (_RANGE / n_bins)).log1p()


def _bins(places: Tensor, n_bins: Tensor) -> Tensor:
    """0 for NaN, 1 for lower values, then the even bins, and one for higher values."""
    return (places.minimum(n_bins).clamp(min=-1).floor() + 2).nan_to_num(0).long()


def _histogram(column: Tensor) -> _Histogram:
    ordered = column[column.isfinite()].sort().values if column.isfinite().any() else column.new_zeros(1)
    unseen = (ordered.unique_consecutive(return_counts=True)[1] == 1).sum() / len(column)
    if ordered.equal(ordered.round()) and ordered[-1] - ordered[0] < _MOST_IDS and unseen <= _MOST_UNSEEN:
        low, width, n_bins = float(ordered[0]) - 0.5, 1.0, int(ordered[-1] - ordered[0]) + 1
    else:
        outside = min(_OUTSIDE, len(ordered) // 20)
        low, high = float(ordered[outside]), float(ordered[-1 - outside])
        slack = min(_ROUNDING * max(abs(low), abs(high)), (high - low) / 100 or torch.inf) + 1e-12
        n_bins = int(min(_MOST_BINS, max(_FEWEST_BINS, len(ordered) ** 0.5 / 2)))
        low, width = low - slack, (high - low + 2 * slack) / n_bins
    places = ((values - low) / width for values in (column, column.bfloat16().double()))  # a cast is no news
    each = [_bins(place, column.new_tensor(n_bins)).bincount(minlength=n_bins + 3) for place in places]
    counts = each[0] if width == 1 else torch.maximum(*each)
    rarest_first = each[0].sort().values
    as_rare = torch.searchsorted(rarest_first, counts + 1, right=True)  # a new row would raise its bin's count by 1
    rows = torch.cat([rarest_first.new_zeros(1), rarest_first.cumsum(0)])[as_rare]
    return _Histogram(low, width, n_bins, -((rows + 1) / (len(column) + 1)).log())
