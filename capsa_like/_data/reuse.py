"""The sketch of the validation rows that fits of format 5 hold. It hashes inputs, so it cannot be converted.

It is a count sketch: each row added ±1 to one bucket. Read back, a row of the fit gives 1 and a new row 0, under noise
that hides any single row, but not a set. A call puts those readings in the result's extras.
"""

import math

import torch
from torch import Tensor

from .._kernel.output import UncertaintyOutput

EXTRAS = NAME, OPTIMISM = "reused", "optimism"
_TOLERATED, _DEVIATIONS = 0.25, 4


def extras_of(ids: Tensor, table: Tensor, natural: float, optimism: float | None) -> dict[str, Tensor]:
    ids = ids.to(table.device)
    buckets, signs = (ids >> 20) % len(table), 2 * ((ids >> 19) & 1) - 1
    found = table[buckets] * signs - natural
    return {NAME: found} | ({} if optimism is None else {OPTIMISM: torch.full_like(found, optimism)})


def optimism_of(out: UncertaintyOutput) -> float:
    """How many times larger the residuals of new rows are than these. It is infinite if that is unknown."""
    if (found := out.extras.get(NAME)) is None or len(found) < 2:
        return 1.0
    distinct = len(out.logits.reshape(len(out), -1)[:, :64].unique(dim=0))
    if found.mean() <= max(_TOLERATED, _DEVIATIONS * float(found.std()) / distinct**0.5):
        return 1.0
    return float(out.extras[OPTIMISM][0]) if OPTIMISM in out.extras else math.inf
