"""The operations whose per-example gradients have a closed form. To add one, add it to `RULES`.

A rule reads one call of an operation, and says how each weight enters it: as a `Product` with features, or
`Elementwise`. Either turns the gradient at the operation's result, (B, K, *the result's shape for one example), into
the weight's. A rule returns `None` for a call that it does not cover, which is then left to autograd.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .._model.operations import ConvWindow
from .jacobians import EmbeddingJacobian, FactoredJacobian

SplitExamples = Callable[[Tensor], Tensor]
"""Takes a tensor whose leading axes are those of the operation's result, and gives it a first axis over examples."""


@dataclass(frozen=True)
class Elementwise:
    """A use such as a bias or a gain: the result moves by `slope` times the weight, which is broadcast from `shape`."""

    weight: Tensor
    shape: tuple[int, ...]
    slope: Tensor | None = None

    def dense(self, gradient: Tensor, split: SplitExamples) -> Tensor:
        """Return the gradient in the weight, (B, K, elements)."""
        if self.slope is not None:
            gradient = gradient * split(self.slope.to(gradient.device))[:, None]
        ones = [1] * (gradient.ndim - 2 - len(self.shape))
        return gradient.sum_to_size(*gradient.shape[:2], *ones, *self.shape).reshape(*gradient.shape[:2], -1)


@dataclass(frozen=True)
class Product:
    """A use as a matrix: z = W a + bias at each position, where W has `shape` (G, Z, D)."""

    weight: Tensor
    shape: tuple[int, int, int]
    transposed: bool
    """Whether the weight's elements are in the order (G, D, Z)."""
    input: Tensor
    bias: Elementwise | None = None
    window: ConvWindow | None = None
    """A convolution's window. It takes patches of the input, or of the result if the convolution is transposed."""
    lookup: bool = False
    """Whether the input holds the indices of one-hot features."""
    padding_index: int | None = None
    _cached_features: dict[bool, Tensor] = field(default_factory=dict)

    def factors(
        self, gradient: Tensor, split: SplitExamples, *, biased: bool = False
    ) -> FactoredJacobian | EmbeddingJacobian:
        """Return the gradient in W as its factors. With `biased`, the features end in a 1."""
        groups, n_preactivations, n_features = self.shape
        gradient = self._channels_last(gradient, as_patches=self.transposed)
        gradient = gradient.reshape(*gradient.shape[:2], -1, groups * n_preactivations)
        gradient = rearrange(gradient, "b k t (g z) -> b g k t z", g=groups)
        if self.lookup:
            indices = split(self.input).reshape(len(gradient), -1).to(gradient.device, torch.long)
            if self.padding_index is not None:
                gradient = gradient * (indices != self.padding_index % n_features)[:, None, None, :, None]
            return EmbeddingJacobian(gradient, indices, n_features)
        if biased not in self._cached_features:
            features = self._channels_last(split(self.input).to(gradient), as_patches=not self.transposed)
            features = rearrange(features, "b ... (g d) -> b g (...) d", g=groups)
            self._cached_features[biased] = _append_ones(features) if biased else features
        return FactoredJacobian(gradient, self._cached_features[biased])

    def dense(self, gradient: Tensor, split: SplitExamples) -> Tensor:
        """Return the gradient in the weight, (B, K, elements)."""
        pattern = "b g k z d -> b k (g d z)" if self.transposed else "b g k z d -> b k (g z d)"
        return rearrange(self.factors(gradient, split).dense(), pattern)

    def _channels_last(self, tensor: Tensor, *, as_patches: bool) -> Tensor:
        """Move a convolution's channels, or its patches, to the last axis. Any other product has them there."""
        if self.window is None:
            return tensor
        return self.window.patches(tensor) if as_patches else tensor.movedim(-len(self.window.kernel) - 1, -1)


def _append_ones(features: Tensor) -> Tensor:
    """Append a feature that is always 1, keeping the memory layout."""
    ones = features.new_ones(*features.shape[:-1], 1)
    return torch.cat([features, ones], -1) if features.stride(-1) == 1 else torch.cat([features.mT, ones.mT], -2).mT


Use = Elementwise | Product
Match = tuple[list[Use], list[int]]
"""What a rule returns: the uses of the weights, and the axes of the result that may run over examples."""


@dataclass(frozen=True)
class Call:
    """One call of an operation, as a rule sees it."""

    func: Any
    arguments: dict[str, Any]
    weights: dict[str, Tensor]
    """The arguments that depend on the chosen parameters and not on the model's input."""
    copy: Callable[[Tensor], Tensor]
    """Returns a copy of a tensor, which later in-place writes do not reach."""
    embedding_behind: Callable[[Tensor], "Call | None"]
    """Returns the embedding call that made a weight, if one did."""

    def bias(self, shape: tuple[int, ...] | None = None) -> Elementwise | None:
        """Return the use of the argument `bias` if it is a weight, broadcast from `shape` or from its own shape."""
        bias = self.weights.get("bias")
        return None if bias is None else Elementwise(bias, tuple(bias.shape) if shape is None else shape)


def _linear(call: Call, result: Tensor) -> Match | None:
    transposed = "matrix" in call.arguments
    name = "matrix" if transposed else "weight"
    x, weight, bias = call.arguments["input"], call.arguments[name], call.bias()
    if "input" in call.weights or weight.ndim > 2 or (bias and len(bias.shape) > 1):
        return None
    uses: list[Use] = [bias] if bias else []
    if name in call.weights:
        shape = (1, weight.numel() // x.shape[-1], x.shape[-1])
        uses.append(Product(weight, shape, transposed, call.copy(x), bias))
    return uses, list(range(x.ndim - 1))


def _convolution(call: Call, result: Tensor, *, transposed: bool = False) -> Match | None:
    x, weight, groups = call.arguments["input"], call.arguments["weight"], call.arguments.get("groups", 1)
    if "input" in call.weights:
        return None
    spatial_axes = weight.ndim - 2
    window = ConvWindow.of(weight, call.arguments, tuple(x.shape[-spatial_axes:]) if transposed else None)
    bias = call.bias((result.shape[-spatial_axes - 1], *[1] * spatial_axes))
    uses: list[Use] = [bias] if bias else []
    if "weight" in call.weights:
        channels, patch_size = len(weight) // groups, weight.shape[1:].numel()
        shape = (groups, patch_size, channels) if transposed else (groups, channels, patch_size)
        uses.append(Product(weight, shape, transposed, call.copy(x), None if transposed else bias, window))
    return uses, [0] if x.ndim == weight.ndim else []


def _embedding(call: Call, result: Tensor) -> Match:
    weight, indices = call.arguments["weight"], call.arguments["input"].expand(result.shape[:-1]).clone()
    shape = (1, weight.shape[1], weight.shape[0])
    use = Product(weight, shape, True, indices, lookup=True, padding_index=call.arguments.get("padding_idx"))
    return [use], list(range(indices.ndim))


def _norm(call: Call, result: Tensor, *, by_channel: bool = False) -> Match | None:
    if call.weights.keys() - {"weight", "bias"}:
        return None
    channels = _channel_shape(result) if by_channel else None
    uses = [bias] if (bias := call.bias(channels)) else []
    if (weight := call.weights.get("weight")) is not None:
        settings = {name: value for name, value in call.arguments.items() if name not in ("input", "weight", "bias")}
        normalised = call.func(call.copy(call.arguments["input"]), **settings)
        uses.append(Elementwise(weight, channels or tuple(weight.shape), normalised))
    return _broadcast(uses, result)


def _prelu(call: Call, result: Tensor) -> Match | None:
    if "input" in call.weights:
        return None
    weight = call.weights["weight"]
    shape = _channel_shape(result) if weight.numel() > 1 else ()
    return _broadcast([Elementwise(weight, shape, call.copy(call.arguments["input"]).clamp(max=0))], result)


def _arithmetic(call: Call, result: Tensor, *, kind: str) -> Match:
    ((side, weight),) = call.weights.items()
    weight_is_first = side == "input"
    if kind == "add":
        embedding = call.embedding_behind(weight)  # such as position embeddings, which all examples share
        if embedding is not None and weight.shape[-1] == result.shape[-1]:
            return _embedding(embedding, result)
        return _broadcast([Elementwise(weight, tuple(weight.shape))], result)
    if kind == "sub":
        slope = result.new_full((), 1 if weight_is_first else -1)
    else:
        slope = other = call.copy(call.arguments["other" if weight_is_first else "input"])
        if kind == "div":
            slope = 1 / other if weight_is_first else -other / weight.detach().square()
    return _broadcast([Elementwise(weight, tuple(weight.shape), slope.expand_as(result))], result)


def expansion(weight: Tensor, result: Tensor) -> Match | None:
    """The rule for `expand`, or a `repeat` that does the same, as when each example is given a class token."""
    sizes = zip(reversed(weight.shape), reversed(result.shape), strict=False)
    if result.numel() < weight.numel() or any(old not in (1, new) for old, new in sizes):
        return None
    return _broadcast([Elementwise(weight, tuple(weight.shape))], result)


def _channel_shape(result: Tensor) -> tuple[int, ...]:
    return (result.shape[1], *[1] * (result.ndim - 2))


def _broadcast(uses: list[Elementwise], result: Tensor) -> Match:
    """Pair the uses with the axes along which all of them are broadcast. Only those can run over examples."""
    shapes = [(1,) * (result.ndim - len(use.shape)) + use.shape for use in uses]
    return list(uses), [axis for axis in range(result.ndim) if all(shape[axis] == 1 for shape in shapes)]


_channel_norm = partial(_norm, by_channel=True)
_TABLE: list[tuple[list[Any], str, Callable[[Call, Tensor], Match | None]]] = [
    ([F.linear], "input weight bias", _linear),
    ([torch.addmm], "bias input matrix", _linear),
    ([torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], "input matrix", _linear),
    ([F.conv1d, F.conv2d, F.conv3d], "input weight bias stride padding dilation groups", _convolution),
    (
        [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d],
        "input weight bias stride padding output_padding groups dilation",
        partial(_convolution, transposed=True),
    ),
    ([F.embedding], "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse", _embedding),
    ([F.layer_norm], "input normalized_shape weight bias eps", _norm),
    ([F.rms_norm], "input normalized_shape weight eps", _norm),
    ([F.group_norm], "input num_groups weight bias eps", _channel_norm),
    ([F.batch_norm], "input running_mean running_var weight bias training momentum eps", _channel_norm),
    ([F.instance_norm], "input running_mean running_var weight bias use_input_stats momentum eps", _channel_norm),
    ([F.prelu], "input weight", _prelu),
    ([torch.add, Tensor.add, Tensor.add_], "input other", partial(_arithmetic, kind="add")),
    ([torch.sub, Tensor.sub, Tensor.sub_], "input other", partial(_arithmetic, kind="sub")),
    ([torch.mul, Tensor.mul, Tensor.mul_], "input other", partial(_arithmetic, kind="mul")),
    ([torch.div, Tensor.div, Tensor.div_], "input other", partial(_arithmetic, kind="div")),
]
RULES = {func: rule for funcs, _, rule in _TABLE for func in funcs}
ARGUMENT_NAMES = {func: names.split() for funcs, names, _ in _TABLE for func in funcs}
CONVOLUTIONS = {func for func, rule in RULES.items() if rule is _convolution}
LINEAR_MAPS = CONVOLUTIONS | {func for func, rule in RULES.items() if rule is _linear}
