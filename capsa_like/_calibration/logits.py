"""Each draw of the logits becomes gain · draw + shift + evidence · coefficients, at the least held-out NLL.

The NLL is that of the mean over draws, so a wide posterior is allowed for. Weak priors keep the numbers finite on rows
without an error.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .._features.sample import Table, folds, some

_LABEL_SPREAD = 0.5  # the prior deviation of one label's log gain and shift from those that all share
_COEFFICIENT_SPREAD = 2.0  # that of a coefficient, for evidence of unit spread
_LEAST_GAIN = 0.5  # of the temperature's, where members' logits have to make room for evidence


@dataclass(frozen=True)
class Temperature:
    """Its parameters are a log gain. Binary labels have a shift too, and each a change of its own to both."""

    classes: bool
    n_outputs: int

    @property
    def size(self) -> int:
        return 1 if self.classes else 2 + 2 * self.n_outputs * (self.n_outputs > 1)

    def tensors(self, parameters: Tensor) -> Table:
        if self.classes:
            return {"gain": parameters.exp(), "shift": parameters.new_zeros(1)}
        both = parameters[:2, None] + (_LABEL_SPREAD * parameters[2:].view(2, -1) if self.size > 2 else 0)
        return {"gain": both[0].exp(), "shift": both[1]}


@dataclass(frozen=True)
class Neighbours:
    """Draws keep the temperature's gain, so that the evidence moves their centre and leaves their spread alone.

    The model's own logits, as the first term, give way to it. Members have no such centre, so there the gain does.
    """

    classes: bool
    temperature: Table
    spreads: Tensor
    """Of each term of the evidence."""
    members: bool

    @property
    def size(self) -> int:
        return 3 if self.classes else 4

    def tensors(self, parameters: Tensor) -> Table:
        gain, shift = self.temperature["gain"], self.temperature["shift"]
        coefficients = _COEFFICIENT_SPREAD * parameters[:3] / self.spreads
        if self.members:
            gain = gain * (_LEAST_GAIN + (1 - _LEAST_GAIN) * parameters[0].exp())
            coefficients = F.pad(coefficients[1:], (1, 0))
        return {"gain": gain, "shift": shift + parameters[3:].sum(), "coefficients": coefficients}


def losses(rows: Table, tensors: Table, classes: bool) -> Tensor:
    """The NLL at each position."""
    shift = tensors["shift"] + (rows["evidence"] @ tensors["coefficients"] if "coefficients" in tensors else 0)
    logits, targets = torch.addcmul(shift[..., None, :], tensors["gain"], rows["draws"]), rows["targets"]

    def averaged(log_p: Tensor) -> Tensor:
        return log_p.logsumexp(1) - math.log(log_p.shape[1])

    if not classes:
        each = targets.nan_to_num() * averaged(F.logsigmoid(logits))
        return -(each + (1 - targets).nan_to_num() * averaged(F.logsigmoid(-logits))).sum(1)
    log_p = (logits + rows["log_counts"][:, None]).log_softmax(2)
    if "labels" in rows:  # which spares the other classes their average
        return -averaged(log_p.gather(2, rows["labels"][:, None, None].expand(-1, log_p.shape[1], 1)))[
            :, 0
        ] * targets.sum(1)
    return -(targets * (averaged(log_p) - rows["log_counts"])).sum(1)


def cross_validated(form: Temperature | Neighbours, rows: Table) -> tuple[Table, Tensor]:
    """Its best tensors, and the NLL of each position under those that the other folds give."""
    best = _minimum(form, rows, rows["draws"].new_zeros(form.size), 1e-9)
    each = rows["draws"].new_empty(len(rows["draws"]))
    for fold in folds(rows["ids"]):
        own = _minimum(form, some(rows, ~fold), best, 1e-5)
        each[fold] = losses(some(rows, fold), form.tensors(own), form.classes)
    return form.tensors(best), each


def _minimum(form: Temperature | Neighbours, rows: Table, start: Tensor, tolerance: float) -> Tensor:
    parameters, count = start.clone().requires_grad_(), len(rows["draws"])
    optimiser = torch.optim.LBFGS([parameters], max_iter=60, tolerance_change=tolerance, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        own = form.tensors(parameters.clamp(-20, 20))
        value = (losses(rows, own, form.classes).sum() + parameters.square().sum() / 2) / count
        value.backward()
        return value.detach()

    optimiser.step(objective)
    return parameters.detach()
