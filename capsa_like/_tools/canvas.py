"""What all plots share: their axes, colours and text, and the drawing of a decision rule's threshold."""

import colorsys
import itertools
import math
import zlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from .._core.labelled import has_real_targets
from .._errors import OptionError, WrongTypeError, import_extra
from .._kernel.output import UncertaintyOutput

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Decision = Literal["answers", "flags", "sets", "positives"]  # what a call of a rule returns

TOP_PROBABILITY = "the top probability"  # the name of the score that `AbstentionRule` ranks by default
OOD_COLOUR = "#d62728"  # for out-of-distribution rows and for a change in a stream. No method has it

_METHOD_COLOURS = {
    "": "#595959",
    "bare logits": "#595959",
    "CalibrationWrapper with LaplaceWrapper with NoveltyWrapper": "#0072b2",
    "LaplaceWrapper": "#e08000",
    'BootstrapWrapper(method="head")': "#009e73",
    "DropoutWrapper": "#e377c2",
    "EnsembleWrapper": "#7b4fb5",
}
_SHARED_COLOURS = ("#17becf", "#8c564b", "#a6ad1b", "#882255", "#1b2a78", "#ff8c69", "#1f5c1f", "#9aa5f0")
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly around the circle of hues
_PLOT_ADVICE: dict[Decision, str] = {
    "answers": "Use plot_risk_coverage.",
    "flags": "plot_histograms shows one whose score has a name.",
    "sets": "plot_bands shows its intervals in regression.",
    "positives": "plot_map outlines its mask.",
}


def axes_or_new(ax: "Axes | None") -> "Axes":
    if ax is None:
        return import_extra("matplotlib.pyplot", "eval").subplots(layout="constrained")[1]
    if not isinstance(ax, import_extra("matplotlib.axes", "eval").Axes):
        raise WrongTypeError(f"ax must be one matplotlib Axes, but it is a {type(ax).__name__}.")
    return ax


def label_axes(ax: "Axes", xlabel: str, ylabel: str) -> "Axes":
    """Name the axes, and add a legend if anything has a label."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if legend_labels(ax):
        ax.legend(loc="best", fontsize="small")
    return ax


def legend_labels(ax: "Axes") -> list[str]:
    return ax.get_legend_handles_labels()[1]


def legend_entry(label: str | None, figures: str) -> str:
    """Join the user's name for a curve, if it has one, with its figures."""
    return figures if label in ("", None) else f"{escape_label(label)}: {figures}"


def escape_label(text: object) -> str:
    """Escape a user's text for matplotlib, which reads `$` as maths and hides a label that starts with `_`."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def score_label(out: UncertaintyOutput, score: str) -> str:
    """Return the score's name, with its unit if it has one."""
    if score in out.extras:
        return escape_label(score)
    if score == "prediction_std":
        return f"{score}, {'target units' if has_real_targets(out) else 'probability'}"
    return escape_label(f"{score}, {out.unit}")


def free_colour(ax: "Axes", method: str) -> str:
    """Return the method's colour, or another if something on these axes has it already."""
    taken: list[Any] = [line.get_color() for line in ax.lines] + [patch.get_facecolor() for patch in ax.patches]
    taken += [colour for points in ax.collections for colour in points.get_facecolor()[:1]]
    return colour_of(method, set(map(import_extra("matplotlib.colors", "eval").to_hex, taken)))


def colour_of(method: str, taken: Collection[str] = ()) -> str:
    """Return the colour, as "#rrggbb", of results with this `.method`, or the next one that is not `taken`.

    `wrap`, the four wrappers and the bare model each have a colour. Other methods share eight, by a checksum of their
    name, so that a method has the same colour in every plot and every process.
    """
    start = zlib.crc32(method.encode()) % len(_SHARED_COLOURS)
    preferred = [_METHOD_COLOURS[method]] if method in _METHOD_COLOURS else []
    preferred += _SHARED_COLOURS[start:] + _SHARED_COLOURS[:start]
    choices = itertools.chain(preferred, map(_generated_colour, itertools.count()))
    return next(colour for colour in choices if colour not in map(str.lower, taken))


def _generated_colour(number: int) -> str:
    hue, lightness = number * _GOLDEN_RATIO % 1, 0.3 + 0.35 * (number * 2**0.5 % 1)
    channels = colorsys.hls_to_rgb(hue, lightness, s=0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


class Mark(NamedTuple):
    """What a plot needs to draw a fitted rule. Plots cannot import the rules, so each rule describes itself."""

    rule: str  # the name of its class
    decision: Decision
    score: str | None = None  # the score that the threshold is on, if it has a name
    threshold: float = math.nan
    max_error: float | None = None  # its guarantee on the error rate of single predictions

    def require_decision(self, plot: str, decision: Decision) -> None:
        if self.decision != decision:
            raise OptionError(f"{plot} has no axis for the threshold of {self.rule}. {_PLOT_ADVICE[self.decision]}")

    def require_score(self, plot: str, scores: Collection[str]) -> None:
        if self.score not in scores:
            raise OptionError(
                f"The threshold of this {self.rule} is on {self.score or 'a score without a name'}, but {plot} shows "
                f"{' and '.join(scores)}. {_PLOT_ADVICE[self.decision]}"
            )

    def draw(self, ax: "Axes", axis: str, colour: str, *, axis_start: float = -math.inf) -> None:
        """Draw the threshold as a line on the `axis` "x", "y" or "x + y", and no lower than `axis_start`."""
        at = max(self.threshold, axis_start)
        style: Any = {"color": colour, "linestyle": "-.", "linewidth": 1.2}
        label = f"{self.rule} at {self.threshold:.3g}"
        if not math.isfinite(self.threshold):
            ax.plot([], [], linestyle="none", label=f"{self.rule} treats all rows alike")
        elif axis == "x":
            ax.axvline(at, label=label, **style)
        elif axis == "y":
            ax.axhline(at, label=label, **style)
        else:
            ax.plot([0, at], [at, 0], label=label, **style)


@runtime_checkable
class FittedRule(Protocol):
    """`AbstentionRule`, `NoveltyRule`, `ConformalRule` or `RiskRule`, after `fit`."""

    def __call__(self, out: Any) -> Any: ...

    def _mark(self, out: Any) -> Mark: ...


def mark_of(rule: FittedRule | None, out: Any) -> Mark | None:
    """Check a plot's argument `rule`, and ask it how it should be drawn for this result."""
    if rule is None:
        return None
    if isinstance(rule, type) or not isinstance(rule, FittedRule):
        kind = f"the class {rule.__name__}" if isinstance(rule, type) else f"a {type(rule).__name__}"
        raise WrongTypeError(f"rule must be a fitted rule, such as NoveltyRule().fit(out), but it is {kind}.")
    return rule._mark(out)
