"""The wrapper in its model's place, inside other people's inference code."""

import copy
import pickle
from types import SimpleNamespace

import lightning
import pytest
import torch
import transformers
from hugging_face import bert, encoding, language_model
from problems import TASKS, WRAPPERS, Then, listed, problem, quietly, snapshot
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import CapsaError, CapsaWarning, DropoutWrapper, LaplaceWrapper


def with_offset(out, logits, axis=-1):
    return out.logits + logits.logsumexp(axis, keepdim=True)


@pytest.mark.parametrize(
    ("kind", "task"), [(kind, "classification") for kind in WRAPPERS] + [("laplace", task) for task in list(TASKS)[1:]]
)
def test_it_returns_the_wrappers_values_in_the_models_form(kind, task):
    model, x, y = problem(task)
    wrapped, before = WRAPPERS[kind](model.train()).fit(x, y), snapshot(model)
    stand_in, bare = wrapped.as_model().eval().train(), copy.deepcopy(model).eval()
    for rows in (x, x[:5], x[:1], x[1:2]):
        out = wrapped(rows)
        expected = with_offset(out, bare(rows)) if task == "classification" else out.logits
        assert_close(stand_in(rows), (out.prediction, out.total) if task == "heteroscedastic" else expected)
    assert type(stand_in) is type(model) and snapshot(model) == before


FORMS = {
    "tuple": (lambda z: (z, z.sum(1)), None, lambda out: out[0]),
    "dict": (lambda z: {"logits": z, "id": 3}, None, lambda out: out["logits"]),
    "object": (lambda z: SimpleNamespace(logits=z), None, lambda out: out.logits),
    "picked": (lambda z: {"a": [z + 1, z]}, lambda out: out["a"][1], lambda out: out["a"][1]),
    "sliced": (lambda z: torch.cat([z, z], 1), lambda out: out[:, :3], lambda out: out[:, :3]),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_rest_of_the_output_is_the_models_own(form):
    (net, x, y), (pack, output_fn, pick) = problem(), FORMS[form]
    wrapped = LaplaceWrapper(model := Then(net, pack), output_fn=output_fn).fit(x, y)
    stand_in = wrapped.as_model()
    for rows in (x[:4], x[4:9]):
        with torch.no_grad():
            pick(expected := model(rows)).copy_(with_offset(wrapped(rows), net(rows)))
        assert repr(stand_in(rows)) == repr(expected)


def test_probabilities_stay_probabilities_and_keep_their_type_and_shape():
    net, x, y = problem("binary")
    model = Then(net.bfloat16(), lambda z: z.sigmoid().squeeze())
    wrapped, x = LaplaceWrapper(model, from_logits=False).fit(x, y), x.bfloat16()
    stand_in = wrapped.as_model()
    for rows in (x, x[:3], x[:1], x[1:2]):
        assert_close(stand_in(rows), wrapped(rows).prediction.bfloat16().squeeze())


def test_an_output_fn_that_computes_is_refused():
    model, x, y = problem()
    with pytest.raises(CapsaError, match="output_fn computes"):
        LaplaceWrapper(model, output_fn=lambda z: z / 2).fit(x, y).as_model()(x)


@pytest.mark.parametrize("kind", [LaplaceWrapper, DropoutWrapper])
def test_each_pixel_keeps_its_offset_and_its_gradient(kind):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Dropout(0.1), nn.Conv2d(3, 3, 1)).eval()
    x = torch.randn(20, 2, 3, 3)
    stand_in = kind(model, class_dim=1).fit(x, model(x).argmax(1)).as_model()
    for rows in (x.clone().requires_grad_(), x[:2].clone().requires_grad_()):
        actual, expected = (module(rows).logsumexp(1) for module in (stand_in, model))
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(energy.sum(), rows) for energy in (actual, expected)))


@pytest.mark.parametrize("kind", ["laplace", "network", "bootstrap", "influence", "listed"])
def test_a_plain_output_costs_no_second_pass_and_hooks_run_once(kind):
    (model, x, y), calls = problem(), []
    model.register_forward_hook(lambda module, args, z: calls.append(1) or 2 * z)
    wrapped = WRAPPERS[kind](model).fit(x, y)
    stand_in, expected = wrapped.as_model(), with_offset(wrapped(x), model(x))
    stand_in(x), calls.clear()
    assert_close(stand_in(x), expected)
    assert len(calls) == 1 + (kind == "listed")


@pytest.mark.slow
def test_it_moves_copies_compiles_and_passes_gradients():
    model, x, _ = problem()
    wrapped = listed(model)
    stand_in, x = wrapped.as_model().double(), x.double()
    assert {tensor.dtype for tensor in wrapped.parameters()} == {torch.float64}
    for other in (copy.deepcopy(stand_in), pickle.loads(pickle.dumps(stand_in)), torch.compile(stand_in)):
        assert_close(other(x), with_offset(wrapped(x), model(x)))
    assert torch.autograd.gradcheck(wrapped.as_model(), x[:2].requires_grad_())


def test_in_a_pipeline(device):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "plot", "cast"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    model, texts = bert(transformers.BertForSequenceClassification), ["a good film", "a bad plot", "bad bad cast"]
    wrapped = LaplaceWrapper(model, prior_precision=1).fit({**encoding(), "labels": torch.randint(3, (20,))})
    pipeline = transformers.pipeline("text-classification", wrapped.as_model(), tokenizer=tokenizer, device=device)
    scores = [[one["score"] for one in sorted(row, key=lambda one: one["label"])] for row in pipeline(texts, top_k=3)]
    inputs = tokenizer(texts, return_tensors="pt")
    assert_close(torch.tensor(scores), wrapped(**inputs).prediction)
    assert (torch.tensor(scores) - model.eval()(**inputs).logits.softmax(1)).abs().max() > 0.005


def test_a_cache_is_refused_where_a_call_makes_several_passes():
    with pytest.raises(CapsaError, match="An argument holds the state"):
        DropoutWrapper(language_model("gpt2"), n_samples=3)(torch.tensor([[3, 5]]), transformers.DynamicCache())


class Lit(lightning.LightningModule):
    def __init__(self, net, direct=False):
        super().__init__()
        self.net, self.direct, self.softmax = net, direct, nn.Softmax(1)

    def forward(self, x):
        return self.net(x)

    def predict_step(self, batch):
        return self.softmax((self.net if self.direct else self)(batch[0]))


def predict(module, x):
    trainer = lightning.Trainer(devices=1, logger=False, enable_progress_bar=False)
    return torch.cat(trainer.predict(module, DataLoader(TensorDataset(x), 32)))


@pytest.mark.parametrize("kind", ["laplace", "network", "dropout", "trained"])
def test_in_lightnings_predict(kind):
    net, x, y = problem()
    wrapped = quietly(WRAPPERS[kind](Lit(net)).fit, x, y)
    expected = wrapped(x).prediction.cpu()
    assert_close(predict(wrapped.as_model(), x), expected)


def test_a_step_that_goes_round_the_wrapper_is_warned_of():
    net, x, _ = problem()
    with pytest.warns(CapsaWarning, match=r"'net'.*self\(x\)"):
        predict(DropoutWrapper(Lit(net, direct=True)).as_model(), x)
