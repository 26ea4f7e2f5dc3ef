"""Run a model, and find the predictions in what it returns: a tensor, a pair, an object with logits or a distribution.

A pass can also be watched for how the model ends: in a softmax or sigmoid, in a head, or in a hidden state.
The caller's autocast applies to their model, never to the statistics: a wrapper suspends it and `Runner` resumes it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import ModelError
from .._kernel.layout import Layout
from .._likelihoods.classification import Bernoulli, Categorical
from .._likelihoods.gaussian import Heteroscedastic
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.poisson import Poisson
from .._runtime.torch_private import has_values, tree_map_only, version
from .functional_copy import CopyCache
from .inputs import Inputs, hugging_face_config, input_token_mask, output_token_mask
from .operations import RNN_FUNCTIONS, is_packed, tensor_leaves
from .parameters import placement
from .trunk import current_shared_pass

_FINAL_ACTIVATIONS = {
    **dict.fromkeys([F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax], "softmax"),
    **dict.fromkeys([F.sigmoid, torch.sigmoid, Tensor.sigmoid, torch.special.expit], "sigmoid"),
}
_NORMALISATION, _ACTIVATION, _TANH = "a normalisation", "an activation function", "a tanh"
_HIDDEN_STATE_OPS = {  # with what a message calls them
    **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "batch_norm", "normalize"), _NORMALISATION),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"), "a recurrent layer"),
    **dict.fromkeys(("multi_head_attention_forward", "scaled_dot_product_attention"), "an attention layer"),
    **dict.fromkeys(("relu", "leaky_relu", "prelu", "gelu", "silu", "elu", "selu", "mish", "hardswish"), _ACTIVATION),
    "tanh": _TANH,
}
_REARRANGING_OPS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim"),
    *("__getitem__", "contiguous", "clone", "float", "double"),
}
_SCALING_OPS = {"mul", "rmul", "imul", "div", "truediv", "itruediv"}
_FEATURE_KEEPING_OPS = {
    *_REARRANGING_OPS,
    *_SCALING_OPS,
    *("getitem", "detach", "to", "type_as", "dropout", "masked_fill"),
    *("gather", "mean", "sum", "max", "amax", "cat", "stack", "add", "iadd"),
}
_LINEAR_OPS = {"linear", "matmul", "addmm", "mm"}
_AUTOCAST_OPS = _LINEAR_OPS | {"bmm", "baddbmm", "einsum", "prelu"}
_AUTOCAST_OPS |= {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_HUGE_VALUE = 1e3  # from which an output may be a masked logit

DETECTOR_ADVICE = (
    'An object detector takes only wrap(model, task="detection"), with no other wrapper in or around it: its boxes '
    "get no split into aleatoric and epistemic."
)

OutputFn = Callable[[Any], Any]
_suspended_autocast: ContextVar[tuple[str, torch.dtype] | None] = ContextVar("autocast", default=None)


@dataclass(frozen=True)
class FinalActivation:
    """The softmax or sigmoid that made a tensor."""

    kind: str
    logits: Callable[[], Tensor]
    """It returns what went into the activation, rearranged as the tensor has been since."""

    def to(self, device: torch.device) -> "FinalActivation":
        return FinalActivation(self.kind, lambda: self.logits().to(device))


@dataclass(frozen=True)
class Ending:
    """What the last operations of a pass say about the output."""

    hidden_state: str | None = None
    """The kind of layer that made the output, such as "a normalisation". It is `None` for a head, or if unknown."""
    layer_shape: tuple[int, ...] = ()
    """The shape of the result of the last linear layer or convolution that ran."""
    layer_axis: int = -1
    """The axis of that layer's outputs: 1 for a convolution."""


@dataclass(frozen=True)
class ModelOutput:
    """The predictions of one pass, in the model's own shape, with what is known about their meaning."""

    output: Tensor
    second: Tensor | None
    """The second of a pair, which is the variance if the model is heteroscedastic."""
    activation: FinalActivation | None
    next_token: bool | None = None
    """Whether the model's own loss scores each position against the next label, where that has been tried."""
    is_span: bool = False
    """Whether the output is a question-answering model's logits of the start and of the end, (rows, 2, tokens)."""
    unmoved_output: Tensor | None = None
    """`output` on the device that computed it."""
    likelihood: Likelihood | None = None
    """The task that the output stands for, if it is a distribution."""
    ending: Ending = Ending()
    """How the pass ended, which is known only if it ran with `watch`."""
    second_is_shared: bool = False
    """Whether `second` is known to be the same for all rows, where its shape alone would not tell."""

    def is_from(self, result: Tensor, logits: Tensor) -> bool:
        """Return whether `logits`, as read from this, are an operation's very `result`, or its copy from a device."""
        return logits is result or (logits is self.output and self.unmoved_output is result)


@dataclass(frozen=True)
class Runner:
    """Calls functional copies of a model, and picks the predictions from what they return."""

    output_fn: OutputFn | None
    from_logits: bool
    model: nn.Module
    """The outputs are moved to this model's `placement`, wherever its last layer is."""
    copies: CopyCache = field(default_factory=lambda: CopyCache([]))
    """The cache of functional copies that calls borrow."""
    exports_vmap: bool = True
    """Whether an exported call may use `vmap`, some of whose rules fix the number of rows."""
    embeds: bool = False
    """Whether the output is an embedding, which is pooled to one vector for each row."""

    def __call__(self, module: Callable[..., Any], inputs: Inputs, *, watch: bool = False) -> ModelOutput:
        """Run one pass. `watch` finds its `Ending`, and looks for a final activation even if there should be none."""
        if (shared := current_shared_pass.get()) is not None and isinstance(module, nn.Module):
            module = shared.attach(module, inputs)
        return self._run(module, inputs.map(Tensor.clone), watch)  # a model may write to its input

    def run_each(
        self, modules: Iterable[Callable[..., Any]], inputs: Inputs, *, watch: bool = False
    ) -> Iterator[ModelOutput]:
        """Run several modules on the same inputs, which are cloned again only after one has written to them."""
        clones = None
        for module in modules:
            if clones is None or any(version(tensor) > 0 for tensor in clones.tensors):
                with torch.inference_mode(False):  # inference tensors do not count writes
                    clones = inputs.map(Tensor.clone)
            yield self._run(module, clones, watch)

    def pick_output(self, result: Any) -> tuple[Tensor, Tensor | None]:
        """Return the output in what a model returned, and the second of a pair."""
        return self._unpack(result)[:2]

    def _run(self, module: Callable[..., Any], inputs: Inputs, watch: bool) -> ModelOutput:
        logit_watch = _LogitWatch() if watch or not self.from_logits else None
        ending_watch = _EndingWatch() if watch else None
        backward = RecurrentBackward() if inputs.wants_gradient else None
        with resume_autocast(), logit_watch or nullcontext(), backward or nullcontext(), ending_watch or nullcontext():
            result = inputs.run(module)
            output, second, likelihood = self._unpack(result)
            if is_span := self.output_fn is None and _has_span(result):
                output = _mask_span_padding(output, input_token_mask(self.model, inputs))
            is_loss = output.ndim == 0 and inputs.kwargs.get("labels") is not None
            if output.shape[:1] != (1,) and inputs.rows == 1 and not is_loss:  # the model squeezed its batch of one
                output = output[None]
                second = None if second is None else second[None]
            if self.embeds:
                output = _pool_tokens(output, self.model, inputs)
        if output.ndim == 0:
            raise ModelError("The model returned a scalar, such as a loss. Pass output_fn to pick its predictions.")
        activation = None if logit_watch is None else logit_watch.activations.get(output)
        ending = Ending() if ending_watch is None else ending_watch.ending(output)
        if ending.hidden_state and output is _named_logits(result):
            ending = replace(ending, hidden_state=None)
        unmoved = output
        if output.device != (device := placement(self.model)[0]):
            output = output.to(device)
            second = None if second is None else second.to(device)
            activation = None if activation is None else activation.to(device)
        return ModelOutput(
            output, second, activation, is_span=is_span, unmoved_output=unmoved, likelihood=likelihood, ending=ending
        )

    def _unpack(self, result: Any) -> tuple[Tensor, Tensor | None, Likelihood | None]:
        """Apply `output_fn`, and return the output, the second of a pair, and the likelihood of a distribution."""
        if self.output_fn is not None:
            result = self.output_fn(result)
        if self.embeds:
            result = _pick_embedding(result, pooler_has_weights=self._pooler_has_weights)
        if isinstance(result, D.Distribution):
            return _read_distribution(result)
        if _has_span(result):
            return torch.stack([result["start_logits"], result["end_logits"]], 1), None, None
        output = _named_logits(result, default=result)
        second = None
        if isinstance(output, tuple | list) and output:
            second = output[1] if len(output) == 2 and isinstance(output[1], Tensor) else None
            output = output[0]
        if isinstance(output, D.Distribution):
            return _read_distribution(output)
        if has_boxes(result):
            raise ModelError(f"The model returned boxes. {DETECTOR_ADVICE}")
        if not isinstance(output, Tensor):
            keys = f" with keys {list(result)}" if isinstance(result, Mapping) else ""
            raise ModelError(
                f"The model returned a {type(result).__name__}{keys}, where a tensor, a tuple that starts with one, or "
                "something with `logits` was needed. Pass output_fn, a function from that output to the tensor."
                + (' For a model with no head, pass task="embedding".' if "last_hidden_state" in keys else "")
            )
        if not output.is_floating_point():
            raise ModelError(
                f"The model returned {output.dtype} values. Use output_fn to pick its logits, not its labels."
            )
        return output, second, None

    @cached_property
    def _pooler_has_weights(self) -> bool:
        return any("pooler" in name for name, _ in self.model.named_parameters())


def has_boxes(value: Any) -> bool:
    """Whether this is a detector's output or its targets."""
    if isinstance(value, tuple | list) and value:  # one dict for each image
        return isinstance(value[0], Mapping) and ("boxes" in value[0] or "pred_boxes" in value[0])
    return isinstance(value, Mapping) and "pred_boxes" in value


def _has_span(result: Any) -> bool:
    return isinstance(result, Mapping) and "start_logits" in result and "end_logits" in result


def _mask_span_padding(logits: Tensor, mask: Tensor | None) -> Tensor:
    """Rule out answers that start or end in the padding, so that a row gets what it would alone."""
    if mask is not None and mask.shape == logits[:, 0].shape:
        return logits.masked_fill(~mask[:, None], -torch.inf)
    return logits


def _named_logits(result: Any, default: Any = None) -> Any:
    return result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", default)


def _read_distribution(distribution: D.Distribution) -> tuple[Tensor, Tensor | None, Likelihood]:
    """Return the mean, logits or log rate; a Gaussian's variance; and the likelihood that it stands for."""
    if isinstance(distribution, D.Independent):
        return _read_distribution(distribution.base_dist)
    if isinstance(distribution, D.Normal | D.MultivariateNormal | D.LowRankMultivariateNormal):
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
    """Return a distribution of the same kind, from new values of the tensors that `_read_distribution` gives."""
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


# The embedding of a model with no head


def _pick_embedding(result: Any, *, pooler_has_weights: bool) -> Any:
    """Return a Hugging Face output's projection, or else its pooled output, or else its last hidden state.

    A pooler with weights is passed over, since many checkpoints lack them or never trained them.
    """
    if not isinstance(result, Mapping):
        return result
    names = [name for name in result if str(name).endswith(("_embeds", "_embedding"))]
    if not names and "logits" in result:
        raise ModelError(
            'The model returned logits, so it has a head, and task="embedding" is for a model without one. Leave task '
            "out, wrap its base_model, or pass output_fn to pick the embedding."
        )
    if len(names) > 1:
        raise ModelError(f"The model returned several embeddings, {names}. Pass output_fn to pick one.")
    names += ["last_hidden_state"] if pooler_has_weights else ["pooler_output", "last_hidden_state"]
    return next((result[name] for name in names if result.get(name) is not None), result)


def _pool_tokens(output: Tensor, model: nn.Module, inputs: Inputs) -> Tensor:
    """Average an output over its real tokens. Refuse one whose positions or padding are unknown."""
    if output.ndim == 3 and (mask := output_token_mask(model, inputs, Layout(tuple(output.shape), -1))) is not None:
        mask = mask[..., None].to(output.device)
        return output.where(mask, 0).sum(1) / mask.sum(1).clamp(min=1)
    if output.ndim > 1 and all(size == 1 for size in output.shape[2:]):
        output = output.flatten(1)
    # A Hugging Face model puts its tokens on axis 1, and without a mask it takes all of them for real.
    has_mask = any(tensor.ndim == 2 and not tensor.is_floating_point() for tensor in inputs.tensors[1:])
    if output.ndim == 3 and hugging_face_config(model) is not None and not has_mask:
        return output.mean(1)
    if output.ndim != 2 or output.shape[1] < 2:
        raise ModelError(
            f'task="embedding" needs a vector for each row, but the model returned shape {tuple(output.shape)}. Tokens '
            "on axis 1 are averaged if an argument named attention_mask or src_key_padding_mask marks each of them. "
            "Otherwise pool with output_fn, such as output_fn=lambda out: out[:, 0]."
        )
    return output


# Modes around a pass


class RecurrentBackward(TorchFunctionMode):
    """Runs RNNs in train mode without dropout, which is the same function. cuDNN has no backward pass in eval mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RNN_FUNCTIONS:
            dropout_at = 6 if is_packed(args) else 5  # the next argument is `train`
            if not args[dropout_at + 1]:
                args = (*args[:dropout_at], 0.0, True, *args[dropout_at + 2 :])
        return func(*args, **(kwargs or {}))


class _LogitWatch(TorchFunctionMode):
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
        if func in _FINAL_ACTIVATIONS:
            self.activations[result] = FinalActivation(_FINAL_ACTIVATIONS[func], lambda: source)
        elif (activation := self.activations.get(source)) is not None:
            if name in _REARRANGING_OPS:
                self.activations[result] = replace(
                    activation, logits=lambda: func(activation.logits(), *rest, **kwargs)
                )
            elif writes_in_place(name):
                del self.activations[source]
        return result


def writes_in_place(name: str) -> bool:
    """Return whether the torch function of this name changes its first argument."""
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")
    return name in operators or (name.endswith("_") and not name.endswith("__"))


class _EndingWatch(TorchFunctionMode):
    """Labels hidden states, and follows each label through reshaping, pooling and scaling. Any other step drops it."""

    def __init__(self) -> None:
        super().__init__()
        self._labels = WeakTensorKeyDictionary()
        self._last_layer = Ending()
        self._pointwise_result: Tensor | None = None

    def ending(self, output: Tensor) -> Ending:
        label = self._labels.get(output)
        if label == _TANH and has_values(output) and (output.abs() > 1).any():  # capped logits, c · tanh(z / c)
            label = None
        return replace(self._last_layer, hidden_state=label)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, operands = getattr(func, "__name__", "").strip("_"), _float_tensors(args)
        for tensor in _float_tensors(result):
            self._labels[tensor] = self._label(name, operands, tensor)
            if name in _LINEAR_OPS:
                self._last_layer = Ending(None, tuple(tensor.shape), -1)
            elif name.startswith("conv") and len(operands) > 1:
                self._last_layer = Ending(None, tuple(tensor.shape), 1)
                self._pointwise_result = tensor if operands[1].shape[2:].numel() == 1 else None
        return result

    def _label(self, name: str, operands: list[Tensor], result: Tensor) -> str | None:
        if name == "relu" and operands and operands[0] is self._pointwise_result:
            return None  # the head of a fully convolutional classifier, such as SqueezeNet
        if name in _HIDDEN_STATE_OPS:
            return _HIDDEN_STATE_OPS[name]
        if name in _SCALING_OPS and len(operands) == 2 and _normalises(operands[1], result):
            return _NORMALISATION
        if name not in _FEATURE_KEEPING_OPS and "pool" not in name:
            return None
        if name not in ("cat", "stack"):  # broadcasting features against prototypes is a head
            operands = [operand for operand in operands if operand.numel() >= result.numel()]
        return next(filter(None, map(self._labels.get, operands)), None)


def _float_tensors(values: Any) -> list[Tensor]:
    return [tensor for tensor in tensor_leaves(values) if tensor.is_floating_point() and not tensor.is_nested]


def _normalises(scale: Tensor, result: Tensor) -> bool:
    """Return whether one factor for each vector has brought its length, or its root mean square, to 1."""
    if scale.shape != (*result.shape[:-1], 1) or result.shape[-1] == 1 or not has_values(result):
        return False
    squares = result.detach().float().square()
    return any(bool(((size - 1).abs() < 0.02).all()) for size in (squares.sum(-1), squares.mean(-1)))


# Autocast and rounding


@contextmanager
def suspend_autocast(device: torch.device) -> Iterator[None]:
    """Turn the caller's autocast off, and remember it for `resume_autocast`."""
    if not torch.is_autocast_enabled(device.type):
        yield
        return
    token = _suspended_autocast.set((device.type, torch.get_autocast_dtype(device.type)))
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        _suspended_autocast.reset(token)


def is_autocast_suspended() -> bool:
    return _suspended_autocast.get() is not None


def resume_autocast() -> AbstractContextManager[Any]:
    """Return a context in which the caller's suspended autocast, if any, is on again."""
    suspended = _suspended_autocast.get()
    return nullcontext() if suspended is None else torch.autocast(*suspended, cache_enabled=False)


def autocast_under_vmap() -> AbstractContextManager[Any]:
    suspended = _suspended_autocast.get()
    return nullcontext() if suspended is None else _AutocastUnderVmap(*suspended)


class _AutocastUnderVmap(TorchFunctionMode):
    """Casts the operands of products, which `vmap` turns into operations that autocast does not see."""

    def __init__(self, device_type: str, dtype: torch.dtype):
        super().__init__()
        self._device_type, self._dtype = device_type, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").strip("_") in _AUTOCAST_OPS and torch.is_autocast_enabled(self._device_type):
            args, kwargs = tree_map_only(Tensor, self._cast, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.dtype == torch.float32 else tensor


def rounding_tolerance(model: nn.Module) -> float:
    """Return the relative difference that the model's outputs may show between kernels, as for two sizes of batch.

    Torch lets float32 convolutions round their operands to the 10 bits of TF32, which moves outputs by up to 0.002.
    """
    itemsize = placement(model)[1].itemsize
    if itemsize < 4 or is_autocast_suspended():
        return 0.05
    return 0.005 if itemsize == 4 else 0.0


def nearly_equal(first: Tensor, second: Tensor, tolerance: float = 0.0) -> bool:
    """Compare up to what another order of summation explains, or to `tolerance` times the largest magnitude."""
    if first.shape != second.shape:
        return False
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    tolerance = max(tolerance, min(0.03, 200 * torch.finfo(first.dtype).eps))
    return bool(((first - second).abs() <= tolerance * _scale(first)).all())


def _scale(values: Tensor) -> Tensor:
    """Return the largest magnitude. Huge values that stand apart, as masked logits do, set only their own scale."""
    magnitudes = values.abs()
    if (largest := magnitudes.max()) < _HUGE_VALUE:
        return largest
    ordered = magnitudes.flatten().sort().values
    gaps = (ordered[1:] >= _HUGE_VALUE) & (ordered[1:] / 30 > ordered[:-1]) & (ordered[:-1] > 0)
    return magnitudes.maximum(ordered[:-1][gaps][0]) if gaps.any() else largest
