"""The operations whose per-example gradients have a fast form. To add one, add it to `RULES`.

A rule is given the operation's arguments by name, and returns the uses of its weights and the axes of its result
that may run over examples, or `None` if it does not cover this call. Anything uncovered is left to autograd.

How a weight enters one operation, and how the gradient at that operation's result becomes the weight's.

Such a gradient arrives as (B, K, *the result's shape for one example): K outputs of each of B examples.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._model.operations import Window
from .jacobians import EmbeddingJacobian, FactoredJacobian

Split = Callable[[Tensor], Tensor]
"""Takes a tensor whose leading axes are the result's, and gives it a first axis over examples."""


@dataclass(frozen=True)
class Elementwise:
    """The result moves by `slope` times the weight, which is broadcast from `shape`."""

    weight: Tensor
    shape: tuple[int, ...]
    slope: Tensor | None = None

    def dense(self, gradient: Tensor, split: Split) -> Tensor:
        """(B, K, the weight's elements)"""
        if self.slope is not None:
            gradient = gradient * split(self.slope.to(gradient.device))[:, None]
        ones = [1] * (gradient.ndim - 2 - len(self.shape))
        return gradient.sum_to_size(*gradient.shape[:2], *ones, *self.shape).reshape(*gradient.shape[:2], -1)


@dataclass(frozen=True)
class Product:
    """results = W features + bias at each position, with W (G, Z, D)."""

    weight: Tensor
    shape: tuple[int, int, int]
    transposed: bool
    """The weight's elements are in the order (G, D, Z)."""
    input: Tensor
    bias: Elementwise | None = None
    window: Window | None = None
    """A convolution's. A transposed one takes its patches from the pre-activations, and any other from the input."""
    lookup: bool = False
    """The input holds the indices of one-hot features."""
    padding_index: int | None = None
    _features: dict[bool, Tensor] = field(default_factory=dict)

    def factors(self, gradient: Tensor, split: Split, *, biased: bool = False) -> FactoredJacobian | EmbeddingJacobian:
        """With `biased`, the features end in a 1."""
        groups, n_preactivations, n_features = self.shape
        if self.window is not None:
            gradient = self.window.patches(gradient) if self.transposed else self._channels_last(gradient)
        preactivations = gradient.reshape(*gradient.shape[:2], -1, groups, n_preactivations).movedim(3, 1)
        if self.lookup:
            indices = split(self.input).reshape(len(preactivations), -1).to(gradient.device, torch.long)
            if self.padding_index is not None:
                preactivations = preactivations * (indices != self.padding_index % n_features)[:, None, None, :, None]
            return EmbeddingJacobian(preactivations, indices, n_features)
        if biased not in self._features:
            features = split(self.input).to(gradient)
            if self.window is not None:
                features = self._channels_last(features) if self.transposed else self.window.patches(features)
            features = features.reshape(len(features), -1, groups, n_features).movedim(2, 1)
            self._features[biased] = _with_ones(features) if biased else features
        return FactoredJacobian(preactivations, self._features[biased])

    def dense(self, gradient: Tensor, split: Split) -> Tensor:
        """(B, K, the weight's elements)"""
        matrices = self.factors(gradient, split).dense().movedim(1, 2)
        return (matrices.mT if self.transposed else matrices).flatten(2)

    def _channels_last(self, images: Tensor) -> Tensor:
        assert self.window is not None
        return images.movedim(-len(self.window.kernel) - 1, -1)


def _with_ones(features: Tensor) -> Tensor:
    """In the same order in memory."""
    ones = features.new_ones(*features.shape[:-1], 1)
    return torch.cat([features, ones], -1) if features.stride(-1) == 1 else torch.cat([features.mT, ones.mT], -2).mT


Use = Elementwise | Product


@dataclass(frozen=True)
class Site:
    """One operation between weights and something that depends on the input."""

    probe: Tensor
    """Zeros that were added to the result, so its gradient is the result's, whatever is later done in place."""
    uses: list[Use]
    axes: list[int]
    """The result's axes that may run over examples."""


Found = tuple[list[Use], list[int]] | None


@dataclass(frozen=True)
class Call:
    func: Any
    given: dict[str, Any]
    weights: dict[str, Tensor]
    """The arguments that are made from the chosen parameters alone."""
    keep: Callable[[Tensor], Tensor]
    """A copy that is safe from later writes."""
    looked_up: Callable[[Tensor], "Call | None"]
    """The embedding call that made a weight, if one did."""

    def offset(self, shape: tuple[int, ...] | None = None) -> Elementwise | None:
        bias = self.weights.get("bias")
        return None if bias is None else Elementwise(bias, tuple(bias.shape) if shape is None else shape)


def _linear(call: Call, result: Tensor) -> Found:
    x, transposed = call.given["input"], "matrix" in call.given
    name = "matrix" if transposed else "weight"
    weight, bias = call.given[name], call.offset()
    if "input" in call.weights or weight.ndim > 2 or (bias and len(bias.shape) > 1):
        return None
    uses: list[Use] = [bias] if bias else []
    if name in call.weights:
        shape = (1, weight.numel() // x.shape[-1], x.shape[-1])
        uses.append(Product(weight, shape, transposed, call.keep(x), bias))
    return uses, list(range(x.ndim - 1))


def _convolution(transposed: bool, call: Call, result: Tensor) -> Found:
    x, weight, groups = call.given["input"], call.given["weight"], call.given.get("groups", 1)
    if "input" in call.weights:
        return None
    rank = weight.ndim - 2
    window = Window.of(weight, call.given, tuple(x.shape[-rank:]) if transposed else None)
    bias = call.offset((result.shape[-rank - 1], *[1] * rank))
    uses: list[Use] = [bias] if bias else []
    if "weight" in call.weights:
        outer, inner = len(weight) // groups, weight.shape[1:].numel()
        shape = (groups, inner, outer) if transposed else (groups, outer, inner)
        uses.append(Product(weight, shape, transposed, call.keep(x), None if transposed else bias, window))
    return uses, [0] if x.ndim == weight.ndim else []


def _embedding(call: Call, result: Tensor) -> Found:
    weight, indices = call.given["weight"], call.given["input"].expand(result.shape[:-1]).clone()
    shape = (1, weight.shape[1], weight.shape[0])
    use = Product(weight, shape, True, indices, lookup=True, padding_index=call.given.get("padding_idx"))
    return [use], list(range(indices.ndim))


def _norm(by_channel: bool, call: Call, result: Tensor) -> Found:
    if call.weights.keys() - {"weight", "bias"}:
        return None
    channels = _channels(result) if by_channel else None
    uses = [bias] if (bias := call.offset(channels)) else []
    if (weight := call.weights.get("weight")) is not None:
        plain = {name: value for name, value in call.given.items() if name not in ("input", "weight", "bias")}
        normalised = call.func(call.keep(call.given["input"]), **plain)
        uses.append(Elementwise(weight, channels or tuple(weight.shape), normalised))
    return _broadcast(uses, result)


def _prelu(call: Call, result: Tensor) -> Found:
    if "input" in call.weights:
        return None
    weight = call.weights["weight"]
    shape = _channels(result) if weight.numel() > 1 else ()
    return _broadcast([Elementwise(weight, shape, call.keep(call.given["input"]).clamp(max=0))], result)


def _arithmetic(kind: str, call: Call, result: Tensor) -> Found:
    ((side, weight),) = call.weights.items()
    first = side == "input"
    if kind == "add":
        source = call.looked_up(weight)  # such as position embeddings, which all examples share
        if source is not None and weight.shape[-1] == result.shape[-1]:
            return _embedding(source, result)
        return _broadcast([Elementwise(weight, tuple(weight.shape))], result)
    if kind == "sub":
        slope = result.new_full((), 1 if first else -1)
    else:
        other = call.keep(call.given["other" if first else "input"])
        slope = other if kind == "mul" else 1 / other if first else -other / weight.detach().square()
    return _broadcast([Elementwise(weight, tuple(weight.shape), slope.expand_as(result))], result)


def copies(weight: Tensor, result: Tensor) -> Found:
    """`expand`, or a `repeat` that does the same, as when a class token is given to each example."""
    grown = zip(reversed(weight.shape), reversed(result.shape), strict=False)
    if any(old not in (1, new) for old, new in grown):
        return None
    return _broadcast([Elementwise(weight, tuple(weight.shape))], result)


def _channels(result: Tensor) -> tuple[int, ...]:
    return (result.shape[1], *[1] * (result.ndim - 2))


def _broadcast(uses: list[Elementwise], result: Tensor) -> Found:
    shapes = [(1,) * (result.ndim - len(use.shape)) + use.shape for use in uses]
    return list(uses), [axis for axis in range(result.ndim) if all(shape[axis] == 1 for shape in shapes)]


_CONVOLUTION = "input weight bias stride padding dilation groups"
_TRANSPOSED = "input weight bias stride padding output_padding groups dilation"
_TABLE: list[tuple[list[Any], str, Callable[[Call, Tensor], Found]]] = [
    ([F.linear], "input weight bias", _linear),
    ([torch.addmm], "bias input matrix", _linear),
    ([torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], "input matrix", _linear),
    ([F.conv1d, F.conv2d, F.conv3d], _CONVOLUTION, functools.partial(_convolution, False)),
    ([F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], _TRANSPOSED, functools.partial(_convolution, True)),
    ([F.embedding], "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse", _embedding),
    ([F.layer_norm], "input normalized_shape weight bias eps", functools.partial(_norm, False)),
    ([F.rms_norm], "input normalized_shape weight eps", functools.partial(_norm, False)),
    ([F.group_norm], "input num_groups weight bias eps", functools.partial(_norm, True)),
    (
        [F.batch_norm],
        "input running_mean running_var weight bias training momentum eps",
        functools.partial(_norm, True),
    ),
    (
        [F.instance_norm],
        "input running_mean running_var weight bias use_input_stats momentum eps",
        functools.partial(_norm, True),
    ),
    ([F.prelu], "input weight", _prelu),
    *(
        (
            [getattr(torch, kind), getattr(Tensor, kind), getattr(Tensor, f"{kind}_")],
            "input other",
            functools.partial(_arithmetic, kind),
        )
        for kind in ("add", "sub", "mul", "div")
    ),
]
RULES = {func: (names.split(), rule) for funcs, names, rule in _TABLE for func in funcs}
