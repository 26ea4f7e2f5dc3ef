"""Cut a batch into traces that fit in memory, and whose gradients are separate for each example.

One backward pass serves all examples if each site's result has an axis for them. A dry run on four rows finds those
axes, once for each form of input. If there is none, or a parameter has no rule, the rows run one at a time. If they
interact, the whole batch is one example.

A `Trace` costs a backward pass for each output. `Tangents` costs one for each change in the weights, which is cheaper
when there are many outputs.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._model.inputs import Inputs
from .._model.operations import leaf_ids
from .._model.run import nearly_equal
from .._model.trials import plain_output, rows_agree, try_or_none
from .._runtime import budgets
from .._runtime.budgets import chunks, with_cache_entry
from .._runtime.randomness import generator
from .rules import Product
from .trace import ExampleAxis, Network, Site, Trace, UnfusedOps, detached


@dataclass(frozen=True)
class TracePlan:
    """How to trace inputs of one form, as a dry run has shown."""

    separable: bool
    """Whether rows are independent, and on axis 0 of the inputs and of the output."""
    by_row: bool
    """Whether they are separable, with no sign that the data decides the shapes or joins the rows."""
    axes: list[ExampleAxis] | None
    """Each site's axis of examples, or `None` if one backward pass cannot separate them."""
    shapes: list[tuple[float, ...]]
    """The shape of each site's result for one example."""
    width: int
    """The number of values in one gradient of one example."""
    reused: int
    """The number of weights that an example meets at several positions, whose gradient is no single outer product."""
    activations: int
    """The number of values that the graph and the features hold for one example."""
    positions: int
    """The number of output positions in each row."""
    dtype: torch.dtype
    """The type of the flat outputs, in which statistics are computed."""
    tolerance: float
    """The relative error that rounding can explain."""
    budget: int
    """The number of values that one trace should hold."""
    has_jvp: bool | None = None
    """Whether the backward pass is differentiable, once that has been tried."""


class Tracer:
    """Records traces of one network, and caches a plan for each form of input."""

    def __init__(self, network: Network):
        self.network = network
        self._plans: dict[Any, TracePlan] = {}

    def traces(self, inputs: Inputs, gradients: int, *, gated: bool = False) -> Iterator[tuple[slice | None, Trace]]:
        """Yield each trace with its rows, or `None` for all. `gradients` is how many the caller will hold at once."""
        plan, rows = self.plan(inputs), inputs.rows or 1
        record = functools.partial(Trace, self.network, keeps_graph=inputs.wants_gradient, gated=gated)
        unsplit = plan.axes is None or not plan.separable
        cost = plan.activations + gradients * plan.width
        groups = [slice(0, rows)] if unsplit else chunks(rows, cost=cost, budget=plan.budget)
        for group in groups:
            part = inputs if len(groups) == 1 else inputs.select(group)
            if plan.axes is not None and _took_planned_path(trace := record(part), plan):
                trace.separate(plan.axes)
                yield (group if plan.separable else None), trace
            elif self._can_run_singly(part, plan):
                for row in range(group.start, group.stop):
                    yield slice(row, row + 1), record(inputs.select(slice(row, row + 1)))
            else:
                yield (None if unsplit else group), record(part)

    def tangents(self, inputs: Inputs, draws: int) -> Iterator[tuple[slice | None, "Tangents"]]:
        """Yield `Tangents` with their rows, or `None` for all. `draws` is how many changes the caller will pass."""
        plan, rows = self.plan(inputs), inputs.rows or 1
        if plan.has_jvp is None:
            rows_to_try = self.dry_run_inputs(inputs)
            error = try_or_none("run a JVP", lambda: Tangents(self.network, rows_to_try).error(), valid_inputs=True)
            plan = replace(plan, has_jvp=error is not None and error < plan.tolerance)
            self._cache(inputs, plan)
        cost = 3 * plan.activations + draws * plan.positions * self.network.task.n_outputs
        groups = chunks(rows, cost=cost if plan.has_jvp else budgets.TRACE, budget=budgets.TRACE)
        if len(groups) > 1 and (plan.separable if plan.axes is not None else self._can_run_singly(inputs, plan)):
            for group in groups:
                yield group, Tangents(self.network, inputs.select(group), dense=not plan.has_jvp)
        else:
            yield None, Tangents(self.network, inputs, dense=not plan.has_jvp)

    def plan(self, inputs: Inputs) -> TracePlan:
        """Return the plan for inputs of this form, after a dry run if they are the first."""
        plan = self._plans.get(_plan_key(inputs, separable=True)) or self._plans.get(_plan_key(inputs, separable=False))
        if plan is None:
            with torch.inference_mode(False), torch.no_grad():
                plan = self._dry_run(inputs)
            self._cache(inputs, plan)
        return plan

    def dry_run_inputs(self, inputs: Inputs) -> Inputs:
        """Return the rows that a dry run takes."""
        return _finite(inputs.select(inputs.trial_rows) if self.plan(inputs).separable else inputs)

    def _cache(self, inputs: Inputs, plan: TracePlan) -> None:
        self._plans = with_cache_entry(self._plans, _plan_key(inputs, separable=plan.separable), plan)

    def _output(self, inputs: Inputs) -> Tensor:
        with torch.no_grad():
            return plain_output(self.network.model, self.network.runner, inputs)

    def _can_run_singly(self, inputs: Inputs, plan: TracePlan) -> bool:
        """Return whether these rows give the same outputs one at a time as together."""
        rows = inputs.rows or 0
        if rows < 2:
            return plan.separable
        single_rows = (inputs.select(slice(row, row + 1)) for row in range(rows))
        if (singly := try_or_none("run on one row", lambda: torch.cat(list(map(self._output, single_rows))))) is None:
            return False
        groups = chunks(rows, cost=plan.activations, budget=16 * budgets.TRACE) if plan.separable else [slice(0, rows)]
        together = [self._output(inputs.select(group)) for group in groups]
        return len(singly) == rows and all(map(_agree, together, [singly[group] for group in groups]))

    def _dry_run(self, inputs: Inputs) -> TracePlan:
        rows = inputs.trial_rows
        singly = [[row] for row in rows]
        separable = bool(rows_agree(lambda part: self._output(_finite(part)), inputs, rows, singly, _agree))
        trace = Trace(self.network, _finite(inputs.select(rows) if separable else inputs))
        outputs, layout = trace.flat_outputs.outputs, trace.flat_outputs.layout
        probes = [site.probe for site in trace.sites]
        tolerance = max(_tolerance(tensor.dtype) for tensor in (*trace.leaves.values(), *probes))
        axes = _example_axes(trace, tolerance) if _is_regular(trace) and layout.shape[0] else None

        examples = max(1, layout.shape[0])
        results = sum(map(Tensor.numel, probes)) + outputs.numel()
        products = [use for site in trace.sites for use in site.uses if isinstance(use, Product) and not use.lookup]
        features = sum(use.input.numel() * (1 + math.prod(use.window.kernel if use.window else ())) for use in products)
        budget = budgets.TRACE
        if outputs.is_cpu:  # a CPU is fastest on traces that stay in its cache, unless each has many weights to read
            budget = min(budget, max(budgets.CPU_TRACE, 32 * sum(map(Tensor.numel, trace.leaves.values()))))
        return TracePlan(
            separable=separable,
            by_row=separable and not trace.reorders_examples and bool(axes or trace.uncovered),
            axes=axes,
            shapes=[] if axes is None else _shapes_per_example(trace, axes),
            width=results // examples + sum(trace.leaves[name].numel() for name in self.network.flat),
            reused=_count_reused_weights(products, examples),
            activations=(4 * results + features) // examples,
            positions=math.prod(layout.positions[1:]),
            dtype=outputs.dtype,
            tolerance=tolerance,
            budget=budget,
        )


class Tangents:
    """Computes J Δθ, the change in the outputs for a change in the weights.

    Jᵀv is linear in v, so differentiating it in v gives J. That needs a differentiable backward pass. Without one,
    `dense` builds J row by row.
    """

    def __init__(self, network: Network, inputs: Inputs, *, dense: bool = False):
        self._keeps_graph = inputs.wants_gradient
        with torch.inference_mode(False), torch.enable_grad():
            module, leaves = network.differentiable()
            with UnfusedOps(twice=True):
                returned = network.runner(module, inputs if self._keeps_graph else inputs.map(Tensor.detach))
            flat = network.task.read(returned)
            outputs, reached = flat.outputs, leaf_ids(flat.outputs)
            leaves = {name: leaf for name, leaf in leaves.items() if id(leaf) in reached}

            def vjp(values: Tensor, cotangent: Tensor | None, create_graph: bool) -> dict[str, Tensor]:
                return dict(zip(leaves, _grad(values, list(leaves.values()), cotangent, create_graph), strict=True))

            self._jacobians: dict[str, Tensor] = {}  # (P·C, elements)
            self._vjps: dict[str, Tensor] = {}
            normal = torch.randn(outputs.shape, generator=generator(0, device=outputs.device), device=outputs.device)
            self._cotangent = normal.to(outputs.dtype).requires_grad_()
            if not dense:
                self._vjps = vjp(outputs, self._cotangent, True)
            elif rows := [vjp(value, None, self._keeps_graph) for value in outputs.flatten()]:
                self._jacobians = {name: torch.stack([row[name].flatten() for row in rows]) for name in leaves}
        self.flat_outputs = flat if self._keeps_graph else detached(flat)

    def jvp(self, changes: Mapping[str, Tensor]) -> Tensor:
        """Return J Δθ, (S, P, C), for S changes that are given as (S, elements) for each parameter."""
        outputs = self.flat_outputs.outputs
        moves = outputs.new_zeros(len(next(iter(changes.values()))), *outputs.shape)
        for name, jacobian in self._jacobians.items():
            moves = moves + (changes[name] @ jacobian.T.to(outputs)).view_as(moves)
        if vjps := {name: vjp for name, vjp in self._vjps.items() if vjp.requires_grad}:
            for draw in range(len(moves)):
                directions = [changes[name][draw].view(vjp.shape).to(vjp) for name, vjp in vjps.items()]
                moves[draw] = _grad(list(vjps.values()), [self._cotangent], directions, self._keeps_graph)[0]
        return moves

    def error(self) -> float:
        """Return how far ⟨v, J Δ⟩ / ⟨Jᵀv, Δ⟩ is from 1. A backward pass that leaves autograd makes it too small."""
        if not self._vjps:
            return 0.0
        vjps = {name: vjp.detach().to(self._cotangent.device).double() for name, vjp in self._vjps.items()}
        norms = {name: vjp.norm().clamp(min=1e-30) for name, vjp in vjps.items()}
        moves = self.jvp({name: (vjp / norms[name]).reshape(1, -1) for name, vjp in vjps.items()})
        return abs(float((moves * self._cotangent.detach()).sum() / sum(norms.values())) - 1)


def _grad(outputs: Any, leaves: list[Tensor], cotangents: Any, create_graph: bool) -> tuple[Tensor, ...]:
    """Call `torch.autograd.grad`, keeping the graph and returning zeros for unused leaves."""
    if not leaves:
        return ()
    return torch.autograd.grad(
        outputs, leaves, cotangents, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )


def _plan_key(inputs: Inputs, *, separable: bool) -> tuple[Any, ...]:
    """Return a plan's key in the cache. If rows are separable, one plan serves any number of them from two up."""
    return inputs.signature, separable, min(inputs.rows or 0, 2) if separable else inputs.rows


def _finite(inputs: Inputs) -> Inputs:
    """Replace NaN and infinite inputs, which must not spoil a plan that later calls share."""
    return inputs.map(lambda tensor: tensor.detach().nan_to_num() if tensor.is_floating_point() else tensor)


def _example_axes(trace: Trace, tolerance: float) -> list[ExampleAxis] | None:
    """Find each site's axis of examples, or return `None` if some site has none.

    Scaling one example's cotangent must scale the gradient in that example's part of the result, and in no other.
    """
    outputs, examples = trace.flat_outputs.outputs, trace.flat_outputs.layout.shape[0]
    rng = generator(0, "rows")
    cotangent = torch.randn(outputs.shape, generator=rng, device="cpu").to(outputs)
    order = torch.randperm(examples, generator=rng, device="cpu")
    scales = torch.linspace(-2, 1.5, examples, device="cpu")[order, None].to(outputs)
    scaled_cotangent = (scales * cotangent.view(examples, -1)).view_as(outputs)

    def find_axis(site: Site, gradients: Tensor) -> ExampleAxis | None:
        gradients = gradients.to(scales.device)
        sizes = site.probe.shape
        divisible = [axis for axis in site.axes if sizes[axis] % examples == 0]
        for axis in sorted(divisible, key=lambda axis: sizes[axis] != examples):
            for candidate in (ExampleAxis(axis, interleaved=False), ExampleAxis(axis, interleaved=True)):
                plain, scaled = (candidate.split(examples, gradient).reshape(examples, -1) for gradient in gradients)
                if (scales * plain - scaled).abs().max() <= tolerance * plain.abs().max():
                    return candidate
        return None

    axes = list(map(find_axis, trace.sites, trace.backward(torch.stack([cotangent, scaled_cotangent]))))
    return list(filter(None, axes)) if all(axes) else None


def _count_reused_weights(products: list[Product], examples: int) -> int:
    """Count the elements of the weights that are applied to one example more than once."""
    n_uses: Counter[tuple[int, int]] = Counter()
    for use in products:
        groups, _, n_features = use.shape
        once = use.window is None and use.input.numel() <= examples * groups * n_features
        n_uses[use.weight.data_ptr(), use.weight.numel()] += 1 if once else 2
    return sum(size for (_, size), count in n_uses.items() if count > 1)


def _shapes_per_example(trace: Trace, axes: list[ExampleAxis]) -> list[tuple[float, ...]]:
    examples = trace.flat_outputs.layout.shape[0]
    return [
        tuple(size / examples if index == axis.axis else size for index, size in enumerate(site.probe.shape))
        for site, axis in zip(trace.sites, axes, strict=True)
    ]


def _is_regular(trace: Trace) -> bool:
    """Return whether rules cover every use of a weight, and the data does not decide where values go."""
    return not trace.uncovered and not trace.reorders_examples


def _took_planned_path(trace: Trace, plan: TracePlan) -> bool:
    """Return whether a pass met the same sites as the dry run."""
    assert plan.axes is not None
    same_count = len(trace.sites) == len(plan.axes)
    return _is_regular(trace) and same_count and _shapes_per_example(trace, plan.axes) == plan.shapes


def _tolerance(dtype: torch.dtype) -> float:
    """Return a relative tolerance that allows for TF32, and for kernels that differ by batch size."""
    return min(0.05, 20 * torch.finfo(dtype).eps ** 0.5)


def _agree(first: Tensor, second: Tensor) -> bool:
    """Return whether two outputs are equal up to rounding, counting values that are not finite as 0."""
    if first.shape != second.shape:
        return False
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    if nearly_equal(first, second):
        return True
    return bool((first - second).abs().max() <= _tolerance(first.dtype) * (first.max() - first.min()))
