"""Rules that put a threshold on one score for each row: selective prediction, and out-of-distribution (OOD) flags.

With a score s and a threshold t from n calibration rows:

- `AbstentionRule(max_error=ε, confidence=1 − δ)` answers where s < t, and P(P(wrong | s < t) ≤ ε) ≥ 1 − δ.
- `AbstentionRule(answer_share=1 − α)` answers where s ≤ t, and P(sₙ₊₁ ≤ t) ≥ 1 − α.
- `NoveltyRule(false_alarms=α)` flags where s > t, and P(sₙ₊₁ > t) ≤ α for an in-distribution row.

A score within a threshold's `margin` is tied with it. A view's `optimism` is the ratio of the errors on new rows to
those on its own, which is 1 unless the wrapper was fitted on them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.labelled import Labelled, flatten_rows, has_real_targets, log_probabilities, require_means
from .._errors import DataError, OptionError, check_each_positive, check_fraction, warn
from .._text.confidence import Confidence
from .._text.generation import is_binary, quality_of
from .._tools.canvas import TOP_PROBABILITY, Mark
from .result_view import UNCERTAINTY, ResultView, Score, TextView, check_score, require_finite
from .rule import GroupFit, Rule, RuleState
from .thresholds import (
    Threshold,
    complement,
    conformal_threshold,
    effective_size,
    min_rows_conformal,
    min_rows_selective,
    selective_threshold,
    weighted_mean,
)

_OOD_SLOPE, _OOD_INTERCEPT = 0.75, -3.7  # of the log odds that a row is out of scope, against its novelty


class AbstentionRule(Rule):
    """Selective prediction: which rows to answer, and on which to abstain.

    With a chance of `confidence`, the answered rows err at most `max_error` of the time. That chance is over the
    held-out calibration rows, which must be drawn independently from the distribution of later ones, and be unseen by
    the model. A row with several outputs is an error if any of them is. `max_error=0.05` needs at least 59 rows.

    Args:
        max_error: the share of answered rows that may be wrong.
        confidence: the chance that the guarantee holds.
        answer_share: in place of `max_error`, the share of rows to answer, at least and on average.
        tolerance: in regression, the largest miss that is not an error, or one for each output.
        score: what ranks the rows, lowest first: the name of a field or a component, or a function of the result.
            `None` ranks by the top probability or the variance, and by `novelty` if the result has it. Generated text
            is ranked by its `uncertainty`, by one of its `scores`, or by a fitted `Confidence`, highest first.

    Example:
        ```python
        rule = capsa_like.AbstentionRule(max_error=0.1).fit(wrapped(x_new[:500]), y_new[:500])
        print(rule.summary())

        out = wrapped(x_new[500:])
        answers = out.prediction[rule(out)].argmax(1)
        ```

    References:
        Geifman and El-Yaniv (2017), Selective Classification for Deep Neural Networks.

        Angelopoulos, Bates, Candès, Jordan and Lei (2021), Learn then Test: Calibrating Predictive Algorithms to
        Achieve Risk Control.
    """

    _decision = "answers"
    _takes_text = True

    def __init__(
        self,
        max_error: float | None = None,
        confidence: float = 0.95,
        *,
        answer_share: float | None = None,
        tolerance: float | Sequence[float] | None = None,
        score: Score = None,
    ):
        if (max_error is None) == (answer_share is None):
            raise OptionError("Pass either max_error, the share of answers that may be wrong, or answer_share.")
        self.max_error = None if max_error is None else check_fraction("max_error", max_error)
        self.answer_share = None if answer_share is None else check_fraction("answer_share", answer_share)
        self.confidence, self.score = check_fraction("confidence", confidence), check_score(score)
        self.tolerance = None if tolerance is None else check_each_positive("tolerance", tolerance)

    def fit(
        self,
        out: Any,
        targets: Any = None,
        *,
        weights: Any = None,
        groups: Any = None,
        mask: Any = None,
        ignore_index: int | None = None,
    ) -> Self:
        """Find the threshold, and return the rule. If no threshold is safe, it warns and will answer nothing.

        Args:
            out: a result for held-out rows, or a model's bare logits, or what `generate` returned.
            targets: those rows' targets. `OUT_OF_SCOPE` makes any answer an error. With `answer_share` they may be left
                out. For generated text, whether each answer is correct.
            weights: for each row, how much more common its kind will be later than it is here. Only the ratios matter.
            groups: each row's group, as a name or a number. The guarantee then holds within each group.
            mask: `True` at the real tokens of padded rows, if the result has no `mask`. The call then needs one too.
            ignore_index: a target that is left out. `None` takes the wrapper's.
        """
        if targets is None and self.max_error is not None:
            raise DataError("max_error needs the held-out rows' targets. Call fit(out, targets).")
        view = self._calibration_view(out, targets, mask)
        uses_novelty = self.score is None and view.out.novelty is not None
        wrong, labelled = self._errors(view, targets, ignore_index)
        scores = require_finite(self._scores(view, uses_novelty))

        def fit_group(rows: Tensor, row_weights: Tensor, where: str) -> GroupFit:
            if self.answer_share is not None:
                threshold = _quantile(self, scores[rows], row_weights, complement(self.answer_share), where)
            else:
                assert self.max_error is not None
                rows, row_weights = rows[labelled[rows]], row_weights[labelled[rows]]
                max_error, delta = self.max_error / view.optimism, 1 - self.confidence
                self._require_rows(row_weights, min_rows_selective(max_error, delta), where)
                threshold = selective_threshold(scores[rows], wrong[rows], row_weights, max_error, delta)
                if threshold.value == -math.inf:
                    warn(
                        f"{self!r} will answer nothing{where}: {weighted_mean(wrong[rows], row_weights):.1%} of the "
                        f"{len(rows):,} held-out rows are errors, and no part of them could be shown to be "
                        "safe. Raise max_error, or pass more rows."
                    )
            answered = self._answers(scores[rows], threshold.value, threshold.margin)
            note = f"it answers {weighted_mean(answered, row_weights):.1%} of {len(rows):,}"
            if (answer_weights := row_weights * answered * labelled[rows]).any():
                note += f", and errs on {weighted_mean(wrong[rows], answer_weights):.1%} of those"
            return [threshold], f"{note}."

        self._calibrate(view, groups, weights, fit_group, uses_novelty=uses_novelty)
        return self

    def __call__(self, out: Any, *, groups: Any = None, mask: Any = None) -> Tensor:
        """Decide which rows to answer.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            groups: each row's group, or one for all, if `fit` had groups.
            mask: `True` at the real tokens, if `fit` had a mask.

        Returns:
            One boolean a row, `True` for those to answer. A NaN row is never answered.
        """
        state = self._fitted()
        view = self._view(state.signature, out, mask)
        threshold, margin = state.per_row(groups, len(view))
        return self._answers(self._scores(view, state.uses_novelty), threshold[:, 0], margin[:, 0]).to(view.device)

    def _answers(self, scores: Tensor, threshold: Tensor | float, margin: Tensor | float) -> Tensor:
        """Compare scores with the threshold. Ties fall on the side that keeps the guarantee."""
        return scores < threshold - margin if self.answer_share is None else scores <= threshold + margin

    def _scores(self, view: ResultView, uses_novelty: bool) -> Tensor:
        """Score each row. By default that is −log P(it is in scope, and its least sure prediction is right).

        In regression it is the largest variance, over that output's squared tolerance and over P(in scope).
        """
        if self.score is not None or isinstance(view, TextView):
            return view.row_scores(self.score or UNCERTAINTY)
        out, layout = view.out, view.layout
        scores, regression = out.total, has_real_targets(out)
        if not regression:
            scores = layout.restore_like(-log_probabilities(out, layout).amax(-1), scores)
        elif self.tolerance is not None:
            scores = layout.restore(layout.flatten(scores) / self._tolerances(layout.n_outputs).square())
        scores = flatten_rows(scores.where(view.valid, 0)).amax(1)
        if not uses_novelty:
            return scores
        log_odds = _OOD_SLOPE * view.row_scores("novelty") + _OOD_INTERCEPT
        penalty = F.softplus(log_odds) - math.log1p(math.exp(_OOD_INTERCEPT))  # 0 at a novelty of 0
        return scores * penalty.clamp(max=300).exp() if regression else scores + penalty

    def _errors(self, view: ResultView, targets: Any, ignore_index: int | None) -> tuple[Tensor, Tensor]:
        """Return which rows are wrong, and for which rows that is known."""
        no_rows = torch.zeros(len(view), dtype=torch.bool, device="cpu")
        if isinstance(view, TextView):
            if self.tolerance is not None:
                raise OptionError("tolerance is for regression, but this is generated text. Leave it out.")
            if self.max_error and isinstance(self.score, Confidence) and self.score.has_seen(view.raw):
                raise DataError(
                    "The Confidence was fitted on these answers, so the threshold would be optimistic. Fit the rule on "
                    "separate calibration data."
                )
        if targets is None:
            return no_rows, no_rows
        if isinstance(view, TextView):
            if not is_binary(quality := quality_of(targets, len(view))):
                raise DataError("A rule counts errors, so each answer is right or wrong. Pass, say, quality >= 0.5.")
            return quality == 0, ~quality.isnan()
        labelled = Labelled.of(view.out, targets, ignore_index=ignore_index)
        if self.max_error is None and (self.tolerance is not None) != labelled.is_regression:
            return no_rows, no_rows  # only the summary would have used them
        return self._wrong(labelled), labelled.labelled_rows

    def _wrong(self, labelled: Labelled) -> Tensor:
        """Mark the rows that are out of scope, or have a wrong label or a miss beyond the tolerance."""
        require_means(labelled.out, "AbstentionRule")
        if labelled.is_regression != (self.tolerance is not None):
            raise OptionError(
                "In regression, an error is a miss by more than tolerance. Pass it, in the targets' units."
                if labelled.is_regression
                else f"tolerance is for regression, but out has task={labelled.out.task!r}. Leave it out."
            )
        if self.tolerance is not None:
            wrong = labelled.residuals.abs() > self._tolerances(labelled.layout.n_outputs)
        else:
            predicted = log_probabilities(labelled.out, labelled.layout).argmax(-1, keepdim=True)
            y = labelled.distributions
            wrong = y.gather(-1, predicted)[..., 0] < y.amax(-1)
        return ((wrong & labelled.present).any(1) | labelled.out_of_scope).view(len(labelled.out), -1).any(1)

    def _tolerances(self, outputs: int) -> Tensor:
        values = torch.tensor(self.tolerance, dtype=torch.float64, device="cpu")
        if values.numel() not in (1, outputs):
            raise OptionError(f"tolerance has {values.numel()} values, for {outputs} outputs. Pass one, or one each.")
        return values

    def _with_threshold(self, mark: Mark, state: RuleState, view: ResultView) -> Mark:
        threshold, regression = self.threshold_, has_real_targets(view.out)
        one_output = math.prod(view.out.total.shape[1:]) == 1
        mark = mark._replace(max_error=self.max_error if one_output and not regression else None)
        if isinstance(self.score, str):
            return mark._replace(score=self.score, threshold=threshold)
        if self.score is not None or state.uses_novelty or not one_output:
            return mark
        if regression:
            unit = 1.0 if self.tolerance is None else float(self._tolerances(1))
            return mark._replace(score="total", threshold=threshold * unit**2)
        probability = math.exp(-threshold) if math.isfinite(threshold) else threshold
        return mark._replace(score=TOP_PROBABILITY, threshold=probability)

    def _guarantee(self, state: RuleState) -> str:
        if self.max_error is None:
            return f"a row is answered with a chance of at least {self.answer_share:.4g}. Errors are not bounded."
        return f"with a confidence of {self.confidence:.4g}, at most {self.max_error:.4g} of its answers are wrong."


class NoveltyRule(Rule):
    """Flags out-of-distribution (OOD) rows. An in-distribution row is flagged with a chance of at most `false_alarms`.

    That chance is over the held-out calibration rows and the new one, which must be exchangeable. It guarantees nothing
    about how many OOD rows are caught.

    Args:
        false_alarms: the share of in-distribution rows that may be flagged.
        score: the name of a field or a component, or a function of the result, averaged over a row's outputs. `None`
            takes the first that the result has of `novelty`, an `epistemic` above 0, and `total`.

    Example:
        ```python
        rule = capsa_like.NoveltyRule(false_alarms=0.05).fit(wrapped(x_new[:300]))
        print(rule(wrapped(x_new[300:])).float().mean())  # about 0.05
        print(rule(wrapped(x_new[300:] + 5)).float().mean())  # nearly all
        ```

    References:
        Bates, Candès, Lei, Romano and Sesia (2023), Testing for Outliers with Conformal p-values.
    """

    _decision = "flags"
    _detects_ood = True

    def __init__(self, false_alarms: float = 0.05, *, score: Score = None):
        self.false_alarms, self.score = check_fraction("false_alarms", false_alarms), check_score(score)

    def fit(self, out: Any, targets: Any = None, *, weights: Any = None, groups: Any = None, mask: Any = None) -> Self:
        """Find the threshold, and return the rule. It needs at least 1 / `false_alarms` − 1 rows.

        Args:
            out: a result for in-distribution held-out rows, or a model's bare logits.
            targets: needed only to leave out the rows that are `OUT_OF_SCOPE`.
            weights: for each row, how much more common its kind will be later than it is here. Only the ratios matter.
            groups: each row's group, as a name or a number. The guarantee then holds within each group.
            mask: `True` at the real tokens of padded rows, if the result has no `mask`. The call then needs one too.
        """
        view = self._calibration_view(out, targets, mask)
        fallback = "epistemic" if view.out.epistemic.any() else "total"
        default = fallback if view.out.novelty is None else "novelty"
        scores = require_finite(view.row_scores(self.score or default))
        in_scope = torch.ones_like(scores, dtype=torch.bool)
        if targets is not None:
            in_scope = ~Labelled.of(view.out, targets).out_of_scope.view(len(view), -1).any(1)

        def fit_group(rows: Tensor, row_weights: Tensor, where: str) -> GroupFit:
            inside = row_weights * in_scope[rows]
            threshold = _quantile(self, scores[rows], inside, self.false_alarms, where)
            flagged = scores[rows] > threshold.value + threshold.margin
            note = f"it flags {weighted_mean(flagged, inside):.1%} of {inside.count_nonzero():,} in-distribution ones"
            if (outside := row_weights - inside).any():
                note += f", and {weighted_mean(flagged, outside):.1%} of {outside.count_nonzero():,} out of scope"
            return [threshold], f"{note}."

        self._calibrate(view, groups, weights, fit_group, default_score=default)
        return self

    def __call__(self, out: Any, *, groups: Any = None, mask: Any = None) -> Tensor:
        """Flag the out-of-distribution rows.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            groups: each row's group, or one for all, if `fit` had groups.
            mask: `True` at the real tokens, if `fit` had a mask.

        Returns:
            One boolean a row, `True` for flagged ones and for NaN.
        """
        state = self._fitted()
        view = self._view(state.signature, out, mask)
        threshold, margin = state.per_row(groups, len(view))
        scores = view.row_scores(self._chosen_score(state, view))
        return ~(scores <= (threshold + margin)[:, 0]).to(view.device)

    def _chosen_score(self, state: RuleState, view: ResultView) -> str | Callable[[Any], Any]:
        """Return the score to flag by. A rule from before 0.9 stored no default, and chose one at each call."""
        before_0_9 = "epistemic" if view.out.novelty is None else "novelty"
        return self.score or state.default_score or before_0_9

    def _with_threshold(self, mark: Mark, state: RuleState, view: ResultView) -> Mark:
        score = self._chosen_score(state, view)
        return mark._replace(score=score, threshold=self.threshold_) if isinstance(score, str) else mark

    def _guarantee(self, state: RuleState) -> str:
        by = f", by its {state.default_score}" if self.score is None and state.default_score else ""
        return f"an in-distribution row is flagged with a chance of at most {self.false_alarms:.4g}{by}."


def _quantile(rule: Rule, scores: Tensor, weights: Tensor, alpha: float, where: str) -> Threshold:
    """Return the conformal 1 − α quantile of one score for each row, if there are enough rows."""
    rule._require_rows(weights, min_rows_conformal(alpha), where)
    used = weights > 0
    return conformal_threshold(scores[used], weights[used] / weights.max(), effective_size(weights), alpha)
