"""The values that a user's function can be seen to depend on: its source, and the plain ones that it holds or names."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from .._runtime.digest import text_digest

_DEPTH = 4
_MOST_ITEMS = 100  # a larger container is data


def settings(**roots: Any) -> dict[str, str]:
    """A digest of each by its path, since the values themselves could be secrets."""
    found = (pair for name, value in roots.items() for pair in _walk(name, value, _DEPTH))
    return {path: text_digest(text.split())[:16] for path, text in found}


def _walk(path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if value is None or isinstance(value, int | float | str):
        yield path, repr(value)
    elif depth and not isinstance(value, Tensor | type) and not inspect.ismodule(value):
        if inspect.isfunction(value):
            with contextlib.suppress(OSError):  # it was typed at a prompt
                yield f"the source of {path}", inspect.getsource(value)
        parts = _parts(value)
        for name, part in parts.items() if len(parts) <= _MOST_ITEMS else ():
            yield from _walk(f"{path}.{name}", part, depth - 1)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value[: _MOST_ITEMS + 1]))
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {"func": value.__func__, "self": value.__self__}
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # a variable of its closure is not set yet
            seen = inspect.getclosurevars(value)
            named = {**seen.globals, **seen.nonlocals, **(value.__kwdefaults__ or {}), "defaults": value.__defaults__}
            return {k: v for k, v in named.items() if not inspect.isfunction(v) or v.__module__ == value.__module__}
    public = getattr(value, "__dict__", {}).items()
    return {name: item for name, item in public if not name.startswith("_") and name != "training"}
