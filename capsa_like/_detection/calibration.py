"""Calibrate boxes by the log odds z of their scores.

P(a box matches an object) = sigmoid(a z + b), with a > 0 so that the ranking stays (Platt, 1999)
the error of a matched box's edge ~ N(0, (size × exp(c p + d))²), where p is that probability
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._errors import DataError
from .._runtime.state import stored
from .._stages.cross_validation import minimise
from .matching import edge_scales

_MIN_MATCHES = 10
_MIN_ERROR = 1e-4  # of a box's size, so that exact boxes have a finite log variance


@stored("box calibration")
@dataclass(frozen=True)
class BoxCalibration:
    gain: float
    shift: float
    error_slope: float
    log_error: float

    @classmethod
    def fit(cls, logits: Tensor, corners: Tensor, is_matched: Tensor, true_corners: Tensor) -> Self:
        """Fit to N boxes, in float64. `true_corners` are those of the objects that the matched ones belong to."""
        if (n_matched := int(is_matched.sum())) < _MIN_MATCHES:
            raise DataError(
                f"Calibration needs at least {_MIN_MATCHES} boxes that match an object, but {n_matched} of the "
                f"{len(logits):,} in the validation data do. Pass more images, with targets as in training."
            )
        n_false = len(logits) - n_matched
        y = torch.full_like(logits, 1 / (n_false + 2)).masked_fill(is_matched, (n_matched + 1) / (n_matched + 2))
        log_gain, shift = _map_estimate(
            lambda log_a, b: F.binary_cross_entropy_with_logits(log_a.exp() * logits + b, y, reduction="sum")
        )
        p = (log_gain.exp() * logits[is_matched] + shift).sigmoid()
        errors = (true_corners - corners[is_matched]) / edge_scales(corners[is_matched])
        squares = errors.square().mean(1).clamp(min=_MIN_ERROR**2)
        pooled = squares.mean().log() / 2

        def edges_nll(c: Tensor, d: Tensor) -> Tensor:
            log_std = c * (p - p.mean()) + d + pooled
            return (log_std + squares / (2 * log_std).exp() / 2).sum()

        slope, offset = _map_estimate(edges_nll)
        return cls(float(log_gain.exp()), float(shift), float(slope), float(offset + pooled - slope * p.mean()))

    def logits(self, raw: Tensor) -> Tensor:
        return self.gain * raw + self.shift

    def box_std(self, logits: Tensor, corners: Tensor) -> Tensor:
        """Return the standard deviation of each edge, (N, 4), from the calibrated logits."""
        return edge_scales(corners) * (self.error_slope * logits.sigmoid() + self.log_error).exp()[:, None]


def _map_estimate(nll: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return the most probable values of two parameters. The first has a standard normal prior, and the second none."""
    start = torch.zeros(2, dtype=torch.float64, device="cpu")
    return minimise(lambda parameters: nll(*parameters) + parameters[0].square() / 2, start)
