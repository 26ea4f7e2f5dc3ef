"""What is to be trained, and how."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._data.data import Data
from .._data.resampling import dataset_weights
from .._errors import ModelError
from .._model.outputs import Runner
from .._model.placement import placement
from .._model.task import Task
from .._runtime.seeds import derive, generator

TrainFn = Callable[[Any, DataLoader[Any]], Any]

EPOCHS, LR = 10, 1e-3
"""Each stands in where the user gives only the other."""
_WARM_UP = 0.05  # of the steps


class Diverged(ModelError):
    """A member's outputs or loss stopped being finite."""


@dataclass(frozen=True)
class Member:
    index: tuple[int, ...]
    """Its place on each level. Nothing about it depends on how many others there are."""
    seed: int

    def __str__(self) -> str:
        return " seed ".join(map(str, self.index))

    def order(self) -> torch.Generator:
        """The source of its epochs' orders."""
        return generator(self.seed, "order")

    def diverged(self, when: str, advice: str) -> ModelError:
        return Diverged(f"Member {self} diverged {when}. {advice}")


def grid(counts: list[int], seed: int) -> list[Member]:
    """The last level varies fastest."""
    return [Member(index, derive(seed, "member", *index)) for index in itertools.product(*map(range, counts))]


@dataclass(frozen=True)
class Job:
    model: nn.Module
    runner: Runner
    task: Task
    data: Data
    init: str
    epochs: int
    lr: float
    train_fn: TrainFn | None
    weights: str | None
    """The kind of bootstrap, whose resamplings are the first level."""
    seed: int
    loss: Any
    """The wrapper's option, for a checkpoint to name."""
    steps: int | None = None
    """In an epoch. With it the rate rises briefly and then falls along a cosine, and without it stays at `lr`."""
    decay: float = 0.0
    """Adam's weight decay."""
    held_out: Tensor | None = None
    """Which examples a trial leaves out."""

    def rates(self) -> Iterator[float]:
        """For each step."""
        if self.steps is None:
            return itertools.repeat(self.lr)
        total = self.steps * self.epochs
        done = (min((step + 0.5) / total, 1) for step in itertools.count())
        return (self.lr * min(share / _WARM_UP, 1) * (1 + math.cos(math.pi * share)) / 2 for share in done)

    @property
    def device(self) -> torch.device:
        return placement(self.model)[0]

    @cached_property
    def examples(self) -> Tensor:
        return self.data.examples(every_epoch=True)

    def stacked_weights(self, members: Sequence[Member]) -> Tensor | None:
        each = [own for member in members if (own := self.weights_of(member)) is not None]
        return torch.stack(each) if each else None

    def weights_of(self, member: Member) -> Tensor | None:
        """By index in the dataset."""
        if self.weights is None:
            return None if self.held_out is None else (~self.held_out).float()
        return dataset_weights(self.weights, self.examples, self.seed, member.index[0])
