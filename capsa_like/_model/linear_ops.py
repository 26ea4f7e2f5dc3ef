"""See a model's linear maps as operations, whichever module or function makes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch_private import tree_leaves
from .twin import named_tensors

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    torch.addmm: ("bias", "input", "transposed"),
    **dict.fromkeys([torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], ("input", "transposed")),
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _CONVOLUTION),
}


@dataclass(frozen=True)
class LinearCall:
    """z = weight @ a + bias at each position of the input."""

    key: str
    """The names of the parameters that the weight is made from."""
    input: Tensor
    axis: int
    """The axis of a in the input and of z in the result, counted from the end."""
    weight: Tensor
    """(Z, D)"""
    bias: Tensor | None
    run: Callable[[Tensor], Tensor]
    """The operation, on this input or another."""


class LinearOps(TorchFunctionMode):
    """Hands `on_linear` each product with a weight: a matrix that comes from the module's own tensors alone."""

    def __init__(self, module: nn.Module, on_linear: Callable[[LinearCall], Tensor]):
        super().__init__()
        self._on_linear = on_linear
        # The tensor is kept beside its origins so that its id is not reused.
        self._origins = {id(tensor): (tensor, {name}) for name, tensor in named_tensors(module)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ARGUMENTS and (call := self._linear_call(func, args, kwargs)):
            return self._on_linear(call)
        result = func(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(result, Tensor) and (id(first) in self._origins or isinstance(first, tuple | list)):
            operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            if all(id(operand) in self._origins for operand in operands):
                names = set().union(*(self._origins[id(operand)][1] for operand in operands))
                self._origins[id(result)] = (result, names)
            else:
                self._origins.pop(id(result), None)
        return result

    def _linear_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> LinearCall | None:
        names = _ARGUMENTS[func]
        given = dict(zip(names, args, strict=False)) | kwargs
        weight: Any = given.get("weight", given.get("transposed"))
        position = names.index("input")
        if id(weight) not in self._origins or position >= len(args) or given.keys() - set(names):
            return None
        key = "+".join(sorted(self._origins[id(weight)][1]))
        if not key or id(args[position]) in self._origins:
            return None
        axis = -1
        if names is _CONVOLUTION:
            if not _pointwise(weight, given):
                return None
            axis, weight = 1 - weight.ndim, weight.flatten(1)
        elif weight.ndim != 2:
            return None

        def run(features: Tensor) -> Tensor:
            return func(*args[:position], features, *args[position + 1 :], **kwargs)

        matrix = weight.T if "transposed" in given else weight
        bias = given.get("bias") if id(given.get("bias")) in self._origins else None
        return LinearCall(key, args[position], axis, matrix, bias, run)


def _pointwise(weight: Tensor, given: dict[str, Any]) -> bool:
    return (
        set(weight.shape[2:]) == {1}
        and given.get("groups", 1) == 1
        and set(tree_leaves(given.get("stride", 1))) == {1}
        and set(tree_leaves(given.get("padding", 0))) <= {0, "same", "valid"}
    )
