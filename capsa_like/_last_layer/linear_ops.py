"""See a model's linear maps as operations, whichever module or function makes them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._model.lazy_weights import Arrivals, gathered
from .._model.weight_tracker import WeightTracker, tensors_in
from .._model.window import Window

_NOT_AN_OPERAND = tuple | list | str  # as the first argument of `cat` and `einsum` is
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    torch.addmm: ("bias", "input", "transposed"),
    **dict.fromkeys([torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], ("input", "transposed")),
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _CONVOLUTION),
}


@dataclass(frozen=True)
class LinearCall:
    """z = weight @ a + bias at each position of the result."""

    key: str
    """The names of the parameters that the weight is made from."""
    parameters: frozenset[str]
    """Those of the weight and the bias, less any buffers."""
    input: Tensor
    axis: int
    """The axis of z in the result, counted from the end."""
    weight: Tensor
    """(Z, D)"""
    bias: Tensor | None
    run: Callable[[Tensor], Tensor]
    """The operation, on this input or another."""
    window: Window | None
    """For a convolution that reads more than one position."""

    def features(self) -> Tensor:
        """a at each position, (Q, D), as a copy that later writes to the input do not reach."""
        if self.window is None:
            return by_position(gathered(self.input), self.axis).clone()
        return by_position(self.window.patches(self.input.clone()), -1)


def by_position(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])


class LinearOps(TorchFunctionMode):
    """Hands `on_linear` each product with a weight: a matrix that comes from the module's own tensors alone."""

    def __init__(self, module: nn.Module, on_linear: Callable[[LinearCall], Tensor], keys: Collection[str] = ()):
        """With `keys`, it hands over only those products."""
        super().__init__()
        self._on_linear, self._keys = on_linear, keys
        parameters = dict(module.named_parameters())
        self._parameters = frozenset(parameters)
        self._arrivals = Arrivals(module, parameters)
        self._own = WeightTracker((*parameters.items(), *module.named_buffers()), arrivals=self._arrivals)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ARGUMENTS and (call := self._linear_call(func, args, kwargs)):
            return self._on_linear(call)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(result, Tensor) and (self._own.origin(first) is not None or isinstance(first, _NOT_AN_OPERAND)):
            self._own.mark([result], self._own.joint_origin(tensors_in((args, kwargs))))
        return result

    def _linear_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> LinearCall | None:
        names = _ARGUMENTS[func]
        given = dict(zip(names, args, strict=False)) | kwargs
        weight: Any = given.get("weight", given.get("transposed"))
        position = names.index("input")
        if not (sources := self._own.origin(weight)) or position >= len(args) or given.keys() - set(names):
            return None
        key = "+".join(sorted(sources))
        if self._own.origin(args[position]) is not None or (self._keys and key not in self._keys):
            return None
        axis, window = -1, None
        if names is _CONVOLUTION:
            window = None if (whole := Window.of(weight, given)).is_pointwise else whole
            if given.get("groups", 1) != 1 or (window and sources.isdisjoint(self._parameters)):  # a fixed filter
                return None
            axis, weight = 1 - weight.ndim, weight.flatten(1)
        elif weight.ndim != 2:
            return None

        def run(features: Tensor) -> Tensor:
            return func(*args[:position], features, *args[position + 1 :], **kwargs)

        matrix = weight.T if "transposed" in given else weight
        of_bias = self._own.origin(given.get("bias"))
        bias = None if of_bias is None else given["bias"]
        parameters = self._parameters & sources.union(of_bias or ())
        return LinearCall(key, parameters, args[position], axis, matrix, bias, run, window)
