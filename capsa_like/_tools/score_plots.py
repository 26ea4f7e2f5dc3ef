"""Plots of a result's scores: calibration, selective prediction, and out-of-distribution (OOD) detection."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core.labelled import Labelled, on_host, require_finite_scores, require_means, row_scores
from .._errors import DataError, OptionError, WrongTypeError, check_integer
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import likelihood_of
from .canvas import (
    OOD_COLOUR,
    TOP_PROBABILITY,
    FittedRule,
    axes_or_new,
    escape_label,
    free_colour,
    label_axes,
    legend_entry,
    legend_labels,
    mark_of,
    score_label,
)
from .metrics import Scores, auroc, check_ood_result, interval_coverage

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_CURVE_POINTS = 2000
_Z_95 = NormalDist().inv_cdf(0.975)
_MAX_NAME_LENGTH = 40
_DIAGONAL_LABEL = "calibrated"
_ORACLE_LABEL = "oracle: errors last"
_DECOMPOSITION_AXES = {"aleatoric": "x", "epistemic": "y", "total": "x + y"}


def plot_reliability(
    out: UncertaintyOutput, targets: Any, *, ax: "Axes | None" = None, label: str = "", rule: FittedRule | None = None
) -> "Axes":
    """Accuracy against confidence, in 15 bins of equal mass. In regression, intervals' coverage against their level.

    A point below the diagonal is overconfident. The legend has `ece` and `ace`, or `coverage_95`, as `evaluate` gives
    them. The bars are 95% Wilson intervals. They take predictions as independent, so on tokens or pixels they are
    too short.

    Args:
        out: a wrapper's result on held-out rows.
        targets: those rows' targets, as in `evaluate`.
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
    labelled = Labelled.of(out, targets)
    scores = Scores.of(labelled)
    require_means(out, "plot_reliability")
    if mark := mark_of(rule, out):
        mark.require_score("plot_reliability", ["the level of an interval" if scores.regression else TOP_PROBABILITY])
    metrics = scores.metrics()
    if scores.regression:
        nominal = scores.error.new_tensor([level / 20 for level in range(1, 20)])
        observed = torch.stack([interval_coverage(labelled, level) for level in nominal.tolist()])
        shares = torch.ones_like(nominal)
        xlabel, ylabel = "level of the interval", "share of targets inside it"
        figures = f"{observed[-1]:.1%} inside at 95%"
    else:
        nominal, observed, shares = scores.equal_mass_bins()
        xlabel, ylabel = "confidence", "accuracy"
        figures = f"ECE {metrics['ece']:.3g}, ACE {metrics['ace']:.3g}"
    lower, upper = _wilson_interval(observed, shares * len(scores.error))

    ax = axes_or_new(ax)
    colour, x = free_colour(ax, out.method), nominal.numpy()
    if _DIAGONAL_LABEL not in legend_labels(ax):
        ax.axline((x[0], x[0]), slope=1, color="0.6", linestyle="--", linewidth=1, label=_DIAGONAL_LABEL)
    if mark:
        mark.draw(ax, "x", colour)
    ax.vlines(x, lower.numpy(), upper.numpy(), color=colour, linewidth=1, alpha=0.6)
    ax.plot(x, observed.numpy(), color=colour, marker="o", markersize=4, label=legend_entry(label, figures))
    return label_axes(ax, xlabel, ylabel)


def _wilson_interval(share: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two p for which (share − p)² = z² p (1 − p) / count."""
    prior = _Z_95**2 / count
    centre, half = share + prior / 2, (prior * share * (1 - share) + prior**2 / 4).sqrt()
    return (centre - half) / (1 + prior), (centre + half) / (1 + prior)


def plot_risk_coverage(
    out: UncertaintyOutput, targets: Any, *, ax: "Axes | None" = None, label: str = "", rule: FittedRule | None = None
) -> "Axes":
    """The error of the answered predictions, as more are answered, by falling confidence or rising variance.

    The legend has the area under the curve, `aurc`, or in regression the `rmse` of all, as `evaluate` gives them. The
    dotted line is the best that any order of the same predictions could do. Each token, pixel or output counts as one.

    Args:
        out: a wrapper's result on held-out rows.
        targets: those rows' targets, as in `evaluate`.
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
    labelled = Labelled.of(out, targets)
    scores = Scores.of(labelled)
    require_means(out, "plot_risk_coverage")
    if mark := mark_of(rule, out):
        mark.require_decision("plot_risk_coverage", "answers")
    risks, oracle = _risk_curve(scores), _risk_curve(replace(scores, uncertainty=scores.error))
    figures = f"RMSE {risks[-1]:.3g}" if scores.regression else f"AURC {risks.mean():.3g}"
    n_points = min(_MAX_CURVE_POINTS, len(risks))
    points = torch.linspace(0, len(risks) - 1, n_points, dtype=torch.float64, device="cpu").round().long()
    coverage = (points.numpy() + 1) / len(risks)

    ax = axes_or_new(ax)
    colour = free_colour(ax, out.method)
    if _ORACLE_LABEL not in legend_labels(ax):
        ax.plot([], [], color="black", linestyle=":", label=_ORACLE_LABEL)
    ax.plot(coverage, oracle[points].numpy(), color=colour, linestyle=":")
    if mark and mark.max_error is not None:
        ax.axhline(mark.max_error, color=colour, linestyle="-.", linewidth=1.2, label=f"max_error {mark.max_error:g}")
    ax.plot(coverage, risks[points].numpy(), color=colour, label=legend_entry(label, figures))
    if mark and rule is not None:
        answered = Scores.of(_ignore_other_rows(labelled, rule(out).cpu()))
        share = len(answered.error) / len(risks)
        risk = float(_risk_curve(answered)[-1]) if share else 0.0
        text = f"{mark.rule} answers {share:.1%}"
        ax.scatter(share, risk, s=50, marker="D", facecolor=colour, edgecolor="black", zorder=3, label=text)
    return label_axes(ax, "share answered", "RMSE" if scores.regression else "error rate")


def _risk_curve(scores: Scores) -> Tensor:
    """Return the error rate, or in regression the RMSE, of the k most certain predictions for each k."""
    return scores.risks().sqrt() if scores.regression else scores.risks()


def _ignore_other_rows(labelled: Labelled, rows: Tensor) -> Labelled:
    """Drop the targets of all rows but those where the mask `rows` is true."""
    positions = rows.repeat_interleave(len(labelled.targets) // len(rows))
    return replace(
        labelled,
        targets=labelled.targets.where(positions[:, None], torch.nan),
        has_target=labelled.has_target & positions,
        out_of_scope=labelled.out_of_scope & positions,
    )


def plot_histograms(
    out: UncertaintyOutput,
    unfamiliar: UncertaintyOutput | None = None,
    *,
    score: str | None = None,
    ax: "Axes | None" = None,
    rule: FittedRule | None = None,
) -> "Axes":
    """A score of in-distribution and of out-of-distribution (OOD) rows, on a log scale.

    The legend has its AUROC, as `evaluate` gives it. A row's score is the mean over its tokens, pixels or outputs. The
    lowest hundredth of the scores falls in the first bin.

    Args:
        out: a wrapper's result on in-distribution rows.
        unfamiliar: the same wrapper's result on out-of-distribution rows. `None` draws `out` alone.
        score: a field such as "total" or "novelty", or a component. `None` takes the rule's, or else "epistemic",
            or "novelty" for embeddings.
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
    default = "novelty" if likelihood_of(on_host(out)).is_embedding else "epistemic"
    mark = mark_of(rule, out)
    if score is None:
        score = mark.score if mark and mark.score and mark.score != TOP_PROBABILITY else default
    results = _check_results(out, unfamiliar, score)
    if mark:
        mark.require_score("plot_histograms", [score])
    scores = [row_scores(result, score) for result in results]
    pooled = torch.cat(scores)
    positive = pooled[pooled > 0]
    # The lowest hundredth can span hundreds of decades, so it is drawn in the first bin.
    floor = positive.kthvalue(1 + len(positive) // 100).values if len(positive) else pooled.new_tensor(1e-12)
    log_start, log_stop = floor.log10() - 0.01, pooled.max().maximum(floor).log10() + 0.01
    edges = torch.logspace(log_start, log_stop, 41, dtype=torch.float64, device="cpu").tolist()

    ax = axes_or_new(ax)
    for values, style in zip(scores, _group_styles(ax, out, scores, "AUROC"), strict=True):
        weights = torch.full_like(values, 1 / len(values)).numpy()
        ax.hist(values.maximum(floor).numpy(), edges, weights=weights, alpha=0.55, **style)
    ax.set_xscale("log")
    if mark:
        mark.draw(ax, "x", "black", axis_start=edges[0])
    ax.tick_params("x", which="minor", labelbottom=bool(log_stop - log_start < 1), labelrotation=45)
    return label_axes(ax, score_label(out, score), "share of rows")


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
        out: a wrapper's result on in-distribution rows.
        unfamiliar: the same wrapper's result on out-of-distribution rows.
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
    results = _check_results(out, unfamiliar, "total")
    if mark := mark_of(rule, out):
        mark.require_score("plot_decomposition", _DECOMPOSITION_AXES)
    aleatoric = [row_scores(result, "aleatoric") for result in results]
    epistemic = [row_scores(result, "epistemic") for result in results]
    ax = axes_or_new(ax)
    for x, y, style in zip(aleatoric, epistemic, _group_styles(ax, out, epistemic, "AUROC of epistemic"), strict=True):
        ax.scatter(x.numpy(), y.numpy(), s=10, alpha=0.5, linewidths=0, **style)
    if mark and mark.score:
        mark.draw(ax, _DECOMPOSITION_AXES[mark.score], "black")
    return label_axes(ax, score_label(out, "aleatoric"), score_label(out, "epistemic"))


def plot_explanation(
    explanation: Mapping[str, Tensor], row: int | None = None, *, top: int = 10, ax: "Axes | None" = None
) -> "Axes":
    """The most unusual signals of one row, or on average over the rows, as bars.

    A bar is red past the dashed line, which one in-distribution value in 100 reaches. NaN values are left out.

    Args:
        explanation: what [`explain`][capsa_like.explain] returned.
        row: the position of a row. `None` takes the mean of all, as for a batch in which a column has shifted.
        top: the most signals to draw.
        ax: the axes to draw on. `None` makes new ones.

    Returns:
        The axes.

    Example:
        ```python
        corrupted = x_new[:50].clone()
        corrupted[:, 2] += 6
        capsa_like.plot_explanation(capsa_like.explain(wrapped, corrupted), row=0)
        ```
    """
    if not isinstance(explanation, Mapping) or not all(isinstance(v, Tensor) for v in explanation.values()):
        raise WrongTypeError("explanation must be the dict of tensors that explain returns.")
    shapes = {tuple(values.shape) for values in explanation.values()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1 or not shape[0]:
        raise DataError("explanation needs signals that each have one value for each of the same rows.")
    if row is not None and not -shape[0] <= check_integer("row", row) < shape[0]:
        raise OptionError(f"row is {row}, but the explanation has {shape[0]} rows.")
    check_integer("top", top, minimum=1)
    rows = slice(None) if row is None else [row]
    means = {str(name): float(values[rows].double().nanmean()) for name, values in explanation.items()}
    names = sorted((name for name in means if not math.isnan(means[name])), key=lambda name: -means[name])[:top]
    labels = [name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…" for name in names]

    ax, rare = axes_or_new(ax), math.log(100)
    colours = [OOD_COLOUR if means[name] > rare else "0.6" for name in names]
    ax.barh(range(len(names)), [means[name] for name in names], color=colours)
    ax.set_yticks(range(len(names)), list(map(escape_label, labels)))
    ax.yaxis.set_inverted(True)
    ax.axvline(rare, color="black", linestyle="--", linewidth=1, label="1 in 100")
    subject = f"mean of {shape[0]:,} rows" if row is None else f"row {row}"
    return label_axes(ax, f"−log tail chance, {subject}", "")


def _check_results(out: UncertaintyOutput, unfamiliar: UncertaintyOutput | None, score: str) -> list[UncertaintyOutput]:
    """Return the in-distribution result and any OOD one on the CPU, if this score is finite in all their rows."""
    result = on_host(out)
    require_finite_scores(result, "out", score)
    return [result] if unfamiliar is None else [result, check_ood_result(unfamiliar, out, score)]


def _group_styles(ax: "Axes", out: UncertaintyOutput, scores: list[Tensor], auroc_name: str) -> list[dict[str, Any]]:
    """Choose the colour and the label of the in-distribution rows, and of the OOD rows if `scores` has any."""
    colour = free_colour(ax, out.method)
    if len(scores) == 1:
        return [{"color": colour}]
    ood_label = f"out-of-distribution: {auroc_name} {auroc(*scores):.3f}"
    return [{"color": colour, "label": "in-distribution"}, {"color": OOD_COLOUR, "label": ood_label}]
