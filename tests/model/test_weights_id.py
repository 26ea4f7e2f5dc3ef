"""The id of a model's weights is the same for the same function, and differs for another."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from capsa_like._model.fingerprint import weights_id


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 5))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_cast_or_a_copy_keeps_the_id(dtype):
    model = network()
    before = weights_id(model)
    assert len(before) == 16
    assert weights_id(copy.deepcopy(model).to("cpu", dtype)) == before
    assert weights_id(model.to(dtype)) == weights_id(model.float()) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.detach().add_(1e-3 * torch.randn(128, 64)),
        lambda model: model[0].weight.data.add_(1e-3 * torch.randn(128, 64)),
        lambda model: model[3].weight.data.mul_(1.5),
    ],
    ids=["counted write", "uncounted write", "rescaled layer"],
)
def test_other_weights_have_another_id(change):
    model = network()
    before = weights_id(model)
    change(model)
    assert weights_id(model, wait=True) != before


def test_the_id_follows_the_active_adapter():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    bare, model = weights_id(network()), peft.get_peft_model(network(), config)
    first = weights_id(model)
    model.add_adapter("second", config)
    assert weights_id(model) == first != bare
    with model.disable_adapter():
        assert weights_id(model) == bare
    model.set_adapter("second")
    assert weights_id(model) not in (first, bare)


def test_nothing_of_the_model_is_kept():
    model = network()
    weights_id(model)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None
    assert weights_id(network().to("meta")) == weights_id(nn.ReLU()) == ""
