"""Whether the rows that a rule is fitted on are ones that the wrapper's results were shaped by.

Such a fit keeps a count sketch of its rows' hashes: each row adds ±1 to one bucket, which it shares with another on
average. Read back, a row of the fit gives 1 and a new row 0, under noise that hides any single row, but not a set.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._errors import DataError
from .._kernel.output import UncertaintyOutput

EXTRAS = NAME, OPTIMISM = "reused", "optimism"
_ROWS_A_BUCKET, _MOST_BUCKETS = 2, 2**15
_TOLERATED, _DEVIATIONS = 0.25, 4


def sketch_of(ids: Tensor, optimism: float) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`optimism` is as `Learner.optimism`. Rows that repeat will come again by nature, so their part is taken off."""
    distinct, counts = ids.unique(return_counts=True)
    table = torch.zeros(min(_MOST_BUCKETS, 1 + len(distinct) // _ROWS_A_BUCKET), device=ids.device)
    buckets, signs = _places(distinct, len(table))
    table.index_add_(0, buckets, signs.to(table))
    natural = float((table[buckets] * signs * counts)[counts > 1].sum() / len(ids))
    return {"table": table}, {"natural": natural, OPTIMISM: optimism if math.isfinite(optimism) else None}


def extras_of(ids: Tensor, table: Tensor, natural: float, optimism: float | None) -> dict[str, Tensor]:
    buckets, signs = _places(ids.to(table.device), len(table))
    found = table[buckets] * signs - natural
    return {NAME: found} | ({} if optimism is None else {OPTIMISM: torch.full_like(found, optimism)})


def _places(ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    return (ids >> 20) % size, 2 * ((ids >> 19) & 1) - 1


def optimism_of(out: UncertaintyOutput, who: str) -> float:
    """How many times larger the residuals of new rows are than these, in standard deviations. Raises if unknown."""
    if (found := out.extras.get(NAME)) is None or len(found) < 2:
        return 1.0
    distinct = len(out.logits.reshape(len(out), -1)[:, :64].unique(dim=0))
    if found.mean() <= max(_TOLERATED, _DEVIATIONS * float(found.std()) / distinct**0.5):
        return 1.0
    if OPTIMISM in out.extras:
        return float(out.extras[OPTIMISM][0])
    raise DataError(
        "The wrapper learnt what is familiar from these very rows, as it had no training data. They look safer than "
        f"later rows will, so {who} would break its promise. Give the wrapper's fit the training data too, or split "
        "the held-out rows between the two."
    )
