"""Conformal risk control (Angelopoulos et al., 2024) of the positives that a mask misses."""

from typing import Any, Self

from torch import Tensor

from .._core.labelled import Labelled, has_real_targets, is_categorical
from .._errors import OptionError, check_share
from .nonconformity import EntriesByRow, entries_of, label_scores
from .reading import Reading, Score, checked_score
from .rule import Found, Rule, State, rows_for_quantile, share_of


class RiskRule(Rule):
    """Masks of labels or pixels that miss at most `max_missed` of a row's positives, on average.

    That average is over the held-out rows and a new one that has positives, which must be exchangeable. The rule is for
    multilabel outputs and binary segmentation.

    Args:
        max_missed: the share of a row's positives that may be left out.
        score: a function of the result that is shaped as the mask, and low where a positive is likely. Or the name of
            a field or a component, by which −log of the probability is divided. `None` takes that as it is.

    Example:
        ```python
        tagger = capsa_like.DropoutWrapper(model, p=0.1, task="multilabel")  # each output as a label of its own
        tags = (x_new[:, :3] > 0.5).float()

        rule = capsa_like.RiskRule(max_missed=0.1).fit(tagger(x_new[:500]), tags[:500])
        print(rule.summary(), rule(tagger(x_new[500:504])))
        ```

    References:
        Angelopoulos, Bates, Fisch, Lei and Schuster (2024), Conformal Risk Control.
    """

    _decision = "positives"

    def __init__(self, max_missed: float = 0.1, *, score: Score = None):
        self.max_missed, self.score = check_share("max_missed", max_missed), checked_score(score)

    def fit(
        self, out: Any, targets: Any, *, weights: Any = None, groups: Any = None, ignore_index: int | None = None
    ) -> Self:
        """Find the threshold, and return the rule. It needs at least 1 / `max_missed` − 1 rows with positives.

        Args:
            out: a result for held-out rows, or a model's bare logits, of binary labels or of two classes.
            targets: those rows' targets. A row without positives, or out of scope, is left out.
            weights: for each row, how much more common its kind will be later than it is here. Only the ratios matter.
            groups: each row's group, as a name or a number. The promise then holds within each group.
            ignore_index: a target that is left out. `None` takes the wrapper's.
        """
        reading = self._held_out(out, targets, labels=True)
        if has_real_targets(reading.out) or (is_categorical(reading.out) and reading.layout.n_outputs != 2):
            raise OptionError(
                f"RiskRule is for binary labels or two classes, but out has task={reading.out.task!r} with "
                f"{reading.layout.n_outputs} outputs. Use ConformalRule."
            )
        labelled, scores = Labelled.of(reading.out, targets, ignore_index=ignore_index), self._scores(reading)
        every = entries_of(labelled, scores[..., None].expand(-1, -1, 2))
        by_row = EntriesByRow(every.some(every.in_scope), len(reading))

        def find(rows: Tensor, row_weights: Tensor, where: str) -> Found:
            entries = by_row.select(rows)[0]
            positives, negatives = (entries.some(entries.cells % 2 == value) for value in (1, 0))
            counted = positives.row_weights(row_weights)
            self._require_rows(counted, rows_for_quantile(self.max_missed), f" with positives{where}")
            limit = positives.limit(row_weights, self.max_missed)
            missed, spared = (
                share_of(part.scores > limit.threshold + limit.margin, part.shares(row_weights))
                for part in (positives, negatives)
            )
            note = f"it misses {missed:.1%} of the positives of {counted.count_nonzero():,} rows"
            return Found(
                [limit], note + f", and marks {1 - spared:.1%} of the negatives" * bool(len(negatives.rows)) + "."
            )

        self._learn(reading, groups, weights, find)
        return self

    def __call__(self, out: Any, *, groups: Any = None) -> Tensor:
        """Mark the labels or pixels that may be positive.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            groups: each row's group, or one for all, if `fit` had groups.

        Returns:
            A boolean mask that is shaped as `total`. It is empty at padding, and full for NaN.
        """
        reading = self._read(state := self._fitted(), out)
        threshold, margin = self._limits(state, groups, len(reading))
        scores = reading.layout.restore_like(self._scores(reading), reading.out.total)
        reach = (threshold + margin).view(-1, *[1] * (scores.ndim - 1))
        return (~(scores > reach) & reading.real).to(reading.result.total.device)

    def _promise(self, state: State) -> str:
        return f"a mask misses at most {self.max_missed:.4g} of a row's positives, on average."

    def _scores(self, reading: Reading) -> Tensor:
        """(P, L)"""
        if not callable(self.score):
            return label_scores(reading, self.score)[0][..., 1]
        values = reading.as_total(reading.called(self.score)) + 0 * reading.out.total
        return values.reshape(-1, 1) if is_categorical(reading.out) else reading.layout.flatten(values)
