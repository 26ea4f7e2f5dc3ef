"""Split the uncertainty of explicit draws into an aleatoric and an epistemic part.

Draws are (*levels, P, C), with one level for each source of randomness, such as resamplings × seeds. With E the mean
over draws, p a draw's probabilities and p̄ = E p:

    measure        aleatoric        epistemic                         follows
    entropy        E H(p)           H(p̄) − E H(p) = E KL(p ‖ p̄)       Jain and Bates
    variance       Σ E p (1 − p)    Σ Cov(p, p)                       Sale et al. (2024)
    pairwise_kl    −Σ E p log p     Σ Cov(p, log p) = E KL(pᵢ ‖ pⱼ)   Schweighofer et al. (2023)
    real targets   E σ²             Var μ                             the law of total variance

For labels, most of the work is done "class first", as (..., K, N): K classes of N problems. That is (C, P) in
classification, and (2, P·C) for independent labels.
"""

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import budgets
from .._runtime.budgets import selects_all
from .._runtime.torch_private import is_plain
from .covariance import MANY_OUTPUTS, safe_sqrt
from .layout import in_chunks
from .output import Measure, UncertaintyOutput, map_fields, with_fields

LOG_ZERO = -1e30  # stands in for log 0, so that 0·log 0 and its gradient are 0
_MIN_LOG_RATIO = -70.0  # of a draw's probability to its class's highest. Smaller ones would be subnormal, and slow


class Family(enum.Enum):
    """How the uncertainty of a position's C outputs is split."""

    CATEGORICAL = enum.auto()
    """The outputs are the logits of one choice: entropy and mutual information."""
    BERNOULLI = enum.auto()
    """Each output is the logit of an independent label: entropy and mutual information for each."""
    MOMENTS = enum.auto()
    """Each output is the mean of a real target: the law of total variance."""


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def from_draws(draws: Tensor, sources: Sequence[str], family: Family, noise: Tensor | None) -> UncertaintyOutput:
    """Decompose logits or means (*levels, P, C). `noise` is σ², which broadcasts against them, for `MOMENTS` alone."""

    def split(rows: slice) -> UncertaintyOutput:
        chunk = draws if selects_all(rows, draws.shape[-2]) else draws[..., rows, :]
        if noise is not None:
            return _split_variance(chunk, noise.expand_as(draws)[..., rows, :], sources)
        return _split_entropy(chunk, sources, family)

    cost = math.prod(draws.shape[:-2]) * draws.shape[-1]
    out = in_chunks(split, draws.shape[-2], cost=cost, budget=budgets.KERNEL_CHUNK, device=draws.device)
    return _with_corrected_components(out, draws.shape[:-2])


def _split_variance(draws: Tensor, noise: Tensor, sources: Sequence[str]) -> UncertaintyOutput:
    """Split Var y = E σ² + Σ over levels of E (that level's mean − the mean of the level above)²."""
    origin = draws[(0,) * len(sources)].detach()  # spares the means the rounding of a large common offset
    level = draws - origin
    components = {}
    for source in reversed(sources):
        parent = level.mean(-3, keepdim=True)
        components[source] = _mean_over_draws((level - parent).square())
        level = parent.squeeze(-3)
    return moments_output(origin + level, _mean_over_draws(noise), {source: components[source] for source in sources})


def _split_entropy(draws: Tensor, sources: Sequence[str], family: Family) -> UncertaintyOutput:
    """Split H(p̄) = E H(p) + Σ over levels of E KL(that level's mean ‖ the mean of the level above).

    On a grid of resamplings b and seeds s, the two terms of the sum are Equation 3 of Jain and Bates:

        resampling = H(E_bs p) − E_b H(E_s p)        seeds = E_b [H(E_s p) − E_s H(p)]

    Those differences cancel in float32, whereas every term of a KL is non-negative.
    """
    logits, axis = _arrange_classes(draws, family)
    level, information, relative_variance, aleatoric = _reduce_innermost_level(logits, axis)
    components = {sources[-1]: _mean_over_draws(information, 1)}
    for source in reversed(sources[:-1]):
        parent = _log_mean_exp(level)
        terms, excess = kl_terms(level - parent)
        level = parent.squeeze(-3)
        relative_variance = (relative_variance * (1 + excess).square() + excess.square()).mean(-3)
        components[source] = _mean_over_draws(level.exp() * terms.mean(-3).clamp(min=0)).sum(axis)
    mean = level.exp()
    std = mean * safe_sqrt(relative_variance)
    aleatoric = _mean_over_draws(aleatoric, 1)
    components = {source: components[source] for source in sources}
    if axis == -1:
        return categorical_output(mean, level, std, aleatoric, components)
    return class_first_output(level, std, aleatoric, components, family, draws.shape[-2:])


def _arrange_classes(draws: Tensor, family: Family) -> tuple[Tensor, int]:
    """Return logits and their class axis, which is last only if it is long: reducing a short last axis is slow."""
    if family is not Family.CATEGORICAL:
        flat = draws.flatten(-2).clamp(LOG_ZERO, -LOG_ZERO)
        return torch.stack([flat, torch.zeros_like(flat)], -2), -2
    if draws.shape[-1] >= MANY_OUTPUTS:
        return (draws if draws.stride(-1) == 1 else draws.contiguous()), -1
    return draws.mT.contiguous(), -2


def _reduce_innermost_level(logits: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return log p̄, E KL(p ‖ p̄), Var p / p̄² and E H(p), for draws along axis −3 and classes along `axis`.

    Nearly all its time is one exponential and one logarithm of each logit. The exponential is taken below each class's
    peak, so no mean underflows, and equal draws give exactly 0. The logarithm is of the ratio x = p / p̄ as it was
    rounded, so that x log x − (x − 1) keeps its digits where it is tiny.
    """
    in_place = is_plain(logits)

    def reuse(values: Tensor) -> Tensor | None:
        """Offer `values` as an `out`, unless a derivative needs them. New memory for each step doubles the time."""
        return values if in_place else None

    def detached(values: Tensor) -> Tensor:
        return values if in_place else values.detach()

    # The softmax: log p = peak + below − log_total.
    shifted = logits - detached(logits).amax(axis, keepdim=True)
    peak = detached(shifted).amax(-3, keepdim=True).clamp_min(LOG_ZERO)
    below = torch.clamp(torch.sub(shifted, peak, out=reuse(shifted)), min=_MIN_LOG_RATIO, out=reuse(shifted))
    scaled = below.exp()
    weight = scaled * peak.exp()
    total = weight.sum(axis, keepdim=True)
    # The top class weighs exactly 1. Summing the rest apart from it keeps the digits of a confident draw.
    rest = torch.frac(weight, out=reuse(weight)).sum(axis, keepdim=True)
    log_total = torch.log1p(rest + (detached(total - rest).round() - 1))

    # The means over draws, of p up to a factor for each class: scaled = p / exp(peak − min_log_total).
    min_log_total = detached(log_total).amin(-3, keepdim=True)
    scaled = torch.mul(scaled, (min_log_total - log_total).exp(), out=reuse(scaled))
    mean = scaled.mean(-3, keepdim=True)
    weighted_below = torch.mul(below, scaled, out=reuse(below)).mean(-3, keepdim=True)

    # E KL = Σ p̄ E [x log x − (x − 1)], and Var p / p̄² = E (x − 1)².
    ratio = torch.div(scaled, mean, out=reuse(scaled))
    excess = torch.sub(ratio, 1, out=reuse(weight))
    log_ratio = torch.log(ratio, out=reuse(below))
    negative_terms = torch.addcmul(excess, ratio, log_ratio, value=-1, out=reuse(log_ratio)).mean(-3)
    log_mean = (peak - min_log_total + mean.log()).squeeze(-3)
    p = log_mean.exp()
    relative_variance = torch.mul(excess, excess, out=reuse(excess)).mean(-3)
    aleatoric = log_total.mean((-3, axis)) - (p * (peak + weighted_below / mean).squeeze(-3)).sum(axis)
    return log_mean, (p * negative_terms).sum(axis).abs(), relative_variance, aleatoric


def _log_mean_exp(log_p: Tensor) -> Tensor:
    """Return log E p over axis −3, exactly when all draws are equal."""
    peak = log_p.detach().amax(-3, keepdim=True)
    return peak + (log_p - peak).exp().mean(-3, keepdim=True).log()


def _mean_over_draws(values: Tensor, trailing: int = 2) -> Tensor:
    """Average over all axes but the `trailing` ones."""
    return values.mean(tuple(range(values.ndim - trailing))) if values.ndim > trailing else values


def _with_corrected_components(out: UncertaintyOutput, levels: Sequence[int]) -> UncertaintyOutput:
    """Add unbiased components for a grid of B resamplings × S seeds, by the analysis of variance.

    With true parts r and s, the plain estimates average (B − 1)/B · (r + s/S) and (S − 1)/S · s. That holds for the
    mutual information to second order.
    """
    if tuple(out.components)[:2] != ("resampling", "seeds") or min(levels[:2]) < 2:
        return out
    resamplings, seeds = levels[:2]
    within = out.components["seeds"] * (seeds / (seeds - 1))
    between = out.components["resampling"] * (resamplings / (resamplings - 1))
    return replace(out, corrected_components={"resampling": between - within / seeds, "seeds": within})


def from_draws_with_measure(
    draws: Tensor, sources: Sequence[str], family: Family, measure: Measure
) -> UncertaintyOutput:
    """Decompose logits (*levels, P, C) under "variance" or "pairwise_kl". The prediction is that of `from_draws`."""
    # A binary label's variance is that of its one indicator: half the sum over its two outcomes.
    factor = 0.5 if measure == "variance" and family is Family.BERNOULLI else 1

    def split(rows: slice) -> UncertaintyOutput:
        chunk = draws[..., rows, :]
        out = from_draws(chunk, sources, family, None)
        terms = _split_covariance(_log_probabilities(chunk.double(), family), len(sources), measure)
        aleatoric, *parts = (factor * term.to(out.total).view_as(out.total) for term in terms)
        epistemic = torch.stack(parts).sum(0)
        components = dict(zip(sources, parts, strict=True))
        return replace(
            out, total=aleatoric + epistemic, aleatoric=aleatoric, epistemic=epistemic, components=components
        )

    cost = draws.shape[:-2].numel() * draws.shape[-1]
    out = in_chunks(split, draws.shape[-2], cost=cost, budget=budgets.KERNEL_CHUNK, device=draws.device)
    return replace(_with_corrected_components(out, draws.shape[:-2]), measure=measure)


def _split_covariance(log_p: Tensor, n_levels: int, measure: Measure) -> list[Tensor]:
    """Return `aleatoric`, then each level's part by the law of total covariance: (*levels, K, N) -> (N,) each."""
    p = log_p.exp()
    aleatoric = -p * (log_p.expm1() if measure == "variance" else log_p)
    first, second = p, (p if measure == "variance" else log_p)
    parts = []
    for _ in range(n_levels):
        first_mean, second_mean = first.mean(-3, keepdim=True), second.mean(-3, keepdim=True)
        parts.append(_mean_over_draws(((first - first_mean) * (second - second_mean)).sum(-2), 1))
        first, second = first_mean.squeeze(-3), second_mean.squeeze(-3)
    return [_mean_over_draws(aleatoric.sum(-2), 1), *reversed(parts)]


# Joining results of the same positions, so that all draws need never be held at once. The epistemic part of the whole
# is its mean within the sets of draws, plus that between their means.


def combine_members(members: Sequence[UncertaintyOutput], levels: dict[str, int], family: Family) -> UncertaintyOutput:
    """Join the flat results of a grid of members, each with one source. `levels` names and sizes the grid's axes."""

    def mean(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts).mean(0)

    (source,) = members[0].components
    is_real = family is Family.MOMENTS
    means = torch.stack([out.prediction if is_real else out.logits for out in members])
    noise = means.new_zeros(()) if is_real else None
    between = from_draws(means.unflatten(0, list(levels.values())), list(levels), family, noise)
    aleatoric, within = mean([out.aleatoric for out in members]), mean([out.epistemic for out in members])
    variance = between.prediction_std.square() + mean([out.prediction_std.square() for out in members])
    epistemic = between.epistemic + within
    return replace(
        between,
        total=aleatoric + epistemic,
        aleatoric=aleatoric,
        epistemic=epistemic,
        components=between.components | {source: within},
        prediction_std=safe_sqrt(variance),
    )


def pool_draws(first: UncertaintyOutput, second: UncertaintyOutput, share: float, family: Family) -> UncertaintyOutput:
    """Join two flat results that have the same single source. `second` stands for this `share` of all the draws."""
    (source,) = first.components

    def mean(a: Tensor, b: Tensor) -> Tensor:
        return torch.lerp(a, b, share)

    def pool(rows: slice) -> UncertaintyOutput:
        a, b = first[rows], second[rows]
        aleatoric, within = mean(a.aleatoric, b.aleatoric), mean(a.epistemic, b.epistemic)
        between = share * (1 - share) * (a.prediction - b.prediction).square()
        if family is Family.MOMENTS:
            return moments_output(mean(a.prediction, b.prediction), aleatoric, {source: within + between})
        log_a, log_b = _log_probabilities(a.logits, family), _log_probabilities(b.logits, family)
        log_mean = torch.logaddexp(log_a + math.log(1 - share), log_b + math.log(share))
        terms = mean(kl_terms(log_a - log_mean)[0], kl_terms(log_b - log_mean)[0]).clamp(min=0)
        epistemic = within.flatten() + (log_mean.exp() * terms).sum(0)
        std = safe_sqrt(mean(a.prediction_std.square(), b.prediction_std.square()) + between)
        std = std.T if family is Family.CATEGORICAL else std.flatten()[None]
        return class_first_output(log_mean, std, aleatoric.flatten(), {source: epistemic}, family, a.logits.shape)

    return in_chunks(pool, len(first), cost=4 * first.logits.shape[1], device=first.logits.device)


# KL divergences that keep their digits.


def kl_terms(log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """For d = log(p/q), return t = d·eᵈ − expm1(d) and p/q − 1. Then KL(p ‖ q) = Σ q t, and every t ≈ d²/2 ≥ 0.

    The rounding error of t is proportional to d, as is the effect of the error in d itself.
    """
    excess = torch.expm1(log_ratio)
    return torch.addcmul(log_ratio, log_ratio, excess).sub_(excess), excess


def averaging_cost(outputs: Tensor, out: UncertaintyOutput, family: Family) -> tuple[Tensor, Tensor]:
    """Return KL(p ‖ p̄) and H(p), both (P,), where p comes from the model's logits (P, C), and p̄ from its result.

    If p is right, they are the loss that averaging over draws adds, and the loss itself.
    """
    log_p, log_mean = (_log_probabilities(logits.double(), family) for logits in (outputs, out.logits))
    kl = (log_mean.exp() * kl_terms((log_p - log_mean).clamp(max=500))[0]).sum(0)
    entropy = (log_p.exp() * -log_p).sum(0)
    return kl.view(len(outputs), -1).sum(1), entropy.view(len(outputs), -1).sum(1)


def _log_probabilities(logits: Tensor, family: Family) -> Tensor:
    """Turn logits (..., P, C) into class-first log-probabilities (..., K, N)."""
    if family is not Family.CATEGORICAL:
        flat = logits.flatten(-2)
        return torch.stack([F.logsigmoid(flat), F.logsigmoid(-flat)], -2).clamp(min=LOG_ZERO)
    logits = logits.mT.contiguous()
    shifted = (logits - logits.detach().amax(-2, keepdim=True)).clamp(min=LOG_ZERO)
    # log_softmax rounds a confident top class to exactly 0. Summing the rest apart from it keeps its digits.
    weight = shifted.exp()
    top = weight.detach().floor()
    return shifted - torch.log1p((weight - top).sum(-2, keepdim=True) + (top.sum(-2, keepdim=True) - 1))


# Assembling a flat result. The likelihood fills in its task afterwards.


def class_first_output(
    log_mean: Tensor, std: Tensor, aleatoric: Tensor, components: dict[str, Tensor], family: Family, shape: torch.Size
) -> UncertaintyOutput:
    """Build a result of `shape` (P, C) from log p̄ and the std of p, both (K, N), and uncertainties (N,)."""
    if family is Family.CATEGORICAL:
        return categorical_output(log_mean.T.exp(), log_mean.T, std.T, aleatoric, components)
    log_mean = F.threshold(log_mean, LOG_ZERO / 2, -math.inf)
    prediction, logits, std, aleatoric = (
        field.reshape(shape) for field in (log_mean[0].exp(), log_mean[0] - log_mean[1], std[0], aleatoric)
    )
    return _output(prediction, logits, std, aleatoric, {name: part.reshape(shape) for name, part in components.items()})


def categorical_output(
    mean: Tensor, log_mean: Tensor, std: Tensor, aleatoric: Tensor, components: dict[str, Tensor]
) -> UncertaintyOutput:
    """Build a result from p̄, log p̄ and the std of p, all (P, C), and uncertainties (P,)."""
    return _output(mean, F.threshold(log_mean, LOG_ZERO / 2, -math.inf), std, aleatoric, components)


def moments_output(mean: Tensor, noise: Tensor, components: dict[str, Tensor]) -> UncertaintyOutput:
    """Build a result for real targets from their mean, the noise variance and the variances of the mean, all (P, C)."""
    zero_or_nan = 0 * mean  # carries a NaN in the mean into the other fields
    components = {source: part + zero_or_nan for source, part in components.items()}
    std = safe_sqrt(functools.reduce(torch.add, components.values()))
    return _output(mean, mean.clone(), std, noise + zero_or_nan, components)


def _output(
    prediction: Tensor, logits: Tensor, std: Tensor, aleatoric: Tensor, components: dict[str, Tensor]
) -> UncertaintyOutput:
    epistemic = functools.reduce(torch.add, components.values())
    return UncertaintyOutput(prediction, logits, aleatoric + epistemic, aleatoric, epistemic, components, std, "")


# Generated text. Its results hold only the chosen tokens, so they have no axis for the vocabulary.


def log_softmax_and_entropy(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return log p (P, C) and H(p) (P,) of one model. This takes four sweeps, where `from_draws` takes twenty."""
    log_p = logits.log_softmax(-1, dtype=statistics_dtype(logits.dtype))
    return log_p, log_p.exp().mul_(log_p.clamp(min=LOG_ZERO)).sum(-1).abs()


def single_model_output(log_prob: Tensor, entropy: Tensor, task: str) -> UncertaintyOutput:
    """Build the result of a bare model, which has no epistemic part."""
    zero = torch.zeros_like(entropy)
    return UncertaintyOutput(log_prob.exp(), log_prob, entropy, entropy, zero, {"model": zero}, zero, task)


def at_chosen_tokens(out: UncertaintyOutput, tokens: Tensor) -> UncertaintyOutput:
    """Pick `tokens` (T,) out of a result for one row, (1, positions, C), whose last T positions predict them."""

    def pick(field: Tensor) -> Tensor:
        last = field[0, -len(tokens) :]
        return last.gather(1, tokens[:, None])[:, 0] if last.ndim == 2 else last

    return map_fields(pick, out)


def pad_tokens(out: UncertaintyOutput, mask: Tensor) -> UncertaintyOutput:
    """Scatter a flat result into the real tokens of `mask` (rows, tokens). Padding gets 0, and probability 1."""
    padded = map_fields(lambda field: field.new_zeros(mask.shape).masked_scatter(mask, field), out)
    return with_fields(padded, prediction=padded.prediction.masked_fill(~mask, 1), mask=mask)
