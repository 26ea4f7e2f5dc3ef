"""Split conformal prediction of sets and intervals, and conformal risk control of masks.

With a nonconformity score s, the prediction set is C(x) = {y : s(x, y) ≤ t}. If the calibration rows and a new one are
exchangeable:

- `ConformalRule(coverage=1 − α)` has P(y ∈ C(x)) ≥ 1 − α. By class, each category has a separate threshold, and
  P(y ∈ C(x) | y = k) ≥ 1 − α. By output, each output has one, and P(yₖ ∈ Cₖ(x)) ≥ 1 − α.
- `RiskRule(max_missed=α)` has E[the share of a row's positives that are not in C(x)] ≤ α.

A score within a threshold's `margin` is tied with it, and counts as covered. Scores are (P, L, K): P positions (rows,
tokens or pixels), L labels or outputs at each, and K values that each can take.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from .._core.labelled import Labelled, has_real_targets, is_categorical, log_probabilities, require_aligned
from .._core.structured import StructuredResult
from .._errors import DataError, OptionError, check_choice, check_flag, check_fraction
from .._kernel.distributions import UNKNOWN_SHAPE
from .nonconformity import Bounds, Interval, RowIndex, TargetScores, check_bounds, label_scores
from .result_view import ResultView, Score, StructuredView, check_score, group_indices
from .rule import GroupFit, Rule, RuleState
from .thresholds import Threshold, complement, effective_size, min_rows_conformal, track_quantile, weighted_mean


class ConformalRule(Rule):
    """Sets of classes, or intervals, that hold the target with a chance of at least `coverage`.

    That chance is over the held-out calibration rows and the new one, which must be exchangeable. Where a row has
    several outputs, it is the expected share of them that is covered. Intervals follow the shape of a regression's
    `quantile`, so they can be skewed.

    Args:
        coverage: that chance.
        by: "class" gives the guarantee to each class, and to each value of a binary label. "output" gives it to each
            output of a regression, such as each step of a forecast. "overall" gives it on average. `None` is
            "overall", except for the labels of tokens and pixels. There it is "class", with one threshold for all the
            classes that have too few rows.
        score: "adaptive" for regularised adaptive sets. A field, a component or a function of the result scales the
            set, or takes the place of `total` in an interval, which is then symmetric. A function that is shaped as the
            sets is the nonconformity score itself.
        allow_empty: whether a set may lack even the top class. Such sets are the smallest. An interval is never empty:
            at its narrowest it is one point.
        joint: whether the guarantee is that all of a row's outputs are covered at once.
        bounds: the least and the greatest possible target, to which intervals are clipped, as in `(0, None)`.

    Example:
        ```python
        rule = capsa_like.ConformalRule(coverage=0.95).fit(wrapped(x_new[:500]), y_new[:500])
        print(rule.summary())

        sets = rule(wrapped(x_new[500:]))  # (rows, classes), True for the classes in each row's set
        print(sets.sum(1).float().mean())
        ```

    References:
        Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers with Bounded Error Levels.

        "adaptive": Angelopoulos, Bates, Malik and Jordan (2021), Uncertainty Sets for Image Classifiers using Conformal
        Prediction.

        Quantiles: Romano, Patterson and Candès (2019), Conformalized Quantile Regression.

        `update`: Gibbs and Candès (2021), Adaptive Conformal Inference Under Distribution Shift.
    """

    _decision = "sets"
    _old_defaults: ClassVar[dict[str, Any]] = {"by": "overall", "allow_empty": True}

    def __init__(
        self,
        coverage: float = 0.9,
        *,
        by: Literal["class", "output", "overall"] | None = None,
        score: Score = None,
        allow_empty: bool = False,
        joint: bool = False,
        bounds: Bounds | None = None,
    ):
        if by is not None:
            check_choice("by", by, ["class", "output", "overall"])
        if joint and by in ("class", "output"):
            raise OptionError(f'joint=True covers whole rows, which have no one {by}. Leave out by="{by}".')
        self.coverage, self.by, self.score = check_fraction("coverage", coverage), by, check_score(score)
        self.allow_empty, self.joint = check_flag("allow_empty", allow_empty), check_flag("joint", joint)
        self.bounds = check_bounds(bounds)

    def fit(
        self, out: Any, targets: Any, *, weights: Any = None, groups: Any = None, ignore_index: int | None = None
    ) -> Self:
        """Find the thresholds, and return the rule. It needs at least 1 / (1 − `coverage`) − 1 rows.

        Args:
            out: a result for held-out rows, or a model's bare logits.
            targets: those rows' targets. `OUT_OF_SCOPE` counts as a miss, but is left out by class or by output.
            weights: for each row, how much more common its kind will be later than it is here. Only the ratios matter.
            groups: each row's group, as a name or a number. The guarantee then holds within each group.
            ignore_index: a target that is left out. `None` takes the wrapper's.
        """
        if isinstance(out, StructuredResult):
            _refuse_options(out, by=self.by, score=self.score, bounds=self.bounds, ignore_index=ignore_index)
            _fit_structured(self, out, targets, complement(self.coverage), weights, groups, joint=self.joint)
            return self
        view = self._calibration_view(out, targets)
        labelled = Labelled.of(view.out, targets, ignore_index=ignore_index)
        shape, alpha = self._category_shape(view), complement(self.coverage)
        by_category = bool(shape)
        follows_shape = self.score is None and view.out.residual_shape != UNKNOWN_SHAPE
        residual_shape = view.out.residual_shape if follows_shape else ""
        all_scored = TargetScores.of(labelled, self._scores(view, labelled, residual_shape))
        always_covered = self._always_covered(labelled, all_scored)
        if by_category:
            all_scored, always_covered = all_scored.select(all_scored.in_scope), always_covered[all_scored.in_scope]
        by_row = RowIndex(all_scored, len(view))

        def fit_group(rows: Tensor, row_weights: Tensor, where: str) -> GroupFit:
            scored, index = by_row.lookup(rows)
            counted = scored.row_maxima(len(rows)) if self.joint else scored
            self._require_rows(counted.row_weights(row_weights), min_rows_conformal(alpha), where)
            overall = counted.threshold(row_weights, alpha)
            thresholds, n_pooled = [overall], 0
            if by_category:
                thresholds, n_pooled = self._by_category(view, scored, row_weights, overall, math.prod(shape), where)
            elif math.isinf(overall.value):
                _require_coverable(counted, row_weights, alpha, where, regression=labelled.is_regression)
            cutoffs = row_weights.new_tensor([threshold.value + threshold.margin for threshold in thresholds])
            below = scored.scores <= (cutoffs[scored.categories] if by_category else cutoffs)
            note = self._note(view, scored, (below | always_covered[index]) & scored.in_scope, row_weights)
            if n_pooled:
                note += f" Classes with too few rows share one threshold: there are {n_pooled:,}."
            return thresholds, note

        squeezed = labelled.target_axes < view.out.prediction.ndim
        self._calibrate(
            view, groups, weights, fit_group, category_shape=shape, squeezed=squeezed, residual_shape=residual_shape
        )
        return self

    def __call__(self, out: Any, *, groups: Any = None) -> Tensor | Any:  # `Any` is the pair of an interval
        """Give each prediction its set of classes, or its interval.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            groups: each row's group, or one for all, if `fit` had groups.

        Returns:
            For real targets, `(lower, upper)`. For classes, a boolean mask that is shaped as `prediction`. For binary
            labels the mask has one more axis, for 0 and for 1. It is empty at padding, and full for NaN. For
            `Detections`, `(inner, outer)`: two boxes for each, between which the edges of its object lie.
        """
        state = self._fitted()
        view = self._view(state.signature, out)
        threshold, margin = state.per_row(groups, len(view))
        cutoff = threshold + margin
        if isinstance(out, StructuredResult):
            return out._decide(self._decision, cutoff[:, 0].expand(len(view)))
        if has_real_targets(view.out):
            return self._intervals(state, view, cutoff, margin)
        scores, log_p = label_scores(view, self.score)
        _require_same_categories(state, scores)
        if groups is not None:
            cutoff = cutoff.repeat_interleave(len(scores) // max(1, len(view)), 0)
        inside = ~(scores.flatten(1) > cutoff).view_as(scores)
        if not self.allow_empty:
            inside.scatter_(-1, log_p.argmax(-1, keepdim=True), value=True)
        if is_categorical(view.out):
            return view.layout.restore(inside[:, 0] & view.valid.reshape(-1, 1)).to(view.device)
        return (view.layout.restore(inside.movedim(-1, 0)).movedim(0, -1) & view.valid[..., None]).to(view.device)

    def update(
        self, out: Any, targets: Any, *, intervals: Any = None, groups: Any = None, ignore_index: int | None = None
    ) -> Self:
        """Follow drift: widen the sets for each of these rows that they missed, and narrow them a little for each hit.

        Coverage over all rows then holds in the long run, whatever the data does and whatever the sizes of the batches.
        That replaces the guarantee for the next row.

        Args:
            out: the result that was stored for rows whose targets have now arrived.
            targets: those targets. One that is still unknown is NaN.
            intervals: the `(lower, upper)` that the rule gave those rows. Pass them if it has been updated since, as
                when targets arrive late. Otherwise the misses that count are those of the intervals it would give now.
            groups: each row's group, or one for all, if `fit` had groups.
            ignore_index: a target that is left out. `None` takes the wrapper's.

        Returns:
            The rule itself.
        """
        if isinstance(out, StructuredResult):
            raise OptionError(f"update does not take {type(out).__name__}. Fit the rule again on recent rows.")
        require_aligned(out, targets)
        with self._lock:
            state = self._fitted()
            view = self._view(state.signature, out)
            if not len(view):
                return self
            labelled = Labelled.of(view.out, targets, ignore_index=ignore_index)
            all_scores = self._scores(view, labelled, state.residual_shape, intervals)
            if labelled.is_regression:
                self._require_same_outputs(state, view)
            else:
                _require_same_categories(state, all_scores)
            scored = TargetScores.of(labelled, all_scores)
            if self.joint:
                scored = scored.row_maxima(len(view))
            if state.category_shape:
                scored = scored.select(scored.in_scope)
            category = scored.categories if state.category_shape else 0
            n_categories = state.threshold.shape[1]
            index = group_indices(groups, state.groups, len(view))[scored.rows] * n_categories + category
            # A row has a weight of 1 for each threshold, which its targets in that category share by their `mass`
            # (1 for a hard label, and the class's probability for a soft one).
            pair = (scored.rows * n_categories + category).unique(return_inverse=True)[1]
            weights = scored.mass / pair.bincount(scored.mass).clamp(min=1)[pair]
            # An interval that was given out is the model's, already widened by the threshold of its time.
            shift = -state.margin if intervals is None else state.threshold
            scores, alpha = scored.scores + shift.flatten()[index], complement(self.coverage)
            # Gibbs and Candès's step, on the threshold and not on α: asinh(t / unit) += η Σ weight (miss − α).
            # `unit` is the calibration scores' spread, and `tracker` has the past batches' sizes, which set η.
            moved, tracker = track_quantile(
                state.threshold, state.unit, state.tracker, scores, weights, index, alpha, is_late=intervals is not None
            )
            self._state = replace(state, threshold=moved, tracker=tracker, n_updates=state.n_updates + len(view))
        return self

    def _guarantee(self, state: RuleState) -> str:
        if structured := state.signature.structured_class:
            return structured._guarantee(self._decision, self.coverage, joint=self.joint)
        what = "all of a row's targets are" if self.joint else "a target is"
        scope = ", on average over all rows"
        if state.category_shape:
            scope = ", in each output" if self.by == "output" else ", whatever its class"
        if updates := state.n_updates:
            return f"{what} covered {self.coverage:.4g} of the time in the long run{scope}. Updates: {updates:,} rows."
        return f"{what} covered with a chance of at least {self.coverage:.4g}{scope}."

    def _category_shape(self, view: ResultView) -> list[int]:
        """Return the shape of a group's thresholds: [classes] or [labels, 2] by class, a row's by output, or []."""
        out, layout = view.out, view.layout
        if has_real_targets(out):
            if self.by == "class":
                raise OptionError(f'by="class" is for labels, but out has task={out.task!r}. Use groups.')
            if self.by != "output":
                return []
            are_quantiles = view.likelihood.interval(out, self.coverage)[0].shape != layout.shape  # of one target
            return list((layout.positions if are_quantiles else layout.shape)[1:]) or [1]
        if self.by == "output" or self.bounds is not None:
            option = "bounds" if self.bounds is not None else 'by="output"'
            raise OptionError(f"{option} is for real targets, but out has task={out.task!r}. Leave it out.")
        if self.by == "overall" or self.joint or (self.by is None and layout.one_position_per_row):
            return []
        axis_is_unknown = layout.axis is None and not layout.one_position_per_row and view.likelihood.has_class_axis()
        if self.by == "class" and axis_is_unknown:
            raise OptionError(f"The result does not say which axis of {layout.shape} has the labels. Pass class_dim.")
        return [layout.n_outputs] if is_categorical(out) else [layout.n_outputs, 2]

    def _require_same_outputs(self, state: RuleState, view: ResultView) -> None:
        if (fitted := tuple(state.category_shape)) != (given := tuple(self._category_shape(view))):
            raise DataError(f"{self!r} was fitted for rows of shape {fitted}, but is called with rows of {given}.")

    def _scores(self, view: ResultView, labelled: Labelled, residual_shape: str, intervals: Any = None) -> Tensor:
        """Return the nonconformity scores, (P, L, K). Given `intervals`, a target that is outside scores above 0."""
        if not labelled.is_regression:
            if intervals is not None:
                raise OptionError(f"intervals is for real targets, but out has task={view.out.task!r}. Leave it out.")
            return label_scores(view, self.score)[0]
        interval = Interval.of(view, self.score, self.coverage, self.bounds, residual_shape, on_host=True)
        if intervals is not None:
            interval = interval.with_ends(intervals)
        return interval.scores(labelled, view.on_device.prediction.dtype) * view.optimism

    def _always_covered(self, labelled: Labelled, scored: TargetScores) -> Tensor:
        """Mark the targets that are the top class, which a set holds whatever its threshold."""
        if labelled.is_regression or self.allow_empty:
            return torch.zeros_like(scored.in_scope)
        log_p = log_probabilities(labelled.out, labelled.layout)
        not_top = torch.ones_like(log_p).scatter_(-1, log_p.argmax(-1, keepdim=True), 0)
        return TargetScores.of(labelled, not_top).scores == 0

    def _by_category(
        self, view: ResultView, scored: TargetScores, weights: Tensor, overall: Threshold, count: int, where: str
    ) -> tuple[list[Threshold], int]:
        """Return a threshold for each of `count` categories, and how many had too few rows and share a pooled one."""
        alpha = complement(self.coverage)
        needed = min_rows_conformal(alpha)

        def threshold_of(index: Tensor) -> Threshold | None:
            if len(index) < needed:
                return None
            part = scored.select(index)
            if effective_size(part.row_weights(weights)) < needed - 1e-9:
                return None
            # Rows differ in how many of the class's pixels they have. The first threshold covers the average row, and
            # the second the average pixel. The higher one does both.
            return max(part.threshold(weights, alpha), part.threshold(weights, alpha, per_target=True))

        indices = scored.categories.argsort().split(scored.categories.bincount(minlength=count).tolist())
        thresholds = [threshold_of(index) for index in indices]
        rare = [category for category, threshold in enumerate(thresholds) if threshold is None]
        for output, threshold in enumerate(thresholds):
            if self.by == "output" and threshold and math.isinf(threshold.value):
                of_output = scored.select(indices[output])
                _require_coverable(of_output, weights, alpha, f" of output {output}{where}", regression=True)
        pooled = overall
        if rare:
            if self.by is not None:
                others = f" (and so for {len(rare) - 1} more)" if len(rare) > 1 else ""
                row_weights = scored.select(indices[rare[0]]).row_weights(weights)
                self._require_rows(row_weights, needed, f" of {_category_name(view, rare[0])}{others}{where}")
            pool = torch.cat([indices[category] for category in rare])
            highest = max([overall.value, *scored.scores[pool].tolist()])
            pooled = threshold_of(pool) or overall._replace(value=highest)
        return [threshold or pooled for threshold in thresholds], len(rare)

    def _intervals(self, state: RuleState, view: ResultView, cutoff: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the intervals on the result's device. `cutoff` and `margin` are (rows or 1, outputs or 1)."""
        self._require_same_outputs(state, view)
        interval = Interval.of(view, self.score, self.coverage, self.bounds, state.residual_shape, on_host=False)
        row_shape = interval.lower.shape[1:] if state.category_shape else [1] * (interval.lower.ndim - 1)
        cutoff, margin = (values.view(len(values), *row_shape) for values in (cutoff, margin))
        lower, upper = interval.widened(cutoff, margin > 0)
        if state.squeezed and lower.shape != view.layout.shape and (axis := view.layout.axis) is not None:
            return lower.squeeze(axis), upper.squeeze(axis)
        return lower, upper

    def _note(self, view: ResultView, scored: TargetScores, covered: Tensor, weights: Tensor) -> str:
        """Describe the coverage of the calibration rows, overall and in the worst class."""
        misses = scored._replace(scores=(~covered).double())
        if self.joint:
            misses = misses.row_maxima(len(weights))
        coverage = 1 - weighted_mean(misses.scores, misses.target_weights(weights))
        note = f"it covers {coverage:.1%} of the targets of {scored.row_weights(weights).count_nonzero():,} rows."
        scored, covered = scored.select(scored.in_scope), covered[scored.in_scope]
        if has_real_targets(view.out) or not len(covered):
            return note
        mass = scored.mass * weights[scored.rows]
        by_class = (scored.categories.bincount(mass * covered) / scored.categories.bincount(mass)).nan_to_num(nan=2)
        worst = int(by_class.argmin())  # never an absent class, whose 2 is above any coverage
        name, count = _category_name(view, worst), scored.mass[scored.categories == worst].sum()
        return f"{note} Its worst class is {name}, with {by_class[worst]:.1%} of {count:,.0f} covered."


class RiskRule(Rule):
    """Masks of labels or pixels that miss at most `max_missed` of a row's positives, on average.

    That average is over the held-out calibration rows and a new one that has positives, which must be exchangeable. The
    rule is for multilabel outputs and binary segmentation. On `Detections` it is a mask over the boxes, and the
    positives are an image's objects, with those that no box finds.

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
        self.max_missed, self.score = check_fraction("max_missed", max_missed), check_score(score)

    def fit(
        self, out: Any, targets: Any, *, weights: Any = None, groups: Any = None, ignore_index: int | None = None
    ) -> Self:
        """Find the threshold, and return the rule. It needs at least 1 / `max_missed` − 1 rows with positives.

        Args:
            out: a result for held-out rows, or a model's bare logits, of binary labels or of two classes.
            targets: those rows' targets. A row without positives, or out of scope, is left out.
            weights: for each row, how much more common its kind will be later than it is here. Only the ratios matter.
            groups: each row's group, as a name or a number. The guarantee then holds within each group.
            ignore_index: a target that is left out. `None` takes the wrapper's.
        """
        if isinstance(out, StructuredResult):
            _refuse_options(out, score=self.score, ignore_index=ignore_index)
            _fit_structured(self, out, targets, self.max_missed, weights, groups, joint=False)
            return self
        view = self._calibration_view(out, targets, binary=True)
        if has_real_targets(view.out) or (is_categorical(view.out) and view.layout.n_outputs != 2):
            raise OptionError(
                f"RiskRule is for binary labels or two classes, but out has task={view.out.task!r} with "
                f"{view.layout.n_outputs} outputs. Use ConformalRule."
            )
        labelled = Labelled.of(view.out, targets, ignore_index=ignore_index)
        all_scored = TargetScores.of(labelled, self._scores(view)[..., None].expand(-1, -1, 2))
        by_row = RowIndex(all_scored.select(all_scored.in_scope), len(view))

        def fit_group(rows: Tensor, row_weights: Tensor, where: str) -> GroupFit:
            scored = by_row.lookup(rows)[0]
            positives, negatives = (scored.select(scored.categories % 2 == value) for value in (1, 0))
            with_positives = positives.row_weights(row_weights)
            self._require_rows(with_positives, min_rows_conformal(self.max_missed), f" with positives{where}")
            threshold = positives.threshold(row_weights, self.max_missed)
            missed, specificity = (
                weighted_mean(part.scores > threshold.value + threshold.margin, part.target_weights(row_weights))
                for part in (positives, negatives)
            )
            note = (
                f"it misses {missed:.1%} of a row's positives, on average over {with_positives.count_nonzero():,} rows"
            )
            if len(negatives.rows):
                note += f", and marks {1 - specificity:.1%} of a row's negatives"
            return [threshold], f"{note}."

        self._calibrate(view, groups, weights, fit_group)
        return self

    def __call__(self, out: Any, *, groups: Any = None) -> Tensor:
        """Mark the labels or pixels that may be positive.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            groups: each row's group, or one for all, if `fit` had groups.

        Returns:
            A boolean mask that is shaped as `total`. It is empty at padding, and full for NaN.
        """
        state = self._fitted()
        view = self._view(state.signature, out)
        threshold, margin = state.per_row(groups, len(view))
        cutoff = threshold + margin
        if isinstance(out, StructuredResult):
            return out._decide(self._decision, cutoff[:, 0].expand(len(view)))
        scores = view.layout.restore_like(self._scores(view), view.out.total)
        cutoff = cutoff.view(-1, *[1] * (scores.ndim - 1))
        return (~(scores > cutoff) & view.valid).to(view.device)

    def _guarantee(self, state: RuleState) -> str:
        if structured := state.signature.structured_class:
            return structured._guarantee(self._decision, self.max_missed, joint=False)
        return f"a mask misses at most {self.max_missed:.4g} of a row's positives, on average."

    def _scores(self, view: ResultView) -> Tensor:
        """Return the nonconformity score of the value 1 for each label, (P, L)."""
        if not callable(self.score):
            return label_scores(view, self.score)[0][..., 1]
        values = view.like_total(view.values(self.score)).where(view.out.total.isfinite(), torch.nan)
        return values.reshape(-1, 1) if is_categorical(view.out) else view.layout.flatten(values)


def _category_name(view: ResultView, category: int) -> str:
    """Name a category, which is an output, a class, or 2 × a binary label + its value."""
    if has_real_targets(view.out):
        return f"output {category}"
    if is_categorical(view.out) or view.layout.n_outputs == 1:
        return f"class {category}"
    return f"label {category // 2} = {category % 2}"


def _require_same_categories(state: RuleState, scores: Tensor) -> None:
    if (shape := state.category_shape) and math.prod(shape) != scores.shape[1] * scores.shape[2]:
        raise DataError(f"The rule was fitted for {shape[0]} labels, but is called with {scores.shape[1]}.")


def _require_coverable(scored: TargetScores, weights: Tensor, alpha: float, where: str, *, regression: bool) -> None:
    """Refuse an infinite threshold, unless it is for labels and the set of all classes reaches the coverage."""
    target_weights, n = scored.target_weights(weights), effective_size(scored.row_weights(weights))
    outside = weighted_mean(~scored.in_scope, target_weights)
    if (outside * n + 1) / (n + 1) > alpha + 1e-9:
        raise DataError(
            f"{outside:.1%} of the held-out targets{where} are OUT_OF_SCOPE, and nothing covers those, so a coverage "
            f"of {1 - alpha:.4g} cannot be guaranteed. Leave them out, for coverage among the rows that are in scope."
        )
    if regression:
        raise DataError(
            f"{weighted_mean(scored.scores.isinf(), target_weights):.0%} of the held-out targets{where} are missed by "
            "a prediction with a variance of 0, so no multiple of the standard deviation covers enough of them. Give "
            "the result a noise: variance= in decompose, or noise_std in a wrapper."
        )


def _refuse_options(out: StructuredResult, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise OptionError(f"{name} does not apply to {type(out).__name__}. Leave it out.")


def _fit_structured(
    rule: Rule, out: StructuredResult, targets: Any, alpha: float, weights: Any, groups: Any, *, joint: bool
) -> None:
    """Fit a rule on a result that scores its targets itself, as a detector's does, to miss a share α of a row's."""
    view, name = StructuredView.of_structured(out), out._target_name(rule._decision)
    a_row, plural = out._row_names
    target_rows, scores = out._target_scores(rule._decision, targets)
    by_row = RowIndex(TargetScores(target_rows, target_rows * 0, scores, torch.ones_like(scores)), len(view))

    def fit_group(rows: Tensor, row_weights: Tensor, where: str) -> GroupFit:
        scored = by_row.lookup(rows)[0]
        if joint:
            scored = scored.row_maxima(len(rows))
        counted = scored.row_weights(row_weights)
        rule._require_rows(counted, min_rows_conformal(alpha), f" with {name}{where}")
        threshold, shares = scored.threshold(row_weights, alpha), scored.target_weights(row_weights)
        if math.isinf(threshold.value):
            missed, n = weighted_mean(scored.scores.isinf(), shares), effective_size(counted)
            raise DataError(
                f"The model never proposes {missed:.1%} of {a_row}'s {name}{where}, so no threshold reaches {rule!r}. "
                f"The best share these rows can guarantee is {math.ceil(1000 * (missed * n + 1) / (n + 1)) / 1000}."
            )
        is_missed, n_rows = scored.scores > threshold.value + threshold.margin, f"{counted.count_nonzero():,} {plural}"
        missed = weighted_mean(is_missed, shares)
        if joint:
            return [threshold], f"it misses one or more of the {name} in {missed:.1%} of {n_rows}."
        pooled = weighted_mean(is_missed, row_weights[scored.rows])
        note = f"it misses {missed:.1%} of {a_row}'s {name}, on average over {n_rows}"
        return [threshold], f"{note}, and {pooled:.1%} of all the {name} in them."

    rule._calibrate(view, groups, weights, fit_group)
