"""With default options, wrapping leaves a model's predictions as good as they were, with a spread of the right size."""

import functools

import pytest
import torch
import torch.nn.functional as F
from problems import assert_same, problem
from torch import nn
from torch.testing import assert_close

from capsa_like import BootstrapWrapper, CapsaError, DropoutWrapper, EnsembleWrapper, LaplaceWrapper
from capsa_like._sampling.checkpoints import saved_recipe

pytestmark = pytest.mark.slow

POST_HOC = {
    "laplace": LaplaceWrapper,
    "head": functools.partial(BootstrapWrapper, n_members=16),
    "influence": functools.partial(BootstrapWrapper, method="influence"),
}
post_hoc = pytest.mark.parametrize("kind", POST_HOC)


def trained(model, x, y, loss, steps=200, lr=0.02):
    optimiser = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model.eval()


def mlp(inputs, width, outputs=1):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def coverage(out, y):
    return ((out.prediction - y).square() <= 1.96**2 * out.total).float()


@post_hoc
def test_a_head_that_separates_its_few_rows_keeps_its_loss(kind):
    y = torch.arange(1060) % 6
    x = F.normalize(0.35 * torch.randn(6, 120)[y] + torch.randn(1060, 120))
    model = trained(nn.Linear(120, 6), x[:60], y[:60], F.cross_entropy, lr=0.1)
    out = POST_HOC[kind](model).fit(x[:60], y[:60])(x[60:])
    assert F.cross_entropy(out.logits, y[60:]) < 1.1 * F.cross_entropy(model(x[60:]), y[60:])
    assert (out.epistemic > 0).all()


@post_hoc
def test_averaging_keeps_a_margin_on_the_guard_where_it_binds(kind):
    y = torch.arange(120) % 4
    x = F.normalize(0.5 * torch.randn(4, 60)[y] + torch.randn(120, 60))
    model = trained(nn.Linear(60, 4), x, y, F.cross_entropy, lr=0.1)
    log_p = model(x).detach().log_softmax(1)
    added = (log_p.exp() * (log_p - POST_HOC[kind](model).fit(x, y)(x).logits)).sum()
    assert 0 < added < 0.7 * (0.1 - 0.01 * (log_p.exp() * log_p).sum())


@pytest.mark.parametrize("kind", ["head", "influence"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_bootstrap_members_are_centred_on_a_model_that_was_trained_for_another_loss(kind, task):
    model, x, y = problem(task)
    model.head.bias.data[0] += 2
    draws = POST_HOC[kind](model).fit(x, y).sample(x)
    assert_close(draws.mean(0), model(x), atol=1e-4, rtol=0)
    assert draws.std(0).min() > 1e-3


@post_hoc
@pytest.mark.parametrize(("scale", "shift"), [(3e6, 1.6e9), (1e-5, 0), (1, 3000)])
def test_the_units_of_a_feature_leave_the_least_squares_variance(kind, scale, shift):
    z = F.pad(torch.randn(900, 3, dtype=torch.float64), (0, 1), value=1)
    y = z.sum(1, keepdim=True) + 0.4 * torch.randn(900, 1)
    inverse = (z[:400].T @ z[:400]).inverse()
    weights, x, model = (inverse @ z[:400].T @ y[:400])[:, 0], z[:, :3].clone(), nn.Linear(3, 1)
    x[:, 0] = scale * x[:, 0] + shift
    weights[0] /= scale
    model.weight.data, model.bias.data = weights[None, :3].float(), (weights[3:] - weights[0] * shift).float()
    wrapped = POST_HOC[kind](model).fit(x[:400].float(), y[:400])
    exact = 0.16 * (z[400:] @ inverse * z[400:]).sum(1)
    assert 0.65 < (wrapped(x[400:].float()).epistemic[:, 0] / exact).mean() < 1.4
    assert 0.65 < (wrapped.sample(x[400:].float()).var(0)[:, 0] / exact).mean() < 1.4


@pytest.mark.parametrize(("features", "classes", "chosen"), [(9, 5, "full"), (300, 4, "ekfac"), (8, 300, "kfac")])
def test_the_default_curvature_goes_by_size_and_takes_one_pass(features, classes, chosen):
    model, x, y = nn.Linear(features, classes), torch.randn(80, features), torch.randint(classes, (80,))
    wrapped = LaplaceWrapper(model, prior_precision=3).fit(iter([(x, y)]))
    assert chosen in wrapped.summary().split()
    assert_same(wrapped(x[:5]), LaplaceWrapper(model, prior_precision=3, curvature=chosen).fit(x, y)(x[:5]))


def test_ekfac_from_a_sample_of_the_rows_is_close_to_that_of_all(monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.RESERVOIR", 2**18)
    model, x = nn.Linear(260, 4), torch.randn(4000, 260)
    y = torch.multinomial(model(x).softmax(-1), 1)[:, 0]
    sampled, whole = (LaplaceWrapper(model, prior_precision=1, curvature=c).fit(x, y) for c in (None, "ekfac"))
    assert_close(sampled(x[:50]).epistemic, whole(x[:50]).epistemic, rtol=0.05, atol=0)


@functools.cache
def overfitted():
    torch.manual_seed(3)
    x = torch.randn(1070, 5)
    y = x[:, :1].tanh() - x[:, 1:2] + 0.4 * torch.randn(1070, 1)
    return trained(mlp(5, 150), x[:70], y[:70], F.mse_loss, 600), x, y


@pytest.mark.parametrize("wrap", [*POST_HOC.values(), functools.partial(DropoutWrapper, p=0.001)])
def test_intervals_of_a_model_that_memorised_its_rows_cover_new_ones(wrap):
    model, x, y = overfitted()
    assert F.mse_loss(model(x[:70]), y[:70]) < 0.01
    assert 0.85 < coverage(wrap(model).fit(x[:70], y[:70])(x[70:]), y[70:]).mean() < 0.995


def test_a_memorised_variance_is_scaled_up():
    class WithVariance(nn.Sequential):
        def forward(self, x):
            return (mean := super().forward(x)), torch.full_like(mean, 1e-4)

    model, x, y = overfitted()
    out = LaplaceWrapper(WithVariance(model), task="heteroscedastic").fit(x[:70], y[:70])(x[70:])
    assert 0.85 < coverage(out, y[70:]).mean() < 0.995


def test_the_residuals_of_a_large_model_stand_where_it_has_not_seen_the_rows():
    model, x = mlp(5, 150), torch.randn(300, 5)
    y = model(x).detach() + 0.02 * torch.randn(300, 1)
    assert_close(LaplaceWrapper(model).fit(x, y).noise_std_.item(), 0.02, rtol=0.2, atol=0)


def test_memorised_images_are_refused_until_the_noise_is_known():
    x, y = torch.randn(80, 1, 24, 24), torch.randn(80, 1)
    model = trained(nn.Sequential(nn.Flatten(), mlp(576, 8)), x[:50], y[:50], F.mse_loss, lr=0.003)
    with pytest.raises(CapsaError, match=r"memorised.*validation"):
        LaplaceWrapper(model, curvature="full").fit(x[:50], y[:50])
    assert LaplaceWrapper(model).fit(x[:50], y[:50], validation=(x[50:], y[50:])).noise_std_ > 0.1
    assert LaplaceWrapper(model, noise_std=1).fit(x[:50], y[:50]).noise_std_ == 1


@pytest.mark.parametrize("wrap", [LaplaceWrapper, functools.partial(DropoutWrapper, p=0.001, n_samples=8)])
@pytest.mark.parametrize("growth", [0, 0.2])
def test_each_step_of_a_forecast_has_its_own_noise(wrap, growth):
    model, x = nn.Sequential(nn.Linear(2, 5), nn.Unflatten(1, (5, 1))), torch.randn(1500, 2)
    std = 0.1 + growth * torch.arange(5.0)[:, None]
    wrapped = wrap(model).fit(x, model(x).detach() + std * torch.randn(1500, 5, 1))
    restored = wrap(model)
    restored.load_state_dict(wrapped.state_dict())
    aleatoric = restored(x[:1]).aleatoric[0]
    assert_close(aleatoric.sqrt(), std, rtol=0.08, atol=0)
    assert growth or aleatoric.std() < 1e-8


@pytest.fixture
def _short_trials(monkeypatch):
    monkeypatch.setattr("capsa_like._sampling.training._MAX_STEPS", 500)
    monkeypatch.setattr("capsa_like._sampling.training._MAX_EPOCHS", 20)


def test_automatic_members_fit_as_well_as_the_model(tmp_path):
    x = torch.randn(1400, 2)
    y = x[:, :1].abs() + x[:, 1:] + 0.05 * torch.randn(1400, 1)
    model = trained(mlp(2, 24), x[:400], y[:400], F.mse_loss)
    out = EnsembleWrapper(model, n_members=2, checkpoint_dir=tmp_path).fit(x[:400], y[:400])(x[400:])
    assert F.mse_loss(out.prediction, y[400:]) < 1.3 * F.mse_loss(model(x[400:]), y[400:])
    (tmp_path / "member_1.safetensors").unlink()
    assert_same(EnsembleWrapper(model, n_members=2, checkpoint_dir=tmp_path).fit(x[:400], y[:400])(x[400:]), out)


@pytest.mark.usefixtures("_short_trials")
def test_automatic_members_of_an_untrained_model_learn_the_task():
    x = torch.randn(1200, 3)
    y = 4 * x[:, :1] + 0.5 * torch.randn(1200, 1)
    out = EnsembleWrapper(mlp(3, 12), n_members=2).fit(x[:200], y[:200])(x[200:])
    assert F.mse_loss(out.prediction, y[200:]) < 1.5 * 0.25


@pytest.mark.usefixtures("_short_trials")
def test_members_that_undo_a_robust_loss_are_refused_and_not_kept(tmp_path):
    x = torch.randn(500, 2)
    y = x[:, :1] + 0.1 * torch.randn(500, 1) + 60 * (torch.arange(500)[:, None] < 10)
    with pytest.raises(CapsaError, match=r"median.*train_fn"):
        EnsembleWrapper(trained(nn.Linear(2, 1), x, y, F.l1_loss), n_members=2, checkpoint_dir=tmp_path).fit(x, y)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("_short_trials")
def test_members_that_undo_class_weights_are_refused():
    x = torch.randn(2000, 2)
    y = (2 * x[:, :1] - 5).sigmoid().bernoulli()
    model = trained(nn.Linear(2, 1), x, y, nn.BCEWithLogitsLoss(pos_weight=1 / y.mean() - 1))
    with pytest.raises(CapsaError, match="clearly worse.*train_fn"):
        EnsembleWrapper(model, n_members=2).fit(x, y)


def test_a_linear_model_with_many_features_gets_its_leave_one_out_error():
    x, model = torch.randn(100, 40), nn.Linear(40, 1, bias=False)
    y = x[:, :1] + torch.randn(100, 1)
    model.weight.data = (x.pinverse() @ y).T
    left_out = (y - model(x))[:, 0] / (1 - (x @ x.pinverse()).diagonal())
    assert F.mse_loss(model(x), y) * 1.3 < LaplaceWrapper(model).fit(x, y).noise_std_ ** 2 < left_out.square().mean()


def test_the_trainer_reads_the_weight_decay_off_the_model(tmp_path):
    x, model = torch.randn(200, 4), nn.Linear(4, 2)
    y = (x[:, 0] > 0).long()
    trained(
        model, x, y, lambda z, y: F.cross_entropy(z, y) + 0.01 * sum(p.square().sum() for p in model.parameters()), 600
    )
    out = EnsembleWrapper(model, n_members=2, checkpoint_dir=tmp_path).fit(x, y)(x)
    assert saved_recipe(tmp_path)["decay"] == pytest.approx(0.02, rel=0.05)
    assert_close(out.prediction, model(x).softmax(1), atol=0.05, rtol=0)
