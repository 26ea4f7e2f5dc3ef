"""The model with its own dropout turned on.

Many dropout draws in one pass.

`vmap` runs over the draws with the input left unbatched, so the work before the first dropout is done once.
A mask depends on the seed, the dropout and the draw, and is shared by all rows.

Learn, from a few dry runs on two or three rows, how to turn a model's dropout on and nothing else.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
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
from .._model.operations import DropoutOps, Keep
from .._model.parameters import placement
from .._model.run import Runner, alike, is_held, rounding, writes_in_place
from .._model.task import FlatOutputs, Task, stack
from .._model.trials import across_batches, attempt, read_together, rows_agree, vectorises
from .._runtime import budgets
from .._runtime.budgets import chunks, remembered
from .._runtime.randomness import generator
from .._runtime.torch_private import NormWithStatistics, is_symbolic, storage_of, untraced
from .members import WholeModel

_ONLY_DROPOUT = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout),
    *(nn.MultiheadAttention, nn.RNN, nn.LSTM, nn.GRU),
)
_RANDOM = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "gumbel_softmax"),
    *("bernoulli", "normal", "uniform", "multinomial", "poisson", "random", "exponential"),
}


@dataclass(frozen=True)
class DropoutPlan:
    awake: frozenset[type]
    """The classes of the modules that run in train mode."""
    forced: bool = False
    added: tuple[float, list[Head]] | None = None
    """The rate and the place of a dropout that the model lacks."""
    separable: bool = False
    """Whether rows are independent, and on axis 0 of the inputs and of the output."""
    row_axes: tuple[int | None, ...] = ()
    """For each dropout in turn, the axis of its mask that runs over rows, if there is one."""
    width: int = 1
    """The size, per row, of the largest tensor from the first dropout on."""
    outputs: int = 1
    """The size, per row, of the output."""

    @contextmanager
    def running(self, module: nn.Module, inputs: Inputs, keep: Keep, *, in_place: bool) -> Iterator[None]:
        with ExitStack() as modes:
            modes.enter_context(DropoutOps(keep, forced=self.forced, in_place=in_place))
            if self.added:
                modes.enter_context(_added_dropout(module, inputs, *self.added))
            yield


def _added_dropout(module: nn.Module, inputs: Inputs, p: float, heads: list[Head]) -> WeightOps:
    places = {(head.key, head.use) for head in heads}
    uses: Counter[str] = Counter()
    dropped: dict[Tensor, Tensor] = {}  # heads on the same features share a mask

    def drop(features: Tensor) -> Tensor:
        if features not in dropped:
            dropped[features] = F.dropout(features, p, True)
        return dropped[features]

    def run(call: LinearCall | OtherCall) -> Any:
        change = drop if (call.key, uses[call.key]) in places else lambda features: features
        uses[call.key] += 1
        return call.run(change(call.input)) if isinstance(call, LinearCall) else call.run(change)

    return WeightOps(module, inputs, run)


class _DryRun(TorchFunctionMode):
    """A pass that drops nothing, unless given `keep`. It notes each dropout, and fences off side effects."""

    def __init__(self, model: nn.Module, runner: Runner, plan: DropoutPlan, inputs: Inputs, keep: Keep | None = None):
        super().__init__()
        self.masks: list[tuple[int, ...]] = []
        self.widest = self.side_effects = 0
        module = functional_copy(model, awake=plan.awake)
        self._state = {storage_of(t) for _, t in named_tensors(module) if t.layout == torch.strided}
        with self, plan.running(module, inputs, keep or self._note, in_place=False):
            self.output = runner(module, inputs).output

    def _note(self, x: Tensor, shape: tuple[int, ...], p: float) -> None:
        self.masks.append(shape)
        self.widest = max(self.widest, x.numel())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        target = args[0] if args and isinstance(args[0], Tensor) and args[0].layout == torch.strided else None
        if target is not None and writes_in_place(name) and storage_of(target) in self._state:
            self.side_effects += 1
            return target
        with ExitStack() as fence:
            if name.rstrip("_") in _RANDOM:
                self.side_effects += 1
                fence.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
            result = func(*args, **(kwargs or {}))
        if self.masks and isinstance(result, Tensor) and result.layout == torch.strided:
            weight = storage_of(result) in self._state
            self.widest = max(self.widest, 0 if weight else result.numel())
        return result


def make_plan(model: nn.Module, runner: Runner, inputs: Inputs, p: float | None) -> tuple[DropoutPlan, Inputs]:
    """The plan for inputs of this form, and the few rows that it was tried on."""
    classes = {type(module) for module in functional_copy(model).modules()}
    if any(issubclass(kind, torch.jit.ScriptModule) for kind in classes):
        raise ModelError("Dropout inside TorchScript cannot be controlled. Pass the model that was scripted.")
    inputs = inputs.map(lambda tensor: tensor.detach().nan_to_num() if tensor.is_floating_point() else tensor)
    plan = DropoutPlan(frozenset(classes.intersection(_ONLY_DROPOUT)))
    last = (inputs.rows or 1) - 1
    two, three = [0, last], [last, last, 0]
    separable = bool(
        rows_agree(lambda some: _DryRun(model, runner, plan, some).output, inputs, two, [three], across_batches(model))
    )
    few = inputs.select(two) if separable else inputs
    plan = _wake_custom_modules(model, runner, plan, few, classes)
    run = _DryRun(model, runner, plan, few)
    if not run.masks:
        if p is None:
            raise ModelError(
                "The model runs no dropout with a rate above 0. Pass p=0.1 to add some before its last layer, "
                "or use LaplaceWrapper."
            )
        last_ops = find_last_layer(model, runner, few)
        if not last_ops.heads and not last_ops.others:
            raise ModelError(
                f"The model ends in an operation on {last_ops.unusual[0]!r} that has no features to drop, so p has no "
                "place. Put an nn.Dropout in the model, or use LaplaceWrapper."
            )
        plan = replace(plan, added=(p, last_ops.heads + last_ops.others))
        run = _DryRun(model, runner, plan, few)
    larger = _DryRun(model, runner, plan, inputs.select(three)).masks if separable else []
    axes = tuple(map(_row_axis, run.masks, larger)) if len(larger) == len(run.masks) else ()
    if separable and _rows_meet(model, runner, plan, inputs, axes):
        separable, axes = False, ()
    outputs, widest = (values // (few.rows or 1) for values in (run.output.numel(), run.widest))
    return replace(plan, separable=separable, row_axes=axes, width=max(widest, outputs), outputs=outputs), few


def _rows_meet(
    model: nn.Module, runner: Runner, plan: DropoutPlan, inputs: Inputs, axes: tuple[int | None, ...]
) -> bool:
    """Whether a row feels its neighbour, or what is dropped from its own copy, as in a model of groups or graphs."""
    trial = inputs.trial_rows

    def output(rows: list[int], first: float) -> Tensor:
        sites = iter(axes)

        def keep(x: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
            mask, axis = x.new_ones(shape), next(sites, None)
            if axis is not None:
                mask.narrow(axis, 0, 1).fill_(first)
            return mask

        return _DryRun(model, runner, plan, inputs.select(rows), keep).output

    trials = (trial, 1), (trial, 0), ([trial[0], trial[-1]], 1)
    if (found := attempt("run on some of its rows", lambda: list(itertools.starmap(output, trials)))) is None:
        return False  # so nothing speaks against the first test
    whole, dropped, apart = found
    return not (alike(whole[1:], dropped[1:]) and across_batches(model)(whole[[0, -1]], apart))


def _wake_custom_modules(
    model: nn.Module, runner: Runner, plan: DropoutPlan, inputs: Inputs, classes: set[type]
) -> DropoutPlan:
    """Put the user's own modules in train mode where that adds dropout and changes nothing else."""
    custom = [c for c in classes if not c.__module__.startswith("torch.nn.") and not issubclass(c, NormWithStatistics)]
    if not custom:
        return plan
    asleep = _DryRun(model, runner, plan, inputs)

    def tried(trial: DropoutPlan) -> tuple[int, bool]:  # how many dropouts run, and whether nothing else changed
        if (run := attempt("run in train mode", lambda: _DryRun(model, runner, trial, inputs))) is None:
            return 0, False
        return len(run.masks), run.side_effects == asleep.side_effects and alike(run.output, asleep.output)

    everything = replace(plan, awake=plan.awake.union(custom))
    wanted, harmless = tried(everything)
    if wanted and wanted <= len(asleep.masks):
        return plan
    if harmless:
        return everything
    for kind in sorted(custom, key=lambda kind: kind.__qualname__):
        trial = replace(plan, awake=plan.awake | {kind})
        plan = trial if tried(trial)[1] else plan
    for trial in (plan, replace(plan, forced=True)):
        if not wanted or tried(trial)[0] == wanted:
            return trial
    raise ModelError(
        f"Train mode turns on dropout in one of {sorted(c.__name__ for c in custom if c not in plan.awake)}, and "
        "changes more there too, so the dropout cannot run alone. Move it into an nn.Dropout outside that branch."
    )


def _row_axis(two: tuple[int, ...], three: tuple[int, ...]) -> int | None:
    grown = [axis for axis, (a, b) in enumerate(zip(two, three, strict=False)) if a != b]
    return grown[0] if len(grown) == 1 and (two[grown[0]], three[grown[0]]) == (2, 3) else None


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
                if vectorise and self.runner.exports_vmap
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
            with self.runner.copies.borrow(
                self.model, keeps_graph=inputs.wants_gradient, awake=self.plan.awake
            ) as twin:
                return run(twin.module, slice(draw, draw + 1), None)

        if not vectorise:
            return stack(list(map(alone, range(draws.start, draws.stop))))
        numbers = torch.arange(draws.stop - draws.start, device=placement(self.model)[0])
        with self.runner.copies.borrow(self.model, keeps_graph=inputs.wants_gradient, awake=self.plan.awake) as twin:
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


class Dropout(WholeModel):
    sources = ("dropout",)
    needs = NOTHING_NEEDED

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.n_draws = options["n_samples"]
        self._plans: dict[Any, tuple[DropoutPlan, bool]] = {}

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        form = inputs.form, is_held()
        known = self._plans.get(form)
        if known is None:
            with torch.no_grad():
                plan, few = make_plan(self.model, self.runner, inputs, self.options["p"])
                known = (
                    plan,
                    DropoutDraws(self.model, self.runner, fit.task, plan, self.seed).vectorises(few),
                )
            if self.options["p"] is not None and plan.added is None:
                message = f"p={self.options['p']} is not used: the model has dropout of its own, which keeps its rates."
                warn(message)
            self._plans = remembered(self._plans, form, known)
        draws = DropoutDraws(self.model, self.runner, fit.task, known[0], self.seed)
        return draws.by_rows(inputs, self.n_draws, vectorise=known[1])
