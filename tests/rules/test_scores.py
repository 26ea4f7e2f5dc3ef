"""Scores of the user's choice, bare logits, single rows, and saving."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from populations import covered, population
from problems import problem
from torch import nn
from torch.testing import assert_close

import capsa_like as cl
from capsa_like import AbstentionRule, CapsaError, ConformalRule, NoveltyRule, RiskRule, decompose

RULES = [functools.partial(AbstentionRule, 0.4), NoveltyRule, ConformalRule, RiskRule]


def spread(out):
    return out.prediction_std


def test_a_field_a_component_and_a_function_rank_alike():
    out = decompose(torch.randn(3, 4, 200, 5, 3), sources=["members", "masks"])
    for score, values in {"aleatoric": out.aleatoric, "masks": out.components["masks"]}.items():
        expected = values.mean(1) > values.mean(1).sort().values[180]
        for form in (score, lambda _, v=values: v, lambda _, v=values: v.mean(1).numpy(force=True)):
            assert NoveltyRule(0.1, score=form).fit(out)(out).equal(expected)
            assert AbstentionRule(answer_share=0.9, score=form).fit(out)(out).equal(~expected)


def test_scores_of_sets_and_intervals():
    out, y = (part[:999] for part in population("classification"))
    assert (
        ConformalRule(score=lambda result: 1 - result.prediction)
        .fit(out, y)(out)
        .equal(ConformalRule().fit(out, y)(out))
    )
    scaled = ConformalRule(score="total", allow_empty=True).fit(out, y)
    assert scaled.threshold_ == pytest.approx(float((-out.logits[range(999), y] / out.total).sort().values[899]))
    out, y = (part[:999] for part in population("regression", (1,)))
    lower, upper = ConformalRule(score="epistemic").fit(out, y)(out)
    assert covered((lower, upper), y).sum() == 900
    assert_close((ratio := (upper - lower) / out.epistemic.sqrt()), ratio.median().expand(999, 1), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("task", "shape", "axis"),
    [("classification", (), -1), ("classification", (4, 5), 1), ("binary", (1,), None), ("multilabel", (2,), None)],
)
def test_bare_logits_are_a_result_of_one_draw(task, shape, axis):
    out, y = (part[:300] for part in population(task, shape))
    logits = out.logits if axis is None else out.logits.movedim(-1, axis) + 1
    out = decompose(logits[None], task=task, class_dim=axis)
    for rule in (ConformalRule(), AbstentionRule(answer_share=0.5), NoveltyRule()):
        expected = rule.fit(out, y)(out)
        assert rule.fit(logits.cpu().numpy(), y)(logits).equal(expected) and rule(logits[:1]).equal(expected[:1])


def test_bare_predictions_get_one_width_and_a_function_gets_the_logits():
    prediction, y = torch.randn(2, 99)
    lower, upper = ConformalRule().fit(prediction, y)(prediction)
    assert_close(upper - lower, 2 * (y - prediction).abs().sort().values[89].expand(99), rtol=1e-4, atol=0)
    logits = torch.randn(99, 4)
    energy = NoveltyRule(0.1, score=lambda logits: -logits.logsumexp(1)).fit(logits)
    assert energy.threshold_ == pytest.approx(float((-logits.logsumexp(1)).sort().values[89]))
    assert NoveltyRule(0.1).fit(logits)(logits).sum() == 9


@pytest.mark.parametrize("make", RULES)
@pytest.mark.parametrize("score", [None, spread])
def test_rules_save_and_take_one_row_at_a_time(make, score, tmp_path):
    (out, y), groups = (part[:600] for part in population("multilabel", (2,))), ["a", 1, 2.5] * 200
    rule = make(score=score, **{"by": "class"} if make is ConformalRule else {}).fit(out, y, groups=groups)
    rule.save(path := tmp_path / "rule")
    loaded = cl.load(path, **{"score": score} if score else {})
    for restored in (loaded, pickle.loads(pickle.dumps(rule)), copy.deepcopy(rule)):
        rows = [restored(out[row : row + 1], groups=groups[row]) for row in range(20)]
        assert torch.cat(rows).equal(rule(out, groups=groups)[:20]) and restored.summary() == rule.summary()
    assert len(rule(out[:0], groups=[])) == 0
    spoiled = decompose(torch.full((3, 1, 2), torch.nan), task="multilabel")
    assert (rule(spoiled, groups=1) != isinstance(rule, AbstentionRule)).all()
    with pytest.raises(CapsaError, match="function spread.*score=" if score else "takes no score"):
        cl.load(path, **{} if score else {"score": spread})


def test_a_fit_that_fails_leaves_the_last_one():
    out, y = (part[:100] for part in population("classification"))
    rule = ConformalRule().fit(out, y)
    before = rule.threshold_
    for call in (lambda: rule.fit(out[:5], y[:5]), lambda: rule.update(out, y + 3)):
        with pytest.raises(CapsaError):
            call()
    assert rule.update(out[:0], y[:0]).threshold_ == before


def test_mistakes():
    (out, y), (real, values) = ([part[:99] for part in population(task)] for task in ("classification", "regression"))
    for message, call in {
        "look like probabilities": lambda: ConformalRule().fit(out.prediction, y),
        "like probabilities": lambda: ConformalRule().fit(out.logits, y)(torch.tensor([[0.2, 0.3, 0.5]])),
        "before the softmax or the sigmoid": lambda: RiskRule().fit(torch.rand(99, 1) / 2, y == 0),
        "have 99 rows": lambda: ConformalRule().fit(out.logits, y[1:]),
        "they are None": lambda: ConformalRule().fit(out, None),
        "fitted on bare logits": lambda: ConformalRule().fit(out.logits, y)(out),
        "fitted on a wrapper's result": lambda: ConformalRule().fit(out, y)(out.logits),
        r"logits\[:1\]": lambda: ConformalRule().fit(out.logits, y)(out.logits[0]),
        "do not tell the class axis": lambda: ConformalRule().fit(torch.randn(99, 3, 3), np.zeros((99, 3))),
        "do not tell their task": lambda: NoveltyRule().fit(torch.randn(99)),
        "returned a float": lambda: NoveltyRule(score=lambda _: 1.0).fit(out),
        "shaped as total": lambda: NoveltyRule(score=lambda result: result.logits).fit(out),
        "NaN or infinite in 99": lambda: NoveltyRule(score=lambda result: result.total / 0).fit(out),
        "cannot be negative": lambda: ConformalRule(score=lambda result: -result.total).fit(real, values),
        "is for classes": lambda: ConformalRule(score="adaptive").fit(real, values),
        "is for labels": lambda: ConformalRule(by="class").fit(real, values),
        "no one class": lambda: ConformalRule(by="class", joint=True),
        "True or False": lambda: ConformalRule(allow_empty="no"),
        "function of the result": lambda: NoveltyRule(score=3),
    }.items():
        with pytest.raises(CapsaError, match=message):
            call()


def test_a_tagger_whose_padding_only_its_embedding_knows():
    model = nn.Sequential(nn.Embedding(20, 8, padding_idx=0), nn.Tanh(), nn.Linear(8, 3))
    lengths, ids = torch.randint(3, 9, (400, 1)), torch.randint(1, 20, (400, 9))
    real = torch.arange(9) < lengths
    ids[:, 1] = 0  # an unknown token
    x, y = ids * real, (ids % 3).where(real, -100)
    wrapped = cl.wrap(model).fit(x[:200], y[:200])
    calibration = wrapped(x[200:])
    rule = AbstentionRule(answer_share=0.5, score="total").fit(calibration)
    alone = [rule(wrapped(x[row : row + 1, : lengths[row]])) for row in range(200, 230)]
    assert calibration.mask.equal(real[200:]) and torch.cat(alone).equal(rule(calibration)[:30])
    assert pickle.loads(pickle.dumps(wrapped))(x.flip(1)).mask.equal(real.flip(1))


def test_a_regression_without_labels_has_a_novelty_rule_and_a_monitor():
    wrapped = cl.NoveltyWrapper(problem("regression")[0], task="regression").fit(torch.randn(200, 4))
    calibration, new = wrapped(torch.randn(99, 4)), wrapped(torch.randn(30, 4) + 9)
    assert NoveltyRule().fit(calibration)(new).all() and cl.DriftMonitor().fit(calibration).update(new)
