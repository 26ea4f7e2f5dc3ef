"""The decomposition of explicit draws."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._runtime import budgets
from .._runtime.torch_private import is_plain
from .chunked import in_chunks
from .covariance import WIDE, safe_sqrt
from .output import UncertaintyOutput
from .terms import LOG_ZERO, Family, divergence, log_probabilities, of_labels, of_moments


def from_draws(draws: Tensor, sources: Sequence[str], family: Family, noise: Tensor | None) -> UncertaintyOutput:
    """The decomposition of draws (*levels, P, C). `noise` broadcasts against them, and is for `MOMENTS` alone."""

    def split(rows: slice) -> UncertaintyOutput:
        part = draws[..., rows, :]
        if noise is not None:
            return _total_variance(part, noise.expand_as(draws)[..., rows, :], sources)
        return _chain_rule(part, sources, family)

    out = in_chunks(
        split, draws.shape[-2], cost=math.prod(draws.shape[:-2]) * draws.shape[-1], budget=budgets.KERNEL_CHUNK
    )
    if tuple(sources[:2]) != ("resampling", "seeds") or min(draws.shape[:2]) < 2:
        return out
    return replace(out, corrected_components=_corrected(out.components, *draws.shape[:2]))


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
    return of_moments(origin + level, _mean_over_draws(noise), {s: components[s] for s in sources})


def _chain_rule(draws: Tensor, sources: Sequence[str], family: Family) -> UncertaintyOutput:
    """I(y; levels) = Σ over levels of E KL(that level's mean ‖ the mean of the level above).

    This equals H(mean) − mean H, which cancels in float32; here every term is non-negative.
    """
    logits, axis = _laid_out(draws, family)
    room = _room(logits, axis)
    entropy, inner, d = _against_their_mean(logits, axis, room)
    terms, excess = divergence(d, room[:2])
    components: dict[str, Tensor] = {}
    level = inner.squeeze(-3)
    for source in reversed(sources):
        if components:
            parent = _log_mean(level)
            level, terms = parent.squeeze(-3), divergence(level - parent)[0]
        components[source] = _mean_over_draws(level.exp() * terms.mean(-3).clamp(min=0)).sum(axis)
    if len(sources) > 1:
        excess = torch.expm1(d + (inner - level))
    std = level.exp() * safe_sqrt(
        _mean_over_draws(torch.mul(excess, excess, out=room[2])) - _mean_over_draws(excess).square()
    )
    level, std, aleatoric = level.movedim(axis, 0), std.movedim(axis, 0), _mean_over_draws(entropy).squeeze(axis)
    return of_labels(level, std, aleatoric, {s: components[s] for s in sources}, family, draws.shape[-2:])


def _laid_out(draws: Tensor, family: Family) -> tuple[Tensor, int]:
    """Logits and their class axis, which is last only if it is long: reductions over a short last axis are slow."""
    if family is not Family.CATEGORICAL:  # each label is a problem of two classes, (..., 2, P·C)
        flat = draws.flatten(-2).clamp(LOG_ZERO, -LOG_ZERO)
        return torch.stack([flat, torch.zeros_like(flat)], -2), -2
    if draws.shape[-1] >= WIDE:
        return (draws if draws.stride(-1) == 1 else draws.contiguous()), -1
    return draws.mT.contiguous(), -2


def _room(logits: Tensor, axis: int) -> Sequence[Tensor | None]:
    """Four places to write steps into, where no derivative needs them. New memory for each would double the time.

    Long rows come first in memory, so that every step divides them among threads in the same way.
    """
    if not is_plain(logits):
        return [None] * 4
    if axis == -1:
        return logits.new_empty(4, *logits.movedim(-2, 0).shape).movedim(1, -2).unbind()
    return logits.new_empty(4, *logits.shape).unbind()


def _against_their_mean(logits: Tensor, axis: int, room: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, Tensor]:
    """For draws along axis −3: each one's entropy, log p̄, and in the last of `room` log p − log p̄.

    One exponential serves the softmax and the mean. It is taken below each class's peak, so no mean underflows, and
    equal draws give exactly 0.
    """
    shifted = torch.sub(logits, logits.detach().amax(axis, keepdim=True), out=room[0]).clamp_min_(LOG_ZERO)
    peak = shifted.detach().amax(-3, keepdim=True)
    below = torch.sub(shifted, peak, out=room[3])
    scaled = torch.exp(below, out=room[1])
    weight = torch.mul(scaled, peak.exp(), out=room[2])
    weighted, total = (part.sum(axis, keepdim=True) for part in (torch.mul(shifted, weight, out=room[0]), weight))
    # The top class weighs exactly 1. Summing the rest apart from it keeps the digits of a confident draw.
    rest = torch.frac(weight, out=room[0]).sum(axis, keepdim=True)
    log_total = torch.log1p(rest + ((total - rest).detach().round() - 1))
    least = log_total.detach().amin(-3, keepdim=True)
    offset = torch.mul(scaled, (least - log_total).exp(), out=room[0]).mean(-3, keepdim=True).log()
    return log_total - weighted / total, peak - least + offset, below.sub_(log_total - least).sub_(offset)


def _log_mean(log_p: Tensor) -> Tensor:
    """log mean exp over the innermost level, exact when all draws are equal."""
    peak = log_p.detach().amax(-3, keepdim=True)
    return peak + (log_p - peak).exp().mean(-3, keepdim=True).log()


def _mean_over_draws(values: Tensor) -> Tensor:
    return values.mean(tuple(range(values.ndim - 2))) if values.ndim > 2 else values


def distortion(outputs: Tensor, out: UncertaintyOutput, family: Family) -> tuple[Tensor, Tensor]:
    """KL(p ‖ p̄) and H(p), both (P,), for a model's own logits (P, C) and their average over draws.

    If p is right, they are the loss that averaging adds, and the loss itself.
    """
    own, averaged = (log_probabilities(logits.double(), family) for logits in (outputs, out.logits))
    added = averaged.exp() * divergence((own - averaged).clamp(max=500))[0]
    return added.sum(0).view(len(outputs), -1).sum(1), (own.exp() * -own).sum(0).view(len(outputs), -1).sum(1)
