"""The prior, the evidence and the regression noise of Laplace over many layers."""

import math

import dense
import pytest
import torch
import torch.nn.functional as F
from problems import Then, double_problem, in_other_units, problem
from test_network import CURVATURES, laplace, names
from torch import nn
from torch.testing import assert_close

from capsa_like import CapsaError


def per_parameter(model, by_name):
    return torch.cat([torch.full((p.numel(),), by_name(n), dtype=p.dtype) for n, p in model.named_parameters()])


@pytest.mark.parametrize("curvature", ["diagonal", "full"])
def test_a_prior_for_each_layer_and_its_log_evidence(curvature):
    model, x, y = double_problem()
    wrapped = laplace(model, curvature, {"head": 0.5, "": 7, "body.1.bias": 3}).fit(x, y)
    prior = per_parameter(model, lambda name: 0.5 if "head" in name else 3 if name == "body.1.bias" else 7)
    hessian = dense.gauss_newton(model, names(model), x)
    hessian = hessian if curvature == "full" else hessian.diag().diag()
    assert_close(wrapped.covariance(x), dense.covariance(model, names(model), x, hessian, prior))
    assert wrapped.prior_precision_.tolist() == [7, 7, 3, 0.5]
    weights = nn.utils.parameters_to_vector(model.parameters())
    complexity = prior @ weights.square() + torch.logdet(hessian + prior.diag()) - prior.log().sum()
    assert wrapped.log_evidence_ == pytest.approx(
        (-F.cross_entropy(model(x), y, reduction="sum") - complexity / 2).item()
    )


def test_the_log_evidence_of_ridge_regression_is_its_marginal_likelihood():
    x, y = torch.randn(20, 3, dtype=torch.float64), torch.randn(20, dtype=torch.float64)
    model = nn.Linear(3, 1, bias=False).double()
    model.weight.data = torch.linalg.solve(x.T @ x / 0.25 + 2 * torch.eye(3), x.T @ y / 0.25)[None]
    marginal = torch.distributions.MultivariateNormal(0 * y, x @ x.T / 2 + 0.25 * torch.eye(20))
    assert laplace(model, noise_std=0.5).fit(x, y).log_evidence_ == pytest.approx(marginal.log_prob(y).item())


@pytest.mark.parametrize("curvature", CURVATURES)
def test_evidence_rules_reach_their_maxima(curvature):
    model, x, y = double_problem()
    common, per_layer = (laplace(model, curvature, rule).fit(x, y) for rule in ("evidence", "evidence_per_layer"))
    assert per_layer.log_evidence_ > common.log_evidence_
    best = dict(
        zip(["body.0", "body.1.weight", "body.1.bias", "head"], per_layer.prior_precision_.tolist(), strict=True)
    )
    for factor in (0.9, 1.1):
        moved = factor * common.prior_precision_[0].item()
        assert laplace(model, curvature, moved).fit(x, y).log_evidence_ < common.log_evidence_
        for name, value in best.items():
            assert (
                laplace(model, curvature, best | {name: factor * value}).fit(x, y).log_evidence_
                < per_layer.log_evidence_
            )


@pytest.fixture(scope="module")
def confident():
    torch.manual_seed(0)
    y = torch.randint(5, (1600,))
    x = 1.2 * torch.randn(5, 10)[y] + torch.randn(1600, 10)
    model = nn.Sequential(nn.Linear(10, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 5))
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(50):
        optimiser.zero_grad()
        F.cross_entropy(model(x[:400]), y[:400]).backward()
        optimiser.step()
    return model, (x[:400], y[:400]), (x[400:800], y[400:800]), (x[800:], y[800:])


def test_the_automatic_prior_spends_its_tolerance_and_no_more(confident):
    model, (x, y), _, _ = confident
    log_p = model(x).detach().log_softmax(1)
    added = (log_p.exp() * (log_p - laplace(model, prior=None, n_samples=1000).fit(x, y)(x).logits)).sum()
    assert added.item() == pytest.approx(0.1 - 0.01 * (log_p.exp() * log_p).sum().item(), rel=0.35)


def test_the_automatic_prior_keeps_the_loss_where_the_evidence_does_not(confident):
    model, train, validation, (x, y) = confident
    evidence, automatic, validated = (
        laplace(model, prior=prior).fit(*train, validation=held_out)(x)
        for prior, held_out in (("evidence", None), (None, None), (None, validation))
    )
    ratios = [F.cross_entropy(out.logits, y) / F.cross_entropy(model(x), y) for out in (evidence, automatic, validated)]
    assert ratios[0] > 1.3 and ratios[1] < 1.1 and ratios[2] < 1.02
    assert min(automatic.epistemic.mean(), validated.epistemic.mean()) > 2e-3


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_automatic_prior_does_not_take_noise_for_ignorance(task):
    """Predictions near chance survive any variance, so their loss cannot be what limits it."""
    model, x = nn.Sequential(nn.Linear(30, 200), nn.ReLU(), nn.Linear(200, 2)), torch.randn(40, 30)
    model[2].weight.data *= 0.1
    model[0].bias.data[:20] = -300  # dead units, whose size makes the evidence's prior weak
    y = torch.randint(2, (40,)) if task == "classification" else torch.randn(40, 2)
    evidence, automatic = (laplace(model, prior=rule).fit(x, y)(x) for rule in ("evidence", None))
    assert (evidence.epistemic / evidence.total).mean(0).max() > 0.6
    assert 0.45 < (automatic.epistemic / automatic.total).mean(0).max() < 0.6


def test_the_automatic_prior_is_the_evidence_where_the_data_settles_the_weights():
    model, x = nn.Linear(2, 3), torch.randn(2000, 2)
    y = torch.multinomial(model(x).softmax(-1), 1)
    assert_close(*(laplace(model, prior=rule).fit(x, y).prior_precision_ for rule in (None, "evidence")))


@pytest.mark.parametrize("prior", [2.0, "evidence", None])
@pytest.mark.parametrize("outputs", [1, 2])
def test_the_curvature_uses_the_noise_that_is_reported(outputs, prior):
    inner, x, y = double_problem("regression")
    model, y = Then(inner, lambda z: z[:, :outputs]), y[:, :outputs] * torch.tensor([1, 3])[:outputs]
    wrapped = laplace(model, "full", prior).fit(x, y)
    out = wrapped(x)
    assert_close(((y - out.prediction).square() / out.total).mean(0), torch.ones(outputs).double(), atol=2e-3, rtol=0)
    if prior == 2.0:
        hessian = dense.gauss_newton(model, names(model), x, variance=wrapped.noise_std_.square())
        expected = dense.covariance(model, names(model), x, hessian, 2).diagonal(dim1=1, dim2=2)
        assert_close(out.epistemic, expected, rtol=0.01 if outputs > 1 else 1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "curvature"),
    [
        (None, "ekfac"),
        (None, "full"),
        ("evidence", "kfac"),
        ("evidence_per_layer", "diagonal"),
        ("evidence_per_layer", "full"),
    ],
)
def test_automatic_choices_ignore_the_units_and_zero_point_of_each_target(prior, curvature):
    in_weights = curvature in ("full", "kfac")
    model, x, y = double_problem("regression")
    other, scale, shift = in_other_units(model, in_weights)
    first, second = (
        laplace(m, curvature, prior).fit(x[:60], t[:60], validation=(x[60:], t[60:]) if prior is None else None)
        for m, t in ((model, y), (other, y * scale + shift))
    )
    assert_close(second(2 * x).epistemic / scale**2, first(2 * x).epistemic, rtol=1e-3, atol=0)
    assert_close(second.noise_std_ / scale, first.noise_std_, rtol=1e-3, atol=0)
    assert second.log_evidence_ + 60 * math.log(10) == pytest.approx(first.log_evidence_, abs=0.01)


def test_a_long_stream_is_sampled_alike_in_any_batches():
    model, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(3000, 2)
    y = model(x).detach() + 0.3 * torch.randn(3000, 1)
    small, large = (laplace(model, prior=None).fit(zip(x.split(n), y.split(n), strict=True)) for n in (100, 1300))
    assert_close(small(x[:9]).epistemic, large(x[:9]).epistemic, rtol=1e-3, atol=0)
    assert small.noise_std_.item() == pytest.approx((model(x) - y).std().item(), rel=0.005)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": {"head": 1}}, "no value for .*body.0.weight"),
        ({"prior": {"": 1, "head.bias": 2}}, "share one prior"),
        ({"prior": {"tail": 1}}, "no layer 'tail'"),
        ({"prior": {"": 0}}, "above 0"),
        ({"prior": {"": 1}, "layers": "last"}, "pass a number"),
    ],
)
def test_bad_priors(options, message):
    model, x, y = problem()
    with pytest.raises(CapsaError, match=message):
        laplace(model, **options).fit(x, y)
