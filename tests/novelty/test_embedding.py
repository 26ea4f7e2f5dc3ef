"""`task="embedding"`: prediction and novelty for a model with no head."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hugging_face import bert, encoding
from torch import nn
from torch.utils.data import DataLoader

import capsa_like as cl


def fitted(model, data, **options):
    return cl.wrap(model.eval(), task="embedding", **options).fit(data)


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 5)), torch.randn(900, 6)
    return model, cl.wrap(model, task="embedding").fit(x[:200], validation=x[200:400]), x[400:]


def test_a_result_has_the_embedding_and_novelty_and_no_uncertainty(encoder):
    model, wrapped, x = encoder
    out = cl.cat([wrapped(x[:100]), wrapped.predict(x[100:])])
    torch.testing.assert_close(out.prediction, model(x))
    assert all(field.isnan().all() for field in (out.total, out.aleatoric, out.epistemic, out.prediction_std))
    assert out.components == {} and 0.02 < (out.novelty > 3).float().mean() < 0.1
    assert list(out.to_frame()) == [*(f"prediction_{index}" for index in range(5)), "novelty"]
    assert "distance of its embedding" in wrapped.summary() and "embedding" in repr(out)


def test_the_features_are_the_embedding_and_not_the_last_layers_input():
    model, x = nn.Linear(6, 4, bias=False), torch.randn(200, 6)
    nn.init.eye_(model.weight)
    shifted = x[:20] + torch.tensor([0, 0, 0, 0, 9, 9])  # which the embedding does not show
    wrapped, stored = fitted(model, x), fitted(nn.Identity(), x[:, :4])
    signals = cl.explain(stored, x[:20, :4])
    assert list(signals) == ["features"]
    expected = stored(x[:20, :4]).novelty.argsort()
    assert signals["features"].argsort().equal(expected)
    plain, moved = cl.explain(wrapped, x[:20]), cl.explain(wrapped, shifted)
    assert moved["column 5"].min() > 3
    quiet = torch.stack([plain[f"column {index}"] for index in range(6)]).amax(0) < 1.7  # no column explains these
    assert quiet.any()
    torch.testing.assert_close(plain["features"][quiet], signals["features"][quiet])


def test_it_exports(encoder):
    model, wrapped, x = encoder
    out = wrapped.export(x[:3]).module()(x)
    torch.testing.assert_close((out.prediction, out.novelty), (model(x), wrapped(x).novelty), atol=1e-3, rtol=1e-3)


def test_rules_without_targets_work(encoder):
    _, wrapped, x = encoder
    held_out, same, shifted = wrapped(x[:300]), wrapped(x[300:]), wrapped(x[300:] + 5)
    for score in (None, lambda out: out.prediction.norm(dim=1)):
        rule = cl.NoveltyRule(0.1, score=score).fit(held_out)
        assert rule(same).float().mean() < 0.2 and rule(shifted).float().mean() > 0.9
    monitor = cl.DriftMonitor().fit(held_out)
    assert not monitor.update(same) and monitor.update(shifted) and "epistemic" not in monitor.summary()


REFUSED = {
    "Laplace": lambda model, *_: cl.LaplaceWrapper(model, task="embedding"),
    "bootstrap": lambda model, *_: cl.BootstrapWrapper(model, task="embedding"),
    "ensemble": lambda model, *_: cl.EnsembleWrapper(model, task="embedding"),
    "dropout outside": lambda _, wrapped, x: cl.DropoutWrapper(wrapped, p=0.1),
    "dropout inside": lambda model, *_: cl.wrap(cl.DropoutWrapper(model, p=0.1), task="embedding"),
    "calibration": lambda model, *_: cl.CalibrationWrapper(model, task="embedding"),
    "loss": lambda model, *_: cl.wrap(model, task="embedding", loss=lambda z, y: z - y),
    "abstention": lambda _, wrapped, x: cl.AbstentionRule(max_error=0.1).fit(wrapped(x), x[:, :5]),
    "conformal": lambda _, wrapped, x: cl.ConformalRule(0.9).fit(wrapped(x), x[:, :5]),
    "risk": lambda _, wrapped, x: cl.RiskRule(max_missed=0.1).fit(wrapped(x), x[:, :5]),
    "score": lambda _, wrapped, x: cl.NoveltyRule(score="total").fit(wrapped(x)),
    "evaluate": lambda _, wrapped, x: cl.evaluate(wrapped(x), x[:, :5]),
    "quantile": lambda _, wrapped, x: wrapped(x).quantile(0.5),
    "decompose": lambda _, wrapped, x: cl.decompose(x[None], task="embedding"),
    "compare": lambda _, wrapped, x: cl.compare({"encoder": wrapped}, (x, x[:, :5])),
    "acquire": lambda _, wrapped, x: cl.acquire(wrapped, x, 3),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_targets_refuses(encoder, name):
    with pytest.raises(cl.CapsaError, match='predicts a target.*task="embedding"'):
        REFUSED[name](*encoder)


def test_targets_are_ignored(encoder):
    model, _, x = encoder
    x = x[:100]
    expected = fitted(model, x)(x).novelty
    for data in (DataLoader([(row, "a name") for row in x], 32), (x, torch.arange(100)), list(x.split(50))):
        torch.testing.assert_close(fitted(model, data)(x).novelty, expected, atol=1e-3, rtol=1e-3)


def test_text_is_averaged_without_its_padding_and_saves(tmp_path):
    model, batch = bert(transformers.BertModel), encoding(100)
    wrapped = fitted(model, batch | {"labels": torch.arange(100)})
    out = wrapped(**batch)
    for row, length in enumerate(batch["attention_mask"].sum(1)[:5]):
        ids = batch["input_ids"][None, row, :length]
        torch.testing.assert_close(out.prediction[row], model(ids).last_hidden_state[0].mean(0))
        torch.testing.assert_close(wrapped(ids).novelty[0], out.novelty[row], atol=0.01, rtol=0.01)
    wrapped.save(tmp_path / "wrapper")
    torch.testing.assert_close(cl.load(tmp_path / "wrapper", model)(**batch).novelty, out.novelty)
    with pytest.raises(cl.CapsaError, match="could be a target or the model's argument 'attention_mask'"):
        fitted(model, [tuple(batch.values())])
    with pytest.raises(cl.CapsaError, match='no head, pass task="embedding"'):
        cl.wrap(model).fit(batch)


def test_output_fn_picks_the_embedding():
    model, batch = bert(transformers.BertModel), encoding(60)
    out = fitted(model, batch, output_fn=lambda out: F.normalize(out.pooler_output))(**batch)
    torch.testing.assert_close(out.prediction, F.normalize(model(**batch).pooler_output))


@pytest.mark.parametrize(
    ("kind", "embedding"),
    [
        (transformers.Dinov2Model, lambda out: out.last_hidden_state[:, 0]),
        (transformers.ViTModel, lambda out: out.last_hidden_state.mean(1)),
        (transformers.CLIPVisionModelWithProjection, lambda out: out.image_embeds),
    ],
)
def test_a_pooler_is_used_only_if_it_has_no_weights(kind, embedding):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    model, x = kind(kind.config_class(**sizes)), torch.randn(40, 3, 8, 8)
    torch.testing.assert_close(fitted(model, x)(x).prediction, embedding(model(x)))


def test_an_output_that_is_no_embedding_is_refused():
    with pytest.raises(cl.CapsaError, match="needs a vector for each row.*output_fn"):
        fitted(nn.Conv1d(2, 4, 1), torch.randn(40, 2, 5))
    with pytest.raises(cl.CapsaError, match="it has a head"):
        fitted(bert(transformers.BertForSequenceClassification), encoding(40))


def test_too_few_rows_are_refused_without_pointing_to_laplace():
    with pytest.raises(cl.CapsaError, match=r"at least 20 rows.*Pass more rows\.$"):
        cl.wrap(nn.Identity(), task="embedding").fit(torch.randn(10, 4))
