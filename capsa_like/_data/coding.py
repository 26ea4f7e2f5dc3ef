"""Whether the validation targets are coded as the training targets are. Calibration would learn a mistake in that."""

import torch
from torch import Tensor

from .._errors import DataError
from .._kernel.terms import Family
from .._model.task import Task
from .._runtime.ranks import Ranks

_LEAST_KAPPA = 0.3  # on the training rows, for the model to have any skill
_STANDARD_ERRORS = 4.0
_SCALE = 30.0  # times the training targets' deviation, past which an error is one of units


class Agreement:
    """Sums over a pass that tell how well the model's outputs agree with the targets."""

    def __init__(self, task: Task):
        self._labels = task.family is not Family.MOMENTS and not task.likelihood.classes_vary
        self._real = task.likelihood.predicts_the_mean and task.likelihood.in_target_units
        self._classes, self._width = task.family is Family.CATEGORICAL, task.n_outputs
        self.sums = torch.zeros(4, task.n_outputs, dtype=torch.float64, device="cpu")
        """For each output: the count, Σ y, and then Σ ŷ and Σ ŷy of labels, or Σ y² and Σ (ŷ − y)² of real targets."""

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        """Both are (P, C)."""
        if outputs.shape[1] != self._width or not (self._labels or self._real):
            return
        known, y = ~targets.isnan(), targets.nan_to_num()
        if self._real:
            more = y.double().square(), (outputs - y).double().square() * known
        else:
            guess = (outputs == outputs.amax(1, keepdim=True) if self._classes else outputs > 0) & known
            more = guess, guess * y
        self.sums += torch.stack([term.sum(0).cpu().double() for term in (known, y, *more)])

    def require_like(self, training: "Agreement", ranks: Ranks) -> None:
        """Refuse validation targets that the model contradicts, though it agrees with the `training` targets."""
        pairs = ranks.gather("the targets", (self.sums.cpu(), training.sums.cpu()))
        held_out, known = (torch.stack([sums.cpu() for sums in each]).sum(0) for each in zip(*pairs, strict=True))
        if not (held_out[0].any() and known[0].any()):
            return
        if self._real:
            variance = known[2] / known[0] - (known[1] / known[0]).square()
            usual = variance.maximum(known[3] / known[0]).clamp(min=1e-6 * known[2] / known[0])
            if ((held_out[3] / held_out[0] > _SCALE**2 * usual) & (usual > 0)).any():
                raise DataError(
                    f"The model misses the validation targets by over {_SCALE:g} times the training targets' standard "
                    "deviation. Scale the validation inputs and targets as the training data is."
                )
        elif self._kappa(known)[0] > _LEAST_KAPPA and self._kappa(held_out)[1] < -_STANDARD_ERRORS:
            raise DataError(
                "The model predicts the training labels, but is clearly worse than chance on the validation labels. "
                "Number the classes in the validation data as in the training data."
            )

    def _kappa(self, sums: Tensor) -> tuple[float, float]:
        """Cohen's κ, and the excess of hits over chance in standard errors."""
        count, labels, guesses, hits = sums
        by_chance = (labels * guesses / count).nansum()
        excess = hits.sum() - by_chance
        return float(excess / ((labels.sum() + guesses.sum()) / 2 - by_chance)), float(excess / (by_chance + 1).sqrt())
