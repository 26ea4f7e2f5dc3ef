"""Several scores of how unusual a row is, joined into one on the scale of held-out rows.

Each score becomes −log of its tail chance. Those of the model's doubt and of its features are added as they are.
Early layers say little about an unknown class and much about a corrupted input, so they count only past their 90th
percentile, and then more. One odd value in a table, or odd colours, count only further out, and then decide alone.
The sum is put on the same scale once more.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import DataError
from .._features.centres import SMALLEST_GROUP
from .._features.dependence import folds, with_near_copies_joined
from .._features.sample import Sample, Table, require_rows, some
from .._kernel.output import UncertaintyOutput, with_fields
from .._kernel.terms import Family
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.needs import Needs
from .._methods.stage import Learner, Observed, Readings, Sets, Stage, joined
from .._model.early_layers import COLOURS, COLUMNS, INPUT, MOMENTS, TEXTURE, Site
from .._model.taps import Tapped
from .._runtime import budgets
from .._runtime.seeds import generator
from .scores import JOINT, described, reference_of, scores
from .tails import fit_tail, surprise

NAME = "novelty"
_TAIL, _FINAL_TAIL = 0.1, 0.01
_EARLY_WEIGHT = 1.5
_COLUMN_TAIL, _COLOUR_TAIL, _INPUT_WEIGHT = 0.04, 0.003, 5.0
_ENOUGH_SCORED = 2000


class Novelty(Stage):
    needs = Needs(targets=False)

    def learner(self, method: Method, inner: Sequence[Stage], fit: Fit, sets: Sets) -> Learner:
        return _Learner(fit, sets, method.seed)

    def optimism(self, fit: Fit, sets: Sets) -> float:
        return math.inf if sets.training is None else 1.0

    def reads(self, fit: Fit) -> bool:
        return True

    def read(self, tapped: Tapped, fit: Fit) -> Readings:
        tensors, names = fit.of_stage(NAME, tapped.outputs), fit.stage_metadata[NAME]["scores"]
        rows, sites = described(tapped, fit.task.family, fit.sites or []), fit.sites or []
        found = scores(rows if COLUMNS in names else _without_columns(rows), tensors)
        # An input of another width than in `fit` was no table after all, and its columns have no say.
        columns = [found[name] if name in found else torch.zeros_like(found["features"]) for name in names]
        return {NAME: _joint(torch.stack(columns, 1), names, sites, tensors)}

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        return with_fields(out, extras=out.extras | {NAME: readings[NAME]})

    def summary(self, fit: Fit) -> str:
        facts, sites = fit.stage_metadata[NAME], fit.sites or []
        what = "features" if fit.stage_metadata["layer"] else "outputs (no linear last layer was found)"
        signs = ["how flat its prediction is"] if "doubt" in facts["scores"] else []
        signs.append(f"the distance of its {what} to {len(fit.stages[f'{NAME}/centres']):,} centres of familiar rows")
        if layers := [site.operation for site in sites if site.reading in (MOMENTS, INPUT)]:
            signs.append(f"{len(layers)} early {'layers' if len(layers) > 1 else 'layer'} ({', '.join(layers)})")
        if COLUMNS in facts["scores"]:
            signs.append("each column of its input")
        if any(site.reading == COLOURS for site in sites):
            signs.append("the colours of its input")
        if any(site.reading == TEXTURE for site in sites):
            signs.append("the brightness, contrast and sharpness of its input")
        scale = f"Its scale comes from {facts['scored']:,} held-out rows, so 1 familiar row in 20 is above 3."
        if not facts["held_out"]:
            scale = (
                f"Its scale comes from {facts['scored']:,} training rows, which the model knows better than new ones, "
                "so more than 1 familiar row in 20 may be above 3. Pass validation for the true scale."
            )
        return f"Novelty: a row is judged by {'; '.join(signs)}. {scale}"


def _without_columns(rows: Table) -> Table:
    return {name: values for name, values in rows.items() if name != COLUMNS}


def _joint(found: Tensor, names: list[str], sites: list[Site], tails: Table) -> Tensor:
    """Of the scores (rows, names). Tails that are not there yet are fitted to these rows, and added."""

    def scaled(name: str, values: Tensor, rarest: float = _TAIL) -> Tensor:
        if name not in tails:
            tails[name] = torch.stack([fit_tail(column, rarest) for column in values.T])
        return surprise(values, tails[name])

    each = dict(zip(names, scaled("tails", found).unbind(1), strict=True))
    textures = [each.pop(str(number)) for number, site in enumerate(sites) if site.reading == TEXTURE]
    rarities = {str(number): _COLOUR_TAIL for number, site in enumerate(sites) if site.reading == COLOURS}
    of_inputs = [(each.pop(name), rare) for name, rare in (rarities | {COLUMNS: _COLUMN_TAIL}).items() if name in each]
    layers = [each.pop(name) for name in names if (name.isdigit() or name == JOINT) and name in each]
    early = [scaled("tail of layers", torch.stack(layers).sum(0)[:, None])[:, 0]] if layers else []
    alarms = [_EARLY_WEIGHT * (score + math.log(_TAIL)).clamp(min=0) for score in (*early, *textures)]
    alarms += [_INPUT_WEIGHT * (score + math.log(rare)).clamp(min=0) for score, rare in of_inputs]
    return scaled("tail", torch.stack([*each.values(), *alarms]).sum(0)[:, None], _FINAL_TAIL)[:, 0]


class _Learner(Learner):
    reads_early_layers = True

    def __init__(self, fit: Fit, sets: Sets, seed: int):
        self._family, self._sets = fit.task.family, sets
        each = {False: sets.training, True: sets.held_out}
        self._samples = {held_out: Sample(data, seed, budgets.NOVELTY_ROWS) for held_out, data in each.items() if data}

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        tapped = observed.tapped
        rows = described(tapped, self._family, observed.sites) | {"ids": observed.ids}
        if tapped.layout.one_a_row and (self._family is Family.CATEGORICAL or self._is_binary(tapped)):
            targets = observed.targets.nan_to_num()
            rows["classes"] = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].round().long()
        width = sum(values[0].numel() for values in rows.values())
        self._samples[held_out].add(len(observed.ids), width, lambda index: some(rows, index))

    def _is_binary(self, tapped: Tapped) -> bool:
        return self._family is Family.BERNOULLI and tapped.outputs.shape[1] == 1

    def learnt(self, fit: Fit) -> Fit:
        tables, sets = {held_out: sample.table() for held_out, sample in self._samples.items()}, self._sets
        if not all(COLUMNS in table for table in tables.values()):
            tables = {held_out: _without_columns(table) for held_out, table in tables.items()}
        familiar, judged = tables[sets.training is None], tables[sets.held_out is not None]
        require_rows("NoveltyWrapper", judged["ids"], sets.held_out or sets.first)
        joined_copies = with_near_copies_joined(familiar, familiar.get("classes"))
        needed = SMALLEST_GROUP + 2 * (judged is familiar)  # which leaves that many outside each fold
        if (count := len(joined_copies["ids"].unique())) < needed:
            raise DataError(
                f"NoveltyWrapper needs {needed} or more different rows in the {sets.first.name}, and has {count}. "
                "Near-copies, such as the frames of one video, count as one."
            )
        reference = reference_of(joined_copies)
        found = _cross_fitted(joined_copies) if judged is familiar else scores(judged, reference)
        names = [name for name in found if name != "doubt" or sets.held_out]  # a model is too sure of its training rows
        _joint(torch.stack([found[name] for name in names], 1), names, fit.sites or [], reference)
        metadata = {"scores": names, "scored": len(found["features"]), "held_out": sets.held_out is not None}
        return fit.with_stage(NAME, reference, metadata)


def _cross_fitted(rows: Table) -> Table:
    """The scores of rows against the other folds."""
    if COLUMNS in rows and _is_sorted(rows[COLUMNS]):  # then a run of rows is a range of values, and no episode
        rows = some(rows, torch.randperm(len(rows["ids"]), generator=generator(0, "folds"), device="cpu"))
    parts: list[Table] = []
    for fold in folds(rows["ids"], rows.get("classes")):
        if sum(len(part["features"]) for part in parts) < _ENOUGH_SCORED:
            parts.append(scores(some(rows, fold), reference_of(some(rows, ~fold))))
    return joined(parts)


def _is_sorted(table: Tensor) -> bool:
    """Whether the rows are in the order of a column with many values."""
    steps = table.diff(dim=0).sign()
    return bool(((steps.sum(0).abs() == steps.abs().sum(0)) & (steps.abs().mean(0) > 0.5)).any())
