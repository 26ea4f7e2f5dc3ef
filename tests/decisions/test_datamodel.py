import pickle

import pytest
import torch
import torch.nn.functional as F
from problems import assert_same
from torch import nn
from torch.testing import assert_close

from capsa_like import BootstrapWrapper, CapsaError, Datamodel


def test_the_uncertainty_has_the_variance_of_dirichlet_weights():
    coefficients, bias = 0.01 * torch.randn(50, 3) + 0.02, torch.tensor([-1.0, 0, 2])
    out = Datamodel(coefficients, bias).uncertainty(n_draws=4000)
    p, variance = (coefficients.sum(0) + bias).sigmoid(), 50 * 50 / 51 * coefficients.var(0, correction=0)
    assert out.task == "binary" and list(out.components) == ["bootstrap"]
    assert_close(out.prediction, p, atol=2e-3, rtol=0)
    assert_close(out.epistemic, p * (1 - p) * variance / 2, rtol=0.08, atol=0)


def test_fitted_on_a_linear_bootstrap_it_gives_that_bootstrap():
    model, x, y = nn.Linear(2, 1), torch.randn(30, 2), torch.randint(2, (30,))
    wrapped = BootstrapWrapper(model, method="influence", n_members=60, prior_precision=1, seed=3).fit(x, y)
    datamodel = Datamodel.fit(wrapped.example_weights_, wrapped.sample(x)[..., 0], penalty=0)
    assert_same(pickle.loads(pickle.dumps(datamodel)).uncertainty(60, seed=3), wrapped(x))


def test_fit_is_ridge_regression_with_a_free_bias():
    masks, margins = torch.rand(40, 60) < 0.5, torch.randn(40, 2).double()
    datamodel = Datamodel.fit(masks.numpy(force=True), margins, penalty=3)
    design = F.pad(masks.double(), (0, 1), value=1.0)
    expected = torch.linalg.solve(
        design.T @ design + torch.diag(F.pad(torch.full((60,), 3.0), (0, 1))), design.T @ margins
    )
    assert_close((datamodel.coefficients, datamodel.bias), (expected[:-1], expected[-1]))
    assert_close(datamodel(masks), design @ expected)


def test_the_automatic_penalty_keeps_a_signal_and_drops_noise():
    weights, true = torch.randn(150, 100).exp(), torch.randn(100)
    datamodel = Datamodel.fit(weights, torch.stack([weights @ true + 1, torch.randn(150)], 1))
    assert_close(datamodel.coefficients[:, 0], true, atol=1e-3, rtol=0)
    assert datamodel(torch.randn(500, 100).exp())[:, 1].std() < 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Datamodel(torch.ones(3, 50), torch.ones(3)), r"\(training examples, rows\)"),
        (lambda: Datamodel(torch.ones(5, 1), [torch.nan]), "NaN"),
        (lambda: Datamodel.fit(torch.rand(9, 5), torch.ones(8, 2)), r"\(9, 5\) and \(8, 2\)"),
        (lambda: Datamodel.fit(torch.ones(9, 5), torch.ones(9, 2)), "same weights"),
        (lambda: Datamodel(torch.ones(5, 2), [0, 0])(torch.ones(4)), "5 examples"),
        (lambda: Datamodel(torch.ones(5, 2), [0, 0]).uncertainty(1), "n_draws"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(CapsaError, match=message):
        call()
