"""Label shift: the classes' shares change, and the inputs of each class stay as they were.

By Bayes' rule, probabilities p that stand for the source shares s become p · q / s, normalised, under the target shares
q. So log(q / s) is added to the logits. `fit` records s, and `adapt` estimates q or is given it. A lone logit counts as
two classes.

Shapes: N rows, C classes, and K columns of a `LogitSample`.
"""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fit import Fit
from .._core.predictive import Chunk
from .._errors import DataError, NotFittedError, OptionError, WrongTypeError
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput
from .cross_validation import CalibrationState
from .logit_scaling import (
    RULED_OUT,
    Form,
    LogitSample,
    Scaling,
    fit_parameters,
    log_mean_prediction,
    scaled_draws,
    sum_by_class,
    with_mean_as_draw,
)

_PRIOR_ROWS = 4  # of the source mix, which EM adds to the data along with one for each class
_MAX_ITERATIONS, _TOLERANCE = 2000, 1e-7
_MAX_NOVELTY = 7.0  # about one in-distribution row in 1,000 is above it
_UNUSUAL_NOVELTY, _TOLERATED_EXCESS = 3.0, 3.0  # a few hundred validation rows give that tail only roughly
_MAX_BIAS_STD = 1.5
_SIGNIFICANCE = 0.05  # of the test for a class that the held-out rows lack, over all classes


def source_shares(sample: LogitSample, scaling: Scaling, n_classes: int) -> Tensor | None:
    """Return the shares (C,) that calibrated probabilities stand for, or `None` if the rows cannot tell them.

    That is their mean on the held-out rows, unless they suit another mix than those rows have, as under class weights.
    So biases b that take them to the rows' mix are fitted first, and then s ∝ mean probability · exp(−b).
    """
    unmasked, sample = _mean_prediction(replace(sample, absent=0), scaling), _mean_prediction(sample, scaling)
    if not len(sample.targets) or _lacks_a_class(unmasked, n_classes):
        return None

    def by_class(values: Tensor) -> Tensor:
        return sum_by_class(values, sample, n_classes)

    counts, p = by_class(sample.targets), (sample.draws[:, 0] + sample.log_counts).exp()
    # The variance of the biases' prior, by moments: a count's error has the variance v + v² σ².
    errors, variances = counts - by_class(p), by_class(p * (1 - p))
    excess, scale = ((values / (variances + 1)).sum() for values in (errors.square() - variances, variances.square()))
    std, biases = min(_MAX_BIAS_STD, float(excess.clamp(min=0) / (scale + 1e-9)) ** 0.5), torch.zeros_like(counts)
    if std > 0:
        form = Form(1 + n_classes, lambda parameters: Scaling(parameters.new_ones(1), std * parameters[1:]))
        biases = form.scaling(fit_parameters(form, sample, log_gain=0)).shift
    rows = by_class(log_mean_prediction(sample, Scaling(biases.new_ones(1), biases)).exp()) * (-biases).exp()
    rows = rows.where(counts > 0, rows[counts > 0].min())  # chance explains why a class has no row, or only a few
    # Shrink towards equal shares by the part of Pearson's χ² that chance explains (James-Stein).
    shares = rows / rows.sum()
    chi_square = len(p) * n_classes * (shares - 1 / n_classes).square().sum()
    return shares.lerp(torch.full_like(shares, 1 / n_classes), ((n_classes - 1) / chi_square).clamp(max=1))


def _lacks_a_class(sample: LogitSample, n_classes: int) -> bool:
    """Whether a class has no row, and chance does not explain that. Then its share could be anything.

    It would be given the rarest class's share. So its absence must be plausible both with that class's number of rows
    and with the number that the model predicts. A class that should have m rows has none with a chance of exp(−m).
    """
    counts = sum_by_class(sample.targets, sample, n_classes)
    predicted = sum_by_class((sample.draws[:, 0] + sample.log_counts).exp(), sample, n_classes)
    expected = predicted.maximum(counts[counts > 0].min())[counts == 0]
    return bool((n_classes * (-expected).exp() < _SIGNIFICANCE).any())


def _mean_prediction(sample: LogitSample, scaling: Scaling) -> LogitSample:
    """Return the labelled rows as classes, with the log of their calibrated mean probabilities as the one draw."""
    if not sample.categorical:
        draws, targets = F.pad(scaled_draws(sample, scaling), (1, 0)), sample.targets
        targets, columns = torch.cat([1 - targets, targets], 1), F.pad(sample.columns + 1, (1, 0))
        sample = LogitSample(True, sample.ids, draws, columns, torch.zeros_like(targets), targets)
        scaling = Scaling(draws.new_ones(1), draws.new_zeros(1))
    return replace(with_mean_as_draw(sample, scaling), absent=0)[sample.targets.sum(1) > 0]


def estimate_shares(out: UncertaintyOutput, source: Tensor) -> Tensor:
    """Return the target shares (C,) of a result's rows by EM, without the rows that are NaN or out of distribution.

    Each step sets q to the mean of the probabilities under q, with a few more rows of the source mix as a prior.
    """
    p = out.prediction.double().reshape(len(out), -1)
    if p.shape[1] == 1:
        p = torch.cat([1 - p, p], 1)
    if p.shape[1] != len(source):
        raise DataError(f"adapt needs one prediction for each row, but data gives shape {tuple(out.prediction.shape)}.")
    is_usable = p.isfinite().all(1)
    if not is_usable.any():
        raise DataError("The model's output is NaN for every row of data. Fill in the missing values.")
    if out.novelty is not None:
        is_novel = is_usable & (out.novelty > _MAX_NOVELTY)
        if 2 * is_novel.sum() > is_usable.sum():
            raise DataError(
                f"{int(is_novel.sum())} of the {len(p)} rows of data are out of distribution (novelty above "
                f"{_MAX_NOVELTY:g}), so more than the class mix has changed. Check the inputs, or pass class_shares."
            )
        is_usable &= ~is_novel
    p, source = p[is_usable], source.to(p)
    prior_counts, shares = (_PRIOR_ROWS + len(source)) * source, source
    for _ in range(_MAX_ITERATIONS):
        weights = shares / source
        counts = weights * ((p @ weights).reciprocal() @ p) + prior_counts
        shares, previous = counts / counts.sum(), shares
        if (shares - previous).abs().max() < _TOLERANCE:
            break
    if out.novelty is not None:
        _require_only_label_shift(out.novelty[is_usable], float((shares / source).max()))
    return shares


def _require_only_label_shift(novelty: Tensor, max_ratio: float) -> None:
    """Refuse rows that are unusual too often. Label shift makes no event more than max(q / s) times as likely."""
    n_unusual = int((novelty > _UNUSUAL_NOVELTY).sum())
    limit = _TOLERATED_EXCESS * max_ratio * math.exp(-_UNUSUAL_NOVELTY) * len(novelty)
    if n_unusual > limit + 3 * math.sqrt(limit):
        raise DataError(
            f"{n_unusual / len(novelty):.0%} of the rows of data have a novelty above {_UNUSUAL_NOVELTY:g}, which "
            "another class mix does not explain, so the inputs have changed too. Check them, or pass class_shares."
        )


def require_rows(data: Any, n_classes: int) -> None:
    """Refuse, as the `data` of `adapt`, a result, or one number for each class."""
    if isinstance(data, UncertaintyOutput):
        raise WrongTypeError("adapt takes the rows themselves, and not their result.")
    values = list(data.values()) if isinstance(data, dict) else data
    is_list_of_numbers = isinstance(values, list | tuple) and all(isinstance(value, Real) for value in values)
    if (is_list_of_numbers or getattr(values, "ndim", None) == 1) and len(values) == n_classes:
        raise OptionError("data has one number for each class. To give their shares, call adapt(class_shares=...).")


def checked_shares(given: Any, n_classes: int) -> Tensor:
    """Return the user's shares or counts as shares (C,). A dict or a series is read by its keys, not in its order."""
    classes = f"one value for each of the {n_classes} classes, 0 to {n_classes - 1}"
    if hasattr(given, "items"):
        by_class = dict(given.items())
        if len(given) != n_classes or by_class.keys() != set(range(n_classes)):
            raise OptionError(f"class_shares needs {classes}, but has {len(given)} keys: {list(by_class)[:10]}.")
        given = [by_class[number] for number in range(n_classes)]
    try:
        shares = given.detach().cpu().double() if isinstance(given, Tensor) else torch.tensor(np.array(given, float))
    except (TypeError, ValueError) as error:
        raise WrongTypeError(f"class_shares must be numbers, with {classes}.") from error
    if shares.shape != (n_classes,):
        raise OptionError(f"class_shares needs {classes}, but has shape {tuple(shares.shape)}.")
    if not shares.isfinite().all() or (shares < 0).any() or (shares > 0).sum() < 2:
        raise OptionError("class_shares must be finite and at least 0, and at least two of them must be above 0.")
    return shares / shares.sum()


def required_source_shares(fit: Fit) -> Tensor:
    """Return the fit's source shares, or say why it has none."""
    task, state = fit.task, fit.stage_state(CalibrationState)
    has_classes = task.family is Family.CATEGORICAL or (task.family is Family.BERNOULLI and task.n_outputs == 1)
    if not has_classes or task.likelihood.classes_vary:
        raise OptionError(f"adapt is for one class out of a fixed set, but the task is {task.likelihood.name!r}.")
    if state is None or not state.held_out:
        raise NotFittedError(
            "adapt needs probabilities that were calibrated on labelled held-out rows. Use "
            "wrap(model).fit(train, validation=(x, y)), where model can be another wrapper."
        )
    if state.source_shares is None:
        raise OptionError(
            "adapt needs the class mix that fit records, and this fit has none. If the validation rows lack a class, "
            "fit again with rows of every class. There is also none for tokens or pixels, or from an earlier release."
        )
    return state.source_shares


def with_target_shares(fit: Fit, shares: Tensor | None) -> Fit:
    """Return the fit for these target shares, in place of any others. `None` gives the fit as it was before `adapt`."""
    state = fit.stage_state(CalibrationState)
    if state is None or state.source_shares is None:
        return fit
    target = None if shares is None else shares.to(state.source_shares)
    return fit.with_stage_state(replace(state, target_shares=target))


def shift_logits(chunk: Chunk, source: Tensor, target: Tensor) -> Chunk:
    """Add log(target / source) to each draw of the logits, or to their mean."""
    shift = (target / source).log().clamp(min=RULED_OUT)
    if chunk.outputs.shape[-1] == 1:
        shift = shift[1:] - shift[:1]
    return replace(chunk, outputs=chunk.outputs + shift)
