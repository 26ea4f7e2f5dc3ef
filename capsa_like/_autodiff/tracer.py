"""Cut a batch into traces whose gradients can be told apart by example, and that fit in memory.

One backward pass serves all examples if each site's result has an axis for them. Which axis is learnt from a dry
run on four rows, once for each form of input. If there is none, or a parameter has no rule, the rows run one at a
time. If they interact, the batch is one example.

J Δθ for many Δθ: how the outputs move under draws of the weights, at one cost for any number of outputs.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.operations import leaves_behind
from .._model.run import alike
from .._model.trials import attempt, rows_agree
from .._runtime import budgets
from .._runtime.budgets import chunks, is_out_of_memory, remembered
from .._runtime.randomness import generator
from .rules import Product, Site
from .trace import Network, RowAxis, Trace, UnfusedOps, detached


class Tangents:
    """Jᵀv is linear in v, so differentiating it in v gives J. That needs a differentiable backward pass.

    Without one, `by_rows` builds the dense Jacobian.
    """

    def __init__(self, network: Network, inputs: Inputs, *, by_rows: bool = False):
        self._keeps_graph = inputs.wants_gradient
        with torch.inference_mode(False), torch.enable_grad():
            module, leaves = network.differentiable()
            with UnfusedOps(twice=True):
                returned = network.runner(module, inputs if self._keeps_graph else inputs.map(Tensor.detach))
            reading = network.task.read(returned)
            outputs = reading.outputs
            reached = {id(leaf) for leaf in leaves_behind(outputs)}
            self._leaves = {name: leaf for name, leaf in leaves.items() if id(leaf) in reached}
            self._dummy = torch.randn(
                outputs.shape, generator=generator(0, device=outputs.device), device=outputs.device
            )
            self._dummy = self._dummy.to(outputs.dtype).requires_grad_()
            self._rows: list[Tensor] | None = None
            if by_rows:
                rows = [self._vjp(value, None, self._keeps_graph) for value in outputs.flatten()]
                self._rows = [torch.stack(column).reshape(len(rows), -1) for column in zip(*rows, strict=True)]
            else:
                self._pulled = self._vjp(outputs, self._dummy, True)
        self.reading = reading if self._keeps_graph else detached(reading)

    def _vjp(self, outputs: Tensor, cotangent: Tensor | None, graph: bool) -> tuple[Tensor, ...]:
        leaves = list(self._leaves.values())
        options = {"retain_graph": True, "create_graph": graph, "materialize_grads": True}
        return torch.autograd.grad(outputs, leaves, cotangent, **options) if leaves else ()

    def jvp(self, changes: Mapping[str, Tensor]) -> Tensor:
        """(S, elements) for each parameter -> (S, P, C)"""
        outputs = self.reading.outputs
        moved = outputs.new_zeros(len(next(iter(changes.values()))), *outputs.shape)
        if self._rows is not None:
            for name, rows in zip(self._leaves, self._rows, strict=True):
                moved = moved + (changes[name] @ rows.T.to(outputs)).view_as(moved)
            return moved
        live = {name: pulled for name, pulled in zip(self._leaves, self._pulled, strict=True) if pulled.requires_grad}
        options = {"retain_graph": True, "create_graph": self._keeps_graph, "materialize_grads": True}
        for draw in range(len(moved) if live else 0):
            directions = [changes[name][draw].view(pulled.shape).to(pulled) for name, pulled in live.items()]
            moved[draw] = torch.autograd.grad(list(live.values()), self._dummy, directions, **options)[0]
        return moved

    def error(self) -> float:
        """How far ⟨v, J Δ⟩ is from ⟨Jᵀv, Δ⟩. A backward pass that leaves autograd makes the first too small."""
        pulled = {
            name: part.detach().to(self._dummy.device).double()
            for name, part in zip(self._leaves, self._pulled, strict=True)
        }
        norms = {name: part.norm().clamp(min=1e-30) for name, part in pulled.items()}
        if not pulled:
            return 0.0
        moved = self.jvp({name: (part / norms[name]).reshape(1, -1) for name, part in pulled.items()})
        return abs(float((moved * self._dummy.detach()).sum() / sum(norms.values())) - 1)


@dataclass(frozen=True)
class TracePlan:
    separable: bool
    """Rows are independent, and on axis 0 of the inputs and of the output."""
    by_row: bool
    """Separable, and with no sign that the data decides the shapes or joins the rows."""
    axes: list[RowAxis] | None
    shapes: list[tuple[int, ...]]
    """Each site's result for one example."""
    width: int
    """The values of one gradient of one example."""
    reused: int
    """The weights that an example meets at several positions, whose gradient is no single outer product."""
    activations: int
    """The values that the graph and the features hold for one example."""
    positions: int
    """For each row of the output."""
    dtype: torch.dtype
    """Of the statistics."""
    tolerance: float
    budget: int
    """The values that one trace should hold."""
    has_jvp: bool | None = None
    """Whether the backward pass is differentiable, once that has been tried."""


class Tracer:
    def __init__(self, network: Network):
        self.network = network
        self._plans: dict[Any, TracePlan] = {}

    def plan(self, inputs: Inputs) -> TracePlan:
        loose = (inputs.form, min(inputs.rows or 0, 2))
        plan = self._plans.get(loose) or self._plans.get((inputs.form, inputs.rows, "whole"))
        if plan is None:
            with torch.inference_mode(False), torch.no_grad():
                plan = self._dry_run(inputs)
            self._remember(inputs, plan)
        return plan

    def few(self, inputs: Inputs) -> Inputs:
        """The rows that a dry run takes."""
        return _cleaned(inputs, inputs.trial_rows if self.plan(inputs).separable else None)

    def _remember(self, inputs: Inputs, plan: TracePlan) -> None:
        key = (inputs.form, min(inputs.rows or 0, 2)) if plan.separable else (inputs.form, inputs.rows, "whole")
        self._plans = remembered(self._plans, key, plan)

    def traces(self, inputs: Inputs, gradients: int, *, gated: bool = False) -> Iterator[tuple[slice | None, Trace]]:
        """Each with its rows, or `None` for all. `gradients` is how many the caller will hold at once."""
        plan, rows = self.plan(inputs), inputs.rows or 1
        record = functools.partial(Trace, self.network, keeps_graph=inputs.wants_gradient, gated=gated)
        whole = plan.axes is None or not plan.separable
        cost = plan.activations + gradients * plan.width
        groups = [slice(0, rows)] if whole else chunks(rows, cost=cost, budget=plan.budget)
        for group in groups:
            part = inputs if len(groups) == 1 else inputs.select(group)
            if plan.axes is not None and _follows(trace := record(part), plan):
                trace.separate(plan.axes)
                yield (group if plan.separable else None), trace
            elif self._splits(part, plan):
                for row in range(group.start, group.stop):
                    yield slice(row, row + 1), record(inputs.select(slice(row, row + 1)))
            else:
                yield (None if whole else group), record(part)

    def tangents(self, inputs: Inputs, draws: int) -> Iterator[tuple[slice | None, Tangents]]:
        plan, rows = self.plan(inputs), inputs.rows or 1
        if plan.has_jvp is None:
            try:
                plan = replace(plan, has_jvp=Tangents(self.network, self.few(inputs)).error() < plan.tolerance)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                plan = replace(plan, has_jvp=False)
            self._remember(inputs, plan)
        cost = 3 * plan.activations + draws * plan.positions * self.network.task.n_outputs
        groups = chunks(rows, cost=cost if plan.has_jvp else budgets.TRACE, budget=budgets.TRACE)
        if len(groups) > 1 and (plan.separable if plan.axes is not None else self._splits(inputs, plan)):
            for group in groups:
                yield group, Tangents(self.network, inputs.select(group), by_rows=not plan.has_jvp)
        else:
            yield None, Tangents(self.network, inputs, by_rows=not plan.has_jvp)

    def _output(self, inputs: Inputs) -> Tensor:
        with torch.no_grad():
            return self.network.runner(functional_copy(self.network.model), inputs).output

    def _splits(self, inputs: Inputs, plan: TracePlan) -> bool:
        """Whether these very rows give the same outputs one at a time."""
        rows = inputs.rows or 0
        if rows < 2:
            return plan.separable
        each = (inputs.select(slice(row, row + 1)) for row in range(rows))
        if (singles := attempt("run on one row", lambda: torch.cat(list(map(self._output, each))))) is None:
            return False
        groups = chunks(rows, cost=plan.activations, budget=16 * budgets.TRACE) if plan.separable else [slice(0, rows)]
        together = [self._output(inputs.select(group)) for group in groups]
        return len(singles) == rows and all(map(_agree, together, [singles[group] for group in groups]))

    def _dry_run(self, inputs: Inputs) -> TracePlan:
        trial = inputs.trial_rows
        singles = [[row] for row in trial]
        separable = bool(rows_agree(lambda some: self._output(_cleaned(some, None)), inputs, trial, singles, _agree))
        trace = Trace(self.network, _cleaned(inputs, trial if separable else None))
        examples = trace.reading.layout.shape[0]
        tolerance = max(_tolerance(t.dtype) for t in (*trace.leaves.values(), *(s.probe for s in trace.sites)))
        axes = None if trace.unruled or trace.shuffled or not examples else _row_axes(trace, tolerance)
        results = sum(site.probe.numel() for site in trace.sites) + trace.reading.outputs.numel()
        uses = [use for site in trace.sites for use in site.uses]
        products = [use for use in uses if isinstance(use, Product) and not use.lookup]
        features = sum(use.input.numel() * (1 + math.prod(use.window.kernel if use.window else ())) for use in products)
        examples = max(1, examples)
        return TracePlan(
            separable,
            separable and not trace.shuffled and bool(axes or trace.unruled),
            axes,
            [] if axes is None else _shapes(trace, axes),
            results // examples + sum(trace.leaves[name].numel() for name in self.network.flat),
            _reused(products, examples),
            (4 * results + features) // examples,
            math.prod(trace.reading.layout.positions[1:]),
            trace.reading.outputs.dtype,
            tolerance,
            _budget(trace),
        )


def _reused(products: list[Product], examples: int) -> int:
    places: Counter[tuple[int, int]] = Counter()
    for use in products:
        groups, _, features = use.shape
        once = use.window is None and use.input.numel() <= examples * groups * features
        places[use.weight.data_ptr(), use.weight.numel()] += 1 if once else 2
    return sum(size for (_, size), count in places.items() if count > 1)


def _budget(trace: Trace) -> int:
    """A CPU is fastest on traces that stay in its cache, unless each has many weights to read."""
    weights = sum(map(Tensor.numel, trace.leaves.values()))
    return min(budgets.TRACE, max(budgets.CPU_TRACE, 32 * weights)) if trace.reading.outputs.is_cpu else budgets.TRACE


def _cleaned(inputs: Inputs, rows: list[int] | None) -> Inputs:
    """A NaN in the inputs must not spoil a plan that later calls share."""
    some = inputs if rows is None else inputs.select(rows)
    return some.map(lambda tensor: tensor.detach().nan_to_num() if tensor.is_floating_point() else tensor)


def _row_axes(trace: Trace, tolerance: float) -> list[RowAxis] | None:
    """Scaling one example's outputs must scale the gradient in that example's part of each result, and no other."""
    outputs, examples = trace.reading.outputs, trace.reading.layout.shape[0]
    source = generator(0, "rows")
    cotangent = torch.randn(outputs.shape, generator=source, device="cpu").to(outputs)
    scales = torch.linspace(-2, 1.5, examples, device="cpu")[torch.randperm(examples, generator=source, device="cpu")]
    scales = scales.to(outputs)
    scaled = (scales[:, None] * cotangent.view(examples, -1)).view_as(outputs)

    def find(site: Site, gradients: Tensor) -> RowAxis | None:
        plain, other = gradients.to(scales.device)
        for axis in sorted(site.axes, key=lambda axis: plain.shape[axis] != examples):
            for interleaved in (False, True) if plain.shape[axis] % examples == 0 else ():
                guess = RowAxis(axis, interleaved)
                first, second = (guess.split(examples, t).reshape(examples, -1) for t in (plain, other))
                if (scales[:, None] * first - second).abs().max() <= tolerance * first.abs().max():
                    return guess
        return None

    found = list(map(find, trace.sites, trace.backward(torch.stack([cotangent, scaled]))))
    return None if None in found else [axis for axis in found if axis is not None]


def _shapes(trace: Trace, axes: list[RowAxis]) -> list[tuple[Any, ...]]:
    examples = trace.reading.layout.shape[0]
    return [
        tuple(size / examples if index == axis.axis else size for index, size in enumerate(site.probe.shape))
        for site, axis in zip(trace.sites, axes, strict=True)
    ]


def _follows(trace: Trace, plan: TracePlan) -> bool:
    """Whether the pass took the dry run's path."""
    assert plan.axes is not None
    ruled = not trace.unruled and not trace.shuffled and len(trace.sites) == len(plan.axes)
    return ruled and _shapes(trace, plan.axes) == plan.shapes


def _tolerance(dtype: torch.dtype) -> float:
    """Wide enough for TF32, and for kernels that differ by batch size."""
    return min(0.05, 20 * torch.finfo(dtype).eps ** 0.5)


def _agree(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return alike(first, second) or bool(
        (first - second).abs().max() <= _tolerance(first.dtype) * (first.max() - first.min())
    )
