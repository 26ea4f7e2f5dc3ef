"""Calibration as a stage: what it learns for each kind of target, and how a call applies that."""

import math
from collections.abc import Sequence

from .._core.fit import Fit
from .._core.method import Method, Needs
from .._core.predictive import Chunk
from .._core.stage import Learner, PlainPass, Readings, Sets, Stage
from .._data.data import Data
from .._errors import OptionError
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput, with_fields
from .._likelihoods.poisson import Poisson
from .._model.shared_pass import Tapped
from .._model.task import Task
from .features import narrowed
from .label_calibration import LabelCalibrator, Softener, is_augmented, shift_of, transformed
from .logit_scaling import COUNT, NAME
from .noise_calibration import NoiseCalibrator, factor_of, for_unfamiliar_rows

METHODS = {
    "temperature": "one scale",
    "class_mix": "a scale, and a bias for each class",
    "neighbours": "evidence from the nearest familiar rows",
    "noise": "noise that follows the input",
    "dispersion": "counts that vary more than Poisson's",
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
        if sets.held_out is not None and self.needs.validation:
            sets.held_out.preview()[0].required_targets()
        if wanted != "auto" and wanted not in _methods_for(fit.task):
            raise OptionError(f'method={wanted!r} does not apply to task={likelihood.name!r}. Use method="auto".')
        if not _methods_for(fit.task) or (wanted == "auto" and method.options["noise_std"] is not None):
            return None
        held_out = sets.labelled_held_out
        if held_out is None and (likelihood.fits_noise or method.trains or not _may_soften(sets.training)):
            return None
        if held_out is None and fit.task.family is not Family.MOMENTS:
            return Softener(method, fit, sets.first)
        layout = next(PlainPass.of(method, fit)((held_out or sets.first).preview()[0].inputs)).layout
        if fit.task.family is Family.MOMENTS:
            return NoiseCalibrator(wanted, method, inner, fit, sets, layout.one_a_row)
        return LabelCalibrator(wanted, method, fit, sets, layout.one_a_row)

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
        positions, n_outputs = chunk.outputs.shape[-2:]
        shift = tensors["shift"]
        if len(shift) not in (1, n_outputs):  # a call with another number of choices, which have no fixed classes
            shift = shift.new_zeros(1)
        if NAME in readings:
            shift = shift + readings[NAME].narrow(0, start, positions)
        return transformed(chunk, tensors["gain"], shift)

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        if fit.task.family is not Family.MOMENTS or chosen(fit) in (None, "none"):
            return out
        layout, tensors = fit.task.layout(out.prediction.shape), fit.of_stage(NAME, out.total)
        noise, factor = layout.flatten(out.aleatoric), tensors["gain"]
        if chosen(fit) == "dispersion":
            factor = factor + tensors["quadratic"] * noise
        elif NAME in readings and "novelty" in readings:
            factor = factor * for_unfamiliar_rows(readings[NAME], readings["novelty"], tensors)
        elif NAME in readings:
            factor = factor * readings[NAME]
        aleatoric = layout.restore(noise * factor).contiguous()
        return with_fields(out, aleatoric=aleatoric, total=aleatoric + out.epistemic)

    def summary(self, fit: Fit) -> str:
        if (method := chosen(fit)) is None:
            return (
                "Calibration: left out. It needs held-out rows with targets, and does not apply to quantiles or a "
                "given noise_std."
            )
        nll, count = fit.stage_metadata[NAME]["nll"], fit.stage_metadata[NAME][COUNT]
        if not fit.stage_metadata[NAME].get("held_out", True):
            return (
                f"Calibration: {method} ({METHODS[method]}), since the model is overconfident on {count:,} predictions "
                "for its labelled training rows. Pass validation for a full calibration."
            )
        what = "none, as nothing helped" if method == "none" else f"{method} ({METHODS[method]})"
        others = [f"{value:.4g} with {name}" for name, value in nll.items() if name not in ("none", method)]
        against = ", against " + " and ".join(others) if others else ""
        gained = "is" if method == "none" else f"goes from {nll['none']:.4g} to"
        return (
            f"Calibration: {what}. By cross-validation on {count:,} held-out predictions, the NLL {gained} "
            f"{nll[method]:.4g}{against}."
        )


def _methods_for(task: Task) -> tuple[str, ...]:
    likelihood = task.likelihood
    if task.family is not Family.MOMENTS:
        return "temperature", "class_mix", "neighbours"
    if isinstance(likelihood, Poisson):
        return ("dispersion",)
    noisy = likelihood.predicts_the_mean and (likelihood.fits_noise or likelihood.predicts_noise)
    return ("temperature", "noise") if noisy else ()


def _may_soften(training: Data | None) -> bool:
    """Whether these rows can show overconfidence. Augmented ones cannot, since they are harder than real inputs."""
    return training is not None and training.has_targets and training.repeats and not is_augmented(training)
