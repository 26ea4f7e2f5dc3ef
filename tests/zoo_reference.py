"""Brute-force references for the zoo: plain autograd on a float64 copy, one output at a time.

Shapes: P positions (rows, tokens or pixels), C outputs at each, K parameters.
"""

import copy
import functools
from dataclasses import dataclass

import torch
from torch import nn
from zoo import ZOO
from zoo_case import NOISE_STD, main_output
from zoo_models import DropPath


def clone(model):
    """A deep copy. The hook forms of `weight_norm` and `spectral_norm` keep a tensor that `deepcopy` refuses."""
    computed = [t for module in model.modules() for t in vars(module).values() if torch.is_tensor(t) and t.grad_fn]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})


def positions(case, output, leading=0):
    """An output, after `leading` axes of draws, as (..., P, C)."""
    if output.ndim == leading + 1:
        return output[..., None]
    return output.movedim(case.class_dim if case.class_dim < 0 else case.class_dim + leading, -1).flatten(leading, -2)


def labels(case):
    """The training targets by position, and which positions have one."""
    if case.task != "classification":
        targets = positions(case, case.targets).double()
        return targets, torch.ones(len(targets), dtype=torch.bool)
    targets = case.targets
    if case.shifted:
        targets = torch.cat([targets[:, 1:], torch.full_like(targets[:, :1], -100)], 1)
    return targets.flatten(), targets.flatten() != -100


def uncertain_names(model):
    """What `layers="all"` means: the parameters that require a gradient, or all of them if none does."""
    everything = dict(model.named_parameters())
    return [name for name, parameter in everything.items() if parameter.requires_grad] or list(everything)


@dataclass
class Linearisation:
    outputs: torch.Tensor
    """(P, C)"""
    jacobian: torch.Tensor
    """(P, C, K)"""
    variance: torch.Tensor | None
    """(P, C), in regression."""

    def hessians(self, task):
        """Λ, (P, C, C)."""
        if self.variance is not None:
            return torch.diag_embed(1 / self.variance)
        if task == "classification":
            p = self.outputs.softmax(-1)
            return torch.diag_embed(p) - p[:, :, None] * p[:, None, :]
        return torch.diag_embed(self.outputs.sigmoid() * (-self.outputs).sigmoid())


def linearise(case, layers, args, kwargs):
    """`layers` is "all", "last" or a list of parameter names."""
    model = clone(case.inner).double().eval()
    args = [x.double() if x.is_floating_point() else x for x in args]
    kwargs = {name: x.double() if x.is_floating_point() else x for name, x in kwargs.items()}
    if layers == "last":
        parameters = _plain_head(model, case.head)
    else:
        names = uncertain_names(model) if layers == "all" else layers
        parameters = [model.get_parameter(name).requires_grad_() for name in names]
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        returned = model(*args, **kwargs)
        outputs = positions(case, main_output(returned))
        gradients = [
            torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
            for value in outputs.flatten()
        ]
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in gradients]).detach()
    variance = torch.full_like(outputs, NOISE_STD**2) if case.task == "regression" else None
    if case.task == "heteroscedastic":
        variance = positions(case, returned[1]).detach()
    return Linearisation(outputs.detach(), jacobian.unflatten(0, outputs.shape), variance)


def _plain_head(model, name):
    """Swaps the head for a plain layer with its own copy of the weights, and returns those."""
    head = model.get_submodule(name)
    if isinstance(head, nn.Linear):
        plain = nn.Linear(head.in_features, head.out_features, head.bias is not None)
    else:
        plain = nn.Conv2d(head.in_channels, head.out_channels, head.kernel_size, head.stride, head.padding)
    with torch.no_grad():
        for hook in head._forward_pre_hooks.values():  # these recompute the weight
            hook(head, ())
        for key, parameter in plain.double().named_parameters():
            parameter.copy_(getattr(head, key))
    model.set_submodule(name, plain)
    return list(plain.parameters())


class Dense:
    """The linearised Laplace posterior of a case, with every matrix written out."""

    def __init__(self, case, layers):
        self.training = linearise(case, layers, case.args, case.kwargs)
        self.new = linearise(case, layers, case.new_args, case.new_kwargs)
        self.keep = labels(case)[1]
        j = self.training.jacobian[self.keep]
        weighted = self.training.hessians(case.task)[self.keep] @ j
        self.gauss_newton = j.flatten(0, 1).T @ weighted.flatten(0, 1)

    def joint(self, prior, curvature="full"):
        """J Σ Jᵀ between all outputs of the new rows, (P·C, P·C)."""
        hessian = self.gauss_newton if curvature == "full" else self.gauss_newton.diag().diag()
        j = self.new.jacobian.flatten(0, 1)
        return j @ torch.linalg.solve(hessian + prior * torch.eye(len(hessian)).to(j), j.T)

    def covariance(self, prior, curvature="full"):
        """J Σ Jᵀ at each position of the new rows, (P, C, C)."""
        shape = self.new.outputs.shape
        return torch.einsum("pcpd->pcd", self.joint(prior, curvature).view(*shape, *shape))

    def prior_covariance(self):
        """J Jᵀ, the limit of δ · covariance."""
        return self.new.jacobian @ self.new.jacobian.mT


def dense(name, layers):
    return _dense(name, layers, torch.get_default_device())


@functools.cache
def _dense(name, layers, device):
    return Dense(ZOO[name](), layers)


def relative_error(actual, expected):
    """The largest difference, as a share of the largest expected value. NaN counts as infinite."""
    difference = (actual.detach().reshape(expected.shape).to(expected) - expected).abs().max()
    return float((difference / expected.abs().max()).nan_to_num(torch.inf))


def tolerance(case):
    """What rounding in the model's own type explains, as a `relative_error`."""
    return {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}[case.dtype]


def tiled(case, function, count):
    """`count` draws (count, P, C) from one call on that many copies of the new rows."""

    def tile(x):
        return x.repeat(count, *[1] * (x.ndim - 1))

    with torch.no_grad():
        output = main_output(function(*map(tile, case.new_args), **{k: tile(x) for k, x in case.new_kwargs.items()}))
    return positions(case, output.unflatten(0, (count, -1)), leading=1)


def dropout_draws(case, count, p=None):
    """Draws in train mode, with BatchNorm and stochastic depth in eval mode. `p` adds dropout before the head."""
    model = clone(case.inner).train(p is None)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase | DropPath):
            module.eval()
    if p is not None:
        model.get_submodule(case.head).register_forward_pre_hook(lambda _, args: nn.functional.dropout(args[0], p))
    return tiled(case, model, count)


def standard_errors_apart(draws, expected):
    """The largest gap between two samples (draws, ...) in any output's mean or variance, in standard errors."""
    draws, expected = draws.double(), expected.double()
    centre, gaps = expected.mean(0), []
    for power in (1, 2):
        a, b = (draws - centre) ** power, (expected - centre) ** power
        error = (torch.maximum(a.var(0), b.var(0)) * (1 / len(a) + 1 / len(b))).sqrt()
        gaps.append((a.mean(0) - b.mean(0)).abs() / (error + 1e-6))
    return float(torch.stack(gaps).max().nan_to_num(torch.inf))
