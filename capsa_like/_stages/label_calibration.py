"""Calibration of a classifier: the candidates that `LabelCalibrator` tries on held-out rows, from the simplest on.

- "temperature": one gain on the logits.
- "class_mix": also a bias for each class, where the rows have another class mix than the model expects (label shift).
- "neighbours": also evidence from the training rows' features, which an `EvidenceBank` gives.

Without held-out rows, `Softener` may still lower the gain. `logit_scaling.py` fits each candidate. A candidate's margin
is the summed NLL by which it must beat the simpler ones, so a negative one lets it lose a little. Its optimism is how
many times larger its scores are on new rows than on those that fitted it. A rule is a decision by a score's threshold.

Shapes: N sampled positions, P positions of a call, C outputs, K columns of a `LogitSample`, and D features.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method
from .._core.predictive import Chunk, Draws
from .._core.stage import Learner, ObservedBatch, Sets
from .._data.data import Data
from .._errors import DataError, OptionError
from .._kernel.decomposition import Family
from .._runtime import budgets
from .._runtime.budgets import chunks, map_chunks
from .._runtime.state import stored
from . import cross_validation as cv
from .class_shift import source_shares
from .cross_validation import CalibrationState, Candidate
from .features import (
    MIN_CLUSTER_SIZE,
    Rows,
    Sample,
    cluster_centres,
    covariance,
    first_with_each_id,
    sketch_features,
    whitening,
)
from .logit_scaling import (
    MAX_COLUMNS,
    MAX_DRAWS,
    CrossFit,
    LogitSample,
    Scaling,
    class_mix_form,
    cross_fit,
    evidence_form,
    fit_parameters,
    log_mean_prediction,
    nll,
    nll_by_label,
    prepare_for_fit,
    rough_log_gain,
    sample_logits,
    sum_by_class,
    temperature_form,
    with_mean_as_draw,
    wrong_labels_form,
)

_MARGIN_NATS, _FEW_ROWS = 2.0, 150  # a candidate must win by 2 + 150 / rows nats: on few rows, luck does more harm
_SOFTENING_NATS = 2.5  # the largest margin of a temperature which only softens, as that risks little
_OVERCONFIDENT_NATS = 3.0  # the margin of a temperature on training rows
_NEGLIGIBLE_OPTIMISM = 1.01

_BIAS_STDS = (0.25, 1.5)  # a narrow and a wide prior on the classes' biases
_CLEAR_SHIFT = 6.0  # standard errors of χ²
_PSEUDO_COUNT = 0.5  # rows that are added to each class's

_GAUSSIAN_SHRINKAGE, _COSINE_SHRINKAGE = 0.3, 0.7  # chosen on the six classifiers of benchmarks/trust.py
_MIN_LOG_PROB = -100.0  # a masked class has −∞


@dataclass(frozen=True)
class _LabelledRows(Rows):
    ids: Tensor
    labels: Tensor
    """The class at each position, or its first binary label."""
    features: Tensor
    """(N, D), with no columns unless "neighbours" is tried."""


@dataclass(frozen=True)
class _HeldOutRows(_LabelledRows):
    outputs: Tensor
    """The model's own logits, (N, C), with no columns unless "neighbours" is tried."""
    sample: LogitSample


@stored("evidence bank")
@dataclass(frozen=True)
class EvidenceBank:
    """What labelled rows' features say of a new row's class, apart from the model's last layer.

    Features are centred and scaled to unit length. The evidence is each class's log density under Gaussians with one
    covariance (LDA), and the cosine to its nearest centre once the spread within classes is partly whitened away.
    """

    classes: Tensor
    """The B classes that have enough rows for a centre."""
    feature_mean: Tensor
    unit_mean: Tensor
    """The mean of the features at unit length."""
    lda_weights: Tensor
    """(D, B)"""
    lda_biases: Tensor
    cosine_whitening: Tensor
    """(D, D)"""
    centres: Tensor
    centre_classes: Tensor
    """The index in `classes` of each centre's class."""
    logit_gain: Tensor
    """The temperature's gain, under which the model's own log probabilities are taken."""

    @classmethod
    def fit(cls, rows: _LabelledRows, logit_gain: Tensor) -> "EvidenceBank | None":
        """Return `None` unless two classes have enough rows for a centre."""
        first = first_with_each_id(rows.ids)
        features, labels = rows.features[first], rows.labels[first]
        classes, counts = labels.unique(return_counts=True)
        classes = classes[counts >= MIN_CLUSTER_SIZE]
        if len(classes) < 2:
            return None
        in_bank, feature_mean = torch.isin(labels, classes), features.mean(0)
        unit, labels = F.normalize(features[in_bank] - feature_mean), torch.searchsorted(classes, labels[in_bank])
        counts, unit_mean = labels.bincount(), unit.mean(0)
        means = unit.new_zeros(len(classes), unit.shape[1]).index_add_(0, labels, unit) / counts[:, None]
        within = covariance(unit - means[labels])

        root = whitening(within, _GAUSSIAN_SHRINKAGE).to(unit)
        whitened_means = (means - unit_mean) @ root
        weights, biases = root @ whitened_means.T, -whitened_means.square().sum(1) / 2

        metric = whitening(within, _COSINE_SHRINKAGE).to(unit)
        points = F.normalize((unit - unit_mean) @ metric)[labels.argsort(stable=True)]
        centres = [cluster_centres(of_class, len(unit)) for of_class in points.split(counts.tolist())]
        centre_classes = torch.repeat_interleave(labels.new_tensor(list(map(len, centres))))
        stacked = torch.cat(centres)
        return cls(classes, feature_mean, unit_mean, weights, biases, metric, stacked, centre_classes, logit_gain)

    def evidence(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the model's own log probabilities and the two kinds of evidence, (P, C, 3).

        A class that is not in the bank takes the values of the likeliest one that is, so its odds against that stay.
        """
        if is_binary := logits.shape[1] == 1:  # a lone logit is two classes
            logits = F.pad(logits, (1, 0))
        unit = F.normalize(features - self.feature_mean) - self.unit_mean
        lda = unit @ self.lda_weights + self.lda_biases
        cosines = F.normalize(unit @ self.cosine_whitening) @ self.centres.T
        nearest = torch.full_like(lda, -2)  # below any cosine
        nearest = nearest.scatter_reduce(1, self.centre_classes.expand_as(cosines), cosines, "amax")
        log_p = (logits * self.logit_gain).log_softmax(1).clamp(min=_MIN_LOG_PROB)[:, self.classes]
        terms = torch.stack([log_p, lda, nearest], -1)
        terms = terms - terms.gather(1, log_p.argmax(1)[:, None, None].expand(-1, 1, 3))
        if len(self.classes) < logits.shape[1]:
            terms = terms.new_zeros(*logits.shape, 3).index_copy(1, self.classes, terms)
        return terms[:, 1:] - terms[:, :1] if is_binary else terms

    def cost(self, logits: Tensor) -> int:
        """Return how many values `evidence` holds for each position."""
        return len(self.centres) + 3 * logits.shape[1]


@stored("logit correction")
@dataclass(frozen=True)
class LogitCorrection:
    """Turns each draw z into gain · z + shift + evidence · coefficients. `gain` and `shift` are (1,) or (C,)."""

    gain: Tensor
    shift: Tensor
    bank: EvidenceBank | None = None
    coefficients: Tensor | None = None

    def evidence_shift(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return evidence · coefficients, (P, C)."""
        bank, coefficients = self.bank, self.coefficients
        assert bank is not None and coefficients is not None

        def shift(features: Tensor, logits: Tensor) -> Tensor:
            return bank.evidence(features, logits) @ coefficients

        return map_chunks(shift, features, logits, cost=bank.cost(logits), budget=budgets.LARGE_CHUNK)

    def apply(self, chunk: Chunk, evidence_shift: Tensor | None) -> Chunk:
        shift = self.shift
        if len(shift) not in (1, chunk.outputs.shape[-1]):  # another number of choices, which have no fixed classes
            shift = shift.new_zeros(1)
        outputs = torch.addcmul(shift if evidence_shift is None else shift + evidence_shift, self.gain, chunk.outputs)
        if isinstance(chunk, Draws):
            return replace(chunk, outputs=outputs)
        return replace(chunk, outputs=outputs, covariance=chunk.covariance.scaled(self.gain))


class LabelCalibrator(Learner):
    """Fits the `requested` calibration on held-out rows, or for "auto" the best by cross-validation."""

    def __init__(self, requested: str, method: Method, fit: Fit, sets: Sets, one_position_per_row: bool):
        assert sets.held_out is not None
        self._requested, self._method, self._fit, self._held_out = requested, method, fit, sets.held_out
        self._categorical, self._n_outputs = fit.task.family is Family.CATEGORICAL, fit.task.n_outputs
        self._one_position_per_row = one_position_per_row
        self._has_one_label = one_position_per_row and (self._categorical or self._n_outputs == 1)
        if requested == "neighbours" and not self._has_one_label:
            raise OptionError(
                'method="neighbours" needs one label for each row, and this model predicts several, or tokens or '
                'pixels. Use method="temperature" or "auto".'
            )
        self._has_fixed_classes = self._categorical and not fit.task.likelihood.classes_vary
        if requested == "class_mix" and not self._has_fixed_classes:
            raise OptionError('method="class_mix" is for a fixed set of classes. Use method="temperature" or "auto".')
        self.reads_features = self.reads_training = self._has_one_label and requested in ("auto", "neighbours")
        max_rows = budgets.CALIBRATION_DRAWS // (MAX_DRAWS * _n_columns(fit))
        self._sample = Sample[_HeldOutRows](sets.held_out, method.seed, budgets.EVIDENCE_ROWS, max_rows)
        self._training_sample: Sample[_LabelledRows] | None = None
        if sets.training is not None and self.reads_training:
            self._training_sample = Sample(sets.training, method.seed, budgets.EVIDENCE_ROWS)

    def observe(self, observed: ObservedBatch, *, held_out: bool) -> None:
        features, outputs = observed.layers.features, observed.layers.outputs
        if not self.reads_features:
            features, outputs = features[:, :0], outputs[:, :0]
        sample = self._sample if held_out else self._training_sample
        assert sample is not None
        width = min(features.shape[1], budgets.MAX_FEATURES) + (outputs.shape[1] if held_out else 0)
        positions = observed.labelled[sample.choose(len(observed.labelled), width)]
        if not len(positions):
            return
        ids, targets, features = observed.ids_at(positions), observed.targets[positions], features[positions]
        labels = targets.argmax(1) if self._categorical else targets[:, 0].nan_to_num().round().long()
        if held_out:
            logits = sample_logits(self._method, self._fit, observed, positions)
            self._sample.add(_HeldOutRows(ids, labels, sketch_features(features), outputs[positions], logits))
        elif self._training_sample is not None:
            self._training_sample.add(_LabelledRows(ids, labels, sketch_features(features)))

    def state(self, fit: Fit) -> CalibrationState | None:
        rows = self._sample.rows()
        cv.require_enough_rows("CalibrationWrapper", rows.ids, self._held_out, fit.task, by_position=True)
        if self.reads_features:
            rows = rows[cv.distinct_rows(rows.features, rows.ids, rows.labels)]
        training = None if self._training_sample is None else self._training_sample.rows()
        strata = rows.labels if self._one_position_per_row else None
        folds = cv.make_folds(rows.ids, strata)
        sample = prepare_for_fit(rows.sample, classes_vary=fit.task.likelihood.classes_vary)

        form = temperature_form(self._categorical, _n_columns(fit))
        base = cross_fit(form, sample, folds, rough_log_gain(sample))
        identity = form.scaling(sample.draws.new_zeros(form.n_parameters))
        candidates = {
            "none": Candidate(None, nll(sample, identity), scaled_sample=(sample, identity)),
            "temperature": _candidate(sample, folds, base),
        }
        if self._has_fixed_classes and (class_mix := self._class_mix(rows, training, sample, folds, base.scaling)):
            candidates["class_mix"], with_biases = class_mix
            if cv.best_candidate(candidates, rows.ids, strata) == "class_mix":
                base = with_biases
        if self.reads_features and (neighbours := self._neighbours(rows, training, sample, folds, base)):
            candidates["neighbours"] = neighbours
        elif self._requested == "neighbours":
            raise DataError(
                f'method="neighbours" needs {MIN_CLUSTER_SIZE} or more different rows of at least two classes. Pass '
                'more data, or use method="temperature".'
            )
        method = cv.best_candidate(candidates, rows.ids, strata) if self._requested == "auto" else self._requested
        state = cv.calibration_state(candidates, method, rows.sample.draws.dtype, held_out=True)
        if state is None or not self._has_one_label or fit.task.likelihood.classes_vary:
            return state
        sample, scaling = candidates[method].scaled_sample
        shares = source_shares(sample, scaling, max(2, self._n_outputs))
        return replace(state, source_shares=None if shares is None else shares.to(rows.sample.draws.dtype))

    def _class_mix(
        self,
        rows: _HeldOutRows,
        training: _LabelledRows | None,
        sample: LogitSample,
        folds: list[Tensor],
        base: Scaling,
    ) -> tuple[Candidate, CrossFit] | None:
        """Fit biases on top of the temperature `base`. Return `None` if nothing suggests another class mix."""
        if self._requested == "temperature":
            return None
        shifted_from = None if training is None else _counts_before_label_shift(training, rows, self._n_outputs)
        is_needed = shifted_from is not None or self._requested == "class_mix"
        if not (is_needed or _counts_suggest_biases(sample, base, self._n_outputs)):
            return None
        fits = _fit_class_biases(sample, folds, base, self._n_outputs, shifted_from)
        pairs = [(_candidate(sample, folds, fitted), fitted) for fitted in fits]
        candidate, fitted = min(pairs, key=lambda pair: float(pair[0].losses.sum()))
        if shifted_from is not None:  # the counts show a label shift, so it wins unless it clearly loses
            candidate = candidate._replace(margin_nats=-_MARGIN_NATS)
        return candidate, fitted

    def _neighbours(
        self,
        rows: _HeldOutRows,
        training: _LabelledRows | None,
        sample: LogitSample,
        folds: list[Tensor],
        base: CrossFit,
    ) -> Candidate | None:
        """Fit evidence on top of the calibration `base`. Return `None` if there are too few rows for a bank."""
        gain = base.scaling.gain
        bank, evidence = _bank_and_evidence(rows, training, folds, gain.to(rows.outputs))
        if bank is None:
            return None
        base_shift, evidence = torch.zeros_like(sample.targets), evidence.double()
        for fold, scaling in zip(folds, base.by_fold, strict=True):  # each row takes its shift from the other folds
            base_shift[fold] = scaling.shift.expand(self._n_outputs)[sample.columns[fold]]
        with_evidence = replace(sample, evidence=evidence, base_shift=base_shift)
        spreads = evidence.square().mean((0, 1)).sqrt().clamp(min=1e-9) / 2
        has_members = self._method.has_members
        form = evidence_form(self._categorical, gain, spreads, has_members=has_members, cross_fitted=training is None)
        fitted = cross_fit(form, with_evidence, folds)
        gain, shift, coefficients, base_weight, _ = fitted.scaling
        assert base_weight is not None
        candidate = _candidate(with_evidence, folds, fitted)._replace(
            correction=LogitCorrection(gain, shift + base_weight * base.scaling.shift, bank, coefficients),
            optimism=_candidate(sample, folds, base).optimism,
        )
        if training is None:
            return candidate
        # Evidence from training rows helps most real models, so on many rows it wins unless it clearly loses.
        return candidate._replace(margin_nats=3 * _FEW_ROWS / len(evidence) - _MARGIN_NATS)


class Softener(Learner):
    """Fits a temperature on labelled training rows, which may soften a classifier and never sharpen it.

    A model is not overconfident on rows that it was trained on, so rows that show overconfidence must be new to it.
    Wrong labels look like overconfidence too, so their share is fitted along with the temperature, but not applied.
    """

    reads_features = False

    def __init__(self, method: Method, fit: Fit, training: Data):
        self._fit = fit
        self._members = method if method.has_members else None  # other draws are centred on the model's own output
        max_rows = budgets.CALIBRATION_DRAWS // (MAX_DRAWS * max(_n_columns(fit), 8))
        self._sample = Sample[LogitSample](training, method.seed, max_values=1, max_rows=max_rows)

    def observe(self, observed: ObservedBatch, *, held_out: bool) -> None:
        if not held_out and len(chosen := self._sample.choose(len(observed.labelled), width=0)):
            self._sample.add(sample_logits(self._members, self._fit, observed, observed.labelled[chosen]))

    def state(self, fit: Fit) -> CalibrationState | None:
        rows = self._sample.rows()
        if len(rows.ids) < cv.MIN_HELD_OUT:
            return None
        sample = prepare_for_fit(rows, classes_vary=fit.task.likelihood.classes_vary)
        if (start := rough_log_gain(sample)) > 0:
            return None
        free, fixed = (wrong_labels_form(sample.categorical, free_gain=is_free) for is_free in (True, False))
        softened = free.scaling(fit_parameters(free, sample, start))
        if math.log(softened.gain) >= 0:
            return None
        correction = LogitCorrection(softened.gain, softened.shift)
        candidates = {
            "none": Candidate(None, nll(sample, fixed.scaling(fit_parameters(fixed, sample, log_gain=0)))),
            "temperature": Candidate(correction, nll(sample, softened), margin_nats=_OVERCONFIDENT_NATS),
        }
        method = cv.best_candidate(candidates, rows.ids)
        return cv.calibration_state(candidates, method, rows.draws.dtype, held_out=False)


def _n_columns(fit: Fit) -> int:
    return min(fit.task.n_outputs, MAX_COLUMNS) if fit.task.family is Family.CATEGORICAL else fit.task.n_outputs


def _candidate(sample: LogitSample, folds: list[Tensor], fitted: CrossFit) -> Candidate:
    """Score a fitted scaling by cross-validation, and set the margin by which it has to win."""
    scaling, targets = fitted.scaling, sample.targets
    in_sample = nll_by_label(sample, scaling)
    out_of_fold = torch.empty_like(in_sample)
    for fold, from_other_folds in zip(folds, fitted.by_fold, strict=True):
        out_of_fold[fold] = nll_by_label(sample[fold], from_other_folds)
    optimism, margin = 1.0, _MARGIN_NATS + _FEW_ROWS / len(targets)
    if len(scaling.shift) > 1:  # a shift for each class or label lowers the very scores that set a rule's threshold
        groups = [targets.sum(1) > 0] if sample.categorical else [targets > 0.5, targets <= 0.5]
        ratios = [_high_quantile(out_of_fold[mask]) / _high_quantile(in_sample[mask]) for mask in groups if mask.any()]
        optimism = max([1.0, *(ratio for ratio in ratios if ratio > _NEGLIGIBLE_OPTIMISM)])
    elif scaling.coefficients is None and scaling.gain < 1:
        margin = min(margin, _SOFTENING_NATS)
    correction = LogitCorrection(scaling.gain, scaling.shift)
    return Candidate(correction, out_of_fold.sum(1), margin, optimism=optimism, scaled_sample=(sample, scaling))


def _high_quantile(scores: Tensor) -> float:
    """Return the mean of the quantiles that rules usually take as thresholds."""
    return float(scores.flatten().quantile(scores.new_tensor([0.8, 0.85, 0.9, 0.95])).mean()) + 1e-3


def _counts_suggest_biases(sample: LogitSample, temperature: Scaling, n_classes: int) -> bool:
    """Whether the classes' counts are uneven, or differ from the predicted ones, by Pearson's χ².

    Otherwise biases could only fit which classes these rows happen to confuse, and that seldom carries over.
    """
    counts = sum_by_class(sample.targets, sample)
    predicted = sum_by_class(log_mean_prediction(sample, temperature).exp(), sample)
    statistics = (((counts - expected).square() / (expected + 1)).sum() for expected in (predicted, counts.mean()))
    freedom = len(counts) - 1
    return n_classes <= len(sample.ids) and bool(max(statistics) > freedom + 2 * (2 * freedom) ** 0.5)


def _counts_before_label_shift(training: _LabelledRows, held_out: _LabelledRows, n_classes: int) -> Tensor | None:
    """Return the classes' counts in the training rows, if those in the held-out rows clearly differ, by χ².

    An accurate model makes too few errors to show a shift that is plain in the counts.
    """
    before, after = (rows.labels.bincount(minlength=n_classes).double() for rows in (training, held_out))
    both = torch.stack([before, after])[:, after > 0]
    expected = both.sum(1, keepdim=True) * both.sum(0) / both.sum()
    effect = cv.design_effect((_centred_logs(after) - _centred_logs(before))[held_out.labels], held_out.ids)
    statistic, freedom = float(((both - expected).square() / expected).sum()) / effect, both.shape[1] - 1
    return before if statistic > freedom + _CLEAR_SHIFT * (2 * freedom) ** 0.5 > 0 else None


def _fit_class_biases(
    sample: LogitSample, folds: list[Tensor], temperature: Scaling, n_classes: int, shifted_from: Tensor | None
) -> Iterator[CrossFit]:
    """Yield a gain and biases under each prior. `shifted_from` are the classes' counts before a known label shift.

    They are fitted to the mean prediction under the temperature, which spares the work of the draws. A class without a
    row gets the bias of the rarest class that has one, so the two keep their odds.
    """

    def log_shares(counts: Tensor) -> Tensor:
        return _centred_logs(counts) if shifted_from is None else _centred_logs(counts) - _centred_logs(shifted_from)

    def for_draws(scaling: Scaling, shares: Tensor) -> Scaling:
        assert scaling.coefficients is not None
        biases = scaling.shift + scaling.coefficients * shares
        rarest = biases[total == total[total > 0].min()].mean()
        return Scaling(temperature.gain * scaling.gain, biases.where(total > 0, rarest))

    total = sum_by_class(sample.targets, sample, n_classes)
    outside_folds = (sample[~fold] for fold in folds)
    shares_by_fold = [log_shares(sum_by_class(rows.targets, rows, n_classes)) for rows in outside_folds]
    evidence = sample.targets.new_zeros(*sample.targets.shape, 1)
    for fold, shares in zip(folds, shares_by_fold, strict=True):
        evidence[fold] = shares[sample.columns[fold], None]
    averaged = replace(with_mean_as_draw(sample, temperature), evidence=evidence)
    for std in _BIAS_STDS:
        form = class_mix_form(n_classes, std, known_shift=shifted_from is not None)
        scaling, by_fold = cross_fit(form, averaged, folds)
        yield CrossFit(for_draws(scaling, log_shares(total)), list(map(for_draws, by_fold, shares_by_fold)))


def _centred_logs(counts: Tensor) -> Tensor:
    logs = (counts + _PSEUDO_COUNT).log()
    return logs - logs.mean()


def _bank_and_evidence(
    held_out: _HeldOutRows, training: _LabelledRows | None, folds: list[Tensor], gain: Tensor
) -> tuple[EvidenceBank | None, Tensor]:
    """Return the bank, if there are rows enough, and each held-out row's evidence (N, K, 3) from a bank without it."""

    def evidence_at_columns(rows: _HeldOutRows, bank: EvidenceBank) -> Tensor:
        columns = rows.sample.columns[..., None].expand(-1, -1, 3)
        parts = chunks(len(rows.outputs), cost=bank.cost(rows.outputs), device=rows.outputs.device)
        return torch.cat([bank.evidence(rows.features[p], rows.outputs[p]).gather(1, columns[p]) for p in parts])

    evidence = held_out.features.new_zeros(*held_out.sample.columns.shape, 3)
    if training is not None:
        ids = cv.near_copy_ids(training.features, training.ids, training.labels)
        bank = EvidenceBank.fit(replace(training, ids=ids), gain)
        return bank, evidence if bank is None else evidence_at_columns(held_out, bank)
    # A class that only some folds' banks held would give away which fold its rows are in.
    labels, first = held_out.labels, first_with_each_id(held_out.ids)
    outside = [labels[first][~fold[first]].bincount(minlength=int(labels.max()) + 1) for fold in folds]
    common = (torch.stack(outside).amin(0) >= MIN_CLUSTER_SIZE)[labels]
    if len(labels[common].unique()) < 2:
        return None, evidence
    for fold in folds:
        if (bank := EvidenceBank.fit(held_out[common & ~fold], gain)) is None:
            return None, evidence
        evidence[fold] = evidence_at_columns(held_out[fold], bank)
    return EvidenceBank.fit(held_out[common], gain), evidence
