"""The second-order formula: its values, and when `fit` takes it in place of draws."""

import pytest
import torch
from problems import assert_same
from torch import nn
from torch.testing import assert_close

import capsa_like as cl
from capsa_like._kernel.covariance import DenseCovariance, EigenCovariance
from capsa_like._kernel.decomposition import Family
from capsa_like._kernel.gaussian import from_second_order
from capsa_like._runtime import budgets


def split(mean, covariance):
    return from_second_order(mean, covariance, "posterior", Family.CATEGORICAL)


def covariances(std):
    """One of each form, for 6 positions of 4 classes."""
    basis, one = torch.linalg.qr(torch.randn(4, 4)).Q, torch.ones(())
    stds = std * torch.rand(6, 4)
    return (
        DenseCovariance(std * torch.randn(6, 4, 9)),
        EigenCovariance(basis, stds, one),
        EigenCovariance(None, stds, one),
    )


@pytest.mark.parametrize("gap", [1.0, 30.0])
def test_a_small_covariance_gives_the_trace_formula(gap):
    mean = gap * torch.randn(6, 4)
    p = mean.double().softmax(1)
    for covariance in covariances(1e-2):
        root = covariance.root().double()
        pairs = (root[:, :, None] - root[:, None]).square().sum(-1)  # Var(zⱼ − zₖ), in which nothing cancels
        expected = torch.einsum("pj,pk,pjk->p", p, p, pairs) / 4
        assert_close(split(mean, covariance).epistemic.double(), expected, rtol=2e-3, atol=1e-25)


@pytest.mark.parametrize("std", [0.0, 1.0, 1e2, 1e8])
def test_any_covariance_gives_a_valid_result(std):
    mean = 10 * torch.randn(6, 4)
    mean[0, 0], mean[1] = -torch.inf, 0
    for covariance in covariances(std):
        leaf = mean.clone().requires_grad_()
        out = split(leaf, covariance)
        assert_close(out.prediction.sum(1), torch.ones(6))
        assert out.prediction[0, 0] == 0 and out.logits[0, 0] == -torch.inf
        assert (out.epistemic >= 0).all() and (out.aleatoric >= 0).all()
        assert_close(out.total, torch.special.entr(out.prediction).sum(1))
        assert (out.prediction_std.square() <= out.prediction * (1 - out.prediction) + 1e-6).all()
        assert torch.autograd.grad(out.epistemic.sum(), leaf)[0].isfinite().all()


@pytest.mark.parametrize("scale", [3, 10, 100, 1e6, 1e20])
def test_a_far_input_stays_close_to_its_draws(scale):
    mean, covariance = scale * torch.randn(50, 2), DenseCovariance(0.2 * scale * torch.randn(50, 2, 2))
    drawn = cl.decompose(covariance.draw(mean, torch.randn(20_000, 2)))
    out = split(mean, covariance)
    assert out.prediction.isfinite().all() and out.epistemic.isfinite().all()
    if scale < 1e18:  # past which a variance overflows
        assert_close(out.prediction, drawn.prediction, rtol=0, atol=0.08)
        assert_close(out.epistemic, drawn.epistemic, rtol=0.5, atol=0.02)


def linear_problem(task, n_rows):
    model, x = nn.Linear(3, 1 if task == "binary" else 4), torch.randn(n_rows, 3)
    logits = model(x).detach()
    return (
        model,
        x,
        logits.softmax(1).multinomial(1)[:, 0] if task == "classification" else logits.sigmoid().bernoulli(),
    )


def uses_draws(wrapped, x):
    """Whether the result is that of `link="mc"` with the same fit."""
    drawn = cl.LaplaceWrapper(
        wrapped.model, link="mc", curvature=wrapped.curvature, prior_precision=wrapped.prior_precision
    )
    drawn.load_state_dict(wrapped.state_dict())
    return torch.equal(drawn(x).epistemic, wrapped(x).epistemic)


@pytest.mark.parametrize(
    ("task", "curvature"),
    [("classification", "full"), ("classification", "kfac"), ("binary", "full"), ("multilabel", "diagonal")],
)
def test_many_rows_take_the_formula_and_it_matches_many_draws(task, curvature, tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "SKETCHED_ROWS", 64)  # or `fit` would take 20,000 draws for each of its rows
    model, x, y = linear_problem(task, 2000)
    wrapped = cl.LaplaceWrapper(model, curvature=curvature).fit(x, y)
    assert not uses_draws(wrapped, x[:20]) and "second-order" in wrapped.summary()
    drawn = cl.LaplaceWrapper(model, curvature=curvature, n_samples=20_000).fit(x, y)
    assert "second-order" not in drawn.summary()
    new = torch.randn(20, 3)
    for name in ("prediction", "total", "epistemic", "prediction_std"):
        assert_close(getattr(wrapped(new), name), getattr(drawn(new), name), rtol=0.02, atol=0)
    wrapped.save(tmp_path / "file")
    assert_same(cl.load(tmp_path / "file", model)(new), wrapped(new), tolerance=0)


def test_few_rows_keep_their_draws():
    model, x, y = linear_problem("classification", 12)
    assert uses_draws(cl.LaplaceWrapper(model, prior_precision=0.1).fit(x, y), x)


def test_the_choice_is_made_after_calibration():
    """Here the temperature multiplies the logits by about 30, and so their covariance by about 900."""
    model, x, y = linear_problem("classification", 2000)
    inner = cl.LaplaceWrapper(model).fit(x, y)
    held_out = torch.randn(500, 3)
    labels = (30 * model(held_out)).softmax(1).multinomial(1)[:, 0]
    results = [
        cl.CalibrationWrapper(laplace, method="temperature").fit(validation=(held_out, labels))(x[:20])
        for laplace in (inner, cl.LaplaceWrapper(model, link="mc").fit(x, y))
    ]
    assert not uses_draws(inner, x[:20])
    assert_same(*results, tolerance=0)


def test_another_measure_takes_draws():
    model, x, y = linear_problem("classification", 2000)
    results = [
        cl.LaplaceWrapper(model, link=link).fit(x, y).predict(x[:9], measure="variance") for link in (None, "mc")
    ]
    assert_same(*results, tolerance=0)


def test_the_formula_exports():
    model, x, y = linear_problem("classification", 2000)
    wrapped = cl.wrap(model).fit(x, y)
    assert_same(wrapped.export(x[:4]).module()(x[:9]), wrapped(x[:9]))


@pytest.mark.parametrize("link", [None, "mc"])
def test_images_give_the_same_result_in_many_chunks(link, monkeypatch):
    model, x = nn.Conv2d(2, 3, 1), torch.randn(40, 2, 9, 8)
    labels = torch.distributions.Categorical(logits=model(x).movedim(1, -1)).sample()
    wrapped = cl.LaplaceWrapper(model, class_dim=1, link=link).fit(x, labels)
    whole = wrapped(x[:2])
    monkeypatch.setattr(budgets, "CHUNK", 300)
    for n_rows in (1, 2):
        assert_same(out := wrapped(x[:n_rows]), whole[:n_rows])
        assert out.prediction.is_contiguous()
