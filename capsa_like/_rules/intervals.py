"""Conformal intervals for real targets: the nonconformity score, and the interval that a threshold on it gives.

A target y scores s = max(lower − y, y − upper) / σ, so a threshold t gives [lower − t σ, upper + t σ], clipped to the
bounds. For a model of quantiles, lower and upper are two of its outputs, and σ = 1. Otherwise σ² = total, and both are
one point: midway between the predictive quantiles at (1 ± coverage) / 2. Without a fitted shape, that is the mean.
"""

import math
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._core.labelled import Labelled
from .._data.batches import is_array, to_tensor
from .._data.targets import squeezed
from .._errors import DataError, OptionError
from .._kernel.output import with_fields
from .nonconformity import ADAPTIVE, checked_scale, ratio
from .result_view import ResultView, Score

Bounds = tuple[float | None, float | None]

_RELATIVE_ROUNDING = 8 * torch.finfo(torch.float32).eps


class Interval(NamedTuple):
    """The ends that a threshold widens, its unit σ, and the least and the greatest possible target."""

    lower: Tensor
    upper: Tensor
    sigma: Tensor
    least: float
    greatest: float

    @classmethod
    def of(
        cls, view: ResultView, score: Score, coverage: float, bounds: Bounds | None, shape: str, *, on_host: bool
    ) -> Self:
        """Start from the view's result, with `shape` as its `residual_shape`."""
        if score == ADAPTIVE:
            raise OptionError(f'score="adaptive" is for classes, but out has task={view.out.task!r}. Leave it out.')
        out = view.out if on_host else view.on_device
        lower, upper, variance = view.likelihood.interval(out, coverage)
        if shape:
            quantiles = with_fields(out, residual_shape=shape).quantile([(1 - coverage) / 2, (1 + coverage) / 2])
            lower = upper = quantiles.mean(-1)
        if score is not None:
            variance = checked_scale(view, view.values(score)).to(variance)
            if variance.shape != lower.shape:
                variance = variance.mean(view.layout.axis, keepdim=True)
        least, greatest = _limits(bounds)
        return cls(lower, upper, variance.sqrt(), max(least, view.likelihood.min_target), greatest)

    def with_ends(self, intervals: Any) -> Self:
        """Take the user's `(lower, upper)` as the ends."""
        ends = list(intervals) if isinstance(intervals, tuple | list) or is_array(intervals) else []
        ends = [to_tensor(end, "The ends of intervals").detach().to(self.lower) for end in ends]
        if [squeezed(end.shape) for end in ends] != [squeezed(self.lower.shape)] * 2:
            raise DataError(f"intervals must be the rule's (lower, upper), each of shape {tuple(self.lower.shape)}.")
        if (ends[0] > ends[1].reshape_as(ends[0])).any():
            raise DataError("intervals must be the rule's (lower, upper), but a lower end is above its upper end.")
        return self._replace(lower=ends[0].reshape_as(self.lower), upper=ends[1].reshape_as(self.lower))

    def scores(self, labelled: Labelled, dtype: torch.dtype) -> Tensor:
        """Return how many units σ each target lies outside the interval, (P, L, 1). `dtype` is the user's result's."""
        layout = labelled.layout
        y = layout.restore(labelled.targets)
        too_low, too_high = y < _rounded_down(self.least, dtype), y > _rounded_up(self.greatest, dtype)
        if (outside := y[too_low | too_high]).numel():
            raise DataError(
                f"{len(outside):,} of the targets, such as {outside[0]:g}, lie outside bounds=({self.least:g}, "
                f"{self.greatest:g}), where no interval can cover them. Give the bounds in the targets' units."
            )
        # An interval that lies beyond a bound is clipped to it, and then covers a target that is on it.
        middle = (self.lower + self.upper) / 2
        y = middle.where(middle.clamp(self.least, self.greatest) == y, y)
        scores = layout.flatten(ratio((self.lower - y).maximum(y - self.upper), self.sigma))
        return scores[:, : layout.n_outputs if self.lower.shape == y.shape else 1, None]  # quantiles share one target

    def widened(self, cutoff: Tensor, has_slack: Tensor) -> tuple[Tensor, Tensor]:
        """Move both ends outwards by cutoff × σ, and clip them to the bounds.

        The ends round in proportion to their size, not to σ, so with `has_slack` they gain a few float32 ulps.
        """
        lower, upper = self.lower, self.upper
        widening = cutoff.to(lower) * self.sigma + has_slack.to(lower) * _RELATIVE_ROUNDING * lower.abs()
        widening = widening.maximum((lower - upper) / 2)  # a negative threshold narrows it to its middle at most
        bounds = self.least, self.greatest  # which round outwards, so that a target on one stays covered
        lower = (lower - widening).clamp(*(_rounded_down(bound, lower.dtype) for bound in bounds))
        upper = (upper + widening).clamp(*(_rounded_up(bound, upper.dtype) for bound in bounds))
        return lower, upper.maximum(lower)  # rounding can put the lower end above it


def check_bounds(bounds: Any) -> Bounds | None:
    """Return the bounds as a pair of floats, with `None` for a side that is open."""
    if bounds is None:
        return None
    ends = [end.tolist() if is_array(end) else end for end in bounds] if isinstance(bounds, tuple | list) else []
    if len(ends) == 2 and all(end is None or isinstance(end, Real) for end in ends):
        least, greatest = _limits((ends[0], ends[1]))
        if least < greatest:
            return None if math.isinf(least) else least, None if math.isinf(greatest) else greatest
    raise OptionError(f"bounds must be the least and the greatest target, as in (0, None) or (0, 1), not {bounds!r}.")


def _limits(bounds: Bounds | None) -> tuple[float, float]:
    least, greatest = bounds or (None, None)
    return -math.inf if least is None else float(least), math.inf if greatest is None else float(greatest)


def _rounded_up(bound: float, dtype: torch.dtype) -> float:
    """Return the least number of this dtype that is not below the bound."""
    nearest = torch.tensor(bound, dtype=dtype, device="cpu")
    return float(nearest if float(nearest) >= bound else nearest.nextafter(nearest.new_tensor(math.inf)))


def _rounded_down(bound: float, dtype: torch.dtype) -> float:
    return -_rounded_up(-bound, dtype)
