"""Which wrapper suits a model: their metrics and costs on the same batches, beside the model's own."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import CapsaError, DataError, WrongTypeError, optional
from .._evaluation.labelled import Labelled, on_host, require_known, row_scores
from .._evaluation.metrics import auroc, metrics
from .._evaluation.report import Report
from .._evaluation.scores import Scores
from .._kernel import from_draws
from .._likelihoods import REGRESSION
from .._model.batches import Batch, Inputs
from .._model.collate import CollateFn
from .._model.data import Data
from .._model.padding import with_mask
from .._model.task import Task
from .._model.twin import twin
from .._output import UncertaintyOutput
from .._wrappers.base import Wrapper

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
) -> Report:
    """`evaluate`'s metrics and the time per row for each wrapper, and for the model inside the first.

    Args:
        wrappers: fitted wrappers, by name.
        data: held-out data, in any form that `fit` takes, such as a loader or `(x, y)`. It is read once.
        unfamiliar: rows that should not be trusted, in any form that `predict` takes.
        batch_size: for data that is not in batches yet.
        collate_fn: makes a batch from a list of a dataset's rows.
        progress: whether to show a bar. `None` shows one on a terminal or in a notebook.
    """
    if not isinstance(wrappers, Mapping) or not wrappers or not all(isinstance(w, Wrapper) for w in wrappers.values()):
        raise WrongTypeError('wrappers must be a dict of wrappers by name, as in {"Laplace": wrapped}.')
    if BARE in wrappers:
        raise DataError(f"{BARE!r} names the row of the model itself. Give that wrapper another name.")
    optional("torchmetrics", "eval")
    first = next(iter(wrappers.values()))
    with torch.no_grad(), first._fenced():
        held_out = first._labelled(data, None, batch_size, collate_fn, progress, name="held-out data").each_once()[0]
        held_out.split_for(first._method.models[0], first._method.runner)
        if (batch := held_out.preview()[0]).targets is None:
            raise DataError("The held-out data has no targets. Pass them with it, as in compare(wrappers, (x, y)).")
        batch.required_targets()
        strange = (
            None if unfamiliar is None else first._unlabelled(unfamiliar, "unfamiliar data", batch_size, collate_fn)
        )
        tasks = {name: _task(wrapped, batch.inputs) for name, wrapped in wrappers.items()}
        if len({task.name for task in tasks.values()}) > 1:
            raise DataError(f"The wrappers have different tasks: { {name: t.name for name, t in tasks.items()} }.")
        entrants: dict[str, _Entrant] = {BARE: _Bare(first, next(iter(tasks.values())))}
        entrants |= {name: _Entrant(wrapped, tasks[name]) for name, wrapped in wrappers.items()}
        _run(entrants, held_out, familiar=True)
        if strange is not None:
            _run(entrants, strange, familiar=False)
    return Report({name: entrant.row() for name, entrant in entrants.items()})


def _task(wrapped: Wrapper, inputs: Inputs) -> Task:
    wrapped(*inputs.args, **inputs.kwargs)  # a first call makes plans, and is not timed
    with wrapped._calling(inputs) as fit:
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

    def __init__(self, wrapped: Wrapper, task: Task):
        self._wrapped, self._task = wrapped, task
        self._scores: list[Scores] = []
        self._uncertainty: dict[tuple[str, bool], list[Tensor]] = defaultdict(list)
        self._seconds, self._rows = 0.0, 0

    def note(self, batch: Batch, familiar: bool) -> None:
        out, seconds = self._call(batch.inputs)
        require_known(out := on_host(out), "The result")
        for kind in self.kinds:
            self._uncertainty[kind, familiar].append(row_scores(out, kind))
        if familiar:
            self._scores.append(Scores.of(Labelled.of(out, batch.required_targets(), next_token=self._task.next_token)))
            self._seconds, self._rows = self._seconds + seconds, self._rows + len(out)

    def row(self) -> dict[str, float]:
        found, each = metrics(self._joined()), self._uncertainty
        for kind in self.kinds:
            if each[kind, False]:
                found[f"auroc_{kind}"] = auroc(torch.cat(each[kind, True]), torch.cat(each[kind, False]))
        return found | {"seconds_per_row": self._seconds / self._rows}

    def _joined(self) -> Scores:
        return Scores.join(self._scores)

    def _call(self, inputs: Inputs) -> tuple[UncertaintyOutput, float]:
        return self._timed(lambda: self._wrapped(*inputs.args, **inputs.kwargs))

    def _timed(self, function: Callable[[], Result]) -> tuple[Result, float]:
        device = self._wrapped._method.device
        wait = torch.get_device_module(device).synchronize
        wait(device)
        start, result = time.perf_counter(), function()
        wait(device)
        return result, time.perf_counter() - start


class _Bare(_Entrant):
    """A regression model states no variance, so each output gets the constant that suits the held-out data best."""

    def __init__(self, wrapped: Wrapper, task: Task):
        super().__init__(wrapped, task)
        self.kinds, self._module = () if task.name == "regression" else ("total",), twin(wrapped._method.models[0])

    def _call(self, inputs: Inputs) -> tuple[UncertaintyOutput, float]:
        returned, seconds = self._timed(lambda: self._wrapped._method.runner(self._module, inputs))
        reading, task = self._task.read(returned), self._task.name
        noise = reading.outputs.new_ones(()) if task in REGRESSION and reading.variance is None else reading.variance
        out = reading.layout.restore_output(from_draws(reading.outputs[None], ["model"], task, noise))
        return with_mask(out, self._module, inputs, reading.layout), seconds

    def _joined(self) -> Scores:
        scores = super()._joined()
        if self._task.name != "regression":
            return scores
        assert scores.output is not None
        noise = scores.output.bincount(scores.error) / scores.output.bincount()
        return Scores.gaussian(scores.error, noise[scores.output])
