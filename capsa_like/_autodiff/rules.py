"""The operations whose per-example gradients have a fast form. To add one, add it to `RULES`.

A rule is given the operation's arguments by name, and returns the uses of its weights and the axes of its result
that may run over examples, or `None` if it does not cover this call. Anything uncovered is left to autograd.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._model.window import Window
from .uses import Elementwise, Product, Use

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
