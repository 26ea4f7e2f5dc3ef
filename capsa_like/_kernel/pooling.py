"""Join the decompositions of sets of draws of the same positions, so that all draws need never be held at once.

The spread of the whole is the mean spread within the sets, plus the spread between their means.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .chunked import in_chunks
from .covariance import safe_sqrt
from .draws import from_draws
from .output import UncertaintyOutput
from .terms import Family, divergence, log_probabilities, of_labels, of_moments


def nest(members: Sequence[UncertaintyOutput], levels: dict[str, int], family: Family) -> UncertaintyOutput:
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


def pool(first: UncertaintyOutput, second: UncertaintyOutput, share: float, family: Family) -> UncertaintyOutput:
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
        return of_moments(mean(first.prediction, second.prediction), aleatoric, {source: within + between})
    one, other = (log_probabilities(out.logits, family) for out in (first, second))
    log_mean = torch.logaddexp(one + math.log(1 - share), other + math.log(share))
    apart = mean(divergence(one - log_mean)[0], divergence(other - log_mean)[0]).clamp(min=0)
    epistemic = within.flatten() + (log_mean.exp() * apart).sum(0)
    std = safe_sqrt(mean(first.prediction_std.square(), second.prediction_std.square()) + between)
    std = std.T if family is Family.CATEGORICAL else std.flatten()[None]
    return of_labels(log_mean, std, aleatoric.flatten(), {source: epistemic}, family, first.logits.shape)
