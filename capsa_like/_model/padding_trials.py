"""Short sequences beside padded copies, from which the model's own outputs tell what it takes for padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .inputs import Inputs

_ROWS = 3


@dataclass(frozen=True)
class Sequences:
    """The tensors of a batch that have `length` positions on `axis`."""

    inputs: Inputs
    axis: int
    length: int

    def holds(self, tensor: Tensor) -> bool:
        return tensor.ndim in (2, 3) and len(tensor) == self.inputs.rows and tensor.shape[self.axis] == self.length

    def trials(self, kept: int) -> Iterator[tuple[str, bool, Inputs, Inputs]]:
        """Each filling's name, whether it is on the left, a few rows cut to `kept` positions, and those rows padded.

        The fillings are "zeros", "ones" in ids and masks, and "edge": the end of the row that looks the most padded.
        """
        order = self._changes().argsort(descending=True, stable=True).tolist()
        for left in (False, True):
            short = self._with(order, kept, None, left)
            yield from ((name, left, short, self._with(order, kept, name, left)) for name in ("zeros", "ones", "edge"))

    def ends_in_zeros(self) -> bool:
        """Whether the first or last position of some row is all zeros."""
        ends = next(filter(self.holds, self.inputs.tensors)).movedim(self.axis, 1)[:, [0, -1]]
        return bool((ends.reshape(2 * len(ends), -1) == 0).all(1).any())

    def _changes(self) -> Tensor:
        """How many of each row's positions differ from the one before. Padding has few such."""
        sequences = (tensor.movedim(self.axis, 1) for tensor in self.inputs.tensors if self.holds(tensor))
        differs = ((each[:, 1:] != each[:, :-1]).reshape(len(each), self.length - 1, -1).any(2) for each in sequences)
        return torch.stack([each.sum(1).cpu() for each in differs]).sum(0)

    def _with(self, order: list[int], kept: int, filling: str | None, left: bool) -> Inputs:
        def changed(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (self.inputs.rows,):
                return tensor
            rows = tensor[order[:_ROWS]]
            if not self.holds(tensor):  # integers may be lengths, or places in the sequence
                return rows if rows.is_floating_point() or rows.dtype == torch.bool else rows.clamp(max=kept - 1)
            short = rows.narrow(self.axis, self.length - kept if left else 0, kept)
            if filling is None:
                return short
            pad = tensor[order[-1:]].narrow(self.axis, 0 if left else self.length - 1, 1)
            if filling != "edge":
                pad = torch.full_like(pad, filling == "ones" and not pad.is_floating_point())
            pad = pad.repeat_interleave(len(rows), 0).repeat_interleave(self.length - kept, self.axis)
            return torch.cat([pad, short] if left else [short, pad], self.axis)

        return self.inputs.map(changed)
