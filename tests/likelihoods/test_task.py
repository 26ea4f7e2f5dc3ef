"""The inferred task does not depend on the order of the rows, and outputs that mean something else are reported."""

import pytest
import torch
from problems import WRAPPERS, Then, problem
from torch import nn

from capsa_like import CapsaError, CapsaWarning, LaplaceWrapper


@pytest.fixture(params=["laplace", "bootstrap", "dropout", "listed"])
def wrap(request):
    return WRAPPERS[request.param]


def linear(weight, bias=0.0):
    """Returns x * weight + bias."""
    model = nn.Sequential(nn.Dropout(1e-3), nn.Linear(1, len(weight)))
    model[1].weight.data, model[1].bias.data = torch.tensor(weight)[:, None], torch.full((len(weight),), bias)
    return model.eval()


X = torch.linspace(-1, 1, 600)[:, None]


@pytest.mark.parametrize(
    ("model", "y", "task"),
    [
        (linear([0.5], 0.25), X.relu(), "regression"),
        (linear([2.0], 1.5), (2 * X + 1.5).relu().round().long(), "regression"),
        (linear([2.0], 3.0), (2 * X + 3).round(), "regression"),
        (linear([-5.0, 5.0]), torch.cat([X < 0.5, X > 0], 1), "multilabel"),
    ],
)
def test_sorted_targets(wrap, model, y, task):
    assert wrap(model).fit(X, y)(X).task == task


def test_a_generator_that_overturns_the_task_asks_for_it():
    with pytest.raises(CapsaError, match="batch 3 .* Pass task"):
        LaplaceWrapper(linear([0.5], 0.25)).fit(zip(X.split(100), X.relu().split(100), strict=True))


def test_least_squares_on_labels_is_not_given_a_sigmoid(wrap):
    with pytest.raises(CapsaError, match="as they are"):
        wrap(linear([0.75], 0.5)).fit(X, X > 0)


def test_a_forgotten_scaler_is_refused():
    model, x, y = problem("regression")
    with pytest.raises(CapsaError, match="different units"):
        LaplaceWrapper(model).fit(x, 200 + 5 * y)
    with pytest.warns(CapsaWarning, match="different scales"):
        LaplaceWrapper(model, task="regression").fit(x, 200 + 5 * y)


@pytest.mark.parametrize(("second", "unit"), [(torch.sqrt, 30), (torch.sqrt, 5), (torch.log, 30)])
def test_a_second_output_that_is_not_a_variance_is_refused(wrap, second, unit):
    model, x, y = problem("heteroscedastic")
    with pytest.raises(CapsaError, match="as a (standard deviation|log variance)"):
        wrap(Then(model, lambda out: (unit * out[0], second(unit**2 * out[1])))).fit(x, unit * y)


@pytest.mark.filterwarnings("ignore:Only 2 of the 8 classes")
def test_features_in_place_of_logits_are_reported(wrap):
    with pytest.warns(CapsaWarning, match="8 outputs, the labels use 2"):
        wrap(linear([0.1] * 8)).fit(X, (X[:, 0] > 0).long())


@pytest.mark.parametrize(
    ("kind", "outputs", "label", "row"),
    [("laplace", 1, 2, 500), ("bootstrap", 2, -1, 3), ("dropout", 1, -1, 500), ("listed", 2, 2, 3)],
)
def test_a_stray_label_does_not_turn_labels_into_a_regression(kind, outputs, label, row):
    y = (X > 0).long().repeat(1, outputs)
    y[row] = label
    with pytest.raises(CapsaError, match=f"{label}.* ambiguous"):
        WRAPPERS[kind](linear([2.0] * outputs)).fit(X, y)


@pytest.mark.parametrize(("low", "high"), [(0, 3), (2, 4), (-5.0, 0.5)])
def test_two_values_are_not_taken_for_a_regression(low, high):
    with pytest.raises(CapsaError, match=f"only the values {low:g} and {high:g}"):
        WRAPPERS["laplace"](linear([2.0])).fit(X, torch.where(X > 0, high, low))
