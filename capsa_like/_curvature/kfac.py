"""H ≈ G ⊗ A, with G the mean of Λ and A = Σ aaᵀ. Exact when Λ is the same at every position."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .._likelihoods import Hessian
from .._spread import EigenSpread, Spread, safe_sqrt
from .posterior import Basis, eigh
from .standard import Standard

DENSE_RESULTS = 2048
"""With more results than this, G is diagonal."""


@dataclass(frozen=True)
class KroneckerBasis:
    features: Tensor
    """V, the eigenvectors of A: (D, D)."""
    results: Tensor | None = None
    """U, the eigenvectors of G: (Z, Z). `None` is the identity."""

    def spread(self, features: Tensor, variances: Tensor) -> Spread:
        """U diag(v) Uᵀ, with v_c = Σ_d (Vᵀa)_d² / (γ_c α_d + δ)."""
        own = (features @ self.features).square() @ variances.T
        return EigenSpread(self.results, safe_sqrt(own), own.new_ones(()))

    def colour(self, normal: Tensor, variances: Tensor) -> Tensor:
        if self.results is None:
            return (variances.sqrt() * (normal @ self.features)) @ self.features.T
        return self.results @ (variances.sqrt() * (self.results.T @ normal @ self.features)) @ self.features.T


class KFAC:
    basis: ClassVar[type[Basis]] = KroneckerBasis

    def __init__(self, n_results: int, n_features: int, device: torch.device):
        shape = (n_results, n_results) if n_results <= DENSE_RESULTS else (n_results,)
        self._g = torch.zeros(shape, dtype=torch.float64, device=device)
        self._a = torch.zeros(n_features, n_features, dtype=torch.float64, device=device)
        self._a_eigen: tuple[Tensor, Tensor] | None = None
        self._count = self._a.new_zeros(())

    @staticmethod
    def peak_values(n_results: int, n_features: int) -> int:
        g = n_results**2 if n_results <= DENSE_RESULTS else n_results
        return 5 * (g + n_features**2 + n_results * n_features)

    def add(self, features: Tensor, hessian: Hessian) -> None:
        self._g += hessian.sum() if self._g.ndim == 2 else hessian.diagonal().sum(0)
        self._a.addmm_(features.T, features)
        self._a_eigen = None
        self._count += len(features)

    def totals(self) -> list[Tensor]:
        return [self._g, self._a, self._count]

    def standardise(self, standard: Standard) -> None:
        self._a, self._a_eigen = standard.products(self._a), None

    def along(self, basis: KroneckerBasis, scale: Tensor) -> Tensor:
        """The diagonal of G ⊗ A in a basis, (Z, D)."""
        u, v = None if basis.results is None else scale[:, None] * basis.results, basis.features
        gamma = scale.square() * self._g if u is None else (u * (self._g @ u)).sum(0)
        return torch.outer(gamma.clamp(min=0) / self._count, (v * (self._a @ v)).sum(0).clamp(min=0))

    def eigen(self, scale: Tensor) -> tuple[Tensor, KroneckerBasis]:
        u: Tensor | None = None
        if self._g.ndim == 2:
            gamma, u = eigh(scale[:, None] * self._g * scale / self._count)
        else:
            gamma = scale.square() * self._g.clamp(min=0) / self._count
        alpha, v = self._a_eigen = self._a_eigen or eigh(self._a)
        return torch.outer(gamma, alpha), KroneckerBasis(v, u)
