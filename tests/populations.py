"""Results with their targets, large enough to stand for the distribution that held-out rows are drawn from."""

import torch

from capsa_like import decompose

SIZE = 20000


def population(task, shape=(), *, ties=False):
    """An overconfident model, and its targets."""
    if task == "regression":
        std = torch.rand(SIZE, *shape) + 0.1
        out = decompose(0.1 * torch.randn(3, SIZE, *shape), task=task, variance=std.square() / 4)
        return out, std * torch.randn_like(std) ** 3 / 2
    logits = 3 * torch.randn(SIZE, *shape, *[3] * (task == "classification"))
    logits = logits.round() + 0.01 * torch.arange(logits.shape[-1]) if ties else logits
    out = decompose(2 * logits + (not ties) * torch.randn(3, *logits.shape), task=task)
    if task == "classification":
        return out, torch.distributions.Categorical(logits=logits).sample()
    return out, logits.sigmoid().bernoulli()


def errors(out, y):
    if out.task == "regression":
        wrong = (out.prediction - y).abs() > 1
    else:
        wrong = (out.logits.argmax(-1) if out.task == "classification" else out.logits > 0) != y
    return wrong.reshape(len(y), -1).any(1)


def covered(result, y):
    if isinstance(result, tuple):
        return (result[0] <= y) & (y <= result[1])
    return result.gather(-1, y.long()[..., None])


def assert_rate(rates, low, high=1.0):
    """The mean over held-out sets lies between the bounds, but for the error of the simulation."""
    rates = torch.tensor([float(rate) for rate in rates])
    slack = 3.5 * rates.std() / len(rates) ** 0.5
    assert low - slack <= rates.mean() <= high + slack
