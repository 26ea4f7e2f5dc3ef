"""Ridge regression with an intercept, for many targets at once."""

import torch
from torch import Tensor


def ridge(inputs: Tensor, targets: Tensor, penalty: float | None) -> tuple[Tensor, Tensor]:
    """(N, D) and (N, T) -> coefficients (D, T) and intercepts (T,).

    Without a penalty, each target gets the one with the least leave-one-out error, which one SVD gives for all.
    """
    centre, mean = inputs.mean(0), targets.mean(0)
    left, singular, right = torch.linalg.svd(inputs - centre, full_matrices=False)
    real = singular > 1e-6 * singular[0]  # bootstrap weights have a fixed sum, up to their rounding
    left, singular, right = left[:, real], singular[real, None], right[real]
    rotated, squares = left.T @ (targets - mean), singular.square()

    def left_out_error(penalty: Tensor) -> Tensor:
        kept = squares / (squares + penalty)
        leverage = left.square() @ kept + 1 / len(inputs)
        return ((targets - mean - left @ (kept * rotated)) / (1 - leverage)).square().sum(0)

    chosen: Tensor | float | None = penalty
    if chosen is None:
        tried = squares.mean() * torch.logspace(-6, 3, 28, dtype=inputs.dtype, device=inputs.device)
        chosen = tried[torch.stack(list(map(left_out_error, tried))).argmin(0)]
    coefficients = right.T @ (singular / (squares + chosen) * rotated)
    return coefficients, mean - centre @ coefficients
