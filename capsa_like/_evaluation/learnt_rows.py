"""Whether a result is for rows that its wrapper learnt from, on which a rule's threshold would be optimistic.

`fit` sketches the wrapper's results on a sample of those rows. Every later result carries the sketches, as JSON in its
`learnt_rows`, and only a rule's `fit` reads them.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from .._kernel.output import UncertaintyOutput
from .._runtime.sketch import RowSketch
from .labelled import counted, layout_of, on_host, row_means

_TOLERATED_OVERLAP = 0.25
_LARGEST_LOGIT = 1e30  # beyond which a logit is that of a masked class


@dataclass(frozen=True)
class LearntRows:
    """One data set of a `fit`. The names of these fields are in saved files."""

    name: str
    sketch: RowSketch
    optimism: float | None
    """How many times larger the errors on new rows are than on these. `None` if no ratio can make up for it."""
    is_reference: bool
    """Whether `epistemic` or `novelty` measures how far a row is from these."""


def sketched_values(out: UncertaintyOutput) -> Tensor:
    """What tells the rows of a result apart, (rows, 3). It depends on neither padding nor the measure."""
    out = on_host(out)
    real, axis = counted(out), layout_of(out).axis
    logits = out.logits.where(out.logits.abs() < _LARGEST_LOGIT, 0)
    columns = logits, logits.abs().sqrt(), out.prediction_std
    if logits.shape != real.shape:
        return torch.stack([row_means(column.mean(axis), real) for column in columns], 1)
    return torch.stack([row_means(column, real) for column in columns], 1)


def encoded(sets: Iterable[LearntRows]) -> str:
    return json.dumps(list(map(asdict, sets)))


def learnt_sets(out: UncertaintyOutput) -> list[LearntRows]:
    """The data sets of the wrapper's `fit` that a large share of this result's rows come from."""
    sets = [
        LearntRows(**each | {"sketch": RowSketch(**each["sketch"])}) for each in json.loads(out.learnt_rows or "[]")
    ]
    return [each for each in sets if each.sketch.overlap(sketched_values(out)) > _TOLERATED_OVERLAP]
