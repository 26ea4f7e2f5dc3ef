"""A result outside torch: as arrays, as plain lists, and as a table.

The pandas index of a result's rows: finding it in the data, and its plain form for a pickle.
"""

import datetime
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import import_extra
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
    pandas = import_extra("pandas", "pandas")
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


if TYPE_CHECKING:
    import pandas

_PARTS = ("total", "aleatoric", "epistemic")


@dataclass(frozen=True, eq=False)
class UncertaintyArrays:
    """A result as NumPy arrays, from [`numpy`][capsa_like.UncertaintyOutput.numpy]. It indexes by row too.

    Each field means what it does in an [`UncertaintyOutput`][capsa_like.UncertaintyOutput].

    Attributes:
        prediction: the mean probabilities, or the mean regression output.
        logits: `prediction` on the scale of the model's own output.
        total: `aleatoric + epistemic`.
        aleatoric: the noise in the target.
        epistemic: the disagreement between draws.
        components: `epistemic` by source.
        prediction_std: the standard deviation of `prediction` over draws.
        corrected_components: unbiased estimates of "resampling" and "seeds", where there are both.
        novelty: how unusual each row is, or `None` without `NoveltyWrapper`.
        mask: `True` at the real tokens or pixels, or `None` if no padding is known.
        task: the task's name.
        method: the wrappers that made the result.
        measure: how the uncertainty was measured. It is "variance" for real targets.

    Example:
        ```python
        arrays = out.numpy()
        print(arrays.epistemic.argsort()[-5:], arrays[:5].prediction)
        ```
    """

    prediction: np.ndarray
    logits: np.ndarray
    total: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray
    components: dict[str, np.ndarray]
    prediction_std: np.ndarray
    corrected_components: dict[str, np.ndarray]
    novelty: np.ndarray | Any
    mask: np.ndarray | None
    task: str
    method: str
    measure: str

    def __len__(self) -> int:
        return len(self.total)

    def __getitem__(self, rows: Any) -> "UncertaintyArrays":
        return replace(self, **_mapped(lambda array: np.asarray(array[rows]), vars(self)))


def as_dict(arrays: UncertaintyArrays) -> dict[str, Any]:
    """Plain lists and strings, for JSON."""

    def plain(array: np.ndarray) -> Any:
        finite = np.isfinite(array)
        return (array if finite.all() else np.where(finite, array.astype(object), None)).tolist()  # type: ignore[call-overload]

    absent = [name for name, own in vars(arrays).items() if own is None or (isinstance(own, dict) and not own)]
    return _mapped(plain, {name: own for name, own in vars(arrays).items() if name not in absent})


def as_frame(arrays: UncertaintyArrays) -> "pandas.DataFrame":
    """One line for each row."""
    pandas = import_extra("pandas", "pandas")
    fields = {"prediction": arrays.prediction} | {name: getattr(arrays, name) for name in _PARTS}
    fields |= {} if arrays.novelty is None else {"novelty": arrays.novelty}
    fields |= {f"epistemic_{name}": own for name, own in arrays.components.items() if len(arrays.components) > 1}
    columns: dict[str, Any] = {}
    if arrays.prediction.ndim == 2 and arrays.total.ndim == 1:
        label, top = pandas.Series(arrays.prediction.argmax(1)), arrays.prediction.max(1)
        columns = {"label": label.astype("Int64").mask(np.isnan(top)), "probability": top}
    for name, values in fields.items():
        if values.ndim > 1 and (arrays.prediction.ndim > 2 or arrays.mask is not None):
            columns[name] = pandas.Series(_cells(arrays, values), dtype=object)
        elif values.ndim == 1 or values.shape[1] == 1:
            columns[name] = values.reshape(-1)
        else:
            columns |= {f"{name}_{number}": column for number, column in enumerate(values.T)}
    return pandas.DataFrame(columns)


def _cells(arrays: UncertaintyArrays, values: np.ndarray) -> list[np.ndarray]:
    if arrays.mask is None or arrays.mask.ndim != 2 or values.shape[:2] != arrays.mask.shape:
        return list(values)
    return [row[real] for row, real in zip(values, arrays.mask, strict=True)]


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(function, own) for name, own in value.items()}
    return function(value) if isinstance(value, np.ndarray) else value
