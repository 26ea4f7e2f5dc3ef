"""The built-in trainer: Adam on the wrapper's loss, for one member at a time or for a stack of small ones.

A batch's loss is Σ wᵢ ℓᵢ / n, over its n labelled positions with the bootstrap weights wᵢ. Dividing by Σ wᵢ instead
would make an example's weight depend on its batch, and cancel it in a batch of one.

A stack runs `vmap` over its members' stacked tensors. Each member keeps the initial weights, the batches and the
dropout masks that it would have alone, so the results are those of a loop, up to rounding.

Shapes: M members, B rows in a batch, P positions (rows, tokens or pixels) in a batch, and C outputs.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from .._data.batches import Batch
from .._data.data import progress_bar
from .._data.sources import Columns, Indexed, grouped, shuffled
from .._data.targets import flat_targets
from .._model.functional_copy import functional_copy, named_tensors
from .._model.inputs import Inputs
from .._model.operations import DropoutMode
from .._model.run import is_autocast_suspended, nearly_equal, rounding_tolerance
from .._model.task import FlatOutputs, Task
from .._model.trials import ActivationCounter, read_vmapped, vmap_stack_size, works_under_vmap
from .._runtime import budgets
from .._runtime.randomness import derive_seed, generator, global_rng_state, seeded_globals
from .._runtime.torch_private import NormWithStatistics, tree_leaves, tree_map
from .training_job import Diverged, Job, Member, MemberState, at_least_float32, initial_module, is_frozen, trained_state

_COST_PER_WEIGHT = 2  # a weight's gradient and Adam's step cost as much as this many activations


def train_alone(job: Job, member: Member, *, numpy_masks: bool) -> MemberState:
    """Train one member. `numpy_masks` draws dropout's masks as a stack does, at a cost that suits only small models."""
    weights, order, masks = job.weights_of(member), generator(member.seed, "order"), _DropoutMasks(member)
    with seeded_globals(member.seed, job.device), torch.enable_grad():
        module = initial_module(job.model, job.init)
        norms = _trainable_norms(module)
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimiser = torch.optim.Adam(trainable, job.lr, weight_decay=job.decay, foreach=True)
        rates = job.learning_rates()
        for epoch in progress_bar(range(job.epochs), job.data.progress, desc=f"member {member}", unit="epoch"):
            for batch in job.data.shuffled(order):
                _set_norm_mode(norms, batch.inputs.rows)
                with masks.mode() if numpy_masks else nullcontext():
                    flat = job.task.read(job.runner(module, batch.inputs.map(at_least_float32)))
                if not (job.task.likelihood.must_be_finite(flat.outputs).isfinite() & (flat.noise > 0)).all():
                    raise _diverged(job, member, epoch)
                targets, keep = flat_targets(job.task, batch, flat)
                w = keep.to(targets)
                if weights is not None:
                    w = w * weights[batch.example_of_each_position(len(keep))].to(targets)
                optimiser.zero_grad()
                _weighted_loss(job.task, flat, targets, _loss_weights(w, keep)).backward()
                optimiser.param_groups[0]["lr"] = next(rates)
                optimiser.step()
    return trained_state(dict(named_tensors(module)), job.model)


@dataclass(frozen=True)
class StackTrainer:
    """Trains several members at once under `vmap`."""

    job: Job
    table: "_DataTable"
    size: int
    """How many members train together."""
    dropout: bool

    @classmethod
    def if_possible(cls, job: Job, members: Sequence[Member], n_values: int, dropout: bool) -> Self | None:
        """Return a trainer if the data can be tabulated, and a stack of two gives the outputs of its members alone.

        `n_values` is from `values_per_step`. Nothing here depends on timings, so a fit is repeatable.
        """
        if is_autocast_suspended():  # `vmap` ignores autocast for some operations
            return None
        pair, inputs = members[:2], job.data.preview()[0].inputs.map(at_least_float32)
        stack = _Stack(job, pair, dropout=dropout)

        def agrees() -> bool:
            repeated = inputs.map(lambda tensor: torch.stack([tensor] * len(pair)))
            for member, outputs in zip(pair, stack.forward(repeated).outputs, strict=True):
                with seeded_globals(member.seed, job.device):
                    module = initial_module(job.model, job.init)
                    _set_norm_mode(_trainable_norms(module), inputs.rows)
                    before = global_rng_state()
                    with _DropoutMasks(member).mode():
                        alone = job.task.read(job.runner(module, inputs)).outputs
                    if before != global_rng_state() or not nearly_equal(alone, outputs, rounding_tolerance(job.model)):
                        return False
            return True

        with torch.enable_grad():
            works = works_under_vmap(agrees)
        table = _tabulate(job) if works else None
        return None if table is None else cls(job, table, vmap_stack_size(n_values, job.device), dropout)

    def train(self, members: Sequence[Member]) -> list[MemberState] | None:
        """Train a stack. Return `None` if some batch takes a path that `vmap` cannot follow."""
        try:
            return self._train(members)
        except RuntimeError:  # a fault of another kind recurs when the members train alone
            return None

    def _train(self, members: Sequence[Member]) -> list[MemberState]:
        job, table, source = self.job, self.table, self.job.data.source
        assert isinstance(source, Indexed) and source.batch_size
        stack = _Stack(job, members, dropout=self.dropout)
        orders = [generator(member.seed, "order") for member in members]
        trainable = [tensor for tensor in stack.tensors.values() if tensor.requires_grad]
        optimiser = torch.optim.Adam(trainable, job.lr, weight_decay=job.decay, fused=True)
        rates = job.learning_rates()
        weights = job.stacked_weights(members)
        if weights is not None:
            weights = weights[:, job.examples].to(table.targets)
        label = f"members {members[0]} to {members[-1]}"
        for epoch in progress_bar(range(job.epochs), job.data.progress, desc=label, unit="epoch"):
            rows = [table.epoch[torch.randperm(len(table.epoch), generator=order, device="cpu")] for order in orders]
            epoch_losses = table.targets.new_zeros(len(members))
            for inputs, targets, loss_weights in table.batches(torch.stack(rows), source.batch_size, weights):
                with torch.enable_grad():
                    losses = _weighted_loss(job.task, stack.forward(inputs), targets, loss_weights)
                    optimiser.zero_grad()
                    losses.backward(torch.ones_like(losses))
                optimiser.param_groups[0]["lr"] = next(rates)
                optimiser.step()
                epoch_losses += losses.detach()
            if diverged := epoch_losses.isfinite().logical_not().nonzero()[:, 0].tolist():
                raise _diverged(job, members[diverged[0]], epoch)
        return [trained_state(stack.tensors_of(number), job.model) for number in range(len(members))]


def values_per_step(job: Job) -> int:
    """Estimate the cost of one member's training step, as a number of activations."""
    inputs = job.data.preview()[0].inputs
    n_weights = sum(parameter.numel() for parameter in job.model.parameters() if parameter.requires_grad)
    with ActivationCounter() as activations:
        job.runner(functional_copy(job.model), inputs)
    return activations.shared + _COST_PER_WEIGHT * n_weights


def has_dropout(job: Job) -> bool:
    """Whether the model applies any dropout in train mode."""
    rates: list[float] = []
    module = functional_copy(job.model, train_mode=set(map(type, job.model.modules())))
    inputs = job.data.preview()[0].inputs
    _set_norm_mode(_trainable_norms(module), n_rows=1)
    recorder = DropoutMode(lambda _, __, p: rates.append(p), forced=False, in_place=True)
    with seeded_globals(job.seed, job.device), recorder:
        job.runner(module, inputs)
    return bool(rates)


def _loss_weights(weights: Tensor, keep: Tensor) -> Tensor:
    """Return wᵢ / n for each position, (..., P), where `keep` marks the n labelled ones."""
    return weights / keep.sum(-1, keepdim=True).clamp(min=1)


def _weighted_loss(task: Task, flat: FlatOutputs, targets: Tensor, loss_weights: Tensor) -> Tensor:
    return (loss_weights * task.loss.value(flat.outputs, targets, flat.noise)).sum(-1)


def _diverged(job: Job, member: Member, epoch: int) -> Diverged:
    return Diverged(f"Member {member} diverged in epoch {epoch}. Pass an lr below {job.lr:g}.")


def _trainable_norms(module: nn.Module, frozen: bool = False) -> list[nn.Module]:
    """List the normalisation layers outside any frozen part. Put the others in eval mode, to keep their statistics."""
    frozen = frozen or is_frozen(module)
    norms: list[nn.Module] = []
    if isinstance(module, NormWithStatistics):
        module.training = not frozen
        norms = [] if frozen else [module]
    return norms + [norm for child in module.children() for norm in _trainable_norms(child, frozen)]


def _set_norm_mode(norms: list[nn.Module], n_rows: int | None) -> None:
    for norm in norms:
        norm.training = n_rows != 1  # one row has no batch statistics


class _DropoutMasks:
    """A member's dropout masks. `vmap` refuses torch's random operations, so they come from NumPy."""

    def __init__(self, member: Member):
        self._source = np.random.default_rng(derive_seed(member.seed, "masks"))

    def draw(self, shape: tuple[int, ...], p: float) -> np.ndarray:
        return self._source.random(shape, dtype=np.float32) >= p

    def mode(self) -> DropoutMode:
        """Return a context in which the model's dropout uses these masks."""
        return DropoutMode(lambda x, shape, p: torch.from_numpy(self.draw(shape, p)).to(x), forced=False, in_place=True)


class _Stack:
    """The trainable parameters and the buffers of several members, stacked on a new first axis."""

    def __init__(self, job: Job, members: Sequence[Member], *, dropout: bool):
        self._job, self._dropout = job, dropout
        self._masks = [_DropoutMasks(member) for member in members]
        self._numbers = torch.arange(len(members), device=job.device)
        starts = []
        for member in members:
            with seeded_globals(member.seed, job.device):
                self._module = initial_module(job.model, job.init)
            starts.append(dict(named_tensors(self._module)))
        self._norms = _trainable_norms(self._module)
        self.tensors = {}
        """Matrices are stored transposed, as a linear layer's gradient is, which saves a copy in each step."""
        for name, first in starts[0].items():
            if first.requires_grad or not isinstance(first, nn.Parameter):
                stacked = torch.stack([_transposed(start[name].detach(), ndim=2) for start in starts])
                self.tensors[name] = stacked.requires_grad_(first.requires_grad)

    def forward(self, inputs: Inputs) -> FlatOutputs:
        """Run each member on its own batch. The tensors of `inputs` are (M, B, ...)."""

        def run(number: Tensor, *leaves: Tensor) -> FlatOutputs:  # `vmap` is slow to take containers apart
            def draw_mask(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
                masks = torch.from_numpy(np.stack([masks.draw(shape, p) for masks in self._masks]))
                return masks.to(x.device, x.dtype).index_select(0, number[None])[0]

            def call(*args: Tensor, **kwargs: Tensor) -> object:
                return torch.func.functional_call(self._module, tensors, args, kwargs)

            remaining = iter(leaves)
            tensors = {name: next(remaining) for name in self.tensors}
            batch = inputs.map(lambda _: next(remaining))
            with DropoutMode(draw_mask, forced=False, in_place=True) if self._dropout else nullcontext():
                flat = self._job.task.read(self._job.runner(call, batch))
            if not all(map(operator.is_, tensors.values(), leaves)):
                raise RuntimeError("The model replaces a buffer, which a stack cannot follow.")
            return flat

        _set_norm_mode(self._norms, inputs.tensors[0].shape[1])
        weights = (_transposed(tensor, ndim=3) for tensor in self.tensors.values())
        return read_vmapped(run, self._numbers, *weights, *inputs.tensors)

    def tensors_of(self, number: int) -> dict[str, Tensor]:
        """Copy one member's tensors out of the stack."""
        tensors = {}
        for name, stacked in self.tensors.items():
            tensor = _transposed(stacked.detach()[number], ndim=2).clone(memory_format=torch.contiguous_format)
            tensors[name] = tensor.requires_grad_(stacked.requires_grad)
        return tensors


def _transposed(tensor: Tensor, *, ndim: int) -> Tensor:
    """Swap the last two axes of a tensor that has `ndim`, and leave any other as it is."""
    return tensor.mT if tensor.ndim == ndim else tensor


@dataclass(frozen=True)
class _DataTable:
    """A data set of n examples on the model's device, so that one gather gives every member of a stack its batch."""

    inputs: Inputs
    targets: Tensor
    """(n, positions of an example, C)"""
    keep: Tensor
    """Which positions are labelled, (n, positions of an example)."""
    epoch: Tensor
    """The rows that an epoch reads, in order, on the CPU."""

    def batches(self, rows: Tensor, size: int, weights: Tensor | None) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """Yield each step's inputs (M, B, ...), targets (M, P, C) and loss weights (M, P), for the rows (M, n)."""
        values_per_row = sum(tensor[0].numel() for tensor in (self.targets, *self.inputs.tensors))
        steps_at_once = max(1, budgets.GATHERED_STEPS // (len(rows) * size * values_per_row))
        for chunk in rows.to(self.targets.device).split(size * steps_at_once, 1):
            n_full = chunk.shape[1] // size * size
            if n_full:
                yield from self._gather(rearrange(chunk[:, :n_full], "m (step b) -> step m b", b=size), weights)
            if n_full < chunk.shape[1]:
                yield from self._gather(chunk[None, :, n_full:], weights)

    def _gather(self, rows: Tensor, weights: Tensor | None) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """Gather the rows (steps, M, B) at once, and yield them step by step. `weights` is (M, n)."""

        def gather(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape)

        inputs, targets, keep = self.inputs.map(gather), gather(self.targets), gather(self.keep)
        w = keep if weights is None else keep * weights.expand(len(rows), -1, -1).gather(2, rows)[..., None]
        loss_weights = _loss_weights(w.to(targets).flatten(2), keep.flatten(2))
        for step, step_targets in enumerate(targets.flatten(2, 3)):
            yield inputs.map(operator.itemgetter(step)), step_targets, loss_weights[step]


def _tabulate(job: Job) -> _DataTable | None:
    """Load the data, if its examples have one shape, fit in memory, and are the same however they are read."""
    source = job.data.source
    if not isinstance(source, Indexed) or source.batch_size is None or source.varies:
        return None
    indices = job.examples.nonzero()[:, 0].tolist()
    row_of_index = job.examples.cumsum(0) - 1
    module = functional_copy(job.model)
    parts, first_form = [], None
    for batch in job.data.read_groups(grouped(indices, source.batch_size)):
        n_rows = _count_dense_rows(batch)
        form = (batch.inputs.signature, batch.required_targets().shape[1:])
        first_form = first_form or form
        if n_rows is None or form != first_form:
            return None
        targets, keep = flat_targets(job.task, batch, job.task.read(job.runner(module, batch.inputs)))
        values_per_row = sum(map(Tensor.numel, (targets, *batch.inputs.tensors))) / n_rows
        if len(keep) % n_rows or values_per_row * len(indices) > budgets.TRAINING_TABLE:
            return None
        by_row = targets.unflatten(0, (n_rows, -1)), keep.view(n_rows, -1)
        parts.append((batch.inputs.args, batch.inputs.kwargs, batch.targets, *by_row))
    args, kwargs, raw_targets, targets, keep = tree_map(lambda *leaves: torch.cat(leaves), *parts)
    epoch = row_of_index[sorted(itertools.chain(*source.groups))]
    table = _DataTable(Inputs(args, kwargs).map(at_least_float32), targets, keep, epoch)
    if not isinstance(source.dataset, Columns):  # a second pass in other batches reveals augmentation or padding
        for batch in job.data.read_groups(grouped(shuffled(indices, generator(0, "table")), source.batch_size)):
            rows = row_of_index[batch.examples].tolist()
            again = (*batch.inputs.map(at_least_float32).tensors, batch.required_targets())
            if not all(map(torch.equal, (*table.inputs.select(rows).tensors, raw_targets[rows]), again)):
                return None
    return table


def _count_dense_rows(batch: Batch) -> int | None:
    """Return a batch's number of examples, if it holds only dense tensors with a row for each."""
    assert batch.examples is not None
    n_rows, leaves = len(batch.examples), tree_leaves((batch.inputs.args, batch.inputs.kwargs, batch.targets))
    dense = all(isinstance(leaf, Tensor) and leaf.layout == torch.strided for leaf in leaves)
    return n_rows if dense and all(leaf.shape[:1] == (n_rows,) for leaf in leaves) else None
