import pytest
import torch
import torch.nn.functional as F
from problems import TASKS, assert_same, problem
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, TensorDataset

from capsa_like import BootstrapWrapper, CapsaError
from capsa_like._runtime.randomness import generator


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weights", ["dirichlet", "multinomial"])
def test_each_member_minimises_its_own_objective(task, weights):
    model, x, y = problem(task)
    model, x, noise = model.double(), x.double(), {"noise_std": 0.5} if task == "regression" else {}
    wrapped = BootstrapWrapper(model, n_members=3, weights=weights, prior_precision=2.0, **noise).fit(x, y)
    features = F.pad(model.body(x), (0, 1), value=1.0).detach()
    trained = torch.cat([model.head.weight, model.head.bias[:, None]], 1).detach()

    def losses(z):
        if task == "classification":
            return F.cross_entropy(z, y, reduction="none")
        if task in ("binary", "multilabel"):
            return F.binary_cross_entropy_with_logits(z, y.double(), reduction="none").sum(1)
        return ((z - y).square() / (0.25 if noise else model(x)[1].detach())).sum(1) / 2

    for member, draw in enumerate(wrapped.sample(x)):
        w = wrapped.example_weights_[member].to(x)
        normal = torch.randn(trained.shape, generator=generator(0, "centre", member), device="cpu")
        centre = trained + normal.to(trained) / 2**0.5

        def objective(flat, w=w, centre=centre):
            return w @ losses(features @ flat.view_as(centre).T) + (flat - centre.flatten()).square().sum()

        flat = trained.flatten()
        for _ in range(40):  # damped Newton
            step = torch.linalg.solve(
                torch.autograd.functional.hessian(objective, flat, vectorize=True), torch.func.grad(objective)(flat)
            )
            flat = flat - step / (1 + step.norm())
        assert_close(draw, features @ flat.view_as(trained).T, atol=1e-4, rtol=0)


def test_a_member_does_not_depend_on_how_many_there_are_or_on_the_solvers_coordinates(monkeypatch):
    model, x, y = problem()
    expected = BootstrapWrapper(model, n_members=2, prior_precision=2).fit(x, y).sample(x)
    monkeypatch.setattr("capsa_like._runtime.budgets.DENSE_PRECONDITIONER", 0)
    for dense_outputs in (3, 1):
        monkeypatch.setattr("capsa_like._runtime.budgets.DENSE_HEAD_FACTOR", dense_outputs)
        draws = BootstrapWrapper(model, n_members=40, prior_precision=2).fit(x, y).sample(x)
        assert_close(draws[:2], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("kind", "share_left_out"), [("dirichlet", 0), ("multinomial", 0.368)])
def test_weights_have_mean_and_variance_one(kind, share_left_out):
    x, y = torch.randn(2, 20000, 1)
    wrapped = BootstrapWrapper(nn.Linear(1, 1), n_members=2, weights=kind, prior_precision=1, noise_std=1)
    weights, others = wrapped.fit(x, y, batch_size=20000).example_weights_
    assert weights.mean().item() == pytest.approx(1)
    assert weights.var().item() == pytest.approx(1, abs=0.05)
    assert (weights == 0).double().mean().item() == pytest.approx(share_left_out, abs=0.01)
    assert torch.stack([weights, others]).corrcoef()[0, 1].abs() < 0.03


@pytest.mark.parametrize("weights", ["dirichlet", "multinomial"])
def test_least_squares_under_uneven_noise_has_the_sandwich_variance(weights):
    x, new = torch.randn(1500, 1), torch.tensor([[0.0], [3.0]])
    y = 2 * x + 1 + x.square() * torch.randn(1500, 1)
    design, new_design = F.pad(x, (0, 1), value=1.0), F.pad(new, (0, 1), value=1.0)
    bread = torch.linalg.inv(design.T @ design)
    scores = design * (y - design @ bread @ design.T @ y)
    sandwich = (new_design @ bread @ scores.T @ scores @ bread @ new_design.T).diag()
    out = BootstrapWrapper(nn.Linear(1, 1), n_members=1000, weights=weights, prior_precision=0).fit(x, y)(new)
    assert_close(out.epistemic[:, 0], sandwich, rtol=0.15, atol=0)


def test_logistic_regression_has_the_information_of_theorem_1():
    x = torch.randn(2000, 2)
    y = torch.multinomial((x @ torch.randn(2, 3)).softmax(-1), 1)
    out = BootstrapWrapper(nn.Linear(2, 3), n_members=200, prior_precision=0).fit(x, y)(x)
    assert out.epistemic.mean().item() == pytest.approx(6 / 2 / 2000, rel=0.15)  # free parameters / 2n


def test_integer_weights_give_the_head_of_repeated_rows():
    x, y = torch.randn(40, 3).double(), torch.randn(40, 2).double()
    wrapped = BootstrapWrapper(nn.Linear(3, 2).double(), weights="multinomial", prior_precision=0).fit(x, y)
    design = F.pad(x, (0, 1), value=1.0)
    for draw, weights in zip(wrapped.sample(x), wrapped.example_weights_, strict=True):
        rows = torch.repeat_interleave(weights.long())
        assert_close(draw, design @ torch.linalg.lstsq(design[rows], y[rows]).solution, atol=1e-5, rtol=0)


def test_badly_scaled_features_converge_to_the_same_heads():
    x = torch.randn(200, 3, dtype=torch.float64)
    y = (x[:, 0] + torch.randn(200) > 0).float()
    skewed = x * torch.tensor([1e2, 1, 1e-2]) + torch.tensor([0, 50, 0])
    model = nn.Linear(3, 1).double()
    model.weight.data *= 1e-2
    assert_same(*(BootstrapWrapper(model, prior_precision=0).fit(rows, y)(rows) for rows in (x, skewed)))


def test_a_weight_covers_all_positions_of_its_example():
    model, x, y = problem("regression")
    options = {"prior_precision": 0, "noise_std": 1, "n_members": 4}
    tokens = nn.Sequential(nn.Flatten(0, 1), model, nn.Unflatten(0, (-1, 3)))
    repeated = BootstrapWrapper(tokens, class_dim=-1, **options).fit(*(t[:, None].repeat(1, 3, 1) for t in (x, y)))
    single = BootstrapWrapper(model, **options).fit(x, y)
    assert_close(repeated.sample(x[:, None].repeat(1, 3, 1))[:, :, 0], single.sample(x), atol=1e-3, rtol=0)


def test_a_weight_stays_with_its_example_under_a_sampler_that_repeats_and_reorders():
    model, x, y = problem("regression")
    options = {"prior_precision": 0, "noise_std": 1, "n_members": 4}
    loader = DataLoader(TensorDataset(x, y), 16, sampler=(torch.randperm(2 * len(x)) % len(x)).tolist())
    assert_same(BootstrapWrapper(model, **options).fit(loader)(x), BootstrapWrapper(model, **options).fit(x, y)(x))


def test_random_augmentation_follows_the_seed():
    model, x, y = problem()

    class Jittered(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, index):
            return x[index] + 1e-3 * torch.randn(4), y[index]

    first, second = (BootstrapWrapper(model).fit(DataLoader(Jittered(), 16, shuffle=True)).sample(x) for _ in range(2))
    assert torch.equal(first, second)
    assert_close(first, BootstrapWrapper(model).fit(x, y).sample(x), atol=0.02, rtol=0)


def test_separable_classes_need_a_prior():
    x = torch.randn(40, 2)
    with pytest.raises(CapsaError, match="separate"):
        BootstrapWrapper(nn.Linear(2, 2), prior_precision=0).fit(x, x.argmax(1))
    assert BootstrapWrapper(nn.Linear(2, 2)).fit(x, x.argmax(1))(x).epistemic.mean() > 1e-3


def test_heads_that_have_not_converged_are_refused(monkeypatch):
    monkeypatch.setattr("capsa_like._sampling.head_bootstrap.MAX_STEPS", 2)
    model, x, y = problem()
    with pytest.raises(CapsaError, match="converge"):
        BootstrapWrapper(model).fit(x, y)


@pytest.mark.parametrize("n_rows", [60, 600])
def test_a_rough_search_over_many_classes_ends_near_the_precise_one(monkeypatch, n_rows):
    centres, y = torch.randn(40, 16), torch.arange(n_rows) % 39  # the last class has no rows
    model, x = nn.Linear(16, 40), centres[y] + torch.randn(n_rows, 16)
    model.load_state_dict({"weight": centres, "bias": -centres.square().sum(1) / 2})
    precise = BootstrapWrapper(model, n_members=12).fit(x, y)(x)
    monkeypatch.setattr("capsa_like._runtime.budgets.PRECISE_HEAD", 0)
    rough = BootstrapWrapper(model, n_members=12).fit(x, y)(x)
    assert 0 < (rough.epistemic - precise.epistemic).abs().sum() < 0.03 * precise.epistemic.sum()


def test_too_much_memory_is_refused():
    with pytest.raises(CapsaError, match=r"GiB.*n_members=\d+"):
        BootstrapWrapper(nn.Linear(512, 1000), n_members=10**5).fit(torch.randn(4, 512), torch.arange(4))
    with pytest.raises(CapsaError, match="GiB.*Use LaplaceWrapper"):
        BootstrapWrapper(nn.Linear(8, 5000), max_memory_gib=0.5).fit(torch.randn(4, 8), torch.arange(4))
    with pytest.raises(CapsaError, match='features of 3,000 examples.*method="influence"'):
        BootstrapWrapper(nn.Linear(100, 2), max_memory_gib=0.501).fit(torch.randn(3000, 100), torch.arange(3000) % 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "bag"}, "'head'"), ({"weights": "poisson"}, "'dirichlet', 'multinomial'"), ({"n_members": 1}, "2")],
)
def test_bad_options(options, message):
    with pytest.raises(CapsaError, match=message):
        BootstrapWrapper(nn.Linear(2, 2), **options)


def test_a_sample_that_lacks_most_classes_forgets_none():
    model, x = nn.Linear(4, 9), torch.randn(20, 4)
    out = BootstrapWrapper(model).fit(x, torch.arange(20) % 4)(x)
    assert (out.prediction - model(x).softmax(1)).abs().mean() < 0.02
