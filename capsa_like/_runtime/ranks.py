"""The processes that share a `fit`. With one process, every method returns at once.

Each exchange opens with a message from every rank: the step that it has reached, or the error that stopped it. So a
rank that fails meets the others at whichever step they wait in, and all of them raise.
"""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import CapsaError, RankError, WrongTypeError
from . import budgets

T = TypeVar("T")
U = TypeVar("U")


class Ranks:
    def __init__(self, group: Any = None, device: torch.device | None = None):
        """Tensors that were on another rank's accelerator arrive on `device`."""
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise WrongTypeError(
                f"group must be a torch.distributed group that holds this process, such as dist.group.WORLD, but it "
                f"is {group!r}."
            )
        self._group, self._device = group, device
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._known: BaseException | None = None  # the last error that the other ranks need not be told of

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and error is not self._known:
                self._exchange("the end", None, error)
            raise
        self.gather("the end", None)

    def gather(self, step: str, value: T) -> list[T]:
        """Every rank's value, in their order."""
        return [value] if self.size == 1 else self._exchange(step, value, None)

    def joined(self, step: str, items: Iterable[T]) -> list[T]:
        return list(itertools.chain(*self.gather(step, list(items))))

    def first(self, step: str, value: T) -> T:
        """Rank 0's value, for results that rounding could make differ."""
        if self.size == 1:
            return value
        packed = b"" if self.rank else _packed(value)
        self.gather(step, None)
        with self._talking():
            packed = self._sent_by(0, packed)
        return self._unpacked(packed) if self.rank else value

    def add_up(self, step: str, tensors: Sequence[Tensor]) -> None:
        """Replaces each contiguous tensor by its sum over the ranks."""
        if self.size > 1:
            self.gather(f"{step}, of shapes {[tuple(tensor.shape) for tensor in tensors]}", None)
            with self._talking():
                for tensor in tensors:
                    dist.all_reduce(tensor, group=self._group)

    def divided(self, step: str, items: Sequence[T], work: Callable[[Sequence[T]], Iterable[U]]) -> list[U]:
        """A result for each item. Each rank works on a run of them."""
        start, stop = (-(-len(items) * rank // self.size) for rank in (self.rank, self.rank + 1))
        return self.joined(step, work(items[start:stop]) if start < stop else [])

    def _exchange(self, step: str, value: Any, own: BaseException | None) -> list[Any]:
        if own is not None:  # only our own errors are sure to survive pickling
            value = own if isinstance(own, CapsaError) else RankError(f"{type(own).__name__}: {own}")
        mine = _packed(value)
        # Gathering pads every message to the largest, on the device under NCCL. So large ones follow one at a time.
        small = own is not None or len(mine) <= budgets.GATHERED_BYTES
        message, messages = (step, own is not None, mine if small else b""), [("", False, b"")] * self.size
        with self._talking():
            dist.all_gather_object(messages, message, group=self._group)
            for rank, (_, failed, packed) in enumerate(messages):
                if failed:
                    error = own if own is not None and rank == self.rank else self._unpacked(packed)
                    if error is not own:
                        error.args = (f"fit failed on rank {rank}. {error}",)
                    raise error
            if len(steps := sorted({reached for reached, _, _ in messages})) > 1:
                raise RankError(
                    f"The ranks are at different steps: {steps}. Call fit on each of them, with wrappers that were "
                    "built and fitted alike."
                )
            each = [packed or self._sent_by(rank, mine) for rank, (_, _, packed) in enumerate(messages)]
        return [value if rank == self.rank else self._unpacked(packed) for rank, packed in enumerate(each)]

    def _sent_by(self, rank: int, mine: bytes) -> bytes:
        box = [mine if rank == self.rank else b""]
        dist.broadcast_object_list(box, group=self._group, group_src=rank)
        return box[0]

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """An error in here has reached every rank, or the connection is lost."""
        try:
            with torch.accelerator.device_index(
                self._device.index if self._device and self._device.type == "cuda" else None
            ):
                yield  # NCCL sends objects through the current device
        except BaseException as error:
            self._known = error
            raise

    def _unpacked(self, packed: Any) -> Any:
        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._device)

        return torch.load(io.BytesIO(packed), place, weights_only=False)


def _packed(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


SINGLE_PROCESS = Ranks()


ALONE = SINGLE_PROCESS  # RENAMED
