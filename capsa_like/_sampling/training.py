"""Train a grid of members by a recipe (learning rate, epochs and weight decay), and check that they fit the data.

`train_grid` is the entry. It takes the user's recipe, or tunes one on trial members. Those of a trained model train
under its implied weight decay until they fit as well as it does. Those of an untrained model train until they stop
improving on held-out examples.

`training_job.py` says what to train. `trainer.py` or `train_fn.py` trains each member, and `checkpoints.py` saves it.
A stack is several small members that train together under `vmap`.

Shapes: M members, P positions (rows, tokens or pixels), and K errors at each position.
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
from .._errors import ModelError, warn
from .._kernel.decomposition import Family
from .._likelihoods.likelihood import Likelihood
from .._model.functional_copy import alias, functional_copy, with_tensors
from .._model.run import RecurrentBackward
from .._model.trials import is_worth_vmap
from .._runtime import budgets
from .._runtime.randomness import StridedSample, derive_seed, generator
from .._runtime.ranks import Ranks
from .checkpoints import Checkpoints, saved_recipe
from .train_fn import train_with_function
from .trainer import StackTrainer, has_dropout, train_alone, values_per_step
from .training_job import DEFAULT_EPOCHS, DEFAULT_LR, Diverged, Job, Member, MemberState, member_grid

_ERROR_MEASURES = ("mean", "median", "class-balanced")

_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_RATE_TRIAL_STEPS = 200  # the length of the trials that choose the rate, unless one epoch is longer
_PATIENCE_STEPS = 1000  # with fewer steps, a trial that gains nothing may only be too short
_MAX_STEPS = 2**13  # the longest training is this or `_MAX_EPOCHS`, whichever is longer
_MAX_EPOCHS = 160
_GOOD_ENOUGH = 1.1  # the trial members' error over the model's. Lower scores are raised to it, and the search stops
_SMALL_TRIAL_MEMBERS = 2  # so that one lucky start does not decide
_HOLD_OUT_EVERY = 5
_MIN_EXAMPLES_TO_HOLD_OUT = 25

Objective = Callable[[list[MemberState]], float]
"""Scores a trial's members. Lower is better."""
TrialScore = Callable[[int, int], float]
"""The objective after so many epochs, at this index into `_RATES`."""


def train_grid(job: Job, levels: dict[str, int], validation: Data | None, ranks: Ranks) -> list[MemberState]:
    """Train by the user's recipe, the checkpoints' one, or a tuned one, which gets more epochs if it underfits.

    `levels` has the number of members along each source. The ranks share out the members.
    """
    grid, folder, saved = member_grid(list(levels.values()), job.seed), job.checkpoint_dir, None
    if job.is_automatic:
        if folder is not None:
            saved = ranks.from_rank_zero("the saved recipe", saved_recipe(folder))
        job = replace(job, **saved) if saved else _tune_recipe(job, validation)
        epochs, lr, decay = ranks.from_rank_zero("the recipe", (job.epochs, job.lr, job.decay))
        job = replace(job, epochs=epochs, lr=lr, decay=decay)
    while True:
        checkpoints = None if folder is None else Checkpoints(folder, job, list(levels))
        states = ranks.map_sharded("the members", grid, functools.partial(_train_members, job, checkpoints=checkpoints))
        problem = ranks.from_rank_zero("the members' fit", _describe_underfit(job, grid, states, validation))
        if problem is None:
            return states
        if job.steps is None:  # the recipe was not tuned
            advice = "Check train_fn." if job.train_fn else "Raise epochs, change lr, or leave both automatic."
            warn(f"{problem} {advice}")
            return states
        if checkpoints and not saved:  # this fit wrote them, and they would bar any other recipe
            checkpoints.discard(grid)
            ranks.gather("the folder", None)  # a barrier
        if saved or 4 * job.epochs > _max_epochs(job):
            advice = " Use another checkpoint_dir for that." if saved else ""
            raise ModelError(
                f"{problem} The built-in trainer went as far as {job.epochs} epochs at lr={job.lr:g}. Pass the "
                f"loss that the model was trained with, a train_fn with its schedule, or epochs and lr.{advice}"
            )
        job = replace(job, epochs=4 * job.epochs)  # the trials may have had lucky starts


def _train_members(job: Job, members: Sequence[Member], checkpoints: Checkpoints | None) -> list[MemberState]:
    """Load the members that are saved, and train and save the others."""
    states, pending = {}, set(members)
    if checkpoints:
        states = {member: state for member in members if (state := checkpoints.load(member))}
        missing = {str(member) for member in members if member not in states}
        # A stack's size changes its rounding, so one that was saved in part runs again whole.
        pending -= {member for member in states if missing.isdisjoint(checkpoints.stack_of(member))}
    for group in _train_groups(job, members, pending):
        for member, state in group.items():
            if member not in states:
                _require_finite(job, member, state)
                states[member] = state
                if checkpoints:
                    checkpoints.save(member, state, list(group))
    return [states[member] for member in members]


def _train_groups(job: Job, members: Sequence[Member], pending: set[Member]) -> Iterator[dict[Member, MemberState]]:
    """Train the pending members, and yield them as they finish: a stack at a time where that is faster."""
    if not pending:
        return
    if job.train_fn is not None:
        yield from ({member: train_with_function(job, member)} for member in members if member in pending)
        return
    n_values = values_per_step(job)
    small = is_worth_vmap(n_values, job.device)
    numpy_masks = small and has_dropout(job)
    stacker = StackTrainer.if_possible(job, members, n_values, numpy_masks) if small else None
    size = stacker.size if stacker else 1
    for start in range(0, len(members), size):
        group = [member for member in members[start : start + size] if member in pending]
        if group and stacker and (states := stacker.train(group)):
            yield dict(zip(group, states, strict=True))
        else:
            yield from ({member: train_alone(job, member, numpy_masks=numpy_masks)} for member in group)


def _require_finite(job: Job, member: Member, state: MemberState) -> None:
    returned = job.runner(with_tensors(job.model, state), job.data.preview()[0].inputs)
    if not job.task.likelihood.must_be_finite(job.task.read(returned).outputs).isfinite().all():
        raise Diverged(f"Member {member} diverged in training: its outputs are not finite. Lower the learning rate.")


# How well the members fit


def _describe_underfit(job: Job, grid: list[Member], states: list[MemberState], validation: Data | None) -> str | None:
    """Say how the members, or one of them, are clearly worse than the model, if they are.

    Measure 0 of `_ERROR_MEASURES` is the mean error. The others count only under a tuned recipe.
    """
    is_tuned = job.steps is not None
    data = job.data if is_tuned or validation is None else validation
    errors = _measure_errors(job, states, data, weights=job.stacked_weights(grid) if data is job.data else None)
    by_measure, by_member = errors.members.mean(0), errors.members[:, 0]
    median_of_others = by_member.sort().values[:-1].median()
    subject, measure = "The members are clearly worse than the model", 0
    if _is_clearly_worse(by_member.max(), 2 * errors.model[0].maximum(median_of_others)):
        subject = f"Member {grid[int(by_member.argmax())]} is clearly worse than the model and the others"
        error = by_member.max()
    elif is_tuned and errors.falls_short.any():
        measure = int(errors.falls_short.int().argmax())
        error = by_measure[measure]
    elif not is_tuned and _is_clearly_worse(by_measure[0], errors.model[0]):
        error = by_measure[0]
    else:
        return None
    return (
        f"{subject}: on the {data.name} the {_ERROR_MEASURES[measure]} squared error is {error:.3g} of a "
        f"constant's, and the model's is {errors.model[measure]:.3g}."
    )


@dataclass(frozen=True)
class Errors:
    """The errors of the model and its members by each of `_ERROR_MEASURES`. A constant prediction has 1."""

    model: Tensor
    """(3,)"""
    members: Tensor
    """(M, 3)"""
    regression: bool
    score: float
    """What a recipe is chosen by: the members' summed loss if the user gave the loss, or else their mean error."""

    @property
    def is_trained(self) -> bool:
        """Whether the model clearly beats a constant prediction."""
        return bool(self.model.min() < 0.8)

    @property
    def shortfall(self) -> float:
        """The members' error over the model's, by the worst measure. Errors next to 0 count as equal."""
        floor = 1e-4 if self.regression else 1e-2
        return float(((self.members.mean(0) + floor) / (self.model + floor)).nan_to_num(torch.inf).max())

    @property
    def falls_short(self) -> Tensor:
        """For each measure, whether the members of a trained model are clearly worse than it, (3,)."""
        mean, slack = self.members.mean(0), 0.002 if self.regression else 0.02
        worse = (mean > 2 * self.model) & (mean - self.model > slack)
        worse[0] |= _is_clearly_worse(mean[0], self.model[0])  # the mean error
        worse[2] |= (mean[2] > 1.5 * self.model[2]) & (mean[2] - self.model[2] > 0.1)  # the class-balanced error
        return worse & self.is_trained


def _is_clearly_worse(error: Tensor, reference: Tensor) -> bool:
    """Compare two mean errors, in units of a constant prediction's. An error of NaN is worse."""
    return not error - reference <= (0.02 if error > 1.5 * reference else 0.1)


def _measure_errors(
    job: Job, members: Sequence[MemberState], data: Data, *, weights: Tensor | None = None, only: Tensor | None = None
) -> Errors:
    """Measure the model and its members on a sample of the data's positions.

    `weights` (M, examples) are the members' bootstrap weights. `only` is a mask of the examples to use.
    """
    task, modules = job.task, [functional_copy(job.model), *(with_tensors(job.model, state) for state in members)]
    sample = StridedSample(budgets.MEMBER_ERRORS)  # (P, 2M + 2, K): the target, M + 1 errors and M weights
    losses = torch.zeros(len(modules), dtype=torch.float64, device=job.device)
    for batch in data:
        flat = [task.read(returned) for returned in job.runner.run_each(modules, batch.inputs)]
        targets, keep = flat_targets(task, batch, flat[0])
        if only is not None:
            keep = keep & only[batch.example_of_each_position(len(keep))].to(keep.device)
        chosen = sample.choose(keep)
        outputs = torch.stack([reading.outputs[chosen] for reading in flat])
        columns = _targets_and_errors(task.likelihood, outputs, targets[chosen])
        batch_weights = torch.ones_like(columns[2:])
        if weights is not None:
            batch_weights *= weights[:, batch.example_of_each_position(len(keep))].to(batch_weights)[:, chosen, None]
        sample.add(torch.cat([columns, batch_weights]).transpose(0, 1))
        if len(chosen) and not task.loss_is_nll:
            losses += task.loss.value(outputs, targets[chosen], outputs.new_ones(())).sum(1)
    columns = torch.cat(sample.parts).cpu()  # on CUDA, deterministic mode refuses a median along an axis
    targets, errors, member_weights = columns.transpose(0, 1).split([1, len(modules), len(members)])
    all_weights = torch.cat([torch.ones_like(targets), member_weights])
    measures = _error_measures(task.likelihood, targets[0], errors, all_weights)
    scores = measures[1:, 0] if task.loss_is_nll else losses[1:]
    return Errors(measures[0], measures[1:], task.family is Family.MOMENTS, float(scores.mean().nan_to_num(math.inf)))


def _targets_and_errors(likelihood: Likelihood, outputs: Tensor, targets: Tensor) -> Tensor:
    """Stack the targets and each module's errors, (1 + modules, P, K). For classes K is 1, and the target a label."""
    errors = likelihood.errors(likelihood.mean(outputs), targets)
    if likelihood.family is Family.CATEGORICAL:
        return torch.cat([targets.argmax(-1)[None], errors.sum(-1)]).double()[..., None]
    return torch.cat([targets[None], errors]).double()


def _error_measures(likelihood: Likelihood, targets: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    """Return `_ERROR_MEASURES` (modules, 3), from targets (P, K), and errors and weights (modules, P, K).

    The first module is the model. A member's excess over the model's error counts by its weight for that example.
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
    gini = (1 - shares.square().sum()).clamp(min=1e-30)  # the Brier score of the base rates
    uniform = max(1 - 1 / len(counts), 0.5)  # and of a uniform prediction
    factor = 1 if likelihood.family is Family.CATEGORICAL else 2  # a label's error is half that over its two classes
    floored = counts.clamp(min=10)  # a class of a few rows cannot speak for its whole share
    balanced = (weighted[:, present] / floored[labels]).sum(1) / (counts / floored).sum()
    return factor * torch.stack([weighted.nanmean((1, 2)) / gini, medians.nanmean(1) / uniform, balanced / uniform], 1)


# Tuning the recipe


def _tune_recipe(job: Job, validation: Data | None) -> Job:
    """Return the job with the learning rate, epochs and weight decay that did best in trials."""
    source = job.data.source
    steps = len(source.groups) if isinstance(source, Indexed) else sum(1 for _ in job.data.stream(generator=None))
    job = replace(job, steps=steps)
    if not _measure_errors(job, [], job.data).is_trained:
        return _tune_untrained(job, validation)

    def shortfall(members: list[MemberState]) -> float:
        return max(_measure_errors(job, members, job.data).shortfall, _GOOD_ENOUGH)

    results = []
    for decay in dict.fromkeys([_implied_decay(job), 0.0]):
        results.append(_search(replace(job, decay=decay), shortfall))
        if results[-1][0] < 1.5:  # the members come close enough to the model, so no other decay is tried
            break
    return min(results, key=lambda result: result[0])[1]


def _max_epochs(job: Job) -> int:
    assert job.steps is not None
    return max(_MAX_EPOCHS, _MAX_STEPS // job.steps)


def _implied_decay(job: Job) -> float:
    """Return λ = max(0, −θᵀ∇L / ‖θ‖²), under which no scaling of θ lowers the mean loss L + ½λ‖θ‖².

    That is the weight decay that the model was trained with, or what its early stopping amounts to.
    """
    scale = torch.ones((), device=job.device, requires_grad=True)
    trained = [parameter for parameter in job.model.parameters() if parameter.requires_grad]
    slope, count = 0.0, 0

    def scaled(name: str, tensor: Tensor) -> Tensor:
        return tensor.detach() * scale if tensor.requires_grad else alias(name, tensor)

    for batch in job.data:
        with torch.enable_grad(), RecurrentBackward():
            flat = job.task.read(job.runner(functional_copy(job.model, substitute=scaled), batch.inputs))
            targets, keep = flat_targets(job.task, batch, flat)
            loss = job.task.loss.value(flat.outputs, targets, flat.noise)[keep].sum()
            slope, count = slope + float(torch.autograd.grad(loss, scale)[0]), count + int(keep.sum())
    decay = -slope / count / max(sum(float(p.detach().float().square().sum()) for p in trained), 1e-30)
    return decay if decay > 0 else 0.0


def _tune_untrained(job: Job, validation: Data | None) -> Job:
    """Tune on the validation data, or else on held-out examples. With neither, only the rate is tuned."""
    held_out = None
    if validation is None and isinstance(job.data.source, Indexed) and job.examples.sum() >= _MIN_EXAMPLES_TO_HOLD_OUT:
        indices = job.examples.nonzero()[:, 0]
        order = torch.randperm(len(indices), generator=generator(job.seed, "held out"), device="cpu")
        held_out = torch.zeros_like(job.examples).index_fill_(0, indices[order[::_HOLD_OUT_EVERY]], True)

    def error(members: list[MemberState]) -> float:
        return _measure_errors(job, members, validation or job.data, only=held_out).score

    tune_epochs = held_out is not None or validation is not None
    return _search(job, error, held_out=held_out, patient=False, tune_epochs=tune_epochs)[1]


def _search(
    job: Job, objective: Objective, *, held_out: Tensor | None = None, patient: bool = True, tune_epochs: bool = True
) -> tuple[float, Job]:
    """Search the rate in short trials, and then the epochs. Return the best objective, and the job that had it.

    `patient` doubles the short trials, and forgives a lack of progress within `_PATIENCE_STEPS`.
    """
    assert job.steps is not None
    count = _SMALL_TRIAL_MEMBERS if is_worth_vmap(values_per_step(job), job.device) else 1
    members = [Member((number,), derive_seed(job.seed, "trial", number)) for number in range(count)]

    @functools.cache
    def score(epochs: int, rate: int) -> float:
        trial = replace(job, weights=None, held_out=held_out, epochs=epochs, lr=_RATES[rate])
        try:
            return objective(_train_members(trial, members, checkpoints=None))
        except Diverged:
            return math.inf

    short_epochs = max(1, _RATE_TRIAL_STEPS // job.steps // (1 if patient else 2))
    first_rate = _RATES.index(DEFAULT_LR) + (1 if job.init == "fresh" else 0)
    rate = _best_rate(score, short_epochs, first_rate)
    epochs = max(short_epochs, DEFAULT_EPOCHS)
    if tune_epochs:
        patience = _PATIENCE_STEPS // job.steps if patient else 0
        epochs, rate = _best_epochs(score, epochs, rate, patience, _max_epochs(job))
    return score(epochs, rate), replace(job, epochs=epochs, lr=_RATES[rate])


def _best_rate(score: TrialScore, epochs: int, start: int) -> int:
    """Step up through `_RATES`, or else down, while that gains 2%. Keep stepping down while training diverges."""
    best = start
    for step in (1, -1):
        while 0 <= best + step < len(_RATES) and score(epochs, best) != _GOOD_ENOUGH:
            diverges = step < 0 and score(epochs, best) == math.inf
            if not diverges and not score(epochs, best + step) < 0.98 * score(epochs, best):
                break
            best += step
        if best != start:
            break
    return best


def _best_epochs(score: TrialScore, epochs: int, rate: int, patience: int, max_epochs: int) -> tuple[int, int]:
    """Double the epochs until two doublings past `patience` gain under 5%. A longer run may take a lower rate."""
    best, stalls = (epochs, rate), 0
    while score(*best) != _GOOD_ENOUGH and 2 * epochs <= max_epochs and stalls < 2:
        epochs *= 2
        if score(epochs, rate) > score(*best) and rate > 0 and score(epochs, rate - 1) < score(epochs, rate):
            rate -= 1
        if score(epochs, rate) < 0.95 * score(*best) or score(epochs, rate) == _GOOD_ENOUGH:
            best, stalls = (epochs, rate), 0
        elif epochs > patience:
            stalls += 1
    return best
