"""The maths of calibrating logits: each draw z becomes gain · z + shift + evidence · coefficients, at the least NLL.

The NLL is that of the mean probability over draws, so a wide posterior is allowed for. A `Form` maps a few parameters
to such a `Scaling`. They have a weak prior, which keeps them finite on rows without an error. Evidence is any further
score for each class, such as a row's closeness to its training rows. A margin is the gap between the top two logits.

Shapes: N positions, S draws, and K columns. The columns are the model's outputs, or a few that stand for many classes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method
from .._core.predictive import Draws, predictive_chunks
from .._core.stage import ObservedBatch
from .._kernel.covariance import matched_normal
from .._kernel.decomposition import Family
from .._model.inputs import Inputs, pad_to_shape
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import generator
from .cross_validation import minimise
from .features import Rows

MAX_DRAWS = 32
MAX_COLUMNS = 32
RULED_OUT = -1e4  # the log probability of a class that cannot occur
_LOWEST_LOGIT = -1e30  # stands for −∞
_MASKED_MARGINS = 1e3  # a logit that is this many usual margins below the highest is that of a masked class
_MAX_EXPECTED_IF_ABSENT = 2.0  # expected rows of a class, past which its absence is not put down to chance

# The priors' standard deviations.
_LABEL_STD = 0.5  # of one label's log gain and shift around those that all labels share
_COEFFICIENT_STD = 2.0  # of a coefficient, for evidence of unit spread
_LABEL_SHIFT_STD = 0.3  # of the coefficient of a known label shift
_WRONG_LOGIT_MEAN, _WRONG_LOGIT_STD = -4.0, 1.5  # of the log odds that a label is wrong

_MIN_MEMBER_GAIN = 0.5  # of the temperature's, where members' logits have to make room for evidence
_MAX_PARAMETER = 40.0
_START_LOG_GAINS = (0, -2, 2, -4, 4, -7, 7, -10, 10, -13, 13, -16, 16, -20, 20, -24, -28)


@dataclass(frozen=True)
class LogitSample(Rows):
    """Draws of the logits at labelled positions, with their targets. Tensors are (N, K) unless they say otherwise."""

    categorical: bool
    """Whether the outputs are classes, as against binary labels."""
    ids: Tensor
    """The id of each position's row, (N,)."""
    draws: Tensor
    """(N, S, K)"""
    columns: Tensor
    """Which output each column is."""
    log_counts: Tensor
    """The log of the number of classes that each column stands for."""
    targets: Tensor
    label_columns: Tensor | None = None
    """The column of each position's class, (N,), if the targets are one-hot."""
    absent: Tensor | float = 0
    """An offset that masks the classes which the rows lack."""
    evidence: Tensor | None = None
    """Terms that a scaling's coefficients weigh, (N, K, terms)."""
    base_shift: Tensor | None = None
    """The shift of the calibration that evidence is added to."""


class Scaling(NamedTuple):
    """A calibration during its fit. `gain` and `shift` are (1,), or have a value for each output."""

    gain: Tensor
    shift: Tensor
    coefficients: Tensor | None = None
    """The weights of the sample's `evidence`."""
    base_weight: Tensor | None = None
    """The weight of the sample's `base_shift`."""
    log_wrong: Tensor | None = None
    """The log of the share of labels that were replaced at random. Binary labels have one for each value."""


class Form(NamedTuple):
    """A family of scalings. The first parameter is a log gain, or takes its place, and 0 is the prior's mode."""

    n_parameters: int
    scaling: Callable[[Tensor], Scaling]


class CrossFit(NamedTuple):
    """The best scaling for all rows, and that for the rows outside each fold."""

    scaling: Scaling
    by_fold: list[Scaling]


def temperature_form(categorical: bool, n_outputs: int) -> Form:
    """One gain. Binary labels have a shift too, and each of several deviates from the shared gain and shift."""
    if categorical:
        return Form(1, lambda parameters: Scaling(parameters.exp(), parameters.new_zeros(1)))

    def scaling(parameters: Tensor) -> Scaling:
        log_gain, shift = parameters[:2, None] + (_LABEL_STD * parameters[2:].view(2, -1) if n_outputs > 1 else 0)
        return Scaling(log_gain.exp(), shift)

    return Form(2 + 2 * n_outputs if n_outputs > 1 else 2, scaling)


def class_mix_form(n_classes: int, bias_std: float, *, known_shift: bool) -> Form:
    """A gain, a coefficient for the log of each class's share of the rows, and a bias for each class besides.

    Under label shift the biases are those logs, which the counts tell far better than the errors do. So if the counts
    show a shift, the coefficient should be near 1.
    """

    def scaling(parameters: Tensor) -> Scaling:
        coefficient = 1 + _LABEL_SHIFT_STD * parameters[1:2] if known_shift else parameters[1:2]
        return Scaling(parameters[:1].exp(), bias_std * parameters[2:], coefficient)

    return Form(2 + n_classes, scaling)


def wrong_labels_form(categorical: bool, *, free_gain: bool) -> Form:
    """The share of labels that were replaced at random, with a free gain or with a gain of 1."""

    def scaling(parameters: Tensor) -> Scaling:
        gain = parameters[:1].exp() if free_gain else parameters.new_ones(1)
        log_wrong = F.logsigmoid(_WRONG_LOGIT_MEAN + _WRONG_LOGIT_STD * parameters[1:])
        return Scaling(gain, parameters.new_zeros(1), log_wrong=log_wrong if categorical else log_wrong - math.log(2))

    return Form(3, scaling)


def evidence_form(categorical: bool, gain: Tensor, spreads: Tensor, *, has_members: bool, cross_fitted: bool) -> Form:
    """Coefficients for three terms of evidence with these `spreads`, on top of a calibration with this `gain`.

    Parameter 0 weighs the model's own log probabilities. Draws are centred on those, so it turns the model down without
    changing their spread. An ensemble's members have no such centre, so there it scales the gain instead.
    Parameters 1 and 2 weigh the two scores of closeness to a class.
    Parameter 3 weighs the classes' biases, which the evidence may make needless, or is a lone logit's shift.
    Leaving a row out moves its class away from it, so if `cross_fitted`, being close must never count against a class.
    """

    def scaling(parameters: Tensor) -> Scaling:
        weights = torch.cat([parameters[:1], parameters[1:3].clamp(min=0 if cross_fitted else -math.inf)])
        new_gain, coefficients = gain, _COEFFICIENT_STD * weights / spreads
        if has_members:
            new_gain = gain * (_MIN_MEMBER_GAIN + (1 - _MIN_MEMBER_GAIN) * parameters[0].exp())
            coefficients = F.pad(coefficients[1:], (1, 0))
        if categorical:
            return Scaling(new_gain, parameters.new_zeros(1), coefficients, base_weight=1 + parameters[3])
        return Scaling(new_gain, parameters[3:], coefficients, base_weight=parameters.new_ones(()))

    return Form(4, scaling)


def cross_fit(form: Form, sample: LogitSample, folds: list[Tensor], log_gain: float = 0) -> CrossFit:
    """Fit a form to all rows, starting from `log_gain`, and then to the rows outside each fold."""
    best = fit_parameters(form, sample, log_gain)
    by_fold = (minimise(partial(_objective, form, sample[~fold]), best, tolerance=1e-5) for fold in folds)
    return CrossFit(form.scaling(best), [form.scaling(parameters) for parameters in by_fold])


def fit_parameters(form: Form, sample: LogitSample, log_gain: float) -> Tensor:
    """Return the MAP parameters. The search starts with the first at `log_gain`, and the others at 0."""
    start = F.pad(sample.draws.new_full((1,), log_gain), (0, form.n_parameters - 1))
    return minimise(partial(_objective, form, sample), start)


def rough_log_gain(sample: LogitSample) -> float:
    """Return a log gain from which the search for a temperature converges on logits of any size."""
    sample, zero = replace(sample, draws=sample.draws[:, :1]), sample.draws.new_zeros(1)

    def objective(log_gain: float) -> float:
        losses = nll(sample, Scaling((zero + log_gain).exp(), zero))
        return float(losses.sum() + _negative_log_prior(zero + log_gain))

    return min(_START_LOG_GAINS, key=objective)


def _objective(form: Form, sample: LogitSample, parameters: Tensor) -> Tensor:
    """Return the negative log posterior of a form's parameters, divided by the number of positions."""
    scaling = form.scaling(parameters.clamp(-_MAX_PARAMETER, _MAX_PARAMETER))
    return (nll(sample, scaling).sum() + _negative_log_prior(parameters)) / max(1, len(sample.draws))


def _negative_log_prior(parameters: Tensor) -> Tensor:
    """The prior is standard normal, but for the log gain, whose Student's t lets logits be of any size."""
    return 2 * (parameters[0].square() / 3).log1p() + parameters[1:].square().sum() / 2


def nll(sample: LogitSample, scaling: Scaling) -> Tensor:
    """Return the NLL at each position, (N,)."""
    return nll_by_label(sample, scaling).sum(1)


def nll_by_label(sample: LogitSample, scaling: Scaling) -> Tensor:
    """Return the NLL of each binary label, (N, K), or of each position's class, (N, 1)."""
    logits, targets, log_wrong = scaled_draws(sample, scaling), sample.targets, scaling.log_wrong
    if not sample.categorical:
        positive, negative = _log_mean(F.logsigmoid(logits)), _log_mean(F.logsigmoid(-logits))
        if log_wrong is not None:
            log_right = (-log_wrong.exp().sum()).log1p()
            positive = (positive + log_right).logaddexp(log_wrong[0])
            negative = (negative + log_right).logaddexp(log_wrong[1])
        return -(targets.nan_to_num() * positive + (1 - targets).nan_to_num() * negative)
    log_p = logits.log_softmax(2)
    if sample.label_columns is not None and log_wrong is None:  # which spares the other classes their average
        at_label = log_p.gather(2, sample.label_columns[:, None, None].expand(-1, log_p.shape[1], 1))
        return -_log_mean(at_label) * targets.sum(1, keepdim=True)
    log_p = _log_mean(log_p) - sample.log_counts
    if log_wrong is not None:
        uniform = -sample.log_counts.logsumexp(1, keepdim=True)
        log_p = (log_p + (-log_wrong[0].exp()).log1p()).logaddexp(log_wrong[0] + uniform)
    return -(targets * log_p).sum(1, keepdim=True)


def log_mean_prediction(sample: LogitSample, scaling: Scaling) -> Tensor:
    """Return the log of the mean probability of each column's classes, (N, K)."""
    return _log_mean(scaled_draws(sample, scaling).log_softmax(2))


def with_mean_as_draw(sample: LogitSample, scaling: Scaling) -> LogitSample:
    """Return the sample with the log of its calibrated mean probabilities as the one draw."""
    mean = (log_mean_prediction(sample, scaling) - sample.log_counts).clamp(min=RULED_OUT)
    return replace(sample, draws=mean[:, None])


def scaled_draws(sample: LogitSample, scaling: Scaling) -> Tensor:
    """Return the calibrated logits, (N, S, K). A column has the weight of all the classes that it stands for."""
    shift = scaling.shift[sample.columns] if len(scaling.shift) > 1 else scaling.shift
    shift = shift + sample.absent + (sample.log_counts if sample.categorical else 0)
    if sample.evidence is not None and scaling.coefficients is not None:
        shift = shift + sample.evidence @ scaling.coefficients
    if sample.base_shift is not None and scaling.base_weight is not None:
        shift = shift + scaling.base_weight * sample.base_shift
    return torch.addcmul(shift[..., None, :], scaling.gain, sample.draws)


def _log_mean(log_p: Tensor) -> Tensor:
    return log_p.logsumexp(1) - math.log(log_p.shape[1])


def sum_by_class(values: Tensor, sample: LogitSample, n_classes: int = 0) -> Tensor:
    """Sum `values` (N, K) for each class, up to `n_classes` or to the last that the sample's columns name."""
    return sample.columns.flatten().bincount(values.flatten(), minlength=n_classes)


def sample_logits(method: Method | None, fit: Fit, observed: ObservedBatch, positions: Tensor) -> LogitSample:
    """Return a method's draws at these positions of a batch. Without a method, the one draw is the model's output."""
    outputs, targets, categorical = observed.layers.outputs, observed.targets, fit.task.family is Family.CATEGORICAL
    parts = chunks(len(positions), cost=outputs.shape[1], budget=budgets.LARGE_CHUNK, device=outputs.device)
    chosen = [_choose_columns(outputs[positions[part]], targets[positions[part]], categorical) for part in parts]
    columns, counts = map(torch.cat, zip(*chosen, strict=True))
    if method is None:
        draws = outputs[positions[:, None], columns][:, None]
    else:
        draws = _draws_at(method, fit, observed.batch.inputs, positions, columns)
    draws = (draws - draws.amax(2, keepdim=True) if categorical else draws).clamp(_LOWEST_LOGIT, -_LOWEST_LOGIT)
    by_column = [columns, counts.log(), targets[positions[:, None], columns]]
    if fit.task.likelihood.classes_vary:
        draws = pad_to_shape(draws, [MAX_COLUMNS], _LOWEST_LOGIT)
        by_column = [pad_to_shape(tensor, [MAX_COLUMNS], 0) for tensor in by_column]
    return LogitSample(categorical, observed.ids_at(positions), draws, *by_column)


def _choose_columns(logits: Tensor, targets: Tensor, categorical: bool) -> tuple[Tensor, Tensor]:
    """Return which outputs are kept, and how many each stands for.

    Of many classes, the label and the likeliest stand for themselves. The rest go by rank into bins of growing
    size, each of which has its middle class stand for it.
    """
    size = logits.shape[1]
    if size <= MAX_COLUMNS or not categorical:
        return torch.arange(size, device=logits.device).expand_as(logits), torch.ones_like(logits)
    half = MAX_COLUMNS // 2
    bin_edges = [half + step + round((size - MAX_COLUMNS + 1) ** (step / half)) - 1 for step in range(half + 1)]
    edges = torch.tensor([*range(half), *bin_edges], device=logits.device)
    # Adding 1e13 times the targets to logits within ±1e12 sorts the label first.
    order = logits.double().clamp(-1e12, 1e12).add(targets, alpha=1e13).argsort(dim=1, descending=True, stable=True)
    return order[:, (edges[:-1] + edges[1:] - 1) // 2], edges.diff().to(logits).expand(len(logits), -1)


def _draws_at(method: Method, fit: Fit, inputs: Inputs, positions: Tensor, columns: Tensor) -> Tensor:
    """Return draws (N, S, K) of a method's predictive. Its chunks may repeat positions, so draws are sorted last."""
    values, indices = [], []
    normals: dict[int, Tensor] = {}
    for chunk, start in predictive_chunks(method.predictive(inputs, fit)):
        n_positions, n_outputs = chunk.outputs.shape[-2:]
        in_chunk = ((positions >= start) & (positions < start + n_positions)).nonzero()[:, 0]
        cost, device = MAX_DRAWS * n_outputs, chunk.outputs.device
        for part in chunks(len(in_chunk), cost=cost, budget=budgets.LARGE_CHUNK, device=device):
            index = in_chunk[part]
            at = positions[index] - start
            if isinstance(chunk, Draws):
                draws = chunk.outputs.flatten(0, -3)[:, at]
            else:
                if (width := chunk.covariance.width) not in normals:
                    normals[width] = matched_normal(MAX_DRAWS, width, generator(method.seed, "link")).to(chunk.outputs)
                draws = chunk.covariance.at(at).draw(chunk.outputs[at], normals[width])
            values.append(draws.gather(2, columns[index].expand(len(draws), -1, -1)).flatten(0, 1))
            indices.append(index.repeat(len(draws)))
    by_position = torch.cat(values)[torch.cat(indices).argsort(stable=True)]
    draws = rearrange(by_position, "(n s) k -> n s k", n=len(positions))
    return draws[:, :: math.ceil(draws.shape[1] / MAX_DRAWS)]


def prepare_for_fit(sample: LogitSample, *, classes_vary: bool) -> LogitSample:
    """Return the sample in float64, with finite logits, and without labels of masked classes, which no gain saves."""
    draws, targets, label_columns = sample.draws.double(), sample.targets.double(), None
    margins = -draws[:, 0].topk(2).values[:, 1] if sample.categorical else draws[:, 0].abs().flatten()
    margins = margins[(margins > 0) & (margins < -_LOWEST_LOGIT / 2)].sort().values
    limit = _MASKED_MARGINS * max(1.0, float(margins[len(margins) // 4]) if len(margins) else 1.0)
    if sample.categorical:
        targets = targets.masked_fill(draws.amax(1) <= -limit, 0)
        label_columns = targets.argmax(1) if ((targets > 0).sum(1) <= 1).all() else None
    sample = replace(sample, draws=draws.clamp(-limit, limit), log_counts=sample.log_counts.double())
    sample = replace(sample, targets=targets, label_columns=label_columns)
    return sample if classes_vary else _without_absent_classes(sample)


def _without_absent_classes(sample: LogitSample) -> LogitSample:
    """Mask the classes, and the binary labels with a value, that never occur though the model expects them to.

    Rows that were split by class, or filtered, say nothing about those.
    """
    targets, logits = sample.targets, sample.draws[:, 0]
    if not sample.categorical:
        p = logits.sigmoid()
        absent = torch.stack([targets, 1 - targets]).nansum(1) == 0
        expected = (torch.stack([p, 1 - p]) * ~targets.isnan()).sum(1)
        masked = (absent & ((expected > _MAX_EXPECTED_IF_ABSENT) | absent.all(1, keepdim=True))).any(0)
        return replace(sample, targets=targets.masked_fill(masked, torch.nan))
    absent = sum_by_class(targets, sample) == 0
    expected = sum_by_class((logits + sample.log_counts).softmax(1), sample)
    masked = absent & ((expected > _MAX_EXPECTED_IF_ABSENT) | ((~absent).sum() < 2))
    masked = masked[sample.columns] & (sample.log_counts == 0)  # the other columns each stand for many classes
    return replace(sample, absent=torch.zeros_like(targets).masked_fill(masked, _LOWEST_LOGIT))
