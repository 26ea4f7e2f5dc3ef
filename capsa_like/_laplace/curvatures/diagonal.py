"""H ≈ diag H. It ignores that features are correlated, which usually overstates the variance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._autodiff.blocks import Block, Source
from ..._autodiff.jacobians import BlockBasis
from ..._kernel.covariance import Covariance, EigenCovariance, safe_sqrt
from ..._likelihoods.hessians import Hessian
from ..._runtime import registry
from .curvature import BlockEigen, BlockJob, Curvature, HeadBasis
from .standard import Standard


@registry.stored_as()
@dataclass(frozen=True)
class StandardBasis:
    def covariance(self, features: Tensor, variances: Tensor) -> Covariance:
        return EigenCovariance(None, safe_sqrt(features.square() @ variances.T), features.new_ones(()))

    def root_times(self, normal: Tensor, variances: Tensor) -> Tensor:
        return variances.sqrt() * normal


class Diagonal(Curvature):
    name = "diagonal"
    basis = StandardBasis
    shifts = False

    def __init__(self, n_preactivations: int, n_features: int, device: torch.device):
        self._h = torch.zeros(n_preactivations, n_features, dtype=torch.float64, device=device)

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        return 5 * n_preactivations * n_features

    def add(self, features: Tensor, hessian: Hessian) -> None:
        self._h.addmm_(hessian.diagonal().T, features.square())

    def totals(self) -> list[Tensor]:
        return [self._h]

    def standardise(self, standard: Standard) -> None:
        self._h *= standard.scale.square()

    def eigen(self, scale: Tensor) -> tuple[Tensor, HeadBasis]:
        return scale[:, None].square() * self._h.clamp(min=0), StandardBasis()

    @classmethod
    def over_blocks(cls, job: BlockJob) -> BlockEigen:
        sums = [
            DiagonalGGN(block, BlockBasis(prior_scale), job.like)
            for block, prior_scale in zip(job.blocks, job.prior_scale, strict=True)
        ]
        job.add(sums)
        return [one.eigen() for one in sums]


class DiagonalGGN:
    """The diagonal of H in a given basis: the standard one, or KFAC's for EKFAC."""

    def __init__(self, block: Block, basis: BlockBasis, like: Tensor):
        self.block, self.basis, self.total = block, basis, like.new_zeros(block.shape)

    def add(self, jacobians: Source) -> None:
        if (own := jacobians.of(self.block)) is not None:
            self.total += own.squares(self.basis)

    def totals(self) -> list[Tensor]:
        return [self.total]

    def eigen(self) -> tuple[BlockBasis, Tensor]:
        return self.basis, self.total
