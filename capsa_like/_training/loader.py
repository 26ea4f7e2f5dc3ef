"""The loader that a member's training function gets. It gives each example its weight by repeating it."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from .._data.arrays import is_array
from .._data.batches import Batch
from .._data.data import Data
from .._data.sources import Columns, Indexed, rounded, shuffled, worker_seeds
from .._errors import DataError
from .._runtime.seeds import derive, generator


class MemberLoader(DataLoader[Any]):
    epochs: "_Epochs"

    @property
    def weights(self) -> Tensor | None:
        """Each example's weight, by its index in the dataset. `None` outside a bootstrap."""
        self.epochs.read = math.inf
        return None if self.epochs.weights is None else self.epochs.weights.clone()


def member_loader(data: Data, weights: Tensor | None, seed: int, on_epoch: Callable[[], Any]) -> MemberLoader:
    source, epochs = data.source, _Epochs(data, weights, generator(seed, "order"), on_epoch)
    if not isinstance(source, Indexed):
        stream = _Listed(epochs) if isinstance(source, Sequence) else _Stream(epochs)
        loader = MemberLoader(stream, batch_size=None, collate_fn=lambda batch: batch)
    elif source.batch_size is None:
        sampler = _Repeatable(epochs.chosen, len(source.groups))
        loader = MemberLoader(source.dataset, batch_sampler=sampler, **source.loading)
    else:
        loading = source.loading
        if isinstance(source.dataset, Columns):
            loading = {"collate_fn": lambda rows: data.reader.placed(default_collate(rows), f"the {data.name}")}
        sampler, size = _Repeatable(epochs.indices, sum(map(len, source.groups))), source.batch_size
        loader = MemberLoader(source.dataset, size, sampler=sampler, drop_last=source.drop_last, **loading)
    loader.epochs, loader.generator = epochs, worker_seeds(derive(seed, "workers"))
    return loader


def resampled(data: Data, weights: Tensor | None, seed: int) -> Data:
    """One such epoch, the same in every pass."""

    def epochs() -> _Epochs:
        return _Epochs(data, weights, generator(seed, "order"), lambda: None)

    if isinstance(data.source, Indexed):
        return data.instead(replace(data.source, epoch=lambda: list(epochs().groups()), expected=None))
    return data.instead(_Repeatable(lambda: epochs().batches(), 0))


class _Epochs:
    def __init__(self, data: Data, weights: Tensor | None, order: torch.Generator, on_epoch: Callable[[], Any]):
        self.data, self.weights, self._order, self._on_epoch = data, weights, order, on_epoch
        self.read = 0.0
        """The examples handed out, or ∞ once the weights themselves have been."""
        self.least = 1

    def groups(self) -> Iterator[list[int]]:
        """The batches that the user's sampler chose, each with its own examples repeated."""
        assert isinstance(self.data.source, Indexed)
        self._on_epoch()
        groups = self.data.source.epoch()
        if self.weights is not None:
            drawn = self.weights[list(itertools.chain(*groups))]
            times = iter(rounded(drawn * (len(drawn) / drawn.sum()), self._order).tolist())  # epochs keep their length
            groups = [[index for index in group for _ in range(next(times))] for group in groups]
        return filter(None, groups)

    def chosen(self) -> Iterator[list[int]]:
        return filter(None, map(self._handed_out, shuffled(list(self.groups()), self._order)))

    def indices(self) -> Iterator[int]:
        for index in shuffled(list(itertools.chain(*self.groups())), self._order):
            self.read += 1
            yield index

    def _handed_out(self, rows: list[int]) -> list[int]:
        """A batch that the weights have cut to one row is left out or doubled, if the model needs two."""
        if len(rows) < self.least and self.weights is not None:
            rows = rows * 2 * int(torch.randint(2, (), generator=self._order, device="cpu"))
        self.read += len(rows)
        return rows

    def batches(self) -> Iterator[Any]:
        """A stream's batches, each with its own rows repeated."""
        self._on_epoch()
        times = None if self.weights is None else rounded(self.weights, self._order)
        for _, raw, batch in self.data.stream(self._order):
            if times is None:
                yield raw
            elif rows := self._handed_out(torch.repeat_interleave(times[batch.examples]).tolist()):
                yield self._repeated(raw, rows, batch)

    def _repeated(self, raw: Any, rows: list[int], batch: Batch) -> Any:
        assert batch.examples is not None
        if batch.inputs.rows == len(batch.examples):
            raw = _rows_of(raw, rows, len(batch.examples))
            read = self.data.reader.read(raw, None, batch.name)
            if read.inputs.rows == len(read.required_targets()) == len(rows):
                return raw
        raise DataError(
            f"The examples of {batch.name} cannot be repeated by their weights: they are not on axis 0 of its inputs "
            "and targets. Pass a DataLoader over a Dataset, with a collate_fn that makes such batches."
        )


class _Repeatable:
    def __init__(self, epoch: Callable[[], Iterator[Any]], length: int):
        self._epoch, self._length = epoch, length

    def __iter__(self) -> Iterator[Any]:
        yield from self._epoch()

    def __len__(self) -> int:
        return self._length


class _Stream(IterableDataset[Any]):
    def __init__(self, epochs: _Epochs):
        self._epochs = epochs

    def __iter__(self) -> Iterator[Any]:
        return self._epochs.batches()


class _Listed(_Stream):
    def __len__(self) -> int:
        assert isinstance(self._epochs.data.source, Sequence)
        return len(self._epochs.data.source)


def _rows_of(raw: Any, rows: list[int], count: int) -> Any:
    """These rows of a batch of `count`, in the batch's own form."""
    if is_array(raw):
        return getattr(raw, "iloc", raw)[rows] if raw.shape[:1] == (count,) else raw
    if isinstance(raw, Mapping):
        return type(raw)({key: _rows_of(value, rows, count) for key, value in raw.items()})  # type: ignore[call-arg]
    if isinstance(raw, SimpleNamespace) or is_dataclass(raw):
        other = copy.copy(raw)
        vars(other).update(_rows_of(vars(raw), rows, count))
        return other
    if not isinstance(raw, tuple | list):
        return raw
    column = len(raw) == count and not any(is_array(item) or isinstance(item, Mapping) for item in raw)
    items = [raw[row] for row in rows] if column else [_rows_of(item, rows, count) for item in raw]
    return type(raw)(*items) if hasattr(raw, "_fields") else type(raw)(items)
