"""H itself: (Z·D)² values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._autodiff.blocks import Block, Source, joined_jacobian
from ..._kernel.covariance import Covariance, DenseCovariance
from ..._likelihoods.hessians import Hessian
from ..._runtime import budgets, registry
from ..._runtime.chunks import chunks
from .curvature import BlockJob, Curvature, HeadBasis, add_outer, eigh
from .standard import Standard


@registry.stored_as("vectors")
@dataclass(frozen=True)
class DenseBasis:
    vectors: Tensor
    """(Z, D, Z·D)"""

    def covariance(self, features: Tensor, variances: Tensor) -> Covariance:
        def covariance(rows: slice) -> Tensor:
            root = ((features[rows] @ self.vectors).transpose(0, 1) * variances.sqrt()).double()
            return root @ root.mT

        cost = len(self.vectors) * len(variances)
        matrices = torch.cat(
            [covariance(rows) for rows in chunks(features.shape[0], cost=cost, budget=budgets.LARGE_CHUNK)]
        )
        jitter = torch.diag_embed(1e-13 * matrices.diagonal(dim1=1, dim2=2).detach() + 1e-300)
        return DenseCovariance(torch.linalg.cholesky_ex(matrices + jitter).L.to(features.dtype))

    def root_times(self, normal: Tensor, variances: Tensor) -> Tensor:
        vectors = self.vectors.flatten(0, 1)
        return ((normal.flatten(1) @ vectors * variances.sqrt()) @ vectors.T).reshape(normal.shape)


class Full(Curvature):
    name = "full"
    basis = DenseBasis
    joint = True

    def __init__(self, n_preactivations: int, n_features: int, device: torch.device):
        self._h = torch.zeros(
            n_preactivations, n_preactivations, n_features, n_features, dtype=torch.float64, device=device
        )

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        return 5 * (n_preactivations * n_features) ** 2

    def add(self, features: Tensor, hessian: Hessian) -> None:
        dense, flat = hessian.dense(), self._h.view(-1, features.shape[1])
        for rows in chunks(
            len(features), cost=len(flat), budget=max(2 * budgets.CHUNK, min(budgets.HUGE_CHUNK, 4 * flat.numel()))
        ):
            weighted = dense[rows].flatten(1)[:, :, None] * features[rows, None]  # (P, Z·Z, D)
            flat.addmm_(weighted.flatten(1).T, features[rows])

    def totals(self) -> list[Tensor]:
        return [self._h]

    def standardise(self, standard: Standard) -> None:
        self._h = standard.products(self._h)

    def eigen(self, scale: Tensor) -> tuple[Tensor, HeadBasis]:
        scaled = torch.outer(scale, scale)[:, :, None, None] * self._h
        values, vectors = eigh(scaled.transpose(1, 2).flatten(2).flatten(0, 1))
        return values, DenseBasis(vectors.unflatten(0, (len(scale), -1)))

    @classmethod
    def over_blocks(cls, job: BlockJob) -> Tensor:
        job.add([whole := DenseGGN(job.blocks, job.like)])
        return whole.total[0]

    @classmethod
    def peak_bytes(cls, blocks: Sequence[Block], itemsize: int) -> int:
        return torch.float64.itemsize * cls.peak_values(sum(block.size for block in blocks), 1)


class DenseGGN:
    """H itself, over all blocks laid end to end."""

    def __init__(self, blocks: Sequence[Block], like: Tensor):
        self._blocks, size = list(blocks), sum(block.size for block in blocks)
        self.total = like.new_zeros(1, size, size, dtype=torch.float64)

    def add(self, jacobians: Source) -> None:
        if (own := joined_jacobian(self._blocks, jacobians)) is not None:
            add_outer(self.total, own.matrices.squeeze(-1))

    def totals(self) -> list[Tensor]:
        return [self.total]
