"""What a model was trained to minimise, with its first two derivatives in the model's outputs.

Outputs are (..., P, C) and targets (P, C). An output whose target is NaN adds nothing to any of the three.
`noise` broadcasts against the outputs and divides the loss. It is a regression's noise variance, and otherwise 1.

The Hessian of a loss in the outputs, at each position. Where it can, it costs C values and not C².
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kernel.layout import Layout


class Hessian(Protocol):
    """One symmetric (C, C) matrix Λ for each of P positions."""

    def dense(self) -> Tensor:
        """(P, C, C)"""

    def diagonal(self) -> Tensor:
        """(P, C)"""

    def sum(self) -> Tensor:
        """Σ over positions, (C, C)."""

    def along(self, directions: Tensor) -> Tensor:
        """uᵀ Λ u for each column u of `directions`, (C, K) -> (P, K)."""


@dataclass(frozen=True)
class RankOneHessian:
    """Λ = diag(base) − outer outerᵀ, which is diagonal or a softmax's."""

    base: Tensor
    outer: Tensor

    def dense(self) -> Tensor:
        return torch.diag_embed(self.base) - self.outer[:, :, None] * self.outer[:, None, :]

    def diagonal(self) -> Tensor:
        return self.base - self.outer.square()

    def sum(self) -> Tensor:
        return torch.diag(self.base.sum(0)) - self.outer.T @ self.outer

    def along(self, directions: Tensor) -> Tensor:
        return self.base @ directions.square() - (self.outer @ directions).square()

    def times(self, matrices: Tensor) -> Tensor:
        """Λ T, for T (P, C, Z)."""
        outer = self.outer[..., None]
        return self.base[..., None] * matrices - outer * (outer.mT @ matrices)

    def scaled(self, scale: Tensor) -> "RankOneHessian":
        return RankOneHessian(self.base * scale.square(), self.outer * scale)

    @classmethod
    def of_diagonal(cls, values: Tensor) -> "RankOneHessian":
        return cls(values, torch.zeros_like(values))

    def root_times(self, vectors: Tensor) -> Tensor:
        """R v for a root with R Rᵀ = Λ: (..., P, rank) -> (..., P, C).

        A rank of C − 1 is a softmax's: κ (diag p − ppᵀ) = diag √(κp) (I − √p√pᵀ) diag √(κp).
        """
        root = self.base.sqrt()
        if vectors.shape[-1] == root.shape[-1]:
            return root * vectors
        return root * orthogonal_to((root / root.norm(dim=-1, keepdim=True)).nan_to_num(), vectors)


@dataclass(frozen=True)
class DenseHessian:
    """Λ = R Rᵀ"""

    root: Tensor
    """(P, C, rank)"""

    def dense(self) -> Tensor:
        return self.root @ self.root.mT

    def diagonal(self) -> Tensor:
        return self.root.square().sum(-1)

    def sum(self) -> Tensor:
        return torch.einsum("pcr,pdr->cd", self.root, self.root)

    def along(self, directions: Tensor) -> Tensor:
        return (directions.T @ self.root).square().sum(-1)

    def times(self, matrices: Tensor) -> Tensor:
        return self.root @ (self.root.mT @ matrices)

    def scaled(self, scale: Tensor) -> "DenseHessian":
        return DenseHessian(scale[..., None] * self.root)

    def root_times(self, vectors: Tensor) -> Tensor:
        return torch.einsum("pcr,...pr->...pc", self.root, vectors)


OutputHessian = RankOneHessian | DenseHessian


def orthogonal_to(unit: Tensor, vectors: Tensor) -> Tensor:
    """An isometry from (..., C − 1) onto the vectors orthogonal to a non-negative `unit` (..., C): a reflection."""
    mirror = torch.cat([unit[..., :-1], unit[..., -1:] + 1], -1)
    return F.pad(vectors, (0, 1)) - mirror * (vectors * unit[..., :-1]).sum(-1, keepdim=True) / mirror[..., -1:]


class Loss:
    """A subclass supplies `loss`, and may replace autograd by closed forms."""

    scale_is_arbitrary = False
    """Training would be the same under any multiple of it, so an automatic prior first finds the right one."""
    smooth = True
    """Whether it is known to have curvature. If not, `fit` looks, and takes a surrogate where there is none."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each output, shaped as the outputs. For a likelihood, that is the negative log likelihood.

        Args:
            outputs: the model's outputs.
            targets: their targets, in the same shape. None is missing.
        """
        raise NotImplementedError

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        """(..., P)"""
        return (self._terms(outputs, targets) / noise).sum(-1)

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            terms = self._terms(leaf := outputs.detach().requires_grad_(), targets)
            gradient = derivative(terms, leaf)
        return (terms.detach() / noise).sum(-1), gradient / noise

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> OutputHessian:
        """For outputs (P, C). Where the second derivative is negative, it is 0."""
        with torch.enable_grad():
            terms = self._terms(leaf := outputs.detach().requires_grad_(), targets)
            second = derivative(derivative(terms, leaf, again=True), leaf)
        return RankOneHessian.of_diagonal(second.clamp(min=0) / noise)

    def is_elementwise(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether it has a term for each output, which could be weighed on its own."""
        return True

    def require_suited(self, layout: Layout) -> None:
        """Raises if it cannot apply to outputs of this shape."""

    def _terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        missing = targets.isnan()
        filled = targets.masked_fill(missing, 1).expand_as(outputs)
        return self.loss(outputs.masked_fill(missing, 1), filled).masked_fill(missing, 0)


def derivative(values: Tensor, leaf: Tensor, *, again: bool = False) -> Tensor:
    """Of their sum. With `again`, it can be differentiated in turn."""
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(values.sum(), leaf, retain_graph=True, create_graph=again, materialize_grads=True)[0]
