"""What a pass over the data adds up for each structure of H = Σ JᵀΛJ. The Jacobians arrive as those of Λ's roots.

`totals` are the tensors that it sums into. `eigen` gives the eigenvectors and eigenvalues of H, for the weights
divided by their units.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._chunks import chunks
from .._curvature.posterior import eigh
from .._errors import ModelError
from .._jacobians import Basis, Dense, Factored
from .blocks import Block, Jacobians, Source
from .posterior import joined

WIDEST_FACTOR = 5000  # a wider Kronecker factor keeps only its diagonal


class Squares:
    """The diagonal of H in a given basis: the standard one, or KFAC's for EKFAC."""

    def __init__(self, block: Block, basis: Basis, like: Tensor):
        self.block, self.basis, self.total = block, basis, like.new_zeros(block.shape)

    def add(self, jacobians: Source) -> None:
        if (own := jacobians.of(self.block)) is not None:
            self.total += own.squares(self.basis)

    def totals(self) -> list[Tensor]:
        return [self.total]

    def eigen(self) -> tuple[Basis, Tensor]:
        return self.basis, self.total


class Kronecker:
    """H ≈ G ⊗ A: G = Σ ggᵀ over the results' gradients, and A the mean of aaᵀ over positions that reach a label."""

    def __init__(self, block: Block, units: Tensor | None, like: Tensor):
        self.block, self._units, self._like = block, units, like
        groups, *widths = block.shape
        self.total, self.features = (
            like.new_zeros(groups, width, *[width] * dense, dtype=torch.float64)
            for width, dense in zip(widths, dense_factors(block), strict=True)
        )
        self.count = like.new_zeros((), dtype=torch.float64)

    def add_features(self, reach: Jacobians) -> None:
        """`reach` has a gradient at just the positions that count."""
        if (own := reach.of(self.block)) is None:
            return
        if isinstance(own, Dense):
            raise ModelError(
                f"The model uses {self.block.name!r} in another way than on its first rows, so it has no one "
                'Kronecker form. Pass curvature="diagonal", or leave it out of layers.'
            )
        active = (own.results != 0).any((1, 2, 4))
        self.count += active.sum()
        if isinstance(own, Factored):
            _add_outer(self.features, own.features, active)
        else:
            self.features[0].index_add_(0, own.indices.flatten(), active.flatten().double())

    def add(self, jacobians: Source) -> None:
        if (own := jacobians.of(self.block)) is not None:
            assert not isinstance(own, Dense)
            _add_outer(self.total, own.results)

    def totals(self) -> list[Tensor]:
        return [self.total, self.features, self.count]

    def eigen(self) -> tuple[Basis, Tensor]:
        results, dtype = self.total, self._like.dtype
        if self._units is not None:
            results = results * (self._units * self._units.mT if results.ndim == 3 else self._units[..., 0].square())
        (gamma, left), (alpha, right) = (
            eigh(factor) if factor.ndim == 3 else (factor, None)
            for factor in (results, self.features / self.count.clamp(min=1))
        )
        # Dead units leave entries whose products are subnormal, which a CPU is slow to multiply.
        left, right = (None if side is None else F.hardshrink(side, 1e-14).to(dtype) for side in (left, right))
        return Basis(self._units, left, right), gamma.to(dtype)[:, :, None] * alpha.to(dtype)[:, None]


def dense_factors(block: Block) -> tuple[bool, bool]:
    """Whether G and A are held whole. One-hot features make A diagonal anyway."""
    _, results, features = block.shape
    return results <= WIDEST_FACTOR, features <= WIDEST_FACTOR and block.kind != "lookup"


def _add_outer(total: Tensor, vectors: Tensor, active: Tensor | None = None) -> None:
    """Adds Σ vvᵀ over vectors (B, G, ..., width), or its diagonal. Float64 keeps small eigenvalues, and is not TF32."""
    for part in chunks(len(vectors), cost=vectors[0].numel(), budget=max(2**18, total.numel())):
        some = vectors[part].transpose(0, 1)
        if some.stride(-1) != 1:  # a convolution's channels come first, and copying is fastest in that order
            some = some.movedim(-1, 1).to(torch.float64, memory_format=torch.contiguous_format).flatten(2).mT
        else:
            some = some.to(torch.float64, memory_format=torch.contiguous_format).flatten(1, -2)
        some = some if active is None else some * active[part].reshape(-1, 1)
        if total.ndim == 3:
            total.baddbmm_(some.mT, some)
        else:
            total += some.square().sum(1)


class Whole:
    """H itself, over all blocks laid end to end."""

    def __init__(self, blocks: Sequence[Block], like: Tensor):
        self._blocks, size = list(blocks), sum(block.size for block in blocks)
        self.total = like.new_zeros(1, size, size, dtype=torch.float64)

    def add(self, jacobians: Source) -> None:
        if (own := joined(self._blocks, jacobians)) is not None:
            _add_outer(self.total, own.matrices.squeeze(-1))

    def totals(self) -> list[Tensor]:
        return [self.total]


def peak_bytes(blocks: Sequence[Block], curvature: str, itemsize: int) -> int:
    """What `fit` holds at most for the curvature, the eigensolver's work included."""
    size = sum(block.size for block in blocks)
    if curvature == "full":
        return 5 * 8 * size**2
    factors = [
        block.groups * width**2
        for block in blocks
        if curvature != "diagonal" and block.kind != "flat"
        for width, dense in zip(block.shape[1:], dense_factors(block), strict=True)
        if dense
    ]
    return 3 * itemsize * size + 8 * sum(factors) + 4 * 8 * functools.reduce(max, factors, 0)
