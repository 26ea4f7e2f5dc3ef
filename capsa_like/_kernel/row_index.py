"""The pandas index of a result's rows: finding it in the data, and its plain form for a pickle."""

import datetime
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._errors import optional
from .._runtime.torch_private import tree_leaves


def index_of(data: Any) -> Any:
    """The index of the first data frame or series in a batch, or `None`."""
    return next((leaf.index for leaf in tree_leaves(data) if hasattr(leaf, "iloc")), None)


def joined_index(parts: Sequence[Any], rows: int) -> Any:
    """The indexes of several batches as one. It is `None` unless they label every one of the `rows`."""
    if not parts or any(part is None for part in parts) or sum(map(len, parts)) != rows:
        return None
    return parts[0].append(list(parts[1:])) if len(parts) > 1 else parts[0]


def to_plain(index: Any) -> list[dict[str, Any]]:
    """Each level as lists and strings, which `torch.load` opens under `weights_only=True`."""
    return [_plain_level(index.get_level_values(level)) for level in range(index.nlevels)]


def from_plain(levels: list[dict[str, Any]]) -> Any:
    """The inverse of `to_plain`. Without pandas there is no index."""
    if importlib.util.find_spec("pandas") is None:
        return None
    pandas = optional("pandas", "pandas")
    indexes = [_level(pandas, **level) for level in levels]
    return indexes[0] if len(indexes) == 1 else pandas.MultiIndex.from_arrays(indexes)


def _plain_level(level: Any) -> dict[str, Any]:
    if level.dtype == "category":
        level = level.astype(level.categories.dtype if not level.hasnans else object)
    plain = {"name": _plain(level.name), "dtype": str(level.dtype), "zone": None}
    if level.inferred_type == "date":
        return plain | {"dtype": "date", "values": list(map(str, level))}
    if getattr(level, "tz", None) is not None:
        in_utc = level.tz_convert(None)
        return plain | {"dtype": str(in_utc.dtype), "zone": str(level.tz), "values": in_utc.asi8.tolist()}
    if level.dtype.kind in "mM" and hasattr(level, "unit"):
        return plain | {"values": level.asi8.tolist()}
    values = [None if missing else _plain(value) for value, missing in zip(level, level.isna(), strict=True)]
    return plain | {"values": values}


def _plain(value: Any) -> Any:
    """An object of any other class becomes its text."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value if type(value) in (str, int, float, bool, type(None)) else str(value)


def _level(pandas: Any, name: Any, dtype: str, zone: str | None, values: list[Any]) -> Any:
    if dtype == "date":
        return pandas.Index(list(map(datetime.date.fromisoformat, values)), name=name)
    if dtype.startswith(("datetime64", "timedelta64")):
        index = pandas.Index(np.array(values, dtype=np.int64).view(dtype), name=name)
        return index if zone is None else index.tz_localize("UTC").tz_convert(zone)
    try:
        return pandas.Index(values, dtype=dtype, name=name, tupleize_cols=False)
    except (TypeError, ValueError):  # such as intervals, which are left as their text
        return pandas.Index(values, name=name, tupleize_cols=False)
