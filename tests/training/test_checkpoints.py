import functools
import os

import pytest
import torch
from problems import assert_same, double_problem, one_epoch, problem
from test_training import Jittered, retrained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import CapsaError, CapsaWarning, EnsembleWrapper

pytestmark = pytest.mark.filterwarnings("ignore:.*clearly worse")


def files(folder):
    return {path.name: path.stat().st_mtime_ns for path in sorted(folder.iterdir())}


class Counted:
    """A training function that is interrupted after `limit` members."""

    def __init__(self, limit=None):
        self._limit, self._calls = limit, 0

    def __call__(self, member, loader):
        one_epoch(member, loader)
        if self._calls == self._limit:
            raise KeyboardInterrupt
        self._calls += 1


WRAPS = {
    "ensemble": lambda model, **options: EnsembleWrapper(model, n_members=4, **options),
    "bootstrap": lambda model, **options: retrained(model, n_members=4, **options),
    "grid": lambda model, **options: retrained(EnsembleWrapper(model, n_members=2, **options)),
}


@pytest.mark.parametrize("kind", WRAPS)
def test_an_interrupted_fit_resumes_to_the_unbroken_result(kind, tmp_path):
    model, x, y = problem()
    data, resumed = DataLoader(Jittered(x, y), 25, shuffle=True), Counted()
    expected = WRAPS[kind](model, train_fn=Counted()).fit(data).sample(x)
    with pytest.raises(KeyboardInterrupt):
        WRAPS[kind](model, train_fn=Counted(3), checkpoint_dir=tmp_path / "new").fit(data)
    assert len(files(tmp_path / "new")) == 3
    rebuilt = type(model)(3)  # as a new process would, with other random weights
    wrapped = WRAPS[kind](rebuilt, train_fn=resumed, checkpoint_dir=str(tmp_path / "new")).fit(data)
    assert torch.equal(wrapped.sample(x), expected) and resumed._calls == 1


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [True, False])
def test_a_write_that_fails_leaves_no_file_and_the_trainer_resumes(stacked, tmp_path, monkeypatch):
    model, x, y = problem()
    options = {"n_members": 4, "epochs": 2, "lr": 1e-3, "init": "trained"}
    data, wrapped = (x, y) if stacked else Jittered(x, y), retrained(model, checkpoint_dir=tmp_path, **options)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: len(files(tmp_path)) < 3 or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            wrapped.fit(data)
    assert list(files(tmp_path)) == ["member_0.safetensors", "member_1.safetensors"]
    assert torch.equal(wrapped.fit(data).sample(x), retrained(model, **options).fit(data).sample(x))


@pytest.mark.slow
def test_more_members_trains_only_the_new_ones_and_fewer_trains_none(tmp_path):
    model, x, y = double_problem()
    first = retrained(model, checkpoint_dir=tmp_path).fit(x, y).sample(x)
    before = files(tmp_path)
    assert_same(
        retrained(model, n_members=3, checkpoint_dir=tmp_path).fit(x, y)(x), retrained(model, n_members=3).fit(x, y)(x)
    )
    assert files(tmp_path).items() > before.items()
    in_training = []
    model.register_forward_hook(lambda module, *_: in_training.append(module.training))
    same_data = DataLoader(TensorDataset(x, y.int()), 128, shuffle=True)
    assert torch.equal(retrained(model, checkpoint_dir=tmp_path).fit(same_data).sample(x), first)
    assert in_training and not any(in_training)


def test_a_folder_from_another_fit_is_refused_and_left_alone(tmp_path):
    model, x, y = problem()
    model.body[0].requires_grad_(False)
    wrap = functools.partial(retrained, checkpoint_dir=tmp_path)
    wrap(model, epochs=10).fit(x, y)
    before, nudged, relabelled, (other, _, _) = files(tmp_path), x.clone(), y.clone(), problem()
    nudged[-1, 0] += 1e-3
    relabelled[40] = (y[40] + 1) % 3
    other.body[0].requires_grad_(False).bias += 1
    options = {"seed": 1, "epochs": 3, "lr": 0.1, "init": "trained", "weights": "multinomial", "train_fn": one_epoch}
    for name, value in options.items():
        with pytest.raises(CapsaError, match=f"but this fit has {name}="):
            wrap(model, **{name: value}).fit(x, y)
    for message, fit in {
        "batch_size=128": lambda: wrap(model).fit(x, y, batch_size=32),
        "components": lambda: EnsembleWrapper(model, checkpoint_dir=tmp_path).fit(x, y),
        "the inputs differ": lambda: wrap(model).fit(nudged, y),
        "the targets differ": lambda: wrap(model).fit(x, relabelled),
        "other data": lambda: wrap(model).fit(x[1:], y[1:]),
        "another model": lambda: wrap(other).fit(x, y),
        "its layers differ": lambda: wrap(nn.Sequential(model, nn.Tanh())).fit(x, y),
    }.items():
        with pytest.raises(CapsaError, match=message):
            fit()
    assert files(tmp_path) == before


def test_members_that_start_from_the_model_need_the_same_weights(tmp_path):
    model, x, y = problem()
    retrained(model, init="trained", checkpoint_dir=tmp_path).fit(x, y)
    with pytest.raises(CapsaError, match="another model"):
        retrained(type(model)(3), init="trained", checkpoint_dir=tmp_path).fit(x, y)


def test_an_augmentation_with_its_own_generator_does_not_prevent_resuming(tmp_path):
    model, x, y = problem()
    source = torch.Generator(x.device)

    class Unseeded(Jittered):
        def __getitem__(self, index):
            return x[index] + 1e-3 * torch.rand((), generator=source), self.y[index]

    wrapped = retrained(model, epochs=1, checkpoint_dir=tmp_path)
    assert torch.equal(wrapped.fit(Unseeded(x, y)).sample(x), wrapped.fit(Unseeded(x, y)).sample(x))
    with pytest.raises(CapsaError, match="the targets differ"):
        wrapped.fit(Unseeded(x, y.flip(0)))


class Recipe:
    def __init__(self, lr):
        self.lr = lr

    def __call__(self, member, loader, **settings):
        one_epoch(member, loader)


class Edited(Recipe):
    def __call__(self, member, loader, **settings):
        one_epoch(member, list(loader))


Edited.__name__ = Recipe.__name__
EDITS = {
    "function": (
        lambda member, loader: one_epoch(member, loader),
        lambda member, loader: None,
    ),
    "object": (Recipe(0.1), Edited(0.1)),
    "method": (Recipe(0.1).__call__, Edited(0.1).__call__),
    "partial": (functools.partial(Recipe(0.1), steps=2), functools.partial(Edited(0.1), steps=2)),
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edited_train_fn_is_reported(kind, tmp_path):
    (model, x, y), (before, after) = problem(), EDITS[kind]
    retrained(model, train_fn=before, checkpoint_dir=tmp_path).fit(x, y)
    with pytest.warns(CapsaWarning, match="changed: the source of train_fn"):
        retrained(model, train_fn=after, checkpoint_dir=tmp_path).fit(x, y)


def test_a_setting_of_train_fn_or_of_the_model_is_named_when_it_changes(tmp_path):
    model, x, y = problem()
    model.hparams, model.temperature = {"decay": 1}, 1.0
    for _ in range(2):
        retrained(model, train_fn=Recipe(0.1), checkpoint_dir=tmp_path).fit(x, y)
    model.hparams, model.temperature = {"decay": 2}, 2.0
    with pytest.warns(CapsaWarning, match="changed: hparams.decay, model.temperature, train_fn.lr"):
        retrained(model, train_fn=Recipe(0.2), checkpoint_dir=tmp_path).fit(x, y)


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_corrupted_file_is_named(tmp_path, length):
    model, x, y = problem()
    wrapped, path = retrained(model, epochs=1, checkpoint_dir=tmp_path), tmp_path / "member_1.safetensors"
    expected = wrapped.fit(x, y)(x)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CapsaError, match="member_1.safetensors is corrupted"):
        wrapped.fit(x, y)
    path.unlink()
    assert_same(wrapped.fit(x, y)(x), expected)


def test_a_folder_that_cannot_be_written_is_refused_before_training(tmp_path):
    model, x, y = problem()
    (tmp_path / "file").touch()
    with pytest.raises(CapsaError, match="cannot be written"):
        retrained(model, train_fn=lambda *_: 1 / 0, checkpoint_dir=tmp_path / "file").fit(x, y)
