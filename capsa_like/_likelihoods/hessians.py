"""The Hessian of a loss in the outputs, at each position. Where it can, it costs C values and not C²."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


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
