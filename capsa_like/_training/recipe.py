"""The built-in trainer's own rate and length, found by training trial members.

Members of a trained model train under its weight decay until they fit as well as it does.
Those of an untrained one train until they stop improving on examples that the trial holds out.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from .._data.data import Data
from .._data.sources import Indexed
from .._model.stacking import is_small
from .._runtime.seeds import derive, generator
from .decay import implied_decay
from .job import EPOCHS, LR, Diverged, Job, Member
from .members import Own, train_members
from .quality import errors_of
from .stack import step_values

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
