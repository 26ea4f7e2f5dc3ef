"""Split the uncertainty of Gaussian logits z ~ N(μ, V), as the Laplace approximation gives them with V = J Σ Jᵀ.

`from_gaussian` takes no draws. The mutual information Σₖ E[pₖ log(pₖ / p̄ₖ)] needs only the marginal of each
pₖ = sigmoid(lₖ), with lₖ the log odds of class k against the rest. lₖ is taken as Gaussian, and integrated on a fixed
grid. That is exact for two classes, and at small V, where it gives ½ tr((diag p − ppᵀ) V): Theorem 1 of Jain and Bates.

`from_second_order` is that limit itself, which costs next to nothing where V is small enough.

`from_common_classes` does take draws, but of a large vocabulary's likeliest classes only.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import budgets
from .._runtime.torch_private import can_branch_cheaply
from .covariance import Covariance, safe_sqrt, variances_against
from .decomposition import LOG_ZERO, Family, categorical_output, class_first_output, from_draws, kl_terms
from .layout import in_chunks
from .output import UncertaintyOutput, map_fields

_MIN_VARIANCE, _MAX_VARIANCE = 1e-30, 1e37  # so that dividing by it, and multiplying, stay finite in float32
_GRID_NODES = 33
_MAX_GRID_STD = 12.0  # the widest distribution of log odds that the grid resolves
_RARE_LOG_ERROR = -6.0  # a rare class's probability may have a relative error of e⁻⁶, and its variance one of e⁻³
_MAX_TAIL_VARIANCE = 0.5  # of log T, past which the tail's weight T is too far from a log-normal


class _Marginals(NamedTuple):
    """The integrals for K classes of N problems."""

    log_mean: Tensor  # log p̄, (K, N)
    std: Tensor  # of p, (K, N)
    aleatoric: Tensor  # (N,)
    epistemic: Tensor  # (N,)
    shift: Tensor  # what normalising subtracted from the log odds of all but the top class, (1, N)


def from_gaussian(mean: Tensor, covariance: Covariance, source: str, family: Family) -> UncertaintyOutput:
    """Decompose logits distributed as N(mean, covariance), by integration. `mean` is (P, C)."""
    long_tail = has_long_tail(mean, family)

    def split(rows: slice) -> UncertaintyOutput:
        logits, chunk_covariance = mean[rows], covariance.at(rows)
        if family is Family.CATEGORICAL:
            integrate = _integrate_common_classes if long_tail else _integrate_all_classes
            marginals = integrate(*_one_against_rest(logits, chunk_covariance))
        else:
            logit_std = safe_sqrt(chunk_covariance.variances()).flatten()[None]
            marginals = _integrate(torch.stack([logits.flatten(), -logits.flatten()]), logit_std)
        log_mean, std, aleatoric, epistemic, _ = marginals
        return class_first_output(log_mean, std, aleatoric, {source: epistemic}, family, logits.shape)

    return in_chunks(split, mean.shape[0], cost=mean.shape[1] * (2 if long_tail else _GRID_NODES), device=mean.device)


def from_second_order(mean: Tensor, covariance: Covariance, source: str, family: Family) -> UncertaintyOutput:
    """Decompose logits distributed as N(mean, covariance), by an expansion that is exact to second order in V."""
    if family is Family.CATEGORICAL:
        log_p = mean.log_softmax(1)
        p, log_mean, std, aleatoric, epistemic = _expand(log_p, covariance.centred_variances(log_p.exp()))
        return categorical_output(p, log_mean, std, aleatoric, {source: epistemic})
    log_p = F.logsigmoid(torch.stack([mean, -mean], -1).flatten(0, 1))
    variances = covariance.variances().clamp(max=_MAX_VARIANCE).reshape(-1, 1) * (2 * log_p).exp().flip(1)
    _, log_mean, std, aleatoric, epistemic = _expand(log_p, variances)
    return class_first_output(log_mean.T, std.T, aleatoric, {source: epistemic}, family, mean.shape)


def _expand(log_p: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return p̄, log p̄, the std of p, `aleatoric` and `epistemic`, from log p and vₖ = Var(zₖ − p·z), both (N, K).

    To second order, and for a rare class at any v, p̄ₖ ∝ pₖ exp(vₖ / 2) and the information is I = ½ Σ p̄ₖvₖ. A far input
    can have a large v, so each has a form that agrees with that at small v and stays close to draws at large v:

        −log p̄ₖ = tₖ (gₖ − tₖvₖ / 2 + 1.25 (1 − tₖ) √vₖ) + constant,   gₖ = −log pₖ,   tₖ = min(gₖ / vₖ, 1)
        epistemic = total · tanh(I / total),   I = Σ log(1 + 6 p̄ₖvₖ) / 12

    The first two terms are the Chernoff bound on class k's chance to come out on top. The third stands for the factor
    that this bound leaves out of a Gaussian's tail, and was fitted to draws of 2 to 10 classes. The 6 makes the next
    term of the information's expansion exact too, for two equally likely classes.
    """
    gaps, variances = (-log_p).clamp(max=-LOG_ZERO), variances.clamp(_MIN_VARIANCE, _MAX_VARIANCE)
    t = gaps / variances.maximum(gaps)
    surprisal = t * gaps.addcmul(t, variances, value=-0.5).addcmul(1 - t, variances.sqrt(), value=1.25)

    # Summing the other classes apart from the top one keeps the digits of a confident row.
    least, top = surprisal.min(1, keepdim=True)
    log_weights = least - surprisal
    log_mean = log_weights - log_weights.exp().scatter(1, top, 0).sum(1, keepdim=True).log1p()

    mean, mean_gaps = log_mean.exp(), -log_mean
    total = (mean * mean_gaps).sum(1)
    information = (6 * mean * variances).log1p().sum(1) / 12
    epistemic = total * (information / total.clamp(min=_MIN_VARIANCE)).tanh()

    # A log-normal has Var p = p̄² expm1(v). No probability has more than p̄ (1 − p̄) = p̄² expm1(−log p̄).
    log_variances = variances.minimum(mean_gaps).clamp(torch.finfo(mean.dtype).tiny, 80)
    return mean, log_mean, mean * log_variances.expm1().sqrt(), total - epistemic, epistemic


def has_long_tail(mean: Tensor, family: Family) -> bool:
    """Whether it pays to separate the common classes from the rare ones, which means branching on their values."""
    many = family is Family.CATEGORICAL and mean.shape[1] > budgets.INTEGRATED_CLASSES
    return many and can_branch_cheaply(mean) and len(mean) > 0


def _one_against_rest(mean: Tensor, covariance: Covariance) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean and variance of lₖ = zₖ − logsumexp(the others), (P, C), and the top class, (P, 1).

    To first order in z, Var lₖ = Var(zₖ − p·z) / (1 − pₖ)².
    """
    covariance = covariance.to_float64()
    diagonal, top = covariance.variances(), mean.argmax(1, keepdim=True)
    logits = mean.to(diagonal.dtype).clamp(min=LOG_ZERO)

    # Dividing by 1 − pₖ is safe for all but the top class, which gets the others' softmax directly.
    others = logits.scatter(1, top, -math.inf)
    log_shares = others.log_softmax(1)
    top_odds = logits.gather(1, top) - others.amax(1, keepdim=True) + log_shares.amax(1, keepdim=True)
    shares = log_shares.exp()
    p = shares * torch.sigmoid(-top_odds)
    rest = 1 - p
    odds = (log_shares + F.logsigmoid(-top_odds)).sub_(rest.log()).scatter_(1, top, top_odds)
    variance = variances_against(covariance, diagonal, p.scatter(1, top, top_odds.sigmoid())) / (rest * rest)
    variance = variance.scatter_(1, top, variances_against(covariance, diagonal, shares).gather(1, top))
    return odds.to(mean.dtype), variance.to(mean.dtype), top


def _integrate_all_classes(odds: Tensor, variance: Tensor, top: Tensor) -> _Marginals:
    is_top = torch.arange(odds.shape[1], device=odds.device)[:, None] == top.T
    return _integrate(odds.T.contiguous(), safe_sqrt(variance).T.contiguous(), is_top)


def _integrate_common_classes(odds: Tensor, variance: Tensor, top: Tensor) -> _Marginals:
    """Put only the common classes on the grid. For a rare one sigmoid(l) ≈ eˡ, which is log-normal.

    With l ~ N(μ, v): p̄ = exp(μ + v/2), E p log p = p̄ (μ + v), and Var p = p̄² expm1(v). The relative errors are
    about exp(μ + 3v/2) for the first two, and exp(μ + 5v/2) for the last.
    """
    log_error = odds.add(variance, alpha=1.5).add_((variance - 3).relu_())
    rows, classes = (log_error > _RARE_LOG_ERROR).scatter_(1, top, True).nonzero(as_tuple=True)
    slots = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows.contiguous(), rows.contiguous())

    def pack(values: Tensor, padding: float) -> Tensor:  # to (K, P), for the most common classes K that a position has
        return values.new_full((int(slots.max()) + 1, len(odds)), padding).index_put_((slots, rows), values)

    log_mean = odds.add(variance, alpha=0.5).index_put_((rows, classes), odds.new_tensor(LOG_ZERO))
    p = log_mean.exp()
    common = _integrate(
        pack(odds[rows, classes], LOG_ZERO),
        pack(safe_sqrt(variance[rows, classes]), 0),
        pack(classes == top[rows, 0], False),
        rare_mass=p.sum(1),
    )
    log_mean, p = log_mean - common.shift.T, p * torch.exp(-common.shift.T)
    epistemic = (p * variance).sum(1) / 2
    aleatoric = -(p * log_mean).sum(1) - epistemic
    std = p * safe_sqrt(variance.clamp(max=80).expm1())
    return _Marginals(
        log_mean.index_put((rows, classes), common.log_mean[slots, rows]).T,
        std.index_put_((rows, classes), common.std[slots, rows]).T,
        common.aleatoric + aleatoric,
        common.epistemic + epistemic,
        common.shift,
    )


def _integrate(odds: Tensor, std: Tensor, is_top: Tensor | None = None, rare_mass: Tensor | None = None) -> _Marginals:
    """Integrate p = sigmoid(l) over l ~ N(odds, std²), both (K, N). Given `is_top`, p̄ and `rare_mass` sum to 1."""
    nodes = torch.linspace(-6, 6, _GRID_NODES, dtype=odds.dtype, device=odds.device)[:, None, None]
    weights = torch.softmax(-nodes.square() / 2, 0)
    # Past the widest std a sigmoid is a step: p̄ depends only on odds / std, and its entropy falls as 1 / std.
    shrink = _MAX_GRID_STD / std.clamp(min=_MAX_GRID_STD)
    log_odds = torch.addcmul(shrink * odds.clamp(LOG_ZERO, -LOG_ZERO), shrink * std, nodes)
    shift = odds.new_zeros(())
    if is_top is not None:
        top_shift, shift = _normalising_shifts(log_odds, weights, is_top, rare_mass)
        log_odds = log_odds - torch.where(is_top, top_shift, shift)
    log_p = F.logsigmoid(log_odds)
    peak = log_p.detach()[-1]
    weighted = weights * (log_p - peak).exp()
    log_mean = peak + torch.log(weighted.sum(0) / weights.sum())
    entropy = (peak.exp() * (weighted * log_p).sum(0)).abs()
    terms, excess = kl_terms(log_p - log_mean)
    epistemic = log_mean.exp() * (weights * terms).sum(0).clamp(min=0) + (1 - shrink) * entropy
    p_std = log_mean.exp() * safe_sqrt((weights * (excess - (weights * excess).sum(0)).square()).sum(0))
    return _Marginals(log_mean, p_std, (shrink * entropy).sum(0), epistemic.sum(0), shift)


def _normalising_shifts(
    log_odds: Tensor, weights: Tensor, is_top: Tensor, rare_mass: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return how far to lower the top class's log odds, and the others', for the mean probabilities to sum to 1.

    The first order misses that noise raises a logsumexp on average. The top class is lowered by c. The others
    are lowered by c·√(1 − p̄_top), since their odds are already exact when the top class has all the mass.
    Newton's method solves log Σ p̄_others = log(1 − p̄_top) for c; only its last step needs a gradient.
    """
    tiny = torch.finfo(log_odds.dtype).tiny ** 0.5
    top_odds = (log_odds * is_top).sum(1, keepdim=True)
    other_odds = log_odds + LOG_ZERO * is_top.to(log_odds.dtype)

    def mass(odds: Tensor, extra: Tensor | float) -> tuple[Tensor, Tensor]:  # Σ p̄ + extra, and the slope of its log
        p = torch.sigmoid(odds)
        weighted = weights * p
        total = weighted.sum(0).sum(0) + extra  # in two steps, as a sum onto a short last axis is slow
        return total, (weighted.addcmul(weighted, p, value=-1).sum(0).sum(0) + extra) / total

    def newton_step(c: Tensor) -> Tensor:
        not_top, not_top_slope = mass(c - top_odds, tiny)
        factor = not_top.sqrt()
        shift = c * factor
        others, others_slope = mass(other_odds - shift, tiny if rare_mass is None else tiny + rare_mass / shift.exp())
        slope = not_top_slope + others_slope * factor * (1 + c.clamp(min=0) * not_top_slope / 2)
        return ((others / not_top).log() / slope.detach()).clamp(-10, 10)

    c = torch.zeros_like(top_odds[0])
    with torch.no_grad():
        for _ in range(6):
            step = newton_step(c)
            c = c + step
            if can_branch_cheaply(c.T) and not (step.abs() > 1e-4).any():
                break
    c = c + newton_step(c)
    return c, c * mass(c - top_odds, tiny)[0].sqrt()


def from_common_classes(
    mean: Tensor, variances: Tensor, normal: Tensor, source: str, draw_all: Callable[[Tensor], UncertaintyOutput]
) -> UncertaintyOutput:
    """Decompose independent Gaussian logits (P, C) from standard draws `normal` (S, C), with the tail as one class.

    Where that is too rough, `draw_all(positions)` gives the result from draws of every class.
    """

    def split(rows: slice) -> UncertaintyOutput:
        out, tail_variance = _draw_with_merged_tail(mean[rows], variances[rows], normal, source)
        (rough,) = (tail_variance > _MAX_TAIL_VARIANCE).nonzero(as_tuple=True)
        if not len(rough):
            return out
        return map_fields(lambda field, exact: field.index_put((rough,), exact), out, draw_all(rough + rows.start))

    return in_chunks(split, len(mean), cost=mean.shape[1], device=mean.device)


def _draw_with_merged_tail(
    mean: Tensor, variances: Tensor, normal: Tensor, source: str
) -> tuple[UncertaintyOutput, Tensor]:
    """Draw the likeliest of the logits zₖ ~ N(μₖ, vₖ), and the rest as one class. Return the result and s², (P,).

    The tail's weight T = Σ exp(zₖ) has the mean Σ exp(μₖ + vₖ/2), of which class k has the share wₖ. T is taken as the
    log-normal with that mean and T's variance (Fenton, 1960), so log T has the variance s² = log(1 + Σ wₖ² expm1(vₖ)).
    By the chain rule, the choice within the tail adds p̄_T H(w) to `total`, and p̄_T (Σ wₖvₖ − s²) / 2 to `epistemic`.
    """
    log_weights = mean.add(variances, alpha=0.5).clamp_min_(LOG_ZERO)
    top_log_weights, top = log_weights.topk(budgets.DRAWN_CLASSES + 1)
    common, first_of_tail = top[:, :-1], top[:, -1:]
    log_shares = log_weights.scatter(1, common, LOG_ZERO).log_softmax(1)
    shares, exp_variances = log_shares.exp(), variances.clamp(max=80).exp()
    tail_variance = (shares.square() * (exp_variances - 1)).sum(1, keepdim=True).log1p()
    tail_mean = top_log_weights[:, -1:] - log_shares.gather(1, first_of_tail) - tail_variance / 2
    means = torch.cat([mean.gather(1, common), tail_mean], 1)
    stds = safe_sqrt(torch.cat([variances.gather(1, common), tail_variance], 1))
    drawn = from_draws(torch.addcmul(means, stds, normal[:, top]), [source], Family.CATEGORICAL, None)

    tail_p, tail_std = drawn.prediction[:, -1:], drawn.prediction_std[:, -1:]
    within = tail_p[:, 0] * ((shares * variances).sum(1) - tail_variance[:, 0]).clamp(min=0) / 2
    aleatoric = drawn.aleatoric + (-tail_p[:, 0] * (shares * log_shares).sum(1) - within).clamp(min=0)
    log_mean = (log_shares + drawn.logits[:, -1:]).scatter_(1, common, drawn.logits[:, :-1])
    second_moment = (tail_p.square() + tail_std.square()) / tail_variance.exp()  # E pₖ² = wₖ² exp(vₖ) times this
    std = shares * safe_sqrt(torch.addcmul(-tail_p.square(), exp_variances, second_moment))
    std = std.scatter_(1, common, drawn.prediction_std[:, :-1])
    out = categorical_output(log_mean.exp(), log_mean, std, aleatoric, {source: drawn.epistemic + within})
    return out, tail_variance[:, 0]
