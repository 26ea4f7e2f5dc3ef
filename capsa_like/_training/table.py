"""A data set held on the model's device, so that one gather gives every member of a stack its own batch."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._data.batches import Batch
from .._data.sources import Columns, Indexed, grouped, shuffled
from .._data.targets import flat_targets
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._runtime import budgets
from .._runtime.seeds import generator
from .._runtime.torch_private import tree_leaves, tree_map
from .adam import shares
from .initial import widened
from .job import Job


@dataclass(frozen=True)
class Table:
    inputs: Inputs
    targets: Tensor
    """(n, positions each, C)"""
    keep: Tensor
    """(n, positions each)"""
    epoch: Tensor
    """The rows that an epoch reads, in order, on the CPU."""

    def batches(self, rows: Tensor, size: int, weights: Tensor | None) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """Each step's inputs (M, B, ...), targets (M, P, C) and shares (M, P), when M members read these `rows`."""
        width = sum(tensor[0].numel() for tensor in (self.targets, *self.inputs.tensors))
        for some in rows.to(self.targets.device).split(
            size * max(1, budgets.GATHERED_STEPS // (len(rows) * size * width)), 1
        ):
            whole = some.shape[1] // size * size
            yield from self._steps(some[:, :whole].unflatten(1, (-1, size)), weights) if whole else ()
            yield from self._steps(some[:, None, whole:], weights) if whole < some.shape[1] else ()

    def _steps(self, rows: Tensor, weights: Tensor | None) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """`rows` is (M, steps, B)."""

        def gathered(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, by_step.flatten()).unflatten(0, by_step.shape)

        by_step = rows.transpose(0, 1)
        inputs, targets, keep = self.inputs.map(gathered), gathered(self.targets), gathered(self.keep)
        own = 1.0 if weights is None else weights.gather(1, rows.flatten(1)).view_as(rows).transpose(0, 1)[..., None]
        all_shares = shares((keep * own).to(targets).flatten(2), keep.flatten(2))
        for step, both in enumerate(zip(targets.flatten(2, 3), all_shares, strict=True)):
            yield inputs.map(operator.itemgetter(step)), *both


def tabulate(job: Job) -> Table | None:
    """`None` unless the examples have one shape, fit in memory, and are the same whenever and however they are read."""
    source = job.data.source
    if not isinstance(source, Indexed) or source.batch_size is None or source.varies:
        return None
    indices, row_of = job.examples.nonzero()[:, 0], job.examples.cumsum(0) - 1
    module, parts, form = functional_copy(job.model), [], None
    for batch in job.data.picked(grouped(indices.tolist(), source.batch_size)):
        rows, own = _rows(batch), (batch.inputs.form, batch.required_targets().shape[1:])
        if rows is None or own != (form := form or own):
            return None
        targets, keep = flat_targets(job.task, batch, job.task.read(job.runner(module, batch.inputs)))
        if (
            len(keep) % rows
            or sum(map(Tensor.numel, (targets, *batch.inputs.tensors))) / rows * len(indices) > budgets.TRAINING_TABLE
        ):
            return None
        flat = targets.unflatten(0, (rows, -1)), keep.view(rows, -1)
        parts.append((batch.inputs.args, batch.inputs.kwargs, batch.targets, *flat))
    args, kwargs, given, targets, keep = tree_map(_joined, *parts)
    table = Table(Inputs(args, kwargs).map(widened), targets, keep, row_of[sorted(itertools.chain(*source.groups))])
    if not isinstance(source.dataset, Columns):
        for batch in job.data.picked(grouped(shuffled(indices.tolist(), generator(0, "table")), source.batch_size)):
            held = row_of[batch.examples].tolist()
            again = (*batch.inputs.map(widened).tensors, batch.required_targets())
            if not all(map(torch.equal, (*table.inputs.select(held).tensors, given[held]), again)):
                return None
    return table


def _rows(batch: Batch) -> int | None:
    """Its number of examples, if it holds only dense tensors with a row for each."""
    assert batch.examples is not None
    rows, leaves = len(batch.examples), tree_leaves((batch.inputs.args, batch.inputs.kwargs, batch.targets))
    dense = all(isinstance(leaf, Tensor) and leaf.layout == torch.strided for leaf in leaves)
    return rows if dense and all(leaf.shape[:1] == (rows,) for leaf in leaves) else None


def _joined(*leaves: Any) -> Tensor:
    return torch.cat(leaves)
