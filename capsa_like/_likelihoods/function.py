"""A loss that the user wrote: a function of flat outputs and targets, differentiated by autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import DataError, OptionError
from .._kernel.terms import Family
from .._runtime.torch_private import tree_map_only
from .hessians import RankOneHessian
from .likelihood import Likelihood
from .loss import Loss, derivative


class FunctionLoss(Loss):
    """It gets outputs (P, C), and targets of that shape or, for hard classes, their indices (P,).

    Its Hessian can be indefinite, as a focal loss's is. The surrogate is its diagonal where that is positive. For
    classes, it is the softmax's Hessian times the factor κ ≥ 0 that matches the loss's curvature along the margin
    between the target and the likeliest other class. Both are exact for any weighted cross-entropy.
    """

    scale_is_arbitrary, smooth = True, False

    def __init__(self, function: Callable[..., Any], likelihood: Likelihood, *, from_logits: bool):
        self._function, self._likelihood, self._from_logits = function, likelihood, from_logits
        self._classes = likelihood.family is Family.CATEGORICAL

    def value(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        return self._summed(self._terms(outputs, targets), noise)

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            terms = self._terms(leaf := outputs.detach().requires_grad_(), targets)
            gradient = derivative(terms, leaf)
        return self._summed(terms.detach(), noise), _finite(gradient) / noise

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> RankOneHessian:
        own, y = outputs.detach().double(), targets.double()
        with torch.enable_grad():
            terms = self._terms(leaf := own.requires_grad_(), y)
            gradient = derivative(terms, leaf, again=True)
            if self._classes:
                softmax = self._likelihood.hessian(outputs, targets, noise)
                return softmax.scaled(_finite(_along_margin(gradient, leaf, y)).clamp(min=0).sqrt().to(outputs))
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
        with _Promoted(outputs.dtype):
            terms = self._function(own if self._from_logits else self._likelihood.mean(own), y)
        if not isinstance(terms, Tensor) or terms.shape not in (own.shape, own.shape[:1], (len(own), 1)):
            got = f"shape {tuple(terms.shape)}" if isinstance(terms, Tensor) else f"a {type(terms).__name__}"
            raise OptionError(
                f"loss must return one value for each of the {len(own)} positions that it is given, or for each of "
                f'their outputs, but it returned {got}. Use reduction="none", and take no mean.'
            )
        if own.requires_grad and torch.is_grad_enabled() and not terms.requires_grad:
            raise OptionError("loss has no gradient in the outputs. It must not detach them, or leave torch.")
        terms = terms.masked_fill(missing, 0) if terms.shape == own.shape else terms.reshape(len(own), 1)
        return terms.reshape(*outputs.shape[:-1], terms.shape[-1])


def _along_margin(gradient: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
    """κ = uᵀHu / uᵀΛu, (P, 1), with u = the target's class less the likeliest other."""
    p, target = outputs.detach().softmax(1), targets.argmax(1, keepdim=True)
    other = p.scatter(1, target, -1).argmax(1, keepdim=True)
    u = torch.zeros_like(p).scatter_(1, target, 1).scatter_(1, other, -1)
    first, second = p.gather(1, target), p.gather(1, other)
    softmax = first * (1 - first) + second * (1 - second) + 2 * first * second
    return (derivative(gradient * u, outputs) * u).sum(1, keepdim=True).detach() / softmax.clamp(min=1e-12)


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
