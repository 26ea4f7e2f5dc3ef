"""Shrunk covariances, and the maps that whiten them."""

import torch
from torch import Tensor

from .._runtime import budgets


def covariance(centred: Tensor) -> Tensor:
    """In float64."""
    parts = map(Tensor.double, centred.split(max(1, budgets.LARGE_CHUNK // centred.shape[1])))
    return sum((part.T @ part for part in parts), centred.new_zeros((), dtype=torch.float64)) / len(centred)


def ledoit_wolf(centred: Tensor, matrix: Tensor) -> float:
    """The shrinkage towards a multiple of I with the least expected error (Ledoit and Wolf, 2004)."""
    squared = matrix.square().sum()
    noise = (centred.norm(dim=1).double().pow(4).mean() - squared) / len(centred)
    return float((noise / (squared - matrix.trace().square() / len(matrix))).nan_to_num(1).clamp(0, 1))


def whitening(matrix: Tensor, shrinkage: float) -> Tensor:
    """W with W Wᵀ = ((1 − s) Σ + s · mean(diag Σ) I)⁻¹."""
    eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    level = float(matrix.trace()) / len(matrix) or 1.0
    root = torch.linalg.cholesky((1 - shrinkage) * matrix + shrinkage * level * eye)
    return torch.linalg.solve_triangular(root, eye, upper=False).T
