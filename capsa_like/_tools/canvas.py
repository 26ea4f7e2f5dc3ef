"""What the plots share: their axes, a free colour, their text, and the choice of one row or output.

A fitted rule as a plot sees it. Rules lie in a layer above, so they describe themselves.

The colour of each method, which is the same in every plot and every process.
"""

import colorsys
import itertools
import math
import zlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from .._core.labelled import has_real_targets
from .._errors import OptionError, WrongTypeError, check_integer, optional
from .._kernel.output import UncertaintyOutput

UNFAMILIAR = "#d62728"
"""Of unfamiliar rows and of a change in a stream. No method has it."""

_OWN = {
    "": "#595959",
    "bare logits": "#595959",
    "CalibrationWrapper with LaplaceWrapper with NoveltyWrapper": "#0072b2",
    "LaplaceWrapper": "#e08000",
    'BootstrapWrapper(method="head")': "#009e73",
    "DropoutWrapper": "#e377c2",
    "EnsembleWrapper": "#7b4fb5",
}
_SHARED = ("#17becf", "#8c564b", "#a6ad1b", "#882255", "#1b2a78", "#ff8c69", "#1f5c1f", "#9aa5f0")
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly around the circle of hues


def colour_of(method: str, taken: Collection[str] = ()) -> str:
    """The colour, as "#rrggbb", of results whose `.method` is this.

    `wrap`, the four wrappers and the bare model each own a colour. Other methods share eight, by a checksum of their
    name. `taken` has the colours of the other curves on the same axes: if the method's is one, it gets a free one.
    """
    start, used = zlib.crc32(method.encode()) % len(_SHARED), {colour.lower() for colour in taken}
    own = [_OWN[method]] if method in _OWN else []
    choices = itertools.chain(own, _SHARED[start:], _SHARED[:start], map(_further, itertools.count()))
    return next(colour for colour in choices if colour not in used)


def _further(number: int) -> str:
    channels = colorsys.hls_to_rgb(number * _GOLDEN % 1, 0.3 + 0.35 * (number * 2**0.5 % 1), 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


if TYPE_CHECKING:
    from matplotlib.axes import Axes

Decision = Literal["answers", "flags", "sets", "positives"]
"""What a call of the rule returns."""
Along = Literal["x", "y", "x + y"]

TOP_PROBABILITY = "the top probability"

_SHOWN_BY: dict[Decision, str] = {
    "answers": "Use plot_risk_coverage.",
    "flags": "plot_histograms shows one whose score has a name.",
    "sets": "plot_bands shows its intervals in regression.",
    "positives": "plot_map outlines its mask.",
}


class Mark(NamedTuple):
    rule: str
    """The name of its class."""
    decision: Decision
    score: str | None = None
    """The number of each row that the threshold is on. `None` if that has no name."""
    threshold: float = math.nan
    max_error: float | None = None
    """What it promises of the error rate of single predictions."""

    def require(self, plot: str, decision: Decision) -> None:
        if self.decision != decision:
            raise OptionError(f"{plot} has no axis for the threshold of {self.rule}. {_SHOWN_BY[self.decision]}")

    def require_on(self, plot: str, scores: Collection[str]) -> None:
        if self.score not in scores:
            raise OptionError(
                f"The threshold of this {self.rule} is on {self.score or 'a score of its own'}, but {plot} shows "
                f"{' and '.join(scores)}. {_SHOWN_BY[self.decision]}"
            )


@runtime_checkable
class FittedRule(Protocol):
    """`AbstentionRule`, `NoveltyRule`, `ConformalRule` or `RiskRule`, after `fit`."""

    def __call__(self, out: Any) -> Any: ...

    def _mark(self, out: Any) -> Mark: ...


def mark_of(rule: FittedRule, out: Any) -> Mark:
    if isinstance(rule, type) or not isinstance(rule, FittedRule):
        found = f"the class {rule.__name__}" if isinstance(rule, type) else f"a {type(rule).__name__}"
        raise WrongTypeError(f"rule must be a fitted rule, such as NoveltyRule().fit(out), but it is {found}.")
    return rule._mark(out)


def draw_threshold(ax: "Axes", mark: Mark, on: Along, colour: str, *, least: float = -math.inf) -> None:
    """A threshold under `least`, where the axis starts, is drawn there."""
    place = max(mark.threshold, least)
    style: Any = {"color": colour, "linestyle": "-.", "linewidth": 1.2, "label": f"{mark.rule} at {mark.threshold:.3g}"}
    if not math.isfinite(mark.threshold):
        ax.plot([], [], linestyle="none", label=f"{mark.rule} treats all rows alike")
    elif on == "x + y":
        ax.plot([0, place], [place, 0], **style)
    else:
        (ax.axvline if on == "x" else ax.axhline)(place, **style)


if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(given: "Axes | None") -> "Axes":
    if given is None:
        return optional("matplotlib.pyplot", "eval").subplots(layout="constrained")[1]
    if not isinstance(given, optional("matplotlib.axes", "eval").Axes):
        raise WrongTypeError(f"ax must be one matplotlib Axes, but it is a {type(given).__name__}.")
    return given


def check_place(name: str, value: int | None, count: int) -> int:
    """Which of `count` rows or outputs to draw. `None` serves if there is just one."""
    place = 0 if value is None else check_integer(name, value)
    if (value is None and count > 1) or not -count <= place < count:
        raise OptionError(f"out has {count} {name}{'s' * (count != 1)}. Pass {name}, a number from 0 to {count - 1}.")
    return place % count


def free_colour(ax: "Axes", method: str) -> str:
    """The method's, unless something on these axes has it already."""
    used: list[Any] = [line.get_color() for line in ax.lines] + [patch.get_facecolor() for patch in ax.patches]
    used += [colour for points in ax.collections for colour in points.get_facecolor()[:1]]
    return colour_of(method, set(map(optional("matplotlib.colors", "eval").to_hex, used)))


def literal(text: object) -> str:
    """A user's text as matplotlib must get it: it reads `$` as maths, and hides a label that starts with `_`."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def entry(label: str | None, figures: str) -> str:
    """A line of the legend: the user's name for a curve, and its figures."""
    return figures if label in ("", None) else f"{literal(label)}: {figures}"


def is_listed(ax: "Axes", label: str) -> bool:
    return label in ax.get_legend_handles_labels()[1]


def with_unit(out: UncertaintyOutput, score: str) -> str:
    if score in out.extras:
        return literal(score)
    if score == "prediction_std":
        return f"{score}, {'target units' if has_real_targets(out) else 'probability'}"
    return literal(f"{score}, {out.unit}")


def finished(ax: "Axes", x: str, y: str) -> "Axes":
    ax.set(xlabel=x, ylabel=y)
    if ax.get_legend_handles_labels()[1]:
        ax.legend(loc="best", fontsize="small")
    return ax
