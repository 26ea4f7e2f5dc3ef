"""The built-in trainer, for many small members at once.

`vmap` runs over their stacked tensors. Each keeps the initial weights, the batches and the dropout masks that it would
have alone, so the results are those of a loop, up to rounding.

A data set held on the model's device, so that one gather gives every member of a stack its own batch.

The built-in trainer, for one member at a time: Adam on the wrapper's loss.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._data.batches import Batch
from .._data.data import progress_bar
from .._data.sources import Columns, Indexed, grouped, shuffled
from .._data.targets import flat_targets
from .._errors import ModelError
from .._model.functional_copy import functional_copy, named_tensors
from .._model.inputs import Inputs
from .._model.operations import DropoutOps
from .._model.run import alike, is_held, rounding
from .._model.task import FlatOutputs, Task
from .._model.trials import Activations, read_together, stack_size, vectorises
from .._runtime import budgets
from .._runtime.randomness import derive, generator, global_state, seeded_globals
from .._runtime.torch_private import NormWithStatistics, tree_leaves, tree_map
from .training_job import Job, Member, initial, is_frozen, own_tensors, widened


def train(job: Job, member: Member, *, own_masks: bool) -> dict[str, Tensor]:
    """`own_masks` draws dropout's masks as a stack of members does, at a cost that suits only small models."""
    weights, order, masks = job.weights_of(member), member.order(), Masks(member)
    with seeded_globals(member.seed, job.device), torch.enable_grad():
        module = initial(job.model, job.init)
        norms = trained_norms(module)
        optimiser = torch.optim.Adam(
            [p for p in module.parameters() if p.requires_grad], job.lr, weight_decay=job.decay, foreach=True
        )
        rates = job.rates()
        for epoch in progress_bar(range(job.epochs), job.data.progress, desc=f"member {member}", unit="epoch"):
            for batch in job.data.shuffled(order):
                set_norms(norms, batch.inputs.rows)
                with masks.in_force() if own_masks else nullcontext():
                    reading = job.task.read(job.runner(module, batch.inputs.map(widened)))
                if not (job.task.likelihood.usable(reading.outputs).isfinite() & (reading.noise > 0)).all():
                    raise diverged(job, member, epoch)
                targets, keep = flat_targets(job.task, batch, reading)
                own = keep.to(targets) if weights is None else keep * weights[batch.owners(len(keep))].to(targets)
                optimiser.zero_grad()
                weighted_loss(job.task, reading, targets, shares(own, keep)).backward()
                optimiser.param_groups[0]["lr"] = next(rates)
                optimiser.step()
    return own_tensors(dict(named_tensors(module)), job.model)


def shares(weights: Tensor, keep: Tensor) -> Tensor:
    """Each position's part in its batch's loss, (..., P): its weight over the number of labelled positions.

    Dividing by Σ wᵢ would make an example's weight depend on its batch, and cancel it in a batch of one.
    """
    return weights / keep.sum(-1, keepdim=True).clamp(min=1)


def weighted_loss(task: Task, reading: FlatOutputs, targets: Tensor, shares: Tensor) -> Tensor:
    return (shares * task.loss.value(reading.outputs, targets, reading.noise)).sum(-1)


def diverged(job: Job, member: Member, epoch: int) -> ModelError:
    return member.diverged(f"in epoch {epoch}", f"Pass an lr below {job.lr:g}.")


def trained_norms(module: nn.Module) -> list[nn.Module]:
    """The normalisation layers outside any frozen part. The others are put in eval mode, to keep their statistics."""

    def walk(part: nn.Module, frozen: bool) -> Iterator[nn.Module]:
        frozen = frozen or is_frozen(part)
        if isinstance(part, NormWithStatistics):
            part.training = not frozen
            yield from [] if frozen else [part]
        for child in part.children():
            yield from walk(child, frozen)

    return list(walk(module, False))


def set_norms(norms: list[nn.Module], rows: int | None) -> None:
    for norm in norms:
        norm.training = rows != 1  # one row has no batch statistics


class Masks:
    """A member's dropout masks. They come from NumPy, so `vmap` can go on refusing any other randomness."""

    def __init__(self, member: Member):
        self._source = np.random.default_rng(derive(member.seed, "masks"))

    def draw(self, shape: tuple[int, ...], p: float) -> np.ndarray:
        return self._source.random(shape, dtype=np.float32) >= p

    def in_force(self) -> DropoutOps:
        return DropoutOps(lambda x, shape, p: torch.from_numpy(self.draw(shape, p)).to(x), forced=False, in_place=True)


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


_PER_WEIGHT = 2  # a weight's gradient and Adam's step cost as much as this many activations


def step_values(job: Job) -> int:
    """The size of one member's training step."""
    inputs = job.data.preview()[0].inputs
    weights = sum(parameter.numel() for parameter in job.model.parameters() if parameter.requires_grad)
    with Activations() as counted:
        job.runner(functional_copy(job.model), inputs)
    return counted.shared + _PER_WEIGHT * weights


def has_dropout(job: Job) -> bool:
    sites: list[float] = []
    module = functional_copy(job.model, awake=set(map(type, job.model.modules())))
    inputs = job.data.preview()[0].inputs
    set_norms(trained_norms(module), 1)
    with (
        seeded_globals(job.seed, job.device),
        DropoutOps(lambda _, __, p: sites.append(p), forced=False, in_place=True),
    ):
        job.runner(module, inputs)
    return bool(sites)


class _Stack:
    def __init__(self, job: Job, members: Sequence[Member], *, dropout: bool):
        self._job, self._dropout, self._masks = job, dropout, list(map(Masks, members))
        starts = []
        for member in members:
            with seeded_globals(member.seed, job.device):
                self._module = initial(job.model, job.init)
            starts.append(dict(named_tensors(self._module)))
        self._norms = trained_norms(self._module)
        self.held = {
            name: torch.stack([_turned(start[name].detach(), 2) for start in starts]).requires_grad_(own.requires_grad)
            for name, own in starts[0].items()
            if own.requires_grad or not isinstance(own, nn.Parameter)
        }
        """Matrices are transposed, as a linear layer's gradient is, which saves a copy in each step."""
        self._numbers = torch.arange(len(members), device=job.device)

    def read(self, inputs: Inputs) -> FlatOutputs:
        """Each member on its own batch: the tensors of `inputs` are (M, B, ...)."""

        def run(number: Tensor, *flat: Tensor) -> FlatOutputs:  # flat, since vmap is slow to take containers apart
            def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
                masks = torch.from_numpy(np.stack([masks.draw(shape, p) for masks in self._masks]))
                return masks.to(x.device, x.dtype).index_select(0, number[None])[0]

            def call(*args: Tensor, **kwargs: Tensor) -> object:
                return torch.func.functional_call(self._module, tensors, args, kwargs)

            rest = iter(flat)
            tensors, own = {name: next(rest) for name in self.held}, inputs.map(lambda _: next(rest))
            with DropoutOps(keep, forced=False, in_place=True) if self._dropout else nullcontext():
                reading = self._job.task.read(self._job.runner(call, own))
            if not all(map(operator.is_, tensors.values(), flat)):
                raise RuntimeError("The model replaces a buffer, which a stack cannot follow.")
            return reading

        set_norms(self._norms, inputs.tensors[0].shape[1])
        return read_together(run, self._numbers, *(_turned(t, 3) for t in self.held.values()), *inputs.tensors)

    def tensors_of(self, number: int) -> dict[str, Tensor]:
        def own(stacked: Tensor) -> Tensor:
            copy = _turned(stacked.detach()[number], 2).clone(memory_format=torch.contiguous_format)
            return copy.requires_grad_(stacked.requires_grad)

        return {name: own(stacked) for name, stacked in self.held.items()}


def _turned(tensor: Tensor, ndim: int) -> Tensor:
    return tensor.mT if tensor.ndim == ndim else tensor


@dataclass(frozen=True)
class Stacker:
    job: Job
    table: Table
    size: int
    """How many members train together."""
    dropout: bool

    @classmethod
    def suited(cls, job: Job, members: Sequence[Member], values: int, dropout: bool) -> "Stacker | None":
        """Decided from sizes and one trial step, never from timings, so that a fit repeats."""
        if is_held():  # which `vmap` ignores for some operations
            return None
        pair, inputs = members[:2], job.data.preview()[0].inputs.map(widened)
        stack = _Stack(job, pair, dropout=dropout)

        def agrees() -> bool:
            both = inputs.map(lambda tensor: torch.stack([tensor] * len(pair)))
            for member, outputs in zip(pair, stack.read(both).outputs, strict=True):
                with seeded_globals(member.seed, job.device):
                    module = initial(job.model, job.init)
                    set_norms(trained_norms(module), inputs.rows)
                    before = global_state()
                    with Masks(member).in_force():
                        alone = job.task.read(job.runner(module, inputs)).outputs
                    if before != global_state() or not alike(alone, outputs, rounding(job.model)):
                        return False
            return True

        with torch.enable_grad():
            works = vectorises(agrees)
        table = tabulate(job) if works else None
        return None if table is None else cls(job, table, stack_size(values, job.device), dropout)

    def train(self, members: Sequence[Member]) -> list[dict[str, Tensor]] | None:
        """`None` if some batch takes a path that `vmap` cannot. A fault of another kind recurs in the loop."""
        try:
            return self._train(members)
        except RuntimeError:
            return None

    def _train(self, members: Sequence[Member]) -> list[dict[str, Tensor]]:
        job, table, source = self.job, self.table, self.job.data.source
        assert isinstance(source, Indexed) and source.batch_size
        stack, orders = _Stack(job, members, dropout=self.dropout), [member.order() for member in members]
        optimiser = torch.optim.Adam(
            [t for t in stack.held.values() if t.requires_grad], job.lr, weight_decay=job.decay, fused=True
        )
        rates = job.rates()
        weights = job.stacked_weights(members)
        weights = None if weights is None else weights[:, job.examples].to(table.targets)
        label = f"members {members[0]} to {members[-1]}"
        for epoch in progress_bar(range(job.epochs), job.data.progress, desc=label, unit="epoch"):
            order = [table.epoch[torch.randperm(len(table.epoch), generator=one, device="cpu")] for one in orders]
            summed = table.targets.new_zeros(len(members))
            for inputs, targets, shares in table.batches(torch.stack(order), source.batch_size, weights):
                with torch.enable_grad():
                    losses = weighted_loss(job.task, stack.read(inputs), targets, shares)
                    optimiser.zero_grad()
                    losses.backward(torch.ones_like(losses))
                optimiser.param_groups[0]["lr"] = next(rates)
                optimiser.step()
                summed += losses.detach()
            if broken := summed.isfinite().logical_not().nonzero()[:, 0].tolist():
                raise diverged(job, members[broken[0]], epoch)
        return [own_tensors(stack.tensors_of(number), job.model) for number in range(len(members))]
