"""The built-in trainer, for many small members at once.

`vmap` runs over their stacked tensors. Each keeps the initial weights, the batches and the dropout masks that it would
have alone, so the results are those of a loop, up to rounding.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._model import autocast
from .._model.batches import Inputs
from .._model.data import progress_bar
from .._model.dropout_ops import DropoutOps
from .._model.outputs import alike
from .._model.sources import Indexed
from .._model.stacking import Activations, is_small, read_together, stack_size, vectorises
from .._model.task import Reading
from .._model.twin import named_tensors, twin
from .._seeds import global_state, seeded_globals
from .adam import Masks, diverged, noise_of, set_norms, trained_norms, weighted_loss
from .initial import initial, own_tensors, widened
from .job import Job, Member
from .table import Table, tabulate

_PER_WEIGHT = 2  # a weight's gradient and Adam's step cost as much as this many activations


def step_values(job: Job) -> int:
    """The size of one member's training step."""
    inputs = job.data.preview()[0].inputs
    weights = sum(parameter.numel() for parameter in job.model.parameters() if parameter.requires_grad)
    with Activations() as counted:
        job.runner(twin(job.model), inputs)
    return counted.shared + _PER_WEIGHT * weights


class _Stack:
    def __init__(self, job: Job, members: Sequence[Member], *, dropout: bool):
        self._job, self._dropout, self._masks = job, dropout, list(map(Masks, members))
        starts = []
        for member in members:
            with seeded_globals(member.seed, job.device):
                self._module = initial(job.model, job.init)
            starts.append(dict(named_tensors(self._module)))
        self._norms = trained_norms(self._module)
        self.tensors = {
            name: torch.stack([start[name].detach() for start in starts]).requires_grad_(tensor.requires_grad)
            for name, tensor in starts[0].items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }
        self._numbers = torch.arange(len(members), device=job.device)
        self.drew_masks = False

    def read(self, inputs: Inputs, rows: Tensor) -> Reading:
        """Each member on its own `rows` of the inputs, (M, B)."""

        def run(tensors: dict[str, Tensor], own: Any, number: Tensor) -> Reading:
            def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
                self.drew_masks = True
                masks = torch.from_numpy(np.stack([masks.draw(shape, p) for masks in self._masks]))
                return masks.to(x.device, x.dtype).index_select(0, number[None])[0]

            def call(*args: Tensor, **kwargs: Tensor) -> object:
                return torch.func.functional_call(self._module, given, args, kwargs)

            given = dict(tensors)
            with DropoutOps(keep, forced=False, in_place=True) if self._dropout else nullcontext():
                reading = self._job.task.read(self._job.runner(call, Inputs(*own)))
            if any(given[name] is not tensor for name, tensor in tensors.items()):
                raise RuntimeError("The model replaces a buffer, which a stack cannot follow.")
            return reading

        set_norms(self._norms, rows.shape[1])
        batches = inputs.map(lambda tensor: tensor[rows])
        return read_together(run, self.tensors, (batches.args, batches.kwargs), self._numbers)


@dataclass(frozen=True)
class Stacker:
    job: Job
    table: Table
    size: int
    """How many members train together."""
    dropout: bool

    @classmethod
    def suited(cls, job: Job, members: Sequence[Member], values: int) -> "Stacker | None":
        """Decided from sizes and one trial step, never from timings, so that a fit repeats."""
        if not is_small(values, job.device) or autocast.is_held():
            return None
        pair, inputs = members[:2], job.data.preview()[0].inputs.map(widened)
        stack = _Stack(job, pair, dropout=True)

        def agrees() -> bool:
            rows = torch.arange(inputs.rows or 1, device=job.device).expand(len(pair), -1)
            for member, outputs in zip(pair, stack.read(inputs, rows).outputs, strict=True):
                with seeded_globals(member.seed, job.device):
                    module = initial(job.model, job.init)
                    set_norms(trained_norms(module), inputs.rows)
                    before = global_state()
                    with Masks(member).in_force():
                        alone = job.task.read(job.runner(module, inputs)).outputs
                    if before != global_state() or not alike(alone, outputs):
                        return False
            return True

        with torch.enable_grad():
            works = vectorises(agrees)
        table = tabulate(job) if works else None
        return None if table is None else cls(job, table, stack_size(values, job.device), stack.drew_masks)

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
        optimiser = torch.optim.Adam([t for t in stack.tensors.values() if t.requires_grad], job.lr, foreach=True)
        weights = job.stacked_weights(members)
        weights = None if weights is None else weights[:, job.examples].to(table.targets)
        label = f"members {members[0]} to {members[-1]}"
        for epoch in progress_bar(range(job.epochs), job.data.progress, desc=label, unit="epoch"):
            shuffled = [table.epoch[torch.randperm(len(table.epoch), generator=one, device="cpu")] for one in orders]
            check = table.targets.new_zeros(len(members))
            for rows in torch.stack(shuffled).to(job.device).split(source.batch_size, 1):
                with torch.enable_grad():
                    reading, keep = stack.read(table.inputs, rows), table.keep[rows]
                    weight = 1.0 if weights is None else weights.gather(1, rows)[..., None].expand_as(keep).flatten(1)
                    targets = table.targets[rows].flatten(1, 2)
                    optimiser.zero_grad()
                    weighted_loss(job.task.name, reading, targets, keep.flatten(1), weight).sum().backward()
                optimiser.step()
                check += (0 * reading.outputs.detach() / noise_of(reading).detach()).sum((1, 2))  # 0, or NaN
            if broken := check.isnan().nonzero()[:, 0].tolist():
                raise diverged(job, members[broken[0]], epoch)
        each_own = ({name: _slice(t, number) for name, t in stack.tensors.items()} for number in range(len(members)))
        return [own_tensors(own, job.model) for own in each_own]


def _slice(stacked: Tensor, number: int) -> Tensor:
    return stacked.detach()[number].clone().requires_grad_(stacked.requires_grad)
