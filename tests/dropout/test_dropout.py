import copy

import pytest
import torch
import torch.nn.functional as F
from problems import assert_same
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from capsa_like import CapsaError, CapsaWarning, DropoutWrapper


class Model(nn.Module):
    """(B, 4, 4) -> (B, 3), through `middle`."""

    def __init__(self, middle, layer=None):
        super().__init__()
        self.first, self.layer, self.head, self.middle = nn.Linear(4, 4), layer, nn.Linear(4, 3), middle

    def forward(self, x):
        return self.head(self.middle(self, self.first(x)).tanh().mean(1))


def through(layer):
    return Model(lambda m, a: m.layer(a), layer)


def discarded(m, a):
    F.dropout(a, 0.4, m.training, inplace=True)
    return a


def packed(m, a):
    lengths = torch.full((len(a),), 3, device="cpu")
    return m.layer(pack_padded_sequence(a, lengths, batch_first=True))[1].transpose(0, 1)


def encoder(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, 0.3, **options)


CASES = {
    "module": lambda: through(nn.Dropout(0.4)),
    "in place": lambda: through(nn.Dropout(0.4, inplace=True)),
    "in place, result unused": lambda: Model(discarded),
    "channels": lambda: through(nn.Dropout1d(0.4)),
    "channels of an image": lambda: Model(lambda m, a: m.layer(a.view(-1, 4, 2, 2)).view(-1, 4, 4), nn.Dropout2d(0.4)),
    "alpha": lambda: through(nn.AlphaDropout(0.3)),
    "feature alpha": lambda: through(nn.FeatureAlphaDropout(0.3)),
    "functional": lambda: Model(lambda m, a: F.dropout(a, 0.4, m.training)),
    "in a branch": lambda: Model(lambda m, a: torch.dropout(a, 0.4, True) if m.training else a),
    "attention": lambda: Model(
        lambda m, a: F.scaled_dot_product_attention(a, a, a, dropout_p=0.4 * m.training, is_causal=True)
    ),
    "transformer": lambda: through(encoder(batch_first=True)),
    "transformer, time first": lambda: Model(lambda m, a: m.layer(a.transpose(0, 1)).transpose(0, 1), encoder()),
    "lstm": lambda: Model(
        lambda m, a: m.layer(a)[0], nn.LSTM(4, 2, 3, dropout=0.4, batch_first=True, bidirectional=True)
    ),
    "data-dependent branch": lambda: Model(lambda m, a: d if (d := m.layer(a)).sum() > -1e9 else -d, nn.Dropout(0.4)),
    "merged axes": lambda: Model(lambda m, a: m.layer(a.flatten(0, 1)).view(a.shape), nn.Dropout(0.4)),
    "packed": lambda: Model(packed, nn.GRU(4, 4, 2, dropout=0.4)),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_draws_match_train_mode_in_distribution(case):
    model, x, count = CASES[case]().eval(), torch.randn(4, 4, 4), 800
    draws = DropoutWrapper(model, n_samples=count).sample(x)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # whose RNNs draw their masks in another way
        expected = model.train()(x.repeat(8000, 1, 1)).unflatten(0, (8000, 4))
    std = expected.std(0)
    assert ((draws.mean(0) - expected.mean(0)).abs() < 4.5 * std / count**0.5).all()
    assert_close(draws.std(0), std, rtol=0.15, atol=0)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("merged axes", "packed")])
def test_a_row_ignores_its_batch_when_every_axis_is_as_long_as_the_batch(case):
    model, x = CASES[case](), torch.randn(4, 4, 4)
    whole = DropoutWrapper(model, n_samples=5).sample(x)
    assert_close(DropoutWrapper(model, n_samples=5).sample(x[2:3]), whole[:, 2:3])


def test_rows_on_another_axis_keep_independent_masks():
    model = nn.Sequential(nn.Dropout(0.5), nn.RNN(1, 2))
    x = torch.ones(6, 1, 1)  # six steps of one sequence
    draws = DropoutWrapper(model, task="classification", class_dim=-1, n_samples=300).sample(x)
    assert len(draws[:, -1].unique(dim=0)) > 32


def test_work_before_the_first_dropout_is_done_once():
    model, x, calls = through(nn.Dropout(0.4, inplace=True)), torch.randn(50, 4, 4), []
    wrapped = DropoutWrapper(model)
    wrapped(x)
    for layer in (model.first, model.head):
        layer.register_forward_pre_hook(lambda module, args: calls.append(len(args[0])))
    wrapped(x)
    assert calls == [50, 50]


def test_chunks_make_no_difference(monkeypatch):
    model, x = CASES["transformer"](), torch.randn(7, 4, 4)
    expected = DropoutWrapper(model, n_samples=140)(x)
    monkeypatch.setattr("capsa_like._runtime.budgets.DROPOUT_PASS", 1000)
    assert_same(DropoutWrapper(model, n_samples=140)(x), expected)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Shrinking(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        if self.training:
            self.weight.data.mul_(0.5)
        return x * self.weight


@pytest.mark.parametrize(
    "build",
    [
        lambda: Model(lambda m, a: F.dropout(m.layer(a), 0.4, m.training), Noisy()),
        lambda: Model(lambda m, a: F.dropout(m.layer(a), 0.4, m.training), Shrinking()),
        lambda: Model(lambda m, a: F.dropout(m.layer(a), 0.4, m.training), nn.BatchNorm1d(4, eps=1e-12)),
        lambda: Model(
            lambda m, a: F.dropout(a + m.training * torch.rand_like(a) if m.training else a, 0.4, m.training)
        ),
    ],
)
def test_nothing_but_dropout_is_turned_on(build):
    model, x, plain = build(), torch.randn(5, 4, 4), through(nn.Dropout(0.4))
    plain.first, plain.head = model.first, model.head
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert_same(DropoutWrapper(model)(x), DropoutWrapper(plain)(x))
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_dropout_that_cannot_run_alone_is_refused():
    model = Model(lambda m, a: F.dropout(a + torch.rand_like(a)) if m.training else a)
    with pytest.raises(CapsaError, match="cannot run alone"):
        DropoutWrapper(model)(torch.randn(5, 4, 4))


@pytest.mark.parametrize("layer", [nn.Identity(), nn.Dropout(0)])
def test_p_adds_dropout_before_the_last_layer(layer):
    model, x = through(layer), torch.randn(5, 4, 4)
    with pytest.raises(CapsaError, match="p=0.1"):
        DropoutWrapper(model)(x)
    out = DropoutWrapper(model, p=0.2, n_samples=5000, noise_std=1)(x)
    features = model.first(x).tanh().mean(1)
    assert_close(out.epistemic, features.square() @ model.head.weight.square().T * 0.2 / 0.8, rtol=0.1, atol=0)


def test_p_beside_the_models_own_dropout_is_reported():
    with pytest.warns(CapsaWarning, match="not used"):
        DropoutWrapper(CASES["module"](), p=0.1)(torch.randn(5, 4, 4))


def test_draws_that_overshoot_the_residuals_leave_some_noise():
    model, x = CASES["module"]().eval(), torch.randn(50, 4, 4)
    wrapped, y = DropoutWrapper(model), model(x).detach()
    out = wrapped.fit(x, y)(x)
    assert_close(out.aleatoric[0], (out.prediction - y).square().mean(0) / 4, rtol=1e-3, atol=0)


@pytest.mark.parametrize("p", [0, 1, -0.1, "0.1"])
def test_bad_rates(p):
    with pytest.raises(CapsaError, match="p "):
        DropoutWrapper(nn.Linear(2, 2), p=p)
