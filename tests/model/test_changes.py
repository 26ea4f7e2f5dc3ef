"""A call notices that the model is no longer that of the fit, and peft's adapters count as what was trained."""

import copy

import peft
import pytest
import torch
from problems import assert_same
from torch import nn

from capsa_like import CapsaError, EnsembleWrapper, LaplaceWrapper, NotFittedError, load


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
    assert_same(*(LaplaceWrapper(own, layers="all", prior_precision=5).fit(x, y)(x) for own in (model, loaded)))
    with pytest.raises(CapsaError, match="is_trainable"):
        EnsembleWrapper(loaded).fit(x, y)


def test_a_fresh_adapter_adds_nothing_at_first():
    base, (x, y), starts = network(), data(), []

    def train_fn(member, loader):
        starts.append(member.base_model.model[0](x).detach())
        for parameter in filter(lambda own: own.requires_grad, member.parameters()):
            parameter.data += 0.01 * torch.randn_like(parameter)

    EnsembleWrapper(adapted(base)[0], n_members=2, train_fn=train_fn).fit(x, y)
    assert torch.equal(torch.stack(starts), base[0](x).expand(2, -1, -1))
