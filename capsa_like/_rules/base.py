"""What the rules and the monitor share: a fit that knows which results it holds for, and that can be saved."""

import inspect
import math
import threading
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._data import reuse
from .._data.arrays import is_array
from .._errors import DataError, NotFittedError, WrongTypeError
from .._evaluation.labelled import require_known
from .._evaluation.learnt_rows import learnt_sets
from .._kernel.output import UncertaintyOutput, require_same_fit, with_fields
from .._kernel.terms import Family
from .._runtime import files, registry
from .._text.generation import is_text, origin_of
from .reading import Reading, Score
from .text import TextReading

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
        found = [("validation data", reuse.optimism_of(out))]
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
