"""Train a member with the user's `train_fn(member, loader)`, and check that it did what a member needs.

The function knows nothing of weights. So its loader gives each example its bootstrap weight by repeating it: a weight
of 1.3 appears once in each epoch, and a second time with a chance of 0.3.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from .._data.batches import Batch, is_array
from .._data.data import Data, progress_bar
from .._data.sources import Columns, Indexed, random_round, shuffled, worker_seeds
from .._errors import DataError, ModelError, OptionError, warn
from .._model import fingerprint
from .._model.functional_copy import functional_copy, named_tensors, with_tensors
from .._model.run import nearly_equal
from .._runtime.randomness import derive_seed, generator, seeded_globals
from .._runtime.torch_private import NormWithStatistics, unwrap
from .training_job import Job, Member, MemberState, initial_module, is_frozen, trained_state

_CONTRACT = "train_fn(member, loader) must train the module that it is given, in place, on the loader that it is given."


def train_with_function(job: Job, member: Member) -> MemberState:
    assert job.train_fn is not None
    weights = job.weights_of(member)
    model_before = fingerprint.fingerprint(job.model)
    epochs = iter(progress_bar(itertools.count(), job.data.progress, desc=f"member {member}", unit="epoch"))
    with seeded_globals(member.seed, job.device), torch.enable_grad():
        module = initial_module(job.model, job.init, for_user=True)
        loader = _member_loader(job.data, weights, member.seed, epochs.__next__)
        if any(isinstance(layer, NormWithStatistics) for layer in module.modules()):
            loader.epochs.min_batch_size = 2  # one row has no batch statistics
        shapes = {name: tensor.shape for name, tensor in named_tensors(module)}
        starts = {name: tensor.detach().clone() for name, tensor in module.named_parameters() if tensor.requires_grad}
        try:
            returned = job.train_fn(module, loader)
        except Exception as error:
            error.add_note(f"This came from train_fn, on member {member}.")
            raise
    if isinstance(returned, nn.Module) and returned is not job.model and module not in returned.modules():
        module = unwrap(returned)  # such as a copy from its best epoch
    tensors = dict(named_tensors(module.to(job.device)))

    if not torch.equal(model_before, fingerprint.fingerprint(job.model)):
        raise OptionError(f"train_fn changed the weights of the model itself, on member {member}. {_CONTRACT}")
    if changed := shapes.items() ^ {name: tensor.shape for name, tensor in tensors.items()}.items():
        name = min(name for name, _ in changed)
        raise OptionError(f"train_fn added, removed or reshaped {name!r} of member {member}. Do that to the model.")
    unchanged = [name for name, start in starts.items() if torch.equal(tensors[name], start)]
    if len(unchanged) == len(starts):
        raise OptionError(f"train_fn left the weights of member {member} as they were. {_CONTRACT}")
    if weights is not None:
        _check_loader_was_read(member, loader.epochs.n_read, int(job.examples.sum()))
    frozen = [name for name in unchanged if not tensors[name].requires_grad]
    if job.init == "fresh" and frozen and not is_frozen(module):
        warn(
            f"train_fn froze {frozen[0]!r} after it was drawn anew, so it stays random. Freeze it in the model before "
            'wrapping, or pass init="trained".'
        )
    state = trained_state(tensors, job.model)
    _require_complete(job, member, module, state)
    return state


def _check_loader_was_read(member: Member, n_read: float, n_examples: int) -> None:
    advice = "Train on that loader, or apply loader.weights yourself to the examples of loader.dataset."
    if not n_read:
        raise OptionError(f"train_fn never read its loader, so member {member} ignores its weights. {advice}")
    if n_read < n_examples / 2:
        warn(f"train_fn read under half an epoch of its loader, which alone carries the bootstrap's weights. {advice}")


def _require_complete(job: Job, member: Member, module: nn.Module, state: MemberState) -> None:
    """Check that the model with this state gives the outputs of the module that was trained."""
    inputs, outputs = job.data.preview()[0].inputs, []
    for candidate in (with_tensors(job.model, state), functional_copy(module)):
        with seeded_globals(job.seed, job.device):
            outputs.append(job.runner(candidate, inputs).output)
    if outputs[0].isfinite().all() and not nearly_equal(outputs[0], outputs[1]):
        raise ModelError(
            f"Member {member} depends on something that train_fn changed outside its parameters and buffers, and only "
            "those are kept. Register it as a buffer, or set it on the model before wrapping."
        )


class MemberLoader(DataLoader[Any]):
    """The loader that `train_fn` gets."""

    epochs: "_Epochs"

    @property
    def weights(self) -> Tensor | None:
        """Each example's weight, by its index in the dataset. `None` outside a bootstrap."""
        self.epochs.n_read = math.inf  # a function that applies the weights itself need not read the loader
        return None if self.epochs.weights is None else self.epochs.weights.clone()


def _member_loader(data: Data, weights: Tensor | None, seed: int, on_epoch: Callable[[], Any]) -> MemberLoader:
    """Build a loader with the batch size, the collation and the workers of the user's."""
    source, epochs = data.source, _Epochs(data, weights, generator(seed, "order"), on_epoch)
    if not isinstance(source, Indexed):
        stream = _SizedStream(epochs.batches, len(source)) if isinstance(source, Sequence) else _Stream(epochs.batches)
        loader = MemberLoader(stream, batch_size=None, collate_fn=lambda batch: batch)
    elif source.batch_size is None:  # the user has a batch sampler
        sampler = _Repeatable(epochs.shuffled_groups, len(source.groups))
        loader = MemberLoader(source.dataset, batch_sampler=sampler, **source.loading)
    else:
        loading = source.loading
        if isinstance(source.dataset, Columns):
            to_device = data.reader.to_model_device
            loading = {"collate_fn": lambda rows: to_device(default_collate(rows), f"the {data.name}")}
        sampler, size = _Repeatable(epochs.indices, sum(map(len, source.groups))), source.batch_size
        loader = MemberLoader(source.dataset, size, sampler=sampler, drop_last=source.drop_last, **loading)
    loader.epochs, loader.generator = epochs, worker_seeds(derive_seed(seed, "workers"))
    return loader


def resample(data: Data, weights: Tensor | None, seed: int) -> Data:
    """Return one epoch of a member's loader as data, the same in every pass."""

    def epochs() -> _Epochs:
        return _Epochs(data, weights, generator(seed, "order"), lambda: None)

    if isinstance(data.source, Indexed):
        return data.with_data(replace(data.source, epoch=lambda: list(epochs().groups()), expected_draws=None))
    return data.with_data(_Repeatable(lambda: epochs().batches(), length=0))


class _Epochs:
    """Draws the epochs of one member, and counts the examples that it has handed out."""

    def __init__(self, data: Data, weights: Tensor | None, order: torch.Generator, on_epoch: Callable[[], Any]):
        self.data, self.weights, self._order, self._on_epoch = data, weights, order, on_epoch
        self.n_read = 0.0
        """The number of examples handed out, or ∞ once the weights themselves have been."""
        self.min_batch_size = 1

    def groups(self) -> Iterator[list[int]]:
        """Start an epoch, and return the batches of the user's sampler, with each index repeated by its weight."""
        assert isinstance(self.data.source, Indexed)
        self._on_epoch()
        groups = self.data.source.epoch()
        if self.weights is not None:
            drawn = self.weights[list(itertools.chain(*groups))]
            drawn = drawn * (len(drawn) / drawn.sum())  # epochs keep their length
            repeats = iter(random_round(drawn, self._order).tolist())
            groups = [[index for index in group for _ in range(next(repeats))] for group in groups]
        return filter(None, groups)

    def shuffled_groups(self) -> Iterator[list[int]]:
        """Return an epoch for a batch sampler: the user's batches, in a random order."""
        return filter(None, map(self._hand_out, shuffled(list(self.groups()), self._order)))

    def indices(self) -> Iterator[int]:
        """Yield an epoch for a sampler: all indices, in a random order."""
        for index in shuffled(list(itertools.chain(*self.groups())), self._order):
            self.n_read += 1
            yield index

    def _hand_out(self, rows: list[int]) -> list[int]:
        """Count a batch's rows. If the weights leave it one and the model needs two, drop or double it at random."""
        if len(rows) < self.min_batch_size and self.weights is not None:
            rows = 2 * rows if torch.randint(2, (), generator=self._order, device="cpu") else []
        self.n_read += len(rows)
        return rows

    def batches(self) -> Iterator[Any]:
        """Yield an epoch of a stream: its batches, with each row repeated by its weight."""
        self._on_epoch()
        repeats = None if self.weights is None else random_round(self.weights, self._order)
        for _, raw, batch in self.data.stream(self._order):
            if repeats is None:
                yield raw
            elif rows := self._hand_out(torch.repeat_interleave(repeats[batch.examples]).tolist()):
                yield self._repeat_rows(raw, rows, batch)

    def _repeat_rows(self, raw: Any, rows: list[int], batch: Batch) -> Any:
        assert batch.examples is not None
        if batch.inputs.rows == len(batch.examples):
            raw = _select_rows(raw, rows, len(batch.examples))
            read = self.data.reader.read(raw, None, batch.name)
            if read.inputs.rows == len(read.required_targets()) == len(rows):
                return raw
        raise DataError(
            f"The examples of {batch.name} cannot be repeated by their weights: they are not on axis 0 of its inputs "
            "and targets. Pass a DataLoader over a Dataset, with a collate_fn that makes such batches."
        )


class _Repeatable:
    """An iterable with a length, which starts a new epoch in each pass."""

    def __init__(self, epoch: Callable[[], Iterator[Any]], length: int):
        self._epoch, self._length = epoch, length

    def __iter__(self) -> Iterator[Any]:
        yield from self._epoch()

    def __len__(self) -> int:
        return self._length


class _Stream(IterableDataset[Any]):
    """A data set of batches, of unknown length."""

    def __init__(self, epoch: Callable[[], Iterator[Any]]):
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        return self._epoch()


class _SizedStream(_Repeatable, IterableDataset[Any]):
    """A data set of a known number of batches."""


def _select_rows(raw: Any, rows: list[int], count: int) -> Any:
    """Select rows from a batch that has `count`, and keep the batch's containers."""
    if is_array(raw):
        return getattr(raw, "iloc", raw)[rows] if raw.shape[:1] == (count,) else raw
    if isinstance(raw, Mapping):
        return type(raw)({key: _select_rows(value, rows, count) for key, value in raw.items()})  # type: ignore[call-arg]
    if isinstance(raw, SimpleNamespace) or is_dataclass(raw):
        other = copy.copy(raw)
        vars(other).update(_select_rows(vars(raw), rows, count))
        return other
    if not isinstance(raw, tuple | list):
        return raw
    is_column = len(raw) == count and not any(is_array(item) or isinstance(item, Mapping) for item in raw)
    items = [raw[row] for row in rows] if is_column else [_select_rows(item, rows, count) for item in raw]
    return type(raw)(*items) if hasattr(raw, "_fields") else type(raw)(items)
