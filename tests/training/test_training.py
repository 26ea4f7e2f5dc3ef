"""Members that are trained: by the built-in trainer, alone or stacked, and by the user's function."""

import copy
import random
from collections import Counter, UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from problems import TASKS, Then, assert_same, in_turn, one_epoch, problem
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from zoo_models import Net

from capsa_like import BootstrapWrapper, CapsaError, CapsaWarning, EnsembleWrapper
from capsa_like._data.sources import random_round
from capsa_like._runtime import budgets

pytestmark = pytest.mark.filterwarnings("ignore:.*clearly worse")


def retrained(model, **options):
    return BootstrapWrapper(model, method="retrain", **{"n_members": 2} | options)


def plain_adam(model, x, y, loss, steps, lr):
    model = copy.deepcopy(model)
    optimiser = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model


def looped(monkeypatch):
    """Makes every member too large for a stack, in training and in calls."""
    monkeypatch.setattr(budgets, "SMALL_MEMBER", 0)
    monkeypatch.setattr(budgets, "STACK_BEHIND_TRUNK", 0)


@pytest.fixture(params=["stacked", "looped"])
def route(request, monkeypatch):
    if request.param == "looped":
        looped(monkeypatch)
    return request.param


def test_a_stack_takes_one_forward_pass_a_step_for_all_members(route):
    model, (_, x, y), in_training = nn.Linear(4, 3), problem(), []
    model.register_forward_hook(lambda module, *_: in_training.append(module.training))
    EnsembleWrapper(model.eval(), n_members=4, epochs=20).fit(x, y)
    assert sum(in_training) // 20 == {"stacked": 1, "looped": 4}[route]


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("classes", "loss"), [(True, F.cross_entropy), (False, F.mse_loss)])
def test_integer_weights_give_the_member_of_repeated_rows(classes, loss):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double(), torch.randn(30, 4).double()
    y = torch.randint(3, (30,)) if classes else torch.randn(30, 3).double()
    wrapped = retrained(model, weights="multinomial", init="trained", epochs=20, lr=0.01).fit(x, y)
    for draw, weights in zip(wrapped.sample(x), wrapped.example_weights_, strict=True):
        rows = torch.repeat_interleave(weights.long())
        assert_close(draw, plain_adam(model, x[rows], y[rows], loss, 20, 0.01)(x), atol=1e-5, rtol=0)


class Jittered(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 1e-3 * (random.random() + np.random.rand() + torch.rand(())), self.y[index]


class Stream(IterableDataset):
    def __init__(self, x, y, shuffles=False):
        self.x, self.y, self.shuffles = x, y, shuffles

    def __iter__(self):
        return ((self.x[i], self.y[i]) for i in (torch.randperm if self.shuffles else torch.arange)(len(self.x)))


LOADERS = {
    "tensors": lambda x, y: (x, y),
    "shuffled": lambda x, y: DataLoader(TensorDataset(x, y), 5, shuffle=True),
    "drop_last": lambda x, y: DataLoader(TensorDataset(x, y), 5, shuffle=True, drop_last=True),
    "subset": lambda x, y: DataLoader(TensorDataset(x, y), 5, sampler=SubsetRandomSampler([11, 2, 3, 5, 7, 8, 9])),
    "weighted": lambda x, y: DataLoader(TensorDataset(x, y), 5, sampler=WeightedRandomSampler(torch.ones(12), 12)),
    "batch sampler": lambda x, y: DataLoader(TensorDataset(x, y), batch_sampler=[range(7, 12), range(7)]),
    "augmented": lambda x, y: DataLoader(Jittered(x, y), 5, shuffle=True),
    "list": lambda x, y: list(zip(x.split(5), y.split(5), strict=True)),
    "stream": lambda x, y: DataLoader(Stream(x, y), 5),
}


@pytest.mark.parametrize("form", LOADERS)
def test_the_trainer_keeps_a_weight_with_its_example(form):
    """Each example has a parameter of its own, which a weight of 0 leaves where it is and any other moves."""
    model, x, y = nn.Linear(12, 1, bias=False), torch.eye(12), 5 + torch.arange(12.0)
    model = nn.Sequential(Then(nn.Identity(), torch.round), model)
    options = {"weights": "multinomial", "init": "trained", "noise_std": 1, "epochs": 20}
    wrapped = retrained(model, **options).fit(LOADERS[form](x, y), batch_size=5)
    moved = (wrapped.sample(x) != model(x))[..., 0]
    assert torch.equal(moved.cpu(), wrapped.example_weights_ > 0)
    assert wrapped.example_weights_.sum(1).tolist() == [7 if form == "subset" else 12] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("route")
def test_dirichlet_weights_give_the_weighted_mean_in_small_batches():
    x, y = torch.ones(16, 1), torch.randn(16)
    wrapped = retrained(nn.Linear(1, 1, bias=False), epochs=150, lr=0.01, noise_std=1).fit(x, y, batch_size=4)
    assert_close(wrapped.sample(x[:1]).flatten(), wrapped.example_weights_.to(y) @ y / 16, atol=0.04, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("form", LOADERS)
def test_the_loader_repeats_each_example_by_its_weight(form):
    seen = []

    def train(member, loader):
        epochs = [Counter(torch.cat([y for _, y in loader]).long().tolist()) for _ in range(150)]
        times = torch.tensor([[epoch[index] for index in range(12)] for epoch in epochs], device="cpu").double()
        seen.append((loader, times))
        member.bias.data += 1

    x, y = torch.randn(12, 2), torch.arange(12.0)
    wrapped = retrained(nn.Linear(2, 1), train_fn=train, noise_std=1).fit(LOADERS[form](x, y), batch_size=5)
    for (loader, times), weights in zip(seen, wrapped.example_weights_, strict=True):
        assert isinstance(loader, DataLoader) and torch.equal(loader.weights, weights)
        assert times.sum(1).unique().tolist() == [{"drop_last": 10, "subset": 7}.get(form, 12)]
        assert_close(times.mean(0) / times.mean(), weights / weights.mean(), atol=0.15, rtol=0.25)
        assert form == "weighted" or (times <= weights.ceil()).all()
        assert form in ("weighted", "drop_last") or (times >= weights.floor()).all()
        assert form in ("stream", "batch sampler", "list") or len(loader) == len(list(loader))


def test_rounded_weights_keep_their_sum_and_their_mean():
    weights, order = torch.tensor([0, 0.05, 0.5, 1, 1.7, 2.75], dtype=torch.float64, device="cpu"), torch.Generator()
    times = torch.stack([random_round(weights, order) for _ in range(2000)])
    assert (times.sum(1) == 6).all()
    assert_close(times.double().mean(0), weights, atol=0.04, rtol=0)


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    names: list


FORMS = {
    "dict": (lambda x, y, names: {"x": x, "labels": y}, None),
    "UserDict": (lambda x, y, names: UserDict(x=x, labels=y, names=names), lambda b: (b["x"], {}, b["labels"])),
    "dataclass": (Record, lambda b: (b.x, {}, b.y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_loader_yields_batches_in_the_users_form(form):
    (make, batch_fn), (model, x, y) = FORMS[form], problem()
    data = [make(x[part], y[part], y[part].tolist()) for part in (slice(50), slice(50, None))]

    def train(member, loader):
        batches = list(loader)
        assert {type(batch) for batch in batches} == {type(data[0])}
        fields = [vars(batch) if form == "dataclass" else batch for batch in batches]
        pairs = [(batch["x"], batch.get("labels", batch.get("y"))) for batch in fields]
        assert form == "dict" or [batch["names"] for batch in fields] == [labels.tolist() for _, labels in pairs]
        one_epoch(member, pairs)

    assert retrained(model, train_fn=train, batch_fn=batch_fn).fit(data)(x).epistemic.mean() > 0


def test_arrays_reach_train_fn_as_the_model_takes_them():
    model, x, y = problem()
    arrays = x.double().numpy(force=True), y.numpy(force=True)
    assert_same(*(retrained(model, train_fn=one_epoch).fit(*data)(x) for data in ((x, y), arrays)))


@pytest.mark.slow
def test_streams_whose_examples_cannot_be_followed_are_refused():
    model, x, y = problem()
    with pytest.raises(CapsaError, match="change from pass to pass.*Dataset"):
        retrained(model, epochs=2).fit(Stream(x, y, shuffles=True))
    EnsembleWrapper(model, n_members=2, epochs=1).fit(Stream(x, y, shuffles=True))
    with pytest.raises(CapsaError, match="axis 0"):
        retrained(nn.Sequential(Then(nn.Identity(), torch.t), model), train_fn=one_epoch).fit([(x.T, y)])


@pytest.mark.parametrize("init", ["fresh", "trained"])
def test_a_member_is_what_train_fn_left(init):
    model, x, y = problem()
    starts, ends = [], []

    def train(member, loader):
        assert type(member) is type(model) and member.training and torch.is_grad_enabled()
        starts.append(member.head.weight.detach().clone())
        one_epoch(member, loader)
        ends.append(member.eval()(x).detach())

    wrapped = EnsembleWrapper(model, n_members=3, init=init, train_fn=train)
    assert_close(wrapped.fit(x, y, batch_size=50).sample(x), torch.stack(ends))
    assert [torch.equal(start, model.head.weight) for start in starts] == [init == "trained"] * 3
    first = torch.stack(ends)
    torch.manual_seed(5)
    assert_close(wrapped.fit(x, y, batch_size=50).sample(x), first)
    assert not torch.equal(first[0], first[1])


def test_train_fn_cannot_reach_the_model_through_its_member():
    model, x, y = problem()
    model.body[0].requires_grad_(False)
    model.total = torch.zeros(())
    before = copy.deepcopy(model)

    def train(member, loader):
        member.total += 1
        member.body[2].register_forward_hook(lambda *_: None)
        one_epoch(member.train().requires_grad_().double(), ((x.double(), y) for x, y in loader))
        member.float()

    EnsembleWrapper(model, n_members=2, train_fn=train).fit(x, y)
    assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert not model.total and not any(m.training or m._forward_hooks for m in model.modules())
    assert not model.body[0].weight.requires_grad


def test_a_train_fn_that_breaks_its_contract_is_refused():
    model, x, y = problem()
    model = Net(lambda net, x: net.inner(x) / net.heat, inner=model)
    model.heat = 1.0
    mistakes = {
        "left the weights of member 0": lambda member, loader: one_epoch(copy.deepcopy(member), loader),
        "never read its loader": lambda member, loader: one_epoch(member, [(x, y)]),
        "added, removed or reshaped 'inner.head.bias'": lambda m, loader: setattr(m.inner, "head", nn.Linear(12, 2)),
        "outside its parameters": lambda member, loader: (one_epoch(member, loader), setattr(member, "heat", 2.0)),
        "Member 0 diverged": lambda m, loader: (one_epoch(m, loader), m.inner.head.bias.data.fill_(torch.nan)),
        "changed the weights of the model itself": lambda member, loader: one_epoch(model, loader),
    }
    for message, train in mistakes.items():
        with pytest.raises(CapsaError, match=message):
            retrained(model, train_fn=train).fit(x, y)
    with pytest.raises(ZeroDivisionError, match="on member 0"):
        retrained(model, train_fn=lambda member, loader: 1 / 0).fit(x, y)


def test_a_train_fn_that_may_spoil_the_result_is_reported():
    model, x, y = problem()

    def seeded(member, loader):
        torch.manual_seed(42)
        member.load_state_dict(model.state_dict())
        one_epoch(member, [(x, y)])

    with pytest.raises(CapsaError, match="Member 0 and member 1 came out the same.*no seed of its own"):
        EnsembleWrapper(model, train_fn=seeded).fit(x, y)
    with pytest.warns(CapsaWarning, match="under half an epoch"):
        retrained(model, train_fn=lambda m, loader: (next(iter(loader)), one_epoch(m, [(x, y)]))).fit(
            x, y, batch_size=9
        )
    with pytest.warns(CapsaWarning, match="froze 'body.0.weight'"):
        retrained(model, train_fn=lambda m, loader: (m.body.requires_grad_(False), one_epoch(m, loader))).fit(x, y)


def test_a_copy_that_train_fn_returns_is_the_member():
    (model, x, y), best = problem(), []

    def train(member, loader):
        one_epoch(member, loader)
        best.append(copy.deepcopy(member).eval())
        one_epoch(member, loader)
        return best[-1]

    assert_close(retrained(model, train_fn=train).fit(x, y).sample(x), torch.stack([member(x) for member in best]))


def test_weights_never_leave_batch_statistics_one_row():
    model, x, y = problem()
    groups = [list(range(start, start + 2)) for start in range(0, 96, 2)]
    for data in ([(x[rows], y[rows]) for rows in groups], DataLoader(TensorDataset(x, y), batch_sampler=groups)):
        assert retrained(model, train_fn=one_epoch).fit(data)(x).epistemic.isfinite().all()


def test_a_hugging_face_member_starts_as_a_new_model_does():
    config = transformers.GPT2Config(
        vocab_size=200, n_positions=64, n_embd=32, n_layer=2, n_head=2, eos_token_id=0, bos_token_id=0
    )
    model, tokens, starts = transformers.GPT2LMHeadModel(config), torch.randint(200, (4, 5)), []

    def train(member, loader):
        starts.append({name: (p.mean().item(), p.std().item()) for name, p in member.named_parameters()})
        member.lm_head.weight.data *= 1.01

    EnsembleWrapper(model, n_members=2, train_fn=train).fit([{"input_ids": tokens, "labels": tokens}])
    for name, parameter in model.named_parameters():
        assert starts[0][name] == pytest.approx((parameter.mean().item(), parameter.std().item()), abs=3e-3), name


def test_a_member_far_worse_than_the_others_is_named():
    model, x, y = problem()
    scales = iter([1.01, 1.02, -1, 0.99])
    with pytest.warns(CapsaWarning, match="Member 2 is clearly worse"):
        EnsembleWrapper(
            model, n_members=4, init="trained", train_fn=lambda m, _: m.head.weight.data.mul_(next(scales))
        ).fit(x, y)


@pytest.mark.usefixtures("route")
def test_a_member_that_diverges_in_its_last_step_is_named():
    x = torch.randn(20, 4)
    with pytest.raises(CapsaError, match="Member 0 diverged"):
        retrained(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), epochs=1, lr=1e30).fit(x, x[:, 0])


def test_progress_names_the_member_and_the_epoch(route, capsys):
    model, x, y = problem()
    built_in = "members 0 to 1" if route == "stacked" else "member 1"
    for label, options in [(built_in, {"epochs": 2}), ("member 1", {"train_fn": one_epoch})]:
        retrained(model, **options).fit(x, y, progress=True)
        shown = capsys.readouterr().err
        assert "epoch" in shown and label in shown


def test_a_bare_parameter_is_drawn_again_from_its_own_values():
    model = Net(lambda net, x: x * net.gains, gains=nn.Parameter(torch.arange(1.0, 21)))
    x = torch.ones(4, 20)
    draws = EnsembleWrapper(model, epochs=1, lr=1e-9, noise_std=1).fit(x, model(x).detach()).sample(x)[:, 0]
    assert torch.isin(draws.round(), model.gains).all() and (draws.round() == model.gains).float().mean() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("task", "wrap"), in_turn(TASKS, [retrained, EnsembleWrapper]))
def test_a_stack_gives_the_members_of_a_loop(wrap, task, monkeypatch, capsys):
    """With dropout, batch statistics, a last batch of one row, and stacks of two and one."""
    model, x, y = problem(task)
    model, x, data = model.double(), x.double(), DataLoader(TensorDataset(x, y), 32)
    monkeypatch.setattr(budgets, "STACK", 1)
    stacked = wrap(model, n_members=3, epochs=3, lr=0.01).fit(data, progress=True)
    draws, out, shown = stacked.sample(x), stacked(x), capsys.readouterr().err
    assert "members 0 to 1" in shown and "member 0" not in shown
    monkeypatch.setattr(budgets, "TRAINING_TABLE", 0)  # small members keep their dropout masks in a loop
    alone = wrap(model, n_members=3, epochs=3, lr=0.01).fit(data, progress=True)
    assert "member 0" in capsys.readouterr().err
    looped(monkeypatch)
    assert_close(draws, alone.sample(x), atol=1e-6, rtol=0)
    assert_same(out, alone(x))


def replaces_a_buffer(net, x):
    net.mean = 0.9 * net.mean + 0.1 * x.mean(0) if net.training else net.mean
    return net.head(x - net.mean)


UNSTACKABLE = {
    "noise": lambda net, x: net.head(x + net.training * torch.randn_like(x)),
    "a rare skip": lambda net, x: net.head(x * (not net.training or random.random() > 0.1)),
    "a branch": lambda net, x: net.head(x if x.sum() > 0 else -x),
    "a late branch": lambda net, x: net.head(x if len(x) > 5 or x.sum() > 0 else -x),
    "a replaced buffer": replaces_a_buffer,
}


@pytest.mark.parametrize("kind", UNSTACKABLE)
def test_what_a_stack_cannot_follow_trains_in_a_loop(kind, monkeypatch):
    model, (_, x, y) = Net(UNSTACKABLE[kind], head=nn.Linear(4, 3)), problem()
    model.register_buffer("mean", torch.zeros(4))
    draws = EnsembleWrapper(model, epochs=3).fit(x, y, batch_size=32).sample(x)
    looped(monkeypatch)
    assert_close(draws, EnsembleWrapper(model, epochs=3).fit(x, y, batch_size=32).sample(x))


def test_augmentation_is_drawn_again_for_each_member_and_epoch():
    model, x, y = problem()
    seen = set()
    model.register_forward_pre_hook(lambda module, args: seen.update(args[0][:, 0].tolist() * module.training))
    EnsembleWrapper(model, n_members=2, epochs=3).fit(Jittered(x, y))
    assert len(seen) > 5.9 * len(x)


def frozen_trunk(rest, **parts):
    trunk = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, affine=False)).requires_grad_(False)
    trunk[1].running_mean += 1
    return Net(lambda net, x: rest(net, net.trunk(x / 2).relu_()), trunk=trunk, head=nn.Linear(8, 3), **parts)


BEHIND_A_TRUNK = {
    "a head": lambda: frozen_trunk(lambda net, h: net.head(h)),
    "an LSTM": lambda: frozen_trunk(lambda net, h: net.head(net.rnn(h[None])[0][0]), rnn=nn.LSTM(8, 8)),
    "a write to the features": lambda: frozen_trunk(lambda net, h: net.head(h.add_(net.head.weight[0]))),
}


@pytest.mark.parametrize(
    ("kind", "vmap", "mode"),
    [
        ("a head", True, torch.inference_mode),
        ("a head", False, torch.no_grad),
        ("an LSTM", True, torch.no_grad),
        ("a write to the features", True, torch.no_grad),
        ("a write to the features", False, torch.inference_mode),
    ],
)
def test_a_frozen_trunk_is_stored_once_and_runs_once_per_call(kind, vmap, mode, monkeypatch, tmp_path):
    model, (_, x, y), calls = BEHIND_A_TRUNK[kind](), problem(), []
    wrapped = retrained(model, n_members=4, epochs=2, checkpoint_dir=tmp_path).fit(x, y)
    members = [copy.deepcopy(model).eval() for _ in range(4)]
    for number, member in enumerate(members):
        state = load_file(tmp_path / f"member_{number}.safetensors")
        assert {name.split(".")[0] for name in member.load_state_dict(state, strict=False).missing_keys} == {"trunk"}
        assert not any(name.startswith("trunk") for name in state)
    if not vmap:
        looped(monkeypatch)
    model.trunk.register_forward_hook(lambda *_: calls.append(1))
    with mode():
        wrapped.sample(x)  # which first checks that the hook changes nothing
        calls.clear()
        assert_close(wrapped.sample(x), torch.stack([member(x) for member in members]))
    assert len(calls) == 1


def test_a_frozen_layer_is_shared_only_for_equal_inputs(monkeypatch):
    """On the training rows the members agree on what the frozen layer gets. On others they do not."""
    parts = {"gate": nn.Linear(4, 4), "frozen": nn.Linear(4, 4).requires_grad_(False), "head": nn.Linear(4, 3)}
    model, (_, x, y) = Net(lambda net, x: net.head(net.frozen(x + (x > 9) * net.gate(x))), **parts), problem()
    wrapped = EnsembleWrapper(model, epochs=1).fit(x, y)
    expected = wrapped.sample(20 * x)
    looped(monkeypatch)
    assert_close(wrapped.sample(20 * x), expected)


def test_a_trunk_that_reports_through_a_side_effect_runs_for_every_member(monkeypatch):
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = (
                nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)).requires_grad_(False),
                nn.Linear(8, 3),
            )
            self.trunk[0].register_forward_hook(self.record)

        def record(self, module, args, output):
            self.features = output

        def forward(self, x):
            self.trunk(x)
            return self.head(self.features)

    model, (_, x, y) = Hooked(), problem()
    model(x.flip(0))
    wrapped = EnsembleWrapper(model, epochs=1).fit(x, y)
    expected = wrapped.sample(x)
    looped(monkeypatch)
    assert_close(wrapped.sample(x), expected)


def test_many_members_are_pooled_where_they_cannot_be_held_together(monkeypatch):
    model, x, y = problem()
    wrapped = retrained(model, n_members=5, epochs=1).fit(x, y)
    out, draws = wrapped(x), wrapped.sample(x)
    looped(monkeypatch)
    monkeypatch.setattr(budgets, "HELD_DRAWS", 3 * len(x))
    assert_same(wrapped(x), out)
    assert_close(wrapped.sample(x), draws)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_fn": one_epoch, "epochs": 3}, "epochs is for the built-in trainer"),
        ({"train_fn": "train"}, "function"),
        ({"checkpoint_dir": 3}, "path"),
        ({"init": "zero"}, "'fresh', 'trained'"),
        ({"prior_precision": 1}, "method='head' or 'influence'"),
        ({"layers": "all"}, "method='influence'"),
        ({"method": "head", "epochs": 3}, "method='retrain'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(CapsaError, match=message):
        BootstrapWrapper(nn.Linear(2, 2), **{"method": "retrain"} | options)
