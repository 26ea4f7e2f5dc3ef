"""Work out the task and the class axis from the options, a Hugging Face config, the outputs and the targets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError, OptionError
from .._layout import Layout
from .._likelihoods import REGRESSION
from .._torch_private import unwrap
from .outputs import Returned
from .readings import require_variance_reading
from .task import IGNORED, Task, explains

_PROBLEM_TYPES = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


class TwoValues(DataError):
    """The targets seen so far could be binary labels in another coding."""


def infer_task(
    model: nn.Module,
    seen: Sequence[tuple[Returned, Tensor | None]],
    *,
    name: str | None,
    class_dim: int | None,
    from_logits: bool,
) -> Task:
    """`seen` holds a few outputs, each with its targets or `None`."""
    model = unwrap(model)
    config: Any = getattr(model, "config", None)
    hugging_face = hasattr(config, "problem_type") or hasattr(config, "model_type")
    name = name or _PROBLEM_TYPES.get(getattr(config, "problem_type", None) or "")
    returned, targets = seen[0]
    shape = tuple(returned.output.shape)
    if class_dim is None and len(shape) > 3 and shape[-1] == getattr(config, "vocab_size", None):
        class_dim = -1
    axis = _class_axis(shape, targets, name, class_dim, hugging_face)
    guessed = name is None and targets is not None and targets.numel() == returned.output.numel()
    if name is None:
        name = _without_targets(shape, axis, from_logits) if targets is None else _from_targets(seen, axis, from_logits)
    if name == "classification" and axis is None:
        raise ModelError(
            f'task="classification" needs two or more outputs, but the model returned shape {shape}. '
            'For a single logit pass task="binary".'
        )
    if name == "binary" and targets is None and shape[1:] == (2,):
        raise ModelError(
            f'task="binary" is for a single logit, but the model returned shape {shape}. '
            'Pass task="classification" for two classes, or task="multilabel" for two labels.'
        )
    if name in REGRESSION and not from_logits:
        raise OptionError(f"from_logits=False is for probabilities, but the task is {name!r}. Leave it out.")
    causal = returned.next_token
    if causal is None:
        causal = hugging_face and any(c.__name__.endswith(("ForCausalLM", "LMHeadModel")) for c in type(model).__mro__)
    guessed = guessed and (from_logits or name == "classification")
    task = Task(name, axis, Layout(shape, axis).n_outputs, from_logits, causal and len(shape) == 3, guessed)
    for returned, _ in seen:
        task.check_scale(returned)
    return task


def _class_axis(
    shape: tuple[int, ...],
    targets: Tensor | None,
    name: str | None,
    class_dim: int | None,
    hugging_face: bool,
) -> int | None:
    ndim = len(shape)
    if ndim == 1 or name == "binary":
        return None
    if class_dim is not None:
        if not -ndim < class_dim < ndim or class_dim == 0:
            raise OptionError(
                f"class_dim={class_dim} is not a class axis of the model's output, which has shape {shape} and "
                f"its rows on axis 0. Pass class_dim from 1 to {ndim - 1}, or -1."
            )
        axes = [class_dim % ndim]
    elif ndim == 2 or hugging_face:
        axes = [2 if ndim == 3 else 1]  # tokens come before classes, and pixels after them
    else:
        axes = _axes_that_fit(shape, targets, name)
    if len(axes) != 1:
        raise ModelError(
            f"The model returned shape {shape}, so the class axis is ambiguous. Pass class_dim=1 or class_dim=-1."
        )
    return None if shape[axes[0]] == 1 else axes[0] - ndim


def _axes_that_fit(shape: tuple[int, ...], targets: Tensor | None, name: str | None) -> list[int]:
    axes = range(1, len(shape))
    if targets is not None and tuple(targets.shape) != shape:
        return [a for a in axes if targets.shape in (shape[:a] + shape[a + 1 :], (*shape[:a], 1, *shape[a + 1 :]))]
    if targets is not None and name in (None, "classification"):
        distributions = [a for a in axes if shape[a] > 1 and explains("classification", targets.movedim(a, -1))]
        if distributions:
            return distributions
    lone = [a for a in (1, len(shape) - 1) if shape[a] == 1]
    return lone[:1] if name != "classification" and (name or targets is not None) else []


def _without_targets(shape: tuple[int, ...], axis: int | None, from_logits: bool) -> str:
    if axis is None and from_logits:
        raise ModelError(
            f"The model returned shape {shape}: one output per row, which could be a logit or a regression. "
            'Pass task="binary" or task="regression", or call fit.'
        )
    return "binary" if axis is None else "classification"


def _from_targets(seen: Sequence[tuple[Returned, Tensor | None]], axis: int | None, from_logits: bool) -> str:
    flat_outputs, flat_targets, seconds = [], [], []
    for returned, given in seen:
        assert given is not None
        layout = Layout(tuple(returned.output.shape), axis)
        if given.numel() != returned.output.numel():
            if axis is None or given.numel() * layout.n_outputs != returned.output.numel():
                raise DataError(
                    f"Targets of shape {tuple(given.shape)} do not suit the model's outputs of shape {layout.shape}."
                )
            return "classification"
        flat_outputs.append(layout.flatten(returned.output).double())
        flat_targets.append(layout.flatten(given.reshape(layout.shape)).double())
        if returned.second is not None and returned.second.shape == returned.output.shape:
            seconds.append(layout.flatten(returned.second).double())
    outputs, targets = torch.cat(flat_outputs), torch.cat(flat_targets)
    present = (targets != IGNORED) & ~targets.isnan()
    labels, whole = "binary" if axis is None else "multilabel", present.all(-1)
    if axis is not None and whole.equal(present.any(-1)) and explains("classification", targets[whole]):
        return "classification"
    if not from_logits or explains(labels, targets[present]):
        return labels
    if seconds and len(seconds) == len(seen):
        if (second := torch.cat(seconds)).min() > 0:
            return "heteroscedastic"
        require_variance_reading((outputs - targets).square().where(present, torch.nan), second, as_variance=False)
    outputs, targets = outputs[present], targets[present]
    values = targets.unique().tolist()
    if values in ([-1, 1], [1, 2], [0, 255]):
        raise TwoValues(
            f"The targets take only the values {values[0]:g} and {values[1]:g}, so the task is ambiguous. "
            f'Recode them as 0 and 1 for task="{labels}", or pass task="regression".'
        )
    # Fractions, or labels with a few strays, are a regression if the outputs are closer to them than their sigmoid is.
    fractions = ((targets >= 0) & (targets <= 1)).double().mean() >= 0.9
    if fractions and (outputs - targets).square().sum() > (outputs.sigmoid() - targets).square().sum():
        raise DataError(
            f"The targets span {values[0]:g} to {values[-1]:g}, and all or nearly all lie between 0 and 1, so the task "
            f'is ambiguous. For labels, hard or soft, keep them from 0 to 1 and pass task="{labels}". '
            'For real values, pass task="regression", and for counts whose log rates the model gives, '
            "output_fn=torch.exp."
        )
    return "regression"
