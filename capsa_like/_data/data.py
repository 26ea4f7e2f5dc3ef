"""A user's data set as something to make passes over, whatever its form.

`sources.py` turns that form into examples with indices or a stream of batches, and `batches.py` reads each batch.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, check_integer
from .._kernel.arrays import index_of
from .._model.run import Runner
from .._model.trials import RowSplitter
from .._runtime import budgets
from .._runtime.files import digest
from .._runtime.ranks import SINGLE_PROCESS
from .batches import Batch, BatchReader
from .sources import Columns, Indexed, grouped, shuffled, source_of
from .targets import MissingValues

PREVIEW_ROWS = 128


class Role(Enum):
    """What a data set is for, which decides how its rows are checked."""

    TRAINING = auto()
    VALIDATION = auto()
    VALIDATION_ALONE = auto()
    """Held-out data in a `fit` without training data. It must also show whether the outputs suit the task."""
    OTHER = auto()


_NAMES = {Role.TRAINING: "training data", Role.VALIDATION: "validation data", Role.VALIDATION_ALONE: "validation data"}


class EmptyData(DataError):
    """The data has no rows."""


class Data:
    """One data set. Iterating over it is one pass, in batches that are on the model's device."""

    ranks = SINGLE_PROCESS
    """The processes that each hold a part of the data. What a pass learns has to be exchanged among them."""
    start = 0
    """Where this part begins in a stream of random numbers with one for each example."""
    self_labelled = False
    """Whether the model's own predictions stand for the targets, in a `fit` that has none and can do without."""

    def __init__(
        self,
        data: Any,
        targets: Any,
        reader: BatchReader,
        *,
        role: Role,
        batch_size: int,
        progress: bool | None,
        name: str = "data",
    ):
        """`name` is what messages call data whose role is `OTHER`."""
        self.role, self.name = role, _NAMES.get(role, name)
        self.progress, self.reader = progress, reader
        self._batch_size = check_integer("batch_size", batch_size, minimum=1)
        self.source = source_of(data, targets, reader, self.name, self._batch_size)
        self.indexes: list[Any] = []
        """The pandas index, or `None`, of each part that has been read for a prediction."""
        if isinstance(self.source, Indexed) and isinstance(self.source.dataset, Columns) and not reader.labelled:
            self.indexes.append(index_of(data))
        self._resume: Iterator[Batch] | None = None  # the pass that `preview` began
        self._passes = 0
        self.rows_read = 0
        """The most rows that any pass has read."""
        self._first_batches: list[Batch] = []  # of data that can be read only once
        self._splitter: RowSplitter | None = None
        self._missing_values: MissingValues | None = None
        # By a batch's place in a stream, its examples' numbers and its targets' digest. `example_mask` fills it.
        self._places: dict[int, tuple[Tensor, str]] | None = None

    def split_for(self, model: nn.Module, runner: Runner, cost: float = 0.0) -> None:
        """Make later passes cut a batch into groups of rows, if the model's output for it would be large.

        `cost` is the number of values that the caller holds per value of the inputs, if that can exceed the output.
        """
        self._splitter = self._splitter or RowSplitter(model, runner)
        self._splitter.cost = max(self._splitter.cost, cost)
        if self.role is not Role.OTHER:
            self._missing_values = self._missing_values or MissingValues(model, runner)

    def preview(self) -> list[Batch]:
        """Return the first few batches. The next pass starts with them, so a generator loses nothing."""
        batches = self._resume or self._read(None)
        consumed, first = self._read_preview(batches)
        self._resume = itertools.chain(consumed, batches)
        return first

    def _read_preview(self, batches: Iterator[Batch]) -> tuple[list[Batch], list[Batch]]:
        """Read enough batches for a preview. Return them, and the first group of rows of each."""
        consumed, first, rows, values = [], [], 0, 0.0
        for batch in batches:
            consumed.append(batch)
            first.append(self._split(batch)[0])
            rows += batch.inputs.rows or 1
            values += self._splitter.estimate_outputs(batch.inputs) if self._splitter else 0
            if rows >= PREVIEW_ROWS or values >= budgets.ROW_GROUP:
                break
        return consumed, first

    def __iter__(self) -> Iterator[Batch]:
        batches, self._resume = self._resume or self._read(None), None
        items = self.source.groups if isinstance(self.source, Indexed) else self.source
        total = len(items) if isinstance(items, Sequence) else None
        counted = progress_bar(batches, self.progress, desc=self.name, total=total, unit="batch")
        return itertools.chain.from_iterable(map(self._split, counted))

    def _split(self, batch: Batch) -> list[Batch]:
        """Check a batch, and cut it into the groups of rows that a pass yields."""
        if self._missing_values is not None:
            self._missing_values.require_filled(batch)
        if self.self_labelled:
            if batch.targets is not None:
                raise DataError(f"There are targets in {batch.name}, but none in the first. Pass all of them, or none.")
            batch = replace(batch, self_labelled=True)
        row_tensors = (tensor for tensor in (batch.targets, batch.examples) if tensor is not None)
        if self._splitter is None or not all(map(batch.inputs.has_rows, row_tensors)):
            return [batch]
        return [batch.select(rows) for rows in self._splitter.groups(batch.inputs)] or [batch]

    def shuffled(self, generator: torch.Generator) -> Iterator[Batch]:
        """Return one epoch in random order. A stream of batches keeps its own order."""
        self._resume = None
        return self._read(generator)

    def with_data(self, data: Any, role: Role | None = None) -> "Data":
        """Return other data that is read in the same way as this."""
        return Data(data, None, self.reader, **self._options(role or self.role))

    def _options(self, role: Role) -> dict[str, Any]:
        return {"role": role, "name": self.name, "batch_size": self._batch_size, "progress": self.progress}

    def held_out(self, data: Any) -> "Data | None":
        """Return the validation data that goes with this training data, if there is any."""
        return None if data is None else self.with_data(data, Role.VALIDATION)

    def as_in_a_loop(self) -> "Data":
        """Return the same data, with a loader that draws its random numbers as it would in the user's loop."""
        return self._with_source(replace(self.source, as_in_a_loop=True)) if isinstance(self.source, Indexed) else self

    def from_all_ranks(self) -> "Data":
        """Return the parts of all ranks together, for work that one rank does alone."""
        return self

    @property
    def size(self) -> int | None:
        """How many examples a pass reads, if that is known beforehand."""
        return sum(map(len, self.source.groups)) if isinstance(self.source, Indexed) else None

    @property
    def is_repeatable(self) -> bool:
        """Whether the data can be read more than once."""
        return not isinstance(self.source, Iterator)

    @cached_property
    def has_targets(self) -> bool:
        """Whether the batches hold targets. It is cached, since a stream that has been read has no preview."""
        return self.preview()[0].targets is not None

    def require_repeatable(self) -> None:
        """Raise if the data can be read only once."""
        if not self.is_repeatable:
            raise self._exhausted_error()

    def _exhausted_error(self) -> DataError:
        return DataError(
            f"A second pass over the {self.name} is needed, but it can be read only once. "
            "Pass a DataLoader, a Dataset or a list of batches."
        )

    def example_mask(self, *, every_epoch: bool = False) -> Tensor:
        """Return a mask, on the CPU, of the dataset's indices that a pass reads, or that any epoch might read.

        A stream's examples are numbered by their place. That takes a pass, and later passes must keep its order.
        """
        if isinstance(self.source, Indexed):
            mask = self.source.mask()
            return torch.ones_like(mask) if every_epoch and self.source.varies else mask
        if self._places is None:
            self.require_repeatable()
            self._resume, places, count = None, {}, 0
            for place, _, batch in self.stream(None):
                size = _n_examples(batch)
                places[place] = torch.arange(count, count + size, device="cpu"), _target_digest(batch)
                count += size
            self._places = places
        return torch.ones(sum(len(indices) for indices, _ in self._places.values()), dtype=torch.bool, device="cpu")

    def without_repeats(self) -> tuple["Data", Tensor | None]:
        """Return data that holds each example once, and how often this data holds each, or `None` if always once."""
        if not isinstance(self.source, Indexed):
            return self, None
        source, counts = self.source.each_once()
        if self.source.expected_draws is None and source.groups is self.source.groups:
            return self, None
        return self._with_source(source), counts

    def _with_source(self, source: Indexed) -> "Data":
        return self.with_data(source)

    def sample(self, count: int) -> Iterator[Batch]:
        """Return about `count` rows, spread evenly over data that has been read. A generator has only its first."""
        source, stride = self.source, max(1, math.ceil((self.size or self.rows_read) / count))
        if isinstance(source, Indexed) and source.batch_size:
            indices = sorted(set(itertools.chain(*source.groups)))
            batches = self._usable(self.read_groups(grouped(indices[::stride], source.batch_size)))
        elif self.is_repeatable and self.rows_read:
            batches = itertools.islice(self._read(None), 0, None, stride)
        else:
            batches = iter(self._first_batches)
        return itertools.chain.from_iterable(map(self._split, batches))

    def read_groups(self, groups: list[list[int]]) -> Iterator[Batch]:
        """Read the batches with these indices from indexed data."""
        assert isinstance(self.source, Indexed)
        for number, (raw, group) in enumerate(zip(self.source.fetch(groups), groups, strict=True)):
            yield self.reader.read(raw, torch.tensor(group, device="cpu"), f"batch {number} of the {self.name}")

    def stream(self, generator: torch.Generator | None) -> Iterator[tuple[int, Any, Batch]]:
        """Yield each batch of a stream: its place, the user's object, and the batch as read. Only lists shuffle."""
        source = self.source
        assert not isinstance(source, Indexed)
        raw_batches: Iterable[tuple[int, Any]] = enumerate(source)
        if generator is not None and isinstance(source, Sequence):
            raw_batches = ((place, source[place]) for place in shuffled(range(len(source)), generator))
        for place, raw in raw_batches:
            batch = self.reader.read(raw, None, f"batch {place} of the {self.name}")
            if not self.reader.labelled:
                self.indexes.append(index_of(raw))
            if self._places is not None:
                examples, target_digest = self._places.get(place, (None, None))
                if target_digest != _target_digest(batch):
                    raise DataError(
                        f"The targets of {batch.name} change from pass to pass, and a stream's examples are known only "
                        "by their place, so no weight could stay with its example. Pass a Dataset with __getitem__, "
                        "a DataLoader over one, or a list of batches."
                    )
                batch = replace(batch, examples=examples)
            yield place, raw, batch

    def _usable(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Drop empty batches, and the rows of validation data that are out of scope."""
        if self.role in (Role.VALIDATION, Role.VALIDATION_ALONE):
            batches = filter(None, map(Batch.in_scope, batches))
        return (batch for batch in batches if batch.inputs.rows != 0)

    def _read(self, generator: torch.Generator | None) -> Iterator[Batch]:
        """Make one pass, shuffled by `generator`, or in order if that is `None`."""
        source, rows = self.source, 0
        if isinstance(source, Indexed):
            batches = self.read_groups(source.groups if generator is None else source.shuffled(generator))
        else:
            if self._passes:
                self.require_repeatable()
            batches = (batch for _, _, batch in self.stream(generator))
        self._passes += 1
        for batch in self._usable(batches):
            if isinstance(source, Iterator) and rows < PREVIEW_ROWS:
                self._first_batches.append(batch)
            rows += batch.inputs.rows or 1
            self.rows_read = max(self.rows_read, rows)
            yield batch
        if not rows and self._passes > 1:
            raise self._exhausted_error()
        if not rows:
            raise EmptyData(f"The {self.name} is empty: it has no rows. A generator is empty once it has been used.")


def progress_bar(items: Iterable[Any], progress: bool | None, **labels: Any) -> Iterable[Any]:
    """Wrap items in a progress bar. `None` shows it on a terminal or in a notebook."""
    if progress is False:
        return items
    from tqdm.auto import tqdm  # here, since it is slow to import

    return tqdm(items, disable=None if progress is None else False, leave=False, **labels)


def _n_examples(batch: Batch) -> int:
    """Count a batch's examples. Those are the rows of its targets, unless each input row has several."""
    targets, rows = len(torch.atleast_1d(batch.required_targets())), batch.inputs.rows
    return rows if rows and targets % rows == 0 else targets


def _target_digest(batch: Batch) -> str:
    return digest([batch.required_targets()])
