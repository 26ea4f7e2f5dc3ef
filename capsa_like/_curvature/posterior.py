"""What every structure provides, and the Gaussian over a layer's weights W (Z, D) that is built on it.

The curvature is H = Σₚ Λₚ ⊗ aₚaₚᵀ, with aₚ the layer's features and Λₚ the Hessian in its results.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from .._chunks import chunks
from .._likelihoods import Hessian
from .._linearised import Linearised
from .._spread import Spread
from .standard import Standard


class Basis(Protocol):
    """The eigenvectors Q of H: a dataclass of tensors. `variances` has the shape of the eigenvalues."""

    def spread(self, features: Tensor, variances: Tensor) -> Spread:
        """The covariance of W @ features when W has covariance Q diag(variances) Qᵀ."""

    def colour(self, normal: Tensor, variances: Tensor) -> Tensor:
        """Q diag(√variances) Qᵀ applied to each of S weight matrices, (S, Z, D)."""


class Curvature(Protocol):
    basis: ClassVar[type[Basis]]

    def __init__(self, n_results: int, n_features: int, device: torch.device): ...

    @staticmethod
    def peak_values(n_results: int, n_features: int) -> int:
        """How many float64 values it needs at most, the eigensolver's included."""

    def add(self, features: Tensor, hessian: Hessian) -> None: ...

    def totals(self) -> list[Tensor]:
        """The tensors that `add` sums into, so that other processes' sums can be added."""

    def standardise(self, standard: Standard) -> None:
        """Makes the sums those of the standard features."""

    def eigen(self, scale: Tensor) -> tuple[Tensor, Basis]:
        """The eigenvalues and eigenvectors of H after Λ → diag(scale) Λ diag(scale)."""


@dataclass(frozen=True)
class Posterior:
    """The covariance of W / units is Q diag(variances) Qᵀ, with variances = 1 / (eigenvalues + δ)."""

    basis: Basis
    variances: Tensor
    units: Tensor
    """(Z,)"""
    standard: Standard | None = None
    """If given, W stands for the weights on the standard features."""

    def features(self, features: Tensor) -> Tensor:
        """As the basis takes them."""
        return features if self.standard is None else self.standard.features(features)

    def weights(self, own: Tensor) -> Tensor:
        """The layer's weights, from those that the basis describes, (..., Z, D)."""
        scaled = self.units[:, None] * own
        return scaled if self.standard is None else self.standard.weights(scaled)

    def spread(self, rows: Linearised) -> Spread:
        """J Σ Jᵀ at each position."""
        return rows.push_spread(self.basis.spread(self.features(rows.features), self.variances).scaled(self.units))

    def output_variances(self, rows: Linearised) -> Tensor:
        """diag J Σ Jᵀ, (P, C)."""
        parts = chunks(len(rows), cost=rows.cost(1), budget=2**22)
        return torch.cat([self.spread(rows[part]).variances() for part in parts])

    def changes(self, normal: Tensor) -> Tensor:
        """Standard normal draws (S, Z, D) -> draws of W − Ŵ."""
        return self.weights(self.basis.colour(normal, self.variances))

    def solve(self, gradients: Tensor) -> Tensor:
        """The covariance times each of S weight matrices, (S, Z, D)."""
        return self.weights(self.basis.colour(self.units[:, None] * self.features(gradients), self.variances.square()))


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """For positive semi-definite matrices (..., N, N), whose zero eigenvalues rounding can make negative.

    Dead units and a convolution's padding leave rows of zeros. They are set aside: LAPACK can fail on them.
    """
    size = matrix.shape[-1]
    (live,) = matrix.diagonal(dim1=-2, dim2=-1).reshape(-1, size).any(0).nonzero(as_tuple=True)
    if len(live) < size:
        values, vectors = matrix.new_zeros(matrix.shape[:-1]), torch.diag_embed(matrix.new_ones(matrix.shape[:-1]))
        if len(live):
            values[..., live], vectors[..., live[:, None], live] = eigh(matrix[..., live[:, None], live])
        return values, vectors
    try:
        values, vectors = torch.linalg.eigh(matrix)
    except torch.linalg.LinAlgError:  # too many repeated eigenvalues, which a change at rounding level parts
        nudge = torch.linspace(1e-13, 2e-13, size, dtype=matrix.dtype, device=matrix.device)
        values, vectors = torch.linalg.eigh(matrix + torch.diag_embed(nudge * matrix.diagonal(dim1=-2, dim2=-1)))
    return values.clamp(min=0), vectors
