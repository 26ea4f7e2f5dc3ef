"""The influence bootstrap and attribution, against dense matrices."""

from functools import partial

import dense
import pytest
import torch
import torch.nn.functional as F
from problems import WRAPPERS, Then, assert_same, double_problem, in_other_units, problem, quietly
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from zoo_case import TRAINING_ROWS, main_output
from zoo_reference import clone, labels, positions, relative_error, tolerance, uncertain_names
from zoo_reference import dense as linearised
from zoo_runner import on_every_case

from capsa_like import (
    BootstrapWrapper,
    CapsaError,
    CapsaWarning,
    LaplaceWrapper,
    NotFittedError,
    attribute,
    top_attributions,
)

PRIOR = 20.0


def influence(model, **options):
    return BootstrapWrapper(model, method="influence", **options)


def effects(name, case, layers, curvature):
    """(H + δI)⁻¹ ∇ log pᵢ for each training example, (n, K), and the reference that it came from."""
    reference, (targets, keep) = linearised(name, layers), labels(case)
    outputs, variance = reference.training.outputs, reference.training.variance
    if case.task == "classification":
        slopes = F.one_hot(targets.clamp(min=0), outputs.shape[1]) - outputs.softmax(-1)
    else:
        slopes = targets - outputs.sigmoid() if variance is None else (targets - outputs) / variance
    scores = torch.einsum("pc,pck->pk", keep[:, None] * slopes, reference.training.jacobian)
    hessian = reference.gauss_newton if curvature == "full" else reference.gauss_newton.diag().diag()
    scores = scores.unflatten(0, (TRAINING_ROWS, -1)).sum(1)
    return torch.linalg.solve(hessian + PRIOR * torch.eye(len(hessian)).to(hessian), scores.T).T, reference


UNUSUAL_HEADS = ["tied_head", "weight_norm_hook", "lora", "head_first", "log_softmax", "distributed", "regression"]
UNUSUAL_BODIES = ["residual", "conv2d", "depthwise", "transposed_grouped", "layer_norm", "encoder", "self_attention"]
UNUSUAL_BODIES += ["lstm", "lstm_packed", "dropout", "dropout2d", "timm_mobilenet"]


@pytest.mark.slow
@partial(on_every_case, names=[*UNUSUAL_HEADS, "hf_image", "float64", "feature_alpha_dropout"])
def test_the_last_layer_takes_the_dense_newton_step(name, case):
    check_members_and_shares(name, case, "last", "full")


@pytest.mark.slow
@partial(on_every_case, names=[*UNUSUAL_BODIES, "tied_head", "weight_norm_hook", "lora", "distributed", "regression"])
def test_all_layers_take_the_dense_newton_step(name, case):
    check_members_and_shares(name, case, "all", "diagonal")


def check_members_and_shares(name, case, layers, curvature):
    options = {"layers": layers, "curvature": curvature, "prior_precision": PRIOR, "n_members": 2}
    wrapped = influence(case.model, **options, **case.options).fit(case.batches())
    by_example, reference = effects(name, case, layers, curvature)
    steps, new = (wrapped.example_weights_.to(by_example) - 1) @ by_example, reference.new
    for draw, step in zip(positions(case, case.on_new(wrapped.sample), leading=1), steps, strict=True):
        expected = new.outputs + new.jacobian @ step if layers == "last" else moved(case, step)
        if case.task == "classification":
            draw, expected = draw.log_softmax(-1), expected.log_softmax(-1)
        assert relative_error(draw, expected) < max(tolerance(case), 1e-6)
    changes = new.jacobian @ by_example.T
    metric = new.hessians(case.task) if new.variance is None else torch.eye(new.outputs.shape[1]).to(changes)
    rows = [case.new_kwargs or case.new_args[0]] if len(case.new_args) < 2 else [(*case.new_args, torch.zeros(4))]
    shares = attribute(wrapped, rows, case.batches())
    parts = (changes * (metric @ changes)).sum(1).unflatten(0, (len(shares), -1)).sum(1)
    assert relative_error(shares, parts / parts.sum(1, keepdim=True)) < 2 * max(tolerance(case), 1e-6)


@torch.no_grad()
def moved(case, step):
    model = clone(case.inner).double().eval()
    parameters = [model.get_parameter(name) for name in uncertain_names(model)]
    for parameter, part in zip(parameters, step.split([p.numel() for p in parameters]), strict=True):
        parameter += part.view_as(parameter)
    args = [x.double() if x.is_floating_point() else x for x in case.new_args]
    kwargs = {key: x.double() if x.is_floating_point() else x for key, x in case.new_kwargs.items()}
    return positions(case, main_output(model(*args, **kwargs)))


@pytest.mark.parametrize("layers", ["last", "all", ["weight", "bias"]])
@pytest.mark.parametrize("curvature", ["kfac", "ekfac"])
def test_kronecker_curvatures_are_exact_in_linear_regression(layers, curvature):
    model, x, y = nn.Linear(3, 2).double(), torch.randn(40, 3).double(), torch.randn(40, 2).double()
    options = {"layers": layers, "prior_precision": 3, "noise_std": [0.5, 2], "n_members": 3}
    kronecker, whole = (influence(model, curvature=kind, **options).fit(x, y) for kind in (curvature, "full"))
    assert_close(kronecker.sample(x), whole.sample(x))
    assert_close(attribute(kronecker, x, (x, y)), attribute(whole, x, (x, y)))


def test_rows_that_interact_each_keep_their_own_weight():
    net, x, y = double_problem()
    model, x, y = nn.Sequential(net, Then(nn.Identity(), lambda z: z - z.mean(0))), x[:20], y[:20]
    names = ["0.body.0.weight", "0.body.0.bias"]
    wrapped = influence(model, layers=["0.body.0"], prior_precision=PRIOR, n_members=2).fit(x, y)
    outputs, jacobian = dense.jacobian(model, names, x)
    scores = torch.einsum("pc,pck->pk", F.one_hot(y) - outputs.softmax(-1), jacobian)
    inverse = torch.linalg.inv(dense.gauss_newton(model, names, x) + PRIOR * torch.eye(60))
    step, layer = (wrapped.example_weights_[1].to(x) - 1) @ scores @ inverse, net.body[0]
    member = dict(zip(names, (layer.weight + step[:48].view(12, 4), layer.bias + step[48:]), strict=True))
    assert_close(wrapped.sample(x)[1], functional_call(model, member, x))


def logistic_regression(n):
    x = torch.randn(n, 1, dtype=torch.float64)
    y = (1.5 * x - 0.5).sigmoid().bernoulli()
    model = nn.Linear(1, 1).double()
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = F.binary_cross_entropy_with_logits(model(x), y, reduction="sum")
        value.backward()
        return value

    optimiser.step(loss)
    return model, x, y


def exact_information(model, x, y, new):
    """By quadrature over the slope and the intercept, under N(0, 1) priors."""
    offsets = torch.linspace(-0.6, 0.6, 61, dtype=torch.float64)
    slopes, intercepts = torch.cartesian_prod(model.weight.item() + offsets, model.bias.item() + offsets).T
    fit = F.logsigmoid((2 * y - 1) * (x * slopes + intercepts)).sum(0)
    posterior = (fit - (slopes.square() + intercepts.square()) / 2).softmax(0)
    p = (new * slopes + intercepts).sigmoid()
    entropy = lambda p: -p * p.log() - (1 - p) * (1 - p).log()  # noqa: E731
    return entropy(p @ posterior) - entropy(p) @ posterior


ESTIMATORS = {
    "dirichlet": lambda model: BootstrapWrapper(model, n_members=4000),
    "multinomial": lambda model: BootstrapWrapper(model, n_members=4000, weights="multinomial"),
    "influence": lambda model: influence(model, n_members=4000),
    "mc": lambda model: LaplaceWrapper(model, curvature="full", n_samples=1000),
    "probit": lambda model: LaplaceWrapper(model, curvature="full", link="probit"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_logistic_regression_has_the_information_of_the_exact_posterior(kind):
    model, x, y = logistic_regression(2000)
    new = torch.linspace(-2, 2, 9, dtype=torch.float64)[:, None]
    out = ESTIMATORS[kind](model).fit(x, y, batch_size=2000)(new)
    assert_close(out.epistemic[:, 0], exact_information(model, x, y, new), rtol=0.15, atol=0)


def test_retraining_to_convergence_gives_the_refitted_heads():
    model, x, y = logistic_regression(200)
    retrained = BootstrapWrapper(model, method="retrain", n_members=8, epochs=300, lr=0.1).fit(x, y, batch_size=200)
    heads = BootstrapWrapper(model, n_members=8, prior_precision=0).fit(x, y)
    assert_close(retrained.sample(x), heads.sample(x), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "prior"),
    [({}, 0), ({}, None), ({"method": "influence"}, None), ({"method": "influence", "layers": "all"}, 0)],
    ids=str,
)
def test_least_squares_under_uneven_noise_has_the_sandwich_variance_where_laplace_has_not(options, prior):
    x, new, model = torch.randn(1500, 1), torch.tensor([[0.0], [3.0]]), nn.Linear(1, 1)
    y = 2 * x + 1 + x.square() * torch.randn(1500, 1)
    design, new_design = F.pad(x, (0, 1), value=1.0), F.pad(new, (0, 1), value=1.0)
    bread = torch.linalg.inv(design.T @ design)
    model.weight.data[0], model.bias.data = best = bread @ design.T @ y
    scores = design * (y - design @ best)
    sandwich = (new_design @ bread @ scores.T @ scores @ bread @ new_design.T).diag()
    out = BootstrapWrapper(model, n_members=1000, prior_precision=prior, **options).fit(x, y)(new)
    assert_close(out.epistemic[:, 0], sandwich, rtol=0.15, atol=0)
    assert LaplaceWrapper(model).fit(x, y)(new).epistemic[1] < sandwich[1] / 2


@pytest.mark.parametrize("layers", ["last", "all"])
def test_without_a_prior_a_step_is_close_to_the_refit_under_the_same_weights(layers):
    """With a softmax, and a feature that is there twice, the curvature is singular."""
    x = torch.randn(3000, 2)[:, [0, 1, 1]]
    model, y = nn.Linear(3, 3), torch.multinomial(x.softmax(-1), 1)[:, 0]
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=200)
    optimiser.step(lambda: (optimiser.zero_grad(), (loss := F.cross_entropy(model(x), y)).backward(), loss)[2])
    wrappers = (
        BootstrapWrapper(model, prior_precision=0, n_members=4),
        influence(model, prior_precision=0, n_members=4, layers=layers),
    )
    refits, steps = (w.fit(x, y).sample(x).log_softmax(-1) - model(x).log_softmax(-1) for w in wrappers)
    assert (refits - steps).norm() < 0.1 * refits.norm()


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "curvature"), [("last", "full"), ("all", "kfac")])
def test_the_automatic_prior_holds_back_steps_that_would_overshoot(layers, curvature):
    """A few confident mistakes have a full gradient and no curvature."""
    model, x = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 2)), torch.randn(600, 20)
    model[1].weight.data *= 100
    y = model(x).argmax(1) ^ (torch.arange(600) < 15)
    options = {"layers": layers, "curvature": curvature, "n_members": 40}
    wrapped = influence(model, **options).fit(x, y)
    evidence = LaplaceWrapper(model, layers=layers, curvature=curvature, prior_precision="evidence").fit(x, y)
    weak, same = (
        influence(model, prior_precision=w.prior_precision_[0].item(), **options) for w in (evidence, wrapped)
    )
    trained = model(x).softmax(-1)
    quietly(weak.fit, x, y)
    assert (wrapped(x).prediction - trained).abs().mean() < 0.01 < (weak(x).prediction - trained).abs().mean()
    assert 0.3 < same.fit(x, y)(x).epistemic.mean() / wrapped(x).epistemic.mean() < 1.2  # which has ε besides


@pytest.mark.parametrize("layers", ["last", "all"])
def test_a_given_prior_that_ruins_the_predictions_is_reported(layers):
    model, x = nn.Linear(20, 2), torch.randn(600, 20)
    model.weight.data *= 100
    with pytest.warns(CapsaWarning, match="prior_precision=1e-06.*overshoot"):
        influence(model, prior_precision=1e-6, layers=layers).fit(x, model(x).argmax(1) ^ (torch.arange(600) < 200))


@pytest.mark.parametrize("layers", ["last", "all"])
def test_the_automatic_prior_ignores_the_units_of_the_targets(layers):
    model, x, y = double_problem("regression")
    other, scale, shift = in_other_units(model, True)
    first = influence(model, layers=layers).fit(x, y)(x)
    second = influence(other, layers=layers).fit(x, y * scale + shift)(x)
    assert_close(second.epistemic / scale.square(), first.epistemic, rtol=0.02, atol=0)


def test_too_much_memory_is_refused_before_any_pass():
    model, x, y = problem()
    with pytest.raises(CapsaError, match=r"100,000,000 members of 39 parameters.*97 examples.*GiB.*n_members=\d+"):
        influence(model, n_members=10**8).fit(x, y)
    with pytest.raises(CapsaError, match="curvature='kfac'"):
        influence(nn.Linear(512, 1000), curvature="full").fit(torch.randn(4, 512), torch.arange(4))
    wide, x, y = nn.Linear(2, 3000), torch.randn(4, 2), torch.arange(4)
    with pytest.raises(CapsaError, match="Attributing 1 row.*GiB"):
        attribute(LaplaceWrapper(wide, curvature="diagonal", max_memory_gib=0.1).fit(x, y), x, (x, y))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_head_bootstrap_and_laplace_are_attributed_as_their_influence_is(task):
    model, x, y = problem(task)
    options = {"prior_precision": 2, "noise_std": 1 if task == "regression" else None}
    expected = attribute(influence(model, **options).fit(x, y), x[:5], (x, y))
    for wrapped in (
        BootstrapWrapper(model, n_members=2, **options),
        LaplaceWrapper(model, curvature="full", **options),
    ):
        assert_close(attribute(wrapped.fit(x, y), x[:5], (x, y)), expected)


@pytest.mark.parametrize("kind", ["bootstrap", "influence", "influence in all"])
def test_shares_ignore_the_form_of_the_data_and_the_groups_of_rows(kind, monkeypatch):
    model, x, y = problem()
    wrapped = WRAPPERS[kind](model).fit(x, y)
    out, shares = wrapped(x), attribute(wrapped, x[:9], (x, y))
    assert shares.shape == (9, 97) and not shares.requires_grad
    assert_close(shares.sum(1), torch.ones(9, device="cpu"))
    monkeypatch.setattr("capsa_like._runtime.budgets.ATTRIBUTION_VECTORS", 8)
    batches = list(zip(x.split(40), y.split(40), strict=True))
    for data in (DataLoader(TensorDataset(x, y), 10, shuffle=True, drop_last=True), batches):
        with torch.inference_mode():
            assert_close(attribute(wrapped, x[:9].numpy(force=True), data, batch_size=3), shares)
        assert_close(top_attributions(wrapped, x[:9], data, 4), tuple(shares.topk(4)))
    assert_same(wrapped(x), out, tolerance=0)


def test_columns_are_indices_of_the_dataset_and_repeats_count_together():
    model, x, y = problem()
    wrapped, chosen = influence(model).fit(x, y), [90, 5, 7, 5, 30]
    loader = DataLoader(TensorDataset(x, y), 2, sampler=SubsetRandomSampler(chosen))
    times = torch.tensor(chosen, device="cpu").bincount(minlength=97)
    expected = attribute(wrapped, x[:3], (x, y)) * times.square()
    assert_close(attribute(wrapped, x[:3], loader), expected / expected.sum(1, keepdim=True))
    assert top_attributions(wrapped, x[:3], loader, 4)[1].sort().values.tolist() == [[5, 7, 30, 90]] * 3


@pytest.mark.parametrize("method", ["head", "influence"])
@pytest.mark.parametrize("rare", [1, 10])
def test_a_weighted_sampler_counts_each_example_by_its_average_and_adds_no_noise(method, rare):
    x, y, model = torch.ones(1000, 1).double(), torch.randn(1000).double(), nn.Linear(1, 1, bias=False).double()
    weights = torch.where(torch.arange(1000) < 100, rare, 1).double()
    model.weight.data.fill_(mean := weights @ y / weights.sum())
    loader = DataLoader(TensorDataset(x, y), 100, sampler=WeightedRandomSampler(weights, 1000))
    wrapped = BootstrapWrapper(model, method=method, n_members=1000, prior_precision=0).fit(loader)
    parts = (weights * (y - mean) / weights.sum()).square()
    assert wrapped(x[:1]).epistemic.item() == pytest.approx(parts.sum().item(), rel=0.12)
    assert_close(attribute(wrapped, x[:1], loader)[0], (parts / parts.sum()).cpu())


def test_a_share_is_the_effect_of_refitting_with_more_weight_on_that_example():
    model, x, y = logistic_regression(30)
    design, start = F.pad(x, (0, 1), value=1.0), torch.cat([model.weight[0], model.bias]).detach()

    def refit(weights, theta=start):
        for _ in range(8):
            p = (design @ theta).sigmoid()
            theta = theta + torch.linalg.solve(
                weights * p * (1 - p) * design.T @ design, weights * (y[:, 0] - p) @ design
            )
        return design @ theta

    parts = torch.stack([refit(1 + 1e-5 * unit) - refit(1 + 0 * unit) for unit in torch.eye(30).to(x)], 1).square()
    shares = attribute(influence(model, prior_precision=0).fit(x, y), x, (x, y))
    assert_close(shares, (parts / parts.sum(1, keepdim=True)).cpu(), atol=1e-4, rtol=0)


def test_a_flipped_label_leads_the_shares_of_its_neighbourhood():
    model, x, y = logistic_regression(300)
    extreme = x.argmax()
    y[extreme] = 0
    assert top_attributions(influence(model).fit(x, y), x[extreme][None], (x, y), 1)[1].item() == extreme


def test_a_row_that_is_nan_or_certain_beyond_rounding_leaves_the_others_alone():
    model, x = nn.Linear(2, 3), torch.randn(50, 2)
    y, rows = torch.randint(3, (50,)), torch.tensor([[torch.nan, 0], [500, 0], [1, 0]])
    for layers in ("last", "all"):
        shares = attribute(influence(model, layers=layers).fit(x, y), rows, (x, y))
        assert shares[0].isnan().all()
        assert_close(shares[1:].sum(1), torch.ones(2, device="cpu"))


def test_mistakes():
    model, x, y = problem()
    for kind in ("dropout", "trained", "retrained", "nested"):
        with pytest.raises(CapsaError, match='method="influence"'):
            attribute(WRAPPERS[kind](model), x, (x, y))
    with pytest.raises(CapsaError, match="wrapper"):
        attribute(model, x, (x, y))
    wrapped = influence(model)
    with pytest.raises(NotFittedError):
        attribute(wrapped, x, (x, y))
    wrapped.fit(x, y)
    for message, k, data in [("97 examples", 98, (x, y)), ("at least 1", 0, (x, y)), ("no targets", 1, x)]:
        with pytest.raises(CapsaError, match=message):
            top_attributions(wrapped, x, data, k)
    with pytest.raises(CapsaError, match="second pass"):
        attribute(wrapped, x, iter([(x, y)]))
    model.head.bias.data += 1
    with pytest.raises(NotFittedError, match="changed"):
        attribute(wrapped, x, (x, y))
