"""The logsumexp of a model's own logits, which `as_model` keeps, from the pass that a call makes anyway.

Work out the task and the class axis from the options, a Hugging Face config, the outputs and the targets.

What a model's outputs mean, and those outputs in the library's flat shapes.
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
from .._likelihoods.criteria import Meaning
from .._likelihoods.gaussian import VARIANCES
from .._likelihoods.inference import from_problem_type, from_targets, resolution_advice, without_targets
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.loss import Loss
from .._likelihoods.noise import TunedLoss, Tuning
from .._runtime.state import stored
from .._runtime.torch_private import unwrap
from .inputs import is_causal
from .run import Ending, ModelOutput


@dataclass(frozen=True)
class FlatOutputs:
    """A model's output as logits or regression means, (P, C), or draws of them, (draws, P, C)."""

    layout: Layout
    outputs: Tensor
    variance: Tensor | None
    """The noise that a heteroscedastic model predicts, shaped as `outputs`."""
    partial: bool = False
    """These are only some of the draws: the next reading has more, of the same rows."""

    @property
    def noise(self) -> Tensor:
        """For a loss in training: the model's own, or 1."""
        return self.outputs.new_ones(()) if self.variance is None else self.variance


def stack_outputs(readings: Sequence[FlatOutputs]) -> FlatOutputs:
    """Readings of the same rows as one, along a draws axis that is added unless they have one."""
    join = torch.stack if readings[0].outputs.ndim == 2 else torch.cat
    variances = [reading.variance for reading in readings if reading.variance is not None]
    return FlatOutputs(readings[0].layout, join([r.outputs for r in readings]), join(variances) if variances else None)


@stored("task")
@dataclass(frozen=True)
class Task:
    likelihood: Likelihood
    class_dim: int | None
    """Counted from the end. `None`: each element of the output stands alone."""
    n_outputs: int
    next_token: bool = False
    """The output at one position predicts the label at the next."""
    guessed: bool = False
    """The task was inferred from the values of the first targets, so later ones can overturn it."""
    declared: Meaning = Meaning()
    """What the wrapper's options say. It may hold the user's function, so it is never stored or sent."""
    tuning: Tuning | None = None
    whole_rows: bool = False
    """As in `Layout`."""
    shared_variance: bool = False
    """The model's variance has no row axis."""

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @property
    def from_logits(self) -> bool:
        return self.declared.from_logits

    @property
    def rank(self) -> int:
        """Of the loss's Hessian at one position."""
        return self.likelihood.rank(self.n_outputs)

    @cached_property
    def loss(self) -> Loss:
        own = self.declared.loss or self.likelihood
        return own if self.tuning is None else TunedLoss(own, self.likelihood, self.tuning)

    @property
    def loss_is_nll(self) -> bool:
        return self.declared.loss is None and self.likelihood.smooth

    def layout(self, shape: torch.Size) -> Layout:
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

    def logits(self, returned: ModelOutput) -> Tensor:
        """In the model's own shape."""
        output, activation = returned.output, returned.activation
        if self.from_logits:
            return output
        if activation is not None and activation.kind == self.likelihood.activation:
            return activation.logits()
        return self.likelihood.link(output.to(statistics_dtype(output.dtype)))

    def read(self, returned: ModelOutput) -> FlatOutputs:
        logits = self.logits(returned)
        layout = self.layout(logits.shape)
        outputs = layout.flatten(logits).to(statistics_dtype(logits.dtype))
        if not self.likelihood.predicts_noise:
            return FlatOutputs(layout, outputs, None)
        second = layout.flatten(self._broadcast(returned.second, logits)).to(outputs.dtype)
        variance = VARIANCES[self.declared.variance or "variance"][0](second)
        if least := self.declared.least_variance:  # which torch's criterion leaves out of the gradient
            variance = variance + (variance.clamp(min=least) - variance).detach()
        return FlatOutputs(layout, outputs, variance)

    def _broadcast(self, second: Tensor | None, mean: Tensor) -> Tensor:
        """The variance in the mean's shape. As in `nn.GaussianNLLLoss`, it may lack the mean's last axis."""
        if second is not None:
            if second.numel() == mean.numel():
                return second.reshape(mean.shape)
            spread = second[..., None] if not self.shared_variance and second.shape == mean.shape[:-1] else second
            sizes = zip(reversed(spread.shape), reversed(mean.shape), strict=False)
            if spread.ndim <= mean.ndim and all(size in (1, wanted) for size, wanted in sizes):
                return spread.expand(mean.shape)
        got = "no variance" if second is None else f"a variance of shape {tuple(second.shape)}"
        raise ModelError(
            'task="heteroscedastic" needs (mean, variance), where the variance broadcasts to the mean, but the model '
            f"returned a mean of shape {tuple(mean.shape)} and {got}. Pass output_fn to return that pair, such as "
            "output_fn=lambda out: out.chunk(2, -1)."
        )

    def check_scale(self, returned: ModelOutput) -> None:
        """Refuse probabilities passed as logits, the reverse, and a variance that is not one."""
        second, meant = returned.second, self.declared.variance or "variance"
        if returned.likelihood is not None and (meant != "variance" or not self.from_logits):
            raise OptionError(
                "The model returns a distribution, which says what its parameters mean. Leave out variance, "
                "from_logits, and a loss that takes probabilities or rates."
            )
        if self.likelihood.predicts_noise and meant != "log" and second is not None and (second <= 0).any():
            raise ModelError(
                f"The model's {meant} must be positive, but it reaches {second.min():.3g}. "
                'For a log variance, pass variance="log".'
            )
        values = self.layout(returned.output.shape).flatten(returned.output.detach())
        missing = values.isnan().any(-1)
        values = values[~missing] if missing.any() else values
        self.likelihood.check_outputs(values, from_logits=self.from_logits, activated=returned.activation is not None)
        if self.declared.normalised and (values.float().logsumexp(-1).abs() > 0.05).any():
            raise ModelError(
                "nn.NLLLoss needs log-probabilities, and the model's outputs are not. For logits, pass "
                "loss=nn.CrossEntropyLoss()."
            )


def infer_task(
    model: nn.Module, seen: Sequence[tuple[ModelOutput, Tensor | None]], declared: Meaning, class_dim: int | None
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


def _has_shared_variance(returned: ModelOutput) -> bool:
    second, shape = returned.second, returned.output.shape
    return returned.second_is_shared or (second is not None and second.ndim < len(shape) and second.shape != shape[:-1])


def _layout(
    returned: ModelOutput,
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


def _from_batches(seen: Sequence[tuple[ModelOutput, Tensor | None]], first: Layout, declared: Meaning) -> Likelihood:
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


stack = stack_outputs  # RENAMED
