import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from problems import TASKS, Then, assert_same, double_problem, listed, one_epoch, problem
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from capsa_like import (
    BootstrapWrapper,
    CapsaError,
    DropoutWrapper,
    EnsembleWrapper,
    LaplaceWrapper,
    NotFittedError,
    decompose,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*clearly worse")

seeds = functools.partial(EnsembleWrapper, n_members=2, epochs=2, init="trained")
retrain = functools.partial(BootstrapWrapper, method="retrain", n_members=3, epochs=2, init="trained")
POST_HOC = {
    "posterior": functools.partial(LaplaceWrapper, n_samples=4),
    "dropout": functools.partial(DropoutWrapper, n_samples=4),
    "bootstrap": functools.partial(BootstrapWrapper, n_members=4),
    "influence": functools.partial(BootstrapWrapper, method="influence", n_members=4),
}
dropout, head = POST_HOC["dropout"], POST_HOC["bootstrap"]
NESTS = {
    "grid": (lambda m: retrain(seeds(m)), {"resampling": 3, "seeds": 2}),
    "dropout on a list": (lambda m: dropout(listed(m)), {"seeds": 2, "dropout": 4}),
    "heads on a list": (lambda m: head(listed(m)), {"seeds": 2, "bootstrap": 4}),
    "influence on seeds": (lambda m: POST_HOC["influence"](seeds(m)), {"seeds": 2, "bootstrap": 4}),
    "dropout on a bootstrap": (lambda m: dropout(retrain(m)), {"bootstrap": 3, "dropout": 4}),
    "dropout on a grid": (lambda m: dropout(retrain(seeds(m))), {"resampling": 3, "seeds": 2, "dropout": 4}),
}


def chain_rule(draws, task, depth):
    """Differences of entropies, or of variances, between the means of one level and the next."""
    draws = draws.double()
    if task in ("regression", "heteroscedastic"):
        p, measure = draws, lambda mean: -mean.square()
    else:
        p = draws.softmax(-1) if task == "classification" else torch.stack([draws, -draws], -1).sigmoid()
        measure = lambda mean: -(mean * mean.log()).sum(-1)  # noqa: E731
    means = [p.flatten(level, depth - 1).mean(level) if level < depth else p for level in range(depth + 1)]
    values = [measure(mean[None]).flatten(0, level).mean(0) for level, mean in enumerate(means)]
    return [upper - lower for upper, lower in zip(values, values[1:], strict=False)]


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("grid", "classification"),
        ("grid", "regression"),
        ("dropout on a list", "binary"),
        ("dropout on a list", "heteroscedastic"),
        ("heads on a list", "multilabel"),
        ("heads on a list", "regression"),
        ("influence on seeds", "classification"),
        ("dropout on a bootstrap", "heteroscedastic"),
        ("dropout on a grid", "binary"),
        ("dropout on a grid", "regression"),
    ],
)
def test_components_follow_the_chain_rule(name, task):
    (wrap, levels), (model, x, y) = NESTS[name], double_problem(task)
    wrapped = wrap(model).fit(x, y, batch_size=50)
    out, draws = wrapped(x), wrapped.sample(x)
    assert list(out.components) == list(levels) and draws.shape == (*levels.values(), len(x), TASKS[task])
    assert_close(list(out.components.values()), chain_rule(draws, task, len(levels)))
    noise = {"variance": out.aleatoric} if task in ("regression", "heteroscedastic") else {}
    again = decompose(draws, sources=list(levels), task=task, **noise)
    assert_same(out, again, tolerance=1e-8)
    assert_close(out.corrected_components, again.corrected_components)
    assert list(out.corrected_components) == (["resampling", "seeds"] if "resampling" in levels else [])
    assert_same(pickle.loads(pickle.dumps(wrapped))(x), out, tolerance=0)


def test_outputs_with_more_axes_keep_their_shape():
    model, x = nn.Sequential(nn.Conv1d(2, 4, 1), nn.Dropout(), nn.Conv1d(4, 3, 1)), torch.randn(6, 2, 5)
    wrapped = dropout(listed(model), class_dim=1)
    assert_same(wrapped(x), decompose(wrapped.sample(x), sources=("seeds", "dropout"), class_dim=1))
    assert wrapped(x).prediction.shape == (6, 3, 5) and wrapped(x).epistemic.shape == (6, 5)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_laplace_on_members_is_the_mixture_of_their_posteriors(task):
    model, x, y = problem(task)
    members, options = list(listed(model).model), {"link": "probit", "noise_std": 2 if task == "regression" else None}
    singles = [LaplaceWrapper(member, **options).fit(x, y) for member in members]
    first, second = (single(x) for single in singles)
    wrapped = LaplaceWrapper(EnsembleWrapper(members), **options).fit(x, y)
    assert_close(wrapped(x).prediction, (first.prediction + second.prediction) / 2)
    assert_close(wrapped(x).components["posterior"], (first.epistemic + second.epistemic) / 2)
    assert_close(wrapped.covariance(x), torch.stack([single.covariance(x) for single in singles]))
    assert_close(wrapped.prior_precision_, torch.stack([single.prior_precision_ for single in singles]))
    assert singles[1].summary() in wrapped.summary()
    assert_same(EnsembleWrapper(singles)(x), wrapped(x))  # members that are fitted need no other fit
    members[1].head.bias.data += 1
    with pytest.raises(NotFittedError, match="changed"):
        EnsembleWrapper(singles)(x)


def test_a_resampled_members_posterior_is_that_of_its_own_data():
    x, y = torch.randn(30, 2).double(), torch.randn(30).double()
    inner = retrain(nn.Linear(2, 1, bias=False).double(), weights="multinomial", noise_std=1)
    for data in ((x, y), [(x[:7], y[:7]), (x[7:], y[7:])]):
        covariances = LaplaceWrapper(inner, prior_precision=2).fit(data).covariance(x)[..., 0, 0]
        for covariance, weights in zip(covariances, copy.copy(inner).fit(data).example_weights_.to(x), strict=True):
            assert_close(covariance, (x @ torch.linalg.inv(weights * x.T @ x + 2 * torch.eye(2)) @ x.T).diag())


@pytest.mark.slow
@pytest.mark.parametrize("kind", POST_HOC)
def test_the_order_of_nesting_makes_no_difference(kind):
    (model, x, y), wrap = problem(), POST_HOC[kind]
    members = list(listed(model).model)
    pairs = [
        (wrap(EnsembleWrapper(members)), EnsembleWrapper([wrap(member) for member in members])),
        (wrap(seeds(model)), seeds(wrap(model))),
    ]
    if kind in ("posterior", "dropout"):
        pairs.append((wrap(retrain(seeds(model))), seeds(retrain(wrap(model)))))
    for first, second in pairs:
        assert torch.equal(first.fit(x, y).sample(x), second.fit(x, y).sample(x))
        assert list(first(x).components) == list(second(x).components)


@pytest.mark.parametrize("kind", POST_HOC)
def test_each_member_draws_its_own_randomness(kind):
    model, x, y = problem()
    first, second = POST_HOC[kind](EnsembleWrapper([model, Then(model, lambda z: z + 1e-6)])).fit(x, y).sample(x)
    assert (first - second).abs().mean() > 0.01


def test_the_seeds_of_a_row_share_its_weights():
    model, x, y = problem()
    seen = []

    def train(member, loader):
        seen.append((loader.weights, member.head.weight[0, 0].item()))
        one_epoch(member, loader)

    wrapped = BootstrapWrapper(EnsembleWrapper(model, n_members=2, train_fn=train), method="retrain").fit(x, y)
    weights, starts = zip(*seen, strict=True)
    assert torch.equal(torch.stack(weights), wrapped.example_weights_.repeat_interleave(2, 0))
    assert len(set(starts)) == 10 and len(wrapped.example_weights_.unique(dim=0)) == 5


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_corrected_resampling_part_is_zero_where_the_data_has_no_effect(task):
    """Members are their initial weights, which are independent for each of many rows."""
    model, x = nn.Embedding(3000, 2), torch.arange(3000)

    def train(member, loader):
        assert loader.weights is not None
        member.weight.data *= 0.1

    inner = EnsembleWrapper(model, n_members=4, train_fn=train, noise_std=1 if task == "regression" else None)
    y = torch.randn(3000, 2) if task == "regression" else x % 2
    out = BootstrapWrapper(inner, method="retrain", n_members=3).fit(x, y)(x)
    true = 0.01 if task == "regression" else 0.02 / 8  # ½ p(1 − p) Var(z₁ − z₀)
    assert out.components["resampling"].mean().item() == pytest.approx(2 / 3 * true / 4, rel=0.08)
    assert out.corrected_components["seeds"].mean().item() == pytest.approx(true, rel=0.04)
    assert abs(out.corrected_components["resampling"].mean()) < 0.02 * true


def test_the_corrected_parts_are_unbiased_and_follow_the_output():
    draws = 2 * torch.randn(3, 1, 20000, 1) + torch.randn(3, 2, 20000, 1)
    out = decompose(draws, sources=("resampling", "seeds"), task="regression")
    assert [part.mean().item() for part in out.corrected_components.values()] == pytest.approx([4, 1], rel=0.03)
    for other in (out[:5].to(torch.float64), tree_map(lambda field: field[:5].double(), out)):
        assert torch.equal(other.corrected_components["seeds"], out.corrected_components["seeds"][:5].double())


def test_options_are_inherited_inwards_and_outwards():
    net, x, y = problem()
    model = Then(net, lambda z: {"p": z.softmax(-1)})
    inner = seeds(model, from_logits=False, seed=3)
    wrapped = BootstrapWrapper(inner, method="retrain", n_members=2, lr=0.01, output_fn=lambda out: out["p"])
    assert (wrapped.from_logits, wrapped.seed, wrapped.epochs, wrapped.init) == (False, 3, 2, "trained")
    expected = retrain(seeds(net, lr=0.01), n_members=2, seed=3).fit(x, y)
    assert_close(wrapped.fit(x, y).sample(x), expected.sample(x), atol=1e-3, rtol=0)
    assert inner.output_fn is None and inner.lr is None
    assert LaplaceWrapper(pickle.loads(pickle.dumps(seeds(net))), seed=4).seed == 4


def test_members_that_a_wrapper_inside_has_trained_are_kept():
    model, x, y = problem()
    calls = []
    inner = EnsembleWrapper(model, n_members=2, train_fn=lambda *both: calls.append(one_epoch(*both)))
    with pytest.raises(NotFittedError):
        dropout(inner)(x)
    expected = LaplaceWrapper(inner).fit(x, y)(x)
    before = inner.fit(x, y)(x)
    assert_same(LaplaceWrapper(inner).fit(x, y)(x), expected, tolerance=0)
    assert list(dropout(inner)(x).components) == ["seeds", "dropout"]
    assert_same(inner(x), before, tolerance=0)
    assert len(calls) == 4
    with pytest.raises(CapsaError, match="97 examples"):
        LaplaceWrapper(retrain(model).fit(x, y)).fit(x[:50], y[:50])


def test_a_regression_needs_the_noise_of_the_whole():
    model, x, y = problem("regression")
    with pytest.raises(NotFittedError, match="noise"):
        dropout(seeds(model).fit(x, y))(x)
    out = dropout(seeds(model)).fit(x, y)(x)
    assert_close(
        (F.mse_loss(out.prediction, y, reduction="none") / out.total).mean(0), torch.ones(2), atol=1e-3, rtol=0
    )


def test_a_saved_nest_loads_only_into_the_same_nest():
    model, x, y = problem()
    state = dropout(seeds(model)).fit(x, y).state_dict()
    with pytest.raises(CapsaError, match="n_members"):
        dropout(seeds(model, n_members=3)).load_state_dict(state)
    with pytest.raises(CapsaError, match="levels"):
        dropout(seeds(model)).load_state_dict(dropout(model).fit(x, y).state_dict(), strict=False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: seeds(seeds(m)), "level cannot come twice"),
        (lambda m: seeds(listed(m)), "level cannot come twice"),
        (lambda m: retrain(dropout(retrain(m))), "level cannot come twice"),
        (lambda m: LaplaceWrapper(dropout(m)), "one post-hoc method"),
        (lambda m: head(seeds(head(m))), "one post-hoc method"),
        (lambda m: dropout(EnsembleWrapper([head(m), head(m)])), "one post-hoc method"),
        (lambda m: head(retrain(m)), "resampled the data already"),
        (lambda m: retrain(POST_HOC["influence"](m)), "resampled the data already"),
        (lambda m: retrain(listed(m)), "a list holds trained ones"),
        (lambda m: EnsembleWrapper([retrain(m), retrain(m)]), "trained already"),
        (lambda m: EnsembleWrapper([dropout(m), m]), "member 0 is in DropoutWrapper and member 1 is bare"),
        (lambda m: EnsembleWrapper([dropout(m), head(m)]), "wrapped alike"),
        (lambda m: EnsembleWrapper([dropout(m), dropout(m, n_samples=9)]), "n_samples=4.*n_samples=9"),
        (lambda m: dropout(seeds(m, seed=1), seed=0), "seed=1.*seed=0"),
        (lambda m: dropout(seeds(m, from_logits=True), from_logits=False), "from_logits"),
        (lambda m: retrain(seeds(m, epochs=3)), "epochs=3.*epochs=2"),
        (lambda m: dropout(seeds(m, noise_std=1), task="binary"), "noise_std"),
        (lambda m: LaplaceWrapper(listed(m), layers=["tail"]), "no layer 'tail'"),
    ],
)
def test_other_nests_are_refused_at_construction(build, message):
    with pytest.raises(CapsaError, match=message):
        build(problem()[0])
