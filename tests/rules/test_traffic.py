"""Rows that are out of scope, weights, groups and budgets."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from populations import SIZE, assert_rate, covered, errors, population
from problems import assert_same, new_rows, problem, quietly
from scipy import stats

import capsa_like as cl
from capsa_like import OUT_OF_SCOPE, AbstentionRule, CapsaError, ConformalRule, NoveltyRule, RiskRule, decompose


def with_ood_rows(share):
    """A population with OOD rows. They get confident answers, and only their novelty reveals them."""
    logits, outside = 6 * torch.randn(SIZE, 3), torch.rand(SIZE) < share
    y = torch.distributions.Categorical(logits=2 * logits).sample().masked_fill(outside, OUT_OF_SCOPE)
    novelty = -torch.rand(SIZE).log() + 6 * outside * (torch.rand(SIZE) < 0.97)
    return replace(decompose(2 * logits[None]), extras={"novelty": novelty}), y, outside


@pytest.mark.slow
def test_ood_rows_are_errors_and_novelty_abstains_on_them():
    out, y, _ = with_ood_rows(0.18)
    wrong, plain = errors(out, y), replace(out, extras={})
    answers = [AbstentionRule(0.05, 0.9).fit(out[index], y[index])(out) for index in torch.randint(SIZE, (60, 1500))]
    assert sum(wrong[answer].float().mean() > 0.05 for answer in answers) <= stats.binom.ppf(0.99, 60, 0.1)
    assert torch.stack(answers).float().mean() > 0.6
    assert not quietly(AbstentionRule(0.05).fit, plain, y)(plain).any()


@pytest.mark.slow
def test_weights_give_the_guarantee_under_another_mix():
    (out, y, outside), (later, truth, _) = with_ood_rows(0.05), with_ood_rows(0.3)
    weights, wrong, broken, answered = torch.where(outside, 0.3 / 0.05, 0.7 / 0.95), errors(later, truth), [0, 0], 0
    for index in torch.randint(SIZE, (60, 3000)):
        for place, row_weights in enumerate((None, weights[index])):
            answer = quietly(AbstentionRule(0.07, 0.9).fit, out[index], y[index], weights=row_weights)(later)
            broken[place] += wrong[answer].float().mean() > 0.07
        answered += answer.float().mean() / 60
    assert broken[0] > 50 and broken[1] <= stats.binom.ppf(0.99, 60, 0.1) and answered > 0.3


@pytest.mark.slow
def test_a_weighted_error_just_above_the_limit_is_rarely_answered_for():
    out, answered = population("classification", ties=True)[0][:600], 0
    for _ in range(300):
        heavy = torch.rand(600) < 0.2  # the weighted rate is (0.2 × 4 × 0.182 + 0.8 × 0.02) / 1.6 = 0.101
        y = (out.logits.argmax(1) + (torch.rand(600) < torch.where(heavy, 0.182, 0.02))) % 3
        answered += quietly(AbstentionRule(0.1, 0.9).fit, out, y, weights=1 + 3 * heavy)(out).any()
    assert answered <= stats.binom.ppf(0.99, 300, 0.1)


@pytest.mark.slow
def test_weighted_intervals_and_alarms():
    out, y = (part[:4000] for part in population("regression", (1,)))
    weights = 1 + 4 * ((y - out.prediction).abs() > out.total.sqrt())[:, 0] + 4.0 * (out.epistemic[:, 0] > 0.01)
    trials, mean = torch.randint(4000, (200, 150)), lambda marked: (marked.flatten() * weights).sum() / weights.sum()
    sets = (ConformalRule(0.8).fit(out[index], y[index], weights=weights[index]) for index in trials)
    assert_rate([mean(covered(rule(out), y)) for rule in sets], 0.8, 0.83)
    assert_rate([mean(NoveltyRule(0.2).fit(out[index], weights=weights[index])(out)) for index in trials], 0.17, 0.2)


RULES = {
    "abstention": lambda: AbstentionRule(0.3),
    "budget": lambda: AbstentionRule(answer_share=0.7),
    "novelty": NoveltyRule,
    "sets": ConformalRule,
    "sets by class": lambda: ConformalRule(by="class"),
    "risk": RiskRule,
}


@pytest.mark.parametrize("name", RULES)
def test_groups_are_rules_of_their_own_and_a_weight_of_zero_drops_a_row(name):
    out, y = (part[:900] for part in population("multilabel", (2,)))
    names = np.array(["de", "<b>fr</b>", "=1"])[np.arange(900) % 3]
    rule = RULES[name]().fit(out, y, groups=pd.Series(names, index=range(900, 0, -1)))
    decided = rule(out, groups=list(names))
    for group in set(names):
        index = torch.from_numpy(names == group)
        alone, weighed = RULES[name]().fit(out[index], y[index]), RULES[name]().fit(out, y, weights=7.0 * index)
        assert alone(out[index]).equal(decided[index]) and weighed(out[index]).equal(decided[index])
        assert rule(out[index], groups=group).equal(decided[index]) and repr(str(group)) in rule.summary()
        torch.testing.assert_close(rule.threshold_[group], alone.threshold_)


def test_groups_on_tokens_and_intervals():
    for task in ("classification", "regression"):
        (out, y), groups = (part[:200] for part in population(task, (4,))), torch.arange(200) % 2
        both, odd = ConformalRule().fit(out, y, groups=groups), ConformalRule().fit(out[1::2], y[1::2])
        assert covered(both(out, groups=groups), y)[1::2].equal(covered(odd(out[1::2]), y[1::2]))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "ties", "most"), [(4, False, 0.8), (100, False, 0.81), (100, True, 1)])
def test_a_budget_is_kept(rows, ties, most):
    out, rule = population("classification", ties=ties)[0][:3000], AbstentionRule(answer_share=0.8)
    assert_rate([rule.fit(out[index])(out).float().mean() for index in torch.randint(3000, (300, rows))], 0.8, most)


def test_what_the_other_rules_make_of_ood_rows():
    out, y, outside = with_ood_rows(0.04)
    assert NoveltyRule().fit(out, y).threshold_ == NoveltyRule().fit(out[~outside]).threshold_
    sets = ConformalRule(allow_empty=True).fit(out, y)(out)
    assert (covered(sets, y.clamp(min=0))[:, 0] & ~outside).float().mean() == pytest.approx(0.9, abs=1e-3)
    in_scope = ConformalRule(0.99, by="class").fit(out[~outside], y[~outside])
    assert ConformalRule(0.99, by="class").fit(out, y).threshold_.equal(in_scope.threshold_)
    with pytest.raises(CapsaError, match=r"[34]\.\d% of the held-out targets are OUT_OF_SCOPE"):
        ConformalRule(0.99).fit(out, y)


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_a_wrapper_leaves_ood_rows_out_of_validation_and_refuses_them_in_training(task):
    (model, x, y), (new, labels) = problem(task), new_rows(task)
    marked = labels.clone()
    marked[:40] = OUT_OF_SCOPE
    clean = cl.wrap(model).fit(x, y, validation=(new[40:], labels[40:]), batch_size=20)
    assert_same(cl.wrap(model).fit(x, y, validation=(new, marked), batch_size=20)(x), clean(x))
    assert len(clean.predict((new, marked))) == 200
    with pytest.raises(CapsaError, match="OUT_OF_SCOPE"):
        cl.LaplaceWrapper(model).fit(new, marked)


def test_mistakes():
    out, y = (part[:100] for part in population("classification"))
    groups = ["a"] * 95 + ["b"] * 5
    grouped = NoveltyRule(0.2).fit(out, groups=groups)
    for message, call in {
        "at least 9 held-out rows in group 'b'.* there are 5": lambda: ConformalRule().fit(out, y, groups=groups),
        "which count as 2.0 of the heaviest": lambda: NoveltyRule().fit(out, weights=[100] + [1] * 99),
        "group 'c' had no held-out rows.*'a', 'b'": lambda: grouped(out, groups="c"),
        "fitted with groups": lambda: grouped(out),
        "fitted without groups": lambda: NoveltyRule().fit(out)(out, groups=groups),
        "each of the 100 rows, but has 99": lambda: grouped(out, groups=groups[1:]),
        "that of row 0 is nan": lambda: grouped(out, groups=torch.full((100,), torch.nan)),
        "that of row 99 is None": lambda: grouped(out, groups=[*groups[1:], None]),
        "at least 0": lambda: NoveltyRule().fit(out, weights=-torch.ones(100)),
        "one number for each": lambda: NoveltyRule().fit(out, weights=[1, 2, 3]),
        "either max_error": lambda: AbstentionRule(0.1, answer_share=0.5),
        "needs the held-out rows' targets": lambda: AbstentionRule(0.1).fit(out),
    }.items():
        with pytest.raises(CapsaError, match=message):
            call()
