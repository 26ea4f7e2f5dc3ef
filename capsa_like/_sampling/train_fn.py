"""Train a member with the user's own function, and check that it did what a member needs.

The loader that a member's training function gets. It gives each example its weight by repeating it.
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
from .._data.sources import Columns, Indexed, rounded, shuffled, worker_seeds
from .._errors import DataError, ModelError, OptionError, warn
from .._model import fingerprint
from .._model.functional_copy import functional_copy, named_tensors, with_tensors
from .._model.inputs import Inputs
from .._model.run import alike
from .._runtime.randomness import derive, generator, seeded_globals
from .._runtime.torch_private import NormWithStatistics, unwrap
from .training_job import Job, Member, initial, own_tensors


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


_CONTRACT = "train_fn(member, loader) must train the module that it is given, in place, on the loader that it is given."


def train_with_function(job: Job, member: Member) -> dict[str, Tensor]:
    assert job.train_fn is not None
    weights, users = job.weights_of(member), fingerprint.fingerprint(job.model)
    epochs = iter(progress_bar(itertools.count(), job.data.progress, desc=f"member {member}", unit="epoch"))
    with seeded_globals(member.seed, job.device), torch.enable_grad():
        module = initial(job.model, job.init, for_user=True)
        loader = member_loader(job.data, weights, member.seed, epochs.__next__)
        loader.epochs.least = 1 + any(isinstance(part, NormWithStatistics) for part in module.modules())
        shapes = {name: tensor.shape for name, tensor in named_tensors(module)}
        began = {name: tensor.detach().clone() for name, tensor in module.named_parameters() if tensor.requires_grad}
        try:
            returned = job.train_fn(module, loader)
        except Exception as error:
            error.add_note(f"This came from train_fn, on member {member}.")
            raise
    if isinstance(returned, nn.Module) and returned is not job.model and module not in returned.modules():
        module = unwrap(returned)  # such as a copy from its best epoch
    tensors = dict(named_tensors(module.to(job.device)))
    if not torch.equal(users, fingerprint.fingerprint(job.model)):
        raise OptionError(f"train_fn changed the weights of the model itself, on member {member}. {_CONTRACT}")
    if odd := sorted(name for name, _ in shapes.items() ^ {name: t.shape for name, t in tensors.items()}.items()):
        raise OptionError(f"train_fn added, removed or reshaped {odd[0]!r} of member {member}. Do that to the model.")
    if all(torch.equal(tensors[name], tensor) for name, tensor in began.items()):
        raise OptionError(f"train_fn left the weights of member {member} as they were. {_CONTRACT}")
    if weights is not None:
        _check_reading(member, loader.epochs.read, int(job.examples.sum()))
    frozen = [name for name, start in began.items() if not tensors[name].requires_grad and start.equal(tensors[name])]
    if job.init == "fresh" and frozen and any(p.requires_grad for p in module.parameters()):
        warn(
            f"train_fn froze {frozen[0]!r} after it was drawn anew, so it stays random. Freeze it in the model before "
            'wrapping, or pass init="trained".'
        )
    own, inputs = own_tensors(tensors, job.model), job.data.preview()[0].inputs
    kept, trained = (_output(job, one, inputs) for one in (with_tensors(job.model, own), functional_copy(module)))
    if kept.isfinite().all() and not alike(kept, trained):
        raise ModelError(
            f"Member {member} depends on something that train_fn changed outside its parameters and buffers, and only "
            "those are kept. Register it as a buffer, or set it on the model before wrapping."
        )
    return own


def _check_reading(member: Member, read: float, examples: int) -> None:
    advice = "Train on that loader, or apply loader.weights yourself to the examples of loader.dataset."
    if not read:
        raise OptionError(f"train_fn never read its loader, so member {member} ignores its weights. {advice}")
    if read < examples / 2:
        warn(f"train_fn read under half an epoch of its loader, which alone carries the bootstrap's weights. {advice}")


def _output(job: Job, module: nn.Module, inputs: Inputs) -> Tensor:
    with seeded_globals(job.seed, job.device):
        return job.runner(module, inputs).output
