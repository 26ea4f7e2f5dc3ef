"""Calibration as a stage: which methods each kind of target has, and how a call applies the chosen one.

A classifier's logits are corrected before the uncertainty is split (`label_calibration.py`), and after `adapt` they
are shifted too (`class_shift.py`). A regression's `aleatoric` is scaled after the split (`noise_calibration.py`), and
its `epistemic` grows with any novelty (`extrapolation.py`). `Family.MOMENTS` is any regression.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core.fit import Fit
from .._core.method import Method, Needs
from .._core.predictive import Chunk
from .._core.stage import Learner, PlainPass, Readings, Sets, Stage
from .._data.data import Data
from .._data.sources import Indexed
from .._errors import OptionError
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput
from .._likelihoods.poisson import Poisson
from .._model.early_layers import LayerOutputs
from .._model.task import Task
from .._runtime.state import with_dtype
from .class_shift import shift_logits
from .cross_validation import CalibrationState
from .extrapolation import with_extrapolation
from .features import sketch_features
from .label_calibration import LabelCalibrator, Softener
from .noise import with_aleatoric
from .noise_calibration import NoiseCalibrator
from .novelty import NOVELTY, NoveltyState

METHODS = {
    "temperature": "one scale",
    "class_mix": "a scale, and a bias for each class",
    "neighbours": "evidence from the nearest in-distribution rows",
    "noise": "noise that follows the input",
    "dispersion": "counts that vary more than Poisson's",
}
_CALIBRATION = "calibration"  # the key of its readings


class Calibration(Stage):
    """The stage that calibrates by `method`, which is "auto" or one of `METHODS`."""

    def __init__(self, method: str, *, required: bool):
        self._method = method
        self.needs = Needs(targets=False, validation=required)

    def reserves_held_out(self, task: Task) -> bool:
        """True for a classifier: a prior tuned on held-out rows would calibrate it by narrowing its posterior."""
        return task.family is not Family.MOMENTS

    def learner(self, method: Method, inner: Sequence[Stage], fit: Fit, sets: Sets) -> Learner | None:
        likelihood, requested, available = fit.task.likelihood, self._method, _methods_for(fit.task)
        if sets.held_out is not None and self.needs.validation:
            sets.held_out.preview()[0].required_targets()
        if requested != "auto" and requested not in available:
            raise OptionError(f'method={requested!r} does not apply to task={likelihood.name!r}. Use method="auto".')
        if not available or (requested == "auto" and method.options["noise_std"] is not None):
            return None
        held_out = sets.labelled_held_out
        if held_out is None and (likelihood.fits_noise or method.trains or not _can_show_overconfidence(sets.training)):
            return None
        if held_out is None and fit.task.family is not Family.MOMENTS:
            return Softener(method, fit, sets.first)
        layout = next(PlainPass.of(method, fit)((held_out or sets.first).preview()[0].inputs)).layout
        if fit.task.family is Family.MOMENTS:
            return NoiseCalibrator(requested, method, inner, fit, sets, layout.one_position_per_row)
        return LabelCalibrator(requested, method, fit, sets, layout.one_position_per_row)

    def optimism(self, fit: Fit, sets: Sets) -> float:
        """Return the error on new rows over that on the held-out ones. It is ∞ if those are their own neighbours."""
        if (state := fit.stage_state(CalibrationState)) is None:
            return 1.0
        return math.inf if state.method == "neighbours" and sets.training is None else state.optimism

    def reads(self, fit: Fit) -> bool:
        return chosen_method(fit) in ("neighbours", "noise")

    def read(self, layers: LayerOutputs, fit: Fit) -> Readings:
        correction, features = _correction(fit, layers.outputs.dtype), sketch_features(layers.features)
        if fit.task.family is Family.MOMENTS:
            return {_CALIBRATION: correction.local.at(features)}
        return {_CALIBRATION: correction.evidence_shift(features, layers.outputs)}

    def transform(self, chunk: Chunk, start: int, readings: Readings, fit: Fit) -> Chunk:
        if fit.task.family is Family.MOMENTS or (state := fit.stage_state(CalibrationState)) is None:
            return chunk
        state = with_dtype(state, chunk.outputs.dtype)
        if _CALIBRATION in readings:
            chunk = state.correction.apply(chunk, readings[_CALIBRATION].narrow(0, start, chunk.outputs.shape[-2]))
        elif state.correction is not None:
            chunk = state.correction.apply(chunk, evidence_shift=None)
        if state.source_shares is None or state.target_shares is None:
            return chunk
        return shift_logits(chunk, state.source_shares, state.target_shares)

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        if fit.task.family is not Family.MOMENTS:
            return out
        layout, novelty = fit.task.layout(out.prediction.shape), readings.get(NOVELTY)
        if (correction := _correction(fit, out.total.dtype)) is not None:
            aleatoric = correction.apply(layout.flatten(out.aleatoric), readings.get(_CALIBRATION), novelty)
            out = with_aleatoric(out, layout.restore(aleatoric).contiguous())
        state = fit.stage_state(NoveltyState)
        if novelty is None or state is None or state.targets is None:
            return out
        return with_extrapolation(out, novelty, state.targets, layout)

    def summary(self, fit: Fit) -> str:
        if (state := fit.stage_state(CalibrationState)) is None:
            return (
                "Calibration: left out. It needs held-out rows with targets, and does not apply to quantiles or a "
                "given noise_std."
            )
        method, nll = state.method, state.nll
        if not any(nll.values()):
            return "Calibration: none, since the labelled rows gave it nothing to learn, as when all have one class."
        choice = "none, as nothing clearly helped" if method == "none" else f"{method} ({METHODS[method]})"
        if not state.held_out:
            return (
                f"Calibration: {choice}, since the model is overconfident on {state.n_positions:,} predictions for its "
                "labelled training rows. Pass validation for a full calibration."
            )
        others = [f"{value:.4g} with {name}" for name, value in nll.items() if name not in ("none", method)]
        against = ", against " + " and ".join(others) if others else ""
        change = "is" if method == "none" else f"goes from {nll['none']:.4g} to"
        passed_over = self._method == "auto" and nll[method] > min(nll.values())
        reason = " The lowest did not win by enough to rule out chance." if passed_over else ""
        adapted = "" if state.target_shares is None else " It was then adapted to the mix in class_shares_."
        return (
            f"Calibration: {choice}. By cross-validation on {state.n_positions:,} held-out predictions, the NLL "
            f"{change} {nll[method]:.4g}{against}.{reason}{adapted}"
        )


def chosen_method(fit: Fit) -> str | None:
    """Return the name of the fit's calibration, or `None` if calibration was left out."""
    state = fit.stage_state(CalibrationState)
    return None if state is None else state.method


def _correction(fit: Fit, dtype: torch.dtype) -> Any:
    """Return the fit's `LogitCorrection` or `NoiseScaling`, or `None` if it changes nothing."""
    state = fit.stage_state(CalibrationState)
    return None if state is None else with_dtype(state, dtype).correction


def _methods_for(task: Task) -> tuple[str, ...]:
    likelihood = task.likelihood
    if task.family is not Family.MOMENTS:
        return "temperature", "class_mix", "neighbours"
    if isinstance(likelihood, Poisson):
        return ("dispersion",)
    has_noise = likelihood.predicts_the_mean and (likelihood.fits_noise or likelihood.predicts_noise)
    return ("temperature", "noise") if has_noise else ()


def _can_show_overconfidence(training: Data | None) -> bool:
    """Whether the rows are labelled, repeatable and not augmented, which would make them harder than real inputs."""
    if training is None or not (training.has_targets and training.is_repeatable):
        return False
    if isinstance(source := training.source, Indexed):  # one loader reads both: a new one would seed its workers alike
        twice = list(training.read_groups(source.groups[:1] * 2))
    else:
        twice = [batch for _ in range(2) for _, _, batch in itertools.islice(training.stream(generator=None), 1)]
    is_augmented = len(twice) == 2 and not twice[0].has_same_values(twice[1])
    return not any(training.ranks.gather("the augmentation", is_augmented))
