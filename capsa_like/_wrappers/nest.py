"""What a nest of wrappers stands for: one method, and the stages around it.

Members come first, by resampling and then by seed. Each may have one post-hoc method. Stages go around the whole.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from .._ensemble.listed import Listed
from .._ensemble.nested import InnerFits, MakeMethod, Nested
from .._ensemble.trained import Trained
from .._errors import OptionError
from .._likelihoods.criteria import Meaning
from .._likelihoods.declared import declared
from .._methods.method import Method
from .._methods.pipeline import Pipeline
from .._methods.plain import Bare
from .._methods.stage import Stage
from .._noise.correction import NoiseCorrection
from .options import DEFAULTS, TRAINING, comparable, merged, require_consistent

RESAMPLING, SEEDS, POST_HOC = "resampling", "seeds", "post hoc"


@dataclass(frozen=True)
class Level:
    """What one wrapper adds."""

    slot: str
    """No two levels of a nest share one. A stage has a slot of its own."""
    name: str
    """As a user would write it."""
    options: dict[str, Any]
    """Its own, without those that a nest shares."""
    method: MakeMethod | None = None
    """For a post-hoc level."""
    stage: Stage | None = None
    free: tuple[str, ...] = ()
    """The options that its fit does not depend on."""
    resamples: bool = False

    @property
    def setting(self) -> dict[str, Any]:
        return {"wrapper": self.name} | {name: comparable(name, value) for name, value in self.options.items()}


@dataclass(frozen=True)
class Nest:
    model: nn.Module
    """The user's, or a list of their members."""
    levels: dict[str, Level] = field(default_factory=dict)
    """By slot, from the inside out."""
    given: dict[str, Any] = field(default_factory=dict)
    """The shared options that any of its wrappers set."""
    listed: bool = False
    own_methods: tuple[MakeMethod, ...] = ()
    """Of a list whose members each came in a post-hoc wrapper."""

    @classmethod
    def of_members(cls, members: list["Nest"]) -> "Nest":
        first, given = members[0], members[0].given
        for number, member in enumerate(members):
            if others := [level.name for level in member.levels.values() if level.slot != POST_HOC]:
                raise OptionError(
                    f"Member {number} holds {others[0]}, but a list's members are trained already, and stand for the "
                    "seeds. List the models themselves, or wrap one model in each wrapper in turn."
                )
            if [own.setting for own in member.levels.values()] != [own.setting for own in first.levels.values()]:
                raise OptionError(
                    f"The members must be wrapped alike, but member 0 {_wrapping(first, member)} and member {number} "
                    f"{_wrapping(member, first)}. Wrap the whole ensemble once."
                )
            given = merged(given, member.given)
        methods = tuple(level.method for member in members for level in member.levels.values() if level.method)
        return cls(nn.ModuleList(member.model for member in members), first.levels, given, True, methods)

    def within(self, level: Level, given: dict[str, Any]) -> "Nest":
        if (other := self.levels.get(level.slot)) is not None:
            reason = "Each member takes one post-hoc method" if level.slot == POST_HOC else "A level cannot come twice"
            raise OptionError(f"{level.name} cannot be nested with {other.name}. {reason}: keep one of them.")
        levels = self.levels | {level.slot: level}
        if RESAMPLING in levels and self.listed:
            raise OptionError(
                'method="retrain" trains its own members, but a list holds trained ones. Wrap EnsembleWrapper(model), '
                'or use method="head" or "influence".'
            )
        if RESAMPLING in levels and POST_HOC in levels and levels[POST_HOC].resamples:
            raise OptionError(
                f"{levels[POST_HOC].name} cannot be nested with a retrained bootstrap, which has resampled the data "
                "already. Use LaplaceWrapper or DropoutWrapper there."
            )
        nest = Nest(self.model, levels, merged(self.given, given), self.listed, self.own_methods)
        require_consistent(nest.given)
        return nest

    @cached_property
    def declared(self) -> Meaning:
        return declared(self.given)

    @cached_property
    def name(self) -> str:
        """What sets the scale of a result's `epistemic`, whatever the order of nesting."""

        def name(level: Level) -> str:
            layers = level.options.get("layers", "last")
            return level.name + ("" if layers == "last" else " on all layers" if layers == "all" else " on some layers")

        return " with ".join(sorted(map(name, self.levels.values())))

    @property
    def trained_levels(self) -> dict[str, int]:
        """The number of members along each source that `fit` trains."""
        counts = {slot: self.levels[slot].options["n_members"] for slot in (RESAMPLING, SEEDS) if slot in self.levels}
        return {} if self.listed else {"bootstrap": counts[RESAMPLING]} if list(counts) == [RESAMPLING] else counts

    @property
    def n_sources(self) -> int:
        """Of `epistemic`."""
        return max(1, sum(level.stage is None for level in self.levels.values()))

    def same_method(self, other: "Nest") -> bool:
        """Of two nests, one inside the other: whether they differ only in stages, and in how batches are read."""
        own, theirs = (
            ([slot for slot, level in nest.levels.items() if level.stage is None], nest.given.keys() - {"batch_fn"})
            for nest in (self, other)
        )
        return own == theirs

    def pipeline(self, inner_fits: InnerFits) -> Pipeline:
        stages = (level.stage for level in self.levels.values() if level.stage is not None)
        return Pipeline(self._method(inner_fits), (NoiseCorrection(), *stages))

    def _method(self, inner_fits: InnerFits) -> Method:
        shared, post_hoc = DEFAULTS | self.given | {"declared": self.declared}, self.levels.get(POST_HOC)
        members: Listed | Trained | None = Listed(self.model, shared) if self.listed else None
        if self.trained_levels:
            weights = self.levels[RESAMPLING].options["weights"] if RESAMPLING in self.levels else None
            members = Trained(self.model, shared | {"weights": weights}, self.trained_levels)
        if post_hoc is None or post_hoc.method is None:
            return members or Bare(self.model, shared)
        make, options = post_hoc.method, shared | post_hoc.options
        return (
            make(self.model, options)
            if members is None
            else Nested(members, self.own_methods or [make], options, inner_fits)
        )

    def options_of(self, level: Level) -> dict[str, Any]:
        """All that this level's wrapper takes, with what it inherits and what its loss implies."""
        implied = {"from_logits": self.declared.from_logits, "ignore_index": self.declared.ignore_index}
        shared, trains = DEFAULTS | self.given | implied, level.slot in (RESAMPLING, SEEDS)
        return level.options | {name: value for name, value in shared.items() if trains or name not in TRAINING}


def _wrapping(nest: Nest, other: Nest) -> str:
    level, theirs = nest.levels.get(POST_HOC), other.levels.get(POST_HOC)
    if level is None:
        return "is bare"
    if theirs is None or theirs.name != level.name:
        return f"is in {level.name}"
    return next(f"has {name}={value!r}" for name, value in level.setting.items() if theirs.setting[name] != value)
