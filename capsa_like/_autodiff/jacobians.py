"""The Jacobian of K outputs of each of B examples in one block of weights W, which is G matrices of shape (Z, D).

If a layer computes zₜ = W aₜ at T positions, and gₜ is an output's gradient in zₜ, then that output's gradient in W is
J = Σₜ gₜ aₜᵀ. `FactoredJacobian` holds g and a, `EmbeddingJacobian` holds a one-hot a as indices, and `DenseJacobian`
holds J itself. Each computes what Laplace and influence functions need, without building J where that is cheaper.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Protocol

import torch
from einops import rearrange
from torch import Tensor

from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.state import stored

_MIN_TILE_ROWS = 16


class Jacobian(Protocol):
    """The operations that all three forms support."""

    def dense(self) -> Tensor:
        """Return J, (B, G, K, Z, D)."""

    def in_basis(self, basis: "BlockBasis") -> "Jacobian":
        """Return the Jacobian in W̃, in the form that leaves `output_covariance` the least work."""

    def ggn_diagonal(self, basis: "BlockBasis") -> Tensor:
        """Return the diagonal of JᵀJ in the basis, summed over examples: (G, Z, D)."""

    def output_covariance(self, basis: "BlockBasis", variances: Tensor, size: int) -> Tensor:
        """Return J Σ Jᵀ within each run of `size` outputs, (B, K / size, size, size). Σ is diagonal in the basis."""

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        """Add M weighted sums of J's rows to `totals`, (M, G, Z, D). `weights` is (M, B, K)."""

    def dots(self, vectors: Tensor) -> Tensor:
        """Return J v for R vectors: (R, G, Z, D) -> (R, B, K)."""


@stored("block basis")
@dataclass(frozen=True)
class BlockBasis:
    """A change of coordinates, W = prior_scale · left W̃ rightᵀ. A part that is `None` is the identity."""

    prior_scale: Tensor | None = None
    """(G, Z, 1)"""
    left: Tensor | None = None
    """(G, Z, Z)"""
    right: Tensor | None = None
    """(G, D, D)"""

    def preactivations(self, gradients: Tensor) -> Tensor:
        """Convert gradients in the pre-activations, (B, G, K, T, Z), to this basis."""
        if self.prior_scale is not None:
            gradients = gradients * self.prior_scale.mT[:, None]
        return _times(gradients, self.left)

    def features(self, features: Tensor) -> Tensor:
        """Convert features, (B, G, ..., D), to this basis."""
        return _times(features, self.right)

    def matrices(self, gradients: Tensor) -> Tensor:
        """Convert gradients in W, (B, G, K, Z, D), to gradients in W̃."""
        return self.preactivations(self.features(gradients).mT).mT

    def root_times(self, normal: Tensor, std: Tensor) -> Tensor:
        """Turn standard normal draws, (S, G, Z, D), into draws of W, where W̃ has independent elements of size `std`.

        This is the symmetric root, which does not depend on the signs of the eigenvectors or on the basis chosen
        for a repeated eigenvalue.
        """
        in_basis = std * _times(_times(normal, self.right).mT, self.left).mT
        left, right = (None if side is None else side.mT for side in (self.left, self.right))
        draws = _times(_times(in_basis, right).mT, left).mT
        return draws if self.prior_scale is None else self.prior_scale * draws


@dataclass(frozen=True)
class DenseJacobian:
    """J in full."""

    matrices: Tensor
    """(B, G, K, Z, D)"""

    def dense(self) -> Tensor:
        return self.matrices

    def in_basis(self, basis: BlockBasis) -> Jacobian:
        return DenseJacobian(basis.matrices(self.matrices))

    def ggn_diagonal(self, basis: BlockBasis) -> Tensor:
        return basis.matrices(self.matrices).square().sum((0, 2))

    def output_covariance(self, basis: BlockBasis, variances: Tensor, size: int) -> Tensor:
        rotated = basis.matrices(self.matrices)
        return _inner_products(rotated, rotated * variances[:, None], size)

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        totals.view(len(totals), -1).addmm_(weights.flatten(1), self._rows())

    def dots(self, vectors: Tensor) -> Tensor:
        return (vectors.flatten(1) @ self._rows().T).unflatten(1, (len(self.matrices), -1))

    def _rows(self) -> Tensor:
        return rearrange(self.matrices, "b g k z d -> (b k) (g z d)")


@dataclass(frozen=True)
class FactoredJacobian:
    """J = Σₜ gₜ aₜᵀ, for a linear layer or a convolution."""

    preactivations: Tensor
    """g, (B, G, K, T, Z)"""
    features: Tensor
    """a, (B, G, T, D)"""

    def dense(self) -> Tensor:
        _, _, n_outputs, _, n_preactivations = self.preactivations.shape
        return (self.preactivations.mT.flatten(2, 3) @ self.features).unflatten(2, (n_outputs, n_preactivations))

    def in_basis(self, basis: BlockBasis) -> Jacobian:
        if self.features.shape[2] > 1:
            return DenseJacobian(self.dense()).in_basis(basis)
        return FactoredJacobian(basis.preactivations(self.preactivations), basis.features(self.features))

    def ggn_diagonal(self, basis: BlockBasis) -> Tensor:
        if self.features.shape[2] > 1:
            sums = (torch.cat([tile.square().sum((0, 2)) for _, tile in tiles], 1) for tiles in self._tiles(basis))
            return functools.reduce(Tensor.add_, sums)
        squared_gradients = basis.preactivations(self.preactivations).square().sum((2, 3))
        return torch.einsum("bgz,bgd->gzd", squared_gradients, basis.features(self.features)[:, :, 0].square())

    def output_covariance(self, basis: BlockBasis, variances: Tensor, size: int) -> Tensor:
        def tile_gram(z_slice: slice, tile: Tensor) -> Tensor:
            tile.mul_(variances[:, None, z_slice].sqrt())
            return _inner_products(tile, tile, size)

        _, _, n_outputs, positions, _ = self.preactivations.shape
        if positions > 1 and positions**2 > n_outputs * min(positions, size):
            return torch.cat([functools.reduce(torch.add, starmap(tile_gram, tiles)) for tiles in self._tiles(basis)])
        # With few positions it is cheaper to sum g_tz g_uz Σ_d a_td a_ud v_zd over z and all pairs (t, u).
        gradients, features = basis.preactivations(self.preactivations), basis.features(self.features)
        terms = (
            _times(features * features[:, :, u, None], variances.mT)[:, :, None] * gradients[:, :, :, u, None]
            for u in range(positions)
        )
        return _inner_products(gradients, functools.reduce(torch.add, terms), size)

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        if self._is_thin:
            weighted = torch.einsum("mbk,bkz->mzb", weights, self.preactivations[:, 0, :, 0])
            totals.view(-1, totals.shape[-1]).addmm_(weighted.flatten(0, 1), self.features[:, 0, 0])
            return
        for rows, part in self._dense_chunks(budgets.HUGE_CHUNK):
            part.add_to(totals, weights[:, rows])

    def dots(self, vectors: Tensor) -> Tensor:
        if self._is_thin:
            changes = vectors[:, 0] @ self.features[:, 0, 0].T
            return torch.einsum("rzb,bkz->rbk", changes, self.preactivations[:, 0, :, 0])
        return torch.cat([part.dots(vectors) for _, part in self._dense_chunks(budgets.HUGE_CHUNK)], 1)

    @property
    def _is_thin(self) -> bool:
        """Whether each example has one outer product, and there are no more examples than features."""
        examples, groups, positions, n_features = self.features.shape
        return groups == positions == 1 and examples <= n_features

    def _dense_chunks(self, budget: int) -> Iterator[tuple[slice, DenseJacobian]]:
        """Yield J for a few examples at a time."""
        examples, groups, n_outputs, _, n_preactivations = self.preactivations.shape
        cost = groups * n_outputs * n_preactivations * self.features.shape[-1]
        for rows in chunks(examples, cost=cost, budget=budget, device=self.features.device):
            yield rows, DenseJacobian(FactoredJacobian(self.preactivations[rows], self.features[rows]).dense())

    def _tiles(self, basis: BlockBasis) -> Iterator[Iterable[tuple[slice, Tensor]]]:
        """Yield J in the basis for a few examples at a time, as slices along Z that stay in a CPU's cache."""
        examples, groups, n_outputs, positions, n_preactivations = self.preactivations.shape
        n_features, device = self.features.shape[-1], self.features.device
        cost_to_rotate_dense = n_outputs * n_preactivations * n_features * (n_preactivations + n_features)
        cost_to_rotate_factors = positions * (n_features**2 + n_outputs * n_preactivations**2)
        if cost_to_rotate_dense < cost_to_rotate_factors:
            for _, part in self._dense_chunks(budgets.CHUNK):
                yield [(slice(None), basis.matrices(part.matrices))]
            return
        gradients, features = basis.preactivations(self.preactivations), basis.features(self.features)
        row_size = groups * n_outputs * n_features
        for rows in chunks(examples, cost=row_size * min(n_preactivations, _MIN_TILE_ROWS), device=device):
            z_slices = chunks(n_preactivations, cost=row_size * (rows.stop - rows.start), device=device)
            yield ((z, FactoredJacobian(gradients[rows, ..., z], features[rows]).dense()) for z in z_slices)


@dataclass(frozen=True)
class EmbeddingJacobian:
    """J = Σₜ gₜ aₜᵀ for an embedding, whose one-hot features are held as indices. Its basis has no `right`."""

    preactivations: Tensor
    """g, (B, 1, K, T, Z)"""
    indices: Tensor
    """(B, T)"""
    n_features: int

    def dense(self) -> Tensor:
        gradients = self.preactivations
        table = gradients.new_zeros(*gradients.shape[:3], self.n_features, gradients.shape[-1])
        return table.scatter_add_(3, self.indices[:, None, None, :, None].expand_as(gradients), gradients).mT

    def in_basis(self, basis: BlockBasis) -> Jacobian:
        return EmbeddingJacobian(basis.preactivations(self.preactivations), self.indices, self.n_features)

    def ggn_diagonal(self, basis: BlockBasis) -> Tensor:
        gradients, totals = self._gradients_and_totals(basis)
        table = gradients.new_zeros(self.n_features, gradients.shape[-1])
        table.index_add_(0, self.indices.flatten(), (gradients * totals).sum((1, 2)).flatten(0, 1))
        return table.clamp_(min=0).T[None]

    def output_covariance(self, basis: BlockBasis, variances: Tensor, size: int) -> Tensor:
        gradients, totals = self._gradients_and_totals(basis)
        return _inner_products(gradients, totals * variances[0].T[self.indices][:, None, None], size)

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        for total, row_weights in zip(totals, weights, strict=True):
            weighted = torch.einsum("bk,bktz->zbt", row_weights, self.preactivations[:, 0])
            total[0].index_add_(1, self.indices.flatten(), weighted.flatten(1))

    def dots(self, vectors: Tensor) -> Tensor:
        gradients = self.preactivations[:, 0]
        return torch.stack([torch.einsum("zbt,bktz->bk", table[:, self.indices], gradients) for table in vectors[:, 0]])

    def _gradients_and_totals(self, basis: BlockBasis) -> tuple[Tensor, Tensor]:
        """Return each position's gradient, and its sum over the example's positions that hold the same index."""
        gradients = basis.preactivations(self.preactivations)
        same_index = (self.indices[:, :, None] == self.indices[:, None]).to(gradients.dtype)
        return gradients, torch.einsum("btu,bgkuz->bgktz", same_index, gradients)


def _times(vectors: Tensor, matrices: Tensor | None) -> Tensor:
    """Multiply each group's vectors by its matrix: (B, G, ..., N) @ (G, N, M). `None` is the identity."""
    if matrices is None:
        return vectors
    if len(matrices) > 1:
        return torch.einsum("bg...n,gnm->bg...m", vectors, matrices)
    if vectors.stride(-2) == 1 and vectors.shape[-2] > 1:  # a convolution's memory layout, which needs no copy this way
        return (matrices[0].T.expand(*vectors.shape[:-2], -1, -1) @ vectors.mT).mT
    return (vectors.reshape(-1, vectors.shape[-1]) @ matrices[0]).view(*vectors.shape[:-1], matrices.shape[-1])


def _inner_products(first: Tensor, second: Tensor, size: int) -> Tensor:
    """Return the inner products within each run of `size` along K, summed over G. Both tensors are (B, G, K, ...)."""
    first, second = (tensor.flatten(3).unflatten(2, (-1, size)) for tensor in (first, second))
    return (first @ second.mT).sum(1)
