"""The Jacobian of K outputs of each of B examples in one block of weights, (G, Z, D), in three forms.

G counts a grouped convolution's groups, and T the positions at which an example meets the weights.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Protocol

import torch
from torch import Tensor

from .._runtime import budgets, registry
from .._runtime.budgets import chunks
from .._runtime.state import stored

_THINNEST_TILE = 16


@stored("block basis")
@registry.stored_as("units", "left", "right")
@dataclass(frozen=True)
class BlockBasis:
    """W = prior_scale · left W̃ rightᵀ. A part that is `None` is the identity."""

    prior_scale: Tensor | None = None
    """(G, Z, 1)"""
    left: Tensor | None = None
    """(G, Z, Z)"""
    right: Tensor | None = None
    """(G, D, D)"""

    def preactivations(self, gradients: Tensor) -> Tensor:
        """(B, G, K, T, Z), as gradients of W̃'s pre-activations."""
        if self.prior_scale is not None:
            gradients = gradients * self.prior_scale.mT[:, None]
        return _times(gradients, self.left)

    def features(self, features: Tensor) -> Tensor:
        return _times(features, self.right)

    def matrices(self, gradients: Tensor) -> Tensor:
        """Gradients in W, (B, G, K, Z, D), as gradients in W̃."""
        return self.preactivations(self.features(gradients).mT).mT

    def root_times(self, normal: Tensor, std: Tensor) -> Tensor:
        """Standard draws (S, G, Z, D) -> draws of W, when the elements of W̃ are independent.

        This is the symmetric root, which does not depend on the signs of the eigenvectors or on the basis chosen
        for a repeated eigenvalue.
        """
        own = std * _times(_times(normal, self.right).mT, self.left).mT
        left, right = (None if side is None else side.mT for side in (self.left, self.right))
        draws = _times(_times(own, right).mT, left).mT
        return draws if self.prior_scale is None else self.prior_scale * draws


def _times(vectors: Tensor, matrices: Tensor | None) -> Tensor:
    """(B, G, ..., N) @ (G, N, M)"""
    if matrices is None:
        return vectors
    if len(matrices) > 1:
        return torch.einsum("bg...n,gnm->bg...m", vectors, matrices)
    if vectors.stride(-2) == 1 and vectors.shape[-2] > 1:  # as a convolution has them, which needs no copy
        return (matrices[0].T.expand(*vectors.shape[:-2], -1, -1) @ vectors.mT).mT
    return (vectors.reshape(-1, vectors.shape[-1]) @ matrices[0]).view(*vectors.shape[:-1], matrices.shape[-1])


class Jacobian(Protocol):
    def dense(self) -> Tensor:
        """(B, G, K, Z, D)"""

    def in_basis(self, basis: BlockBasis) -> "Jacobian":
        """The Jacobian in W̃, in the form for which `gram` has least left to do."""

    def squares(self, basis: BlockBasis) -> Tensor:
        """The diagonal of JᵀJ in the basis, summed over examples: (G, Z, D)."""

    def gram(self, basis: BlockBasis, variances: Tensor, size: int) -> Tensor:
        """J Σ Jᵀ within each run of `size` outputs: (B, K / size, size, size)."""

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        """Adds its rows to (M, G, Z, D), under M sets of weights (M, B, K)."""

    def dots(self, vectors: Tensor) -> Tensor:
        """Its product with each of (R, G, Z, D): (R, B, K)."""


@dataclass(frozen=True)
class DenseJacobian:
    matrices: Tensor
    """(B, G, K, Z, D)"""

    def dense(self) -> Tensor:
        return self.matrices

    def in_basis(self, basis: BlockBasis) -> Jacobian:
        return DenseJacobian(basis.matrices(self.matrices))

    def squares(self, basis: BlockBasis) -> Tensor:
        return basis.matrices(self.matrices).square().sum((0, 2))

    def gram(self, basis: BlockBasis, variances: Tensor, size: int) -> Tensor:
        rotated = basis.matrices(self.matrices)
        return _inner(rotated, rotated * variances[:, None], size)

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        totals.view(len(totals), -1).addmm_(weights.flatten(1), self._rows())

    def dots(self, vectors: Tensor) -> Tensor:
        return (vectors.flatten(1) @ self._rows().T).unflatten(1, (len(self.matrices), -1))

    def _rows(self) -> Tensor:
        return self.matrices.transpose(1, 2).flatten(2).flatten(0, 1)


@dataclass(frozen=True)
class FactoredJacobian:
    """J = Σₜ gₜ ⊗ featuresₜ"""

    preactivations: Tensor
    """(B, G, K, T, Z)"""
    features: Tensor
    """(B, G, T, D)"""

    def dense(self) -> Tensor:
        outputs, width = self.preactivations.shape[2], self.preactivations.shape[4]
        return (self.preactivations.mT.flatten(2, 3) @ self.features).unflatten(2, (outputs, width))

    def in_basis(self, basis: BlockBasis) -> Jacobian:
        if self.features.shape[2] > 1:
            return DenseJacobian(self.dense()).in_basis(basis)
        return FactoredJacobian(basis.preactivations(self.preactivations), basis.features(self.features))

    def squares(self, basis: BlockBasis) -> Tensor:
        if self.features.shape[2] > 1:
            by_rows = (torch.cat([t.square().sum((0, 2)) for _, t in tiles], 1) for tiles in self._rotated(basis))
            return functools.reduce(Tensor.add_, by_rows)
        preactivations, features = (
            basis.preactivations(self.preactivations).square().sum((2, 3)),
            basis.features(self.features),
        )
        return torch.einsum("bgz,bgd->gzd", preactivations, features[:, :, 0].square())

    def gram(self, basis: BlockBasis, variances: Tensor, size: int) -> Tensor:
        _, _, outputs, places, _ = self.preactivations.shape
        if places > 1 and places**2 > outputs * min(places, size):

            def inner(some: slice, tile: Tensor) -> Tensor:
                return _inner(tile.mul_(variances[:, None, some].sqrt()), tile, size)

            return torch.cat([functools.reduce(torch.add, starmap(inner, tiles)) for tiles in self._rotated(basis)])
        # Few positions: Σ over pairs (t, u) and z of g_tz g_uz Σ_d a_td a_ud v_zd, with no Jacobian at all.
        preactivations, features = basis.preactivations(self.preactivations), basis.features(self.features)
        terms = (
            _times(features * features[:, :, u, None], variances.mT)[:, :, None] * preactivations[:, :, :, u, None]
            for u in range(places)
        )
        return _inner(preactivations, functools.reduce(torch.add, terms), size)

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        if self._is_thin:
            weighted = torch.einsum("mbk,bkz->mzb", weights, self.preactivations[:, 0, :, 0])
            totals.view(-1, totals.shape[-1]).addmm_(weighted.flatten(0, 1), self.features[:, 0, 0])
            return
        for rows, part in self._parts():
            part.add_to(totals, weights[:, rows])

    def dots(self, vectors: Tensor) -> Tensor:
        if self._is_thin:
            return torch.einsum(
                "rzb,bkz->rbk", vectors[:, 0] @ self.features[:, 0, 0].T, self.preactivations[:, 0, :, 0]
            )
        return torch.cat([part.dots(vectors) for _, part in self._parts()], 1)

    @property
    def _is_thin(self) -> bool:
        """Whether it is one outer product for each example, with more features than there are examples."""
        examples, groups, places, n_features = self.features.shape
        return groups == places == 1 and examples <= n_features

    def _parts(self) -> Iterator[tuple[slice, DenseJacobian]]:
        _, groups, outputs, _, n_preactivations = self.preactivations.shape
        cost = groups * outputs * n_preactivations * self.features.shape[-1]
        for rows in chunks(len(self.preactivations), cost=cost, budget=budgets.HUGE_CHUNK):
            yield rows, DenseJacobian(FactoredJacobian(self.preactivations[rows], self.features[rows]).dense())

    def _rotated(self, basis: BlockBasis) -> Iterator[Iterator[tuple[slice, Tensor]]]:
        """The dense Jacobian in the basis: for a few examples at a time, tiles along Z that stay in a CPU's cache."""
        examples, groups, outputs, places, n_preactivations = self.preactivations.shape
        n_features = self.features.shape[-1]
        size, line = outputs * n_preactivations * n_features, groups * outputs * n_features
        if size * (n_preactivations + n_features) < places * (n_features**2 + outputs * n_preactivations**2):
            for rows in chunks(examples, cost=groups * size, budget=budgets.CHUNK):
                yield iter(
                    [
                        (
                            slice(None),
                            basis.matrices(FactoredJacobian(self.preactivations[rows], self.features[rows]).dense()),
                        )
                    ]
                )
            return
        preactivations, features = basis.preactivations(self.preactivations), basis.features(self.features)
        for rows in chunks(examples, cost=line * min(n_preactivations, _THINNEST_TILE), budget=budgets.CHUNK):
            tiles = chunks(n_preactivations, cost=line * (rows.stop - rows.start), budget=budgets.CHUNK)
            yield ((some, FactoredJacobian(preactivations[rows, ..., some], features[rows]).dense()) for some in tiles)


@dataclass(frozen=True)
class EmbeddingJacobian:
    """An embedding's: `FactoredJacobian` with one-hot features, held as indices. The basis has no `right`."""

    preactivations: Tensor
    """(B, 1, K, T, Z)"""
    indices: Tensor
    """(B, T)"""
    n_features: int

    def dense(self) -> Tensor:
        table = self.preactivations.new_zeros(
            *self.preactivations.shape[:3], self.n_features, self.preactivations.shape[-1]
        )
        return table.scatter_add_(
            3, self.indices[:, None, None, :, None].expand_as(self.preactivations), self.preactivations
        ).mT

    def in_basis(self, basis: BlockBasis) -> Jacobian:
        return EmbeddingJacobian(basis.preactivations(self.preactivations), self.indices, self.n_features)

    def squares(self, basis: BlockBasis) -> Tensor:
        preactivations, totals = self._with_totals(basis)
        table = preactivations.new_zeros(self.n_features, preactivations.shape[-1])
        table.index_add_(0, self.indices.flatten(), (preactivations * totals).sum((1, 2)).flatten(0, 1))
        return table.clamp_(min=0).T[None]

    def gram(self, basis: BlockBasis, variances: Tensor, size: int) -> Tensor:
        preactivations, totals = self._with_totals(basis)
        return _inner(preactivations, totals * variances[0].T[self.indices][:, None, None], size)

    def add_to(self, totals: Tensor, weights: Tensor) -> None:
        for total, own in zip(totals, weights, strict=True):
            total[0].index_add_(
                1, self.indices.flatten(), torch.einsum("bk,bktz->zbt", own, self.preactivations[:, 0]).flatten(1)
            )

    def dots(self, vectors: Tensor) -> Tensor:
        return torch.stack(
            [torch.einsum("zbt,bktz->bk", own[0][:, self.indices], self.preactivations[:, 0]) for own in vectors]
        )

    def _with_totals(self, basis: BlockBasis) -> tuple[Tensor, Tensor]:
        """Each position's gradient, and the sum over all positions of its example that hold the same index."""
        preactivations = basis.preactivations(self.preactivations)
        same = (self.indices[:, :, None] == self.indices[:, None]).to(preactivations.dtype)
        return preactivations, torch.einsum("btu,bgkuz->bgktz", same, preactivations)


def _inner(first: Tensor, second: Tensor, size: int) -> Tensor:
    """Both (B, G, K, ...). The inner products within each run of `size` along K, summed over G."""
    first, second = (tensor.flatten(3).unflatten(2, (-1, size)) for tensor in (first, second))
    return (first @ second.mT).sum(1)
