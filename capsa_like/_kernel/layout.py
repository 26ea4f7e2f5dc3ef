"""The one shape convention, and how a result is built a few positions at a time.

Inside the library a model's output is (P, C): P positions (rows, tokens or pixels) by C outputs. Draws add leading
axes to that. A result of this shape is called flat.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime import budgets
from .._runtime.budgets import chunks
from .output import UncertaintyOutput, concatenate, map_fields


@dataclass(frozen=True)
class Layout:
    """The shape of a model's output, and the conversions between it and (P, C)."""

    shape: tuple[int, ...]
    axis: int | None
    """The class axis, counted from the end. `None`: there is none, and every element is a position."""
    whole_rows: bool = False
    """Each row is one position, whose outputs are all its values, such as a forecast's steps × channels."""

    @property
    def n_outputs(self) -> int:
        if self.whole_rows:
            return math.prod(self.shape[1:])
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def positions(self) -> tuple[int, ...]:
        """The shape without the class axis."""
        if self.whole_rows:
            return self.shape[:1]
        if self.axis is None:
            return self.shape
        return self.shape[: self.axis] + self.shape[self.axis :][1:]

    @property
    def one_position_per_row(self) -> bool:
        """Whether each row has one position, as against tokens or pixels."""
        return math.prod(self.positions[1:]) == 1

    @property
    def is_flat(self) -> bool:
        return len(self.shape) == 2 and self.axis == -1

    @property
    def is_class_first(self) -> bool:
        """Whether positions follow the class axis, as an image's pixels do."""
        return not self.whole_rows and self.axis not in (None, -1)

    def flatten(self, tensor: Tensor) -> Tensor:
        """Reshape (..., *shape) to (..., P, C)."""
        if self.is_flat:
            return tensor
        leading = tensor.shape[: tensor.ndim - len(self.shape)]
        if self.axis is not None:
            tensor = tensor.movedim(self.axis, -1)
        return tensor.reshape(*leading, math.prod(self.positions), self.n_outputs)

    def restore(self, tensor: Tensor) -> Tensor:
        """Reshape (..., P, C) to (..., *shape)."""
        if self.axis is None or self.whole_rows:
            return tensor.reshape((*tensor.shape[:-2], *self.shape))
        return tensor.reshape(*tensor.shape[:-2], *self.positions, self.n_outputs).movedim(-1, self.axis)

    def restore_like(self, tensor: Tensor, total: Tensor) -> Tensor:
        """Reshape (P, C), or (P, 1) in classification, to the shape of a result's `total`."""
        return self.restore(tensor) if total.ndim == len(self.shape) else tensor.reshape(total.shape)

    def restore_covariance(self, matrices: Tensor) -> Tensor:
        """Reshape (P, C, C) to (*positions, C, C). A last axis of size 1 counts as the output axis."""
        single_output = self.axis is None and len(self.shape) > 1 and self.shape[-1] == 1
        return matrices.reshape(*(self.shape[:-1] if single_output else self.positions), *matrices.shape[1:])

    def flatten_output(self, out: UncertaintyOutput) -> UncertaintyOutput:
        def flatten(field: Tensor) -> Tensor:
            return self.flatten(field) if field.ndim == len(self.shape) else field.flatten()

        return map_fields(flatten, out)

    def restore_output(self, out: UncertaintyOutput) -> UncertaintyOutput:
        if self.is_flat:
            return map_fields(Tensor.contiguous, out)

        def restore(field: Tensor) -> Tensor:
            return (field.reshape(self.positions) if field.ndim == 1 else self.restore(field)).contiguous()

        return map_fields(restore, out)


def in_chunks(
    compute: Callable[[slice], UncertaintyOutput],
    rows: int,
    *,
    cost: int,
    budget: int = budgets.CHUNK,
    device: torch.device | None = None,
    class_first: bool = False,
) -> UncertaintyOutput:
    """Call `compute` on slices of the rows, and join the results. `cost` is how many values it holds for one row.

    Each part is copied into place at once, since parts that stayed alive would fragment the heap. With `class_first`
    that place is (C, P) in memory, so that an image's result needs no second copy to take the model's shape.
    """
    first, *others = chunks(rows, cost=cost, budget=budget, device=device)
    part = compute(first)
    if not others:
        return part
    if part.total.requires_grad:
        return concatenate([part, *map(compute, others)])

    def allocate(field: Tensor) -> Tensor:
        if class_first:
            return field.new_empty(*field.shape[1:], rows).movedim(-1, 0)
        return field.new_empty(rows, *field.shape[1:])

    whole = map_fields(allocate, part)
    map_fields(Tensor.copy_, whole[first], part)
    for chunk in others:
        map_fields(Tensor.copy_, whole[chunk], compute(chunk))
    return whole


def concatenate_stream(parts: Iterable[UncertaintyOutput]) -> UncertaintyOutput:
    """Join results along their rows as they arrive."""
    joiner = budgets.Joiner[UncertaintyOutput](concatenate)
    for part in parts:
        joiner.append(part)
    return joiner.finish()
