"""A finished curvature, and the posterior and evidence that it gives under a prior precision δ for each block.

`scale` multiplies H, which is how a change in the regression noise reaches it.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..._autodiff.blocks import Block
from ..._autodiff.jacobians import BlockBasis
from ..curvatures.curvature import eigh
from ..spectrum import Spectrum
from .posterior import Factor, NetworkPosterior


class NetworkCurvature(Protocol):
    spectrum: Spectrum

    def posterior(self, deltas: Sequence[float], scale: float) -> NetworkPosterior: ...

    def log_determinant(self, deltas: Sequence[float], scale: float) -> float:
        """log det (I + H / δ)"""

    def best_precisions(self, squared_norms: Sequence[float], scale: float) -> list[float]:
        """The δs that maximise the evidence. A block that the data says nothing about takes the common best."""


class BlockDiagonal:
    """Blocks that are independent of each other."""

    def __init__(self, blocks: Sequence[Block], eigen: Sequence[tuple[BlockBasis, Tensor]]):
        self._blocks, self._eigen = blocks, eigen
        self._spectra = [Spectrum.of(values) for _, values in eigen]
        self.spectrum = Spectrum.join(self._spectra)

    def posterior(self, deltas: Sequence[float], scale: float) -> NetworkPosterior:
        parts = zip(self._blocks, self._eigen, deltas, strict=True)
        return NetworkPosterior(
            [Factor([b], False, basis, (scale * h).add_(d).reciprocal_()) for b, (basis, h), d in parts]
        )

    def log_determinant(self, deltas: Sequence[float], scale: float) -> float:
        return sum(spectrum.log_determinant(d / scale) for spectrum, d in zip(self._spectra, deltas, strict=True))

    def best_precisions(self, squared_norms: Sequence[float], scale: float) -> list[float]:
        common = self.spectrum.scaled(scale).best_precision(sum(squared_norms))
        return [
            spectrum.scaled(scale).best_precision(norm) if norm and spectrum.values.any() else common
            for spectrum, norm in zip(self._spectra, squared_norms, strict=True)
        ]


class DenseCurvature:
    """One matrix over all blocks."""

    def __init__(
        self, blocks: Sequence[Block], matrix: Tensor, prior_scale: Sequence[Tensor | None], dtype: torch.dtype
    ):
        self._blocks, self._dtype = list(blocks), dtype
        ones = [matrix.new_ones(block.shape) for block in blocks]
        self._prior_scale = torch.cat(
            [(o if u is None else o * u).flatten() for o, u in zip(ones, prior_scale, strict=True)]
        )
        self._matrix = matrix.mul_(self._prior_scale).mul_(self._prior_scale[:, None])
        self._values, self._vectors = eigh(self._matrix)
        self.spectrum = Spectrum.of(self._values)

    def posterior(self, deltas: Sequence[float], scale: float) -> NetworkPosterior:
        std, values, vectors = self._whitened(deltas)
        basis = BlockBasis((self._prior_scale * std).to(self._dtype)[None, :, None], vectors.to(self._dtype)[None])
        return NetworkPosterior(
            [Factor(self._blocks, True, basis, (1 / (scale * values + 1)).to(self._dtype)[None, :, None])]
        )

    def log_determinant(self, deltas: Sequence[float], scale: float) -> float:
        return float((scale * self._whitened(deltas)[1]).log1p().sum())

    def best_precisions(self, squared_norms: Sequence[float], scale: float) -> list[float]:
        """MacKay's iteration: δ ← the parameters of the block that the data determines / its ‖θ‖²."""
        deltas = [self.spectrum.scaled(scale).best_precision(sum(squared_norms))] * len(self._blocks)
        for _ in range(100):
            _, values, vectors = self._whitened(deltas)
            shares = (vectors.square() @ (scale * values / (scale * values + 1))).split([b.size for b in self._blocks])
            known = zip(torch.stack([share.sum() for share in shares]).tolist(), squared_norms, deltas, strict=True)
            deltas, old = [count / norm if norm and count > 1e-9 else delta for count, norm, delta in known], deltas
            if all(math.isclose(new, delta, rel_tol=1e-4) for new, delta in zip(deltas, old, strict=True)):
                break
        return deltas

    def _whitened(self, deltas: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
        """The prior's std, and the eigenvalues and eigenvectors of H in units of it."""
        std = torch.cat(
            [self._prior_scale.new_full((b.size,), d**-0.5) for b, d in zip(self._blocks, deltas, strict=True)]
        )
        if len(set(deltas)) == 1:
            return std, self._values / deltas[0], self._vectors
        return (std, *eigh(std[:, None] * self._matrix * std))
