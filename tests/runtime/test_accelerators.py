"""TF32, a device without float64, a model on two devices, and offloaded and sharded weights, played by the CPU."""

import copy
import functools
import sys

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerators import TF32, make_waiting_costly, move, second_device
from problems import TRAINING, WRAPPERS, Then, assert_same, new_rows, problem, quietly
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from zoo import ZOO

import capsa_like
from capsa_like import BootstrapWrapper, CapsaError, DropoutWrapper, EnsembleWrapper, LaplaceWrapper
from capsa_like.check import main

pytestmark = pytest.mark.slow
KINDS = WRAPPERS | {"wrap": capsa_like.wrap}
ON_THE_HEAD = ["laplace", "bootstrap", "influence", "dropout", "wrap"]


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with torch.device("cpu"):
        yield


def convolutions(*end):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, *end), torch.randn(12, 3, 6, 6)


@pytest.mark.parametrize("kind", ["laplace", "bootstrap", "dropout"])
def test_under_tf32_a_segmenter_is_accepted_and_its_rows_ignore_their_batch(kind):
    model, x = convolutions(nn.Conv2d(8, 3, 1), nn.Upsample(scale_factor=2, mode="bilinear"))
    options = {"class_dim": 1} | ({"n_samples": 8} if kind == "dropout" else {"prior_precision": 10})
    y = torch.randint(3, (12, 12, 12))
    expected = KINDS[kind](model, **options).fit(x, y)(x).epistemic
    with TF32():
        wrapped = KINDS[kind](model, **options).fit(x, y)
        assert_close([wrapped(x).epistemic, wrapped(x.flip(0)).epistemic.flip(0)], [expected] * 2, rtol=0.05, atol=1e-6)


def test_a_fit_in_float32_serves_calls_whose_products_are_in_tf32():
    matrix, x = torch.randn(6, 3), torch.randn(256, 4)
    model = Then(nn.Linear(4, 6), lambda z: nn.functional.normalize(z) @ matrix)
    wrapped = LaplaceWrapper(model, prior_precision=1).fit(x, torch.randint(3, (256,)))
    expected = wrapped(x).epistemic
    with TF32(products=True), pytest.MonkeyPatch.context() as patch:
        make_waiting_costly(patch)
        assert_close(wrapped(x).epistemic, expected, rtol=0.05, atol=1e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_dropout_in_half_precision_runs_the_trunk_once(precision):
    model, x = convolutions(nn.Flatten(), nn.Linear(288, 3))
    model, x = (model.bfloat16(), x.bfloat16()) if precision == "bfloat16" else (model, x)
    passes, wrapped = [], DropoutWrapper(model, n_samples=20)
    model[0].register_forward_hook(lambda *_: passes.append(1))
    with torch.autocast("cpu", enabled=precision == "autocast"):
        wrapped(x[:3])
        passes.clear()
        assert wrapped(x[:3]).epistemic.min() > 0 and len(passes) == 1


def test_a_lack_of_memory_in_a_dry_run_is_not_kept_as_a_fact():
    model, x, _ = problem()
    expected, calls = DropoutWrapper(model)(x), []

    def sometimes(*_):
        calls.append(1)
        if len(calls) == failing:
            raise RuntimeError("MPS backend out of memory")

    model.register_forward_pre_hook(sometimes)
    for failing in range(1, 12):  # noqa: B007
        calls.clear()
        wrapped = DropoutWrapper(model)
        with pytest.raises(RuntimeError, match="out of memory"):
            wrapped(x)
        assert_same(wrapped(x), expected, tolerance=0)


@pytest.mark.parametrize("layout", ["no float64", "spread"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("probit", "retrained", "nested")])
def test_a_model_on_another_device_gives_what_it_gives_on_the_cpu(kind, layout):
    task = "classification" if layout == "spread" else "regression"
    (model, x, y), held_out = problem(task), new_rows(task)
    expected = KINDS[kind](model).fit(x, y, validation=held_out)(x)
    with second_device(has_float64=layout == "spread") as device:
        move(model.head if layout == "spread" else model, device)
        model.head.register_forward_pre_hook(lambda _, args: (args[0].to(device),))
        wrapped = KINDS[kind](model).fit(x, y, validation=held_out)
        outs = wrapped(x if layout == "spread" else x.to(device)), wrapped.predict(x)
    for out in outs:
        assert out.total.device == x.device
        assert_same(out, expected, tolerance=0.03 if kind in TRAINING else 1e-4)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("network", name) for name in ("residual", "tied_head", "bare_parameters")]
    + [("bootstrap", name) for name in ("segmentation", "temperature")],
)
def test_other_kinds_of_model_give_the_same_without_float64(kind, name):
    case = ZOO[name]()
    batches = list(case.batches())
    expected = quietly(KINDS[kind](case.model, **case.options).fit, batches).predict(batches[:1])
    with second_device(has_float64=False) as device:
        wrapped = quietly(KINDS[kind](move(case.model, device), **case.options).fit, batches)
        assert_same(wrapped.predict(batches[:1]), expected, tolerance=1e-3)


@pytest.fixture
def one_rank():
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.device_mesh.init_device_mesh("cpu", (1,))


@functools.cache
def plain_model_and_results():
    _, x, y = problem()
    layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.2), nn.Linear(8, 3)
    model = nn.Sequential(*layers).eval()
    return model, {kind: KINDS[kind](model).fit(x, y, validation=new_rows())(x) for kind in ON_THE_HEAD}


@pytest.mark.parametrize("way", ["cpu", "disk", "fsdp", "tensor parallel"])
def test_offloaded_and_sharded_models_work_on_the_last_layer_and_are_refused_elsewhere(way, tmp_path, request):
    (_, x, y), (plain, results) = problem(), plain_model_and_results()
    model = copy.deepcopy(plain)
    if way == "fsdp":
        fully_shard(model[2], mesh=(mesh := request.getfixturevalue("one_rank")))
        fully_shard(model, mesh=mesh)
    elif way == "tensor parallel":
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel(), "5": ColwiseParallel(output_layouts=Replicate())}
        parallelize_module(model, request.getfixturevalue("one_rank"), plan)
    else:
        accelerate.cpu_offload(model, "cpu") if way == "cpu" else accelerate.disk_offload(model, tmp_path, "cpu")
    before = [(id(weight), weight.is_meta) for weight in model.parameters()]
    for kind, expected in results.items():
        (wrapped := KINDS[kind](model).fit(x, y, validation=new_rows())).save(tmp_path / "file")
        for wrapper in (wrapped, wrapped, capsa_like.load(tmp_path / "file", model)):
            assert_same(wrapper(x), expected)
    assert [(id(weight), weight.is_meta) for weight in model.parameters()] == before
    assert_close(model(x), plain(x))
    for refused in (LaplaceWrapper(model, layers="all"), EnsembleWrapper(model)):
        with pytest.raises(CapsaError, match="offloaded|sharded"):
            refused.fit(x, y)


def test_a_weight_in_float8():
    class Narrow(nn.Linear):
        def forward(self, x):
            return x @ self.weight.to(x.dtype).T

    _, x, y = problem()
    model = nn.Sequential(Narrow(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 3))
    model[0].weight.data = (narrow := model[0].weight.data.to(torch.float8_e4m3fn)).float()
    expected = BootstrapWrapper(model).fit(x, y)(x)
    model[0].weight = nn.Parameter(narrow, requires_grad=False)
    assert_same(BootstrapWrapper(model).fit(x, y)(x), expected)


def test_a_training_function_gets_real_targets_unrounded():
    x, y, seen = torch.randn(256, 2), 1000 + torch.randn(256, 1, dtype=torch.float64), []

    def train_fn(member, loader):
        for rows, targets in loader:
            seen.append(targets)
            member.bias.data = (member.bias - member(rows).mean() + targets.mean()).detach().to(rows.dtype)

    quietly(EnsembleWrapper(nn.Linear(2, 1).bfloat16(), n_members=2, train_fn=train_fn, task="regression").fit, x, y)
    assert torch.cat(seen).unique().equal(y.float().unique())


def test_the_self_check_passes_and_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["check", "--device", "cpu", "--small", "--precision", "bfloat16"])
    assert main() == 0 and capsys.readouterr().out.count(" ok\n") == 16
    monkeypatch.setattr("capsa_like.check.WRAPPERS", {"Laplace": LaplaceWrapper})
    monkeypatch.setattr("capsa_like.check.TOLERANCES", {"bfloat16": 1e-9})
    assert main() == 1


@pytest.mark.parametrize(
    ("kind", "labelled"), [("laplace", False), ("network", True), ("dropout", False), ("wrap", False), ("wrap", True)]
)
def test_a_tagger_with_a_mask_fits_without_float64(kind, labelled):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 3))

        def forward(self, x, attention_mask):
            return self.net(x)

    model, batch = (
        Tagger(),
        {"x": torch.randn(60, 5, 4), "attention_mask": torch.arange(5) <= torch.randint(5, (60, 1))},
    )
    batch |= {"labels": torch.randint(3, (60, 5))} if labelled else {}
    expected = KINDS[kind](model, class_dim=-1).fit(batch).predict(batch)
    with second_device(has_float64=False) as device:
        with pytest.raises(RuntimeError, match="indices should be"):
            torch.zeros(2)[torch.ones(2, dtype=torch.bool).to(device)]
        out = KINDS[kind](move(model, device), class_dim=-1).fit(batch).predict(batch)
    assert_same(out, expected, tolerance=1e-3)
