"""KFAC's eigenvectors U ⊗ V, with the diagonal of the true H in that basis as eigenvalues. It takes two passes.

George et al. (2018). For a last layer, the second pass may be over a sample of the positions.
"""

import torch
from torch import Tensor

from ..._likelihoods.hessians import Hessian
from .curvature import BlockEigen, BlockJob
from .diagonal import DiagonalGGN
from .kfac import KFAC, KroneckerBasis


class EKFAC(KFAC):
    """Add every position, call `fix_basis`, and add them again."""

    name = "ekfac"
    passes = 2
    _fixed: tuple[KroneckerBasis, Tensor, Tensor] | None = None

    def fix_basis(self, scale: Tensor) -> None:
        values, basis = super().eigen(scale)
        self._fixed = basis, scale, values.zero_()

    def add(self, features: Tensor, hessian: Hessian) -> None:
        """In the second pass, λ_cd = Σₚ (u_cᵀ Λₚ u_c) (v_dᵀ aₚ)²."""
        if self._fixed is None:
            return super().add(features, hessian)
        basis, scale, values = self._fixed
        u = basis.preactivations
        along = scale.square() * hessian.diagonal() if u is None else hessian.along(scale[:, None] * u)
        values.addmm_(along.T, (features @ basis.features).square())

    def extrapolate(self, sample: KFAC) -> None:
        """After a second pass over a sample, of which this is the KFAC: KFAC errs on the whole as it does there."""
        assert self._fixed is not None
        basis, scale, values = self._fixed
        whole, part = self.along(basis, scale), sample.along(basis, scale)
        seen = part > 1e-9 * whole
        values.div_(part).masked_fill_(~seen, 1).mul_(whole)

    def totals(self) -> list[Tensor]:
        return super().totals() if self._fixed is None else [self._fixed[2]]

    def eigen(self, scale: Tensor) -> tuple[Tensor, KroneckerBasis]:
        """`scale` may differ from the basis's by one factor for each block of G, as a regression's noise does."""
        assert self._fixed is not None
        basis, fixed, values = self._fixed
        gain = (scale / fixed).square()
        gain = gain if basis.preactivations is None else gain @ basis.preactivations.square()
        return torch.mul(gain[:, None], values).clamp_(min=0), basis

    @classmethod
    def over_blocks(cls, job: BlockJob) -> BlockEigen:
        eigen = job.ranks.first("the basis", super().over_blocks(job))
        again = [DiagonalGGN(block, eigen.pop(0)[0], job.like) for block in job.blocks]
        job.add(again)
        return [one.eigen() for one in again]
