import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import assert_same
from torch.utils import _pytree as pytree

from capsa_like import CapsaError, decompose

DRAWS = torch.randn(2, 3, 6, 4, generator=torch.Generator().manual_seed(0))
OUT = decompose(DRAWS, sources=("a", "b"))


@pytest.mark.parametrize("rows", [2, slice(1, 4), [0, 5], torch.arange(6) > 3])
def test_indexes_by_row(rows):
    assert_same(OUT[rows], decompose(DRAWS[:, :, rows], sources=("a", "b")))
    assert torch.equal(OUT[rows].components["b"], OUT.components["b"][rows])


def test_has_a_length_and_iterates():
    assert len(OUT) == 6
    assert [row.total for row in OUT] == list(OUT.total)


def test_to_reaches_every_field():
    assert {(leaf.dtype, leaf.device.type) for leaf in pytree.tree_leaves(OUT.to("meta", torch.float64))} == {
        (torch.float64, "meta")
    }


def test_is_a_pytree():
    doubled = pytree.tree_map(lambda field: 2 * field, OUT)
    assert doubled.task == "classification" and torch.equal(doubled.components["a"], 2 * OUT.components["a"])
    assert_same(torch.func.vmap(lambda draws: decompose(draws, sources=("a", "b")), in_dims=2)(DRAWS), OUT)


def test_pickles():
    assert_same(pickle.loads(pickle.dumps(OUT)), OUT)


def test_summary_is_short_and_names_the_task():
    assert "classification" in repr(OUT) and f"{OUT.epistemic.mean():.3g}" in repr(OUT) and len(repr(OUT)) < 200


@pytest.mark.parametrize(
    "misuse",
    [
        lambda out: out.argmax(),
        lambda out: out.shape,
        lambda out: torch.softmax(out, -1),
        lambda out: F.cross_entropy(out, torch.zeros(6).long()),
        lambda out: out / 2,
        lambda out: torch.ones(4) + out,
        lambda out: out > 0,
        lambda out: out[:, 0],
        np.asarray,
    ],
)
def test_use_as_a_tensor_points_to_logits(misuse):
    with pytest.raises(CapsaError, match=r"\.logits"):
        misuse(OUT)
