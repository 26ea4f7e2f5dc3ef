"""A result as arrays, as JSON, as a frame and in a file."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hugging_face import bert, encoding
from problems import FIELDS, assert_same, problem
from transformers import BertForTokenClassification

from capsa_like import CapsaError, LaplaceWrapper, cat, decompose, wrap


@pytest.fixture
def out():
    model, x, y = problem()
    return wrap(model).fit(x[:60], y[:60], validation=(x[60:], y[60:]))(x[:5].clone().requires_grad_())


def test_arrays_and_lists_hold_the_fields(out):
    arrays, plain = out.numpy(), json.loads(json.dumps(out.to_dict(), allow_nan=False))
    for name in ("prediction", "logits", "total", "aleatoric", "epistemic", "prediction_std", "novelty"):
        assert getattr(arrays, name).tolist() == plain[name] == getattr(out, name).tolist()
    assert plain["components"] == {"posterior": plain["epistemic"]} and plain["task"] == "classification"
    assert out[2].to_dict()["total"] == plain["total"][2] == arrays[2].total and len(arrays[1:3]) == 2
    assert out.total.requires_grad and not out.detach().cpu().total.requires_grad
    assert out.to(torch.bfloat16).numpy().total.dtype == np.float32


def test_json_names_the_measure_of_its_numbers():
    tasks = ("classification", "regression", "count")
    measures = [decompose(torch.randn(3, 4, 2), task=task).to_dict()["measure"] for task in tasks]
    assert measures == ["entropy", "variance", "variance"]


def test_a_call_that_was_meant_for_predict_says_so(out):
    model, x, y = problem()
    wrapped = LaplaceWrapper(model).fit(x, y)
    for call in (lambda: wrapped(x.cpu().numpy()), lambda: wrapped(x, measure="variance")):
        with pytest.raises(TypeError, match=r"wrapped\.predict"):
            call()
    with pytest.raises(TypeError, match="one row"):
        len(out[0])


def test_a_pandas_mask_selects_rows_in_the_results_order():
    mask = pd.Series([True, False, False, True], index=[13, 11, 10, 12])
    out = replace(decompose(torch.arange(4.0)[None], task="regression"), index=mask.index)
    assert out[mask].prediction.tolist() == [0, 3] and out[mask].index.tolist() == [13, 12]
    with pytest.raises(CapsaError, match="different orders"):
        out[mask.sort_index()]


def test_what_json_lacks_is_none():
    out = decompose(torch.tensor([[[0.0, -torch.inf], [torch.nan, 0.0]]]))
    assert json.loads(json.dumps(out.to_dict(), allow_nan=False))["logits"] == [[0, None], [None, None]]
    assert out.to_frame().label.isna().tolist() == [False, True] and out[1].to_dict()["total"] is None


def test_a_classifiers_frame(out):
    frame = out.to_frame()
    assert list(frame) == [
        "label",
        "probability",
        *(f"prediction_{n}" for n in range(3)),
        "total",
        "aleatoric",
        "epistemic",
        "novelty",
    ]
    assert frame.label.tolist() == out.prediction.argmax(1).tolist()
    assert frame.prediction_2.tolist() == out.prediction[:, 2].tolist()
    assert out[3].to_frame().equals(out[3:4].to_frame()) and len(out[:0].to_frame()) == 0


@pytest.mark.parametrize(("shape", "ends"), [((4,), [""]), ((4, 1), [""]), ((4, 2), ["_0", "_1"])])
def test_a_regressions_frame(shape, ends):
    out = decompose(torch.randn(2, 3, *shape), sources=("a", "b"), task="regression", variance=1.0)
    frame, names = out.to_frame(), ["prediction", "total", "aleatoric", "epistemic", "epistemic_a", "epistemic_b"]
    assert list(frame) == [name + end for name in names for end in ends]
    assert frame[f"epistemic_b{ends[-1]}"].tolist() == out.components["b"].view(4, -1)[:, -1].tolist()


def test_a_cell_holds_a_rows_real_tokens_or_its_pixels():
    inputs = encoding()
    out = LaplaceWrapper(bert(BertForTokenClassification)).fit(inputs).predict(inputs)
    frame = out.to_frame()
    assert frame.total.map(len).tolist() == inputs["attention_mask"].sum(1).tolist()
    assert frame.prediction[3].tolist() == out.prediction[3][out.mask[3]].tolist()
    assert decompose(torch.randn(2, 1, 3, 4, 5), class_dim=1).to_frame().total[0].shape == (4, 5)


def test_torch_load_opens_a_result_without_running_code(out, tmp_path):
    other = decompose(torch.randn(3, 4, 2), measure="variance")
    torch.save({"outs": [out.detach(), other]}, tmp_path / "file")
    first, second = torch.load(tmp_path / "file", weights_only=True)["outs"]
    assert_same(first, out)
    assert second.measure == "variance" and all(hasattr(second, name) for name in FIELDS)


@pytest.mark.parametrize("shape", [(4,), (4, 2), (4, 2, 3)])
def test_a_row_without_its_axis_is_still_one_row(shape):
    out = decompose(torch.randn(3, *shape), task="regression", variance=1.0)
    assert len(out[1].detach().cpu().to_frame()) == 1 and list(out[1].to_frame()) == list(out.to_frame())
    assert_same(cat(list(out)), out)
    assert len(out[out.total > 0].to_frame()) == out.total.numel()
