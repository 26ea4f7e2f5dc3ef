"""Steps that go around any method, and read what its pass through the model shows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._data.batches import Batch
from .._data.data import Data
from .._kernel.output import UncertaintyOutput
from .._model.early_layers import Site
from .._model.taps import Tapped
from .._model.task import Task
from .fit import Fit
from .method import Method
from .needs import Needs
from .predictive import Chunk

Readings = dict[str, Tensor]
"""What stages made of a pass, by name. Each tensor has the positions, or the rows, on axis 0."""


@dataclass(frozen=True)
class Observed:
    """One batch of a `fit`, as the model met it."""

    batch: Batch
    tapped: Tapped
    targets: Tensor
    """(P, C). Without labels they are the model's own predictions."""
    keep: Tensor
    """Which positions have any, (P,)."""
    ids: Tensor
    """A hash of the inputs behind each row of the output."""
    sites: list[Site]
    """What the summaries of `tapped` are of."""

    def ids_at(self, positions: Tensor) -> Tensor:
        """The id of the row that each of these positions belongs to."""
        return self.ids[positions // (len(self.keep) // len(self.ids))]


class Learner:
    """A stage during one `fit`. The learners of all stages share one pass over each data set."""

    reads_features = True
    reads_training = True
    reads_early_layers = False

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        raise NotImplementedError

    def learnt(self, fit: Fit) -> Fit:
        raise NotImplementedError


@dataclass(frozen=True)
class Sets:
    """The data of a `fit`. At least one is there."""

    training: Data | None
    held_out: Data | None

    @property
    def first(self) -> Data:
        return next(filter(None, (self.training, self.held_out)))

    @property
    def labelled_held_out(self) -> Data | None:
        return self.held_out if self.held_out and self.held_out.has_targets else None


class Stage:
    """A subclass overrides what it uses. It keeps what it learns in the fit."""

    needs = Needs()

    def reserves_held_out(self, task: Task) -> bool:
        """Whether the method must do without the held-out rows."""
        return False

    def after_method(self, method: Method, fit: Fit, data: Data, validation: Data | None) -> Fit:
        """For a stage that learns from what the method's own passes have kept."""
        return fit

    def learner(self, method: Method, inner: Sequence["Stage"], fit: Fit, sets: Sets) -> Learner | None:
        """`inner` are the stages inside this one."""
        return None

    def optimism(self, fit: Fit, sets: Sets) -> float:
        """How many times larger the errors on new rows are than on the held-out rows that this stage learnt from.

        It is 1 where a rule can use those rows again as they are, and infinite where it cannot use them.
        """
        return 1.0

    def reads(self, fit: Fit) -> bool:
        """Whether a call needs `read`."""
        return False

    def read(self, tapped: Tapped, fit: Fit) -> Readings:
        raise NotImplementedError

    def transform(self, chunk: Chunk, start: int, readings: Readings, fit: Fit) -> Chunk:
        """Changes the predictive before the kernel splits it. The chunk begins at position `start` of the readings."""
        return chunk

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        """Changes the result of a whole call, in the model's own shape."""
        return out

    def summary(self, fit: Fit) -> str | None:
        """What it learnt, in plain words."""
        return None


def joined(parts: Iterable[Readings]) -> Readings:
    """The tensors that all parts have, joined along their rows."""
    first, *others = parts
    names = [name for name in first if all(name in part for part in others)]
    return {name: torch.cat([first[name], *(part[name] for part in others)]) for name in names} if others else first
