"""A temperature from labelled rows that were not given as held out, which may soften a classifier and never sharpen it.

A model is not overconfident on rows that it was trained on, so such rows must be new to it. Wrong labels look like
overconfidence too, so the temperature is fitted together with their share, and applied alone.
"""

import itertools
import math

from torch import Tensor

from .._data.data import Data
from .._data.sources import Indexed
from .._features.sample import FEWEST_HELD_OUT, Sample, Table
from .._kernel.terms import Family
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.stage import Learner, Observed
from .._runtime import budgets
from .choice import Candidate, best_of, with_choice
from .held_out import COLUMNS, DRAWS, drawn, ready_to_fit, without_lacking
from .logits import WrongLabels, best_log_gain, losses, minimum

_NATS = 3.0  # by which the temperature has to raise the likelihood


class Softener(Learner):
    reads_features = False

    def __init__(self, method: Method, fit: Fit, training: Data):
        self._fit, self._classes = fit, fit.task.family is Family.CATEGORICAL
        self._members = method if method.has_members else None  # other draws are centred on the model's own output
        columns = min(fit.task.n_outputs, COLUMNS) if self._classes else fit.task.n_outputs
        self._sample = Sample(training, method.seed, 1, budgets.CALIBRATION_DRAWS // (DRAWS * max(columns, 8)))

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        (kept,) = observed.keep.nonzero(as_tuple=True)

        def units(index: Tensor) -> Table:
            return {"ids": observed.ids_at(kept[index])} | drawn(self._members, self._fit, observed, kept[index])

        if not held_out:
            self._sample.add(len(kept), 0, units)

    def learnt(self, fit: Fit) -> Fit:
        table, classes = self._sample.table(), self._classes
        if len(table["ids"]) < FEWEST_HELD_OUT:
            return fit
        rows = ready_to_fit(table, classes)
        rows = rows if fit.task.likelihood.classes_vary else without_lacking(rows, classes)
        if (start := best_log_gain(rows, classes)) > 0:
            return fit
        fixed, free = WrongLabels(classes, free_gain=False), WrongLabels(classes, free_gain=True)
        softened = free.tensors(minimum(free, rows, start))
        if math.log(softened["gain"]) >= 0:
            return fit
        found = {
            "none": Candidate({}, losses(rows, fixed.tensors(minimum(fixed, rows, 0)), classes)),
            "temperature": Candidate(
                {name: softened[name] for name in ("gain", "shift")}, losses(rows, softened, classes), _NATS
            ),
        }
        return with_choice(fit, found, best_of(found, table["ids"]), table["draws"], held_out=False)


def is_augmented(data: Data) -> bool:
    """Whether the first batch differs when it is read again, on any rank."""
    source = data.source
    if isinstance(source, Indexed):  # one loader reads both, since a new one would seed its workers alike
        first = list(data.picked(source.groups[:1] * 2))
    else:
        first = [batch for _ in range(2) for _, _, batch in itertools.islice(data.stream(None), 1)]
    return any(data.ranks.gather("the augmentation", len(first) == 2 and not first[0].holds_the_same(first[1])))
