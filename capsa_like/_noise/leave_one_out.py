"""Kernel regression, as a witness of how well a regression's targets can be predicted on rows that were not seen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime.seeds import generator

_RIDGES = torch.logspace(-7, 1, 17, dtype=torch.float64, device="cpu")  # of the mean eigenvalue
_LENGTHS = (0.5, 1.0, 2.0, 4.0, 8.0)  # of the median distance between rows
_BANDS = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4)  # where six bands of eigenvectors part, from the top
_FLIPS = 128


@dataclass(frozen=True)
class Kernel:
    """The eigenvalues, rising, and the eigenvectors of a kernel matrix over N rows. In float64, on the CPU."""

    values: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "Kernel":
        values, vectors = torch.linalg.eigh(matrix / matrix.diagonal().mean().clamp(min=1e-300))
        return cls(values.clamp(min=0), vectors)

    def errors(self, targets: Tensor) -> Tensor:
        """The mean squared leave-one-out error of ridge regression on each column of (N, K), under its best ridge."""
        return self._ridge_errors(targets)[1].amin(0)

    def errors_like(self, targets: Tensor, training_errors: Tensor) -> Tensor:
        """The same under the largest ridge that fits each column as closely as `training_errors`, (K,)."""
        training, left_out = self._ridge_errors(targets)
        closer = (training[1:] <= training_errors).sum(0, keepdim=True)  # the training error rises with the ridge
        return left_out.gather(0, closer)[0]

    def _ridge_errors(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The mean squared errors in training and left out, both (ridges, K)."""
        inverses = 1 / (self.values + _RIDGES[:, None])
        rotated, diagonals = self.vectors.T @ (targets - targets.mean(0)), inverses @ self.vectors.square().T
        duals = torch.stack([self.vectors @ (inverse[:, None] * rotated) for inverse in inverses])
        return (_RIDGES[:, None, None] * duals).square().mean(1), (duals / diagonals[..., None]).square().mean(1)

    def unevenness(self, residuals: Tensor) -> float:
        """How far residuals (N, K) are from fresh noise, which spreads evenly over the eigenvectors: a χ²."""
        return float(_scores(self._bands(residuals)).square().sum())

    def drain(self, residuals: Tensor) -> float:
        """The part of that which shows training to have taken the noise out of the upper eigenvectors.

        The very top is left out, since the last steps of training leave an error there that new rows have too.
        """
        top = self.vectors[:, -_edges(len(residuals))[0] :]
        bands = self._bands(residuals - top @ (top.T @ residuals))[:, 1:]
        scores = _scores(bands / bands.sum(1, keepdim=True))
        return float(scores[:-2].clamp(max=0).square().sum() + scores[-2:].clamp(min=0).square().sum())

    def _bands(self, residuals: Tensor) -> Tensor:
        """Their energy in each band, and then the same under random signs, which do not change fresh noise."""
        count = len(residuals)
        signs = 2 * torch.randint(2, (_FLIPS, count, 1), generator=generator(0, "signs"), device="cpu") - 1
        energy = (self.vectors.T @ torch.cat([residuals[None], signs * residuals])).square().sum(2).flip(1)
        return torch.stack([band.sum(1) for band in energy.tensor_split(_edges(count), 1)], 1)


def _edges(count: int) -> list[int]:
    return [2 + int(share * (count - 2)) for share in _BANDS]


def _scores(energies: Tensor) -> Tensor:
    """Of the first row among the others."""
    roots = energies.pow(1 / 3)  # which are nearly normal
    return ((roots[0] - roots[1:].mean(0)) / roots[1:].std(0)).nan_to_num()


def standardised(inputs: Tensor) -> Tensor:
    return ((inputs - inputs.mean(0)) / inputs.std(0)).nan_to_num(0, 0, 0)


def matern_errors(inputs: Tensor, targets: Tensor) -> Tensor:
    """`Kernel.errors` for a Matérn 3/2 kernel on inputs (N, D), under each column's best length."""
    distances = torch.cdist(inputs, inputs)
    distances *= 3**0.5 / distances[distances > 0].median().nan_to_num(1)
    kernels = (Kernel.of((1 + distances / length) * (-distances / length).exp()) for length in _LENGTHS)
    return torch.stack([kernel.errors(targets) for kernel in kernels]).amin(0)
