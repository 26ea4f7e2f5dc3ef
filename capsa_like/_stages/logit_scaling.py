"""Each draw of the logits becomes gain · draw + shift + evidence · coefficients, at the least held-out NLL.

The NLL is that of the mean over draws, so a wide posterior is allowed for. Each form of calibration maps parameters,
under a weak prior, to those tensors. The prior keeps the numbers finite on rows without an error.

A method's draws for some held-out positions, cut down to what a calibration needs.

Which calibration is kept: the simplest, unless cross-validation clearly prefers another.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method
from .._core.predictive import Chunk, Draws, results
from .._core.stage import Observed
from .._kernel.covariance import matched_normal
from .._kernel.decomposition import Family
from .._model.inputs import padded
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import generator
from .features import Table, design_effect, some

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


DRAWS = 32
COLUMNS = 32
_LOWEST = -1e30  # stands for −∞
_MASKED = 1e3  # a logit that is this many usual margins below the highest is that of a masked class
_SURPRISING = 2.0  # the expected number of rows of a class, past which its absence is not put down to chance


def drawn(method: Method | None, fit: Fit, observed: Observed, positions: Tensor) -> Table:
    """At these positions of the batch: "draws" (n, S, K), and the "columns", "log_counts" and "targets" (n, K).

    Without a method, the one draw is the model's own output.
    """
    outputs, targets = observed.tapped.outputs, observed.targets
    classes = fit.task.family is Family.CATEGORICAL
    parts = [positions[part] for part in chunks(len(positions), cost=outputs.shape[1], budget=budgets.LARGE_CHUNK)]
    columns, counts = map(
        torch.cat, zip(*(_columns(outputs[own], targets[own], classes) for own in parts), strict=True)
    )
    if method is None:
        draws = outputs[positions[:, None], columns][:, None]
    else:
        draws = _draws(method, fit, observed, positions, columns)
    draws = (draws - draws.amax(2, keepdim=True) if classes else draws).clamp(_LOWEST, -_LOWEST)
    targets = targets[positions[:, None], columns]
    table = {"draws": draws, "columns": columns, "log_counts": counts.log(), "targets": targets}
    if fit.task.likelihood.classes_vary:
        return {name: padded(own, [COLUMNS], _LOWEST * (name == "draws")) for name, own in table.items()}
    return table


def ready_to_fit(table: Table, classes: bool) -> Table:
    """What `drawn` gave, in float64, with the "labels" (n,) among the columns if each position has one class.

    No scale would save a label whose class is masked, so it is left out.
    """
    draws, log_counts, targets = (table[name].double() for name in ("draws", "log_counts", "targets"))
    margins = -draws[:, 0].topk(2).values[:, 1] if classes else draws[:, 0].abs().flatten()
    margins = margins[(margins > 0) & (margins < -_LOWEST / 2)].sort().values
    limit = _MASKED * max(1.0, float(margins[len(margins) // 4]) if len(margins) else 1.0)
    rows = {"draws": draws.clamp(-limit, limit), "log_counts": log_counts, "columns": table["columns"]}
    if not classes:
        return rows | {"targets": targets}
    rows["targets"] = targets = targets.masked_fill(draws.amax(1) <= -limit, 0)
    return rows | {"labels": targets.argmax(1)} if ((targets > 0).sum(1) <= 1).all() else rows


def without_lacking(rows: Table, classes: bool) -> Table:
    """The rows without the classes, or the binary labels, that lack a value which chance would have given them.

    Rows that were split by class, or filtered, say nothing about those.
    """
    targets, logits = rows["targets"], rows["draws"][:, 0]
    if not classes:
        known, p = ~targets.isnan(), logits.sigmoid()
        absent = torch.stack([targets, 1 - targets]).nansum(1) == 0
        expected = (torch.stack([p, 1 - p]) * known).sum(1)
        lacking = (absent & ((expected > _SURPRISING) | absent.all(1, keepdim=True))).any(0)
        return rows | {"targets": targets.masked_fill(lacking, torch.nan)}
    absent = by_class(targets, rows) == 0
    expected = by_class((logits + rows["log_counts"]).softmax(1), rows)
    lacking = absent & ((expected > _SURPRISING) | ((~absent).sum() < 2))
    exact = rows["log_counts"] == 0  # the other columns each stand for many classes
    return rows | {"shift": torch.zeros_like(targets).masked_fill(lacking[rows["columns"]] & exact, _LOWEST)}


def by_class(values: Tensor, rows: Table) -> Tensor:
    """The sum of `values` (n, K) for each class up to the last that the rows' columns name."""
    columns = rows["columns"].flatten()
    return values.new_zeros(int(columns.max()) + 1).index_add_(0, columns, values.flatten())


def _columns(logits: Tensor, targets: Tensor, classes: bool) -> tuple[Tensor, Tensor]:
    """Which outputs are kept, and how many each stands for.

    Of many classes, the label and the likeliest stand for themselves. The rest go by rank into bins of growing
    size, each of which has its middle class stand for it.
    """
    size = logits.shape[1]
    if size <= COLUMNS or not classes:
        return torch.arange(size, device=logits.device).expand_as(logits), torch.ones_like(logits)
    half = COLUMNS // 2
    growth = [round((size - COLUMNS + 1) ** (step / half)) - 1 for step in range(half + 1)]
    edges = torch.tensor(
        [*range(half), *(half + step + more for step, more in enumerate(growth))], device=logits.device
    )
    order = logits.double().clamp(-1e12, 1e12).add(targets, alpha=1e13).argsort(dim=1, descending=True, stable=True)
    return order[:, (edges[:-1] + edges[1:] - 1) // 2], edges.diff().to(logits).expand(len(logits), -1)


def _draws(method: Method, fit: Fit, observed: Observed, positions: Tensor, columns: Tensor) -> Tensor:
    """Chunks come in any order and may repeat positions, so each draw is noted with the one that it belongs to."""
    values, owners, normals = [], [], dict[int, Tensor]()

    def note(chunk: Chunk, start: int) -> Chunk:
        (inside,) = ((positions >= start) & (positions < start + chunk.outputs.shape[-2])).nonzero(as_tuple=True)
        cost = DRAWS * chunk.outputs.shape[-1]
        for which in (inside[part] for part in chunks(len(inside), cost=cost, budget=budgets.LARGE_CHUNK)):
            at = positions[which] - start
            if isinstance(chunk, Draws):
                draws = chunk.outputs.flatten(0, -3)[:, at]
            else:
                if (width := chunk.covariance.width) not in normals:
                    normals[width] = matched_normal(DRAWS, width, generator(method.seed, "link")).to(chunk.outputs)
                draws = chunk.covariance.at(at).draw(chunk.outputs[at], normals[width])
            values.append(draws.gather(2, columns[which].expand(len(draws), -1, -1)).flatten(0, 1))
            owners.append(which.repeat(len(draws)))
        return chunk

    deque(results(method.predictive(observed.batch.inputs, fit), fit.task, None, note), 0)
    draws = torch.cat(values)[torch.cat(owners).argsort(stable=True)].unflatten(0, (len(positions), -1))
    return draws[:, :: math.ceil(draws.shape[1] / DRAWS)]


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
