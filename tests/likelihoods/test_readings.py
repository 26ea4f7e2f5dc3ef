"""Outputs, targets and tables as users hold them give the result of clean ones, or an error whose advice works."""

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
import torch.nn.functional as F
from problems import WRAPPERS, Then, assert_same, double_problem, quietly
from torch import nn
from torch.testing import assert_close

import capsa_like as cl


def steep(inputs, outputs):
    layer = nn.Linear(inputs, outputs).requires_grad_(False)
    layer.weight.copy_(torch.randn(outputs, inputs))
    return layer


def test_log_rates_are_refused_until_they_are_converted():
    model, x = Then(steep(2, 1), lambda z: z / 2 + 1.5), torch.randn(500, 2)
    counts = torch.poisson(model(x).exp())
    with pytest.raises(cl.CapsaError, match=r"output_fn=torch\.exp"):
        cl.LaplaceWrapper(model).fit(x, counts)
    assert_close(cl.LaplaceWrapper(model, output_fn=torch.exp).fit(x, counts)(x).prediction, model(x).exp())


def test_a_log_variance_is_refused_until_it_is_converted():
    model, x = Then(steep(2, 2), lambda z: z.chunk(2, 1)), torch.randn(500, 2)
    mean, log_variance = model(x)
    y = torch.normal(mean, (log_variance / 2).exp())
    with pytest.raises(cl.CapsaError, match=r"log variance.*variance=.log"):
        cl.LaplaceWrapper(model).fit(x, y)
    wrapped = cl.LaplaceWrapper(model, variance="log").fit(x, y)
    assert_close(wrapped(x).aleatoric, log_variance.exp())


@pytest.mark.parametrize(
    ("recode", "cause"),
    [(lambda y: 255 * y, "255"), (lambda y: y.where(torch.rand_like(y) < 0.8, -1), "marks a missing label")],
)
def test_labels_in_another_coding_are_refused(recode, cause):
    model, x = Then(steep(3, 2), lambda z: 3 * z), torch.randn(300, 3)
    with pytest.raises(cl.CapsaError, match=cause):
        cl.LaplaceWrapper(model).fit(x, recode(model(x).sigmoid().bernoulli()))


@pytest.mark.parametrize("layers", ["last", "all"])
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_missing_target_leaves_the_other_outputs_of_its_row(task, layers):
    model, x = steep(3, 2).double(), torch.randn(120, 3).double()
    y = model(x).sigmoid().bernoulli() if task == "multilabel" else model(x) + torch.randn(120, 2)
    gaps, options = torch.rand(120, 2) < 0.3, {"noise_std": 1} if task == "regression" else {}
    targets = y.masked_fill(gaps, -100) if task == "multilabel" else np.ma.masked_array(y.cpu(), gaps.cpu())
    covariance = cl.LaplaceWrapper(model, layers=layers, prior_precision=2, **options).fit(x, targets).covariance(x[:4])
    features, p = F.pad(x, (0, 1), value=1), model(x).sigmoid()
    for output, weight in enumerate((~gaps * (p * (1 - p) if task == "multilabel" else 1)).T):
        inverse = (features.T * weight @ features + 2 * torch.eye(4)).inverse()
        assert_close(covariance[:, output, output], (features[:4] @ inverse * features[:4]).sum(1))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_every_wrapper_finds_the_noise_among_missing_targets(kind):
    model, x, y = double_problem("regression")
    gaps = torch.rand_like(y) < 0.2
    whole, partial = (quietly(WRAPPERS[kind](model).fit, x, targets) for targets in (y, y.masked_fill(gaps, torch.nan)))
    assert_close(partial.noise_std_, whole.noise_std_, rtol=0.25, atol=0)
    assert partial(x).total.isfinite().all()


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_class_that_is_ruled_out_counts_as_a_very_unlikely_one(kind):
    model, x, y = double_problem()

    def epistemic(fill):
        masked = Then(model, lambda z: z.masked_fill(torch.arange(3) == 2, fill))
        return quietly(WRAPPERS[kind](masked).fit, x, y % 2)(x).epistemic.mean()

    assert_close(epistemic(-torch.inf), epistemic(-40.0), rtol=0.2, atol=0)


def test_the_columns_of_a_frame_are_matched_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).integers(5, size=(60, 3)), columns=["a", "b", "c"])
    wrapped = cl.LaplaceWrapper(steep(3, 2)).fit(frame, torch.arange(60) % 2)
    expected = wrapped(torch.tensor(frame.to_numpy()).float())
    assert_same(expected, wrapped.predict(frame[["c", "a", "b"]]))
    with pytest.raises(cl.CapsaError, match="column named 'b'"):
        wrapped.predict(frame.rename(columns={"b": "d"}))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(9, 5), steep(5, 3))

    def forward(self, input_ids, attention_mask):
        return self.layers(input_ids)


def pad(rows):
    def padded(name, value):
        return nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": padded("labels", 0)}


def test_a_ragged_dataset_gives_the_metrics_of_its_real_tokens():
    model, lengths = Tagger(), torch.randint(2, 8, (40,)).tolist()
    ids, labels = torch.randint(1, 9, (sum(lengths),)), torch.randint(3, (sum(lengths),))
    columns = {name: [row.tolist() for row in t.split(lengths)] for name, t in (("input_ids", ids), ("labels", labels))}
    data = datasets.Dataset(pyarrow.table(columns), fingerprint="ragged")
    with pytest.raises(cl.CapsaError, match="collate_fn"):
        cl.LaplaceWrapper(model, class_dim=-1).fit(data)
    wrapped = cl.LaplaceWrapper(model, class_dim=-1, prior_precision=1).fit(data, collate_fn=pad, batch_size=3)
    out = wrapped.predict(data, collate_fn=pad, batch_size=3)
    flat = cl.LaplaceWrapper(model.layers, prior_precision=1).fit([(ids[:, None], labels[:, None])])(ids[:, None])
    assert out.mask.sum(1).tolist() == lengths
    assert_close(out.prediction[out.mask], flat.prediction[:, 0].cpu(), atol=2e-3, rtol=0)
    nll = cl.evaluate(out, pad(list(data))["labels"])["nll"]
    assert nll == pytest.approx(F.nll_loss(out.logits[out.mask], labels.cpu()).item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_a_rule_decides_alike_on_tied_rows_in_a_batch_and_alone(seed):
    torch.manual_seed(seed)
    model, kinds = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), steep(40, 3)), torch.randn(3, 6)
    x, y = kinds.repeat(100, 1), torch.randint(3, (300,))
    wrapped = cl.LaplaceWrapper(model).fit(x, y)
    for rule in (cl.NoveltyRule().fit(wrapped(x)), cl.ConformalRule(0.7).fit(wrapped(x), y)):
        assert torch.equal(rule(wrapped(x))[:3], torch.cat([rule(wrapped(row)) for row in kinds.split(1)]))
        with pytest.raises(cl.CapsaError, match="only for the wrapper"):
            rule(cl.DropoutWrapper(model, p=0.1, n_samples=4)(kinds))


def test_a_lazy_layer_and_a_quantised_head_are_named():
    x, y = torch.randn(20, 4), torch.arange(20) % 2
    with pytest.raises(cl.CapsaError, match="lazy"):
        cl.EnsembleWrapper(nn.LazyLinear(2)).fit(x, y)
    with torch.device("cpu"), pytest.raises(cl.CapsaError, match="quantised"):
        model = quietly(torch.ao.quantization.quantize_dynamic, nn.Sequential(nn.Linear(4, 2)))
        cl.LaplaceWrapper(model).fit(x.cpu(), y.cpu())


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("side", ["left", "right"])
def test_labels_meet_their_tokens_whichever_side_is_padded(side, size):
    def padded(rows, value, where=side):
        return nn.utils.rnn.pad_sequence(rows, True, value, where)

    def collate(rows):
        return {"input_ids": padded(rows, 0), "attention_mask": (padded(rows, 0) > 0).long()}

    model, rows = Tagger(), [torch.randint(1, 9, (length,)) for length in torch.randint(2, 8, (24,)).tolist()]
    labels = [model.layers(row).argmax(1) for row in rows]
    batches = [collate(rows[start : start + size]) for start in range(0, 24, size)]
    out = cl.DropoutWrapper(model, p=1e-6, n_samples=2, class_dim=-1).predict(batches)
    for given in (labels, padded(labels, -100, "left"), padded(labels, -100, "right")):
        assert cl.evaluate(out, given)["accuracy"] == 1
