"""The bounds of a span of tokens."""

from typing import Any

import torch
from torch import Tensor

from .._errors import DataError


def bounds_of(start: Any, end: Any, real: Tensor) -> tuple[Tensor, Tensor]:
    """Both as (spans, 1). `real` marks the tokens that are not padding, (rows, tokens). A lone row takes many spans."""
    bounds = [torch.as_tensor(torch.nan if own is None else own, device=real.device) for own in (start, end)]
    real = real.expand(max(map(Tensor.numel, bounds)), -1) if len(real) == 1 else real
    rows, width = real.shape
    if any(own.is_floating_point() or own.numel() not in (1, rows) for own in bounds):
        raise DataError(f"start and end must each be a token's position, or one for each of the {rows} rows.")
    first, past = (own.long().reshape(-1, 1).expand(rows, 1) for own in bounds)
    inside = (first >= 0) & (first < past) & (past <= width)
    inside &= real.gather(1, first.clamp(0, width - 1)) & real.gather(1, (past - 1).clamp(0, width - 1))
    if not inside.all():
        row = int((~inside).nonzero()[0, 0])
        raise DataError(
            f"The span from {int(first[row])} to {int(past[row])} is empty, or leaves the {int(real[row].sum())} real "
            f"tokens of row {row}. As in a slice, end is one past the last token."
            + " For a model's end position, add 1."
            * bool(first[row] == past[row])
        )
    return first, past
