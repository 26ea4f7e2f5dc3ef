"""Run a model, and find the tensor in what it returns.

Watch one forward pass for how the model ends: in a head or in a hidden state, and along which axis.

A model's output that is one of `torch.distributions`.

The caller's autocast applies to their model, and never to the statistics.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import ModelError
from .._likelihoods.classification import Bernoulli, Categorical
from .._likelihoods.gaussian import Heteroscedastic
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.poisson import Poisson
from .._runtime.torch_private import has_values, tree_leaves, tree_map_only, was_written
from .functional_copy import CopyCache
from .inputs import Inputs
from .operations import RNN_FUNCTIONS, is_packed
from .parameters import placement

_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "prelu"}
_PRODUCTS |= {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}

_held: ContextVar[tuple[str, torch.dtype] | None] = ContextVar("autocast", default=None)


@contextmanager
def suspend_autocast(device: torch.device) -> Iterator[None]:
    kind = device.type
    if not torch.is_autocast_enabled(kind):
        yield
        return
    token = _held.set((kind, torch.get_autocast_dtype(kind)))
    try:
        with torch.autocast(kind, enabled=False):
            yield
    finally:
        _held.reset(token)


def is_autocast_suspended() -> bool:
    return _held.get() is not None


def resume_autocast() -> AbstractContextManager[Any]:
    held = _held.get()
    return nullcontext() if held is None else torch.autocast(*held, cache_enabled=False)


class _CastsUnderVmap(TorchFunctionMode):
    """`vmap` turns these into operations that autocast does not meet, and their operands' types would then differ."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        held, kwargs = _held.get(), kwargs or {}
        if held and getattr(func, "__name__", "").strip("_") in _PRODUCTS and torch.is_autocast_enabled(held[0]):
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(held[1]) if t.dtype == torch.float32 else t, (args, kwargs)
            )
        return func(*args, **kwargs)


def under_vmap() -> AbstractContextManager[Any]:
    return _CastsUnderVmap() if is_autocast_suspended() else nullcontext()


_GAUSSIANS = (D.Normal, D.MultivariateNormal, D.LowRankMultivariateNormal)


def read_distribution(distribution: D.Distribution) -> tuple[Tensor, Tensor | None, Likelihood]:
    """Its mean, logits or log rate; a Gaussian's variance; and the task that it stands for."""
    if isinstance(distribution, D.Independent):
        return read_distribution(distribution.base_dist)
    if isinstance(distribution, _GAUSSIANS):
        return distribution.mean, distribution.variance, Heteroscedastic()
    if isinstance(distribution, D.Categorical | D.OneHotCategorical):
        return distribution.logits, None, Categorical()
    if isinstance(distribution, D.Bernoulli):
        return distribution.logits, None, Bernoulli()
    if isinstance(distribution, D.Poisson):
        return distribution.rate.log(), None, Poisson()
    raise ModelError(
        f"The model returned a {type(distribution).__name__} distribution, for which there is no task. To use its "
        'mean and variance, pass output_fn=lambda d: (d.mean, d.variance) and task="heteroscedastic".'
    )


def with_parameters(distribution: D.Distribution, values: list[Tensor]) -> D.Distribution:
    """A distribution of the same kind, from new values of the tensors that `read_distribution` gives."""
    if isinstance(distribution, D.Independent):
        return D.Independent(with_parameters(distribution.base_dist, values), distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, D.Normal):
        return D.Normal(values[0], values[1].sqrt(), validate_args=False)
    if isinstance(distribution, D.Poisson):
        return D.Poisson(values[0].exp(), validate_args=False)
    if isinstance(distribution, D.Categorical | D.OneHotCategorical | D.Bernoulli):
        return type(distribution)(logits=values[0], validate_args=False)
    raise ModelError(
        f"as_model() cannot return a {type(distribution).__name__}, as a result holds no covariance between outputs. "
        "Call the wrapper itself."
    )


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


OutputFn = Callable[[Any], Any]

around_passes: ContextVar[Callable[[Any, Inputs], Any] | None] = ContextVar("around passes", default=None)
"""Given a module and its inputs, it returns what to call in the module's place."""

_HUGE = 1e3
_ACTIVATIONS = {
    **dict.fromkeys([F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax], "softmax"),
    **dict.fromkeys([F.sigmoid, torch.sigmoid, Tensor.sigmoid, torch.special.expit], "sigmoid"),
}
_REARRANGEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim"),
    *("__getitem__", "contiguous", "clone", "float", "double"),
}


@dataclass(frozen=True)
class FinalActivation:
    """The softmax or sigmoid that made a tensor."""

    kind: str
    logits: Callable[[], Tensor]
    """What went into it, rearranged as the tensor has been since."""


@dataclass(frozen=True)
class ModelOutput:
    output: Tensor
    second: Tensor | None
    """The second of a pair, which is the variance if the model is heteroscedastic."""
    activation: FinalActivation | None
    next_token: bool | None = None
    """Whether the model's own loss scores each position against the next label, where that has been tried."""
    is_span: bool = False
    """Whether the output is a question-answering model's logits of the start and of the end, (rows, 2, tokens)."""
    before_moving: Tensor | None = None
    likelihood: Likelihood | None = None
    """The task that the output stands for, if it is a distribution."""
    ending: Ending = Ending()
    """Known only after a pass with `watch`."""
    second_is_shared: bool = False
    """Whether `second` is known to be the same for all rows, where its shape alone would not tell."""

    def is_from(self, result: Tensor, logits: Tensor) -> bool:
        """Whether the logits that were read from it are this very result of an operation, or its copy from a device."""
        return logits is result or (logits is self.output and self.before_moving is result)


@dataclass(frozen=True)
class Runner:
    output_fn: OutputFn | None
    from_logits: bool
    model: nn.Module
    """Whose `placement` the outputs are brought to, wherever its last layer is."""
    copies: CopyCache = field(default_factory=lambda: CopyCache([]))
    """The cache of functional copies that calls borrow."""
    exports_vmap: bool = True
    """Whether an exported call may use `vmap`, some of whose rules fix the number of rows."""

    def __call__(self, module: Callable[..., Any], inputs: Inputs, *, watch: bool = False) -> ModelOutput:
        """`watch` looks for a final softmax or sigmoid even in a model that should have none, and for its `Ending`."""
        module = module if (around := around_passes.get()) is None else around(module, inputs)
        return self._run(module, inputs.map(Tensor.clone), watch)  # a model may write to its input

    def each(
        self, modules: Iterable[Callable[..., Any]], inputs: Inputs, *, watch: bool = False
    ) -> Iterator[ModelOutput]:
        """Several modules on the same inputs, which are copied again only after one has written to them."""
        own = None
        for module in modules:
            if own is None or any(map(was_written, own.tensors)):
                with torch.inference_mode(False):  # inference tensors do not count writes
                    own = inputs.map(Tensor.clone)
            yield self._run(module, own, watch)

    def picked(self, result: Any) -> tuple[Tensor, Tensor | None]:
        """The output in what a model returned, and the second of a pair."""
        return _tensors(self._chosen(result))[:2]

    def _chosen(self, result: Any) -> Any:
        return result if self.output_fn is None else self.output_fn(result)

    def _run(self, module: Callable[..., Any], inputs: Inputs, watch: bool) -> ModelOutput:
        tap = _ActivationTap() if watch or not self.from_logits else None
        backward = RecurrentBackward() if inputs.wants_gradient else None
        ending_watch = EndingWatch() if watch else None
        with resume_autocast(), tap or nullcontext(), backward or nullcontext(), ending_watch or nullcontext():
            result = inputs.run(module)
            output, second, likelihood = _tensors(self._chosen(result))
            if is_span := self.output_fn is None and _has_span(result):
                output = _without_padding(output, inputs.kwargs.get("attention_mask", (*inputs.args, None, None)[1]))
            loss = output.ndim == 0 and inputs.kwargs.get("labels") is not None
            if output.shape[:1] != (1,) and inputs.rows == 1 and not loss:  # the model squeezed its batch of one
                output, second = output[None], None if second is None else second[None]
        if output.ndim == 0:
            raise ModelError("The model returned a scalar, such as a loss. Pass output_fn to pick its predictions.")
        activation, own = None if tap is None else tap.activations.get(output), output
        ending = Ending() if ending_watch is None else ending_watch.ending(output)
        if ending.hidden_state and output is _named_logits(result):
            ending = replace(ending, hidden_state=None)
        if output.device != (device := placement(self.model)[0]):
            output, second = output.to(device), None if second is None else second.to(device)
            activation = activation and _moved(activation, device)
        return ModelOutput(
            output, second, activation, is_span=is_span, before_moving=own, likelihood=likelihood, ending=ending
        )


def _moved(activation: FinalActivation, device: torch.device) -> FinalActivation:
    return FinalActivation(activation.kind, lambda: activation.logits().to(device))


def _has_span(result: Any) -> bool:
    return isinstance(result, Mapping) and "start_logits" in result and "end_logits" in result


def _without_padding(logits: Tensor, mask: Any) -> Tensor:
    """No answer starts or ends there, and a row must get what it would alone."""
    is_mask = isinstance(mask, Tensor) and mask.shape == logits[:, 0].shape
    return logits.masked_fill(mask[:, None] == 0, -torch.inf) if is_mask else logits


def _named_logits(result: Any) -> Any:
    return result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)


def _tensors(result: Any) -> tuple[Tensor, Tensor | None, Likelihood | None]:
    if isinstance(result, Distribution):
        return read_distribution(result)
    if _has_span(result):
        return torch.stack([result["start_logits"], result["end_logits"]], 1), None, None
    found = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
    second = None
    if isinstance(found, tuple | list) and found:
        found, second = found[0], found[1] if len(found) == 2 and isinstance(found[1], Tensor) else None
    if isinstance(found, Distribution):
        return read_distribution(found)
    if not isinstance(found, Tensor):
        keys = f" with keys {list(result)}" if isinstance(result, Mapping) else ""
        raise ModelError(
            f"The model returned a {type(result).__name__}{keys}, where a tensor, a tuple that starts with one, or "
            "something with `logits` was needed. Pass output_fn, a function from that output to the tensor."
        )
    if not found.is_floating_point():
        raise ModelError(f"The model returned {found.dtype} values. Use output_fn to pick its logits, not its labels.")
    return found, second, None


class RecurrentBackward(TorchFunctionMode):
    """cuDNN refuses the backward pass of an RNN in eval mode. Train mode without dropout is the same function."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RNN_FUNCTIONS and not args[(rate := 5 + is_packed(args)) + 1]:
            args = (*args[:rate], 0.0, True, *args[rate + 2 :])
        return func(*args, **(kwargs or {}))


class _ActivationTap(TorchFunctionMode):
    """Remembers the logits behind probabilities, which lose them when they round to 0 or 1."""

    def __init__(self) -> None:
        super().__init__()
        self.activations = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not args or not isinstance(args[0], Tensor):
            return result
        source, rest, name = args[0], args[1:], getattr(func, "__name__", "")
        if func in _ACTIVATIONS:
            self.activations[result] = FinalActivation(_ACTIVATIONS[func], lambda: source)
        elif (activation := self.activations.get(source)) is not None:
            if name in _REARRANGEMENTS:
                self.activations[result] = FinalActivation(
                    activation.kind, lambda: func(activation.logits(), *rest, **kwargs)
                )
            elif writes_in_place(name):
                del self.activations[source]
        return result


def writes_in_place(name: str) -> bool:
    """Whether the torch function of this name changes its first argument."""
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")
    return name in operators or (name.endswith("_") and not name.endswith("__"))


def rounding_tolerance(model: nn.Module) -> float:
    """How far, as a share of their size, its outputs may differ between kernels, as for two sizes of batch.

    Torch lets float32 convolutions round their operands to the 10 bits of TF32, which moves outputs by up to 0.002.
    """
    dtype = placement(model)[1]
    return 0.05 if dtype.itemsize < 4 or is_autocast_suspended() else 0.005 if dtype.itemsize == 4 else 0.0


def nearly_equal(first: Tensor, second: Tensor, tolerance: float = 0.0) -> bool:
    """Equal up to what a different order of summation explains, or to that share of their size."""
    if first.shape != second.shape:
        return False
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    tolerance = max(tolerance, min(0.03, 200 * torch.finfo(first.dtype).eps))
    return bool(((first - second).abs() <= tolerance * _scales(first)).all())


def _scales(values: Tensor) -> Tensor:
    """The largest size among the values. Huge ones that stand apart, as a masked logit does, each count alone."""
    sizes = values.abs()
    if (top := sizes.max()) < _HUGE:
        return top
    ordered = sizes.flatten().sort().values
    gaps = (ordered[1:] >= _HUGE) & (ordered[1:] / 30 > ordered[:-1]) & (ordered[:-1] > 0)
    return sizes.maximum(ordered[:-1][gaps][0]) if gaps.any() else top


Returned = ModelOutput  # RENAMED
alike = nearly_equal  # RENAMED
given_back = resume_autocast  # RENAMED
held_back = suspend_autocast  # RENAMED
is_held = is_autocast_suspended  # RENAMED
rounding = rounding_tolerance  # RENAMED
