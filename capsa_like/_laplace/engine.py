"""What the two forms of Laplace share: the one for a last layer, and the one for any parameters.

What the two kinds of Laplace fit provide, and the Newton steps that are built on it.

A vector in the weights is a list with one tensor (..., G, Z, D) for each independent factor of the posterior.

The table of `LaplaceWrapper.summary`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._autodiff.jacobians import Jacobian
from .._core.fit import Fit
from .._core.predictive import RowGroup
from .._data.batches import Batch
from .._data.data import Data
from .._errors import TooLargeError
from .._kernel.covariance import matched_normal
from .._model.inputs import Inputs
from .._model.parameters import placement
from .._model.run import Runner
from .._model.task import Task
from .._runtime import budgets
from .._runtime.budgets import chunks, require_free
from .._runtime.randomness import generator


@dataclass(frozen=True)
class Group:
    """One line of `summary`."""

    name: str
    structure: str
    parameters: int
    bytes: int
    precision: float | None


def table(groups: list[Group], sizes: dict[str, int]) -> str:
    """`sizes` holds those of all the model's parameters."""
    lines = [("parameters", "structure", "count", "memory", "prior precision")]
    for group in groups:
        precision = "" if group.precision is None else f"{group.precision:.3g}"
        lines.append((group.name, group.structure, f"{group.parameters:,}", _memory(group.bytes), precision))
    uncertain = sum(group.parameters for group in groups)
    lines.append(("all of these", "", f"{uncertain:,}", _memory(sum(group.bytes for group in groups)), ""))
    named = {word.strip(",") for group in groups for word in group.name.replace("+", " ").split()}
    if fixed := [name for name in sizes if name not in named]:
        others = f" and {len(fixed) - 2} more" if len(fixed) > 2 else ""
        count = sum(sizes[name] for name in fixed)
        lines.append((", ".join(fixed[:2]) + others, "held fixed: frozen, or not in layers", f"{count:,}", "", ""))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = (zip(line, "<<>>>", widths, strict=True) for line in lines)
    return "\n".join("  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in rows)


def _memory(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"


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


Prior = float | str | dict[str, float] | None


@dataclass(frozen=True)
class Settings:
    curvature: str | None
    layers: str | list[str]
    prior_precision: Prior
    fisher: str
    link: str
    n_samples: int
    backend: str
    max_memory_gib: float
    seed: int


class Engine:
    """A fit's `metadata` hold "curvature" and "log_evidence", and its `tensors` hold "precision"."""

    def __init__(self, model: nn.Module, runner: Runner, settings: Settings):
        self.model, self.runner, self.settings = model, runner, settings
        self._normal: tuple[Any, Tensor] | None = None

    def learn(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> Fit:
        """`noise` is the variance that the user gave, if any."""
        raise NotImplementedError

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        raise NotImplementedError

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        raise NotImplementedError

    def covariance(self, inputs: Inputs, fit: Fit) -> Tensor:
        raise NotImplementedError

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        raise NotImplementedError

    def with_scaled_prior(self, fit: Fit, factor: float) -> Fit:
        """The posterior under `factor` times the prior precision. It has the same eigenvectors."""
        raise NotImplementedError

    def perturb(self, fit: Fit, gradients: list[Tensor], normal: Callable[[Tensor], Tensor]) -> None:
        """Adds to one vector in the weights the pull δε of a prior whose centre has moved by ε ~ N(0, I/δ).

        `normal` gives standard draws like a tensor.
        """
        raise NotImplementedError

    def groups(self, fit: Fit) -> list[Group]:
        raise NotImplementedError

    def require_room(self, curvature: str, what: str, peak_bytes: Callable[[str], int], *other_ways: str) -> None:
        """`peak_bytes` gives what `fit` needs for each curvature."""
        limit = self.settings.max_memory_gib
        if (needed := peak_bytes(curvature) / 2**30) > limit:
            ways = [f"curvature={name!r}" for name in ("kfac", "diagonal") if peak_bytes(name) / 2**30 <= limit]
            raise TooLargeError(
                f"curvature={curvature!r} {what} needs {needed:,.2f} GiB, and the limit is {limit:g}. "
                f"Pass {' or '.join([*ways, *other_ways, 'a larger max_memory_gib'])}."
            )
        ways = [f"curvature={name!r}" for name in ("kfac", "diagonal") if peak_bytes(name) < peak_bytes(curvature)]
        advice = f"Pass {' or '.join([*ways, *other_ways])}." if ways or other_ways else "Use DropoutWrapper."
        require_free(needed * 2**30, placement(self.model)[0], f"curvature={curvature!r} {what}", advice)

    def require_covariances(self, positions: int, outputs: int, dtype: torch.dtype) -> None:
        limit = self.settings.max_memory_gib
        if (needed := 3 * positions * outputs**2 * dtype.itemsize / 2**30) > limit:
            raise TooLargeError(
                f"{positions:,} covariances of {outputs:,} outputs need {needed:,.2f} GiB, and the limit is {limit:g}. "
                "Pass fewer rows or a larger max_memory_gib, or use sample."
            )
        what = f"The covariance of {outputs:,} outputs at {positions:,} positions"
        require_free(needed * 2**30, placement(self.model)[0], what, "Pass fewer rows, or use sample.")

    def shared_normal(self, size: int, like: Tensor) -> Tensor:
        """The standard draws of the "mc" link, (n_samples, size)."""
        key = size, like.device, like.dtype
        if (kept := self._normal) is None or kept[0] != key:
            what = f"n_samples={self.settings.n_samples:,} of {size:,} outputs"
            require_free(64 * self.settings.n_samples * size, like.device, what, 'Pass fewer, or link="probit".')
            with torch.inference_mode(False):
                normal = matched_normal(self.settings.n_samples, size, generator(self.settings.seed, "link"))
                kept = self._normal = key, normal.to(like.dtype).to(like.device)
        return kept[1]
