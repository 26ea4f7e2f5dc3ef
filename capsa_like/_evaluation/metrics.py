"""How good a result's predictions are, and how well its uncertainty tells unfamiliar rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import DataError, OptionError, check_flag, check_share, optional
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import likelihood_of
from .._text.generation import Generation, is_text, joined
from .._text.quality import is_binary, prediction_rejection_ratio, quality_of, require_scored, require_varied
from .labelled import Labelled, is_categorical, log_probabilities, on_host, require_known, row_scores
from .scores import BINS, Scores

RISK = 0.05


def evaluate(
    out: UncertaintyOutput | Generation | Sequence[Generation],
    targets: Any,
    unfamiliar: UncertaintyOutput | None = None,
    *,
    risk: float = RISK,
    per_class: bool = False,
    ignore_index: int | None = None,
) -> dict[str, float]:
    """Metrics of a result on held-out data. It needs the extra "eval".

    Each token, pixel, binary label or regression output counts as one prediction.

    | for | metric | meaning |
    |---|---|---|
    | labels | `accuracy`, `nll`, `brier` | of `prediction` |
    | | `ece`, `ace` | the gap between confidence and accuracy, in 15 bins of equal width, and of equal mass |
    | | `ece_worst_class` | the largest such gap among the predictions of one class, less its sampling error |
    | | `aurc` | the error rate of the k most confident predictions, averaged over k |
    | | `augrc` | the same, with errors as a share of all predictions |
    | | `coverage_at_risk` | the largest share that can be answered with an error rate of at most `risk` |
    | regression, counts | `rmse`, `nll` | of `prediction`, with `total` as its variance |
    | | `coverage_95` | the share of targets inside the 95% interval |
    | quantiles | `pinball`, `below_0.05`, ... | the loss, and the share of targets under each quantile |
    | `unfamiliar` | `auroc_total`, ... | how well `total`, `epistemic` or `novelty` tells the two sets apart |
    | | `fpr95_total`, ... | the share of unfamiliar rows under the threshold that passes 95% of familiar ones |
    | generated text | `quality` | the mean of the targets |
    | | `prr`, `prr_nll`, ... | how well `uncertainty`, or a score, orders the answers: 1 at best, and 0 at random |
    | | `auroc` | how well `uncertainty` finds the wrong answers, if each is right or wrong |

    Args:
        out: a wrapper's result, or what `generate` returned.
        targets: its rows' targets, in any form that `fit` takes. Missing targets and padding are left out.
            `OUT_OF_SCOPE` makes any label wrong, and is left out of `nll`, `brier` and the metrics of real targets. For
            generated text, each answer's quality from 0 to 1.
        unfamiliar: the same wrapper's result on rows that it should not trust.
        risk: the error rate at which `coverage_at_risk` is read.
        per_class: whether to add metrics for each class, binary label or regression output, such as `recall_3`.
        ignore_index: a target that is left out. `None` takes the wrapper's.

    Returns:
        The metrics by name.

    Example:
        ```python
        metrics = capsa_like.evaluate(wrapped(x_new), y_new, unfamiliar=wrapped(x_new + 5))
        print(metrics["nll"], metrics["ece"], metrics["auroc_novelty"])
        ```

    References:
        `ece`: Guo, Pleiss, Sun and Weinberger (2017), On Calibration of Modern Neural Networks.

        `augrc`: Traub et al. (2024), Overcoming Common Flaws in the Evaluation of Selective Classification Systems.

        `prr`: Malinin and Gales (2021), Uncertainty Estimation in Autoregressive Structured Prediction.
    """
    if is_text(out):
        if unfamiliar is not None or per_class or ignore_index is not None:
            raise OptionError("unfamiliar, per_class and ignore_index do not apply to generated text. Leave them out.")
        return _of_text(joined(out), targets)
    labelled = Labelled.of(out, targets, ignore_index=ignore_index)
    found = metrics(scores := Scores.of(labelled), check_share("risk", risk))
    if check_flag("per_class", per_class):
        coupled = likelihood_of(labelled.out).couples_outputs
        each = _of_each_output(scores, coupled) if scores.regression else _of_each_class(labelled)
        for number, own in enumerate(each):
            found |= {f"{name}_{number}": value for name, value in own.items()}
    if unfamiliar is not None:
        other = checked_unfamiliar(unfamiliar, labelled.out)
        for score in ("total", "epistemic", *["novelty"] * (labelled.out.novelty is not None)):
            found |= separation(score, row_scores(labelled.out, score), row_scores(other, score))
    return found


def _of_text(gen: Generation, given: Any) -> dict[str, float]:
    judged = ~(quality := quality_of(given, len(gen))).isnan()
    require_varied(quality := quality[judged], "no order of them is better than another")
    named = {"prr": gen.uncertainty} | {f"prr_{name}": own for name, own in gen.scores.items()}
    doubts = {name: require_scored(own.to("cpu", torch.float64))[judged] for name, own in named.items()}
    found = {"quality": float(quality.mean())}
    if is_binary(quality):
        found["auroc"] = auroc(doubts["prr"][quality == 1], doubts["prr"][quality == 0])
    return found | {name: prediction_rejection_ratio(own, quality) for name, own in doubts.items()}


def separation(score: str, familiar: Tensor, unfamiliar: Tensor) -> dict[str, float]:
    """FPR95 is the share of unfamiliar rows that pass the threshold which 95% of familiar ones pass."""
    threshold = familiar.kthvalue(-(-19 * len(familiar) // 20)).values
    missed = float((unfamiliar <= threshold).double().mean())
    return {f"auroc_{score}": auroc(familiar, unfamiliar), f"fpr95_{score}": missed}


def checked_unfamiliar(unfamiliar: Any, out: UncertaintyOutput) -> UncertaintyOutput:
    other = on_host(unfamiliar, "unfamiliar")
    require_known(other, "unfamiliar")
    if other.task != out.task:
        raise DataError(f"unfamiliar has task={other.task!r}, but out has task={out.task!r}. Use one wrapper for both.")
    if other.measure != out.measure or (other.method and out.method and other.method != out.method):
        raise DataError(
            f"unfamiliar is of {other.method or 'draws'} under measure={other.measure!r}, but out is of "
            f"{out.method or 'draws'} under {out.measure!r}. Use one wrapper and one measure for both."
        )
    return other


def metrics(scores: Scores, risk: float = RISK) -> dict[str, float]:
    risks, means = scores.risks(), {name: float(values.mean()) for name, values in scores.means.items()}
    if scores.regression:
        return ({"rmse": means.pop("mse") ** 0.5} if "mse" in means else {}) | means
    confidence, accuracy, shares = scores.bins()
    return {
        "accuracy": 1 - float(risks[-1]),
        **means,
        "ece": _calibration_error(scores),
        "ace": float(shares @ (confidence - accuracy).abs()),
        "ece_worst_class": scores.worst_class_gap(),
        "aurc": float(risks.mean()),
        "augrc": float((risks * torch.ones_like(risks).cumsum(0)).mean() - risks[-1] / 2) / len(risks),
        "coverage_at_risk": scores.coverage_at(risk),
    }


def _of_each_output(scores: Scores, coupled: bool) -> Iterator[dict[str, float]]:
    """Of outputs that describe one target together, only the first score is each one's own."""
    named = list(scores.means.items())[: 1 if coupled else None]
    assert scores.output is not None
    for number in range(int(scores.output.max()) + 1):
        means = {name: float(values[scores.output == number].mean()) for name, values in named}
        yield ({"rmse": means.pop("mse") ** 0.5} if "mse" in means else {}) | means


def _of_each_class(labelled: Labelled) -> Iterator[dict[str, float]]:
    """Each class, or each binary label's 1, against the rest. A metric of no rows is NaN."""
    log_p, y = log_probabilities(labelled.out, labelled.layout), labelled.distributions * labelled.present[..., None]
    used, guesses = labelled.present | labelled.out_of_scope[:, None], log_p.argmax(-1)
    for number in range(labelled.layout.n_outputs):
        label, value = (0, number) if is_categorical(labelled.out) else (number, 1)
        rows = used[:, label]
        own, truth, chosen = log_p[rows, label, value], y[rows, label, value], guesses[rows, label] == value
        yield {
            "support": float(truth.sum()),
            "recall": float(truth[chosen].sum() / truth.sum()),
            "precision": float(truth[chosen].sum() / chosen.sum()),
            "nll": float(-(truth * own)[truth > 0].sum() / truth.sum()),
            "ece": _calibration_error(Scores(False, -own, 1 - truth, {})) if len(own) else math.nan,
        }


def _calibration_error(scores: Scores) -> float:
    confidence = (-scores.doubt).exp().clamp(max=1 - 1e-12)  # torchmetrics would give exactly 1 a bin of its own
    function = optional("torchmetrics.functional.classification", "eval").binary_calibration_error
    return float(function(confidence, 1 - scores.error, BINS, validate_args=False))


def auroc(familiar: Tensor, unfamiliar: Tensor) -> float:
    """From ranks, since torchmetrics squashes scores outside [0, 1] with a sigmoid, which ties the large ones."""
    ranks = torch.cat([familiar, unfamiliar]).unique(return_inverse=True)[1].double()
    is_unfamiliar = torch.cat([torch.zeros_like(familiar), torch.ones_like(unfamiliar)]).long()
    function = optional("torchmetrics.functional.classification", "eval").binary_auroc
    return float(function(ranks / len(ranks), is_unfamiliar))
