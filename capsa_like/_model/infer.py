"""Work out the task and the class axis from the options, a Hugging Face config, the outputs and the targets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError, OptionError
from .._kernel.layout import Layout
from .._kernel.terms import Family
from .._likelihoods.categorical import Categorical
from .._likelihoods.criteria import Meaning
from .._likelihoods.inference import from_problem_type, from_targets, resolution_advice, without_targets
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.spans import Span
from .._runtime.torch_private import unwrap
from .ending import Ending
from .hugging_face import is_causal
from .outputs import Returned
from .task import Task


def infer_task(
    model: nn.Module, seen: Sequence[tuple[Returned, Tensor | None]], declared: Meaning, class_dim: int | None
) -> Task:
    """`seen` holds a few outputs, each with its targets or `None`."""
    model = unwrap(model)
    config: Any = getattr(model, "config", None)
    hugging_face = hasattr(config, "problem_type") or hasattr(config, "model_type")
    returned, targets = seen[0]
    stated = Span() if returned.is_span else from_problem_type(getattr(config, "problem_type", None))
    if not (returned.is_span and declared.likelihood == Categorical()):  # which a cross-entropy loss declares
        stated = declared.likelihood or returned.likelihood or stated
    shape = tuple(returned.output.shape)
    class_dim = -1 if stated and stated.classes_vary else class_dim
    if class_dim is None and len(shape) > 3 and shape[-1] == getattr(config, "vocab_size", None):
        class_dim = -1
    if class_dim is None and len(shape) > 1 and returned.likelihood == Categorical():
        class_dim = -1
    if stated is None and targets is None and declared.from_logits:
        _require_head(returned.ending)
    layout = _layout(returned, targets, stated, class_dim, hugging_face)
    likelihood = stated or (
        without_targets(layout, declared.from_logits) if targets is None else _from_batches(seen, layout, declared)
    )
    if layout.whole_rows and likelihood.family is not Family.MOMENTS:
        raise _ambiguous(shape)
    likelihood = likelihood.for_outputs(layout, labelled=targets is not None)
    (declared.loss or likelihood).require_suited(layout)
    causal = returned.next_token
    if causal is None:
        causal = hugging_face and is_causal(model)
    guessed = stated is None and targets is not None and targets.numel() == returned.output.numel()
    classes = likelihood.family is Family.CATEGORICAL
    guessed = guessed and (declared.from_logits or classes)
    task = Task(likelihood, layout.axis, layout.n_outputs, causal and classes and len(shape) == 3, guessed, declared)
    shared_variance = likelihood.predicts_noise and any(_has_shared_variance(each) for each, _ in seen)
    task = replace(task, whole_rows=layout.whole_rows, shared_variance=shared_variance)
    for returned, _ in seen:
        task.check_scale(returned)
    return task


def _require_head(ending: Ending) -> None:
    if ending.hidden_state is not None:
        raise ModelError(
            f"The model ends in {ending.hidden_state} and not in a head, so its output looks like an embedding, and "
            'there are no targets to tell the task. If these are class logits, pass task="classification". For the '
            'novelty of an embedding, use NoveltyWrapper(model, task="regression").'
        )


def _has_shared_variance(returned: Returned) -> bool:
    second, shape = returned.second, returned.output.shape
    return returned.second_is_shared or (second is not None and second.ndim < len(shape) and second.shape != shape[:-1])


def _layout(
    returned: Returned,
    targets: Tensor | None,
    stated: Likelihood | None,
    class_dim: int | None,
    hugging_face: bool,
) -> Layout:
    shape, ndim = tuple(returned.output.shape), returned.output.ndim
    if ndim == 1 or (stated and not stated.has_class_axis()):
        return Layout(shape, None)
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
        axes = _axes_that_fit(shape, targets, stated)
    if len(axes) == 1:
        return Layout(shape, None if shape[axes[0]] == 1 else axes[0] - ndim)
    if targets is not None and tuple(targets.shape) != shape:
        if not axes and resolution_advice(shape, targets.shape):
            raise _unsuited(shape, targets)
        raise _ambiguous(shape)
    if axes or (stated.couples_outputs if stated else targets is None):
        raise _ambiguous(shape)
    return _as_the_last_layer(shape, returned.ending, real=stated is not None and stated.family is Family.MOMENTS)


def _as_the_last_layer(shape: tuple[int, ...], ending: Ending, *, real: bool) -> Layout:
    """Where no axis holds classes, the outputs are those of the last layer, and each gets a noise variance.

    For `real` targets any axis would do, so a model that hides its layers gets the usual place of the channels.
    """
    layer = ending.layer_shape
    width = layer[ending.layer_axis] if layer else None
    if len(layer) == 2 and layer[0] == shape[0] and layer[1] % math.prod(shape[1:]) == 0:
        return Layout(shape, -1, whole_rows=True)
    axes = [axis for axis in range(1 - len(shape), 0) if shape[axis] == width]
    if axes:
        return Layout(shape, axes[0] if ending.layer_axis == 1 else axes[-1])
    if not real:
        raise _ambiguous(shape)
    return Layout(shape, -1 if len(shape) == 3 and ending.layer_axis == -1 else 1 - len(shape))


def _ambiguous(shape: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"The model returned shape {shape}, so the class axis is ambiguous. Pass class_dim=1 or class_dim=-1."
    )


def _unsuited(shape: tuple[int, ...], targets: Tensor) -> DataError:
    return DataError(
        f"Targets of shape {tuple(targets.shape)} do not suit the model's outputs of shape {shape}."
        + resolution_advice(shape, targets.shape)
    )


def _axes_that_fit(shape: tuple[int, ...], targets: Tensor | None, stated: Likelihood | None) -> list[int]:
    axes, classes = range(1, len(shape)), stated is not None and stated.family is Family.CATEGORICAL
    if targets is not None and tuple(targets.shape) != shape:
        return [a for a in axes if targets.shape in (shape[:a] + shape[a + 1 :], (*shape[:a], 1, *shape[a + 1 :]))]
    if targets is not None and (classes or stated is None):
        distributions = [a for a in axes if shape[a] > 1 and Categorical().explains(targets.movedim(a, -1))]
        if distributions:
            return distributions
    lone = [a for a in (1, len(shape) - 1) if shape[a] == 1]
    return lone[:1] if not classes and (stated or targets is not None) else []


def _from_batches(seen: Sequence[tuple[Returned, Tensor | None]], first: Layout, declared: Meaning) -> Likelihood:
    outputs, targets, seconds = [], [], []
    for returned, given in seen:
        assert given is not None
        layout = replace(first, shape=tuple(returned.output.shape))
        one_each = given.ndim == len(layout.shape) - 1 and given.numel() == math.prod(layout.positions)
        if not one_each and resolution_advice(layout.shape, given.shape):  # their numbers of values can agree by chance
            raise _unsuited(layout.shape, given)
        if given.numel() != returned.output.numel():
            if layout.axis is None or given.numel() * layout.n_outputs != returned.output.numel():
                raise _unsuited(layout.shape, given)
            return Categorical()
        outputs.append(layout.flatten(returned.output).double())
        targets.append(layout.flatten(given.reshape(layout.shape)).double())
        if returned.second is not None and returned.second.shape == returned.output.shape:
            seconds.append(layout.flatten(returned.second).double())
    y, second = torch.cat(targets), torch.cat(seconds) if len(seconds) == len(seen) else None
    if declared.ignore_index not in (None, 0, 1):  # those two could be a one-hot target's
        y = y.masked_fill(y == declared.ignore_index, torch.nan)
    return from_targets(torch.cat(outputs), y, second, declared.from_logits)
