"""A result outside torch: as NumPy arrays, as plain lists and as a pandas frame, with the pandas index of its rows."""

import datetime
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._errors import DataError, import_extra
from .._runtime.torch_private import tree_leaves

if TYPE_CHECKING:
    import pandas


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
        return replace(self, **_map_arrays(lambda array: np.asarray(array[rows]), vars(self)))


def to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def to_array(value: Any) -> np.ndarray:
    """Convert to NumPy, with NaN for values that are masked or missing."""
    if np.ma.is_masked(value):
        return value.astype(np.promote_types(value.dtype, np.float32)).filled(np.nan)
    array = np.asarray(value)
    if array.dtype == object and hasattr(value, "isna"):  # pandas' NA cannot be cast to a float
        array = np.where(np.asarray(value.isna()), np.nan, array)
    return array


def shaped_like(y: Any, prediction: Tensor) -> Tensor:
    """Return the argument of `cdf` as a tensor that broadcasts to the prediction, or has one more axis at the end."""
    if y is None:
        raise DataError("y must hold numbers, but it is None.")
    try:
        values = y if isinstance(y, Tensor) else torch.from_numpy(np.array(to_array(y), np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise DataError(f"y must hold numbers, but this {type(y).__name__} does not.") from error
    values, shape = values.to(prediction), prediction.shape
    is_shared_by_rows = values.ndim >= len(shape) > 0 and len(values) != shape[0]  # such as a grid, (1, values)
    if values.squeeze().shape == prediction.squeeze().shape and not is_shared_by_rows:
        return values.reshape(shape)
    broadcasts = all(size in (1, full) for size, full in zip(values.shape, shape, strict=False))
    if broadcasts and values.ndim in (0, len(shape), len(shape) + 1):
        return values
    raise DataError(
        f"y has shape {tuple(values.shape)}, and the prediction {tuple(shape)}. Pass one number or a value for each "
        "prediction. To share values between rows or outputs, give y an axis of size 1 there."
    )


def to_json_list(array: np.ndarray) -> Any:
    finite = np.isfinite(array)
    return (array if finite.all() else np.where(finite, array.astype(object), None)).tolist()  # type: ignore[call-overload]


def as_dict(arrays: UncertaintyArrays) -> dict[str, Any]:
    """Return the fields that are present as plain lists and strings, with `None` for what is not finite."""
    fields = _map_arrays(to_json_list, vars(arrays))
    return {name: value for name, value in fields.items() if getattr(arrays, name) is not None and value != {}}


def as_frame(arrays: UncertaintyArrays, quantiles: dict[str, np.ndarray]) -> "pandas.DataFrame":
    """Return the frame that `UncertaintyOutput.to_frame` describes."""
    pandas = import_extra("pandas", "pandas")
    uncertainties = ("total", "aleatoric", "epistemic") if arrays.components else ()  # an embedding has none
    fields = {name: getattr(arrays, name) for name in ("prediction", *uncertainties)}
    if arrays.novelty is not None:
        fields["novelty"] = arrays.novelty
    if len(arrays.components) > 1:
        fields |= {f"epistemic_{source}": part for source, part in arrays.components.items()}
    columns: dict[str, Any] = {}
    if arrays.prediction.ndim == 2 and arrays.total.ndim == 1:
        label, top = pandas.Series(arrays.prediction.argmax(1)), arrays.prediction.max(1)
        columns = {"label": label.astype("Int64").mask(np.isnan(top)), "probability": top}
    for name, values in (fields | quantiles).items():
        if values.ndim > 1 and (arrays.prediction.ndim > 2 or arrays.mask is not None):
            columns[name] = pandas.Series(_unpadded_rows(values, arrays.mask), dtype=object)
        elif values.ndim == 1 or values.shape[1] == 1:
            columns[name] = values.reshape(-1)
        else:
            columns |= {f"{name}_{number}": column for number, column in enumerate(values.T)}
    return pandas.DataFrame(columns)


def _unpadded_rows(values: np.ndarray, mask: np.ndarray | None) -> list[np.ndarray]:
    if mask is None or mask.ndim != 2 or values.shape[:2] != mask.shape:
        return list(values)
    return [row[real] for row, real in zip(values, mask, strict=True)]


def _map_arrays(function: Callable[[np.ndarray], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_arrays(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, np.ndarray) else value


def index_of(data: Any) -> Any:
    """Return the index of the first data frame or series in a batch, or `None`."""
    return next((leaf.index for leaf in tree_leaves(data) if hasattr(leaf, "iloc")), None)


def require_same_order(what: str, first: Any, *others: Any) -> None:
    """Refuse pandas indexes that have the same labels in different orders. `None` is no index."""
    for index in others:
        if first is not None and index is not None and not index.equals(first) and set(index) == set(first):
            raise DataError(
                f"{what} have one index in different orders, and rows are paired by position. Align them, as in "
                "y.loc[x.index], or pass arrays."
            )


def serialise_index(index: Any) -> list[dict[str, Any]]:
    """Return each level of a pandas index as lists and strings, which `torch.load` opens under `weights_only=True`."""
    return [_serialise_level(index.get_level_values(level)) for level in range(index.nlevels)]


def deserialise_index(levels: list[dict[str, Any]]) -> Any:
    """Undo `serialise_index`. Without pandas, return `None`."""
    if importlib.util.find_spec("pandas") is None:
        return None
    pandas = import_extra("pandas", "pandas")
    indexes = [_deserialise_level(pandas, **level) for level in levels]
    return indexes[0] if len(indexes) == 1 else pandas.MultiIndex.from_arrays(indexes)


def _serialise_level(level: Any) -> dict[str, Any]:
    if level.dtype == "category":
        level = level.astype(level.categories.dtype if not level.hasnans else object)
    plain = {"name": _to_builtin(level.name), "dtype": str(level.dtype), "zone": None}
    if level.inferred_type == "date":
        return plain | {"dtype": "date", "values": list(map(str, level))}
    if getattr(level, "tz", None) is not None:
        in_utc = level.tz_convert(None)
        return plain | {"dtype": str(in_utc.dtype), "zone": str(level.tz), "values": in_utc.asi8.tolist()}
    if level.dtype.kind in "mM" and hasattr(level, "unit"):
        return plain | {"values": level.asi8.tolist()}
    values = [None if missing else _to_builtin(value) for value, missing in zip(level, level.isna(), strict=True)]
    return plain | {"values": values}


def _to_builtin(value: Any) -> Any:
    """Return a label as a built-in value. An object of any other class becomes its text."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        return tuple(map(_to_builtin, value))
    return value if type(value) in (str, int, float, bool, type(None)) else str(value)


def _deserialise_level(pandas: Any, name: Any, dtype: str, zone: str | None, values: list[Any]) -> Any:
    if dtype == "date":
        return pandas.Index(list(map(datetime.date.fromisoformat, values)), name=name)
    if dtype.startswith(("datetime64", "timedelta64")):
        index = pandas.Index(np.array(values, dtype=np.int64).view(dtype), name=name)
        return index if zone is None else index.tz_localize("UTC").tz_convert(zone)
    try:
        return pandas.Index(values, dtype=dtype, name=name, tupleize_cols=False)
    except (TypeError, ValueError):  # such as intervals, which are left as their text
        return pandas.Index(values, name=name, tupleize_cols=False)
