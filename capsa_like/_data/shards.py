"""One rank's part of a data set. Passes read only that part, and the examples are numbered rank by rank."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, Subset

from .._errors import DataError, warn
from .._runtime.files import digest, text_digest
from .._runtime.ranks import Ranks
from .._runtime.torch_private import tree_map
from .batches import Batch, BatchReader
from .data import PREVIEW_ROWS, Data, Empty, Role
from .sources import Columns, Indexed, grouped

_FAR_APART = 2**40  # the random streams of shards whose sizes are unknown


class Shard(Data):
    """Making one is an exchange. All ranks then have one preview, so they draw the same conclusions about the model."""

    def __init__(self, data: Any, targets: Any, reader: BatchReader, ranks: Ranks, **options: Any):
        super().__init__([] if data is None else data, targets, reader, **options)
        self.ranks, self._empty = ranks, False
        self._whole: Data | None = None
        self.progress = self.progress if ranks.rank == 0 else bool(self.progress)
        self._repeats = super().repeats
        complete: Any = self._undo_distributed_sampler(data)
        try:
            first = super().preview()
        except Empty:
            first = self._clear()
        step = getattr(self.source, "batch_size", None) or _rows(first[:1])
        if self._is_replicated(first):
            complete, first = self.source, self._clear() if ranks.rank else first
        own = _rows(first), self._count(), self._repeats, reader.n_items if first else None, complete is not None
        rows, counts, repeats, n_items, have_all = zip(*ranks.gather("the sizes of the shards", own), strict=True)
        if any(have_all) and not all(have_all):
            raise DataError("Only some ranks have a DistributedSampler, so examples could count twice. Give each one.")
        if not any(rows):
            raise Empty(f"The {self.name} is empty on every rank. A generator is empty once it has been used.")
        self.start = ranks.rank * _FAR_APART if None in counts else sum(counts[: ranks.rank])
        alike = all(have_all) and len(set(ranks.gather("the batch sizes", step))) == 1  # or members would train unalike
        self._repeats, self._complete = all(repeats), complete if alike else None
        reader.n_items = reader.n_items or next(filter(None, n_items), None)
        self._first = ranks.joined("the first batches", first if sum(rows[: ranks.rank]) < PREVIEW_ROWS else [])

    def preview(self) -> list[Batch]:
        return self._previewed(iter(self._first))[1]

    @property
    def repeats(self) -> bool:
        return self._repeats

    def held_out(self, data: Any) -> Data | None:
        if not any(self.ranks.gather("the validation data", data is not None)):
            return None
        options = {"role": Role.VALIDATION, "batch_size": self._batch_size, "progress": self.progress}
        return Shard(data, None, self.reader, self.ranks, **options)

    def _reading(self, source: Indexed) -> Data:
        other = copy.copy(self)
        other.source, other._resume = source, None
        return other

    def whole(self) -> Data:
        if self._whole is None:
            self.require_passes()
            self._whole = self.instead(self._gathered() if self._complete is None else self._complete)
            self._whole._splitter = self._splitter
        return self._whole

    def _read(self, generator: torch.Generator | None) -> Iterator[Batch]:
        return iter(()) if self._empty else super()._read(generator)

    def _clear(self) -> list[Batch]:
        self.source, self._resume, self._empty = [], None, True
        return []

    def _undo_distributed_sampler(self, data: Any) -> Indexed | None:
        """That sampler pads with repeats, so each rank takes a run of the dataset instead. Returns all of it."""
        source, sampler = self.source, _distributed_sampler(data)
        plain = sampler is not None and type(sampler).__iter__ is DistributedSampler.__iter__
        if not (plain and isinstance(source, Indexed) and source.batch_size):
            return None
        assert sampler is not None
        size, count, parts = source.batch_size, len(source.dataset), sampler.num_replicas
        own = range(count * sampler.rank // parts, count * (sampler.rank + 1) // parts)
        self.source = replace(source, dataset=Subset(source.dataset, own), epoch=lambda: grouped(range(len(own)), size))
        return replace(source, epoch=lambda: grouped(range(count), size)) if parts == self.ranks.size else None

    def _is_replicated(self, first: list[Batch]) -> bool:
        """Whether every rank was given the same rows, in any order, which would otherwise count several times."""
        own = _mark(first, PREVIEW_ROWS), self._repeats, self.size, bool(first)
        marks, repeats, sizes, filled = zip(*self.ranks.gather("the data", own), strict=True)
        if not all(filled) or len(set(sizes)) > 1:
            return False
        if not all(repeats):
            return len(set(marks)) == 1
        self._resume = None
        return len(set(self.ranks.gather("the data", _unordered_mark(self._read(None))))) == 1

    def _count(self) -> int | None:
        return _rows(batch for _, _, batch in self.stream(None)) if isinstance(self.source, Sequence) else self.size

    def _gathered(self) -> Any:
        """The shards' examples, read once and sent to every rank."""
        source = self.source
        if len({_mark(itertools.islice(self._read(None), 1)) for _ in range(2)}) > 1:
            warn(
                f"The {self.name} is random, and members train on one copy of every shard, so augmentation is drawn "
                "only once. To draw it in every epoch, give each rank the whole dataset with a DistributedSampler."
            )
        parts = self.ranks.joined("the examples", [] if self._empty else [_portable(source)])
        if len({type(part[0]) for part in parts}) > 1:
            raise DataError(f"The ranks hold the {self.name} in different forms. Pass tensors, or a loader, on each.")
        datasets, groups, sizes = zip(*parts, strict=True)
        if groups[0] is None:
            return list(itertools.chain(*datasets))
        starts = itertools.accumulate(map(len, datasets), initial=0)
        shifted = [[start + i for i in group] for own, start in zip(groups, starts, strict=False) for group in own]
        epoch = shifted if sizes[0] is None else grouped(list(itertools.chain(*shifted)), sizes[0])
        if isinstance(datasets[0], Columns):
            return Indexed(Columns(tree_map(_joined, *(one.arrays for one in datasets))), lambda: epoch, sizes[0])
        return Indexed(list(itertools.chain(*datasets)), lambda: epoch, sizes[0], *self._loading())

    def _loading(self) -> tuple[dict[str, Any], bool]:
        """How this rank's loader makes batches. It is sent only if some rank has none, as it may not pickle."""
        own = (self.source.loading, self.source.drop_last) if isinstance(self.source, Indexed) else None
        if all(self.ranks.gather("the loaders", own is not None)) and own:
            return own
        return self.ranks.joined("the loaders", [own] if own else [])[0]


def _portable(source: Any) -> tuple[Any, list[list[int]] | None, int | None]:
    """The examples or batches themselves, with the indices of each batch and the batch size where there are any."""
    if not isinstance(source, Indexed):
        return tuple(source), None, None
    if isinstance(source.dataset, Columns):
        return Columns(source.dataset[list(range(len(source.dataset)))]), source.groups, source.batch_size
    read = set(itertools.chain(*source.groups))
    size = max(len(source.dataset) if hasattr(source.dataset, "__len__") else 0, max(read) + 1)
    return [source.dataset[i] if i in read else None for i in range(size)], source.groups, source.batch_size


def _joined(*arrays: Any) -> Any:
    return torch.cat(arrays) if isinstance(arrays[0], Tensor) else np.concatenate(arrays)


def _rows(batches: Iterable[Batch]) -> int:
    return sum(1 if batch.inputs.rows is None else batch.inputs.rows for batch in batches)


def _row_marks(batches: Iterable[Batch]) -> Iterator[str]:
    rows = (batch.select(slice(row, row + 1)) for batch in batches for row in range(batch.inputs.rows or 1))
    return (digest([*row.inputs.tensors, *([] if row.targets is None else [row.targets])]) for row in rows)


def _mark(batches: Iterable[Batch], most: int | None = None) -> str:
    """A digest of the first rows, or of all, that ignores how they are cut into batches."""
    return text_digest(itertools.islice(_row_marks(batches), most))


def _unordered_mark(batches: Iterable[Batch]) -> int:
    return sum(int(mark, 16) for mark in _row_marks(batches))


def _distributed_sampler(data: Any) -> DistributedSampler[Any] | None:
    sampler = getattr(data.batch_sampler, "sampler", None) if isinstance(data, DataLoader) else None
    return sampler if isinstance(sampler, DistributedSampler) else None
