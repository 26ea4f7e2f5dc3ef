"""The last layer is found, and what follows it is differentiated, however the model is written."""

import itertools
import weakref

import dense
import pytest
import torch
import torch.nn.functional as F
from last_layers import CASES, HEAD, SLOW, Model, data
from problems import Then
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

from capsa_like import BootstrapWrapper, CapsaError, DropoutWrapper, LaplaceWrapper
from capsa_like._autodiff.head_search import find_last_layer
from capsa_like._errors import NoFastRule
from capsa_like._model.inputs import Inputs
from capsa_like._model.run import Runner
from capsa_like._runtime.randomness import example_weights, generator


@pytest.mark.parametrize("case", CASES)
def test_covariance_matches_a_dense_jacobian(case):
    forward, names = CASES[case]
    model = Model(forward).double().requires_grad_(False)
    x, y = data(model)
    wrapped = LaplaceWrapper(model, curvature="full", prior_precision=0.7).fit(x, y, batch_size=5)
    expected = dense.covariance(model, names, x[:4], dense.gauss_newton(model, names, x), 0.7)
    assert_close(wrapped.covariance(x[:4]).flatten(0, -3), expected)


@pytest.mark.parametrize(("case", "curvature"), list(zip(CASES, itertools.cycle(["kfac", "ekfac", "diagonal"]))))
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


@pytest.mark.parametrize("curvature", ["kfac", "ekfac"])
def test_noise_of_reordered_outputs_reaches_the_right_weights(curvature):
    model, x = Model(lambda m, a: m.head(a[:, 0]).flip(-1)).double(), torch.randn(20, 1, 4, dtype=torch.float64)
    wrapped = LaplaceWrapper(model, curvature=curvature, prior_precision=1).fit(
        x, torch.randn(20, 3) * torch.tensor([1, 3, 9])
    )
    hessian = dense.gauss_newton(model, HEAD, x, variance=wrapped.noise_std_.square())
    assert_close(wrapped.covariance(x), dense.covariance(model, HEAD, x, hessian, 1))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(2, 3, 4, padding="same"), (6,)),
        (lambda: nn.Conv1d(2, 3, 1, stride=2, padding=1), (5,)),
        (lambda: nn.Conv2d(2, 3, (3, 2), stride=(2, 1), dilation=(1, 2), padding=(1, 2), bias=False), (5, 4)),
        (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (3, 4)),
        (lambda: nn.Conv3d(2, 3, 2, padding="valid"), (3, 2, 3)),
        (lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.Upsample((4, 5), mode="bicubic")), (3, 4)),
    ],
)
def test_convolutions_as_the_head(layer, shape):
    model, x = layer().double(), torch.randn(6, 2, *shape, dtype=torch.float64)
    names = [name for name, _ in model.named_parameters()]
    wrapped = LaplaceWrapper(model, curvature="full", prior_precision=0.7, class_dim=1).fit(x, model(x).argmax(1))
    expected = dense.covariance(model, names, x[:2], dense.gauss_newton(model, names, x, class_dim=1), 0.7, 1)
    assert_close(wrapped.covariance(x[:2]).flatten(0, -3), expected)


@pytest.mark.parametrize(("wrapper", "case"), [(LaplaceWrapper, "upsampled"), (BootstrapWrapper, "transposed")])
def test_gradients_reach_the_input_through_the_tail(wrapper, case):
    model = Model((CASES | SLOW)[case][0]).double()
    x, y = data(model)
    wrapped = wrapper(model).fit(x[:4], y[:4])
    assert torch.autograd.gradcheck(lambda rows: wrapped(rows).epistemic, x[:1].requires_grad_(), fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", SLOW)
def test_laplace_is_exact_on_a_last_layer_with_no_fast_rule(case):
    forward, names = SLOW[case]
    model = Model(forward).double()
    x, y = data(model)
    wrapped = LaplaceWrapper(model, curvature="full", prior_precision=0.7).fit(zip(x.split(5), y.split(5), strict=True))
    expected = dense.covariance(model, names, x[:4], dense.gauss_newton(model, names, x), 0.7)
    assert_close(wrapped.covariance(x[:4]).flatten(0, -3), expected)
    assert (LaplaceWrapper(model).fit(x, y)(x).epistemic > 0).all()


@pytest.mark.parametrize("case", SLOW)
def test_the_bootstrap_refits_such_a_layer_in_its_dense_jacobian(case):
    forward, names = SLOW[case]
    model = Model(forward).double()
    x, y = data(model)
    draws = BootstrapWrapper(model, n_members=2, prior_precision=2.0).fit(x, y, batch_size=5).sample(x)
    outputs, j = dense.jacobian(model, names, x)
    for member, draw in enumerate(draws):
        w = example_weights("dirichlet", len(x), 0, member).repeat_interleave(len(outputs) // len(x))
        centre = torch.randn(j.shape[-1], generator=generator(0, "centre", member), device="cpu").to(j) / 2**0.5
        change = torch.zeros_like(centre)
        for _ in range(40):  # damped Newton
            p = (outputs + j @ change).softmax(-1)
            gradient = torch.einsum("p,pc,pck->k", w, p - F.one_hot(y.flatten(), 3), j) + 2 * (change - centre)
            hessian = (w[:, None, None] * j.mT @ (p.diag_embed() - p[..., None] * p[:, None]) @ j).sum(0)
            step = torch.linalg.solve(hessian + 2 * torch.eye(len(change)), gradient)
            change = change - step / (1 + step.norm())
        assert_close(draw.flatten(0, -2), outputs + j @ change, atol=1e-4, rtol=0)


def test_the_dense_bootstrap_chooses_the_prior_of_the_fast_one_in_regression():
    fast = Model(lambda m, a: a[:, 0] @ m.matrix + m.offset).double()
    slow = Model(lambda m, a: torch.einsum("bd,dc->bc", a[:, 0], m.matrix) + m.offset).double()
    fast.offset.data += 50
    slow.load_state_dict(fast.state_dict())
    x = torch.randn(40, 1, 4, dtype=torch.float64)
    y = fast(x).detach() + 0.1 * torch.randn(40, 3)
    expected, actual = (BootstrapWrapper(m, n_members=2, noise_std=0.1).fit(x, y) for m in (fast, slow))
    assert_close(actual.prior_precision_, expected.prior_precision_.repeat(5))
    assert_close(*(BootstrapWrapper(model).fit(x, y).noise_std_ for model in (slow, fast)), rtol=0.1, atol=0)


@pytest.mark.parametrize("tail", [lambda z: z.amax(1), lambda z: z.cumsum(1) * torch.tensor([1, 2])])
def test_two_classes_that_are_not_mixed_alike_are_not_taken_to_be(tail):
    model, x = Then(nn.Linear(4, 2), tail).double(), torch.randn(12, 5, 4, dtype=torch.float64)
    names = ["inner.weight", "inner.bias"]
    wrapped = LaplaceWrapper(model, curvature="full", prior_precision=0.7).fit(x, model(x).argmax(-1))
    expected = dense.covariance(model, names, x, dense.gauss_newton(model, names, x), 0.7)
    assert_close(wrapped.covariance(x).flatten(0, -3), expected)


def test_a_dense_jacobian_too_large_is_refused():
    model = Model(SLOW["transposed"][0]).double()
    with pytest.raises(MemoryError, match="transposed.weight.*GiB.*LaplaceWrapper"):
        BootstrapWrapper(model, max_memory_gib=1e-5).fit(*data(model))


@pytest.mark.parametrize("case", ["patches", *list(SLOW)[3:]])
def test_added_dropout_drops_the_last_layers_input(case):
    model, x = Model((CASES | SLOW)[case][0]), torch.randn(2, 5, 4)
    draws = DropoutWrapper(model, p=0.3, n_samples=3000, class_dim=-1).sample(x)
    with torch.no_grad():
        expected = model.run(model, F.dropout(model.body(x).tanh().repeat(3000, 1, 1), 0.3)).view(draws.shape)
    assert_close(draws.std(0), expected.std(0), rtol=0.15, atol=0)


def test_added_dropout_needs_features():
    with pytest.raises(CapsaError, match="no features to drop"):
        DropoutWrapper(nn.Embedding(5, 3), p=0.1)(torch.arange(4))


@pytest.mark.parametrize("wrapper", [LaplaceWrapper, BootstrapWrapper])
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, a: m.head(a[:, 0]) - m.head(a[:, 0]).mean(0), "other rows"),
        (lambda m, a: (z := m.head(a[:, 0])) - z.mean(0), "other rows"),
        (lambda m, a: m.head(a[:, 0]).detach(), "no last layer"),
        (lambda m, a: m.head(F.dropout(a[:, 0])), "random in eval mode"),
        (lambda m, a: m.head(F.dropout(a)).amax(1), "random in eval mode"),
    ],
)
def test_what_cannot_be_followed_is_refused(wrapper, forward, message):
    model = Model(forward).double()
    with pytest.raises(CapsaError, match=message) as caught:
        wrapper(model).fit(*data(model))
    assert not isinstance(caught.value, NoFastRule)


def test_a_row_whose_tail_takes_a_form_that_fit_never_saw(monkeypatch):
    model, x = Then(nn.Linear(1, 2, bias=False), lambda z: z.sort().values), torch.rand(20, 1) + 0.1
    model.inner.weight.data = torch.tensor([[1.0], [2.0]])
    wrapped = LaplaceWrapper(model, noise_std=1).fit(x, model(x).detach())
    monkeypatch.setattr("capsa_like._autodiff.head_jacobian.can_branch_cheaply", lambda _: True)
    assert_close(wrapped(-torch.ones(1, 1)).epistemic, wrapped(torch.ones(1, 1)).epistemic.flip(1))
    monkeypatch.setattr("capsa_like._autodiff.head_jacobian.can_branch_cheaply", lambda _: False)
    assert_close(wrapped(-torch.ones(1, 1)).epistemic, wrapped(torch.ones(1, 1)).epistemic.flip(1))


def test_finding_the_last_layer_keeps_no_activations():
    def forward(m, a):
        hidden = a.exp()
        reference = weakref.ref(hidden)
        features = m.body(hidden).tanh() + hidden.sin()
        del hidden
        assert reference() is None
        return m.head(features[:, 0])

    layer = find_last_layer(model := Model(forward), Runner(None, True, model), Inputs((torch.randn(3, 5, 4),), {}))
    assert layer.parameters == HEAD


def test_a_call_that_takes_another_head_is_refused():
    model = Model(lambda m, a: (m.head if len(a) > 1 else m.other)(a[:, 0])).double()
    x, y = data(model)
    with pytest.raises(CapsaError, match="head.weight"):
        LaplaceWrapper(model).fit(x, y)(x[:1])
