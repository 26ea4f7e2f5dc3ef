"""Metrics of selective prediction, of each class, and with rows that are out of scope."""

import math

import pytest
import torch
from populations import population
from problems import new_rows, problem
from sklearn import metrics

import capsa_like as cl


@pytest.mark.parametrize("ties", [False, True])
def test_augrc_and_coverage_at_a_risk(ties):
    out, y = (part[:500] for part in population("classification", ties=ties))
    top, right = out.logits.amax(1).cpu(), (out.logits.argmax(1) == y).cpu()
    actual, accuracy = cl.evaluate(out, y, risk=0.08), float(right.double().mean())
    auroc = metrics.roc_auc_score(right, top)  # equation 7 of Traub et al.
    assert actual["augrc"] == pytest.approx((1 - auroc) * accuracy * (1 - accuracy) + (1 - accuracy) ** 2 / 2)
    shares = [(top >= t).double().mean() for t in top if (~right)[top >= t].double().mean() <= 0.08]
    assert actual["coverage_at_risk"] == pytest.approx(max(shares)) and 0 < max(shares) < 1


@pytest.mark.parametrize(("task", "shape"), [("classification", ()), ("multilabel", (3,))])
def test_each_class_against_scikit_learn(task, shape):
    out, y = (part[:300].to("cpu") for part in population(task, shape))
    actual = cl.evaluate(out, y, per_class=True)
    expected = metrics.precision_recall_fscore_support(y, out.logits > 0 if shape else out.logits.argmax(1))
    for name, values in zip(("precision", "recall", None, "support"), expected, strict=True):
        assert not name or [actual[f"{name}_{k}"] for k in range(3)] == pytest.approx(values)
    positive = y[:, 1] == 1 if shape else y == 1
    assert actual["nll_1"] == pytest.approx(float(-out.prediction[positive, 1].log().mean()), rel=1e-4)
    assert actual["ece_1"] < 0.3 and math.isnan(cl.evaluate(out[~positive], y[~positive], per_class=True)["recall_1"])


def test_each_output_of_a_regression():
    out, y = (part[:300] for part in population("regression", (2,)))
    rmse = (out.prediction - y)[:, 1].square().mean().sqrt()
    assert cl.evaluate(out, y, per_class=True)["rmse_1"] == pytest.approx(float(rmse))


@pytest.mark.parametrize(("task", "shape"), [("classification", ()), ("classification", (4,)), ("multilabel", (2,))])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_out_of_scope_is_wrong_and_missing_is_left_out(task, shape, dtype):
    out, y = (part[:200] for part in population(task, shape))
    marked = y.to(dtype, copy=True)
    marked[:50], marked[50:100] = cl.OUT_OF_SCOPE, -100
    actual, in_scope = cl.evaluate(out, marked), cl.evaluate(out[100:], y[100:])
    assert actual["accuracy"] == pytest.approx(in_scope["accuracy"] * 2 / 3) and actual["nll"] == pytest.approx(
        in_scope["nll"]
    )
    assert cl.evaluate(out, y.to(torch.uint8)) == cl.evaluate(out, y)


def test_compare_counts_them_too():
    (model, x, y), (new, labels) = problem(), new_rows()
    labels[:100] = cl.OUT_OF_SCOPE
    wrapped = cl.LaplaceWrapper(model).fit(x, y)
    accuracy = (wrapped(new).logits.argmax(1) == labels).double().mean().item()
    assert cl.compare({"Laplace": wrapped}, (new, labels), batch_size=50)["Laplace"]["accuracy"] == pytest.approx(
        accuracy
    )


def test_each_quantile_has_its_own_loss_alone():
    out = cl.decompose(torch.randn(1, 50, 2), task=cl.QuantileLoss([0.1, 0.9]))
    actual = cl.evaluate(out, torch.randn(50), per_class=True)
    assert actual.keys() == {"pinball", "below_0.1", "below_0.9", "pinball_0", "pinball_1"}
    assert actual["pinball"] == pytest.approx((actual["pinball_0"] + actual["pinball_1"]) / 2)
