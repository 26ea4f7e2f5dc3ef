"""Many dropout draws in one pass.

`vmap` runs over the draws with the input left unbatched, so the work before the first dropout is done once.
A mask depends on the seed, the dropout and the draw, and is shared by all rows.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .._errors import ModelError
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.outputs import Runner, alike, rounding
from .._model.placement import placement
from .._model.stacking import read_together, traces_vmap, vectorises
from .._model.task import FlatOutputs, Task, stack
from .._model.twins import borrowed
from .._runtime import budgets
from .._runtime.chunks import chunks
from .._runtime.seeds import generator
from .._runtime.torch_private import is_symbolic, untraced
from .plan import DropoutPlan


@dataclass(frozen=True)
class DropoutDraws:
    model: nn.Module
    runner: Runner
    task: Task
    plan: DropoutPlan
    seed: int

    def vectorises(self, inputs: Inputs) -> bool:
        """Whether `vmap` runs this model, and agrees with a loop."""
        looped = self._draw(inputs, slice(0, 2), vectorise=False).outputs
        return vectorises(
            lambda: alike(looped, self._draw(inputs, slice(0, 2), vectorise=True).outputs, rounding(self.model))
        )

    def by_rows(self, inputs: Inputs, count: int, *, vectorise: bool) -> Iterator[FlatOutputs]:
        """All draws, for as many rows at a time as memory allows. If one row is too much, they come in parts."""
        rows = inputs.rows or 1
        if is_symbolic(rows):
            whole = slice(0, count)
            yield (
                self._draw(inputs, whole, vectorise=True)
                if vectorise and traces_vmap.get()
                else self._tiled(inputs, count)
            )
            return
        per_row = count * (self.plan.width if vectorise else self.plan.outputs)
        budget = budgets.CPU_DROPOUT_ROWS if placement(self.model)[0].type == "cpu" else budgets.DROPOUT_PASS
        groups = chunks(rows, cost=per_row, budget=budget) if self.plan.separable else [slice(0, rows)]
        for group in groups:
            part, size = inputs.select(group) if len(groups) > 1 else inputs, group.stop - group.start
            for draws in chunks(count, cost=self.plan.outputs * size, budget=budgets.HELD_DRAWS):
                yield replace(self._together(part, size, draws, vectorise), partial=draws.stop < count)

    def _together(self, inputs: Inputs, rows: int, draws: slice, vectorise: bool) -> FlatOutputs:
        steps = chunks(draws.stop - draws.start, cost=self.plan.width * rows, budget=budgets.DROPOUT_PASS)
        spans = [slice(draws.start + step.start, draws.start + step.stop) for step in steps]
        try:
            return stack([self._draw(inputs, span, vectorise=vectorise) for span in spans])
        except RuntimeError:  # these rows take a path that vmap cannot; a fault of another kind recurs
            return self._draw(inputs, draws, vectorise=False)

    def _draw(self, inputs: Inputs, draws: slice, *, vectorise: bool) -> FlatOutputs:
        masks = _Masks(self.seed)

        def run(module: nn.Module, span: slice, index: Tensor | None) -> FlatOutputs:
            sites = itertools.count()

            def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
                site = next(sites)
                stack = masks.get(site, self._shared(site, shape, inputs.rows), p, span, x.device).to(x)
                return stack[0] if index is None else stack.index_select(0, index[None].to(x.device))[0]

            with self.plan.running(module, inputs, keep, in_place=index is None):
                returned = self.runner(module, inputs)
            if not next(sites):
                raise ModelError("No dropout ran on these inputs, so every draw would be the same.")
            return self.task.read(returned)

        def alone(draw: int) -> FlatOutputs:
            with borrowed(self.model, self.plan.awake) as twin:
                return run(twin.module, slice(draw, draw + 1), None)

        if not vectorise:
            return stack(list(map(alone, range(draws.start, draws.stop))))
        numbers = torch.arange(draws.stop - draws.start, device=placement(self.model)[0])
        with borrowed(self.model, self.plan.awake) as twin:
            return read_together(lambda index: run(twin.module, draws, index), numbers, randomness="same")

    def _tiled(self, inputs: Inputs, count: int) -> FlatOutputs:
        """One pass over `count` copies of the rows, which keeps a program small where `vmap` cannot be used."""
        rows, masks, sites = inputs.rows, _Masks(self.seed), itertools.count()
        assert rows is not None

        def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
            site = next(sites)
            own = masks.get(site, self._shared(site, shape, count * rows), p, slice(0, count), x.device).to(x.dtype)
            axis = self.plan.row_axes[site] or 0
            return own.movedim(0, axis).expand(*shape[:axis], count, rows, *shape[axis + 1 :]).flatten(axis, axis + 1)

        module = functional_copy(self.model, awake=self.plan.awake)
        tiled = inputs.map(lambda t: t.expand(count, *t.shape).flatten(0, 1) if t.shape[:1] == (rows,) else t)
        with self.plan.running(module, tiled, keep, in_place=True):
            reading = self.task.read(self.runner(module, tiled))
        variance = None if reading.variance is None else reading.variance.unflatten(0, (count, -1))
        layout = replace(reading.layout, shape=(rows, *reading.layout.shape[1:]))
        return FlatOutputs(layout, reading.outputs.unflatten(0, (count, -1)), variance)

    def _shared(self, site: int, shape: tuple[int, ...], rows: int | None) -> tuple[int, ...]:
        """`shape` with its row axis cut to 1. Where rows cannot be told apart, each element keeps its own mask."""
        axis = self.plan.row_axes[site] if site < len(self.plan.row_axes) else None
        if axis is None or shape[axis : axis + 1] != (rows,):
            return shape
        return (*shape[:axis], 1, *shape[axis + 1 :])


class _Masks:
    """Draws masks in blocks whose size depends only on the mask's, so a mask is the same however draws are split."""

    def __init__(self, seed: int):
        self._seed = seed
        self._latest: dict[int, tuple[tuple[int, tuple[int, ...]], Tensor]] = {}

    def get(self, site: int, shape: tuple[int, ...], p: float, draws: slice, device: torch.device) -> Tensor:
        """(draws, *shape), `True` where a unit is kept."""
        if any(map(is_symbolic, shape)):
            raise ModelError(
                "This model's dropout cannot be exported: its rows cannot be told apart, so no one mask suits every "
                "number of them. Use LaplaceWrapper, or save and load."
            )
        with untraced():
            return self._drawn(site, shape, p, draws, device)

    def _drawn(self, site: int, shape: tuple[int, ...], p: float, draws: slice, device: torch.device) -> Tensor:
        size = max(1, min(128, budgets.MASK_BLOCK // max(1, math.prod(shape))))
        blocks = range(draws.start // size, (draws.stop - 1) // size + 1)
        parts = []
        for block in blocks:
            if site not in self._latest or self._latest[site][0] != (block, shape):
                source = generator(self._seed, "dropout", site, block, device=device)
                self._latest[site] = (block, shape), _uniform((size, *shape), source) >= p
            parts.append(self._latest[site][1])
        return torch.cat(parts)[draws.start - blocks[0] * size :][: draws.stop - draws.start]


def _uniform(shape: tuple[int, ...], source: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=source, device=source.device, dtype=torch.float32)
