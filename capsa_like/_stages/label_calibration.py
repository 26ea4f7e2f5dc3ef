"""A temperature from labelled rows that were not given as held out, which may soften a classifier and never sharpen it.

A model is not overconfident on rows that it was trained on, so such rows must be new to it. Wrong labels look like
overconfidence too, so the temperature is fitted together with their share, and applied alone.

Calibration of a classifier on held-out rows: a temperature, the class mix, and evidence from the features.

A bias for each class, where the held-out rows have another class mix than the model expects.

What the training rows' features say of a new row's class, apart from the model's last layer.

Features are centred and scaled to unit length. The evidence is each class's log density under Gaussians with one
covariance, and the cosine to its nearest centre once the spread within classes is partly whitened away.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method
from .._core.predictive import Chunk, Draws
from .._core.stage import Learner, Observed, Sets
from .._data.data import Data
from .._data.sources import Indexed
from .._errors import DataError, OptionError
from .._kernel.decomposition import Family
from .._model.shared_pass import Tapped
from .._runtime import budgets
from .._runtime.budgets import chunks
from .features import (
    FEWEST_HELD_OUT,
    SMALLEST_GROUP,
    Sample,
    Table,
    centres,
    covariance,
    design_effect,
    first_of_each,
    folds,
    group_size,
    narrowed,
    require_rows,
    some,
    whitening,
    with_near_copies_joined,
    without_near_copies,
)
from .logit_scaling import (
    COLUMNS,
    DRAWS,
    Candidate,
    ClassMix,
    Neighbours,
    Temperature,
    WrongLabels,
    best_log_gain,
    best_of,
    by_class,
    calibrated,
    cross_validated,
    drawn,
    label_losses,
    log_mean,
    losses,
    minimum,
    ready_to_fit,
    with_choice,
    without_lacking,
)

_GAUSSIAN_SHRINKAGE, _COSINE_SHRINKAGE = 0.3, 0.7  # chosen on the six classifiers of benchmarks/trust.py
_LOWEST = -100.0  # log probability. A masked class has −∞


def bank_of(rows: Table) -> Table | None:
    """From "features", "labels" and "ids". `None` unless two classes have enough rows for a centre."""
    rows = some(rows, first_of_each(rows["ids"]))
    classes, counts = rows["labels"].unique(return_counts=True)
    classes = classes[counts >= SMALLEST_GROUP]
    if len(classes) < 2:
        return None
    known, origin = torch.isin(rows["labels"], classes), rows["features"].mean(0)
    unit, labels = F.normalize(rows["features"][known] - origin), torch.searchsorted(classes, rows["labels"][known])
    counts, middle = labels.bincount(), unit.mean(0)
    means = unit.new_zeros(len(classes), unit.shape[1]).index_add_(0, labels, unit) / counts[:, None]
    within = covariance(unit - means[labels])
    root, metric = (whitening(within, shrinkage).to(unit) for shrinkage in (_GAUSSIAN_SHRINKAGE, _COSINE_SHRINKAGE))
    points = F.normalize((unit - middle) @ metric)[labels.argsort(stable=True)].split(counts.tolist())
    each = [centres(own, group_size(len(unit))) for own in points]
    owners = torch.repeat_interleave(labels.new_tensor(list(map(len, each))))
    whitened = (means - middle) @ root
    gaussians = {"weights": root @ whitened.T, "biases": -whitened.square().sum(1) / 2}
    neighbours = {"metric": metric, "centres": torch.cat(each), "owners": owners}
    return {"classes": classes, "origin": origin, "middle": middle} | gaussians | neighbours


def evidence(features: Tensor, logits: Tensor, bank: Table) -> Tensor:
    """(P, C, 3): the model's own log probabilities, and the two kinds of evidence. A lone logit is two classes.

    A class that is not in the bank takes the values of the likeliest one that is, so its odds against that stay.
    """
    if lone := logits.shape[1] == 1:
        logits = F.pad(logits, (1, 0))
    unit, classes = F.normalize(features - bank["origin"]) - bank["middle"], bank["classes"]
    gaussian, cosines = unit @ bank["weights"] + bank["biases"], F.normalize(unit @ bank["metric"]) @ bank["centres"].T
    nearest = torch.full_like(gaussian, -2).scatter_reduce(1, bank["owners"].expand_as(cosines), cosines, "amax")
    if "logit scale" in bank:  # the temperature's gain, which fits before format 6 lack
        logits = logits * bank["logit scale"]
    own = logits.log_softmax(1).clamp(min=_LOWEST)[:, classes]
    terms = torch.stack([own, gaussian, nearest], -1)
    terms = terms - terms.gather(1, own.argmax(1)[:, None, None].expand(-1, 1, 3))
    if len(classes) < logits.shape[1]:
        terms = terms.new_zeros(*logits.shape, 3).index_copy(1, classes, terms)
    return terms[:, 1:] - terms[:, :1] if lone else terms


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


_NATS, _FEW_ROWS = 2.0, 150  # a candidate has to win by 2 + 150 / rows nats: on few rows, a lucky one does more harm
_SOFTENING_NATS = 2.5  # the most that is asked of a temperature which only softens, as that risks little
_NEGLIGIBLE_OPTIMISM = 1.01


def shift_of(tapped: Tapped, tensors: Table) -> Tensor:
    """What the evidence adds to the logits, (P, C)."""
    features, logits = narrowed(tapped.features), tapped.outputs
    parts = chunks(logits.shape[0], cost=len(tensors["centres"]) + 3 * logits.shape[1], budget=budgets.LARGE_CHUNK)
    return torch.cat([evidence(features[part], logits[part], tensors) @ tensors["coefficients"] for part in parts])


def transformed(chunk: Chunk, gain: Tensor, shift: Tensor) -> Chunk:
    outputs = torch.addcmul(shift, gain, chunk.outputs)
    if isinstance(chunk, Draws):
        return replace(chunk, outputs=outputs)
    return replace(chunk, outputs=outputs, covariance=chunk.covariance.scaled(gain))


class LabelCalibrator(Learner):
    def __init__(self, wanted: str, method: Method, fit: Fit, sets: Sets, one_a_row: bool):
        assert sets.held_out is not None
        self._wanted, self._method, self._fit, self._held_out = wanted, method, fit, sets.held_out
        self._classes, self._n_outputs = fit.task.family is Family.CATEGORICAL, fit.task.n_outputs
        self._one_a_row, one_label = one_a_row, one_a_row and (self._classes or self._n_outputs == 1)
        if wanted == "neighbours" and not one_label:
            raise OptionError(
                'method="neighbours" needs one label for each row, and this model predicts several, or tokens or '
                'pixels. Use method="temperature" or "auto".'
            )
        self._fixed_classes = self._classes and not fit.task.likelihood.classes_vary
        if wanted == "class_mix" and not self._fixed_classes:
            raise OptionError('method="class_mix" is for a fixed set of classes. Use method="temperature" or "auto".')
        self.reads_features = self.reads_training = one_label and wanted in ("auto", "neighbours")
        self._training = None if sets.training is None else Sample(sets.training, method.seed, budgets.EVIDENCE_ROWS)
        self._columns = min(self._n_outputs, COLUMNS) if self._classes else self._n_outputs
        most = budgets.CALIBRATION_DRAWS // (DRAWS * self._columns)
        self._sample = Sample(sets.held_out, method.seed, budgets.EVIDENCE_ROWS, most)

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        (kept,), tapped = observed.keep.nonzero(as_tuple=True), observed.tapped

        def units(index: Tensor) -> Table:
            at = kept[index]
            rows, targets = {"ids": observed.ids_at(at)}, observed.targets[at]
            if self._one_a_row:
                rows["labels"] = targets.argmax(1) if self._classes else targets[:, 0].nan_to_num().round().long()
            if self.reads_features:
                rows["features"] = narrowed(tapped.features[at])
                rows |= {"logits": tapped.outputs[at]} if held_out else {}
            return rows | drawn(self._method, self._fit, observed, at) if held_out else rows

        width = min(tapped.features.shape[1], budgets.FEATURES) + held_out * tapped.outputs.shape[1]
        sample = self._sample if held_out else self._training
        assert sample is not None
        sample.add(len(kept), width * self.reads_features, units)

    def learnt(self, fit: Fit) -> Fit:
        table, classes = self._sample.table(), self._classes
        require_rows("CalibrationWrapper", table.get("ids"), self._held_out, positions=True)
        table = without_near_copies(table, table["labels"]) if "features" in table else table
        labels = table.get("labels")
        masks, rows = folds(table["ids"], labels), ready_to_fit(table, classes)
        rows = rows if fit.task.likelihood.classes_vary else without_lacking(rows, classes)
        form = Temperature(classes, self._columns)
        found = {"none": Candidate({}, losses(rows, form.tensors(rows["draws"].new_zeros(form.size)), classes))}
        tensors, by_fold = cross_validated(form, rows, masks, best_log_gain(rows, classes))
        found["temperature"] = _candidate(rows, masks, tensors, by_fold, classes)
        training = self._training.table() if self._training and self.reads_training else None
        if self._fixed_classes and (mixed := self._class_mix(table, rows, masks, tensors, training)):
            found["class_mix"], mix = mixed
            tensors, by_fold = mix if best_of(found, table["ids"], labels) == "class_mix" else (tensors, by_fold)
        if self.reads_features and (known := self._evidence(training, table, masks, tensors["gain"])):
            found["neighbours"] = self._neighbours(rows, masks, tensors, by_fold, *known)
        elif self._wanted == "neighbours":
            raise DataError(
                f'method="neighbours" needs {SMALLEST_GROUP} or more different rows of at least two classes. Pass more '
                'data, or use method="temperature".'
            )
        chosen = best_of(found, table["ids"], labels) if self._wanted == "auto" else self._wanted
        return with_choice(fit, found, chosen, table["draws"], held_out=True)

    def _class_mix(
        self, table: Table, rows: Table, masks: list[Tensor], temperature: Table, training: Table | None
    ) -> tuple[Candidate, tuple[Table, list[Table]]] | None:
        """The candidate, with its tensors for all rows and by fold. `None` if nothing suggests another class mix."""
        before = None
        if training is not None:
            before = shifted_from(training["labels"], table["labels"], table["ids"], self._n_outputs)
        suggested = before is not None or may_need_biases(rows, temperature, self._n_outputs)
        if self._wanted == "temperature" or not (suggested or self._wanted == "class_mix"):
            return None
        mixes = class_mixes(rows, masks, temperature, self._n_outputs, before)
        each = ((_candidate(rows, masks, *mix, True), mix) for mix in mixes)
        candidate, mix = min(each, key=lambda pair: float(pair[0].losses.sum()))
        return candidate if before is None else candidate._replace(nats=-_NATS), mix  # it then only must not lose

    def _neighbours(
        self, rows: Table, masks: list[Tensor], base: Table, by_fold: list[Table], bank: Table, terms: Tensor
    ) -> Candidate:
        """Evidence on top of the `base` calibration. Each row takes its shift from the other folds."""
        shift = torch.zeros_like(rows["targets"])
        for fold, of_others in zip(masks, by_fold, strict=True):
            shift[fold] = of_others["shift"].expand(self._n_outputs)[rows["columns"][fold]]
        with_evidence = rows | {"base shift": shift, "evidence": terms.double()}
        spreads = terms.double().square().mean((0, 1)).sqrt().clamp(min=1e-9) / 2
        form = Neighbours(self._classes, base["gain"], spreads, self._method.has_members, self._training is None)
        tensors, each = cross_validated(form, with_evidence, masks)
        found = _candidate(with_evidence, masks, tensors, each, self._classes)
        shift = tensors["shift"] + tensors.pop("base weight") * base["shift"]
        tensors = bank | tensors | {"shift": shift}
        optimism = _candidate(rows, masks, base, by_fold, self._classes).optimism
        # Evidence from training rows helps most real models, so on many rows it only must not clearly lose.
        nats = 3 * _FEW_ROWS / len(terms) - _NATS if self._training else found.nats
        return found._replace(tensors=tensors, nats=nats, optimism=optimism)

    def _evidence(
        self, training: Table | None, held_out: Table, masks: list[Tensor], gain: Tensor
    ) -> tuple[Table, Tensor] | None:
        """The bank, and each held-out row's evidence from a bank that does not hold it."""
        scale = {"logit scale": gain.to(held_out["logits"])}

        def of(rows: Table, bank: Table) -> Tensor:
            columns = rows["columns"][..., None].expand(-1, -1, 3)
            parts = chunks(len(columns), cost=len(bank["centres"]) + 3 * rows["logits"].shape[1])
            return torch.cat(
                [evidence(rows["features"][p], rows["logits"][p], bank | scale).gather(1, columns[p]) for p in parts]
            )

        if training is not None:
            bank = bank_of(with_near_copies_joined(training, training["labels"]))
            return None if bank is None else (bank | scale, of(held_out, bank))
        # A class that only some folds' banks held would give away which fold its rows are in.
        labels, first = held_out["labels"], first_of_each(held_out["ids"])
        outside = [labels[first][~fold[first]].bincount(minlength=int(labels.max()) + 1) for fold in masks]
        common = (torch.stack(outside).amin(0) >= SMALLEST_GROUP)[labels]
        if len(labels[common].unique()) < 2 or (bank := bank_of(some(held_out, common))) is None:
            return None
        found = held_out["features"].new_zeros(*held_out["columns"].shape, 3)
        for fold in masks:
            if (others := bank_of(some(held_out, common & ~fold))) is None:
                return None
            found[fold] = of(some(held_out, fold), others)
        return bank | scale, found


def _candidate(rows: Table, masks: list[Tensor], tensors: Table, by_fold: list[Table], classes: bool) -> Candidate:
    """`by_fold` has the tensors that the rows outside each fold give."""
    fitted = label_losses(rows, tensors, classes)
    crossed = torch.empty_like(fitted)
    for fold, of_others in zip(masks, by_fold, strict=True):
        crossed[fold] = label_losses(some(rows, fold), of_others, classes)
    optimism = 1.0
    if len(tensors["shift"]) > 1:  # a shift for each class or label lowers the very scores that set a rule's threshold
        kinds = [rows["targets"].sum(1) > 0] if classes else [rows["targets"] > 0.5, rows["targets"] <= 0.5]
        optimism = max(
            (_high_score(crossed[kind]) / _high_score(fitted[kind]) for kind in kinds if kind.any()), default=1
        )
    nats = _NATS + _FEW_ROWS / len(crossed)
    if tensors.keys() == {"gain", "shift"} and len(tensors["shift"]) == 1 and tensors["gain"] < 1:
        nats = min(nats, _SOFTENING_NATS)
    return Candidate(tensors, crossed.sum(1), nats, optimism=optimism if optimism > _NEGLIGIBLE_OPTIMISM else 1.0)


def _high_score(scores: Tensor) -> float:
    """The mean of the quantiles that rules usually take."""
    return float(scores.flatten().quantile(scores.new_tensor([0.8, 0.85, 0.9, 0.95])).mean()) + 1e-3


_OVERCONFIDENT_NATS = 3.0  # by which the temperature has to raise the likelihood


class Softener(Learner):
    reads_features = False

    def __init__(self, method: Method, fit: Fit, training: Data):
        self._fit, self._classes = fit, fit.task.family is Family.CATEGORICAL
        self._members = method if method.has_members else None  # other draws are centred on the model's own output
        columns = min(fit.task.n_outputs, COLUMNS) if self._classes else fit.task.n_outputs
        self._sample = Sample(training, method.seed, 1, budgets.CALIBRATION_DRAWS // (DRAWS * max(columns, 8)))

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        (kept,) = observed.keep.nonzero(as_tuple=True)

        def units(index: Tensor) -> Table:
            return {"ids": observed.ids_at(kept[index])} | drawn(self._members, self._fit, observed, kept[index])

        if not held_out:
            self._sample.add(len(kept), 0, units)

    def learnt(self, fit: Fit) -> Fit:
        table, classes = self._sample.table(), self._classes
        if len(table["ids"]) < FEWEST_HELD_OUT:
            return fit
        rows = ready_to_fit(table, classes)
        rows = rows if fit.task.likelihood.classes_vary else without_lacking(rows, classes)
        if (start := best_log_gain(rows, classes)) > 0:
            return fit
        fixed, free = WrongLabels(classes, free_gain=False), WrongLabels(classes, free_gain=True)
        softened = free.tensors(minimum(free, rows, start))
        if math.log(softened["gain"]) >= 0:
            return fit
        found = {
            "none": Candidate({}, losses(rows, fixed.tensors(minimum(fixed, rows, 0)), classes)),
            "temperature": Candidate(
                {name: softened[name] for name in ("gain", "shift")},
                losses(rows, softened, classes),
                _OVERCONFIDENT_NATS,
            ),
        }
        return with_choice(fit, found, best_of(found, table["ids"]), table["draws"], held_out=False)


def is_augmented(data: Data) -> bool:
    """Whether the first batch differs when it is read again, on any rank."""
    source = data.source
    if isinstance(source, Indexed):  # one loader reads both, since a new one would seed its workers alike
        first = list(data.picked(source.groups[:1] * 2))
    else:
        first = [batch for _ in range(2) for _, _, batch in itertools.islice(data.stream(None), 1)]
    return any(data.ranks.gather("the augmentation", len(first) == 2 and not first[0].holds_the_same(first[1])))
