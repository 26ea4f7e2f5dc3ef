"""Build linear models whose weights come from a known prior, with the `epistemic` of their exact posterior."""

import torch
import torch.nn.functional as F
from torch import nn

from capsa_like import decompose

# The task, the features, the outputs, and the prior's standard deviation.
MODELS = {
    "regression, 20 features": ("regression", 20, 1, 1.0),
    "binary, 5 features": ("binary", 5, 1, 1.0),
    "binary, 30 features": ("binary", 30, 1, 0.5),
    "3 classes, 10 features": ("classification", 10, 3, 1.0),
    "10 classes, 20 features": ("classification", 20, 10, 0.4),
}


def loss(task, outputs, y):
    """Return the negative log likelihood of outputs (..., N, C), summed over rows."""
    if task == "classification":
        return -(outputs.log_softmax(-1) * F.one_hot(y, outputs.shape[-1])).sum((-2, -1))
    return ((outputs - y).square() / 2 if task == "regression" else F.softplus(outputs) - y * outputs).sum((-2, -1))


@torch.enable_grad()
def exact_problem(name, rows, seed=0):
    """Return the posterior's mode as a model, its training rows, new inputs, and their exact `epistemic`."""
    task, features, outputs, std = MODELS[name]
    torch.manual_seed(seed)
    x, new = (F.pad(torch.randn(count, features), (0, 1), value=1.0) for count in (rows, 500))
    z = x @ (std * torch.randn(features + 1, outputs))
    y = torch.multinomial(z.softmax(-1), 1)[:, 0] if task == "classification" else z.sigmoid().bernoulli()
    y = z + torch.randn_like(z) if task == "regression" else y

    def energy(weights):
        return loss(task, x @ weights.unflatten(-1, (-1, outputs)), y) + (weights / std).square().sum(-1) / 2

    mode = torch.zeros((features + 1) * outputs)
    for _ in range(12):
        hessian = torch.func.hessian(energy)(mode)
        mode = mode - torch.linalg.solve(hessian, torch.func.grad(energy)(mode))
    root = torch.linalg.cholesky(hessian.inverse())
    weights = mode + hamiltonian_draws(lambda white: energy(mode + white @ root.T), len(mode)) @ root.T
    model = nn.Linear(features, outputs)
    model.weight.data, model.bias.data = mode.view(-1, outputs)[:-1].T, mode.view(-1, outputs)[-1]
    exact = decompose(new @ weights.unflatten(-1, (-1, outputs)), task=task).epistemic
    return model, (x[:, :-1], y), new[:, :-1], exact


def hamiltonian_draws(energy, size, chains=20, rounds=40, step=0.3):
    """Sample a nearly standard normal density by Hamiltonian Monte Carlo, and drop the first ten rounds."""
    slope, position, draws = torch.func.grad(lambda points: energy(points).sum()), torch.randn(chains, size), []
    for _ in range(rounds):
        momentum = torch.randn_like(position)
        point, moving = position, momentum
        for _ in range(5):
            point = point + step / 2 * moving
            moving = moving - step * slope(point)
            point = point + step / 2 * moving
        rise = energy(point) - energy(position) + (moving.square() - momentum.square()).sum(1) / 2
        position = torch.where((torch.rand(chains).log() < -rise)[:, None], point, position)
        draws.append(position)
    return torch.cat(draws[10:])
