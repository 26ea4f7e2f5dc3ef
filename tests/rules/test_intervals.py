"""Conformal intervals: their skew, their bounds, a threshold for each output, and targets that arrive late."""

import math
import pickle
from dataclasses import replace

import pytest
import torch

import capsa_like as cl
from capsa_like import ConformalRule


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def result(prediction, variance=1.0):
    return cl.decompose(prediction[None], task="regression", variance=variance)


def forecasts(rows, shape=(4,)):
    """A result that gives every output one variance, and targets whose noise grows from output to output."""
    prediction = torch.randn(rows, *shape, dtype=torch.float64)
    noise = torch.arange(1, 1 + math.prod(shape)).view(shape)
    return result(prediction), prediction + noise * torch.randn_like(prediction)


def covered(intervals, y):
    return ((intervals[0] <= y) & (y <= intervals[1])).double()


def same(first, second):
    return all(map(torch.equal, first, second))


@pytest.fixture(scope="module")
def skewed():
    """A wrapped line whose two outputs have exponential noise, skewed up and down, and a source of its rows."""
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2).requires_grad_(False)

    def rows(count):
        x = torch.randn(count, 2)
        return x, model(x) + (torch.empty(count, 2).exponential_() - 1) * torch.tensor([1, -1])

    return cl.LaplaceWrapper(model).fit(rows(300), validation=rows(2000)), rows


@pytest.mark.parametrize("by", [None, "output"])
def test_skewed_intervals_are_the_noises_quantiles(skewed, by, tmp_path):
    wrapped, rows = skewed
    (x, y), (new, truth) = rows(2000), rows(4000)
    rule, out = ConformalRule(by=by).fit(wrapped(x), y), wrapped(new)
    lower, upper = intervals = rule(out)
    low, high = -math.log(0.95) - 1, -math.log(0.05) - 1
    assert (lower - out.prediction).mean(0).tolist() == pytest.approx([low, -high], abs=0.2)
    assert (upper - out.prediction).mean(0).tolist() == pytest.approx([high, -low], abs=0.2)
    assert covered(intervals, truth).mean() == pytest.approx(0.9, abs=0.02)
    assert covered(rule(wrapped(x)), y).mean() == pytest.approx(0.9, abs=0.002)
    rule.save(tmp_path / "rule")
    assert same(cl.load(tmp_path / "rule")(out), intervals)


def test_a_rule_keeps_the_shape_that_it_was_fitted_with(skewed):
    wrapped, rows = skewed
    x, y = rows(200)
    out = wrapped(x)
    gaussian, joined = replace(out, residual_shape=""), cl.cat([out[:100], replace(out[100:], residual_shape="")])
    rule = ConformalRule().fit(out, y)
    assert same(rule(gaussian), rule(out))
    for symmetric in (ConformalRule().fit(gaussian, y), ConformalRule().fit(joined, y)):
        assert torch.allclose(sum(symmetric(out)) / 2, out.prediction, atol=1e-5)


def test_a_forecast_is_plotted_with_its_quantiles_history_truth_and_rule(skewed):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    wrapped, rows = skewed
    x, y = rows(50)
    out, history = wrapped(x), ([0, -1], [5.0, 6.0])
    rule = ConformalRule(by="output").fit(out, y)
    for targets in (y, y[3]):
        ax = cl.plot_bands([1, 2], out, targets, row=3, history=history, rule=rule, level=0.8, ax=figure.subplots())
        band = set(ax.collections[0].get_paths()[0].vertices[:, 1])
        assert sorted(band) == pytest.approx(sorted(out.quantile([0.1, 0.9])[3].flatten().tolist()), abs=1e-5)
        assert ax.collections[2].get_offsets()[:, 1].tolist() == y[3].tolist()
        drawn = [line.get_ydata().tolist() for line in ax.lines]
        assert drawn == [out.prediction[3].tolist(), [6, 5], *(end[3].tolist() for end in rule(out))]
    steps, truth = forecasts(5, (3, 2))
    ax = cl.plot_bands([1, 2, 3], steps, truth, row=-1, output=1, ax=figure.subplots())
    assert ax.collections[2].get_offsets()[:, 1].tolist() == truth[-1, :, 1].tolist()
    for message, options in {"pass row": {}, "each of 3 steps": {"row": 0}, "0 to 4": {"row": 5}}.items():
        with pytest.raises(cl.CapsaError, match=message):
            cl.plot_bands([1, 2], steps, **options)


@pytest.mark.parametrize("shape", [(), (4,), (3, 2)])
def test_each_output_gets_the_order_statistic_of_its_errors(shape):
    out, y = forecasts(99, shape)
    rule = ConformalRule(by="output").fit(out, y)
    ninetieth = (y - out.prediction).abs().sort(0).values[89]
    assert torch.allclose(rule.threshold_, ninetieth)
    lower, upper = rule(out)
    assert torch.allclose(upper - out.prediction, ninetieth, rtol=1e-4) and lower.shape == y.shape
    assert rule(out[:0])[0].shape == y[:0].shape
    assert "in each output" in rule.summary()


def test_by_output_is_a_rule_for_each_output_under_weights_groups_and_updates(tmp_path):
    (out, y), (later, truth) = forecasts(300), forecasts(30)
    y[:50, 1], truth[:10, 2] = torch.nan, torch.nan
    groups, weights = torch.arange(300) % 2, 1 + (torch.arange(300) % 3 == 0)
    rule = ConformalRule(by="output", bounds=(-50, None)).fit(out, y, weights=weights, groups=groups)
    rule.update(later, 2 * truth, groups=groups[:30])
    intervals = rule(later, groups=groups[:30])
    for k in range(4):
        alone = ConformalRule().fit(result(out.prediction[:, k]), y[:, k], weights=weights, groups=groups)
        alone.update(result(later.prediction[:, k]), 2 * truth[:, k], groups=groups[:30])
        assert torch.allclose(intervals[1][:, k], alone(result(later.prediction[:, k]), groups=groups[:30])[1])
    rule.save(tmp_path / "rule")
    for copy in (cl.load(tmp_path / "rule"), pickle.loads(pickle.dumps(rule))):
        assert repr(copy) == repr(rule) and same(copy(later, groups=groups[:30]), intervals)


def test_a_model_of_quantiles_gets_a_threshold_for_each_step():
    y = torch.randn(99, 4, dtype=torch.float64) * torch.arange(1, 5)
    quantiles = torch.tensor([-1.0, 0, 1]).expand(1, 99, 4, 3)
    out = cl.decompose(quantiles, task=cl.QuantileLoss([0.05, 0.5, 0.95]), class_dim=-1)
    rule = ConformalRule(by="output").fit(out, y)
    assert torch.allclose(rule.threshold_, y.abs().sort(0).values[89] - 1)
    assert covered(rule(out), y).sum(0).tolist() == [90] * 4
    rule.update(out, y, intervals=rule(out))


def test_bounds_clip_the_intervals_and_a_target_on_one_is_covered_exactly():
    prediction = 2 * torch.randn(999)
    out, y = result(prediction), (prediction.double() + torch.randn(999)).clamp(0.1, 2.3)  # neither is a float32
    rule = ConformalRule(bounds=(0.1, 2.3)).fit(out, y)
    lower, upper = rule(out)
    assert lower.min() == pytest.approx(0.1) and upper.max() == pytest.approx(2.3)
    assert torch.allclose(lower, (prediction - rule.threshold_).clamp(0.1, 2.3), atol=1e-4)
    assert covered((lower, upper), y).sum() == 900
    ConformalRule(bounds=(torch.tensor(0.1), 2.3)).fit(out, y.float())


def test_a_threshold_of_zero_allows_for_rounding():
    y = torch.randint(1, 6, (200,)).float()
    rule = ConformalRule().fit(result(y), y)
    assert rule.threshold_ == 0
    assert covered(rule(result(y.nextafter(y + 1))), y).all()


@pytest.mark.parametrize("batch", [8, 100])
def test_the_intervals_that_were_given_out_keep_their_coverage_when_targets_are_late(batch):
    lag, start, rows = 24, 300, 2400
    y = torch.randn(rows + lag).unfold(0, lag, 1)[:rows].cumsum(1)[:, [0, -1]]  # the errors of a random walk's forecast
    y[start:] *= 2
    out, intervals, known = result(torch.zeros_like(y)), torch.zeros(2, *y.shape), start
    rule = ConformalRule(by="output").fit(out[:start], y[:start])
    for now in range(start, rows, batch):
        arrived = slice(known, known := max(known, now - lag + 1))
        rule.update(out[arrived], y[arrived], intervals=intervals[:, arrived])
        intervals[:, now : now + batch] = torch.stack(rule(out[now : now + batch]))
    settled = start + 300
    assert covered(intervals, y)[settled:].mean(0).tolist() == pytest.approx([0.9, 0.9], abs=0.03)
    assert ((intervals[1] - intervals[0])[start:].mean(0) < 1.5 * 3.29 * y[start:].std(0)).all()


def test_update_counts_the_misses_of_the_intervals_that_it_is_given():
    out, y = forecasts(100, ())
    fresh, with_intervals, missed = (ConformalRule().fit(out, y) for _ in range(3))
    before = fresh.threshold_
    assert (
        with_intervals.update(out, 2 * y, intervals=with_intervals(out)).threshold_
        == fresh.update(out, 2 * y).threshold_
    )
    assert missed.update(out[:1], out.prediction[:1], intervals=([50.0], [51.0])).threshold_ > before


def test_mistakes():
    (out, y), (steps, truth) = forecasts(50), forecasts(50, (3, 2))
    logits, labels = torch.randn(50, 3), torch.arange(50) % 3
    by_step = ConformalRule(by="output").fit(steps, truth)
    sparse = y.index_put((torch.arange(45), torch.tensor(2)), y.new_tensor(torch.nan))
    certain = result(out.prediction, torch.tensor([1.0, 0, 1, 1]).expand(1, 50, 4))
    for bounds in (0, (1, 0), (0, 0), (0,), ("0", None), (math.nan, 1), (torch.zeros(2), None)):
        with pytest.raises(cl.CapsaError, match="bounds must be"):
            ConformalRule(bounds=bounds)
    for message, call in {
        r"lie outside bounds=\(0, inf\)": lambda: ConformalRule(bounds=(0, None)).fit(out, y),
        "lie outside": lambda: ConformalRule(bounds=(0, None)).fit(out, y.abs()).update(out, y),
        "bounds is for real": lambda: ConformalRule(bounds=(0, 1)).fit(logits, labels),
        '"output" is for real': lambda: ConformalRule(by="output").fit(logits, labels),
        "intervals is for real": lambda: ConformalRule().fit(logits, labels).update(logits, labels, intervals=(0, 1)),
        "no one output": lambda: ConformalRule(by="output", joint=True),
        "9 held-out rows of output 2": lambda: ConformalRule(by="output").fit(out, sparse),
        "of output 1 are missed": lambda: ConformalRule(by="output").fit(certain, y),
        r"rows of shape \(3, 2\)": lambda: by_step(forecasts(5, (2, 3))[0]),
        r"rows of \(4, 2\)": lambda: by_step.update(*forecasts(5, (4, 2))),
        "intervals must be": lambda: by_step.update(steps, truth, intervals=by_step(steps[:5])),
    }.items():
        with pytest.raises(cl.CapsaError, match=message):
            call()
