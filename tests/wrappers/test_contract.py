"""The promises that every wrapper keeps."""

import copy
import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from problems import FIELDS, TASKS, WRAPPERS, Then, assert_same, in_turn, problem, snapshot
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import CapsaError, LaplaceWrapper, NotFittedError, UncertaintyOutput, decompose
from capsa_like.testing import check_wrapper

SOURCES = {
    **dict.fromkeys(["laplace", "probit", "network"], ["posterior"]),
    **dict.fromkeys(["bootstrap", "retrained", "influence", "influence in all"], ["bootstrap"]),
    **dict.fromkeys(["trained", "listed"], ["seeds"]),
    "dropout": ["dropout"],
    "nested": ["resampling", "seeds", "posterior"],
}
KINDS = [kind for kind in WRAPPERS if kind != "influence in all"]
KINDS_AND_TASKS = [
    ("laplace", "classification"),
    ("laplace", "regression"),
    ("probit", "binary"),
    ("probit", "classification"),
    ("network", "multilabel"),
    ("network", "heteroscedastic"),
    ("bootstrap", "binary"),
    ("bootstrap", "regression"),
    ("dropout", "multilabel"),
    ("dropout", "regression"),
    ("trained", "classification"),
    ("trained", "heteroscedastic"),
    ("listed", "binary"),
    ("listed", "heteroscedastic"),
    ("retrained", "multilabel"),
    ("retrained", "regression"),
    ("influence", "classification"),
    ("influence", "heteroscedastic"),
    ("nested", "classification"),
    ("nested", "regression"),
]
each_kind_on_two_tasks = pytest.mark.parametrize(("kind", "task"), KINDS_AND_TASKS)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def wrap(kind):
    return WRAPPERS[kind]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["laplace", "dropout", "trained"])  # the tests below repeat them for every kind
def test_it_passes_the_public_checks(wrap):
    check_wrapper(wrap, problem())


@each_kind_on_two_tasks
def test_fields(kind, wrap, task):
    model, x, y = problem(task)
    wrapped = wrap(model)
    assert isinstance(wrapped, nn.Module) and wrapped.fit(x, y) is wrapped
    out, shape = wrapped(x), (len(x), TASKS[task])
    assert isinstance(out, UncertaintyOutput) and out.task == task
    assert out.prediction.shape == out.logits.shape == out.prediction_std.shape == shape
    assert out.total.shape == out.aleatoric.shape == out.epistemic.shape == shape[: 1 + (task != "classification")]
    assert list(out.components) == SOURCES[kind]
    assert_close(sum(out.components.values()), out.epistemic)
    assert_close(out.aleatoric + out.epistemic, out.total)
    assert (out.aleatoric > 0).all() and (out.epistemic >= 0).all() and out.epistemic.mean() > 0
    link = {"classification": torch.exp, "binary": torch.sigmoid, "multilabel": torch.sigmoid}.get(task, torch.clone)
    assert_close(link(out.logits), out.prediction)
    assert len(wrapped(x[:0])) == 0


@pytest.mark.slow
@each_kind_on_two_tasks
def test_decomposing_the_samples_gives_the_call(kind, wrap, task):
    model, x, y = problem(task)
    laplace = "posterior" in SOURCES[kind]
    wrapped = wrap(model, **({"n_samples": 2000} if laplace else {})).fit(x, y)
    out = wrapped(x := x[:8])
    noise = {"variance": out.aleatoric} if task in ("regression", "heteroscedastic") else {}
    again = decompose(wrapped.sample(x), sources=list(out.components), task=task, **noise)
    assert_close(again.epistemic, out.epistemic, rtol=0.3 if laplace else 1e-3, atol=1e-7)
    assert_close(again.prediction, out.prediction, rtol=0, atol=0.04 if laplace else 1e-5)


@pytest.mark.slow
@each_kind_on_two_tasks
def test_a_call_repeats_and_a_row_ignores_its_batch(wrap, task):
    model, x, y = problem(task)
    wrapped = wrap(model).fit(x, y)
    out = wrapped(x)
    assert_same(wrapped(x), out, tolerance=0)
    for rows in ([5], [9, 3], list(range(12))):
        assert_same(wrapped(x[rows]), out[rows])
    assert_close(wrapped.sample(x[3:5]), wrapped.sample(x)[..., 3:5, :], rtol=1e-4, atol=1e-4)


def test_the_seed_is_the_only_randomness(kind, wrap):
    model, x, y = problem()
    loader = DataLoader(TensorDataset(x, y), 40, shuffle=True)
    results = []
    for global_seed, seed in ((1, 0), (2, 0), (1, 7)):
        torch.manual_seed(global_seed)
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
        wrapped = wrap(model, seed=seed).fit(loader)
        wrapped.predict(loader)
        results.append(wrapped.sample(x))
        assert torch.equal(before[0], torch.get_rng_state())
        assert before[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2]) == (kind == "listed")


def test_the_model_is_never_changed(wrap):
    model, x, y = problem()
    model.train().body[3].eval()
    model.body[0].bias.requires_grad_(False)
    model.head.weight.grad = torch.ones_like(model.head.weight)
    before = snapshot(model)
    wrapped = wrap(model).fit(x, y).eval().train()
    wrapped(x.clone().requires_grad_()).epistemic.sum().backward()
    wrapped.sample(x)
    nn.Sequential(wrapped).eval()
    with pytest.raises(RuntimeError):
        wrapped(x[:, :3])
    with pytest.raises(CapsaError):
        wrapped.fit(x, y + 1)
    assert snapshot(model) == before


class Indirect(nn.Module):
    """Reaches its layers through a closure, a bound method and a plain list, and counts its calls."""

    def __init__(self, net):
        super().__init__()
        self.net = net
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.steps = [lambda x: self.net.body[:2](x), net.body[2], self.rest]

    def rest(self, x):
        return self.net.head(self.net.body[3](x))

    def forward(self, x):
        self.calls += 1
        x = x.mul_(2)
        for step in self.steps:
            x = step(x)
        return x


@pytest.mark.parametrize(
    "kind", ["laplace", "network", "bootstrap", "dropout", "trained", "influence in all", "nested"]
)
def test_indirect_references_and_side_effects_do_not_reach_the_model_or_the_input(kind):
    net, x, y = problem()
    expected = WRAPPERS[kind](net).fit(x, y)(x)
    model, half = Indirect(net).train(), x / 2
    before = snapshot(model)
    assert_same(WRAPPERS[kind](model).fit(half, y)(half), expected)
    assert snapshot(model) == before and torch.equal(half, x / 2)


def test_use_before_a_needed_fit(kind, wrap):
    model, x, _ = problem("regression")
    with pytest.raises(NotFittedError, match="fit"):
        wrap(model, task="regression")(x)
    if kind in ("dropout", "listed"):
        assert wrap(model)(x).task == "classification"
        assert_close(wrap(model, noise_std=[2, 3])(x).aleatoric, torch.tensor([4.0, 9.0]).expand(len(x), 2))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("laplace", "body.0.weight"),
        ("probit", "head.bias"),
        ("network", "body.1.running_mean"),
        ("bootstrap", "body.0.weight"),
        ("dropout", "head.bias"),
        ("trained", "body.1.running_mean"),
        ("listed", "body.0.weight"),
        ("retrained", "head.bias"),
        ("influence", "body.1.running_mean"),
        ("nested", "body.0.weight"),
    ],
)
def test_changed_weights_ask_for_a_new_fit(wrap, name):
    model, x, y = problem()
    wrapped = wrap(model).fit(x, y)
    model.state_dict()[name].data.add_(1e-4)
    with pytest.raises(NotFittedError, match="changed"):
        wrapped(x)
    assert wrapped.fit(x, y)(x).total.isfinite().all()


def test_threads_agree_with_a_single_one(wrap):
    model, x, y = problem()
    wrapped, batches = wrap(model).fit(x, y), x.split(4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: (wrapped(rows), model(rows)), batches))
    for rows, (out, bare) in zip(batches, results, strict=True):
        assert_same(out, wrapped(rows), tolerance=0)
        assert torch.equal(bare, model(rows))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("laplace", torch.inference_mode),
        ("probit", torch.inference_mode),
        ("network", torch.inference_mode),
        ("bootstrap", torch.inference_mode),
        ("dropout", torch.inference_mode),
        ("trained", torch.inference_mode),
        ("listed", torch.inference_mode),
        ("retrained", torch.inference_mode),
        ("influence", torch.inference_mode),
        ("nested", torch.inference_mode),
        ("laplace", torch.no_grad),
        ("network", torch.enable_grad),
        ("dropout", torch.enable_grad),
        ("trained", torch.no_grad),
    ],
)
def test_grad_modes(wrap, mode):
    inner, x, y = problem()
    model = Then(inner, lambda z: (z / 2).log_softmax(-1))
    expected = wrap(model).fit(x, y)(x)
    wrapped = wrap(model)
    with mode():
        out = wrapped.fit(x.clone(), y.clone())(x.clone())
    assert_same(out, expected, tolerance=0)
    assert not any(getattr(out, name).requires_grad for name in FIELDS)
    assert torch.autograd.grad(wrapped(x.requires_grad_()).total.sum(), x)[0].any()


@pytest.mark.parametrize(("kind", "task"), in_turn(KINDS, ["regression", "classification"]))
def test_gradients_reach_the_input(wrap, task):
    inner, x, y = problem(task)
    wrapped = wrap(Then(inner.double(), lambda z: z + 0.1 * z.sin())).fit(x, y)
    assert torch.autograd.gradcheck(lambda rows: wrapped(rows).epistemic, x[:2].double().requires_grad_())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "cast_first"),
    [
        ("laplace", torch.float64, False),
        ("laplace", torch.float16, True),
        ("probit", torch.float16, False),
        ("probit", torch.bfloat16, True),
        ("network", torch.bfloat16, False),
        ("network", torch.float64, True),
        ("bootstrap", torch.float64, False),
        ("bootstrap", torch.float16, True),
        ("dropout", torch.float16, False),
        ("dropout", torch.bfloat16, True),
        ("trained", torch.bfloat16, False),
        ("trained", torch.float64, True),
        ("listed", torch.float64, False),
        ("listed", torch.float16, True),
        ("retrained", torch.float16, False),
        ("retrained", torch.bfloat16, True),
        ("influence", torch.bfloat16, False),
        ("influence", torch.float64, True),
        ("nested", torch.float64, False),
        ("nested", torch.float16, True),
    ],
)
def test_precision(wrap, dtype, cast_first):
    model, x, y = problem()
    expected = wrap(model).fit(x, y)(x)
    wrapped = wrap(model).to(dtype).fit(x, y) if cast_first else wrap(model).fit(x, y).to(dtype)
    out = wrapped(x.to(dtype))
    assert model.head.weight.dtype == dtype
    assert {getattr(out, name).dtype for name in FIELDS} == {torch.promote_types(dtype, torch.float32)}
    assert_close(out.prediction.float(), expected.prediction, atol=0.05, rtol=0)


def test_autocast_reaches_the_model_but_not_the_statistics(wrap, device):
    model, x, y = problem()
    wrapped, seen = wrap(model).fit(x, y), []
    model.body[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    with torch.autocast(device.type, torch.bfloat16):
        out = wrapped(x)
    assert set(seen) == {torch.bfloat16} and out.epistemic.dtype == torch.float32
    assert_close(out.prediction, wrapped(x).prediction, atol=0.03, rtol=0)


@pytest.mark.parametrize(("kind", "task"), [*KINDS_AND_TASKS[::4], *KINDS_AND_TASKS[3::4]])  # each kind once
def test_a_nan_row_stays_in_its_row(wrap, task):
    model, x, y = problem(task)
    wrapped = wrap(Then(model, lambda out: out if isinstance(out, tuple) else 2 * out / 2)).fit(x, y)
    spoiled = x.clone()
    spoiled[0, 1] = torch.nan
    out = wrapped(spoiled)
    assert all(getattr(out, name)[0].isnan().all() for name in FIELDS)
    assert_same(out[1:], wrapped(x[1:]))


@pytest.mark.parametrize("validated", [True, False])
def test_total_fits_the_residuals(wrap, validated):
    model, x, y = problem("regression")
    held_out = (x[:50] + 0.5, y[:50] * torch.tensor([1, 4]))
    wrapped = wrap(model).fit(x, y, validation=held_out if validated else None)
    inputs, targets = held_out if validated else (x, y)
    out = wrapped(inputs)
    assert_close(((targets - out.prediction).square() / out.total).mean(0), torch.ones(2), atol=1e-3, rtol=0)
    assert_close(out.aleatoric[0], wrapped.noise_std_.square().float())


@pytest.mark.parametrize(("kind", "task"), in_turn(KINDS, ["classification", "multilabel"]))
def test_probabilities(kind, wrap, task):
    model, x, y = problem(task)
    squash = nn.Softmax(-1) if task == "classification" else nn.Sigmoid()
    squashed = nn.Sequential(model, squash, nn.Unflatten(1, (1, 3)), nn.Flatten())
    with pytest.raises(CapsaError, match="from_logits=False"):
        wrap(squashed).fit(x, y)
    if kind in ("dropout", "listed"):
        with pytest.raises(CapsaError, match="from_logits=False"):
            wrap(squashed, task=task)(x[:1])
    with pytest.raises(CapsaError, match="from_logits=True"):
        wrap(model, from_logits=False).fit(x, y)
    assert_same(wrap(squashed, from_logits=False).fit(x, y)(x), wrap(model).fit(x, y)(x))


@pytest.mark.parametrize(("kind", "task"), in_turn(KINDS, ["classification", "regression"]))
def test_copies(wrap, task):
    model, x, y = problem(task)
    wrapped = wrap(model).fit(x, y)
    file = io.BytesIO()
    torch.save(wrapped.state_dict(), file)
    loaded = wrap(type(model)(TASKS[task]))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for other in (loaded, copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert other.model is not wrapped.model
        assert_same(other(x), wrapped(x), tolerance=0)
    with pytest.raises(CapsaError, match="seed=0"):
        wrap(model, seed=1).load_state_dict(wrapped.state_dict())


@pytest.mark.parametrize(
    ("kind", "enclose"), in_turn(KINDS, [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
)
def test_enclosed_models(kind, wrap, enclose):
    model, x, y = problem()
    assert_same(wrap(enclose(model.train())).fit(x, y)(x), wrap(model).fit(x, y)(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ranking"}, "'classification', .*'binary'"),
        ({"tsak": "binary"}, "task, class_dim"),
        ({"noise_std": -1}, "noise_std"),
        ({"noise_std": 1, "task": "binary"}, "noise_std"),
        ({"seed": 0.5}, "seed"),
        ({"output_fn": "logits"}, "function"),
    ],
)
def test_bad_options(wrap, options, message):
    with pytest.raises(CapsaError, match=message) as caught:
        wrap(problem()[0], **options)
    assert isinstance(caught.value, ValueError | TypeError)


def test_options_can_be_read_but_not_set(wrap):
    wrapped = wrap(problem()[0], seed=3)
    assert wrapped.seed == 3
    with pytest.raises(CapsaError, match="seed=4"):
        wrapped.seed = 4


def test_a_wrapper_inside_another_module_is_refused(wrap):
    with pytest.raises(CapsaError, match="nested only directly"):
        wrap(nn.Sequential(LaplaceWrapper(problem()[0])))


def test_progress_shows_on_request_and_not_in_a_log(wrap, capsys):
    model, x, y = problem()
    wrap(model).fit(x, y)
    assert capsys.readouterr() == ("", "")
    wrap(model).fit(x, y, progress=True)
    assert "training data" in capsys.readouterr().err
