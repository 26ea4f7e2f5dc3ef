"""A regression's intervals hold on few rows, under a stated noise, and however a nest is written."""

import functools

import pytest
import torch
import torch.nn.functional as F
from problems import assert_same, in_turn
from torch import nn
from torch.testing import assert_close

import capsa_like as cl

WRAPPERS = {
    "laplace": cl.LaplaceWrapper,
    "head": cl.BootstrapWrapper,
    "influence": functools.partial(cl.BootstrapWrapper, method="influence"),
    "dropout": functools.partial(cl.DropoutWrapper, p=0.001, n_samples=4),
    "wrap": cl.wrap,
}


def simulated(count):
    x = 2 * torch.rand(count, 2) - 1
    return x, (3 * x[:, :1]).cos() * x[:, 1:] + x[:, :1]


def trained(model, x, y, steps=250):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimiser.step()
    return model.eval()


def network(inputs, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 1))


def least_squares(x, y):
    model, weights = nn.Linear(x.shape[1], 1), F.pad(x, (0, 1), value=1).pinverse() @ y
    model.weight.data, model.bias.data = weights[:-1].T.contiguous(), weights[-1]
    return model


def coverage_and_width(out, y):
    """Of the 95% interval. The width is relative to that of the true error."""
    squared = (out.prediction - y).square()
    return torch.stack([(squared < 1.96**2 * out.total).float().mean(), (out.total.mean() / squared.mean()).sqrt()])


@functools.cache
def surrogate(rows):
    torch.manual_seed(rows)
    runs = simulated(rows)
    return trained(network(2), *runs), runs, simulated(300)


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("noise_std", [None, 0.001])
def test_intervals_of_networks_that_interpolate_a_few_rows(kind, noise_std):
    results = [
        coverage_and_width(WRAPPERS[kind](model, noise_std=noise_std).fit(*runs)(x), y)
        for model, runs, (x, y) in map(surrogate, [24] if kind == "wrap" else [5, 9, 12, 15, 24])
    ]
    coverage, width = torch.stack(results).T
    assert coverage.mean() > 0.8 and width.log().mean().exp() < 4


def test_a_linear_model_on_few_rows_gets_its_leave_one_out_error():
    x = torch.randn(15, 4)
    y = x[:, :1] + 0.3 * torch.randn(15, 1)
    masks = torch.eye(15, dtype=torch.bool)
    left_out = torch.cat([least_squares(x[~row], y[~row])(x[row]) - y[row] for row in masks]).square().mean()
    assert 1 < cl.LaplaceWrapper(least_squares(x, y)).fit(x, y).noise_std_ ** 2 / left_out < 1.5


def test_one_row_is_refused():
    with pytest.raises(cl.CapsaError, match="one distinct row.*validation"):
        cl.LaplaceWrapper(network(2), curvature="full").fit(*simulated(1))


@pytest.mark.parametrize("kind", ["laplace", "dropout"])
@pytest.mark.parametrize("validated", [False, True])
def test_error_beyond_a_stated_noise_is_epistemic(kind, validated, tmp_path):
    x, y = simulated(400)
    model, held_out = least_squares(x, y), simulated(200) if validated else None
    wrapped = WRAPPERS[kind](model, noise_std=0.01).fit(x, y, validation=held_out)
    out, (judged, targets) = wrapped(x), held_out or (x, y)
    assert_close(out.aleatoric, torch.full_like(y, 1e-4))
    assert_close(out.total.mean(), F.mse_loss(model(judged), targets), rtol=0.05, atol=0)
    assert_close(sum(out.components.values()), out.epistemic)
    assert_close(out.prediction_std.square(), out.epistemic)
    wrapped.save(tmp_path / "file")
    assert_same(cl.load(tmp_path / "file", model)(x), out)


def test_a_stated_noise_that_explains_the_residuals_adds_nothing():
    x = torch.randn(30, 3)
    y = x[:, :1] + 0.3 * torch.randn(30, 1)
    assert list(cl.LaplaceWrapper(least_squares(x, y), noise_std=0.3).fit(x, y)(x).components) == ["posterior"]


@functools.cache
def overfitted_members():
    torch.manual_seed(0)
    x = torch.randn(240, 4)
    y = x[:, :1] + 0.5 * torch.randn(240, 1)
    return [trained(network(4, 64), x[:40], y[:40]) for _ in range(2)], x, y


@pytest.mark.parametrize(
    ("kind", "given"),
    [*in_turn(["laplace", "head", "influence"], ["nothing"]), ("laplace", "validation"), ("head", "noise_std")],
)
def test_both_ways_to_write_a_nest_agree_on_overfitted_members(kind, given):
    members, x, y = overfitted_members()
    wrapper = functools.partial(WRAPPERS[kind], noise_std=0.1 if given == "noise_std" else None)
    held_out = (x[40:100], y[40:100]) if given == "validation" else None
    outside = wrapper(cl.EnsembleWrapper(members)).fit(x[:40], y[:40], validation=held_out)(x[100:])
    inside = cl.EnsembleWrapper([wrapper(one).fit(x[:40], y[:40], validation=held_out) for one in members])(x[100:])
    assert list(outside.components) == list(inside.components)
    for name, component in outside.components.items():
        assert 0.6 < component.mean() / inside.components[name].mean() < 1.6
    assert 0.6 < outside.total.mean() / inside.total.mean() < 1.6
    assert coverage_and_width(outside, y[100:])[0] > 0.85


def test_validation_does_not_widen_the_prior_to_explain_error_beyond_a_stated_noise():
    model, runs, (x, y) = surrogate(24)
    out = cl.LaplaceWrapper(model, noise_std=0.001).fit(*runs, validation=(x[:50], y[:50]))(x[50:])
    coverage, width = coverage_and_width(out, y[50:])
    assert coverage > 0.8 and width < 3
