"""How well members fit data, beside the model that they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._likelihoods import REGRESSION
from .._model.data import Data
from .._model.twin import twin, with_tensors
from .job import Job

_VALUES = 2**22  # errors that are held, of a sample of the positions
MEASURES = ("mean", "median", "class-balanced")


@dataclass(frozen=True)
class Errors:
    """Squared errors (of probabilities, for labels) by each of `MEASURES`, in units of a constant prediction's."""

    model: Tensor
    """(3,)"""
    members: Tensor
    """(M, 3)"""
    regression: bool

    @property
    def is_trained(self) -> bool:
        return bool(self.model.min() < 0.8)

    @property
    def shortfall(self) -> float:
        """The members' error over the model's, by the worst measure. What is next to 0 counts as equal."""
        floor = 1e-4 if self.regression else 1e-2
        return float(((self.members.mean(0) + floor) / (self.model + floor)).nan_to_num(torch.inf).max())

    @property
    def falls_short(self) -> Tensor:
        """By which measures the members of a trained model are clearly worse than it, (3,)."""
        mean, slack = self.members.mean(0), 0.002 if self.regression else 0.02
        worse = (mean > 2 * self.model) & (mean - self.model > slack)
        worse[0] |= clearly_worse(mean[0], self.model[0])
        worse[2] |= (mean[2] > 1.5 * self.model[2]) & (mean[2] - self.model[2] > 0.1)
        return worse & self.is_trained


def clearly_worse(error: Tensor, reference: Tensor) -> bool:
    """For two mean errors."""
    return not error - reference <= (0.02 if error > 1.5 * reference else 0.1)


def errors_of(
    job: Job,
    members: Sequence[dict[str, Tensor]],
    data: Data,
    *,
    weights: Tensor | None = None,
    only: Tensor | None = None,
) -> Errors:
    """`weights` is how much each member answers for each example, (M, examples). `only` marks some examples."""
    task, modules = job.task, [twin(job.model), *(with_tensors(job.model, own) for own in members)]
    held: list[Tensor] = []  # each position's target, the errors, and the members' weights: (P, 2M + 2, K)
    seen, size, stride = 0, 0, 1
    for batch in data:
        readings = [task.read(returned) for returned in job.runner.each(modules, batch.inputs)]
        targets, keep = task.targets(batch, readings[0])
        keep = keep if only is None else keep & only[batch.owners(len(keep))].to(keep.device)
        (kept,) = keep.nonzero(as_tuple=True)
        some, seen = kept[-seen % stride :: stride], seen + len(kept)
        fields = _fields(task.name, torch.stack([reading.outputs[some] for reading in readings]), targets[some])
        own = torch.ones_like(fields[2:])
        if weights is not None:
            own *= weights[:, batch.owners(len(keep))].to(own)[:, some, None]
        held.append(torch.cat([fields, own]).transpose(0, 1))
        if (size := size + held[-1].numel()) > _VALUES:
            held, size, stride = [torch.cat(held)[::2]], size // 2, 2 * stride
    targets, errors, own = torch.cat(held).transpose(0, 1).split([1, len(modules), len(members)])
    measures = _measures(task.name, targets[0], errors, torch.cat([torch.ones_like(targets), own]))
    return Errors(measures[0], measures[1:], task.name in REGRESSION)


def _fields(task: str, outputs: Tensor, targets: Tensor) -> Tensor:
    """The targets, and each module's squared errors. In classification that is one label and one error a position."""
    if task == "classification":
        errors = (outputs.softmax(-1) - targets).square().sum(-1)
        return torch.cat([targets.argmax(-1)[None], errors]).double()[..., None]
    predictions = outputs if task in REGRESSION else outputs.sigmoid()
    return torch.cat([targets[None], (predictions - targets).square()]).double()


def _measures(task: str, targets: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    """For targets (P, K), and errors and weights (modules, P, K): (modules, 3).

    A bootstrap member answers for its excess on each example by that example's weight.
    """
    weighted = errors[0].lerp(errors, weights)
    medians = errors.masked_fill(weights < 0.5, torch.nan).nanmedian(1).values
    if task in REGRESSION:
        variance = (targets - targets.nanmean(0)).square().nanmean(0).clamp(min=1e-30)
        typical = (targets - targets.nanmedian(0).values).square().nanmedian(0).values
        mean = (weighted.nanmean(1) / variance).nanmean(1)
        return torch.stack([mean, (medians / typical.where(typical > 0, variance)).nanmean(1), mean], 1)
    present = ~targets.isnan()
    _, labels, counts = targets[present].round().unique(return_inverse=True, return_counts=True)
    shares = counts / counts.sum()
    gini, even = (1 - shares.square().sum()).clamp(min=1e-30), max(1 - 1 / len(counts), 0.5)
    half = 1 if task == "classification" else 2  # an independent label's error is half that over its two classes
    counted = counts.clamp(min=10)  # a class of a few rows cannot speak for its whole share
    balanced = (weighted[:, present] / counted[labels]).sum(1) / (counts / counted).sum()
    return half * torch.stack([weighted.nanmean((1, 2)) / gini, medians.nanmean(1) / even, balanced / even], 1)
