"""`Report`, which `compare` returns, and its table as plain text, Markdown, LaTeX or HTML."""

import html
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import check_choice, check_integer, optional
from .._runtime import registry
from .canvas import axes_or_new, colour_of, escape_label

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

Row = Mapping[str, float]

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
        table = self._table(None, 4)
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
        return optional("pandas", "pandas").DataFrame(rows, list(self), present)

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
