"""`loss=`, against the criterion itself: a dense Hessian, the sandwich variance, and a plain training loop."""

import copy
import functools
import pickle

import dense
import pytest
import torch
import torch.nn.functional as F
from problems import WRAPPERS, Then, assert_same, double_problem, in_turn, innermost, problem, quietly
from torch import nn
from torch.testing import assert_close

import capsa_like as cl

WEIGHT = torch.tensor([0.3, 1.0, 5.0], dtype=torch.float64, device="cpu")
HEAD = ["head.weight", "head.bias"]
CRITERIA = {
    "weighted": ("classification", functools.partial(nn.CrossEntropyLoss, WEIGHT)),
    "smoothed": ("classification", functools.partial(nn.CrossEntropyLoss, WEIGHT, label_smoothing=0.2)),
    "pos_weight": ("multilabel", functools.partial(nn.BCEWithLogitsLoss, WEIGHT.flip(0), pos_weight=WEIGHT)),
    "huber": ("regression", functools.partial(nn.HuberLoss, delta=0.8)),
    "smooth l1": ("regression", functools.partial(nn.SmoothL1Loss, beta=0.8)),
    "poisson": ("multilabel", nn.PoissonNLLLoss),
}


def case(name):
    """A model, its data, the criterion, the same without its reduction, and the wrapper's other options."""
    task, make = CRITERIA[name]
    model, x, y = double_problem(task)
    y = torch.poisson(model(x).detach().exp().clamp(max=9)) if name == "poisson" else y
    options = {"noise_std": 1.0} if task == "regression" else {}
    y = y.double() if y.is_floating_point() else y
    return model, x, y, make().to(x.device), make(reduction="none").to(x.device), options


def hessians(unreduced, outputs, y):
    def row(logits, target):
        return torch.autograd.functional.hessian(lambda z: unreduced(z[None], target[None]).sum(), logits)

    return torch.stack(list(map(row, outputs, y)))


def trained(model, x, y, loss, steps=300):
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=steps, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        (value := loss(model(x), y)).backward()
        return value

    optimiser.step(closure)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers", "as_function"),
    [
        ("weighted", ["body.0", "head"], False),
        ("smoothed", "last", False),
        ("smoothed", ["head"], True),
        ("pos_weight", "last", True),
        ("pos_weight", ["head"], False),
        ("huber", "last", False),
        ("smooth l1", ["body.0", "head"], True),
        ("poisson", "last", True),
        ("poisson", ["head"], False),
    ],
)
def test_both_engines_have_the_dense_covariance(name, layers, as_function):
    model, x, y, criterion, unreduced, options = case(name)
    names = ["body.0.weight", "body.0.bias", *HEAD] if "body.0" in layers else HEAD
    outputs, j = dense.jacobian(model, names, x)
    expected = dense.covariance(model, names, x, (j.mT @ hessians(unreduced, outputs, y) @ j).sum(0), 0.7)
    if as_function:
        options["task"], criterion = "count" if name == "poisson" else CRITERIA[name][0], lambda z, t: unreduced(z, t)
    wrapped = cl.LaplaceWrapper(model, layers=layers, curvature="full", prior_precision=0.7, loss=criterion, **options)
    assert_close(wrapped.fit(x, y).covariance(x), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("curvature", ["kfac", "ekfac", "diagonal", "full"])
@pytest.mark.parametrize("layers", ["last", "all"])
@pytest.mark.parametrize("dense_classes", [0, 32])
def test_a_function_is_exact_for_a_weighted_cross_entropy(curvature, layers, dense_classes, monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.DENSE_LOSS_CLASSES", dense_classes)
    x, y, weight = torch.randn(60, 4).double(), torch.randint(7, (60,)), torch.rand(7).double()
    model = nn.Sequential(nn.Linear(4, 7), nn.Softplus()).double()
    options = {"curvature": curvature, "layers": layers, "prior_precision": 1.0, "task": "classification"}
    losses = nn.CrossEntropyLoss(weight), lambda z, t: F.cross_entropy(z, t, weight, reduction="none")
    assert_close(*(cl.LaplaceWrapper(model, loss=loss, **options).fit(x, y).covariance(x) for loss in losses))


@pytest.mark.parametrize("name", CRITERIA)
def test_both_engines_have_the_dense_diagonal(name):
    model, x, y, criterion, unreduced, options = case(name)
    outputs, j = dense.jacobian(model, HEAD, x)
    diagonal = (j.mT @ hessians(unreduced, outputs, y) @ j).sum(0).diag().diag()
    for layers in ("last", ["head"]):
        wrapped = cl.LaplaceWrapper(
            model, layers=layers, curvature="diagonal", prior_precision=0.7, loss=criterion, **options
        )
        assert_close(wrapped.fit(x, y).covariance(x), dense.covariance(model, HEAD, x, diagonal, 0.7))


def linear_problem(name, rows=2000):
    """Data that the likelihood does not describe, so that H⁻¹ alone would be wrong."""
    with torch.device("cpu"):  # so that every device gets the same numbers
        x = torch.randn(rows, 2, dtype=torch.float64)
        signal = x @ torch.tensor([[0.6], [-0.3]], dtype=torch.float64)
        if name == "weighted":
            y = (torch.cat([signal, -signal, 0 * signal], 1) + torch.randn(rows, 3)).argmax(1)
        elif name == "rare":
            y = torch.bernoulli((signal - 3).sigmoid())
        elif name == "poisson":
            y = torch.poisson((signal + 1 + 0.5 * torch.randn(rows, 1)).exp())
        else:
            y = signal + torch.randn(rows, 1) * torch.where(torch.rand(rows, 1) < 0.1, 10, 1)
    x, y = x.to(torch.get_default_device()), y.to(torch.get_default_device())
    make = CRITERIA[name][1] if name in CRITERIA else functools.partial(nn.BCEWithLogitsLoss, pos_weight=1 / y.mean())
    model = trained(nn.Linear(2, 3 if name == "weighted" else 1).double(), x, y, make().to(x.device))
    return model, x, y, make().to(x.device), make(reduction="none").to(x.device)


def sandwich(model, x, y, unreduced):
    """The variance of the outputs, or of the first logit less the last, on ten rows."""
    outputs, j = dense.jacobian(model, ["weight", "bias"], x)
    (slopes,) = torch.autograd.grad(
        unreduced(leaf := outputs.clone().requires_grad_(), y).sum(), leaf, create_graph=True
    )
    second = torch.stack([torch.autograd.grad(slope.sum(), leaf, retain_graph=True)[0] for slope in slopes.T], 1)
    gradients, inverse = (slopes.detach()[:, None] @ j)[:, 0], torch.linalg.pinv((j.mT @ second @ j).sum(0), 1e-9)
    rows = contrast(j[:10].mT)
    return (rows @ inverse @ gradients.T).square().sum(1)


def contrast(outputs):
    return outputs[..., 0] - outputs[..., -1] if outputs.shape[-1] > 1 else outputs[..., 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "prior"),
    [
        ("weighted", "head", None),
        ("poisson", "head", 0.001),
        ("huber", "influence", None),
        ("weighted", "influence", 0.001),
    ],
)
def test_the_bootstrap_has_the_sandwich_variance(name, method, prior):
    model, x, y, criterion, unreduced = linear_problem(name)
    wrapped = cl.BootstrapWrapper(model, method=method, n_members=300, prior_precision=prior, loss=criterion)
    draws = contrast(wrapped.fit(x, y, batch_size=1000).sample(x[:10]))
    assert_close(draws.var(0), sandwich(model, x, y, unreduced), rtol=0.25, atol=0)
    assert_close(draws.mean(0), contrast(model(x[:10]).detach()), rtol=0, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["last", "all"])
@pytest.mark.parametrize(("name", "units"), [("rare", 1), ("huber", 1), ("huber", 300)])
def test_an_automatic_prior_scales_the_loss_to_its_sandwich(name, units, layers):
    model, x, y, criterion, unreduced = linear_problem(name)
    if units != 1:  # where Huber's loss is all but the absolute error, whose variance is 1 / (4 n f²) a parameter
        model = trained(model, x, y := units * y, criterion)
        expected = (x[:10].square().sum(1) + 1) * units**2 / (4 * len(x) * (0.91 * 0.3989) ** 2)
    else:
        expected = sandwich(model, x, y, unreduced)
    wrapped = cl.LaplaceWrapper(model, layers=layers, n_samples=2000, loss=criterion).fit(x, y, batch_size=1000)
    assert 0.65 < (contrast(wrapped.sample(x[:10])).var(0) / expected).mean() < 1.5


@pytest.mark.parametrize("kind", ["laplace", "network", "bootstrap", "influence"])
def test_the_size_of_class_weights_plays_no_part_under_an_automatic_prior(kind):
    model, x, y = double_problem()
    first, second = (WRAPPERS[kind](model, loss=nn.CrossEntropyLoss(gain * WEIGHT)) for gain in (1, 1e-4))
    assert_same(first.fit(x, y)(x), second.fit(x, y)(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "task", "loss"),
    [
        ("laplace", "classification", lambda z, y: F.cross_entropy(z, y, torch.ones(3), reduction="none")),
        ("probit", "binary", nn.BCEWithLogitsLoss()),
        ("network", "heteroscedastic", nn.GaussianNLLLoss()),
        ("bootstrap", "regression", nn.MSELoss()),
        ("dropout", "classification", F.cross_entropy),
        ("trained", "heteroscedastic", nn.GaussianNLLLoss()),
        ("listed", "multilabel", nn.BCEWithLogitsLoss(reduction="sum")),
        ("retrained", "classification", lambda z, y: F.cross_entropy(z, y, torch.ones(3), reduction="none")),
        ("influence", "binary", nn.BCEWithLogitsLoss()),
        ("influence in all", "regression", nn.MSELoss()),
        ("nested", "classification", F.cross_entropy),
    ],
)
def test_the_tasks_own_loss_changes_nothing(kind, task, loss):
    model, x, y = problem(task)
    named = {"task": task} if getattr(loss, "__name__", "") == "<lambda>" else {}
    assert_same(WRAPPERS[kind](model, loss=loss, **named).fit(x, y)(x), WRAPPERS[kind](model).fit(x, y)(x), 1e-3)


def test_criteria_of_probabilities_and_of_log_probabilities():
    model, x, y = problem("multilabel")
    squashed = cl.LaplaceWrapper(nn.Sequential(model, nn.Sigmoid()), loss=nn.BCELoss()).fit(x, y)
    assert_same(squashed(x), cl.LaplaceWrapper(model).fit(x, y)(x))
    model, x, y = problem()
    logged = cl.LaplaceWrapper(nn.Sequential(model, nn.LogSoftmax(1)), loss=nn.NLLLoss(WEIGHT)).fit(x, y)
    assert_same(logged(x), cl.LaplaceWrapper(model, loss=nn.CrossEntropyLoss(WEIGHT)).fit(x, y)(x), 1e-3)
    with pytest.raises(cl.CapsaError, match="log-probabilities"):
        cl.LaplaceWrapper(model, loss=nn.NLLLoss()).fit(x, y)


def focal(logits, labels):
    nll = F.cross_entropy(logits, labels, reduction="none")
    return (1 - (-nll).exp()) ** 2 * nll


def test_a_focal_loss_has_a_positive_curvature_that_both_engines_share():
    model, x, y = double_problem()
    y[:20] = y[:20].roll(1)  # some that it gets confidently wrong
    assert torch.linalg.eigvalsh(hessians(focal, model(x).detach(), y)).min() < -0.01
    options = {"curvature": "full", "prior_precision": 1e-3, "task": "classification", "loss": focal}
    last, named = (
        cl.LaplaceWrapper(model, layers=layers, **options).fit(x, y).covariance(x) for layers in ("last", ["head"])
    )
    outputs, j = dense.jacobian(model, HEAD, x)
    values, vectors = torch.linalg.eigh(hessians(focal, outputs, y))
    positive = (j.mT @ (vectors * values.clamp(min=0)[:, None]) @ vectors.mT @ j).sum(0)
    assert_close([last, named], [dense.covariance(model, HEAD, x, positive, 1e-3)] * 2, rtol=1e-5, atol=1e-5)
    assert torch.linalg.eigvalsh(last).min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("classes", [5])
@pytest.mark.parametrize(
    "wrap",
    [functools.partial(cl.LaplaceWrapper, n_samples=2000), functools.partial(WRAPPERS["influence"], n_members=300)],
)
def test_a_focal_loss_has_its_sandwich_variance(wrap, classes):
    x, angles = torch.randn(3000, 2, dtype=torch.float64), torch.arange(classes) * 2 * torch.pi / classes
    y = torch.multinomial((x @ torch.stack([angles.cos(), angles.sin()]).double()).softmax(1), 1)[:, 0]
    model = trained(nn.Linear(2, classes).double(), x, y, lambda z, t: focal(z, t).mean())
    draws = wrap(model, task="classification", loss=focal).fit(x, y, batch_size=1000).sample(x[:10])
    assert 0.7 < (contrast(draws).var(0) / sandwich(model, x, y, focal)).mean() < 1.6


def test_a_model_that_misses_no_target_is_no_surer_under_a_function():
    """Under label smoothing its gradients vanish, while the likelihood's do not."""
    model, x = nn.Linear(3, 3).double(), torch.eye(3, dtype=torch.float64).repeat(40, 1)
    model = trained(model, x, y := x.argmax(1), nn.CrossEntropyLoss(label_smoothing=0.1))
    unreduced = functools.partial(F.cross_entropy, label_smoothing=0.1, reduction="none")
    wrapped = cl.LaplaceWrapper(model, task="classification", loss=lambda z, t: unreduced(z, t))
    assert_same(wrapped.fit(x, y)(x), cl.LaplaceWrapper(model).fit(x, y)(x))


@pytest.mark.parametrize("name", [*CRITERIA, "focal"])
def test_the_built_in_trainer_takes_adams_steps_on_the_criterion(name, monkeypatch):
    # Full batches from one start make the members equal, which is what lets a plain loop reproduce them.
    monkeypatch.setattr("capsa_like._sampling.ensemble.TrainedEnsemble._require_members_differ", lambda *_: None)
    _, x, y, criterion, unreduced, options = case("weighted" if name == "focal" else name)
    if name == "focal":
        criterion, unreduced, options = focal, focal, {"task": "classification"}
    model = nn.Linear(4, 2 if "noise_std" in options else 3).double()
    wrapped = cl.EnsembleWrapper(model, n_members=2, epochs=15, lr=0.05, init="trained", loss=criterion, **options)
    drawn = quietly(wrapped.fit, x, y).sample(x)[0]
    optimiser = torch.optim.Adam((expected := copy.deepcopy(model)).parameters(), 0.05)
    for _ in range(15):
        optimiser.zero_grad()
        unreduced(expected(x), y).mean().backward()
        optimiser.step()
    assert_close(drawn, expected(x).detach(), atol=1e-4, rtol=0)


def test_members_keep_class_weights_that_the_loss_names():
    x = torch.randn(600, 2)
    y = (x[:, :1] + torch.randn(600, 1) > 2.2).float()
    criterion = nn.BCEWithLogitsLoss(pos_weight=1 / y.mean() - 1)
    model = trained(nn.Linear(2, 1), x, y, criterion)
    out = cl.EnsembleWrapper(model, n_members=2, loss=criterion).fit(x, y)(x)
    assert (out.prediction - model(x).sigmoid()).abs().mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("laplace", "huber"),
        ("probit", "poisson"),
        ("network", "smoothed"),
        ("bootstrap", "smoothed"),
        ("dropout", "poisson"),
        ("trained", "huber"),
        ("listed", "poisson"),
        ("retrained", "smoothed"),
        ("influence", "smoothed"),
        ("influence in all", "poisson"),
        ("nested", "huber"),
    ],
)
def test_a_loss_is_saved_as_data(kind, name, tmp_path):
    model, x, y, criterion, _, _ = case(name)
    wrapped = quietly(WRAPPERS[kind](model, loss=criterion).fit, x, y)
    wrapped.save(tmp_path / "file")
    for other in (cl.load(tmp_path / "file", innermost(wrapped)), pickle.loads(pickle.dumps(wrapped))):
        assert type(other.loss) is type(criterion)
        assert_same(other(x), wrapped(x), tolerance=0)
        assert_close(other.loss.to(x.device)(model(x), y), criterion(model(x), y))
        if kind in ("laplace", "network", "bootstrap", "influence"):
            assert_close(cl.attribute(other, x[:2], (x, y)), cl.attribute(wrapped, x[:2], (x, y)))


def test_a_module_of_the_users_keeps_its_ignore_index_under_any_reduction():
    class Custom(nn.CrossEntropyLoss):
        pass

    model, x, y = problem()
    y[::4], criterion = 255, Custom(ignore_index=255)
    out = cl.LaplaceWrapper(model, task="classification", loss=criterion).fit(x, y)(x)
    assert_same(out, cl.LaplaceWrapper(model, ignore_index=255).fit(x, y)(x), 1e-3)
    assert criterion.reduction == "mean"


def test_a_criterion_does_not_say_that_a_standard_deviation_is_a_variance():
    x = torch.randn(500, 2)
    model = Then(nn.Linear(2, 1), lambda mean: (mean, torch.full_like(mean, 0.1)))
    y = torch.normal(*model(x)).detach()
    with pytest.raises(cl.CapsaError, match='variance="std"'):
        cl.DropoutWrapper(model, p=0.01, loss=nn.GaussianNLLLoss()).fit(x, y)
    out = cl.LaplaceWrapper(model, loss=nn.GaussianNLLLoss(), variance="std").fit(x, y)(x)
    assert_close(out.aleatoric, torch.full_like(y, 0.01))


def test_a_later_change_to_the_criterion_does_not_reach_the_wrapper():
    model, x, y = problem()
    wrapped = cl.LaplaceWrapper(model, loss=(criterion := nn.CrossEntropyLoss(WEIGHT.clone())))
    expected = wrapped.fit(x, y)(x)
    criterion.weight[0] = 50
    assert_same(wrapped.fit(x, y)(x), expected, tolerance=0)


def test_a_function_is_passed_again_only_to_fit(tmp_path):
    model, x, y = problem()
    wrapped = cl.LaplaceWrapper(model, task="classification", loss=focal).fit(x, y)
    wrapped.save(path := tmp_path / "file")
    assert_same(cl.load(path, model)(x), wrapped(x), tolerance=0)
    assert_same(cl.load(path, model, loss=focal).fit(x, y)(x), wrapped(x), tolerance=0)
    with pytest.raises(cl.CapsaError, match="needs the loss"):
        cl.load(path, model).fit(x, y)


def test_a_fit_under_another_loss_is_refused(tmp_path):
    model, x, y = problem()
    plain, weighted = (cl.LaplaceWrapper(model, loss=loss).fit(x, y) for loss in (None, nn.CrossEntropyLoss(WEIGHT)))
    for source, target in ((plain, weighted), (weighted, plain), (plain, cl.LaplaceWrapper(model, loss=nn.MSELoss()))):
        with pytest.raises(cl.CapsaError, match="loss"):
            target.load_state_dict(source.state_dict())
    WRAPPERS["trained"](model, checkpoint_dir=tmp_path).fit(x, y)
    with pytest.raises(cl.CapsaError, match="trained with loss=None"):
        WRAPPERS["trained"](model, checkpoint_dir=tmp_path, loss=nn.CrossEntropyLoss(WEIGHT)).fit(x, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": nn.KLDivLoss()}, "KLDivLoss is not supported"),
        ({"loss": nn.MSELoss}, "instance"),
        ({"loss": "mse"}, "criterion, a function"),
        ({"loss": focal}, "Pass task"),
        ({"loss": focal, "task": "heteroscedastic"}, "GaussianNLLLoss"),
        ({"loss": nn.MSELoss(), "task": "classification"}, "is for regression"),
        ({"loss": nn.BCELoss(), "from_logits": True}, "means from_logits=False"),
        ({"loss": nn.CrossEntropyLoss(), "noise_std": 1}, "noise_std is for"),
        ({"loss": nn.CrossEntropyLoss(ignore_index=7), "ignore_index": 8}, "Set one"),
        ({"loss": nn.CrossEntropyLoss(torch.ones(2))}, "weight has shape"),
        ({"loss": nn.CrossEntropyLoss(-torch.ones(3))}, "at least 0"),
        ({"loss": functools.partial(F.mse_loss, weight=torch.ones(3))}, "cannot be honoured with weight"),
        ({"loss": lambda z, y: F.cross_entropy(z, y), "task": "classification"}, 'reduction="none"'),
        ({"loss": lambda z, y: focal(z, y) + z.softmax(1)[:, 0].mean(), "task": "classification"}, "as Dice does"),
        ({"loss": lambda z, y: focal(z.detach(), y), "task": "classification"}, "no gradient"),
        ({"loss": lambda z, y: -z[:, 0], "task": "classification"}, "no positive curvature"),
        ({"loss": nn.CrossEntropyLoss(WEIGHT), "backend": "backpack"}, "BackPACK cannot honour"),
        ({"task": "quantile"}, r"QuantileLoss\(levels\)"),
        ({"variance": "precision"}, "'log', 'std'"),
        ({"variance": "log", "task": "binary"}, "variance is for"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, message):
    model, x, y = problem()
    with pytest.raises(cl.CapsaError, match=message):
        cl.LaplaceWrapper(model, **options).fit(x, y)


def test_a_loss_that_is_no_likelihood_has_no_evidence_and_takes_a_pass_of_its_own():
    model, x, y = problem("regression")
    wrapped = cl.LaplaceWrapper(model, loss=nn.L1Loss())
    with pytest.raises(cl.CapsaError, match="read only once"):
        wrapped.fit(iter([(x, y)]))
    with pytest.raises(cl.CapsaError, match="no evidence"):
        _ = wrapped.fit(x, y).log_evidence_


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "loss"),
    in_turn(
        ["laplace", "network", "bootstrap", "influence", "trained"],
        [lambda z, y: (z - y).square().sum(1), nn.L1Loss(), nn.HuberLoss()],
    ),
)
def test_missing_targets_add_nothing_to_a_loss(kind, loss):
    model, x, y = double_problem("regression")
    gaps = y.clone()
    gaps[::3, 0] = torch.nan
    moved = Then(model, lambda z: z)
    out = quietly(WRAPPERS[kind](moved, task="regression", loss=loss).fit, x, gaps)(x)
    whole = quietly(WRAPPERS[kind](moved, task="regression", loss=loss).fit, x, y)(x)
    assert out.total.isfinite().all() and 0.6 < (out.aleatoric / whole.aleatoric).mean() < 1.5


@pytest.mark.parametrize(("kind", "variance"), in_turn(WRAPPERS, ["log", "std"]))
def test_variance_says_what_the_second_output_is(kind, variance):
    of = torch.log if variance == "log" else torch.sqrt
    model, x, y = double_problem("heteroscedastic")
    other = Then(model, lambda out: (out[0], of(out[1])))
    wrapped, expected = WRAPPERS[kind](other, variance=variance).fit(x, y), WRAPPERS[kind](model).fit(x, y)(x)
    assert_same(wrapped(x), expected)
    assert_close(wrapped.as_model()(x), (expected.prediction, of(expected.total)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("laplace", "multilabel"),
        ("probit", "classification"),
        ("network", "regression"),
        ("bootstrap", "multilabel"),
        ("dropout", "classification"),
        ("trained", "regression"),
        ("listed", "multilabel"),
        ("retrained", "classification"),
        ("influence", "regression"),
        ("influence in all", "multilabel"),
        ("nested", "classification"),
    ],
)
def test_ignore_index_is_a_missing_target(kind, task):
    model, x, y = problem(task)
    coded, missing = y.clone(), y.float().clone()
    coded.view(-1)[::5], missing.view(-1)[::5] = 255, torch.nan
    out = WRAPPERS[kind](model, ignore_index=255).fit(x, coded)(x)
    assert_same(out, WRAPPERS[kind](model).fit(x, missing)(x))
    assert cl.evaluate(out, coded) == cl.evaluate(out, missing)


def test_a_result_remembers_ignore_index_for_metrics_and_rules():
    model, x, y = problem()
    coded, labelled = y.masked_fill(torch.arange(len(y)) % 4 == 0, 255).to(torch.uint8), torch.arange(len(y)) % 4 > 0
    wrapped = cl.LaplaceWrapper(model, loss=nn.CrossEntropyLoss(ignore_index=255)).fit(x, coded)
    plain = cl.LaplaceWrapper(model).fit(x[labelled], y[labelled])
    expected = pytest.approx(cl.evaluate(plain(x[labelled]), y[labelled]), rel=1e-4)
    for out in (wrapped.predict(x, batch_size=10), pickle.loads(pickle.dumps(wrapped(x)))):
        assert cl.evaluate(out, coded) == expected
    assert cl.evaluate(plain(x), coded, ignore_index=255) == expected
    for report in (cl.compare({"a": wrapped}, (x, coded)), cl.compare({"a": plain}, (x, coded), ignore_index=255)):
        assert {name: value for name, value in report["a"].items() if "seconds" not in name} == expected
    x = x + 0.05  # a rule takes no training rows
    for rule in (cl.ConformalRule(0.8), cl.AbstentionRule(0.45, 0.5)):
        threshold = pytest.approx(rule.fit(plain(x[labelled]), y[labelled]).threshold_, rel=1e-3)
        assert rule.fit(wrapped(x), coded).threshold_ == threshold
        assert rule.fit(plain(x), coded, ignore_index=255).threshold_ == threshold
    with pytest.raises(cl.CapsaError, match="ignore_index"):
        cl.evaluate(plain(x), coded)


def test_a_class_can_be_the_one_that_is_ignored():
    model, x, y = problem()
    expected = cl.LaplaceWrapper(model).fit(x[y > 0], y[y > 0])(x)
    assert_same(cl.LaplaceWrapper(model, ignore_index=0).fit(x, y)(x), expected)
