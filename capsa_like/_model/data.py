"""A whole data set, in any of the forms that users hold, as passes over batches."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .._errors import DataError, WrongTypeError
from .._torch_private import tree_leaves, tree_map_only
from .batches import Batch, BatchReader, is_array
from .outputs import Runner
from .row_groups import VALUES, Splitter

TRAINING = "training data"
_PREVIEW_ROWS = 128


@dataclass(frozen=True)
class _Indexed:
    """Data whose examples have indices, so that they keep their identity in any order."""

    fetch: Callable[[list[list[int]]], Iterable[Any]]
    epoch: Callable[[], list[list[int]]]
    """The indices of each batch. A custom sampler may give others each time."""
    batch_size: int | None
    """`None` if the user chose which examples share a batch."""

    @cached_property
    def groups(self) -> list[list[int]]:
        """The one epoch that every pass outside training reads."""
        return self.epoch()

    def shuffled(self, generator: torch.Generator) -> list[list[int]]:
        if self.batch_size is None:
            return _shuffled(self.epoch(), generator)
        return _grouped(_shuffled(list(itertools.chain(*self.epoch())), generator), self.batch_size)


class Data:
    def __init__(
        self,
        data: Any,
        targets: Any,
        reader: BatchReader,
        *,
        name: str,
        batch_size: int,
        progress: bool | None,
    ):
        self.name, self.progress, self._reader = name, progress, reader
        self._source = _source(data, targets, reader, name, batch_size)
        self._resume: Iterator[Batch] | None = None
        self._passes = 0
        self._splitter: Splitter | None = None

    def split_for(self, model: nn.Module, runner: Runner, cost: float = 0.0) -> None:
        """From now on, passes and the preview cut a batch into groups of rows if the model's output would be large.

        `cost` is the number of values that the caller holds per value of the inputs, if that can exceed the output.
        """
        self._splitter = self._splitter or Splitter(model, runner)
        self._splitter.cost = max(self._splitter.cost, cost)

    def preview(self) -> list[Batch]:
        """The first few batches. The next pass starts with them, so a generator loses nothing."""
        batches, read, first, rows, values = self._resume or self._read(None), [], [], 0, 0.0
        for batch in batches:
            read.append(batch)
            first.append(self._split(batch)[0])
            rows += batch.inputs.rows or 1
            values += self._splitter.values(batch.inputs) if self._splitter else 0
            if rows >= _PREVIEW_ROWS or values >= VALUES:
                break
        self._resume = itertools.chain(read, batches)
        return first

    def __iter__(self) -> Iterator[Batch]:
        batches, self._resume = self._resume or self._read(None), None
        source = self._source
        total = len(source.groups) if isinstance(source, _Indexed) else _length(source)
        counted = progress_bar(batches, self.progress, desc=self.name, total=total, unit="batch")
        return itertools.chain.from_iterable(map(self._split, counted))

    def _split(self, batch: Batch) -> list[Batch]:
        return self._splitter.batches(batch) if self._splitter else [batch]

    def shuffled(self, generator: torch.Generator) -> Iterator[Batch]:
        """One epoch. A stream of batches keeps its own order."""
        self._resume = None
        return self._read(generator)

    @property
    def repeats(self) -> bool:
        return not isinstance(self._source, Iterator)

    def require_passes(self) -> None:
        if not self.repeats:
            raise self._spent()

    def _spent(self) -> DataError:
        return DataError(
            f"A second pass over the {self.name} is needed, but it can be read only once. "
            "Pass a DataLoader, a Dataset or a list of batches."
        )

    def _read(self, generator: torch.Generator | None) -> Iterator[Batch]:
        source, empty = self._source, True
        raws: Iterable[tuple[Any, Tensor | None]]
        if isinstance(source, _Indexed):
            groups = source.groups if generator is None else source.shuffled(generator)
            raws = zip(source.fetch(groups), (torch.tensor(group, device="cpu") for group in groups), strict=True)
        else:
            if self._passes:
                self.require_passes()
            if generator is not None and isinstance(source, Sequence):
                source = _shuffled(source, generator)
            raws = zip(source, itertools.repeat(None))
        self._passes += 1
        for number, (raw, examples) in enumerate(raws):
            batch = self._reader.read(raw, examples, f"batch {number} of the {self.name}")
            if batch.inputs.rows != 0:
                empty = False
                yield batch
        if empty and self._passes > 1:
            raise self._spent()
        if empty:
            raise DataError(f"The {self.name} is empty: it has no rows. A generator is empty once it has been used.")


def progress_bar(items: Iterable[Any], progress: bool | None, **labels: Any) -> Iterable[Any]:
    """`None` shows the bar on a terminal or in a notebook."""
    if progress is False:
        return items
    from tqdm.auto import tqdm  # here, since it is slow to import

    return tqdm(items, disable=None if progress is None else False, leave=False, **labels)


def _length(source: Iterable[Any]) -> int | None:
    return len(source) if isinstance(source, Sequence) else None


def _source(data: Any, targets: Any, reader: BatchReader, name: str, batch_size: int) -> _Indexed | Iterable[Any]:
    if isinstance(data, list) and data and _is_numbers(data[0]):
        data = np.asarray(data)
    if _are_columns(data, reader):
        if targets is not None:
            column = targets if is_array(targets) else np.asarray(targets)
            data = (*data, column) if isinstance(data, tuple | list) else (data, column)
        return _columns(data, name, batch_size)
    if targets is not None:
        raise DataError(
            f"targets goes with tensors or arrays, but the {name} is a {type(data).__name__}, which holds its own. "
            "For a second data set, pass validation= by name."
        )
    if isinstance(data, DataLoader):
        return _loader(data, reader.labelled)
    if isinstance(data, IterableDataset):
        return DataLoader(data, batch_size, generator=torch.Generator(torch.get_default_device()))
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, Sequence | Mapping):
        return _loader(DataLoader(data, batch_size), reader.labelled)  # type: ignore[arg-type]
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        return data
    raise WrongTypeError(
        f"The {name} is a {type(data).__name__}. Pass a DataLoader, a Dataset, an iterable of batches, "
        "or tensors or arrays."
    )


def _is_numbers(row: Any) -> bool:
    return isinstance(row, Real) or (isinstance(row, list) and bool(row) and all(map(_is_numbers, row)))


def _are_columns(data: Any, reader: BatchReader) -> bool:
    """Whether `data` is one big batch, such as x, (x, y) or a dict of arrays, and not a sequence of batches."""
    if isinstance(data, Mapping):
        return bool(data) and all(map(is_array, data.values()))
    if not isinstance(data, tuple | list):
        return is_array(data)
    if not data or not all(map(is_array, data)):
        return isinstance(data, tuple) and any(map(is_array, data))
    if reader.labelled or len(data) == 1:
        return True
    if len({len(array) for array in data}) > 1:
        return False
    if len({(array.shape[1:], array.dtype) for array in data}) > 1 or len(data) == reader.n_inputs:
        return len(data) <= reader.n_inputs + 1 or isinstance(data, tuple)
    if isinstance(data, tuple) and len(data) == reader.n_inputs + 1:
        raise DataError(
            "The data is a tuple of arrays of one shape, which could be batches or inputs and their targets. "
            "Pass batches as a list, or the inputs alone."
        )
    return False


def _columns(data: Any, name: str, batch_size: int) -> _Indexed:
    def column(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: column(item) for key, item in value.items()}
        return value if isinstance(value, Tensor) else np.asarray(value)

    data = tuple(map(column, data)) if isinstance(data, tuple | list) else column(data)
    shapes = [tuple(leaf.shape) for leaf in tree_leaves(data)]
    if len({shape[:1] for shape in shapes}) > 1 or not shapes[0]:
        raise DataError(f"The arrays of the {name} need the same number of rows, but their shapes are {shapes}.")

    def fetch(groups: list[list[int]]) -> Iterator[Any]:
        return (tree_map_only(is_array, operator.itemgetter(group), data) for group in groups)

    return _Indexed(fetch, lambda: _grouped(range(shapes[0][0]), batch_size), batch_size)


def _loader(loader: DataLoader[Any], fitting: bool) -> _Indexed | Iterable[Any]:
    """The examples that a loader stands for, with shuffling and `drop_last` undone."""
    custom = type(loader).__iter__ is not DataLoader.__iter__
    if custom or loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return loader

    def fetch(groups: list[list[int]]) -> Iterable[Any]:
        return DataLoader(
            loader.dataset,
            batch_sampler=groups,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            pin_memory=loader.pin_memory,
            # Seeds the workers anew for each order, and leaves the global stream to the model's dropout.
            generator=torch.Generator(torch.get_default_device()).manual_seed(hash(tuple(map(tuple, groups)))),
        )

    batches = loader.batch_sampler
    if type(batches) is not BatchSampler:
        return _Indexed(fetch, lambda: [[int(index) for index in group] for group in batches], None)
    size = batches.batch_size
    return _Indexed(fetch, lambda: _grouped(list(map(int, _population(batches.sampler, fitting))), size), size)


def _population(sampler: Any, fitting: bool) -> Iterable[int]:
    """The examples that a sampler stands for. How many it draws in an epoch says nothing of how much data there is."""
    if type(sampler) is SubsetRandomSampler:
        return sampler.indices
    if type(sampler) is RandomSampler:
        return range(len(sampler.data_source))
    if type(sampler) is WeightedRandomSampler and not fitting:
        return range(len(sampler.weights))
    if type(sampler) is WeightedRandomSampler and sampler.replacement:
        return torch.multinomial(sampler.weights, int(sampler.weights.count_nonzero()), replacement=True).tolist()
    return sampler


def _grouped(indices: Sequence[int], size: int) -> list[list[int]]:
    return [list(indices[start : start + size]) for start in range(0, len(indices), size)]


def _shuffled(items: Sequence[Any], generator: torch.Generator) -> list[Any]:
    return [items[index] for index in torch.randperm(len(items), generator=generator, device="cpu").tolist()]
