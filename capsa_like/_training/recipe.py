"""The built-in trainer's own rate and length, found by training one trial member at a time.

Members of a trained model train until they fit the data as well as it does. Those of an untrained one train until
they stop improving on examples that the trial holds out.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from .._model.data import Data
from .._model.sources import Indexed
from .._seeds import derive, generator
from .job import EPOCHS, LR, Diverged, Job, Member
from .members import train_members
from .quality import errors_of

_FIRST_STEPS = 100  # of the trials that choose the rate, unless `EPOCHS` are fewer or one epoch is more
_MOST_STEPS = 2**15  # unless `EPOCHS` are more
_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_ENOUGH = 1.1  # the trial member's error over the model's
_HELD_OUT = 5  # one example in so many
_FEWEST_EXAMPLES = 25

Score = Callable[[int, int], float]
"""Of so many epochs at one of `_RATES`. Lower is better."""


def tuned(job: Job, validation: Data | None) -> Job:
    source = job.data.source
    steps = len(source.groups) if isinstance(source, Indexed) else sum(1 for _ in job.data.stream(None))
    job = replace(job, steps=steps)
    trial, member = replace(job, weights=None), Member((0,), derive(job.seed, "trial"))
    trained, judged, mask = errors_of(job, [], job.data).is_trained, job.data, None
    if not trained and validation is not None:
        judged = validation
    elif not trained and isinstance(source, Indexed) and job.examples.sum() >= _FEWEST_EXAMPLES:
        indices = job.examples.nonzero()[:, 0]
        order = torch.randperm(len(indices), generator=generator(job.seed, "held out"), device="cpu")
        mask = torch.zeros_like(job.examples).index_fill_(0, indices[order[::_HELD_OUT]], True)
        trial = replace(trial, held_out=mask)

    @functools.cache
    def score(epochs: int, rate: int) -> float:
        try:
            own = train_members(replace(trial, epochs=epochs, lr=_RATES[rate]), [member], None)
        except Diverged:
            return math.inf
        errors = errors_of(job, own, judged, only=mask)
        return max(errors.shortfall, _ENOUGH) if trained else float(errors.members[0, 0].nan_to_num(math.inf))

    first = max(1, min(EPOCHS, 3 * _FIRST_STEPS // steps)) if trained else max(1, _FIRST_STEPS // steps)
    rate = _best_rate(score, first, _RATES.index(LR) + (job.init == "fresh"))
    judges = trained or mask is not None or validation is not None
    most = max(EPOCHS, _MOST_STEPS // steps) if judges else EPOCHS
    epochs, rate = _best_length(score, max(first, EPOCHS), rate, most, _ENOUGH if trained else -math.inf)
    return replace(job, epochs=epochs, lr=_RATES[rate])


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


def _best_length(score: Score, epochs: int, rate: int, most: int, enough: float) -> tuple[int, int]:
    """Doubles the epochs until two doublings gain nothing. A longer run may want a lower rate."""
    best, stalls = (epochs, rate), 0
    while score(*best) > enough and 2 * epochs <= most and stalls < 2:
        epochs *= 2
        if score(epochs, rate) > 0.97 * score(*best) and rate and score(epochs, rate - 1) < score(epochs, rate):
            rate -= 1
        gains = score(epochs, rate) < 0.97 * score(*best) or score(epochs, rate) <= enough
        best, stalls = ((epochs, rate), 0) if gains else (best, stalls + 1)
    return best
