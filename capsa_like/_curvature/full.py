"""H itself: (Z·D)² values."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from einops import einsum, rearrange
from torch import Tensor

from .._chunks import chunks
from .._likelihoods import Hessian
from .._spread import DenseSpread, Spread
from .posterior import Basis, eigh
from .standard import Standard


@dataclass(frozen=True)
class DenseBasis:
    vectors: Tensor
    """(Z, D, Z·D)"""

    def spread(self, features: Tensor, variances: Tensor) -> Spread:
        def covariance(rows: slice) -> Tensor:
            root = (einsum(features[rows], self.vectors, "p d, z d k -> p z k") * variances.sqrt()).double()
            return root @ root.mT

        cost = len(self.vectors) * len(variances)
        matrices = torch.cat([covariance(rows) for rows in chunks(features.shape[0], cost=cost, budget=2**22)])
        jitter = torch.diag_embed(1e-13 * matrices.diagonal(dim1=1, dim2=2).detach() + 1e-300)
        return DenseSpread(torch.linalg.cholesky_ex(matrices + jitter).L.to(features.dtype))

    def colour(self, normal: Tensor, variances: Tensor) -> Tensor:
        vectors = self.vectors.flatten(0, 1)
        return ((normal.flatten(1) @ vectors * variances.sqrt()) @ vectors.T).reshape(normal.shape)


class Full:
    basis: ClassVar[type[Basis]] = DenseBasis

    def __init__(self, n_results: int, n_features: int, device: torch.device):
        self._h = torch.zeros(n_results, n_results, n_features, n_features, dtype=torch.float64, device=device)

    @staticmethod
    def peak_values(n_results: int, n_features: int) -> int:
        return 5 * (n_results * n_features) ** 2

    def add(self, features: Tensor, hessian: Hessian) -> None:
        dense, flat = hessian.dense(), self._h.view(-1, features.shape[1])
        for rows in chunks(len(features), cost=len(flat), budget=max(2**21, min(2**24, 4 * flat.numel()))):
            weighted = dense[rows].flatten(1)[:, :, None] * features[rows, None]  # (P, Z·Z, D)
            flat.addmm_(weighted.flatten(1).T, features[rows])

    def totals(self) -> list[Tensor]:
        return [self._h]

    def standardise(self, standard: Standard) -> None:
        self._h = standard.products(self._h)

    def eigen(self, scale: Tensor) -> tuple[Tensor, Basis]:
        scaled = torch.outer(scale, scale)[:, :, None, None] * self._h
        values, vectors = eigh(rearrange(scaled, "y z d e -> (y d) (z e)"))
        return values, DenseBasis(rearrange(vectors, "(z d) k -> z d k", z=len(scale)))
