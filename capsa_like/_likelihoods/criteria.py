"""The criteria that `loss=` takes, each as data. A likelihood's own file says what its criteria mean."""

import copy
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, OptionError, WrongTypeError
from .likelihood import Likelihood, named
from .loss import Loss


@dataclass(frozen=True)
class Meaning:
    likelihood: Likelihood | None = None
    """`None` leaves it to be inferred."""
    loss: Loss | None = None
    """`None` if it is the likelihood's own."""
    from_logits: bool = True
    ignore_index: int | None = None
    normalised: bool = False
    """The outputs have to be log-probabilities."""
    least_variance: float = 0.0
    variance: str | None = None
    """What the model's second output is."""
    checks_variance: bool = False
    """No option says that it is a variance. A criterion does not, since training may have converted it first."""


@dataclass(frozen=True)
class _Criterion:
    kind: type[nn.Module]
    functional: Any
    options: tuple[str, ...]
    meaning: Callable[..., Meaning]


_CRITERIA: dict[str, _Criterion] = {}


def criterion(kind: type[nn.Module], functional: Any, *options: str) -> Callable[[Callable[..., Meaning]], Any]:
    """Marks the function that gives a criterion's meaning from these of its options."""

    def marked(meaning: Callable[..., Meaning]) -> Any:
        _CRITERIA[kind.__name__] = _Criterion(kind, functional, options, meaning)
        return meaning

    return marked


def checked_loss(loss: Any) -> Any:
    """A criterion or a likelihood of the wrapper's own, or the user's function."""
    if isinstance(loss, type):
        raise WrongTypeError(f"loss must be an instance, but it is the class. Pass {loss.__name__}().")
    function, keywords = (loss.func, loss.keywords) if isinstance(loss, functools.partial) else (loss, {})
    for known in _CRITERIA.values():
        if function is known.functional and not getattr(loss, "args", ()):
            given = {name: value for name, value in keywords.items() if name not in ("reduction", "full")}
            if unknown := sorted(given.keys() - set(known.options)):
                raise OptionError(f"loss={function.__name__} cannot be honoured with {unknown[0]}. Leave that out.")
            loss = known.kind(**given)
    if (data := as_data(loss)) is not None:
        again = type(loss)(**data.get("config", {})) if isinstance(loss, Likelihood) else from_data(data)
        if as_data(again) != data:
            raise OptionError(
                f"{type(loss).__name__} must keep each argument unchanged under its own name, to be copied and saved. "
                "Keep what it computes from one under another name."
            )
        return loss if isinstance(loss, Likelihood) else again
    if type(loss).__module__.startswith("torch.nn."):
        raise OptionError(
            f"loss={type(loss).__name__} is not supported. Use one of {', '.join(_CRITERIA)}, or pass task and a "
            "function (outputs, targets) that returns one loss for each position."
        )
    if not callable(loss):
        raise WrongTypeError(f"loss must be a criterion, a function or a Likelihood, but it is {loss!r}.")
    return loss


def as_data(loss: Any) -> dict[str, Any] | None:
    """As JSON holds it. `None` for a function, and a subclass of a criterion is one."""
    if isinstance(loss, Likelihood):
        try:
            return {"likelihood": loss.name} | json.loads(loss.described or "{}")
        except TypeError as error:
            raise OptionError(f"The arguments of {type(loss).__name__} must be plain values: {error}.") from error
    if (known := _CRITERIA.get(type(loss).__name__)) is None or type(loss) is not known.kind:
        return None
    values = {name: getattr(loss, name) for name in known.options}
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
    return {"criterion": known.kind.__name__, "options": copy.deepcopy(plain)}


def from_data(data: dict[str, Any]) -> Any:
    if "likelihood" in data:
        return named(data["likelihood"], json.dumps(data))
    if (known := _CRITERIA.get(data["criterion"])) is None:
        raise DataError(f"This release has no loss {data['criterion']!r}. Upgrade capsa_like.")
    weights = {
        name: _tensor(value) for name, value in data["options"].items() if "weight" in name and value is not None
    }
    return known.kind(**data["options"] | weights)


def _tensor(values: Any) -> Tensor:
    exact = torch.tensor(values, dtype=torch.float64, device="cpu")
    return exact.float() if exact.float().double().equal(exact) else exact


def meaning_of(loss: Any) -> Meaning | None:
    """`None` for a function."""
    if isinstance(loss, Likelihood):
        return Meaning(loss)
    data = as_data(loss)
    return None if data is None else _CRITERIA[data["criterion"]].meaning(**data["options"])


def loss_as_data(loss: Any) -> Any:
    """What a fit depends on of this option. `None` if it is only what the task would have taken anyway."""
    if loss is None:
        return None
    if (meaning := meaning_of(loss)) is None:
        return "a function"
    plain = meaning.loss is None and meaning.likelihood is not None and not meaning.likelihood.described
    return None if plain else as_data(loss)
