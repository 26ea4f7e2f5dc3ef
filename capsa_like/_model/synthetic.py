"""Made-up inputs that stay within what the data showed, so that a file can hold a probe and no real row.

A recipe holds the form of a call and, for each column, about its 10% and 90% quantiles. The rows are drawn between
those, so an id stays within its table: on CUDA, an index that is out of range ends the process.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .inputs import Inputs
from .row_groups import batched

_FEWEST_ROWS = 8  # distinct ones. The quantiles of fewer would come close to a row
_ROWS = 32  # that the quantiles are taken from
_COLUMNS = 1024  # with quantiles of their own. Past this, axes are pooled
_SAMPLES = 256  # of a column


@dataclass(frozen=True)
class Recipe:
    form: dict[str, Any]
    """The call's "args" and "kwargs" as JSON holds them, with each tensor's shape in its place."""
    bounds: list[Tensor]
    """For each tensor, (2, *row): the lower and the upper bound, with size 1 on pooled axes."""

    @classmethod
    def of(cls, batches: Sequence[Inputs], n_rows: int) -> Self | None:
        """`None` if there are few rows, or if an argument could not be made up safely, as a graph's edges cannot."""
        first = batches[0]
        if not first.tensors or not all(batched(first)) or not all(map(_is_plain, first.tensors)):
            return None
        try:
            form = {
                "args": [_form(value, n_rows) for value in first.args],
                "kwargs": {name: _form(value, n_rows) for name, value in first.kwargs.items()},
            }
        except TypeError:
            return None
        batches = [batch for batch in batches if _layout(batch) == _layout(first)]
        step = max(1, sum(batch.rows or 0 for batch in batches) // _ROWS)
        batches = [batch.select(slice(None, None, step)).map(Tensor.cpu) for batch in batches]
        if _distinct_rows(batches) < _FEWEST_ROWS:
            return None
        return cls(form, [_bounds(parts) for parts in zip(*(batch.tensors for batch in batches), strict=True)])

    def inputs(self) -> Inputs:
        """The same rows in every process and release, on the CPU."""
        bounds, bits = iter(self.bounds), np.random.PCG64(0)
        args = tuple(_built(form, bounds, bits) for form in self.form["args"])
        return Inputs(args, {name: _built(form, bounds, bits) for name, form in self.form["kwargs"].items()})


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex() and not tensor.is_nested and tensor.numel() > 0


def _layout(inputs: Inputs) -> list[Any]:
    return [list(inputs.kwargs), batched(inputs), *((tensor.ndim, tensor.dtype) for tensor in inputs.tensors)]


def _distinct_rows(batches: list[Inputs]) -> int:
    sums = [sum(t.reshape(len(t), -1).double().nan_to_num().cumsum(1).sum(1) for t in b.tensors) for b in batches]
    return len(torch.cat(sums).unique())  # type: ignore[arg-type]


def _form(value: Any, n_rows: int, *, nested: bool = False) -> dict[str, Any]:
    """Raises `TypeError` for what could be the rows' own data, such as a list of texts or of lengths."""
    if isinstance(value, Tensor):
        return {"shape": [n_rows, *value.shape[1:]]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_form(item, n_rows, nested=True) for item in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _form(item, n_rows, nested=True) for key, item in value.items()}}
    is_option = type(value) in (bool, int, float) or (type(value) is str and value.isidentifier())
    if value is None or (is_option and not nested):
        return {"value": value}
    raise TypeError(type(value))


def _bounds(parts: Sequence[Tensor]) -> Tensor:
    """Axes whose size varies between batches are pooled, and then the longest, until few columns are left."""
    shape = parts[0].shape
    kept = [axis for axis in range(1, len(shape)) if all(part.shape[axis] == shape[axis] for part in parts)]
    while math.prod(shape[axis] for axis in kept) > _COLUMNS:
        kept.remove(max(kept, key=shape.__getitem__))
    n_columns, last = math.prod(shape[axis] for axis in kept), tuple(range(-len(kept), 0))
    samples = torch.cat([part.movedim(tuple(kept), last).reshape(-1, n_columns) for part in parts])
    samples = samples[:: max(1, len(samples) // _SAMPLES) | 1]
    is_real, dtype = samples.is_floating_point(), samples.dtype
    ordered = (samples.double().nan_to_num(0, 0, 0) if is_real else samples.long()).sort(0).values
    skipped = max(1, len(ordered) // 10)
    bounds = torch.stack([ordered[skipped], ordered[-1 - skipped]])
    if is_real:  # halfway to the next, so that it is no row's value
        bounds, dtype = (bounds + torch.stack([ordered[skipped - 1], ordered[-skipped]])) / 2, torch.float32
    return bounds.to(dtype).reshape(2, *(shape[axis] if axis in kept else 1 for axis in range(1, len(shape))))


def _built(form: dict[str, Any], bounds: Iterator[Tensor], bits: np.random.PCG64) -> Any:
    ((kind, content),) = form.items()
    if kind == "shape":
        return _drawn(content, next(bounds), bits)
    if kind == "dict":
        return {key: _built(item, bounds, bits) for key, item in content.items()}
    if kind == "value":
        return content
    items = [_built(item, bounds, bits) for item in content]
    return items if kind == "list" else tuple(items)


def _drawn(shape: list[int], bounds: Tensor, bits: np.random.PCG64) -> Tensor:
    low, high = bounds.double()
    uniform = torch.from_numpy((bits.random_raw(math.prod(shape)) >> 11) / 2.0**53).view(shape)
    if bounds.is_floating_point():
        return (low + uniform * (high - low)).float()
    if len(shape) > 2:  # one draw for all of a token's integers keeps their order, as the corners of a box need
        uniform = uniform[..., :1].expand(shape)
    if len(shape) == 1:  # lengths must descend for a packed sequence
        uniform = uniform.sort(descending=True).values
    return (low + (uniform * (high - low + 1)).floor()).minimum(high).to(bounds.dtype)
