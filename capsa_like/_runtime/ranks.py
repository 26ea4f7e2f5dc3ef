"""The processes that share a `fit`. With one process, every method returns at once.

Each exchange opens with a message from every rank: the step that it has reached, or the error that stopped it. So a
rank that fails meets the others at whichever step they wait in, and all of them raise.
"""

import io
import itertools
import math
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
    """A `torch.distributed` group. Tensors from another rank's accelerator arrive on `device`."""

    def __init__(self, group: Any = None, device: torch.device | None = None):
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise WrongTypeError(
                f"group must be a torch.distributed group that holds this process, such as dist.group.WORLD, but it "
                f"is {group!r}."
            )
        self._group, self._device = group, device
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._shared_error: BaseException | None = None  # the last error that has reached every rank

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Run a block so that an error on one rank is raised on all."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and error is not self._shared_error:
                self._exchange("the end", None, error)
            raise
        self.gather("the end", None)

    def gather(self, step: str, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks. `step` names the exchange, and must agree on all."""
        return [value] if self.size == 1 else self._exchange(step, value, None)

    def gather_lists(self, step: str, items: Iterable[T]) -> list[T]:
        """Concatenate the items of all ranks."""
        return list(itertools.chain(*self.gather(step, list(items))))

    def from_rank_zero(self, step: str, value: T) -> T:
        """Return rank 0's value, for results that rounding could make differ."""
        if self.size == 1:
            return value
        packed = b"" if self.rank else _pack(value)
        self.gather(step, None)
        with self._communicating():
            packed = self._broadcast(0, packed)
        return self._unpack(packed) if self.rank else value

    def all_reduce(self, step: str, tensors: Sequence[Tensor]) -> None:
        """Replace each contiguous tensor by its sum over the ranks, in place."""
        if self.size > 1:
            self.gather(f"{step}, of shapes {[tuple(tensor.shape) for tensor in tensors]}", None)
            with self._communicating():
                for tensor in tensors:
                    dist.all_reduce(tensor, group=self._group)

    def map_sharded(self, step: str, items: Sequence[T], work: Callable[[Sequence[T]], Iterable[U]]) -> list[U]:
        """Give each rank a run of the items to `work` on, and return the results for all items."""
        start, stop = (math.ceil(len(items) * rank / self.size) for rank in (self.rank, self.rank + 1))
        return self.gather_lists(step, work(items[start:stop]) if start < stop else [])

    def _exchange(self, step: str, value: Any, local_error: BaseException | None) -> list[Any]:
        """Gather a value from every rank. Raise instead if any rank has an error, or if the steps differ."""
        if isinstance(local_error, CapsaError):
            value = local_error
        elif local_error is not None:  # only our own errors are sure to survive pickling
            value = RankError(f"{type(local_error).__name__}: {local_error}")
        payload = _pack(value)
        # Gathering pads every message to the largest, on the device under NCCL. So large ones follow one at a time.
        small = local_error is not None or len(payload) <= budgets.GATHERED_BYTES
        message = (step, local_error is not None, payload if small else b"")
        messages = [("", False, b"")] * self.size
        with self._communicating():
            dist.all_gather_object(messages, message, group=self._group)
            for rank, (_, failed, packed) in enumerate(messages):
                if failed:
                    error = local_error if local_error is not None and rank == self.rank else self._unpack(packed)
                    if error is not local_error:
                        error.args = (f"fit failed on rank {rank}. {error}",)
                    raise error
            if len(steps := sorted({reached for reached, _, _ in messages})) > 1:
                raise RankError(
                    f"The ranks are at different steps: {steps}. Call fit on each of them, with wrappers that were "
                    "built and fitted alike."
                )
            payloads = [packed or self._broadcast(rank, payload) for rank, (_, _, packed) in enumerate(messages)]
        return [value if rank == self.rank else self._unpack(packed) for rank, packed in enumerate(payloads)]

    def _broadcast(self, rank: int, payload: bytes) -> bytes:
        box = [payload if rank == self.rank else b""]
        dist.broadcast_object_list(box, group=self._group, group_src=rank)
        return box[0]

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """Run collectives. An error in here has reached every rank, or else the connection is lost."""
        index = self._device.index if self._device and self._device.type == "cuda" else None
        try:
            with torch.accelerator.device_index(index):  # NCCL sends objects through the current device
                yield
        except BaseException as error:
            self._shared_error = error
            raise

    def _unpack(self, packed: Any) -> Any:
        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._device)

        return torch.load(io.BytesIO(packed), place, weights_only=False)


def _pack(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


SINGLE_PROCESS = Ranks()
