"""A loss that the user wrote: a function of flat outputs and targets, differentiated by autograd.

The criteria that `loss=` takes, each as data. A likelihood's own file says what its criteria mean.
"""

import copy
import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import DataError, OptionError, WrongTypeError
from .._kernel.decomposition import Family
from .._runtime import budgets
from .._runtime.torch_private import tree_map_only
from .likelihood import Likelihood, likelihood_named
from .loss import DenseHessian, Loss, OutputHessian, RankOneHessian, derivative, orthogonal_to


@dataclass(frozen=True)
class LossSpec:
    likelihood: Likelihood | None = None
    """`None` leaves it to be inferred."""
    loss: Loss | None = None
    """`None` if it is the likelihood's own."""
    from_logits: bool = True
    ignore_index: int | None = None
    normalised: bool = False
    """The outputs have to be log-probabilities."""
    least_variance: float = 0.0
    variance: str | None = None
    """What the model's second output is."""
    checks_variance: bool = False
    """No option says that it is a variance. A criterion does not, since training may have converted it first."""


@dataclass(frozen=True)
class _Criterion:
    kind: type[nn.Module]
    functional: Any
    options: tuple[str, ...]
    meaning: Callable[..., LossSpec]


_CRITERIA: dict[str, _Criterion] = {}


def criterion(kind: type[nn.Module], functional: Any, *options: str) -> Callable[[Callable[..., LossSpec]], Any]:
    """Marks the function that gives a criterion's meaning from these of its options."""

    def marked(meaning: Callable[..., LossSpec]) -> Any:
        _CRITERIA[kind.__name__] = _Criterion(kind, functional, options, meaning)
        return meaning

    return marked


def checked_loss(loss: Any) -> Any:
    """A criterion or a likelihood of the wrapper's own, or the user's function."""
    if isinstance(loss, type):
        raise WrongTypeError(f"loss must be an instance, but it is the class. Pass {loss.__name__}().")
    function, keywords = (loss.func, loss.keywords) if isinstance(loss, functools.partial) else (loss, {})
    for known in _CRITERIA.values():
        if function is known.functional and not getattr(loss, "args", ()):
            given = {name: value for name, value in keywords.items() if name not in ("reduction", "full")}
            if unknown := sorted(given.keys() - set(known.options)):
                raise OptionError(f"loss={function.__name__} cannot be honoured with {unknown[0]}. Leave that out.")
            loss = known.kind(**given)
    if (data := serialise_loss(loss)) is not None:
        again = type(loss)(**data.get("config", {})) if isinstance(loss, Likelihood) else deserialise_loss(data)
        if serialise_loss(again) != data:
            raise OptionError(
                f"{type(loss).__name__} must keep each argument unchanged under its own name, to be copied and saved. "
                "Keep what it computes from one under another name."
            )
        return loss if isinstance(loss, Likelihood) else again
    if type(loss).__module__.startswith("torch.nn."):
        raise OptionError(
            f"loss={type(loss).__name__} is not supported. Use one of {', '.join(_CRITERIA)}, or pass task and a "
            "function (outputs, targets) that returns one loss for each position."
        )
    if not callable(loss):
        raise WrongTypeError(f"loss must be a criterion, a function or a Likelihood, but it is {loss!r}.")
    return loss


def serialise_loss(loss: Any) -> dict[str, Any] | None:
    """As JSON holds it. `None` for a function, and a subclass of a criterion is one."""
    if isinstance(loss, Likelihood):
        try:
            return {"likelihood": loss.name} | json.loads(loss.described or "{}")
        except TypeError as error:
            raise OptionError(f"The arguments of {type(loss).__name__} must be plain values: {error}.") from error
    if (known := _CRITERIA.get(type(loss).__name__)) is None or type(loss) is not known.kind:
        return None
    values = {name: getattr(loss, name) for name in known.options}
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
    return {"criterion": known.kind.__name__, "options": copy.deepcopy(plain)}


def deserialise_loss(data: dict[str, Any]) -> Any:
    if "likelihood" in data:
        return likelihood_named(data["likelihood"], json.dumps(data))
    if (known := _CRITERIA.get(data["criterion"])) is None:
        raise DataError(f"This release has no loss {data['criterion']!r}. Upgrade capsa_like.")
    weights = {
        name: _tensor(value) for name, value in data["options"].items() if "weight" in name and value is not None
    }
    return known.kind(**data["options"] | weights)


def _tensor(values: Any) -> Tensor:
    exact = torch.tensor(values, dtype=torch.float64, device="cpu")
    return exact.float() if exact.float().double().equal(exact) else exact


def spec_of_loss(loss: Any) -> LossSpec | None:
    """`None` for a function."""
    if isinstance(loss, Likelihood):
        return LossSpec(loss)
    data = serialise_loss(loss)
    return None if data is None else _CRITERIA[data["criterion"]].meaning(**data["options"])


def loss_identity(loss: Any) -> Any:
    """What a fit depends on of this option. `None` if it is only what the task would have taken anyway."""
    if loss is None:
        return None
    if (meaning := spec_of_loss(loss)) is None:
        return "a function"
    plain = meaning.loss is None and meaning.likelihood is not None and not meaning.likelihood.described
    return None if plain else serialise_loss(loss)


_BY_POSITION = (
    "A loss that joins positions, as Dice does, cannot be honoured: pass only its other terms, or train members with "
    "train_fn."
)
_SINGLED = 4  # classes whose second derivative is taken exactly


class FunctionLoss(Loss):
    """It gets outputs (P, C), and targets of that shape or, for hard classes, their indices (P,).

    Its Hessian can be indefinite, as a focal loss's is, so the surrogate leaves out its negative part. Outside
    classification it is a diagonal. For many classes it is the softmax's Hessian, scaled to the same trace, which is
    exact for any weighted cross-entropy.
    """

    scale_is_arbitrary, smooth = True, False

    def __init__(self, function: Callable[..., Any], likelihood: Likelihood, *, from_logits: bool):
        if isinstance(function, nn.Module) and isinstance(getattr(function, "reduction", None), str):
            function = copy.copy(function)
            vars(function)["reduction"] = "none"
        self._tried = False
        self._function, self._likelihood, self._from_logits = function, likelihood, from_logits
        self._classes = likelihood.family is Family.CATEGORICAL

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return self._summed(self._terms(outputs, targets), noise)

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            terms = self._terms(leaf := outputs.detach().requires_grad_(), targets)
            gradient = derivative(terms, leaf)
        return self._summed(terms.detach(), noise), _finite(gradient) / noise

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> OutputHessian:
        own, y = outputs.detach().double(), targets.double()
        with torch.enable_grad():
            terms = self._terms(leaf := own.requires_grad_(), y)
            gradient = derivative(terms, leaf, again=True)
            if self._classes and own.shape[1] <= budgets.DENSE_LOSS_CLASSES:
                return DenseHessian(_root_among_contrasts(gradient, leaf).to(outputs))
            if self._classes:
                softmax = self._likelihood.hessian(outputs, targets, noise)
                return softmax.scaled(_finite(_trace_ratio(gradient, leaf, y)).clamp(min=0).sqrt().to(outputs))
            if terms.shape == own.shape:
                second = derivative(gradient, leaf)
            else:
                second = torch.stack([derivative(one, leaf)[:, c] for c, one in enumerate(gradient.unbind(1))], 1)
        return RankOneHessian.of_diagonal(_finite(second).clamp(min=0).to(outputs) / noise)

    def is_elementwise(self, outputs: Tensor, targets: Tensor) -> bool:
        return self._terms(outputs, targets).shape == outputs.shape

    def _summed(self, terms: Tensor, noise: Tensor) -> Tensor:
        return (terms / (noise if terms.shape[-1] > 1 else noise.mean())).sum(-1)

    def _terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(..., P, C), or (..., P, 1) if the function gives one value for a position."""
        missing = targets.isnan().expand_as(outputs).flatten(0, -2)
        own = outputs.flatten(0, -2).masked_fill(missing, 1)
        y = targets.expand_as(outputs).flatten(0, -2).masked_fill(missing, 1)
        if self._classes and (y.amax(1) == y.sum(1)).all():
            y = y.argmax(1)
        terms = self._called(own, y)
        if not self._tried and len(own) >= 8:
            with torch.no_grad():
                first = self._called(own[: (half := len(own) // 2)], y[:half])
            if not torch.allclose(first, terms[:half], rtol=1e-4, atol=1e-6, equal_nan=True):
                raise OptionError(f"loss gives a position another value in another batch. {_BY_POSITION}")
            self._tried = True
        if own.requires_grad and torch.is_grad_enabled() and not terms.requires_grad:
            raise OptionError("loss has no gradient in the outputs. It must not detach them, or leave torch.")
        terms = terms.masked_fill(missing, 0) if terms.shape == own.shape else terms.reshape(len(own), 1)
        return terms.reshape(*outputs.shape[:-1], terms.shape[-1])

    def _called(self, outputs: Tensor, targets: Tensor) -> Tensor:
        with _Promoted(outputs.dtype):
            terms = self._function(outputs if self._from_logits else self._likelihood.mean(outputs), targets)
        if not isinstance(terms, Tensor) or terms.shape not in (outputs.shape, outputs.shape[:1], (len(outputs), 1)):
            got = f"shape {tuple(terms.shape)}" if isinstance(terms, Tensor) else f"a {type(terms).__name__}"
            raise OptionError(
                f"loss must return one value for each of the {len(outputs)} positions that it is given, or for each of "
                f'their outputs, but it returned {got}. Use reduction="none", and take no mean. {_BY_POSITION}'
            )
        return terms


def _root_among_contrasts(gradient: Tensor, outputs: Tensor) -> Tensor:
    """(P, C, C − 1). A shift of all logits changes no probability, so it is left out."""
    classes = outputs.shape[1]
    eye = torch.eye(classes - 1, dtype=outputs.dtype, device=outputs.device)
    contrasts = orthogonal_to(outputs.new_full((classes,), classes**-0.5), eye)
    hessians = _finite(torch.stack([derivative(gradient * u, outputs) @ contrasts.T for u in contrasts], 1))
    root, failed = torch.linalg.cholesky_ex(hessians)  # which is far cheaper, and serves nearly every position
    values, vectors = torch.linalg.eigh(hessians[failed != 0])
    root[failed != 0] = vectors * values.clamp(min=0).sqrt()[:, None]
    return contrasts.T @ root


def _trace_ratio(gradient: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
    """κ = Σ uᵀHu / Σ uᵀΛu, (P, 1). The u are the target, the likeliest other classes, and the rest with mixed signs."""
    p = outputs.detach().softmax(1)
    singled = p.scatter(1, targets.argmax(1, keepdim=True), 2).topk(min(_SINGLED, p.shape[1])).indices
    signs = 1 - 2 * (torch.arange(p.shape[1], device=p.device) % 2).to(p.dtype)
    rest = [signs.expand_as(p).scatter(1, singled, 0)] * (p.shape[1] > _SINGLED)
    own, softmax = torch.zeros_like(p[:, 0]), torch.zeros_like(p[:, 0])
    for u in itertools.chain((torch.zeros_like(p).scatter_(1, one, 1) for one in singled.split(1, 1)), rest):
        own += (derivative(gradient * u, outputs) * u).sum(1)
        softmax += (p * u.square()).sum(1) - (p * u).sum(1).square()
    return (own / softmax.clamp(min=1e-12))[:, None]


def _finite(derivatives: Tensor) -> Tensor:
    if not derivatives.isfinite().all():
        raise DataError("A derivative of loss is NaN or infinite on this data. Check it for a log or a power of 0.")
    return derivatives


class _Promoted(TorchFunctionMode):
    """The statistics may be in float64 where the function's own tensors, such as class weights, are not."""

    def __init__(self, dtype: torch.dtype):
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def promoted(tensor: Tensor) -> Tensor:
            return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

        args, kwargs = tree_map_only(Tensor, promoted, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return promoted(result) if isinstance(result, Tensor) else result


Meaning = LossSpec  # RENAMED
meaning_of = spec_of_loss  # RENAMED
as_data = serialise_loss  # RENAMED
from_data = deserialise_loss  # RENAMED
loss_as_data = loss_identity  # RENAMED
