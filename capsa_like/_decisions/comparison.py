"""Which wrapper suits a model: their metrics and costs on the same batches, beside the model's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._data.collate import CollateFn
from .._data.data import Data
from .._errors import CapsaError, DataError, WrongTypeError, optional
from .._evaluation.report import Report
from .._model.inputs import Inputs
from .._model.task import Task
from .._wrappers.base import Wrapper, estimator_of
from .entrants import BareEntrant, Entrant, Metric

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
