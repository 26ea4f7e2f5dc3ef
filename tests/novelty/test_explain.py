"""`explain` and its plot."""

import math

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import capsa_like as cl


def rows(n):
    """Two columns that move together, a skewed one, and ids without a 2."""
    x = torch.randn(n, 4)
    x[:, 1], x[:, 2] = x[:, 0] + 0.1 * x[:, 1], (x[:, 2] / 2).exp()
    x[:, 3] = torch.tensor([0.0, 1, 3])[torch.randint(3, (n,))]
    return x


def frame(x, columns):
    return pd.DataFrame(x.numpy(), columns=columns)


def first(signals):
    return pd.DataFrame(signals).idxmax(axis=1)


def novelty(model, *data, **options):
    return cl.NoveltyWrapper(model, task="regression", **options).fit(*data)


@pytest.fixture(scope="module")
def wrapped():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    return cl.NoveltyWrapper(model, task="regression").fit(frame(rows(1000), list("abcd")), validation=rows(400))


@pytest.mark.parametrize(
    ("column", "corrupt"),
    [(0, lambda v: v + 5), (2, lambda v: 100 * v), (3, lambda v: 2), (1, lambda v: -999), (1, lambda v: math.nan)],
)
def test_a_corrupted_column_comes_first(wrapped, column, corrupt):
    torch.manual_seed(1)
    x = rows(200)
    x[:, column] = corrupt(x[:, column])
    reordered = frame(x, list("abcd")).assign(unused="text")[["d", "unused", "c", "b", "a"]]
    assert (first(cl.explain(wrapped, reordered)) == "abcd"[column]).mean() >= 0.95


def test_an_odd_combination_of_usual_values_is_no_columns_fault(wrapped):
    signals = cl.explain(wrapped, torch.tensor([[1.0, -1, 1, 0]]))
    assert first(signals)[0] == "combination of columns" and signals["combination of columns"] > 5


def test_values_are_tail_chances(wrapped):
    torch.manual_seed(2)
    for name, values in cl.explain(wrapped, rows(2000)).items():
        assert (
            (0.015 if name in ("column 0", "column 1", "column 2") else 0)
            <= (values > math.log(20)).float().mean()
            < 0.08
        ), name
    at_two_deviations = cl.explain(wrapped, torch.tensor([[2.0, 2, 1, 0]]))["column 0"]
    assert at_two_deviations.item() == pytest.approx(-math.log(math.erfc(2**0.5)), abs=0.7)


def test_it_takes_what_predict_takes(wrapped):
    x = rows(20)
    expected = cl.explain(wrapped, x)
    assert list(expected) == [*(f"column {index}" for index in range(4)), "features", "combination of columns"]
    for data in (x.numpy(), DataLoader(TensorDataset(x), 7, shuffle=True), iter(x.split(6)), {"input": x}):
        assert_close(cl.explain(wrapped, data), expected, atol=1e-3, rtol=1e-3)


def test_no_name_is_lost():
    data = frame(torch.randn(60, 6), ["a", "a", "a (2)", 1, "1", "features"])
    names = ["a", "a (3)", "a (2)", "1", "1 (2)", "features", "features (2)", "combination of columns"]
    assert list(cl.explain(novelty(nn.Linear(6, 1), data), data)) == names


def test_a_frame_names_only_the_argument_that_holds_its_values():
    x, data = torch.randn(60, 2), frame(torch.randn(60, 2), ["p", "q"])
    arguments = {"input1": x, "input2": data}
    names = list(cl.explain(novelty(nn.Bilinear(2, 2, 1), arguments), arguments))
    assert names[:4] == ["input1 column 0", "input1 column 1", "p", "q"]
    flipped = novelty(nn.Linear(2, 1), data, batch_fn=lambda batch: (batch[:, [1, 0]], {}, None))
    assert list(cl.explain(flipped, data))[:2] == ["column 0", "column 1"]


def test_images_series_and_text_have_named_signals():
    torch.manual_seed(0)
    images, series, text = torch.rand(80, 3, 8, 8), torch.randn(80, 2, 12), torch.randint(20, (80, 6))
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 3))
    classifier = cl.NoveltyWrapper(model).fit(images[:50], validation=images[50:])
    assert list(cl.explain(classifier, images)) == [
        "features",
        "flat prediction",
        "early layer 1",
        "texture",
        "colours",
    ]
    forecaster = novelty(nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(40, 1)), series)
    series[0, 1, 5] = 8
    assert first(cl.explain(forecaster, series[:1]))[0] == "channel 1 maximum"
    reader = novelty(nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(24, 1)), text)
    assert list(cl.explain(reader, text)) == ["features", "early layer 1"]


def test_it_refuses_a_wrapper_without_novelty_or_a_fit():
    with pytest.raises(cl.CapsaError, match="LaplaceWrapper has none"):
        cl.explain(cl.LaplaceWrapper(nn.Linear(4, 1)), rows(3))
    with pytest.raises(cl.NotFittedError):
        cl.explain(cl.wrap(nn.Linear(4, 1)), rows(3))


def test_the_plot_ranks_signals_and_keeps_their_names_as_text():
    values = torch.tensor([[1.0, 3], [8, 0], [math.nan, 1], [0, 0]])
    signals = dict(zip(["a", r"$\bad{$", "c", "d"], values, strict=True))
    ax = cl.plot_explanation(signals, top=3, ax=Figure().subplots())
    assert [bar.get_width() for bar in ax.patches] == [4, 2, 1]
    ax.figure.draw_without_rendering()
    assert [bar.get_width() for bar in cl.plot_explanation(signals, 0, ax=Figure().subplots()).patches] == [8, 1, 0]
    for explanation, options in [(signals, {"row": 2}), (signals, {"top": 0}), ({}, {}), (values, {})]:
        with pytest.raises(cl.CapsaError):
            cl.plot_explanation(explanation, **options)
