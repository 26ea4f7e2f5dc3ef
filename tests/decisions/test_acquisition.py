"""Each strategy against its definition, written out over every outcome."""

import functools

import pytest
import torch
from problems import TASKS, WRAPPERS, double_problem, problem
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from capsa_like import CapsaError, DropoutWrapper, EnsembleWrapper, acquire

STRATEGIES = ["bald", "batchbald", "epig", "power"]


class Reference:
    def __init__(self, task):
        model, x, y = double_problem(task)
        self.wrapped, self.x = DropoutWrapper(model, n_samples=20).fit(x, y), x[:25]
        draws, self.regression = self.wrapped.sample(self.x), task in ("regression", "heteroscedastic")
        p = draws.softmax(-1)[:, :, None] if task == "classification" else torch.stack([draws, -draws], -1).sigmoid()
        self.outputs = range(1 if task == "classification" else TASKS[task])
        self.draws, self.noise = draws if self.regression else p, self.wrapped(self.x).aleatoric

    def entropies(self, rows, output):
        """Of these rows' labels together: over all draws, and on average within one."""
        draws = self.draws[:, rows, output]
        if self.regression:
            noise = self.noise[rows, output].diag()
            return (draws.T.cov(correction=0) + noise).logdet() / 2, noise.logdet() / 2
        joint = functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), draws.unbind(1))
        return torch.special.entr(joint.mean(0)).sum(), torch.special.entr(joint).sum(1).mean()

    def information(self, rows):
        return sum(torch.sub(*self.entropies(rows, output)) for output in self.outputs)

    def between(self, first, second):
        parts = [(1, [first]), (1, [second]), (-1, [first, second])]
        return sum(sign * self.entropies(rows, output)[0] for sign, rows in parts for output in self.outputs)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_strategies_match_their_definitions(task, monkeypatch):
    monkeypatch.setattr("capsa_like._tools.acquisition._GAIN_BLOCK", 2)
    reference, rows, greedy = Reference(task), range(25), []
    choose = functools.partial(acquire, reference.wrapped, reference.x, 5, batch_size=7)
    assert choose("bald").tolist() == sorted(rows, key=lambda row: -reference.information([row]))[:5]
    for _ in range(5):
        greedy.append(max(set(rows) - set(greedy), key=lambda row: reference.information([*greedy, row])))
    assert choose("batchbald").tolist() == greedy
    for targets, given in ((range(3), reference.x[:3]), (rows, None)):
        scores = [sum(reference.between(row, target) for target in targets) for row in rows]
        assert choose("epig", target=given).tolist() == sorted(rows, key=lambda row: -scores[row])[:5]


def test_the_default_samples_in_proportion_to_the_information():
    model, x, _ = problem()
    wrapped = DropoutWrapper(model, n_samples=8)
    firsts = torch.cat([acquire(wrapped, x[:4], 1, seed=seed) for seed in range(500)])
    information = wrapped(x[:4]).epistemic.cpu()
    assert_close(firsts.bincount(minlength=4) / 500, information / information.sum(), atol=0.06, rtol=0)


def test_rows_that_score_nothing_come_last_and_in_random_order():
    first, second = nn.Linear(1, 2, bias=False), nn.Linear(1, 2, bias=False)
    first.weight.data, second.weight.data = torch.tensor([[1.0], [-1]]), torch.tensor([[-1.0], [1]])
    wrapped, pool = EnsembleWrapper([first, second]), torch.zeros(100, 1).index_fill(0, torch.tensor([40, 70]), 1)
    one, other = (acquire(wrapped, pool, 12, seed=seed).tolist() for seed in range(2))
    assert set(one[:2]) == set(other[:2]) == {40, 70}
    assert len(set(one[2:]) & set(other[2:])) < 5


def test_a_shrinking_pool_is_sampled_at_new_places_under_one_seed():
    wrapped, pool = DropoutWrapper(problem()[0], n_samples=5), torch.ones(1000, 4)
    one, other = (set(acquire(wrapped, pool[:size], 10).tolist()) for size in (1000, 990))
    assert len(one & other) < 3


@pytest.mark.parametrize("task", [*TASKS, "tokens"])
def test_the_default_is_the_same_in_any_batches(task):
    if task == "tokens":
        wrapped = EnsembleWrapper([nn.Embedding(9, 3).double() for _ in range(2)], class_dim=-1)
        x = torch.randint(9, (97, 4))
    else:
        model, x, y = double_problem(task)
        wrapped = DropoutWrapper(model, n_samples=5).fit(x, y)
    expected = acquire(wrapped, x, 20)
    assert len(expected.unique()) == 20
    assert torch.equal(acquire(wrapped, x, 20, batch_size=7), expected)
    assert torch.equal(acquire(wrapped, iter(x.split(33)), 20), expected)


@pytest.mark.slow
@pytest.mark.parametrize("outcomes", [1000, 30])
def test_batchbald_avoids_copies_that_bald_takes(outcomes, monkeypatch):
    """Each of 8 rows has a label that is certain given a draw, and that one mask decides."""
    monkeypatch.setattr("capsa_like._runtime.budgets.BATCHBALD_OUTCOMES", outcomes)
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 1))
    model[1].weight.data.fill_(20), model[1].bias.data.fill_(-20)
    wrapped, pool = DropoutWrapper(model, n_samples=2000, task="binary"), torch.eye(8).repeat(10, 1)
    assert sorted((acquire(wrapped, pool, 8, "batchbald") % 8).tolist()) == list(range(8))
    assert len((acquire(wrapped, pool, 8, "bald") % 8).unique()) == 1
    assert sorted(acquire(wrapped, pool, 80, "batchbald").tolist()) == list(range(80))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        ("laplace", "power"),
        ("laplace", "batchbald"),
        ("probit", "epig"),
        ("network", "batchbald"),
        ("bootstrap", "epig"),
        ("dropout", "batchbald"),
        ("trained", "bald"),
        ("listed", "epig"),
        ("retrained", "power"),
        ("influence", "bald"),
        ("influence in all", "epig"),
        ("nested", "batchbald"),
    ],
)
def test_any_wrapper_and_any_form_of_pool(kind, strategy):
    model, x, y = double_problem()
    wrapped, state = WRAPPERS[kind](model).fit(x, y), torch.get_rng_state()
    expected = acquire(wrapped, x, 4, strategy)
    assert expected.device.type == "cpu" and len(expected.unique()) == 4
    for pool in (x.numpy(force=True), DataLoader(TensorDataset(x, y), 40, shuffle=True), list(x.split(40))):
        assert torch.equal(acquire(wrapped, pool, 4, strategy, batch_size=40), expected)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_indices_are_the_datasets(strategy):
    model, x, y = problem()
    pool = DataLoader(TensorDataset(x, y), 2, sampler=SubsetRandomSampler([90, 5, 7, 5, 30]))
    assert sorted(acquire(DropoutWrapper(model), pool, 4, strategy).tolist()) == [5, 7, 30, 90]


def test_a_long_stream_is_read_once_and_only_its_best_rows_are_held(monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.BATCHBALD_DRAWS", 0)
    wrapped, x = DropoutWrapper(problem()[0], n_samples=5), torch.randn(10000, 4)
    best = wrapped(x).epistemic.topk(3).indices.cpu()
    assert torch.equal(acquire(wrapped, iter(x.split(1000)), 3, "bald"), best)
    assert set(acquire(wrapped, iter(x.split(1000)), 3, "batchbald").tolist()) == set(best.tolist())


def test_mistakes():
    model, x, _ = problem()
    wrapped, corrupted = DropoutWrapper(model), x.index_fill(0, torch.tensor([60]), torch.nan)
    tokens = DropoutWrapper(nn.Sequential(nn.Dropout(), nn.Linear(4, 3)), class_dim=-1)
    assert len(acquire(tokens, x.view(-1, 1, 4).repeat(1, 2, 1), 3)) == 3
    for message, call in {
        "pool has 97 rows": lambda: acquire(wrapped, x, 98),
        "k=98": lambda: acquire(wrapped, iter([x]), 98),
        "'bald', 'batchbald'": lambda: acquire(wrapped, x, 1, "entropy"),
        "Row 60 of the pool": lambda: acquire(wrapped, corrupted, 1),
        "Pass target": lambda: acquire(wrapped, iter([x]), 1, "epig"),
        "target is for": lambda: acquire(wrapped, x, 1, target=x),
        "one prediction for each row": lambda: acquire(tokens, x.view(-1, 1, 4), 1, "batchbald"),
        "wrapper": lambda: acquire(model, x, 1),
    }.items():
        with pytest.raises(CapsaError, match=message):
            call()
