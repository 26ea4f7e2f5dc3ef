"""The names under which classes and their fields are stored, so that the code is free to move and to rename them.

A class enters when it is defined. A file names an entry and never a path, so loading imports nothing.
"""

import copyreg
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from .._errors import CapsaError, DataError, WrongTypeError
from . import files

_CLASSES: dict[tuple[str, str], dict[str | None, Any]] = defaultdict(dict)  # by (kind, name), then by `home_of`
_READERS: dict[str, Callable[..., Any]] = {}  # by a key that a file's contents hold
_BLANK: list[Callable[..., Any]] = []  # `extend.blank`, once it is defined: importing it here would be a cycle
_KEYS: dict[type, dict[str, str]] = {}  # for each dataclass, the field that each saved key stands for

T = TypeVar("T")
Reader = TypeVar("Reader", bound=Callable[..., Any])


def register(kind: str, name: str, cls: type) -> None:
    """Enter a class under a name. `kind` is "wrapper", "rule", "likelihood" or another family of classes."""
    _CLASSES[kind, name][home_of(cls)] = cls


def home_of(cls: type) -> str | None:
    """Return the module of a user's class, which tells it from others of its name, or `None` for the library's."""
    return None if cls.__module__.startswith("capsa_like.") else cls.__module__


def built_in(kind: str) -> list[str]:
    """Return the names of the library's classes of one kind."""
    return [name for (entry_kind, name), classes in _CLASSES.items() if entry_kind == kind and None in classes]


def find(kind: str, name: str, home: str | None = None) -> Any:
    """Return a class or `None`. A user's class may have moved, as from a script to a module, if its name is unique."""
    classes = _CLASSES.get((kind, name), {})
    others = [cls for module, cls in classes.items() if module is not None]
    return classes.get(home, others[0] if home is not None and len(others) == 1 else None)


def lookup(kind: str, name: str, home: str | None = None) -> Any:
    """Return a class, or raise an error that says how to make it available."""
    if (cls := find(kind, name, home)) is not None:
        return cls
    if home is None:
        raise DataError(f"This release has no {kind} {name!r}. Upgrade capsa_like.")
    raise DataError(
        f"This needs the {kind} {name!r} that the module {home!r} defined, and loading imports nothing. "
        "Import or define that class first."
    )


def reader(key: str) -> Callable[[Reader], Reader]:
    """Mark the function `(contents, tensors, model, callables)` that opens a file whose contents have this key."""

    def marked(function: Reader) -> Reader:
        _READERS[key] = function
        return function

    return marked


def open_file(path: files.FilePath, model: Any, callables: dict[str, Any]) -> Any:
    """Open a file with the reader that its contents ask for."""
    contents, tensors = files.read(path)
    if callables and not {"wrapper", "heads", "detector", "rule"} & contents.keys():
        raise WrongTypeError(f"{path} holds no wrapper, so it takes no {next(iter(callables))}.")
    return next(read for key, read in _READERS.items() if key in contents)(contents, tensors, model, callables)


def stored_as(*keys: str) -> Callable[[type[T]], type[T]]:
    """Fix the key under which each of a dataclass's first fields is saved, for the flat files of rules."""

    def decorated(cls: Any) -> Any:
        _KEYS[cls] = {key: field.name for key, field in zip(keys, fields(cls), strict=False)}
        return cls

    return decorated


def to_stored(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields under the keys that `stored_as` gave them."""
    return {key: getattr(instance, name) for key, name in _KEYS[type(instance)].items()}


def from_stored(cls: type[T], stored: Mapping[str, Any]) -> T:
    """Rebuild a dataclass from those keys. An absent one takes its default, which is what earlier releases did."""
    return cls(**{name: stored[key] for key, name in _KEYS[cls].items() if key in stored})


def pickled(cls: type[T]) -> type[T]:
    """Make the pickles of a class name `capsa_like.extend.blank` and the class's name, but not its module."""

    def reduced(instance: Any) -> tuple[Any, ...]:
        if isinstance(instance, BaseException):
            state = {"args": instance.args, **vars(instance)}
        else:
            state = instance.__getstate__()
        return _BLANK[0], (cls.__name__,), state

    register("class", cls.__name__, cls)
    copyreg.pickle(cls, reduced)
    return cls


def makes_blanks(function: Reader) -> Reader:
    """Mark the public function that pickles call to make an empty instance."""
    _BLANK[:] = [function]
    return function


for _error in CapsaError.__subclasses__():
    pickled(_error)
