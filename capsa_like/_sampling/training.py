"""The built-in trainer's own rate and length, found by training trial members.

Members of a trained model train under its weight decay until they fit as well as it does.
Those of an untrained one train until they stop improving on examples that the trial holds out.

Train a whole grid of members: those that are not saved yet, together where that is faster.

How well members fit data, beside the model that they stand for.

The weight decay that a trained model's weights imply.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._data.data import Data
from .._data.sources import Indexed
from .._data.targets import flat_targets
from .._kernel.decomposition import Family
from .._likelihoods.likelihood import Likelihood
from .._model.functional_copy import alias, functional_copy, with_tensors
from .._model.run import RecurrentBackward
from .._model.trials import is_small
from .._runtime import budgets
from .._runtime.randomness import Thinned, derive, generator
from .checkpoints import Checkpoints
from .train_fn import train_with_function
from .trainer import Stacker, has_dropout, step_values, train
from .training_job import EPOCHS, LR, Diverged, Job, Member


def implied_decay(job: Job) -> float:
    """The λ ≥ 0 under which scaling all trained weights would not lower the mean loss + ½λ‖θ‖².

    That is the model's own weight decay, or what its early stopping amounts to.
    """
    scale = torch.ones((), device=job.device, requires_grad=True)
    trained = [parameter for parameter in job.model.parameters() if parameter.requires_grad]
    slope, count = 0.0, 0

    def scaled(name: str, tensor: Tensor) -> Tensor:
        return tensor.detach() * scale if tensor.requires_grad else alias(name, tensor)

    for batch in job.data:
        with torch.enable_grad(), RecurrentBackward():
            reading = job.task.read(job.runner(functional_copy(job.model, substitute=scaled), batch.inputs))
            targets, keep = flat_targets(job.task, batch, reading)
            loss = job.task.loss.value(reading.outputs, targets, reading.noise)[keep].sum()
            slope, count = slope + float(torch.autograd.grad(loss, scale)[0]), count + int(keep.sum())
    decay = -slope / count / max(sum(float(p.detach().float().square().sum()) for p in trained), 1e-30)
    return decay if decay > 0 else 0.0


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


Own = dict[str, Tensor]
"""A member's tensors that differ from the model's. Frozen parameters are not among them."""


def train_members(job: Job, members: Sequence[Member], checkpoints: Checkpoints | None) -> list[Own]:
    done = {member: own for member in members if checkpoints and (own := checkpoints.load(member))}
    missing = {str(member) for member in members if member not in done}
    # A stack's size changes its rounding, so one that was saved in part runs again whole.
    due = {m for m in members if m not in done or (checkpoints and missing.intersection(checkpoints.stack_of(m)))}
    for finished in _trained(job, members, due) if due else ():
        for member, own in finished.items():
            if member not in done:
                done[member] = _require_finite(job, member, own)
                if checkpoints:
                    checkpoints.save(member, own, list(finished))
    return [done[member] for member in members]


def _trained(job: Job, members: Sequence[Member], due: set[Member]) -> Iterator[dict[Member, Own]]:
    """The members that are due, as they finish: alone, or a stack at a time."""
    if job.train_fn is not None:
        yield from ({member: train_with_function(job, member)} for member in members if member in due)
        return
    values = step_values(job)
    small = is_small(values, job.device)
    own_masks = small and has_dropout(job)
    stacker = Stacker.suited(job, members, values, own_masks) if small else None
    size = stacker.size if stacker else 1
    for start in range(0, len(members), size):
        group = [member for member in members[start : start + size] if member in due]
        if group and stacker and (stacked := stacker.train(group)):
            yield dict(zip(group, stacked, strict=True))
        else:
            yield from ({one: train(job, one, own_masks=own_masks)} for one in group)


def _require_finite(job: Job, member: Member, own: Own) -> Own:
    returned = job.runner(with_tensors(job.model, own), job.data.preview()[0].inputs)
    if not job.task.likelihood.usable(job.task.read(returned).outputs).isfinite().all():
        raise member.diverged("in training: its outputs are not finite", "Lower the learning rate.")
    return own


_FIRST_STEPS = 200  # of the trials that choose the rate, unless one epoch is more
_PATIENT_STEPS = 1000  # below these, a trial that gains nothing may only be too short
_MOST_STEPS = 2**13  # unless `_MOST_EPOCHS` are more
_MOST_EPOCHS = 160
_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_ENOUGH = 1.1  # the trial member's error over the model's
_TRIED_TOGETHER = 2  # small members, so that one lucky start does not decide
_HELD_OUT = 5  # one example in so many
_FEWEST_EXAMPLES = 25

Score = Callable[[int, int], float]
"""Of so many epochs at one of `_RATES`. Lower is better."""


def tuned(job: Job, validation: Data | None) -> Job:
    source = job.data.source
    steps = len(source.groups) if isinstance(source, Indexed) else sum(1 for _ in job.data.stream(None))
    job = replace(job, steps=steps)
    if not errors_of(job, [], job.data).is_trained:
        return _from_scratch(job, validation)
    found = []
    for decay in dict.fromkeys([implied_decay(job), 0.0]):
        own = replace(job, decay=decay)
        found.append(_search(own, own, lambda members: max(errors_of(job, members, job.data).shortfall, _ENOUGH)))
        if found[-1][0] < 1.5:
            break
    return min(found, key=lambda pair: pair[0])[1]


def longer(job: Job) -> Job | None:
    """For members that fall short, since the trials may have had lucky starts. `None` at the limit."""
    assert job.steps is not None
    return replace(job, epochs=4 * job.epochs) if 4 * job.epochs <= _most_epochs(job.steps) else None


def _most_epochs(steps: int) -> int:
    return max(_MOST_EPOCHS, _MOST_STEPS // steps)


def _from_scratch(job: Job, validation: Data | None) -> Job:
    mask = None
    if validation is None and isinstance(job.data.source, Indexed) and job.examples.sum() >= _FEWEST_EXAMPLES:
        indices = job.examples.nonzero()[:, 0]
        order = torch.randperm(len(indices), generator=generator(job.seed, "held out"), device="cpu")
        mask = torch.zeros_like(job.examples).index_fill_(0, indices[order[::_HELD_OUT]], True)

    def judge(members: list[Own]) -> float:
        return errors_of(job, members, validation or job.data, only=mask).score

    blind = mask is None and validation is None
    return _search(job, replace(job, held_out=mask), judge, patient=False, grows=not blind)[1]


def _search(
    job: Job, trial: Job, judge: Callable[[list[Own]], float], *, patient: bool = True, grows: bool = True
) -> tuple[float, Job]:
    """The best that `judge` says of a trial, and the job with that trial's rate and length."""
    assert job.steps is not None
    count = _TRIED_TOGETHER if is_small(step_values(job), job.device) else 1
    members = [Member((number,), derive(job.seed, "trial", number)) for number in range(count)]

    @functools.cache
    def score(epochs: int, rate: int) -> float:
        try:
            return judge(train_members(replace(trial, weights=None, epochs=epochs, lr=_RATES[rate]), members, None))
        except Diverged:
            return math.inf

    first = max(1, _FIRST_STEPS // job.steps // (1 if patient else 2))
    rate, epochs = _best_rate(score, first, _RATES.index(LR) + (job.init == "fresh")), max(first, EPOCHS)
    if grows:
        least, most = patient * _PATIENT_STEPS // job.steps, _most_epochs(job.steps)
        epochs, rate = _best_length(score, epochs, rate, least, most)
    return score(epochs, rate), replace(job, epochs=epochs, lr=_RATES[rate])


def _best_rate(score: Score, epochs: int, start: int) -> int:
    """Steps up, or else down, while that gains. Nothing is gained while training diverges."""
    best = start
    for step in (1, -1):
        while 0 <= best + step < len(_RATES) and score(epochs, best) != _ENOUGH:
            stuck = step < 0 and score(epochs, best) == math.inf
            if not stuck and not score(epochs, best + step) < 0.98 * score(epochs, best):
                break
            best += step
        if best != start:
            break
    return best


def _best_length(score: Score, epochs: int, rate: int, least: int, most: int) -> tuple[int, int]:
    """Doubles the epochs until two doublings past `least` gain nothing. A longer run may want a lower rate."""
    best, stalls = (epochs, rate), 0
    while score(*best) != _ENOUGH and 2 * epochs <= most and stalls < 2:
        epochs *= 2
        if score(epochs, rate) > score(*best) and rate and score(epochs, rate - 1) < score(epochs, rate):
            rate -= 1
        gains = score(epochs, rate) < 0.95 * score(*best) or score(epochs, rate) == _ENOUGH
        best, stalls = ((epochs, rate), 0) if gains else (best, stalls + (epochs > least))
    return best
