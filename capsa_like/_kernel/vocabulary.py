"""Thousands of classes with independent Gaussian logits N(μₖ, vₖ): the likeliest are drawn, and the tail is one class.

The tail's weight T = Σ exp(zₖ) has the mean Σ exp(μₖ + vₖ/2), of which class k has the share wₖ. T is taken as the
log-normal with that mean and with T's variance (Fenton, 1960), so log T has the variance s² = log(1 + Σ wₖ² expm1(vₖ)).
By the chain rule, the choice within the tail then adds p̄_T H(w) to `total`, and p̄_T (Σ wₖvₖ − s²) / 2 to `epistemic`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime import budgets
from .chunked import in_chunks
from .covariance import safe_sqrt
from .draws import from_draws
from .output import UncertaintyOutput, map_fields
from .terms import LOG_ZERO, Family, of_classes

_WIDEST = 0.5  # s², past which T is too far from a log-normal


def from_common_classes(
    mean: Tensor, variances: Tensor, normal: Tensor, source: str, whole: Callable[[Tensor], UncertaintyOutput]
) -> UncertaintyOutput:
    """`mean` and `variances` are (P, C), and `normal` is (S, C). `whole` draws every class of some positions."""

    def split(rows: slice) -> UncertaintyOutput:
        out, spread = _with_one_tail(mean[rows], variances[rows], normal, source)
        (rough,) = (spread > _WIDEST).nonzero(as_tuple=True)
        if not len(rough):
            return out
        return map_fields(lambda own, other: own.index_put((rough,), other), out, whole(rough + rows.start))

    return in_chunks(split, len(mean), cost=mean.shape[1])


def _with_one_tail(mean: Tensor, variances: Tensor, normal: Tensor, source: str) -> tuple[UncertaintyOutput, Tensor]:
    """Also gives s², (P,)."""
    lifted = mean.add(variances, alpha=0.5).clamp_min_(LOG_ZERO)
    heights, top = lifted.topk(budgets.DRAWN_CLASSES + 1)
    common, first_of_tail = top[:, :-1], top[:, -1:]
    log_shares = lifted.scatter(1, common, LOG_ZERO).log_softmax(1)
    shares, growth = log_shares.exp(), variances.clamp(max=80).exp()
    spread = (shares.square() * (growth - 1)).sum(1, keepdim=True).log1p()
    centres = torch.cat([mean.gather(1, common), heights[:, -1:] - log_shares.gather(1, first_of_tail) - spread / 2], 1)
    stds = safe_sqrt(torch.cat([variances.gather(1, common), spread], 1))
    drawn = from_draws(torch.addcmul(centres, stds, normal[:, top]), [source], Family.CATEGORICAL, None)

    tail, tail_std = drawn.prediction[:, -1:], drawn.prediction_std[:, -1:]
    within = tail[:, 0] * ((shares * variances).sum(1) - spread[:, 0]).clamp(min=0) / 2
    aleatoric = drawn.aleatoric + (-tail[:, 0] * (shares * log_shares).sum(1) - within).clamp(min=0)
    log_mean = (log_shares + drawn.logits[:, -1:]).scatter_(1, common, drawn.logits[:, :-1])
    # E pₖ² = wₖ² E p_T² exp(vₖ − s²)
    std = shares * safe_sqrt(torch.addcmul(-tail.square(), growth, (tail.square() + tail_std.square()) / spread.exp()))
    std = std.scatter_(1, common, drawn.prediction_std[:, :-1])
    components = {source: drawn.epistemic + within}
    return of_classes(log_mean, std, aleatoric, components), spread[:, 0]
