"""The low-rank curvature is exact within its rank and wider past it, and serves a fit whose residuals say nothing."""

import dense
import pytest
import torch
import torch.nn.functional as F
from problems import assert_same
from torch import nn
from torch.testing import assert_close

import capsa_like as cl
from capsa_like._runtime import budgets

NOISE = 0.1


def small_problem(task, width=12, dtype=torch.float64):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)).to(dtype).eval()
    x = torch.randn(36, 4, dtype=dtype)
    outputs = model(x).detach()
    y = outputs + NOISE * torch.randn_like(outputs) if task == "regression" else outputs.argmax(1)
    return model, (x[:30], y[:30]), x[30:]


def lowrank(model, **options):
    return cl.LaplaceWrapper(model, **{"curvature": "lowrank", "layers": "all"} | options)


def exact_covariance(model, x, new, prior, task="regression", layers="all", noise=NOISE):
    names = [name for name, _ in model.named_parameters()][0 if layers == "all" else 2 :]
    variance = x.new_tensor(noise**2) if task == "regression" else None
    return dense.covariance(model, names, new, dense.gauss_newton(model, names, x, task, variance), prior)


@pytest.mark.parametrize("layers", ["last", "all"])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_it_is_exact_within_the_rank(task, layers):
    model, rows, new = small_problem(task)
    options = {"layers": layers, "prior_precision": 2.0, "noise_std": NOISE if task == "regression" else None}
    wrapped = lowrank(model, **options).fit(*rows, batch_size=7)
    assert_close(
        wrapped.covariance(new), exact_covariance(model, rows[0], new, 2.0, task, layers), rtol=1e-6, atol=1e-9
    )
    full = cl.LaplaceWrapper(model, curvature="full", **options).fit(*rows)
    assert wrapped.log_evidence_ == pytest.approx(full.log_evidence_)


@pytest.mark.parametrize("prior", [None, "evidence", "evidence_per_layer", {"0": 0.5, "2": 4.0}])
def test_every_prior_gives_what_the_full_curvature_does(prior):
    model, rows, new = small_problem("classification")
    ours, full = (lowrank(model, curvature=name, prior_precision=prior).fit(*rows) for name in ("lowrank", "full"))
    assert_close(ours.prior_precision_, full.prior_precision_, rtol=1e-4, atol=0)
    assert_close(ours(new).epistemic, full(new).epistemic, rtol=1e-4, atol=0)
    assert_close(ours.sample(new), full.sample(new), rtol=1e-4, atol=1e-6)
    assert ours.log_evidence_ == pytest.approx(full.log_evidence_)


def test_past_the_rank_it_is_wider_and_keeps_the_top_directions(monkeypatch):
    model, rows, new = small_problem("regression")
    exact, excess = exact_covariance(model, rows[0], new, 2.0), []
    for rank in (5, 40, 75):
        monkeypatch.setattr(budgets, "MAX_SKETCH_RANK", rank)
        wrapped = lowrank(model, prior_precision=2.0, noise_std=NOISE).fit(*rows)
        assert f"Rank: {rank} of at most {rank}" in wrapped.summary()
        assert torch.linalg.eigvalsh(wrapped.covariance(new) - exact).min() > -1e-10
        excess.append(((wrapped.covariance(new) - exact).norm() / exact.norm()).item())
    assert excess == sorted(excess, reverse=True) and excess[-1] < 0.05


def test_float32_keeps_a_variance_far_below_the_priors():
    model, (x, y), _ = small_problem("regression", width=40, dtype=torch.float32)
    variances = lowrank(model, prior_precision=1.0, noise_std=1e-4).fit(x, y)(x).epistemic
    exact = exact_covariance(model.double(), x.double(), x.double(), 1.0, noise=1e-4).diagonal(dim1=1, dim2=2)
    assert_close(variances.double(), exact, rtol=0.02, atol=0)


def test_the_influence_bootstrap_takes_it():
    model, rows, new = small_problem("classification")
    ours, full = (
        cl.BootstrapWrapper(model, method="influence", layers="all", curvature=name, n_members=4).fit(*rows)
        for name in ("lowrank", "full")
    )
    assert_close(ours.sample(new), full.sample(new), rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def memorised():
    """A network that interpolates 24 rows of 600 inputs, which no simpler model predicts."""
    torch.manual_seed(0)
    x = torch.randn(124, 600)
    y, model = x[:, :2].sum(1, keepdim=True).sin(), nn.Sequential(nn.Linear(600, 6), nn.Tanh(), nn.Linear(6, 1))
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(150):
        optimiser.zero_grad()
        F.mse_loss(model(x[:24]), y[:24]).backward()
        optimiser.step()
    return model.eval(), (x[:24], y[:24]), (x[24:], y[24:])


@pytest.mark.parametrize(("wrapper", "noise_std"), [(cl.LaplaceWrapper, 0.01), (cl.wrap, None)])
def test_a_default_fit_takes_it_where_the_residuals_say_nothing(memorised, wrapper, noise_std, tmp_path):
    model, rows, (x, y) = memorised
    wrapped = wrapper(model, noise_std=noise_std).fit(*rows)
    out = wrapped(x)
    assert ((out.prediction - y).square() < 1.96**2 * out.total).float().mean() > 0.9
    assert wrapped(rows[0]).total.mean() < 0.01 * out.total.mean()
    wrapped.save(tmp_path / "file")
    loaded = cl.load(tmp_path / "file", model)
    assert_same(loaded(x), out)
    assert '"lowrank" over all layers' in loaded.summary()
    with pytest.raises(cl.CapsaError, match="lowrank"):
        wrapped.export(x)


@pytest.mark.parametrize("options", [{"curvature": "kfac"}, {"layers": ["2"]}, {"prior_precision": 1.0}])
def test_chosen_options_are_never_replaced(memorised, options):
    model, rows, _ = memorised
    with pytest.raises(cl.CapsaError, match="memorised.*validation"):
        cl.LaplaceWrapper(model, **options).fit(*rows)
