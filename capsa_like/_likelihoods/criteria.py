"""What `loss=` accepts: a criterion of torch, a `Likelihood`, or a function that the user wrote.

The first two are stored as JSON, and say what the task is. Each likelihood's file registers its criteria with
`@criterion`. A function cannot be stored, needs `task` beside it, and is differentiated by autograd. Outputs are
(P, C), for P positions with C outputs each.
"""

import copy
import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import DataError, OptionError, WrongTypeError
from .._kernel.decomposition import Family
from .._runtime import budgets
from .._runtime.torch_private import tree_map_only
from .likelihood import Likelihood, likelihood_named
from .loss import DenseHessian, Loss, OutputHessian, RankOneHessian, derivative, orthogonal_to

_PROBED_CLASSES = 4  # `_trace_ratio` takes the exact second derivative of this many classes
_COUPLING_ADVICE = (
    "A loss that joins positions, as Dice does, cannot be honoured: pass only its other terms, or train members with "
    "train_fn."
)


@dataclass(frozen=True)
class LossSpec:
    """What a loss, and the options beside it, say about the task before any data is seen."""

    likelihood: Likelihood | None = None  # `None` leaves it to be inferred
    loss: Loss | None = None  # `None` if it is the negative log likelihood
    from_logits: bool = True
    ignore_index: int | None = None
    needs_log_probabilities: bool = False  # the outputs must be log-probabilities
    min_variance: float = 0.0  # a predicted variance is clamped to this
    variance: str | None = None  # the form of the model's second output, such as "log"
    checks_variance: bool = False
    """Whether to check that form against the data. A criterion does not settle it: training may have converted it."""

    @property
    def is_embedding(self) -> bool:
        return self.likelihood is not None and self.likelihood.is_embedding


@dataclass(frozen=True)
class _Criterion:
    module_type: type[nn.Module]
    functional: Any
    options: tuple[str, ...]
    to_spec: Callable[..., LossSpec]


_CRITERIA: dict[str, _Criterion] = {}
ToSpec = TypeVar("ToSpec", bound=Callable[..., LossSpec])


def criterion(module_type: type[nn.Module], functional: Any, *options: str) -> Callable[[ToSpec], ToSpec]:
    """Register the decorated function as the one that turns these options of a criterion into its `LossSpec`."""

    def register(to_spec: ToSpec) -> ToSpec:
        _CRITERIA[module_type.__name__] = _Criterion(module_type, functional, options, to_spec)
        return to_spec

    return register


def checked_loss(loss: Any) -> Any:
    """Validate `loss=`. A criterion, as a module or a functional, becomes a private copy of the module."""
    if isinstance(loss, type):
        raise WrongTypeError(f"loss must be an instance, but it is the class. Pass {loss.__name__}().")
    function, keywords = (loss.func, loss.keywords) if isinstance(loss, functools.partial) else (loss, {})
    for entry in _CRITERIA.values():
        if function is entry.functional and not getattr(loss, "args", ()):
            options = {name: value for name, value in keywords.items() if name not in ("reduction", "full")}
            if unknown := sorted(options.keys() - set(entry.options)):
                raise OptionError(f"loss={function.__name__} cannot be honoured with {unknown[0]}. Leave that out.")
            loss = entry.module_type(**options)
    if (data := serialise_loss(loss)) is not None:
        rebuilt = type(loss)(**data.get("config", {})) if isinstance(loss, Likelihood) else deserialise_loss(data)
        if serialise_loss(rebuilt) != data:
            raise OptionError(
                f"{type(loss).__name__} must keep each argument unchanged under its own name, to be copied and saved. "
                "Keep what it computes from one under another name."
            )
        return loss if isinstance(loss, Likelihood) else rebuilt
    if type(loss).__module__.startswith("torch.nn."):
        raise OptionError(
            f"loss={type(loss).__name__} is not supported. Use one of {', '.join(_CRITERIA)}, or pass task and a "
            "function (outputs, targets) that returns one loss for each position."
        )
    if not callable(loss):
        raise WrongTypeError(f"loss must be a criterion, a function or a Likelihood, but it is {loss!r}.")
    return loss


def spec_of_loss(loss: Any) -> LossSpec | None:
    """Return what a criterion or a likelihood says about the task, or `None` for a function."""
    if isinstance(loss, Likelihood):
        return LossSpec(loss)
    data = serialise_loss(loss)
    return None if data is None else _CRITERIA[data["criterion"]].to_spec(**data["options"])


def loss_identity(loss: Any) -> Any:
    """Return JSON by which to tell whether two fits used the same loss. It is `None` for a task's default loss."""
    if loss is None:
        return None
    if (spec := spec_of_loss(loss)) is None:
        return "a function"
    is_default = spec.loss is None and spec.likelihood is not None and not spec.likelihood.task_config
    return None if is_default else serialise_loss(loss)


def serialise_loss(loss: Any) -> dict[str, Any] | None:
    """Return a criterion or a likelihood as JSON. Return `None` for a function, or a subclass of a criterion."""
    if isinstance(loss, Likelihood):
        try:
            return {"likelihood": loss.name} | json.loads(loss.task_config or "{}")
        except TypeError as error:
            raise OptionError(f"The arguments of {type(loss).__name__} must be plain values: {error}.") from error
    entry = _CRITERIA.get(type(loss).__name__)
    if entry is None or type(loss) is not entry.module_type:
        return None
    values = {name: getattr(loss, name) for name in entry.options}
    options = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
    return {"criterion": type(loss).__name__, "options": copy.deepcopy(options)}


def deserialise_loss(data: dict[str, Any]) -> Any:
    """Undo `serialise_loss`. Weights come back in float32 where that is exact."""
    if "likelihood" in data:
        return likelihood_named(data["likelihood"], json.dumps(data))
    if data["criterion"] not in _CRITERIA:
        raise DataError(f"This release has no loss {data['criterion']!r}. Upgrade capsa_like.")
    options = dict(data["options"])
    for name, value in options.items():
        if "weight" in name and value is not None:
            exact = torch.tensor(value, dtype=torch.float64, device="cpu")
            options[name] = exact.float() if exact.float().double().equal(exact) else exact
    return _CRITERIA[data["criterion"]].module_type(**options)


class FunctionLoss(Loss):
    """The user's function of outputs (P, C) and of targets in that shape or, for hard classes, their indices (P,).

    Its Hessian can be indefinite, as a focal loss's is, so `hessian` leaves out its negative part. Outside
    classification it is a diagonal. For many classes it is the softmax's Hessian, scaled to the same trace, which is
    exact for any weighted cross-entropy.
    """

    scale_is_arbitrary = True
    smooth = False

    def __init__(self, function: Callable[..., Any], likelihood: Likelihood, *, from_logits: bool):
        if isinstance(function, nn.Module) and isinstance(getattr(function, "reduction", None), str):
            function = copy.copy(function)
            vars(function)["reduction"] = "none"
        self._function, self._likelihood, self._from_logits = function, likelihood, from_logits
        self._categorical = likelihood.family is Family.CATEGORICAL
        self._independence_checked = False

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = super().value_and_gradient(outputs, targets, noise)
        return value, _checked_finite(gradient)

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> OutputHessian:
        with torch.enable_grad():
            terms = self._terms(leaf := outputs.detach().double().requires_grad_(), targets.double())
            gradient = derivative(terms, leaf, create_graph=True)
            if self._categorical and leaf.shape[1] <= budgets.DENSE_LOSS_CLASSES:
                return DenseHessian(_root_among_contrasts(gradient, leaf).to(outputs))
            if self._categorical:
                ratio = _checked_finite(_trace_ratio(gradient, leaf, targets))
                return self._likelihood.hessian(outputs, targets, noise).scaled(ratio.clamp(min=0).sqrt().to(outputs))
            if terms.shape == leaf.shape:
                second = derivative(gradient, leaf)
            else:
                second = torch.stack([derivative(slope, leaf)[:, c] for c, slope in enumerate(gradient.unbind(1))], 1)
        return RankOneHessian.of_diagonal(_checked_finite(second).clamp(min=0).to(outputs) / noise)

    def is_elementwise(self, outputs: Tensor, targets: Tensor) -> bool:
        return self._terms(outputs, targets).shape == outputs.shape

    def _sum(self, terms: Tensor, noise: Tensor) -> Tensor:
        return (terms / (noise if terms.shape[-1] > 1 else noise.mean())).sum(-1)

    def _terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each output, (..., P, C), or (..., P, 1) if the function gives one for each position."""
        missing = targets.isnan().expand_as(outputs).flatten(0, -2)
        z = outputs.flatten(0, -2).masked_fill(missing, 1)
        y = targets.expand_as(outputs).flatten(0, -2).masked_fill(missing, 1)
        if self._categorical and (y.amax(1) == y.sum(1)).all():
            y = y.argmax(1)
        terms = self._call(z, y)
        if not self._independence_checked and len(z) >= 8:
            half = len(z) // 2
            with torch.no_grad():
                first_half = self._call(z[:half], y[:half])
            if not torch.allclose(first_half, terms[:half], rtol=1e-4, atol=1e-6, equal_nan=True):
                raise OptionError(f"loss gives a position another value in another batch. {_COUPLING_ADVICE}")
            self._independence_checked = True
        if z.requires_grad and torch.is_grad_enabled() and not terms.requires_grad:
            raise OptionError("loss has no gradient in the outputs. It must not detach them, or leave torch.")
        terms = terms.masked_fill(missing, 0) if terms.shape == z.shape else terms.reshape(len(z), 1)
        return terms.reshape(*outputs.shape[:-1], terms.shape[-1])

    def _call(self, outputs: Tensor, targets: Tensor) -> Tensor:
        with _CastFloats(outputs.dtype):
            terms = self._function(outputs if self._from_logits else self._likelihood.mean(outputs), targets)
        if not isinstance(terms, Tensor) or terms.shape not in (outputs.shape, outputs.shape[:1], (len(outputs), 1)):
            got = f"shape {tuple(terms.shape)}" if isinstance(terms, Tensor) else f"a {type(terms).__name__}"
            raise OptionError(
                f"loss must return one value for each of the {len(outputs)} positions that it is given, or for each of "
                f'their outputs, but it returned {got}. Use reduction="none", and take no mean. {_COUPLING_ADVICE}'
            )
        return terms


def _root_among_contrasts(gradient: Tensor, outputs: Tensor) -> Tensor:
    """Return a root (P, C, C − 1) of the Hessian's positive part, leaving out the common shift of all logits."""
    classes = outputs.shape[1]
    eye = torch.eye(classes - 1, dtype=outputs.dtype, device=outputs.device)
    contrasts = orthogonal_to(outputs.new_full((classes,), classes**-0.5), eye)
    hessians = _checked_finite(torch.stack([derivative(gradient * u, outputs) @ contrasts.T for u in contrasts], 1))
    root, failed = torch.linalg.cholesky_ex(hessians)  # far cheaper than `eigh`, and it rarely fails
    values, vectors = torch.linalg.eigh(hessians[failed != 0])
    root[failed != 0] = vectors * values.clamp(min=0).sqrt()[:, None]
    return contrasts.T @ root


def _trace_ratio(gradient: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
    """Estimate the ratio Σ uᵀHu / Σ uᵀΛu, (P, 1), of the loss's Hessian H to the softmax's Λ.

    The vectors u are one-hot at the target class and at the likeliest others, and one more is ±1 on all the rest.
    """
    p = outputs.detach().softmax(1)
    target_first = p.scatter(1, targets.argmax(1, keepdim=True), value=2)  # above any probability
    probed = target_first.topk(min(_PROBED_CLASSES, p.shape[1])).indices
    one_hots = (torch.zeros_like(p).scatter_(1, index, 1) for index in probed.split(1, 1))
    signs = 1 - 2 * (torch.arange(p.shape[1], device=p.device) % 2).to(p.dtype)
    rest = [signs.expand_as(p).scatter(1, probed, 0)] if p.shape[1] > _PROBED_CLASSES else []
    loss_trace, softmax_trace = torch.zeros_like(p[:, 0]), torch.zeros_like(p[:, 0])
    for u in itertools.chain(one_hots, rest):
        loss_trace += (derivative(gradient * u, outputs) * u).sum(1)
        softmax_trace += (p * u.square()).sum(1) - (p * u).sum(1).square()
    return (loss_trace / softmax_trace.clamp(min=1e-12))[:, None]


def _checked_finite(derivatives: Tensor) -> Tensor:
    if not derivatives.isfinite().all():
        raise DataError("A derivative of loss is NaN or infinite on this data. Check it for a log or a power of 0.")
    return derivatives


class _CastFloats(TorchFunctionMode):
    """Cast every float tensor to one dtype: the statistics may be in float64 where a loss's class weights are not."""

    def __init__(self, dtype: torch.dtype):
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

        args, kwargs = tree_map_only(Tensor, cast, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return cast(result) if isinstance(result, Tensor) else result
