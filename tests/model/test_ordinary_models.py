"""Missing inputs, outputs with several axes, distributions, graphs, segmenters, forces and embeddings."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
import transformers
from hugging_face import bert, encoding
from problems import WRAPPERS, Then, assert_same, quietly
from torch import nn
from torch.testing import assert_close

import capsa_like
from capsa_like import BootstrapWrapper, CapsaError, LaplaceWrapper, NoveltyWrapper, wrap

KINDS = WRAPPERS | {"wrap": wrap}


def mlp(outputs):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, outputs)).eval()


class Around(nn.Module):
    """`function(net, x)`"""

    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, x):
        return self.function(self.net, x)


def noisy(model, x, std=0.1):
    y = model(x).detach()
    return y + std * torch.randn_like(y)


@pytest.mark.parametrize("kind", [kind for kind in WRAPPERS if kind != "probit"])
def test_values_that_the_model_fills_in_count_as_filled(kind):
    net, x = mlp(1), torch.randn(100, 3).masked_fill(torch.rand(100, 3) < 0.2, torch.nan)
    y, options = noisy(net, x.nan_to_num()), {"noise_std": 0.1}
    filled = Around(net, lambda net, x: net(x.nan_to_num()))

    def result(rows):
        wrapped = KINDS[kind](filled, **options)
        return quietly(wrapped.fit, rows[:60], y[:60], validation=(rows[60:], y[60:]))(rows)

    assert_same(result(x), result(x.nan_to_num()))


@pytest.mark.parametrize("kind", ["wrap", "network", "trained"])
@pytest.mark.parametrize(
    ("value", "function"),
    [
        (torch.nan, lambda net, x: net(x)),
        (torch.nan, lambda net, x: net(x).nan_to_num()),
        (torch.inf, lambda net, x: net(x)),  # the tanh hides it
    ],
)
def test_values_that_reach_a_weight_are_named_as_the_cause(kind, value, function):
    x = torch.randn(200, 3)
    x[150, 1] = value
    with pytest.raises(CapsaError, match="inputs in batch 1 .* NaN"):
        KINDS[kind](Around(mlp(1), function), task="regression").fit(x, torch.randn(200, 1))


def test_a_reshaped_forecast_gets_a_noise_for_each_step_and_channel(tmp_path):
    net, x, std = mlp(12), torch.randn(600, 3), torch.logspace(-2, 0, 12)
    model, y = Then(net, lambda z: z.view(-1, 6, 2)), noisy(net, x, std)
    wrapped = LaplaceWrapper(model).fit(x, y.view(-1, 6, 2))
    assert_close(wrapped(x).aleatoric[0].sqrt(), std.view(6, 2), rtol=0.15, atol=0)
    assert_same(wrapped(x), LaplaceWrapper(net).fit(x, y)(x), tolerance=1e-3)
    wrapped.save(tmp_path / "file")
    assert_same(capsa_like.load(tmp_path / "file", model)(x), wrapped(x))


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (lambda: nn.Linear(3, 3), (3, 3), -1),
        (lambda: nn.Conv1d(3, 3, 1), (3, 3), 1),
        (lambda: nn.Conv2d(3, 3, 3, padding=1), (3, 4, 3), 1),
        (lambda: Then(nn.Linear(3, 3), lambda z: z.mT), (5, 3), 1),
    ],
)
def test_other_regressions_get_a_noise_for_each_output_of_the_last_layer(layer, shape, axis):
    model, x, std = layer(), torch.randn(200, *shape), torch.tensor([0.02, 0.1, 0.5])
    y = noisy(lambda x: model(x).movedim(axis, -1), x, std).movedim(-1, axis)
    assert_close(LaplaceWrapper(model).fit(x, y).noise_std_.to(std), std, rtol=0.15, atol=0)


class Shared(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.net, self.variance = mlp(outputs), nn.Parameter(torch.linspace(0.5, 2, outputs))

    def forward(self, x):
        return self.net(x), self.variance


FORMS = {
    "column": lambda mean, variance: (mean, variance),
    "vector": lambda mean, variance: (mean, variance[:, 0]),
    "normal": lambda mean, variance: D.Normal(mean, variance.sqrt()),
    "independent": lambda mean, variance: D.Independent(D.Normal(mean, variance.sqrt()), 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_gaussian_gives_what_a_full_variance_does(form):
    def model(function):
        return Around(net, lambda net, x: function(net(x), x[:, :1].exp()))

    net, x = mlp(3), torch.randn(100, 3)
    y, options = noisy(net, x, x[:, :1].exp().sqrt()), {"task": "heteroscedastic"}
    expected = LaplaceWrapper(model(lambda mean, variance: (mean, variance.repeat(1, 3))), **options).fit(x, y)(x[:3])
    wrapped = LaplaceWrapper(model(FORMS[form]), **(options if form in ("column", "vector") else {})).fit(x, y)
    assert_same(wrapped(x[:3]), expected)
    stand_in = wrapped.as_model()
    for returned in (stand_in(x[:3]), stand_in(x[:3])):
        assert_close(returned[1] if isinstance(returned, tuple) else returned.variance, expected.total)


@pytest.mark.parametrize("batch_size", [4, 128])
def test_a_variance_for_each_output_is_not_taken_for_one_for_each_row(batch_size):
    model, x = Shared(4), torch.randn(128, 3)
    variance = model.variance.detach().clone()
    wrapped = LaplaceWrapper(model, task="heteroscedastic")
    wrapped.fit(x, noisy(model.net, x, variance.sqrt()), batch_size=batch_size)
    assert_close(wrapped(x[:4]).aleatoric, variance.expand(4, 4))
    assert_close(wrapped.as_model()(x[:1])[1], wrapped(x[:1]).total)
    assert model.variance.equal(variance)


@pytest.mark.parametrize(
    ("distribution", "task"),
    [
        (lambda z: D.Categorical(logits=z), "classification"),
        (lambda z: D.Bernoulli(logits=z), "multilabel"),
        (lambda z: D.Poisson(z.exp()), "count"),
    ],
)
def test_a_distribution_says_what_the_task_is(distribution, task):
    net, x = mlp(3), torch.randn(100, 3)
    y, options = distribution(net(x)).sample(), {"prior_precision": 1, "link": "probit"}
    out = LaplaceWrapper(Then(net, distribution), **options).fit(x, y)(x)
    assert_same(out, LaplaceWrapper(net, task=task, **options).fit(x, y)(x), tolerance=1e-3)


def test_a_distribution_without_a_task_is_refused():
    with pytest.raises(CapsaError, match="NegativeBinomial.*output_fn"):
        wrap(Then(mlp(3), lambda z: D.NegativeBinomial(5, logits=z))).fit(torch.randn(50, 3), torch.ones(50, 3))


@pytest.mark.parametrize("kind", ["laplace", "network", "bootstrap", "dropout", "trained", "listed", "influence"])
def test_batches_that_are_objects_of_different_sizes(kind):
    def pooled(net, graph):
        return net(graph.x.new_zeros(len(graph.y), 3).index_add(0, graph.batch, graph.x))

    model, graphs = Around(mlp(1), pooled), []
    for size in (30, 30, 7):
        graph = SimpleNamespace(x=torch.randn(2 * size, 3), batch=torch.arange(2 * size) // 2, y=torch.zeros(size, 1))
        graph.y = noisy(model, graph)
        graphs.append(graph)
    wrapped = quietly(KINDS[kind](model, batch_fn=lambda graph: ((graph,), {}, graph.y)).fit, graphs)
    assert_same(wrapped.predict(graphs)[60:], wrapped(graphs[2]))


@pytest.mark.parametrize("options", [{}, {"class_dim": 1}, {"class_dim": 1, "task": "classification"}])
@pytest.mark.parametrize("classes", [3, 4])  # with 4, there are as many logits as labels
def test_a_segmenter_at_another_resolution_is_told_how_to_resize(classes, options):
    model, x, y = nn.Conv2d(3, classes, 2, stride=2), torch.randn(10, 3, 12, 12), torch.randint(3, (10, 12, 12))
    with pytest.raises(CapsaError, match=r'F.interpolate\(out, size=\(12, 12\), mode="bilinear"\)'):
        LaplaceWrapper(model, **options).fit(x, y)
    resized = LaplaceWrapper(model, output_fn=lambda out: F.interpolate(out, size=(12, 12), mode="bilinear"), **options)
    assert resized.fit(x, y)(x).total.shape == y.shape


def forces(net, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return -torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]


def test_forces_without_a_graph_are_refused():
    def detached(net, x):
        with torch.enable_grad():
            return torch.autograd.grad(net(x.requires_grad_()).sum(), x)[0]

    with pytest.raises(CapsaError, match="create_graph=True"):
        wrap(Around(mlp(1), detached), task="regression").fit(torch.randn(50, 3), torch.randn(50, 3))


def test_the_bootstrap_of_forces_has_the_variance_of_least_squares():
    model, x = Around(mlp(1).double(), forces), torch.randn(300, 3, dtype=torch.float64)
    rows = torch.stack([forces(lambda x, unit=unit: model.net[:2](x)[:, unit], x).flatten() for unit in range(8)], 1)
    expected = 0.1**2 * (rows @ torch.linalg.inv(rows.T @ rows) * rows).sum(1).mean()
    wrapped = BootstrapWrapper(model, prior_precision=1e-6, n_members=100).fit(x, noisy(model, x))
    assert_close(wrapped(x).epistemic.mean(), expected.detach(), rtol=0.3, atol=0)


@pytest.mark.parametrize("layers", ["last", "all"])
def test_laplace_on_forces_matches_the_dense_formula(layers):
    model, x = Around(mlp(1).double(), forces), torch.randn(20, 3, dtype=torch.float64)
    weights = [model.net[3].weight, *(model.net[0].parameters() if layers == "all" else ())]
    gradients = (torch.autograd.grad(value, weights, retain_graph=True) for value in model(x).flatten())
    jacobian = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in gradients])
    covariance = torch.linalg.inv(jacobian.T @ jacobian / 0.1**2 + torch.eye(jacobian.shape[1]))
    wrapped = LaplaceWrapper(model, layers=layers, curvature="full", noise_std=0.1, prior_precision=1)
    assert_close(wrapped.fit(x, noisy(model, x))(x).epistemic.flatten(), (jacobian @ covariance * jacobian).sum(1))


def rms(z):
    return z * z.square().mean(-1, keepdim=True).rsqrt()


EMBEDDINGS = {
    "layer norm": lambda: nn.Sequential(mlp(6), nn.LayerNorm(6)),
    "normalize": lambda: Then(mlp(6), F.normalize),
    "norm by hand": lambda: Then(mlp(6), lambda z: z / z.norm(dim=-1, keepdim=True)),
    "rms norm by hand": lambda: Then(mlp(6), lambda z: rms(z) * torch.linspace(1, 2, 6)),
    "head removed": lambda: mlp(6)[:-1],
    "pooled maps": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 6, 2), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    ),
    "recurrent": lambda: Around(nn.GRU(1, 6, batch_first=True), lambda net, x: net(x[..., None])[1][0]),
    "transformer": lambda: Around(
        nn.TransformerEncoderLayer(4, 1, 8, batch_first=True), lambda net, x: net(x[..., None].repeat(1, 1, 4)).mean(1)
    ),
}
CLASSIFIERS = {
    "cosine": lambda: Then(mlp(6), lambda z: 10 * F.normalize(z) @ F.normalize(torch.eye(4, 6) + 1).T),
    "cosine by hand": lambda: Then(mlp(6), lambda z: 10 * (F.normalize(z)[:, None] * torch.eye(4, 6)).sum(-1)),
    "prototypes": lambda: Then(mlp(6)[:-1], lambda z: -torch.cdist(z, torch.eye(4, 8))),
    "log softmax": lambda: nn.Sequential(mlp(6), nn.LayerNorm(6), nn.LogSoftmax(1)),
    "temperature by row": lambda: Around(mlp(6), lambda net, x: net(x) / (1 + x[:, :1].relu())),
    "capped": lambda: Then(mlp(6), lambda z: 30 * (z / 3).tanh()),
    "pooled": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 6, 1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    ),
    "scripted": lambda: quietly(torch.jit.script, mlp(6)),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_an_embedding_without_targets_is_not_taken_for_logits(name):
    model, x = EMBEDDINGS[name](), torch.randn(100, 3)
    with pytest.raises(CapsaError, match='looks like an embedding.*task="embedding"'):
        NoveltyWrapper(model).fit(x)
    out = NoveltyWrapper(model, task="regression").fit(x)(x)
    assert out.aleatoric.isnan().all() and out.novelty.isfinite().all()


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_needs_no_targets(name):
    x = torch.randn(100, 3)
    assert NoveltyWrapper(CLASSIFIERS[name]()).fit(x)(x).task == "classification"


def test_a_hugging_face_encoder_is_told_from_its_classifier():
    model, batch = bert(transformers.BertForSequenceClassification), encoding(100)
    assert LaplaceWrapper(model).fit(batch)(**batch).task == "classification"
    with pytest.raises(CapsaError, match="looks like an embedding"):
        LaplaceWrapper(model.bert, output_fn=lambda out: out.pooler_output).fit(batch)
