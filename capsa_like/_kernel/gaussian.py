"""Thousands of classes with independent Gaussian logits N(μₖ, vₖ): the likeliest are drawn, and the tail is one class.

The tail's weight T = Σ exp(zₖ) has the mean Σ exp(μₖ + vₖ/2), of which class k has the share wₖ. T is taken as the
log-normal with that mean and with T's variance (Fenton, 1960), so log T has the variance s² = log(1 + Σ wₖ² expm1(vₖ)).
By the chain rule, the choice within the tail then adds p̄_T H(w) to `total`, and p̄_T (Σ wₖvₖ − s²) / 2 to `epistemic`.

The decomposition of logits distributed as N(mean, V), without drawing.

The mutual information Σₖ E[pₖ log(pₖ / p̄ₖ)] needs only the marginal of each
pₖ = sigmoid(lₖ), with lₖ the log odds of class k against the rest. lₖ is taken as Gaussian, which is exact for two
classes and at small variance, and integrated on a fixed grid.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import budgets
from .._runtime.torch_private import can_branch_cheaply
from .covariance import Covariance, safe_sqrt
from .decomposition import LOG_ZERO, Family, divergence, from_draws, of_classes, of_labels
from .layout import in_chunks
from .output import UncertaintyOutput, map_fields

_NODES = 33
_WIDEST_STD = 12.0  # the widest logit distribution that the nodes resolve
_RARE = -6.0  # the log of the relative error that a rare class's probability may have. Its variance may have e⁻³


def from_gaussian(mean: Tensor, covariance: Covariance, source: str, family: Family) -> UncertaintyOutput:
    """`mean` is (P, C)."""
    sorts = has_long_tail(mean, family)

    def split(rows: slice) -> UncertaintyOutput:
        own, part = mean[rows], covariance.at(rows)
        if family is not Family.CATEGORICAL:
            std = safe_sqrt(part.variances()).flatten()[None]
            found = _integrate(torch.stack([own.flatten(), -own.flatten()]), std)
        else:
            found = (_common_and_rare if sorts else _all_classes)(*_one_against_rest(own, part))
        return of_labels(found.log_mean, found.std, found.aleatoric, {source: found.epistemic}, family, own.shape)

    return in_chunks(split, mean.shape[0], cost=mean.shape[1] * (2 if sorts else _NODES))


def has_long_tail(mean: Tensor, family: Family) -> bool:
    """Whether it pays to tell the common classes from the rare ones, which takes a look at their values."""
    many = family is Family.CATEGORICAL and mean.shape[1] > budgets.INTEGRATED_CLASSES
    return many and can_branch_cheaply(mean) and len(mean) > 0


class _Marginals(NamedTuple):
    log_mean: Tensor
    """log p̄, (C, P)."""
    std: Tensor
    aleatoric: Tensor
    """(P,)"""
    epistemic: Tensor
    lowered: Tensor
    """What `_normalise` took from the log odds of all but the top class, (1, P)."""


def _one_against_rest(mean: Tensor, covariance: Covariance) -> tuple[Tensor, Tensor, Tensor]:
    """Mean and variance of lₖ = zₖ − logsumexp(the others) to first order in z, (P, C), and the top class, (P, 1)."""
    covariance = covariance.precise()
    own, top = covariance.variances(), mean.argmax(1, keepdim=True)
    logits = mean.to(own.dtype).clamp(min=LOG_ZERO)

    def against(mixture: Tensor) -> Tensor:  # Var(zₖ − mixture·z)
        cross = covariance.times(mixture)
        return own.sub(cross, alpha=2).add_((mixture * cross).sum(1, keepdim=True))

    # Dividing by 1 − pₖ is safe for all but the top class, which gets the others' softmax directly.
    others = logits.scatter(1, top, -math.inf)
    log_shares = others.log_softmax(1)
    lead = logits.gather(1, top) - others.amax(1, keepdim=True) + log_shares.amax(1, keepdim=True)
    shares = log_shares.exp()
    p = shares * torch.sigmoid(-lead)
    rest = 1 - p
    odds = (log_shares + F.logsigmoid(-lead)).sub_(rest.log()).scatter_(1, top, lead)
    variance = against(p.scatter(1, top, lead.sigmoid())) / (rest * rest)
    variance = variance.scatter_(1, top, against(shares).gather(1, top))
    return odds.to(mean.dtype), variance.to(mean.dtype), top


def _all_classes(odds: Tensor, variance: Tensor, top: Tensor) -> _Marginals:
    is_top = torch.arange(odds.shape[1], device=odds.device)[:, None] == top.T
    return _integrate(odds.T.contiguous(), safe_sqrt(variance).T.contiguous(), is_top)


def _common_and_rare(odds: Tensor, variance: Tensor, top: Tensor) -> _Marginals:
    """Only the common classes of a vocabulary go on the grid. For a rare one sigmoid(l) is eˡ, which is log-normal.

    With l ~ N(μ, v): p̄ = exp(μ + v/2), E p log p = p̄ (μ + v), and Var p = p̄² expm1(v). The relative errors are
    about exp(μ + 3v/2) for the first two, and exp(μ + 5v/2) for the last.
    """
    error = odds.add(variance, alpha=1.5).add_((variance - 3).relu_())
    rows, classes = (error > _RARE).scatter_(1, top, True).nonzero(as_tuple=True)
    slots = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows.contiguous(), rows.contiguous())

    def packed(values: Tensor, padding: float) -> Tensor:
        return values.new_full((int(slots.max()) + 1, len(odds)), padding).index_put_((slots, rows), values)

    log_mean = odds.add(variance, alpha=0.5).index_put_((rows, classes), odds.new_tensor(LOG_ZERO))
    p = log_mean.exp()
    found = _integrate(
        packed(odds[rows, classes], LOG_ZERO),
        packed(safe_sqrt(variance[rows, classes]), 0),
        packed(classes == top[rows, 0], False),
        rare_mass=p.sum(1),
    )
    log_mean, p = log_mean - found.lowered.T, p * torch.exp(-found.lowered.T)
    epistemic = (p * variance).sum(1) / 2
    aleatoric = -(p * log_mean).sum(1) - epistemic
    std = p * safe_sqrt(variance.clamp(max=80).expm1())
    return _Marginals(
        log_mean.index_put((rows, classes), found.log_mean[slots, rows]).T,
        std.index_put_((rows, classes), found.std[slots, rows]).T,
        found.aleatoric + aleatoric,
        found.epistemic + epistemic,
        found.lowered,
    )


def _integrate(odds: Tensor, std: Tensor, top: Tensor | None = None, rare_mass: Tensor | None = None) -> _Marginals:
    """Of classes with these log odds, (C, P). With the mask of the `top` class, their probabilities sum to 1."""
    nodes = torch.linspace(-6, 6, _NODES, dtype=odds.dtype, device=odds.device)[:, None, None]
    weights = torch.softmax(-nodes.square() / 2, 0)
    # Past the widest std a sigmoid is a step: p̄ depends only on odds / std, and its entropy falls as 1 / std.
    temper = _WIDEST_STD / std.clamp(min=_WIDEST_STD)
    log_odds = torch.addcmul(temper * odds.clamp(LOG_ZERO, -LOG_ZERO), temper * std, nodes)
    lowered = odds.new_zeros(())
    if top is not None:
        lead_lowered, lowered = _normalise(log_odds, weights, top, rare_mass)
        log_odds = log_odds - torch.where(top, lead_lowered, lowered)
    log_p = F.logsigmoid(log_odds)
    peak = log_p.detach()[-1]
    weighted = weights * (log_p - peak).exp()
    log_mean = peak + torch.log(weighted.sum(0) / weights.sum())
    entropy = (peak.exp() * (weighted * log_p).sum(0)).abs()
    terms, excess = divergence(log_p - log_mean)
    epistemic = log_mean.exp() * (weights * terms).sum(0).clamp(min=0) + (1 - temper) * entropy
    spread_of_p = log_mean.exp() * safe_sqrt((weights * (excess - (weights * excess).sum(0)).square()).sum(0))
    return _Marginals(log_mean, spread_of_p, (temper * entropy).sum(0), epistemic.sum(0), lowered)


def _normalise(log_odds: Tensor, weights: Tensor, top: Tensor, rare_mass: Tensor | None) -> tuple[Tensor, Tensor]:
    """How far to lower the top class's log odds, and the others', until the mean probabilities sum to 1.

    The first order misses that noise raises a logsumexp on average. The top class is lowered by c. The others
    are lowered by c·√(1 − p̄_top), since their odds are already exact when the top class has all the mass.
    Newton's method solves log Σ p̄_others = log(1 − p̄_top) for c; only its last step needs a gradient.
    """
    tiny = torch.finfo(log_odds.dtype).tiny ** 0.5
    lead, others = (log_odds * top).sum(1, keepdim=True), log_odds + LOG_ZERO * top.to(log_odds.dtype)

    def mass(odds: Tensor, more: Tensor | float) -> tuple[Tensor, Tensor]:  # Σ p̄, and the slope of its log
        p = torch.sigmoid(odds)
        weighted = weights * p
        total = weighted.sum(0).sum(0) + more  # in two steps, as a sum onto a short last axis is slow
        return total, (weighted.addcmul(weighted, p, value=-1).sum(0).sum(0) + more) / total

    def newton(c: Tensor) -> Tensor:
        miss, miss_slope = mass(c - lead, tiny)
        lowered = c * (share := miss.sqrt())
        taken, taken_slope = mass(others - lowered, tiny if rare_mass is None else tiny + rare_mass / lowered.exp())
        slope = miss_slope + taken_slope * share * (1 + c.clamp(min=0) * miss_slope / 2)
        return ((taken / miss).log() / slope.detach()).clamp(-10, 10)

    c = torch.zeros_like(lead[0])
    with torch.no_grad():
        for _ in range(6):
            c = c + (step := newton(c))
            if can_branch_cheaply(c.T) and not (step.abs() > 1e-4).any():
                break
    c = c + newton(c)
    return c, c * mass(c - lead, tiny)[0].sqrt()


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
