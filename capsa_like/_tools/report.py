"""What `compare` returns.

A table of text as Markdown, LaTeX or HTML. Whatever is in a cell stays text.
"""

import html
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import check_choice, check_integer, optional
from .._runtime import registry
from .canvas import axes, colour_of, literal

Lines = Sequence[Sequence[str]]
"""The header, and then the rows. The first column holds names, and the others numbers."""

_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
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
# An underscore inside a word starts nothing.
_MARKDOWN = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])")


def number(mean: float, spread: float | None, digits: int) -> str:
    """A cell. The larger of the two has so many significant digits, and the other as many decimal places."""
    if not math.isfinite(mean):
        return "-" if math.isnan(mean) else str(mean)
    values = [mean] if spread is None else [mean, spread]
    order = int(f"{max(map(abs, values)):.{digits - 1}e}".partition("e")[2] or 0)
    power = 0 if -4 <= order < 4 else order
    text = " ± ".join(f"{value / 10.0**power:z.{max(0, digits - 1 - order + power)}f}" for value in values)
    return text if not power else f"{text}e{power}" if spread is None else f"({text})e{power}"


def as_text(lines: Lines) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)


def as_markdown(lines: Lines) -> str:
    def escaped(cell: str) -> str:
        marked = _MARKDOWN.sub(r"\\\g<0>", html.escape(_on_one_line(cell), quote=False))
        return marked.replace("~", "&#126;").replace("$", "&#36;")

    header, *rows = ("| " + " | ".join(map(escaped, line)) + " |" for line in lines)
    return "\n".join([header, "|---|" + "--:|" * (len(lines[0]) - 1), *rows])


def as_latex(lines: Lines) -> str:
    def escaped(cell: str) -> str:
        return re.sub("-(?=-)", "-{}", _on_one_line(cell).translate(str.maketrans(_LATEX)))

    def as_maths(cell: str) -> str:
        powers = re.sub(r"e(-?\d+)", r" \\times 10^{\1}", cell)
        return cell if cell == "-" else "$" + powers.replace("±", r"\pm").replace("inf", r"\infty") + "$"

    cells = [map(escaped, lines[0]), *([escaped(name), *map(as_maths, numbers)] for name, *numbers in lines[1:])]
    header, *rows = (" & ".join(line) + r" \\" for line in cells)
    opening = r"\begin{tabular}{l" + "r" * (len(lines[0]) - 1) + "}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def as_html(lines: Lines) -> str:
    def row(line: Sequence[str], tag: str) -> str:
        name, *cells = map(html.escape, line)
        return f"<tr><th>{name}</th>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row(line, "td") for line in lines[1:])
    return f"<table><thead>{row(lines[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _on_one_line(cell: str) -> str:
    return " ".join(cell.split())


if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

Row = Mapping[str, float]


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
        self.runs = {
            name: [dict(own)] if isinstance(own, Mapping) else list(map(dict, own)) for name, own in rows.items()
        }
        self._methods = dict(methods or {})
        each = {
            name: {key: [run[key] for run in runs] for key in runs[0] if all(key in run for run in runs)}
            for name, runs in self.runs.items()
        }
        self._means = {name: {key: float(np.mean(own)) for key, own in row.items()} for name, row in each.items()}
        self.spread = {
            name: {key: float(np.std(own, ddof=1)) for key, own in row.items() if len(own) > 1}
            for name, row in each.items()
        }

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
        return as_text(self._lines(None, 4))

    def to_dict(self) -> dict[str, dict[str, float | None]]:
        """Plain dicts for JSON, with `None` for NaN. A spread follows its metric, as `nll_std` follows `nll`."""

        def plain(value: float) -> float | None:
            return value if math.isfinite(value) else None

        return {name: {key: plain(value) for key, value in self._flat(name).items()} for name in self}

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas frame with one line for each name, and the columns of `to_dict`. It needs pandas."""
        rows = list(map(self._flat, self))
        columns = [own for key in self._columns for own in (key, f"{key}_std") if any(own in row for row in rows)]
        return optional("pandas", "pandas").DataFrame(rows, list(self), list(dict.fromkeys(columns)))

    def to_markdown(self, metrics: Sequence[str] | None = None, *, digits: int = 3) -> str:
        """A Markdown table, with each mean ± its spread.

        Args:
            metrics: the columns, in order. `None` takes all.
            digits: the significant digits of a mean. Its spread gets as many decimal places.
        """
        return as_markdown(self._lines(metrics, digits))

    def to_latex(self, metrics: Sequence[str] | None = None, *, digits: int = 3) -> str:
        """A LaTeX `tabular`, with each mean ± its spread. It needs the package booktabs.

        Args:
            metrics: the columns, in order. `None` takes all.
            digits: the significant digits of a mean. Its spread gets as many decimal places.
        """
        return as_latex(self._lines(metrics, digits))

    def to_html(self, metrics: Sequence[str] | None = None, *, digits: int = 3) -> str:
        """An HTML table, with each mean ± its spread. A notebook shows this one.

        Args:
            metrics: the columns, in order. `None` takes all.
            digits: the significant digits of a mean. Its spread gets as many decimal places.
        """
        return as_html(self._lines(metrics, digits))

    _repr_html_ = to_html

    def plot(self, metric: str = "nll", *, ax: "Axes | None" = None) -> "Axes":
        """One metric against the time per row, with error bars of one standard deviation over seeds.

        Args:
            metric: the name of a column.
            ax: the axes to draw on. `None` makes new ones.
        """
        check_choice("metric", metric, self._columns)
        ax, shown = axes(ax), {}
        colours: list[str] = []
        for name, row in self.items():
            colours.append(colour_of(self._methods.get(name, str(name)), colours))
            if metric in row:
                point, spread = (row["seconds_per_row"], row[metric]), self.spread[name]
                shown[literal(name)] = ax.scatter(*point, s=60, color=colours[-1])
                if metric in spread:
                    ax.errorbar(*point, spread[metric], color=colours[-1], capsize=4)
        times = [row["seconds_per_row"] for row in self.values()]
        ax.set(xscale="log", xlim=(min(times) / 4, max(times) * 4), xlabel="seconds per row", ylabel=literal(metric))
        ax.legend(shown.values(), shown.keys())
        return ax

    @property
    def _columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in sorted(self.values(), key=len, reverse=True) for key in row))

    def _flat(self, name: str) -> dict[str, float]:
        spreads = {f"{key}_std": value for key, value in self.spread[name].items()}
        return {
            own: (spreads | self[name])[own]
            for key in self[name]
            for own in (key, f"{key}_std")
            if own == key or own in spreads
        }

    def _lines(self, metrics: Sequence[str] | None, digits: int) -> Lines:
        columns = self._columns if metrics is None else [metrics] if isinstance(metrics, str) else list(metrics)
        for key in columns if metrics is not None else ():
            check_choice("metrics", key, self._columns)
        digits = check_integer("digits", digits, minimum=1)

        def cell(name: str, key: str) -> str:
            return number(self[name].get(key, math.nan), self.spread[name].get(key), digits)

        return [["", *map(str, columns)], *([str(name), *(cell(name, key) for key in columns)] for name in self)]
