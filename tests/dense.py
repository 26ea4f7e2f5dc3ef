"""Brute-force references: the whole Jacobian, the whole Hessian, one inverse."""

import torch
from torch.func import functional_call


def jacobian(model, names, x, class_dim=-1):
    """Outputs (P, C) and their Jacobian (P, C, K) in the named parameters."""
    parameters = dict(model.named_parameters())

    def outputs(*values):
        out = functional_call(model, dict(zip(names, values, strict=True)), (x,))
        out = out[0] if isinstance(out, tuple) else getattr(out, "logits", out)
        out = out[:, None] if out.ndim == 1 else out.movedim(class_dim, -1)
        return out.flatten(0, -2)

    values = tuple(parameters[name].detach() for name in names)
    trained_outputs = outputs(*values).detach()
    # For a tall Jacobian, a pass for each weight is quicker.
    tall = trained_outputs.numel() > 4 * sum(value.numel() for value in values)
    options = {"strategy": "forward-mode", "vectorize": True} if tall else {}
    parts = torch.autograd.functional.jacobian(outputs, values, **options)
    return trained_outputs, torch.cat([part.flatten(2) for part in parts], -1)


def output_hessians(outputs, task, variance=None):
    """Λ at each position, by differentiating the negative log likelihood twice."""
    if variance is not None:
        return torch.diag_embed((1 / variance).expand_as(outputs))
    loss = (lambda z: z.logsumexp(0)) if task == "classification" else (lambda z: (1 + z.exp()).log().sum())
    return torch.vmap(torch.func.hessian(loss))(outputs)


def gauss_newton(model, names, x, task="classification", variance=None, class_dim=-1):
    outputs, j = jacobian(model, names, x, class_dim)
    return (j.mT @ output_hessians(outputs, task, variance) @ j).sum(0)


def covariance(model, names, x, hessian, prior, class_dim=-1):
    j = jacobian(model, names, x, class_dim)[1]
    return j @ torch.linalg.inv(hessian + prior * torch.eye(len(hessian))) @ j.mT
