"""Where familiar and unfamiliar rows lie, by one score or by two."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._kernel.output import UncertaintyOutput
from ..colours import UNFAMILIAR
from ..labelled import on_host, require_known, row_scores
from ..metrics import auroc, checked_unfamiliar
from .canvas import axes, finished, free_colour, with_unit
from .marks import TOP_PROBABILITY, Along, FittedRule, draw_threshold, mark_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ALONG: dict[str, Along] = {"aleatoric": "x", "epistemic": "y", "total": "x + y"}


def plot_histograms(
    out: UncertaintyOutput,
    unfamiliar: UncertaintyOutput | None = None,
    *,
    score: str | None = None,
    ax: "Axes | None" = None,
    rule: FittedRule | None = None,
) -> "Axes":
    """A score of familiar and of unfamiliar rows, on a log scale.

    The legend has its AUROC, as `evaluate` gives it. A row's score is the mean over its tokens, pixels or outputs. The
    lowest hundredth of the scores falls in the first bin.

    Args:
        out: a wrapper's result on familiar rows.
        unfamiliar: the same wrapper's result on rows that it should not trust. `None` draws `out` alone.
        score: a field such as "total" or "novelty", or a component. `None` takes the rule's, or else "epistemic".
        ax: the axes to draw on. `None` makes new ones.
        rule: a fitted `NoveltyRule` or `AbstentionRule` whose threshold is on that score. The threshold is drawn.

    Returns:
        The axes.

    Example:
        ```python
        unseen = wrapped(x_new)
        rule = capsa_like.NoveltyRule(false_alarms=0.05).fit(unseen[:300])
        capsa_like.plot_histograms(unseen[300:], wrapped(3 * x), rule=rule)
        ```

    References:
        Hendrycks and Gimpel (2017), A Baseline for Detecting Misclassified and Out-of-Distribution Examples in Neural
        Networks.
    """
    groups, mark = _groups(out, unfamiliar), None if rule is None else mark_of(rule, out)
    if score is None:
        score = mark.score if mark and mark.score and mark.score != TOP_PROBABILITY else "epistemic"
    for name, own in groups.items():
        require_known(own, name, score)
    if mark:
        mark.require_on("plot_histograms", [score])
    scores = [row_scores(own, score) for own in groups.values()]
    floor = _floor(everything := torch.cat(scores))
    ends = floor.log10() - 0.01, everything.max().maximum(floor).log10() + 0.01
    edges, ax = torch.logspace(*ends, 41, dtype=torch.float64, device="cpu").tolist(), axes(ax)
    for values, style in zip(scores, _styles(ax, out, scores, "AUROC"), strict=True):
        weights = torch.full_like(values, 1 / len(values)).numpy()
        ax.hist(values.maximum(floor).numpy(), edges, weights=weights, alpha=0.55, **style)
    ax.set_xscale("log")
    if mark:
        draw_threshold(ax, mark, "x", "black", least=edges[0])
    ax.tick_params("x", which="minor", labelbottom=bool(ends[1] - ends[0] < 1), labelrotation=45)
    return finished(ax, with_unit(out, score), "share of rows")


def plot_decomposition(
    out: UncertaintyOutput,
    unfamiliar: UncertaintyOutput | None = None,
    *,
    ax: "Axes | None" = None,
    rule: FittedRule | None = None,
) -> "Axes":
    """Each row's `epistemic` against its `aleatoric`.

    Ambiguous rows lie to the right, and those on which the draws disagree lie high. With `unfamiliar`, the legend has
    `auroc_epistemic`, as `evaluate` gives it.

    Args:
        out: a wrapper's result on familiar rows.
        unfamiliar: the same wrapper's result on rows that it should not trust.
        ax: the axes to draw on. `None` makes new ones.
        rule: a fitted `NoveltyRule` or `AbstentionRule` whose threshold is on "aleatoric", "epistemic" or "total". The
            threshold is drawn.

    Returns:
        The axes.

    Example:
        ```python
        unseen = wrapped(x_new)
        rule = capsa_like.NoveltyRule(score="epistemic").fit(unseen[:300])
        capsa_like.plot_decomposition(unseen[300:], wrapped(3 * x), rule=rule)
        ```

    References:
        Depeweg, Hernández-Lobato, Doshi-Velez and Udluft (2018), Decomposition of Uncertainty in Bayesian Deep Learning
        for Efficient and Risk-sensitive Learning.
    """
    groups = _groups(out, unfamiliar).values()
    if mark := None if rule is None else mark_of(rule, out):
        mark.require_on("plot_decomposition", _ALONG)
    aleatoric, epistemic = ([row_scores(own, score) for own in groups] for score in ("aleatoric", "epistemic"))
    ax = axes(ax)
    for x, y, style in zip(aleatoric, epistemic, _styles(ax, out, epistemic, "AUROC of epistemic"), strict=True):
        ax.scatter(x.numpy(), y.numpy(), s=10, alpha=0.5, linewidths=0, **style)
    if mark and mark.score:
        draw_threshold(ax, mark, _ALONG[mark.score], "black")
    return finished(ax, with_unit(out, "aleatoric"), with_unit(out, "epistemic"))


def _groups(out: UncertaintyOutput, unfamiliar: UncertaintyOutput | None) -> dict[str, UncertaintyOutput]:
    require_known(familiar := on_host(out))
    return {"out": familiar} | ({} if unfamiliar is None else {"unfamiliar": checked_unfamiliar(unfamiliar, out)})


def _styles(ax: "Axes", out: UncertaintyOutput, scores: list[Tensor], figure: str) -> list[dict[str, Any]]:
    """The colour and the label of the familiar rows, and of the unfamiliar ones if there are any."""
    familiar = {"color": free_colour(ax, out.method)}
    if len(scores) == 1:
        return [familiar]
    unfamiliar = {"color": UNFAMILIAR, "label": f"unfamiliar: {figure} {auroc(*scores):.3f}"}
    return [familiar | {"label": "familiar"}, unfamiliar]


def _floor(values: Tensor) -> Tensor:
    """The lowest hundredth, which can span hundreds of decades, is drawn in the first bin."""
    positive = values[values > 0]
    return positive.kthvalue(1 + len(positive) // 100).values if len(positive) else values.new_tensor(1e-12)
