"""A bias for each class, where the held-out rows have another class mix than the model expects."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._features.dependence import design_effect
from .._features.sample import Table, some
from .held_out import by_class
from .logits import ClassMix, calibrated, cross_validated, log_mean

_BIAS_SPREADS = (0.25, 1.5)
_CLEAR_SHIFT = 6.0  # standard errors of χ²
_PRIOR_COUNT = 0.5  # rows that are added to each class's


def may_need_biases(rows: Table, temperature: Table, n_classes: int) -> bool:
    """Whether the classes' counts are uneven, or differ from the predicted ones, by Pearson's χ².

    Otherwise biases could only fit which classes these rows happen to confuse, and that seldom carries over.
    """
    counts = by_class(rows["targets"], rows)
    predicted = by_class(_log_probabilities(rows, temperature).exp(), rows)
    statistics = (((counts - expected).square() / (expected + 1)).sum() for expected in (predicted, counts.mean()))
    freedom = len(counts) - 1
    return n_classes <= len(rows["targets"]) and bool(max(statistics) > freedom + 2 * (2 * freedom) ** 0.5)


def shifted_from(training: Tensor, labels: Tensor, ids: Tensor, n_classes: int) -> Tensor | None:
    """The classes' counts among the `training` labels, if those of the held-out `labels` clearly differ, by χ².

    An accurate model makes too few errors to show a shift that is plain in the counts.
    """
    before, after = (each.bincount(minlength=n_classes).double() for each in (training, labels))
    both = torch.stack([before, after])[:, after > 0]
    expected = both.sum(1, keepdim=True) * both.sum(0) / both.sum()
    effect = design_effect((_centred_logs(after) - _centred_logs(before))[labels], ids)
    statistic, freedom = float(((both - expected).square() / expected).sum()) / effect, both.shape[1] - 1
    return before if statistic > freedom + _CLEAR_SHIFT * (2 * freedom) ** 0.5 > 0 else None


def class_mixes(
    rows: Table, masks: list[Tensor], temperature: Table, n_classes: int, before: Tensor | None
) -> Iterator[tuple[Table, list[Table]]]:
    """Under a narrow and a wide prior: the gain and the biases for all rows, and for those outside each fold.

    They are fitted to the mean prediction under the temperature, which spares the work of the draws. A class without a
    row gets the bias of the rarest class that has one, so the two keep their odds. `before` is from `shifted_from`.
    """

    def counts(part: Table) -> Tensor:
        found = by_class(part["targets"], part)
        return F.pad(found, (0, n_classes - len(found)))

    total = counts(rows)
    log_shares = [_centred_logs(total), *(_centred_logs(counts(some(rows, ~fold))) for fold in masks)]
    log_shares = [shares if before is None else shares - _centred_logs(before) for shares in log_shares]
    evidence = rows["targets"].new_zeros(*rows["targets"].shape, 1)
    for fold, of_others in zip(masks, log_shares[1:], strict=True):
        evidence[fold] = of_others[rows["columns"][fold], None]
    mean = (_log_probabilities(rows, temperature) - rows["log_counts"]).clamp(min=-1e4)
    averaged = rows | {"draws": mean[:, None], "evidence": evidence}

    def for_draws(tensors: Table, shares: Tensor) -> Table:
        biases = tensors["shift"] + tensors["coefficients"] * shares
        rarest = biases[total == total[total > 0].min()].mean()
        return {"gain": temperature["gain"] * tensors["gain"], "shift": biases.where(total > 0, rarest)}

    for spread in _BIAS_SPREADS:
        tensors, by_fold = cross_validated(ClassMix(n_classes, spread, before is not None), averaged, masks)
        yield for_draws(tensors, log_shares[0]), list(map(for_draws, by_fold, log_shares[1:]))


def _log_probabilities(rows: Table, temperature: Table) -> Tensor:
    """The log-probabilities (n, K) of the mean prediction under this temperature."""
    return log_mean(calibrated(rows, temperature, True).log_softmax(2))


def _centred_logs(counts: Tensor) -> Tensor:
    logs = (counts + _PRIOR_COUNT).log()
    return logs - logs.mean()
