"""Read a detector's data, whose images may differ in size and whose targets are a dict for each image."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._data.batches import BatchFn, BatchReader, CollateFn, is_array, to_tensor
from .._data.sources import Indexed, source_of
from .._errors import DataError, check_integer
from .._model.inputs import Inputs
from .._model.parameters import input_placement
from .._runtime.torch_private import tree_map_only


def read_batches(
    data: Any, model: nn.Module, batch_fn: BatchFn | None, batch_size: int, collate_fn: CollateFn | None
) -> Iterator[tuple[Inputs, Any]]:
    """Yield each batch's inputs, on the model's device, and its targets or `None`. A loader's shuffling is undone."""
    batch_size = check_integer("batch_size", batch_size, minimum=1)
    if isinstance(data, tuple) and len(data) == 2 and (_are_images(data[0]) or isinstance(data[0], Mapping)):
        data = {**data[0], "labels": data[1]} if isinstance(data[0], Mapping) else _rows(*data)
    if isinstance(data, Mapping):
        data = [dict(zip(data, row, strict=True)) for row in _rows(*data.values())]
    is_dataset = isinstance(data, Dataset) or hasattr(data, "column_names") or is_array(data)
    has_rows = isinstance(data, Sequence) and len(data) > 0 and (collate_fn is not None or _is_row(data[0]))
    if is_dataset or has_rows:
        data = DataLoader(data, batch_size, collate_fn=collate_fn or _collate, generator=torch.Generator())
    if isinstance(data, DataLoader):
        source = source_of(data, None, BatchReader(model, batch_fn, labelled=False), "data", batch_size)
        data = source.fetch(source.groups) if isinstance(source, Indexed) else source
    if not isinstance(data, Iterable):
        raise DataError(f"The data is a {type(data).__name__}. Pass a DataLoader, a Dataset, or (images, targets).")

    convert = partial(place, *input_placement(model))
    for batch in data:
        args, kwargs, targets = (batch_fn or _split)(batch)
        args = args if isinstance(args, tuple | list) else (args,)
        yield Inputs(*tree_map_only(is_array, convert, (tuple(args), dict(kwargs or {})))), targets


def place(device: torch.device, dtype: torch.dtype, array: Any) -> Tensor:
    tensor = array if isinstance(array, Tensor) else to_tensor(array, "The images")
    return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)


def _rows(*columns: Any) -> list[tuple[Any, ...]]:
    if len({len(column) for column in columns}) > 1:
        raise DataError(f"The images and the targets differ in length: {[len(column) for column in columns]}.")
    return list(zip(*columns, strict=True))


def _is_image(value: Any) -> bool:
    return is_array(value) and len(value.shape) == 3


def _are_images(value: Any) -> bool:
    return (is_array(value) or isinstance(value, Sequence)) and len(value) > 0 and all(map(_is_image, value))


def _is_row(value: Any) -> bool:
    """Whether this is one example, and not a batch."""
    if isinstance(value, Mapping):
        return _is_image(value.get("pixel_values"))
    is_pair = isinstance(value, tuple | list) and len(value) == 2 and not _is_image(value[1])
    return _is_image(value[0] if is_pair else value)


def _collate(rows: list[Any]) -> Any:
    """Stack images of one size, and list any others. Targets stay a list."""

    def join(values: Sequence[Any]) -> Any:
        if all(map(is_array, values)) and len({tuple(value.shape) for value in values}) == 1:
            return torch.stack([torch.as_tensor(value) for value in values])
        return list(values)

    if isinstance(rows[0], Mapping):
        return {key: join([row[key] for row in rows]) for key in rows[0]}
    return join(rows) if is_array(rows[0]) else tuple(map(join, zip(*rows, strict=True)))


def _split(batch: Any) -> tuple[Any, Any, Any]:
    """Split a batch into (args, kwargs, targets)."""
    targets = None
    if isinstance(batch, tuple | list) and len(batch) in (1, 2) and not _are_images(batch):
        batch, targets = batch[0], batch[1] if len(batch) == 2 else None
    if not isinstance(batch, Mapping):
        return (list(batch) if isinstance(batch, tuple) else batch,), {}, targets
    return (), {key: value for key, value in batch.items() if key != "labels"}, batch.get("labels", targets)
