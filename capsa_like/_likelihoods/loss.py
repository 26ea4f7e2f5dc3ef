"""What a model was trained to minimise, ℓ, with its gradient and its Hessian Λ = ∂²ℓ/∂z² in the model's outputs z.

Λ is the middle of the generalised Gauss-Newton matrix Σ Jᵀ Λ J. Outputs are (..., P, C) and targets (P, C), for P
positions with C outputs each. An output whose target is NaN adds nothing to ℓ or its gradient, but the caller must mask
it in Λ. `noise` broadcasts against the outputs and divides the loss: it is a regression's noise variance, or else 1.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._kernel.layout import Layout


class Loss:
    """A loss of the outputs. A subclass supplies `loss`, and may replace autograd by closed forms."""

    scale_is_arbitrary = False
    """Whether any multiple of the loss would train the same model, so that an automatic prior must first scale it."""
    smooth = True
    """Whether it is known to have curvature. If not, `fit` measures it, and smooths the loss at any kink."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each output, shaped as the outputs. For a likelihood, that is the negative log likelihood.

        Args:
            outputs: the model's outputs.
            targets: their targets, in the same shape. They hold no NaN: missing ones are filled in, and masked later.
        """
        raise NotImplementedError

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        """Return the loss of each position, (..., P)."""
        return self._sum(self._terms(outputs, targets), noise)

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss of each position, (..., P), and its gradient in the outputs, (..., P, C)."""
        with torch.enable_grad():
            terms = self._terms(leaf := outputs.detach().requires_grad_(), targets)
            gradient = derivative(terms, leaf)
        return self._sum(terms.detach(), noise), gradient / noise

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> "OutputHessian":
        """Return Λ for outputs (P, C), with negative second derivatives set to 0."""
        with torch.enable_grad():
            terms = self._terms(leaf := outputs.detach().requires_grad_(), targets)
            second = derivative(derivative(terms, leaf, create_graph=True), leaf)
        return RankOneHessian.of_diagonal(second.clamp(min=0) / noise)

    def is_elementwise(self, outputs: Tensor, targets: Tensor) -> bool:
        """Whether the loss has a separate term for each output."""
        return True

    def require_suited(self, layout: Layout) -> None:
        """Raise if the loss cannot apply to outputs of this shape."""

    def _sum(self, terms: Tensor, noise: Tensor) -> Tensor:
        return (terms / noise).sum(-1)

    def _terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return `loss`, with 0 where the target is missing."""
        missing = targets.isnan()
        filled = targets.masked_fill(missing, 1).expand_as(outputs)
        return self.loss(outputs.masked_fill(missing, 1), filled).masked_fill(missing, 0)


def derivative(values: Tensor, leaf: Tensor, *, create_graph: bool = False) -> Tensor:
    """Return the gradient of `values.sum()` in `leaf`, which is 0 if they do not depend on it."""
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    total = values.sum()
    return torch.autograd.grad(total, leaf, retain_graph=True, create_graph=create_graph, materialize_grads=True)[0]


class Hessian(Protocol):
    """One symmetric (C, C) matrix Λ for each of P positions."""

    def dense(self) -> Tensor:
        """Return Λ, (P, C, C)."""

    def diagonal(self) -> Tensor:
        """Return diag Λ, (P, C)."""

    def sum(self) -> Tensor:
        """Return the sum of Λ over positions, (C, C)."""

    def along(self, directions: Tensor) -> Tensor:
        """Return uᵀ Λ u for each column u of `directions`, (C, K) -> (P, K)."""


@dataclass(frozen=True)
class RankOneHessian:
    """Λ = diag(base) − outer outerᵀ, from two (P, C) tensors. It is diagonal, or a softmax's diag p − ppᵀ."""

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
        """Return Λ T, for one matrix T at each position, (P, C, columns)."""
        outer = self.outer[..., None]
        return self.base[..., None] * matrices - outer * (outer.mT @ matrices)

    def scaled(self, scale: Tensor) -> "RankOneHessian":
        """Return diag(scale) Λ diag(scale)."""
        return RankOneHessian(self.base * scale.square(), self.outer * scale)

    @classmethod
    def of_diagonal(cls, values: Tensor) -> "RankOneHessian":
        return cls(values, torch.zeros_like(values))

    def root_times(self, vectors: Tensor) -> Tensor:
        """Return R v for a root with R Rᵀ = Λ: (..., P, rank) -> (..., P, C).

        A rank of C − 1 is a softmax's: κ (diag p − ppᵀ) = diag √(κp) (I − √p√pᵀ) diag √(κp).
        """
        root = self.base.sqrt()
        if vectors.shape[-1] == root.shape[-1]:
            return root * vectors
        return root * orthogonal_to((root / root.norm(dim=-1, keepdim=True)).nan_to_num(), vectors)


@dataclass(frozen=True)
class DenseHessian:
    """Λ = R Rᵀ, for a loss whose Hessian has no structure."""

    root: Tensor  # (P, C, rank)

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
    """Map (..., C − 1) by a reflection onto the vectors orthogonal to a non-negative `unit` (..., C)."""
    mirror = torch.cat([unit[..., :-1], unit[..., -1:] + 1], -1)
    return F.pad(vectors, (0, 1)) - mirror * (vectors * unit[..., :-1]).sum(-1, keepdim=True) / mirror[..., -1:]
