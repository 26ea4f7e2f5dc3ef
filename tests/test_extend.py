"""A user's own method, on public names."""

import copy
import inspect
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from problems import TASKS, WRAPPERS, assert_same, listed, problem, snapshot
from torch import nn
from torch.testing import assert_close

import capsa_like as cl
from capsa_like.extend import Needs, SamplingWrapper

ROOT = Path(__file__).parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "own_method.py"), run_name="own_method")
METHODS = [EXAMPLE["TestTimeAugmentation"], EXAMPLE["SWAG"]]


class Shifts(SamplingWrapper):
    def __init__(self, model, by=(-0.1, 0.0, 0.2), then=None, **options):
        super().__init__(model, **options)
        self.by = by

    def draws(self, model, generator, x):
        return [model((self.then or torch.clone)(x + shift)) for shift in self.by]


def wrapper(draws, **more):
    return type("Own", (SamplingWrapper,), {"draws": lambda self, *args: draws(self, *args), **more})


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("max_draws", [2**25, 1])
def test_its_result_is_the_kernels_on_its_draws(task, max_draws, monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.HELD_DRAWS", max_draws)
    model, x, y = problem(task)
    wrapped = Shifts(model).fit(x, y)
    out, outputs = wrapped(x), [model(x + shift) for shift in wrapped.by]
    draws = torch.stack([output[0] if isinstance(output, tuple) else output for output in outputs]).detach()
    noise = out.aleatoric if task == "regression" else None
    if task == "heteroscedastic":
        noise = torch.stack([variance for _, variance in outputs])
    assert_same(out, cl.decompose(draws, sources=["shifts"], task=task, variance=noise))
    assert_close(wrapped.sample(x), draws)


def test_probabilities_and_output_fn_reach_its_draws():
    model, x, _ = problem()
    squashed = Shifts(nn.Sequential(model, nn.Softmax(1)), from_logits=False)
    assert_same(squashed(x), Shifts(model)(x))
    assert_close(Shifts(model, output_fn=lambda z: z[:, :2]).sample(x), Shifts(model).sample(x)[..., :2])


def test_it_may_write_to_the_model_that_it_gets():
    def draws(self, model, generator, x):
        for _ in range(3):
            for parameter in model.train().eval().parameters():
                parameter.mul_(1.1)
            yield model(x.mul_(1))

    model, x, _ = problem()
    before = snapshot(model)
    assert wrapper(draws)(model)(x).epistemic.min() > 0 and snapshot(model) == before
    wrapped = wrapper(draws)(model.double())
    assert torch.autograd.gradcheck(lambda rows: wrapped(rows).epistemic, x[:2].double().requires_grad_())


class Remembering(SamplingWrapper):
    def __init__(self, model, *, random=False, **options):
        super().__init__(model, **options)
        self.bias = torch.randn(3) if random else model.head.bias.detach().clone()

    def draws(self, model, generator, x):
        return model(x), model(x) + self.bias


def test_attributes_are_never_lost_or_shared(tmp_path):
    model, x, y = problem()
    other = copy.deepcopy(model)
    other.head.bias.data += 1
    members = [Remembering(model), Remembering(other)]
    assert_close(cl.EnsembleWrapper(members).sample(x), torch.stack([member.sample(x) for member in members]))
    members[0].save(tmp_path / "file")
    members[1].bias = torch.ones(3)
    for wrapped in (Remembering(model, random=True), members[1]):
        assert_same(pickle.loads(pickle.dumps(wrapped))(x), wrapped(x), tolerance=0)
        with pytest.raises(cl.CapsaError, match="its bias is not what its constructor makes"):
            wrapped.save(tmp_path / "file")

    def learn(self, model, generator, data):
        self.scale = 2.0
        return {}

    with pytest.raises(cl.CapsaError, match="set self.scale"):
        wrapper(jittered(shared), learn=learn)(model).fit(x, y)


@pytest.mark.parametrize("method", METHODS)
def test_the_examples_are_short_and_public(method):
    """The example itself runs `check_wrapper` on both."""
    source = (ROOT / "examples" / "own_method.py").read_text("utf-8")
    assert source.split(f"class {method.__name__}")[1].split("\n\n\n")[0].count("\n") < 39 and not re.search(
        r"\._[a-z]", source
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_they_nest_compare_and_acquire(method):
    model, x, y = problem()
    bootstrap = cl.BootstrapWrapper(model, method="retrain", n_members=2, epochs=2, init="trained")
    nests = {
        "around seeds": method(WRAPPERS["trained"](model)),
        "inside seeds": WRAPPERS["trained"](method(model)),
        "list": method(listed(model)),
        "resampled": method(bootstrap),
    }
    outs = {name: wrapped.fit(x, y)(x) for name, wrapped in nests.items()}
    assert_same(outs["around seeds"], outs["inside seeds"], tolerance=0)
    for name, out in outs.items():
        assert list(out.components)[1:] == [method.source]
        assert_same(cl.decompose(nests[name].sample(x), sources=list(out.components)), out)
    assert cl.compare(nests, (x, y))["list"]["accuracy"] > 0.5
    assert cl.acquire(nests["list"], x, 4, "bald").equal(outs["list"].epistemic.topk(4).indices.cpu())
    with pytest.raises(cl.CapsaError, match="one post-hoc method"):
        method(cl.LaplaceWrapper(model))


@pytest.mark.slow
def test_they_load_in_a_new_process_once_their_classes_are_defined(tmp_path):
    _, x, y = problem()
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    wrappers = [method(model, n_samples=5, seed=3).fit(x, y) for method in METHODS]
    for number, wrapped in enumerate(wrappers):
        wrapped.save(tmp_path / f"{number}.safetensors")
    torch.save((model, x, [wrapped(x) for wrapped in wrappers]), tmp_path / "expected.pt")
    code = f"""
import sys, torch, capsa_like
sys.path.append({str(ROOT / "examples")!r})
model, x, expected = torch.load("expected.pt", weights_only=False)
try:
    sys.exit(capsa_like.load("1.safetensors", model))
except capsa_like.CapsaError as error:
    assert "'SWAG'" in str(error) and "own_method" in str(error) and "own_method" not in sys.modules
import own_method
for number, out in enumerate(expected):
    torch.testing.assert_close(capsa_like.load(f"{{number}}.safetensors", model)(x).epistemic, out.epistemic)
"""
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r})" + code], cwd=tmp_path, check=True
    )


def test_its_options_are_fixed_compared_and_saved(tmp_path):
    model, x, y = problem()
    wrapped = Shifts(model, torch.tensor([0.5, 1.0]), then=torch.tanh, seed=2).fit(x, y)
    wrapped.save(path := tmp_path / "file")
    for other in (cl.load(path, model, then=torch.tanh), copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert type(other) is Shifts and other.seed == 2
        assert_same(other(x), wrapped(x), tolerance=0)
    assert "then" in inspect.signature(Shifts).parameters
    with pytest.raises(cl.CapsaError, match="function as then"):
        cl.load(path, model)
    with pytest.raises(cl.CapsaError, match="Options are fixed"):
        wrapped.by = (1, 2)
    with pytest.raises(cl.CapsaError, match="by="):
        Shifts(model, then=torch.tanh, seed=2).load_state_dict(wrapped.state_dict())
    for by in (range(3), {1: 2}):
        with pytest.raises(cl.CapsaError, match="cannot be saved"):
            Shifts(model, by).save(path)


def test_a_constructor_may_fix_a_shared_option_and_a_name_may_be_taken(tmp_path):
    class DropoutWrapper(Shifts):
        def __init__(self, model):
            super().__init__(model, task="multilabel")

    model, x, _ = problem()
    for kind in (DropoutWrapper, cl.DropoutWrapper):
        kind(model).save(tmp_path / "file")
        assert type(loaded := cl.load(tmp_path / "file", model)) is kind
        assert_same(loaded(x), kind(model)(x), tolerance=0)


def test_fit_asks_for_what_it_needs_and_no_more():
    def learn(self, model, generator, data):
        return {"std": torch.cat([batch.args[0] for batch in data]).std(0)}

    def draws(self, model, generator, x):
        return model(x + self.state["std"]), model(x - self.state["std"])

    model, x, y = problem()
    unlabelled = wrapper(draws, learn=learn, needs=Needs(targets=False))(model)
    with pytest.raises(cl.NotFittedError):
        unlabelled(x)
    assert_close(unlabelled.fit(x).sample(x)[0], model(x + x.std(0)).detach())
    for data, message in ((x, "no targets"), (iter([(x, y)]), "read only once")):
        with pytest.raises(cl.CapsaError, match=message):
            wrapper(draws, learn=learn)(model).fit(data)


def test_a_batchs_loss_is_the_wrappers():
    model, x, y = problem()
    weight = torch.tensor([1.0, 2.0, 7.0])

    def learn(self, model, generator, data):
        return {"loss": next(iter(data)).loss(model)}

    def draws(self, model, generator, x):
        return model(x) * 0 + self.state["loss"], model(x)

    wrapped = wrapper(draws, learn=learn)(model, loss=nn.CrossEntropyLoss(weight)).fit(x, y)
    assert_close(wrapped.sample(x)[0, 0, 0], nn.CrossEntropyLoss(weight, reduction="none")(model(x), y).mean().detach())


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (lambda self, model, generator, x: [model(x)], "two or more"),
        (lambda self, model, generator, x: [model(x), model(x[:3])], "one shape"),
        (lambda self, model, generator, x: model(x), "not yield it"),
        (lambda self, model, generator, x: [model(x).softmax(1)] * 2, "no softmax"),
        (lambda self, model, generator, x: [model(x).argmax(1)] * 2, "logits"),
    ],
)
def test_draws_that_cannot_be_used_are_refused(draws, message):
    model, x, _ = problem()
    with pytest.raises(cl.CapsaError, match=message):
        wrapper(draws)(model)(x)


def jittered(noise):
    return lambda self, model, generator, x: [model(x + 0.1 * noise(x, generator)) for _ in range(4)]


def shared(x, generator):
    return torch.randn(x.shape[1:], generator=generator)


def scribbles(self, model, generator, x):
    next(self.model.parameters()).data.add_(0.01)
    return jittered(shared)(self, model, generator, x)


@pytest.mark.parametrize(
    ("draws", "promise"),
    [
        (
            jittered(lambda x, _: torch.randn(x.shape[1:])),
            "(?s)a call repeats exactly.*the global random generators are left",
        ),
        (jittered(lambda x, source: torch.randn(x.shape, generator=source)), "does not depend on its batch"),
        (jittered(lambda x, source: x.std(0).nan_to_num() * shared(x, source)), "does not depend on its batch"),
        (jittered(lambda x, source: 0 * x), "epistemic is 0"),
        (lambda s, model, g, x: jittered(shared)(s, model, g, x.nan_to_num()), "a NaN stays in its row"),
        (lambda s, model, g, x: jittered(shared)(s, model, g, x.detach()), "gradients reach an input"),
        (lambda s, model, g, x: jittered(shared)(s, s.model, g, x), "train mode makes no difference"),
        (scribbles, "the model is never changed"),
    ],
)
def test_a_broken_promise_is_named(draws, promise):
    with pytest.raises(AssertionError, match=promise):
        cl.testing.check_wrapper(wrapper(draws), problem())


@pytest.mark.slow
def test_only_broken_promises_are_named_and_the_check_leaves_no_trace():
    before = torch.get_rng_state()
    with pytest.raises(AssertionError) as caught:
        cl.testing.check_wrapper(wrapper(lambda s, model, g, x: jittered(shared)(s, model, g, x.detach())))
    assert str(caught.value).count("\n- ") == 1 and before.equal(torch.get_rng_state())
