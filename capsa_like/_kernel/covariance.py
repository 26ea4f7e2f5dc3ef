"""A covariance V between the C outputs of each of P positions, held as a root so that V is rarely built."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .._runtime.torch_private import is_symbolic

MANY_OUTPUTS = 64  # with fewer, draws are fastest with the positions innermost in memory, as (S, C, P)


class Covariance(Protocol):
    """One covariance V (C, C) for each of P positions."""

    @property
    def width(self) -> int:
        """Z, the number of standard normals that one draw takes."""

    def draw(self, mean: Tensor, normal: Tensor) -> Tensor:
        """Turn standard normal draws (S, Z) into draws from N(mean, V), (S, P, C)."""

    def variances(self) -> Tensor:
        """Return diag V, (P, C)."""

    def times(self, vector: Tensor) -> Tensor:
        """Return V @ vector, (P, C)."""

    def centred_variances(self, p: Tensor) -> Tensor:
        """Return Var(zₖ − p·z) for probabilities p (P, C). A variance that all outputs share cancels in it."""

    def root(self) -> Tensor:
        """Return R with V = R Rᵀ, (P, C, Z)."""

    def scaled(self, scale: Tensor) -> "Covariance":
        """Return diag(scale) V diag(scale), for a scale that broadcasts against (P, C)."""

    def at(self, positions: slice | Tensor) -> "Covariance":
        """Return V at these positions only."""

    def to_float64(self) -> "Covariance":
        """Return V in float64 if the outputs can share a variance, which may be huge and cancels in differences."""


@dataclass(frozen=True)
class EigenCovariance:
    """V = diag(scale) U diag(std²) Uᵀ diag(scale), with one basis U (Z, Z) for all positions, or none.

    Draws use the symmetric root U diag(std) Uᵀ. It does not depend on the signs of the eigenvectors or on
    the basis chosen for a repeated eigenvalue, both of which rounding can flip from one fit to the next.
    """

    basis: Tensor | None
    std: Tensor  # (P, Z)
    scale: Tensor  # broadcasts against (P, C)

    @property
    def width(self) -> int:
        return self.std.shape[-1]

    def draw(self, mean: Tensor, normal: Tensor) -> Tensor:
        positions, outputs = mean.shape
        if is_symbolic(positions) or positions < outputs or outputs >= MANY_OUTPUTS:
            if self.basis is None:
                return torch.addcmul(mean, self.scale * self.std, normal[:, None])
            return torch.addcmul(mean, self.scale, ((normal @ self.basis)[:, None] * self.std) @ self.basis.T)
        mean, std, scale = (part.expand_as(mean).T.contiguous() for part in (mean, self.std, self.scale))
        if self.basis is None:
            return torch.addcmul(mean, scale * std, normal[..., None]).mT
        rotated = (normal @ self.basis)[..., None] * std
        return torch.addcmul(mean, scale, self.basis.expand(len(normal), -1, -1) @ rotated).mT

    def variances(self) -> Tensor:
        if self.basis is None:
            std = self.scale * self.std
            return std * std
        return self.scale.square() * (self.std.square() @ self.basis.square().T)

    def times(self, vector: Tensor) -> Tensor:
        if self.basis is None:
            return self.variances() * vector
        return self.scale * ((self.std.square() * ((self.scale * vector) @ self.basis)) @ self.basis.T)

    def centred_variances(self, p: Tensor) -> Tensor:
        if self.basis is None:  # (1 − pₖ)² Vₖ + Σ over the other classes of pⱼ² Vⱼ
            variances = self.variances()
            weighted = p * p * variances
            return torch.addcmul(weighted.sum(1, keepdim=True) - weighted, variances, (1 - p).square())
        covariance, exact = self.to_float64(), p.double()
        return variances_against(covariance, covariance.variances(), exact / exact.sum(1, keepdim=True)).to(p.dtype)

    def root(self) -> Tensor:
        if self.basis is None:
            return torch.diag_embed(self.scale * self.std)
        return self.scale[..., None] * ((self.basis * self.std[:, None]) @ self.basis.T)

    def scaled(self, scale: Tensor) -> "EigenCovariance":
        return EigenCovariance(self.basis, self.std, self.scale * scale)

    def at(self, positions: slice | Tensor) -> "EigenCovariance":
        return EigenCovariance(self.basis, self.std[positions], self.scale.expand_as(self.std)[positions])

    def to_float64(self) -> Covariance:
        if self.basis is None:
            return self
        return EigenCovariance(self.basis.double(), self.std.double(), self.scale.double())


@dataclass(frozen=True)
class DenseCovariance:
    """V = R Rᵀ with a root R (P, C, Z) for each position."""

    factor: Tensor

    @property
    def width(self) -> int:
        return self.factor.shape[-1]

    def draw(self, mean: Tensor, normal: Tensor) -> Tensor:
        return torch.add(mean[..., None], self.factor @ normal.T).permute(2, 0, 1)

    def variances(self) -> Tensor:
        return self.factor.square().sum(-1)

    def times(self, vector: Tensor) -> Tensor:
        return (self.factor @ (self.factor.mT @ vector[..., None])).squeeze(-1)

    def centred_variances(self, p: Tensor) -> Tensor:
        mean = (p.unsqueeze(2) * self.factor).sum(1, keepdim=True)  # many tiny matrix products would be slower
        return torch.linalg.vector_norm(self.factor - mean, dim=2).square()

    def root(self) -> Tensor:
        return self.factor

    def scaled(self, scale: Tensor) -> "DenseCovariance":
        return DenseCovariance(scale[..., None] * self.factor)

    def at(self, positions: slice | Tensor) -> "DenseCovariance":
        return DenseCovariance(self.factor[positions])

    def to_float64(self) -> Covariance:
        return DenseCovariance(self.factor.double())


def variances_against(covariance: Covariance, diagonal: Tensor, weights: Tensor) -> Tensor:
    """Return Var(zₖ − w·z) = Vₖₖ − 2 (V w)ₖ + wᵀ V w, (P, C), given diag V and the weights w, both (P, C)."""
    cross = covariance.times(weights)
    return diagonal.sub(cross, alpha=2).add_((weights * cross).sum(1, keepdim=True))


def safe_sqrt(variance: Tensor) -> Tensor:
    """Return a square root whose gradient at 0 is 0, not infinite."""
    if not variance.requires_grad:
        return variance.clamp(min=0).sqrt()
    zero = variance <= 0
    return variance.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def matched_normal(count: int, size: int, generator: torch.Generator) -> Tensor:
    """Return (count, size) standard normal draws whose sample mean is 0 and whose sample variance is 1.

    All rows share these draws, so their sampling error would be a bias that no averaging over rows removes.
    Each column is a shuffle of the normal's quantiles. Given enough draws, columns are also uncorrelated.
    """
    quantiles = torch.special.ndtri((torch.arange(count, dtype=torch.float64, device=generator.device) + 0.5) / count)
    order = torch.rand(count, size, generator=generator, device=generator.device).argsort(0)
    draws = quantiles[order] / quantiles.square().mean().sqrt()
    if count < 2 * size + 2:
        return draws
    left, _, right = torch.linalg.svd(draws, full_matrices=False)
    return left @ right * count**0.5
