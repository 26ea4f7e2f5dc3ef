"""The copy of the model that is kept between calls acts as a new one would."""

import gc
import weakref

import pytest
import torch
from accelerators import make_waiting_costly
from problems import assert_same, problem
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from capsa_like import DropoutWrapper, EnsembleWrapper, LaplaceWrapper, NotFittedError, NoveltyWrapper


class Busy(nn.Module):
    """It writes to itself in every way, and its output shows whether an earlier call did."""

    def __init__(self):
        super().__init__()
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(4, 3)
        self.calls, self.seen, self.nested, self.gains = 0, [], {"names": set()}, [1.0]
        self.register_buffer("count", torch.zeros(()), persistent=False)

    def forward(self, x):
        past = self.calls + len(self.seen) + len(self.nested["names"]) + self.count + hasattr(self, "last")
        self.calls, self.last = self.calls + 1, x
        self.seen.append(x)
        self.nested["names"].add(len(self.seen))
        self.count += 1
        return self.head(self.dropout(self.gains[0] * x + past))


@pytest.mark.parametrize("make", [DropoutWrapper, LaplaceWrapper])
def test_what_a_call_writes_lasts_that_call(make):
    model, (_, x, y) = Busy(), problem()
    wrapped = make(model).fit(x, y)
    first = wrapped(x)
    for _ in range(2):
        assert_same(wrapped(x), first, tolerance=0)
    assert (model.calls, model.seen, model.nested, model.count) == (0, [], {"names": set()}, 0)


def test_what_the_user_writes_is_seen():
    model, (_, x, _) = Busy(), problem()
    first = (wrapped := DropoutWrapper(model))(x)
    model.gains[0] = 2.0
    assert_same(wrapped(x / 2), first)
    model.count.data += 1
    assert_same(wrapped((x - 1) / 2), first)
    with model.register_forward_pre_hook(lambda _, args: (args[0] / 2 - 0.5,)):
        assert_same(wrapped(x), first)
    assert_same(wrapped((x - 1) / 2), first)
    model.__class__ = type("Halving", (Busy,), {"forward": lambda self, x: Busy.forward(self, x / 2 - 0.5)})
    assert_same(wrapped(x), first)


class Muting(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.columns, self.rows = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 3)), {}, torch.zeros(())

    def forward(self, x):
        self.rows += len(x)
        for column, value in self.columns.items():
            x[:, column] = value
        return self.head(x + self.rows - len(x))


def test_a_new_key_is_seen_and_a_tensor_attribute_is_left_alone():
    model, (_, x, _) = Muting(), problem()
    wrapped = DropoutWrapper(model)
    expected = [wrapped(x.index_fill(1, torch.tensor(column), 3.0)) for column in range(3)]
    for column, out in enumerate(expected):
        model.columns[column] = 3.0
        assert_same(wrapped(x), out)
        del model.columns[column]
    assert model.rows == 0
    shifted = wrapped(x + 1)
    model.rows += 1
    assert_same(wrapped(x), shifted)
    model.rows.data = torch.tensor(2.0)
    assert_same(wrapped(x - 1), shifted)


def test_another_setting_needs_a_new_fit_and_a_cast_there_and_back_does_not():
    model = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.Flatten(), nn.Linear(12, 3))
    wrapped = LaplaceWrapper(model).fit(x := torch.randn(40, 2, 4))
    before = wrapped(x)
    assert (wrapped.bfloat16().float()(x).prediction - before.prediction).abs().max() < 0.02
    model[0].padding_mode = "reflect"
    with pytest.raises(NotFittedError):
        wrapped(x)


def test_another_view_of_a_weights_storage_is_seen():
    model, x = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 4)), torch.randn(9, 4)
    (dropout := DropoutWrapper(model))(x), (laplace := LaplaceWrapper(model).fit(x))(x)
    model[1].weight.data = model[1].weight.data.T
    assert_same(dropout(x), DropoutWrapper(model)(x))
    with pytest.raises(NotFittedError):
        laplace(x)


def test_an_edit_of_weights_that_were_made_in_inference_mode_is_seen():
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 3)), torch.randn(5, 4)
        (wrapped := DropoutWrapper(model))(x)
        model[1].weight *= 2
    assert_same(wrapped(x), DropoutWrapper(model)(x))


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def test_a_warm_call_adds_as_many_operations_to_a_deep_model_as_to_a_shallow_one():
    added = []
    for depth in (1, 20):
        layers = (layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4)))
        model, (_, x, y) = nn.Sequential(*layers, nn.Linear(4, 3)).eval(), problem()
        (wrapped := LaplaceWrapper(model, prior_precision=1, link="mc").fit(x, y))(x)
        with torch.no_grad(), Operations() as of_wrapper:
            wrapped(x)
        with torch.no_grad(), Operations() as of_model:
            model(x)
        added.append(of_wrapper.count - of_model.count)
    assert added[0] == added[1]


def test_an_accelerator_learns_of_an_unrecorded_change_one_call_late(monkeypatch):
    make_waiting_costly(monkeypatch)
    model, x, y = problem()
    first = (wrapped := LaplaceWrapper(model).fit(x, y))(x)
    model.head.weight.data *= 2
    with pytest.raises(NotFittedError):
        wrapped.predict(x)
    model.head.weight.data /= 2
    assert_same(wrapped(x), first)
    model.head.weight.data *= 2
    wrapped(x)
    with pytest.raises(NotFittedError):
        wrapped(x)


def test_moving_the_wrapper_frees_the_weights_that_calls_kept():
    model, x, y = problem()
    (wrapped := LaplaceWrapper(model).fit(x, y))(x)
    storage = weakref.ref(model.head.weight.untyped_storage())
    wrapped.double()
    gc.collect()
    assert storage() is None and wrapped(x.double()).total.dtype == torch.float64


def test_a_copy_of_an_rnn_does_not_flatten_its_weights_again(monkeypatch):
    rnns, x, flattened = [nn.LSTM(2, 3, batch_first=True) for _ in range(2)], torch.randn(4, 5, 2), []
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", lambda self: flattened.append(self))
    out = EnsembleWrapper(rnns, task="regression", class_dim=-1, noise_std=1)(x)
    assert out.prediction.allclose((rnns[0](x)[0] + rnns[1](x)[0]) / 2, atol=1e-6) and not flattened


class Clipping(nn.Linear):
    limit = 100.0

    def forward(self, x):
        return super().forward(x.clamp(max=self.limit))


def test_a_change_that_the_probe_accepts_reaches_the_next_call():
    model, (_, x, _) = nn.Sequential(Clipping(4, 5), nn.Linear(5, 3)), problem()
    wrapped, far = LaplaceWrapper(model).fit(x, torch.randn(len(x), 3)), torch.full((1, 4), 80.0)
    for limit in (100.0, 50.0, 60.0):
        model[0].limit = limit
        for _ in range(3):
            assert wrapped(far).prediction.allclose(model(far), atol=1e-4)


def test_later_layers_run_unwatched_once_the_early_ones_are_read():
    watched, convolutions = [], [nn.Conv1d(2, 2, 3, padding=1) for _ in range(8)]
    model, x = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(12, 3)), torch.randn(60, 2, 6)

    def look(module, args):
        watched.append(torch.overrides.has_torch_function(args))
        if args[0].isnan().any():
            raise KeyError("The model refuses NaN.")

    for layer in (convolutions[0], convolutions[-1]):
        layer.register_forward_pre_hook(look)
    wrapped = NoveltyWrapper(LaplaceWrapper(model)).fit(x, torch.randint(3, (60,)))
    attributes, rows = [set(vars(part)) for part in model.modules()], 2 * x[:5]
    expected = wrapped(rows.clone().requires_grad_())  # a call for a gradient watches the whole pass
    with pytest.raises(KeyError):
        wrapped(rows * torch.nan)
    for _ in range(2):
        assert wrapped(rows).novelty.allclose(expected.novelty, atol=1e-5) and watched[-2:] == [True, False]
    with torch.device("cpu"):  # the caller's own mode stays on
        assert wrapped(rows).novelty.allclose(expected.novelty, atol=1e-5) and watched[-2:] == [True, True]
    assert not torch.overrides.has_torch_function((x,))
    assert attributes == [set(vars(part)) for part in model.modules()]
