"""The logsumexp of a model's own logits, which `as_model` keeps, from the pass that a call makes anyway."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

from .._kernel.terms import Family
from .task import Task

_wanted: ContextVar[tuple[nn.Module, list[Tensor]] | None] = ContextVar("offsets", default=None)


@contextmanager
def collecting(model: nn.Module) -> Iterator[list[Tensor]]:
    """The offsets of each group of rows, (P,). There are none if the method never runs the model as it is."""
    found: list[Tensor] = []
    token = _wanted.set((model, found))
    try:
        yield found
    finally:
        _wanted.reset(token)


def note(model: nn.Module, task: Task, outputs: Tensor) -> None:
    """`outputs` are the model's own, (P, C), before any gain or draw."""
    if (wanted := _wanted.get()) and wanted[0] is model and task.family is Family.CATEGORICAL:
        wanted[1].append(outputs.logsumexp(-1))
