"""The other measures against their definitions, on explicit draws and through wrappers."""

import pytest
import torch
from problems import WRAPPERS, listed, problem, quietly
from torch import nn
from torch.testing import assert_close

from capsa_like import CapsaError, DropoutWrapper, LaplaceWrapper, NoveltyRule, cat, decompose, evaluate, wrap

MEASURES = ["variance", "pairwise_kl"]


def by_definition(p, measure):
    """`aleatoric` and `epistemic` of probabilities (draws, ..., classes)."""
    if measure == "variance":
        return (p * (1 - p)).sum(-1).mean(0), p.var(0, correction=0).sum(-1)
    pairs = [(one * (one / other).log()).sum(-1) for one in p for other in p]
    return -(p * p.log()).sum(-1).mean(0), torch.stack(pairs).mean(0)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("spread", [1e-3, 3])
def test_classes_on_two_levels(measure, spread):
    draws = 6 * torch.randn(5, 2, 4) + spread * torch.randn(3, 4, 5, 2, 4)
    out, plain = (decompose(draws, sources=("a", "b"), measure=name) for name in (measure, "entropy"))
    p = draws.double().softmax(-1)
    aleatoric, epistemic = by_definition(p.flatten(0, 1), measure)
    within = torch.stack([by_definition(inner, measure)[1] for inner in p]).mean(0)
    actual = out.aleatoric, out.epistemic, out.total, out.components["b"], out.components["a"]
    expected = aleatoric, epistemic, aleatoric + epistemic, within, epistemic - within
    assert_close(actual, expected, rtol=1e-3, atol=0, check_dtype=False)
    assert torch.equal(out.prediction, plain.prediction) and out.measure == measure
    assert measure == "variance" or (out.epistemic >= plain.epistemic).all()


@pytest.mark.parametrize("measure", MEASURES)
def test_each_binary_label_is_a_problem_of_its_own(measure):
    p = (draws := torch.randn(6, 5, 3)).sigmoid()
    out = decompose(draws, task="multilabel", measure=measure)
    if measure == "variance":
        assert_close((out.epistemic, out.total), (p.var(0, correction=0), p.mean(0) * (1 - p.mean(0))))
    else:
        assert_close((out.aleatoric, out.epistemic), by_definition(torch.stack([p, 1 - p], -1), measure))


def test_a_masked_class_changes_nothing():
    draws = torch.randn(4, 5, 3)
    masked = torch.cat([draws, torch.full((4, 5, 1), -torch.inf)], -1)
    for measure in MEASURES:
        assert_close(decompose(masked, measure=measure).total, decompose(draws, measure=measure).total)


@pytest.mark.parametrize("kind", ["bootstrap", "dropout", "listed", "influence", "dropout in a list"])
def test_predict_measures_the_wrappers_own_draws(kind):
    model, x, y = problem()
    wrapped = quietly(WRAPPERS.get(kind, lambda net: DropoutWrapper(listed(net), n_samples=4))(model).fit, x, y)
    p = wrapped.sample(x[:9]).flatten(0, -3).double().softmax(-1).cpu()
    for measure in MEASURES:
        out = wrapped.predict(x[:9], batch_size=4, measure=measure)
        assert_close((out.aleatoric, out.epistemic), by_definition(p, measure), rtol=2e-3, atol=1e-7, check_dtype=False)
        assert_close(out.prediction, wrapped.predict(x[:9]).prediction)


@pytest.mark.parametrize("make", [wrap, lambda model: LaplaceWrapper(model, layers="all")])
def test_a_gaussians_variance_agrees_with_its_prediction(make):
    model, x, y = problem()
    wrapped = make(model).fit(x[:60], y[:60], validation=(x[60:], y[60:]))
    out, plain = wrapped.predict(x, measure="variance"), wrapped.predict(x)
    assert_close(out.total, 1 - plain.prediction.square().sum(1))
    assert_close(out.epistemic, plain.prediction_std.square().sum(1))
    assert_close(out.novelty, plain.novelty)
    assert "mean variance" in repr(out)


def test_pixels_in_many_chunks(monkeypatch):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Dropout(0.1), nn.Conv2d(3, 3, 1)).eval()
    x = torch.randn(6, 2, 3, 3)
    monkeypatch.setattr("capsa_like._runtime.budgets.HELD_DRAWS", 500)
    monkeypatch.setattr("capsa_like._runtime.budgets.KERNEL_CHUNK", 500)
    for kind in (DropoutWrapper, LaplaceWrapper):
        wrapped = kind(model, class_dim=1).fit(x, model(x).argmax(1))
        assert_close(
            wrapped.predict(x, measure="variance").epistemic, wrapped.predict(x).prediction_std.square().sum(1)
        )


def test_what_a_measure_cannot_do_is_refused():
    model, x, y = problem()
    draws = torch.randn(4, 50, 3)
    assert decompose(draws, task="regression", measure="variance").measure == "entropy"
    for call, message in [
        (lambda: decompose(draws, measure="kl"), "pairwise_kl"),
        (lambda: decompose(draws, task="regression", measure="pairwise_kl"), "for labels"),
        (lambda: LaplaceWrapper(model, link="probit").fit(x, y).predict(x, measure="variance"), "needs draws"),
        (lambda: cat([decompose(draws), decompose(draws, measure="variance")]), "differ"),
        (lambda: evaluate(decompose(draws), y[:50], decompose(draws, measure="variance")), "one measure"),
        (lambda: NoveltyRule().fit(decompose(draws))(decompose(draws, measure="variance")), "measure"),
    ]:
        with pytest.raises(CapsaError, match=message):
            call()
