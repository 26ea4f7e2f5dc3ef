"""Turn a data set, in any of the forms that users hold, into examples with indices or a stream of batches.

`source_of` returns an `Indexed` for arrays, a `Dataset` or a plain `DataLoader`, whose examples keep their identity in
any order. Anything else stays an iterable of the user's batches.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from .._errors import DataError, WrongTypeError
from .._kernel.arrays import require_same_order, to_array
from .._runtime.torch_private import tree_leaves, tree_map_only
from .batches import BatchReader, is_array, is_frame

_TOKENISE_ADVICE = 'For text, pass tokenizer(texts, padding=True, return_tensors="pt").'
_LOADER_ARGUMENTS = (
    *("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"),
    *("pin_memory", "prefetch_factor", "persistent_workers"),
)


@dataclass(frozen=True)
class Columns:
    """Arrays with one row for each example, in a tuple or a dict, as a dataset."""

    arrays: Any

    def __len__(self) -> int:
        return len(tree_leaves(self.arrays)[0])

    def __getitem__(self, rows: int | list[int]) -> Any:
        return tree_map_only(is_array, operator.itemgetter(rows), self.arrays)


@dataclass(frozen=True)
class Indexed:
    """Data whose examples have indices, so that they keep their identity in any order."""

    dataset: Any
    epoch: Callable[[], list[list[int]]]
    """Returns the indices of each batch. A custom sampler may give others each time."""
    batch_size: int | None
    """`None` if the user chose which examples share a batch."""
    loading: dict[str, Any] = field(default_factory=dict)
    """The arguments of the user's `DataLoader` that say how a batch is made."""
    drop_last: bool = False
    """What the user's loader did. Only their own training function sees it."""
    expected_draws: Tensor | None = None
    """How often a weighted sampler draws each index in an epoch, on average."""
    generator: torch.Generator | None = None
    """The loader's, from which it draws its workers' seeds. `None` is the global one."""
    as_in_a_loop: bool = False
    """Whether a pass draws from `generator`, as the user's loop would. In `fit`, the rows decide the workers' seeds."""

    @cached_property
    def groups(self) -> list[list[int]]:
        """The one epoch that every pass outside training reads. A weighted sampler's is its average, rounded."""
        if self.expected_draws is None or self.batch_size is None:
            return self.epoch()
        return grouped(torch.repeat_interleave(random_round(self.expected_draws, None)).tolist(), self.batch_size)

    def mask(self) -> Tensor:
        """Return a mask, on the CPU, of the dataset's indices that are in `groups`."""
        visited = list(itertools.chain(*self.groups))
        size = max(len(self.dataset) if isinstance(self.dataset, Sized) else 0, max(visited) + 1)
        mask = torch.zeros(size, dtype=torch.bool, device="cpu")
        mask[visited] = True
        return mask

    def each_once(self) -> tuple["Indexed", Tensor]:
        """Return the same examples without repeats, and how often an epoch holds each index."""
        if self.expected_draws is not None and self.batch_size is not None:
            counts, groups = self.expected_draws, grouped(self.expected_draws.nonzero()[:, 0].tolist(), self.batch_size)
        else:
            counts = torch.tensor(list(itertools.chain(*self.groups)), device="cpu").bincount().double()
            groups = self.groups if counts.max() == 1 else _without_repeats(self.groups)
        return replace(self, epoch=lambda: groups, expected_draws=None), counts

    @cached_property
    def varies(self) -> bool:
        """Whether epochs differ in their examples, and not just in their order."""
        return sorted(itertools.chain(*self.groups)) != sorted(itertools.chain(*self.epoch()))

    def shuffled(self, generator: torch.Generator) -> list[list[int]]:
        """Return one epoch in random order. Batches that the user chose stay together."""
        if self.batch_size is None:
            return shuffled(self.epoch(), generator)
        return grouped(shuffled(sorted(itertools.chain(*self.epoch())), generator), self.batch_size)

    def fetch(self, groups: list[list[int]]) -> Iterable[Any]:
        """Load the batches with these indices, in the user's form."""
        if isinstance(self.dataset, Columns):
            return map(self.dataset.__getitem__, groups)
        seeds = self.generator if self.as_in_a_loop else worker_seeds(hash(tuple(map(tuple, groups))))
        return DataLoader(self.dataset, batch_sampler=groups, generator=seeds, **self.loading)


def source_of(data: Any, targets: Any, reader: BatchReader, name: str, batch_size: int) -> Indexed | Iterable[Any]:
    """Work out the form of the user's data. `name` is what messages call it."""
    if isinstance(data, Indexed):
        return data
    is_pair = isinstance(data, tuple) and len(data) == 2 and targets is None
    reader.require_no_boxes(data[1] if is_pair else targets, f"the {name}")
    if reader.heads:
        targets = _by_head(targets, reader)
        if isinstance(data, tuple) and len(data) > 1:
            data = (*data[:-1], _by_head(data[-1], reader))
    if reader.collate_fn is not None and not isinstance(data, DataLoader):  # a loader has its own
        return _from_rows(data, targets, reader, name, batch_size)
    if isinstance(data, list) and data and _is_numbers(data[0]):
        if len({np.shape(row) for row in data}) > 1:
            raise DataError(f"The rows of the {name} differ in length. {_TOKENISE_ADVICE}")
        data = np.asarray(data)
    if isinstance(data, list) and data and isinstance(data[0], str) and reader.batch_fn is None:
        raise DataError(f"The {name} is text. {_TOKENISE_ADVICE}")
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], tuple) and is_array(data[1]):
        data = (*data[0], data[1])
    if is_pair and isinstance(data[0], Mapping) and isinstance(data[1], list) and _is_numbers(data[1]):
        data, targets = data  # as from a tokenizer, with a list of labels
    if _are_columns(data, reader):
        if targets is not None:
            column = targets if is_array(targets) or isinstance(targets, Mapping) else np.asarray(targets)
            data = (*data, column) if isinstance(data, tuple | list) else (data, column)
        return _from_columns(data, reader, name, batch_size)
    if targets is not None:
        raise DataError(
            f"targets goes with tensors or arrays, but the {name} is a {type(data).__name__}, which holds its own. "
            "For a second data set, pass validation= by name."
        )
    if isinstance(data, DataLoader):
        return _from_loader(data, reader)
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, Sequence | Mapping)
    if indexed or isinstance(data, IterableDataset):
        return _from_dataset(data, reader, batch_size)
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        return data
    advice = "Pass a DataLoader, a Dataset, an iterable of batches, or tensors or arrays."
    if isinstance(data, Mapping) and "input_ids" in data:
        advice += f" {_TOKENISE_ADVICE}"
    elif isinstance(data, Mapping):
        advice = "Each value of a dict must be an array with all the rows. For one record, pass pd.DataFrame([record])."
    raise WrongTypeError(f"The {name} is a {type(data).__name__}. {advice}")


def _by_head(targets: Any, reader: BatchReader) -> Any:
    """Convert a frame whose columns are the heads to a dict. Return any other targets as they are."""
    named = is_frame(targets) and set(reader.heads) <= set(targets.columns)
    return {head: targets[head] for head in reader.heads} if named else targets


def _from_rows(data: Any, targets: Any, reader: BatchReader, name: str, batch_size: int) -> Indexed | Iterable[Any]:
    """Return the source for data that comes with a `collate_fn`."""
    has_rows = isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, tuple | Mapping)
    if targets is not None or not (isinstance(data, IterableDataset) or (has_rows and not hasattr(data, "__array__"))):
        raise DataError(
            f"collate_fn makes batches from a dataset or a list of rows that hold their own targets, but the {name} "
            f"is a {type(data).__name__}{'' if targets is None else ' with targets beside it'}. Leave collate_fn out."
        )
    return _from_dataset(data, reader, batch_size)


def _from_dataset(data: Any, reader: BatchReader, batch_size: int) -> Indexed | Iterable[Any]:
    collate = reader.collate_columns(reader.collate_fn) if _is_hugging_face(data) else reader.collate_fn
    seeds = torch.Generator(torch.get_default_device())
    return _from_loader(DataLoader(data, batch_size, collate_fn=collate, generator=seeds), reader)


def _is_hugging_face(dataset: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "datasets" for kind in type(dataset).__mro__)


def _is_numbers(row: Any) -> bool:
    return isinstance(row, Real) or (isinstance(row, list) and bool(row) and all(map(_is_numbers, row)))


def _are_columns(data: Any, reader: BatchReader) -> bool:
    """Return whether `data` is one big batch, such as x, (x, y) or a dict of arrays, and not a sequence of batches."""
    if isinstance(data, Mapping):
        return bool(data) and all(is_array(value) or _is_dict_of_arrays(value) for value in data.values())
    if not isinstance(data, tuple | list):
        return is_array(data)
    if not data or not all(map(is_array, data)):
        return isinstance(data, tuple) and (any(map(is_array, data)) or _is_inputs_and_heads(data, reader))
    if reader.expects_targets or len(data) == 1:
        return True
    # Arrays without targets could be either. Columns have equal lengths, and batches have equal row shapes.
    if len({len(array) for array in data}) > 1:
        return False
    kinds = {(array.shape[1:], getattr(array, "dtype", None)) for array in data}  # a data frame has no one dtype
    if len(kinds) > 1 or len(data) == reader.n_inputs:
        return len(data) <= reader.n_inputs + 1 or isinstance(data, tuple)
    if isinstance(data, tuple) and len(data) == reader.n_inputs + 1:
        raise DataError(
            "The data is a tuple of arrays of one shape, which could be batches or inputs and their targets. "
            "Pass batches as a list, or the inputs alone."
        )
    return False


def _is_dict_of_arrays(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(is_array, value.values()))


def _is_inputs_and_heads(data: tuple[Any, ...], reader: BatchReader) -> bool:
    """Return whether this is a dict of inputs and a dict of targets by head, and not two batches."""
    pair = len(data) == 2 and all(map(_is_dict_of_arrays, data))
    return pair and bool(reader.heads) and set(reader.heads) >= set(data[1])


def _from_columns(data: Any, reader: BatchReader, name: str, batch_size: int) -> Indexed:
    """Check that the arrays' rows match, and return them as a dataset."""

    def column(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: column(item) for key, item in value.items()}
        if is_frame(value):
            return reader.frames.array(value, f"the {name}")
        if hasattr(value, "iloc"):
            reader.frames.require_not_one_row(value, f"the {name}")
        return value if isinstance(value, Tensor) else to_array(value)

    indexes = [leaf.index for leaf in tree_leaves(data) if hasattr(leaf, "iloc")]
    if indexes:
        require_same_order(f"The frames or series of the {name}", *indexes)
    data = tuple(map(column, data)) if isinstance(data, tuple | list) else column(data)
    shapes = [tuple(leaf.shape) for leaf in tree_leaves(data)]
    if len({shape[:1] for shape in shapes}) > 1 or not shapes[0]:
        raise DataError(f"The arrays of the {name} need the same number of rows, but their shapes are {shapes}.")
    return Indexed(Columns(data), lambda: grouped(range(shapes[0][0]), batch_size), batch_size)


def _from_loader(loader: DataLoader[Any], reader: BatchReader) -> Indexed | Iterable[Any]:
    """Return the examples that a loader stands for, with shuffling and `drop_last` undone."""
    custom = type(loader).__iter__ is not DataLoader.__iter__
    if custom or loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return loader

    batches, loading = loader.batch_sampler, {name: getattr(loader, name) for name in _LOADER_ARGUMENTS}
    if _is_hugging_face(loader.dataset) and loader.collate_fn is default_collate and reader.batch_fn is None:
        loading["collate_fn"] = reader.collate_columns(None)
    # Once the shuffling is undone, no random draw can match the user's loop, so only workers need the loader's seed.
    unseeded = type(loader.sampler) is RandomSampler and not loader.num_workers
    generator = worker_seeds(0) if unseeded else loader.generator
    indexed = partial(Indexed, loader.dataset, loading=loading, generator=generator, as_in_a_loop=not reader.labelled)
    if type(batches) is not BatchSampler:
        return indexed(lambda: [list(map(int, group)) for group in batches], None)

    sampler, size, fitting = batches.sampler, batches.batch_size, reader.labelled
    expected = _expected_draws(sampler) if fitting and type(sampler) is WeightedRandomSampler else None

    def epoch() -> list[list[int]]:
        return grouped(list(map(int, _population(sampler, fitting))), size)

    return indexed(epoch, size, drop_last=batches.drop_last, expected_draws=expected)


def _expected_draws(sampler: WeightedRandomSampler) -> Tensor:
    """Return how often each example counts. The counts add up to the number of examples that can be drawn."""
    weights = sampler.weights.cpu()
    if not sampler.replacement:  # an example is drawn with a chance near 1 − exp(−tw), for a t that all share (Rosén)
        rate = 0.0
        for _ in range(200):  # Newton's method for t
            undrawn = torch.exp(-rate * weights)
            rate += (sampler.num_samples - float((1 - undrawn).sum())) / max(float(weights @ undrawn), 1e-300)
        weights = -torch.expm1(-rate * weights) if sampler.num_samples < weights.count_nonzero() else weights.sign()
    return weights * (weights.count_nonzero() / weights.sum())


def _population(sampler: Any, fitting: bool) -> Iterable[int]:
    """Return the examples that a sampler stands for. The length of its epoch says nothing of the data's size."""
    if type(sampler) is SubsetRandomSampler:
        return sampler.indices
    if type(sampler) is RandomSampler:
        return range(len(sampler.data_source))
    if type(sampler) is WeightedRandomSampler:
        if not fitting:
            return range(len(sampler.weights))
        if sampler.replacement:
            return torch.multinomial(sampler.weights, int(sampler.weights.count_nonzero()), replacement=True).tolist()
        return torch.repeat_interleave(random_round(_expected_draws(sampler), None)).tolist()
    if fitting and type(sampler).__iter__ is DistributedSampler.__iter__:  # the model trained on every rank's part
        return range(len(sampler.dataset))
    return sampler


def worker_seeds(seed: int) -> torch.Generator:
    """Return a generator for a `DataLoader`, so that it leaves the global one to the model's dropout."""
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def random_round(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """Round each weight up or down at random, without bias. Systematic sampling makes them keep their sum."""
    floors = weights.floor()
    order = torch.randperm(len(weights), generator=generator, device="cpu")
    offset = torch.rand((), generator=generator, dtype=torch.float64, device="cpu")
    edges = (weights - floors)[order].cumsum(0) + offset
    return floors.index_add(0, order, edges.floor().diff(prepend=edges.new_zeros(1))).long()


def _without_repeats(groups: list[list[int]]) -> list[list[int]]:
    """Keep each index once, in the last group that holds it."""
    last = {index: number for number, group in enumerate(groups) for index in group}
    unique = ([index for index in dict.fromkeys(group) if last[index] == number] for number, group in enumerate(groups))
    return list(filter(None, unique))


def grouped(indices: Sequence[int], size: int) -> list[list[int]]:
    return [list(indices[start : start + size]) for start in range(0, len(indices), size)]


def shuffled(items: Sequence[Any], generator: torch.Generator) -> list[Any]:
    return [items[index] for index in torch.randperm(len(items), generator=generator, device="cpu").tolist()]
