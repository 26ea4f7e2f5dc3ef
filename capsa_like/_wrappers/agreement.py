"""What two wrappers must have in common for one fit to serve both: after loading, or on another rank."""

from typing import Any

from torch import nn

from .._errors import OptionError, RankError
from .._model.identity import difference, identity
from .._ranks import Ranks
from .nest import Level, Nest

_FREE = ("output_fn", "batch_fn", "train_fn", "checkpoint_dir", "link", "max_memory_gib")
"""Options that a fit does not depend on, or that cannot be compared."""
_AUTOMATIC = ("curvature", "epochs", "lr")
"""Options that `fit` chooses if they are `None`, and so accept what a saved fit was made with."""


def options_of_fit(wrapper: str, level: Level, nest: Nest) -> dict[str, Any]:
    own = {"wrapper": wrapper} | _binding(nest.options_of(level))
    if len(nest.levels) == 1:
        return own
    inside = {
        f"{name} (of the {stage} level)": value
        for stage, other in nest.levels.items()
        for name, value in _binding(nest.options_of(other)).items()
    }
    return own | {"levels": sorted(other.name for other in nest.levels.values())} | inside


def _binding(options: dict[str, Any]) -> dict[str, Any]:
    free = (*_FREE, "n_samples") if "link" in options else _FREE  # only Laplace's noise ignores the number of draws
    return {name: value for name, value in options.items() if name not in free}


def require_of_saved(saved: dict[str, Any], own: dict[str, Any]) -> None:
    for name, value in ({"levels": None} | saved).items():
        automatic = name.partition(" (")[0] in _AUTOMATIC and name in own and own[name] is None
        if own.get(name) != value and not automatic:
            raise OptionError(
                f"The saved fit was made with {name}={value!r}, but this wrapper has {name}={own.get(name)!r}. "
                "Build the wrapper as it was when it was saved."
            )


def require_of_ranks(ranks: Ranks, options: dict[str, Any], model: nn.Module) -> None:
    if ranks.size == 1:
        return
    (first, weights), *others = ranks.gather("the start", (options, identity(model)))
    for rank, (own, theirs) in enumerate(others, 1):
        if name := next((name for name in first | own if first.get(name) != own.get(name)), None):
            raise RankError(f"Rank 0 has {name}={first.get(name)!r}, and rank {rank} has {own.get(name)!r}. Pass one.")
        if cause := difference(weights, theirs):
            raise RankError(
                f"Rank {rank} has another model than rank 0: {cause}. Load one state_dict on every rank. After "
                "DistributedDataParallel training, BatchNorm's statistics differ until you broadcast them."
            )
