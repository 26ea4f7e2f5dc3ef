"""The negative log likelihood of each task, with its first two derivatives in the model's outputs.

Outputs and targets are (..., P, C), and class targets are distributions over C. `noise` is the variance of a
regression target, broadcast against the outputs; the other tasks ignore it. Outside classification,
an output whose target is NaN has none, and adds nothing to the loss or to its derivatives.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

_RULED_OUT = -1e30  # in place of a log probability of −∞, so that 0 times it is 0


class Hessian(Protocol):
    """One symmetric (C, C) matrix Λ for each of P positions."""

    def dense(self) -> Tensor:
        """(P, C, C)"""

    def diagonal(self) -> Tensor:
        """(P, C)"""

    def sum(self) -> Tensor:
        """Σ over positions, (C, C)."""


@dataclass(frozen=True)
class RankOneHessian:
    """Λ = diag(base) − outer outerᵀ, which covers every likelihood here."""

    base: Tensor
    outer: Tensor

    def dense(self) -> Tensor:
        return torch.diag_embed(self.base) - self.outer[:, :, None] * self.outer[:, None, :]

    def diagonal(self) -> Tensor:
        return self.base - self.outer.square()

    def sum(self) -> Tensor:
        return torch.diag(self.base.sum(0)) - self.outer.T @ self.outer

    def scaled(self, scale: Tensor) -> "RankOneHessian":
        return RankOneHessian(self.base * scale.square(), self.outer * scale)


class Likelihood(Protocol):
    def loss(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The negative log likelihood less a constant, (..., P), and its gradient, (..., P, C)."""

    def hessian(self, outputs: Tensor, noise: Tensor) -> RankOneHessian: ...


class Categorical:
    def loss(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        log_p = outputs.mT.log_softmax(-2).mT  # several times faster than along a short last axis
        log_p = log_p.clamp(min=_RULED_OUT)
        return -(log_p * targets).sum(-1), log_p.exp() - targets

    def hessian(self, outputs: Tensor, noise: Tensor) -> RankOneHessian:
        p = outputs.softmax(-1)
        return RankOneHessian(p, p)


class Bernoulli:
    def loss(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        missing = targets.isnan()
        own, y = outputs.masked_fill(missing, 0), targets.masked_fill(missing, 0.5)
        return ((1 - y) * own - F.logsigmoid(own)).masked_fill(missing, 0).sum(-1), own.sigmoid() - y

    def hessian(self, outputs: Tensor, noise: Tensor) -> RankOneHessian:
        return RankOneHessian(outputs.sigmoid() * (-outputs).sigmoid(), torch.zeros_like(outputs))


class Gaussian:
    def loss(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        missing = targets.isnan()
        residuals = (outputs - targets).masked_fill(missing, 0)
        gradient = residuals / noise
        return (gradient * residuals + noise.log() * ~missing).sum(-1) / 2, gradient

    def hessian(self, outputs: Tensor, noise: Tensor) -> RankOneHessian:
        return RankOneHessian(noise.reciprocal().expand_as(outputs), torch.zeros_like(outputs))


TASKS: dict[str, Likelihood] = {
    "classification": Categorical(),
    "binary": Bernoulli(),
    "multilabel": Bernoulli(),
    "regression": Gaussian(),
    "heteroscedastic": Gaussian(),
}
REGRESSION = ("regression", "heteroscedastic")


def log_likelihood(task: str, summed: Tensor, counts: Tensor, noise: Tensor, *, of_residuals: bool) -> float:
    """With its constant. Each output has `counts` targets. `summed` is their loss, or its squared residuals, (C,)."""
    loss = (summed / noise + counts * noise.log()).sum() / 2 if of_residuals else summed
    return -float(loss) - (float(counts.sum()) * math.log(2 * math.pi) / 2 if task in REGRESSION else 0)
