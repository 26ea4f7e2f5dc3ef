"""One held-out set for both `wrap` and a rule."""

import pytest
import torch
from populations import assert_rate, covered
from problems import WRAPPERS, in_turn, new_rows, problem
from torch import nn

import capsa_like as cl


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_rules_refuse_the_rows_that_alone_defined_in_distribution(task, tmp_path):
    (model, train, labels), (x, y), (new, targets) = problem(task), new_rows(task), new_rows(task, seed=3)
    cl.wrap(model).fit(validation=(x, y)).save(tmp_path / "wrapper")
    wrapped, index = cl.load(tmp_path / "wrapper", model), torch.randperm(200)[:150]
    for fit in (cl.ConformalRule().fit, cl.NoveltyRule().fit, lambda out, _: cl.DriftMonitor().fit(out)):
        with pytest.raises(cl.CapsaError, match="from these very rows"):
            fit(wrapped.predict(x[index], batch_size=7), y[index])
        assert fit(wrapped(new), targets).summary()
    assert cl.ConformalRule().fit(cl.wrap(model).fit(train, labels, validation=(x, y))(x), y).summary()


def test_inputs_that_repeat_by_nature_are_not_taken_for_reused():
    model, (x, y) = problem()[0], new_rows(count=300)
    for _ in range(5):
        first, second = (torch.rand(2, 200) ** 4 * 300).long()
        wrapped = cl.wrap(model).fit(validation=(x[first], y[first]))
        assert cl.NoveltyRule().fit(wrapped(x[second])).threshold_ > 0


@pytest.mark.slow
def test_intervals_cover_when_the_noise_was_fitted_to_the_same_rows():
    model, rates = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)), []

    def rows(count):
        x = torch.randn(count, 8)
        return x, model(x).detach() + x[:, :1].exp() * torch.randn(count, 1)

    train, (new, targets) = rows(200), rows(4000)
    for x, y in (rows(200) for _ in range(20)):
        wrapped = cl.CalibrationWrapper(model, method="noise").fit(*train, validation=(x, y))
        rates.append(covered(cl.ConformalRule().fit(wrapped(x), y)(wrapped(new)), targets).float().mean())
    assert_rate(rates, 0.9, 0.92)


def test_validation_takes_several_inputs_as_the_training_data_does():
    model, (a, b), y = nn.Bilinear(4, 4, 3), torch.randn(2, 120, 4), torch.arange(120) % 3
    nested, flat = (
        cl.wrap(model).fit((a[:60], b[:60]), y[:60], validation=validation)(a, b)
        for validation in (((a[60:], b[60:]), y[60:]), (a[60:], b[60:], y[60:]))
    )
    assert nested.novelty.equal(flat.novelty)


def test_new_rows_are_told_from_reused_ones_where_the_noise_is_unknown():
    x, new = torch.randn(2, 200, 4)
    wrapped = cl.NoveltyWrapper(problem("regression")[0], task="regression").fit(validation=x)
    assert cl.NoveltyRule().fit(wrapped(new))(wrapped(new)).sum() == 9
    with pytest.raises(cl.CapsaError, match="from these very rows"):
        cl.NoveltyRule().fit(wrapped(x))


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        *in_turn(["laplace", "bootstrap", "dropout", "listed", "wrap"], ["classification", "regression"]),
        ("dropout", "regression"),
    ],
)
def test_rules_refuse_the_training_rows_and_the_results_of_another_fit(task, kind):
    model, (x, y), new = problem(task)[0], new_rows(task, 400), new_rows(task, seed=3)[0]
    make = WRAPPERS.get(kind, cl.wrap)
    wrapped = make(model).fit(list(zip(x.split(50), y.split(50), strict=True)))
    with pytest.raises(cl.CapsaError, match="these very rows, as its training data"):
        cl.ConformalRule().fit(cl.cat(map(wrapped, x[:150].split(7))), y[:150])
    rule, other = cl.NoveltyRule().fit(wrapped(new)), make(model).fit(x[:200], y[:200])
    assert rule(wrapped(new)[:5].cpu()).shape == (5,) and rule(cl.cat([wrapped(new), other(new)])).shape == (400,)
    if task == "regression" or kind not in ("dropout", "listed"):  # which learn nothing from a classifier's rows
        with pytest.raises(cl.CapsaError, match="another fit"):
            rule(other(new))


def test_thirty_rows_are_recognised_and_new_ones_never_are():
    model = problem()[0]
    for seed in range(10, 16):
        wrapped = cl.wrap(model).fit(validation=(calibration := new_rows(count=30, seed=seed)))
        with pytest.raises(cl.CapsaError, match="these very rows"):
            cl.NoveltyRule().fit(wrapped(calibration[0]))
        assert all(cl.NoveltyRule().fit(wrapped(torch.randn(count, 4))) for count in (20, 300, 3000))


def test_laplace_on_held_out_rows_alone_lends_them_to_a_set_but_not_to_a_novelty_rule():
    x, y = new_rows()
    calibration = cl.LaplaceWrapper(problem()[0]).fit(validation=(x, y))(x)
    assert cl.ConformalRule().fit(calibration, y).summary()
    for unusable in (cl.NoveltyRule(), cl.DriftMonitor()):
        with pytest.raises(cl.CapsaError, match="these very rows"):
            unusable.fit(calibration)


def test_masks_keep_their_guarantee_on_the_rows_that_calibrated_many_labels():
    model, missed = nn.Linear(6, 40).requires_grad_(False), []
    model.weight.data, model.bias.data = 0.5 * torch.randn(40, 6), torch.full((40,), -6.0)

    def rows(count):
        return (x := torch.randn(count, 6)), (0.7 * model(x)).sigmoid().bernoulli()

    for _ in range(8):
        calibration, (x, y) = rows(300), rows(2000)
        wrapped = cl.CalibrationWrapper(model, task="multilabel").fit(validation=calibration)
        marked = cl.RiskRule(0.1).fit(wrapped(calibration[0]), calibration[1])(wrapped(x))
        missed.append(((y * ~marked).sum(1) / y.sum(1)).nanmean())
    assert 0.05 < sum(missed) / 8 < 0.125
