"""Where familiar and unfamiliar rows lie, by one score or by two.

Curves of a result against its targets: calibration, and the error that abstaining saves.
"""

from dataclasses import replace
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core.labelled import Labelled, on_host, require_known, require_means, row_scores
from .._kernel.output import UncertaintyOutput
from .canvas import (
    TOP_PROBABILITY,
    UNFAMILIAR,
    Along,
    FittedRule,
    axes,
    draw_threshold,
    entry,
    finished,
    free_colour,
    is_listed,
    mark_of,
    with_unit,
)
from .metrics import Scores, auroc, checked_unfamiliar, metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 2000  # on one curve
_Z = NormalDist().inv_cdf(0.975)
_CALIBRATED, _ORACLE = "calibrated", "oracle: errors last"


def plot_reliability(
    out: UncertaintyOutput, targets: Any, *, ax: "Axes | None" = None, label: str = "", rule: FittedRule | None = None
) -> "Axes":
    """Accuracy against confidence, in 15 bins of equal mass. In regression, intervals' coverage against their level.

    A point below the diagonal is overconfident. The legend has `ece` and `ace`, or `coverage_95`, as `evaluate` gives
    them. The bars are 95% Wilson intervals. They take predictions as independent, so on tokens or pixels they are
    too short.

    Args:
        out: a wrapper's result on held-out rows.
        targets: theirs, as in `evaluate`.
        ax: the axes to draw on. `None` makes new ones.
        label: the curve's name in the legend, for several on one `ax`.
        rule: a fitted `AbstentionRule` that ranks by the top probability alone, as by default it does for a result
            without `novelty`. Its threshold is drawn. `plot_risk_coverage` takes any other.

    Returns:
        The axes.

    Example:
        ```python
        ax = capsa_like.plot_reliability(wrapped(x_new), y_new, label="wrap")
        capsa_like.plot_reliability(capsa_like.decompose(model(x_new)[None]), y_new, ax=ax, label="bare model")
        ```

    References:
        Guo, Pleiss, Sun and Weinberger (2017), On Calibration of Modern Neural Networks.

        Kuleshov, Fenner and Ermon (2018), Accurate Uncertainties for Deep Learning Using Calibrated Regression.
    """
    scores = Scores.of(Labelled.of(out, targets))
    require_means(out, "plot_reliability")
    if mark := None if rule is None else mark_of(rule, out):
        mark.require_on("plot_reliability", ["the level of an interval" if scores.regression else TOP_PROBABILITY])
    found = metrics(scores)
    if scores.regression:
        claimed = scores.doubt.new_tensor([level / 20 for level in range(1, 20)])
        observed, shares = claimed.new_tensor(list(map(scores.coverage, claimed.tolist()))), torch.ones_like(claimed)
        names, figures = ("level of the interval", "share of targets inside it"), f"{observed[-1]:.1%} inside at 95%"
    else:
        claimed, observed, shares = scores.bins()
        names, figures = ("confidence", "accuracy"), f"ECE {found['ece']:.3g}, ACE {found['ace']:.3g}"
    colour = free_colour(ax := axes(ax), out.method)
    if not is_listed(ax, _CALIBRATED):
        ax.axline((float(claimed[0]),) * 2, slope=1, color="0.6", linestyle="--", linewidth=1, label=_CALIBRATED)
    if mark:
        draw_threshold(ax, mark, "x", colour)
    lower, upper = _wilson(observed, shares * len(scores.doubt))
    ax.vlines(claimed.numpy(), lower.numpy(), upper.numpy(), color=colour, linewidth=1, alpha=0.6)
    ax.plot(claimed.numpy(), observed.numpy(), color=colour, marker="o", markersize=4, label=entry(label, figures))
    return finished(ax, *names)


def plot_risk_coverage(
    out: UncertaintyOutput, targets: Any, *, ax: "Axes | None" = None, label: str = "", rule: FittedRule | None = None
) -> "Axes":
    """The error of the answered predictions, as more are answered, by falling confidence or rising variance.

    The legend has the area under the curve, `aurc`, or in regression the `rmse` of all, as `evaluate` gives them. The
    dotted line is the best that any order of the same predictions could do. Each token, pixel or output counts as one.

    Args:
        out: a wrapper's result on held-out rows.
        targets: theirs, as in `evaluate`.
        ax: the axes to draw on. `None` makes new ones.
        label: the curve's name in the legend, for several on one `ax`.
        rule: a fitted `AbstentionRule`. A diamond marks the share that it answers here, and their error. It lies off
            the curve if the rule ranks in another way: by `novelty` too, or by whole rows. Where a row is one label,
            a line shows `max_error`.

    Returns:
        The axes.

    Example:
        ```python
        unseen = wrapped(x_new)
        rule = capsa_like.AbstentionRule(answer_share=0.8).fit(unseen[::2])
        capsa_like.plot_risk_coverage(unseen[1::2], y_new[1::2], rule=rule)
        ```

    References:
        Geifman, Uziel and El-Yaniv (2019), Bias-Reduced Uncertainty Estimation for Deep Neural Classifiers.
    """
    scores = Scores.of(labelled := Labelled.of(out, targets))
    require_means(out, "plot_risk_coverage")
    if mark := None if rule is None else mark_of(rule, out):
        mark.require("plot_risk_coverage", "answers")
    risks, least = _risks(scores), _risks(replace(scores, doubt=scores.error))
    figures = f"RMSE {risks[-1]:.3g}" if scores.regression else f"AURC {risks.mean():.3g}"
    shown = torch.linspace(0, len(risks) - 1, min(_POINTS, len(risks)), dtype=torch.float64, device="cpu").round()
    shares, colour = ((shown + 1) / len(risks)).numpy(), free_colour(ax := axes(ax), out.method)
    if not is_listed(ax, _ORACLE):
        ax.plot([], [], color="black", linestyle=":", label=_ORACLE)
    ax.plot(shares, least[shown.long()].numpy(), color=colour, linestyle=":")
    if mark and mark.max_error is not None:
        ax.axhline(mark.max_error, color=colour, linestyle="-.", linewidth=1.2, label=f"max_error {mark.max_error:g}")
    ax.plot(shares, risks[shown.long()].numpy(), color=colour, label=entry(label, figures))
    if mark and rule is not None:
        answered = Scores.of(_only(labelled, rule(out).cpu()))
        share = len(answered.error) / len(risks)
        error = float(_risks(answered)[-1]) if share else 0.0
        named = f"{mark.rule} answers {share:.1%}"
        ax.scatter(share, error, s=50, marker="D", facecolor=colour, edgecolor="black", zorder=3, label=named)
    return finished(ax, "share answered", "RMSE" if scores.regression else "error rate")


def _wilson(share: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """The two p for which (share − p)² = z² p (1 − p) / count."""
    prior = _Z**2 / count
    centre, half = share + prior / 2, (prior * share * (1 - share) + prior**2 / 4).sqrt()
    return (centre - half) / (1 + prior), (centre + half) / (1 + prior)


def _risks(scores: Scores) -> Tensor:
    return scores.risks().sqrt() if scores.regression else scores.risks()


def _only(labelled: Labelled, rows: Tensor) -> Labelled:
    """With the targets of the other rows ignored."""
    kept = rows.repeat_interleave(len(labelled.keep) // len(rows))
    targets = labelled.targets.where(kept[:, None], torch.nan)
    return replace(labelled, targets=targets, keep=labelled.keep & kept, out_of_scope=labelled.out_of_scope & kept)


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
