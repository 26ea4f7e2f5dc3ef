"""Counts, quantiles and a user's own likelihood, against closed forms and other libraries."""

import functools
import pickle
from statistics import NormalDist

import pytest
import scipy.special
import scipy.stats
import sklearn.metrics
import torch
from problems import WRAPPERS, Then, assert_same, innermost, problem, quietly
from torch import nn
from torch.testing import assert_close

import capsa_like as cl
from capsa_like.extend import Likelihood

LEVELS = [0.05, 0.5, 0.95]
NORMAL = [NormalDist().inv_cdf(level) for level in LEVELS]


class Gamma(Likelihood):
    """The outputs are log means."""

    def __init__(self, shape):
        self.shape = shape

    def loss(self, outputs, targets):
        return self.shape * (outputs + targets * (-outputs).exp())

    def moments(self, outputs):
        return outputs.exp(), (2 * outputs).exp() / self.shape

    def link(self, mean):
        return mean.log()

    def check(self, targets):
        if (targets <= 0).any():
            raise ValueError("They must be positive.")


def problem_with_loss(name):
    net, x, y = problem("regression")
    if name == "quantile":
        spread = torch.tensor(NORMAL)
        net.head = nn.Linear(12, 3).requires_grad_()
        net.head.weight.data, net.head.bias.data = problem("regression")[0].head.weight.data[[0, 0, 0]], spread
        return net, x, y[:, 0], cl.QuantileLoss(LEVELS)
    net.head.weight.data /= 3
    rate = net(x).detach().exp()
    if name == "count":
        return net, x, torch.poisson(rate), nn.PoissonNLLLoss()
    return net, x, rate * torch.distributions.Gamma(3.0, 3.0).sample(rate.shape), Gamma(3.0)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("laplace", "quantile"),
        ("probit", "gamma"),
        ("network", "count"),
        ("bootstrap", "quantile"),
        ("dropout", "gamma"),
        ("trained", "count"),
        ("listed", "quantile"),
        ("retrained", "gamma"),
        ("influence", "count"),
        ("influence in all", "quantile"),
        ("nested", "gamma"),
    ],
)
def test_every_wrapper_and_tool_takes_the_likelihood(kind, name, tmp_path):
    model, x, y, loss = problem_with_loss(name)
    wrapped = quietly(WRAPPERS[kind](model, loss=loss).fit, x, y, validation=(x[:60], y[:60]))
    out, draws = wrapped(x), wrapped.sample(x)
    assert out.task == name and out.total.shape == model(x).shape and (out.aleatoric > 0).all()
    assert_close(out.logits if name == "quantile" else out.logits.exp(), out.prediction)
    assert_close(wrapped.as_model()(x), out.logits)
    if "posterior" not in out.components:
        assert_same(cl.decompose(draws, sources=list(out.components), task=loss), out)
    wrapped.save(tmp_path / "file")
    assert_same(cl.load(tmp_path / "file", innermost(wrapped))(x), out, tolerance=0)
    report = cl.compare({"wrapped": wrapped}, (x, y))
    assert cl.evaluate(pickle.loads(pickle.dumps(out)), y).items() <= report["wrapped"].items()
    assert len(set(cl.acquire(wrapped, x, 3, "batchbald").tolist())) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["count", "quantile"])
def test_it_keeps_the_contract_and_exports(name):
    model, x, y, loss = problem_with_loss(name)
    cl.testing.check_wrapper(functools.partial(cl.LaplaceWrapper, loss=loss), (model, x, y.float()))
    wrapped = cl.LaplaceWrapper(model, loss=loss, ignore_index=-7).fit(x, y)
    out = wrapped.export(x[:4]).module()(x)
    assert_same(out, wrapped(x), 1e-3)
    assert out.ignore_index == -7 and cl.evaluate(out, y) == pytest.approx(cl.evaluate(wrapped(x), y), rel=1e-3)


@pytest.mark.parametrize("name", ["count", "gamma"])
@pytest.mark.parametrize("layers", ["last", "all"])
def test_a_gaussian_log_mean_gives_log_normal_moments(name, layers):
    model, x, y, loss = problem_with_loss(name)
    wrapped = cl.LaplaceWrapper(model, layers=layers, loss=loss).fit(x, y)
    out = wrapped(x)
    mean = torch.distributions.LogNormal(model(x).detach(), wrapped.covariance(x).diagonal(dim1=1, dim2=2).sqrt())
    noise = mean.mean if name == "count" else (mean.variance + mean.mean.square()) / 3
    assert_close((out.prediction, out.epistemic, out.aleatoric), (mean.mean, mean.variance, noise), rtol=1e-3, atol=0)


def test_the_nll_of_counts_averages_poissons_over_the_posterior():
    model, x, y, _ = problem_with_loss("count")
    wrapped = cl.LaplaceWrapper(model, task="count").fit(x, y)
    z, weights = scipy.special.roots_hermitenorm(40)
    std = wrapped.covariance(x).diagonal(dim1=1, dim2=2).sqrt()
    rates = (model(x).detach()[..., None] + std[..., None] * torch.tensor(z)).exp()
    chances = scipy.stats.poisson.pmf(y[..., None].cpu(), rates.cpu()) @ weights / weights.sum()
    assert cl.evaluate(wrapped(x), y)["nll"] == pytest.approx(-torch.tensor(chances).log().mean().item(), 1e-5)
    bare = cl.compare({"wrapped": wrapped}, (x, y))["bare model"]
    assert bare["nll"] == pytest.approx(-torch.distributions.Poisson(model(x).exp()).log_prob(y).mean().item(), 1e-4)


def test_rates_are_told_from_log_rates():
    model, x, y, _ = problem_with_loss("count")
    rates = Then(model, torch.exp)
    wrapped = cl.LaplaceWrapper(rates, loss=nn.PoissonNLLLoss(log_input=False)).fit(x, y)
    assert_same(wrapped(x), cl.LaplaceWrapper(model, task="count").fit(x, y)(x), 1e-3)
    assert_close(wrapped.as_model()(x), wrapped(x).prediction)
    with pytest.raises(cl.CapsaError, match="log_input=False"):
        cl.LaplaceWrapper(rates, task="count").fit(x, y)
    with pytest.raises(cl.CapsaError, match="taken for rates"):
        cl.LaplaceWrapper(model, loss=nn.PoissonNLLLoss(log_input=False)).fit(x, y)


def test_targets_and_links_that_cannot_be_right_are_refused():
    model, x, y, loss = problem_with_loss("gamma")
    for criterion, message in ((loss, "must be positive"), (nn.PoissonNLLLoss(), "cannot be negative")):
        with pytest.raises(cl.CapsaError, match=message):
            cl.LaplaceWrapper(model, loss=criterion).fit(x, y - 1)

    class Inverted(Gamma):
        def __init__(self, shape):
            self.shape = 1 / shape

    with pytest.raises(cl.CapsaError, match="keep each argument unchanged"):
        cl.LaplaceWrapper(model, loss=Inverted(3.0))

    class Unlinked(Likelihood):
        loss, moments, shape = Gamma.loss, Gamma.moments, 3.0

    with pytest.raises(cl.CapsaError, match="Unlinked.link"):
        cl.LaplaceWrapper(model, loss=Unlinked()).fit(x, y)


def test_the_quantile_loss_is_scikit_learns():
    outputs, y = torch.randn(50, 3).double(), torch.randn(50).double()
    losses = [sklearn.metrics.mean_pinball_loss(y.cpu(), outputs[:, k].cpu(), alpha=p) for k, p in enumerate(LEVELS)]
    assert cl.QuantileLoss(LEVELS)(outputs, y).item() == pytest.approx(sum(losses) / 3)
    assert cl.QuantileLoss([0.05])(outputs[:, 0], y[:, None]).item() == pytest.approx(losses[0])
    metrics = cl.evaluate(cl.decompose(outputs.expand(2, -1, -1), task=cl.QuantileLoss(LEVELS)), y)
    assert metrics["pinball"] == pytest.approx(sum(losses) / 3)
    assert metrics["below_0.95"] == pytest.approx((y <= outputs[:, 2]).double().mean().item())


def groups_of_quantiles(levels, stds, rows=3000):
    """Each group has its own noise, and the model gives that group's sample quantiles."""
    x, y = torch.eye(len(stds)).repeat(rows, 1), torch.randn(rows, len(stds)) * torch.tensor(stds) + 5
    model = nn.Linear(len(stds), len(levels), bias=False)
    model.weight.data = y.quantile(torch.tensor(levels), 0)
    return model, x, y.flatten()


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        functools.partial(cl.BootstrapWrapper, n_members=300),
        functools.partial(cl.BootstrapWrapper, n_members=300, prior_precision=0),
        functools.partial(cl.BootstrapWrapper, n_members=300, method="influence"),
        cl.LaplaceWrapper,
        functools.partial(cl.LaplaceWrapper, layers="all"),
    ],
)
@pytest.mark.parametrize(("levels", "stds"), [(LEVELS, [2.0]), (LEVELS, [0.5, 3.0]), ([0.9], [2.0])])
def test_a_quantile_has_its_textbook_variance(wrap, levels, stds):
    """p (1 − p) / (n f²)"""
    model, x, y = groups_of_quantiles(levels, stds)
    out = wrap(model, loss=cl.QuantileLoss(levels)).fit(x, y, batch_size=2000)(x[: len(stds)])
    p, std = torch.tensor(levels), torch.tensor(stds)[:, None]
    density = torch.tensor([NormalDist().pdf(NormalDist().inv_cdf(level)) for level in levels]) / std
    assert (out.epistemic / (p * (1 - p) / (3000 * density.square()))).log().abs().max() < 0.405
    assert_close(out.prediction, model.weight.T.detach(), atol=0.03, rtol=0)
    if len(levels) > 1:
        assert_close(out.aleatoric, std.square().expand(-1, 3), rtol=0.1, atol=0)


@pytest.mark.parametrize("loss", [nn.L1Loss(), lambda z, y: (z - y).abs()])
@pytest.mark.parametrize("wrap", [cl.LaplaceWrapper, functools.partial(cl.BootstrapWrapper, n_members=300)])
def test_the_absolute_error_has_the_variance_of_a_median(wrap, loss):
    model, x, y = groups_of_quantiles([0.5], [2.0])
    out = wrap(model, task="regression", loss=loss).fit(x, y, batch_size=2000)(x[:1])
    assert 0.7 < out.epistemic.item() / (torch.pi / 2 * 4 / 3000) < 1.4


def test_quantiles_on_any_axis_and_repeated_targets():
    model, x, y, loss = problem_with_loss("quantile")
    expected = cl.LaplaceWrapper(model, loss=loss).fit(x[:96], y[:96])(x[:96])
    assert_same(cl.LaplaceWrapper(model, loss=loss).fit(x[:96], y[:96, None].expand(-1, 3))(x[:96]), expected)
    steps = nn.Sequential(nn.Flatten(0, 1), Then(model, lambda z: z.unflatten(0, (-1, 3)).mT))
    wrapped = cl.LaplaceWrapper(steps, loss=loss, class_dim=1, curvature="full")
    out = wrapped.fit(x[:96].view(32, 3, 4), y[:96].view(32, 3))(x[:96].view(32, 3, 4))
    assert_close(out.epistemic.mT.flatten(0, 1), expected.epistemic, rtol=1e-3, atol=0)
    assert cl.evaluate(out, y[:96].view(32, 3)) == pytest.approx(cl.evaluate(expected, y[:96]), rel=1e-4)


def test_mistakes_with_quantiles_are_refused():
    model, x, y = groups_of_quantiles(LEVELS, [1.0], 500)
    for levels, message in (([0.1, 0.9], "has 2 levels"), (LEVELS[::-1], "order of the outputs")):
        with pytest.raises(cl.CapsaError, match=message):
            cl.LaplaceWrapper(model, loss=cl.QuantileLoss(levels)).fit(x, y)
    for levels in ([5, 50, 95], [], [0.5, 0.5]):
        with pytest.raises(cl.CapsaError, match="level"):
            cl.QuantileLoss(levels)
    with pytest.raises(cl.CapsaError, match="QuantileLoss"):
        cl.LaplaceWrapper(model).fit(x, y)
    out = cl.LaplaceWrapper(model, loss=cl.QuantileLoss(LEVELS)).fit(x, y)(x)
    with pytest.raises(cl.CapsaError, match="target's mean"):
        cl.AbstentionRule(0.2, tolerance=1).fit(out, y)
