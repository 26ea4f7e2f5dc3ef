"""Each guarantee is checked over repeated draws of the held-out rows, against the rate on a known population."""

import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from populations import SIZE, covered, errors, population
from problems import in_turn, quietly
from scipy import stats

from capsa_like import AbstentionRule, CapsaError, CapsaWarning, ConformalRule, NotFittedError, NoveltyRule, decompose
from capsa_like._rules.thresholds import _binomial_cdf

CASES = [("classification", ()), ("classification", (2,)), ("binary", (1,)), ("multilabel", (2,)), ("regression", (2,))]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "shape", "rows"), [(*CASES[0], 100), *((*case, 1500) for case in CASES[2::2])])
def test_answered_rows_keep_their_error_rate(task, shape, rows):
    (out, y), broken, answered = population(task, shape), 0, 0.0
    wrong, rule = errors(out, y), AbstentionRule(0.1, 0.8, tolerance=1 if task == "regression" else None)
    logits = out.logits.double()
    nll = -logits.amax(-1) if task == "classification" else -F.logsigmoid(logits.abs())
    scores = (out.total.double() if task == "regression" else nll).view(SIZE, -1).amax(1)
    for held_out in torch.randint(SIZE, (150, rows)):
        answer = scores < quietly(rule.fit, out[held_out], y[held_out]).threshold_
        broken += wrong[answer].float().mean() > 0.1
        answered += answer.float().mean() / 150
    assert torch.equal(rule(out), answer) and broken <= stats.binom.ppf(0.99, 150, 0.2)
    risks = wrong[scores.argsort()].cumsum(0) / torch.arange(1, SIZE + 1)
    assert answered > (rows == 1500) * (risks <= 0.03).float().mean()  # what is clearly safe gets answered


@pytest.mark.slow
@pytest.mark.parametrize("ties", [False, True])
def test_a_model_that_is_never_safe_is_rarely_answered_for(ties):
    """The hardest case: every threshold has an error rate just above the limit."""
    out, answered = population("classification", ties=ties)[0][:600], 0
    for _ in range(250):
        y = (out.logits.argmax(1) + (torch.rand(600) < 0.101)) % 3
        answered += quietly(AbstentionRule(0.1, 0.9).fit, out, y)(out).any()
    assert 0 < answered <= stats.binom.ppf(0.99, 250, 0.1)


def test_the_binomial_tail():
    for count, trials in [(0, 0), (0, 59), (7, 200), (4900, 100000)]:
        assert _binomial_cdf(count, trials, 0.05) == pytest.approx(stats.binom.cdf(count, trials, 0.05))


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("weights", [None, torch.linspace(1, 2, 300)])
def test_a_model_that_is_safe_on_every_held_out_row_is_not_trusted_beyond_them(task, weights):
    real, novelty = task == "regression", torch.empty(300).exponential_()
    out = replace(population(task, (1,) * real)[0][:300], extras={"novelty": novelty})
    right = out.prediction if real else out.logits.argmax(1)
    rule = AbstentionRule(0.1, tolerance=1 if real else None).fit(out, right, weights=weights)
    assert rule(out).all() and not rule(replace(out, extras={"novelty": novelty + 500})).any()


@pytest.mark.slow
def test_a_threshold_above_all_held_out_rows_keeps_the_guarantee():
    """Rows with the highest scores never err, and every threshold is just unsafe."""
    broken = 0
    for scores in torch.rand(400, 16):
        out = decompose(torch.tensor([0.0, 9.0]).expand(1, 16, 2))
        y = 1 - ((scores < 0.9) & (torch.rand(16) < 0.112)).long()
        threshold = quietly(AbstentionRule(0.1, 0.8, score=lambda _, scores=scores: scores).fit, out, y).threshold_
        broken += threshold > 0 and 0.112 * min(threshold, 0.9) / min(threshold, 1) > 0.1
    assert 0 < broken <= stats.binom.ppf(0.99, 400, 0.2)


def test_abstention_at_its_extremes():
    out = population("classification")[0][:59]
    right = out.logits.argmax(1)
    assert AbstentionRule(0.05).fit(out, right)(out).all()
    with pytest.warns(CapsaWarning, match="answer nothing: 100.0%"):
        assert not AbstentionRule(0.05).fit(out, (right + 1) % 3)(out).any()
    with pytest.raises(CapsaError, match="at least 59 held-out rows.*there are 58"):
        AbstentionRule(0.05).fit(out[1:], right[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "rate", "score"), [(9, 1 / 10, "epistemic"), (25, 2 / 26, "total"), (199, 1 / 10, "epistemic")]
)
def test_false_alarms_have_the_rate_of_their_order_statistic(rows, rate, score):
    out, rule = population("classification", (2,))[0][:4000], NoveltyRule(0.1, score=score)
    rates = torch.stack([rule.fit(out[held_out])(out).float().mean() for held_out in torch.randint(4000, (300, rows))])
    assert abs(rates.mean() - rate) < 3.5 * rates.std() / 300**0.5


def test_ties_raise_no_alarm_and_larger_scores_do():
    same = decompose(torch.zeros(2, 50, 3))
    rule = NoveltyRule(score="epistemic").fit(same)
    assert not rule(same).any() and rule(decompose(torch.randn(2, 50, 3))).all()


@pytest.mark.slow
@pytest.mark.parametrize(("task", "shape", "rows"), [(*case, rows) for case, rows in in_turn(CASES, [9, 200])])
def test_sets_and_intervals_cover(task, shape, rows):
    out, y = (part[:3000] for part in population(task, shape))
    rule, trials = ConformalRule(0.9, by="overall", allow_empty=True), torch.randint(3000, (250, rows))
    rates = torch.stack([covered(rule.fit(out[held_out], y[held_out])(out), y).float().mean() for held_out in trials])
    slack = 3.5 * rates.std() / 250**0.5
    assert 0.9 - slack < rates.mean() < 0.9 + 1 / (rows + 1) + slack


def test_tokens_of_one_row_count_as_one_row():
    out, y = (part[:30] for part in population("classification"))
    tokens = decompose(out.logits[None, :, :, None].expand(1, 30, 3, 50), class_dim=1)
    labels = y[:, None].repeat(1, 50).masked_fill(torch.arange(50) > torch.arange(30)[:, None], -100)
    rule = ConformalRule(by="overall").fit(tokens, labels)
    assert rule.threshold_ == pytest.approx(ConformalRule().fit(out, y).threshold_, rel=1e-4)
    assert rule(tokens).shape == (30, 3, 50)


@pytest.mark.parametrize("task", ["classification", "binary", "regression"])
def test_a_nan_row_gets_the_cautious_decision_and_rules_pickle(task):
    out, y = population(task, () if task == "classification" else (1,))
    spoiled = decompose(torch.full((2, 1, out.logits.shape[1]), torch.nan), task=task)
    abstention = AbstentionRule(0.3, tolerance=1 if task == "regression" else None).fit(out, y)
    rules = pickle.loads(pickle.dumps([abstention, NoveltyRule().fit(out), ConformalRule().fit(out, y)]))
    answer, flag, sets = (rule(spoiled) for rule in rules)
    assert not answer and flag and (sets[0].isnan() if task == "regression" else sets).all()
    assert all(len(rule(out[:0])) == 0 for rule in rules[:2])


@pytest.mark.parametrize("score", [None, "total"])
def test_masked_padding_changes_no_decision(score):
    out, y = (part[:2000] for part in population("classification", (2,)))
    draws = out.logits + torch.randn(3, *out.logits.shape)
    out, padded = decompose(draws), decompose(torch.cat([draws, 0.5 * torch.randn_like(draws)], 2))
    labels, abstention, novelty = torch.cat([y, 0 * y - 100], 1), AbstentionRule(0.2, score=score), NoveltyRule()
    answer, flag, mask = abstention.fit(out, y)(out), novelty.fit(out)(out), labels != -100
    assert answer.any() and torch.equal(abstention.fit(padded, labels, mask=mask)(padded, mask=mask), answer)
    assert torch.equal(novelty.fit(padded, mask=mask.long())(padded, mask=mask), flag)
    with pytest.raises(CapsaError, match="fitted for.*a mask, but is called with.*no mask"):
        novelty(padded)
    assert torch.equal(abstention.fit(padded, labels * mask, mask=mask)(padded, mask=mask), answer)  # padded with 0
    assert torch.equal(abstention.fit(masked := replace(padded, mask=mask), labels)(masked), answer)


def test_a_tolerance_for_each_output_ignores_their_units():
    draws, variance, y, units = torch.randn(3, 900, 2), torch.rand(900, 2), torch.randn(900, 2), torch.tensor([1, 64])
    plain, scaled = (decompose(draws * u, task="regression", variance=variance * u**2) for u in (1, units))
    answer = AbstentionRule(0.2, tolerance=2).fit(plain, y)(plain)
    assert torch.equal(AbstentionRule(0.2, tolerance=2 * units).fit(scaled, y * units)(scaled), answer) and answer.any()


def test_mistakes():
    (out, y), (real, values) = population("classification"), population("regression", (1,))
    with pytest.raises(NotFittedError):
        NoveltyRule()(out)
    for message, call in {
        "at least 19 held-out": lambda: NoveltyRule().fit(out[:18]),
        "at least 9 held-out": lambda: ConformalRule().fit(out[:8], y[:8]),
        "between 0 and 1": lambda: ConformalRule(90),
        "more than tolerance": lambda: AbstentionRule(0.1).fit(real, values),
        "tolerance is for regression": lambda: AbstentionRule(0.1, tolerance=1).fit(out, y),
        "fitted for task='classification'": lambda: NoveltyRule().fit(out)(real),
        "2 axes.*called with.*1 axes": lambda: NoveltyRule().fit(real)(population("regression")[0]),
        r"out\[:1\]": lambda: NoveltyRule().fit(real)(real[0]),
        "row axis": lambda: NoveltyRule().fit(decompose(torch.randn(2, 30, 3), task="multilabel")[0]),
        "'epistemic', 'total'": lambda: NoveltyRule(score="entropy").fit(out),
    }.items():
        with pytest.raises(CapsaError, match=message):
            call()
