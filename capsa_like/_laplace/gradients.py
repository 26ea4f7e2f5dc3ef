"""What the two kinds of Laplace fit provide, and the Newton steps that are built on it.

A vector in the weights is a list with one tensor (..., G, Z, D) for each independent factor of the posterior.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

from torch import Tensor

from .._autodiff.jacobians import Jacobian
from .._data.batches import Batch
from .._data.data import Data
from .._model.inputs import Inputs
from .._model.task import Task
from .._runtime import budgets
from .._runtime.chunks import chunks

Piece = tuple[Tensor, Iterable[Jacobian | None]]
"""B × K gradients of the loss in each factor, and the example that each is a part of, (B, K), on the CPU."""


class Gradients(Protocol):
    def zeros(self, count: int) -> list[Tensor]:
        """That many vectors."""

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        """A pass over data whose examples are numbered."""

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        """The gradients of the outputs along their `directions`, position by position."""

    def solve(self, vectors: list[Tensor]) -> list[Tensor]:
        """(H + δI)⁻¹ times each."""

    def sampling(self, seed: int, data: Data) -> "Gradients":
        """The same, but `of_examples` keeps a uniform sample of the data."""

    def guard_criterion(self, steps: list[Tensor]) -> float:
        """What members with these steps do to the predictions for that sample: at most 1 if it is acceptable."""


def weighted_sums(gradients: Gradients, data: Data, excess: Tensor) -> list[Tensor]:
    """Σᵢ (wᵢ − 1) ∇ log pᵢ for each member, from w − 1 as (examples, M). No gradient outlives its batch."""
    totals = gradients.zeros(excess.shape[1])
    for _, pieces in gradients.of_examples(data):
        for owners, jacobians in pieces:
            weights = -excess[owners].movedim(-1, 0).to(totals[0])
            for total, jacobian in zip(totals, jacobians, strict=True):
                if jacobian is not None:
                    jacobian.add_to(total, weights)
    data.ranks.add_up("the gradients", totals)
    return totals


def solve_in_place(gradients: Gradients, vectors: list[Tensor]) -> list[Tensor]:
    for part in chunks(len(vectors[0]), cost=sum(one[:1].numel() for one in vectors), budget=budgets.LARGE_CHUNK):
        for one, solved in zip(vectors, gradients.solve([one[part] for one in vectors]), strict=True):
            one[part] = solved
    return vectors


def loss_gradients(task: Task, outputs: Tensor, targets: Tensor, noise: Tensor | None) -> Tensor:
    """In the outputs. In float64, since p − 1 is all that a confident example has to give."""
    own = outputs.new_ones(()) if noise is None else noise
    return task.loss.value_and_gradient(outputs.double(), targets.double(), own.double())[1]


def directions(task: Task, outputs: Tensor, rows: int) -> Tensor:
    """The likelihood's `sensitivities`, (P, R, C), up to a factor for each row."""
    found = task.likelihood.sensitivities(outputs.double()).contiguous()
    by_row = found.view(rows, -1)
    # What is left out is lost in rounding, and would make subnormal products, which a CPU is slow to multiply.
    scaled = (by_row / by_row.abs().amax(1, keepdim=True)).view_as(found)
    return scaled * (scaled.abs() > 1e-12)
