"""A nest of wrappers as JSON and tensors, without the user's weights or functions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .._errors import ModelError, NotFittedError, OptionError, WrongTypeError
from .._methods.fit import flattened, unflattened
from .._model import fingerprint, watch
from .._model.identity import difference, identity
from .options import FUNCTIONS, Missing

if TYPE_CHECKING:
    from .base import Wrapper


def describe(wrapped: "Wrapper") -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A tensor that several fits share is stored once."""
    stored: dict[int, tuple[str, Tensor]] = {}

    def node(module: Any, needed: bool) -> Any:
        """`needed`: no wrapper outside this one has a fit of its own."""
        if not wrapped._is_wrapper(module):
            return [node(member, needed) for member in module] if type(module) is nn.ModuleList else identity(module)
        try:
            fit = module._current_fit()
        except NotFittedError:
            if needed:
                raise
            fit = None
        options = module._level.options | module._given
        own = {
            "wrapper": module._public_class.__name__,
            "options": {name: value for name, value in options.items() if name not in FUNCTIONS},
            "functions": [name for name in FUNCTIONS if name in options],
            "model": node(module.model, needed and fit is None),
        }
        if fit is None:
            return own
        marks = fit.marks and {"adapters": fit.marks["adapters"]}  # `identity` stands for the weights
        header, tensors = flattened(replace(fit, fingerprint=None, marks=marks))  # the samples are the user's weights
        keys = {name: stored.setdefault(id(t), (f"{len(stored)}:{name}", t))[0] for name, t in tensors.items()}
        return own | {"fit": header, "tensors": keys}

    if wrapped._fit is None and wrapped._method.needs_fit():
        wrapped._required_fit()
    return node(wrapped, True), dict(stored.values())


def rebuild(
    contents: dict[str, Any],
    tensors: dict[str, Tensor],
    model: Any,
    functions: dict[str, Any],
    classes: Mapping[str, Any],
) -> "Wrapper":
    used: set[str] = set()

    def function(name: str) -> Any:
        used.add(name)
        if name == "output_fn" and name not in functions:
            raise OptionError("The wrapper was saved with an output_fn, and a file holds no code. Pass it to load.")
        return functions.get(name, Missing(name))

    def build(node: Any, given: Any, what: str) -> Any:
        if isinstance(node, list):
            if not isinstance(given, Sequence | nn.ModuleList) or len(given) != len(node):
                got = f"{len(given)} of them" if isinstance(given, Sequence | nn.ModuleList) else _kind(given)
                raise ModelError(f"The wrapper was saved with a list of {len(node)} models, but load got {got}.")
            return [build(own, given[number], f"model {number} of the list") for number, own in enumerate(node)]
        if "wrapper" not in node:
            return _checked(node, given, what)
        inner, own = build(node["model"], given, what), {name: function(name) for name in node["functions"]}
        if node is contents and "batch_fn" in functions and "batch_fn" not in used:
            own["batch_fn"] = function("batch_fn")
        wrapped = classes[node["wrapper"]](inner, **node["options"], **own)
        if "fit" in node:
            own = {name: tensors[key] for name, key in node["tensors"].items()}
            fit = unflattened(node["fit"], own, wrapped._options_of_fit())
            marks = watch.marks(wrapped.model) | (fit.marks or {})
            wrapped._adopt(replace(fit, fingerprint=fingerprint.fingerprint(wrapped.model), marks=marks))
        return wrapped

    if unknown := sorted(functions.keys() - set(FUNCTIONS)):
        raise WrongTypeError(f"load has no argument {unknown[0]!r}. Besides the model it takes {', '.join(FUNCTIONS)}.")
    functions = {name: value for name, value in functions.items() if value is not None}
    wrapped = build(contents, model, "this model")
    if unused := sorted(functions.keys() - used):
        raise OptionError(f"The wrapper was saved without {unused[0]}, and its fit depends on that. Leave it out.")
    return wrapped


def _checked(saved: Any, model: Any, what: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise WrongTypeError(f"A wrapper's file holds no weights, so load needs its model, but got {_kind(model)}.")
    if hasattr(model, "_nest"):
        raise WrongTypeError("load builds the wrappers itself. Pass the model that the innermost one was given.")
    if cause := difference(saved, identity(model)):
        raise ModelError(
            f"The wrapper was saved with another model than {what}: {cause}. Pass what the innermost wrapper was "
            "given, with its trained weights and before any cast to lower precision, or fit again."
        )
    return model


def _kind(value: Any) -> str:
    return "none" if value is None else f"a {type(value).__name__}"
