"""What `compare` returns."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .._errors import check_choice
from .._runtime import registry
from .plots import axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@registry.pickled
class Report(Mapping[str, dict[str, float]]):
    """Each wrapper's metrics and `seconds_per_row`, by its name. It prints as a table."""

    def __init__(self, rows: Mapping[str, Mapping[str, float]]):
        self._rows = {name: dict(row) for name, row in rows.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {"_rows": self._rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._rows = state["_rows"]

    def __getitem__(self, name: str) -> dict[str, float]:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        lines = [["", *self._columns]]
        for name, row in self.items():
            lines.append([name, *(f"{row[key]:#.4g}" if key in row else "-" for key in self._columns)])
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)

    @property
    def _columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in sorted(self.values(), key=len, reverse=True) for key in row))

    def plot(self, metric: str = "nll", *, ax: "Axes | None" = None) -> "Axes":
        """One metric against the time per row."""
        check_choice("metric", metric, self._columns)
        ax = axes(ax)
        for number, (name, row) in enumerate(self.items()):
            if metric in row:
                ax.scatter(row["seconds_per_row"], row[metric], s=60, color=f"C{number}", label=name)
        times = [row["seconds_per_row"] for row in self.values()]
        ax.set(xscale="log", xlim=(min(times) / 4, max(times) * 4), xlabel="seconds per row", ylabel=metric)
        ax.legend()
        return ax
