"""Find the last layer from what the output depends on, and linearise the model in that layer's weights."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ModelError
from .._layout import Layout
from .._linearised import Linearised
from .._seeds import generator
from .batches import Inputs
from .linear_ops import LinearCall, LinearOps
from .outputs import Runner
from .tail import follow_tail
from .task import Task
from .twin import alias, named_tensors, twin

_OTHER_WRAPPERS = "EnsembleWrapper, and DropoutWrapper on a model with dropout, need no last layer."


@dataclass(frozen=True)
class Head:
    """One linear map of the last layer. Heads on the same features are parts of one layer."""

    key: str
    use: int
    """Which of the weight's `uses` in a forward pass this is."""
    uses: int
    added_bias: str | None
    """A parameter that the model adds to the result itself."""


def find_heads(model: nn.Module, runner: Runner, inputs: Inputs) -> list[Head]:
    """The linear maps that reach the output without passing through another."""
    found: list[tuple[LinearCall, int, Tensor]] = []
    uses: Counter[str] = Counter()
    parameters: dict[str, Tensor] = {}

    def differentiable(name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            return parameters.setdefault(name, tensor.detach().requires_grad_())
        return alias(name, tensor)

    def cut(call: LinearCall) -> Tensor:
        result = call.run(call.input).detach()
        found.append((call, uses[call.key], _probe(result)))
        uses[call.key] += 1
        return result + found[-1][2]

    with torch.inference_mode(False), torch.enable_grad():
        module = twin(model, substitute=differentiable)
        with LinearOps(module, cut):
            output = runner(module, inputs.map(Tensor.detach)).output
        leaves = [probe for _, _, probe in found] + list(parameters.values())
        gradients: Any = [None] * len(leaves)
        if output.requires_grad and leaves:
            direction = torch.randn(output.shape, generator=generator(0, "last layer")).to(output)
            gradients = torch.autograd.grad(output, leaves, direction, allow_unused=True)
    after = {name: g for name, g in zip(parameters, gradients[len(found) :], strict=True) if g is not None}
    heads = [
        Head(call.key, use, uses[call.key], _added_bias(call, gradient, after))
        for (call, use, _), gradient in zip(found, gradients, strict=False)
        if gradient is not None
    ]
    matrices = [name for name, gradient in after.items() if gradient.squeeze().ndim > 1]
    if matrices:
        raise ModelError(
            f"The model ends in an operation on {matrices[-1]!r}, but the last layer must be a linear layer, a "
            f"matrix product or a 1×1 convolution. {_OTHER_WRAPPERS}"
        )
    if not heads:
        raise ModelError(
            "The model's output does not depend differentiably on any linear layer, so it has no last layer. "
            f"TorchScript, no_grad or detach in forward hide one. {_OTHER_WRAPPERS}"
        )
    return heads


def _probe(result: Tensor) -> Tensor:
    """Zeros to add to `result`, whose gradient is the result's and survives later in-place operations."""
    return result.new_zeros(()).expand(result.shape).requires_grad_()


def _added_bias(call: LinearCall, gradient: Tensor, after: dict[str, Tensor]) -> str | None:
    """A parameter is the map's bias if its gradient is the result's, summed over positions."""
    if call.bias is not None:
        return None
    summed = _by_position(gradient, call.axis).sum(0)
    tolerance = torch.finfo(summed.dtype).eps ** 0.5 * summed.abs().max()
    alike = (name for name, own in after.items() if own.numel() == len(summed))
    return next((name for name in alike if (after[name].flatten() - summed).abs().max() < tolerance), None)


def _by_position(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])


@dataclass(frozen=True)
class Capture:
    layout: Layout
    rows: Linearised
    parameters: list[tuple[Tensor, Tensor | None]]
    """Each head's weight (Z, D) and bias."""

    @property
    def biased(self) -> bool:
        return self.parameters[0][1] is not None

    def weights(self) -> Tensor:
        """The layer's weights with the bias as a last column, as it is in the features: (Z, D)."""
        joined = [w if b is None else torch.cat([w, b.expand(len(w))[:, None]], 1) for w, b in self.parameters]
        return torch.cat(joined).detach().double()


def capture(
    model: nn.Module, runner: Runner, task: Task, heads: list[Head], inputs: Inputs, *, exact: bool = False
) -> Capture:
    """One forward pass. Unless `exact`, class logits may be linearised up to a shift that all of them share."""
    calls: dict[str, list[tuple[LinearCall, Tensor, Tensor, Tensor, Any]]] = defaultdict(list)
    keys, wants_gradient = {head.key for head in heads}, inputs.wants_gradient

    def record(call: LinearCall) -> Tensor:
        result = call.run(call.input)
        if call.key in keys:
            probe = _probe(result)
            result = result + probe
            calls[call.key].append((call, _by_position(call.input, call.axis).clone(), probe, result, result.grad_fn))
        return result

    with torch.inference_mode(False), torch.enable_grad():
        module = twin(model)
        with LinearOps(module, record):
            returned = runner(module, inputs if wants_gradient else inputs.map(Tensor.detach))
        if any(len(calls[head.key]) < head.uses - head.use for head in heads):
            raise _unused(heads)
        used, inputs_of, probes, results, nodes = zip(*(calls[h.key][h.use - h.uses] for h in heads), strict=True)
        biases = [
            call.bias if head.added_bias is None else dict(named_tensors(module))[head.added_bias].flatten()
            for head, call in zip(heads, used, strict=True)
        ]
        reading = task.read(returned)
        features = _shared_features(heads, inputs_of, biases).to(reading.outputs.dtype)

        def pull(cotangent: Tensor) -> Tensor:
            gradients = torch.autograd.grad(
                reading.outputs,
                probes,
                cotangent,
                retain_graph=True,
                create_graph=wants_gradient,
                allow_unused=True,
            )
            if any(gradient is None for gradient in gradients):
                raise _unused(heads)
            by_head = [_by_position(g, call.axis) for g, call in zip(gradients, used, strict=True)]
            return torch.cat(by_head, -1).to(cotangent.dtype)

        untouched = len(heads) == 1 and task.logits(returned) is results[0] and results[0].grad_fn is nodes[0]
        if untouched and len(features) == len(reading.outputs) and task.class_dim in (None, used[0].axis):
            tail = reading.outputs.new_ones(()).expand(reading.outputs.shape)
        elif not reading.outputs.requires_grad:
            raise _unused(heads)
        else:
            free_shift = task.name == "classification" and not exact
            features, tail = follow_tail(pull, reading.outputs, features, results[0].dtype, free_shift=free_shift)
    rows = Linearised(reading.outputs, features, tail, reading.variance)
    parameters = [(call.weight, bias) for call, bias in zip(used, biases, strict=True)]
    return Capture(reading.layout, rows if wants_gradient else rows.map(Tensor.detach), parameters)


def _shared_features(heads: list[Head], inputs: tuple[Tensor, ...], biases: list[Tensor | None]) -> Tensor:
    features = inputs[0]
    same = all(a.shape == features.shape and torch.allclose(a, features, 0, 0, equal_nan=True) for a in inputs[1:])
    if not same or len({head.key for head in heads}) < len(heads) or len({bias is None for bias in biases}) > 1:
        raise ModelError(
            f"The model's output comes from several last layers ({', '.join(head.key for head in heads[:5])}), "
            "which must be distinct, share their input, and all have a bias or none. Pass output_fn to pick the "
            f"output of one. {_OTHER_WRAPPERS}"
        )
    return features if biases[0] is None else nn.functional.pad(features, (0, 1), value=1.0)


def _unused(heads: list[Head]) -> ModelError:
    return ModelError(
        f"This call's output does not come from the last layer that was fitted ({heads[0].key}). "
        "Call the model as fit did, or fit one wrapper for each of its heads."
    )
