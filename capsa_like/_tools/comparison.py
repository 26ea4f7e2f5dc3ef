"""`compare`: the metrics and costs of several wrappers, and of the bare model, from one pass over the same batches.

It returns a `Report`, which lays them out as a table in plain text, Markdown, LaTeX or HTML.
"""

import html
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._core.labelled import Labelled, on_host, require_finite_scores, row_scores
from .._core.predictive import Draws, split_uncertainty
from .._data.batches import Batch, CollateFn, to_tensor
from .._data.data import Data
from .._errors import CapsaError, DataError, OptionError, WrongTypeError, check_choice, check_integer, import_extra
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import IGNORED
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs, join_ragged, largest_shape, pad_to_shape, pads_left, with_padding_mask
from .._model.task import Task
from .._runtime import registry
from .._wrappers.base import Wrapper, estimator_of
from .canvas import axes_or_new, colour_of, escape_label
from .metrics import Scores, ood_metrics

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

Metric = Callable[[UncertaintyOutput, Tensor], Any]
Row = Mapping[str, float]

_BARE_ROW = "bare model"
_LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, these three would be read as its options
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain text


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
) -> "Report":
    """The metrics of `evaluate` and the costs of each wrapper, beside those of the model inside the first.

    It needs the extra "eval". It fits nothing.

    Args:
        wrappers: fitted wrappers, by name. A list under one name is one method over seeds, and gets a mean and a
            spread. The row "bare model" is then over that list's models.
        data: held-out data, in any form that `fit` takes, such as a loader or `(x, y)`. It is read once.
        unfamiliar: out-of-distribution rows, in any form that `predict` takes. Or a dict of such sets by name,
            whose metrics end in that name, as `auroc_total_near` does. A dict with a key that names an argument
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
    runs = _check_wrappers(wrappers)
    for run in runs.values():
        estimator_of(run[0]).nest.require_targets("compare")
    if metrics is not None and not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise WrongTypeError("metrics must be a dict of functions by name, each from (out, targets) to a number.")
    metrics = dict(metrics or {})
    import_extra("torchmetrics", "eval")
    if ignore_index is None:
        ignore_index = _shared_ignore_index(runs)
    first_name, first_run = next(iter(runs.items()))
    first = estimator_of(first_run[0])
    with torch.no_grad():
        held_out = first.read_labelled(data, None, batch_size, collate_fn, progress, name="held-out data")
        held_out = held_out.as_in_a_loop().without_repeats()[0]
        batch_fns = [(name, wrapped.batch_fn) for name, run in runs.items() for wrapped in run]
        first_batch_fn = first_run[0].batch_fn
        held_out.reader.other_batch_fns = [(name, fn) for name, fn in batch_fns if fn not in (None, first_batch_fn)]
        held_out.split_for(first.method.models[0], first.method.runner)
        batch = held_out.preview()[0]
        if batch.targets is None:
            raise DataError("The held-out data has no targets. Pass them with it, as in compare(wrappers, (x, y)).")
        batch.required_targets()
        ood_sets = {
            suffix: first.read_unlabelled(rows, f"unfamiliar data {suffix[1:]}".strip(), batch_size, collate_fn)
            for suffix, rows in _ood_sets(unfamiliar, held_out, data).items()
        }

        tasks = {name: [_warm_up(name, wrapped, batch.inputs) for wrapped in run] for name, run in runs.items()}
        likelihoods = {name: {task.likelihood for task in run} for name, run in tasks.items()}
        if len(set().union(*likelihoods.values())) > 1:
            raise DataError(f"The wrappers have different tasks: {likelihoods}.")
        per_model = {id(estimator_of(wrapped).method.models[0]): wrapped for wrapped in first_run}.values()
        task = tasks[first_name][0]
        evaluators: dict[str, list[_Evaluator]] = {}
        evaluators[_BARE_ROW] = [_BareEvaluator(wrapped, task, ignore_index, metrics) for wrapped in per_model]
        for name, run in runs.items():
            pairs = zip(run, tasks[name], strict=True)
            evaluators[name] = [_Evaluator(wrapped, task, ignore_index, metrics) for wrapped, task in pairs]
        for suffix, rows in [(None, held_out), *ood_sets.items()]:
            _evaluate_on(rows, evaluators, suffix)
    methods = {_BARE_ROW: ""} | {name: estimator_of(run[0]).nest.name for name, run in runs.items()}
    return Report({name: [evaluator.compute() for evaluator in run] for name, run in evaluators.items()}, methods)


class _Evaluator:
    """Accumulates one wrapper's metrics and costs, batch by batch."""

    def __init__(self, wrapped: Wrapper, task: Task, ignore_index: int | None, user_metrics: Mapping[str, Metric]):
        self._wrapped, self._method = wrapped, estimator_of(wrapped).method
        self._task, self._ignore_index, self._user_metrics = task, ignore_index, user_metrics
        self._ood_score_names = ["total", "epistemic"]
        self._fit_seconds = estimator_of(wrapped).fit_seconds
        self._scores: list[Scores] = []
        # Each batch's row scores, by an OOD set's suffix (`None` for the held-out data) and then by the score's name.
        self._row_scores: dict[str | None, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._results: list[tuple[UncertaintyOutput, Tensor]] = []  # with their targets, for the user's metrics
        self._seconds, self._n_rows = 0.0, 0

    def update(self, batch: Batch, ood_suffix: str | None) -> None:
        """Add a batch of the out-of-distribution set with that suffix, or of the held-out data if it is `None`."""
        result, seconds = self._timed_call(batch.inputs)
        out = on_host(result)
        require_finite_scores(out, "The result")
        for name in self._ood_score_names if out.novelty is None else [*self._ood_score_names, "novelty"]:
            self._row_scores[ood_suffix][name].append(row_scores(out, name))
        if ood_suffix is None:
            targets = batch.required_targets()
            labelled = Labelled.of(out, targets, next_token=self._task.next_token, ignore_index=self._ignore_index)
            self._scores.append(Scores.of(labelled))
            self._seconds += seconds
            self._n_rows += len(out)
            if self._user_metrics:
                self._results.append((result.cpu(), torch.atleast_1d(targets).cpu()))

    def compute(self) -> dict[str, float]:
        """Return the built-in metrics, then the user's, then the costs."""
        metrics = self._all_scores().metrics()
        in_distribution = self._row_scores.pop(None, {})
        for suffix, ood in self._row_scores.items():
            for name, parts in ood.items():
                table = ood_metrics(name, torch.cat(in_distribution[name]), torch.cat(parts))
                metrics |= {f"{key}{suffix}": value for key, value in table.items()}
        costs = {} if self._fit_seconds is None else {"fit_seconds": self._fit_seconds}
        costs["seconds_per_row"] = self._seconds / self._n_rows
        if clashes := sorted(self._user_metrics.keys() & {*metrics, *costs}):
            raise OptionError(f"compare has a metric {clashes[0]!r} already. Give yours another name.")
        if self._user_metrics:
            outs, batches = zip(*self._results, strict=True)
            out, shape = join_ragged(outs), largest_shape(batches)[1:]
            targets = torch.cat([pad_to_shape(part, shape, IGNORED, left=pads_left(out.mask)) for part in batches])
            metrics |= {name: self._user_metric(name, out, targets) for name in self._user_metrics}
        return metrics | costs

    def _user_metric(self, name: str, out: UncertaintyOutput, targets: Tensor) -> float:
        value = to_tensor(self._user_metrics[name](out, targets), f"The values of the metric {name!r}")
        if value.numel() != 1:
            raise DataError(f"The metric {name!r} must give one number, but gave shape {tuple(value.shape)}.")
        return float(value)

    def _all_scores(self) -> Scores:
        return Scores.join(self._scores)

    def _timed_call(self, inputs: Inputs) -> tuple[UncertaintyOutput, float]:
        start = self._clock()
        return self._wrapped(*inputs.args, **inputs.kwargs), self._clock() - start

    def _clock(self) -> float:
        """Read the time, once the device has finished its queued work."""
        device = self._method.device
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter()


class _BareEvaluator(_Evaluator):
    """Evaluates the model inside a wrapper, from one plain forward pass."""

    def __init__(self, wrapped: Wrapper, task: Task, ignore_index: int | None, user_metrics: Mapping[str, Metric]):
        super().__init__(wrapped, task, ignore_index, user_metrics)
        self._ood_score_names = [] if task.likelihood.fits_noise else ["total"]
        self._fit_seconds = None
        self._module = functional_copy(self._method.models[0])

    def _timed_call(self, inputs: Inputs) -> tuple[UncertaintyOutput, float]:
        start = self._clock()
        returned = self._method.runner(self._module, inputs)
        seconds = self._clock() - start
        flat = self._task.read(returned)
        out = split_uncertainty(Draws(flat.outputs[None], ["model"], flat.variance), self._task.likelihood, flat.noise)
        return with_padding_mask(flat.layout.restore_output(out), self._module, inputs, flat.layout), seconds

    def _user_metric(self, name: str, out: UncertaintyOutput, targets: Tensor) -> float:
        """Return NaN for a metric that needs what only a wrapper gives, such as `novelty`."""
        try:
            return super()._user_metric(name, out, targets)
        except (AttributeError, KeyError, TypeError):  # a fault of another kind recurs with the wrappers
            return math.nan

    def _all_scores(self) -> Scores:
        scores, likelihood = super()._all_scores(), self._task.likelihood
        return scores.with_fitted_noise() if likelihood.fits_noise and likelihood.predicts_the_mean else scores


def _evaluate_on(data: Data, evaluators: Mapping[str, list[_Evaluator]], ood_suffix: str | None) -> None:
    for batch in data:
        for name, run in evaluators.items():
            try:
                for evaluator in run:
                    evaluator.update(batch, ood_suffix)
            except CapsaError as error:
                error.add_note(f"This came from {name!r}, on {batch.name}.")
                raise


def _check_wrappers(wrappers: Any) -> dict[str, list[Wrapper]]:
    """Return the user's wrappers as a list for each name."""
    items = wrappers.items() if isinstance(wrappers, Mapping) else ()
    runs = {name: list(value) if isinstance(value, list | tuple) else [value] for name, value in items}
    if not runs or not all(runs.values()):
        raise WrongTypeError('wrappers must be a dict of wrappers, or of lists of them, as in {"Laplace": wrapped}.')
    if _BARE_ROW in runs:
        raise DataError(f"{_BARE_ROW!r} names the row of the model itself. Give that wrapper another name.")
    for name, run in runs.items():
        if len(methods := {estimator_of(wrapped).nest.name for wrapped in run}) > 1:
            raise DataError(f"A list is one method over seeds, but {name!r} holds {sorted(methods)}. Name each.")
    heads = {estimator.head.name for run in runs.values() for estimator in map(estimator_of, run) if estimator.head}
    if len(heads) > 1:
        raise DataError(f"The heads {sorted(heads)} each have targets of their own. Call compare once for each head.")
    return runs


def _shared_ignore_index(runs: Mapping[str, list[Wrapper]]) -> int | None:
    """Return the one `ignore_index` that the wrappers set, as all must be scored on the same targets."""
    indices = {wrapped.ignore_index for run in runs.values() for wrapped in run} - {None}
    if len(indices) > 1:
        raise DataError(f"The wrappers have different values of ignore_index: {sorted(indices)}. Pass one to compare.")
    return next(iter(indices), None)


def _ood_sets(unfamiliar: Any, held_out: Data, data: Any) -> dict[str, Any]:
    """Return the out-of-distribution sets, keyed by the suffix of their metrics: "_name", or "" for a single set."""
    columns = held_out.reader.keys | set(data if isinstance(data, Mapping) else ())
    if isinstance(unfamiliar, Mapping) and not columns & unfamiliar.keys():
        return {f"_{name}": rows for name, rows in unfamiliar.items()}
    return {} if unfamiliar is None else {"": unfamiliar}


def _warm_up(name: str, wrapped: Wrapper, inputs: Inputs) -> Task:
    """Make a wrapper's first call, which fills its caches and so must not be timed, and return its task."""
    try:
        wrapped(*inputs.args, **inputs.kwargs)
    except CapsaError as error:
        error.add_note(f"This came from {name!r}. compare calls each wrapper as it is, and fits none.")
        raise
    with estimator_of(wrapped).call_context(inputs) as fit:
        return fit.task


@registry.pickled
class Report(Mapping[str, dict[str, float]]):
    """What `compare` returns: each name's metrics, `fit_seconds` and `seconds_per_row`. It prints as a table.

    `report[name][metric]` is the mean over that name's wrappers. `fit_seconds` covers the wrappers inside too, and
    is absent for a wrapper that was loaded or copied. Names stay text in every form of the table.

    Args:
        rows: by name, the metrics of one run, or a list of them. Pass your own to get tables of them.
        methods: by name, the `method` of its results, which sets its colour in `plot`.

    Attributes:
        runs: by name, the metrics of each of its wrappers.
        spread: by name and metric, the sample standard deviation over its wrappers. It is empty for a single one.

    Example:
        ```python
        report = capsa_like.compare({"wrap": wrapped}, (x_new, y_new))
        print(report["wrap"]["nll"], report.to_latex(["accuracy", "nll"]))
        ```
    """

    def __init__(self, rows: Mapping[str, Row | Sequence[Row]], methods: Mapping[str, str] | None = None):
        self.runs: dict[str, list[dict[str, float]]] = {}
        self.spread: dict[str, dict[str, float]] = {}
        self._means: dict[str, dict[str, float]] = {}
        self._methods = dict(methods or {})
        for name, row in rows.items():
            self.runs[name] = runs = [dict(row)] if isinstance(row, Mapping) else [dict(run) for run in row]
            values = {key: [run[key] for run in runs] for key in runs[0] if all(key in run for run in runs)}
            self._means[name] = {key: float(np.mean(values[key])) for key in values}
            self.spread[name] = {key: float(np.std(values[key], ddof=1)) for key in values if len(runs) > 1}

    def __getstate__(self) -> dict[str, Any]:
        return {"_rows": self.runs, "methods": self._methods}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Report.__init__(self, state["_rows"], state.get("methods"))

    def __getitem__(self, name: str) -> dict[str, float]:
        return self._means[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._means)

    def __len__(self) -> int:
        return len(self._means)

    def __repr__(self) -> str:
        table = self._table(metrics=None, digits=4)
        name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in table)

    def to_dict(self) -> dict[str, dict[str, float | None]]:
        """Plain dicts for JSON, with `None` for NaN. A spread follows its metric, as `nll_std` follows `nll`."""
        return {
            name: {key: value if math.isfinite(value) else None for key, value in self._with_spreads(name).items()}
            for name in self
        }

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas frame with one line for each name, and the columns of `to_dict`. It needs pandas."""
        rows = [self._with_spreads(name) for name in self]
        columns = dict.fromkeys(key for metric in self._metrics for key in (metric, f"{metric}_std"))
        present = [key for key in columns if any(key in row for row in rows)]
        return import_extra("pandas", "pandas").DataFrame(rows, list(self), present)

    def to_markdown(self, metrics: Sequence[str] | None = None, *, digits: int = 3) -> str:
        """A Markdown table, with each mean ± its spread.

        Args:
            metrics: the columns, in order. `None` takes all.
            digits: the significant digits of a mean. Its spread gets as many decimal places.
        """
        table = self._table(metrics, digits)
        header, *rows = ("| " + " | ".join(map(_escape_markdown, line)) + " |" for line in table)
        return "\n".join([header, "|---|" + "--:|" * (len(table[0]) - 1), *rows])

    def to_latex(self, metrics: Sequence[str] | None = None, *, digits: int = 3) -> str:
        """A LaTeX `tabular`, with each mean ± its spread. It needs the package booktabs.

        Args:
            metrics: the columns, in order. `None` takes all.
            digits: the significant digits of a mean. Its spread gets as many decimal places.
        """
        titles, *body = self._table(metrics, digits)
        header = " & ".join(map(_escape_latex, titles)) + r" \\"
        rows = [" & ".join([_escape_latex(name), *map(_latex_number, cells)]) + r" \\" for name, *cells in body]
        opening = r"\begin{tabular}{l" + "r" * (len(titles) - 1) + "}"
        return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])

    def to_html(self, metrics: Sequence[str] | None = None, *, digits: int = 3) -> str:
        """An HTML table, with each mean ± its spread. A notebook shows this one.

        Args:
            metrics: the columns, in order. `None` takes all.
            digits: the significant digits of a mean. Its spread gets as many decimal places.
        """
        titles, *body = self._table(metrics, digits)
        rows = "".join(_html_row(line, "td") for line in body)
        return f"<table><thead>{_html_row(titles, 'th')}</thead><tbody>{rows}</tbody></table>"

    _repr_html_ = to_html

    def plot(self, metric: str = "nll", *, ax: "Axes | None" = None) -> "Axes":
        """One metric against the time per row, with error bars of one standard deviation over seeds.

        Args:
            metric: the name of a column.
            ax: the axes to draw on. `None` makes new ones.
        """
        check_choice("metric", metric, self._metrics)
        if untimed := [name for name, row in self.items() if "seconds_per_row" not in row]:
            raise DataError(f"The plot's x axis is seconds_per_row, which {untimed[0]!r} lacks. Add it to that row.")
        ax = axes_or_new(ax)
        handles = {}
        colours: list[str] = []
        for name, row in self.items():
            colours.append(colour_of(self._methods.get(name, str(name)), colours))
            if metric in row:
                point = row["seconds_per_row"], row[metric]
                handles[escape_label(name)] = ax.scatter(*point, s=60, color=colours[-1])
                if metric in self.spread[name]:
                    ax.errorbar(*point, self.spread[name][metric], color=colours[-1], capsize=4)
        times = [row["seconds_per_row"] for row in self.values()]
        limits = min(times) / 4, max(times) * 4
        ax.set(xscale="log", xlim=limits, xlabel="seconds per row", ylabel=escape_label(metric))
        ax.legend(handles.values(), handles.keys())
        return ax

    @property
    def _metrics(self) -> list[str]:
        """The names of all metrics, in the order of the row that has the most."""
        return list(dict.fromkeys(key for row in sorted(self.values(), key=len, reverse=True) for key in row))

    def _with_spreads(self, name: str) -> dict[str, float]:
        """Return one name's means, each followed by its spread as "<metric>_std" unless a metric has that name."""
        row = {}
        for metric, mean in self[name].items():
            row[metric] = mean
            if metric in self.spread[name]:
                row.setdefault(f"{metric}_std", self.spread[name][metric])
        return row

    def _table(self, metrics: Sequence[str] | None, digits: int) -> list[list[str]]:
        """Return the unescaped cells: a header, and then each name with its numbers."""
        if metrics is None:
            columns = self._metrics
        else:
            columns = [metrics] if isinstance(metrics, str) else list(metrics)
            for key in columns:
                check_choice("metrics", key, self._metrics)
        digits = check_integer("digits", digits, minimum=1)
        table = [["", *map(str, columns)]]
        for name, row in self.items():
            cells = [_format_number(row.get(key, math.nan), self.spread[name].get(key), digits) for key in columns]
            table.append([str(name), *cells])
        return table


def _format_number(mean: float, spread: float | None, digits: int) -> str:
    """Write "mean ± spread". The larger of the two gets `digits` significant digits, and the other the same places."""
    if not math.isfinite(mean):
        return "-" if math.isnan(mean) else str(mean)
    values = [mean] if spread is None else [mean, spread]
    magnitude = int(f"{max(map(abs, values)):.{digits - 1}e}".partition("e")[2] or 0)
    exponent = 0 if -4 <= magnitude < 4 else magnitude
    places = max(0, digits - 1 - magnitude + exponent)
    text = " ± ".join(f"{value / 10.0**exponent:z.{places}f}" for value in values)
    if not exponent:
        return text
    return f"{text}e{exponent}" if spread is None else f"({text})e{exponent}"


def _escape_markdown(cell: str) -> str:
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(" ".join(cell.split()), quote=False))
    return escaped.replace("~", "&#126;").replace("$", "&#36;")


def _escape_latex(cell: str) -> str:
    escaped = " ".join(cell.split()).translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def _latex_number(cell: str) -> str:
    maths = re.sub(r"e(-?\d+)", r" \\times 10^{\1}", cell).replace("±", r"\pm").replace("inf", r"\infty")
    return cell if cell == "-" else f"${maths}$"


def _html_row(line: Sequence[str], tag: str) -> str:
    name, *cells = map(html.escape, line)
    return f"<tr><th>{name}</th>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"
