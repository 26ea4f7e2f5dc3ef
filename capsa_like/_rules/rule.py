"""A rule is a threshold on a score: one for each group of rows, and in some rules for each class.

Thresholds with finite-sample guarantees, from the scores of held-out rows.

What the rules and the monitor share: a fit that knows which results it holds for, and that can be saved.
"""

import inspect
import math
import threading
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._core.labelled import require_known
from .._core.learnt_rows import learnt_sets
from .._data.batches import is_array
from .._data.checks import optimism_of
from .._errors import DataError, NotFittedError, OptionError, WrongTypeError
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput, require_same_fit, with_fields
from .._runtime import files, registry
from .._text.generation import is_text, origin_of
from .._tools.canvas import Decision, Mark
from .reading import Reading, Score, TextReading, groups_of, places, weights_of

State = dict[str, Any]
"""Values that JSON can hold, and arrays. The keys are part of the saved format. A change replaces the whole dict."""


class Fitted:
    score: Score
    _state: State | None = None
    _implied: ClassVar[dict[str, Any]] = {}
    """Of options that an older release lacked, the values that give what it did."""
    _reads_text: ClassVar[bool] = False
    _judges_familiarity: ClassVar[bool] = False
    """Whether it needs the `epistemic` and `novelty` of held-out rows to be like those of new ones."""

    def __init_subclass__(cls, *, abstract: bool = False) -> None:
        if registry.home_of(cls) is None and not abstract:
            registry.register("rule", cls.__name__, cls)
            registry.pickled(cls)

    @property
    def _lock(self) -> threading.Lock:
        """Held by whatever replaces the state with a function of itself."""
        return vars(self).setdefault("_mutex", threading.Lock())

    def _fitted(self) -> State:
        if (state := self._state) is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call .fit on held-out rows first.")
        return state

    def _keep(self, reading: Reading, state: State) -> None:
        origin = [reading.out.method, sorted(reading.out.components)]
        with self._lock:
            known = {"kind": _kind(reading, reading.mask), "origin": origin, "bare": reading.bare}
            self._state = known | {"measure": reading.out.measure, "fit_id": reading.out.fit_id} | state

    def _held_out(self, out: Any, targets: Any = None, mask: Any = None, *, labels: bool = False) -> Reading:
        if is_text(out):
            return self._text(out, mask)
        reading = Reading.held_out(out, targets, mask, labels=labels)
        alone = reading.out.novelty is not None and reading.out.total.isnan().all()  # a regression with no noise
        require_known(reading.out, score="novelty" if alone else "total")
        return replace(reading, optimism=self._optimism(reading.out))

    def _optimism(self, out: UncertaintyOutput) -> float:
        """How many times larger the errors on new rows are than on these, if the wrapper learnt from them."""
        found = [("validation data", optimism_of(out))]
        for rows in learnt_sets(out):
            unusable = rows.optimism is None or (rows.is_reference and self._judges_familiarity)
            found.append((rows.name, math.inf if unusable else rows.optimism or 1.0))
        name, optimism = max(found, key=lambda pair: pair[1])
        if math.isinf(optimism):
            raise DataError(
                f"The wrapper learnt from these very rows, as its {name}. They look safer than new rows will, so "
                f"{type(self).__name__} would break its promise. Fit it on other rows. The wrapper's validation data "
                "will do if the wrapper had training data too."
            )
        return optimism

    def _read(self, state: State, out: Any, mask: Any = None) -> Reading:
        reading = self._read_same_kind(state, out, mask)
        require_same_fit(repr(self), state.get("fit_id", ""), reading.out.fit_id)
        return reading

    def _read_same_kind(self, state: State, out: Any, mask: Any) -> Reading:
        if is_text(out):
            if (kind := _kind(text := self._text(out, mask), None)) != state["kind"]:
                raise DataError(f"{self!r} was fitted for {state['kind']}, but is called with {kind}.")
            return text
        if is_array(out) != (state["bare"] is not None):
            fitted = "a wrapper's result" if state["bare"] is None else "bare logits"
            raise WrongTypeError(f"{self!r} was fitted on {fitted}, but is called with a {type(out).__name__}.")
        reading = Reading.of(out, state["bare"], mask)
        if state["origin"] is None:  # from before 0.6, whose thresholds were found with any padding counted
            reading = replace(reading, out=with_fields(reading.out, mask=None))
        own = reading.out
        kinds = [_kind(reading, mask), *([] if own.mask is None else [_kind(reading, True), _kind(reading, None)])]
        if state["kind"] not in kinds:
            raise DataError(f"{self!r} was fitted for {state['kind']}, but is called with {kinds[0]}.")
        if (measure := state.get("measure", "entropy")) != own.measure:
            raise DataError(f"{self!r} was fitted under measure={measure!r}, but is called under {own.measure!r}.")
        method, components = state["origin"] or ("", sorted(own.components))
        if components != sorted(own.components) or (method and own.method and method != own.method):
            raise DataError(
                f"{self!r} was fitted on a result of {method or components}, but is called with one of "
                f"{own.method or list(own.components)}. It holds only for the wrapper of its fit."
            )
        return reading

    def _text(self, gen: Any, mask: Any) -> Reading:
        if not self._reads_text:
            raise WrongTypeError(f"{type(self).__name__} does not take generated text. Use AbstentionRule.")
        return TextReading.of_text(gen, mask)

    def save(self, path: files.FilePath) -> None:
        """Write the options and the fitted state to one safetensors file, for [`load`][capsa_like.load].

        A `score` that is a function is not saved, so pass it to `load` again.

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        state, kind = self._fitted(), self._stored_class()
        options = {name: getattr(self, name) for name in inspect.signature(kind).parameters}
        options |= {"score": {"function": _name(self.score)}} if callable(self.score) else {}
        arrays = {name: torch.as_tensor(own, device="cpu") for name, own in state.items() if is_array(own)}
        facts = {name: own for name, own in state.items() if name not in arrays}
        files.save(path, {"rule": kind.__name__, "options": options, **facts}, arrays)

    def _restore(self, state: State) -> None:
        """Arrays come back from a file as tensors."""
        self._state = state

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mutex"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Pickles hold the attributes by name. Before 0.9, the fit was three of them."""
        own = self._defaults() | self._implied | attributes
        fitted, older = (
            own.pop("_fitted", None),
            {"margin": own.pop("_margin", 0.0), "origin": own.pop("_origin", None)},
        )
        vars(self).update(own)
        if fitted:
            self._restore({"kind": fitted[0], "threshold": fitted[1], **older})

    @classmethod
    def _stored_class(cls) -> Any:
        return next(kind for kind in cls.__mro__ if registry.home_of(kind) is None)

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {option.name: option.default for option in inspect.signature(cls._stored_class()).parameters.values()}

    def __repr__(self) -> str:
        given = ((name, value) for name, value in vars(self).items() if name[0] != "_")
        shown = (f"{name}={_name(value)}" for name, value in given if value is not None and value is not False)
        return f"{type(self).__name__}({', '.join(shown)})"


@registry.reader("rule")
def _loaded(contents: dict[str, Any], tensors: dict[str, Tensor], _: Any, callables: dict[str, Any]) -> Fitted:
    kind = registry.lookup("rule", contents.pop("rule"))
    options = kind._implied | contents.pop("options")
    function = options["score"]["function"] if isinstance(options.get("score"), dict) else None
    if function and not callable(callables.get("score")):
        raise WrongTypeError(f"Its score was the function {function}, which no file holds. Pass it to load as score=.")
    if unwanted := callables.keys() - ({"score"} if function else set()):
        raise WrongTypeError(f"The file holds a {kind.__name__} that takes no {min(unwanted)}.")
    rule = kind(**options | callables)
    rule._restore(contents | tensors)
    return rule


def _name(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)


def _kind(reading: Reading, mask: Any) -> str:
    """What a threshold's meaning depends on. The numbers of tokens or pixels may vary.

    Saved rules hold this text and are compared with it, so its wording is part of their format.
    """
    if isinstance(reading, TextReading):
        return origin_of(reading.given)
    out = reading.out
    varies = reading.likelihood.classes_vary or (reading.likelihood.family is Family.BERNOULLI and out.logits.ndim > 2)
    count = 1 if varies else reading.layout.n_outputs
    return f"task={out.task!r}, {count} outputs on {out.logits.ndim} axes and {'no' if mask is None else 'a'} mask"


_MOST_STARTS = 5
_TESTS = 200
_ROUNDING, _TIED, _WIDEST = 1e-5, 1e-3, 0.05  # of the threshold
_STAKES = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8)


class Limit(NamedTuple):
    threshold: float
    margin: float
    """A score within this of the threshold is tied with it."""
    unit: float
    """A small part of the scores' spread."""


def _limit(scores: Tensor, threshold: float) -> Limit:
    finite = scores[scores.isfinite()]
    spread = float((finite - finite.median()).abs().mean()) / 2
    return Limit(threshold, tie_margin(scores, threshold), spread if spread > 0 else 1.0)


def complement(share: float) -> float:
    """Of the share as it was typed, so that 1 − 0.9 is a tenth."""
    return float(1 - Fraction(str(share)))


def tie_margin(scores: Tensor, threshold: float) -> float:
    """How far a score may be from the threshold and count as equal to it.

    One input's score differs by rounding between a batch and a single row. Where many rows share the threshold's
    score, that would move them all across it, so the margin reaches half way to the next score that differs.
    """
    if math.isinf(threshold):
        return 0.0
    least, distances = _ROUNDING * abs(threshold), (scores - threshold).abs()
    if (distances <= least).sum() < max(3, len(scores) / 200):
        return least
    others = distances[distances > _TIED * abs(threshold)]
    return min(_WIDEST * abs(threshold), float(others.min()) / 2 if len(others) else math.inf)


def rows_for_quantile(miss: float) -> int:
    return math.ceil(1 / miss - 1 - 1e-9)


def conformal_limit(scores: Tensor, weights: Tensor, rows: float, miss: float) -> Limit:
    """The least t for which (the weight of the scores above t + 1) / (rows + 1) ≤ miss.

    The weights sum to `rows`, and one row's to at most 1. A new row's expected weight above t is then at most `miss`
    (conformal risk control), as it is counted with the heaviest weight. With one score for each row and equal weights,
    t is the usual ⌈(n + 1)(1 − miss)⌉-th smallest.
    """
    ordered, order = scores.sort(descending=True)
    allowed = miss * (rows + 1) - 1 + 1e-9
    return _limit(scores, float(ordered[(weights[order].cumsum(0) <= allowed).sum().clamp(max=len(scores) - 1)]))


def rows_for_risk(max_error: float, doubt: float) -> int:
    """How many rows without an error show that the rate is at most `max_error`, but for a chance of `doubt`."""
    return math.ceil(math.log(doubt) / math.log1p(-max_error))


def selective_limit(scores: Tensor, wrong: Tensor, weights: Tensor, max_error: float, doubt: float) -> Limit:
    """The largest t found for which rows with a score below t err at most `max_error` often. −∞ if there is none.

    Given the (k + 1)-th smallest score, the rows below it are a sample of those that it would accept, so an exact
    binomial test applies, or with weights a bet. The tests run by rising k, and a level that passes one is carried to
    the next. A few starting points each add a share of `doubt`, so that one early error does not end the search. Any
    false claim then has a chance of at most `doubt` (the fallback procedure of Wiens). The plan depends on n alone.

    If all n rows pass, t is just above their largest score, since they say nothing of rows that are more doubtful
    still. The test holds there too: should such a t be unsafe, all n rows lie below the largest unsafe threshold, and
    are a sample of those that it accepts.
    """
    n, (ordered, order) = len(scores), scores.sort()
    count = next(m for m in range(_MOST_STARTS, 0, -1) if rows_for_risk(max_error, doubt / m) * 2 ** (m - 1) <= n)
    fewest = rows_for_risk(max_error, doubt / count)
    starts = [round(fewest * (n / fewest) ** (step / count)) for step in range(count)]
    errors, level, best = [0, *wrong[order].cumsum(0).tolist()], 0.0, -math.inf
    bets = None if weights.min() == weights.max() else _betting_p_values(wrong[order], weights[order], max_error)
    above_all = float(ordered[-1]) + max(_WIDEST * abs(float(ordered[-1])), 1e-30)
    for k in sorted({*starts, *range(n, fewest, -math.ceil(n / _TESTS))}):
        level += starts.count(k) * doubt / count
        threshold = above_all if k == n else float(ordered[k])
        below = threshold - tie_margin(ordered, threshold)
        accepted = n if k == n else int(torch.searchsorted(ordered, below))  # fewer than k, under ties
        if level and (bets[accepted] if bets else _binomial_cdf(errors[accepted], accepted, max_error)) <= level:
            best = threshold
        else:
            level = 0.0
    return _limit(scores, best)


def _betting_p_values(wrong: Tensor, weights: Tensor, max_error: float) -> list[float]:
    """For the first 0 to n rows, against a weighted error rate above `max_error`.

    Under that, a gain of w (max_error − wrong) has a mean of at most 0. So the product of (1 + stake × gain), with the
    gains scaled to stay above −1, has a mean of at most 1, and Markov's inequality makes its inverse a p-value.
    """
    gains = weights / weights.max() * (max_error - wrong.double()) / (1 - max_error)
    wealth = (gains[:, None] * gains.new_tensor(_STAKES)).log1p().cumsum(0).logsumexp(1) - math.log(len(_STAKES))
    return [1.0, *(-wealth).exp().tolist()]


def _binomial_cdf(count: int, trials: int, p: float) -> float:
    outcomes = torch.arange(count + 1, dtype=torch.float64, device="cpu")
    ways = math.lgamma(trials + 1) - (outcomes + 1).lgamma() - (trials - outcomes + 1).lgamma()
    return float((ways + outcomes * math.log(p) + (trials - outcomes) * math.log1p(-p)).exp().sum())


class Found(NamedTuple):
    """In one group's held-out rows."""

    limits: list[Limit]
    note: str
    """What they do to those rows, for `summary`."""


class Rule(Fitted, abstract=True):
    """Its state has each field of `Limit` as a tensor (groups, cells)."""

    _decision: ClassVar[Decision]

    @property
    def threshold_(self) -> Any:
        """The threshold on the rule's score: a number, or a tensor by class. With groups, a dict of those."""
        state = self._fitted()
        each = [row.view(state["cells"]).clone() if state["cells"] else float(row) for row in state["threshold"]]
        return each[0] if state["groups"] is None else dict(zip(state["groups"], each, strict=True))

    def summary(self) -> str:
        """The promise, and what the rule does to the held-out rows, in plain words."""
        state = self._fitted()
        within = " That holds within each group." * (state["groups"] is not None)
        weighted = " That holds for the mix of rows that the weights describe." * state["weighted"]
        return "\n".join([f"{self!r}: {self._promise(state)}{within}{weighted}", *state["notes"]])

    def _promise(self, state: State) -> str:
        raise NotImplementedError

    def _mark(self, out: Any) -> Mark:
        """What a plot of this result can draw of the rule."""
        if (state := self._fitted())["groups"] is not None:
            raise OptionError(f"{self!r} has a threshold for each group, but a plot shows one. Fit it on one group.")
        return self._placed(Mark(type(self).__name__, self._decision), state, self._read(state, out))

    def _placed(self, mark: Mark, state: State, reading: Reading) -> Mark:
        """With the threshold, if that is on a number of each row that has a name."""
        return mark

    def _learn(
        self, reading: Reading, groups: Any, weights: Any, find: Callable[[Tensor, Tensor, str], Found], **facts: Any
    ) -> None:
        """Call `find` for each group, with the indices of its rows, their weights (all above 0), and its name."""
        n_rows, each = len(reading), None if groups is None else groups_of(groups, len(reading))
        names = None if each is None else list(dict.fromkeys(each))
        row_weights, at = weights_of(weights, n_rows), places(each, names, n_rows)
        wheres = [""] if names is None else [f" in group {name!r}" for name in names]
        members = [rows[row_weights[rows] > 0] for rows in at.argsort(stable=True).split(at.bincount().tolist())]
        found = [find(rows, row_weights[rows], where) for rows, where in zip(members, wheres, strict=True)]
        limits = row_weights.new_tensor([group.limits for group in found]).unbind(-1)
        notes = [f"On the held-out rows{where}, {group.note}" for where, group in zip(wheres, found, strict=True)]
        state = {"groups": names, "weighted": weights is not None, "cells": [], "notes": notes}
        self._keep(reading, state | dict(zip(Limit._fields, limits, strict=True)) | facts)

    def _restore(self, state: State) -> None:
        if "groups" not in state:  # before 0.9, a rule had one threshold
            threshold = float(state["threshold"])
            limit = Limit(threshold, state.get("margin", 0.0), abs(threshold) / 4 if 0 < threshold < math.inf else 1)
            limits = torch.tensor([[limit]], dtype=torch.float64, device="cpu").unbind(-1)
            plain: State = {"origin": None, "bare": None, "groups": None, "weighted": False, "cells": [], "notes": []}
            state = plain | state | dict(zip(Limit._fields, limits, strict=True))
        super()._restore(state)

    def _limits(self, state: State, groups: Any, rows: int) -> tuple[Tensor, Tensor]:
        """The thresholds and the margins, (rows, cells). Without groups, all rows share one."""
        if groups is None and state["groups"] is None:
            return state["threshold"], state["margin"]
        at = places(groups, state["groups"], rows)
        return state["threshold"][at], state["margin"][at]

    def _require_rows(self, weights: Tensor, needed: int, where: str) -> None:
        """Rows count by their weight, against the heaviest."""
        rows = int(weights.count_nonzero())
        if (worth := worth_of(weights)) < needed - 1e-9:
            weighed = f", which count as {worth:.1f} of the heaviest" * (worth < rows)
            raise DataError(
                f"{self!r} needs at least {needed:,} held-out rows{where} to keep its promise, but there "
                f"{'is' if rows == 1 else 'are'} {rows:,}{weighed}. Pass more rows, or ask for less."
            )

    def _quantile_of_rows(self, scores: Tensor, weights: Tensor, miss: float, where: str) -> Limit:
        self._require_rows(weights, rows_for_quantile(miss), where)
        used = weights > 0
        return conformal_limit(scores[used], weights[used] / weights.max(), worth_of(weights), miss)


def worth_of(weights: Tensor) -> float:
    return float(weights.sum() / weights.max()) if weights.any() else 0.0


def share_of(marked: Tensor, weights: Tensor) -> float:
    return float((marked * weights).sum() / weights.sum())


def require_finite_scores(scores: Tensor) -> Tensor:
    if rows := scores.isfinite().logical_not().nonzero()[:, 0].tolist():
        raise DataError(f"The score is NaN or infinite in {len(rows)} held-out rows, first in row {rows[0]}.")
    return scores
