"""Each training example's part in a row's first-order bootstrap uncertainty.

Under weights w the outputs move by Σᵢ (wᵢ − 1) dᵢ, with dᵢ = J (H + δI)⁻¹ ∇ log pᵢ. The weights have variance 1 and are
all but independent, so `epistemic` is a sum over examples of a square of dᵢ.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._data.batches import Batch
from .._data.data import Data
from .._errors import TooLargeError
from .._laplace.gradients import Gradients, solve_in_place
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.outputs import Runner
from .._model.task import Task
from .._model.trials import independent_rows
from .._runtime import budgets
from .._runtime.chunks import chunks


@dataclass(frozen=True)
class RowVectors:
    """Some rows, each as its vectors (H + δI)⁻¹ Jᵀu."""

    vectors: list[Tensor]
    owners: Tensor
    """The row of each vector, counted from 0."""
    count: int

    @classmethod
    def join(cls, parts: list["RowVectors"]) -> "RowVectors":
        if len(parts) == 1:
            return parts[0]
        *starts, count = itertools.accumulate((part.count for part in parts), initial=0)
        vectors = list(map(torch.cat, zip(*(part.vectors for part in parts), strict=True)))
        return cls(vectors, torch.cat([part.owners + start for part, start in zip(parts, starts, strict=True)]), count)


@dataclass(frozen=True)
class Attribution:
    model: torch.nn.Module
    runner: Runner
    task: Task
    gradients: Gradients
    max_memory_gib: float

    def groups(self, batches: Iterable[Batch]) -> Iterator[RowVectors]:
        """As many rows at a time as one pass over the training data can serve."""
        zeros = self.gradients.zeros(1)
        like, size = zeros[0], sum(map(Tensor.numel, zeros))
        room = min(budgets.ATTRIBUTION, int(self.max_memory_gib * 2**29 / like.element_size()))
        most = min(budgets.ATTRIBUTION_VECTORS, max(1, room // size))
        held: list[RowVectors] = []
        for batch in batches:
            for inputs, count, vectors in self._parts(batch.inputs, most, size * like.element_size()):
                if held and sum(len(part.owners) for part in held) + vectors > most:
                    yield RowVectors.join(held)
                    held = []
                solved = solve_in_place(self.gradients, self.gradients.of_outputs(inputs))
                owners = torch.arange(count, device=like.device).repeat_interleave(vectors // count)
                held.append(RowVectors(solved, owners, count))
        yield RowVectors.join(held)

    def _parts(self, inputs: Inputs, most: int, vector_bytes: int) -> Iterator[tuple[Inputs, int, int]]:
        """Parts of a batch, each with its number of rows of output and of vectors."""
        reading = self.task.read(self.runner(functional_copy(self.model), inputs))
        count, vectors = reading.layout.shape[0], len(reading.outputs) * self.task.rank
        splits = vectors > most and count == inputs.rows and independent_rows(self.model, self.runner, inputs)
        parts = chunks(count, cost=vectors // count, budget=most) if splits else [slice(0, count)]
        if (needed := 2 * vector_bytes * parts[0].stop * (vectors // count) / 2**30) > self.max_memory_gib:
            raise TooLargeError(
                f"Attributing {parts[0].stop} row(s) of {vectors // count:,} outputs needs {needed:,.2f} GiB, and the "
                f"limit is {self.max_memory_gib:g}. Use output_fn to pick fewer outputs, fewer layers, or a larger "
                "max_memory_gib."
            )
        for part in parts:
            rows = part.stop - part.start
            yield inputs.select(part) if splits else inputs, rows, rows * (vectors // count)

    def squares(self, rows: RowVectors, data: Data, times: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """For each batch, its examples and their parts in each row, (rows, examples), in float64."""
        for batch, pieces in self.gradients.of_examples(data):
            assert batch.examples is not None
            examples = batch.examples.sort().values
            effects = rows.vectors[0].new_zeros(len(rows.owners), len(examples), dtype=torch.float64)
            for owners, jacobians in pieces:
                places = torch.searchsorted(examples, owners.flatten().contiguous()).to(effects.device)
                for vectors, jacobian in zip(rows.vectors, jacobians, strict=True):
                    if jacobian is not None:
                        effects.index_add_(1, places, jacobian.dots(vectors).flatten(1).double())
            squared = (effects if times is None else effects * times[examples].to(effects)).square()
            yield examples, squared.new_zeros(rows.count, len(examples)).index_add_(0, rows.owners, squared)
