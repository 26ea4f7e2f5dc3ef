"""The user's judgement of answers, and how well a score ranks them by it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._data.arrays import is_array, to_tensor
from .._errors import DataError
from .._likelihoods.likelihood import IGNORED, is_out_of_scope


def quality_of(given: Any, rows: int) -> Tensor:
    """(rows,) in float64, with NaN for an answer that was not judged."""
    if given is None:
        raise DataError("This needs each answer's quality: True or False, or a number from 0 to 1.")
    batches = isinstance(given, Sequence) and len(given) and (is_array(given[0]) or isinstance(given[0], list))
    parts = [to_tensor(part, "The qualities").cpu() for part in (given if batches else [given])]
    own = torch.cat([part.double().flatten().masked_fill(is_out_of_scope(part).flatten(), 0) for part in parts])
    if len(own) != rows:
        raise DataError(f"Each of the {rows:,} answers needs one quality, but there are {len(own):,} values.")
    own = own.masked_fill(own == IGNORED, torch.nan)
    if not len(judged := own[~own.isnan()]):
        raise DataError("No answer was judged: every quality is NaN or -100.")
    if judged.min() < 0 or judged.max() > 1 + 1e-6:
        raise DataError(
            f"A quality is True or False, or a number from 0 to 1, but these span {judged.min():g} to "
            f"{judged.max():g}. Scale them."
        )
    return own.clamp(max=1)


def is_binary(quality: Tensor) -> bool:
    return bool(((quality == 0) | (quality == 1) | quality.isnan()).all())


def require_varied(quality: Tensor, what: str) -> None:
    if quality.min() == quality.max():
        raise DataError(f"All {len(quality):,} answers have the quality {quality[0]:g}, so {what}. Judge more of them.")


def require_scored(scores: Tensor) -> Tensor:
    if rows := scores.reshape(len(scores), -1).isnan().any(1).nonzero()[:, 0].tolist():
        raise DataError(f"The scores are NaN in {len(rows)} answers, first in row {rows[0]}. Leave them out.")
    return scores


def prediction_rejection_ratio(doubt: Tensor, quality: Tensor) -> float:
    """1 for the best order of rejection and 0 for a random one (Malinin and Gales, 2021).

    The area is the mean quality of the answers that are kept, averaged over rejecting none up to half of them.
    """

    def gain(order_by: Tensor) -> Tensor:
        _, group, counts = order_by.unique(return_inverse=True, return_counts=True)
        ranked = (group.bincount(quality) / counts).repeat_interleave(counts)  # tied answers share their mean
        kept = ranked.cumsum(0) / torch.ones_like(ranked).cumsum(0)
        return kept[-max(2, len(kept) // 2) :].mean() - quality.mean()

    return float(gain(doubt) / gain(-quality))
