"""A call notices that the model is no longer that of the fit, and peft's adapters count as what was trained."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from accelerators import TF32
from problems import assert_same
from safetensors.torch import load_file
from torch import nn
from transformers import BertConfig, BertForTokenClassification

from capsa_like import (
    BootstrapWrapper,
    CapsaError,
    ConformalRule,
    DropoutWrapper,
    EnsembleWrapper,
    LaplaceWrapper,
    NotFittedError,
    load,
    wrap,
)


def network():
    return nn.Sequential(nn.Linear(30, 40), nn.LeakyReLU(), nn.Linear(40, 3))


def data():
    return torch.randn(50, 30), torch.arange(50) % 3


def one_value_off(tensor):
    other = tensor.detach().clone()
    other[7, 11] += 1
    return other


EDITS = {
    "in place": lambda model: model[0].weight.copy_(one_value_off(model[0].weight)),
    "new data": lambda model: setattr(model[0].weight, "data", one_value_off(model[0].weight)),
    "new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(one_value_off(model[0].weight))),
    "another layer": lambda model: model.add_module("1", nn.GELU()),
    "another slope": lambda model: setattr(model[1], "negative_slope", 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("restored", [False, True])
def test_a_small_edit_asks_for_a_new_fit(edit, restored, tmp_path):
    model, (x, y) = network(), data()
    wrapped = LaplaceWrapper(model).fit(x, y)
    if restored:
        wrapped.save(tmp_path / "fit")
        wrapped = load(tmp_path / "fit", model)
    with torch.no_grad():
        EDITS[edit](model)
    with pytest.raises(NotFittedError, match="changed"):
        wrapped(x)


def test_the_same_weights_again_and_an_equal_layer_are_no_change():
    model, (x, y) = network(), data()
    wrapped, state = LaplaceWrapper(model).fit(x, y), copy.deepcopy(model.state_dict())
    before = wrapped(x)
    nn.init.zeros_(model[2].weight)
    model.load_state_dict(state)
    model[0] = copy.deepcopy(model[0])
    assert_same(wrapped(x), before)


def adapted(base):
    config = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"], init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(base), config), config


def test_another_adapter_or_none_asks_for_a_new_fit():
    (model, config), (x, y) = adapted(network()), data()
    model.add_adapter("second", config)
    wrapped = LaplaceWrapper(model).fit(x, y)
    before = wrapped(x)
    with model.disable_adapter(), pytest.raises(NotFittedError):
        wrapped(x)
    assert_same(wrapped(x), before)
    model.set_adapter("second")
    with pytest.raises(NotFittedError):
        wrapped(x)


def test_an_adapter_that_was_loaded_for_inference_is_still_uncertain(tmp_path):
    base, (x, y) = network(), data()
    model = adapted(base)[0]
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_same(*(LaplaceWrapper(net, layers="all", prior_precision=5).fit(x, y)(x) for net in (model, loaded)))
    with pytest.raises(CapsaError, match="is_trainable"):
        EnsembleWrapper(loaded).fit(x, y)


def test_a_fresh_adapter_adds_nothing_at_first():
    base, (x, y), starts = network(), data(), []

    def train_fn(member, loader):
        starts.append(member.base_model.model[0](x).detach())
        for parameter in filter(lambda weight: weight.requires_grad, member.parameters()):
            parameter.data += 0.01 * torch.randn_like(parameter)

    EnsembleWrapper(adapted(base)[0], n_members=2, train_fn=train_fn).fit(x, y)
    assert torch.equal(torch.stack(starts), base[0](x).expand(2, -1, -1))


@dataclasses.dataclass(slots=True)
class Limits:
    top: float = 100.0


class Configured(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.net, self.gain, self.options, self.shift = network(), 1.0, {"scales": [1.0]}, np.zeros(30, np.float32)
        self.config = SimpleNamespace(inner=SimpleNamespace(sign=1), limits=Limits(), note="first", passes=0)
        self.calls, self.cache = 0, {}
        self.register_buffer("mean", torch.zeros(30), persistent=False)
        self.register_buffer("rows", torch.zeros(()))
        self.register_buffer("doubles", torch.tensor(False))

    def forward(self, x):
        self.calls, self.cache[len(x)] = self.calls + 1, x
        self.config.passes += 1
        self.rows += len(x)
        x = (x - self.mean + x.new_tensor(self.shift)) * self.gain * self.options["scales"][0] * self.config.inner.sign
        return self.net(x.clamp(max=self.config.limits.top) ** self.power * (1 + self.doubles))


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


CHANGES = {
    "attribute": lambda model: setattr(model, "gain", 1.1),
    "dict": lambda model: model.options["scales"].__setitem__(0, 2.0),
    "config": lambda model: setattr(model.config.inner, "sign", -1),
    "slot": lambda model: setattr(model.config.limits, "top", 0.0),
    "array": lambda model: model.shift.fill(1),
    "buffer": lambda model: model.mean[3:4].add_(1),
    "buffer's data": lambda model: model.mean.data.add_(1),
    "flag": lambda model: model.doubles.fill_(True),
    "hook": lambda model: model.net.register_forward_hook(lambda module, args, output: output + 1),
    "class": lambda model: setattr(model.net[0], "__class__", Negated),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_computes_something_else_is_refused_wherever_the_fit_goes(change, tmp_path):
    model, (x, y) = Configured(), data()
    wrapped = LaplaceWrapper(model).fit(x, y)
    wrapped.save(tmp_path / "fit")
    loaded, state = load(tmp_path / "fit", model), copy.deepcopy(wrapped.state_dict())
    for _ in range(3):
        assert_same(loaded(x), wrapped(x))
    (restored := LaplaceWrapper(model)).load_state_dict(state)
    CHANGES[change](model)
    for stale in (wrapped, loaded, restored, copy.deepcopy(wrapped)):
        with pytest.raises(NotFittedError, match="changed"):
            stale(x)
    with pytest.raises(CapsaError, match="another model"):
        load(tmp_path / "fit", model)


def test_a_change_to_the_class_itself_is_seen_and_can_be_undone(monkeypatch):
    model, (x, y) = Configured(), data()
    before = (wrapped := LaplaceWrapper(model).fit(x, y))(x)
    with monkeypatch.context() as patch, pytest.raises(NotFittedError):
        patch.setattr(Configured, "power", 2)
        wrapped(x)
    assert_same(wrapped(x), before)


HARMLESS = {
    "note": lambda model: setattr(model.config, "note", "second"),
    "hook": lambda model: model.net[0].register_forward_hook(lambda *_: None),
    "counters and caches": lambda model: model(torch.randn(7, 30)),
    "mode": lambda model: model.train(not model.training),
    "equal layer": lambda model: model.net.__setitem__(1, nn.RReLU(0.01, 0.01)),
    "unused layer": lambda model: model.add_module("spare", nn.Linear(2, 2)),
    "weight norm": lambda model: nn.utils.parametrizations.weight_norm(model.net[0]),
    "compiled": lambda model: setattr(model, "net", torch.compile(model.net, backend="eager")),
}


@pytest.mark.parametrize("make", [LaplaceWrapper, DropoutWrapper])
def test_a_model_that_computes_the_same_is_accepted(make):
    model, (x, y) = Configured(), data()
    model.net.insert(2, nn.Dropout(0.2))
    before = (wrapped := make(model).fit(x, y))(x)
    for name, change in HARMLESS.items():
        change(model)
        assert_same(wrapped(x), before)
        if name == "equal layer":
            assert_same(copy.deepcopy(wrapped)(x), before)


def test_a_dropout_rate_matters_only_to_dropout(tmp_path):
    model, (x, y) = network().insert(2, nn.Dropout(0.2)), data()
    laplace, dropout = LaplaceWrapper(model).fit(x, y), DropoutWrapper(model).fit(x, y)
    laplace.save(tmp_path / "laplace")
    dropout.save(tmp_path / "dropout")
    before, model[2].p = laplace(x), 0.4
    assert_same(laplace(x), before)
    assert_same(load(tmp_path / "laplace", model)(x), before)
    with pytest.raises(NotFittedError):
        dropout(x)
    with pytest.raises(CapsaError, match="p=0.4"):
        load(tmp_path / "dropout", model)


def test_other_features_with_the_same_outputs_are_refused():
    model, (x, y) = network(), data()
    model[2].weight.data[:, :20] = 0
    wrapped = LaplaceWrapper(model).fit(x, y)
    model[1].register_forward_hook(lambda module, args, output: output * (torch.arange(40) >= 20))
    with pytest.raises(NotFittedError):
        wrapped(x)


def test_a_small_change_to_outputs_around_a_large_mean_is_seen():
    model, x = Configured(), data()[0]
    model.net[2].bias.data += 1000
    wrapped = LaplaceWrapper(model, task="regression", noise_std=1).fit(x)
    wrapped.double()(x.double())
    model.gain = 3.0
    with pytest.raises(NotFittedError):
        wrapped(x.double())


@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
def test_a_merged_adapter_is_accepted_unless_the_fit_varies_it(merge):
    model = peft.get_peft_model(network(), peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    x, y = data()
    last, adapters = LaplaceWrapper(model).fit(x, y), LaplaceWrapper(model, layers="all", prior_precision=5).fit(x, y)
    before = last(x)
    getattr(model, merge)()
    assert_same(last(x), before)
    with pytest.raises(NotFittedError):
        adapters(x)


def test_a_file_is_refused_for_another_scale_of_the_adapter(tmp_path):
    model, (x, y) = adapted(network())[0], data()
    LaplaceWrapper(model).fit(x, y).save(tmp_path / "fit")
    model.base_model.model[0].scaling["default"] /= 2
    with pytest.raises(CapsaError, match="computes something else"):
        load(tmp_path / "fit", model)


def tagger():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertForTokenClassification(BertConfig(vocab_size=60, num_labels=3, **sizes)).eval()
    mask = (torch.arange(9) < torch.randint(3, 10, (40, 1))).long()
    return model, {"input_ids": torch.randint(10, 50, (40, 9)) * mask, "attention_mask": mask}


def test_other_arithmetic_is_no_change_and_a_row_that_no_probe_meets_is_one():
    model, batch = tagger()
    wrapped = wrap(model).fit([batch | {"labels": torch.randint(3, (40, 9))}])
    before = wrapped(**batch).prediction
    model.set_attn_implementation("eager")
    model.requires_grad_(False)
    for context in (TF32(), torch.autocast(before.device.type, torch.bfloat16)):
        model.note = type(context).__name__
        clone = copy.deepcopy(wrapped)
        with context:
            assert torch.allclose(wrapped(**batch).prediction, before, atol=0.02)
            assert torch.allclose(clone(**batch).prediction, before, atol=0.02)
    assert torch.allclose(pickle.loads(pickle.dumps(wrapped)).bfloat16()(**batch).prediction, before, atol=0.02)
    model.note = "with a harmless change"
    model.bert.embeddings.word_embeddings.weight[55] += 1
    with pytest.raises(NotFittedError):
        wrapped(**batch)


class Table(nn.Module):
    """Its columns of ids have tables of different sizes."""

    def __init__(self):
        super().__init__()
        self.small, self.large, self.head, self.gain = nn.Embedding(2, 3), nn.Embedding(50, 3), nn.Linear(12, 3), 1.0

    def forward(self, columns):
        ids = columns["ids"]
        return self.head(self.gain * torch.cat([self.small(ids[:, 0]), self.large(ids[:, 1]), columns["reals"]], 1))


def test_a_saved_probe_keeps_each_id_in_its_range_and_holds_no_row(tmp_path):
    model, reals = Table(), torch.randn(60, 6)
    columns = {"ids": torch.stack([torch.randint(2, (60,)), torch.randint(50, (60,))], 1), "reals": reals}
    wrapped = LaplaceWrapper(model, batch_fn=lambda batch: ((batch,), {}, torch.arange(60) % 3)).fit([columns])
    wrapped.save(tmp_path / "fit")
    values = torch.cat([tensor.flatten().float() for tensor in load_file(tmp_path / "fit").values()])
    assert not torch.isin(torch.cat([reals, model(columns)], 1).cpu(), values).any()
    model.gain = 2.0
    with pytest.raises(CapsaError):
        load(tmp_path / "fit", model)


def test_hooks_fire_once_a_call_after_the_check_that_follows_a_change():
    class Counter:
        def __init__(self):
            self.outputs = []

        def __call__(self, module, args, output):
            self.outputs.append(output)

    model, (x, y) = network(), data()
    before = (wrapped := LaplaceWrapper(model).fit(x, y))(x)
    model[0].register_forward_hook(counter := Counter())
    with ThreadPoolExecutor(4) as pool:
        for out in pool.map(wrapped, [x] * 8):
            assert_same(out, before)
    assert len(counter.outputs) == 8 + 2
    model.eval()
    wrapped.double()(x.double())
    assert len(counter.outputs) <= 8 + 2 + 3


def test_a_fit_has_the_same_id_again_and_another_for_a_model_that_only_a_probe_tells_apart():
    model, (x, y) = Configured(), data()
    model.net.insert(2, nn.Dropout(0.2))
    first, again = (DropoutWrapper(model).fit(x, y)(x).fit_id for _ in range(2))
    model.gain = 2.0
    assert first == again != DropoutWrapper(model).fit(x, y)(x).fit_id


def small():
    return nn.Sequential(nn.Linear(30, 8), nn.Dropout(0.2), nn.Linear(8, 3))


KINDS = {
    "dropout": lambda models, rows: DropoutWrapper(models[0], n_samples=4),
    "listed": lambda models, rows: EnsembleWrapper(models),
    "fitted members": lambda models, rows: EnsembleWrapper([LaplaceWrapper(model).fit(rows) for model in models]),
    "fitted": lambda models, rows: BootstrapWrapper(models[0], n_members=4).fit(rows),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_takes_the_results_of_its_wrapper_in_any_guise_and_no_others(kind, tmp_path):
    models, rows, (x, y) = [small(), small()], data(), data()
    wrapped = KINDS[kind](models, rows)
    rule = ConformalRule().fit(out := wrapped(x), y)
    with pytest.raises(CapsaError, match="another model"):
        rule(KINDS[kind]([small(), small()], rows)(x))
    wrapped.save(tmp_path / "file")
    (restored := KINDS[kind]([small(), small()], rows)).load_state_dict(wrapped.state_dict())
    guises = [
        load(tmp_path / "file", models[0] if kind in ("dropout", "fitted") else models),
        restored,
        pickle.loads(pickle.dumps(wrapped)),
        KINDS[kind](models, rows),
        torch.compile(wrapped, backend="eager"),
        lambda x: copy.deepcopy(wrapped).bfloat16()(x.bfloat16()),
        *([wrapped.export(x).module()] if kind == "listed" else []),
    ]
    for guise in guises:
        rule(result := guise(x))
        assert result.fit_id == out.fit_id != ""
