"""The likelihood that a model's outputs and its targets suggest, where no option says."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import DataError, ModelError
from .._kernel.layout import Layout
from .bernoulli import Binary, Multilabel
from .categorical import Categorical
from .gaussian import Heteroscedastic, Regression
from .likelihood import IGNORED, Likelihood, named
from .misreadings import require_variance_reading

_PROBLEM_TYPES = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


class TwoValues(DataError):
    """The targets seen so far could be binary labels in another coding."""


def from_problem_type(problem_type: str | None) -> Likelihood | None:
    """That of a Hugging Face config."""
    return named(_PROBLEM_TYPES[problem_type]) if problem_type in _PROBLEM_TYPES else None


def without_targets(layout: Layout, from_logits: bool) -> Likelihood:
    if layout.axis is None and from_logits:
        raise ModelError(
            f"The model returned shape {layout.shape}: one output per row, which could be a logit or a regression. "
            'Pass task="binary" or task="regression", or call fit with targets.'
        )
    return Binary() if layout.axis is None else Categorical()


def resolution_advice(outputs: Sequence[int], targets: Sequence[int]) -> str:
    """The fix, if these are the shapes of a map (rows, channels, *size) and of targets at another resolution."""
    n_axes = len(outputs) - 2
    if n_axes not in (2, 3) or len(targets) <= n_axes or targets[0] != outputs[0]:
        return ""
    size, channels = tuple(targets[-n_axes:]), tuple(targets[1:-n_axes])
    if size == tuple(outputs[2:]) or channels not in ((), (1,), (outputs[1],)):
        return ""
    mode = "bilinear" if n_axes == 2 else "trilinear"
    return (
        " If the model predicts at another resolution than its labels have, resize its outputs as its loss does: "
        f'output_fn=lambda out: F.interpolate(out, size={size}, mode="{mode}"). For Hugging Face, use out.logits.'
    )


def from_targets(outputs: Tensor, targets: Tensor, second: Tensor | None, from_logits: bool) -> Likelihood:
    """All are (P, C), and `second` is the model's second output, if it has one of that shape."""
    present, several = (targets != IGNORED) & ~targets.isnan(), outputs.shape[1] > 1
    labels, whole = Multilabel() if several else Binary(), present.all(-1)
    if several and whole.equal(present.any(-1)) and Categorical().explains(targets[whole]):
        return Categorical()
    if not from_logits or labels.explains(targets[present]):
        return labels
    if second is not None:
        if second.min() > 0:
            return Heteroscedastic()
        require_variance_reading((outputs - targets).square().where(present, torch.nan), second, as_variance=False)
    outputs, targets = outputs[present], targets[present]
    values = targets.unique().tolist()
    if values in ([-1, 1], [1, 2], [0, 255]):
        raise TwoValues(
            f"The targets take only the values {values[0]:g} and {values[1]:g}, so the task is ambiguous. "
            f'Recode them as 0 and 1 for task="{labels.name}", or pass task="regression".'
        )
    # Fractions, or labels with a few strays, are a regression if the outputs are closer to them than their sigmoid is.
    fractions = ((targets >= 0) & (targets <= 1)).double().mean() >= 0.9
    if fractions and (outputs - targets).square().sum() > (outputs.sigmoid() - targets).square().sum():
        raise DataError(
            f"The targets span {values[0]:g} to {values[-1]:g}, and all or nearly all lie between 0 and 1, so the task "
            f'is ambiguous. For labels, hard or soft, keep them from 0 to 1 and pass task="{labels.name}". '
            'For real values, pass task="regression", and for counts whose log rates the model gives, task="count".'
        )
    return Regression()
