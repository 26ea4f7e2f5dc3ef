"""Cotangents v with Σ vvᵀ = Λ, so that the squared gradients of the outputs along them sum to the curvature.

An example with few outputs gets one for each. One with many, such as a long text or a segmented image, gets a few
with random signs, for which the sum is Λ on average. Neither depends on the batch or on ignored positions.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._likelihoods.hessians import OutputHessian
from ..._model.task import Task
from ..._runtime import budgets
from ..._runtime.chunks import chunks
from ..._runtime.seeds import generator

PROBES = 10


def one_at_a_time(directions: Tensor, part: slice) -> Tensor:
    """Of R directions at each of T positions, (B, T, R, C): a part of the cotangents (T·R, B·T, C) that hold one."""
    _, positions, count, _ = directions.shape
    if positions == 1:
        return directions[:, 0, part].transpose(0, 1).contiguous()
    numbers = torch.arange(part.start, part.stop, device=directions.device)
    here = torch.arange(positions, device=directions.device) == numbers[:, None] // count
    return (here[:, None, :, None] * directions[:, :, numbers % count].movedim(2, 0)).flatten(1, 2)


class Probes:
    def __init__(self, task: Task, n_parameters: int, seed: int, *, always_exact: bool):
        self._task, self._n_parameters, self._always_exact = task, n_parameters, always_exact
        self._seed = seed
        self.restart()

    def restart(self, process: int = 0) -> None:
        """For each pass over the data. Each process has signs of its own."""
        self._source = generator(self._seed, "probes", *[process] * (process > 0))

    def cotangents(self, outputs: Tensor, hessian: OutputHessian, keep: Tensor, most: int) -> Iterator[Tensor]:
        """(K, P, C), at most `most` at a time. `keep` is (B, positions each), and marks those with a label."""
        free = self._task.likelihood.rank(outputs.shape[-1])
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
        for part in chunks(total, cost=1, budget=most):
            numbers = torch.arange(part.start, part.stop, device=keep.device)
            plain = (slots == numbers[:, None, None, None]).to(outputs.dtype)
            for row, own in signs.items():
                plain[: len(own[part]), row, keep[row]] = (2 * own[part].to(outputs) - 1) / PROBES**0.5
            yield hessian.root_times(plain.flatten(1, 2))

    def _is_exact(self, positions: int, free: int) -> bool:
        cheap = positions * free <= PROBES or positions**2 * free * self._n_parameters <= budgets.EXACT_GGN
        return cheap or self._always_exact
