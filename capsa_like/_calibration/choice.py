"""Which calibration is kept: the simplest, unless cross-validation clearly prefers another."""

from typing import NamedTuple

from torch import Tensor

from .._features.dependence import design_effect
from .._features.sample import Table
from .._methods.fit import Fit

NAME = "calibration"
COUNT = "count"  # the key of the number of positions that it was learnt from


class Candidate(NamedTuple):
    tensors: Table
    losses: Tensor
    """The cross-validated NLL at each position."""
    nats: float = 0.0
    """By how much it has to lower the NLL of all positions together, if they are independent."""
    standard_errors: float = 0.0
    """By how many it has to win, besides."""
    optimism: float = 1.0
    """As `Stage.optimism`."""


def best_of(candidates: dict[str, Candidate], ids: Tensor, classes: Tensor | None = None) -> str:
    """Each candidate, from the simplest on, has to beat the best before it. Dependent rows count for less."""
    best = "none"
    for name, candidate in candidates.items():
        gains = candidates[best].losses - candidate.losses
        effect = design_effect(gains, ids, classes)
        error = float(gains.std()) * (effect * len(gains)) ** 0.5
        if gains.sum() > candidate.nats * effect + candidate.standard_errors * error:
            best = name
    return best


def with_choice(fit: Fit, candidates: dict[str, Candidate], chosen: str, like: Tensor, *, held_out: bool) -> Fit:
    """The fit with the chosen candidate, in the type of `like`. From training rows, "none" leaves calibration out."""
    if chosen == "none" and not held_out:
        return fit
    tensors, losses, _, _, optimism = candidates[chosen]
    tensors = {name: tensor.to(like) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    nll = {name: float(candidate.losses.mean()) for name, candidate in candidates.items()}
    metadata = {"method": chosen, "nll": nll, COUNT: len(losses), "optimism": optimism, "held_out": held_out}
    return fit.with_stage(NAME, tensors, metadata)
