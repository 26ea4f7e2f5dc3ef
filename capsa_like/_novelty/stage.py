"""Several scores of how unusual a row is, joined into one on the scale of held-out rows.

Each score becomes −log of its tail chance. Those of the model's doubt and of its features are added as they are.
Early layers say little about an unknown class and much about a damaged input, so they count only past their 90th
percentile, and then more. The sum is put on the same scale once more.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import DataError
from .._features.centres import SMALLEST_GROUP
from .._features.sample import Sample, Table, folds, require_rows, some
from .._kernel.output import UncertaintyOutput, with_fields
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.needs import Needs
from .._methods.stage import Learner, Observed, Readings, Sets, Stage, joined
from .._model.early_layers import TEXTURE, Site
from .._model.taps import Tapped
from .._runtime import budgets
from .scores import described, reference_of, scores
from .tails import fit_tail, surprise

NAME = "novelty"
_TAIL, _FINAL_TAIL = 0.1, 0.01
_EARLY_WEIGHT = 1.5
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
        found = scores(described(tapped, fit.task.family), tensors)
        return {NAME: _joint(torch.stack([found[name] for name in names], 1), names, fit.sites or [], tensors)}

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        return with_fields(out, extras=out.extras | {NAME: readings[NAME]})

    def summary(self, fit: Fit) -> str:
        own, sites = fit.stage_metadata[NAME], fit.sites or []
        layers = [site.operation for site in sites if site.reading != TEXTURE]
        what = "features" if fit.stage_metadata["layer"] else "outputs (no linear last layer was found)"
        signs = [
            *["how flat its prediction is"] * ("doubt" in own["scores"]),
            f"the distance of its {what} to {len(fit.stages[f'{NAME}/centres']):,} centres of familiar rows",
            *[f"{len(layers)} early layer{'s' * (len(layers) > 1)} ({', '.join(layers)})"] * bool(layers),
            *["the brightness, contrast and sharpness of its input"] * (len(layers) < len(sites)),
        ]
        scale = f"Its scale comes from {own['scored']:,} held-out rows, so 1 familiar row in 20 is above 3."
        if not own["held_out"]:
            scale = (
                f"Its scale comes from {own['scored']:,} training rows, which the model knows better than new ones, so "
                "more than 1 familiar row in 20 may be above 3. Pass validation for the true scale."
            )
        return f"Novelty: a row is judged by {'; '.join(signs)}. {scale}"


def _joint(found: Tensor, names: list[str], sites: list[Site], tails: Table) -> Tensor:
    """Of the scores (rows, names). Tails that are not there yet are fitted to these rows, and added."""

    def scaled(name: str, values: Tensor, rarest: float = _TAIL) -> Tensor:
        if name not in tails:
            tails[name] = torch.stack([fit_tail(column, rarest) for column in values.T])
        return surprise(values, tails[name])

    each = dict(zip(names, scaled("tails", found).unbind(1), strict=True))
    textures = [each.pop(str(number)) for number, site in enumerate(sites) if site.reading == TEXTURE]
    layers = [each.pop(name) for name in names if name.isdigit() and name in each]
    early = [scaled("tail of layers", torch.stack(layers).sum(0)[:, None])[:, 0]] if layers else []
    alarms = [_EARLY_WEIGHT * (own + math.log(_TAIL)).clamp(min=0) for own in (*early, *textures)]
    return scaled("tail", torch.stack([*each.values(), *alarms]).sum(0)[:, None], _FINAL_TAIL)[:, 0]


class _Learner(Learner):
    reads_early_layers = True

    def __init__(self, fit: Fit, sets: Sets, seed: int):
        self._family, self._sets = fit.task.family, sets
        each = {False: sets.training, True: sets.held_out}
        self._samples = {held_out: Sample(data, seed, budgets.NOVELTY_ROWS) for held_out, data in each.items() if data}

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        rows = described(observed.tapped, self._family) | {"ids": observed.ids}
        width = sum(own[0].numel() for own in rows.values())
        self._samples[held_out].add(len(observed.ids), width, lambda index: some(rows, index))

    def learnt(self, fit: Fit) -> Fit:
        tables, sets = {held_out: sample.table() for held_out, sample in self._samples.items()}, self._sets
        familiar, judged = tables[sets.training is None], tables[sets.held_out is not None]
        require_rows("NoveltyWrapper", judged["ids"], sets.held_out or sets.first)
        if (count := len(familiar["ids"].unique())) < SMALLEST_GROUP:
            raise DataError(f"NoveltyWrapper needs {SMALLEST_GROUP} or more different training rows, and has {count}.")
        reference = reference_of(familiar)
        found = _cross_fitted(familiar) if judged is familiar else scores(judged, reference)
        names = [name for name in found if name != "doubt" or sets.held_out]  # a model is too sure of its training rows
        _joint(torch.stack([found[name] for name in names], 1), names, fit.sites or [], reference)
        metadata = {"scores": names, "scored": len(found["features"]), "held_out": sets.held_out is not None}
        return fit.with_stage(NAME, reference, metadata)


def _cross_fitted(rows: Table) -> Table:
    """The scores of rows against the other folds."""
    parts: list[Table] = []
    for fold in folds(rows["ids"]):
        if sum(len(part["features"]) for part in parts) < _ENOUGH_SCORED:
            parts.append(scores(some(rows, fold), reference_of(some(rows, ~fold))))
    return joined(parts)
