"""The last step of `fit`: sketch the results on the data, so that a rule can tell when it is given those rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._data.data import Data
from .._evaluation.learnt_rows import LearntRows, encoded, sketched_values
from .._kernel.output import UncertaintyOutput
from .._methods.fit import Fit
from .._methods.pipeline import Pipeline
from .._methods.stage import Sets
from .._model.inputs import Inputs
from .._runtime import budgets
from .._runtime.sketch import RowSketch

_FEWEST_ROWS = 64
_LEAST_SHARE = 1 / 16
_PASSES_OF_A_SAMPLING_CALL = 32

Call = Callable[[Pipeline, Inputs, Fit], UncertaintyOutput]


def sketch_data(pipeline: Pipeline, call: Call, fit: Fit, sets: Sets, inner: tuple[Fit, int] | None) -> str:
    """The `learnt_rows` of a fit. `inner` is the fit that was kept, with its number of stages."""

    def sketched(data: Data, optimism: float, *, is_reference: bool) -> LearntRows:
        n_rows = sum(data.ranks.gather("the rows", data.size or data.rows_read))
        count = math.ceil(_sample_size(pipeline, fit, n_rows) / data.ranks.size)
        parts: list[Tensor] = [sketched_values(call(pipeline, batch.inputs, fit)) for batch in data.sample(count)]
        sample = torch.cat(data.ranks.joined("the sketch", parts))
        sketch = RowSketch.of(sample, max(n_rows, len(sample)))
        return LearntRows(data.name, sketch, None if math.isinf(optimism) else optimism, is_reference)

    found = [] if sets.training is None else [sketched(sets.training, math.inf, is_reference=True)]
    if sets.held_out is not None:
        optimism = pipeline.optimism(fit, sets, inner[1] if inner else 0)
        is_reference = sets.training is None and inner is None and pipeline.method.needs.data
        if optimism > 1 or is_reference:
            found.append(sketched(sets.held_out, optimism, is_reference=is_reference))
    return encoded(found)


def _sample_size(pipeline: Pipeline, fit: Fit, n_rows: int) -> int:
    """A small share of the rows, or more where calls are cheap."""
    n_weights = sum(map(Tensor.numel, pipeline.method.models[0].parameters()))
    passes = 1 if pipeline.passes_once(fit) else _PASSES_OF_A_SAMPLING_CALL
    cheap = budgets.SKETCHED_WORK // max(1, n_weights * passes)
    return min(budgets.SKETCHED_ROWS, max(_FEWEST_ROWS, cheap, int(_LEAST_SHARE * n_rows)))
