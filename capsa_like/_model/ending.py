"""Watch one forward pass for how the model ends: in a head or in a hidden state, and along which axis."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._runtime.torch_private import has_values, tree_leaves

_NORMALISATION, _ACTIVATION, _TANH = "a normalisation", "an activation function", "a tanh"
_HIDDEN_STATES = {
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "batch_norm", "normalize"), _NORMALISATION),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"), "a recurrent layer"),
    **dict.fromkeys(("multi_head_attention_forward", "scaled_dot_product_attention"), "an attention layer"),
    **dict.fromkeys(("relu", "leaky_relu", "prelu", "gelu", "silu", "elu", "selu", "mish", "hardswish"), _ACTIVATION),
    "tanh": _TANH,
}
_SCALINGS = {"mul", "rmul", "imul", "div", "truediv", "itruediv"}
_KEEP_FEATURES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim", "getitem"),
    *("contiguous", "clone", "detach", "to", "float", "double", "type_as", "dropout", "masked_fill", "gather"),
    *("mean", "sum", "max", "amax", "cat", "stack", "add", "iadd", *_SCALINGS),
}
_MATRIX_PRODUCTS = {"linear", "matmul", "addmm", "mm"}


@dataclass(frozen=True)
class Ending:
    hidden_state: str | None = None
    """What made the output, if that is no head. It is `None` for a head, and where the operations do not tell."""
    layer_shape: tuple[int, ...] = ()
    """The shape of the result of the last linear layer or convolution that ran."""
    layer_axis: int = -1
    """The axis of that layer's outputs: 1 for a convolution."""


class EndingWatch(TorchFunctionMode):
    """Marks hidden states, and follows each mark through reshaping, pooling and scaling. Any other step drops it."""

    def __init__(self) -> None:
        super().__init__()
        self._marks = WeakTensorKeyDictionary()
        self._layer_shape: tuple[int, ...] = ()
        self._layer_axis = -1
        self._pointwise_result: Tensor | None = None

    def ending(self, output: Tensor) -> Ending:
        mark = self._marks.get(output)
        if mark == _TANH and has_values(output) and (output.abs() > 1).any():  # capped logits, c · tanh(z / c)
            mark = None
        return Ending(mark, self._layer_shape, self._layer_axis)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        operands = _float_tensors(args)
        for tensor in _float_tensors(result):
            self._marks[tensor] = self._mark(name, operands, tensor)
            if name in _MATRIX_PRODUCTS:
                self._layer_shape, self._layer_axis = tuple(tensor.shape), -1
            elif name.startswith("conv") and len(operands) > 1:
                self._layer_shape, self._layer_axis = tuple(tensor.shape), 1
                self._pointwise_result = tensor if operands[1].shape[2:].numel() == 1 else None
        return result

    def _mark(self, name: str, operands: list[Tensor], result: Tensor) -> str | None:
        if name == "relu" and operands and operands[0] is self._pointwise_result:
            return None  # the head of a fully convolutional classifier, such as SqueezeNet
        if name in _HIDDEN_STATES:
            return _HIDDEN_STATES[name]
        if name in _SCALINGS and len(operands) == 2 and _normalises(operands[1], result):
            return _NORMALISATION
        if name not in _KEEP_FEATURES and "pool" not in name:
            return None
        if name not in ("cat", "stack"):  # broadcasting features against prototypes is a head
            operands = [operand for operand in operands if operand.numel() >= result.numel()]
        return next(filter(None, map(self._marks.get, operands)), None)


def _float_tensors(values: Any) -> list[Tensor]:
    leaves = tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.is_nested]


def _normalises(scale: Tensor, result: Tensor) -> bool:
    """Whether one factor for each vector has brought its length, or its root mean square, to 1."""
    if scale.shape != (*result.shape[:-1], 1) or result.shape[-1] == 1 or not has_values(result):
        return False
    squares = result.detach().float().square()
    return any(bool(((size - 1).abs() < 0.02).all()) for size in (squares.sum(-1), squares.mean(-1)))
