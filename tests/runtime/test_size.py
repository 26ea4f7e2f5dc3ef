"""Work that is cut into parts to save memory gives the result of the whole."""

import numpy as np
import pytest
import torch
from problems import TASKS, WRAPPERS, Then, assert_same, problem
from torch import nn
from torch.testing import assert_close

from capsa_like import BootstrapWrapper, DropoutWrapper, LaplaceWrapper
from capsa_like._autodiff.head_jacobian import Linearised
from capsa_like._autodiff.last_layer import PositionSample
from capsa_like._runtime import budgets
from capsa_like._runtime.randomness import derive_seed


def limit(monkeypatch, values):
    monkeypatch.setattr(budgets, "ROW_GROUP", values)


def batch_sizes(module):
    sizes = []
    module.register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    return sizes


@pytest.mark.parametrize("kind", ["laplace", "bootstrap", "dropout", "listed"])
@pytest.mark.parametrize("streamed", [True, False])
def test_a_batch_with_a_large_output_is_read_in_groups_of_rows(kind, streamed, monkeypatch):
    model, x, y = problem("regression")
    expected = WRAPPERS[kind](model).fit(x, y, validation=(x[:50], y[:50]))(x)
    limit(monkeypatch, 20)
    sizes = batch_sizes(model.head)
    wrapped = WRAPPERS[kind](model).fit(iter([(x, y)]) if streamed else (x, y), validation=(x[:50], y[:50]))
    assert max(sizes) == 10
    assert_same(wrapped(x), expected)


def test_the_last_layer_of_a_large_batch_is_found_from_its_first_rows(monkeypatch):
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.Conv1d(8, 2, 5))
    x, y, sizes = torch.randn(12, 4, 9), torch.randint(2, (12, 5)), batch_sizes(model)
    expected = LaplaceWrapper(model).fit(x, y)(x)
    assert 5 not in sizes
    monkeypatch.setattr(budgets, "HEAD_SEARCH", 5 * 8 * 9)  # five rows of the first layer's output
    assert_same(LaplaceWrapper(model).fit(x, y)(x), expected)
    assert 5 in sizes


def test_rows_that_depend_on_each_other_stay_together(monkeypatch):
    net, x, y = problem()
    model = nn.Sequential(Then(nn.Identity(), lambda rows: rows - rows.mean(0)), net)
    expected = LaplaceWrapper(model).fit(x, y)(x)
    limit(monkeypatch, 20)
    assert_same(LaplaceWrapper(model).fit(x, y)(x), expected, tolerance=0)


@pytest.mark.parametrize("wrapper", [LaplaceWrapper, BootstrapWrapper])
def test_patches_are_taken_for_a_group_of_rows_at_a_time(wrapper, monkeypatch):
    model, x, y = nn.Conv1d(4, 2, 5), torch.randn(12, 4, 9), torch.randint(2, (12, 5))
    whole = wrapper(model, prior_precision=1).fit(x, y)
    out, draws = whole(x), whole.sample(x)
    limit(monkeypatch, 130)  # above the output's 120 values
    wrapped, sizes = wrapper(model, prior_precision=1).fit(x, y), batch_sizes(model)
    assert_same(wrapped(x), out)
    assert_close(wrapped.sample(x), draws, atol=1e-4, rtol=0)
    assert max(sizes) < 12


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("together", [1, 5])
def test_dropout_draws_are_pooled_where_they_cannot_be_held_together(task, together, monkeypatch):
    model, x, y = problem(task)
    wrapped = DropoutWrapper(model, n_samples=12).fit(x, y)
    out, draws = wrapped(x), wrapped.sample(x)
    monkeypatch.setattr("capsa_like._runtime.budgets.HELD_DRAWS", together * len(x) * TASKS[task])
    assert_same(wrapped.fit(x, y)(x), out)
    assert_close(wrapped.sample(x), draws)


def test_pooling_keeps_a_tiny_information_and_an_impossible_class(monkeypatch):
    net, x, _ = problem()
    wrapped = DropoutWrapper(Then(net, lambda z: 1e-3 * z + torch.tensor([0, 1, -torch.inf])), n_samples=12)
    expected = wrapped(x)
    monkeypatch.setattr("capsa_like._runtime.budgets.HELD_DRAWS", 1)
    assert_close(wrapped(x).epistemic, expected.epistemic, rtol=0.01, atol=0)
    assert_close(wrapped(x).logits, expected.logits)


@pytest.mark.parametrize("size", [7, 300, 5000])
def test_the_reservoir_keeps_the_positions_with_the_smallest_keys_in_order(size, monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.RESERVOIR", 0)
    reservoir = PositionSample(3)
    for number, values in enumerate(torch.arange(5000.0)[:, None].split(size)):
        reservoir.add(Linearised(values, -values, values[..., None] if number == 9 else values, None))
    keys = np.random.default_rng(derive_seed(3, "reservoir")).random(5000)
    rows, expected = reservoir.rows(), sorted(np.argsort(keys)[:512])
    assert rows.outputs.flatten().tolist() == (-rows.features).flatten().tolist() == expected
    assert rows.post_head.flatten().tolist() == expected
