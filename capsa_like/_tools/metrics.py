"""`evaluate`: metrics of accuracy, calibration, selective prediction and out-of-distribution (OOD) detection.

`Scores` holds a few numbers for each prediction, from which every metric and curve follows. None of them depends on the
order of the rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

from .._core.labelled import Labelled, is_categorical, log_probabilities, on_host, require_finite_scores, row_scores
from .._core.structured import StructuredResult
from .._errors import DataError, OptionError, check_flag, check_fraction, import_extra
from .._kernel.distributions import UNKNOWN_SHAPE, Distribution, ShapedNormal
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import likelihood_of
from .._text.generation import (
    Generation,
    is_binary,
    is_generation,
    join_generations,
    quality_of,
    require_no_nan,
    require_varied,
)

_CALIBRATION_BINS = 15
_MAX_OUTPUTS = 2048  # of a regression, whose metrics are listed one by one
_DEFAULT_RISK = 0.05
_SCORED_COVERAGE = 0.9


def evaluate(
    out: UncertaintyOutput | StructuredResult | Generation | Sequence[Generation],
    targets: Any,
    unfamiliar: UncertaintyOutput | StructuredResult | None = None,
    *,
    risk: float = _DEFAULT_RISK,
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
    | regression, counts | `rmse` | of `prediction` |
    | | `nll`, `crps` | of the distribution that `out.cdf` gives. CRPS is in the target's units |
    | | `coverage_95` | the share of targets inside its central 95% interval |
    | | `interval_score` | the width of its central 90% interval, plus 20 times the distance to a target outside |
    | quantiles | `pinball`, `below_0.05`, ... | the loss, and the share of targets under each quantile |
    | `Detections` | `ece`, `brier`, `nll` | of `prediction`, over all boxes |
    | | `confidence`, `precision`, `recall` | of the boxes above 0.5 |
    | | `max_recall` | the share of objects that any box matches |
    | `unfamiliar` | `auroc_total`, ... | how well `total`, `epistemic` or `novelty` tells the two sets apart |
    | | `fpr95_total`, ... | the share of OOD rows under the threshold that passes 95% of in-distribution ones |
    | generated text | `quality` | the mean of the targets |
    | | `prr`, `prr_nll`, ... | how well `uncertainty`, or a score, orders the answers: 1 at best, and 0 at random |
    | | `auroc` | how well `uncertainty` finds the wrong answers, if each is right or wrong |

    Args:
        out: a wrapper's result, or what `generate` returned.
        targets: its rows' targets, in any form that `fit` takes. Missing targets and padding are left out.
            `OUT_OF_SCOPE` makes any label wrong, and is left out of `nll`, `brier` and the metrics of real targets. For
            generated text, each answer's quality from 0 to 1.
        unfamiliar: the same wrapper's result on out-of-distribution (OOD) rows.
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

        `crps`, `interval_score`: Gneiting and Raftery (2007), Strictly Proper Scoring Rules, Prediction, and
        Estimation.

        `prr`: Malinin and Gales (2021), Uncertainty Estimation in Autoregressive Structured Prediction.
    """
    if is_generation(out):
        if unfamiliar is not None or per_class or ignore_index is not None:
            raise OptionError("unfamiliar, per_class and ignore_index do not apply to generated text. Leave them out.")
        return _text_metrics(join_generations(out), targets)
    if isinstance(out, StructuredResult):
        if per_class or ignore_index is not None:
            raise OptionError(f"per_class and ignore_index do not apply to {type(out).__name__}. Leave them out.")
        if unfamiliar is None:
            return out._metrics(targets)
        ood = check_ood_result(getattr(unfamiliar, "_by_row", unfamiliar), out._by_row, "novelty")
        return out._metrics(targets) | ood_metrics("novelty", on_host(out._by_row).novelty, ood.novelty)
    labelled = Labelled.of(out, targets, ignore_index=ignore_index)
    scores = Scores.of(labelled)
    metrics = scores.metrics(check_fraction("risk", risk))
    if check_flag("per_class", per_class):
        tables = _per_output_metrics(labelled, scores) if scores.regression else _per_class_metrics(labelled)
        for number, table in enumerate(tables):
            metrics |= {f"{name}_{number}": value for name, value in table.items()}
    if unfamiliar is not None:
        ood = check_ood_result(unfamiliar, labelled.out)
        for score in ("total", "epistemic") if labelled.out.novelty is None else ("total", "epistemic", "novelty"):
            metrics |= ood_metrics(score, row_scores(labelled.out, score), row_scores(ood, score))
    return metrics


@dataclass(frozen=True)
class Scores:
    """The uncertainty and the error of N predictions: a class label, a binary label or a regression output each."""

    regression: bool
    uncertainty: Tensor  # (N,): −log of the top probability, or the variance
    error: Tensor  # (N,): 1 for a wrong label, or the likelihood's error of a real target
    losses: dict[str, Tensor]  # the values whose means are metrics, such as "nll". They leave out what is out of scope
    group: Tensor  # (N,): the regression output, the predicted class, or 2 × binary label + its predicted value

    @classmethod
    def of(cls, labelled: Labelled) -> Self:
        out, present = labelled.out, labelled.present
        if labelled.is_regression:
            likelihood, flat = likelihood_of(out), labelled.layout.flatten_output(out)
            errors = likelihood.errors(flat.prediction, labelled.targets)
            losses = {"mse": errors} if likelihood.predicts_the_mean else {}
            if (distribution := _known_distribution(out)) is None:
                losses |= likelihood.scores(flat, labelled.targets)
            else:  # it may differ between outputs, so it needs the model's own shape
                scores = _distribution_scores(distribution, labelled.layout.restore(labelled.targets))
                losses |= {name: labelled.layout.flatten(values) for name, values in scores.items()}
            losses = {name: values[present] for name, values in losses.items()}
            return cls(True, flat.total[present], errors[present], losses, present.nonzero()[:, 1])
        positions = labelled.has_target | labelled.out_of_scope
        log_p, y = log_probabilities(out, labelled.layout)[positions], labelled.distributions[positions]
        present = present[positions]
        scored = present | labelled.out_of_scope[positions, None]
        top_log_p, predicted = log_p.max(-1)
        nll = -torch.where(y > 0, y * log_p, 0).sum(-1)
        brier = (log_p.exp() - y).square().sum(-1) / (1 if is_categorical(out) else 2)
        error = 1 - y.gather(-1, predicted[..., None])[..., 0] * present
        group = predicted + 2 * torch.arange(predicted.shape[1], device=predicted.device)
        losses = {"nll": nll[present], "brier": brier[present]}
        return cls(False, -top_log_p[scored], error[scored], losses, group[scored])

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> Self:
        return cls(
            parts[0].regression,
            torch.cat([part.uncertainty for part in parts]),
            torch.cat([part.error for part in parts]),
            {name: torch.cat([part.losses[name] for part in parts]) for name in parts[0].losses},
            torch.cat([part.group for part in parts]),
        )

    def with_fitted_noise(self) -> "Scores":
        """Give each output the constant variance that fits these targets best, for a model that predicts none."""
        noise = (self.group.bincount(self.error) / self.group.bincount())[self.group]
        scores = _distribution_scores(ShapedNormal.of(torch.zeros_like(noise), noise, ""), self.error.sqrt())
        return replace(self, uncertainty=noise, losses=self.losses | scores)

    def metrics(self, max_risk: float = _DEFAULT_RISK) -> dict[str, float]:
        """Compute the metrics of `evaluate` that need only the targets."""
        risks, means = self.risks(), _mean_losses(self.losses)  # `risks` raises if there are no predictions
        if self.regression:
            return means
        confidence, accuracy, shares = self.equal_mass_bins()
        return {
            "accuracy": 1 - float(risks[-1]),
            **means,
            "ece": expected_calibration_error((-self.uncertainty).exp(), 1 - self.error),
            "ace": float(shares @ (confidence - accuracy).abs()),
            "ece_worst_class": self._worst_class_gap(),
            "aurc": float(risks.mean()),
            "augrc": float((risks * torch.ones_like(risks).cumsum(0)).mean() - risks[-1] / 2) / len(risks),
            "coverage_at_risk": self._coverage_at_risk(max_risk),
        }

    def risks(self) -> Tensor:
        """Return the risk-coverage curve: the mean error of the k most certain predictions, for k from 1 to N."""
        errors = self._sorted()[1]
        return errors.cumsum(0) / torch.ones_like(errors).cumsum(0)

    def equal_mass_bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each bin's mean confidence, accuracy and share of the predictions, by rising confidence."""
        uncertainty, errors = self._sorted()
        n_bins = min(_CALIBRATION_BINS, len(errors))
        bins = torch.stack([(-uncertainty).exp(), 1 - errors]).flip(1).tensor_split(n_bins, 1)
        confidence, accuracy = torch.stack([part.mean(1) for part in bins], 1)
        return confidence, accuracy, errors.new_tensor([part.shape[1] / len(errors) for part in bins])

    def _sorted(self) -> tuple[Tensor, Tensor]:
        """Return the uncertainties in rising order, and their errors. Tied predictions share their mean error."""
        if not len(self.error):
            raise DataError("Every target is -100, NaN or padding, which means that it is ignored.")
        levels, tie, counts = self.uncertainty.unique(return_inverse=True, return_counts=True)
        errors = tie.bincount(self.error) / counts
        return levels.repeat_interleave(counts), errors.repeat_interleave(counts)

    def _coverage_at_risk(self, max_risk: float) -> float:
        """Find the largest share that a threshold on the uncertainty accepts with a mean error within `max_risk`."""
        uncertainty = self._sorted()[0]
        can_cut = torch.cat([uncertainty[1:] > uncertainty[:-1], uncertainty.new_ones(1, dtype=torch.bool)])
        cuts = (can_cut & (self.risks() <= max_risk + 1e-12)).nonzero()
        return (int(cuts.max()) + 1) / len(uncertainty) if len(cuts) else 0.0

    def _worst_class_gap(self) -> float:
        """Find the largest |mean confidence − precision| among the predictions of one class, beyond sampling error.

        That error is Hoeffding's bound over all K predicted classes at 5%, √(log(2K / 0.05) / 2n) for n predictions.
        """
        _, group, counts = self.group.unique(return_inverse=True, return_counts=True)
        gaps = group.bincount((-self.uncertainty).exp() - (1 - self.error)).abs() / counts
        sampling_error = (math.log(2 * len(counts) / 0.05) / (2 * counts)).sqrt()
        return float((gaps - sampling_error).max().clamp(min=0))


def interval_coverage(labelled: Labelled, level: float) -> Tensor:
    """Return the share of real targets inside the central interval at this level, as in `coverage_95`."""
    out, targets = labelled.out, labelled.layout.restore(labelled.targets)
    distribution = _known_distribution(out) or ShapedNormal.of(out.prediction, out.total, "")
    lower, upper = _central_interval(distribution, level, targets)
    return ((lower <= targets) & (targets <= upper)).sum().double() / labelled.present.sum()


def _known_distribution(out: UncertaintyOutput) -> Distribution | None:
    """Return the targets' distribution, or `None` where `quantile` would refuse."""
    likelihood = likelihood_of(out)
    return likelihood.distribution(out) if likelihood.has_distribution and out.residual_shape != UNKNOWN_SHAPE else None


def _central_interval(distribution: Distribution, level: float, like: Tensor) -> tuple[Tensor, Tensor]:
    z = like.new_tensor(NormalDist().inv_cdf((1 + level) / 2))
    return distribution.quantile(-z), distribution.quantile(z)


def _distribution_scores(distribution: Distribution, y: Tensor) -> dict[str, Tensor]:
    """Return the values whose means are the metrics of a distribution."""
    lower, upper = _central_interval(distribution, 0.95, y)
    inside = (lower <= y) & (y <= upper)
    lower, upper = _central_interval(distribution, _SCORED_COVERAGE, y)
    return {
        "nll": distribution.nll(y),
        "coverage_95": inside.to(y.dtype),
        "crps": distribution.crps(y),
        "interval_score": upper - lower + 2 / (1 - _SCORED_COVERAGE) * (y - y.clamp(lower, upper)).abs(),
    }


def _mean_losses(losses: dict[str, Tensor]) -> dict[str, float]:
    """Average each loss, and report "mse" as its root, "rmse"."""
    means = {name: float(values.mean()) for name, values in losses.items()}
    if "mse" in means:
        return {"rmse": means.pop("mse") ** 0.5} | means
    return means


def _per_output_metrics(labelled: Labelled, scores: Scores) -> Iterator[dict[str, float]]:
    """Yield each regression output's metrics. Coupled outputs, such as quantiles, share all but the first loss."""
    names = list(scores.losses)[:1] if likelihood_of(labelled.out).couples_outputs else list(scores.losses)
    outputs, n_outputs = scores.group, labelled.layout.n_outputs
    if labelled.layout.axis is None:  # then each of a row's values is an output
        n_outputs = len(labelled.targets) // len(labelled.out)
        outputs = labelled.present.nonzero()[:, 0] % n_outputs
        if n_outputs > _MAX_OUTPUTS:
            raise OptionError(f"per_class takes up to {_MAX_OUTPUTS:,} values a row, but out has {n_outputs:,}.")
    for output in range(n_outputs):
        yield _mean_losses({name: scores.losses[name][outputs == output] for name in names})


def _per_class_metrics(labelled: Labelled) -> Iterator[dict[str, float]]:
    """Yield the one-against-the-rest metrics of each class, or of each binary label's 1. A metric of no rows is NaN."""
    log_p, y = log_probabilities(labelled.out, labelled.layout), labelled.distributions * labelled.present[..., None]
    scored, predicted = labelled.present | labelled.out_of_scope[:, None], log_p.argmax(-1)
    for number in range(labelled.layout.n_outputs):
        label, value = (0, number) if is_categorical(labelled.out) else (number, 1)
        rows = scored[:, label]
        class_log_p, truth, positive = log_p[rows, label, value], y[rows, label, value], predicted[rows, label] == value
        yield {
            "support": float(truth.sum()),
            "recall": float(truth[positive].sum() / truth.sum()),
            "precision": float(truth[positive].sum() / positive.sum()),
            "nll": float(-(truth * class_log_p)[truth > 0].sum() / truth.sum()),
            "ece": expected_calibration_error(class_log_p.exp(), truth) if len(truth) else math.nan,
        }


def expected_calibration_error(confidence: Tensor, correct: Tensor) -> float:
    confidence = confidence.clamp(max=1 - 1e-12)  # torchmetrics would give exactly 1 a bin of its own
    torchmetrics = import_extra("torchmetrics.functional.classification", "eval")
    return float(torchmetrics.binary_calibration_error(confidence, correct, _CALIBRATION_BINS, validate_args=False))


def _text_metrics(gen: Generation, targets: Any) -> dict[str, float]:
    """Measure how well `uncertainty` and each other score rank the answers by their quality."""
    quality = quality_of(targets, len(gen))
    graded = ~quality.isnan()
    quality = quality[graded]
    require_varied(quality, "no order of them is better than another")
    scores = {"prr": gen.uncertainty} | {f"prr_{name}": values for name, values in gen.scores.items()}
    scores = {name: require_no_nan(values.to("cpu", torch.float64))[graded] for name, values in scores.items()}
    metrics = {"quality": float(quality.mean())}
    if is_binary(quality):
        metrics["auroc"] = auroc(scores["prr"][quality == 1], scores["prr"][quality == 0])
    return metrics | {name: prediction_rejection_ratio(values, quality) for name, values in scores.items()}


def prediction_rejection_ratio(uncertainty: Tensor, quality: Tensor) -> float:
    """Return the PRR: 1 for the best order of rejection and 0 for a random one (Malinin and Gales, 2021).

    Its area is the mean quality of the accepted answers, averaged over rejecting none up to half of them.
    """

    def gain(score: Tensor) -> Tensor:
        _, tie, counts = score.unique(return_inverse=True, return_counts=True)
        ranked = (tie.bincount(quality) / counts).repeat_interleave(counts)  # tied answers share their mean
        accepted = ranked.cumsum(0) / torch.ones_like(ranked).cumsum(0)
        return accepted[-max(2, len(accepted) // 2) :].mean() - quality.mean()

    return float(gain(uncertainty) / gain(-quality))


def ood_metrics(score: str, in_distribution: Tensor, ood: Tensor) -> dict[str, float]:
    """Compute a score's AUROC, and its FPR95: the share of OOD rows under the 95th percentile of the other rows."""
    threshold = in_distribution.kthvalue(math.ceil(19 * len(in_distribution) / 20)).values
    missed = float((ood <= threshold).double().mean())
    return {f"auroc_{score}": auroc(in_distribution, ood), f"fpr95_{score}": missed}


def auroc(negatives: Tensor, positives: Tensor) -> float:
    """Compute the AUROC from ranks, as torchmetrics puts scores outside [0, 1] through a sigmoid, which makes ties."""
    ranks = torch.cat([negatives, positives]).unique(return_inverse=True)[1].double()
    is_positive = torch.cat([torch.zeros_like(negatives), torch.ones_like(positives)]).long()
    torchmetrics = import_extra("torchmetrics.functional.classification", "eval")
    return float(torchmetrics.binary_auroc(ranks / len(ranks), is_positive))


def check_ood_result(unfamiliar: Any, out: UncertaintyOutput, score: str = "total") -> UncertaintyOutput:
    """Check that the argument `unfamiliar` is comparable with `out`, and return it on the CPU."""
    ood = on_host(unfamiliar, "unfamiliar")
    require_finite_scores(ood, "unfamiliar", score)
    if ood.task != out.task:
        raise DataError(f"unfamiliar has task={ood.task!r}, but out has task={out.task!r}. Use one wrapper for both.")
    if ood.measure != out.measure or (ood.method and out.method and ood.method != out.method):
        raise DataError(
            f"unfamiliar is of {ood.method or 'draws'} under measure={ood.measure!r}, but out is of "
            f"{out.method or 'draws'} under {out.measure!r}. Use one wrapper and one measure for both."
        )
    return ood
