import itertools
import math

import dense
import pytest
import torch
import torch.nn.functional as F
from problems import TASKS, assert_same, double_problem, in_other_units, problem
from torch import nn
from torch.testing import assert_close

from capsa_like import BootstrapWrapper, CapsaError, LaplaceWrapper

HEAD = ["head.weight", "head.bias"]
CURVATURES = ["kfac", "ekfac", "diagonal", "full"]


def approximation(curvature, model, x, task, variance=None, diagonal_outputs=False):
    """The matrix that stands in for H, in the order weight, bias."""
    hessian = dense.gauss_newton(model, HEAD, x, task, variance)
    if curvature in ("full", "diagonal"):
        return hessian if curvature == "full" else hessian.diag().diag()
    features = F.pad(model.body(x), (0, 1), value=1.0).detach()
    g = dense.output_hessians(dense.jacobian(model, HEAD, x)[0], task, variance).mean(0)
    g, a = g.diag().diag() if diagonal_outputs else g, features.T @ features
    index = torch.arange(len(g) * len(a)).view(len(g), -1)
    order = torch.cat([index[:, :-1].flatten(), index[:, -1]])
    if curvature == "kfac":
        return torch.kron(g, a)[order][:, order]
    basis = torch.kron(*(torch.linalg.eigh(factor).eigenvectors.contiguous() for factor in (g, a)))[order]
    return basis @ (basis.T @ hessian @ basis).diag().diag() @ basis.T


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("curvature", CURVATURES)
def test_covariance_matches_the_dense_one(task, curvature):
    model, x, y = double_problem(task)
    wrapped = LaplaceWrapper(model, curvature=curvature, prior_precision=2.0).fit(x, y, batch_size=40)
    variance = wrapped(x).aleatoric if task in ("regression", "heteroscedastic") else None
    expected = dense.covariance(model, HEAD, 2 * x[:9], approximation(curvature, model, x, task, variance), 2.0)
    assert_close(wrapped.covariance(2 * x[:9]), expected)
    if variance is not None:
        assert_close(wrapped(2 * x[:9]).epistemic, expected.diagonal(dim1=1, dim2=2))


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("curvature", ["kfac", "ekfac"])
def test_many_outputs_get_a_diagonal_factor(task, curvature, monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.DENSE_HEAD_FACTOR", 1)
    model, x, y = double_problem(task)
    wrapped = LaplaceWrapper(model, curvature=curvature, prior_precision=2.0, n_samples=20000).fit(x, y)
    variance = wrapped(x).aleatoric if task == "regression" else None
    expected = dense.covariance(model, HEAD, x[:3], approximation(curvature, model, x, task, variance, True), 2.0)
    assert_close(wrapped.covariance(x[:3]), expected)
    assert_close(wrapped.sample(x[:3]).var(0), expected.diagonal(dim1=1, dim2=2), rtol=0.05, atol=0)
    assert f"{curvature}, diagonal over outputs" in wrapped.summary()


@pytest.mark.parametrize(("curvature", "prior_precision"), [("kfac", 1e-3), ("kfac", 1e3), ("diagonal", 1.0)])
def test_many_classes_have_the_variances_of_float64(curvature, prior_precision, monkeypatch):
    """Only float32 takes KFAC's variances in a low-rank form. The features and the classes span many magnitudes."""
    monkeypatch.setattr("capsa_like._runtime.budgets.DENSE_HEAD_FACTOR", 8)
    model, x = nn.Linear(255, 40), torch.randn(300, 255) * torch.logspace(-3, 0.5, 255)
    model.bias.data = torch.linspace(0, -15, 40)
    wrapped = LaplaceWrapper(model, curvature=curvature, prior_precision=prior_precision).fit(x, model(x).argmax(1))
    covariance = wrapped.covariance(x[:4])
    assert_close(covariance.double(), wrapped.double().covariance(x[:4].double()), rtol=1e-5, atol=0)


def test_ekfac_is_exact_in_regression_under_an_automatic_prior():
    model, x, y = double_problem("regression")
    assert_same(*(LaplaceWrapper(model, curvature=name).fit(x, y)(x) for name in ("ekfac", "full")))


def test_ekfac_refuses_a_generator_before_its_pass():
    model, x, y = problem()
    batches = ((x, y) for _ in range(9))
    with pytest.raises(CapsaError, match="second pass"):
        LaplaceWrapper(model, curvature="ekfac").fit(batches)
    assert len(list(batches)) == 9


@pytest.mark.parametrize("noise_std", [0.5, None])
@pytest.mark.parametrize("curvature", ["kfac", "ekfac", "full"])
def test_log_evidence_is_the_marginal_likelihood_of_linear_regression(curvature, noise_std):
    x, y, model = torch.randn(30, 3).double(), torch.randn(30, 2).double() + 1, nn.Linear(3, 2).double()
    design, std = F.pad(x, (0, 1), value=1.0), torch.full((2,), 0.5).double()
    for _ in range(10):  # the weights are the mode under the noise, which depends on the weights
        mode = torch.stack(
            [
                (design.T @ design + 3 * s**2 * torch.eye(4)).inverse() @ design.T @ t
                for s, t in zip(std, y.T, strict=True)
            ]
        )
        model.weight.data, model.bias.data = mode[:, :3], mode[:, 3]
        wrapped = LaplaceWrapper(model, curvature=curvature, prior_precision=3, noise_std=noise_std).fit(x, y)
        std = wrapped.noise_std_
    covariances = design @ design.T / 3 + std[:, None, None] ** 2 * torch.eye(30)
    expected = torch.distributions.MultivariateNormal(torch.zeros(30).double(), covariances).log_prob(y.T).sum()
    assert wrapped.log_evidence_ == pytest.approx(expected.item(), abs=1e-6)


def test_log_evidence_of_a_classifier():
    model, x, y = double_problem("classification")
    wrapped = LaplaceWrapper(model, curvature="full").fit(x, y, batch_size=40)
    delta, hessian = wrapped.prior_precision_[0], dense.gauss_newton(model, HEAD, x)
    penalty = delta * sum(p.square().sum() for p in model.head.parameters())
    expected = (
        -F.cross_entropy(model(x), y, reduction="sum") - (penalty + (torch.eye(39) + hessian / delta).logdet()) / 2
    )
    assert wrapped.log_evidence_ == pytest.approx(expected.item())


def test_the_last_layer_is_one_group():
    model, x, y = problem()
    line = LaplaceWrapper(model, curvature="kfac", prior_precision=2).fit(x, y).summary().splitlines()[1]
    assert line.split() == ["head.weight,", "head.bias", "kfac", "39", "0.9", "KiB", "2"]


@pytest.mark.parametrize("curvature", ["kfac", "full"])
def test_linear_regression_has_its_closed_form(curvature):
    x, y, new = torch.randn(30, 3), torch.randn(30), torch.randn(5, 3)
    model = nn.Linear(3, 1, bias=False)
    out = LaplaceWrapper(model, curvature=curvature, prior_precision=3, noise_std=0.5).fit(x, y)(new)
    assert_close(out.epistemic[:, 0], (new @ torch.linalg.inv(x.T @ x / 0.25 + 3 * torch.eye(3)) @ new.T).diag())
    assert_close(out.aleatoric, torch.full((5, 1), 0.25))
    assert_close(out.prediction, model(new))


@pytest.mark.parametrize("curvature", CURVATURES)
def test_samples_have_the_dense_covariance_between_rows(curvature):
    model, x, y = double_problem("classification")
    wrapped = LaplaceWrapper(model, curvature=curvature, prior_precision=2.0, n_samples=20000).fit(x, y)
    hessian = approximation(curvature, model, x, "classification")
    j = dense.jacobian(model, HEAD, x[:3])[1].flatten(0, 1)
    expected = j @ torch.linalg.inv(hessian + 2 * torch.eye(j.shape[1])) @ j.T
    assert_close(wrapped.sample(x[:3]).flatten(1).T.cov(), expected, atol=0.04 * expected.max().item(), rtol=0)


@pytest.mark.parametrize("link", ["mc", "probit"])
@pytest.mark.parametrize("curvature", CURVATURES)
def test_both_links_give_theorem_1_at_small_variance(link, curvature):
    model, x, y = problem()
    wrapped = LaplaceWrapper(model, curvature=curvature, link=link, prior_precision=1e5).fit(x, y)
    hessians = dense.output_hessians(model(x).detach(), "classification")
    assert_close(wrapped(x).epistemic, (hessians * wrapped.covariance(x)).sum((1, 2)) / 2, rtol=0.01, atol=0)


@pytest.mark.parametrize("link", ["mc", "probit"])
@pytest.mark.parametrize("curvature", ["kfac", "full"])
def test_the_variance_that_logits_share_is_not_uncertainty(link, curvature):
    model, x = nn.Linear(2, 3), torch.randn(4000, 2)
    y = torch.multinomial(model(x).softmax(-1), 1)
    weak, weaker = (LaplaceWrapper(model, curvature=curvature, link=link, prior_precision=d) for d in (1e-1, 1e-5))
    assert weaker.fit(x, y).covariance(x[:20]).min() > 1e4
    assert_close(weaker(x[:20]).epistemic, weak.fit(x, y)(x[:20]).epistemic, rtol=0.02, atol=0)
    assert weaker(x).epistemic.mean().item() == pytest.approx(6 / 2 / 4000, rel=0.1)  # free parameters / 2n


@pytest.mark.parametrize("task", ["classification", "binary", "multilabel"])
def test_probit_agrees_with_sampling(task):
    model, x, y = problem(task)
    probit, sampled = (
        LaplaceWrapper(model, prior_precision=0.05, **options).fit(x[:20], y[:20])(3 * x)
        for options in ({"link": "probit"}, {"n_samples": 10000})
    )
    assert_close(probit.epistemic, sampled.epistemic, rtol=0.4 if task == "classification" else 0.05, atol=1e-4)


def test_evidence_is_the_dense_maximum():
    model, x, y = double_problem("classification")
    delta = LaplaceWrapper(model, curvature="full", prior_precision="evidence").fit(x, y).prior_precision_[0].item()
    hessian, norm = dense.gauss_newton(model, HEAD, x), sum(p.square().sum() for p in model.head.parameters())

    def log_evidence(d):
        return len(hessian) * math.log(d) - d * norm - torch.logdet(hessian + d * torch.eye(len(hessian)))

    assert log_evidence(delta) > max(log_evidence(delta * 1.01), log_evidence(delta / 1.01))


@pytest.fixture(scope="module")
def overfitted():
    torch.manual_seed(0)
    y = torch.randint(5, (900,))
    x = 1.5 * torch.randn(5, 10)[y] + torch.randn(900, 10)
    model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 5))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        optimiser.zero_grad()
        F.cross_entropy(model(x[:300]), y[:300]).backward()
        optimiser.step()
    return model, *zip(x.split(300), y.split(300), strict=True)


def test_the_automatic_prior_does_not_wash_out_a_model_that_fits_its_data(overfitted):
    model, train, validation, (x, y) = overfitted
    evidence, automatic, validated = (
        LaplaceWrapper(model, prior_precision=prior).fit(*train, validation=held_out)(x)
        for prior, held_out in (("evidence", None), (None, None), (None, validation))
    )
    losses = [F.cross_entropy(out.logits, y) for out in (evidence, automatic, validated)]
    assert losses[0] > 2 * losses[1] > 2 * losses[2]
    assert validated.epistemic.mean() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("task", "curvature"), [("classification", "kfac"), ("multilabel", "diagonal")])
def test_nor_one_with_many_rare_classes_that_is_fitted_on_a_sample(task, curvature):
    """A rare class has no curvature, and on so few rows the evidence alone would leave it the width of its weights."""
    model, x = nn.Linear(16, 300), torch.randn(64, 16)
    nn.init.normal_(model.weight, std=3)
    nn.init.constant_(model.bias, -40)
    logits = model(x).detach()
    y = logits.argmax(1) if task == "classification" else (logits > 0).float()
    loss = F.cross_entropy if task == "classification" else F.binary_cross_entropy_with_logits
    draws = LaplaceWrapper(model, task=task, curvature=curvature, n_samples=400).fit(x, y).sample(x)
    added = torch.stack([loss(draw, y) for draw in draws]).mean() - loss(logits, y)
    assert (0.02 if task == "classification" else 0) < added < 0.15


@pytest.mark.parametrize("wrapper", [LaplaceWrapper, BootstrapWrapper])
@pytest.mark.parametrize("validated", [True, False])
@pytest.mark.parametrize("in_weights", [True, False])
def test_automatic_choices_ignore_the_units_and_zero_point_of_each_target(wrapper, validated, in_weights):
    model, x, y = double_problem("regression")
    other, scale, shift = in_other_units(model, in_weights)
    first, second = (
        wrapper(m).fit(x[:60], t[:60], validation=(x[60:], t[60:]) if validated else None)(2 * x)
        for m, t in ((model, y), (other, y * scale + shift))
    )
    assert_close(second.epistemic / scale**2, first.epistemic, rtol=1e-3, atol=0)
    assert_close(second.aleatoric / scale**2, first.aleatoric, rtol=1e-3, atol=0)


def test_a_perfect_fit_has_finite_uncertainty():
    model, x = nn.Linear(3, 2), torch.randn(40, 3)
    out = LaplaceWrapper(model).fit(x, model(x).detach())(x)
    assert (out.total > 0).all() and (out.total < 1e-10).all()


def test_a_sample_of_a_long_stream_does_not_depend_on_its_batches(monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.RESERVOIR", 0)
    model, x = nn.Linear(2, 1), torch.randn(4000, 2)
    y = model(x).detach() + torch.linspace(0, 1, 4000)[:, None] * torch.randn(4000, 1)
    small, large = (LaplaceWrapper(model).fit(x, y, batch_size=size) for size in (100, 3000))
    assert_same(small(x), large(x))
    assert small.noise_std_.item() == pytest.approx(3**-0.5, rel=0.1)


def test_a_curvature_too_large_is_refused_with_one_that_fits():
    with pytest.raises(CapsaError, match=r"1000 × 513 .* GiB.* curvature='kfac'") as caught:
        LaplaceWrapper(nn.Linear(512, 1000), curvature="full").fit(torch.randn(4, 512), torch.arange(4))
    assert isinstance(caught.value, MemoryError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curvature": "kron"}, "'diagonal', 'kfac', 'ekfac', 'full'"),
        ({"layers": ["nowhere"]}, "'last'"),
        ({"link": "bridge"}, "'mc', 'probit'"),
        ({"prior_precision": "marglik"}, "'evidence'"),
        ({"prior_precision": 0}, "above 0"),
        ({"n_samples": 1}, "at least 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(CapsaError, match=message):
        LaplaceWrapper(nn.Linear(2, 2), **options)


def test_dead_features_and_a_failing_eigensolver_change_nothing(monkeypatch):
    model, x = nn.Linear(6, 2).double(), torch.randn(4, 6, dtype=torch.float64) * torch.tensor([1, 0, 1, 1, 0, 1])
    solver, calls = torch.linalg.eigh, itertools.count()

    def unreliable(matrix):
        if next(calls) % 2 == 0:
            raise torch.linalg.LinAlgError
        return solver(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", unreliable)
    wrapped = LaplaceWrapper(model, prior_precision=0.1, noise_std=1).fit(x, torch.randn(4, 2))
    hessian = dense.gauss_newton(model, ["weight", "bias"], x, variance=torch.ones(2, dtype=torch.float64))
    assert_close(wrapped.covariance(x + 1), dense.covariance(model, ["weight", "bias"], x + 1, hessian, 0.1))
