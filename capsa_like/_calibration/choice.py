"""Which calibration is kept."""

from typing import NamedTuple

from torch import Tensor

from .._features.sample import Table
from .._methods.fit import Fit
from .._methods.stage import Learner

NAME = "calibration"
COUNT = "count"  # the key of the number of held-out positions


class Candidate(NamedTuple):
    tensors: Table
    losses: Tensor
    """The cross-validated NLL at each held-out position."""
    margin: float = 0.0
    """By how many standard errors it has to win."""
    optimism: float = 1.0
    """As `Stage.optimism`."""


class Calibrator(Learner):
    def __init__(self, wanted: str):
        self.wanted = wanted

    def candidates(self) -> dict[str, Candidate]:
        """From the simplest on."""
        raise NotImplementedError

    def learnt(self, fit: Fit) -> Fit:
        found, best = self.candidates(), "none"
        for name, own in found.items():
            gains = found[best].losses - own.losses
            best = name if gains.mean() > own.margin * gains.std() / len(gains) ** 0.5 else best
        chosen = best if self.wanted == "auto" else self.wanted
        nll = {name: float(own.losses.mean()) for name, own in found.items()}
        metadata = {"method": chosen, "nll": nll, COUNT: len(found[best].losses), "optimism": found[chosen].optimism}
        return fit.with_stage(NAME, found[chosen].tensors, metadata)
