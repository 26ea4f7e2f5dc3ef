"""`adapt`, on Gaussian classes whose Bayes classifier is a known linear layer."""

import pickle

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import capsa_like as cl

SOURCE, TARGET = torch.tensor([0.6, 0.3, 0.1]), torch.tensor([0.1, 0.2, 0.7])
MEANS = 1.5 * torch.eye(3, 5)


def rows(shares, count, seed):
    source = torch.Generator().manual_seed(seed)
    y = torch.multinomial(shares, count, replacement=True, generator=source)
    return MEANS[y] + torch.randn(count, 5, generator=source), y


def bayes(shares):
    """The exact classifier for these shares. That of two classes has one logit."""
    weight, bias = MEANS[: len(shares)], shares.log()
    if len(shares) == 2:
        weight, bias = weight.diff(dim=0), bias.diff()
    layer = nn.Linear(5, len(bias)).requires_grad_(False)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return nn.Sequential(nn.Dropout(0.1), layer).eval()


X, Y = rows(TARGET, 1500, seed=2)


@pytest.fixture(scope="module")
def wrapped():
    return cl.wrap(bayes(SOURCE)).fit(rows(SOURCE, 1000, 0), validation=rows(SOURCE, 1000, 1))


@pytest.fixture(scope="module")
def bare():
    return cl.CalibrationWrapper(bayes(SOURCE), method="temperature").fit(validation=rows(SOURCE, 1000, 1))


def test_em_matches_a_plain_loop(bare):
    source, probabilities = bare.class_shares_.tolist(), bare(X[:40]).prediction.tolist()
    shares = source
    for _ in range(300):
        counts = [(4 + 3) * share for share in source]
        for row in probabilities:
            joint = [p * q / s for p, q, s in zip(row, shares, source, strict=True)]
            counts = [count + value / sum(joint) for count, value in zip(counts, joint, strict=True)]
        shares = [count / sum(counts) for count in counts]
    assert_close(bare.adapt(X[:40]).class_shares_, torch.tensor(shares))


def test_each_draw_follows_bayes_rule_and_the_uncertainties_follow_the_draws():
    wrapped = cl.CalibrationWrapper(cl.DropoutWrapper(bayes(SOURCE), n_samples=8))
    adapted = wrapped.fit(validation=rows(SOURCE, 200, 1)).adapt(class_shares=TARGET)
    joint = wrapped.sample(X[:20]).softmax(-1) * TARGET / wrapped.class_shares_
    expected, out = cl.decompose(joint.log()), adapted(X[:20])
    for name in ("prediction", "aleatoric", "epistemic"):
        assert_close(getattr(out, name), getattr(expected, name))


def test_it_finds_the_mix_and_leaves_the_first_wrapper_alone(wrapped):
    before = wrapped(X)
    adapted = wrapped.adapt(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 500))
    assert type(adapted) is type(wrapped) and adapted.model is wrapped.model
    assert_close(adapted.class_shares_, TARGET, atol=0.05, rtol=0)
    assert (adapted(X).prediction - bayes(TARGET)(X).softmax(1)).abs().mean() < 0.03
    assert torch.equal(adapted(X).novelty, before.novelty) and torch.equal(wrapped(X).logits, before.logits)
    assert "adapted" in adapted.summary() and "adapted" not in wrapped.summary()
    with pytest.raises(cl.CapsaError, match="fit"):
        cl.ConformalRule().fit(before, Y)(adapted(X))


@pytest.mark.parametrize("method", ["auto", "temperature", "class_mix", "neighbours"])
def test_the_source_mix_is_that_of_the_probabilities(method):
    """A model that was trained with balancing weights stands for equal shares, until calibration moves it."""
    wrapped = cl.CalibrationWrapper(bayes(torch.ones(3)), method=method).fit(validation=rows(SOURCE, 2000, 1))
    assert_close(wrapped.class_shares_, torch.ones(3) / 3 if method == "temperature" else SOURCE, atol=0.04, rtol=0)
    assert_close(wrapped.adapt(X).class_shares_, TARGET, atol=0.06, rtol=0)


def test_a_binary_label():
    source, target = torch.tensor([0.9, 0.1]), torch.tensor([0.3, 0.7])
    x, y = rows(source, 2000, 1)
    wrapped = cl.CalibrationWrapper(bayes(torch.ones(2)), task="binary").fit(validation=(x, y.float()))
    assert_close(wrapped.class_shares_, source, atol=0.02, rtol=0)
    assert_close(wrapped.adapt(rows(target, 1000, 2)[0]).class_shares_, target, atol=0.06, rtol=0)
    log_odds = (target / wrapped.class_shares_).log().diff()
    assert_close(wrapped.adapt(class_shares=target)(x).logits, wrapped(x).logits + log_odds, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("trained", "held_out"), [([1, 1, 8], [1, 1, 0]), ([1, 1, 1e-6], [1, 1, 0]), ([1, 50, 50], [1, 50, 0])]
)
def test_a_class_that_validation_lacks_is_refused(trained, held_out):
    """The rows look the same whether the class is common or very rare, so its share cannot be known."""
    validation = rows(torch.tensor(held_out).float(), 100, 1)
    wrapped = cl.CalibrationWrapper(bayes(torch.tensor(trained))).fit(validation=validation)
    assert wrapped.class_shares_ is None
    with pytest.raises(cl.CapsaError, match="lack a class"):
        wrapped.adapt(X)


def test_a_class_that_is_absent_by_chance_keeps_its_share():
    torch.manual_seed(0)
    layer, y = nn.Linear(40, 40).requires_grad_(False), torch.randint(40, (100,))
    layer.load_state_dict({"weight": 3 * torch.eye(40), "bias": torch.zeros(40)})  # the exact classifier
    x = layer.weight[y] + torch.randn(100, 40)
    wrapped = cl.CalibrationWrapper(layer, method="temperature").fit(validation=(x, y))
    assert len(y.unique()) < 40
    assert_close(wrapped.class_shares_, torch.ones(40) / 40, atol=0, rtol=0.2)


def test_shifts_do_not_pile_up(wrapped):
    once, twice = wrapped.adapt(X[:200]), wrapped.adapt(class_shares=[1, 1, 0]).adapt(X[:200])
    assert torch.equal(once(X).logits, twice(X).logits) and once(X).fit_id == twice(X).fit_id
    assert_close(once.adapt(class_shares=wrapped.class_shares_)(X).prediction, wrapped(X).prediction)


def test_it_saves_pickles_and_exports(wrapped, tmp_path):
    adapted = wrapped.adapt(class_shares=TARGET)
    adapted.save(tmp_path / "adapted")
    out = adapted(X[:8])
    for other in (cl.load(tmp_path / "adapted", bayes(SOURCE)), pickle.loads(pickle.dumps(adapted))):
        assert torch.equal(other(X[:8]).logits, out.logits) and other(X[:8]).fit_id == out.fit_id
        assert_close(other.adapt(X[:50]).class_shares_, wrapped.adapt(X[:50]).class_shares_)
    assert_close(adapted.export(X[:4]).module()(X[:8]).prediction, out.prediction)


def test_it_tells_a_harmless_change_of_the_model_from_a_real_one():
    model = bayes(SOURCE)
    adapted = cl.CalibrationWrapper(model).fit(validation=rows(SOURCE, 100, 1)).adapt(class_shares=TARGET)
    expected = adapted(X).logits
    model.register_forward_hook(lambda *_: None)
    assert torch.equal(adapted(X).logits, expected)
    model.register_forward_hook(lambda _, inputs, logits: 2 * logits)
    with pytest.raises(cl.NotFittedError, match="has changed"):
        adapted(X)


def test_few_rows_stay_near_the_source_mix(wrapped):
    shares = wrapped.adapt(X[:2]).class_shares_
    assert (shares >= 0.75 * wrapped.class_shares_).all()


def test_nan_and_out_of_distribution_rows_are_left_out(wrapped):
    ood, missing = X[:100] + 30 * MEANS[0], torch.full((9, 5), torch.nan)
    assert_close(wrapped.adapt(torch.cat([X[:300], ood, missing])).class_shares_, wrapped.adapt(X[:300]).class_shares_)
    with pytest.raises(ValueError, match="inputs have changed too"):
        wrapped.adapt(rows(SOURCE, 1000, 3)[0] * torch.tensor([1, 1, 1, 2, 2]))  # noise that the model ignores
    for data, message in ((ood, "out of distribution"), (missing, "NaN"), (X[:0], "no rows|empty")):
        with pytest.raises(ValueError, match=message):
            wrapped.adapt(data)


@pytest.mark.parametrize("shares", [[1, 2, 7], TARGET.numpy(), {2: 7, 0: 1, 1: 2}, pd.Series([7, 2, 1], [2, 1, 0])])
def test_forms_of_class_shares(bare, shares):
    assert_close(bare.adapt(class_shares=shares).class_shares_, TARGET)


@pytest.mark.parametrize("shares", [[0.8, 0.1, 0.1], TARGET, {0: 8, 1: 1, 2: 1}, pd.Series([8, 1, 1])])
def test_shares_in_place_of_data_are_refused(bare, shares):
    with pytest.raises(cl.CapsaError, match=r"adapt\(class_shares="):
        bare.adapt(shares)


def test_a_share_of_zero_rules_a_class_out(wrapped):
    out = wrapped.adapt(class_shares=[1, 1, 0])(X)
    assert (out.prediction[:, 2] == 0).all() and out.epistemic.isfinite().all()


@pytest.mark.parametrize(
    "shares",
    [
        None,
        0.3,
        "abc",
        [1, 2],
        [1, -1, 1],
        [0, 0, 0],
        [1, 0, 0],
        [1, torch.nan, 1],
        {0: 1, 1: 1},
        dict.fromkeys("abc", 1),
    ],
)
def test_bad_class_shares_are_refused(bare, shares):
    with pytest.raises(cl.CapsaError, match="class_shares"):
        bare.adapt(class_shares=shares)


@pytest.mark.parametrize(
    ("options", "x", "y", "message"),
    [
        ({"task": "regression"}, X[:60], X[:60, :3], "'regression'"),
        ({"task": "multilabel"}, X[:60], (X[:60, :3] > 0).float(), "'multilabel'"),
        ({"class_dim": -1}, X[:120].view(30, 4, 5), Y[:120].view(30, 4), "tokens or pixels"),
        ({}, X[Y == 2][:25], Y[Y == 2][:25], "lack a class"),
    ],
)
def test_other_tasks_are_refused(options, x, y, message):
    wrapped = cl.CalibrationWrapper(bayes(SOURCE), **options).fit(validation=(x, y))
    assert wrapped.class_shares_ is None
    with pytest.raises(ValueError, match=message):
        wrapped.adapt(x)


def test_it_needs_a_calibrated_fit():
    wrapped = cl.wrap(bayes(SOURCE))
    with pytest.raises(cl.NotFittedError, match="not fitted"):
        wrapped.adapt(X)
    with pytest.raises(cl.NotFittedError, match="validation="):
        wrapped.fit(rows(SOURCE, 100, 0)).adapt(X)


def test_the_summary_claims_no_nll_for_rows_of_one_class():
    wrapped = cl.CalibrationWrapper(nn.Linear(4, 1), task="binary").fit(validation=(torch.randn(50, 4), torch.ones(50)))
    assert "nothing to learn" in wrapped.summary() and "NLL" not in wrapped.summary()
