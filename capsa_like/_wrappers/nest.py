"""What a nest of wrappers stands for: its shared options, one method, and the stages around that.

Each wrapper adds a `Level`. Whatever the order of nesting, members come first, by resampling and then by seed. Each
member may have one post-hoc method, and stages go around the whole. A `Nest` is used only to build the `Pipeline`, and
to tell whether a saved fit suits a wrapper.
"""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NoReturn, TypedDict

from torch import Tensor, nn

from .._core.method import Method
from .._core.pipeline import Pipeline
from .._core.stage import Bare, Stage
from .._data.batches import BatchFn
from .._errors import (
    OptionError,
    RankError,
    WrongTypeError,
    check_choice,
    check_each_positive,
    check_integer,
    check_positive,
)
from .._likelihoods.criteria import LossSpec, checked_loss, loss_identity, serialise_loss
from .._likelihoods.gaussian import VARIANCE_FORMS
from .._likelihoods.inference import spec_from_options
from .._likelihoods.likelihood import Likelihood, TaskName
from .._model.fingerprint import model_difference, model_identity
from .._model.functional_copy import CopyCache
from .._model.run import OutputFn
from .._runtime import registry
from .._runtime.files import digest
from .._runtime.ranks import Ranks
from .._runtime.torch_private import tree_leaves
from .._sampling.custom import first_difference
from .._sampling.ensemble import InnerFits, ListedEnsemble, MethodFactory, Nested, TrainedEnsemble
from .._stages.noise import NoiseCorrection
from .._stages.novelty import Novelty

Layers = Literal["last", "all"] | list[str] | tuple[str, ...]
CurvatureName = Literal["full", "ekfac", "kfac", "diagonal", "lowrank"]
Init = Literal["fresh", "trained"]


class SharedOptions(TypedDict, total=False):
    task: TaskName | None
    class_dim: int | None
    loss: Callable[..., Any] | Likelihood | None
    from_logits: bool
    noise_std: float | Sequence[float] | Tensor | None
    variance: Literal["variance", "log", "std"] | None
    ignore_index: int | None
    output_fn: OutputFn | None
    batch_fn: BatchFn | None
    seed: int


SHARED: dict[str, Any] = dict.fromkeys(SharedOptions.__annotations__) | {"from_logits": True, "seed": 0}
TRAINING: dict[str, Any] = {"init": "fresh", "epochs": None, "lr": None, "checkpoint_dir": None, "train_fn": None}
DEFAULTS = TRAINING | SHARED
FIT_ONLY_FUNCTIONS = ("batch_fn", "train_fn", "loss")
"""Functions that a call does not use, so that `load` can do without them."""


@dataclass(frozen=True)
class MissingFunction:
    """Stands in for a function that a wrapper was saved with, and loaded without."""

    name: str

    def __call__(self, *_: Any) -> NoReturn:
        raise OptionError(f"This needs the {self.name} that the wrapper was saved with. Pass it to load.")


def given_options(method_options: dict[str, Any], training: dict[str, Any], shared: SharedOptions) -> dict[str, Any]:
    """Check the shared options, and return those that were set, as plain values."""
    if unknown := sorted(shared.keys() - SHARED.keys()):
        names = ", ".join([*method_options, *training, *SHARED])
        raise WrongTypeError(f"There is no option {unknown[0]!r}. The options are {names}.")
    given = (training | shared).items()
    return {name: _checked(name, value) for name, value in given if value is not None or SHARED.get(name) is not None}


def _checked(name: str, value: Any) -> Any:
    """Check one shared option, and return it as a plain value."""
    match name:
        case "task":
            check_choice(name, value, registry.built_in("likelihood"))
        case "loss":
            return checked_loss(value)
        case "variance":
            check_choice(name, value, VARIANCE_FORMS)
        case "init":
            check_choice(name, value, ["fresh", "trained"])
        case "seed" | "class_dim" | "epochs" | "ignore_index":
            return check_integer(name, value, minimum={"seed": 0, "epochs": 1}.get(name))
        case "lr":
            return check_positive(name, value)
        case "from_logits" if not isinstance(value, bool):
            raise OptionError(f"from_logits must be True or False, but it is {value!r}.")
        case "output_fn" | "batch_fn" | "train_fn" if not callable(value):
            raise WrongTypeError(f"{name} must be a function, but it is {value!r}.")
        case "checkpoint_dir":
            if not isinstance(value, str | os.PathLike):
                raise WrongTypeError(f"checkpoint_dir must be a path, but it is {value!r}.")
            return os.path.expanduser(value)
        case "noise_std":
            return check_each_positive(name, value)
    return value


def _merged_options(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Join the options that two wrappers of one nest have set, and refuse any that differ."""
    for name in first.keys() & second.keys():
        if (serialise_loss(first[name]) or first[name]) != (serialise_loss(second[name]) or second[name]):
            raise OptionError(
                f"One wrapper has {name}={first[name]!r} and another has {name}={second[name]!r}, but nested wrappers "
                "share it. Set it on one of them."
            )
    return first | second


def checked_layers(layers: Any) -> str | list[str]:
    if isinstance(layers, str) and layers in ("last", "all"):
        return layers
    if not isinstance(layers, list | tuple) or not layers or not all(isinstance(name, str) for name in layers):
        raise OptionError(f"layers={layers!r} is not valid. Use 'last', 'all', or a list of module names.")
    return list(layers)


def is_function(value: Any) -> bool:
    """Whether an option holds code, alone or in a list, which a file cannot. A known criterion counts as data."""
    return any(map(callable, tree_leaves(value))) and serialise_loss(value) is None


def _comparable(name: str, value: Any) -> Any:
    """Return an option as JSON holds it, with a description in place of anything else, for comparisons."""

    def described(leaf: Any) -> str:
        return digest([leaf]) if isinstance(leaf, Tensor) else "a function" if callable(leaf) else type(leaf).__name__

    return json.loads(json.dumps(loss_identity(value) if name == "loss" else value, default=described))


RESAMPLING, SEEDS, POST_HOC = "resampling", "seeds", "post hoc"


@dataclass(frozen=True)
class Level:
    """What one wrapper adds to a nest."""

    slot: str
    """No two levels of a nest share one. A stage has a slot of its own."""
    name: str
    """The wrapper, as a user would write it."""
    options: dict[str, Any]
    """The wrapper's options, without those that a nest shares."""
    method: MethodFactory | None = None
    """What builds the method of a post-hoc level."""
    stage: Stage | None = None
    free_options: tuple[str, ...] = ()
    """The options that its fit does not depend on."""
    resamples: bool = False


@dataclass(frozen=True)
class Nest:
    """A model with the levels of all the wrappers around it."""

    model: nn.Module
    """The user's model, or a list of their members."""
    levels: dict[str, Level] = field(default_factory=dict)
    """The levels by slot, from the inside out."""
    shared_options: dict[str, Any] = field(default_factory=dict)
    """The shared options that any of its wrappers set."""
    is_list: bool = False
    member_methods: tuple[MethodFactory, ...] = ()
    """What builds each member's method, for a list whose members each came in a post-hoc wrapper."""

    @classmethod
    def of_members(cls, members: list["Nest"]) -> "Nest":
        """Join the members of a list, which must all be bare or all be in the same post-hoc wrapper."""
        first, given = members[0], members[0].shared_options
        for number, member in enumerate(members):
            if others := [level.name for level in member.levels.values() if level.slot != POST_HOC]:
                raise OptionError(
                    f"Member {number} holds {others[0]}, but a list's members are trained already, and stand for the "
                    "seeds. List the models themselves, or wrap one model in each wrapper in turn."
                )
            if member._post_hoc_setting != first._post_hoc_setting:
                raise OptionError(
                    f"The members must be wrapped alike, but member 0 {_describe_wrapping(first, member)} and "
                    f"member {number} {_describe_wrapping(member, first)}. Wrap the whole ensemble once."
                )
            given = _merged_options(given, member.shared_options)
        methods = tuple(level.method for member in members for level in member.levels.values() if level.method)
        return cls(nn.ModuleList(member.model for member in members), first.levels, given, True, methods)

    @property
    def _post_hoc_setting(self) -> dict[str, Any]:
        """The post-hoc wrapper's name and options, in a form that can be compared. It is empty if there is none."""
        if (level := self.levels.get(POST_HOC)) is None:
            return {}
        return {"wrapper": level.name} | {name: _comparable(name, value) for name, value in level.options.items()}

    def within(self, level: Level, given: dict[str, Any]) -> "Nest":
        """Return the nest with one more wrapper around it, or refuse a combination that has no meaning."""
        if (other := self.levels.get(level.slot)) is not None:
            reason = "Each member takes one post-hoc method" if level.slot == POST_HOC else "A level cannot come twice"
            raise OptionError(f"{level.name} cannot be nested with {other.name}. {reason}: keep one of them.")
        levels = self.levels | {level.slot: level}
        if RESAMPLING in levels and self.is_list:
            raise OptionError(
                'method="retrain" trains its own members, but a list holds trained ones. Wrap EnsembleWrapper(model), '
                'or use method="head" or "influence".'
            )
        if RESAMPLING in levels and POST_HOC in levels and levels[POST_HOC].resamples:
            raise OptionError(
                f"{levels[POST_HOC].name} cannot be nested with a retrained bootstrap, which has resampled the data "
                "already. Use LaplaceWrapper or DropoutWrapper there."
            )
        nest = Nest(self.model, levels, _merged_options(self.shared_options, given), self.is_list, self.member_methods)
        for name in ("epochs", "lr"):
            if name in nest.shared_options and "train_fn" in nest.shared_options:
                raise OptionError(
                    f"{name} is for the built-in trainer, which train_fn replaces. Set it inside train_fn."
                )
        for other in levels.values():
            if not isinstance(other.stage, Novelty):
                nest.require_targets(other.name)
        return nest

    def require_targets(self, caller: str) -> None:
        """Raise if the options name a task that has no targets, which `caller` needs."""
        if self.loss_spec.likelihood is not None:
            self.loss_spec.likelihood.require_targets(caller)

    @cached_property
    def loss_spec(self) -> LossSpec:
        """What the options say of the task and the loss."""
        return spec_from_options(self.shared_options)

    @cached_property
    def name(self) -> str:
        """The wrappers' names in a fixed order. Results with the same name have `epistemic` on one scale."""
        names = []
        for level in self.levels.values():
            layers = level.options.get("layers", "last")
            scope = "all" if layers == "all" else "some"
            names.append(level.name if layers == "last" else f"{level.name} on {scope} layers")
        return " with ".join(sorted(names))

    @property
    def trained_levels(self) -> dict[str, int]:
        """The number of members along each source that `fit` trains."""
        if self.is_list:
            return {}
        counts = {slot: self.levels[slot].options["n_members"] for slot in (RESAMPLING, SEEDS) if slot in self.levels}
        return {"bootstrap": counts[RESAMPLING]} if list(counts) == [RESAMPLING] else counts

    @property
    def n_sources(self) -> int:
        """How many sources `epistemic` has, which is the number of leading axes in `sample`."""
        return max(1, sum(level.stage is None for level in self.levels.values()))

    def same_method(self, other: "Nest") -> bool:
        """Whether two nests, one inside the other, differ only in their stages and in how batches are read."""

        def method_of(nest: Nest) -> tuple[list[str], set[str]]:
            slots = [slot for slot, level in nest.levels.items() if level.stage is None]
            return slots, nest.shared_options.keys() - {"batch_fn"}

        return method_of(self) == method_of(other)

    def pipeline(self, inner_fits: InnerFits, copies: CopyCache, *, exports_vmap: bool = True) -> Pipeline:
        """Build the method and the stages. `copies` is the cache of the models' functional copies."""
        running = {"loss_spec": self.loss_spec, "copies": copies, "exports_vmap": exports_vmap}
        method = self._method(DEFAULTS | self.shared_options | running, inner_fits)
        stages = (level.stage for level in self.levels.values() if level.stage is not None)
        return Pipeline(method, (NoiseCorrection(), *stages))

    def _method(self, shared: dict[str, Any], inner_fits: InnerFits) -> Method:
        members: ListedEnsemble | TrainedEnsemble | None = ListedEnsemble(self.model, shared) if self.is_list else None
        if self.trained_levels:
            weights = self.levels[RESAMPLING].options["weights"] if RESAMPLING in self.levels else None
            members = TrainedEnsemble(self.model, shared | {"weights": weights}, self.trained_levels)
        post_hoc = self.levels.get(POST_HOC)
        if post_hoc is None or post_hoc.method is None:
            return members or Bare(self.model, shared)
        if members is None:
            return post_hoc.method(self.model, shared | post_hoc.options)
        return Nested(members, self.member_methods or [post_hoc.method], shared | post_hoc.options, inner_fits)

    def options_of(self, level: Level) -> dict[str, Any]:
        """Return the options of one level's wrapper, with those that it inherits and that its loss implies."""
        implied = {"from_logits": self.loss_spec.from_logits, "ignore_index": self.loss_spec.ignore_index}
        shared, trains = DEFAULTS | self.shared_options | implied, level.slot in (RESAMPLING, SEEDS)
        return level.options | {name: value for name, value in shared.items() if trains or name not in TRAINING}

    def options_of_fit(self, wrapper: str, level: Level) -> dict[str, Any]:
        """Return the options that a fit depends on: those of its wrapper, whose level this is, and of every level."""
        options = {"wrapper": wrapper} | self._binding_options(level)
        if len(self.levels) > 1:
            options["levels"] = sorted(other.name for other in self.levels.values())
            for slot, other in self.levels.items():
                options |= {
                    f"{name} (of the {slot} level)": value for name, value in self._binding_options(other).items()
                }
        return options

    def _binding_options(self, level: Level) -> dict[str, Any]:
        """Return the options that one level's fit depends on. Saved fits hold their names, so none may change."""
        options, free = self.options_of(level) | {"variance": self.loss_spec.variance}, (*_FREE, *level.free_options)
        return {name: _comparable(name, value) for name, value in options.items() if name not in free}


def _describe_wrapping(nest: Nest, other: Nest) -> str:
    """Say how one member's wrapping differs from another's, for a message."""
    setting, other_setting = nest._post_hoc_setting, other._post_hoc_setting
    if not setting:
        return "is bare"
    if setting["wrapper"] != other_setting.get("wrapper"):
        return f"is in {setting['wrapper']}"
    return next(f"has {name}={value!r}" for name, value in setting.items() if other_setting[name] != value)


_FREE = ("output_fn", "batch_fn", "train_fn", "checkpoint_dir", "max_memory_gib")
"""Options that a fit does not depend on, or that cannot be compared."""
_AUTOMATIC = ("curvature", "epochs", "lr")
"""Options that `fit` chooses if they are `None`, and so accept what a saved fit was made with."""
_ADDED = {
    "fisher": "sampled",
    "levels": None,
    "layers": "last",
    "backend": "native",
    "loss": None,
    "variance": None,
    "ignore_index": None,
}
"""What the release that saved a fit without one of these options did."""


def require_saved_options(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuse a saved fit that was made under other options than the wrapper's `current` ones."""
    absent = {name: value for name, value in _ADDED.items() if name in current or name == "levels"}
    for name, value in (absent | saved).items():
        automatic = name.partition(" (")[0] in _AUTOMATIC and name in current and current[name] is None
        if current.get(name) != value and not automatic:
            raise OptionError(
                f"The saved fit was made with {name}={value!r}, but this wrapper has {name}={current.get(name)!r}. "
                "Build the wrapper as it was when it was saved."
            )


def require_same_on_ranks(ranks: Ranks, options: dict[str, Any], model: nn.Module) -> None:
    """Refuse a distributed `fit` whose ranks have different options or weights."""
    if ranks.size == 1:
        return
    (first, weights), *others = ranks.gather("the start", (options, model_identity(model)))
    for rank, (rank_options, rank_weights) in enumerate(others, 1):
        if name := first_difference(first, rank_options):
            raise RankError(
                f"Rank 0 has {name}={first.get(name)!r}, and rank {rank} has {rank_options.get(name)!r}. Pass one."
            )
        if cause := model_difference(weights, rank_weights):
            raise RankError(
                f"Rank {rank} has another model than rank 0: {cause}. Load one state_dict on every rank. After "
                "DistributedDataParallel training, BatchNorm's statistics differ until you broadcast them."
            )
