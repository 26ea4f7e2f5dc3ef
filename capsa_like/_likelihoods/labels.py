"""What classes and independent labels share."""

from typing import Any

import torch
from torch import Tensor

from .._errors import DataError, ModelError, OptionError
from .._kernel.layout import Layout
from .likelihood import Likelihood, WrongGuess
from .probabilities import are_fractions, look_like_probabilities


class Labels(Likelihood, abstract=True):
    unit = "nats"

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return self.value_and_gradient(outputs, targets, noise)[0]

    def sensitivities(self, outputs: Tensor) -> Tensor:
        """`epistemic` is ½ dᵀΛd, by Theorem 1 of Jain and Bates."""
        eye = torch.eye(self.rank(outputs.shape[1]), dtype=outputs.dtype, device=outputs.device)
        hessian = self.hessian(outputs, outputs, eye[0, 0])  # which ignores its targets
        return hessian.root_times(eye[:, None]).transpose(0, 1)

    def check_outputs(self, outputs: Tensor, *, from_logits: bool, activated: bool) -> None:
        if from_logits and (activated or look_like_probabilities(outputs, self.family)):
            raise ModelError("The model returned probabilities, not logits. Pass from_logits=False.")
        if not from_logits and not are_fractions(outputs):
            raise ModelError(
                f"from_logits=False needs probabilities, but the model's outputs span {outputs.min():.3g} to "
                f"{outputs.max():.3g}. Leave from_logits=True for logits and for log-probabilities."
            )

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        own, judged, constant = (brier(p, targets) for p in (outputs, self.mean(outputs), targets.nanmean(0)))
        if guessed and raw and own < min(judged / 2, 0.8 * constant):
            raise DataError(
                f"The targets suggest task={self.name!r}, but the model's outputs match them as they are, not as "
                'logits. Pass task="regression", or from_logits=False for probabilities, or that task for logits.'
            )

    def explains(self, targets: Tensor) -> bool:
        """Whether targets, none of which is missing, leave no doubt that this is the task."""
        raise NotImplementedError

    def _require_fractions(self, targets: Tensor, name: str, guessed: bool) -> None:
        if guessed and not self.explains(targets):
            raise WrongGuess(f"The first targets suggest task={self.name!r}, but not those of {name}. Pass task.")
        if ((targets < 0) | (targets > 1)).any():
            raise DataError(
                f"task={self.name!r} needs targets from 0 to 1, but those of {name} span {targets.min():g} to "
                f'{targets.max():g}. Recode the labels, or pass task="regression" for real values.'
            )


def brier(probabilities: Tensor, targets: Tensor) -> Tensor:
    return (probabilities - targets).square().nanmean(0).nansum()


class OutputWeights:
    """A criterion's weight for each class or label."""

    def __init__(self, name: str, values: Any):
        self._name, self._values = (
            name,
            torch.tensor(1 if values is None else values, dtype=torch.float64, device="cpu"),
        )
        if not (self._values.isfinite().all() and (self._values >= 0).all() and self._values.any()):
            raise OptionError(f"The loss's {name} must be finite and at least 0, and not all 0.")

    def require_suited(self, layout: Layout, *, broadcast: bool) -> None:
        """With `broadcast`, torch lays it along the last axes of the outputs."""
        values, axis = self._values, layout.axis or -1
        along = not broadcast or (values.ndim >= -axis and values.shape[axis] == values.numel())
        if values.numel() > 1 and not (values.numel() == layout.n_outputs and along):
            raise OptionError(
                f"The loss's {self._name} has shape {tuple(values.shape)}, but it can only have one value for each of "
                f"the {layout.n_outputs} outputs on axis {axis} of {layout.shape}. Check it and class_dim."
            )

    def like(self, outputs: Tensor) -> Tensor:
        return self._values.flatten().to(outputs)
