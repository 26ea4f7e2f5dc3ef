"""What a nest of wrappers stands for: its levels, in the order in which they are drawn, and the method for them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from .._errors import OptionError
from .._methods.listed import Listed
from .._methods.method import Method
from .._methods.nested import Lent, Nested
from .._methods.trained import Trained
from .options import DEFAULTS, TRAINING, merged, require_consistent

RESAMPLING, SEEDS, POST_HOC = "resampling", "seeds", "post hoc"


@dataclass(frozen=True)
class Level:
    """What one wrapper adds."""

    stage: str
    name: str
    """As a user would write it."""
    options: dict[str, Any]
    """Its own, without those that a nest shares."""
    method: type[Method] | None = None
    """For a post-hoc level."""


@dataclass(frozen=True)
class Nest:
    model: nn.Module
    """The user's, or a list of their members."""
    levels: dict[str, Level] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    """The shared options that any of its wrappers set."""
    listed: bool = False

    @classmethod
    def of_members(cls, members: list["Nest"]) -> "Nest":
        first, given = members[0], members[0].given
        for number, member in enumerate(members):
            if trains := [level.name for level in member.levels.values() if level.stage != POST_HOC]:
                raise OptionError(
                    f"Member {number} holds {trains[0]}, but a list's members are trained already, and stand for the "
                    "seeds. List the models themselves, or wrap one model in each wrapper in turn."
                )
            if member.levels != first.levels:
                raise OptionError(
                    f"The members must be wrapped alike, but member 0 {_wrapping(first, member)} and member {number} "
                    f"{_wrapping(member, first)}. Wrap the whole ensemble once."
                )
            given = merged(given, member.given)
        return cls(nn.ModuleList(member.model for member in members), first.levels, given, listed=True)

    def within(self, level: Level, given: dict[str, Any]) -> "Nest":
        if (other := self.levels.get(level.stage)) is not None:
            reason = "Each member takes one post-hoc method" if level.stage == POST_HOC else "A level cannot come twice"
            raise OptionError(f"{level.name} cannot be nested with {other.name}. {reason}: keep one of them.")
        levels = self.levels | {level.stage: level}
        if RESAMPLING in levels and self.listed:
            raise OptionError(
                'method="retrain" trains its own members, but a list holds trained ones. Wrap EnsembleWrapper(model), '
                'or use method="head" or "influence".'
            )
        if RESAMPLING in levels and POST_HOC in levels and "weights" in levels[POST_HOC].options:
            raise OptionError(
                f"{levels[POST_HOC].name} cannot be nested with a retrained bootstrap, which has resampled the data "
                "already. Use LaplaceWrapper or DropoutWrapper there."
            )
        nest = Nest(self.model, levels, merged(self.given, given), self.listed)
        require_consistent(nest.given)
        return nest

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
        counts = {
            stage: self.levels[stage].options["n_members"] for stage in (RESAMPLING, SEEDS) if stage in self.levels
        }
        return {} if self.listed else {"bootstrap": counts[RESAMPLING]} if list(counts) == [RESAMPLING] else counts

    def method(self, lent: Lent) -> Method:
        shared, post_hoc = DEFAULTS | self.given, self.levels.get(POST_HOC)
        members: Listed | Trained | None = Listed(self.model, shared) if self.listed else None
        if self.trained_levels:
            weights = self.levels[RESAMPLING].options["weights"] if RESAMPLING in self.levels else None
            members = Trained(self.model, shared | {"weights": weights}, self.trained_levels)
        if post_hoc is None or post_hoc.method is None:
            assert members is not None
            return members
        options = shared | post_hoc.options
        return (
            post_hoc.method(self.model, options) if members is None else Nested(members, post_hoc.method, options, lent)
        )

    def options_of(self, level: Level) -> dict[str, Any]:
        """All that this level's wrapper takes, with what it inherits."""
        shared = DEFAULTS | self.given
        return level.options | {
            name: v for name, v in shared.items() if name not in TRAINING or level.stage != POST_HOC
        }


def _wrapping(nest: Nest, other: Nest) -> str:
    level, theirs = nest.levels.get(POST_HOC), other.levels.get(POST_HOC)
    if level is None:
        return "is bare"
    if theirs is None or theirs.name != level.name:
        return f"is in {level.name}"
    return next(f"has {name}={value!r}" for name, value in level.options.items() if theirs.options[name] != value)
