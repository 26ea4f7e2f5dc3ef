"""The built-in trainer, for one member at a time: Adam on the wrapper's loss."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from .._data.data import progress_bar
from .._data.targets import flat_targets
from .._errors import ModelError
from .._model.dropout_ops import DropoutOps
from .._model.functional_copy import named_tensors
from .._model.task import FlatOutputs, Task
from .._runtime.seeds import derive, seeded_globals
from .._runtime.torch_private import NormWithStatistics
from .initial import initial, is_frozen, own_tensors, widened
from .job import Job, Member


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
