"""Results for the tokens that were chosen, which have no axis for the vocabulary.

Two other measures of a label's uncertainty. Each takes `epistemic` as a covariance over draws, summed over classes.

    measure        aleatoric            epistemic                          follows
    variance       Σ E p (1 − p)        Σ Cov(p, p)                        Sale et al. (2024)
    pairwise_kl    −Σ E p log p         Σ Cov(p, log p) = E KL(pᵢ ‖ pⱼ)    Schweighofer et al. (2023)

The law of total covariance then gives each level of the draws its part.

Join the decompositions of sets of draws of the same positions, so that all draws need never be held at once.

The spread of the whole is the mean spread within the sets, plus the spread between their means.

The decomposition of explicit draws.

What draws and Gaussians share: the terms of a KL divergence, and how a result is put together.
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
from .covariance import WIDE, safe_sqrt
from .layout import in_chunks
from .output import Measure, UncertaintyOutput, map_fields, with_fields

LOG_ZERO = -1e30  # stands in for log 0, so that 0·log 0 and its gradient are 0


class Family(enum.Enum):
    """How the uncertainty of a position's C outputs is split."""

    CATEGORICAL = enum.auto()
    """They are the logits of one choice: entropy and mutual information."""
    BERNOULLI = enum.auto()
    """Each is the logit of its own label: the same for each."""
    MOMENTS = enum.auto()
    """Each is the mean of a real target that has a variance: the law of total variance."""


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def divergence(d: Tensor, out: Sequence[Tensor | None] = (None, None)) -> tuple[Tensor, Tensor]:
    """For d = log p − log q: (p log(p/q) − p + q) / q, which weighted by q sums over classes to the KL, and p/q − 1.

    The first is d·eᵈ − expm1(d) ≈ d²/2. Its rounding error is proportional to d, as is the effect of d's own.
    """
    excess = torch.expm1(d, out=out[1])
    return torch.addcmul(d, d, excess, out=out[0]).sub_(excess), excess


def log_probabilities(logits: Tensor, family: Family) -> Tensor:
    """(..., P, C) -> (..., C, P) in classification, and (..., 2, P·C) for independent labels."""
    if family is not Family.CATEGORICAL:
        flat = logits.flatten(-2)
        return torch.stack([F.logsigmoid(flat), F.logsigmoid(-flat)], -2).clamp(min=LOG_ZERO)
    logits = logits.mT.contiguous()
    shifted = (logits - logits.detach().amax(-2, keepdim=True)).clamp(min=LOG_ZERO)
    # log_softmax rounds a confident top class to exactly 0. Summing the rest apart from it keeps its digits.
    weight = shifted.exp()
    top = weight.detach().floor()
    return shifted - torch.log1p((weight - top).sum(-2, keepdim=True) + (top.sum(-2, keepdim=True) - 1))


def of_labels(
    log_mean: Tensor,
    std: Tensor,
    aleatoric: Tensor,
    components: dict[str, Tensor],
    family: Family,
    shape: torch.Size,
) -> UncertaintyOutput:
    """Lay results with the class axis first out as (P, C)."""
    if family is Family.CATEGORICAL:
        return of_classes(log_mean.T, std.T, aleatoric, components)
    log_mean = F.threshold(log_mean, LOG_ZERO / 2, -math.inf)
    prediction, logits, std, aleatoric = (
        field.reshape(shape) for field in (log_mean[0].exp(), log_mean[0] - log_mean[1], std[0], aleatoric)
    )
    return _output(prediction, logits, std, aleatoric, {s: c.reshape(shape) for s, c in components.items()})


def of_classes(log_mean: Tensor, std: Tensor, aleatoric: Tensor, components: dict[str, Tensor]) -> UncertaintyOutput:
    """The first two are (P, C)."""
    log_mean = F.threshold(log_mean, LOG_ZERO / 2, -math.inf)
    return _output(log_mean.exp(), log_mean, std, aleatoric, components)


def moments_output(mean: Tensor, noise: Tensor, components: dict[str, Tensor]) -> UncertaintyOutput:
    unknown = 0 * mean  # carries a NaN in the mean into the other fields
    components = {source: part + unknown for source, part in components.items()}
    std = safe_sqrt(functools.reduce(torch.add, components.values()))
    return _output(mean, mean.clone(), std, noise + unknown, components)


def _output(
    prediction: Tensor,
    logits: Tensor,
    std: Tensor,
    aleatoric: Tensor,
    components: dict[str, Tensor],
) -> UncertaintyOutput:
    """The likelihood names its task afterwards."""
    epistemic = functools.reduce(torch.add, components.values())
    return UncertaintyOutput(prediction, logits, aleatoric + epistemic, aleatoric, epistemic, components, std, "")


_FAINTEST = -70.0  # of a draw against its class's highest. Fainter ones would be subnormal, and slow


def from_draws(draws: Tensor, sources: Sequence[str], family: Family, noise: Tensor | None) -> UncertaintyOutput:
    """The decomposition of draws (*levels, P, C). `noise` broadcasts against them, and is for `MOMENTS` alone."""

    def split(rows: slice) -> UncertaintyOutput:
        part = draws if selects_all(rows, draws.shape[-2]) else draws[..., rows, :]
        if noise is not None:
            return _total_variance(part, noise.expand_as(draws)[..., rows, :], sources)
        return _chain_rule(part, sources, family)

    out = in_chunks(
        split, draws.shape[-2], cost=math.prod(draws.shape[:-2]) * draws.shape[-1], budget=budgets.KERNEL_CHUNK
    )
    return with_corrected(out, draws.shape[:-2])


def with_corrected(out: UncertaintyOutput, levels: Sequence[int]) -> UncertaintyOutput:
    if tuple(out.components)[:2] != ("resampling", "seeds") or min(levels[:2]) < 2:
        return out
    return replace(out, corrected_components=_corrected(out.components, *levels[:2]))


def _corrected(components: dict[str, Tensor], resamplings: int, seeds: int) -> dict[str, Tensor]:
    """The analysis of variance of a B × S grid, which holds for the mutual information to second order.

    With true parts r and s, the plain estimates average (B − 1)/B · (r + s/S) and (S − 1)/S · s.
    """
    within = components["seeds"] * (seeds / (seeds - 1))
    between = components["resampling"] * (resamplings / (resamplings - 1))
    return {"resampling": between - within / seeds, "seeds": within}


def _total_variance(draws: Tensor, noise: Tensor, sources: Sequence[str]) -> UncertaintyOutput:
    """Var y = E σ² + Σ over levels of E (that level's mean − the mean of the level above)²."""
    origin = draws[(0,) * len(sources)].detach()  # spares the means the rounding of a large common offset
    level, components = draws - origin, {}
    for source in reversed(sources):
        parent = level.mean(-3, keepdim=True)
        components[source] = _mean_over_draws((level - parent).square())
        level = parent.squeeze(-3)
    return moments_output(origin + level, _mean_over_draws(noise), {s: components[s] for s in sources})


def _chain_rule(draws: Tensor, sources: Sequence[str], family: Family) -> UncertaintyOutput:
    """I(y; levels) = Σ over levels of E KL(that level's mean ‖ the mean of the level above).

    This equals H(mean) − mean H, which cancels in float32; here every term is non-negative.
    """
    logits, axis = _laid_out(draws, family)
    level, information, spread, aleatoric = _innermost(logits, axis)
    components = {sources[-1]: _mean_over_draws(information, 1)}
    for source in reversed(sources[:-1]):
        parent = _log_mean(level)
        terms, excess = divergence(level - parent)
        level, spread = parent.squeeze(-3), (spread * (1 + excess).square() + excess.square()).mean(-3)
        components[source] = _mean_over_draws(level.exp() * terms.mean(-3).clamp(min=0)).sum(axis)
    std, aleatoric = level.exp() * safe_sqrt(spread), _mean_over_draws(aleatoric, 1)
    components = {source: components[source] for source in sources}
    if axis == -1:
        return of_classes(level, std, aleatoric, components)
    return of_labels(level, std, aleatoric, components, family, draws.shape[-2:])


def _laid_out(draws: Tensor, family: Family) -> tuple[Tensor, int]:
    """Logits and their class axis, which is last only if it is long: reductions over a short last axis are slow."""
    if family is not Family.CATEGORICAL:  # each label is a problem of two classes, (..., 2, P·C)
        flat = draws.flatten(-2).clamp(LOG_ZERO, -LOG_ZERO)
        return torch.stack([flat, torch.zeros_like(flat)], -2), -2
    if draws.shape[-1] >= WIDE:
        return (draws if draws.stride(-1) == 1 else draws.contiguous()), -1
    return draws.mT.contiguous(), -2


def _innermost(logits: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For draws along axis −3: log p̄, E KL(p ‖ p̄), Var p / p̄², and E H(p).

    Nearly all its time is one exponential and one logarithm of each logit. The exponential is taken below each class's
    peak, so no mean underflows, and equal draws give exactly 0. The logarithm is of the ratio x = p / p̄ as it was
    rounded, so that x log x − (x − 1) keeps its digits where it is tiny.
    """
    plain = is_plain(logits)

    def spent(values: Tensor) -> Tensor | None:
        """Where no derivative needs them, a step writes over these. New memory for each would double the time."""
        return values if plain else None

    def fixed(values: Tensor) -> Tensor:
        return values if plain else values.detach()

    shifted = logits - fixed(logits).amax(axis, keepdim=True)
    peak = fixed(shifted).amax(-3, keepdim=True).clamp_min(LOG_ZERO)
    below = torch.clamp(torch.sub(shifted, peak, out=spent(shifted)), min=_FAINTEST, out=spent(shifted))
    scaled = below.exp()
    total = (weight := scaled * peak.exp()).sum(axis, keepdim=True)
    # The top class weighs exactly 1. Summing the rest apart from it keeps the digits of a confident draw.
    rest = torch.frac(weight, out=spent(weight)).sum(axis, keepdim=True)
    log_total = torch.log1p(rest + (fixed(total - rest).round() - 1))
    least = fixed(log_total).amin(-3, keepdim=True)
    scaled = torch.mul(scaled, (least - log_total).exp(), out=spent(scaled))  # p, over its class's exp(peak − least)
    mean, depth = scaled.mean(-3, keepdim=True), torch.mul(below, scaled, out=spent(below)).mean(-3, keepdim=True)
    ratio = torch.div(scaled, mean, out=spent(scaled))
    excess, log_ratio = torch.sub(ratio, 1, out=spent(weight)), torch.log(ratio, out=spent(below))
    gain = torch.addcmul(excess, ratio, log_ratio, value=-1, out=spent(log_ratio)).mean(-3)
    log_mean = (peak - least + mean.log()).squeeze(-3)
    p, spread = log_mean.exp(), torch.mul(excess, excess, out=spent(excess)).mean(-3)
    aleatoric = log_total.mean((-3, axis)) - (p * (peak + depth / mean).squeeze(-3)).sum(axis)
    return log_mean, (p * gain).sum(axis).abs(), spread, aleatoric


def _log_mean(log_p: Tensor) -> Tensor:
    """log mean exp over the innermost level, exact when all draws are equal."""
    peak = log_p.detach().amax(-3, keepdim=True)
    return peak + (log_p - peak).exp().mean(-3, keepdim=True).log()


def _mean_over_draws(values: Tensor, kept: int = 2) -> Tensor:
    return values.mean(tuple(range(values.ndim - kept))) if values.ndim > kept else values


def averaging_cost(outputs: Tensor, out: UncertaintyOutput, family: Family) -> tuple[Tensor, Tensor]:
    """KL(p ‖ p̄) and H(p), both (P,), for a model's own logits (P, C) and their average over draws.

    If p is right, they are the loss that averaging adds, and the loss itself.
    """
    own, averaged = (log_probabilities(logits.double(), family) for logits in (outputs, out.logits))
    added = averaged.exp() * divergence((own - averaged).clamp(max=500))[0]
    return added.sum(0).view(len(outputs), -1).sum(1), (own.exp() * -own).sum(0).view(len(outputs), -1).sum(1)


def combine_members(members: Sequence[UncertaintyOutput], levels: dict[str, int], family: Family) -> UncertaintyOutput:
    """The chain rule, for flat results with one source each, from a grid of members that has these axes."""

    def mean(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts).mean(0)

    (source,), real = members[0].components, family is Family.MOMENTS
    means = torch.stack([out.prediction if real else out.logits for out in members]).unflatten(0, list(levels.values()))
    between = from_draws(means, list(levels), family, means.new_zeros(()) if real else None)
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
    """Both are flat, (P, C), with one source. `share` is the part of the draws that `second` stands for."""
    return in_chunks(
        lambda rows: _pool(first[rows], second[rows], share, family), len(first), cost=4 * first.logits.shape[1]
    )


def _pool(first: UncertaintyOutput, second: UncertaintyOutput, share: float, family: Family) -> UncertaintyOutput:
    def mean(one: Tensor, other: Tensor) -> Tensor:
        return torch.lerp(one, other, share)

    (source,) = first.components
    aleatoric, within = mean(first.aleatoric, second.aleatoric), mean(first.epistemic, second.epistemic)
    between = share * (1 - share) * (first.prediction - second.prediction).square()
    if family is Family.MOMENTS:
        return moments_output(mean(first.prediction, second.prediction), aleatoric, {source: within + between})
    one, other = (log_probabilities(out.logits, family) for out in (first, second))
    log_mean = torch.logaddexp(one + math.log(1 - share), other + math.log(share))
    apart = mean(divergence(one - log_mean)[0], divergence(other - log_mean)[0]).clamp(min=0)
    epistemic = within.flatten() + (log_mean.exp() * apart).sum(0)
    std = safe_sqrt(mean(first.prediction_std.square(), second.prediction_std.square()) + between)
    std = std.T if family is Family.CATEGORICAL else std.flatten()[None]
    return of_labels(log_mean, std, aleatoric.flatten(), {source: epistemic}, family, first.logits.shape)


def from_draws_with_measure(
    draws: Tensor, sources: Sequence[str], family: Family, measure: Measure
) -> UncertaintyOutput:
    """For logits (*levels, P, C). The prediction and its spread are those of `from_draws`."""
    # A binary label's variance is that of its one indicator: half the sum over its two outcomes.
    share = 0.5 if measure == "variance" and family is Family.BERNOULLI else 1

    def split(rows: slice) -> UncertaintyOutput:
        out = from_draws(draws[..., rows, :], sources, family, None)
        aleatoric, parts = _terms(log_probabilities(draws[..., rows, :].double(), family), len(sources), measure)
        aleatoric, *parts = (share * own.to(out.total).view_as(out.total) for own in (aleatoric, *parts))
        epistemic, components = torch.stack(parts).sum(0), dict(zip(sources, parts, strict=True))
        return replace(
            out, total=aleatoric + epistemic, aleatoric=aleatoric, epistemic=epistemic, components=components
        )

    cost = draws.shape[:-2].numel() * draws.shape[-1]
    out = in_chunks(split, draws.shape[-2], cost=cost, budget=budgets.KERNEL_CHUNK)
    return replace(with_corrected(out, draws.shape[:-2]), measure=measure)


def _terms(log_p: Tensor, levels: int, measure: Measure) -> tuple[Tensor, list[Tensor]]:
    """`aleatoric`, and the part of each level from the outermost in, for (*levels, classes, problems)."""
    p = log_p.exp()
    aleatoric, first, second = (-p * log_p.expm1(), p, p) if measure == "variance" else (-p * log_p, p, log_p)
    parts = []
    for _ in range(levels):
        means = first.mean(-3, keepdim=True), second.mean(-3, keepdim=True)
        parts.append(_average_draws(((first - means[0]) * (second - means[1])).sum(-2)))
        first, second = (mean.squeeze(-3) for mean in means)
    return _average_draws(aleatoric.sum(-2)), parts[::-1]


def _average_draws(values: Tensor) -> Tensor:
    return values.flatten(0, -2).mean(0)


def log_softmax_and_entropy(logits: Tensor) -> tuple[Tensor, Tensor]:
    """(P, C) and (P,). One draw has nothing to split, so this takes four sweeps where `from_draws` takes twenty."""
    log_p = logits.log_softmax(-1, dtype=statistics_dtype(logits.dtype))
    return log_p, log_p.exp().mul_(log_p.clamp(min=LOG_ZERO)).sum(-1).abs()


def single_model_output(log_prob: Tensor, entropy: Tensor, task: str) -> UncertaintyOutput:
    zero = torch.zeros_like(entropy)
    return UncertaintyOutput(log_prob.exp(), log_prob, entropy, entropy, zero, {"model": zero}, zero, task)


def at_chosen_tokens(out: UncertaintyOutput, tokens: Tensor) -> UncertaintyOutput:
    """From a result for one row, (1, positions, C), whose last positions predict these tokens, (P,)."""

    def chosen(field: Tensor) -> Tensor:
        own = field[0, -len(tokens) :]
        return own.gather(1, tokens[:, None])[:, 0] if own.ndim == 2 else own

    return map_fields(chosen, out)


def pad_tokens(out: UncertaintyOutput, mask: Tensor) -> UncertaintyOutput:
    """From the real tokens in turn to (rows, tokens). Padding is certain: a probability of 1, and 0 elsewhere."""
    padded = map_fields(lambda own: own.new_zeros(mask.shape).masked_scatter(mask, own), out)
    return with_fields(padded, prediction=padded.prediction.masked_fill(~mask, 1), mask=mask)


of_moments = moments_output  # RENAMED
nest = combine_members  # RENAMED
pool = pool_draws  # RENAMED
from_covariances = from_draws_with_measure  # RENAMED
distortion = averaging_cost  # RENAMED
of_one_model = single_model_output  # RENAMED
of_chosen = at_chosen_tokens  # RENAMED
spread = pad_tokens  # RENAMED
