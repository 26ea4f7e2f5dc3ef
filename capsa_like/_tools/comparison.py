"""Which wrapper suits a model: their metrics and costs on the same batches, beside the model's own.

One wrapper, or the bare model, as `compare` runs it: its metrics and its costs.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.labelled import Labelled, on_host, require_known, row_scores
from .._core.predictive import Draws, split
from .._data.batches import Batch, CollateFn, to_tensor
from .._data.data import Data
from .._errors import CapsaError, DataError, OptionError, WrongTypeError, optional
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import IGNORED
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs, join_ragged, largest, padded, pads_left, with_mask
from .._model.task import Task
from .._wrappers.base import Wrapper, estimator_of
from .metrics import Scores, metrics, separation
from .report import Report

Metric = Callable[[UncertaintyOutput, Tensor], Any]
Result = TypeVar("Result")


class Entrant:
    kinds: tuple[str, ...] = ("total", "epistemic")

    def __init__(self, wrapped: Wrapper, task: Task, ignore_index: int | None, own: dict[str, Metric]):
        self._wrapped, self._method = wrapped, estimator_of(wrapped).method
        self._task, self._ignore_index = task, ignore_index
        self._scores: list[Scores] = []
        self._uncertainty: dict[str | None, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._own, self._kept = own, list[tuple[UncertaintyOutput, Tensor]]()
        self._seconds, self._rows = 0.0, 0

    def note(self, batch: Batch, suffix: str | None) -> None:
        """`suffix` names an unfamiliar set, and is `None` for the held-out data."""
        given, seconds = self._call(batch.inputs)
        require_known(out := on_host(given), "The result")
        for kind in (*self.kinds, *["novelty"] * (out.novelty is not None)):
            self._uncertainty[suffix][kind].append(row_scores(out, kind))
        if suffix is None:
            targets, shifted = batch.required_targets(), self._task.next_token
            self._scores.append(
                Scores.of(Labelled.of(out, targets, next_token=shifted, ignore_index=self._ignore_index))
            )
            self._seconds, self._rows = self._seconds + seconds, self._rows + len(out)
            self._kept += [(given.cpu(), torch.atleast_1d(targets).cpu())] if self._own else []

    def row(self) -> dict[str, float]:
        found, familiar = metrics(self._joined()), self._uncertainty[None]
        for suffix, unfamiliar in self._uncertainty.items():
            for kind, parts in unfamiliar.items() if suffix is not None else ():
                own = separation(kind, torch.cat(familiar[kind]), torch.cat(parts))
                found |= {f"{name}{suffix}": value for name, value in own.items()}
        costs = self._fit_cost() | {"seconds_per_row": self._seconds / self._rows}
        if taken := sorted(self._own.keys() & {*found, *costs}):
            raise OptionError(f"compare has a metric {taken[0]!r} already. Give yours another name.")
        return found | self._own_metrics() | costs

    def _fit_cost(self) -> dict[str, float]:
        return {} if (seconds := estimator_of(self._wrapped).fit_seconds) is None else {"fit_seconds": seconds}

    def _own_metrics(self) -> dict[str, float]:
        if not self._own:
            return {}
        out, parts = join_ragged([out for out, _ in self._kept]), [targets for _, targets in self._kept]
        shape, left = largest(parts)[1:], pads_left(out.mask)
        targets = torch.cat([padded(part, shape, IGNORED, left=left) for part in parts])
        return {name: self._value(name, function, out, targets) for name, function in self._own.items()}

    def _value(self, name: str, function: Metric, out: UncertaintyOutput, targets: Tensor) -> float:
        if (value := to_tensor(function(out, targets), f"The values of the metric {name!r}")).numel() != 1:
            raise DataError(f"The metric {name!r} must give one number, but gave shape {tuple(value.shape)}.")
        return float(value)

    def _joined(self) -> Scores:
        return Scores.join(self._scores)

    def _call(self, inputs: Inputs) -> tuple[UncertaintyOutput, float]:
        return self._timed(lambda: self._wrapped(*inputs.args, **inputs.kwargs))

    def _timed(self, function: Callable[[], Result]) -> tuple[Result, float]:
        device = self._method.device
        wait = torch.get_device_module(device).synchronize
        wait(device)
        start, result = time.perf_counter(), function()
        wait(device)
        return result, time.perf_counter() - start


class BareEntrant(Entrant):
    def __init__(self, wrapped: Wrapper, task: Task, ignore_index: int | None, own: dict[str, Metric]):
        super().__init__(wrapped, task, ignore_index, own)
        self.kinds, self._module = (
            () if task.likelihood.fits_noise else ("total",),
            functional_copy(self._method.models[0]),
        )

    def _call(self, inputs: Inputs) -> tuple[UncertaintyOutput, float]:
        returned, seconds = self._timed(lambda: self._method.runner(self._module, inputs))
        reading = self._task.read(returned)
        flat = split(Draws(reading.outputs[None], ["model"], reading.variance), self._task.likelihood, reading.noise)
        return with_mask(reading.layout.restore_output(flat), self._module, inputs, reading.layout), seconds

    def _fit_cost(self) -> dict[str, float]:
        return {}

    def _value(self, name: str, function: Metric, out: UncertaintyOutput, targets: Tensor) -> float:
        """A metric that needs what only a wrapper gives, such as `novelty`, has no value here."""
        try:
            return super()._value(name, function, out, targets)
        except (AttributeError, KeyError, TypeError):  # a fault of another kind recurs with the wrappers
            return math.nan

    def _joined(self) -> Scores:
        scores, likelihood = super()._joined(), self._task.likelihood
        return scores.under_best_noise() if likelihood.fits_noise and likelihood.predicts_the_mean else scores


BARE = "bare model"


def compare(
    wrappers: Mapping[str, Wrapper | Sequence[Wrapper]],
    data: Any,
    unfamiliar: Any = None,
    *,
    metrics: Mapping[str, Metric] | None = None,
    batch_size: int = 128,
    collate_fn: CollateFn | None = None,
    progress: bool | None = None,
    ignore_index: int | None = None,
) -> Report:
    """The metrics of `evaluate` and the costs of each wrapper, beside those of the model inside the first.

    It needs the extra "eval". It fits nothing.

    Args:
        wrappers: fitted wrappers, by name. A list under one name is one method over seeds, and gets a mean and a
            spread. The row "bare model" is then over that list's models.
        data: held-out data, in any form that `fit` takes, such as a loader or `(x, y)`. It is read once.
        unfamiliar: rows that should not be trusted, in any form that `predict` takes. Or a dict of such sets by
            name, whose metrics end in that name, as `auroc_total_near` does. A dict with a key that names an argument
            of the model, a target, or a column of `data` is one set.
        metrics: your own, by name. Each is a function from the result on all of `data`, and its targets, to a number.
        batch_size: for data that is not in batches yet.
        collate_fn: makes a batch from a list of a dataset's rows.
        progress: whether to show a bar. `None` shows one on a terminal or in a notebook.
        ignore_index: a target that is left out. `None` takes the wrappers' own.

    Returns:
        A `Report`, with a line for each name and one for "bare model".

    Example:
        ```python
        runs = {"Laplace": [capsa_like.LaplaceWrapper(model, seed=seed).fit(x, y) for seed in range(3)]}
        report = capsa_like.compare(
            runs,
            (x_new, y_new),
            unfamiliar={"near": 2 * x_new, "far": 10 * x_new},
            metrics={"sharpness": lambda out, targets: out.prediction.amax(1).mean()},
        )
        print(report.to_markdown(["nll", "auroc_epistemic_far", "sharpness"]))
        ```
    """
    runs, own = _runs(wrappers), _checked_metrics(metrics)
    optional("torchmetrics", "eval")
    first = estimator_of((leading := next(iter(runs.values())))[0])
    index = _ignored(runs) if ignore_index is None else ignore_index
    with torch.no_grad():
        held_out = first.labelled(data, None, batch_size, collate_fn, progress, name="held-out data")
        held_out = held_out.as_in_a_loop().each_once()[0]
        readers = [(name, wrapped.batch_fn) for name, run in runs.items() for wrapped in run]
        held_out.reader.also_for = [(name, own) for name, own in readers if own not in (None, leading[0].batch_fn)]
        held_out.split_for(first.method.models[0], first.method.runner)
        if (batch := held_out.preview()[0]).targets is None:
            raise DataError("The held-out data has no targets. Pass them with it, as in compare(wrappers, (x, y)).")
        batch.required_targets()
        strange = {
            suffix: first.unlabelled(rows, f"unfamiliar data {suffix[1:]}".strip(), batch_size, collate_fn)
            for suffix, rows in _sets(unfamiliar, held_out, data).items()
        }
        tasks = {name: [_task(name, wrapped, batch.inputs) for wrapped in run] for name, run in runs.items()}
        if len({task.likelihood for each in tasks.values() for task in each}) > 1:
            found = {name: {task.likelihood for task in each} for name, each in tasks.items()}
            raise DataError(f"The wrappers have different tasks: {found}.")
        models = {id(estimator_of(wrapped).method.models[0]): wrapped for wrapped in leading}
        task = next(iter(tasks.values()))[0]
        entrants: dict[str, list[Entrant]] = {BARE: [BareEntrant(w, task, index, own) for w in models.values()]}
        for name, run in runs.items():
            entrants[name] = [Entrant(w, task, index, own) for w, task in zip(run, tasks[name], strict=True)]
        for suffix, rows in [(None, held_out), *strange.items()]:
            _run(entrants, rows, suffix)
    methods = {BARE: ""} | {name: estimator_of(run[0]).nest.name for name, run in runs.items()}
    return Report({name: [entrant.row() for entrant in each] for name, each in entrants.items()}, methods)


def _runs(wrappers: Any) -> dict[str, list[Wrapper]]:
    given = wrappers.items() if isinstance(wrappers, Mapping) else ()
    runs = {name: list(own) if isinstance(own, list | tuple) else [own] for name, own in given}
    if not runs or not all(runs.values()):
        raise WrongTypeError('wrappers must be a dict of wrappers, or of lists of them, as in {"Laplace": wrapped}.')
    if BARE in runs:
        raise DataError(f"{BARE!r} names the row of the model itself. Give that wrapper another name.")
    for name, run in runs.items():
        if len(methods := {estimator_of(wrapped).nest.name for wrapped in run}) > 1:
            raise DataError(f"A list is one method over seeds, but {name!r} holds {sorted(methods)}. Name each.")
    heads = {own.head.name for run in runs.values() for own in map(estimator_of, run) if own.head}
    if len(heads) > 1:
        raise DataError(f"The heads {sorted(heads)} each have targets of their own. Call compare once for each head.")
    return runs


def _checked_metrics(metrics: Any) -> dict[str, Metric]:
    if metrics is not None and not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise WrongTypeError("metrics must be a dict of functions by name, each from (out, targets) to a number.")
    return dict(metrics or {})


def _sets(unfamiliar: Any, held_out: Data, data: Any) -> dict[str, Any]:
    """By the ending that their metrics get."""
    columns = held_out.reader.keys | set(data if isinstance(data, Mapping) else ())
    if isinstance(unfamiliar, Mapping) and not columns & unfamiliar.keys():
        return {f"_{name}": rows for name, rows in unfamiliar.items()}
    return {} if unfamiliar is None else {"": unfamiliar}


def _ignored(runs: Mapping[str, list[Wrapper]]) -> int | None:
    """All are judged on the same targets."""
    indices = {wrapped.ignore_index for run in runs.values() for wrapped in run} - {None}
    if len(indices) > 1:
        raise DataError(f"The wrappers have different values of ignore_index: {sorted(indices)}. Pass one to compare.")
    return next(iter(indices), None)


def _task(name: str, wrapped: Wrapper, inputs: Inputs) -> Task:
    try:
        wrapped(*inputs.args, **inputs.kwargs)  # a first call makes plans, and is not timed
    except CapsaError as error:
        error.add_note(f"This came from {name!r}. compare calls each wrapper as it is, and fits none.")
        raise
    with estimator_of(wrapped).calling(inputs) as fit:
        return fit.task


def _run(entrants: Mapping[str, list[Entrant]], data: Data, suffix: str | None) -> None:
    for batch in data:
        for name, each in entrants.items():
            try:
                for entrant in each:
                    entrant.note(batch, suffix)
            except CapsaError as error:
                error.add_note(f"This came from {name!r}, on {batch.name}.")
                raise
