"""The top K eigenvectors of the exact GGN over N weights, from a streaming sketch, and the posterior that they give.

H = Σ (Jᵀv)(Jᵀv)ᵀ is BᵀB for the matrix B whose rows are the gradients Jᵀv. The sketch collects those rows, and whenever
it is full it keeps only their top singular directions (incremental SVD; Brand, 2002). That drops a positive
semi-definite part of H, so under one prior and noise the posterior is never narrower than the exact one.

With orthonormal directions Q (K, N), any function of H is f(H) = f(0) I + Qᵀ diag(f(λ) − f(0)) Q.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from .._autodiff.blocks import Block, JacobianSource, joined_jacobian
from .._autodiff.jacobians import BlockBasis, Jacobian
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.ranks import Ranks
from .._runtime.state import stored
from .curvatures import Curvature
from .posterior import Eigen, Factor, JointGGN, Posterior, eigh

_ROUNDING = 1e-14  # of the top eigenvalue. Below it, a float64 Gram matrix does not determine a direction


@stored("low-rank laplace factor")
@dataclass(frozen=True, kw_only=True)
class LowRankFactor(Factor):
    """A Gaussian over all weights. The first K `variances` are along `directions`, and the rest are the prior's."""

    directions: Tensor
    """Q, (K, N)"""

    def times(self, diagonal: Tensor, vectors: Tensor) -> Tensor:
        assert self.basis.prior_scale is not None
        return self.basis.prior_scale * self._multiply(diagonal, vectors.flatten(1)).view(vectors.shape)

    def output_covariance(self, jacobian: Jacobian, size: int) -> Tensor:
        """Square J Σ^½. Subtracting from the prior's covariance instead would lose a small variance to rounding."""
        gradients = jacobian.in_basis(self.basis).dense()[:, 0, :, :, 0]  # (B, outputs, N)
        root = self._multiply(self.variances.sqrt(), gradients).unflatten(1, (-1, size))
        return root @ root.mT

    def _multiply(self, diagonal: Tensor, vectors: Tensor) -> Tensor:
        """Multiply vectors (..., N) by the matrix with the eigenvalues `diagonal`, in the order of `variances`."""
        q, diagonal = self.directions, diagonal.flatten()
        coordinates = vectors @ q.T
        if len(q) == len(diagonal):
            return (coordinates * diagonal) @ q
        return ((coordinates * (diagonal[: len(q)] - diagonal[-1])) @ q).addcmul_(vectors, diagonal[-1])


class LowRankGGN(JointGGN):
    """An H whose `Eigen` has all N eigenvalues, but only the first K eigenvectors, (1, N, K)."""

    def posterior(self, deltas: Sequence[float]) -> Posterior:
        std, values, vectors = self._whitened(deltas)
        assert self.prior_scales[0] is not None
        variances = 1 / (F.pad(values, (0, len(std) - len(values))).view(1, -1, 1) + 1)  # in units of the prior's
        factor = LowRankFactor(BlockBasis(std * self.prior_scales[0]), variances, 1.0, joint=True, directions=vectors.T)
        return Posterior([factor]).to(self.dtype)

    def _whitened(self, deltas: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
        values, vectors, _ = self.eigens[0]
        assert vectors is not None
        std, values = self._prior_std(deltas), self.scale * values.flatten()[: vectors.shape[2]]
        if len(set(deltas)) == 1 or not len(values):
            return std, values / deltas[0], vectors[0]
        values, directions = _diagonalise(vectors[0].T, values.sqrt(), std.flatten(), len(values))
        return std, values, directions.T


class LowRank(Curvature):
    """H ≈ BᵀB over all weights, which is exact until the data has given more gradients than the rank."""

    name = "lowrank"
    joint = True
    has_closed_form = False
    decomposition = LowRankGGN

    def __init__(self, block: Block, like: Tensor, parts: list[Block]):
        """`parts` are the blocks that lie end to end in `block`."""
        super().__init__(block, like)
        self._parts, self._rank, self._count = parts, max_rank(block.size), 0
        self.total = like.new_empty(_capacity(self._rank), block.size)  # B is its first `_count` rows

    @classmethod
    def for_blocks(cls, blocks: list[Block], like: Tensor) -> list[Curvature]:
        return [cls(Block("all", "flat", 1, sum(block.size for block in blocks), 1), like, blocks)]

    def add_jacobians(self, jacobians: JacobianSource) -> None:
        if (jacobian := joined_jacobian(self._parts, jacobians)) is not None:
            self._append(jacobian.matrices.reshape(-1, self.block.size))

    @staticmethod
    def merge(sums: Sequence[Curvature], ranks: Ranks) -> None:
        """Sketch the rows of all ranks' sketches, in the same order on each."""
        (sketch,) = sums
        assert isinstance(sketch, LowRank)
        if ranks.size > 1:
            parts, sketch._count = ranks.gather("the curvature", sketch.total[: sketch._count].clone()), 0
            for rows in parts:
                sketch._append(rows)

    def eigen(self, scale: Tensor | None) -> Eigen:
        assert scale is not None
        values, directions = _diagonalise(self.total[: self._count], scale.new_ones(()), scale.flatten(), self._rank)
        return Eigen(F.pad(values, (0, self.block.size - len(values))).view(self.block.shape), directions.T[None])

    @classmethod
    def peak_bytes(cls, blocks: Sequence[Block], itemsize: int) -> int:
        size = sum(block.size for block in blocks)
        return itemsize * size * (max_rank(size) + _capacity(max_rank(size)))

    def _append(self, rows: Tensor) -> None:
        while len(rows):
            if self._count == len(self.total):
                self._truncate()
            count = min(len(rows), len(self.total) - self._count)
            self.total[self._count : self._count + count] = rows[:count]
            self._count, rows = self._count + count, rows[count:]

    def _truncate(self) -> None:
        """Replace B by UᵀB in place, for its top left singular vectors U."""
        parts = [self.total[:, part] for part in _column_chunks(self.total)]
        values, left = eigh(_gram(part.double() for part in parts))
        top = left[:, values.topk(self._rank).indices]
        for part in parts:
            part[: self._rank] = top.T @ part.double()
        self._count = self._rank


def max_rank(n_weights: int) -> int:
    """Return how many directions are kept of a GGN over so many weights."""
    return min(max(budgets.SKETCH // n_weights, budgets.MIN_SKETCH_RANK), budgets.MAX_SKETCH_RANK, n_weights)


def _capacity(rank: int) -> int:
    return rank + rank // 4 + 1


def _diagonalise(rows: Tensor, row_scale: Tensor, column_scale: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return at most `rank` top eigenvalues (K,) and eigenvectors (K, N) of BᵀB, where B is `rows` with both scales."""

    def scaled(part: slice) -> Tensor:
        return (rows[:, part] * column_scale[part]).mul_(row_scale.view(-1, 1))

    values, left = eigh(_gram(map(scaled, _column_chunks(rows))))
    order = values.argsort(descending=True)[:rank]
    order = order[values[order] > _ROUNDING * values[order[:1]]]
    values, left = values[order], left[:, order]
    directions = rows.new_empty(len(order), rows.shape[1])
    for part in _column_chunks(rows):
        directions[:, part] = (left / values.sqrt()).T @ scaled(part)
    return values, directions


def _column_chunks(rows: Tensor) -> list[slice]:
    return chunks(rows.shape[1], cost=len(rows), device=rows.device)


def _gram(parts: Iterable[Tensor]) -> Tensor:
    """Return BBᵀ from runs of B's columns."""
    return functools.reduce(Tensor.add_, (part @ part.T for part in parts))
