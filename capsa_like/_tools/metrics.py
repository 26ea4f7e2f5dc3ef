"""How good a result's predictions are, and how well its uncertainty tells unfamiliar rows.

A few numbers for each prediction, from which every metric and curve follows. None depends on the rows' order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

from .._core.labelled import Labelled, is_categorical, log_probabilities, on_host, require_known, row_scores
from .._errors import DataError, OptionError, check_flag, check_share, optional
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import gaussian_scores, likelihood_of
from .._text.generation import (
    Generation,
    is_binary,
    is_text,
    joined,
    prediction_rejection_ratio,
    quality_of,
    require_scored,
    require_varied,
)

BINS = 15


@dataclass(frozen=True)
class Scores:
    """Each field is (N,), over the labelled positions, and over their outputs outside classification."""

    regression: bool
    doubt: Tensor
    """What ranks the predictions: −log of the top probability, or the variance."""
    error: Tensor
    """1 for a wrong label, or the likelihood's error of a real target."""
    means: dict[str, Tensor]
    """The values whose means are metrics. They leave out what is out of scope."""
    output: Tensor | None = None
    """For real targets, the output that each is of. For labels, the predicted class, or 2 × label + its value."""

    @classmethod
    def of(cls, labelled: Labelled) -> Self:
        keep, present = labelled.keep, labelled.present
        if labelled.regression:
            likelihood, flat = likelihood_of(labelled.out), labelled.layout.flatten_output(labelled.out)
            errors, means = (
                likelihood.errors(flat.prediction, labelled.targets),
                likelihood.scores(flat, labelled.targets),
            )
            means = ({"mse": errors} if likelihood.predicts_the_mean else {}) | means
            kept = {name: values[present] for name, values in means.items()}
            return cls(True, labelled.variances[present], errors[present], kept, present.nonzero()[:, 1])
        judged = keep | labelled.out_of_scope
        log_p, y = log_probabilities(labelled.out, labelled.layout)[judged], labelled.distributions[judged]
        (top, guess), used = log_p.max(-1), present[judged]
        answered = used | labelled.out_of_scope[judged, None]
        nll = -torch.where(y > 0, y * log_p, 0).sum(-1)
        brier = (log_p.exp() - y).square().sum(-1) / (1 if is_categorical(labelled.out) else 2)
        wrong = 1 - y.gather(-1, guess[..., None])[..., 0] * used
        predicted = guess + 2 * torch.arange(guess.shape[1], device=guess.device)
        return cls(
            False, -top[answered], wrong[answered], {"nll": nll[used], "brier": brier[used]}, predicted[answered]
        )

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> Self:
        def joined(name: str) -> Tensor:
            return torch.cat([getattr(part, name) for part in parts])

        means = {name: torch.cat([part.means[name] for part in parts]) for name in parts[0].means}
        output = None if parts[0].output is None else joined("output")
        return cls(parts[0].regression, joined("doubt"), joined("error"), means, output)

    def under_best_noise(self) -> "Scores":
        """For a model that states no variance: each output gets the constant that suits these targets best."""
        assert self.output is not None
        noise = (self.output.bincount(self.error) / self.output.bincount())[self.output]
        return replace(self, doubt=noise, means=self.means | gaussian_scores(self.error, noise))

    def ranked(self) -> tuple[Tensor, Tensor]:
        """The doubts in rising order, and their errors. Tied predictions share their mean error."""
        if not len(self.doubt):
            raise DataError("Every target is -100, NaN or padding, which means that it is ignored.")
        doubts, group, counts = self.doubt.unique(return_inverse=True, return_counts=True)
        errors = torch.zeros_like(doubts).index_add_(0, group, self.error) / counts
        return doubts.repeat_interleave(counts), errors.repeat_interleave(counts)

    def risks(self) -> Tensor:
        """The mean error of the k least doubtful predictions, for k from 1 to N."""
        errors = self.ranked()[1]
        return errors.cumsum(0) / torch.ones_like(errors).cumsum(0)

    def coverage_at(self, risk: float) -> float:
        """The largest share that a threshold on the doubt answers with a mean error of at most `risk`."""
        doubts = self.ranked()[0]
        ends = torch.cat([doubts[1:] > doubts[:-1], doubts.new_ones(1, dtype=torch.bool)])
        safe = (ends & (self.risks() <= risk + 1e-12)).nonzero()
        return (int(safe.max()) + 1) / len(doubts) if len(safe) else 0.0

    def bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean confidence, the accuracy and the share of bins of equal mass, by rising confidence."""
        doubts, errors = self.ranked()
        parts = torch.stack([(-doubts).exp(), 1 - errors]).flip(1).tensor_split(min(BINS, len(doubts)), 1)
        confidence, accuracy = torch.stack([part.mean(1) for part in parts], 1)
        return confidence, accuracy, doubts.new_tensor([part.shape[1] / len(doubts) for part in parts])

    def worst_class_gap(self) -> float:
        """The largest |mean confidence − precision| among the predictions of one class, beyond sampling error.

        That error is Hoeffding's bound over all K predicted classes at 5%, √(log(2K / 0.05) / 2n) for n predictions.
        """
        assert self.output is not None
        _, group, counts = self.output.unique(return_inverse=True, return_counts=True)
        gaps = group.bincount((-self.doubt).exp() - (1 - self.error)).abs() / counts
        chance = (math.log(2 * len(counts) / 0.05) / (2 * counts)).sqrt()
        return float((gaps - chance).max().clamp(min=0))

    def coverage(self, level: float) -> float:
        """The share of targets inside the central Gaussian interval of that level."""
        return float((self.error <= NormalDist().inv_cdf((1 + level) / 2) ** 2 * self.doubt).double().mean())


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
