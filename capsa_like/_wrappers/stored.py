"""A nest of wrappers as JSON and tensors, without the user's weights or functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._errors import ModelError, NotFittedError, OptionError, WrongTypeError
from .._likelihoods.criteria import as_data, from_data
from .._methods.fit import flattened, unflattened
from .._model import fingerprint, watch
from .._model.identity import difference, identity
from .._runtime import registry
from .estimator import Estimator
from .options import NEEDED_LATER, Missing, is_function


@dataclass(frozen=True)
class Node:
    """One wrapper."""

    kind: type
    arguments: dict[str, Any]
    estimator: Estimator
    model: Any
    """A node, the user's model, or a list of either."""


def describe(root: Node) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A tensor that several fits share is stored once."""
    stored: dict[int, tuple[str, Tensor]] = {}

    def keys_of(tensors: dict[str, Tensor]) -> dict[str, str]:
        return {name: stored.setdefault(id(t), (f"{len(stored)}:{name}", t))[0] for name, t in tensors.items()}

    def described(node: Any, needed: bool) -> Any:
        """`needed`: no wrapper outside this one has a fit of its own."""
        if not isinstance(node, Node):
            return [described(member, needed) for member in node] if isinstance(node, list) else identity(node)
        try:
            fit = node.estimator.current_fit()
        except NotFittedError:
            if needed:
                raise
            fit = None
        functions = [name for name, value in node.arguments.items() if is_function(value)]
        tensors = {name: value for name, value in node.arguments.items() if isinstance(value, Tensor)}
        plain = {name: value for name, value in node.arguments.items() if name not in (*functions, *tensors)}
        own = {
            "wrapper": node.kind.__name__,
            "module": registry.home_of(node.kind),
            "options": {name: _as_json(name, value) for name, value in plain.items()},
            "option_tensors": keys_of(tensors),
            "functions": functions,
            "model": described(node.model, needed and fit is None),
        }
        if fit is None:
            return own
        marks = fit.marks and {"adapters": fit.marks["adapters"]}  # `identity` stands for the weights
        header, tensors = flattened(replace(fit, fingerprint=None, marks=marks))  # the samples are the user's weights
        return own | {"fit": header, "tensors": keys_of(tensors)}

    if root.estimator.needs_fit():
        root.estimator.required_fit()
    return described(root, True), dict(stored.values())


def _as_json(name: str, value: Any) -> Any:
    """It must come back the same, but for tuples, which become lists."""

    def plain(own: Any) -> Any:
        if isinstance(own, list | tuple):
            return list(map(plain, own))
        if isinstance(own, dict) and all(isinstance(key, str) for key in own):
            return {key: plain(item) for key, item in own.items()}
        if own is None or isinstance(own, int | float | str | np.number):
            return own.item() if isinstance(own, np.number) else own
        raise WrongTypeError(
            f"{name}={value!r} cannot be saved. An option must be a tensor, a function, or numbers and strings in "
            "lists and in dicts with strings for keys."
        )

    return plain(as_data(value) if name == "loss" else value)


def rebuild(
    contents: dict[str, Any],
    tensors: dict[str, Tensor],
    model: Any,
    functions: dict[str, Any],
    estimator_of: Callable[[Any], Estimator],
) -> Any:
    used: set[str] = set()

    def function(name: str) -> Any:
        used.add(name)
        if name not in functions and name not in NEEDED_LATER:
            raise OptionError(
                f"The wrapper was saved with a function as {name}, and a file holds no code. Pass it to load."
            )
        return functions.get(name, Missing(name))

    def build(node: Any, given: Any, what: str) -> Any:
        if isinstance(node, list):
            if not isinstance(given, Sequence | nn.ModuleList) or len(given) != len(node):
                got = f"{len(given)} of them" if isinstance(given, Sequence | nn.ModuleList) else _kind(given)
                raise ModelError(f"The wrapper was saved with a list of {len(node)} models, but load got {got}.")
            return [build(own, given[number], f"model {number} of the list") for number, own in enumerate(node)]
        if "wrapper" not in node:
            return _checked(node, given, what)
        kind, inner = registry.lookup("wrapper", node["wrapper"], node.get("module")), build(node["model"], given, what)
        options = {name: from_data(value) if name == "loss" else value for name, value in node["options"].items()}
        options |= {name: tensors[key] for name, key in node.get("option_tensors", {}).items()}
        options |= {name: function(name) for name in node["functions"]}
        if node is contents and "batch_fn" in functions and "batch_fn" not in used:
            options["batch_fn"] = function("batch_fn")
        estimator = estimator_of(wrapped := kind(inner, **options))
        if "fit" in node:
            own = {name: tensors[key] for name, key in node["tensors"].items()}
            fit = unflattened(node["fit"], own, estimator.options_of_fit(), estimator.nest.declared)
            marks = watch.marks(wrapped.model) | (fit.marks or {})
            estimator.adopt(replace(fit, fingerprint=fingerprint.fingerprint(wrapped.model), marks=marks))
        return wrapped

    functions = {name: value for name, value in functions.items() if value is not None}
    wrapped = build(contents, model, "this model")
    if unknown := sorted(functions.keys() - used - {"output_fn", *NEEDED_LATER}):
        raise WrongTypeError(
            f"load has no argument {unknown[0]!r}. Besides the model it takes output_fn, {', '.join(NEEDED_LATER)}."
        )
    if unused := sorted(functions.keys() - used):
        raise OptionError(
            f"The wrapper was saved without {unused[0]} as a function, and its fit depends on that. Leave it out."
        )
    return wrapped


def _checked(saved: Any, model: Any, what: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise WrongTypeError(f"A wrapper's file holds no weights, so load needs its model, but got {_kind(model)}.")
    if cause := difference(saved, identity(model)):
        raise ModelError(
            f"The wrapper was saved with another model than {what}: {cause}. Pass what the innermost wrapper was "
            "given, with its trained weights and before any cast to lower precision, or fit again."
        )
    return model


def _kind(value: Any) -> str:
    return "none" if value is None else f"a {type(value).__name__}"
