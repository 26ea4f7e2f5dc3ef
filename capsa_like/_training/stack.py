"""The built-in trainer, for many small members at once.

`vmap` runs over their stacked tensors. Each keeps the initial weights, the batches and the dropout masks that it would
have alone, so the results are those of a loop, up to rounding.
"""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from .._data.data import progress_bar
from .._data.sources import Indexed
from .._model import autocast
from .._model.dropout_ops import DropoutOps
from .._model.functional_copy import functional_copy, named_tensors
from .._model.inputs import Inputs
from .._model.outputs import alike, rounding
from .._model.stacking import Activations, read_together, stack_size, vectorises
from .._model.task import FlatOutputs
from .._runtime.seeds import global_state, seeded_globals
from .adam import Masks, diverged, set_norms, trained_norms, weighted_loss
from .initial import initial, own_tensors, widened
from .job import Job, Member
from .table import Table, tabulate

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
        if autocast.is_held():  # which `vmap` ignores for some operations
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
