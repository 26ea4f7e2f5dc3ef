"""What `predict` keeps of the user's data: a frame's index, and a loader's random draws."""

import datetime
import io
import random

import numpy as np
import pandas as pd
import pytest
import torch
from problems import assert_same, problem
from torch import nn
from torch.utils.data import DataLoader, Dataset

import capsa_like
from capsa_like import LaplaceWrapper, cat

DAYS = pd.date_range("2020-03-27", periods=6)
INDEXES = {
    "numbers": pd.Index([5, 3, 3, 9, 0, 1], name="id"),
    "text": pd.Index(["a", "b", None, "d", "e", "f"]),
    "times": DAYS,
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "dates": pd.Index([datetime.date(2020, 1, day) for day in range(1, 7)]),
    "periods": DAYS.to_period("D"),
    "durations": DAYS - DAYS[0],
    "levels": pd.MultiIndex.from_product([["x", "y"], DAYS[:3]], names=["site", "day"]),
}


@pytest.fixture
def fitted():
    model, x, y = problem()
    return LaplaceWrapper(model).fit(x, y), x


@pytest.mark.parametrize("name", INDEXES)
def test_a_frames_index_follows_its_rows(name, fitted):
    (wrapped, x), index = fitted, INDEXES[name]
    out = wrapped.predict(frame := pd.DataFrame(x[:6].numpy(force=True), index), batch_size=4)
    torch.save(out, file := io.BytesIO())
    loaded, chosen = torch.load(io.BytesIO(file.getvalue()), weights_only=True), out.total > out.total.median()
    for result, expected in [
        (out.to(torch.float64).detach(), index),
        (loaded, index),
        (out[[4, 1]], index[[4, 1]]),
        (out[3], index[3:4]),
        (out[chosen], index[chosen.numpy()]),
        (cat([out[4:], out[0]]), index[[4, 5, 0]]),
        (wrapped.predict(part for part in (frame[3:], frame[:3])), index[[3, 4, 5, 0, 1, 2]]),
    ]:
        pd.testing.assert_index_equal(result.to_frame().index, expected)


def test_a_series_keeps_its_index_and_rows_without_one_are_numbered():
    model, x = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 3)), torch.randn(40)
    wrapped, series = LaplaceWrapper(model).fit(x), pd.Series(x.numpy(force=True), range(100, 140))
    assert (out := wrapped.predict(series)).to_frame().index.equals(series.index)
    assert cat([out, wrapped(x).cpu()]).to_frame().index.equals(pd.RangeIndex(80))


def test_frames_may_be_several_arguments_or_several_batches(fitted):
    wrapped, x = fitted
    frames = [pd.DataFrame(part.numpy(force=True)) for part in (x[:5], x[5:10], x[10:15])]
    assert_same(wrapped.predict(frames), wrapped.predict(list(x[:15].split(5))))
    pair = LaplaceWrapper(Sum(4, 3)).fit((x, x, torch.randint(3, (len(x),))))
    assert_same(pair.predict(tuple(frames[:2])), pair.predict((x[:5], x[5:10])))


class Sum(nn.Linear):
    def forward(self, first, second):
        return super().forward(first + second)


class NumbersAndCategories(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(3, 2), nn.Linear(4, 3)

    def forward(self, numbers, categories):
        return self.head(torch.cat([numbers, self.embedding(categories[:, 0])], 1))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_small_integer_codes_reach_an_embedding(dtype):
    numbers, ids = torch.randn(60, 2), torch.randint(3, (60, 1))
    frames = pd.DataFrame(numbers.tolist(), columns=["a", "b"]), pd.DataFrame(ids.tolist(), columns=["c"], dtype=dtype)
    model = NumbersAndCategories()
    expected = LaplaceWrapper(model).fit((numbers, ids, ids[:, 0]))(numbers, ids)
    assert_same(LaplaceWrapper(model).fit((*frames, ids[:, 0])).predict(frames), expected)


def test_a_table_in_the_wrong_form_is_refused_with_its_cause():
    model, x, y = problem()
    frame = pd.DataFrame(x.tolist(), columns=list("abcd"))
    wrapped = LaplaceWrapper(model).fit(frame, y)
    for data, cause in [
        (frame.iloc[0], "one row of a frame"),
        (frame.iloc[0].to_dict(), "For one record"),
        (frame.assign(b="north"), "north"),
    ]:
        with pytest.raises(capsa_like.CapsaError, match=cause):
            wrapped.predict(data)


class Augmented(Dataset):
    def __init__(self, x):
        self.x = x[:24].cpu()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.randn(4, device="cpu") + random.random() + np.random.rand(), index % 3


def seeded(function):
    """What it returns, and the next draw of each global generator."""
    torch.manual_seed(5), random.seed(5), np.random.seed(5)
    return function(), (torch.rand((), device="cpu").item(), random.random(), np.random.rand())


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_loader_draws_as_in_the_users_loop(workers, fitted):
    wrapped, x = fitted
    loader = DataLoader(Augmented(x), 10, num_workers=workers)
    expected, after = seeded(lambda: cat(wrapped(rows.to(x.device)) for rows, _ in loader))
    out, draws = seeded(lambda: wrapped.predict(loader))
    assert_same(out, expected)
    assert draws == after and not wrapped.predict(loader).total.equal(out.total)
    chosen, draws = seeded(lambda: capsa_like.acquire(wrapped, loader, 3, "bald"))
    assert draws == after and chosen.equal(out.epistemic.topk(3).indices)
    report, draws = seeded(lambda: capsa_like.compare({"it": wrapped}, loader))
    assert draws == after and report["it"]["nll"] == pytest.approx(
        capsa_like.evaluate(out, torch.arange(24) % 3)["nll"]
    )
