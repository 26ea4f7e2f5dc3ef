"""Monte Carlo dropout: the model with its dropout turned on, and everything else in eval mode.

`plan_dropout` finds out how to do that, from a few dry runs on two or three rows. `DropoutDraws` then makes many draws
in one pass: `vmap` runs over the draws with the input unbatched, so the work before the first dropout is done once.
A mask depends on the seed, the draw and the site (the dropout's place in the order of a pass). All rows share it, so a
row's result does not depend on its batch. A `keep` function gives each site's mask, which is 1 where a unit is kept.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._autodiff.head_search import Head, LinearCall, OtherCall, WeightOps, find_last_layer
from .._core.fit import Fit
from .._core.method import NOTHING_NEEDED
from .._errors import ModelError, warn
from .._model.functional_copy import functional_copy, named_tensors
from .._model.inputs import Inputs
from .._model.operations import DropoutMaskFn, DropoutMode
from .._model.parameters import placement
from .._model.run import Runner, is_autocast_suspended, nearly_equal, rounding_tolerance, writes_in_place
from .._model.task import FlatOutputs, Task, stack_outputs
from .._model.trials import output_comparator, read_vmapped, rows_agree, try_or_none, works_under_vmap
from .._runtime import budgets
from .._runtime.budgets import chunks, with_cache_entry
from .._runtime.randomness import generator
from .._runtime.torch_private import NormWithStatistics, is_symbolic, storage_of, untraced
from .multi_pass import MultiPassMethod

_MAX_DRAWS_IN_BLOCK = 128
# Modules in which train mode turns on dropout and nothing else.
_DROPOUT_MODULES = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout),
    *(nn.MultiheadAttention, nn.RNN, nn.LSTM, nn.GRU),
)
_RANDOM_OPS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "gumbel_softmax"),
    *("bernoulli", "normal", "uniform", "multinomial", "poisson", "random", "exponential"),
}


class Dropout(MultiPassMethod):
    """The method behind `DropoutWrapper`. It learns nothing, and caches a plan for each signature of inputs."""

    sources = ("dropout",)
    needs = NOTHING_NEEDED

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.n_draws = options["n_samples"]
        self._plans: dict[Any, DropoutPlan] = {}

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        key = inputs.signature, is_autocast_suspended()
        plan, p = self._plans.get(key), self.options["p"]
        if plan is None:
            with torch.no_grad():
                plan, trial_inputs = plan_dropout(self.model, self.runner, inputs, p)
                trial = DropoutDraws(self.model, self.runner, fit.task, plan, self.seed)
                plan = replace(plan, uses_vmap=trial.vmap_agrees(trial_inputs))
            if p is not None and plan.added is None:
                warn(f"p={p} is not used: the model has dropout of its own, which keeps its rates.")
            self._plans = with_cache_entry(self._plans, key, plan)
        return DropoutDraws(self.model, self.runner, fit.task, plan, self.seed).by_rows(inputs, self.n_draws)


@dataclass(frozen=True)
class DropoutPlan:
    """How to run a model with dropout on, for inputs of one signature: the same but for values and row count."""

    train_classes: frozenset[type]
    """The classes of the modules that run in train mode."""
    forced: bool = False
    """Whether dropouts that are called with `training=False` run too."""
    added: tuple[float, list[Head]] | None = None
    """For a model without dropout, the rate of one that is added, and the last layers that it comes before."""
    independent_rows: bool = False
    """Whether rows do not interact, and are on axis 0 of the inputs and of the output."""
    row_axes: tuple[int | None, ...] = ()
    """For each site, the axis of its mask that runs over rows, if there is one."""
    activation_size: int = 1
    """The size, per row, of the largest tensor from the first dropout on."""
    output_size: int = 1
    """The size, per row, of the output."""
    uses_vmap: bool = False

    @contextmanager
    def running(self, module: nn.Module, inputs: Inputs, keep: DropoutMaskFn, *, in_place: bool) -> Iterator[None]:
        """Within this, each dropout of `module` takes its mask from `keep`."""
        before_heads = _dropout_before_heads(module, inputs, *self.added) if self.added else nullcontext()
        with DropoutMode(keep, forced=self.forced, in_place=in_place), before_heads:
            yield


@dataclass(frozen=True)
class DropoutDraws:
    """Runs a model under a plan, with the masks of one seed."""

    model: nn.Module
    runner: Runner
    task: Task
    plan: DropoutPlan
    seed: int

    def vmap_agrees(self, inputs: Inputs) -> bool:
        """Return whether `vmap` can run this model, and gives the draws that a loop does."""
        two_draws = partial(self._run, inputs, slice(0, 2))
        looped, tolerance = two_draws(vmap=False).outputs, rounding_tolerance(self.model)
        return works_under_vmap(lambda: nearly_equal(looped, two_draws(vmap=True).outputs, tolerance))

    def by_rows(self, inputs: Inputs, n_draws: int) -> Iterator[FlatOutputs]:
        """Yield all draws for as many rows at a time as memory allows. If one row is too much, they come in parts."""
        plan, n_rows = self.plan, inputs.rows or 1
        if is_symbolic(n_rows):  # an export
            if plan.uses_vmap and self.runner.exports_vmap:
                yield self._run(inputs, slice(0, n_draws), vmap=True)
            else:
                yield self._run_tiled(inputs, n_draws)
            return
        per_row = n_draws * (plan.activation_size if plan.uses_vmap else plan.output_size)
        budget = budgets.CPU_DROPOUT_ROWS if placement(self.model)[0].type == "cpu" else budgets.DROPOUT_PASS
        groups = chunks(n_rows, cost=per_row, budget=budget) if plan.independent_rows else [slice(0, n_rows)]
        for group in groups:
            rows = inputs.select(group) if len(groups) > 1 else inputs
            group_size = group.stop - group.start
            for draws in chunks(n_draws, cost=plan.output_size * group_size, budget=budgets.HELD_DRAWS):
                yield replace(self._run_in_passes(rows, group_size, draws), partial=draws.stop < n_draws)

    def _run_in_passes(self, inputs: Inputs, n_rows: int, draws: slice) -> FlatOutputs:
        """Make these draws, with as many in each pass as its activations allow."""
        parts = chunks(draws.stop - draws.start, cost=self.plan.activation_size * n_rows, budget=budgets.DROPOUT_PASS)
        passes = [slice(draws.start + part.start, draws.start + part.stop) for part in parts]
        try:
            return stack_outputs([self._run(inputs, span, vmap=self.plan.uses_vmap) for span in passes])
        except RuntimeError:  # these rows take a path that vmap cannot; any other error is raised again by the loop
            return self._run(inputs, draws, vmap=False)

    def _run(self, inputs: Inputs, draws: slice, *, vmap: bool) -> FlatOutputs:
        """Make these draws in one pass under `vmap`, or in one pass each."""
        masks = _Masks(self.seed)
        borrow = partial(
            self.runner.copies.borrow, keeps_graph=inputs.wants_gradient, train_mode=self.plan.train_classes
        )

        def one_pass(module: nn.Module, span: slice, index: Tensor | None) -> FlatOutputs:
            """Under `vmap`, `index` is the draw's place in `span`. In a loop it is `None`, and `span` is one draw."""
            sites = itertools.count()

            def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
                site = next(sites)
                stacked = masks.get(site, self._mask_shape(site, shape, inputs.rows), p, span, x.device).to(x)
                return stacked[0] if index is None else stacked.index_select(0, index[None].to(x.device))[0]

            with self.plan.running(module, inputs, keep, in_place=index is None):
                returned = self.runner(module, inputs)
            if next(sites) == 0:
                raise ModelError("No dropout ran on these inputs, so every draw would be the same.")
            return self.task.read(returned)

        if vmap:
            indices = torch.arange(draws.stop - draws.start, device=placement(self.model)[0])
            with borrow(self.model) as copy:
                return read_vmapped(lambda index: one_pass(copy.module, draws, index), indices, randomness="same")
        outputs = []
        for draw in range(draws.start, draws.stop):
            with borrow(self.model) as copy:
                outputs.append(one_pass(copy.module, slice(draw, draw + 1), index=None))
        return stack_outputs(outputs)

    def _run_tiled(self, inputs: Inputs, n_draws: int) -> FlatOutputs:
        """Make one pass over `n_draws` copies of the rows, which keeps an exported program small without `vmap`."""
        n_rows, masks, sites = inputs.rows, _Masks(self.seed), itertools.count()
        assert n_rows is not None

        def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
            site = next(sites)
            stacked = masks.get(site, self._mask_shape(site, shape, n_draws * n_rows), p, slice(0, n_draws), x.device)
            axis = self.plan.row_axes[site] or 0
            by_row = stacked.to(x.dtype).movedim(0, axis).expand(*shape[:axis], n_draws, n_rows, *shape[axis + 1 :])
            return by_row.flatten(axis, axis + 1)

        module = functional_copy(self.model, train_mode=self.plan.train_classes)
        tiled = inputs.map(lambda x: x.expand(n_draws, *x.shape).flatten(0, 1) if x.shape[:1] == (n_rows,) else x)
        with self.plan.running(module, tiled, keep, in_place=True):
            flat = self.task.read(self.runner(module, tiled))
        variance = None if flat.variance is None else flat.variance.unflatten(0, (n_draws, -1))
        layout = replace(flat.layout, shape=(n_rows, *flat.layout.shape[1:]))
        return FlatOutputs(layout, flat.outputs.unflatten(0, (n_draws, -1)), variance)

    def _mask_shape(self, site: int, shape: tuple[int, ...], n_rows: int | None) -> tuple[int, ...]:
        """Return `shape` with its row axis cut to 1. Where there is no such axis, each element has its own mask."""
        axis = self.plan.row_axes[site] if site < len(self.plan.row_axes) else None
        if axis is None or shape[axis : axis + 1] != (n_rows,):
            return shape
        return (*shape[:axis], 1, *shape[axis + 1 :])


class _Masks:
    """Draws masks in blocks whose size depends only on the mask's, so a mask is the same however draws are split."""

    def __init__(self, seed: int):
        self._seed = seed
        self._latest: dict[int, tuple[tuple[int, tuple[int, ...]], Tensor]] = {}  # site -> ((block, shape), masks)

    def get(self, site: int, shape: tuple[int, ...], p: float, draws: slice, device: torch.device) -> Tensor:
        """Return the masks of these draws, (draws, *shape), which are `True` where a unit is kept."""
        if any(map(is_symbolic, shape)):
            raise ModelError(
                "This model's dropout cannot be exported: its rows cannot be told apart, so no one mask suits every "
                "number of them. Use LaplaceWrapper, or save and load."
            )
        size = max(1, min(_MAX_DRAWS_IN_BLOCK, budgets.MASK_BLOCK // max(1, math.prod(shape))))
        blocks = range(draws.start // size, (draws.stop - 1) // size + 1)
        parts = []
        with untraced():
            for block in blocks:
                if site not in self._latest or self._latest[site][0] != (block, shape):
                    source = generator(self._seed, "dropout", site, block, device=device)
                    uniform = torch.rand((size, *shape), generator=source, device=source.device, dtype=torch.float32)
                    self._latest[site] = (block, shape), uniform >= p
                parts.append(self._latest[site][1])
            return torch.cat(parts)[draws.start - blocks[0] * size :][: draws.stop - draws.start]


def plan_dropout(model: nn.Module, runner: Runner, inputs: Inputs, p: float | None) -> tuple[DropoutPlan, Inputs]:
    """Return the plan for inputs of this signature, and the few rows that it was tried on."""
    classes = {type(module) for module in functional_copy(model).modules()}
    if any(issubclass(cls, torch.jit.ScriptModule) for cls in classes):
        raise ModelError("Dropout inside TorchScript cannot be controlled. Pass the model that was scripted.")
    inputs = inputs.map(lambda tensor: tensor.detach().nan_to_num() if tensor.is_floating_point() else tensor)
    plan = DropoutPlan(frozenset(classes.intersection(_DROPOUT_MODULES)))
    last = (inputs.rows or 1) - 1
    two, three = [0, last], [last, last, 0]
    independent = rows_agree(
        lambda rows: _DryRun(model, runner, plan, rows).output, inputs, two, [three], output_comparator(model)
    )
    trial_inputs = inputs.select(two) if independent else inputs

    plan = _with_custom_modules(model, runner, plan, trial_inputs, classes)
    run = _DryRun(model, runner, plan, trial_inputs)
    if not run.mask_shapes or not _dropout_reaches_output(model, runner, plan, trial_inputs, run.output):
        plan = _with_added_dropout(model, runner, plan, trial_inputs, p)
        run = _DryRun(model, runner, plan, trial_inputs)

    if independent:
        larger = _DryRun(model, runner, plan, inputs.select(three)).mask_shapes
        axes = tuple(map(_row_axis, run.mask_shapes, larger)) if len(larger) == len(run.mask_shapes) else ()
        if not _rows_interact(model, runner, plan, inputs, axes):
            plan = replace(plan, independent_rows=True, row_axes=axes)
    n_rows = trial_inputs.rows or 1
    output_size = run.output.numel() // n_rows
    return replace(plan, activation_size=max(run.largest // n_rows, output_size), output_size=output_size), trial_inputs


class _DryRun(TorchFunctionMode):
    """One pass that records each dropout, and counts and contains side effects. Without `keep` it drops nothing."""

    def __init__(
        self, model: nn.Module, runner: Runner, plan: DropoutPlan, inputs: Inputs, keep: DropoutMaskFn | None = None
    ):
        super().__init__()
        self.mask_shapes: list[tuple[int, ...]] = []
        self.largest = 0  # the size of the largest activation from the first dropout on
        self.side_effects = 0  # writes to the model's tensors, and random operations other than dropout
        module = functional_copy(model, train_mode=plan.train_classes)
        self._model_storages = {storage_of(tensor) for _, tensor in named_tensors(module) if _is_dense(tensor)}
        with self, plan.running(module, inputs, keep or self._record, in_place=keep is not None):
            self.output = runner(module, inputs).output

    def _record(self, x: Tensor, shape: tuple[int, ...], p: float) -> None:
        self.mask_shapes.append(shape)
        self.largest = max(self.largest, x.numel())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if args and _is_dense(args[0]) and writes_in_place(name) and storage_of(args[0]) in self._model_storages:
            self.side_effects += 1
            return args[0]
        with ExitStack() as contexts:
            if name.rstrip("_") in _RANDOM_OPS:
                self.side_effects += 1
                contexts.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
            result = func(*args, **(kwargs or {}))
        if self.mask_shapes and _is_dense(result) and storage_of(result) not in self._model_storages:
            self.largest = max(self.largest, result.numel())
        return result


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _with_custom_modules(
    model: nn.Module, runner: Runner, plan: DropoutPlan, inputs: Inputs, classes: set[type]
) -> DropoutPlan:
    """Put the user's own modules in train mode where that adds dropout and changes nothing else."""
    custom = [
        cls for cls in classes if not cls.__module__.startswith("torch.nn.") and not issubclass(cls, NormWithStatistics)
    ]
    if not custom:
        return plan
    baseline = _DryRun(model, runner, plan, inputs)

    def try_plan(trial: DropoutPlan) -> tuple[int, bool]:
        """Return how many dropouts run (0 if the model raises), and whether all else is as in the baseline."""
        if (run := try_or_none("run in train mode", lambda: _DryRun(model, runner, trial, inputs))) is None:
            return 0, False
        is_same = run.side_effects == baseline.side_effects and nearly_equal(run.output, baseline.output)
        return len(run.mask_shapes), is_same

    all_training = replace(plan, train_classes=plan.train_classes.union(custom))
    n_dropouts, is_harmless = try_plan(all_training)
    if 0 < n_dropouts <= len(baseline.mask_shapes):
        return plan
    if is_harmless:
        return all_training
    for cls in sorted(custom, key=lambda cls: cls.__qualname__):
        trial = replace(plan, train_classes=plan.train_classes | {cls})
        if try_plan(trial)[1]:
            plan = trial
    for trial in (plan, replace(plan, forced=True)):
        if n_dropouts == 0 or try_plan(trial)[0] == n_dropouts:
            return trial
    suspects = sorted(cls.__name__ for cls in custom if cls not in plan.train_classes)
    raise ModelError(
        f"Train mode turns on dropout in one of {suspects}, and changes more there too, so the dropout cannot run "
        "alone. Move it into an nn.Dropout outside that branch."
    )


def _dropout_reaches_output(
    model: nn.Module, runner: Runner, plan: DropoutPlan, inputs: Inputs, intact: Tensor
) -> bool:
    """Return whether any dropout comes before the output, and not only in another head. `intact` is that output.

    Masks of 1 scale the activations, which nearly always shows. Masks of NaN show even in a warm-up batch of zeros.
    """

    def changes_output(value: float) -> bool:
        def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
            return x.new_full(shape, value)

        run = try_or_none(f"run with masks of {value}", lambda: _DryRun(model, runner, plan, inputs, keep))
        return run is None or not torch.equal(run.output, intact)

    return changes_output(1) or changes_output(math.nan)


def _with_added_dropout(
    model: nn.Module, runner: Runner, plan: DropoutPlan, inputs: Inputs, p: float | None
) -> DropoutPlan:
    """Add a dropout of rate `p` before the last layer, for an output that no dropout reaches."""
    if p is None:
        raise ModelError(
            "The model runs no dropout with a rate above 0 before this output. Pass p=0.1 to add some before its last "
            "layer, or use LaplaceWrapper."
        )
    last_ops = find_last_layer(model, runner, inputs)
    if not last_ops.heads and not last_ops.others:
        raise ModelError(
            f"The model ends in an operation on {last_ops.nonlinear_parameters[0]!r} that has no features to drop, "
            "so p has no place. Put an nn.Dropout in the model, or use LaplaceWrapper."
        )
    return replace(plan, added=(p, last_ops.heads + last_ops.others))


def _dropout_before_heads(module: nn.Module, inputs: Inputs, p: float, heads: list[Head]) -> WeightOps:
    """Return a mode that applies dropout to the features of these last layers."""
    places = {(head.key, head.occurrence) for head in heads}
    uses: Counter[str] = Counter()
    dropped: dict[Tensor, Tensor] = {}  # heads on the same features share a mask

    def drop(features: Tensor) -> Tensor:
        if features not in dropped:
            dropped[features] = F.dropout(features, p, training=True)
        return dropped[features]

    def run(call: LinearCall | OtherCall) -> Any:
        change = drop if (call.key, uses[call.key]) in places else lambda features: features
        uses[call.key] += 1
        return call.run(change(call.input)) if isinstance(call, LinearCall) else call.run(change)

    return WeightOps(module, inputs, run)


def _row_axis(two: tuple[int, ...], three: tuple[int, ...]) -> int | None:
    """Return the axis that runs over rows, from a mask's shapes in batches of two and of three."""
    grown = [axis for axis, (a, b) in enumerate(zip(two, three, strict=False)) if a != b]
    return grown[0] if len(grown) == 1 and (two[grown[0]], three[grown[0]]) == (2, 3) else None


def _rows_interact(
    model: nn.Module, runner: Runner, plan: DropoutPlan, inputs: Inputs, axes: tuple[int | None, ...]
) -> bool:
    """Return whether a row's output depends on its neighbour, or on that one's mask, as in a model of graphs."""
    rows = inputs.trial_rows

    def output(batch: list[int], *, drop_first: bool = False) -> Tensor:
        sites = iter(axes)

        def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
            mask, axis = x.new_ones(shape), next(sites, None)
            if axis is not None:
                mask.narrow(axis, 0, 1).fill_(0 if drop_first else 1)
            return mask

        return _DryRun(model, runner, plan, inputs.select(batch), keep).output

    ends = [rows[0], rows[-1]]
    outputs = try_or_none(
        "run on some of its rows", lambda: (output(rows), output(rows, drop_first=True), output(ends))
    )
    if outputs is None:
        return False
    intact, first_dropped, of_ends = outputs
    return not (nearly_equal(intact[1:], first_dropped[1:]) and output_comparator(model)(intact[[0, -1]], of_ends))
