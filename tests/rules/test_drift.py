import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerators import TF32
from populations import SIZE, population
from scipy import signal, stats
from torch import nn

import capsa_like as cl
from capsa_like import CapsaError, DriftMonitor, NotFittedError, decompose
from capsa_like._rules import exchangeability

matplotlib.use("agg")


def test_the_wealth_has_a_mean_of_one_over_every_stream():
    gaps, mean = exchangeability.quantile_bins(np.arange(150.0)[:, None])[1], 0.0
    for first, second in itertools.product(range(exchangeability.N_BINS), repeat=2):
        chance = gaps[0, first] / 151 * (gaps[0, second] + (first == second)) / 152
        start, bins = exchangeability.new_martingale(gaps), np.array([[first], [second]])
        mean += chance * np.exp(exchangeability.advance_martingale(start, bins, 0)[1][-1, 0])
    assert mean == pytest.approx(1, abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "ties"), [(20, True), (300, False)])
def test_unchanged_streams_keep_the_guarantee(rows, ties):
    out, alarms = population("classification", ties=ties)[0], 0
    for seed in range(80):
        monitor = DriftMonitor(0.2, seed=seed).fit(out[torch.randint(SIZE, (rows,))])
        alarms += monitor.update(out[torch.randint(SIZE, (1500,))])
    assert alarms <= stats.binom.ppf(0.99, 80, 0.2)


CHANGES = {
    "surer": lambda logits: 30 * logits,
    "less sure": lambda logits: logits / 10,
    "one class": lambda logits: logits.sort(-1).values.roll(3, -1),
    "NaN": lambda logits: logits * torch.nan,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_found_and_placed(change):
    monitor = DriftMonitor().fit(3 * torch.randn(500, 5))
    assert not monitor.update(3 * torch.randn(2000, 5)) and monitor.changed_at_ is None and monitor.evidence_ < 100
    assert monitor.update(CHANGES[change](3 * torch.randn(200, 5))) and monitor.evidence_ >= 100
    assert 2000 <= monitor.alarmed_at_ < 2050 and abs(monitor.changed_at_ - 2000) < 15
    assert monitor.update(3 * torch.randn(10, 5)) and monitor.rows_ == 2210 and "Alarm at row" in monitor.summary()
    assert cl.plot_drift(monitor).lines[0].get_xdata()[-1] == monitor.alarmed_at_
    assert not monitor.reset().update(3 * torch.randn(500, 5)) and monitor.rows_ == 500


@pytest.mark.parametrize(("task", "shape"), [("regression", (2,)), ("classification", (4,)), ("binary", (1,))])
def test_batches_and_restarts_change_nothing(task, shape, tmp_path):
    out = population(task, shape)[0]
    surest = out.total.flatten(1).mean(1).argsort()[: SIZE // 5]
    stream = out[torch.cat([torch.arange(300, 1500), surest[torch.randperm(len(surest))[:100]]])]
    whole, pieces = DriftMonitor().fit(out[:300]), DriftMonitor().fit(out[:300])
    assert whole.update(stream)
    for start, stop in itertools.pairwise([0, 0, 1, 2, 700, 1199, *range(1200, 1301)]):
        pieces.update(stream[start:stop])
        if stop in (2, 1203):
            pieces.save(tmp_path / "monitor")
            pieces = pickle.loads(pickle.dumps(cl.load(tmp_path / "monitor")))
    assert pieces.summary() == whole.summary() and pieces.evidence_ == pytest.approx(whole.evidence_)
    np.testing.assert_allclose(*(cl.plot_drift(monitor).lines[0].get_xydata() for monitor in (pieces, whole)))
    matplotlib.pyplot.close("all")


def test_rounding_between_tied_scores_is_no_change():
    logits = torch.tensor([[2.0, 0], [0, 1]])[torch.randint(2, (3000,))]
    assert not DriftMonitor().fit(logits[:500]).update(logits[500:] * (1 + 3e-7))


def test_the_state_is_bounded_and_threads_lose_no_row():
    monitor = DriftMonitor().fit(torch.randn(100, 3))
    size, batches = len(pickle.dumps(monitor)), torch.randn(200, 100, 3)
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(monitor.update, batches))
    assert monitor.rows_ == 20000
    assert len(pickle.dumps(monitor)) < size + 12000


def test_a_custom_score():
    monitor = DriftMonitor(score=lambda logits: logits.sum(1)).fit(torch.randn(200, 3))
    assert monitor.update(torch.randn(50, 3) + 5)


def test_mistakes():
    with pytest.raises(NotFittedError):
        DriftMonitor().update(torch.randn(5, 3))
    with pytest.raises(CapsaError, match="at least 20 held-out rows, but there are 19"):
        DriftMonitor().fit(torch.randn(19, 3))
    with pytest.raises(CapsaError, match="fitted for.*3 outputs"):
        DriftMonitor().fit(decompose(torch.randn(2, 50, 3))).update(decompose(torch.randn(2, 50, 4)))


def test_masked_padding_is_not_watched():
    logits, mask = torch.randn(1, 400, 6, 3), torch.arange(6).expand(400, 6) < 4
    monitor = DriftMonitor().fit(decompose(logits[:, :200]), mask=mask[:200])
    assert not monitor.update(decompose(logits[:, 200:] * mask[200:, :, None]), mask=mask[200:])


def test_a_popular_input_under_tf32_is_no_change():
    model, popular = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)), torch.randn(4, 8)
    wrapped = cl.NoveltyWrapper(model, task="regression").fit(torch.randn(300, 8))

    def traffic(rows, row):
        return torch.where(torch.rand(rows, 1) < 0.3, row, torch.randn(rows, 8))

    for row in popular:
        monitor = DriftMonitor().fit(wrapped(traffic(1000, row)))
        with TF32(products=True):
            stream = [wrapped(traffic(rows, row)) for rows in (999, 1000, 1001)]
        assert not any(map(monitor.update, stream))
        assert monitor.update(wrapped(row.expand(100, 8)))


def test_the_bound_on_fishers_p_value_is_tight():
    before, inside = np.array([0.0, 3, 100, 100, 100, 500]), np.array([9.0, 0, 0, 25, 70, 200])
    table = 700, before + inside, 200
    exact = np.minimum(stats.hypergeom.sf(inside - 1, *table), stats.hypergeom.cdf(inside, *table))
    ratio = np.exp(exchangeability.log_fisher_tail(before, np.array(500.0), inside, np.array(200.0))) / exact
    assert ((ratio > 1 - 1e-9) & (ratio < 1.2)).all()


def test_the_evidence_of_a_new_mix_has_a_mean_below_one():
    totals = np.array([5, 3, 4])
    inside = np.array([counts for counts in itertools.product(*map(range, totals + 1)) if sum(counts) == 5])
    sizes = np.ones((len(inside), 1))
    evidence = np.exp(exchangeability.log_mix_evidence(totals - inside, 7 * sizes, inside, 5 * sizes))
    assert 0.1 < stats.multivariate_hypergeom.pmf(inside, totals, 5) @ evidence <= 1


def logits_of(classes, count, margin=8):
    return margin * F.one_hot(classes, count) + torch.randn(*classes.shape, count)


def mixed(shares, *shape):
    return logits_of(torch.distributions.Categorical(torch.tensor(shares).float()).sample(shape), len(shares))


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ([1] * 11, [1] * 5 + [0] + [1] * 5, "class 5"),
        ([1] * 50 + [0] + [1] * 50, [1] * 101, "class 50"),
        ([1] * 7, [1, 1, 1, 2.2, 1, 1, 1], "class 3"),
        ([1] * 1000, [1, 0] * 500, "mix of classes"),
    ],
    ids=["vanishes", "appears", "doubles", "half vanish"],
)
def test_a_new_mix_of_classes_is_found_and_named(before, after, named):
    monitor = DriftMonitor().fit(mixed(before, 3000))
    assert not monitor.update(mixed(before, 500))
    assert monitor.update(mixed(after, 3000)) and f"{named} changed" in monitor.summary()


def test_a_class_whose_area_doubles_is_found_in_batches_of_any_size():
    def masks(shares, rows):
        return decompose(mixed(shares, rows, 8, 8).movedim(-1, 1)[None], class_dim=1)

    calibration, stream = masks([5, 5, 1, 5, 5], 300), masks([5, 5, 2, 5, 5], 150)
    whole, pieces = DriftMonitor().fit(calibration), DriftMonitor().fit(calibration)
    assert not whole.update(masks([5, 5, 1, 5, 5], 500)) and whole.reset().update(stream)
    for rows in torch.arange(150).split(7):
        pieces.update(stream[rows])
    assert "class 2 changed" in whole.summary() and pieces.summary() == whole.summary()


@pytest.mark.parametrize(("task", "shape"), [("multilabel", (2,)), ("regression", (2,)), ("regression", (6, 2))])
def test_outputs_that_move_in_opposite_directions_are_found(task, shape):
    def result(shift, rows=600):
        outputs = torch.randn(1, rows, *shape) + shift * torch.tensor([0.4, -0.4])
        return decompose(outputs, task=task, **{"variance": 1.0} if task == "regression" else {})

    monitor = DriftMonitor().fit(result(0, 1500))
    assert not monitor.update(result(0)) and monitor.update(result(1, 1500))


def test_images_of_another_size_are_no_change():
    def depths(size):
        return decompose(torch.randn(1, 300, 1, 1).expand(-1, -1, size, size), task="regression", variance=1.0)

    monitor = DriftMonitor().fit(depths(4))
    assert not any(monitor.update(depths(size)) for size in (4, 6, 3, 4))


def series(rows):
    steps = signal.lfilter([0.436], [1, -0.9], torch.randn(rows + 50, 4).cpu(), axis=0)[50:]
    return 2 * torch.tensor(steps).float()


def views(rows):
    return 2 * torch.randn(rows // 8, 6).repeat_interleave(8, 0) + 0.05 * torch.randn(rows, 6)


DEPENDENT = {
    "a series": series,
    "frames": views,
    "shuffled views": lambda rows: views(rows)[torch.randperm(rows)],
    "subjects": lambda rows: (2 * torch.randn(rows // 40, 4)).repeat_interleave(40, 0) + torch.randn(rows, 4),
    "runs of a class": lambda rows: logits_of(torch.randint(4, (rows // 20,)).repeat_interleave(20), 4),
}


@pytest.mark.parametrize("kind", DEPENDENT)
def test_dependent_rows_are_no_change(kind):
    rows = DEPENDENT[kind]
    monitors = [DriftMonitor(seed=seed).fit(rows(1000)) for seed in range(5)]
    assert not any(monitor.update(rows(4000)) for monitor in monitors)
    assert all("approximate" in monitor.summary() and monitor.update(rows(2000) / 100) for monitor in monitors)


def test_thinning_keeps_the_same_rows_in_batches_of_any_size(tmp_path):
    calibration, stream = series(1000), torch.cat([series(500), series(500) / 100])
    whole, pieces = DriftMonitor().fit(calibration), DriftMonitor().fit(calibration)
    assert whole.update(stream) and 500 < whole.alarmed_at_ < 800 and abs(whole.changed_at_ - 500) < 60
    for batch in stream.split([1] * 50 + [0, 470] + [12] * 40):
        pieces.update(batch)
        if pieces.rows_ == 532:
            pieces.save(tmp_path / "monitor")
            pieces = cl.load(tmp_path / "monitor")
    assert pieces.summary() == whole.summary() and pieces.evidence_ == pytest.approx(whole.evidence_)


@pytest.mark.parametrize("count", [2, 10, 100])
def test_independent_rows_are_not_thinned_however_they_are_sorted(count):
    classes, lengths = torch.randint(count, (1500,)), torch.randint(1, 9, (1500,))
    logits = logits_of(classes, count, margin=(2 + 2 * torch.rand(count))[classes, None]) * lengths[:, None].sqrt()
    probabilities = logits.softmax(1)
    for key in (torch.rand(1500), torch.randperm(count)[classes], lengths, probabilities.amax(1), probabilities[:, 0]):
        assert "approximate" not in DriftMonitor().fit(logits[key.argsort()]).summary()
    assert "approximate" not in DriftMonitor().fit(logits[torch.randint(100, (1000,))]).summary()
