"""Novelty reads each column of a table and each colour of an image, and never the padding or the batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import capsa_like as cl


class Columns(nn.Module):
    """Four numbers and three categories, in one of the ways that models of tables take them."""

    def __init__(self, form):
        super().__init__()
        self.form, self.embedding = form, nn.Embedding(24, 2)
        self.net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, numbers, categories=None):
        if categories is None:
            numbers, categories = numbers[:, :4], numbers[:, 4:].long()
        if self.form == "one embedding":
            embedded = self.embedding(categories + 8 * torch.arange(3, device=numbers.device)).flatten(1)
        else:
            embedded = torch.cat([self.embedding(column) for column in categories.T], 1)
        return self.net(torch.cat([numbers.nan_to_num(), embedded], 1))


def table(count):
    numbers, categories = torch.randn(count, 4), torch.tensor([0, 1, 2, 4, 5])[torch.randint(5, (count, 3))]
    numbers[:, 1] = numbers[:, 1].exp()
    numbers[torch.rand(count) < 0.1, 2] = torch.nan
    return numbers, categories


@pytest.mark.parametrize("form", ["two tensors", "one tensor", "one embedding"])
def test_every_column_and_id_of_a_table_is_read(form):
    def arguments(numbers, categories):
        return (torch.cat([numbers, categories], 1),) if form == "one tensor" else (numbers, categories)

    def flagged(*rows):
        return float((wrapped(*arguments(*rows)).novelty > 3).float().mean())

    sets = [[(*arguments(*table(count)), torch.randint(3, (count,)))] for count in (2000, 600)]
    wrapped = cl.NoveltyWrapper(Columns(form)).fit(sets[0], validation=sets[1])
    assert 0.025 < flagged(*table(2000)) < 0.08
    for column, value in [(0, -999), (0, torch.nan), (1, -1), (2, 8), (3, -8), (4, 3), (5, 7), (6, 3)]:
        numbers, categories = table(100)
        (numbers if column < 4 else categories)[:, column % 4] = value
        assert flagged(numbers, categories) > 0.95, (column, value)


def test_a_tables_arguments_may_come_by_position_or_by_name():
    (numbers, categories), rows = table(300), table(20)
    wrapped = cl.NoveltyWrapper(Columns("two tensors")).fit({"categories": categories, "numbers": numbers})
    assert wrapped(*rows).novelty.equal(wrapped(categories=rows[1], numbers=rows[0]).novelty)


def test_rows_that_are_sorted_by_a_column_still_show_a_gap():
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    x = torch.cat([torch.rand(200) - 1.2, torch.rand(200) + 0.2]).sort().values[:, None]
    wrapped = cl.NoveltyWrapper(model, task="regression").fit(x)
    assert wrapped(torch.zeros(1, 1)).novelty > 3 and (wrapped(x + 1e-3).novelty > 3).float().mean() < 0.1


@pytest.mark.parametrize("channels_last", [False, True])
def test_swapped_colours_are_flagged_though_the_model_ignores_them(channels_last):
    class Grey(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(64, 3)

        def forward(self, images):
            return self.head(images.mean(3 if channels_last else 1).flatten(1))

    def images(count, tint):
        pixels = torch.rand(count, 8, 8, 3) * torch.tensor(tint) + torch.rand(count, 1, 1, 1)
        return pixels if channels_last else pixels.movedim(3, 1)

    wrapped = cl.NoveltyWrapper(Grey()).fit(images(500, [1, 0.8, 0.6]), validation=images(500, [1, 0.8, 0.6]))
    assert (wrapped(images(200, [0.6, 0.8, 1])).novelty > 3).float().mean() > 0.95


class Pooled(nn.Module):
    """It learns of the padding in one of several ways that no argument's name gives away, or by an additive mask."""

    def __init__(self, way):
        super().__init__()
        self.way, self.mix, self.head = way, nn.Linear(6, 12), nn.Linear(12, 3)

    def forward(self, x, attention_mask=None, other=None):
        real = {
            "additive mask": lambda: attention_mask == 0,
            "True at padding": lambda: ~other,
            "lengths": lambda: torch.arange(x.shape[1], device=x.device) < other[:, None],
            "a fill value": lambda: (x != -9).any(2),
        }.get(self.way, lambda: x.any(2))()[..., None]
        hidden = self.mix(x).tanh() * real
        return self.head(hidden if self.way == "zeros in a tagger" else hidden.sum(1) / real.sum(1))


WAYS = [
    "zeros",
    "zeros on the left",
    "zeros in a tagger",
    "a fill value",
    "additive mask",
    "True at padding",
    "lengths",
]


@pytest.mark.parametrize("way", WAYS)
def test_a_row_scores_the_same_alone_and_padded(way):
    def batch(x, lengths):
        real = torch.arange(x.shape[1]) < lengths[:, None]
        x = x.where(real[..., None], {"a fill value": -9, "lengths": 5}.get(way, 0))
        if way == "zeros on the left":
            x = torch.stack([row.roll(len(row) - int(length), 0) for row, length in zip(x, lengths, strict=True)])
        more = {"additive mask": {"attention_mask": ~real * -1e9}, "True at padding": {"other": ~real}}
        return {"x": x} | ({"other": lengths} if way == "lengths" else more.get(way, {}))

    def rows(count):
        return torch.randn(count, 14, 6), torch.randint(4, 15, (count,))

    wrapped = cl.NoveltyWrapper(Pooled(way), class_dim=-1).fit(batch(*rows(300)), validation=batch(*rows(200)))
    x, lengths = rows(12)
    alone = [wrapped(**batch(row[None, :length], length[None])).novelty for row, length in zip(x, lengths, strict=True)]
    assert_close(torch.cat(alone), wrapped(**batch(x, lengths)).novelty, atol=0.01, rtol=0.01)


def test_a_model_that_pads_inside_and_a_constant_embedding_do_not_move_novelty():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "initializer_range": 0.3, "pad_token_id": 0}
    for model in (
        transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)),
        transformers.LongformerForSequenceClassification(transformers.LongformerConfig(attention_window=4, **sizes)),
    ):
        ids = torch.randint(3, 30, (310, 12)) * (torch.arange(12) < torch.randint(5, 13, (310, 1)))
        sets = [{"input_ids": part, "attention_mask": part.sign()} for part in ids.split([200, 100, 10])]
        wrapped = cl.NoveltyWrapper(model).fit(sets[0], validation=sets[1])
        alone = [wrapped(row[row > 0][None], row[row > 0][None].sign()).novelty for row in sets[2]["input_ids"]]
        assert_close(torch.cat(alone), wrapped(**sets[2]).novelty, atol=0.02, rtol=0.01)


def test_rounding_does_not_move_the_score_of_a_popular_input():
    model, popular = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)), torch.full((1, 6), -2.0)
    sets = [torch.randn(count, 6).where(torch.rand(count, 1) > 0.3, popular) for count in (600, 400)]
    novelty = cl.NoveltyWrapper(model).fit(sets[0], validation=sets[1])(popular + 1e-5 * torch.randn(50, 6)).novelty
    assert novelty.max() - novelty.min() < 0.01 and novelty.max() < 1.5


def test_runs_of_one_subject_do_not_tighten_the_scale():
    def subjects(count, n_views):
        return torch.randn(count, 1, 32).add(0.5 * torch.randn(count, n_views, 32)).flatten(0, 1)

    wrapped = cl.NoveltyWrapper(nn.Linear(32, 3)).fit(subjects(40, 40))
    assert (wrapped(subjects(1000, 1)).novelty > 3).float().mean() < 0.12


def test_a_row_with_near_copies_is_no_centre(tmp_path):
    from safetensors.torch import load_file

    x = torch.randn(600, 12)
    cl.wrap(nn.Linear(12, 3)).fit(torch.cat([x, x[:9].repeat(12, 1) + 1e-4 * torch.randn(108, 12)])).save(
        tmp_path / "f"
    )
    lines = [saved.reshape(-1, 12).to(x) for saved in load_file(tmp_path / "f").values() if saved.shape[-1:] == (12,)]
    assert (F.normalize(x[:9]) @ F.normalize(torch.cat(lines)).T).max() < 0.999


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.head = nn.GRU(3, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.recurrent(x)[0][:, -1])


def test_one_placeholder_or_a_dead_channel_in_a_window_is_flagged():
    wrapped = cl.NoveltyWrapper(Forecaster(), task="regression")
    wrapped.fit(torch.randn(800, 24, 3), validation=torch.randn(400, 24, 3))
    sound, placeholder, dead = torch.randn(3, 300, 24, 3)
    placeholder[:, 2, 1], dead[..., 0] = -999, 0
    shares = [float((wrapped(x).novelty > 3).float().mean()) for x in (sound, placeholder, dead)]
    assert shares == pytest.approx([0.05, 1, 1], abs=0.04)


@pytest.mark.slow
def test_windows_that_are_views_of_a_series_are_exported():
    windows = torch.randn(200, 3).unfold(0, 6, 1).transpose(1, 2)
    wrapped = cl.NoveltyWrapper(Forecaster(), task="regression").fit(windows)
    run = wrapped.export(windows[:4]).module()
    for x in (windows[:9], windows[torch.arange(9)], windows[:9].contiguous()):
        assert_close(run(x).novelty, wrapped(x).novelty, atol=1e-3, rtol=1e-3)
