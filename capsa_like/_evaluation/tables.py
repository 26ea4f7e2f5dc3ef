"""A table of text as Markdown, LaTeX or HTML. Whatever is in a cell stays text."""

import html
import math
import re
from collections.abc import Sequence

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
