"""Novelty's scale, what it notices, and what must not move it."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from problems import TASKS, new_rows, problem, quietly
from sklearn.covariance import ledoit_wolf_shrinkage
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close
from zoo import ZOO
from zoo_models import Net

import capsa_like as cl
from capsa_like._stages.features import covariance, ledoit_wolf
from capsa_like._stages.novelty_scale import _Ramps, fit_tails


def test_the_tail_of_an_exponential_score_is_the_score():
    tail, scores = fit_tails(torch.empty(50_000, 1).exponential_(), 0.01), torch.linspace(0, 12, 50)
    assert_close(_Ramps.of_tails(tail)(scores[:, None])[:, 0], scores, rtol=0.08, atol=0.02)


def test_tied_scores_are_not_surprising_whatever_their_rounding():
    tail = fit_tails(torch.full((100, 1), 7.0), 0.01)
    surprisals = _Ramps.of_tails(tail)(torch.tensor([[7.0], [7.00001], [8.0]]))[:, 0]
    assert surprisals[:2].max() < 0.01 and surprisals[2] > 10


def test_the_shrinkage_is_scikit_learns():
    x = torch.randn(40, 12) @ torch.randn(12, 12)
    x = x - x.mean(0)
    assert ledoit_wolf(x, covariance(x)) == pytest.approx(ledoit_wolf_shrinkage(x.cpu().double().numpy()), rel=1e-4)


@pytest.mark.parametrize(
    ("task", "given"),
    [
        ("classification", "both"),
        ("classification", "training rows"),
        ("multilabel", "held-out rows"),
        ("regression", "both"),
    ],
)
def test_novelty_is_minus_the_log_of_a_tail_chance(task, given):
    model, train, held_out = problem(task)[0], new_rows(task, 2000)[0], new_rows(task, 2000, seed=3)[0]
    arguments = {"both": (train, held_out), "held-out rows": (None, held_out), "training rows": (train, None)}[given]
    wrapped = cl.NoveltyWrapper(model, task=task).fit(arguments[0], validation=arguments[1])
    novelty = wrapped(new_rows(task, 10_000, seed=4)[0]).novelty
    for level in (0.5, 1.5, 3):
        assert float((novelty > level).float().mean()) == pytest.approx(math.exp(-level), rel=0.4)


@pytest.mark.parametrize("task", TASKS)
def test_it_goes_on_rising(task):
    model, x, y = problem(task)
    wrapped = cl.wrap(model).fit(x, y, validation=new_rows(task))
    novelty = torch.stack([wrapped(x + shift).novelty for shift in (10, 100, 1e4)])
    assert (novelty[0] > 10).all() and (novelty.diff(dim=0) > 0).all()


def blurred(x):
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


def pictures(count):
    fine, coarse = torch.rand(count, 3, 16, 16), F.interpolate(torch.rand(count, 3, 4, 4), 16, mode="bilinear")
    return (0.2 * fine + coarse) * (0.5 + 0.3 * torch.rand(count, 1, 1, 1))


def in_patches(net, x):
    tokens = net.embed(x.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
    return net.head(net.encoder(tokens.transpose(0, 1)).mean(0))


SEEING = {
    "CNN": lambda: nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(True), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    ),
    "transformer": lambda: Net(
        in_patches, embed=nn.Linear(48, 16), encoder=nn.TransformerEncoderLayer(16, 2, 16), head=nn.Linear(16, 3)
    ),
    "MLP": lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 16), nn.ReLU(), nn.Linear(16, 3)),
}


@pytest.mark.parametrize("name", SEEING)
def test_corrupted_pictures_are_flagged_and_rounding_is_not(name, device):
    wrapped, x = cl.wrap(SEEING[name]()).fit(pictures(400), validation=pictures(400)), pictures(200)
    rule = cl.NoveltyRule(0.05).fit(wrapped(pictures(400)))
    for corrupted in (255 * x, x / 5, blurred(x), torch.rand_like(x)):
        assert rule(wrapped(corrupted)).float().mean() > 0.95
    with torch.autocast(device.type, torch.bfloat16):
        assert rule(wrapped(x)).float().mean() < 0.12


def texts(count):
    return torch.randint(1, 7, (count, 5)) * (torch.arange(5) < torch.randint(2, 6, (count, 1)))


def pooled(net, ids, lengths=None):
    return net.head((net.mix(net.embed(ids)).tanh() * (ids > 0)[..., None]).sum(1) / (ids > 0).sum(1, keepdim=True))


@pytest.mark.parametrize("name", ["hf_sequence", "hf_token", "hf_gpt2", "padding_idx", "hidden", "lengths"])
def test_padding_never_counts(name):
    def arguments(ids):
        if name in ZOO:
            return {"input_ids": ids, "attention_mask": (ids > 0).long()}
        return {"ids": ids} | ({"lengths": (ids > 0).sum(1)} if name == "lengths" else {})

    class Pooled(nn.Module):
        forward = pooled

    model = Pooled()
    model.embed, model.mix = nn.Embedding(7, 4, padding_idx=0 if name == "padding_idx" else None), nn.Linear(4, 4)
    model.head, model = nn.Linear(4, 3), ZOO[name]().model if name in ZOO else model
    train, held_out, ids = texts(200), texts(100), texts(20)
    results = []
    for more in (0, 3):
        wrapped = cl.NoveltyWrapper(model)
        wrapped.fit(arguments(F.pad(train, (0, more))), validation=arguments(F.pad(held_out, (0, 3 - more))))
        results += [wrapped(**arguments(F.pad(ids, (0, extra)))).novelty for extra in (0, 2)]
    assert_close(results[1:], results[:1] * 3, atol=0.02, rtol=0.01)
    assert "embedding" in wrapped.summary()
    with pytest.raises(cl.CapsaError, match="in the training data too"):
        wrapped.fit(arguments(train), validation=arguments(F.pad(train, (0, 2))))


def test_a_call_that_skips_a_layer_is_refused():
    model, ids = ZOO["hf_sequence"]().model, texts(60)
    wrapped = cl.NoveltyWrapper(model).fit({"input_ids": ids})
    with pytest.raises(cl.CapsaError, match="same arguments as fit"):
        wrapped(inputs_embeds=model.get_input_embeddings()(ids).detach())


def test_a_model_that_shows_no_layer_is_judged_by_its_outputs():
    model, x, _ = problem()
    wrapped = cl.NoveltyWrapper(quietly(torch.jit.trace, model, x)).fit(x, validation=new_rows()[0])
    assert "no linear last layer" in wrapped.summary() and (wrapped(x).novelty > 3).float().mean() < 0.15


def test_very_wide_features_are_folded():
    wrapped = cl.NoveltyWrapper(nn.Linear(5000, 3)).fit((centre := torch.randn(5000)) + torch.randn(100, 5000))
    assert wrapped(torch.randn(5, 5000) - centre).novelty.min() > 5 and wrapped.get_extra_state().numel() < 2**20


def test_metrics_and_the_rule_take_novelty():
    (model, x, y), (test, labels) = problem(), new_rows(seed=3)
    wrapped = cl.wrap(model).fit(x, y, validation=new_rows())
    out, far = wrapped(test), wrapped(2 * test)
    metrics = cl.evaluate(out, labels, far)
    assert metrics["auroc_novelty"] == pytest.approx(
        roc_auc_score([0] * 200 + [1] * 200, torch.cat([out.novelty, far.novelty]).cpu())
    )
    assert metrics["fpr95_novelty"] == pytest.approx(
        float((far.novelty <= out.novelty.sort().values[189]).float().mean())
    )
    report = cl.compare({"wrap": wrapped}, (test, labels), 2 * test)
    assert report["wrap"]["auroc_novelty"] == pytest.approx(metrics["auroc_novelty"], abs=1e-3)
    assert cl.NoveltyRule(0.05).fit(out).threshold_ == out.novelty.sort().values[190]
    with pytest.raises(cl.CapsaError, match="has no novelty"):
        cl.NoveltyRule(score="novelty").fit(cl.LaplaceWrapper(model).fit(x)(test))


def test_features_that_have_collapsed_onto_their_classes_keep_their_novelty_in_float32():
    model, y = nn.Linear(8, 3), torch.randint(3, (900,))
    x = torch.randn(3, 8)[y] + 3e-4 * torch.randn(900, 8)
    fitted = (cl.NoveltyWrapper(copy.deepcopy(model).to(dtype)) for dtype in (torch.float32, torch.float64))
    single, double = (wrapped.fit(x[:400], validation=x[400:800]).predict(x[800:]).novelty for wrapped in fitted)
    assert (single - double).abs().median() < 0.02 and (single - double).abs().max() < 0.3
