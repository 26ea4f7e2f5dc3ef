import math

import mpmath
import pytest
import torch
from torch.testing import assert_close

from capsa_like import CapsaError, decompose
from capsa_like._core.predictive import GaussianOutputs, split_uncertainty
from capsa_like._kernel.covariance import DenseCovariance, EigenCovariance
from capsa_like._likelihoods.likelihood import likelihood_named


def entropy(p):
    return -torch.special.xlogy(p, p).sum(-1)


def exact(logits):
    """(total, aleatoric, epistemic) of draws (S, C), at 60 digits."""
    with mpmath.workdps(60):
        rows = [[mpmath.exp(z) for z in row] for row in logits.tolist()]
        rows = [[w / sum(row) for w in row] for row in rows]
        total = -sum(p * mpmath.log(p) for p in (sum(column) / len(rows) for column in zip(*rows, strict=True)) if p)
        aleatoric = -sum(p * mpmath.log(p) for row in rows for p in row if p) / len(rows)
        return float(total), float(aleatoric), float(total - aleatoric)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("task", ["classification", "binary"])
def test_float32_is_within_a_percent_down_to_tiny_information(seed, task):
    torch.manual_seed(seed)
    classes = 2 if task == "binary" else [2, 3, 10, 70][seed % 4]
    centre = torch.randn(classes) * [0.1, 2, 6][seed % 3] + [0, 0, 0, 0, 100][seed % 5]
    noise = torch.randn([2, 7, 30][seed // 3 % 3], classes)
    if task == "binary":
        centre, noise = torch.tensor([0, centre[1] - centre[0]]), noise * torch.tensor([0, 1])
    unit = exact(centre.double() + 1e-3 * noise.double())[2] / 1e-6
    for information in (1e-7, 1e-5, 1e-2):
        logits = centre + min(3, (information / unit) ** 0.5) * noise
        out = decompose(logits[:, 1] if task == "binary" else logits, task=task)
        assert [out.total.item(), out.aleatoric.item(), out.epistemic.item()] == pytest.approx(exact(logits), 0.01, 0)


@pytest.mark.parametrize("margin", [12, 17, 25, 60])
def test_entropy_of_a_confident_prediction_keeps_its_digits(margin):
    logits = torch.randn(8, 4) + torch.tensor([margin, 0, 0, 0])
    with mpmath.workdps(60):
        expected = exact(logits)
    out = decompose(logits)
    assert [out.total.item(), out.aleatoric.item(), out.epistemic.item()] == pytest.approx(expected, 1e-3, 0)


@pytest.mark.parametrize("seed", range(30))
def test_properties_of_any_number_of_levels(seed):
    torch.manual_seed(seed)
    levels = torch.randint(1, 5, (1 + seed % 3,)).tolist()
    sources, axes = list("abc"[: len(levels)]), tuple(range(len(levels)))
    draws = torch.randn(*levels, 5, 2 + seed % 4, dtype=torch.float64) * 10 ** torch.empty(()).uniform_(-2, 1.5)
    out, p = decompose(draws, sources=sources), draws.softmax(-1)

    entropies = [entropy(p.mean(axes[depth:]) if axes[depth:] else p).reshape(-1, 5).mean(0) for depth in range(4)]
    assert list(out.components) == sources
    for depth, source in enumerate(sources):
        assert_close(out.components[source], entropies[depth] - entropies[depth + 1])
        assert (out.components[source] >= 0).all()
    assert_close(out.total, entropies[0])
    assert_close(out.aleatoric, entropies[-1])
    assert_close(out.epistemic, sum(out.components.values()))
    assert_close(out.prediction, p.mean(axes))
    assert_close(out.logits.exp(), out.prediction)
    assert_close(out.prediction_std, p.std(axes, correction=0))
    assert (out.epistemic <= math.log(math.prod(levels)) + 1e-12).all()

    shifted = draws.flip(0, -1) + torch.randn(*levels, 5, 1)
    assert_close(decompose(shifted, sources=sources).epistemic, out.epistemic)


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_each_label_is_a_two_class_problem(task):
    draws = torch.randn(3, 4, 5, 2) * 3
    out = decompose(draws, sources=("a", "b"), task=task)
    pairs = decompose(torch.stack([torch.zeros_like(draws), draws], -1), sources=("a", "b"))
    assert_close((out.components, out.aleatoric), (pairs.components, pairs.aleatoric))
    assert_close((out.prediction, out.prediction_std), (pairs.prediction[..., 1], pairs.prediction_std[..., 1]))
    assert_close(out.logits.sigmoid(), out.prediction)


@pytest.mark.parametrize("task", ["regression", "heteroscedastic"])
def test_law_of_total_variance_far_from_zero(task):
    draws, variance = torch.randn(3, 4, 5, 2) + 1e5, torch.rand(4, 5, 1)
    out, precise = decompose(draws, sources=("a", "b"), task=task, variance=variance), draws.double()
    assert_close(out.components["a"], precise.mean(1).var(0, correction=0).float())
    assert_close(out.components["b"], precise.var(1, correction=0).mean(0).float())
    assert_close(out.aleatoric, variance.mean(0).expand(5, 2))
    assert_close(out.total, out.aleatoric + out.prediction_std.square())
    assert_close(out.logits, precise.mean((0, 1)).float())


@pytest.mark.parametrize("task", ["classification", "multilabel"])
@pytest.mark.parametrize("seed", range(10))
def test_extreme_logits_give_finite_values_and_gradients(task, seed):
    torch.manual_seed(seed)
    draws = torch.tensor([-math.inf, -1e4, 1e4, 0, 1])[torch.randint(5, (2, 3, 20, 4))]
    draws[..., 0] = draws[..., 0].clamp(min=-1e4)
    out = decompose(draws.requires_grad_(), sources=("a", "b"), task=task)
    p = draws.double().softmax(-1) if task == "classification" else torch.stack([draws, -draws], -1).double().sigmoid()
    assert_close(out.epistemic, (entropy(p.mean((0, 1))) - entropy(p).mean((0, 1))).float())
    assert (out.epistemic >= 0).all() and (out.aleatoric >= 0).all()
    (out.total.sum() + out.prediction_std.sum() + out.prediction.sum()).backward()
    assert draws.grad.isfinite().all()


def test_a_class_that_no_draw_allows_has_logit_minus_infinity():
    out = decompose(torch.tensor([[0, -math.inf, -1e4], [0, -math.inf, -1e4]]))
    assert out.logits.tolist() == [0, -math.inf, -1e4]
    assert out.total == 0


@pytest.mark.parametrize("task", ["classification", "binary", "regression"])
def test_gradients_match_finite_differences(task):
    def fields(draws):
        out = decompose(draws, sources=("a", "b"), task=task)
        return out.logits, out.total, out.components["a"], out.components["b"], out.prediction_std

    draws = torch.randn(2, 3, 2, 3, dtype=torch.float64)
    draws[0, 0, 0, 1] = draws[0, 0, 0, 0] = 3  # a tie for the top class
    assert torch.autograd.gradcheck(fields, draws.requires_grad_())


@pytest.mark.parametrize("task", ["classification", "binary", "regression"])
def test_equal_draws_have_exactly_no_information(task):
    out = decompose(torch.randn(1, 9, 4).expand(7, -1, -1), task=task)
    assert not out.epistemic.any() and not out.prediction_std.any()


def test_class_dim_counts_the_axes_of_one_draw_and_chunks_join_up():
    draws = torch.randn(30, 2, 3, 90, 90)
    out, p = decompose(draws, class_dim=1), draws.double().softmax(2).movedim(2, -1)
    assert out.prediction.shape == (2, 3, 90, 90)
    assert_close(out.epistemic, (entropy(p.mean(0)) - entropy(p).mean(0)).float())


def test_half_precision_draws_get_float32_statistics():
    assert decompose(torch.randn(4, 2, 3).bfloat16()).epistemic.dtype == torch.float32


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 5, 1), {}, 'task="binary"'),
        ((4, 5, 3), {"class_dim": 2}, "class_dim"),
        ((4, 5, 3), {"sources": ("a", "a")}, "sources"),
        ((0, 5, 3), {}, "empty"),
        ((4, 5, 3), {"task": "ranking"}, "'multilabel'"),
        ((4, 5, 3), {"variance": 1.0}, "regression"),
        ((4, 5, 3), {"task": "heteroscedastic"}, "variance"),
        ((4, 5, 3), {"task": "regression", "variance": -1.0}, "negative"),
        ((4, 5, 1), {"task": "regression", "variance": torch.ones(5)}, "broadcast"),
    ],
)
def test_mistakes(shape, options, message):
    with pytest.raises(CapsaError, match=message):
        decompose(torch.randn(shape), **options)


@pytest.mark.parametrize(("task", "squash"), [("classification", torch.nn.Softmax(-1)), ("binary", torch.sigmoid)])
def test_probabilities_are_not_taken_for_logits(task, squash):
    with pytest.raises(CapsaError, match="probabilities"):
        decompose(squash(3 * torch.randn(5, 8, 3)), task=task)


def gaussian(mean, root, task="classification"):
    return split_uncertainty(GaussianOutputs(mean, DenseCovariance(root)), likelihood_named(task))


@pytest.mark.parametrize("variance", [1e-6, 1e-3])
def test_gaussian_form_is_theorem_1_at_small_variance(variance):
    mean, root = torch.randn(30, 5) * 3, torch.randn(30, 5, 5) * (variance / 5) ** 0.5
    p = mean.double().softmax(-1)
    hessian = torch.diag_embed(p) - p[:, :, None] * p[:, None]
    expected = (hessian * (root @ root.mT)).sum((1, 2)) / 2
    assert_close(gaussian(mean, root).epistemic, expected.float(), rtol=0.01, atol=0)
    p = mean.sigmoid()
    assert_close(
        gaussian(mean, root, "multilabel").epistemic, p * (1 - p) * root.square().sum(-1) / 2, rtol=0.01, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3, 10, 60])
@pytest.mark.parametrize("variance", [0.5, 5, 25])
def test_gaussian_form_is_within_a_factor_of_two_of_sampling(classes, variance):
    means = [torch.randn(classes) * scale for scale in (0, 1, 4)]
    means += [torch.randn(classes) + margin * (torch.arange(classes) == 0) for margin in (5, 10)]
    roots = [torch.eye(classes), torch.randn(classes, classes), torch.randn(classes).exp().diag()]
    mean = torch.stack(means).repeat_interleave(len(roots), 0)
    root = torch.stack([r * (variance / r.square().sum(1).max()).sqrt() for r in roots]).repeat(len(means), 1, 1)
    out, sampled = (
        gaussian(mean, root),
        decompose(mean + torch.einsum("pcz,sz->spc", root, torch.randn(20000, classes))),
    )
    ratio = out.epistemic / sampled.epistemic
    assert ratio.min() > 0.5 and ratio.max() < 2
    assert_close(out.prediction, sampled.prediction, atol=0.2 if classes > 2 else 0.01, rtol=0)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
@pytest.mark.parametrize("std", [0, 1, 10, 1e3])
@pytest.mark.parametrize("scale", [1, 20, 1e4])
def test_gaussian_form_is_always_a_valid_decomposition(task, std, scale):
    mean, root = torch.randn(50, 6) * scale, torch.randn(50, 6, 6) * torch.rand(50, 6, 1) * std
    mean[:5, 0] = -math.inf
    out = gaussian(mean.requires_grad_(), root, task)
    p = out.prediction if task == "classification" else torch.stack([out.logits, -out.logits], -1).sigmoid()
    assert (out.epistemic >= 0).all() and (out.epistemic <= out.total).all()
    assert_close(p.sum(-1), torch.ones_like(out.total), atol=1e-5, rtol=0)
    assert_close(out.total, entropy(p), atol=1e-4, rtol=0)
    out.epistemic.sum().backward()
    assert mean.grad.isfinite().all()


def test_gaussian_form_ignores_the_variance_that_all_logits_share():
    mean, root = torch.randn(20, 4), torch.randn(20, 4, 4)
    shared = torch.cat([root, torch.full((20, 4, 1), 1e4)], -1)
    assert_close(gaussian(mean, shared).epistemic, gaussian(mean, root).epistemic)


def test_gaussian_form_has_the_right_gradient():
    mean, root = torch.randn(2, 4, dtype=torch.float64), torch.randn(2, 4, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda m, r: gaussian(m, r).epistemic, (mean.requires_grad_(), root.requires_grad_())
    )


@pytest.mark.parametrize("classes", [3, 70])
def test_transforms_and_gradients_see_the_values_of_a_plain_call(classes):
    def epistemic(draws):
        return decompose(draws).epistemic

    def by_entropies(draws):
        return entropy(draws.softmax(-1).mean(0)) - entropy(draws.softmax(-1)).mean(0)

    draws, direction = torch.randn(2, 5, 4, classes, dtype=torch.float64)
    expected = torch.func.jvp(by_entropies, (draws,), (direction,))
    assert_close(epistemic(draws), expected[0])
    assert_close(torch.func.vmap(epistemic, 1)(draws), expected[0])
    assert_close(torch.func.jvp(epistemic, (draws,), (direction,)), expected)
    assert_close((torch.func.grad(lambda z: epistemic(z).sum())(draws) * direction).sum(), expected[1].sum())


@pytest.mark.parametrize("std", [0, 0.01, 0.5, 1.5, 20])
def test_a_vocabularys_closed_forms_match_the_grid(std, monkeypatch):
    mean = torch.randn(6, 3000) * torch.tensor([0, 0.5, 2, 3, 5, 3])[:, None] - 100
    mean[-1, 7], mean[3, :9] = -70, -math.inf
    spread = EigenCovariance(None, std * torch.rand(6, 3000), torch.ones(()))

    def fields():
        logits = mean.clone().requires_grad_()
        out = split_uncertainty(GaussianOutputs(logits, spread), likelihood_named("classification"))
        assert torch.autograd.grad(out.total.sum() + out.prediction_std.sum(), logits)[0].isfinite().all()
        return out.prediction, out.aleatoric, out.epistemic, out.prediction_std

    quick = fields()
    monkeypatch.setattr("capsa_like._runtime.budgets.INTEGRATED_CLASSES", math.inf)
    exact = fields()
    assert_close(quick[:3], exact[:3], rtol=0.01, atol=1e-8)
    assert_close(quick[3], exact[3], rtol=0.06, atol=1e-8)
    assert_close(quick[0].sum(1), torch.ones(6), rtol=0, atol=1e-3)
