"""Record the numbers that a detector holds as attributes, such as its thresholds for scores and for NMS.

Other saved wrappers recognise their model by its outputs for synthetic rows. That would not do here, since a detector
finds no boxes in noise, whatever its thresholds are.
"""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from torch import nn

from .._model.fingerprint import modules_by_prefix

_MAX_DEPTH = 3  # from a module's attribute to a value in a nested config

Settings = dict[str, str]
"""Each value as text, by its path from the model."""


def settings_of(model: nn.Module) -> Settings:
    """Return the public numbers, flags and `None`s of the modules and their configs, except in torch's own layers."""
    modules = ((prefix, m) for prefix, m in modules_by_prefix(model) if not type(m).__module__.startswith("torch."))
    return dict(item for prefix, module in modules for item in _scalars(vars(module), prefix, _MAX_DEPTH))


def changed_setting(recorded: Settings, model: nn.Module) -> str | None:
    """Say which of the recorded settings now has another value, if any does."""
    current = settings_of(model) if recorded else {}
    for name, value in recorded.items():
        if current.get(name, value) != value:
            return f"it has {name}={current[name]}, not {value}"
    return None


def _scalars(entries: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, value in list(entries.items()):
        if key == "training" or str(key).startswith("_"):
            continue
        if value is None or isinstance(value, bool):
            yield f"{prefix}{key}", str(value)
        elif isinstance(value, Real):
            yield f"{prefix}{key}", f"{float(value):.12g}"
        elif depth and not callable(value):
            inner = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            yield from _scalars(inner, f"{prefix}{key}.", depth - 1)
