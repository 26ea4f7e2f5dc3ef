"""Which rows to answer, and which to hand over."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.labelled import Labelled, by_row, has_real_targets, log_probabilities, require_means
from .._errors import DataError, OptionError, check_each_positive, check_share, warn
from .._text.confidence import Confidence
from .._tools.canvas import TOP_PROBABILITY, Mark
from .reading import UNCERTAINTY, Reading, Score, TextReading, checked_score
from .rule import Found, Rule, State, complement, require_finite_scores, rows_for_risk, selective_limit, share_of

_SLOPE, _ODDS = 0.75, -3.7  # the log odds that a row is out of scope, against its novelty
_FLOOR = math.log1p(math.exp(_ODDS))


class AbstentionRule(Rule):
    """Which rows to answer. With a chance of `confidence`, the answered ones err at most `max_error` of the time.

    That chance is over the held-out rows, which must be drawn independently from the distribution of later ones, and
    be unseen by the model. A row with several outputs is an error if any of them is. `max_error=0.05` needs at least 59
    rows.

    Args:
        max_error: the share of answered rows that may be wrong.
        confidence: the chance that the promise holds.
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
    _reads_text = True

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
        self.max_error = None if max_error is None else check_share("max_error", max_error)
        self.answer_share = None if answer_share is None else check_share("answer_share", answer_share)
        self.confidence, self.score = check_share("confidence", confidence), checked_score(score)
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
            groups: each row's group, as a name or a number. The promise then holds within each group.
            mask: `True` at the real tokens of padded rows, if the result has no `mask`. The call then needs one too.
            ignore_index: a target that is left out. `None` takes the wrapper's.
        """
        if targets is None and self.max_error is not None:
            raise DataError("max_error needs the held-out rows' targets. Call fit(out, targets).")
        reading = self._held_out(out, targets, mask)
        novelty = self.score is None and reading.out.novelty is not None
        wrong, judged = self._errors(reading, targets, ignore_index)
        scores = require_finite_scores(self._scores(reading, novelty))

        def find(rows: Tensor, row_weights: Tensor, where: str) -> Found:
            if self.answer_share is not None:
                limit = self._quantile_of_rows(scores[rows], row_weights, complement(self.answer_share), where)
            else:
                assert self.max_error is not None
                rows, row_weights, doubt = rows[judged[rows]], row_weights[judged[rows]], 1 - self.confidence
                max_error = self.max_error / reading.optimism
                self._require_rows(row_weights, rows_for_risk(max_error, doubt), where)
                limit = selective_limit(scores[rows], wrong[rows], row_weights, max_error, doubt)
                if limit.threshold == -math.inf:
                    warn(
                        f"{self!r} will answer nothing{where}: {share_of(wrong[rows], row_weights):.1%} of the "
                        f"{len(rows):,} held-out rows are errors, and no part of them could be shown to be "
                        "safe. Raise max_error, or pass more rows."
                    )
            answered = self._answers(scores[rows], limit.threshold, limit.margin)
            note = f"it answers {share_of(answered, row_weights):.1%} of {len(rows):,}"
            if (known := row_weights * answered * judged[rows]).any():
                note += f", and errs on {share_of(wrong[rows], known):.1%} of those"
            return Found([limit], f"{note}.")

        self._learn(reading, groups, weights, find, novelty=novelty)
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
        reading = self._read(state := self._fitted(), out, mask)
        threshold, margin = self._limits(state, groups, len(reading))
        scores = self._scores(reading, state.get("novelty", False))
        return self._answers(scores, threshold[:, 0], margin[:, 0]).to(reading.result.total.device)

    def _errors(self, reading: Reading, targets: Any, ignore_index: int | None) -> tuple[Tensor, Tensor]:
        """Which rows are wrong, and of which that is known."""
        unknown = torch.zeros(len(reading), dtype=torch.bool, device="cpu")
        if isinstance(reading, TextReading):
            if self.tolerance is not None:
                raise OptionError("tolerance is for regression, but this is generated text. Leave it out.")
            if self.max_error and isinstance(self.score, Confidence) and self.score.has_seen(reading.given):
                raise DataError("The Confidence was fitted on these answers, so they flatter it. Give the rule others.")
            return (unknown, unknown) if targets is None else reading.errors(targets)
        labelled = None if targets is None else Labelled.of(reading.out, targets, ignore_index=ignore_index)
        judged = self.max_error is not None or (self.tolerance is not None) == has_real_targets(reading.out)
        return (
            (self._wrong(labelled), labelled.labelled_rows) if labelled is not None and judged else (unknown, unknown)
        )

    def _answers(self, scores: Tensor, threshold: Tensor | float, margin: Tensor | float) -> Tensor:
        """Rows that are tied with the threshold fall on the side that keeps the promise."""
        return scores < threshold - margin if self.answer_share is None else scores <= threshold + margin

    def _placed(self, mark: Mark, state: State, reading: Reading) -> Mark:
        threshold, real = self.threshold_, has_real_targets(reading.out)
        single = math.prod(reading.out.total.shape[1:]) == 1
        mark = mark._replace(max_error=self.max_error if single and not real else None)
        if isinstance(self.score, str):
            return mark._replace(score=self.score, threshold=threshold)
        if self.score is not None or state.get("novelty") or not single:
            return mark
        if real:
            unit = 1.0 if self.tolerance is None else float(self._tolerances(1))
            return mark._replace(score="total", threshold=threshold * unit**2)
        probability = math.exp(-threshold) if math.isfinite(threshold) else threshold
        return mark._replace(score=TOP_PROBABILITY, threshold=probability)

    def _promise(self, state: State) -> str:
        if self.max_error is None:
            return f"a row is answered with a chance of at least {self.answer_share:.4g}. Errors are not bounded."
        return f"with a confidence of {self.confidence:.4g}, at most {self.max_error:.4g} of its answers are wrong."

    def _scores(self, reading: Reading, novelty: bool) -> Tensor:
        """By default, −log of the chance that a row is in scope and that its least sure prediction is right."""
        if self.score is not None or isinstance(reading, TextReading):
            return reading.row_scores(self.score or UNCERTAINTY)
        out, layout = reading.out, reading.layout
        doubts, real = out.total, has_real_targets(out)
        if not real:
            doubts = layout.restore_like(-log_probabilities(out, layout).amax(-1), doubts)
        elif self.tolerance is not None:  # against the tolerance of each output
            doubts = layout.restore(layout.flatten(doubts) / self._tolerances(layout.n_outputs).square())
        doubts = by_row(doubts.where(reading.real, 0)).amax(1)
        if not novelty:
            return doubts
        foreign = F.softplus(_SLOPE * reading.row_scores("novelty") + _ODDS) - _FLOOR
        return doubts * foreign.clamp(max=300).exp() if real else doubts + foreign

    def _tolerances(self, outputs: int) -> Tensor:
        values = torch.tensor(self.tolerance, dtype=torch.float64, device="cpu")
        if values.numel() not in (1, outputs):
            raise OptionError(f"tolerance has {values.numel()} values, for {outputs} outputs. Pass one, or one each.")
        return values

    def _wrong(self, labelled: Labelled) -> Tensor:
        require_means(labelled.out, "AbstentionRule")
        if labelled.regression != (self.tolerance is not None):
            raise OptionError(
                "In regression, an error is a miss by more than tolerance. Pass it, in the targets' units."
                if labelled.regression
                else f"tolerance is for regression, but out has task={labelled.out.task!r}. Leave it out."
            )
        if self.tolerance is not None:
            wrong = labelled.residuals.abs() > self._tolerances(labelled.layout.n_outputs)
        else:
            guesses, y = log_probabilities(labelled.out, labelled.layout).argmax(-1, True), labelled.distributions
            wrong = y.gather(-1, guesses)[..., 0] < y.amax(-1)
        return ((wrong & labelled.present).any(1) | labelled.out_of_scope).view(len(labelled.out), -1).any(1)
