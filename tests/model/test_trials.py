"""A trial that a model refuses is logged, and never hides a lack of memory or ends a CUDA process."""

import logging

import pytest
import torch
from problems import Then, problem
from torch import nn

import capsa_like as cl
from capsa_like._model.trials import checked_indices


def picky(error):
    def check(rows):
        if len(rows) != 97:
            raise error
        return rows

    net, x, y = problem()
    return nn.Sequential(Then(nn.Identity(), check), net), x, y


def test_a_trial_that_the_model_refuses_is_logged_with_its_cause(caplog):
    model, x, y = picky(Exception("97 rows, please"))
    with caplog.at_level(logging.DEBUG, "capsa_like"):
        assert cl.LaplaceWrapper(model).fit(x, y)(x).total.isfinite().all()
    assert "97 rows, please" in caplog.text


def test_a_lack_of_memory_is_never_taken_for_a_refusal():
    model, x, y = picky(torch.OutOfMemoryError("none left"))
    with pytest.raises(torch.OutOfMemoryError):
        cl.LaplaceWrapper(model).fit(x, y)


def test_a_warning_points_at_the_users_line():
    model, x, _ = problem()
    with pytest.warns(cl.CapsaWarning) as caught:
        cl.DropoutWrapper(model, p=0.3)(x)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "run",
    [
        lambda table, index: table[index],
        lambda table, index: table[torch.ones(3, dtype=torch.bool), index[1:]],
        lambda table, index: table.index_add(0, index, table[:2]),
        lambda table, index: table.gather(1, index[None]),
        lambda table, index: torch.nn.functional.embedding(index, table),
        lambda table, index: torch.nn.functional.embedding_bag(index.clamp(max=1), table, index),
    ],
)
def test_an_index_that_would_end_a_cuda_process_is_caught_before_its_kernel(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    table, valid = torch.randn(3, 3), torch.tensor([0, 2])
    with checked_indices():
        result = run(table, valid)
        with pytest.raises(IndexError, match="out of range for a size of 3"):
            run(table, torch.tensor([0, 3]))
    assert result.equal(run(table, valid))
