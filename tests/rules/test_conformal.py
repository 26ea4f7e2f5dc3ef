"""Sets by class, their scores, masks, and thresholds that follow a stream."""

import math

import pytest
import torch
from populations import assert_rate, covered, population
from problems import quietly
from torch import nn

import capsa_like as cl
from capsa_like import CapsaError, ConformalRule, RiskRule, decompose


def rare(rows, *shape, odds=(0.0, 0.0, -5.0), ties=False):
    logits = 1.5 * torch.randn(rows, *shape, len(odds)) + torch.tensor(odds)
    logits = logits.round() if ties else logits
    return decompose(logits[None]), torch.distributions.Categorical(logits=logits).sample()


def order_statistic(scores, coverage=0.9):
    return float(scores.flatten().sort().values[math.ceil((scores.numel() + 1) * coverage - 1e-9) - 1])


@pytest.mark.slow
@pytest.mark.parametrize("ties", [False, True])
def test_each_class_is_covered_with_the_fewest_rows(ties):
    out, y = rare(20000, ties=ties)
    index = torch.cat([(y == k).nonzero()[:400, 0] for k in range(3)])
    out, y, rates = out[index], y[index], []
    for _ in range(200):
        drawn = torch.cat([(y == k).nonzero()[torch.randint(int((y == k).sum()), (9,)), 0] for k in range(3)])
        sets = ConformalRule(by="class", allow_empty=True).fit(out[drawn], y[drawn])(out)
        rates.append([sets[y == k, k].float().mean() for k in range(3)])
    for of_class in zip(*rates, strict=True):
        assert_rate(of_class, 0.9, 1 if ties else 0.9)


def test_thresholds_by_class_are_order_statistics_and_summary_names_the_worst_class():
    out, y = rare(3000)
    expected = [order_statistic(-out.logits[y == k, k]) for k in range(3)]
    assert ConformalRule(by="class").fit(out, y).threshold_.tolist() == pytest.approx(expected)
    rule = ConformalRule().fit(out, y)
    share = rule(out)[y == 2, 2].float().mean()
    assert share < 0.6 and f"worst class is class 2, with {share:.1%} of {(y == 2).sum()}" in rule.summary()
    out, y = population("multilabel", (2,))
    scores = -torch.stack([-out.logits, out.logits], -1).double().sigmoid().log()
    expected = [order_statistic(scores[y[:, k] == v, k, v]) for k in range(2) for v in range(2)]
    assert ConformalRule(by="class").fit(out, y).threshold_.flatten().tolist() == pytest.approx(expected)


def test_a_set_holds_the_top_class_unless_it_may_be_empty():
    for task, shape in (("classification", ()), ("multilabel", (2,))):
        out, y = population(task, shape)
        held, least = (ConformalRule(0.5, allow_empty=empty).fit(out, y)(out) for empty in (False, True))
        top = out.logits.argmax(-1) if task == "classification" else out.logits > 0
        assert not least.any(-1).all() and covered(held, top).all() and held[least.any(-1)].equal(least[least.any(-1)])


@pytest.mark.slow
def test_pixels_cover_each_class_and_pool_the_rarest():
    out, y = rare(1500, 30, odds=(0.0, -4.0, -9.0, -9.0, -9.0, -99.0))
    rates = []
    for index in torch.randint(1500, (60, 150)):
        inside = covered((rule := ConformalRule().fit(out[index], y[index]))(out), y)[..., 0]
        rates.append([inside[part].float().mean() for part in (y == 0, y == 1, y > 1)])
    for of_class in zip(*rates, strict=True):
        assert_rate(of_class, 0.9)
    assert rule.threshold_.shape == (6,) and "share one threshold" in rule.summary()
    assert covered(ConformalRule(by="overall").fit(out, y)(out), y)[y == 1].float().mean() < 0.4
    with pytest.raises(CapsaError, match=r"at least 9 held-out rows of class 5 for its guarantee, but there are 0"):
        ConformalRule(by="class").fit(out, y)


def test_a_segmenter_of_several_labels_covers_each():
    model, x = nn.Conv2d(1, 3, 1), torch.randn(300, 1, 5, 4)
    with torch.no_grad():
        model.weight.fill_(1), model.bias.copy_(torch.tensor([0, -2, -4]))
        y = model(x).sigmoid().bernoulli()
    out = cl.LaplaceWrapper(model, task="multilabel", class_dim=1).fit(torch.randn_like(x)).predict(x)
    for result in (out, decompose(out.logits[None], task="multilabel", class_dim=1)):
        sets = ConformalRule().fit(result, y)(result)
        assert all(sets[:, k, ..., v][y[:, k] == v].float().mean() >= 0.9 for k in range(3) for v in range(2))
    with pytest.raises(CapsaError, match="Pass class_dim"):
        ConformalRule(by="class").fit(decompose(out.logits[None], task="multilabel"), y)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_whole_rows_are_covered_at_once(task):
    (out, y), rule = (part[:2000] for part in population(task, (4,))), ConformalRule(joint=True, allow_empty=True)
    hits = (covered(rule.fit(out[index], y[index])(out), y) for index in torch.randint(2000, (200, 9)))
    assert_rate([hit.flatten(1).all(1).float().mean() for hit in hits], 0.9, 0.9)


def test_adaptive_sets_against_a_plain_loop():
    out, y = rare(400, odds=[0.0] * 12)
    scores = torch.tensor(
        [[p[p > q].sum() + 0.01 * max(0, (p >= q).sum() - 5) for q in p] for p in out.prediction.double()]
    )
    rule = ConformalRule(score="adaptive").fit(out, y)
    assert rule.threshold_ == pytest.approx(order_statistic(scores[range(400), y]), rel=1e-5)
    assert rule(out).equal(scores <= rule.threshold_ * (1 + 1e-5))


@pytest.mark.parametrize("trailing", [(), (1,)])
def test_quantiles_are_conformalised(trailing):
    centre, width = torch.randn(500, 1), torch.rand(500, 1)
    out = decompose((centre + width * torch.tensor([1.0, 0, -1]))[None], task=cl.QuantileLoss([0.95, 0.5, 0.05]))
    y = centre + width * torch.randn(500, 1)
    gap = order_statistic((y - centre).abs() - width)
    lower, upper = ConformalRule().fit(out, y.view(500, *trailing))(out)
    expected = [(centre + sign * (width + gap)).view(500, *trailing) for sign in (-1, 1)]
    torch.testing.assert_close([lower, upper], expected, atol=1e-4, rtol=0)


def test_intervals_of_counts_stay_at_or_above_zero():
    out = decompose(torch.randn(1, 500, 1), task="count")
    y = torch.poisson(out.prediction)
    lower, upper = ConformalRule().fit(out, y)(out)
    assert lower.min() == 0 and covered((lower, upper), y).float().mean() >= 0.9


def missed(mask, y):
    return ((y * ~mask).flatten(1).sum(1) / y.flatten(1).sum(1)).nanmean()


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "ties", "least"), [(9, False, 0), (100, False, 0.088), (100, True, 0)])
def test_masks_miss_at_most_their_share(rows, ties, least):
    logits = 2 * torch.randn(2000, 1, 4, 4) + torch.randn(2000, 1, 1, 1) - 2
    y = logits.sigmoid().bernoulli()
    logits, y = (part[y.flatten(1).any(1)] for part in (logits.round() if ties else logits, y))
    out, trials = decompose(logits[None], task="binary"), torch.randint(len(y), (200, rows))
    assert_rate([missed(RiskRule().fit(out[index], y[index])(out), y) for index in trials], least, 0.1)


def test_a_mask_is_the_same_from_two_classes_and_one_logit():
    logits = 2 * torch.randn(60, 4, 5) - 1
    y, pair = logits.sigmoid().bernoulli(), torch.stack([0 * logits, logits], 1)
    one, two = decompose(logits[None], task="binary"), decompose(pair[None], class_dim=1)
    mask = RiskRule().fit(one, y)(one)
    assert mask.equal(RiskRule().fit(two, y.long())(two)) and mask.equal(RiskRule().fit(pair, y.long())(pair))
    assert mask.equal(RiskRule(score=lambda out: -out.logits).fit(one, y)(one))
    with pytest.raises(CapsaError, match="at least 9 held-out rows with positives.*there are 0"):
        RiskRule().fit(one, 0 * y)
    with pytest.raises(CapsaError, match="two classes"):
        RiskRule().fit(*rare(50))


@pytest.mark.parametrize(
    ("batch", "rows", "noise"),
    [
        pytest.param(1, 2000, 3, marks=pytest.mark.slow),
        (25, 3000, 3),
        (25, 3000, 1 / 3),
        (500, 10000, 3),
        (500, 10000, 1 / 3),
    ],
)
def test_updates_keep_the_coverage_when_the_noise_changes(batch, rows, noise):
    out, y = decompose(torch.zeros(1, rows, 1), task="regression", variance=1e-6), 1e-3 * torch.randn(rows, 1)
    rule, hits = ConformalRule().fit(out[:300], y[:300]), 0
    for index in torch.arange(rows).split(batch):
        hits += covered(rule(out[index]), noise * y[index]).sum()
        rule.update(out[index], noise * y[index])
    assert float(hits / rows) == pytest.approx(0.9, abs=0.03 if batch == 500 else 0.02)


def test_updates_move_each_group_and_class_alone():
    (out, y), groups = rare(9000, odds=(0.0, 0.0, -1.0)), torch.arange(9000) % 2
    rule = ConformalRule(by="class", allow_empty=True).fit(out[:600], y[:600], groups=groups[:600])
    before, shuffled, hits = rule.threshold_, y[torch.randperm(9000)], []
    for index in torch.arange(9000).split(60):
        hits.append(covered(rule(out[index], groups=1), shuffled[index])[:, 0])
        quietly(rule.update, out[index], shuffled[index], groups=1)
    assert rule.threshold_[0].equal(before[0])
    assert [torch.cat(hits)[shuffled == k].float().mean().item() for k in range(3)] == pytest.approx(
        [0.9] * 3, abs=0.02
    )


def followed(rule, batches, draw=torch.randn):
    """Which targets the rule covered, for each batch of (rows, noise)."""
    hits = []
    for rows, noise in batches:
        out, y = torch.zeros(rows, 1), noise * draw(rows, 1)
        hits.append(covered(rule(out), y).flatten().float())
        rule.update(out, y)
    return hits


@pytest.mark.parametrize("cycle", [[(1000, 2), (40, 1)], [(1000, 1), (30, 3)], [(400, 2), *[(40, 1)] * 10]])
def test_updates_count_every_row_alike_whatever_its_batch(cycle, tmp_path):
    rule = ConformalRule().fit(torch.zeros(500, 1), torch.randn(500, 1))
    followed(rule, 10 * cycle)
    rule.save(tmp_path / "rule")
    assert torch.cat(followed(cl.load(tmp_path / "rule"), 15 * cycle)).mean().item() == pytest.approx(0.9, abs=0.012)


def test_updates_by_class_and_group_count_every_row_alike():
    def batch(rows, sharpness):
        logits = 2 * torch.randn(rows, 3)
        return logits, torch.distributions.Categorical(logits=sharpness * logits).sample(), torch.arange(rows) % 2

    logits, y, groups = batch(900, 1)
    rule, hits, categories = ConformalRule(by="class", allow_empty=True).fit(logits, y, groups=groups), [], []
    for logits, y, groups in (batch(*kind) for kind in 40 * [(3000, 0.6), (150, 3)]):
        hits.append(covered(rule(logits, groups=groups), y).flatten().double())
        categories.append(2 * y + groups)
        rule.update(logits, y, groups=groups)
    hits, categories = torch.cat(hits[20:]), torch.cat(categories[20:])
    assert [hits[categories == category].mean().item() for category in range(6)] == pytest.approx([0.9] * 6, abs=0.01)


def test_huge_batches_neither_swing_the_threshold_nor_freeze_it():
    def narrow(*shape):
        return 10 + 0.1 * torch.randn(shape)

    rule = ConformalRule().fit(torch.zeros(500, 1), narrow(500, 1))
    assert all(0.86 < hits.mean() < 0.94 for hits in followed(rule, 12 * [(5000, 1)], narrow))
    rule = ConformalRule().fit(torch.zeros(500, 1), torch.randn(500, 1))
    hits = followed(rule, [(50000, 1), *[(20, 8)] * 200])
    assert torch.cat(hits[-80:]).mean().item() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("allow_empty", [False, True])
@pytest.mark.parametrize("sign", [1, -1], ids=["in order", "crossed"])
def test_an_interval_narrows_to_a_point_and_no_further(allow_empty, sign):
    centre, spread, model = torch.randn(2000), torch.randn(2000).exp(), nn.Linear(2, 2, bias=False)
    x, y = torch.stack([centre, spread], 1), centre + spread * torch.randn(2000)
    model.weight.data = torch.tensor([[1, -1.645 * sign], [1, 1.645 * sign]])
    out = cl.DropoutWrapper(model, p=1e-9, loss=cl.QuantileLoss([0.05, 0.95]))(x)
    lower, upper = ConformalRule(0.6, allow_empty=allow_empty).fit(out[:1000], y[:1000])(out[1000:])
    points = (upper - lower).flatten() < 1e-5
    assert (lower <= upper).all() and points.any() and covered((lower, upper), y[1000:].view_as(lower)).sum() > 550
    torch.testing.assert_close(lower.flatten()[points], centre[1000:][points])


def test_a_group_has_the_threshold_of_a_fit_on_its_rows_alone():
    (out, y), groups, weights = rare(600, 5, odds=(0.0, 0.0)), torch.randint(3, (600,)), torch.rand(600).round() * 2
    for rule in (ConformalRule(by="overall"), ConformalRule(joint=True), RiskRule()):
        together = rule.fit(out, y, groups=groups, weights=weights).threshold_
        for group, threshold in together.items():
            rows = groups == group
            assert rule.fit(out[rows], y[rows], weights=weights[rows]).threshold_ == threshold
