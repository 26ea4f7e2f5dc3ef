"""Calibration of a classifier: a temperature, or that with the evidence of the training rows' features."""

from dataclasses import replace

import torch
from torch import Tensor

from .._errors import DataError, OptionError
from .._features.centres import SMALLEST_GROUP
from .._features.sample import Sample, Table, folds, narrowed, require_rows, some
from .._kernel.terms import Family
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.predictive import Chunk, Draws
from .._methods.stage import Observed, Sets
from .._model.taps import Tapped
from .._runtime import budgets
from .._runtime.chunks import chunks
from .choice import Calibrator, Candidate
from .evidence import bank_of, evidence
from .held_out import COLUMNS, DRAWS, drawn
from .logits import Neighbours, Temperature, cross_validated, losses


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


class LabelCalibrator(Calibrator):
    def __init__(self, wanted: str, method: Method, fit: Fit, sets: Sets, one_a_row: bool):
        super().__init__(wanted)
        assert sets.held_out is not None
        self._method, self._fit, self._held_out = method, fit, sets.held_out
        self._classes, n_outputs = fit.task.family is Family.CATEGORICAL, fit.task.n_outputs
        one_label = one_a_row and (self._classes or n_outputs == 1)
        if wanted == "neighbours" and not one_label:
            raise OptionError(
                'method="neighbours" needs one label for each row, and this model predicts several, or tokens or '
                'pixels. Use method="temperature" or "auto".'
            )
        self.reads_features = one_label and wanted != "temperature"
        self._training = None if sets.training is None else Sample(sets.training, method.seed, budgets.EVIDENCE_ROWS)
        self._columns = min(n_outputs, COLUMNS) if self._classes else n_outputs
        most = budgets.CALIBRATION_DRAWS // (DRAWS * self._columns)
        self._sample = Sample(sets.held_out, method.seed, budgets.EVIDENCE_ROWS, most)

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        (kept,), tapped = observed.keep.nonzero(as_tuple=True), observed.tapped

        def units(index: Tensor) -> Table:
            at = kept[index]
            rows = {"ids": observed.ids[at // (len(observed.keep) // len(observed.ids))]}
            if self.reads_features:
                targets = observed.targets[at]
                labels = targets.argmax(1) if self._classes else targets[:, 0].round().long()
                rows |= {"features": narrowed(tapped.features[at]), "labels": labels}
                rows |= {"logits": tapped.outputs[at]} if held_out else {}
            return rows | drawn(self._method, self._fit, observed, at) if held_out else rows

        width = min(tapped.features.shape[1], budgets.FEATURES) + held_out * tapped.outputs.shape[1]
        sample = self._sample if held_out else self._training
        assert sample is not None
        sample.add(len(kept), width * self.reads_features, units)

    def candidates(self) -> dict[str, Candidate]:
        table, classes = self._sample.table(), self._classes
        require_rows("CalibrationWrapper", table.get("ids"), self._held_out, positions=True)
        rows = {name: table[name].double() for name in ("draws", "log_counts", "targets")} | {"ids": table["ids"]}
        if classes and ((rows["targets"] > 0).sum(1) <= 1).all():
            rows["labels"] = rows["targets"].argmax(1)
        form, like = Temperature(classes, self._columns), table["draws"]
        temperature, each = cross_validated(form, rows)
        found = {
            "none": Candidate({}, losses(rows, form.tensors(each.new_zeros(form.size)), classes)),
            "temperature": Candidate({name: own.to(like) for name, own in temperature.items()}, each),
        }
        if self.reads_features and (known := self._evidence(table)):
            bank, rows["evidence"] = known[0], known[1].double()
            spreads = rows["evidence"].square().mean((0, 1)).sqrt().clamp(min=1e-9) / 2
            tensors, each = cross_validated(Neighbours(classes, temperature, spreads, self._method.has_members), rows)
            found["neighbours"] = Candidate(bank | {name: own.to(like) for name, own in tensors.items()}, each)
        elif self.wanted == "neighbours":
            raise DataError(
                f'method="neighbours" needs {SMALLEST_GROUP} or more different rows of at least two classes. Pass more '
                'data, or use method="temperature".'
            )
        return found

    def _evidence(self, held_out: Table) -> tuple[Table, Tensor] | None:
        """The bank, and each held-out row's evidence from a bank that does not hold it."""

        def of(rows: Table, bank: Table) -> Tensor:
            columns = rows["columns"][..., None].expand(-1, -1, 3)
            parts = chunks(len(columns), cost=len(bank["centres"]) + 3 * rows["logits"].shape[1])
            return torch.cat(
                [evidence(rows["features"][p], rows["logits"][p], bank).gather(1, columns[p]) for p in parts]
            )

        if (bank := bank_of(self._training.table() if self._training else held_out)) is None:
            return None
        if self._training:
            return bank, of(held_out, bank)
        found = held_out["features"].new_zeros(*held_out["columns"].shape, 3)
        for fold in folds(held_out["ids"]):
            if (others := bank_of(some(held_out, ~fold))) is None:
                return None
            found[fold] = of(some(held_out, fold), others)
        return bank, found
