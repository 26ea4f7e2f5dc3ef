"""Learn, from a few dry runs on two or three rows, how to turn a model's dropout on and nothing else."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import ModelError
from .._last_layer.discovery import Head, find_last_layer
from .._last_layer.linear_ops import LinearCall
from .._last_layer.weight_ops import OtherCall, WeightOps
from .._model.dropout_ops import DropoutOps, Keep
from .._model.functional_copy import functional_copy, named_tensors
from .._model.inputs import Inputs
from .._model.outputs import Runner, alike, writes_in_place
from .._model.trials import across_batches, attempt, rows_agree
from .._runtime.torch_private import NormWithStatistics, storage_of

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
