"""What `save` writes and `load` reads: a nest of wrappers as JSON and tensors, without the user's weights or code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.serialization import serialize
from .._deployment.migrations import read_fit
from .._errors import ModelError, NotFittedError, OptionError, WrongTypeError
from .._likelihoods.criteria import deserialise_loss, serialise_loss
from .._model.fingerprint import layer_difference, model_identity, weight_difference
from .._runtime import registry
from .estimator import Estimator
from .nest import FIT_ONLY_FUNCTIONS, MissingFunction, is_function
from .probe import with_checksums, without_checksums


@dataclass(frozen=True)
class Node:
    """One wrapper of a nest that is being saved."""

    kind: type
    arguments: dict[str, Any]
    estimator: Estimator
    model: Any
    """A node, the user's model, or a list of either."""


def describe(root: Node) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the contents and the tensors of a wrapper's file. A tensor that several fits share is stored once."""
    by_id: dict[int, tuple[str, Tensor]] = {}

    def keys_of(tensors: dict[str, Tensor]) -> dict[str, str]:
        return {
            name: by_id.setdefault(id(tensor), (f"{len(by_id)}:{name}", tensor))[0] for name, tensor in tensors.items()
        }

    def described(node: Any, must_be_current: bool) -> Any:
        """Describe a node. With `must_be_current`, no outer wrapper has a fit, so a stale one here is an error."""
        if isinstance(node, list):
            return [described(member, must_be_current) for member in node]
        if not isinstance(node, Node):
            return model_identity(node)
        try:
            fit = node.estimator.current_fit()
        except NotFittedError:
            if must_be_current:
                raise
            fit = None
        functions = [name for name, value in node.arguments.items() if is_function(value)]
        tensors = {name: value for name, value in node.arguments.items() if isinstance(value, Tensor)}
        plain = {name: value for name, value in node.arguments.items() if name not in (*functions, *tensors)}
        contents = {
            "wrapper": node.kind.__name__,
            "module": registry.home_of(node.kind),
            "options": {name: _as_json(name, value) for name, value in plain.items()},
            "option_tensors": keys_of(tensors),
            "functions": functions,
            "model": described(node.model, must_be_current and fit is None),
        }
        if fit is None:
            return contents
        header, tensors = serialize(without_checksums(fit))
        return contents | {"fit": header, "tensors": keys_of(tensors)}

    if root.estimator.needs_fit():
        root.estimator.required_fit()
    return described(root, True), dict(by_id.values())


def _as_json(name: str, value: Any) -> Any:
    """Return an option as JSON holds it, or refuse one that would not come back the same. Tuples become lists."""

    def plain(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return list(map(plain, part))
        if isinstance(part, dict) and all(isinstance(key, str) for key in part):
            return {key: plain(item) for key, item in part.items()}
        if part is None or isinstance(part, int | float | str | np.number):
            return part.item() if isinstance(part, np.number) else part
        raise WrongTypeError(
            f"{name}={value!r} cannot be saved. An option must be a tensor, a function, or numbers and strings in "
            "lists and in dicts with strings for keys."
        )

    return plain(serialise_loss(value) if name == "loss" else value)


def rebuild(contents: dict[str, Any], tensors: dict[str, Tensor], model: Any, functions: dict[str, Any]) -> Any:
    """Build the wrappers that a file describes around the user's model, and give them their fits.

    `functions` are those that the user passed to `load`. One that only `fit` uses may be left out. One that the file
    does not name is refused, as it would change the results, except `batch_fn`, which only reads data.
    """
    used: set[str] = set()
    other_layers: list[str] = []  # how each model's layers differ from the saved ones, which a probe may excuse
    fitted: list[tuple[Estimator, Fit]] = []

    def function(name: str) -> Any:
        used.add(name)
        if name not in functions and name not in FIT_ONLY_FUNCTIONS:
            raise OptionError(
                f"The wrapper was saved with a function as {name}, and a file holds no code. Pass it to load."
            )
        return functions.get(name, MissingFunction(name))

    def build(node: Any, given: Any, what: str) -> Any:
        if isinstance(node, list):
            if not isinstance(given, Sequence | nn.ModuleList) or len(given) != len(node):
                got = f"{len(given)} of them" if isinstance(given, Sequence | nn.ModuleList) else _type_name(given)
                raise ModelError(f"The wrapper was saved with a list of {len(node)} models, but load got {got}.")
            return [build(saved, given[number], f"model {number} of the list") for number, saved in enumerate(node)]
        if "wrapper" not in node:
            other_layers.extend(_layer_differences(node, given, what))
            return given
        kind, inner = registry.lookup("wrapper", node["wrapper"], node.get("module")), build(node["model"], given, what)
        options = dict(node["options"])
        if "loss" in options:
            options["loss"] = deserialise_loss(options["loss"])
        options |= {name: tensors[key] for name, key in node.get("option_tensors", {}).items()}
        options |= {name: function(name) for name in node["functions"]}
        if node is contents and "batch_fn" in functions and "batch_fn" not in used:
            options["batch_fn"] = function("batch_fn")
        wrapped = kind(inner, **options)
        if "fit" in node:
            estimator = wrapped._estimator
            saved = {name: tensors[key] for name, key in node["tensors"].items()}
            fit = read_fit(node["fit"], saved, estimator.options_of_fit(), estimator.nest.loss_spec)
            fitted.append((estimator, with_checksums(fit, wrapped.model)))
        return wrapped

    functions = {name: value for name, value in functions.items() if value is not None}
    wrapped = build(contents, model, "this model")
    if unknown := sorted(functions.keys() - used - {"output_fn", *FIT_ONLY_FUNCTIONS}):
        raise WrongTypeError(
            f"load has no argument {unknown[0]!r}. Besides the model it takes output_fn, "
            f"{', '.join(FIT_ONLY_FUNCTIONS)}."
        )
    if unused := sorted(functions.keys() - used):
        raise OptionError(
            f"The wrapper was saved without {unused[0]} as a function, and its fit depends on that. Leave it out."
        )
    _adopt(fitted, other_layers, outermost_is_fitted="fit" in contents)
    return wrapped


def _adopt(fitted: list[tuple[Estimator, Fit]], other_layers: list[str], *, outermost_is_fitted: bool) -> None:
    """Give each wrapper its fit, after checking that the model is the one that was saved.

    The outermost fit holds a probe: synthetic rows with the model's outputs for them. Its verdict is `True` if they are
    the same now, `False` if not, and `None` if there is no probe or it cannot run. Only `True` excuses `other_layers`,
    the differences between the saved layers and the given ones.
    """
    probe = fitted[-1][0].saved_probe(fitted[-1][1]) if outermost_is_fitted else None
    verdict = probe and probe.verdict()
    if not verdict and other_layers:
        raise _another_model(other_layers[0])
    if verdict is False:
        raise _another_model(
            "this model: it has the same weights, but computes something else, so an attribute, a buffer, a hook, an "
            "adapter, its code or output_fn differs"
        )
    for estimator, fit in fitted:
        estimator.adopt(fit, verified=bool(verdict) and estimator is fitted[-1][0])


def require_same_model(saved: Any, model: Any) -> None:
    """Refuse a model whose weights or layers differ from those of this `model_identity`."""
    if differences := _layer_differences(saved, model, "this model"):
        raise _another_model(differences[0])


def _layer_differences(saved: Any, model: Any, what: str) -> list[str]:
    """Refuse a model with other weights than the saved ones. Return how its layers differ, if they do."""
    if not isinstance(model, nn.Module):
        raise WrongTypeError(
            f"A wrapper's file holds no weights, so load needs its model, but got {_type_name(model)}."
        )
    given = model_identity(model)
    if cause := weight_difference(saved, given):
        raise _another_model(f"{what}: {cause}")
    return [f"{what}: {cause}"] if (cause := layer_difference(saved, given)) else []


def _another_model(cause: str) -> ModelError:
    return ModelError(
        f"The wrapper was saved with another model than {cause}. Pass what the innermost wrapper was given, with its "
        "trained weights and before any cast to lower precision, or fit again."
    )


def _type_name(value: Any) -> str:
    return "none" if value is None else f"a {type(value).__name__}"
