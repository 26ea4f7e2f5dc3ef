"""What is to be trained, and how."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._errors import ModelError
from .._model.data import Data
from .._model.outputs import Runner
from .._model.task import Task
from .._model.twin import placement
from .._resampling.weights import dataset_weights
from .._seeds import derive, generator

TrainFn = Callable[[Any, DataLoader[Any]], Any]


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
        return ModelError(f"Member {self} diverged {when}. {advice}")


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
            return None
        return dataset_weights(self.weights, self.examples, self.seed, member.index[0])
