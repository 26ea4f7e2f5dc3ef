"""Which rows are unfamiliar."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from .._core.labelled import Labelled
from .._errors import check_share
from .._tools.canvas import Mark
from .reading import Reading, Score, checked_score
from .rule import Found, Rule, State, require_finite_scores, share_of


class NoveltyRule(Rule):
    """Which rows are unfamiliar. A familiar row is flagged with a chance of at most `false_alarms`.

    That chance is over the held-out rows and the new one, which must be exchangeable. It promises nothing about how
    many unfamiliar rows are caught.

    Args:
        false_alarms: the share of familiar rows that may be flagged.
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
    _judges_familiarity = True

    def __init__(self, false_alarms: float = 0.05, *, score: Score = None):
        self.false_alarms, self.score = check_share("false_alarms", false_alarms), checked_score(score)

    def fit(self, out: Any, targets: Any = None, *, weights: Any = None, groups: Any = None, mask: Any = None) -> Self:
        """Find the threshold, and return the rule. It needs at least 1 / `false_alarms` − 1 rows.

        Args:
            out: a result for familiar held-out rows, or a model's bare logits.
            targets: needed only to leave out the rows that are `OUT_OF_SCOPE`.
            weights: for each row, how much more common its kind will be later than it is here. Only the ratios matter.
            groups: each row's group, as a name or a number. The promise then holds within each group.
            mask: `True` at the real tokens of padded rows, if the result has no `mask`. The call then needs one too.
        """
        reading = self._held_out(out, targets, mask)
        default = _default(reading)
        scores = require_finite_scores(reading.row_scores(self.score or default))
        outside = None if targets is None else Labelled.of(reading.out, targets).out_of_scope.view(len(reading), -1)
        in_scope = torch.ones_like(scores, dtype=torch.bool) if outside is None else ~outside.any(1)

        def find(rows: Tensor, row_weights: Tensor, where: str) -> Found:
            familiar = row_weights * in_scope[rows]
            limit = self._quantile_of_rows(scores[rows], familiar, self.false_alarms, where)
            flagged = scores[rows] > limit.threshold + limit.margin
            note = f"it flags {share_of(flagged, familiar):.1%} of {familiar.count_nonzero():,} familiar ones"
            if (others := row_weights - familiar).any():
                note += f", and {share_of(flagged, others):.1%} of {others.count_nonzero():,} that are out of scope"
            return Found([limit], f"{note}.")

        self._learn(reading, groups, weights, find, default=default)
        return self

    def __call__(self, out: Any, *, groups: Any = None, mask: Any = None) -> Tensor:
        """Flag the unfamiliar rows.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            groups: each row's group, or one for all, if `fit` had groups.
            mask: `True` at the real tokens, if `fit` had a mask.

        Returns:
            One boolean a row, `True` for unfamiliar ones and for NaN.
        """
        reading = self._read(state := self._fitted(), out, mask)
        threshold, margin = self._limits(state, groups, len(reading))
        scores = reading.row_scores(self._chosen(state, reading))
        return ~(scores <= (threshold + margin)[:, 0]).to(reading.result.total.device)

    def _chosen(self, state: State, reading: Reading) -> str | Callable[[Any], Any]:
        return self.score or state.get("default", "epistemic" if reading.out.novelty is None else "novelty")

    def _placed(self, mark: Mark, state: State, reading: Reading) -> Mark:
        score = self._chosen(state, reading)
        return mark._replace(score=score, threshold=self.threshold_) if isinstance(score, str) else mark

    def _promise(self, state: State) -> str:
        by = f", by its {state['default']}" if self.score is None and "default" in state else ""
        return f"a familiar row is flagged with a chance of at most {self.false_alarms:.4g}{by}."


def _default(reading: Reading) -> str:
    return "novelty" if reading.out.novelty is not None else "epistemic" if reading.out.epistemic.any() else "total"
