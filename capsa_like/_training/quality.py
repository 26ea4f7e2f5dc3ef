"""How well members fit data, beside the model that they stand for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._data.data import Data
from .._data.targets import flat_targets
from .._kernel.terms import Family
from .._likelihoods.likelihood import Likelihood
from .._model.functional_copy import functional_copy, with_tensors
from .._runtime import budgets
from .._runtime.reservoir import Thinned
from .job import Job

MEASURES = ("mean", "median", "class-balanced")


@dataclass(frozen=True)
class Errors:
    """The likelihood's `errors` by each of `MEASURES`, in units of a constant prediction's."""

    model: Tensor
    """(3,)"""
    members: Tensor
    """(M, 3)"""
    regression: bool
    score: float
    """What a recipe is chosen by: the members' summed loss if it is the user's own, and otherwise their mean error."""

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
    task, modules = job.task, [functional_copy(job.model), *(with_tensors(job.model, own) for own in members)]
    held = Thinned(
        budgets.MEMBER_ERRORS
    )  # each position's target, the errors, and the members' weights: (P, 2M + 2, K)
    losses = torch.zeros(len(modules), dtype=torch.float64, device=job.device)
    for batch in data:
        readings = [task.read(returned) for returned in job.runner.each(modules, batch.inputs)]
        targets, keep = flat_targets(task, batch, readings[0])
        some = held.choose(keep if only is None else keep & only[batch.owners(len(keep))].to(keep.device))
        outputs = torch.stack([reading.outputs[some] for reading in readings])
        fields = _fields(task.likelihood, outputs, targets[some])
        own = torch.ones_like(fields[2:])
        if weights is not None:
            own *= weights[:, batch.owners(len(keep))].to(own)[:, some, None]
        held.add(torch.cat([fields, own]).transpose(0, 1))
        if len(some) and not task.loss_is_nll:
            losses += task.loss.value(outputs, targets[some], outputs.new_ones(())).sum(1)
    sample = torch.cat(held.parts).cpu()  # on CUDA, deterministic mode refuses a median along an axis
    targets, errors, own = sample.transpose(0, 1).split([1, len(modules), len(members)])
    measures = _measures(task.likelihood, targets[0], errors, torch.cat([torch.ones_like(targets), own]))
    scores = measures[1:, 0] if task.loss_is_nll else losses[1:]
    return Errors(measures[0], measures[1:], task.family is Family.MOMENTS, float(scores.mean().nan_to_num(math.inf)))


def _fields(likelihood: Likelihood, outputs: Tensor, targets: Tensor) -> Tensor:
    """The targets, and each module's errors. For classes that is one label and one error a position."""
    errors = likelihood.errors(likelihood.mean(outputs), targets)
    if likelihood.family is Family.CATEGORICAL:
        return torch.cat([targets.argmax(-1)[None], errors.sum(-1)]).double()[..., None]
    return torch.cat([targets[None], errors]).double()


def _measures(likelihood: Likelihood, targets: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    """For targets (P, K), and errors and weights (modules, P, K): (modules, 3).

    A bootstrap member answers for its excess on each example by that example's weight.
    """
    weighted = errors[0].lerp(errors, weights)
    medians = errors.masked_fill(weights < 0.5, torch.nan).nanmedian(1).values
    if likelihood.family is Family.MOMENTS:
        of_mean, of_median = (likelihood.errors(best, targets) for best in likelihood.best_constants(targets))
        variance, typical = of_mean.nanmean(0).clamp(min=1e-30), of_median.nanmedian(0).values
        mean = (weighted.nanmean(1) / variance).nanmean(1)
        return torch.stack([mean, (medians / typical.where(typical > 0, variance)).nanmean(1), mean], 1)
    present = ~targets.isnan()
    _, labels, counts = targets[present].round().unique(return_inverse=True, return_counts=True)
    shares = counts / counts.sum()
    gini, even = (1 - shares.square().sum()).clamp(min=1e-30), max(1 - 1 / len(counts), 0.5)
    half = 1 if likelihood.family is Family.CATEGORICAL else 2  # a label's error is half that over its two classes
    counted = counts.clamp(min=10)  # a class of a few rows cannot speak for its whole share
    balanced = (weighted[:, present] / counted[labels]).sum(1) / (counts / counted).sum()
    return half * torch.stack([weighted.nanmean((1, 2)) / gini, medians.nanmean(1) / even, balanced / even], 1)
