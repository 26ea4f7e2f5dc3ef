import copy
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from problems import TASKS, problem, quietly
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate

from capsa_like import CapsaError, CapsaWarning, EnsembleWrapper, NotFittedError
from capsa_like._sampling.ensemble import TrainedEnsemble


def test_a_list_matches_a_plain_loop():
    members = [nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, size), nn.Linear(size, 3)) for size in (2, 5, 9)]
    x = torch.randn(6, 4)
    logits = torch.stack([member(x.clone()) for member in members]).detach()
    p, wrapped = logits.double().softmax(-1), EnsembleWrapper(members)
    assert_close(wrapped.sample(x), logits)
    assert_close(wrapped(x).epistemic, (p * (p / p.mean(0)).log()).sum(-1).mean(0).float())


def test_heteroscedastic_members_average_their_variances():
    model, x, _ = problem("heteroscedastic")
    other = type(model)(1, variance=True).eval()
    out = EnsembleWrapper([model, other], task="heteroscedastic")(x)
    assert_close(out.aleatoric, (model(x)[1] + other(x)[1]) / 2)
    assert_close(out.epistemic, (model(x)[0] - other(x)[0]).square() / 4)


@pytest.mark.parametrize(("classes", "loss"), [(True, F.cross_entropy), (False, F.mse_loss)])
def test_the_trainer_is_adam_on_the_likelihood(classes, loss, monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(30, 4)
    y = torch.randint(3, (30,)) if classes else torch.randn(30, 3)
    wrapped = EnsembleWrapper(model, n_members=2, init="trained", epochs=7, lr=0.01)
    with pytest.raises(CapsaError, match='came out the same.*init="fresh"'):  # a full batch leaves no randomness
        wrapped.fit(x, y)
    monkeypatch.setattr(TrainedEnsemble, "_require_members_differ", lambda *_: None)
    draws = wrapped.fit(x, y).sample(x)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(7):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    assert_close(draws[0], model(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", TASKS)
def test_fresh_members_learn_the_task_and_differ(task):
    model, x, y = problem(task)
    draws = EnsembleWrapper(model, n_members=2, epochs=40, lr=0.02).fit(x, y).sample(x)
    expected = model(x)[0] if task == "heteroscedastic" else model(x)
    assert 0.01 < (draws[0] - draws[1]).std() < 0.5 * expected.std()
    assert torch.stack([draws.mean(0).flatten(), expected.flatten()]).corrcoef()[0, 1] > 0.9


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_undertrained_members_are_reported(task):
    model, x, y = problem(task)
    with pytest.warns(CapsaWarning, match="clearly worse.*epochs"):
        EnsembleWrapper(model, epochs=1).fit(x, y, validation=(x, 2 * y) if task == "regression" else None)


def test_fresh_members_owe_nothing_to_the_trained_weights():
    x, y = torch.randn(20, 3, 4), torch.randint(2, (20,))

    def draws():
        layers = (
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
            nn.BatchNorm1d(3),
            nn.Flatten(),
            nn.Linear(12, 2),
        )
        model = nn.Sequential(*layers)
        for tensor in model.state_dict().values():
            tensor += torch.randint_like(tensor, 3)
        return quietly(EnsembleWrapper(model, n_members=2, epochs=1).fit, x, y).sample(x)

    assert torch.equal(draws(), draws())


COMPUTED = {
    "weight_norm": parametrizations.weight_norm,
    "weight_norm as a hook": nn.utils.weight_norm,
    "weight_norm over all axes": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "pruned": lambda layer: prune.identity(layer, "weight"),
    "no inverse": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Identity()),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*clearly worse")
@pytest.mark.parametrize("kind", COMPUTED)
def test_a_computed_weight_starts_as_the_plain_one_would(kind):
    x, y = torch.randn(20, 4), torch.randint(3, (20,))
    models = nn.Linear(4, 3), COMPUTED[kind](nn.Linear(4, 3))
    assert_close(*(EnsembleWrapper(model, n_members=2, epochs=1, lr=1e-9).fit(x, y).sample(x) for model in models))


def test_fresh_members_leave_a_weight_that_a_hook_computes_alone():
    """Until its first call, this layer's `weight` shares its memory with the parameter behind it."""
    model, x, y = nn.utils.spectral_norm(nn.Linear(4, 3)), torch.randn(20, 4), torch.randint(3, (20,))
    before = copy.deepcopy(model.state_dict())
    quietly(EnsembleWrapper(model, n_members=2, epochs=1).fit, x, y)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_frozen_parts_stay_frozen_and_are_not_stored_again():
    model, x, y = problem()
    model.body.requires_grad_(False)
    wrapped = quietly(EnsembleWrapper(model, n_members=2, epochs=2).fit, x, y)
    features = F.pad(model.body(x), (0, 1), value=1.0).double()
    draw = wrapped.sample(x)[1].double()
    assert_close(features @ torch.linalg.lstsq(features, draw).solution, draw, atol=1e-5, rtol=0)
    stored = wrapped._estimator.fit.state.members.tensors
    assert list(map(sorted, stored)) == [["head.bias", "head.weight"]] * 2


@pytest.mark.slow
def test_a_weighted_sampler_is_drawn_again_in_every_epoch():
    model, x, y = problem()
    seen = set()

    def collate(examples):
        seen.update(row[0].item() for row, _ in examples)
        return default_collate(examples)

    sampler = WeightedRandomSampler(torch.ones(len(x)), len(x))
    loader = DataLoader(TensorDataset(x, y), 97, sampler=sampler, collate_fn=collate)
    EnsembleWrapper(model, init="trained", epochs=12, lr=1e-3).fit(loader)
    assert len(seen) == len(x)


def test_a_parameter_that_nothing_resets_is_named():
    model, x, y = problem()
    model.spare = nn.Parameter(torch.ones(2))
    with pytest.warns(CapsaWarning) as caught:
        EnsembleWrapper(model, n_members=2, epochs=1).fit(x, y)
    assert "['spare']" in str(caught[0].message)


def test_a_member_that_diverges_is_named():
    model, x, y = problem("regression")
    with pytest.raises(CapsaError, match="Member 0 diverged"):
        EnsembleWrapper(model, lr=1e30).fit(x, y)


def test_members_that_are_one_model_are_refused():
    model, x, _ = problem()
    for others in ([], [type(model)(3).eval()]):
        with pytest.raises(CapsaError, match="same outputs"):
            EnsembleWrapper([*others, model, copy.deepcopy(model)])(x)


def test_mistakes():
    model, x, y = problem()
    with pytest.raises(NotFittedError):
        EnsembleWrapper(model)(x)
    with pytest.raises(CapsaError, match="at least two"):
        EnsembleWrapper([model])
    with pytest.raises(CapsaError, match="nn.Module"):
        EnsembleWrapper([model, "model.pt"])
    with pytest.raises(CapsaError, match="epochs"):
        EnsembleWrapper([model, model], epochs=3)
    with pytest.raises(CapsaError, match=r"\(97, 3\), \(97, 2\)"):
        EnsembleWrapper([model, nn.Linear(4, 2)])(x)
    with pytest.raises(CapsaError, match="from_logits"):
        EnsembleWrapper([model, nn.Sequential(model, nn.Softmax(-1))]).fit(x, y)
    with pytest.raises(CapsaError, match="requires_grad_"):
        EnsembleWrapper(copy.deepcopy(model).requires_grad_(False)).fit(x, y)


class Counted(nn.Linear):
    calls: ClassVar[list] = []
    gain = 1.0

    def forward(self, x):
        self.calls.append(len(x))
        return self.gain * super().forward(x)


class Steering(nn.Sequential):
    """Sets the shared layer's gain to its own, as one would choose an adapter."""

    def forward(self, x):
        self[0].gain = self.gain
        return super().forward(x)


@pytest.mark.parametrize("kind", [nn.Sequential, Steering])
def test_listed_members_run_a_shared_trunk_once_unless_they_steer_it(kind):
    trunk, x = Counted(4, 6, bias=False), torch.randn(5, 4)
    members = [kind(trunk, nn.ReLU(inplace=True), nn.Linear(6, 3)) for _ in range(3)]
    for number, member in enumerate(members):
        member.gain = 1.0 + number
    wrapped = EnsembleWrapper(members)
    wrapped(torch.zeros_like(x)), wrapped(x)
    Counted.calls.clear()
    draws = wrapped.sample(2 * x)
    assert len(Counted.calls) == (3 if kind is Steering else 1)
    assert_close(draws, torch.stack([member(2 * x) for member in members]))
    members[1][0] = nn.Linear(4, 6)
    assert_close(wrapped.sample(x), torch.stack([member(x) for member in members]))
