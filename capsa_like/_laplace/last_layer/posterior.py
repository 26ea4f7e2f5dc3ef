"""A Gaussian over a last layer's weights W (Z, D)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._kernel.covariance import Covariance
from ..._last_layer.linearised import Linearised
from ..._runtime import budgets
from ..._runtime.chunks import chunks
from ..curvatures.curvature import HeadBasis
from ..curvatures.standard import Standard


@dataclass(frozen=True)
class HeadPosterior:
    """The covariance of W / prior_scale is Q diag(variances) Qᵀ, with variances = 1 / (eigenvalues + δ)."""

    basis: HeadBasis
    variances: Tensor
    prior_scale: Tensor
    """(Z,)"""
    standard: Standard | None = None
    """If given, W stands for the weights on the standard features."""

    def features(self, features: Tensor) -> Tensor:
        """As the basis takes them."""
        return features if self.standard is None else self.standard.features(features)

    def weights(self, own: Tensor) -> Tensor:
        """The layer's weights, from those that the basis describes, (..., Z, D)."""
        scaled = self.prior_scale[:, None] * own
        return scaled if self.standard is None else self.standard.weights(scaled)

    def covariance(self, rows: Linearised) -> Covariance:
        """J Σ Jᵀ at each position."""
        return rows.output_covariance(
            self.basis.covariance(self.features(rows.features), self.variances).scaled(self.prior_scale)
        )

    def output_variances(self, rows: Linearised) -> Tensor:
        """diag J Σ Jᵀ, (P, C)."""
        parts = chunks(len(rows), cost=rows.cost(1), budget=budgets.LARGE_CHUNK)
        return torch.cat([self.covariance(rows[part]).variances() for part in parts])

    def changes(self, normal: Tensor) -> Tensor:
        """Standard normal draws (S, Z, D) -> draws of W − Ŵ."""
        return self.weights(self.basis.root_times(normal, self.variances))

    def solve(self, gradients: Tensor) -> Tensor:
        """The covariance times each of S weight matrices, (S, Z, D)."""
        return self.weights(
            self.basis.root_times(self.prior_scale[:, None] * self.features(gradients), self.variances.square())
        )
