"""Real processes on gloo. One launch runs every scenario, and each test reads its own results."""

import copy
import datetime
import functools
import gc
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from problems import WRAPPERS, assert_same, listed, new_rows, quietly, staged
from problems import double_problem as problem  # Adam would amplify the rounding of float32
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from capsa_like import BootstrapWrapper, CapsaError, EnsembleWrapper, LaplaceWrapper, NotFittedError
from capsa_like.extend import SamplingWrapper

RANKS = 3
KINDS = WRAPPERS | {
    "ekfac": functools.partial(LaplaceWrapper, curvature="ekfac"),
    "diagonal": functools.partial(LaplaceWrapper, curvature="diagonal"),
    **{f"all, {c}": functools.partial(LaplaceWrapper, layers="all", curvature=c) for c in ("ekfac", "full")},
    "around a list": lambda model: LaplaceWrapper(listed(model)),
}
CUTS = {"classification": (0, 70, 97, 97), "regression": (0, 0, 11, 97), "heteroscedastic": (0, 1, 50, 97)}
# Regression has most to exchange, so every kind meets it. The other two tasks meet each way to fit.
SHARDED = [("regression", kind) for kind in KINDS]
SHARDED += [("classification", kind) for kind in ("laplace", "network", "influence")]
SHARDED += [("heteroscedastic", kind) for kind in ("probit", "bootstrap", "trained")]
TRAINS = {"method": "retrain", "n_members": 4, "epochs": 2, "init": "trained"}
ON_FORMS = {
    "laplace": LaplaceWrapper,
    "head": BootstrapWrapper,
    "retrain": functools.partial(BootstrapWrapper, **TRAINS),
}
ON_FORMS["influence"] = functools.partial(BootstrapWrapper, method="influence")


def shard(task, rank):
    model, x, y = problem(task)
    return model, *(column[CUTS[task][rank] : CUTS[task][rank + 1]] for column in (x, y))


def whole(task, kind):
    model, x, y = problem(task)
    return KINDS[kind](model).fit(x, y, validation=(x[:40] + 0.3, y[:40]) if task == "regression" else None)(x)


def sharded(task, kind, rank, group):
    (model, *local_rows), (_, x, y) = shard(task, rank), problem(task)
    held = [(x[:25] + 0.3, y[:25]), None, (x[25:40] + 0.3, y[25:40])][rank] if task == "regression" else None
    return KINDS[kind](model).fit(*local_rows, validation=held, group=group)(x)


class Subclassed(DistributedSampler):
    pass


def in_form(form, kind, rank, group):
    (model, *local_rows), (_, x, y) = shard("classification", rank), problem()
    everything = TensorDataset(x, y)
    data = {
        "loader": lambda: DataLoader(TensorDataset(*local_rows), 128, shuffle=True) if len(local_rows[0]) else None,
        "sampler": lambda: DataLoader(everything, 128, sampler=Subclassed(everything)),
        "the same everywhere": lambda: DataLoader(everything, 128 if rank == 0 else 10 * rank),
    }[form]()
    with warnings.catch_warnings(record=True, action="always") as caught:
        wrapped = ON_FORMS[kind](model).fit(data, group=group)
    return wrapped(x), getattr(wrapped, "example_weights_", None), [str(one.message) for one in caught]


def two_ranks(rank, group):
    """More rows than the prior's sample holds, as lists of batches, in a group of two of the processes."""
    from capsa_like._runtime import budgets

    pair, (model, x, y), values = dist.new_group([0, 2]), problem(), budgets.RESERVOIR
    x, y, budgets.RESERVOIR = x.repeat(20, 1) + 0.3 * torch.randn(1940, 4), y.repeat(20), 0
    batches = list(zip(x.split(100), y.split(100), strict=True))
    local_batches, group = [(batches[:3], pair), (batches, None), (batches[3:], pair)][rank]
    outs = [LaplaceWrapper(model, layers=layers).fit(local_batches, group=group)(x[:50]) for layers in ("last", "all")]
    budgets.RESERVOIR = values
    return outs


def sorted_targets(rank, group):
    """The first shard looks binary."""
    model, x, _ = problem("binary")
    x, y = x.repeat(3, 1), torch.cat([torch.zeros(194, 1), 5 + torch.randn(97, 1)])
    rows = [slice(0, 150), slice(150, 194), slice(194, None)][rank]
    return [
        quietly(LaplaceWrapper(model).fit, *data, group=g)(x)
        for data, g in (((x[rows], y[rows]), group), ((x, y), None))
    ]


def users_code(rank, group):
    """Neither a lambda nor a local class can be sent to another rank."""

    class Shifted(SamplingWrapper):
        def learn(self, model, generator, data):
            return {"std": torch.cat([batch.args[0] for batch in data]).std(0)}

        def draws(self, model, generator, x):
            return model(x + self.state["std"] / 9), model(x)

    def on_members(model, **options):
        return LaplaceWrapper(BootstrapWrapper(model, **TRAINS), **options)

    (model, *local_rows), (_, x, y) = shard("regression", rank), problem("regression")
    options = {"task": "regression", "loss": lambda outputs, targets: (outputs - targets).abs()}
    data = (x, y) if group is None else local_rows
    wraps = LaplaceWrapper, BootstrapWrapper, on_members, Shifted
    return [quietly(wrap(model, **options).fit, *data, group=group)(x) for wrap in wraps]


def stages(rank, group):
    """Rank 1 has no held-out rows, and in the last case no rank has training rows."""
    outs = []
    for task, method in (("classification", "neighbours"), ("regression", "noise"), ("classification", "auto")):
        (model, *local_rows), (_, *all_rows), held_out = shard(task, rank), problem(task), new_rows(task)
        part = None if rank == 1 else tuple(column[[slice(70), None, slice(70, None)][rank]] for column in held_out)
        data, validation = (all_rows, held_out) if group is None else (local_rows, part)
        wrapped = staged(LaplaceWrapper(model), method)
        outs.append(wrapped.fit(*() if method == "auto" else data, validation=validation, group=group)(all_rows[0]))
    return outs


def divided_members(rank, group):
    def train(member, loader):
        rows.append(sum(len(x) for x, _ in loader))
        member.head.bias.data += 0.1 * torch.randn(3)

    (model, x, y), rows = shard("classification", rank), []
    EnsembleWrapper(model, n_members=5, init="trained", train_fn=train).fit(x, y, group=group)
    return rows


def failure(name, rank, group):
    model, x, y = shard("heteroscedastic" if name == "train_fn" else "classification", rank)
    wrapped, data, is_faulty_rank = LaplaceWrapper(model, layers="all"), [(x, y)], rank == 1

    def broken():
        yield from [(x.repeat(9, 1), y.repeat(9))] * 2
        raise OSError("the disk is gone")

    def train(member, loader):
        member.head.bias.data += torch.rand(1)
        assert not is_faulty_rank, "no luck"

    if name == "train_fn":
        wrapped = EnsembleWrapper(model, n_members=3, init="trained", train_fn=train)
    elif name == "empty":
        data = []
    elif is_faulty_rank and name in ("model", "options"):
        other = copy.deepcopy(model)
        other.body[1].running_mean += name == "model"
        wrapped = LaplaceWrapper(other, layers="all", seed=int(name == "options"))
    elif is_faulty_rank:
        data = {"label": [(x.repeat(9, 1), y.repeat(9)), (x, y + 5)], "loader": broken(), "type": 3}[name]
    try:
        wrapped.fit(data, group=group)
    except Exception as error:
        with pytest.raises(NotFittedError):
            wrapped(problem()[1])
        return isinstance(error, CapsaError), str(error)


FAILURES = {
    "label": "out of range",
    "loader": "the disk is gone",
    "type": "is a int",
    "train_fn": "no luck",
    "model": "another model .*running_mean",
    "options": "seed=0",
    "empty": "empty on every rank",
}
FORMS = ("loader", "sampler", "the same everywhere")
SCENARIOS = {
    **{name: functools.partial(failure, name) for name in FAILURES},
    **{(task, kind): functools.partial(sharded, task, kind) for task, kind in SHARDED},
    **{(form, kind): functools.partial(in_form, form, kind) for form in FORMS for kind in ON_FORMS},
    **{function.__name__: function for function in (two_ranks, sorted_targets, users_code, stages, divided_members)},
}


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with torch.device("cpu"):
        yield


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
        "CUDA_VISIBLE_DEVICES": "",  # or autograd would start threads, which a fork cannot take along
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    subprocess.run([sys.executable, __file__, folder], env=env, check=True)
    by_rank = [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(RANKS)]
    return {name: [by_name[name] for by_name in by_rank] for name in SCENARIOS}


pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("task", "kind"), SHARDED)
def test_uneven_and_empty_shards_give_the_fit_of_one_process(results, task, kind):
    first, *others = results[task, kind]
    assert_same(first, whole(task, kind), tolerance=1e-4)
    for other in others:
        assert_same(other, first, tolerance=0)


@pytest.mark.parametrize("scenario", [users_code, stages])
def test_stages_and_the_users_own_code_give_the_fit_of_one_process(results, scenario):
    expected = scenario(0, None)
    for outs in results[scenario.__name__]:
        for together, alone in zip(outs, expected, strict=True):
            assert_same(together, alone)


@pytest.mark.parametrize("kind", ON_FORMS)
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_shards(results, form, kind):
    model, x, y = problem()
    expected = ON_FORMS[kind](model).fit(x, y)
    for out, weights, warned in results[form, kind]:
        assert_same(out, expected(x), tolerance=1e-4)
        assert_close(weights, getattr(expected, "example_weights_", None))
        assert not warned


def test_two_ranks_sample_the_rows_that_one_process_would(results):
    for first, alone, second in zip(*results["two_ranks"], strict=True):
        assert_same(first, alone, tolerance=1e-4)
        assert_same(second, first, tolerance=0)


def test_one_rank_can_overturn_the_task(results):
    for out, alone in results["sorted_targets"]:
        assert out.task == "regression"
        assert_same(out, alone, tolerance=1e-4)


def test_each_member_is_trained_once_and_on_all_the_data(results):
    assert results["divided_members"] == [[97, 97], [97, 97], [97]]


@pytest.mark.parametrize("name", FAILURES)
def test_an_error_on_one_rank_reaches_all(results, name):
    for rank, (ours, message) in enumerate(results[name]):
        assert re.search(FAILURES[name], message)
        assert rank == 1 or (ours and (name == "empty" or "ank 1" in message))


def test_a_distributed_sampler_without_a_group_gives_the_whole_data_set():
    model, x, y = problem()
    everything = TensorDataset(x, y)
    wrapped = LaplaceWrapper(model).fit(DataLoader(everything, 32, sampler=DistributedSampler(everything, 2, 0)))
    assert_same(wrapped(x), LaplaceWrapper(model).fit(x, y)(x))


def test_a_group_must_be_one():
    model, x, y = problem()
    with pytest.raises(CapsaError, match="dist.group.WORLD"):
        LaplaceWrapper(model).fit(x, y, group="world")


def run_scenarios(rank, folder):
    by_name = {}
    wait = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), wait, RANKS, rank)
    for name, scenario in SCENARIOS.items():
        torch.manual_seed(0)
        by_name[name] = scenario(rank, dist.group.WORLD)
    torch.save(by_name, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for task in CUTS:  # forked ranks share these trained models, and all that has been imported
        problem(task)
    gc.freeze()
    start = "fork" if sys.platform == "linux" else "spawn"
    torch.multiprocessing.start_processes(run_scenarios, (Path(sys.argv[1]),), RANKS, start_method=start)
