"""The rows of a Hugging Face dataset as a batch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._errors import DataError

CollateFn = Callable[[list[Any]], Any]


def is_hugging_face(dataset: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "datasets" for kind in type(dataset).__mro__)


@dataclass(frozen=True)
class Collate:
    """Leaves out the columns that the model does not take, as `transformers.Trainer` does."""

    arguments: Collection[str] | None
    """The names that the model takes. `None` keeps every column."""
    targets: Collection[str]
    function: CollateFn | None

    def __call__(self, rows: list[Mapping[str, Any]]) -> Any:
        if self.function is None:
            return {name: _stacked(name, [row[name] for row in rows]) for name in self._used(rows[0])}
        if type(self.function).__module__.startswith("transformers."):  # these pad or stack every column
            rows = [{name: row[name] for name in self._used(row)} for row in rows]
        batch = self.function(rows)
        return {name: batch[name] for name in self._used(batch)} if isinstance(batch, Mapping) else batch

    def _used(self, row: Mapping[str, Any]) -> list[str]:
        if self.arguments is None:
            return list(row)
        if any(name in self.arguments and name not in self.targets for name in row):
            return [name for name in row if name in self.arguments or name in self.targets]
        return [name for name, value in row.items() if name in self.targets or not isinstance(value, str)]


def _stacked(name: str, values: list[Any]) -> Any:
    if isinstance(values[0], str):
        return values
    try:
        return torch.stack(values) if isinstance(values[0], torch.Tensor) else np.array(values)
    except (ValueError, RuntimeError) as error:
        raise DataError(
            f"The rows of the dataset's column {name!r} differ in length. Pass collate_fn to pad them, such as "
            "transformers.DataCollatorWithPadding(tokenizer)."
        ) from error
