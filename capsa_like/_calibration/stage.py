"""Calibration as a stage: what it learns for each kind of target, and how a call applies that."""

import math
from collections.abc import Sequence

from .._errors import OptionError
from .._features.sample import narrowed
from .._kernel.output import UncertaintyOutput, with_fields
from .._kernel.terms import Family
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.needs import Needs
from .._methods.plain import PlainPass
from .._methods.predictive import Chunk
from .._methods.stage import Learner, Readings, Sets, Stage
from .._model.taps import Tapped
from .._model.task import Task
from .choice import COUNT, NAME
from .labels import LabelCalibrator, shift_of, transformed
from .noise import NoiseCalibrator, factor_of

METHODS = {
    "temperature": "one scale",
    "neighbours": "evidence from the nearest familiar rows",
    "noise": "noise that follows the input",
}


def chosen(fit: Fit) -> str | None:
    """`None` if calibration was left out."""
    return fit.stage_metadata[NAME]["method"] if NAME in fit.stage_metadata else None


class Calibration(Stage):
    def __init__(self, wanted: str, *, required: bool):
        self._wanted, self.needs = wanted, Needs(targets=False, validation=required)

    def reserves_held_out(self, task: Task) -> bool:
        """A prior that was tuned on them would buy calibration with a narrow posterior."""
        return task.family is not Family.MOMENTS

    def learner(self, method: Method, inner: Sequence[Stage], fit: Fit, sets: Sets) -> Learner | None:
        likelihood, wanted = fit.task.likelihood, self._wanted
        if sets.held_out is None or not (sets.held_out.has_targets or self.needs.validation):
            return None
        (first := sets.held_out.preview()[0]).required_targets()
        noisy = likelihood.predicts_the_mean and (likelihood.fits_noise or likelihood.predicts_noise)
        if fit.task.family is not Family.MOMENTS and wanted != "noise":
            layout = next(PlainPass.of(method, fit)(first.inputs)).layout
            return LabelCalibrator(wanted, method, fit, sets, layout.one_a_row)
        if noisy and wanted != "neighbours":
            stated = wanted == "auto" and method.options["noise_std"] is not None
            return None if stated else NoiseCalibrator(wanted, method, inner, fit, sets)
        if wanted != "auto":
            raise OptionError(f'method={wanted!r} does not apply to task={likelihood.name!r}. Use method="auto".')
        return None

    def optimism(self, fit: Fit, sets: Sets) -> float:
        if chosen(fit) == "neighbours" and sets.training is None:
            return math.inf
        return fit.stage_metadata[NAME]["optimism"] if chosen(fit) else 1.0

    def reads(self, fit: Fit) -> bool:
        return chosen(fit) in ("neighbours", "noise")

    def read(self, tapped: Tapped, fit: Fit) -> Readings:
        tensors = fit.of_stage(NAME, tapped.outputs)
        if chosen(fit) == "noise":
            return {NAME: factor_of(narrowed(tapped.features), tensors)}
        return {NAME: shift_of(tapped, tensors)}

    def transform(self, chunk: Chunk, start: int, readings: Readings, fit: Fit) -> Chunk:
        if fit.task.family is Family.MOMENTS or chosen(fit) in (None, "none"):
            return chunk
        tensors = fit.of_stage(NAME, chunk.outputs)
        shift = tensors["shift"] + (readings[NAME].narrow(0, start, chunk.outputs.shape[-2]) if NAME in readings else 0)
        return transformed(chunk, tensors["gain"], shift)

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        if fit.task.family is not Family.MOMENTS or chosen(fit) in (None, "none"):
            return out
        layout, factor = fit.task.layout(out.prediction.shape), fit.of_stage(NAME, out.total)["gain"]
        aleatoric = layout.restore(layout.flatten(out.aleatoric) * (factor * readings.get(NAME, 1))).contiguous()
        return with_fields(out, aleatoric=aleatoric, total=aleatoric + out.epistemic)

    def summary(self, fit: Fit) -> str:
        if (method := chosen(fit)) is None:
            return (
                "Calibration: left out. It needs held-out rows with targets, and does not apply to counts, quantiles "
                "or a given noise_std."
            )
        own = fit.stage_metadata[NAME]
        what = "none, as nothing helped" if method == "none" else f"{method} ({METHODS[method]})"
        others = [f"{nll:.4g} with {name}" for name, nll in own["nll"].items() if name not in ("none", method)]
        against = ", against " + " and ".join(others) if others else ""
        gained = "is" if method == "none" else f"goes from {own['nll']['none']:.4g} to"
        return (
            f"Calibration: {what}. By cross-validation on {own[COUNT]:,} held-out predictions, the NLL {gained} "
            f"{own['nll'][method]:.4g}{against}."
        )
