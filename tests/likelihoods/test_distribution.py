"""`quantile`, `cdf`, `sample_targets` and their metrics, against scipy, integrals and known noise."""

import copy
import functools
import io
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import capsa_like as cl
from capsa_like.extend import Likelihood

LEVELS = [0.001, 0.05, 0.5, 0.95, 0.999]


def skewed(model, rows):
    """The first output's noise is exponential, and the second's is its mirror image."""
    x = torch.randn(rows, 3)
    return x, model(x).detach() + (torch.empty(rows, 2).exponential_() - 1) * torch.tensor([1.0, -2.0])


@functools.cache
def fitted(kind=cl.wrap, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 2)).eval()
    return kind(model).fit(skewed(model, 200), validation=skewed(model, 1000)), *skewed(model, 3000)


def counts(mean, variance, epistemic=0.0):
    out = cl.decompose(torch.tensor(mean, dtype=torch.float64).log()[None], task="count")
    aleatoric = torch.tensor(variance, dtype=torch.float64)
    return replace(out, total=aleatoric + epistemic, aleatoric=aleatoric, epistemic=out.epistemic + epistemic)


def test_without_validation_the_distribution_is_gaussian():
    model = nn.Linear(3, 2)
    x, y = skewed(model, 200)
    out = cl.LaplaceWrapper(model).fit(x, y)(x).to("cpu", torch.float64)
    normal, y = stats.norm(out.prediction.numpy(), out.total.sqrt().numpy()), y.cpu().double().numpy()
    assert out.quantile(LEVELS).numpy() == pytest.approx(np.stack([normal.ppf(p) for p in LEVELS], -1))
    assert out.cdf(y).numpy() == pytest.approx(normal.cdf(y))
    z, (lower, upper) = (y - normal.mean()) / normal.std(), normal.interval(0.9)
    crps = normal.std() * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    winkler = upper - lower + 20 * ((lower - y) * (y < lower) + (y - upper) * (y > upper))
    metrics = cl.evaluate(out, y)
    assert [metrics["crps"], metrics["interval_score"]] == pytest.approx([crps.mean(), winkler.mean()])


@pytest.mark.parametrize("kind", [cl.wrap, cl.LaplaceWrapper, cl.DropoutWrapper, cl.NoveltyWrapper])
def test_each_output_follows_its_own_skew(kind):
    wrapped, x, y = fitted(kind)
    below = (y[..., None] <= wrapped(x).quantile([0.05, 0.5, 0.95])).float().mean(0)
    assert_close(below, torch.tensor([0.05, 0.5, 0.95]).expand(2, 3), atol=0.035, rtol=0)


def test_quantiles_rise_and_cdf_inverts_them():
    wrapped, x, _ = fitted()
    out, levels = wrapped(x[:5]).to(torch.float64), torch.linspace(-5, 5, 101, dtype=torch.float64).sigmoid() ** 3
    quantiles = out.quantile(levels)
    assert quantiles.shape == (5, 2, 101) and (quantiles.diff() > 0).all()
    assert_close(out.cdf(quantiles), levels.expand(5, 2, 101))
    assert_close(out.quantile(0.3), out.quantile([0.3])[..., 0])


def test_the_metrics_are_those_of_the_fitted_distribution():
    wrapped, x, y = fitted()
    out, y = wrapped(x[:40]).to(torch.float64), y[:40].double()
    metrics, levels = cl.evaluate(out, y), (torch.arange(4000, dtype=torch.float64) + 0.5) / 4000
    errors = y[..., None] - out.quantile(levels)
    density = (out.cdf(y + 1e-7) - out.cdf(y - 1e-7)) / 2e-7
    assert metrics["crps"] == pytest.approx(2 * (errors * (levels - (errors < 0).double())).mean().item(), rel=1e-3)
    assert metrics["nll"] == pytest.approx(-density.log().mean().item(), rel=1e-4)
    assert metrics["coverage_95"] == pytest.approx(((out.cdf(y) - 0.5).abs() <= 0.475).double().mean().item())
    assert metrics["crps"] < cl.evaluate(replace(out, residual_shape=""), y)["crps"]


def test_few_rows_give_a_gaussian_and_a_generator_is_enough():
    model = nn.Linear(3, 2)
    train, (x, y) = skewed(model, 100), skewed(model, 120)
    few = cl.LaplaceWrapper(model).fit(train, validation=(x[:15], y[:15]))(x)
    assert_close(few.quantile(0.5), few.prediction)
    listed, once = (cl.LaplaceWrapper(model).fit(train, validation=data)(x) for data in ((x, y), iter([(x, y)])))
    assert (once.quantile(0.5)[:, 0] < once.prediction[:, 0]).all()
    assert_close(once.quantile(LEVELS), listed.quantile(LEVELS))


def test_the_shape_survives_saving_joining_and_indexing(tmp_path):
    wrapped, x, _ = fitted(cl.LaplaceWrapper)
    x = x[:6]
    out, file = wrapped(x), io.BytesIO()
    expected = out.quantile(LEVELS)
    wrapped.save(tmp_path / "wrapped")
    torch.save(out, file)
    file.seek(0)
    loaded = cl.load(tmp_path / "wrapped", wrapped.model)
    for same in (
        loaded(x),
        copy.deepcopy(wrapped)(x),
        wrapped.predict(x, batch_size=4).to(x.device),
        cl.cat(list(out)),
        torch.load(file, weights_only=True),
        pytree.tree_map(torch.clone, out),
    ):
        assert_close(same.quantile(LEVELS), expected)
    assert_close(loaded.sample_targets(x), wrapped.sample_targets(x))
    assert_close(out[2].quantile(LEVELS), expected[2])
    assert_close(out[out.total[:, 0] > 0].quantile(LEVELS), expected)
    del vars(out)["residual_shape"]  # as in an earlier release's pickle
    assert_close(pickle.loads(pickle.dumps(out)).quantile(0.5), out.prediction)


def test_values_of_different_shapes_refuse_but_can_be_evaluated():
    (wrapped, x, y), (other, _, _) = fitted(cl.LaplaceWrapper), fitted(cl.LaplaceWrapper, seed=1)
    joined = cl.cat([wrapped(x[:5]), other(x[5:10])])
    for out in (joined, wrapped(x[:2])[torch.tensor([[True, False], [True, False]])]):
        with pytest.raises(cl.CapsaError, match="no one distribution"):
            out.quantile(0.5)
    assert list(cl.evaluate(joined, y[:10])) == ["rmse", "nll", "coverage_95"]


def test_a_frame_gets_quantiles_under_its_index():
    wrapped, x, _ = fitted()
    out = wrapped.predict(pd.DataFrame(x[:3].cpu().numpy(), index=list("abc")))
    frame = out.to_frame(levels=[0.05, 0.95])
    assert frame.loc["b", "quantile_0.95_1"] == out.quantile(0.95)[1, 1].item()


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_a_grid_with_as_many_values_as_rows_is_shared_by_all_rows(shape):
    means, grid = torch.tensor([0.0, 1.0, 2.0]), torch.tensor([-1.0, 0.5, 3.0])
    out = cl.decompose(means.view(1, *shape), task="regression", variance=1.0)
    expected = stats.norm.cdf(grid[None] - means[:, None]).reshape(*shape, 3)
    assert out.cdf(grid.view(*[1] * len(shape), 3)).numpy() == pytest.approx(expected, abs=1e-6)


def test_y_lines_up_with_the_rows_and_nan_stays_nan():
    means = torch.tensor([0.0, 1.0, torch.nan])
    for shape in ((3,), (3, 1)):
        out = cl.decompose(means.view(1, *shape), task="regression", variance=1.0)
        for y in (means, means[:, None], pd.Series([0.0, 1.0, 2.0]), [0, 1, 2]):
            assert_close(out.cdf(y), torch.tensor([0.5, 0.5, torch.nan]).view(shape), equal_nan=True)
        assert_close(out.quantile(0.5), out.prediction, equal_nan=True)
    square = cl.decompose(torch.zeros(1, 3, 3), task="regression", variance=1.0)
    for y in (means, torch.zeros(2, 3), "high", None):
        with pytest.raises(cl.CapsaError, match=r"^y "):
            square.cdf(y)
    for levels in (0, 1.0, [0.5, 95], float("nan"), [[0.5]], "0.5"):
        with pytest.raises(cl.CapsaError, match="between 0 and 1"):
            square.quantile(levels)


@pytest.mark.parametrize(("mean", "variance"), [(0.02, 0.02), (3, 3), (3, 20), (400, 400), (50, 9000), (1e5, 1e8)])
def test_counts_of_a_known_rate_agree_with_scipy(mean, variance):
    out = counts([mean, float("nan")], [variance, float("nan")])
    known = stats.poisson(mean) if variance == mean else stats.nbinom(mean**2 / (variance - mean), mean / variance)
    assert out.quantile(LEVELS)[0].tolist() == known.ppf(LEVELS).tolist()
    assert out.quantile(LEVELS)[1].isnan().all() and out.cdf(1)[1].isnan()
    y = np.array([-1, 0, 0.5, *known.ppf(LEVELS), np.inf])
    assert out.cdf(y[None])[0].tolist() == pytest.approx(known.cdf(y), abs=1e-5)
    grid, target = np.arange(known.ppf(1 - 1e-10) + 1), known.ppf(0.8)
    crps = np.square(known.cdf(grid) - (grid >= target)).sum()
    assert cl.evaluate(out[:1], [target])["crps"] == pytest.approx(crps, rel=1e-3)


@pytest.mark.parametrize("k", [np.inf, 2])
@pytest.mark.parametrize(("median", "v"), [(0.05, 1), (10, 0.01), (10, 2.4), (10, 30), (10, 60), (1e4, 1e-5), (1e4, 1)])
def test_counts_of_a_log_normal_rate_agree_with_a_dense_integral(median, v, k):
    mean, levels = median * np.exp(v / 2), np.array([0.05, 0.5, 0.7])
    out = counts([mean], [mean + mean**2 / k], mean**2 * np.expm1(v))
    z, step = np.linspace(-7, 7, 10_001, retstep=True)
    rate, weights = median * np.exp(v**0.5 * z)[:, None], stats.norm.pdf(z) * step
    given_rate = stats.poisson(rate) if k == np.inf else stats.nbinom(k, k / (k + rate))
    y = out.quantile(levels)[0].cpu().numpy()
    below, up_to = weights @ given_rate.cdf(y - 1), weights @ given_rate.cdf(y)
    assert (below < levels + 1e-4).all() and (levels - 1e-4 < up_to).all()
    assert out.cdf(y[None])[0].tolist() == pytest.approx(up_to, abs=1e-4)
    assert cl.evaluate(out, y[2:])["nll"] == pytest.approx(-np.log(up_to[2] - below[2]), abs=1e-3)


@pytest.mark.parametrize(("median", "v"), [(0.5, 1), (10, 2.4), (1e4, 1e-3), (10, 30)])
def test_the_crps_and_the_interval_of_a_log_normal_rate_agree_with_draws(median, v):
    z = stats.norm.ppf((np.arange(200_000) + 0.5) / 200_000)
    draws = np.sort(np.random.default_rng(0).poisson(median * np.exp(v**0.5 * z)))
    mean, target, share = median * np.exp(v / 2), draws[150_000], np.arange(1, len(draws)) / len(draws)
    out = counts([mean], [mean], mean**2 * np.expm1(v))
    crps = np.square(share - (draws[:-1] >= target)) @ np.diff(draws)
    assert cl.evaluate(out, [target])["crps"] == pytest.approx(crps, rel=0.02)
    assert out.quantile([0.05, 0.95])[0].tolist() == pytest.approx(np.quantile(draws, [0.05, 0.95]), rel=0.01)


def test_counts_whose_epistemic_overflows_are_refused():
    with pytest.raises(cl.CapsaError, match="epistemic overflows"):
        counts([1e14], [1e14], 1e54).to(torch.float32).quantile(0.5)


def test_conformal_intervals_of_counts_are_a_multiple_of_the_standard_deviation():
    """Saved thresholds are in this unit, whatever the distribution of `quantile`."""
    model, x = nn.Linear(3, 1), torch.randn(59, 3)
    y = torch.poisson(model(x).detach().exp())
    out = cl.LaplaceWrapper(model, task="count").fit(x[:40], y[:40], validation=(x[40:], y[40:]))(x + 1)[:19]
    multiple = ((y[:19] - out.prediction).abs() / out.total.sqrt()).flatten().sort().values[17]
    upper = cl.ConformalRule(0.9).fit(out, y[:19])(out)[1]
    assert_close(upper, out.prediction + multiple * out.total.sqrt(), rtol=1e-3, atol=0)


def test_other_tasks_refuse():
    class Waits(Likelihood):
        def moments(self, outputs):
            return outputs, outputs.square()

    for task in ("classification", "multilabel", cl.QuantileLoss([0.1, 0.9]), Waits()):
        out = cl.decompose(torch.randn(3, 4, 2), task=task)
        for call in (out.quantile, out.cdf):
            with pytest.raises(cl.CapsaError, match="for regression and counts"):
                call(0.5)


def test_draws_follow_the_quantiles_and_rows_are_independent():
    wrapped, x, _ = fitted()
    draws = wrapped.sample_targets(x[:3], n_draws=4000)
    below = (draws[..., None] <= wrapped(x[:3]).quantile(LEVELS)).float().mean(0)
    assert_close(below, torch.tensor(LEVELS).expand(3, 2, -1), atol=0.03, rtol=0)
    assert draws.equal(wrapped.sample_targets(x[:3], n_draws=4000))
    both = torch.cat([draws, wrapped.sample_targets(x[3:6], n_draws=4000)], 1)
    assert (both.flatten(1).T.corrcoef() - torch.eye(12)).abs().max() < 0.08


class Stepwise(nn.Module):
    """A forecaster whose last layer runs on each step, so that it sees the steps as positions."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 1)

    def forward(self, x):
        return self.head(x)


@pytest.mark.parametrize(("build", "shape"), [(lambda: nn.Linear(3, 12), (3,)), (Stepwise, (12, 2))])
def test_the_sum_of_a_forecast_has_the_right_spread(build, shape):
    model, x = build(), torch.randn(1500, *shape)
    y = model(x).detach()
    y = y + torch.randn_like(y).cumsum(1)
    y[200:700][torch.rand_like(y[:500]) < 0.3] = torch.nan
    wrapped = cl.LaplaceWrapper(model).fit(x[:200], y[:200], validation=(x[200:700], y[200:700]))
    lower, upper = wrapped.sample_targets(x[700:], n_draws=200).sum(2).quantile(torch.tensor([0.05, 0.95]), 0)
    assert 0.85 < ((lower <= y[700:].sum(1)) & (y[700:].sum(1) <= upper)).float().mean() < 0.94


def test_another_length_takes_the_mean_shape():
    model, x = Stepwise(), torch.randn(400, 4, 2)
    y = model(x).detach() + torch.empty(400, 4, 1).exponential_() - 1
    wrapped = cl.LaplaceWrapper(model).fit(x[:100], y[:100], validation=(x[100:], y[100:]))
    out = wrapped(torch.randn(2, 7, 2))
    assert_close(out.cdf(out.prediction), torch.full((2, 7, 1), 1 - np.exp(-1)), atol=0.05, rtol=0)


def test_draws_of_counts_are_counts():
    model, x = nn.Linear(3, 2), torch.randn(400, 3)
    y = torch.poisson(model(x).detach().exp())
    wrapped = cl.LaplaceWrapper(model, task="count").fit(x[:300], y[:300], validation=(x[300:], y[300:]))
    draws = wrapped.sample_targets(x[:3], n_draws=2000)
    assert draws.equal(draws.round()) and draws.min() == 0
    assert_close(draws.mean(0), wrapped(x[:3]).prediction, atol=0.05, rtol=0.1)


def test_targets_whose_index_has_another_order_than_the_results_are_refused():
    model, frame = nn.Linear(2, 1), pd.DataFrame(torch.randn(60, 2).numpy(force=True), index=range(160, 100, -1))
    y = pd.Series(torch.randn(60).numpy(force=True), frame.index)
    out = cl.LaplaceWrapper(model, task="regression").fit(frame + 1, y).predict(frame)
    assert cl.evaluate(out, y) == cl.evaluate(out, y.to_numpy())
    for use in (out.cdf, lambda y: cl.evaluate(out, y), lambda y: cl.ConformalRule().fit(out, y)):
        with pytest.raises(cl.CapsaError, match="different orders"):
            use(y.sort_index())


def test_each_value_of_a_forecast_with_channels_has_its_own_metrics():
    out, y = cl.decompose(torch.zeros(1, 50, 3, 2), task="regression", variance=1.0), torch.randn(50, 3, 2)
    metrics = cl.evaluate(out, y, per_class=True)
    expected = y.flatten(1).square().mean(0).sqrt().tolist()
    assert [metrics[f"rmse_{index}"] for index in range(6)] == pytest.approx(expected, rel=1e-5)


def test_a_mask_over_outputs_gives_each_the_novelty_of_its_row():
    x = torch.randn(60, 3)
    wrapped = cl.wrap(nn.Linear(3, 2), task="regression").fit(x, torch.randn(60, 2))
    out, mask = wrapped(x), torch.rand(60, 2) > 0.5
    assert out[mask].novelty.equal(out.novelty[mask.nonzero()[:, 0]])
    with pytest.raises(TypeError, match="give it tensors"):
        wrapped.sample_targets(x.numpy(force=True))
