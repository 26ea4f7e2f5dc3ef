"""Errors, warnings and the checks of arguments. Each error is a `CapsaError` and the built-in type that fits it.

This file cannot move, and its classes cannot be renamed: pickled errors name them.
"""

import importlib
import sys
import threading
import warnings
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

_LIBRARY_PACKAGES = ("capsa_like", "torch", "contextlib", "functools")  # whose frames a warning skips

WARNING_FILTERS = threading.RLock()
"""Hold this around `catch_warnings`: threads that overlapped would each restore the other's filters."""


class CapsaError(Exception):
    """The base of every error that this library raises.

    Each error is also the built-in type that fits it, such as `ValueError` or `MemoryError`. The exception is a path
    that cannot be opened, which raises the system's own `OSError`.

    Example:
        ```python
        try:
            capsa_like.LaplaceWrapper(model, curvature="kfacc")
        except capsa_like.CapsaError as error:
            print(error)  # it lists the valid values
        ```
    """


class CapsaWarning(UserWarning):
    """The result was computed as asked, but it may not be what you want.

    Example:
        ```python
        import warnings

        with warnings.catch_warnings(action="error", category=capsa_like.CapsaWarning):
            try:
                capsa_like.AbstentionRule(max_error=0.05).fit(wrapped(x_new), (y_new + 1) % 3)  # the wrong labels
            except capsa_like.CapsaWarning as warning:
                print(warning)  # the rule will answer nothing
        ```
    """


class NotFittedError(CapsaError, RuntimeError):
    """A wrapper or a rule needs a `fit`: it has had none, or the model's weights have changed since.

    Example:
        ```python
        laplace = capsa_like.LaplaceWrapper(model)
        try:
            laplace(x_new)
        except capsa_like.NotFittedError:
            laplace.fit(x, y)
        ```
    """


class OptionError(CapsaError, ValueError):
    """An argument has a value that cannot be used."""


class DataError(CapsaError, ValueError):
    """The data is unreadable, or does not suit the model and the task."""


class ModelError(CapsaError, ValueError):
    """The model, or what it returned, does not suit the method."""


class NoFastRule(ModelError):
    """The last layer is not one linear map of features, so has no closed form. `parameters` names its weights."""

    def __init__(self, message: str, parameters: Collection[str] = ()):
        super().__init__(message)
        self.parameters = list(parameters)


class WrongTypeError(CapsaError, TypeError):
    """An object of one kind was used as another."""


class MissingAttributeError(CapsaError, AttributeError):
    """An attribute does not exist or cannot be set."""


class TooLargeError(CapsaError, MemoryError):
    """The work would need more memory than the wrapper may use."""


class RankError(CapsaError, RuntimeError):
    """Another process of a distributed `fit` has failed, or does not match this one."""


class MissingExtraError(CapsaError, ImportError):
    """An optional dependency is not installed."""


def warn(message: str) -> None:
    """Issue a `CapsaWarning` that points at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CapsaWarning, stacklevel=level)


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f'This needs {error.name}, which the extra "{extra}" installs.') from error


def check_choice(name: str, value: Any, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise OptionError(f"{name}={value!r} is not valid. Use one of: {', '.join(map(repr, valid))}.")


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise OptionError(f"{name} must be True or False, but it is {value!r}.")
    return bool(value)


def check_integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or (minimum is not None and value < minimum):  # type: ignore[operator]
        bound = "" if minimum is None else f" of at least {minimum}"
        raise OptionError(f"{name} must be an integer{bound}, but it is {value!r}.")
    return int(value)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else float("nan")
    if not (0 < number < float("inf") or (or_zero and number == 0)):
        bound = "of at least 0" if or_zero else "above 0"
        raise OptionError(f"{name} must be a finite number {bound}, but it is {value!r}.")
    return number


def check_each_positive(name: str, value: Any) -> float | list[float]:
    """Validate one positive number, or one for each output."""
    numbers = np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist()
    values = [check_positive(name, number) for number in numbers]
    return values[0] if len(values) == 1 else values


def check_fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        raise OptionError(f"{name} must be a fraction between 0 and 1, such as 0.05 or 0.95, but it is {value!r}.")
    return float(value)
