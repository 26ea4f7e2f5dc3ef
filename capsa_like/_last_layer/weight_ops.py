"""See every operation that applies parameters to features, whether or not it is a linear map on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ModelError
from .._model.inputs import Inputs
from .._model.weight_tracker import WeightTracker, tensors_in
from .._runtime.torch_private import tree_map_only
from .linear_ops import LinearCall, LinearOps

_CONTRACTIONS = {
    *("linear", "bilinear", "einsum", "tensordot", "inner", "dot", "matmul", "rmatmul", "mm", "bmm", "mv"),
    *("addmm", "baddbmm", "addmv", "cosine_similarity", "cdist", "pairwise_distance", "multi_head_attention_forward"),
    *("vecdot", "multi_dot", "vdot", "addbmm", "convolution"),
    *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)),
    *(f"{kind}{end}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for end in ("", "_cell")),
}
_BROADCASTS = {"mul", "rmul", "multiply", "sub", "rsub", "subtract"}  # as in a product or a distance written out
_SUMS = {"add", "radd", "iadd"}
_LIKE_OTHERS = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # only their first operand gives values


@dataclass(frozen=True)
class OtherCall:
    """An operation with weights that is not a `LinearCall`."""

    key: str
    parameters: frozenset[str]
    run: Callable[[Callable[[Tensor], Tensor]], Any]
    """The operation, on a function of each of its features."""


class TakesGradient(Exception):
    """Stops a pass at the point where the model differentiates these tensors, as for forces from an energy."""

    def __init__(self, energies: list[Tensor]):
        self.energies = energies


class WeightOps(LinearOps):
    """Features are what depends on the inputs. All else is a weight, such as a parameter times a constant mask."""

    def __init__(self, module: nn.Module, inputs: Inputs, on_call: Callable[[LinearCall | OtherCall], Any]):
        super().__init__(module, lambda call: self._marked(on_call(call), None))
        self._on_call = on_call
        self._weights = WeightTracker(module.named_parameters(), inputs.tensors, self._arrivals)
        self.added: set[str] = set()
        """The parameters that were added to features."""

    def _marked(self, result: Any, parameters: frozenset[str] | None) -> Any:
        self._weights.mark(tensors_in(result), parameters)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad:
            if not kwargs.get("create_graph"):
                raise ModelError(
                    "The model takes a gradient in its forward without create_graph=True, so the result has no "
                    "derivative in the weights. Pass create_graph=True there in eval mode too, or use EnsembleWrapper."
                )
            raise TakesGradient(tensors_in(args[0]))
        name = getattr(func, "__name__", "").partition(".")[0].strip("_").removeprefix("linalg_")
        operands = tensors_in(args[:1] if name in _LIKE_OTHERS else (args, kwargs))
        sources = list(map(self._weights.origin, operands))
        parameters = frozenset().union(*filter(None, sources))
        if None not in sources:
            return self._marked(super()._run(func, args, kwargs), parameters)
        if name in _SUMS:
            self.added |= parameters
        features = [t for t in operands if self._weights.origin(t) is None and t.is_floating_point()]
        weights = [operand for operand, source in zip(operands, sources, strict=True) if source]
        if not (features and weights and _applies(name, features, weights)):
            self._marked(args[0] if name == "setitem" else (), None)
            return self._marked(super()._run(func, args, kwargs), None)

        def run(change: Callable[[Tensor], Tensor]) -> Any:
            changed = {id(tensor): change(tensor) for tensor in features}
            own, named = tree_map_only(Tensor, lambda tensor: changed.get(id(tensor), tensor), (args, kwargs))
            return func(*own, **named)

        return self._marked(self._on_call(OtherCall("+".join(sorted(parameters)), parameters, run)), None)


def _applies(name: str, features: list[Tensor], weights: list[Tensor]) -> bool:
    matrix = any(map(is_matrix, weights))
    if name in _BROADCASTS:
        return matrix and torch.broadcast_shapes(features[0].shape, weights[0].shape) != features[0].shape
    return name in _CONTRACTIONS and (matrix or len(features) == 1)


def is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1
