"""Try the model in a way that it may not support, and find out whether it treats its rows independently."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._runtime.memory import is_out_of_memory
from .checked_indices import checked_indices
from .functional_copy import functional_copy
from .inputs import Inputs
from .outputs import Runner, alike, rounding

T = TypeVar("T")

_log = logging.getLogger("capsa_like")


def attempt(what: str, trial: Callable[[], T], *, valid_inputs: bool = False) -> T | None:
    """`None` if the trial raises. The caller then takes the plain path, on which a real fault comes up again.

    A model can refuse with any exception, so all but a lack of memory are caught. Each is logged with its traceback.
    `valid_inputs` spares the check of indices, which rows that were cut from a batch need.
    """
    try:
        with nullcontext() if valid_inputs else checked_indices():
            return trial()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        _log.debug("The model cannot %s.", what, exc_info=True)
        return None


def rows_agree(
    output: Callable[[Inputs], Tensor],
    inputs: Inputs,
    together: list[int],
    apart: Sequence[list[int]],
    same: Callable[[Tensor, Tensor], bool],
) -> bool | None:
    """Whether rows give the same outputs in the batch `together` as in the batches `apart`.

    `None` if such batches cannot be picked out, or if their outputs do not have the rows on axis 0.
    """
    batches = [together, *apart]
    found = attempt("run on some of its rows", lambda: [output(inputs.select(rows)) for rows in batches])
    if found is None or any(len(own) != len(rows) for own, rows in zip(found, batches, strict=True)):
        return None
    if len({own.shape[1:] for own in found}) > 1:
        return False
    places = {row: place for place, row in enumerate(together)}
    return same(found[0][[places[row] for rows in apart for row in rows]], torch.cat(found[1:]))


def independent_rows(model: nn.Module, runner: Runner, inputs: Inputs) -> bool | None:
    """`rows_agree`, for the rows that would interact if any do."""
    trial = inputs.trial_rows
    pairs = [[row, row] for row in trial[1:]]
    return rows_agree(lambda some: plain_output(model, runner, some), inputs, trial, pairs, across_batches(model))


def across_batches(model: nn.Module) -> Callable[[Tensor, Tensor], bool]:
    """`alike`, for the model's outputs in batches of different sizes."""
    return functools.partial(alike, tolerance=rounding(model))


def plain_output(model: nn.Module, runner: Runner, inputs: Inputs) -> Tensor:
    return runner(functional_copy(model), inputs.map(Tensor.detach)).output
