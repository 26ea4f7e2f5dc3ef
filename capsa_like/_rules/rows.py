"""What a user says of each row: its group, and its weight."""

from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from typing import Any

import torch
from torch import Tensor

from .._data.arrays import to_tensor
from .._errors import DataError

Group = str | int | float


def groups_of(groups: Any, rows: int) -> list[Group]:
    """A lone name or number is that of every row."""
    given = _plain(groups)
    if isinstance(given, Mapping | AbstractSet):
        raise DataError(f"groups must list each row's group in order, but it is a {type(given).__name__}.")
    names = [given] * rows if isinstance(given, str) or not isinstance(given, Iterable) else list(map(_plain, given))
    names = [name[0] if isinstance(name, list) and len(name) == 1 else name for name in names]
    if len(names) != rows:
        raise DataError(f"groups needs one entry for each of the {rows:,} rows, but has {len(names):,}.")
    for row, name in enumerate(names):
        if not isinstance(name, str | int | float) or name != name:
            raise DataError(f"A group is a name or a number, but that of row {row} is {name!r}. Give it one.")
    return names


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value.to_numpy().tolist() if _is_column(value) else value


def _is_column(value: Any) -> bool:
    return hasattr(value, "to_numpy")


def places(groups: Any, known: list[Group] | None, rows: int) -> Tensor:
    """Each row's place among the groups of a fit. A fit without any has one."""
    if (groups is None) != (known is None):
        raise DataError(f"The rule was fitted {'without' if known is None else 'with'} groups, so call it that way.")
    if known is None:
        return torch.zeros(rows, dtype=torch.long, device="cpu")
    index = {name: place for place, name in enumerate(known)}
    try:
        return torch.tensor([index[name] for name in groups_of(groups, rows)], dtype=torch.long, device="cpu")
    except KeyError as error:
        listed = ", ".join(map(repr, known[:10])) + ", …" * (len(known) > 10)
        raise DataError(
            f"The group {error} had no held-out rows, so it has no threshold. These had: {listed}."
        ) from None


def weights_of(weights: Any, rows: int) -> Tensor:
    if weights is None:
        return torch.ones(rows, dtype=torch.float64, device="cpu")
    values = to_tensor(weights, "The weights").to("cpu", torch.float64)
    if values.shape not in ((rows,), (rows, 1)):
        raise DataError(f"weights needs one number for each of the {rows:,} rows, but has shape {tuple(values.shape)}.")
    if not (values.isfinite().all() and (values >= 0).all() and values.any()):
        raise DataError("weights must be finite and at least 0, and not all 0.")
    return values.flatten()
