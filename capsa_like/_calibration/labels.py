"""Calibration of a classifier on held-out rows: a temperature, the class mix, and evidence from the features."""

from dataclasses import replace

import torch
from torch import Tensor

from .._errors import DataError, OptionError
from .._features.centres import SMALLEST_GROUP, first_of_each
from .._features.dependence import folds, with_near_copies_joined, without_near_copies
from .._features.sample import Sample, Table, narrowed, require_rows, some
from .._kernel.terms import Family
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.predictive import Chunk, Draws
from .._methods.stage import Learner, Observed, Sets
from .._model.taps import Tapped
from .._runtime import budgets
from .._runtime.chunks import chunks
from .choice import Candidate, best_of, with_choice
from .class_mix import class_mixes, may_need_biases, shifted_from
from .evidence import bank_of, evidence
from .held_out import COLUMNS, DRAWS, drawn, ready_to_fit, without_lacking
from .logits import Neighbours, Temperature, best_log_gain, cross_validated, label_losses, losses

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
