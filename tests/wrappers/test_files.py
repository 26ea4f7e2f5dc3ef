"""`save` and `load`."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from problems import FIELDS, TASKS, WRAPPERS, Net, Then, assert_same, innermost, listed, new_rows, problem, quietly
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from capsa_like import (
    AbstentionRule,
    BootstrapWrapper,
    CapsaError,
    ConformalRule,
    DropoutWrapper,
    EnsembleWrapper,
    LaplaceWrapper,
    NotFittedError,
    NoveltyRule,
    load,
)


def members(model):
    return list(listed(model).model)


def trained(model, x, y):
    return EnsembleWrapper(model, n_members=2, epochs=1, init="trained").fit(x, y)


FITTED = {kind: lambda model, x, y, wrap=wrap: wrap(model).fit(x, y) for kind, wrap in WRAPPERS.items()} | {
    "ekfac": lambda model, x, y: LaplaceWrapper(model, curvature="ekfac", layers=["body"]).fit(x, y),
    "around a list": lambda model, x, y: BootstrapWrapper(listed(model), n_members=3).fit(x, y),
    "a list of fitted": lambda m, x, y: EnsembleWrapper([LaplaceWrapper(one).fit(x, y) for one in members(m)]),
    "around a fitted": lambda model, x, y: LaplaceWrapper(trained(model, x, y)).fit(x, y),
    "only the inner is fitted": lambda model, x, y: DropoutWrapper(trained(model, x, y), n_samples=5),
    "never fitted": lambda model, x, y: DropoutWrapper(model, n_samples=5, seed=4),
}
UNFITTED = ("only the inner is fitted", "never fitted")
ELSEWHERE = """
import sys, pickle, torch, capsa_like
cases = torch.load("cases.pt", weights_only=False)
pickle.load = pickle.loads = pickle.Unpickler = torch.load = None
outs = {name: capsa_like.load(name, model)(x) for name, (model, x) in cases.items()}
torch.save(outs, "outs.pt")
"""


def run(code, folder):
    paths = os.pathsep.join(map(str, (Path(__file__).parents[1], Path(__file__).parents[2])))
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, env=os.environ | {"PYTHONPATH": paths})


@pytest.mark.slow
def test_every_kind_gives_the_same_in_a_new_process(tmp_path):
    cases, expected = {}, {}
    for turn, task in enumerate(TASKS):  # beyond the two main tasks, the kinds take turns
        kinds = sorted(FITTED if task == "classification" else FITTED.keys() - UNFITTED)
        for kind in kinds if task in ("classification", "regression") else kinds[turn % 3 :: 3]:
            model, x, y = problem(task)
            wrapped, name = FITTED[kind](model, x, y), f"{task}, {kind}"
            wrapped.save(tmp_path / name)
            cases[name], expected[name] = (innermost(wrapped), x), wrapped(x)
    torch.save(cases, tmp_path / "cases.pt")
    run(ELSEWHERE, tmp_path)
    for name, out in torch.load(tmp_path / "outs.pt", weights_only=False).items():
        for field in (*FIELDS, "components", "corrected_components"):
            assert_close(getattr(out, field), getattr(expected[name], field), rtol=0, atol=1e-6)
        del expected[name]
    assert not expected


KILLED = """
import os, random, signal, time, torch, capsa_like
torch.set_num_threads(1)
random.seed(0)
versions = [capsa_like.Datamodel(torch.full((2000, 200), value), torch.zeros(200)) for value in (1.0, 2.0)]
versions[0].save("file")
start = time.perf_counter()
versions[0].save("file")
taken = time.perf_counter() - start
for _ in range(50):
    if not (child := os.fork()):
        while True:
            for version in versions[::-1]:
                version.save("file")
    time.sleep(random.uniform(0, 4 * taken))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert capsa_like.load("file").coefficients.unique().tolist() in ([1], [2])
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_fifty_killed_saves_each_leave_a_whole_file(tmp_path):
    run(KILLED, tmp_path)
    assert load(tmp_path / "file").coefficients.shape == (2000, 200)


@pytest.fixture
def saved(tmp_path):
    model, x, y = problem()
    LaplaceWrapper(model).fit(x, y).save(tmp_path / "wrapper")
    return tmp_path / "wrapper", model, x, y


def test_a_failed_save_keeps_the_old_file_and_leaves_no_other(saved, monkeypatch):
    path, model, x, y = saved
    before = path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space.*wrapper"):
        BootstrapWrapper(model).fit(x, y).save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(saved):
    path, model, x, _ = saved
    path.chmod(0o640)
    path.with_name("link").symlink_to(path)
    DropoutWrapper(model).save(str(path.with_name("link")))
    assert isinstance(load(path, model), DropoutWrapper) and path.stat().st_mode & 0o777 == 0o640


def test_the_file_holds_none_of_the_weights(tmp_path):
    model, x, y = problem()
    LaplaceWrapper(model).fit(x, y).save(tmp_path / "file")
    stored = torch.cat([tensor.flatten().double() for tensor in load_file(tmp_path / "file").values()])
    assert not any(torch.isin(parameter.double().cpu(), stored).any() for parameter in model.parameters())


def test_borrowed_members_are_stored_once(tmp_path):
    inner = trained(*problem())
    inner.save(tmp_path / "inner")
    DropoutWrapper(inner).fit(*problem()[1:]).save(tmp_path / "outer")
    outer, inner = (
        [name for name in load_file(tmp_path / file) if "probe/" not in name] for file in ("outer", "inner")
    )
    assert len(outer) <= len(inner) + 1


def test_every_truncation_and_any_changed_byte_is_refused(saved):
    path, model, *_ = saved
    whole = path.read_bytes()
    for length in (0, 5, 8, 40, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(CapsaError, match="truncated"):
            load(path, model)
    for place in [*range(0, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(CapsaError, match="damaged|not one that save wrote|newer format"):
            load(path, model)


def test_other_files_are_refused_with_the_cause(saved):
    path, model, *_ = saved
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["capsa_like"])
    save_file(load_file(path), path.with_name("newer"), {"capsa_like": json.dumps(header | {"format": 99})})
    save_file(model.state_dict(), path.with_name("weights"))
    torch.save(model, path.with_name("pickle"))
    for name, cause in {"newer": "format 99.*Upgrade", "weights": "not one that save", "pickle": "not a file"}.items():
        with pytest.raises(CapsaError, match=cause):
            load(path.with_name(name), model)
    with pytest.raises(FileNotFoundError, match="absent"):
        load(path.with_name("absent"), model)


def test_another_model_is_refused_with_the_cause(tmp_path):
    model = nn.Sequential(nn.Linear(50, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Dropout(0.1), nn.Linear(40, 3))
    DropoutWrapper(model).save(tmp_path / "file")
    changes = {
        "other weights in '0.weight'": lambda other: other[0].weight.data[17, 23].add_(1e-6),
        "other weights in '1.running_var'": lambda other: other[1].running_var[3].add_(1),
        r"shape \(4, 40\)": lambda other: other.__setitem__(4, nn.Linear(40, 4)),
        "lacks '4.bias'": lambda other: other.pop(4),
        "also has": lambda other: other.append(nn.PReLU()),
        "a Tanh, not a ReLU": lambda other: other.__setitem__(2, nn.Tanh()),
        "p=0.5, not 0.1": lambda other: setattr(other[3], "p", 0.5),
        "'1' has eps=0.001": lambda other: setattr(other[1], "eps", 1e-3),
        "lower precision": nn.Module.half,
    }
    for cause, change in changes.items():
        change(other := copy.deepcopy(model))
        with pytest.raises(CapsaError, match=cause):
            load(tmp_path / "file", other)
    with pytest.raises(CapsaError, match="needs its model"):
        load(tmp_path / "file")


class OwnAttention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.num_attention_heads, self.name = heads, f"layer {id(self)}"


@pytest.mark.parametrize(
    ("build", "same", "other"),
    [
        (nn.LeakyReLU, (1, 1.0), 0.5),
        (lambda groups: nn.GroupNorm(groups, 4), (2, 2), 4),
        (nn.MaxPool2d, (2, (2, 2)), (2, 1)),
        (lambda heads: nn.MultiheadAttention(4, heads), (2, 2), 4),
        (OwnAttention, (2, 2), 4),
    ],
)
def test_a_setting_that_no_weight_shows_tells_models_apart(build, same, other, tmp_path):
    def model(setting):
        torch.manual_seed(0)
        return nn.Sequential(build(setting), nn.Dropout(0.1))

    DropoutWrapper(model(same[0])).save(tmp_path / "file")
    assert load(tmp_path / "file", model(same[1])).n_samples == 100
    with pytest.raises(CapsaError, match="its layer '0' has"):
        load(tmp_path / "file", model(other))


@pytest.mark.parametrize("change", [nn.DataParallel, nn.Module.double, nn.Module.train])
def test_the_same_model_in_another_guise_is_accepted(saved, change):
    path, model, x, _ = saved
    expected = load(path, model)(x)
    assert_same(load(path, change(model))(x.to(model.head.weight)).to(torch.float32), expected)


def test_a_list_needs_its_members_in_order(tmp_path):
    first, second = members(problem()[0])
    EnsembleWrapper([first, second]).save(tmp_path / "file")
    for given, cause in (([second, first], "model 0 of"), ([first], "list of 2 .* 1 of"), (first, "a Net")):
        with pytest.raises(CapsaError, match=cause):
            load(tmp_path / "file", given)


def test_a_fit_is_needed_and_must_be_current(saved):
    path, model, x, y = saved
    for wrapped in (LaplaceWrapper(model), DropoutWrapper(EnsembleWrapper(model)), ConformalRule()):
        with pytest.raises(NotFittedError):
            wrapped.save(path)
    loaded = load(path, model)
    model.head.bias.data += 1
    for use in (lambda: loaded(x), lambda: loaded.save(path), lambda: loaded.export(x), lambda: loaded.as_model()(x)):
        with pytest.raises(NotFittedError, match="changed"):
            use()


def test_a_step_of_a_fused_optimiser_makes_a_fit_stale(saved):
    path, model, x, y = saved
    loaded = load(path, model)
    nn.functional.cross_entropy(model(x), y).backward()
    torch.optim.Adam(model.parameters(), 1e-5, fused=True).step()
    with pytest.raises(NotFittedError, match="changed"):
        loaded(x)


def test_functions_are_passed_again(tmp_path):
    net, x, y = problem()
    model, path, batches = Then(net, lambda z: {"scores": z}), tmp_path / "file", [{"a": x, "b": y}]
    pick, split = (lambda out: out["scores"]), (lambda batch: ((batch["a"],), {}, batch["b"]))
    wrapped = LaplaceWrapper(model, output_fn=pick, batch_fn=split).fit(batches)
    wrapped.save(path)
    assert_same(load(path, model, output_fn=pick, batch_fn=split).predict(batches), wrapped(x))
    assert_same((partly := load(path, model, output_fn=pick))(x), wrapped(x))
    mistakes = {
        "batch_fn .* Pass it to load": lambda: partly.predict(batches),
        "output_fn": lambda: load(path, model),
        "without train_fn": lambda: load(path, model, output_fn=pick, train_fn=print),
        "no argument 'seed'": lambda: load(path, model, output_fn=pick, seed=1),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(CapsaError, match=cause):
            mistake()


def test_a_server_needs_no_training_function(tmp_path):
    def train(member, loader):
        member.head.bias.data += torch.randn(3)

    model, x, y = problem()
    wrapped = quietly(EnsembleWrapper(model, n_members=2, init="trained", train_fn=train).fit, x, y)
    wrapped.save(tmp_path / "file")
    pickled = pickle.dumps(load(tmp_path / "file", model))
    assert_same(pickle.loads(pickled)(x), wrapped(x), tolerance=0)
    assert b"capsa_like._" not in pickled
    with pytest.raises(CapsaError, match="train_fn"):
        pickle.loads(pickled).fit(x, y)


def test_a_loaded_wrapper_keeps_its_attributes_and_copies(tmp_path):
    model, x, y = problem("regression")
    wrapped = BootstrapWrapper(model, n_members=4, seed=3, noise_std=[1, 2]).fit(x, y)
    wrapped.save(tmp_path / "file")
    loaded, fresh = load(tmp_path / "file", model), BootstrapWrapper(Net(2), n_members=4, seed=3, noise_std=[1, 2])
    fresh.load_state_dict(loaded.state_dict())
    for other in (loaded, fresh, copy.deepcopy(loaded)):
        assert repr(other) == repr(wrapped) and torch.equal(other.example_weights_, wrapped.example_weights_)
        assert_same(other(x), wrapped(x), tolerance=0)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_rules(task, tmp_path):
    model, x, y = problem(task)
    out, tolerance = LaplaceWrapper(model).fit(*new_rows(task))(x), [2.0, 3.0] if task == "regression" else None
    rules = [
        AbstentionRule(0.4, 0.8, tolerance=tolerance, score="total").fit(out, y),
        quietly(AbstentionRule(0.04, tolerance=tolerance and 1e-3).fit, out, y),
        NoveltyRule(0.2, score="total").fit(out),
        ConformalRule(0.8).fit(out, y),
    ]
    for rule in rules:
        rule.save(tmp_path / "file")
        loaded = load(tmp_path / "file")
        assert repr(loaded) == repr(rule) and loaded.threshold_ == rule.threshold_
        assert_close(loaded(out), rule(out), rtol=0, atol=0)
