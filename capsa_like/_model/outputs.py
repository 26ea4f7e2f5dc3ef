"""Run a model, and find the tensor in what it returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import ModelError
from .._likelihoods.likelihood import Likelihood
from .._runtime.torch_private import was_written
from . import autocast, unfused
from .distributions import read_distribution
from .ending import Ending, EndingWatch
from .inputs import Inputs
from .placement import placement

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
class Returned:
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

    def __call__(self, module: Callable[..., Any], inputs: Inputs, *, watch: bool = False) -> Returned:
        """`watch` looks for a final softmax or sigmoid even in a model that should have none, and for its `Ending`."""
        module = module if (around := around_passes.get()) is None else around(module, inputs)
        return self._run(module, inputs.map(Tensor.clone), watch)  # a model may write to its input

    def each(self, modules: Iterable[Callable[..., Any]], inputs: Inputs, *, watch: bool = False) -> Iterator[Returned]:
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

    def _run(self, module: Callable[..., Any], inputs: Inputs, watch: bool) -> Returned:
        tap = _ActivationTap() if watch or not self.from_logits else None
        backward = RecurrentBackward() if inputs.wants_gradient else None
        ending_watch = EndingWatch() if watch else None
        with autocast.given_back(), tap or nullcontext(), backward or nullcontext(), ending_watch or nullcontext():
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
        return Returned(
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
        if func in unfused.RECURRENT and not args[(rate := 5 + unfused.is_packed(args)) + 1]:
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


def rounding(model: nn.Module) -> float:
    """How far, as a share of their size, its outputs may differ between kernels, as for two sizes of batch.

    Torch lets float32 convolutions round their operands to the 10 bits of TF32, which moves outputs by up to 0.002.
    """
    dtype = placement(model)[1]
    return 0.05 if dtype.itemsize < 4 or autocast.is_held() else 0.005 if dtype.itemsize == 4 else 0.0


def alike(first: Tensor, second: Tensor, tolerance: float = 0.0) -> bool:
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
