"""Arrays and data frames as tensors. A value that is masked or missing becomes NaN."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import DataError


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_frame(value: Any) -> bool:
    return is_array(value) and hasattr(value, "columns")


def to_array(value: Any) -> np.ndarray:
    if np.ma.is_masked(value):
        return value.astype(np.promote_types(value.dtype, np.float32)).filled(np.nan)
    array = np.asarray(value)
    if array.dtype == object and hasattr(value, "isna"):  # pandas' NA is no number
        array = np.where(np.asarray(value.isna()), np.nan, array)
    return array


def to_tensor(value: Any, what: str) -> Tensor:
    """A copy, since a generator may refill the buffer that it yielded."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    try:
        array = np.array(to_array(value), order="C")
        if array.dtype == object:  # such as a table with both float and boolean columns
            array = array.astype(np.float64)
        return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" and array.itemsize > 1 else array)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{what} are not an array of numbers. Encode them as numbers. A wrapper can also take batch_fn, a function "
            "from a batch to (args, kwargs, target)."
        ) from error


class Frames:
    """Puts the columns of data frames in the order that they had in `fit`."""

    def __init__(self, known: list[list[str]] | None):
        """`known` has the names in each frame of the training data. With `None`, they are yet to be seen."""
        self.known, self._learns = known or [], known is None
        self.whole_numbers = False
        """Whether a frame has held integers alone."""

    def array(self, frame: Any, what: str) -> np.ndarray:
        array, names = to_array(frame), list(map(str, frame.columns))
        self.whole_numbers |= array.dtype.kind in "iub"
        if names in self.known:
            return array
        wanted = max(self.known, key=lambda own: len(set(own) & set(names)), default=[])
        if not set(wanted) & set(names):
            renamed = [own for own in self.known if len(own) == len(names) and _are_names(own)]
            if self._learns:
                self.known.append(names)
            if self._learns or not renamed or not _are_names(names):
                return array
            wanted = renamed[0]
        if missing := [name for name in wanted if names.count(name) != 1 or wanted.count(name) != 1]:
            raise DataError(
                f"A data frame of {what} needs exactly one column named {missing[0]!r}, as in the training data, "
                f"but has {names.count(missing[0])}. Name the columns as they were in fit."
            )
        return array[:, [names.index(name) for name in wanted]]


def _are_names(columns: list[str]) -> bool:
    """As against the numbers of a frame that was given none."""
    return not all(map(str.isdigit, columns))
