"""The variance that grows with novelty in a regression."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import capsa_like as cl


class WithVariance(nn.Linear):
    def forward(self, x):
        mean = super().forward(x)
        return mean, torch.full_like(mean, 0.01)


def problem(kind):
    """A model with two outputs, its options, and 300 rows with targets."""
    torch.manual_seed(0)
    x, model, options = torch.randn(300, 3), nn.Linear(3, 2), {"task": "regression"}
    if kind == "counts":
        return model, {"task": "count"}, x, torch.poisson(model(x).detach().exp())
    if kind == "heteroscedastic":
        model, options = WithVariance(3, 2), {"task": "heteroscedastic"}
    if kind == "forecast":  # two channels of four steps
        model, options = nn.Sequential(nn.Linear(3, 8), nn.Unflatten(1, (2, 4))), options | {"class_dim": 1}
    mean = (model(x)[0] if kind == "heteroscedastic" else model(x)).detach()
    return model, options, x, mean + 0.1 * torch.randn_like(mean)


def fitted(wrapper, x, y):
    return wrapper.fit(x[:200], y[:200], validation=(x[200:], y[200:]))


def ray():
    return torch.linspace(0.3, 20, 40)[:, None] * torch.tensor([1.0, 0.0, 0.0])


@pytest.mark.parametrize("kind", ["regression", "forecast", "heteroscedastic"])
def test_the_total_follows_the_formula(kind):
    model, options, x, y = problem(kind)
    wrapped = fitted(cl.wrap(model, **options), x, y)
    out, axes = wrapped(ray()), (0, 2) if kind == "forecast" else (0,)
    error = y.var(axes, correction=0, keepdim=True) + (out.prediction - y.mean(axes, keepdim=True)).square()
    before = out.aleatoric + out.components["posterior"]
    start = 3 + max(0, float(wrapped(x[:200]).novelty.quantile(0.99) - torch.tensor(100.0).log()))
    weights = [min(1, max(0, (novelty - start) / 9)) for novelty in out.novelty.tolist()]
    assert weights[0] == 0 and weights[-1] == 1 and any(0 < weight < 1 for weight in weights)
    for row, weight in enumerate(weights):
        assert_close(out.total[row], before[row] * (1 + error[row] / before[row]) ** weight, rtol=1e-4, atol=0)
    assert_close(sum(out.components.values()), out.epistemic)
    assert_close(out.prediction_std.square(), out.epistemic)
    assert (wrapped(torch.randn(500, 3)).components["extrapolation"] == 0).float().mean() > 0.9


def test_intervals_cover_a_target_that_levels_off_beyond_the_data():
    model, options, x, y = problem("regression")
    far = x + torch.tensor([10.0, 0, 0])
    out = fitted(cl.wrap(model, **options), x, y)(far)
    errors = (model(far.clamp(max=3)) - out.prediction).square()
    assert (errors < 1.96**2 * out.total).float().mean() > 0.9
    assert (errors < 1.96**2 * (out.total - out.components["extrapolation"])).float().mean() < 0.6


def test_rows_just_past_the_dense_edge_of_a_skewed_column_are_novel():
    torch.manual_seed(0)
    x = torch.empty(1500, 3).exponential_()
    wrapped = cl.NoveltyWrapper(nn.Linear(3, 1), task="regression").fit(x[:1000], validation=x[1000:1400])
    below = torch.cat([torch.full((100, 1), -0.3), x[1400:, 1:]], 1)
    assert wrapped(below).novelty.median() > 6 and wrapped(x[1400:]).novelty.median() < 1.2


def test_it_saves_exports_and_keeps_nan_in_its_row(tmp_path):
    model, options, x, y = problem("regression")
    wrapped, rows = fitted(cl.wrap(model, **options), x, y), ray()
    rows[3] = torch.nan
    out = wrapped(rows)
    assert out.components["extrapolation"].isnan().any(1).nonzero().tolist() == [[3]]
    wrapped.save(tmp_path / "wrapper")
    for other in (cl.load(tmp_path / "wrapper", model), wrapped.export(x[:4]).module()):
        assert_close(other(rows).components, out.components, equal_nan=True, rtol=1e-4, atol=1e-6)
    assert len(wrapped(x[:0])) == 0 and "Extrapolation" in wrapped.summary()


def test_the_interval_of_a_count_never_collapses_far_from_the_data():
    model, options, x, y = problem("counts")
    with torch.no_grad():
        model.bias += 4
        model.weight[:, 0] = 0
    out = fitted(cl.wrap(model, **options), x, torch.poisson(model(x).detach().exp()))(20 * ray())
    assert "extrapolation" not in out.components and (out.epistemic > 10 * out.prediction.square()).any()
    assert (out.quantile(0.95) > model(20 * ray()).exp()).all()


def test_predictions_do_not_stand_for_targets_where_held_out_rows_have_some():
    model, options, x, y = problem("regression")
    out = cl.wrap(model, **options).fit(x[:200], validation=(x[200:], y[200:]))(ray()[-1:])
    assert_close(out.components["extrapolation"][0], (out.prediction - y[200:]).square().mean(0))


def test_it_needs_calibration_novelty_and_a_predicted_mean():
    model, options, x, y = problem("regression")
    outputs = [
        fitted(cl.NoveltyWrapper(cl.LaplaceWrapper(model, **options)), x, y)(x),
        fitted(cl.wrap(model), x, y.argmax(1))(x),
        fitted(cl.wrap(model, loss=cl.QuantileLoss([0.1, 0.9])), x, y.mean(1))(x),
    ]
    assert all(list(out.components) == ["posterior"] for out in outputs)


def test_rows_like_the_training_rows_get_none_where_the_held_out_rows_span_too_little():
    model, options, x, y = problem("regression")
    narrow = 0.3 * torch.randn(100, 3)
    wrapped = cl.wrap(model, **options).fit(
        x, y, validation=(narrow, model(narrow).detach() + 0.1 * torch.randn(100, 2))
    )
    out = wrapped(torch.randn(500, 3))
    assert (out.novelty > 3).float().mean() > 0.3
    assert (out.components["extrapolation"] > 0).float().mean() < 0.1
