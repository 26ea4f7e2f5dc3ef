"""Ordinary forms of data give the clean form's result, and mistakes get their cause."""

import itertools
from collections import UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import TRAINING, TWO_PASSES, WRAPPERS, Then, assert_same, problem, quietly
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from capsa_like import CapsaError, DropoutWrapper, LaplaceWrapper

READERS = [kind for kind in WRAPPERS if kind not in ("probit", "retrained", "influence in all", "nested")]


def in_turn(cases, kinds=READERS):
    """Give the cases to the kinds of wrapper in turn, until every case and every kind has occurred."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [(kinds[i % len(kinds)], *cases[i % len(cases)]) for i in range(max(len(cases), len(kinds)))]


@pytest.fixture(params=READERS)
def kind(request):
    """Every kind of wrapper, unless a test lists its own."""
    return request.param


@pytest.fixture
def wrap(kind):
    return WRAPPERS[kind]


def batches(x, y, size=32):
    return list(zip(x.split(size), y.split(size), strict=True))


class TwoInputs(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, left, right=None):
        return self.inner(torch.cat([left, right], 1))


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def refilled(x, y):
    buffer = torch.empty(1, 4)
    for row, target in batches(x, y, 1):
        yield buffer.copy_(row), target


INDEXED = {
    "numpy": lambda x, y: (x.double().numpy(force=True), y.numpy(force=True)),
    "reversed strides": lambda x, y: (x.flip(0).numpy(force=True)[::-1], y.tolist()),
    "objects": lambda x, y: (x.numpy(force=True).astype(object), y),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "long epochs": lambda x, y: (DataLoader(TensorDataset(x, y), 32, sampler=RandomSampler(x, True, 1000)),),
    "pair": lambda x, y: ((x, y),),
    "list of two": lambda x, y: ([x, y],),
    "dict of columns": lambda x, y: ({"x": x, "label": y},),
    "dataset": lambda x, y: (TensorDataset(x, y),),
    "shuffled": lambda x, y: (DataLoader(TensorDataset(x, y), 32, shuffle=True),),
    "drop_last": lambda x, y: (DataLoader(TensorDataset(x, y), 32, shuffle=True, drop_last=True),),
    "sampler": lambda x, y: (
        DataLoader(TensorDataset(x.repeat(2, 1), torch.cat([y, y])), 32, sampler=SubsetRandomSampler(range(97))),
    ),
}
STREAMED = {
    "generator": lambda x, y: iter(batches(x, y)),
    "refilled buffer": refilled,
    "batches of one": lambda x, y: batches(x, y, 1),
    "iterable dataset": Stream,
    "batch sampler": lambda x, y: DataLoader(TensorDataset(x, y), batch_sampler=[range(50, 97), range(50)]),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form", "task"),
    [
        *in_turn(zip(INDEXED, itertools.cycle(["classification", "regression"])), [*READERS, "retrained"]),
        # Methods that weight or shuffle examples rely on their indices.
        ("bootstrap", "shuffled", "classification"),
        ("trained", "drop_last", "regression"),
        ("retrained", "sampler", "classification"),
    ],
)
def test_forms_with_indices(wrap, form, task):
    model, x, y = problem(task)
    assert_same(wrap(model).fit(*INDEXED[form](x, y), batch_size=32)(x), wrap(model).fit(x, y, batch_size=32)(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form", "task"),
    [
        ("laplace", "generator", "regression"),
        ("laplace", "refilled buffer", "binary"),
        ("network", "generator", "regression"),
        ("network", "refilled buffer", "binary"),
        ("bootstrap", "generator", "binary"),
        ("bootstrap", "batch sampler", "binary"),
        ("dropout", "iterable dataset", "binary"),
        ("listed", "batches of one", "binary"),
        ("influence", "generator", "binary"),
        ("influence", "batches of one", "binary"),
        ("trained", "refilled buffer", "binary"),
        ("trained", "iterable dataset", "binary"),
        ("retrained", "batch sampler", "binary"),
    ],
)
def test_streams(kind, wrap, form, task):
    model, x, y = problem(task)
    if form in ("refilled buffer", "batches of one"):  # a pass for each row
        x, y = x[:30], y[:30]
    data = STREAMED[form](x, y)
    if form in ("generator", "refilled buffer") and (kind in TWO_PASSES or (kind, task) == ("network", "regression")):
        with pytest.raises(CapsaError, match="second pass"):
            wrap(model).fit(data)
    elif kind not in TRAINING:
        assert_same(wrap(model).fit(data)(x), wrap(model).fit(x, y)(x))
    else:  # the batches are part of the training recipe
        torch.testing.assert_close(wrap(model).fit(data)(x).logits, model(x), atol=1.2, rtol=0)


TWO_INPUTS = [
    lambda a, b, y: [a, b, y],
    lambda a, b, y: ((a, b), y),
    lambda a, b, y: ({"left": a, "right": b}, y),
    lambda a, b, y: UserDict(left=a, right=b, labels=y),
    lambda a, b, y: namedtuple("Batch", "a b y")(a.double().numpy(force=True), b, y.tolist()),
    *(lambda a, b, y, key=key: {"right": b, "left": a, key: y} for key in ("label", "target", "y")),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), in_turn(TWO_INPUTS))
def test_batches_with_two_inputs(wrap, form):
    model, x, y = problem()
    data = [form(rows[:, :1], rows[:, 1:], targets) for rows, targets in batches(x, y)]
    wrapped, expected = wrap(TwoInputs(model)).fit(data), wrap(model).fit(batches(x, y))(x)
    assert_same(wrapped(x[:, :1], right=x[:, 1:]), expected)
    assert_same(wrapped.predict(data), expected)


def test_batch_fn_and_output_fn(wrap):
    model, x, y = problem()
    data = [SimpleNamespace(rows=rows, truth=targets) for rows, targets in batches(x, y)]
    keyed = Then(model, lambda z: {"scores": z})
    with pytest.raises(CapsaError, match="batch_fn"):
        wrap(model).fit(data)
    with pytest.raises(CapsaError, match="output_fn"):
        wrap(keyed).fit(x, y)
    wrapped = wrap(keyed, batch_fn=lambda b: ((b.rows,), {}, b.truth), output_fn=lambda out: out["scores"]).fit(data)
    assert_same(wrapped.predict(data), wrap(model).fit(batches(x, y))(x))


OUTPUTS = [lambda z: (z, z.sum()), lambda z: [z, None, 1], lambda z: {"logits": z}, lambda z: SimpleNamespace(logits=z)]


@pytest.mark.parametrize(("kind", "form"), in_turn(OUTPUTS))
def test_forms_of_output(wrap, form):
    model, x, y = problem()
    assert_same(wrap(Then(model, form)).fit(x, y)(x), wrap(model).fit(x, y)(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "task", "flat_output", "flat_targets"),
    in_turn(
        (task, *flat) for flat in [(True, True), (True, False), (False, True)] for task in ("binary", "regression")
    ),
)
def test_one_column_is_never_broadcast(wrap, task, flat_output, flat_targets):
    inner, x, y = problem(task)
    model, y = Then(inner, lambda z: z[:, :1]), y[:, :1]
    other = Then(model, torch.squeeze) if flat_output else model
    out = wrap(other).fit(x, y[:, 0] if flat_targets else y, batch_size=32).predict(x, batch_size=32)
    assert out.prediction.shape == other(x).shape
    assert_same(out, wrap(model).fit(x, y, batch_size=32)(x))


TARGETS = [
    *(("classification", f) for f in (torch.Tensor.int, torch.Tensor.byte, torch.Tensor.double, F.one_hot)),
    ("classification", lambda y: y[:, None]),
    ("classification", lambda y: y.numpy(force=True).astype(np.uint16)),
    ("classification", lambda y: F.one_hot(y).float()),
    ("binary", torch.Tensor.bool),
    ("binary", torch.Tensor.long),
    ("multilabel", torch.Tensor.bool),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "task", "form"), in_turn(TARGETS))
def test_forms_of_target(wrap, task, form):
    model, x, y = problem(task)
    assert_same(wrap(model).fit(x, form(y))(x), wrap(model).fit(x, y)(x))


@pytest.mark.parametrize("kind", ["laplace", "bootstrap"])
def test_ignored_labels_at_the_end_count_for_nothing(kind):
    model, x, y = problem()
    padded = WRAPPERS[kind](model).fit(torch.cat([x, 9 * x]), torch.cat([y, torch.full_like(y, -100)]))
    assert_same(padded(x), WRAPPERS[kind](model).fit(x, y)(x))


UNLABELLED = [
    lambda x, y: x,
    lambda x, y: x.double().numpy(force=True),
    lambda x, y: list(x.split(10)),
    lambda x, y: x.split(10),
    lambda x, y: DataLoader(TensorDataset(x, y), 10, sampler=WeightedRandomSampler(1 + y, 50)),
    lambda x, y: (x, y),
    lambda x, y: [x, y[:, None]],
    lambda x, y: TensorDataset(x),
    lambda x, y: TensorDataset(x, y),
    lambda x, y: DataLoader(TensorDataset(x, y), 10, shuffle=True, drop_last=True),
    lambda x, y: ({"x": rows} for rows in x.split(10)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), in_turn(UNLABELLED))
def test_predict(wrap, form):
    model, x, y = problem()
    wrapped = wrap(model).fit(x, y)
    assert_same(wrapped.predict(form(x, y), batch_size=7), wrapped(x))


def test_predict_does_not_guess_between_a_target_and_a_mask():
    model, x, _ = problem()
    masked = TwoInputs(model)
    with pytest.raises(CapsaError, match="'right'"):
        DropoutWrapper(masked).predict(TensorDataset(x[:, :2], x[:, 2:]))


def test_predict_does_not_guess_between_two_batches_and_a_pair():
    model, x, _ = problem()
    with pytest.raises(CapsaError, match="as a list"):
        DropoutWrapper(model).predict(x[:90].chunk(2))
    assert len(DropoutWrapper(model).predict(list(x[:90].chunk(2)))) == 90


def test_an_error_inside_the_model_says_what_it_was_given():
    model, x, y = problem()
    with pytest.raises(RuntimeError, match=r"batch 0 .* torch.float32 \(97, 3\)"):
        LaplaceWrapper(model).fit(x[:, :3], y)
    with pytest.raises(CapsaError, match=r"torch.int64 .* floats"):
        LaplaceWrapper(model).fit(x.long(), y)


def spoil(tensor, value):
    tensor = tensor.clone().to(torch.float32)
    tensor[90] = value
    return tensor


MISTAKES = [
    ("classification", {}, lambda x, y: ([],), "empty"),
    ("classification", {}, lambda x, y: (DataLoader(TensorDataset(x[:0], y[:0])),), "empty"),
    ("classification", {}, lambda x, y: (x, y[:-1]), "same number of rows"),
    ("classification", {}, lambda x, y: (x, ["cat"] * 97), "numbers"),
    ("classification", {}, lambda x, y: (list(zip(x, y, strict=True)),), "single example"),
    ("classification", {}, lambda x, y: (batches(x, y), y), "holds its own"),
    ("classification", {}, lambda x, y: ("train.csv",), "DataLoader"),
    ("classification", {}, lambda x, y: ([{"x": x, "y": y, "label": y}],), "could each be the target"),
    ("classification", {}, lambda x, y: ([{"x": x, "id": y, "label": y}],), "not the arguments"),
    ("classification", {}, lambda x, y: ([(x, y, y)],), "cannot take the 2 inputs"),
    ("classification", {}, lambda x, y: ([(x, y)] * 3 + [(spoil(x, torch.inf), y)],), "inputs in batch 3"),
    ("classification", {}, lambda x, y: (x, spoil(y, -1)), "Label -1"),
    ("classification", {"task": "classification"}, lambda x, y: (x, y + 0.5), "real-valued"),
    ("classification", {"class_dim": 2}, lambda x, y: (x, y), "class_dim=2"),
    ("multilabel", {"task": "classification"}, lambda x, y: (x, y), "multilabel"),
    ("binary", {"task": "classification"}, lambda x, y: (x, y), 'task="binary"'),
    ("binary", {"task": "binary"}, lambda x, y: (x, y + 1), "from 0 to 1"),
    ("binary", {}, lambda x, y: (x, 2 * y - 1), "ambiguous"),
    ("binary", {}, lambda x, y: (x, 0.1 + 0.8 * y), "ambiguous"),
    ("regression", {"task": "regression"}, lambda x, y: (x, y[:, 0]), "shape"),
    ("regression", {"noise_std": [1, 2, 3]}, lambda x, y: (x, y), "3 values"),
    ("regression", {"task": "heteroscedastic"}, lambda x, y: (x, y), "mean, variance"),
    (
        "heteroscedastic",
        {"task": "heteroscedastic", "output_fn": lambda out: (out[0], out[1].log())},
        lambda x, y: (x, y),
        "log variance",
    ),
    ("regression", {"output_fn": torch.log}, lambda x, y: (x, y), "outputs in batch 0"),
]
# Each method meets these in its own pass over the data.
WRONG_TARGETS_OR_INPUTS = [
    ("regression", {"task": "regression"}, lambda x, y: (x,), "no targets"),
    ("classification", {}, lambda x, y: (spoil(x, torch.nan), y), "inputs in batch 2 .* NaN"),
    ("classification", {}, lambda x, y: (x, spoil(y, 3)), "Label 3 in batch 2 .* 0 to 2"),
    ("classification", {}, lambda x, y: (x, torch.full_like(y, -100)), "ignored"),
    ("regression", {}, lambda x, y: (x, spoil(y, torch.inf)), "targets in batch 2"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "task", "options", "form", "message"),
    in_turn(MISTAKES) + [(kind, *case) for kind in READERS for case in WRONG_TARGETS_OR_INPUTS],
)
def test_mistakes(wrap, task, options, form, message):
    model, x, y = problem(task)
    with pytest.raises(CapsaError, match=message):
        wrap(model, **options).fit(*form(x, y), batch_size=32)


def test_mistakes_in_validation_data_are_named(wrap):
    model, x, y = problem()
    with pytest.raises(CapsaError, match="batch 0 of the validation data"):
        wrap(model).fit(x, y, validation=(x, y + 1))


def test_one_output_without_targets_is_refused():
    model, x, _ = problem("binary")
    with pytest.raises(CapsaError, match='task="binary" or task="regression"'):
        DropoutWrapper(model)(x)


def test_whole_numbers_and_fractions_can_be_a_regression():
    model, x, _ = problem("binary")
    assert LaplaceWrapper(model).fit(x, model(x).detach().round().long())(x).task == "regression"
    bounded = Then(model, lambda z: 0.5 + z / 50)
    assert LaplaceWrapper(bounded).fit(x, bounded(x).detach() + 0.01 * x[:, :1])(x).task == "regression"


def test_probabilities_made_without_a_softmax_are_told_from_their_values():
    model, x, y = problem()
    by_hand = Then(model, lambda z: z.exp() / z.exp().sum(-1, keepdim=True))
    wrapped = DropoutWrapper(by_hand)
    wrapped(x[:1])
    with pytest.raises(CapsaError, match="from_logits=False"):
        wrapped(x)
    assert_same(LaplaceWrapper(by_hand, from_logits=False).fit(x, y)(x), LaplaceWrapper(model).fit(x, y)(x))


def test_the_class_axis(wrap):
    model = nn.Sequential(nn.Conv1d(2, 5, 3, padding=1), nn.Dropout(0.2), nn.Conv1d(5, 3, 1)).eval()
    x, y = torch.randn(20, 2, 6), torch.randint(3, (20, 6))
    out = wrap(model).fit(x, y)(x)
    assert out.prediction.shape == (20, 3, 6) and out.epistemic.shape == (20, 6)
    torch.testing.assert_close(out.prediction.sum(1), torch.ones(20, 6))
    assert_same(wrap(model).fit(x, F.one_hot(y).mT)(x), out)
    with pytest.raises(CapsaError, match=r"shape \(20, 3, 3\), so the class axis is ambiguous"):
        wrap(model).fit(x[..., :3], y[:, :3])
    assert quietly(wrap(model, class_dim=1).fit, x[..., :3], y[:, :3])(x).epistemic.shape == (20, 6)


def test_a_weighted_sampler_sets_the_mix_of_the_data_and_not_its_size():
    model, x, y = problem()
    loader = DataLoader(TensorDataset(x, y), 32, sampler=WeightedRandomSampler(torch.ones(97), 5000))
    drawn, plain = (LaplaceWrapper(model, prior_precision=1).fit(*data)(x) for data in ((loader,), (x, y)))
    assert drawn.epistemic.mean().item() == pytest.approx(plain.epistemic.mean().item(), rel=0.25)


def test_a_list_of_examples_is_not_read_as_batches():
    model, x = nn.Linear(3, 3), torch.randn(40, 3)
    with pytest.raises(CapsaError, match="single example"):
        LaplaceWrapper(model).fit(list(zip(x, F.one_hot(x.argmax(1)), strict=True)))
    with pytest.raises(CapsaError, match="single example"):
        LaplaceWrapper(model).fit(x, x.argmax(1)).predict(list(x))


def test_predict_does_not_cut_a_sequence_into_batches():
    model = Then(nn.Sequential(nn.Dropout(), nn.RNN(2, 3)), lambda out: out[0][-1])
    with pytest.raises(CapsaError, match="not on axis 0"):
        DropoutWrapper(model, task="classification").predict(torch.randn(200, 6, 2))


@pytest.mark.parametrize("outputs", [1, 2])
def test_padding_does_not_change_a_regression_on_tokens(kind, wrap, outputs):
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout1d(1e-9), nn.Linear(6, outputs)).eval()
    x = torch.randn(20, 4, 3)
    y = model(x).detach() + torch.randn(20, 4, outputs)
    padded = nn.functional.pad(x, (0, 0, 0, 3)), nn.functional.pad(y, (0, 0, 0, 3), value=-100)
    assert_same(*(wrap(model, class_dim=-1).fit(*data, batch_size=8)(x) for data in (padded, (x, y))))


def test_targets_beside_a_loader_are_refused_with_a_collate_fn_too():
    x, y = torch.randn(8, 2), torch.randn(8, 1)
    with pytest.raises(CapsaError, match="holds its own"):
        LaplaceWrapper(nn.Linear(2, 1)).fit(DataLoader(TensorDataset(x, y), 4), y, collate_fn=list)
