"""BackPACK as the back end gives what the native one does, or says why it cannot."""

import sys

import pytest
import torch
from problems import problem, snapshot
from test_network import laplace
from torch import nn
from torch.testing import assert_close
from zoo_models import Net

from capsa_like import CapsaError

pytest.importorskip("backpack")


def both(model, x, y, curvature, **options):
    for backend in ("backpack", "native"):
        yield laplace(model, curvature, backend=backend, **options).fit(x, y, batch_size=8).covariance(x[:5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "layers", "curvature"),
    [
        ("classification", "all", "kfac"),
        ("classification", "last", "full"),
        ("binary", ["0"], "diagonal"),
        ("binary", "all", "ekfac"),
        ("regression", "last", "kfac"),
        ("regression", ["0"], "full"),
    ],
)
def test_it_agrees_with_the_native_back_end(task, layers, curvature):
    outputs = {"classification": 3, "binary": 1, "regression": 2}[task]
    trunk = nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(12, 4)
    model, x = nn.Sequential(*trunk, nn.Tanh(), nn.Linear(4, outputs)).double(), torch.randn(20, 2, 4, 4).double()
    y = torch.randn(20, 2) if task == "regression" else torch.randint(max(2, outputs), (20,))
    if task == "classification":
        y[::3] = -100
    before = snapshot(model)
    assert_close(
        *both(model, x, y, curvature, layers=layers, **({"noise_std": [1, 3]} if task == "regression" else {}))
    )
    assert snapshot(model) == before


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        h = self.first(x)
        return self.head(h + self.inner(h))


def test_a_residual_is_converted():
    _, x, y = problem()
    assert_close(*both(Residual().double(), x.double(), y, "diagonal"))


def test_the_curvature_is_backpacks(monkeypatch):
    from backpack.extensions.secondorder.diag_ggn.linear import DiagGGNLinear

    weight = DiagGGNLinear.weight
    monkeypatch.setattr(DiagGGNLinear, "weight", lambda *args: 1.005 * weight(*args))
    model, (_, x, y) = nn.Linear(4, 3, bias=False).double(), problem()
    backpack, native = both(model, x.double(), y, "diagonal", prior=1e-9)
    assert_close(1.005 * backpack, native)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3)),
        lambda: Net(lambda net, x: net.head(net.body(x).sin()), body=nn.Linear(4, 4), head=nn.Linear(4, 3)),
        lambda: Net(lambda net, x: net.head(net.body(net.body(x))), body=nn.Linear(4, 4), head=nn.Linear(4, 3)),
    ],
)
def test_what_it_cannot_do_is_refused(build):
    _, x, y = problem()
    with pytest.raises(CapsaError, match='BackPACK does not support this model .* backend="native"'):
        laplace(build(), "diagonal", backend="backpack").fit(x, y)


def test_a_task_that_it_lacks_and_a_missing_package_are_named(monkeypatch):
    model, x, y = problem("multilabel")
    with pytest.raises(CapsaError, match="This is multilabel"):
        laplace(model, backend="backpack").fit(x, y)
    monkeypatch.setitem(sys.modules, "backpack", None)
    with pytest.raises(CapsaError, match="backpack-for-pytorch"):
        laplace(nn.Linear(4, 3), backend="backpack").fit(x, y.argmax(1))
