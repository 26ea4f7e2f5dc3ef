"""One rank's part of a data set. Passes read only that part, and the examples are numbered rank by rank.

The ranks may hold distinct parts, one dataset with a `DistributedSampler`, or copies of the same rows. In each case a
pass counts every example once.
"""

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
from .data import PREVIEW_ROWS, Data, EmptyData, Role
from .sources import Columns, Indexed, grouped

_STREAM_SPACING = 2**40  # between the random streams of shards whose sizes are unknown


class Shard(Data):
    """One rank's data. All ranks construct theirs together. They share one preview, so they infer the same task."""

    def __init__(self, data: Any, targets: Any, reader: BatchReader, ranks: Ranks, **options: Any):
        super().__init__([] if data is None else data, targets, reader, **options)
        self.ranks, self._empty = ranks, False
        self._whole: Data | None = None
        self.progress = self.progress if ranks.rank == 0 else bool(self.progress)
        self._repeats = super().is_repeatable
        complete: Any = self._undo_distributed_sampler(data)
        try:
            first = super().preview()
        except EmptyData:
            first = self._clear()
        batch_size = getattr(self.source, "batch_size", None) or _rows(first[:1])
        if self._is_replicated(first):
            complete = self.source
            if ranks.rank > 0:
                first = self._clear()

        local = _rows(first), self._count(), self._repeats, reader.n_items if first else None, complete is not None
        rows, counts, repeats, n_items, have_all = zip(*ranks.gather("the sizes of the shards", local), strict=True)
        if any(have_all) and not all(have_all):
            raise DataError("Only some ranks have a DistributedSampler, so examples could count twice. Give each one.")
        if not any(rows):
            raise EmptyData(f"The {self.name} is empty on every rank. A generator is empty once it has been used.")
        self.start = ranks.rank * _STREAM_SPACING if None in counts else sum(counts[: ranks.rank])
        self._repeats = all(repeats)
        # With different batch sizes, a member's training would depend on the rank that it runs on.
        same_batches = all(have_all) and len(set(ranks.gather("the batch sizes", batch_size))) == 1
        self._complete = complete if same_batches else None
        reader.n_items = reader.n_items or next(filter(None, n_items), None)
        self._first = ranks.gather_lists("the first batches", first if sum(rows[: ranks.rank]) < PREVIEW_ROWS else [])

    def preview(self) -> list[Batch]:
        return self._read_preview(iter(self._first))[1]

    @property
    def is_repeatable(self) -> bool:
        return self._repeats

    def held_out(self, data: Any) -> Data | None:
        if not any(self.ranks.gather("the validation data", data is not None)):
            return None
        return Shard(data, None, self.reader, self.ranks, **self._options(Role.VALIDATION))

    def _with_source(self, source: Indexed) -> Data:
        other = copy.copy(self)
        other.source, other._resume = source, None
        return other

    def from_all_ranks(self) -> Data:
        if self._whole is None:
            self.require_repeatable()
            self._whole = self.with_data(self._gather_examples() if self._complete is None else self._complete)
            self._whole._splitter = self._splitter
        return self._whole

    def _read(self, generator: torch.Generator | None) -> Iterator[Batch]:
        return iter(()) if self._empty else super()._read(generator)

    def _clear(self) -> list[Batch]:
        """Make this rank's part empty, and return its preview."""
        self.source, self._resume, self._empty = [], None, True
        return []

    def _undo_distributed_sampler(self, data: Any) -> Indexed | None:
        """Replace a `DistributedSampler`, which pads with repeats, by this rank's slice of the dataset.

        Return the whole dataset, or `None` unless there is such a sampler with one part for each rank.
        """
        source = self.source
        sampler = getattr(data.batch_sampler, "sampler", None) if isinstance(data, DataLoader) else None
        if not isinstance(sampler, DistributedSampler) or type(sampler).__iter__ is not DistributedSampler.__iter__:
            return None
        if not (isinstance(source, Indexed) and source.batch_size):
            return None
        size, count, parts = source.batch_size, len(source.dataset), sampler.num_replicas
        subset = Subset(source.dataset, range(count * sampler.rank // parts, count * (sampler.rank + 1) // parts))
        self.source = replace(source, dataset=subset, epoch=lambda: grouped(range(len(subset)), size))
        return replace(source, epoch=lambda: grouped(range(count), size)) if parts == self.ranks.size else None

    def _is_replicated(self, first: list[Batch]) -> bool:
        """Return whether every rank was given the same rows, in any order, which would count several times."""
        local = _checksum(first, PREVIEW_ROWS), self._repeats, self.size, bool(first)
        checksums, repeats, sizes, have_rows = zip(*self.ranks.gather("the data", local), strict=True)
        if not all(have_rows) or len(set(sizes)) > 1:
            return False
        if not all(repeats):
            return len(set(checksums)) == 1
        self._resume = None
        unordered = sum(int(checksum, 16) for checksum in _row_checksums(self._read(None)))
        return len(set(self.ranks.gather("the data", unordered))) == 1

    def _count(self) -> int | None:
        """Count this rank's examples, or return `None` if that would use up a stream."""
        return _rows(batch for _, _, batch in self.stream(None)) if isinstance(self.source, Sequence) else self.size

    def _gather_examples(self) -> Any:
        """Read every shard once, send it to all ranks, and return them as one source."""
        if len({_checksum(itertools.islice(self._read(None), 1)) for _ in range(2)}) > 1:
            warn(
                f"The {self.name} is random, and members train on one copy of every shard, so augmentation is drawn "
                "only once. To draw it in every epoch, give each rank the whole dataset with a DistributedSampler."
            )
        parts = self.ranks.gather_lists("the examples", [] if self._empty else [_materialise(self.source)])
        if len({type(part[0]) for part in parts}) > 1:
            raise DataError(f"The ranks hold the {self.name} in different forms. Pass tensors, or a loader, on each.")
        datasets, groups, sizes = zip(*parts, strict=True)
        if groups[0] is None:
            return list(itertools.chain(*datasets))
        shards = zip(groups, itertools.accumulate(map(len, datasets), initial=0), strict=False)
        shifted = [[start + index for index in group] for shard_groups, start in shards for group in shard_groups]
        epoch = shifted if sizes[0] is None else grouped(list(itertools.chain(*shifted)), sizes[0])
        if isinstance(datasets[0], Columns):
            arrays = tree_map(_concatenate, *(dataset.arrays for dataset in datasets))
            return Indexed(Columns(arrays), lambda: epoch, sizes[0])
        return Indexed(list(itertools.chain(*datasets)), lambda: epoch, sizes[0], *self._loading())

    def _loading(self) -> tuple[dict[str, Any], bool]:
        """Return the loader's arguments and `drop_last`. They may not pickle, so are sent only if a rank has none."""
        local = (self.source.loading, self.source.drop_last) if isinstance(self.source, Indexed) else None
        if all(self.ranks.gather("the loaders", local is not None)) and local:
            return local
        return self.ranks.gather_lists("the loaders", [local] if local else [])[0]


def _materialise(source: Any) -> tuple[Any, list[list[int]] | None, int | None]:
    """Load the examples or batches. Return them with each batch's indices and the batch size, if there are any."""
    if not isinstance(source, Indexed):
        return tuple(source), None, None
    if isinstance(source.dataset, Columns):
        return Columns(source.dataset[list(range(len(source.dataset)))]), source.groups, source.batch_size
    examples = [source.dataset[index] if is_read else None for index, is_read in enumerate(source.mask().tolist())]
    return examples, source.groups, source.batch_size


def _concatenate(*arrays: Any) -> Any:
    return torch.cat(arrays) if isinstance(arrays[0], Tensor) else np.concatenate(arrays)


def _rows(batches: Iterable[Batch]) -> int:
    return sum(1 if batch.inputs.rows is None else batch.inputs.rows for batch in batches)


def _row_checksums(batches: Iterable[Batch]) -> Iterator[str]:
    rows = (batch.select(slice(row, row + 1)) for batch in batches for row in range(batch.inputs.rows or 1))
    return (digest(row.inputs.tensors if row.targets is None else [*row.inputs.tensors, row.targets]) for row in rows)


def _checksum(batches: Iterable[Batch], max_rows: int | None = None) -> str:
    """Return a checksum of the first rows, or of all, that ignores how they are cut into batches."""
    return text_digest(itertools.islice(_row_checksums(batches), max_rows))
