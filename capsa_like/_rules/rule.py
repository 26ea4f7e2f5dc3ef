"""The base classes of the rules, and their saved format.

`Calibrated` is whatever is fitted on a calibration set: the rules and the drift monitor. Its guarantee holds only for
results like those of the fit, so it refuses any other. A `Rule` is a threshold on a score: one for each group of rows,
and in `ConformalRule` for each category, such as a class (Mondrian conformal prediction).
"""

import inspect
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from .._core.labelled import require_aligned, require_finite_scores
from .._core.learnt_rows import overlapping_sets
from .._core.structured import StructuredResult
from .._data.batches import is_array
from .._data.checks import optimism_of
from .._errors import DataError, NotFittedError, OptionError, WrongTypeError
from .._kernel.output import UncertaintyOutput, require_same_fit, with_fields, with_row_axis
from .._runtime import files, registry
from .._text.generation import is_generation
from .._tools.canvas import Decision, Mark
from .result_view import (
    BareFormat,
    Group,
    ResultView,
    Score,
    StructuredView,
    TextView,
    group_indices,
    parse_groups,
    parse_weights,
)
from .thresholds import Threshold, Tracker, effective_size

State = TypeVar("State")

GroupFit = tuple[list[Threshold], str]
"""One group's thresholds, and a note for `summary` on what they do to its calibration rows."""


@registry.stored_as("kind", "origin", "bare", "measure", "fit_id")
@dataclass(frozen=True)
class Signature:
    """What kind of result a fit holds for. The defaults stand for what older releases did not record."""

    kind: str
    """See `ResultView.kind`."""
    origin: list[Any] | None = None
    """The wrapper's method, and the sorted names of its components."""
    bare: BareFormat | None = None
    measure: str = "entropy"
    fit_id: str = ""

    @classmethod
    def of(cls, view: ResultView) -> "Signature":
        out = view.out
        origin = [out.method, sorted(out.components)]
        return cls(view.kind(masked=view.has_user_mask), origin, view.bare, out.measure, out.fit_id)

    @property
    def structured_class(self) -> type[StructuredResult] | None:
        """The class of the results, if they are structured. Their `kind` is the name under which it is registered."""
        return registry.find("class", self.kind)


class Calibrated(Generic[State]):
    """Something that is fitted on a calibration set. Its state is immutable, and an update replaces it whole."""

    score: Score
    _state: State | None = None
    _old_defaults: ClassVar[dict[str, Any]] = {}
    """For options that an older release lacked, the values that give what it did."""
    _takes_text: ClassVar[bool] = False
    _detects_ood: ClassVar[bool] = False
    """Whether it needs the `epistemic` and `novelty` of calibration rows to be like those of new ones."""

    def __init_subclass__(cls, *, abstract: bool = False) -> None:
        super().__init_subclass__()
        if registry.home_of(cls) is None and not abstract:
            registry.register("rule", cls.__name__, cls)
            registry.pickled(cls)

    @property
    def _lock(self) -> threading.Lock:
        """The lock that is held while the state is replaced."""
        return vars(self).setdefault("_mutex", threading.Lock())

    def _fitted(self) -> State:
        if (state := self._state) is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call .fit on held-out rows first.")
        return state

    def _calibration_view(self, out: Any, targets: Any = None, mask: Any = None, *, binary: bool = False) -> ResultView:
        """Check and view the result that `fit` was given."""
        if is_generation(out):
            return self._text_view(out, mask)
        require_aligned(out, targets)
        if isinstance(out, StructuredResult):
            if not self._detects_ood:
                raise WrongTypeError(f"{type(self).__name__} does not take {type(out).__name__}. Use RiskRule.")
            if targets is not None or mask is not None:
                raise OptionError(f"On {type(out).__name__}, {type(self).__name__} takes no targets and no mask.")
            view: ResultView = StructuredView.of_structured(out)
        else:
            view = ResultView.infer(out, targets, mask, binary=binary)
        if not self._detects_ood:
            view.likelihood.require_targets(type(self).__name__)
        only_novelty = view.out.novelty is not None and view.out.total.isnan().all()  # a regression with no noise
        require_finite_scores(view.out, score="novelty" if only_novelty else "total")
        return replace(view, optimism=self._optimism(view))

    def _optimism(self, view: ResultView) -> float:
        """Return how many times larger the errors on new rows are than on these: 1 unless the wrapper learnt from them.

        Raise if it did, and no such ratio can correct for that.
        """
        candidates = [("validation data", optimism_of(view.out))]
        for rows in overlapping_sets(view.out):
            if rows.optimism is None or (rows.is_reference and self._detects_ood):
                candidates.append((rows.name, math.inf))
            else:
                candidates.append((rows.name, rows.optimism or 1.0))
        name, optimism = max(candidates, key=lambda pair: pair[1])
        if math.isinf(optimism):
            raise DataError(
                f"The wrapper learnt from these very rows, as its {name}. Their scores are optimistic, so "
                f"{type(self).__name__} would break its guarantee. {view.calibration_advice}"
            )
        return optimism

    def _view(self, signature: Signature, out: Any, mask: Any = None) -> ResultView:
        """View a new result, and refuse it if the fit does not hold for it."""
        if is_generation(out):
            view = self._text_view(out, mask)
        elif isinstance(out, StructuredResult):
            view = StructuredView.of_structured(out)
        elif is_array(out) != (signature.bare is not None):
            fitted_on = "a wrapper's result" if signature.bare is None else "bare logits"
            raise WrongTypeError(f"{self!r} was fitted on {fitted_on}, but is called with a {type(out).__name__}.")
        else:
            view = ResultView.of(out, signature.bare, mask)
            if signature.origin is None and mask is None:  # before 0.6, a result's padding counted in the threshold
                view = replace(view, out=with_fields(view.out, mask=None))
        kind = view.kind(masked=mask is not None)
        # A result that carries its mask suits a fit with a mask or without.
        carries_mask = view.out.mask is not None and view.on_device.mask is not None
        if signature.kind != kind and not (carries_mask and signature.kind == view.kind(masked=mask is None)):
            message = f"{self!r} was fitted for {signature.kind}, but is called with {kind}."
            if with_row_axis(view.on_device) is not view.on_device:
                message = "out is one row without its row axis. Index it with a slice, as in out[:1]."
            raise DataError(message)
        if not isinstance(view, TextView):
            self._require_same_wrapper(signature, view.out)
        require_same_fit(repr(self), signature.fit_id, view.out.fit_id)
        return view

    def _require_same_wrapper(self, signature: Signature, out: UncertaintyOutput) -> None:
        if (measure := signature.measure) != out.measure:
            raise DataError(f"{self!r} was fitted under measure={measure!r}, but is called under {out.measure!r}.")
        method, components = signature.origin or ("", sorted(out.components))
        if components != sorted(out.components) or (method and out.method and method != out.method):
            raise DataError(
                f"{self!r} was fitted on a result of {method or components}, but is called with one of "
                f"{out.method or list(out.components)}. It holds only for the wrapper of its fit."
            )

    def _text_view(self, generation: Any, mask: Any) -> ResultView:
        if not self._takes_text:
            raise WrongTypeError(f"{type(self).__name__} does not take generated text. Use AbstentionRule.")
        if mask is not None:
            raise OptionError("Generated text has its own mask. Leave mask out.")
        return TextView.of_text(generation)

    def save(self, path: files.FilePath) -> None:
        """Write the options and the fitted state to one safetensors file, for [`load`][capsa_like.load].

        A `score` that is a function is not saved, so pass it to `load` again.

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        stored, cls = self._to_stored(self._fitted()), self._library_class()
        options = {name: getattr(self, name) for name in inspect.signature(cls).parameters}
        if callable(self.score):
            options["score"] = {"function": _name_of(self.score)}
        tensors = {key: torch.as_tensor(value, device="cpu") for key, value in stored.items() if is_array(value)}
        plain = {key: value for key, value in stored.items() if key not in tensors}
        files.save(path, {"rule": cls.__name__, "options": options, **plain}, tensors)

    def _to_stored(self, state: State) -> dict[str, Any]:
        """Flatten the state into arrays and JSON values, under the keys that files and pickles have."""
        raise NotImplementedError

    def _from_stored(self, stored: dict[str, Any]) -> State:
        """Rebuild the state that any release stored. Arrays come back from a file as tensors."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name != "_mutex"}
        if (state := self._state) is not None:
            attributes["_state"] = self._to_stored(state)
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        options = inspect.signature(self._library_class()).parameters
        defaults = {name: option.default for name, option in options.items()}
        attributes = defaults | self._old_defaults | attributes
        stored = attributes.pop("_state", None)
        # Before 0.9, a pickle had no `_state`, but `_fitted` = (kind, threshold), `_margin` and `_origin`.
        before_0_9 = {"margin": attributes.pop("_margin", 0.0), "origin": attributes.pop("_origin", None)}
        if fitted := attributes.pop("_fitted", None):
            stored = {"kind": fitted[0], "threshold": fitted[1], **before_0_9}
        vars(self).update(attributes, _state=None if stored is None else self._from_stored(stored))

    @classmethod
    def _library_class(cls) -> Any:
        """Return this class or, for a user's subclass, the library's class that it is saved as."""
        return next(base for base in cls.__mro__ if registry.home_of(base) is None)

    def __repr__(self) -> str:
        options = ((name, value) for name, value in vars(self).items() if not name.startswith("_"))
        shown = (f"{name}={_name_of(value)}" for name, value in options if value is not None and value is not False)
        return f"{type(self).__name__}({', '.join(shown)})"


@registry.reader("rule")
def _load(contents: dict[str, Any], tensors: dict[str, Tensor], _: Any, callables: dict[str, Any]) -> Calibrated[Any]:
    cls = registry.lookup("rule", contents.pop("rule"))
    options = cls._old_defaults | contents.pop("options")
    function = options["score"]["function"] if isinstance(options.get("score"), dict) else None
    if function and not callable(callables.get("score")):
        raise WrongTypeError(f"Its score was the function {function}, which no file holds. Pass it to load as score=.")
    if unwanted := callables.keys() - ({"score"} if function else set()):
        raise WrongTypeError(f"The file holds a {cls.__name__} that takes no {min(unwanted)}.")
    rule = cls(**options | callables)
    rule._state = rule._from_stored(contents | tensors)
    return rule


def _name_of(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)


@registry.stored_as(
    "threshold", "margin", "unit", "groups", "weighted", "cells", "notes", "novelty", "default", "squeezed", "updates",
    "residual_shape",
)  # fmt: skip
@dataclass(frozen=True)
class RuleState:
    """A fitted rule. Its three tensors are (groups, categories).

    A score within `margin` of the `threshold` is tied with it, and `unit` scales the steps of `ConformalRule.update`.
    """

    threshold: Tensor
    margin: Tensor
    unit: Tensor
    groups: list[Group] | None = None
    weighted: bool = False
    category_shape: Sequence[int] = ()
    """[classes], [labels, 2], or the shape of a row's real targets. It is empty if a group has one threshold."""
    notes: Sequence[str] = ()
    uses_novelty: bool = False
    """Whether `AbstentionRule`'s score includes `novelty`."""
    default_score: str | None = None
    """The field that `NoveltyRule` takes where its `score` is `None`."""
    squeezed: bool = False
    """Whether `ConformalRule`'s targets lacked the prediction's axis of outputs, so that its intervals do too."""
    n_updates: int = 0
    """The number of rows that `ConformalRule.update` has had."""
    residual_shape: str = ""
    """The results' `residual_shape`, which `ConformalRule`'s intervals follow. If it is empty, they are symmetric."""
    tracker: Tracker | None = None
    signature: Signature = Signature("")

    def per_row(self, groups: Any, n_rows: int) -> tuple[Tensor, Tensor]:
        """Return the thresholds and the margins, (rows, categories). Without groups, one row stands for all."""
        if groups is None and self.groups is None:
            return self.threshold, self.margin
        index = group_indices(groups, self.groups, n_rows)
        return self.threshold[index], self.margin[index]


class Rule(Calibrated[RuleState], abstract=True):
    """Thresholds on a score, fitted separately for each group of rows."""

    _decision: ClassVar[Decision]

    @property
    def threshold_(self) -> Any:
        """The threshold on the rule's score: a number, or a tensor by class or output. Groups give a dict of those."""
        state = self._fitted()
        by_group = [
            row.view(state.category_shape).clone() if state.category_shape else float(row) for row in state.threshold
        ]
        return by_group[0] if state.groups is None else dict(zip(state.groups, by_group, strict=True))

    def summary(self) -> str:
        """Describe the guarantee, and what the rule does to the held-out rows, in plain words."""
        state = self._fitted()
        guarantee = f"{self!r}: {self._guarantee(state)}"
        if state.groups is not None:
            guarantee += " That holds within each group."
        if state.weighted:
            guarantee += " That holds for the mix of rows that the weights describe."
        return "\n".join([guarantee, *state.notes])

    def _guarantee(self, state: RuleState) -> str:
        raise NotImplementedError

    def _mark(self, out: Any) -> Mark:
        """Return what a plot of this result can draw of the rule."""
        if (state := self._fitted()).groups is not None:
            raise OptionError(f"{self!r} has a threshold for each group, but a plot shows one. Fit it on one group.")
        return self._with_threshold(Mark(type(self).__name__, self._decision), state, self._view(state.signature, out))

    def _with_threshold(self, mark: Mark, state: RuleState, view: ResultView) -> Mark:
        """Add the threshold to a plot's mark, if it is on a score that a plot's axis can show."""
        return mark

    def _calibrate(
        self, view: ResultView, groups: Any, weights: Any, fit: Callable[[Tensor, Tensor, str], GroupFit], **fields: Any
    ) -> None:
        """Fit each group, and set the state, with these further `fields` of `RuleState`.

        `fit` gets the indices of a group's rows, their weights (all above 0), and a phrase that names it in messages.
        """
        labels = None if groups is None else parse_groups(groups, len(view))
        names = None if labels is None else list(dict.fromkeys(labels))
        row_weights, index = parse_weights(weights, len(view)), group_indices(labels, names, len(view))
        thresholds, notes = [], []
        for number, rows in enumerate(index.argsort(stable=True).split(index.bincount().tolist())):
            rows = rows[row_weights[rows] > 0]
            where = "" if names is None else f" in group {names[number]!r}"
            of_group, note = fit(rows, row_weights[rows], where)
            thresholds.append(of_group)
            notes.append(f"On the held-out rows{where}, {note}")
        value, margin, unit = row_weights.new_tensor(thresholds).unbind(-1)
        state = RuleState(value, margin, unit, names, weights is not None, notes=notes, **fields)
        with self._lock:
            self._state = replace(state, signature=Signature.of(view))

    def _require_rows(self, weights: Tensor, needed: int, where: str) -> None:
        """Refuse a calibration set whose effective size is too small for the guarantee."""
        if (size := effective_size(weights)) < needed - 1e-9:
            n_rows = int(weights.count_nonzero())
            weighted = f", which count as {size:.1f} of the heaviest" if size < n_rows else ""
            raise DataError(
                f"{self!r} needs at least {needed:,} held-out rows{where} for its guarantee, but there "
                f"{'is' if n_rows == 1 else 'are'} {n_rows:,}{weighted}. Pass more rows, or weaken the guarantee."
            )

    def _to_stored(self, state: RuleState) -> dict[str, Any]:
        tracker = registry.to_stored(state.tracker) if state.tracker else {}
        return registry.to_stored(state.signature) | registry.to_stored(state) | tracker

    def _from_stored(self, stored: dict[str, Any]) -> RuleState:
        if "groups" not in stored:  # before 0.9, a rule stored one threshold, perhaps a margin, and no unit
            value = float(stored["threshold"])
            unit = value / 4 if 0 < value < math.inf else 1.0
            for key, number in {"threshold": value, "margin": stored.get("margin", 0.0), "unit": unit}.items():
                stored = stored | {key: torch.tensor([[number]], dtype=torch.float64, device="cpu")}
        tracker = registry.from_stored(Tracker, stored) if "anchor" in stored else None
        state = registry.from_stored(RuleState, stored)
        return replace(state, tracker=tracker, signature=registry.from_stored(Signature, stored))
