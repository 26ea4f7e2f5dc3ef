"""Cotangents v with Σ vvᵀ = Λ, so that the squared gradients of the outputs along them sum to the curvature.

An example with few outputs gets one for each. One with many, such as a long text or a segmented image, gets a few
with random signs, for which the sum is Λ on average. Neither depends on the batch or on ignored positions.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._chunks import chunks
from .._likelihoods import TASKS
from .._seeds import generator

PROBES = 10
_EXACT_WORK = 2**25  # outputs × positions × the model's parameters


def rank(task: str, n_outputs: int) -> int:
    """Of Λ. A shift of all logits changes no probability."""
    return n_outputs - (task == "classification")


def orthogonal_to(unit: Tensor, vectors: Tensor) -> Tensor:
    """An isometry from (..., C − 1) onto the vectors orthogonal to a non-negative `unit` (..., C): a reflection."""
    mirror = torch.cat([unit[..., :-1], unit[..., -1:] + 1], -1)
    return F.pad(vectors, (0, 1)) - mirror * (vectors * unit[..., :-1]).sum(-1, keepdim=True) / mirror[..., -1:]


def one_at_a_time(directions: Tensor, part: slice) -> Tensor:
    """Of R directions at each of T positions, (B, T, R, C): a part of the cotangents (T·R, B·T, C) that hold one."""
    _, positions, count, _ = directions.shape
    if positions == 1:
        return directions[:, 0, part].transpose(0, 1).contiguous()
    numbers = torch.arange(part.start, part.stop, device=directions.device)
    here = torch.arange(positions, device=directions.device) == numbers[:, None] // count
    return (here[:, None, :, None] * directions[:, :, numbers % count].movedim(2, 0)).flatten(1, 2)


class Probes:
    def __init__(self, task: str, n_parameters: int, seed: int, *, always_exact: bool):
        self._task, self._n_parameters, self._always_exact = task, n_parameters, always_exact
        self._seed = seed
        self.restart()

    def restart(self, process: int = 0) -> None:
        """For each pass over the data. Each process has signs of its own."""
        self._source = generator(self._seed, "probes", *[process] * (process > 0))

    def cotangents(self, outputs: Tensor, noise: Tensor, keep: Tensor, most: int) -> Iterator[Tensor]:
        """(K, P, C), at most `most` at a time. `keep` is (B, positions each), and marks those with a label."""
        free = rank(self._task, outputs.shape[-1])
        counts = keep.sum(1).tolist()
        sampled = [row for row, count in enumerate(counts) if not self._is_exact(count, free)]
        signs = {
            row: torch.randint(2, (PROBES, counts[row], free), generator=self._source, dtype=torch.int8, device="cpu")
            for row in sampled
        }
        total = max(PROBES if row in signs else count * free for row, count in enumerate(counts))
        # Which cotangent serves each output of an exact example.
        slots = (keep.cumsum(1) - 1)[..., None] * free + torch.arange(free, device=keep.device)
        slots = slots.masked_fill(~keep[..., None], -1)
        slots[sampled] = -1
        root = TASKS[self._task].hessian(outputs, noise).base.sqrt()
        for part in chunks(total, cost=1, budget=most):
            numbers = torch.arange(part.start, part.stop, device=keep.device)
            plain = (slots == numbers[:, None, None, None]).to(outputs.dtype)
            for row, own in signs.items():
                plain[: len(own[part]), row, keep[row]] = (2 * own[part].to(outputs) - 1) / PROBES**0.5
            plain = plain.flatten(1, 2)
            # diag p − ppᵀ = diag √p (I − √p√pᵀ) diag √p
            yield root * (orthogonal_to(root, plain) if self._task == "classification" else plain)

    def _is_exact(self, positions: int, free: int) -> bool:
        cheap = positions * free <= PROBES or positions**2 * free * self._n_parameters <= _EXACT_WORK
        return cheap or self._always_exact
