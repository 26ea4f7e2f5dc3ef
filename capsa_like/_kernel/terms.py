"""What draws and Gaussians share: the terms of a KL divergence, and how a result is put together."""

import enum
import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .covariance import safe_sqrt
from .output import UncertaintyOutput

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


def of_moments(mean: Tensor, noise: Tensor, components: dict[str, Tensor]) -> UncertaintyOutput:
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
