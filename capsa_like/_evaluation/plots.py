"""Plots of results. Each draws on the matplotlib `Axes` that it is given, or on a new one, and returns it."""

from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._data.arrays import to_tensor
from .._errors import DataError, OptionError, check_integer, check_share, optional
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import likelihood_of
from .labelled import Labelled, counted, has_real_targets, on_host, require_known, require_means, row_means, row_scores
from .metrics import checked_unfamiliar
from .scores import Scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 2000  # on one curve


def plot_reliability(out: UncertaintyOutput, targets: Any, *, ax: "Axes | None" = None, label: str = "") -> "Axes":
    """Accuracy against confidence in 15 bins of equal mass. In regression, intervals' coverage against their level."""
    scores = Scores.of(Labelled.of(out, targets))
    require_means(out, "plot_reliability")
    if scores.regression:
        claimed = [level / 20 for level in range(1, 20)]
        observed, names = list(map(scores.coverage, claimed)), ("level of the interval", "share of targets inside it")
    else:
        claimed, observed, _ = (values.tolist() for values in scores.bins())
        names = "confidence", "accuracy"
    ax = axes(ax)
    if not ax.lines:
        ax.axline((claimed[0], claimed[0]), slope=1, color="grey", linestyle="--", linewidth=1)
    ax.plot(claimed, observed, marker="o", markersize=4, label=label)
    return _finished(ax, *names)


def plot_risk_coverage(out: UncertaintyOutput, targets: Any, *, ax: "Axes | None" = None, label: str = "") -> "Axes":
    """The error of the answered predictions, as more are answered, by falling confidence or rising variance."""
    scores = Scores.of(Labelled.of(out, targets))
    require_means(out, "plot_risk_coverage")
    risks = scores.risks().sqrt() if scores.regression else scores.risks()
    shown = torch.linspace(0, len(risks) - 1, min(_POINTS, len(risks)), dtype=torch.float64, device="cpu").round()
    ax = axes(ax)
    ax.plot(((shown + 1) / len(risks)).numpy(), risks[shown.long()].numpy(), label=label)
    return _finished(ax, "share answered", "RMSE" if scores.regression else "error rate")


def plot_histograms(
    out: UncertaintyOutput, unfamiliar: UncertaintyOutput, *, score: str = "epistemic", ax: "Axes | None" = None
) -> "Axes":
    """The rows' "epistemic" or "total", for familiar and for unfamiliar inputs, on a log scale."""
    groups = {name: row_scores(own, score) for name, own in _groups(out, unfamiliar).items()}
    floor = _floor(everything := torch.cat(list(groups.values())))
    ends = floor.log10() - 0.01, everything.max().maximum(floor).log10() + 0.01
    edges, ax = torch.logspace(*ends, 41, dtype=torch.float64, device="cpu").tolist(), axes(ax)
    for name, values in groups.items():
        weights = torch.full_like(values, 1 / len(values)).numpy()
        ax.hist(values.maximum(floor).numpy(), edges, weights=weights, alpha=0.55, label=name)
    ax.set_xscale("log")
    ax.tick_params("x", which="minor", labelbottom=bool(ends[1] - ends[0] < 1), labelrotation=45)
    return _finished(ax, f"{score}, {_unit(out)}", "share of rows")


def plot_decomposition(
    out: UncertaintyOutput, unfamiliar: UncertaintyOutput | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Each row's `epistemic` against its `aleatoric`."""
    groups, ax = _groups(out, unfamiliar), axes(ax)
    for name, own in groups.items():
        x, y = (row_means(field, counted(own)).numpy() for field in (own.aleatoric, own.epistemic))
        ax.scatter(x, y, s=8, alpha=0.4, linewidths=0, label=name if len(groups) > 1 else "")
    return _finished(ax, f"aleatoric, {_unit(out)}", f"epistemic, {_unit(out)}")


def plot_bands(
    x: Any,
    out: UncertaintyOutput,
    targets: Any = None,
    *,
    level: float = 0.95,
    output: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A regression along `x`, one number for each row, with the Gaussian intervals of `total` and of `epistemic`.

    `output` picks one of several outputs.
    """
    out, places = on_host(out), to_tensor(x, "The values of x").cpu().squeeze()
    if not has_real_targets(out):
        raise OptionError(f"Bands are for regression, but out has task={out.task!r}. Use plot_decomposition.")
    require_means(out, "plot_bands")
    if places.shape != (len(out),):
        raise DataError(f"x needs one number for each of {len(out)} rows, but has shape {tuple(places.shape)}.")
    count = out.prediction[0].numel()
    if (output is None and count > 1) or check_integer("output", output or 0, minimum=0) >= count:
        raise OptionError(f"A row has {count} outputs. Pass output, a number from 0 to {count - 1}.")
    width, order = NormalDist().inv_cdf((1 + check_share("level", level)) / 2), places.argsort()

    def column(values: Tensor) -> Any:
        return values.reshape(len(out), -1)[order, output or 0].numpy()

    observed = None if targets is None else to_tensor(targets, "The targets").cpu().double()
    if observed is not None and observed.numel() not in (len(out), len(out) * count):
        raise DataError(f"The targets have shape {tuple(observed.shape)}, for {len(out)} rows of {count} outputs.")
    along, mean, ax = places[order].double().numpy(), column(out.prediction), axes(ax)
    colour = ax.plot(along, mean, label="prediction")[0].get_color()
    for name, alpha in (("total", 0.15), ("epistemic", 0.35)):
        half = width * column(getattr(out, name)) ** 0.5
        style: Any = {"color": colour, "alpha": alpha, "linewidth": 0, "label": f"{100 * level:g}% of {name}"}
        ax.fill_between(along, mean - half, mean + half, **style)
    if observed is not None:
        ax.scatter(along, column(observed.reshape(len(out), -1).expand(-1, count)), s=6, color="black", label="targets")
    return _finished(ax, "x", "target")


def axes(given: "Axes | None") -> "Axes":
    return optional("matplotlib.pyplot", "eval").subplots(layout="constrained")[1] if given is None else given


def _groups(out: UncertaintyOutput, unfamiliar: UncertaintyOutput | None) -> dict[str, UncertaintyOutput]:
    require_known(familiar := on_host(out))
    return {"familiar": familiar} | ({} if unfamiliar is None else {"unfamiliar": checked_unfamiliar(unfamiliar, out)})


def _floor(values: Tensor) -> Tensor:
    """The lowest hundredth, which can span hundreds of decades, is drawn in the first bin."""
    positive = values[values > 0]
    return positive.kthvalue(1 + len(positive) // 100).values if len(positive) else values.new_tensor(1e-12)


def _unit(out: UncertaintyOutput) -> str:
    return likelihood_of(out).unit


def _finished(ax: "Axes", x: str, y: str) -> "Axes":
    ax.set(xlabel=x, ylabel=y)
    if any(ax.get_legend_handles_labels()[1]):
        ax.legend()
    return ax
