"""H ≈ diag H. It ignores that features are correlated, which usually overstates the variance."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .._likelihoods import Hessian
from .._spread import EigenSpread, Spread, safe_sqrt
from .posterior import Basis
from .standard import Standard


@dataclass(frozen=True)
class StandardBasis:
    def spread(self, features: Tensor, variances: Tensor) -> Spread:
        return EigenSpread(None, safe_sqrt(features.square() @ variances.T), features.new_ones(()))

    def colour(self, normal: Tensor, variances: Tensor) -> Tensor:
        return variances.sqrt() * normal


class Diagonal:
    basis: ClassVar[type[Basis]] = StandardBasis

    def __init__(self, n_results: int, n_features: int, device: torch.device):
        self._h = torch.zeros(n_results, n_features, dtype=torch.float64, device=device)

    @staticmethod
    def peak_values(n_results: int, n_features: int) -> int:
        return 5 * n_results * n_features

    def add(self, features: Tensor, hessian: Hessian) -> None:
        self._h.addmm_(hessian.diagonal().T, features.square())

    def totals(self) -> list[Tensor]:
        return [self._h]

    def standardise(self, standard: Standard) -> None:
        """A diagonal does not tell what a shift would do, so it is given none."""
        self._h *= standard.scale.square()

    def eigen(self, scale: Tensor) -> tuple[Tensor, Basis]:
        return scale[:, None].square() * self._h.clamp(min=0), StandardBasis()
