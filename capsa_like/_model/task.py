"""What a model's outputs mean, and how that is inferred from the options, a config, the outputs and the targets.

A `Task` reads an output of any shape as (P, C): P positions, such as rows, tokens or pixels, with C outputs at each.
`Family.MOMENTS` is any regression. A model's `second` is the second tensor of a pair that it returns, as a variance is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError, OptionError
from .._kernel.decomposition import Family, statistics_dtype
from .._kernel.layout import Layout
from .._likelihoods.classification import Categorical, Span
from .._likelihoods.criteria import LossSpec
from .._likelihoods.gaussian import VARIANCE_FORMS
from .._likelihoods.inference import (
    infer_from_outputs,
    infer_from_targets,
    likelihood_for_problem_type,
    resolution_advice,
)
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.loss import Loss
from .._likelihoods.noise import TunedLoss, Tuning
from .._runtime.state import stored
from .._runtime.torch_private import unwrap
from .inputs import is_causal, unwrap_peft
from .run import Ending, ModelOutput


@dataclass(frozen=True)
class FlatOutputs:
    """A model's output as logits or regression means, (P, C), or draws of them, (draws, P, C)."""

    layout: Layout
    outputs: Tensor
    variance: Tensor | None
    """The noise that a heteroscedastic model predicts, shaped as `outputs`."""
    partial: bool = False
    """Whether these are only some of the draws, and the next item has more of the same rows."""

    @property
    def noise(self) -> Tensor:
        """The variance for a loss in training: the model's own, or 1."""
        return self.outputs.new_ones(()) if self.variance is None else self.variance


def stack_outputs(draws: Sequence[FlatOutputs]) -> FlatOutputs:
    """Join outputs for the same rows along the axis of draws, which is added unless they have one."""
    join = torch.stack if draws[0].outputs.ndim == 2 else torch.cat
    variances = [draw.variance for draw in draws if draw.variance is not None]
    return FlatOutputs(draws[0].layout, join([draw.outputs for draw in draws]), join(variances) if variances else None)


@stored("task")
@dataclass(frozen=True)
class Task:
    """The likelihood of a model's targets, and how its outputs are laid out."""

    likelihood: Likelihood
    class_dim: int | None
    """The class axis, counted from the end. `None` if each element of the output stands alone."""
    n_outputs: int
    next_token: bool = False
    """Whether the output at one position predicts the label at the next."""
    is_guessed: bool = False
    """Whether the task was inferred from the values of the first targets, so later ones can overturn it."""
    loss_spec: LossSpec = LossSpec()
    """What the wrapper's options say of the loss. It may hold the user's function, so it is never stored or sent."""
    tuning: Tuning | None = None
    """The scale of the loss, and its curvature at a kink, if `fit` has estimated those."""
    whole_rows: bool = False
    """Whether all of a row's values are the outputs of one position."""
    shared_variance: bool = False
    """Whether the model's variance has no row axis."""

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @property
    def from_logits(self) -> bool:
        return self.loss_spec.from_logits

    @property
    def rank(self) -> int:
        """The rank of the loss's Hessian at one position."""
        return self.likelihood.rank(self.n_outputs)

    @cached_property
    def loss(self) -> Loss:
        """The user's loss, or else the negative log-likelihood, with any tuning."""
        loss = self.loss_spec.loss or self.likelihood
        return loss if self.tuning is None else TunedLoss(loss, self.likelihood, self.tuning)

    @property
    def loss_is_nll(self) -> bool:
        return self.loss_spec.loss is None and self.likelihood.smooth

    def layout(self, shape: torch.Size) -> Layout:
        """Return the layout of an output of this shape, and raise if the shape does not suit the task."""
        axis = self.class_dim
        if self.whole_rows:
            if (layout := Layout(tuple(shape), axis, whole_rows=True)).n_outputs != self.n_outputs:
                raise ModelError(
                    f"The model returned shape {tuple(shape)}, where {self.n_outputs} outputs for each row were "
                    "expected. Pass inputs like those of fit, or class_dim if only one axis has a fixed size."
                )
            return layout
        varies = self.likelihood.classes_vary or (self.family is not Family.MOMENTS and len(shape) == 2 and axis == -1)
        if axis is not None and not varies and (len(shape) < -axis or shape[axis] != self.n_outputs):
            raise ModelError(
                f"The model returned shape {tuple(shape)}, where {self.n_outputs} outputs on axis {axis} were "
                "expected. Pass inputs like those of fit or of the first call, with a batch axis."
            )
        return Layout(tuple(shape), axis)

    def logits(self, model_output: ModelOutput) -> Tensor:
        """Return the logits, log rates or means in the model's own shape, undoing any final activation."""
        output, activation = model_output.output, model_output.activation
        if self.from_logits:
            return output
        if activation is not None and activation.kind == self.likelihood.activation:
            return activation.logits()
        return self.likelihood.link(output.to(statistics_dtype(output.dtype)))

    def read(self, model_output: ModelOutput) -> FlatOutputs:
        """Return the logits, and any predicted variance, as (P, C) in the dtype of statistics."""
        logits = self.logits(model_output)
        layout = self.layout(logits.shape)
        outputs = layout.flatten(logits).to(statistics_dtype(logits.dtype))
        if not self.likelihood.predicts_noise:
            return FlatOutputs(layout, outputs, None)
        second = layout.flatten(self._broadcast(model_output.second, logits)).to(outputs.dtype)
        variance = VARIANCE_FORMS[self.loss_spec.variance or "variance"][0](second)
        if least := self.loss_spec.min_variance:  # as in `nn.GaussianNLLLoss`, the gradient ignores this clamp
            variance = variance + (variance.clamp(min=least) - variance).detach()
        return FlatOutputs(layout, outputs, variance)

    def _broadcast(self, second: Tensor | None, mean: Tensor) -> Tensor:
        """Return the variance in the mean's shape. As in `nn.GaussianNLLLoss`, it may lack the last axis."""
        if second is not None:
            if second.numel() == mean.numel():
                return second.reshape(mean.shape)
            aligned = second[..., None] if not self.shared_variance and second.shape == mean.shape[:-1] else second
            sizes = zip(reversed(aligned.shape), reversed(mean.shape), strict=False)
            if aligned.ndim <= mean.ndim and all(size in (1, wanted) for size, wanted in sizes):
                return aligned.expand(mean.shape)
        got = "no variance" if second is None else f"a variance of shape {tuple(second.shape)}"
        raise ModelError(
            'task="heteroscedastic" needs (mean, variance), where the variance broadcasts to the mean, but the model '
            f"returned a mean of shape {tuple(mean.shape)} and {got}. Pass output_fn to return that pair, such as "
            "output_fn=lambda out: out.chunk(2, -1)."
        )

    def check_scale(self, model_output: ModelOutput) -> None:
        """Refuse probabilities passed as logits, the reverse, and a variance that is not one."""
        second, form = model_output.second, self.loss_spec.variance or "variance"
        if model_output.likelihood is not None and (form != "variance" or not self.from_logits):
            raise OptionError(
                "The model returns a distribution, which says what its parameters mean. Leave out variance, "
                "from_logits, and a loss that takes probabilities or rates."
            )
        if self.likelihood.predicts_noise and form != "log" and second is not None and (second <= 0).any():
            raise ModelError(
                f"The model's {form} must be positive, but it reaches {second.min():.3g}. "
                'For a log variance, pass variance="log".'
            )
        values = self.layout(model_output.output.shape).flatten(model_output.output.detach())
        missing = values.isnan().any(-1)
        values = values[~missing] if missing.any() else values
        self.likelihood.check_outputs(
            values, from_logits=self.from_logits, activated=model_output.activation is not None
        )
        if self.loss_spec.needs_log_probabilities and (values.float().logsumexp(-1).abs() > 0.05).any():
            raise ModelError(
                "nn.NLLLoss needs log-probabilities, and the model's outputs are not. For logits, pass "
                "loss=nn.CrossEntropyLoss()."
            )


def is_hugging_face_detector(model: nn.Module) -> bool:
    return any(cls.__name__.endswith("ForObjectDetection") for cls in type(unwrap_peft(model)).__mro__)


def infer_task(
    model: nn.Module, batches: Sequence[tuple[ModelOutput, Tensor | None]], spec: LossSpec, class_dim: int | None
) -> Task:
    """Work out the task from the outputs on a few batches, each with its targets or `None`."""
    model = unwrap(model)
    config: Any = getattr(model, "config", None)
    is_hugging_face = hasattr(config, "problem_type") or hasattr(config, "model_type")
    first, targets = batches[0]
    shape = tuple(first.output.shape)

    stated = Span() if first.is_span else likelihood_for_problem_type(getattr(config, "problem_type", None))
    # A span is an answer's start and end. A cross-entropy loss declares `Categorical`, but suits a span too.
    if not (first.is_span and spec.likelihood == Categorical()):
        stated = spec.likelihood or first.likelihood or stated
    if stated is None and targets is None and spec.from_logits and first.ending.hidden_state is not None:
        raise ModelError(
            f"The model ends in {first.ending.hidden_state} and not in a head, so its output looks like an embedding, "
            'and there are no targets to tell the task. If these are class logits, pass task="classification". For '
            'the novelty of an embedding, use wrap(model, task="embedding").'
        )

    ends_in_vocabulary = len(shape) > 3 and shape[-1] == getattr(config, "vocab_size", None)
    is_categorical_distribution = len(shape) > 1 and first.likelihood == Categorical()
    if (stated and stated.classes_vary) or (class_dim is None and (ends_in_vocabulary or is_categorical_distribution)):
        class_dim = -1
    layout = _infer_layout(first, targets, stated, class_dim, is_hugging_face)

    if stated is not None:
        likelihood = stated
    elif targets is None:
        likelihood = infer_from_outputs(layout, spec.from_logits)
    else:
        likelihood = _likelihood_from_targets(batches, layout, spec)
    if layout.whole_rows and likelihood.family is not Family.MOMENTS:
        raise _ambiguous_axis(shape)
    likelihood = likelihood.for_outputs(layout, labelled=targets is not None)
    (spec.loss or likelihood).require_suited(layout)

    has_classes = likelihood.family is Family.CATEGORICAL
    shifts_labels = is_hugging_face and is_causal(model) if first.next_token is None else first.next_token
    is_from_values = stated is None and targets is not None and targets.numel() == first.output.numel()
    task = Task(
        likelihood,
        layout.axis,
        layout.n_outputs,
        next_token=shifts_labels and has_classes and len(shape) == 3,
        is_guessed=is_from_values and (spec.from_logits or has_classes),
        loss_spec=spec,
        whole_rows=layout.whole_rows,
        shared_variance=likelihood.predicts_noise and any(_has_shared_variance(output) for output, _ in batches),
    )
    for model_output, _ in batches:
        task.check_scale(model_output)
    return task


def _has_shared_variance(model_output: ModelOutput) -> bool:
    second, shape = model_output.second, model_output.output.shape
    lacks_rows = second is not None and second.ndim < len(shape) and second.shape != shape[:-1]
    return model_output.second_is_shared or lacks_rows


def _infer_layout(
    first: ModelOutput, targets: Tensor | None, stated: Likelihood | None, class_dim: int | None, is_hugging_face: bool
) -> Layout:
    """Find the axis of the classes or outputs, or raise. `stated` is the likelihood, if it need not be inferred."""
    shape, ndim = tuple(first.output.shape), first.output.ndim
    if ndim == 1 or (stated and not stated.has_class_axis()):
        return Layout(shape, axis=None)
    if class_dim is not None:
        if not -ndim < class_dim < ndim or class_dim == 0:
            raise OptionError(
                f"class_dim={class_dim} is not a class axis of the model's output, which has shape {shape} and "
                f"its rows on axis 0. Pass class_dim from 1 to {ndim - 1}, or -1."
            )
        axes = [class_dim % ndim]
    elif ndim == 2 or is_hugging_face:
        axes = [2 if ndim == 3 else 1]  # tokens come before classes, and pixels after them
    else:
        axes = _candidate_axes(shape, targets, stated)
    if len(axes) == 1:
        return Layout(shape, None if shape[axes[0]] == 1 else axes[0] - ndim)
    if targets is not None and tuple(targets.shape) != shape:
        if not axes and resolution_advice(shape, targets.shape):
            raise _unsuited_targets(shape, targets)
        raise _ambiguous_axis(shape)
    if axes or (stated.couples_outputs if stated else targets is None):
        raise _ambiguous_axis(shape)
    return _layout_of_last_layer(shape, first.ending, stated is not None and stated.family is Family.MOMENTS)


def _candidate_axes(shape: tuple[int, ...], targets: Tensor | None, stated: Likelihood | None) -> list[int]:
    """Return the axes that could be the class axis, given the targets' shape and values."""
    axes = range(1, len(shape))
    has_classes = stated is not None and stated.family is Family.CATEGORICAL
    if targets is not None and tuple(targets.shape) != shape:
        return [a for a in axes if targets.shape in (shape[:a] + shape[a + 1 :], (*shape[:a], 1, *shape[a + 1 :]))]
    if targets is not None and (has_classes or stated is None):
        distributions = [a for a in axes if shape[a] > 1 and Categorical().explains(targets.movedim(a, -1))]
        if distributions:
            return distributions
    singletons = [a for a in (1, len(shape) - 1) if shape[a] == 1]
    return singletons[:1] if not has_classes and (stated or targets is not None) else []


def _layout_of_last_layer(shape: tuple[int, ...], ending: Ending, is_regression: bool) -> Layout:
    """Where no axis holds classes, take the outputs to be those of the last layer. Each gets a noise variance.

    For a regression any axis would do, so a model that hides its layers gets the usual place of the channels.
    """
    layer = ending.layer_shape
    width = layer[ending.layer_axis] if layer else None
    if len(layer) == 2 and layer[0] == shape[0] and layer[1] % math.prod(shape[1:]) == 0:
        return Layout(shape, -1, whole_rows=True)
    if axes := [axis for axis in range(1 - len(shape), 0) if shape[axis] == width]:
        return Layout(shape, axes[0] if ending.layer_axis == 1 else axes[-1])
    if not is_regression:
        raise _ambiguous_axis(shape)
    return Layout(shape, -1 if len(shape) == 3 and ending.layer_axis == -1 else 1 - len(shape))


def _likelihood_from_targets(
    batches: Sequence[tuple[ModelOutput, Tensor | None]], first: Layout, spec: LossSpec
) -> Likelihood:
    """One target for each position means class labels. With one for each output, their values decide."""
    all_outputs, all_targets, all_seconds = [], [], []
    for model_output, targets in batches:
        assert targets is not None
        output, second = model_output.output, model_output.second
        layout = replace(first, shape=tuple(output.shape))
        one_per_position = targets.ndim == output.ndim - 1 and targets.numel() == math.prod(layout.positions)
        if not one_per_position and resolution_advice(layout.shape, targets.shape):  # the counts can agree by chance
            raise _unsuited_targets(layout.shape, targets)
        if targets.numel() != output.numel():
            if layout.axis is None or targets.numel() * layout.n_outputs != output.numel():
                raise _unsuited_targets(layout.shape, targets)
            return Categorical()
        all_outputs.append(layout.flatten(output).double())
        all_targets.append(layout.flatten(targets.reshape(layout.shape)).double())
        if second is not None and second.shape == output.shape:
            all_seconds.append(layout.flatten(second).double())
    y = torch.cat(all_targets)
    if spec.ignore_index not in (None, 0, 1):  # those two could be a one-hot target's
        y = y.masked_fill(y == spec.ignore_index, torch.nan)
    seconds = torch.cat(all_seconds) if len(all_seconds) == len(batches) else None
    return infer_from_targets(torch.cat(all_outputs), y, seconds, spec.from_logits)


def _ambiguous_axis(shape: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"The model returned shape {shape}, so the class axis is ambiguous. Pass class_dim=1 or class_dim=-1."
    )


def _unsuited_targets(shape: tuple[int, ...], targets: Tensor) -> DataError:
    return DataError(
        f"Targets of shape {tuple(targets.shape)} do not suit the model's outputs of shape {shape}."
        + resolution_advice(shape, targets.shape)
    )
