"""Small trained models with their data, one per task, and the wrappers to try on them."""

import copy
import functools
import itertools
import warnings

import torch
import torch.nn.functional as F
from torch import nn

from capsa_like import (
    BootstrapWrapper,
    CalibrationWrapper,
    DropoutWrapper,
    EnsembleWrapper,
    LaplaceWrapper,
    NoveltyWrapper,
)

TASKS = {"classification": 3, "binary": 1, "multilabel": 3, "regression": 2, "heteroscedastic": 1}
FIELDS = ("prediction", "logits", "total", "aleatoric", "epistemic", "prediction_std")


class Net(nn.Module):
    def __init__(self, outputs, variance=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(12, outputs)
        self.variance = nn.Linear(12, outputs) if variance else None

    def forward(self, x):
        features = self.body(x)
        if self.variance is None:
            return self.head(features)
        return self.head(features), F.softplus(self.variance(features)) + 1e-3


class Then(nn.Module):
    """A model followed by a function."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner(x))


@functools.cache
def _problem(task):
    with torch.random.fork_rng(), torch.device("cpu"):  # so that every device gets the same numbers
        torch.manual_seed(1)
        x = torch.randn(97, 4)
        y = _targets(task, x @ torch.randn(4, TASKS[task]))
        loss = {
            "classification": F.cross_entropy,
            "regression": F.mse_loss,
            "heteroscedastic": lambda out, y: F.gaussian_nll_loss(out[0], y, out[1]),
        }.get(task, F.binary_cross_entropy_with_logits)
        model = Net(TASKS[task], variance=task == "heteroscedastic")
        optimiser = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            optimiser.zero_grad()
            loss(model(x), y).backward()
            optimiser.step()
        optimiser.zero_grad()
    return model.eval(), x, y


def new_rows(task="classification", count=200, seed=2):
    """More (x, y) like those of `problem`."""
    with torch.random.fork_rng(), torch.device("cpu"):
        torch.manual_seed(1)
        torch.randn(97, 4)
        slopes = torch.randn(4, TASKS[task])
        torch.manual_seed(seed)
        x = torch.randn(count, 4)
        y = _targets(task, x @ slopes)
    return x.to(torch.get_default_device()), y.to(torch.get_default_device())


def _targets(task, signal):
    noisy = signal + torch.randn_like(signal)
    labels = (noisy > 0).float()
    return {"classification": noisy.argmax(1), "binary": labels, "multilabel": labels}.get(task, noisy)


def problem(task="classification"):
    """(model, x, y), fresh for each test."""
    return tuple(part.to(torch.get_default_device()) for part in copy.deepcopy(_problem(task)))


def double_problem(task="classification"):
    model, x, y = problem(task)
    return model.double(), x.double(), y


def in_other_units(model, in_weights):
    """The regression model with its outputs rescaled and shifted, in its head or after it, and by how much."""
    scale, shift = torch.tensor([1e3, 1e-2], dtype=torch.float64), torch.tensor([-5e4, 273], dtype=torch.float64)
    other = Then(model, lambda z: z * scale + shift)
    if in_weights:
        other = copy.deepcopy(model)
        other.head.weight.data *= scale[:, None]
        other.head.bias.data = other.head.bias.data * scale + shift
    return other, scale, shift


def listed(model, **options):
    other = copy.deepcopy(model)
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return EnsembleWrapper([model, other], **options)


def nested(model, **options):
    """All three levels."""
    seeds = EnsembleWrapper(model, n_members=2, epochs=2, init="trained")
    return LaplaceWrapper(BootstrapWrapper(seeds, method="retrain", n_members=2), **options)


WRAPPERS = {
    "laplace": LaplaceWrapper,
    "probit": functools.partial(LaplaceWrapper, link="probit", curvature="full"),
    "network": functools.partial(LaplaceWrapper, layers="all"),
    "bootstrap": functools.partial(BootstrapWrapper, n_members=6),
    "dropout": functools.partial(DropoutWrapper, n_samples=12),
    "trained": functools.partial(EnsembleWrapper, n_members=2, epochs=2, init="trained"),
    "listed": listed,
    "retrained": functools.partial(BootstrapWrapper, method="retrain", n_members=2, epochs=2, init="trained"),
    "influence": functools.partial(BootstrapWrapper, method="influence", n_members=6),
    "influence in all": functools.partial(BootstrapWrapper, method="influence", n_members=3, layers="all"),
    "nested": nested,
}
TRAINING = ("trained", "retrained", "nested")
TWO_PASSES = (*TRAINING, "influence", "influence in all")


def in_turn(values, others):
    """Pair each value with one of the others, for two parameters whose every combination would test nothing more."""
    return list(zip(values, itertools.cycle(others)))


def staged(inner, method):
    """`wrap`, with one method of calibration."""
    return NoveltyWrapper(CalibrationWrapper(inner, method=method))


def innermost(wrapped):
    """What `load` needs."""
    if isinstance(wrapped, nn.ModuleList):
        return list(map(innermost, wrapped))
    return innermost(wrapped.model) if hasattr(wrapped, "as_model") else wrapped


def assert_same(first, second, tolerance=1e-4):
    assert first.task == second.task
    torch.testing.assert_close(
        first.novelty, second.novelty, rtol=10 * tolerance, atol=20 * tolerance, check_device=False
    )
    for name in FIELDS:
        a, b = getattr(first, name), getattr(second, name)
        torch.testing.assert_close(
            a,
            b.reshape(a.shape).to(a.device),
            rtol=10 * tolerance,
            atol=tolerance / 10,
            msg=lambda m, n=name: f"{n}: {m}",
        )


def quietly(function, *args, **kwargs):
    """For calls whose warning is beside the point of the test."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


def snapshot(model):
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    gradients = [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()]
    modules = [
        (m.training, sorted(vars(m)), dict(m._forward_hooks), dict(m._forward_pre_hooks)) for m in model.modules()
    ]
    return {name: tensor.tolist() for name, tensor in tensors.items()}, gradients, modules


def one_epoch(member, loader):
    optimiser = torch.optim.SGD(member.parameters(), 0.1)
    for x, y in loader:
        optimiser.zero_grad()
        F.cross_entropy(member(x), y).backward()
        optimiser.step()


class OneBox(nn.Module):
    """A detector that the saved releases name, so it must stay here as it is."""

    def forward(self, images):
        box, label = images.new_tensor([[1.0, 1, 7, 7]]), images.new_zeros(1, dtype=torch.long)
        return [{"boxes": box, "scores": image.mean()[None], "labels": label} for image in images]
