import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
import torch
from populations import SIZE, population
from scipy import stats

import capsa_like as cl
from capsa_like import CapsaError, DriftMonitor, NotFittedError, decompose
from capsa_like._rules.martingale import BINS, advanced, bins_of, new_urn

matplotlib.use("agg")


def test_the_wealth_has_a_mean_of_one_over_every_stream():
    gaps, mean = bins_of(np.arange(150.0)[:, None])[1], 0.0
    for first, second in itertools.product(range(BINS), repeat=2):
        chance = gaps[0, first] / 151 * (gaps[0, second] + (first == second)) / 152
        mean += chance * np.exp(advanced(new_urn(gaps), np.array([[first], [second]]), 0)[1][-1, 0])
    assert mean == pytest.approx(1, abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "ties"), [(20, False), (20, True), (300, False)])
def test_unchanged_streams_keep_the_promise(rows, ties):
    out, alarms = population("classification", ties=ties)[0], 0
    for seed in range(150):
        monitor = DriftMonitor(0.2, seed=seed).fit(out[torch.randint(SIZE, (rows,))])
        alarms += monitor.update(out[torch.randint(SIZE, (1500,))])
    assert alarms <= stats.binom.ppf(0.99, 150, 0.2)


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
    odd = out.total.flatten(1).mean(1).argsort()[: SIZE // 5]
    stream = out[torch.cat([torch.arange(300, 1500), odd[torch.randperm(len(odd))[:100]]])]
    whole, pieces = DriftMonitor().fit(out[:300]), DriftMonitor().fit(out[:300])
    assert whole.update(stream)
    for start, stop in itertools.pairwise([0, 0, 1, 2, 700, 1199, *range(1200, 1301)]):
        pieces.update(stream[start:stop])
        if stop in (2, 1203):
            pieces.save(tmp_path / "monitor")
            pieces = pickle.loads(pickle.dumps(cl.load(tmp_path / "monitor")))
    assert pieces.summary() == whole.summary() and pieces.evidence_ == pytest.approx(whole.evidence_)
    np.testing.assert_allclose(*(cl.plot_drift(own).lines[0].get_xydata() for own in (pieces, whole)))
    matplotlib.pyplot.close("all")


def test_rounding_between_tied_scores_is_no_change():
    logits = torch.tensor([[2.0, 0], [0, 1]])[torch.randint(2, (3000,))]
    assert not DriftMonitor().fit(logits[:500]).update(logits[500:] * (1 + 3e-7))


def test_the_state_is_bounded_and_threads_lose_no_row():
    monitor = DriftMonitor().fit(torch.randn(100, 3))
    size, batches = len(pickle.dumps(monitor)), torch.randn(200, 100, 3)
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(monitor.update, batches))
    assert monitor.rows_ == 20000 and (monitor._state["counts"].sum(1) == 20101).all()
    assert len(pickle.dumps(monitor)) < size + 12000


def test_a_score_of_ones_own():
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
