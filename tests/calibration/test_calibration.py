"""Calibration, against SciPy, scikit-learn and problems whose truth is known."""

import pytest
import torch
import torch.nn.functional as F
from problems import Then, listed, new_rows, problem, quietly
from scipy.optimize import minimize_scalar
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

import capsa_like as cl


def scaled(width, gain, shift=0.0):
    """A model whose inputs are the true logits."""
    model = nn.Linear(width, width)
    model.weight.data, model.bias.data = gain * torch.eye(width), shift + torch.zeros(width)
    return model


def labelled(*shape):
    logits = 2 * torch.randn(shape)
    return logits, torch.distributions.Categorical(logits=logits).sample()


def best_gain(draws, y):
    def nll(gain):
        return float(F.nll_loss((gain * draws).log_softmax(-1).logsumexp(0), y))

    return minimize_scalar(nll, bounds=(0.05, 5), method="bounded").x


@pytest.mark.parametrize(("classes", "rtol"), [(5, 0.003), (400, 0.02)])
def test_a_temperature_is_scipys_and_keeps_every_class(classes, rtol):
    model, (x, y) = scaled(classes, 3), labelled(2000, classes)
    out = cl.CalibrationWrapper(model, method="temperature").fit(validation=(x, y))(x)
    gain = (out.logits[:, 0] - out.logits[:, 1]).std() / (3 * (x[:, 0] - x[:, 1]).std())
    assert float(gain) == pytest.approx(best_gain(3 * x[None], y), rel=rtol)
    assert out.prediction.argmax(1).equal(x.argmax(1)) and not out.epistemic.any()


def test_an_ensembles_temperature_is_that_of_its_mean():
    members, (x, y) = [scaled(4, 3, 4 * torch.randn(4)) for _ in range(3)], labelled(2000, 4)
    draws = torch.stack([member(x) for member in members]).detach()
    out = cl.CalibrationWrapper(cl.EnsembleWrapper(members), method="temperature").fit(validation=(x, y))(x)
    expected = cl.decompose(best_gain(draws, y) * draws)
    assert_close([out.prediction, out.epistemic], [expected.prediction, expected.epistemic], atol=3e-3, rtol=0)


@pytest.mark.parametrize("labels", [1, 3])
def test_each_binary_label_gets_platts_scale_and_shift(labels):
    x = 2 * torch.randn(6000, labels)
    y, model = x.sigmoid().bernoulli(), scaled(labels, torch.linspace(0.5, 2, labels), torch.linspace(1, -1, labels))
    out = cl.CalibrationWrapper(model, method="temperature").fit(validation=(x, y))(x)
    for label in range(labels):
        logits, targets = model(x).detach()[:, label, None].cpu(), y[:, label].cpu()
        expected = LogisticRegression(C=1e6).fit(logits, targets).predict_proba(logits)[:, 1]
        assert_close(out.prediction[:, label], torch.tensor(expected).float(), atol=0.01, rtol=0)


def test_tokens_without_a_label_and_masked_classes_play_no_part():
    (x, y), model = labelled(300, 6, 4), scaled(4, 3)
    y[:, 4:] = -100
    masked = Then(model, lambda z: F.pad(z, (0, 1), value=-torch.inf))
    out = cl.CalibrationWrapper(masked, class_dim=-1).fit(validation=(x, y))(x)
    gain = best_gain(3 * x[:, :4].reshape(1, -1, 4), y[:, :4].flatten())
    assert_close(out.prediction, F.pad((3 * gain * x).softmax(-1), (0, 1)), atol=3e-3, rtol=0)


def test_rows_without_an_error_give_finite_logits():
    x = torch.randn(60, 3)
    out = cl.CalibrationWrapper(scaled(3, 5), method="temperature").fit(validation=(x, x.argmax(1)))(x)
    assert out.logits.isfinite().all() and out.total.mean() > 1e-3


def clusters(count, classes=4):
    """The first inputs are noisy logits, and the others show the class clearly."""
    y = torch.randint(classes, (count,))
    return torch.cat([gap * F.one_hot(y, classes) + torch.randn(count, classes) for gap in (1, 4)], 1), y


def ignoring(classes):
    model = nn.Linear(2 * classes, classes)
    model.weight.data, model.bias.data = torch.eye(classes, 2 * classes), torch.zeros(classes)
    return model


@pytest.mark.parametrize("given", ["labels", "held-out rows alone", "a lone logit", "members"])
def test_neighbours_use_what_the_last_layer_ignores(given):
    classes = 2 if given == "a lone logit" else 4
    model, (train, held_out, test) = ignoring(classes), (clusters(500, classes) for _ in range(3))
    if given == "a lone logit":
        model = nn.Linear(4, 1, bias=False)
        model.weight.data = torch.tensor([[-1.0, 1, 0, 0]])
    wrapped = cl.CalibrationWrapper(listed(model) if given == "members" else model)
    wrapped.fit(*() if given == "held-out rows alone" else train, validation=held_out)
    assert wrapped.method_ == "neighbours" and cl.evaluate(wrapped(test[0]), test[1])["accuracy"] > 0.97


def test_the_evidence_leaves_the_posteriors_spread_alone():
    train, held_out = clusters(300), clusters(300)
    spreads = [
        cl.CalibrationWrapper(cl.LaplaceWrapper(ignoring(4)), method=method)
        .fit(*train, validation=held_out)
        .sample(train[0])
        .std(0)
        for method in ("temperature", "neighbours")
    ]
    assert_close(*spreads, rtol=1e-3, atol=1e-5)


def test_a_class_too_rare_for_a_centre_keeps_its_odds():
    (x, y), held_out, test = clusters(600), clusters(300), clusters(50)[0]
    chosen = (y < 3) | ((y == 3).cumsum(0) < 5)
    outs = [
        quietly(cl.CalibrationWrapper(ignoring(4), method=method).fit, x[chosen], y[chosen], validation=held_out)(test)
        for method in ("temperature", "neighbours")
    ]
    top = test[:, :3].argmax(1, keepdim=True)
    assert_close(*(out.logits[:, 3:] - out.logits.gather(1, top) for out in outs), atol=1e-4, rtol=0)


def test_auto_does_no_harm_to_a_calibrated_model():
    changes, methods = [], set()
    for _ in range(8):
        (x, y), wrapped = labelled(4000, 5), cl.CalibrationWrapper(scaled(5, 1))
        methods.add(wrapped.fit(*labelled(300, 5), validation=labelled(100, 5)).method_)
        changes.append(F.nll_loss(wrapped(x).logits, y) - F.cross_entropy(x, y))
    assert "none" in methods and torch.stack(changes).mean() < 0.015


def noisy(count, uneven=True):
    x = 2 * torch.rand(count, 3) - 1
    std = torch.cat([(1.2 * x[:, 2:]).exp() if uneven else 1 + 0 * x[:, 2:], 0.1 + 0 * x[:, 2:]], 1)
    return x, x[:, :2] + std * torch.randn(count, 2), std


def exact_mean():
    model = nn.Linear(3, 2)
    model.weight.data, model.bias.data = torch.eye(2, 3), torch.zeros(2)
    return model


@pytest.mark.parametrize("alone", [False, True])
def test_the_noise_follows_the_input(alone):
    wrapped, (x, _, std) = cl.wrap(exact_mean()), noisy(500)
    wrapped.fit(*() if alone else noisy(2000)[:2], validation=noisy(2000)[:2])
    out = wrapped(x)
    assert wrapped.method_ == "noise" and out.total.equal(out.aleatoric + out.epistemic)
    assert_close(out.aleatoric.sqrt()[out.novelty < 5], std[out.novelty < 5], rtol=0.2, atol=0)
    assert wrapped(100 * x).aleatoric.max() < 2 * std.max() ** 2


def test_even_noise_stays_even():
    wrapped = cl.CalibrationWrapper(exact_mean(), method="noise")
    noise = wrapped.fit(*noisy(300, False)[:2], validation=noisy(60, False)[:2])(noisy(200)[0]).aleatoric.sqrt()
    assert (noise.std(0) / noise.mean(0) < 0.1).all()


def test_a_predicted_variance_gets_one_scale():
    model, (x, y) = problem("heteroscedastic")[0], new_rows("heteroscedastic", 500)
    wrapped = cl.CalibrationWrapper(Then(model, lambda out: (out[0], out[1] / 3)), task="heteroscedastic")
    mean, variance = model(x)
    assert_close(wrapped.fit(validation=(x, y))(x).aleatoric, variance * ((y - mean).square() / variance).mean())


def test_auto_keeps_a_stated_noise_and_leaves_poisson_counts_alone():
    (x, y, _), held_out = noisy(200), noisy(200)[:2]
    assert cl.wrap(exact_mean(), noise_std=2).fit(x, y, validation=held_out)(x).aleatoric.eq(4).all()
    counts = [(rows, torch.poisson(rows[:, :2].exp())) for rows in (x, held_out[0])]
    wrapped = cl.wrap(exact_mean(), task="count").fit(*counts[0], validation=counts[1])
    assert wrapped.method_ == "none" and wrapped(x).aleatoric.equal(wrapped(x).prediction)


@pytest.mark.parametrize(
    ("task", "method", "message"),
    [
        ("classification", "noise", "does not apply"),
        ("regression", "neighbours", "does not apply"),
        ("multilabel", "neighbours", "one label for each row"),
        ("heteroscedastic", "noise", "no variance output"),
        ("multilabel", "class_mix", "fixed set of classes"),
        ("regression", "dispersion", "does not apply"),
        ("binary", "isotonic", "'auto', 'temperature'"),
    ],
)
def test_a_method_that_does_not_suit_is_refused(task, method, message):
    model, x, y = problem(task)
    with pytest.raises(cl.CapsaError, match=message):
        cl.CalibrationWrapper(model, method=method).fit(x, y, validation=new_rows(task))
