"""The last layer is found, and what follows it is differentiated, however the model is written."""

import dense
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

from capsa_like import BootstrapWrapper, CapsaError, LaplaceWrapper


class Model(nn.Module):
    """Every layer that a case may use, with the head declared first."""

    def __init__(self, forward):
        super().__init__()
        self.head, self.other, self.wide = nn.Linear(4, 3), nn.Linear(4, 3), nn.Linear(4, 6)
        self.body, self.pixels, self.patches = nn.Linear(4, 4), nn.Conv1d(4, 3, 1), nn.Conv1d(4, 3, 3, padding=1)
        self.matrix, self.offset = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(3))
        self.temperature = nn.Parameter(torch.tensor(1.7))
        self.run = forward

    def forward(self, x):
        return self.run(self, self.body(x).tanh())


def with_unused_head(m, a):
    out = m.head(a[:, 0])
    return out, m.other(a[:, 0])


def overwritten(m, a):
    features = a[:, 0].clone()
    out = m.head(features)
    if not m.head.weight.requires_grad:  # which the dense reference needs it for
        features.zero_()
    out *= 2
    return out


HEAD = ["head.weight", "head.bias"]
CASES = {
    "unused head": (with_unused_head, HEAD),
    "in place": (overwritten, HEAD),
    "temperature": (lambda m, a: m.head(a[:, 0]) / m.temperature, HEAD),
    "temperature per row": (lambda m, a: m.head(a[:, 0]) * a[:, 1, :1].detach().exp(), HEAD),
    "log-softmax": (lambda m, a: m.head(a[:, 0]).log_softmax(-1), HEAD),
    "bounded": (lambda m, a: 3 * m.head(a[:, 0]).tanh(), HEAD),
    "mixed": (lambda m, a: m.head(a[:, 0]).cumsum(-1), HEAD),
    "sliced": (lambda m, a: m.wide(a[:, 0])[:, 1:4], ["wide.weight", "wide.bias"]),
    "reshaped": (lambda m, a: m.wide(a[:, 0]).view(-1, 2, 3), ["wide.weight", "wide.bias"]),
    "tokens": (lambda m, a: m.head(a), HEAD),
    "last token": (lambda m, a: m.head(a)[:, -1], HEAD),
    "pooled": (lambda m, a: (m.head(a) * a[..., :1].detach().softmax(1)).sum(1), HEAD),
    "1×1 convolution": (lambda m, a: m.pixels(a.mT).mT, ["pixels.weight", "pixels.bias"]),
    "matrix product": (lambda m, a: a[:, 0] @ m.matrix + m.offset, ["matrix", "offset"]),
    "addmm": (lambda m, a: torch.addmm(m.offset, a[:, 0], m.matrix), ["matrix", "offset"]),
    "functional": (lambda m, a: F.linear(a[:, 0], m.matrix.T), ["matrix"]),
    "two heads": (
        lambda m, a: torch.cat([m.head(a[:, 0]), m.other(a[:, 0])], -1),
        [*HEAD, "other.weight", "other.bias"],
    ),
}


def data(model):
    x = torch.randn(12, 5, 4, dtype=torch.float64)
    out = model(x)
    return x, torch.randint(3, (out[0] if isinstance(out, tuple) else out).shape[:-1])


@pytest.mark.parametrize("case", CASES)
def test_covariance_matches_a_dense_jacobian(case):
    forward, names = CASES[case]
    model = Model(forward).double().requires_grad_(False)
    x, y = data(model)
    wrapped = LaplaceWrapper(model, curvature="full", prior_precision=0.7).fit(x, y, batch_size=5)
    expected = dense.covariance(model, names, x[:4], dense.gauss_newton(model, names, x), 0.7)
    assert_close(wrapped.covariance(x[:4]).flatten(0, -3), expected)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("curvature", ["kfac", "diagonal"])
def test_the_call_agrees_with_the_covariance(case, curvature):
    model = Model(CASES[case][0]).double()
    x, y = data(model)
    wrapped = LaplaceWrapper(model, curvature=curvature, prior_precision=1e5).fit(x, y)
    hessians = dense.output_hessians(wrapped(x).logits.flatten(0, -2), "classification")
    expected = (hessians * wrapped.covariance(x).flatten(0, -3)).sum((1, 2)) / 2
    assert_close(wrapped(x).epistemic.flatten(), expected, rtol=0.01, atol=0)


def test_a_computed_weight_is_uncertain_as_a_plain_one():
    plain = Model(lambda m, a: m.head(a[:, 0])).double()
    x, y = data(plain)
    expected = LaplaceWrapper(plain).fit(x, y).covariance(x)
    weight_norm(plain.head)
    assert_close(LaplaceWrapper(plain).fit(x, y).covariance(x), expected)


def test_a_reused_layer_is_uncertain_only_as_the_head():
    reused = Model(lambda m, a: m.body(a[:, 0])).double()
    x, y = data(reused)
    separate = Model(lambda m, a: m.second(a[:, 0])).double()
    separate.body, separate.second = reused.body, nn.Linear(4, 4).double()
    separate.second.load_state_dict(reused.body.state_dict())
    assert_close(*(LaplaceWrapper(model).fit(x, y).covariance(x) for model in (reused, separate)))


def test_a_saturated_sigmoid_keeps_its_logit():
    linear, x = nn.Linear(2, 1), torch.randn(30, 2)
    y = (x[:, 0] > 0).float()
    squashed = LaplaceWrapper(nn.Sequential(linear, nn.Sigmoid(), nn.Flatten(0)), from_logits=False).fit(x, y)
    assert_close(squashed(1e3 * x).epistemic, LaplaceWrapper(linear).fit(x, y)(1e3 * x).epistemic[:, 0])


def test_mean_and_variance_from_one_layer():
    def split(m, a):
        mean, log_variance = m.wide(a[:, 0]).chunk(2, -1)
        return mean, log_variance.exp()

    model, x, names = Model(split).double(), torch.randn(20, 1, 4, dtype=torch.float64), ["wide.weight", "wide.bias"]
    wrapped = LaplaceWrapper(model, curvature="full", prior_precision=1).fit(x, torch.randn(20, 3))
    hessian = dense.gauss_newton(model, names, x, variance=model(x)[1].detach())
    assert_close(wrapped.covariance(x), dense.covariance(model, names, x, hessian, 1))


def test_noise_of_reordered_outputs_reaches_the_right_weights():
    model, x = Model(lambda m, a: m.head(a[:, 0]).flip(-1)).double(), torch.randn(20, 1, 4, dtype=torch.float64)
    wrapped = LaplaceWrapper(model, prior_precision=1).fit(x, torch.randn(20, 3) * torch.tensor([1, 3, 9]))
    hessian = dense.gauss_newton(model, HEAD, x, variance=wrapped.noise_std_.square())
    assert_close(wrapped.covariance(x), dense.covariance(model, HEAD, x, hessian, 1))


@pytest.mark.parametrize("wrapper", [LaplaceWrapper, BootstrapWrapper])
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, a: m.patches(a.mT).mean(-1), "patches.weight"),
        (lambda m, a: m.head(a[:, 0]) + m.other(a[:, 1]), "several last layers"),
        (lambda m, a: m.head(a).amax(1), "cannot be followed"),
        (lambda m, a: m.head(a[:, 0]) - m.head(a[:, 0]).mean(0), "several last layers"),
        (lambda m, a: (z := m.head(a[:, 0])) - z.mean(0), "cannot be followed"),
        (lambda m, a: m.head(a[:, 0]).detach(), "no last layer"),
        (lambda m, a: m.head(F.dropout(a[:, 0])), "random in eval mode"),
    ],
)
def test_what_cannot_be_followed_is_refused(wrapper, forward, message):
    model = Model(forward).double()
    with pytest.raises(CapsaError, match=message):
        wrapper(model).fit(*data(model))


def test_a_call_that_takes_another_head_is_refused():
    model = Model(lambda m, a: (m.head if len(a) > 1 else m.other)(a[:, 0])).double()
    x, y = data(model)
    with pytest.raises(CapsaError, match="head.weight"):
        LaplaceWrapper(model).fit(x, y)(x[:1])
