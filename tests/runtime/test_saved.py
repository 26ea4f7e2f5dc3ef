"""Files saved by earlier releases keep opening. `python tests/runtime/test_saved.py` adds those of a new format."""

import functools
import itertools
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from problems import FIELDS, WRAPPERS, innermost, problem, quietly
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from capsa_like import (
    AbstentionRule,
    BootstrapWrapper,
    CapsaError,
    ConformalRule,
    Datamodel,
    LaplaceWrapper,
    NoveltyRule,
    decompose,
    load,
)
from capsa_like._core import serialization
from capsa_like._runtime import files
from capsa_like._sampling import checkpoints

SAVED = Path(__file__).parents[1] / "saved"
TASKS = {"classification": 3, "regression": 2}
KINDS = WRAPPERS | {
    "ekfac": functools.partial(LaplaceWrapper, curvature="ekfac"),
    "named": functools.partial(LaplaceWrapper, layers=["0", "3.bias"], prior_precision={"0": 2, "3": 0.5}),
    "joint": functools.partial(LaplaceWrapper, layers="all", curvature="full", prior_precision="evidence_per_layer"),
}
FIRST_FORMAT = dict.fromkeys(["network", "ekfac", "named", "joint"], 2)
FIRST_FORMAT |= dict.fromkeys(["retrained", "influence", "influence in all", "nested"], 3)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    """Where the files were made. Another device has other random masks."""
    with torch.device("cpu"):
        yield


def network(task):
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Dropout(0.1), nn.Linear(3, TASKS[task]))


@functools.cache
def entries_of(version):
    return torch.load(SAVED / f"format_{version}.pt", weights_only=False)


def checkpointed(folder, members):
    x = (torch.arange(80.0).view(20, 4) % 7 - 3) / 2
    wrapped = BootstrapWrapper(network("classification"), method="retrain", n_members=members, checkpoint_dir=folder)
    return wrapped, x, x[:, :3].argmax(1)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("kind", "version"),
    [(kind, v) for kind in KINDS for v in range(FIRST_FORMAT.get(kind, 1), serialization.FORMAT + 1)],
)
def test_pickles_and_state_dicts_give_what_they_gave(version, task, kind):
    saved = entries_of(version)[task, kind]
    rebuilt = KINDS[kind](network(task))
    rebuilt.load_state_dict(saved["state_dict"])
    for wrapped in (saved["pickle"], rebuilt):
        out = wrapped(saved["x"])
        assert_close({name: getattr(out, name) for name in FIELDS}, saved["out"], rtol=1e-3, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("version", "task"), list(zip(range(1, files.FORMAT + 1), itertools.cycle(TASKS))))
def test_files_of_wrappers_give_what_they_gave(version, task, kind):
    """They were saved from the wrappers of format 3, whose models and results are kept there."""
    saved = entries_of(3)[task, kind]
    out = load(SAVED / f"files_{version}" / file_name(task, kind), innermost(saved["pickle"]))(saved["x"])
    assert_close({name: getattr(out, name) for name in FIELDS}, saved["out"], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("version", range(1, files.FORMAT + 1))
def test_files_of_rules_and_datamodels_give_what_they_gave(version):
    for name, (saveable, given) in others().items():
        assert_close(load(SAVED / f"files_{version}" / f"{name}.safetensors")(given), saveable(given))


def file_name(task, kind):
    return f"{task}_{kind.replace(' ', '_')}.safetensors"


def others():
    out = decompose(3 * torch.arange(600.0).view(2, 100, 3).square().remainder(17).sin())
    y = out.prediction.argmax(1).where(torch.arange(100) % 9 > 0, 0)
    sets = ConformalRule(0.95, by="overall", allow_empty=True)
    rules = AbstentionRule(0.2).fit(out, y), NoveltyRule(0.3).fit(out), sets.fit(out, y)
    datamodel = Datamodel(torch.arange(6.0).view(3, 2), torch.ones(2))
    new = decompose(3 * torch.arange(600.0).view(2, 100, 3).square().remainder(19).sin())  # none is on a threshold
    return {type(rule).__name__: (rule, new) for rule in rules} | {"Datamodel": (datamodel, torch.eye(3))}


def test_a_fit_of_format_1_has_a_summary_but_no_evidence():
    wrapped = torch.load(SAVED / "format_1.pt", weights_only=False)["classification", "laplace"]["pickle"]
    assert wrapped.summary().splitlines()[1].startswith("3.weight, 3.bias  ")
    with pytest.raises(CapsaError, match="fit again"):
        _ = wrapped.log_evidence_


@pytest.mark.parametrize("version", range(1, checkpoints.FORMAT + 1))
def test_saved_checkpoints_resume(version, tmp_path):
    folder = shutil.copytree(SAVED / f"checkpoints_{version}", tmp_path / "members")
    wrapped, x, y = checkpointed(folder, 3)
    for number, draw in enumerate(quietly(wrapped.fit, x, y).sample(x)[:2]):
        member = network("classification").eval()
        member.load_state_dict(load_file(SAVED / f"checkpoints_{version}" / f"member_{number}.safetensors"))
        assert_close(draw, member(x))


def test_a_pickled_output_without_corrected_components_opens():
    out = decompose(torch.randn(3, 4, 2))
    del vars(out)["corrected_components"]
    assert pickle.loads(pickle.dumps(out))[:2].corrected_components == {}


def test_damaged_and_newer_states_are_refused(monkeypatch):
    model, x, y = problem()
    wrapped = LaplaceWrapper(model).fit(x, y)
    state = wrapped.state_dict()
    with pytest.raises(CapsaError, match="damaged"):
        wrapped.load_state_dict(state | {"_extra_state": state["_extra_state"][:-9]})
    monkeypatch.setattr("capsa_like._deployment.migrations.FORMAT", 0)
    with pytest.raises(CapsaError, match="Upgrade"):
        wrapped.load_state_dict(state)


def write_pickles(path):
    entries = {}
    for task in TASKS:
        _, x, y = problem(task)
        for kind, wrap in KINDS.items():
            wrapped = wrap(network(task)).fit(x, y)
            out = {name: getattr(wrapped(x[:3]), name) for name in FIELDS}
            entries[task, kind] = {
                "pickle": wrapped,
                "state_dict": wrapped.state_dict(),
                "x": x[:3].clone(),
                "out": out,
            }
    torch.save(entries, path)


def write_checkpoints(folder):
    wrapped, x, y = checkpointed(folder, 2)
    wrapped.fit(x, y)


def write_files(folder):
    folder.mkdir()
    for (task, kind), saved in torch.load(SAVED / "format_3.pt", weights_only=False).items():
        saved["pickle"].save(folder / file_name(task, kind))
    for name, (saveable, _) in others().items():
        saveable.save(folder / f"{name}.safetensors")


if __name__ == "__main__":
    for name, write in {
        f"format_{serialization.FORMAT}.pt": write_pickles,
        f"checkpoints_{checkpoints.FORMAT}": write_checkpoints,
        f"files_{files.FORMAT}": write_files,
    }.items():
        if not (SAVED / name).exists():
            write(SAVED / name)
