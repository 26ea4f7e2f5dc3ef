"""Which wrapper suits a model: their metrics and costs on the same batches, beside the model's own."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._data.batches import Batch
from .._data.collate import CollateFn
from .._data.data import Data
from .._errors import CapsaError, DataError, WrongTypeError, optional
from .._evaluation.labelled import Labelled, on_host, require_known, row_scores
from .._evaluation.metrics import metrics, separation
from .._evaluation.report import Report
from .._evaluation.scores import Scores
from .._kernel.output import UncertaintyOutput
from .._methods.predictive import Draws, split
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.padding import with_mask
from .._model.task import Task
from .._wrappers.base import Wrapper, estimator_of

BARE = "bare model"
Result = TypeVar("Result")


def compare(
    wrappers: Mapping[str, Wrapper],
    data: Any,
    unfamiliar: Any = None,
    *,
    batch_size: int = 128,
    collate_fn: CollateFn | None = None,
    progress: bool | None = None,
    ignore_index: int | None = None,
) -> Report:
    """`evaluate`'s metrics and the time per row for each wrapper, and for the model inside the first.

    Args:
        wrappers: fitted wrappers, by name.
        data: held-out data, in any form that `fit` takes, such as a loader or `(x, y)`. It is read once.
        unfamiliar: rows that should not be trusted, in any form that `predict` takes.
        batch_size: for data that is not in batches yet.
        collate_fn: makes a batch from a list of a dataset's rows.
        progress: whether to show a bar. `None` shows one on a terminal or in a notebook.
        ignore_index: a target that is left out. `None` takes the wrappers' own.
    """
    if not isinstance(wrappers, Mapping) or not wrappers or not all(isinstance(w, Wrapper) for w in wrappers.values()):
        raise WrongTypeError('wrappers must be a dict of wrappers by name, as in {"Laplace": wrapped}.')
    if BARE in wrappers:
        raise DataError(f"{BARE!r} names the row of the model itself. Give that wrapper another name.")
    optional("torchmetrics", "eval")
    first = estimator_of(leading := next(iter(wrappers.values())))
    index = _ignored(wrappers) if ignore_index is None else ignore_index
    with torch.no_grad(), first.fenced():
        held_out = first.labelled(data, None, batch_size, collate_fn, progress, name="held-out data").each_once()[0]
        held_out.split_for(first.method.models[0], first.method.runner)
        if (batch := held_out.preview()[0]).targets is None:
            raise DataError("The held-out data has no targets. Pass them with it, as in compare(wrappers, (x, y)).")
        batch.required_targets()
        strange = (
            None if unfamiliar is None else first.unlabelled(unfamiliar, "unfamiliar data", batch_size, collate_fn)
        )
        tasks = {name: _task(name, wrapped, batch.inputs) for name, wrapped in wrappers.items()}
        if len({task.likelihood for task in tasks.values()}) > 1:
            raise DataError(
                f"The wrappers have different tasks: { {name: t.likelihood for name, t in tasks.items()} }."
            )
        entrants: dict[str, _Entrant] = {BARE: _Bare(leading, next(iter(tasks.values())), index)}
        entrants |= {name: _Entrant(wrapped, tasks[name], index) for name, wrapped in wrappers.items()}
        _run(entrants, held_out, familiar=True)
        if strange is not None:
            _run(entrants, strange, familiar=False)
    return Report({name: entrant.row() for name, entrant in entrants.items()})


def _ignored(wrappers: Mapping[str, Wrapper]) -> int | None:
    """All are judged on the same targets."""
    indices = {wrapped.ignore_index for wrapped in wrappers.values()} - {None}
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


def _run(entrants: Mapping[str, "_Entrant"], data: Data, *, familiar: bool) -> None:
    for batch in data:
        for name, entrant in entrants.items():
            try:
                entrant.note(batch, familiar)
            except CapsaError as error:
                error.add_note(f"This came from {name!r}, on {batch.name}.")
                raise


class _Entrant:
    kinds: tuple[str, ...] = ("total", "epistemic")

    def __init__(self, wrapped: Wrapper, task: Task, ignore_index: int | None):
        self._wrapped, self._method = wrapped, estimator_of(wrapped).method
        self._task, self._ignore_index = task, ignore_index
        self._scores: list[Scores] = []
        self._uncertainty: dict[tuple[str, bool], list[Tensor]] = defaultdict(list)
        self._seconds, self._rows = 0.0, 0

    def note(self, batch: Batch, familiar: bool) -> None:
        out, seconds = self._call(batch.inputs)
        require_known(out := on_host(out), "The result")
        for kind in (*self.kinds, *["novelty"] * (out.novelty is not None)):
            self._uncertainty[kind, familiar].append(row_scores(out, kind))
        if familiar:
            targets, shifted = batch.required_targets(), self._task.next_token
            self._scores.append(
                Scores.of(Labelled.of(out, targets, next_token=shifted, ignore_index=self._ignore_index))
            )
            self._seconds, self._rows = self._seconds + seconds, self._rows + len(out)

    def row(self) -> dict[str, float]:
        found, each = metrics(self._joined()), self._uncertainty
        for kind in (*self.kinds, "novelty"):
            if each[kind, False]:
                found |= separation(kind, torch.cat(each[kind, True]), torch.cat(each[kind, False]))
        return found | {"seconds_per_row": self._seconds / self._rows}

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


class _Bare(_Entrant):
    def __init__(self, wrapped: Wrapper, task: Task, ignore_index: int | None):
        super().__init__(wrapped, task, ignore_index)
        self.kinds, self._module = (
            () if task.likelihood.fits_noise else ("total",),
            functional_copy(self._method.models[0]),
        )

    def _call(self, inputs: Inputs) -> tuple[UncertaintyOutput, float]:
        returned, seconds = self._timed(lambda: self._method.runner(self._module, inputs))
        reading = self._task.read(returned)
        flat = split(Draws(reading.outputs[None], ["model"], reading.variance), self._task.likelihood, reading.noise)
        return with_mask(reading.layout.restore_output(flat), self._module, inputs, reading.layout), seconds

    def _joined(self) -> Scores:
        scores, likelihood = super()._joined(), self._task.likelihood
        return scores.under_best_noise() if likelihood.fits_noise and likelihood.predicts_the_mean else scores
