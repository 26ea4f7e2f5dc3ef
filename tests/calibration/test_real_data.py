"""Calibration on rows as people have them: skewed, few, dependent, or given as training data."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import capsa_like as cl


def gaussian_classes(sharpness=1.0, classes=8, width=64):
    """The Bayes classifier of Gaussian classes with its logits times `sharpness`, and a source of rows."""
    means, model = 0.25 * torch.randn(classes, width), nn.Linear(width, classes).requires_grad_(False)
    model.weight.data, model.bias.data = sharpness * means, -sharpness * means.square().sum(1) / 2

    def rows(count, mix=None):
        y = torch.multinomial(torch.ones(classes) if mix is None else mix, count, replacement=True)
        return means[y] + torch.randn(count, width), y

    return model, rows


def nll_ratio(wrapped, right_logits, x, y):
    return float(F.cross_entropy(wrapped(x).logits, y) / F.cross_entropy(right_logits, y))


@pytest.mark.parametrize(("classes", "sort"), [(8, False), (8, True), (60, False)])
def test_the_class_mix_is_learnt_as_bayes_rule_gives_it(classes, sort):
    (model, rows), mix = gaussian_classes(classes=classes), torch.logspace(0, -1.7, classes)
    (inputs, labels), (x, y) = rows(1000, mix), rows(4000, mix)
    order = labels.argsort() if sort else slice(None)
    wrapped = cl.CalibrationWrapper(model).fit(validation=(inputs[order], labels[order]))
    assert wrapped.method_ == "class_mix" and nll_ratio(wrapped, model(x) + mix.log(), x, y) < 1.03


def test_a_class_weighted_segmenter_reports_the_true_area():
    def rows(count):
        mask = (torch.rand(count, 24, 24) < 0.02).long()
        return 2.0 * mask[:, None] + torch.randn(count, 1, 24, 24), mask

    model, (images, masks) = nn.Conv2d(1, 2, 1), rows(100)
    model.weight.data.zero_()[1], model.bias.data.zero_()[1] = 2.0, -2.0  # the optimum if both classes were as common
    wrapped = cl.CalibrationWrapper(model, class_dim=1).fit(validation=rows(20))
    assert float(wrapped(images).prediction[:, 1].sum() / masks.sum()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("method", ["auto", "class_mix", "temperature"])
def test_a_class_that_the_validation_rows_lack_keeps_its_odds(method):
    model, rows = gaussian_classes()
    x, y = rows(4000)
    wrapped = cl.CalibrationWrapper(model, method=method).fit(validation=rows(600, torch.arange(8.0).clamp(max=1)))
    assert nll_ratio(wrapped, model(x), x, y) < 1.03


@pytest.mark.parametrize("outputs", [1, 2])
def test_rows_without_a_positive_change_nothing(outputs):
    model, x = nn.Linear(1, outputs), torch.randn(80, 1)
    model.weight.data.zero_()[-1], model.bias.data.zero_()[-1] = 2.0, -5.0
    wrapped = cl.CalibrationWrapper(model, method="temperature", task="binary" if outputs == 1 else None)
    out = wrapped.fit(validation=(x, torch.zeros(80)))(x)
    torch.testing.assert_close(out.prediction[:, -1], model(x)[:, -1].sigmoid().detach())


def test_few_rows_do_a_right_model_no_harm():
    model, rows = gaussian_classes(classes=3, width=16)
    x, y = rows(4000)
    ratios = [nll_ratio(cl.CalibrationWrapper(model).fit(validation=rows(25)), model(x), x, y) for _ in range(8)]
    assert sum(ratios) / 8 < 1.02


@pytest.mark.parametrize("sharpness", [1e-5, 1e5])
def test_logits_of_any_size(sharpness):
    model, rows = gaussian_classes(sharpness)
    x, y = rows(4000)
    assert nll_ratio(cl.wrap(model).fit(rows(300), validation=rows(600)), model(x) / sharpness, x, y) < 1.02


@pytest.mark.parametrize(
    ("shuffled", "noise", "gain"), [(False, 0.1, 0), (True, 0.1, 0), (True, 0.4, 0), (True, 0.1, 0.5)]
)
def test_near_copies_count_as_one_row(shuffled, noise, gain):
    model, rows = gaussian_classes()
    (inputs, labels), (x, y) = rows(70), rows(4000)
    order = torch.randperm(420) if shuffled else torch.arange(420)
    copies = inputs.repeat_interleave(6, 0) + noise * torch.randn(420, 64)
    views = copies * (gain * torch.randn(420, 1)).exp(), labels.repeat_interleave(6)
    wrapped = cl.wrap(model).fit(validation=(views[0][order], views[1][order]))
    assert nll_ratio(wrapped, model(x), x, y) < 1.05 and (wrapped(x).novelty > 3).float().mean() < 0.15


def test_labelled_training_rows_soften_an_overconfident_model():
    model, rows = gaussian_classes(3.0)
    x, y = rows(4000)
    wrapped = cl.wrap(model).fit(*rows(400))
    assert nll_ratio(wrapped, model(x) / 3, x, y) < 1.06 and "overconfident" in wrapped.summary()


class Noisy(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 1.5 * torch.randn_like(self.x[row]), self.y[row]


@pytest.mark.parametrize("flaw", ["wrong labels", "augmentation", "underconfidence"])
def test_other_flaws_of_the_training_rows_leave_the_model_alone(flaw):
    model, rows = gaussian_classes(0.5 if flaw == "underconfidence" else 1.0)
    x, y = rows(1000)
    y = y.where(torch.rand(1000) > 0.15, torch.randint(8, (1000,))) if flaw == "wrong labels" else y
    data = DataLoader(Noisy(x, y), 250) if flaw == "augmentation" else (x, y)
    assert cl.CalibrationWrapper(model, required=False).fit(data).method_ is None


@pytest.mark.parametrize("given_as", ["validation", "data"])
def test_overdispersed_counts_get_the_negative_binomials_variance(given_as):
    model = nn.Linear(1, 1).requires_grad_(False)
    model.weight.data.fill_(0.7), model.bias.data.fill_(2.0)
    x = torch.randn(2000, 1)
    counts = torch.distributions.NegativeBinomial(2.0, logits=model(x) - torch.tensor(2.0).log())
    y = counts.sample()
    out = cl.CalibrationWrapper(model, task="count", required=False).fit(**{given_as: (x, y)})(x)
    torch.testing.assert_close(out.aleatoric, counts.variance, rtol=0.25, atol=0)
    assert cl.evaluate(out, y)["nll"] == pytest.approx(-float(counts.log_prob(y).mean()), abs=0.01)


@pytest.mark.parametrize("make", [cl.wrap, cl.CalibrationWrapper])
def test_fitted_noise_does_not_narrow_the_interval_of_an_ood_row(make):
    model = nn.Linear(3, 1)

    def rows(count):
        x = torch.randn(count, 3)
        return x, model(x).detach() + (-0.6 * x[:, :1]).exp() * torch.randn(count, 1)

    wrapped, x = make(model).fit(rows(1000), validation=rows(600)), rows(300)[0]
    assert wrapped.method_ == "noise"
    assert wrapped(x + torch.tensor([7.0, 0, 0])).total.median() > wrapped(x).total.median()


def test_overlapping_windows_invent_no_uneven_noise():
    def windows(count):
        """Of a random walk that is pulled back to 0, whose noise is even."""
        shocks, decay = torch.randn(count + 130), 0.9 ** torch.arange(100.0).flip(0)
        table = (shocks.unfold(0, 100, 1) @ decay).unfold(0, 30, 1)[:count]
        return table[:, :20], table[:, 20:]

    model = nn.Linear(20, 10, bias=False)
    model.weight.data.zero_()[:, -1] = 0.9 ** torch.arange(1.0, 11)
    methods = [cl.CalibrationWrapper(model).fit(windows(500), validation=windows(300)).method_ for _ in range(4)]
    assert methods.count("noise") <= 1


def test_validation_targets_in_another_coding_are_refused():
    (model, rows), line = gaussian_classes(), nn.Linear(64, 1).requires_grad_(False)
    (x, y), (new, labels) = rows(300), rows(300)
    with pytest.raises(cl.CapsaError, match="Number the classes"):
        cl.wrap(model).fit(x, y, validation=(new, (labels + 1) % 8))
    logs = line(x) + 0.1 * torch.randn(300, 1)
    with pytest.raises(cl.CapsaError, match="Scale the validation"):
        cl.wrap(line).fit(x, logs, validation=(new, 1000 * line(new).exp()))


def test_a_series_of_targets_in_another_order_is_refused():
    pandas, (model, rows) = pytest.importorskip("pandas"), gaussian_classes()
    x, y = (part.numpy(force=True) for part in rows(100))
    with pytest.raises(cl.CapsaError, match="different orders"):
        cl.LaplaceWrapper(model).fit(pandas.DataFrame(x), pandas.Series(y)[::-1])
