"""Linearise the model in its last layer's weights."""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ModelError, NoFastRule
from .._kernel.layout import Layout
from .._kernel.terms import Family
from .._model.functional_copy import named_tensors
from .._model.graph import probe
from .._model.inputs import Inputs
from .._model.lazy_weights import gathered
from .._model.outputs import Runner
from .._model.taps import Inside, Tapped
from .._model.task import Task
from .._model.trials import independent_rows
from .._model.twins import borrowed
from .discovery import OTHER_WRAPPERS, Head
from .linear_ops import LinearCall, LinearOps, by_position
from .linearised import Linearised
from .post_head import PostHead, PostHeadForms, spoiled


@dataclass(frozen=True)
class Capture:
    layout: Layout
    rows: Linearised
    parameters: list[tuple[Tensor, Tensor | None]]
    """Each head's weight (Z, D) and bias."""
    inside: Inside | None = None

    @property
    def tapped(self) -> Tapped:
        rows = self.rows
        features = rows.features[:, :-1] if self.biased else rows.features
        return Tapped(self.layout, rows.outputs, rows.variance, features, self.inside)

    @property
    def biased(self) -> bool:
        return self.parameters[0][1] is not None

    def weights(self) -> Tensor:
        """The layer's weights in the outputs' type, with the bias as a last column as in the features: (Z, D)."""
        whole = [(gathered(w), None if b is None else gathered(b)) for w, b in self.parameters]
        joined = [w if b is None else torch.cat([w, b.expand(len(w))[:, None]], 1) for w, b in whole]
        return (joined[0] if len(joined) == 1 else torch.cat(joined)).detach().to(self.rows.outputs)


def capture(
    model: nn.Module,
    runner: Runner,
    task: Task,
    heads: list[Head],
    post_head: PostHead,
    inputs: Inputs,
    *,
    exact: bool = False,
) -> Capture:
    """One forward pass. Unless `exact`, class logits may be linearised up to a shift that all of them share.

    The graph starts at the heads, so the trunk keeps no activations unless the inputs want a gradient.
    """
    keys, wants_gradient = {head.key for head in heads}, inputs.wants_gradient
    kept = max(head.uses - head.use for head in heads)  # uses count from the end, as their number may vary
    calls: dict[str, deque[tuple[LinearCall, Tensor, Tensor, Tensor, Any]]] = defaultdict(lambda: deque(maxlen=kept))

    def record(call: LinearCall) -> Tensor:
        zeros = probe(result := call.run(call.input))
        result = (result if wants_gradient else result.detach()) + zeros
        features = call.features() if wants_gradient else call.features().detach()
        calls[call.key].append((call, features, zeros, result, result.grad_fn))
        return result

    with torch.inference_mode(False), torch.enable_grad(), borrowed(model) as twin:
        module = twin.module
        with LinearOps(module, record, keys):
            returned = runner(module, inputs if wants_gradient else inputs.map(Tensor.detach))
        if any(len(calls[head.key]) < head.uses - head.use for head in heads):
            raise _unused(heads)
        used, inputs_of, probes, results, nodes = zip(*(calls[h.key][h.use - h.uses] for h in heads), strict=True)
        biases = [
            call.bias if head.added_bias is None else dict(named_tensors(module))[head.added_bias].flatten()
            for head, call in zip(heads, used, strict=True)
        ]
        reading = task.read(returned)
        outputs, n_rows = reading.outputs, reading.layout.shape[0]
        features = _shared_features(heads, inputs_of, biases, n_rows, wait=post_head.learning).to(outputs)

        def vjp(cotangent: Tensor) -> Tensor:
            graph = wants_gradient or cotangent.requires_grad
            gradients = torch.autograd.grad(
                outputs, probes, cotangent, retain_graph=True, create_graph=graph, allow_unused=True
            )
            if any(gradient is None for gradient in gradients):
                raise _unused(heads)
            by_head = [by_position(gathered(g), call.axis) for g, call in zip(gradients, used, strict=True)]
            return torch.cat(by_head, -1).to(cotangent)

        untouched = (
            len(heads) == 1 and returned.is_from(results[0], task.logits(returned)) and results[0].grad_fn is nodes[0]
        )
        if untouched and features.shape[0] == outputs.shape[0] and task.class_dim in (None, used[0].axis):
            slopes = outputs.new_ones(()).expand(outputs.shape)
        elif not outputs.requires_grad:
            raise _unused(heads)
        else:
            width, classes = sum(len(call.weight) for call in used), task.family is Family.CATEGORICAL
            trial = PostHeadForms(vjp, outputs, features, width, results[0].dtype, n_rows, wants_gradient, classes)
            features, slopes = post_head.follow(
                trial, exact=exact, require_rows=lambda: require_independent_rows(model, runner, inputs)
            )
    rows = Linearised(outputs, features, slopes, reading.variance)
    parameters = [(call.weight, bias) for call, bias in zip(used, biases, strict=True)]
    return Capture(reading.layout, rows if wants_gradient else rows.map(Tensor.detach), parameters)


def require_independent_rows(model: nn.Module, runner: Runner, inputs: Inputs) -> None:
    if independent_rows(model, runner, inputs) is False:
        raise ModelError(
            "A row's output depends on the other rows of its batch, so this last layer cannot be followed. Check that "
            f"rows are on axis 0, or pass output_fn to pick an output from before they mix. {OTHER_WRAPPERS}"
        )


def _shared_features(
    heads: list[Head], inputs: tuple[Tensor, ...], biases: list[Tensor | None], n_rows: int, *, wait: bool
) -> Tensor:
    """Unless it may `wait` for the comparison of the heads' inputs, rows where they differ get NaN."""
    features, *others = inputs
    same = all(other.shape == features.shape for other in others)
    if same and others:
        equal = torch.stack([torch.isclose(other, features, 0, 0, equal_nan=True).all(-1) for other in others]).all(0)
        same, features = not wait or bool(equal.all()), spoiled(features, ~equal, n_rows)
    if not same or len({head.key for head in heads}) < len(heads) or len({bias is None for bias in biases}) > 1:
        raise NoFastRule(
            f"The model's output comes from several last layers ({', '.join(head.key for head in heads[:5])}), "
            "which are not distinct, do not share their input, or differ in having a bias. Pass output_fn to pick the "
            f"output of one. {OTHER_WRAPPERS}"
        )
    return features if biases[0] is None else nn.functional.pad(features, (0, 1), value=1.0)


def _unused(heads: list[Head]) -> ModelError:
    return ModelError(
        f"This call's output does not come from the last layer that was fitted ({heads[0].key}). "
        "Call the model as fit did, or fit one wrapper for each of its heads."
    )
