"""What the library writes out or recognises of torch, against torch itself."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from problems import quietly
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from zoo_models import Net

import capsa_like
from capsa_like import DropoutWrapper, LaplaceWrapper
from capsa_like._model.operations import unfused_attention


def test_torchs_private_names_are_in_one_file():
    private = re.compile(
        r"\btorch[\w.]*\._[a-zA-Z]|\._(parameters|buffers|modules)\[|\._(version|base|apply|call_impl|forward_hooks)\b"
    )
    files = Path(capsa_like.__file__).parent.rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text("utf-8"))] == ["torch_private.py"]


def test_attention_masks():
    q, (k, v), padding = torch.randn(2, 1, 3, 4), torch.randn(2, 2, 1, 5, 4), torch.arange(5)[None] != 1
    causal = torch.ones(3, 5, dtype=torch.bool).tril()
    for options, mask in (
        ({"attn_mask": padding, "is_causal": True}, padding & causal),
        ({"attn_mask": causal_upper_left(3, 5)}, causal),
        ({"attn_mask": causal_lower_right(3, 5)}, torch.ones_like(causal).tril(2)),
    ):
        expected = F.scaled_dot_product_attention(q, k, v, mask)
        assert_close(unfused_attention(F.dropout, q, k, v, **options), expected)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_dropout3d_drops_what_torchs_does(rank):
    def constant_axes(x):
        return [bool((x == x.narrow(axis, 0, 1)).all()) for axis in range(2, x.ndim)]

    x = torch.ones([4] * rank)
    wrapped = DropoutWrapper(nn.Dropout3d(), n_samples=20, task="regression", class_dim=-1, noise_std=1)
    expected = torch.stack([quietly(F.dropout3d, x) for _ in range(20)])
    assert constant_axes(quietly(wrapped.sample, x)) == constant_axes(expected)


HEADS = {
    "keywords": lambda z, w: F.linear(input=z, weight=w),
    "aten": lambda z, w: torch.ops.aten.linear.default(z, w),
    "linalg.matmul": lambda z, w: torch.linalg.matmul(z, w.T),
    "vecdot": lambda z, w: torch.linalg.vecdot(z[:, None], w),
    "multi_dot": lambda z, w: torch.linalg.multi_dot([z, w.T]),
    "multiply": lambda z, w: torch.multiply(z[:, None], w).sum(-1),
}


@pytest.mark.parametrize("spelling", HEADS)
def test_every_spelling_of_a_product_is_the_last_layer(spelling):
    parts, x, y = {"body": nn.Linear(4, 5), "head": nn.Linear(5, 3, False)}, torch.randn(9, 4), torch.randint(3, (9,))
    results = []
    for head in (F.linear, HEADS[spelling]):
        model = Net(lambda net, x, head=head: head(net.body(x).tanh(), net.head.weight), **parts)
        covariance = LaplaceWrapper(model, curvature="full", prior_precision=1).fit(x, y).covariance(x)
        results.append((covariance, DropoutWrapper(model, p=0.3, n_samples=4).sample(x)))
    assert_close(*results, rtol=1e-3, atol=1e-5)
