"""Laplace over all layers or named ones: each structure against its definition, and what must not change a fit."""

import dense
import pytest
import torch
import torch.nn.functional as F
from problems import TASKS, Then, assert_same, in_turn, problem
from torch import nn
from torch.testing import assert_close
from zoo_models import Net

from capsa_like import CapsaError, CapsaWarning, DropoutWrapper, LaplaceWrapper

CURVATURES = ["kfac", "ekfac", "diagonal", "full"]


def laplace(model, curvature="kfac", prior=2.0, **options):
    return LaplaceWrapper(model, **{"layers": "all", "curvature": curvature, "prior_precision": prior} | options)


def names(model):
    return [name for name, _ in model.named_parameters()]


def kronecker_factors(model, index, x):
    """G and A of one layer of a Sequential, with positions as examples, and its Jacobian as (P, C, Z·D)."""
    layer, a = model[index], model[:index](x).detach()
    z = layer(a).detach()
    slopes = torch.autograd.functional.jacobian(lambda z: model[index + 1 :](z.clone()).sum(0), z).movedim(1, 0)
    if isinstance(layer, nn.Conv2d):
        a, slopes = F.unfold(a, layer.kernel_size, padding=layer.padding).mT, slopes.flatten(3).mT
    else:
        a, slopes = a[:, None], slopes[:, :, None]
    a = F.pad(a, (0, 1), value=1.0)  # (P, T, D), and slopes are (P, C, T, Z)
    g = torch.einsum("pctz,pce,pety->zy", slopes, dense.output_hessians(model(x).detach(), "classification"), slopes)
    features = a.flatten(0, 1)
    return g, features.T @ features / len(features), torch.einsum("pctz,ptd->pczd", slopes, a).flatten(2)


@pytest.mark.parametrize("curvature", ["kfac", "ekfac"])
@pytest.mark.parametrize("in_place", [False, True])
def test_factored_curvatures_match_their_definitions(curvature, in_place):
    """ReLU and max pooling leave many positions without a gradient, and those still count."""
    convolution = nn.Conv2d(2, 2, 3, padding=1), nn.ReLU(in_place), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*convolution, nn.Linear(8, 2), nn.ReLU(in_place), nn.Linear(2, 3)).double()
    x, y, expected = torch.randn(30, 2, 4, 4, dtype=torch.float64), torch.randint(3, (30,)), 0
    hessians = dense.output_hessians(model(x).detach(), "classification")
    for index in (0, 4, 6):
        g, a, j = kronecker_factors(model, index, x)
        h = torch.kron(g.contiguous(), a.contiguous())
        if curvature == "ekfac":
            q = torch.kron(*(torch.linalg.eigh(factor)[1].contiguous() for factor in (g, a)))
            h = q @ (q.T @ (j.mT @ hessians @ j).sum(0) @ q).diag().diag() @ q.T
        expected = expected + j @ torch.linalg.inv(h + 0.1 * torch.eye(len(h))) @ j.mT
    assert_close(laplace(model, curvature, 0.1).fit(x, y, batch_size=7).covariance(x), expected)


@pytest.mark.parametrize("places", [1, 2, 40])
def test_kfac_is_exact_for_one_layer_at_any_number_of_positions(places):
    """Squared error weighs all positions alike. The three sizes take the three ways to contract a Jacobian."""
    model, x = nn.Linear(3, 2).double(), torch.randn(5, places, 3, dtype=torch.float64)
    wrapped = laplace(model, noise_std=[0.5, 2], class_dim=-1).fit(x, torch.randn(5, places, 2))
    hessian = dense.gauss_newton(model, names(model), x, variance=torch.tensor([0.25, 4], dtype=torch.float64))
    expected = dense.covariance(model, names(model), x, hessian, 2)
    assert_close(wrapped.covariance(x).flatten(0, 1), expected)
    assert_close(wrapped(x).epistemic.flatten(0, 1), expected.diagonal(dim1=1, dim2=2))


def test_an_embedding_alone_is_exact_under_kfac():
    model, ids = nn.Embedding(9, 2, padding_idx=0).double(), torch.randint(8, (6, 5))
    wrapped = laplace(model, noise_std=1, class_dim=-1).fit(ids, torch.randn(6, 5, 2))
    counts = torch.bincount(ids.flatten(), minlength=9).double()
    assert_close(wrapped(torch.arange(9)[None]).epistemic[0, :, 0], (torch.arange(9) > 0) / (counts + 2))


def test_a_factor_too_wide_keeps_its_diagonal(monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.DENSE_FACTOR", 2)
    model, x = nn.Linear(3, 4).double(), torch.randn(20, 3, dtype=torch.float64)
    wide, diagonal = (laplace(model, c, noise_std=1).fit(x, torch.randn(20, 4)) for c in ("kfac", "diagonal"))
    assert_close(wide.covariance(x), diagonal.covariance(x))
    assert "diagonal over outputs and inputs" in wide.summary()


@pytest.mark.parametrize(("task", "curvature"), [*in_turn(TASKS, CURVATURES), *in_turn(TASKS, reversed(CURVATURES))])
def test_naming_the_head_gives_the_last_layer(task, curvature):
    model, x, y = problem(task)
    options = {"noise_std": [1, 2]} if task == "regression" else {}
    named, last = (laplace(model.double(), curvature, layers=s, **options).fit(x, y) for s in (["head"], "last"))
    assert_close(named.covariance(x.double()), last.covariance(x.double()))
    assert named.log_evidence_ == pytest.approx(last.log_evidence_)


def test_named_layers_and_frozen_parameters():
    model, x, y = problem()
    model, x = model.double(), x.double()
    model.body[0].bias.requires_grad_(False)
    model.body[1].requires_grad_(False)
    for layers, chosen in {
        "all": ["body.0.weight", "head.weight", "head.bias"],
        ("body",): ["body.0.weight"],
        ("body.1", "head.bias"): ["body.1.weight", "body.1.bias", "head.bias"],
    }.items():
        wrapped = laplace(model, "full", layers=layers).fit(x, y)
        assert_close(wrapped.covariance(x), dense.covariance(model, chosen, x, dense.gauss_newton(model, chosen, x), 2))
        assert "held fixed" in wrapped.summary()


def test_summary_lists_each_group_with_its_structure_and_memory():
    model, x, y = problem()
    lines = [line.split() for line in laplace(model).fit(x, y).summary().splitlines()]
    assert lines[1] == ["body.0.weight,", "body.0.bias", "kfac", "60", f"{(144 + 25 + 60) * 4 / 1024:.1f}", "KiB", "2"]
    assert [line[:3] for line in lines[2:4]] == [[f"body.1.{name}", "diagonal", "12"] for name in ("weight", "bias")]
    assert lines[-1][3] == str(sum(parameter.numel() for parameter in model.parameters()))
    assert "head.weight" in LaplaceWrapper(model).fit(x, y).summary().splitlines()[1]
    spaced = nn.Sequential()
    spaced.add_module("my model", model)
    assert "held fixed" not in laplace(spaced).fit(x, y).summary()


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_call_may_score_more_tokens_than_fit_saw(task):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1), nn.Flatten())
    x, longer = torch.randn(20, 4, 3), torch.randn(3, 7, 3)
    drawn, integrated = (laplace(model, "full", 30.0, task=task, link=link).fit(x)(longer) for link in ("mc", "probit"))
    assert_close(drawn.epistemic, integrated.epistemic, rtol=0.05, atol=0)


def tagger(kind):
    def forward(net, ids):
        h = net.embed(ids) + net.positions(torch.arange(ids.shape[1]))
        if kind == "attention":
            return net.head(net.mix(h, src_key_padding_mask=ids == 0))
        if kind == "convolution":
            return net.head(net.mix((h * (ids > 0)[..., None]).mT).mT.relu())
        return net.head(net.mix(h)[0])

    mix = {
        "attention": nn.TransformerEncoderLayer(4, 2, 3, batch_first=True),
        "convolution": nn.Conv1d(4, 4, 3, padding=1),
        "recurrent": nn.GRU(4, 4, batch_first=True),
    }
    parts = {"embed": nn.Embedding(7, 4), "positions": nn.Embedding(9, 4), "mix": mix[kind], "head": nn.Linear(4, 3)}
    return Net(forward, **parts).double().eval()


def sentences():
    ids = torch.randint(1, 7, (14, 5)) * (torch.arange(5) < torch.randint(1, 6, (14, 1)))
    return ids, torch.randint(3, (14, 5)).masked_fill(ids == 0, -100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "curvature", "sampled"),
    [
        ("attention", "kfac", True),
        ("attention", "diagonal", False),
        ("convolution", "ekfac", True),
        ("convolution", "kfac", False),
        ("recurrent", "diagonal", True),
        ("recurrent", "ekfac", False),
    ],
)
def test_padding_and_batches_do_not_change_a_fit(kind, curvature, sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr("capsa_like._runtime.budgets.EXACT_GGN", 0)
        monkeypatch.setattr("capsa_like._laplace.network.PROBES", 4)
        monkeypatch.setattr("capsa_like._runtime.budgets.EXACT_EXAMPLES", 7)
        monkeypatch.setattr("capsa_like._laplace.curvatures._MIN_THINNED_POSITIONS", 8)
    model, (ids, labels) = tagger(kind), sentences()
    plain = laplace(model, curvature, n_samples=4).fit(ids, labels)
    padded = laplace(model, curvature, n_samples=4).fit(
        F.pad(ids, (0, 3)), F.pad(labels, (0, 3), value=-100), batch_size=5
    )
    assert_close(padded.covariance(ids[:3]), plain.covariance(ids[:3]))
    assert_close(padded(F.pad(ids, (0, 2))).epistemic[:, :5][ids > 0], plain(ids).epistemic[ids > 0])


def test_padding_does_not_change_the_automatic_prior():
    model, (ids, labels) = tagger("attention"), sentences()
    plain = laplace(model, prior=None).fit(ids, labels)
    padded = laplace(model, prior=None).fit(F.pad(ids, (0, 3)), F.pad(labels, (0, 3), value=-100), batch_size=5)
    assert_close(padded.prior_precision_, plain.prior_precision_)


@pytest.mark.parametrize("curvature", ["kfac", "diagonal"])
def test_sampled_outputs_give_the_exact_curvature_on_average(curvature, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 30))
    x, y = 2 * torch.randn(600, 3), torch.randint(30, (600,))
    monkeypatch.setattr("capsa_like._runtime.budgets.EXACT_GGN", 0)
    monkeypatch.setattr("capsa_like._runtime.budgets.EXACT_EXAMPLES", 600)
    exact = laplace(model, curvature, fisher="exact").fit(x, y)(x[:9]).epistemic
    sampled = laplace(model, curvature).fit(x, y)(x[:9]).epistemic
    assert_close(sampled, exact, rtol=0.03, atol=0)
    assert not torch.equal(sampled, exact)


@pytest.mark.parametrize(("curvature", "confidence"), [("kfac", 30), ("ekfac", 1)])
def test_a_sampled_fisher_on_thinned_patches_is_close_to_the_exact_one(curvature, confidence):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(16, 4))
    model[4].weight.data *= confidence
    x = torch.randn(1500, 2, 10, 10) * torch.linspace(0.2, 2, 10)  # each column of pixels has a different size
    exact, sampled = (laplace(model, curvature, fisher=fisher).fit(x) for fisher in ("exact", "sampled"))
    assert_close(sampled(x[:20]).epistemic, exact(x[:20]).epistemic, rtol=0.15, atol=0)
    assert_close(sampled(x[:20]).epistemic.mean(), exact(x[:20]).epistemic.mean(), rtol=0.05, atol=0)
    assert not torch.equal(sampled.covariance(x[:2]), exact.covariance(x[:2]))


@pytest.mark.parametrize("curvature", ["kfac", "ekfac", "diagonal"])
def test_a_category_that_one_late_row_has_is_not_left_to_chance(curvature):
    model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
    x = torch.cat([torch.randn(600, 2), F.pad(torch.eye(6), (0, 0, 594, 0))], 1)
    options = {"task": "regression", "noise_std": 0.05}
    exact, sampled = (laplace(model, curvature, fisher=name, **options).fit(x) for name in ("exact", "sampled"))
    assert_close(sampled(x[-6:]).epistemic, exact(x[-6:]).epistemic, rtol=0.1, atol=0)


def test_the_prior_is_tried_on_each_batchs_own_arguments():
    class Gained(nn.Linear):
        def forward(self, x, gain=1.0):
            return super().forward(gain * x)

    model, x, gains = Gained(4, 3), torch.randn(4, 8, 4), [1.0, 5.0, 10.0, 20.0]
    y = model(x).argmax(2)
    given = laplace(model, prior=None).fit([{"x": a, "gain": g, "y": b} for a, g, b in zip(x, gains, y, strict=True)])
    applied = laplace(model, prior=None).fit([(g * a, b) for a, g, b in zip(x, gains, y, strict=True)])
    assert_close(given.prior_precision_, applied.prior_precision_, rtol=1e-3, atol=0)


def test_the_prior_is_tried_on_one_bag_at_a_time_if_the_model_takes_no_more():
    class Bag(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(5, 4).mean(0, keepdim=True))

    bags, plain, x = Bag(4, 3), nn.Linear(4, 3), 9 * torch.randn(20, 5, 4)
    plain.load_state_dict(bags.state_dict())
    y = plain(x.mean(1)).argmax(1)
    precision = laplace(bags, prior=None).fit(list(zip(x.split(1), y.split(1), strict=True))).prior_precision_
    assert_close(precision, laplace(plain, prior=None).fit(x.mean(1), y).prior_precision_, rtol=1e-3, atol=0)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_cached_jacobians_give_the_prior_and_the_noise_of_fresh_ones(task, monkeypatch):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.LayerNorm(9), nn.Linear(9, 3))
    model[4].weight.data *= 10
    x = torch.randn(60, 2, 4)
    y = model(x).argmax(1) if task == "classification" else model(x).detach() + torch.randn(60, 3)
    cached = laplace(model, prior=None).fit(x[:40], y[:40], validation=(x[40:], y[40:]))
    monkeypatch.setattr("capsa_like._runtime.budgets.CACHED_JACOBIANS", 0)
    fresh = laplace(model, prior=None).fit(x[:40], y[:40], validation=(x[40:], y[40:]))
    assert_close(cached.prior_precision_, fresh.prior_precision_, rtol=1e-3, atol=0)
    assert_close(cached(x).total, fresh(x).total, rtol=1e-3, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("link", "per_token"), [("mc", False), ("probit", False), ("probit", True)])
def test_both_routes_give_theorem_1_at_small_variance(link, per_token):
    model, x, y = (tagger("recurrent"), *sentences()) if per_token else problem()
    wrapped = laplace(model, prior=1e5, link=link, n_samples=1500).fit(x, y)
    hessians = dense.output_hessians(model(x[:4]).detach().flatten(0, -2), "classification")
    expected = (hessians * wrapped.covariance(x[:4]).flatten(0, -3)).sum((1, 2)) / 2
    assert_close(wrapped(x[:4]).epistemic.flatten(), expected, rtol=0.01, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("curvature", ["kfac", "ekfac", "diagonal"])
def test_a_draw_is_one_smooth_function_with_the_covariance_of_the_call(curvature):
    model, x = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 2)), torch.randn(30, 1)
    wrapped = laplace(model, curvature, noise_std=0.3, n_samples=3000).fit(x, torch.randn(30, 2))
    grid = torch.linspace(-2, 2, 41)[:, None]
    draws = wrapped.sample(grid)
    assert draws.diff(2, dim=1).std() < 0.05 * draws.std(0).mean()
    assert_close(draws.var(0), wrapped(grid).epistemic, rtol=0.12, atol=0)


class Opaque(torch.autograd.Function):
    """x @ W, with a backward pass that autograd cannot see into."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient.detach() @ weight.detach().T, x.detach().T @ gradient.detach()


def filled(net, h):
    buffer = torch.zeros(len(h), 4, dtype=h.dtype) + net.vector
    buffer[:, :2].add_(h[:, :2])
    return h * buffer


def routed(net, h):
    chosen, out = h[:, 0] > 0, h.clone()
    out[chosen] = net.other(h[chosen])
    return out


def ordered(net, h):
    order = h[:, 0].argsort()
    return net.other(h[order])[order.argsort()]


def in_place(net, h):
    h = h.clone()
    h += net.vector
    return h.div_(2 + net.matrix[0].square())


UNUSUAL = {
    "einsum": lambda net, h: torch.einsum("bi,ij->bj", h, net.matrix),
    "custom function": lambda net, h: Opaque.apply(h, net.matrix),
    "weight on the left": lambda net, h: (net.matrix @ h.T).T,
    "used both ways": lambda net, h: (h @ net.matrix).tanh() @ net.matrix.T,
    "part of a matrix": lambda net, h: F.linear(h, net.matrix[:2]).repeat(1, 2),
    "two halves": lambda net, h: torch.cat([F.linear(h, half, net.vector[:2]) for half in net.matrix.chunk(2)], 1),
    "bias used twice": lambda net, h: net.other(h).tanh() * net.other.bias,
    "weight with and without its bias": lambda net, h: F.linear(net.other(h).tanh(), net.other.weight),
    "merged adapter": lambda net, h: F.linear(h, net.other.weight + net.vector.outer(net.matrix[0])),
    "arithmetic": lambda net, h: (net.vector - h) / net.matrix[0].exp() + net.matrix[1] / (2 + h) - net.matrix[2],
    "in place": in_place,
    "written through a view": filled,
    "shared by all rows": lambda net, h: h * net.other(net.vector),
    "rows merged, time first": lambda net, h: net.other(torch.cat([h, h.square()])).view(2, -1, 4).sum(0),
    "rows sorted": ordered,
    "rows routed": routed,
    "rows that interact": lambda net, h: h + net.other(h).mean(0),
    "cell": lambda net, h: net.cell(h, net.cell(h))[0],
    "prelu": lambda net, h: F.prelu(h, net.vector),
    "checkpoint": lambda net, h: torch.utils.checkpoint.checkpoint(net.other, h, use_reentrant=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", UNUSUAL)
def test_any_use_of_a_parameter_is_exact(case):
    parts = {"first": nn.Linear(3, 4), "other": nn.Linear(4, 4), "cell": nn.LSTMCell(4, 4), "head": nn.Linear(4, 3)}
    parts |= {"matrix": nn.Parameter(torch.randn(4, 4)), "vector": nn.Parameter(torch.randn(4))}
    model = Net(lambda net, x: net.head(UNUSUAL[case](net, net.first(x).tanh())), **parts).double()
    x, y = torch.randn(8, 3, dtype=torch.float64), torch.randint(3, (8,))
    hessian, j = dense.gauss_newton(model, names(model), x), dense.jacobian(model, names(model), x[:4])[1]
    wrapped = laplace(model, "full", n_samples=400).fit(x, y)
    expected = dense.covariance(model, names(model), x[:4], hessian, 2)
    assert_close(wrapped.covariance(x[:4]), expected)
    assert_close(wrapped.sample(x[:4]).var(0), expected.diagonal(dim1=1, dim2=2), rtol=0.3, atol=0)
    assert_close(1e9 * laplace(model, prior=1e9).fit(x, y).covariance(x[:4]), j @ j.mT, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("layers", [["body.1.bias"], "all"])
def test_a_singular_covariance_and_outputs_of_another_type(layers):
    """Ten logits that depend on three numbers."""
    inner, x, y = problem()
    mixing = torch.randn(3, 10)
    model = Then(inner, lambda z: (z @ mixing).double())
    wrapped = laplace(model, prior=1e5, layers=layers if layers == "all" else [f"inner.{layers[0]}"]).fit(x, y)
    hessians = dense.output_hessians(model(x).detach(), "classification")
    assert_close(wrapped(x).epistemic, (hessians * wrapped.covariance(x)).sum((1, 2)) / 2, rtol=0.02, atol=0)


def test_rows_on_another_axis_of_the_input():
    model = Net(lambda net, x: net.head(net.rnn(x)[0][-1]), rnn=nn.RNN(2, 3), head=nn.Linear(3, 2)).double()
    x, y = torch.randn(4, 4, 2, dtype=torch.float64), torch.randint(2, (4,))
    expected = dense.covariance(model, names(model), x, dense.gauss_newton(model, names(model), x), 2)
    assert_close(laplace(model, "full").fit([(x, y)]).covariance(x), expected)


def test_groups_of_rows_make_no_difference(monkeypatch):
    model, x, y = problem()
    wrapped = laplace(model, "ekfac").fit(x, y)
    monkeypatch.setattr("capsa_like._runtime.budgets.TRACE", 900)
    small = laplace(model, "ekfac").fit(x, y)
    assert_same(small(x[:9]), wrapped(x[:9]))
    assert_close(small.sample(x[:9]), wrapped.sample(x[:9]), rtol=1e-3, atol=1e-3)


def test_a_batch_is_one_forward_pass():
    model, (ids, labels), calls = tagger("attention"), sentences(), []
    wrapped = laplace(model, link="probit").fit(ids, labels)
    model.head.register_forward_pre_hook(lambda module, args: calls.append(len(args[0])))
    wrapped(ids)
    calls.clear()
    wrapped(ids)
    assert calls == [14]


def test_an_embedding_that_renormalises_leaves_the_model_alone():
    model = nn.Sequential(nn.Embedding(5, 3, max_norm=0.1, sparse=True), nn.Flatten(), nn.Linear(6, 2))
    before, ids = model[0].weight.clone(), torch.randint(5, (9, 2))
    assert laplace(model).fit(ids, ids[:, 0] % 2).sample(ids).std(0).min() > 0
    assert torch.equal(model[0].weight, before)


def test_parameters_without_a_gradient_are_reported():
    parts = {"body": nn.Linear(4, 4), "unused": nn.Linear(4, 4), "head": nn.Linear(4, 3)}
    model, (_, x, y) = Net(lambda net, x: net.head(net.body(x).detach()), **parts), problem()
    with pytest.warns(CapsaWarning, match="body.weight"):
        laplace(model).fit(x, y)
    assert laplace(model, layers=["unused", "head"]).fit(x, y).summary().count("no gradient") == 2
    with pytest.raises(CapsaError, match="no gradient"):
        laplace(model, layers=["unused"]).fit(x, y)


def test_refusals():
    model, x, y = problem()
    for attempt, message in [
        (lambda: laplace(model, layers=["hed"]), "'body.0', 'body.1', 'head'"),
        (lambda: laplace(model, layers="head"), "a list of module names"),
        (lambda: laplace(model, layers=[]), "a list of module names"),
        (lambda: laplace(model, layers=["body.2"]).fit(x, y), "no floating-point parameters"),
        (lambda: laplace(model, "ekfac").fit(iter([(x, y)])), "second pass"),
        (lambda: laplace(model, "full", max_memory_gib=1e-4).fit(x, y), r"123 parameters .* GiB.* curvature='kfac'"),
        (lambda: laplace(model, n_samples=10**9).fit(x, y).sample(x), "n_samples=1,000,000,000.* GiB"),
        (lambda: laplace(Then(model, F.dropout)).fit(x, y), "random in eval mode"),
    ]:
        with pytest.raises(CapsaError, match=message):
            attempt()


def grouped(net, x, group):
    h, same = net.drop(net.first(x).tanh()), (group[:, None] == group).to(x)
    return net.head(h + 3 * same @ h / same.sum(1, keepdim=True))


@pytest.mark.parametrize("group", [torch.arange(12) // 3, torch.arange(12) % 4 + 4 * (torch.arange(12) == 11)])
def test_rows_that_meet_only_within_groups(group):
    model = Net(grouped, first=nn.Linear(3, 4), drop=nn.Dropout(0.5), head=nn.Linear(4, 2)).double().eval()
    x, group = torch.randn(12, 3, dtype=torch.float64), group.to(torch.get_default_device())
    plain = Net(lambda net, x: net.inner(x, group), inner=model)
    expected = dense.covariance(plain, names(plain), x, dense.gauss_newton(plain, names(plain), x), 2)
    assert_close(laplace(model, "full").fit([(x, group, group % 2)]).covariance(x, group), expected)
    draws = DropoutWrapper(model, n_samples=2000).sample(x, group)
    assert_close(draws.std(0), torch.stack([model.train()(x, group) for _ in range(2000)]).std(0), rtol=0.12, atol=0)


def experts(net, x):
    out = torch.zeros_like(x)
    for side, expert in zip((x[:, 0] > 0, x[:, 0] <= 0), net.experts, strict=True):
        out[side] = expert(x[side])
    return net.head(out.tanh())


def spectral(net, x):
    return net.head(torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(net.filter)))


@pytest.mark.parametrize("forward", [experts, spectral, lambda net, x: net.head(x)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_idle_experts_complex_weights_and_models_made_for_inference(forward, mode):
    def build():
        torch.manual_seed(1)
        parts = {"experts": nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), "head": nn.Linear(4, 3)}
        return Net(forward, **parts, filter=nn.Parameter(torch.randn(3, 2))).double()

    with mode():
        model = build()
    x, y = torch.randn(9, 4, dtype=torch.float64), torch.randint(3, (9,))
    j = dense.jacobian(build(), names(model), x)[1]
    assert_close(1e9 * laplace(model, prior=1e9).fit(x, y).covariance(x), j @ j.mT, rtol=1e-5, atol=1e-6)
    assert_same(LaplaceWrapper(model).fit(x, y)(x), LaplaceWrapper(build()).fit(x, y)(x))


@pytest.mark.parametrize("layers", ["last", "all"])
@pytest.mark.parametrize("kind", ["offsets", "sparse"])
def test_bags_with_offsets_and_sparse_inputs(kind, layers):
    parts = {"bag": nn.EmbeddingBag(6, 3), "first": nn.Linear(3, 3), "head": nn.Linear(3, 2)}
    if kind == "offsets":
        ids = torch.randint(6, (5, 2))
        model, plain, odd = (
            Net(lambda net, *a: net.head(net.bag(*a)), **parts),
            (ids,),
            (ids.flatten(), 2 * torch.arange(5)),
        )
    else:
        x, links = torch.randn(5, 3), torch.rand(5, 5).round()
        model, plain, odd = (
            Net(lambda net, x, a: net.head(a @ net.first(x)), **parts),
            (x, links),
            (x, links.to_sparse()),
        )
    y = torch.randint(2, (5,))
    assert_close(*(laplace(model, "full", layers=layers).fit([(*a, y)]).covariance(*a) for a in (odd, plain)))
