"""A vocabulary's tail, taken as one class, against a plain average over draws of every class."""

import pytest
import torch
from torch.testing import assert_close

from capsa_like._core.predictive import GaussianOutputs, split_uncertainty
from capsa_like._kernel.covariance import EigenCovariance, matched_normal
from capsa_like._likelihoods.classification import Categorical
from capsa_like._runtime import budgets

CLASSES = 300


@pytest.fixture(autouse=True)
def small_vocabulary(monkeypatch):
    monkeypatch.setattr(budgets, "INTEGRATED_CLASSES", 100)


def result(mean, std, draws=2000):
    normal = matched_normal(draws, CLASSES, torch.Generator(mean.device).manual_seed(0)).to(mean)
    return split_uncertainty(
        GaussianOutputs(mean, EigenCovariance(None, std, std.new_ones(())), normal, cost=draws), Categorical()
    )


@pytest.mark.parametrize("width", [0.01, 0.7, 1.5, 6])
def test_it_is_that_of_drawing_every_class(width):
    mean = torch.randn(4, CLASSES) * torch.tensor([[0.0], [1], [3], [6]])
    std = width * (0.5 + torch.rand(4, CLASSES) / 2)
    p = (mean + std * torch.randn(8000, 4, CLASSES)).double().softmax(2)
    aleatoric, total = torch.special.entr(p).sum(2).mean(0), torch.special.entr(p.mean(0)).sum(1)
    out = result(mean, std).to(torch.float64)
    assert_close([out.aleatoric, out.epistemic], [aleatoric, total - aleatoric], rtol=0.06, atol=1e-7)
    assert (out.prediction - p.mean(0)).abs().sum(1).max() < 0.02 + width / 20
    assert_close(out.prediction.sum(1), torch.ones(4, dtype=torch.float64), atol=1e-5, rtol=0)
    assert width > 1 or (out.prediction_std / p.std(0)).log().abs().max() < 0.15


def test_a_tail_that_is_ruled_out_adds_nothing_and_a_nan_stays_in_its_row():
    mean, std = torch.randn(3, CLASSES), torch.ones(3, CLASSES, requires_grad=True)
    mean[0, 5:], mean[1, 7] = -torch.inf, torch.nan
    out = result(mean, std, 100)
    assert not out.prediction[0, 5:].any() and out.total[0] < torch.tensor(5.0).log()
    assert out.total.isnan().tolist() == [False, True, False]
    assert torch.autograd.grad(out.epistemic[2], std)[0][2].isfinite().all()
