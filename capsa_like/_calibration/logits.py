"""Each draw of the logits becomes gain · draw + shift + evidence · coefficients, at the least held-out NLL.

The NLL is that of the mean over draws, so a wide posterior is allowed for. Each form of calibration maps parameters,
under a weak prior, to those tensors. The prior keeps the numbers finite on rows without an error.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._features.sample import Table, some

_LABEL_SPREAD = 0.5  # the prior deviation of one label's log gain and shift from those that all share
_COEFFICIENT_SPREAD = 2.0  # that of a coefficient, for evidence of unit spread
_SHIFT_SPREAD = 0.3  # that of the coefficient of a known label shift
_LEAST_GAIN = 0.5  # of the temperature's, where members' logits have to make room for evidence
_WRONG_LOGIT, _WRONG_SPREAD = -4.0, 1.5  # the prior on the log odds that a label is wrong
_LARGEST_PARAMETER = 40.0
_LOG_GAINS = (0, -2, 2, -4, 4, -7, 7, -10, 10, -13, 13, -16, 16, -20, 20, -24, -28)  # from which a search starts


class Form(Protocol):
    """A family of calibrations. Parameters of 0 are the prior's mode."""

    @property
    def classes(self) -> bool:
        """Whether the outputs are classes, as against binary labels."""

    @property
    def size(self) -> int:
        """The number of parameters. The first is a log gain, or takes its place."""

    def tensors(self, parameters: Tensor) -> Table: ...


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
class ClassMix:
    """A log gain, a coefficient for the log of each class's share of the rows, and a bias for each class besides.

    Under label shift the biases are those logs, which the counts tell far better than the errors do.
    """

    n_classes: int
    spread: float
    """The prior deviation of the biases."""
    shifted: bool
    """Whether label shift is known from the counts, so that the coefficient should be near 1."""
    classes = True

    @property
    def size(self) -> int:
        return 2 + self.n_classes

    def tensors(self, parameters: Tensor) -> Table:
        coefficient = 1 + _SHIFT_SPREAD * parameters[1:2] if self.shifted else parameters[1:2]
        return {"gain": parameters[:1].exp(), "coefficients": coefficient, "shift": self.spread * parameters[2:]}


@dataclass(frozen=True)
class WrongLabels:
    """A log gain, and the share of labels that were replaced at random. Binary labels have one for each value."""

    classes: bool
    free_gain: bool
    size = 3

    def tensors(self, parameters: Tensor) -> Table:
        gain = parameters[:1].exp() if self.free_gain else parameters.new_ones(1)
        wrong = F.logsigmoid(_WRONG_LOGIT + _WRONG_SPREAD * parameters[1:]) - (0 if self.classes else math.log(2))
        return {"gain": gain, "shift": parameters.new_zeros(1), "log wrong": wrong}


@dataclass(frozen=True)
class Neighbours:
    """Draws keep the temperature's gain, so that the evidence moves their centre and leaves their spread alone.

    The model's own logits, as the first term, give way to it. Members have no such centre, so there the gain does.
    Classes' biases get a weight too, since the evidence may correct what they did. A lone logit gets a shift.
    """

    classes: bool
    gain: Tensor
    spreads: Tensor
    """Of each term of the evidence."""
    members: bool
    cross_fitted: bool
    """Leaving a row out moves its class away from it, so being close must then never count against a class."""
    size = 4

    def tensors(self, parameters: Tensor) -> Table:
        weights = torch.cat([parameters[:1], parameters[1:3].clamp(min=0 if self.cross_fitted else -math.inf)])
        gain, coefficients = self.gain, _COEFFICIENT_SPREAD * weights / self.spreads
        if self.members:
            gain = gain * (_LEAST_GAIN + (1 - _LEAST_GAIN) * parameters[0].exp())
            coefficients = F.pad(coefficients[1:], (1, 0))
        shift, weight = (
            (0 * parameters[3:], 1 + parameters[3]) if self.classes else (parameters[3:], 1 + 0 * parameters[3])
        )
        return {"gain": gain, "shift": shift, "coefficients": coefficients, "base weight": weight}


def calibrated(rows: Table, tensors: Table, classes: bool) -> Tensor:
    """The draws of the logits, (n, S, K). A class's has the log of the number of classes that it stands for added."""
    shift = tensors["shift"][rows["columns"]] if len(tensors["shift"]) > 1 else tensors["shift"]
    shift = shift + rows.get("shift", 0) + (rows["log_counts"] if classes else 0)
    if "coefficients" in tensors:
        shift = shift + rows["evidence"] @ tensors["coefficients"]
    if "base weight" in tensors:
        shift = shift + tensors["base weight"] * rows["base shift"]
    return torch.addcmul(shift[..., None, :], tensors["gain"], rows["draws"])


def log_mean(log_p: Tensor) -> Tensor:
    """The log of the mean probability over the draws on axis 1."""
    return log_p.logsumexp(1) - math.log(log_p.shape[1])


def losses(rows: Table, tensors: Table, classes: bool) -> Tensor:
    """The NLL at each position."""
    return label_losses(rows, tensors, classes).sum(1)


def label_losses(rows: Table, tensors: Table, classes: bool) -> Tensor:
    """The NLL of each binary label, (n, K), or of each position's class, (n, 1)."""
    logits, targets, wrong = calibrated(rows, tensors, classes), rows["targets"], tensors.get("log wrong")
    if not classes:
        positive, negative = (log_mean(F.logsigmoid(sign * logits)) for sign in (1, -1))
        if wrong is not None:
            kept = (-wrong.exp().sum()).log1p()
            positive, negative = (positive + kept).logaddexp(wrong[0]), (negative + kept).logaddexp(wrong[1])
        return -(targets.nan_to_num() * positive + (1 - targets).nan_to_num() * negative)
    log_p = logits.log_softmax(2)
    if "labels" in rows and wrong is None:  # which spares the other classes their average
        of_label = log_p.gather(2, rows["labels"][:, None, None].expand(-1, log_p.shape[1], 1))
        return -log_mean(of_label) * targets.sum(1, keepdim=True)
    log_p = log_mean(log_p) - rows["log_counts"]
    if wrong is not None:
        uniform = -rows["log_counts"].logsumexp(1, keepdim=True)
        log_p = (log_p + (-wrong[0].exp()).log1p()).logaddexp(wrong[0] + uniform)
    return -(targets * log_p).sum(1, keepdim=True)


def best_log_gain(rows: Table, classes: bool) -> float:
    """A rough one, from which the search for a temperature converges on logits of any size."""
    rows, zero = rows | {"draws": rows["draws"][:, :1]}, rows["draws"].new_zeros(1)

    def objective(log_gain: float) -> float:
        nll = losses(rows, {"gain": (zero + log_gain).exp(), "shift": zero}, classes).sum()
        return float(nll + _negative_log_prior(zero + log_gain))

    return min(_LOG_GAINS, key=objective)


def cross_validated(form: Form, rows: Table, folds: list[Tensor], log_gain: float = 0) -> tuple[Table, list[Table]]:
    """The form's best tensors for all rows, and for the rows outside each fold."""
    best = minimum(form, rows, log_gain)
    return form.tensors(best), [form.tensors(_descend(form, some(rows, ~fold), best, 1e-5)) for fold in folds]


def minimum(form: Form, rows: Table, log_gain: float) -> Tensor:
    """The parameters with the highest posterior, searched from this first one."""
    return _descend(form, rows, F.pad(rows["draws"].new_full((1,), log_gain), (0, form.size - 1)), 1e-9)


def _descend(form: Form, rows: Table, start: Tensor, tolerance: float) -> Tensor:
    parameters, count = start.clone().requires_grad_(), max(1, len(rows["draws"]))
    optimiser = torch.optim.LBFGS([parameters], max_iter=60, tolerance_change=tolerance, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        tensors = form.tensors(parameters.clamp(-_LARGEST_PARAMETER, _LARGEST_PARAMETER))
        value = (losses(rows, tensors, form.classes).sum() + _negative_log_prior(parameters)) / count
        value.backward()
        return value.detach()

    optimiser.step(objective)
    return parameters.detach()


def _negative_log_prior(parameters: Tensor) -> Tensor:
    """Standard normal, but for the log gain, whose Student's t lets logits be of any size."""
    return 2 * (parameters[0].square() / 3).log1p() + parameters[1:].square().sum() / 2
