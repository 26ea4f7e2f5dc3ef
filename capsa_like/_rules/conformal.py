"""Split conformal prediction: sets of classes, and intervals."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from .._core.labelled import Labelled, has_real_targets, is_categorical, log_probabilities
from .._errors import DataError, OptionError, check_choice, check_flag, check_share
from .nonconformity import (
    Entries,
    EntriesByRow,
    Feedback,
    Tracker,
    band,
    entries_of,
    label_scores,
    miss_scores,
    new_tracker,
    tracked,
)
from .reading import Reading, Score, checked_score, places
from .rule import Found, Limit, Rule, State, complement, rows_for_quantile, share_of, worth_of

_ROUNDING = 8 * torch.finfo(torch.float32).eps


class ConformalRule(Rule):
    """Sets of classes, or intervals, that hold the target with a chance of at least `coverage`.

    That chance is over the held-out rows and the new one, which must be exchangeable. Where a row has several
    outputs, it is the expected share of them that is covered.

    Args:
        coverage: that chance.
        by: "class" gives the promise to each class, and to each value of a binary label. "overall" gives it on
            average. `None` is "overall" for one prediction a row. On tokens and pixels it is "class", with one
            threshold for all the classes that have too few rows.
        score: "adaptive" for regularised adaptive sets. A field, a component or a function of the result scales the
            set, or takes the place of `total` in an interval. A function that is shaped as the sets is the
            nonconformity itself.
        allow_empty: whether a set may lack even the top class. Such sets are the smallest. An interval is never empty:
            at its narrowest it is one point.
        joint: whether the promise is that all of a row's outputs are covered at once.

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
    _implied: ClassVar[dict[str, Any]] = {"by": "overall", "allow_empty": True}

    def __init__(
        self,
        coverage: float = 0.9,
        *,
        by: Literal["class", "overall"] | None = None,
        score: Score = None,
        allow_empty: bool = False,
        joint: bool = False,
    ):
        if by is not None:
            check_choice("by", by, ["class", "overall"])
        if joint and by == "class":
            raise OptionError('joint=True covers whole rows, which have no one class. Leave out by="class".')
        self.coverage, self.by, self.score = check_share("coverage", coverage), by, checked_score(score)
        self.allow_empty, self.joint = check_flag("allow_empty", allow_empty), check_flag("joint", joint)

    def fit(
        self, out: Any, targets: Any, *, weights: Any = None, groups: Any = None, ignore_index: int | None = None
    ) -> Self:
        """Find the thresholds, and return the rule. It needs at least 1 / (1 − `coverage`) − 1 rows.

        Args:
            out: a result for held-out rows, or a model's bare logits.
            targets: those rows' targets. `OUT_OF_SCOPE` counts as a miss, or is left out if the promise is by class.
            weights: for each row, how much more common its kind will be later than it is here. Only the ratios matter.
            groups: each row's group, as a name or a number. The promise then holds within each group.
            ignore_index: a target that is left out. `None` takes the wrapper's.
        """
        reading = self._held_out(out, targets)
        labelled = Labelled.of(reading.out, targets, ignore_index=ignore_index)
        cells, miss = self._cells(reading), complement(self.coverage)
        every = self._entries(reading, labelled)
        held = self._always_held(labelled, every)
        if cells:
            every, held = every.some(every.in_scope), held[every.in_scope]
        by_row = EntriesByRow(every, len(reading))

        def find(rows: Tensor, row_weights: Tensor, where: str) -> Found:
            entries, index = by_row.select(rows)
            counted = entries.worst_of_each_row(len(rows)) if self.joint else entries
            self._require_rows(counted.row_weights(row_weights), rows_for_quantile(miss), where)
            limits, pooled = [counted.limit(row_weights, miss)], 0
            if cells:
                limits, pooled = self._by_class(entries, row_weights, limits[0], reading, math.prod(cells), where)
            elif math.isinf(limits[0].threshold):
                _require_coverable(counted, row_weights, miss, labelled.regression, where)
            reach = row_weights.new_tensor([limit.threshold + limit.margin for limit in limits])
            covered = ((entries.scores <= reach[entries.cells * bool(cells)]) | held[index]) & entries.in_scope
            return Found(limits, self._note(reading, entries, covered, row_weights, pooled))

        squeezed = labelled.target_axes < reading.out.prediction.ndim
        self._learn(reading, groups, weights, find, cells=cells, squeezed=squeezed)
        return self

    def __call__(self, out: Any, *, groups: Any = None) -> Tensor | Any:  # `Any` is the pair of an interval
        """Give each prediction its set of classes, or its interval.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            groups: each row's group, or one for all, if `fit` had groups.

        Returns:
            For real targets, `(lower, upper)`. For classes, a boolean mask that is shaped as `prediction`. For binary
            labels the mask has one more axis, for 0 and for 1. It is empty at padding, and full for NaN.
        """
        reading = self._read(state := self._fitted(), out)
        threshold, margin = self._limits(state, groups, len(reading))
        if has_real_targets(reading.out):
            return self._interval(reading, threshold + margin, margin > 0, state.get("squeezed", False))
        (scores, log_p), layout = label_scores(reading, self.score), reading.layout
        _require_cells(state, scores)
        reach = threshold + margin
        reach = reach if groups is None else reach.repeat_interleave(len(scores) // max(1, len(reading)), 0)
        inside = ~(scores.flatten(1) > reach).view_as(scores)
        if not self.allow_empty:
            inside.scatter_(-1, log_p.argmax(-1, keepdim=True), value=True)
        if is_categorical(reading.out):
            inside = layout.restore(inside[:, 0] & reading.real.reshape(-1, 1))
        else:
            inside = layout.restore(inside.movedim(-1, 0)).movedim(0, -1) & reading.real[..., None]
        return inside.to(reading.result.total.device)

    def update(self, out: Any, targets: Any, *, groups: Any = None, ignore_index: int | None = None) -> Self:
        """Follow drift: widen the sets for each of these rows that they missed, and narrow them a little for each hit.

        Coverage over all rows then holds in the long run, whatever the data does and whatever the sizes of the batches.
        That replaces the promise for the next row.

        Args:
            out: a result for rows whose targets have arrived.
            targets: those targets.
            groups: each row's group, or one for all, if `fit` had groups.
            ignore_index: a target that is left out. `None` takes the wrapper's.

        Returns:
            The rule itself.
        """
        with self._lock:
            reading = self._read(state := self._fitted(), out)
            if not len(reading):
                return self
            labelled = Labelled.of(reading.out, targets, ignore_index=ignore_index)
            entries, threshold = self._entries(reading, labelled, state), state["threshold"]
            entries = entries.worst_of_each_row(len(reading)) if self.joint else entries
            entries = entries.some(entries.in_scope) if state["cells"] else entries
            cell = entries.cells * bool(state["cells"])
            at = places(groups, state["groups"], len(reading))[entries.rows] * threshold.shape[1] + cell
            pair = (entries.rows * threshold.shape[1] + cell).unique(return_inverse=True)[1]
            shares = entries.mass / pair.bincount(entries.mass).clamp(min=1)[pair]
            feedback = Feedback(at, entries.scores - state["margin"].flatten()[at], shares)
            tracker = new_tracker(threshold, state["unit"])
            if state.keys() >= set(Tracker._fields):
                tracker = Tracker(*(state[name] for name in Tracker._fields))
            tracker = tracked(tracker, feedback, complement(self.coverage))
            self._state = state | tracker._asdict() | {"updates": state.get("updates", 0) + len(reading)}
        return self

    def _promise(self, state: State) -> str:
        what = "all of a row's targets are" if self.joint else "a target is"
        each = ", whatever its class" if state["cells"] else ", on average over all rows"
        if updates := state.get("updates"):
            return f"{what} covered {self.coverage:.4g} of the time in the long run{each}. Updates: {updates:,} rows."
        return f"{what} covered with a chance of at least {self.coverage:.4g}{each}."

    def _cells(self, reading: Reading) -> list[int]:
        """The shape of the thresholds. It is empty for a single one."""
        out, layout = reading.out, reading.layout
        if has_real_targets(out):
            if self.by == "class":
                raise OptionError(f'by="class" is for labels, but out has task={out.task!r}. Use groups.')
            return []
        if self.by == "overall" or self.joint or (self.by is None and layout.one_a_row):
            return []
        if self.by == "class" and layout.axis is None and not layout.one_a_row and reading.likelihood.has_class_axis():
            raise OptionError(f"The result does not say which axis of {layout.shape} has the labels. Pass class_dim.")
        return [layout.n_outputs] if is_categorical(out) else [layout.n_outputs, 2]

    def _entries(self, reading: Reading, labelled: Labelled, state: State | None = None) -> Entries:
        if labelled.regression:
            return entries_of(labelled, miss_scores(reading, labelled, self.score, self.coverage))
        scores = label_scores(reading, self.score)[0]
        if state:
            _require_cells(state, scores)
        return entries_of(labelled, scores)

    def _always_held(self, labelled: Labelled, entries: Entries) -> Tensor:
        """Which entries every set holds, as the top class."""
        if labelled.regression or self.allow_empty:
            return torch.zeros_like(entries.in_scope)
        log_p = log_probabilities(labelled.out, labelled.layout)
        return entries_of(labelled, torch.ones_like(log_p).scatter_(-1, log_p.argmax(-1, keepdim=True), 0)).scores == 0

    def _by_class(
        self, entries: Entries, weights: Tensor, overall: Limit, reading: Reading, count: int, where: str
    ) -> tuple[list[Limit], int]:
        """Also how many classes share a threshold. Large objects count both as one row and by their size."""
        miss, name = complement(self.coverage), _namer(reading)
        needed, sizes = rows_for_quantile(miss), entries.cells.bincount(minlength=count).tolist()

        def limit_of(part: Entries) -> Limit | None:
            enough = len(part.rows) >= needed and worth_of(part.row_weights(weights)) >= needed - 1e-9
            return max(part.limit(weights, miss), part.limit(weights, miss, each_alike=True)) if enough else None

        parts = entries.cells.argsort().split(sizes)
        limits = [limit_of(entries.some(part)) if len(part) >= needed else None for part in parts]
        if not (rare := [cell for cell, limit in enumerate(limits) if limit is None]):
            return list(filter(None, limits)), 0
        if self.by == "class":
            others = f" (and so for {len(rare) - 1} more)" * (len(rare) > 1)
            rows = entries.some(parts[rare[0]]).row_weights(weights)
            self._require_rows(rows, needed, f" of {name(rare[0])}{others}{where}")
        pool = entries.some(torch.cat([parts[cell] for cell in rare]))
        worst = max([overall.threshold, *pool.scores.tolist()])
        shared = limit_of(pool) or overall._replace(threshold=worst)
        return [limit or shared for limit in limits], len(rare)

    def _interval(self, reading: Reading, reach: Tensor, padded: Tensor, squeezed: bool) -> tuple[Tensor, Tensor]:
        lower, upper, unit = band(reading, self.score, self.coverage, on_host=False)
        reach, padded = (part.view(-1, *[1] * (lower.ndim - 1)).to(lower) for part in (reach, padded))
        half = reach * unit + padded * _ROUNDING * lower.abs()
        half = half.maximum((lower - upper) / 2)  # a negative threshold narrows the band to its middle at most
        lower = (lower - half).clamp(min=reading.likelihood.least_target)
        upper = (upper + half).maximum(lower)  # rounding and the clamp can put the lower end above it
        if squeezed and lower.shape != reading.layout.shape and (axis := reading.layout.axis) is not None:
            return lower.squeeze(axis), upper.squeeze(axis)
        return lower, upper

    def _note(self, reading: Reading, entries: Entries, covered: Tensor, weights: Tensor, pooled: int) -> str:
        judged = entries._replace(scores=(~covered).double())
        judged = judged.worst_of_each_row(len(weights)) if self.joint else judged
        rows = entries.row_weights(weights).count_nonzero()
        note = f"it covers {1 - share_of(judged.scores, judged.shares(weights)):.1%} of the targets of {rows:,} rows."
        scored, covered = entries.some(entries.in_scope), covered[entries.in_scope]
        if has_real_targets(reading.out) or not len(covered):
            return note
        mass = scored.mass * weights[scored.rows]
        shares = (scored.cells.bincount(mass * covered) / scored.cells.bincount(mass)).nan_to_num(2)
        worst = int(shares.argmin())
        note += f" Its worst class is {_namer(reading)(worst)}, with {shares[worst]:.1%} of "
        note += f"{scored.mass[scored.cells == worst].sum():,.0f} covered."
        return note + f" Classes with too few rows share one threshold: there are {pooled:,}." * bool(pooled)


def _namer(reading: Reading) -> Callable[[int], str]:
    if is_categorical(reading.out):
        return lambda cell: f"class {cell}"
    return lambda cell: f"label {cell // 2} = {cell % 2}" if reading.layout.n_outputs > 1 else f"class {cell}"


def _require_cells(state: State, scores: Tensor) -> None:
    if state["cells"] and math.prod(state["cells"]) != scores.shape[1] * scores.shape[2]:
        raise DataError(f"The rule was fitted for {state['cells'][0]} labels, but is called with {scores.shape[1]}.")


def _require_coverable(entries: Entries, weights: Tensor, miss: float, regression: bool, where: str) -> None:
    """The threshold is infinite. For labels that gives every class, which covers all but what is out of scope."""
    shares, worth = entries.shares(weights), worth_of(entries.row_weights(weights))
    if ((outside := share_of(~entries.in_scope, shares)) * worth + 1) / (worth + 1) > miss + 1e-9:
        raise DataError(
            f"{outside:.1%} of the held-out targets{where} are OUT_OF_SCOPE, and nothing covers those, so a coverage "
            f"of {1 - miss:.4g} cannot be promised. Leave them out, for a promise among the rows that are in scope."
        )
    if regression:
        raise DataError(
            f"{share_of(entries.scores.isinf(), shares):.0%} of the held-out targets{where} are missed by a prediction "
            "with a variance of 0, so no multiple of the standard deviation covers enough of them. Give the result a "
            "noise: variance= in decompose, or noise_std in a wrapper."
        )
