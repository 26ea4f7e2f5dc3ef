"""How good a result's predictions are, and how well its uncertainty tells unfamiliar rows."""

from typing import Any

import torch
from torch import Tensor

from .._errors import DataError, optional
from .._kernel.output import UncertaintyOutput
from .labelled import Labelled, on_host, require_known, row_scores
from .scores import BINS, Scores


def evaluate(
    out: UncertaintyOutput,
    targets: Any,
    unfamiliar: UncertaintyOutput | None = None,
    *,
    ignore_index: int | None = None,
) -> dict[str, float]:
    """Metrics of a result on held-out data. It needs the extra "eval".

    Args:
        out: a wrapper's result.
        targets: its rows' targets, in any form that `fit` takes. Missing targets and padding are left out.
        unfamiliar: the same wrapper's result on rows that it should not trust.
        ignore_index: a target that is left out. `None` takes the wrapper's.

    Returns:
        For labels: `accuracy`, `nll`, `brier`, `ece`, `ace` and `aurc`. In regression and for counts: `rmse`, `nll`
        and `coverage_95`. For quantiles: `pinball`, and the share of targets under each, such as `below_0.05`.
        With `unfamiliar`, also `auroc_` and `fpr95_` of `total`, of `epistemic`, and of `novelty` if there is one.
    """
    labelled = Labelled.of(out, targets, ignore_index=ignore_index)
    found = metrics(Scores.of(labelled))
    if unfamiliar is not None:
        other = checked_unfamiliar(unfamiliar, out)
        for score in ("total", "epistemic", *["novelty"] * (out.novelty is not None)):
            found |= separation(score, row_scores(labelled.out, score), row_scores(other, score))
    return found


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
    return other


def metrics(scores: Scores) -> dict[str, float]:
    risks, means = scores.risks(), {name: float(values.mean()) for name, values in scores.means.items()}
    if scores.regression:
        return ({"rmse": means.pop("mse") ** 0.5} if "mse" in means else {}) | means
    confidence, accuracy, shares = scores.bins()
    return {
        "accuracy": 1 - float(risks[-1]),
        **means,
        "ece": _calibration_error(scores),
        "ace": float(shares @ (confidence - accuracy).abs()),
        "aurc": float(risks.mean()),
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
