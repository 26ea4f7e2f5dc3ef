"""A model with several heads gives what a wrapper for each would, in one pass."""

import copy
import functools
import pickle

import pandas
import pytest
import torch
from problems import Then, assert_same
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from capsa_like import (
    BootstrapWrapper,
    CapsaError,
    DropoutWrapper,
    EnsembleWrapper,
    LaplaceWrapper,
    MultiHead,
    compare,
    load,
    wrap,
)


class Net(nn.Module):
    """Its later layers have the sizes of its early ones, which novelty tells apart by their order."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh()) for _ in range(3))
        self.kind = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(12, 3))
        self.size = nn.Linear(4, 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return {"kind": self.kind(x), "size": 2 * self.size(x.mean(2))}


def kind(result):
    return result["kind"]


def size(result):
    return result["size"]


PICKS, LOSSES = {"kind": kind, "size": size}, {"kind": nn.CrossEntropyLoss(), "size": nn.MSELoss()}


@torch.no_grad()
def problem(model=Net):
    model, x = model().eval(), torch.randn(120, 4, 3)
    return model, x, {"kind": model(x)["kind"].argmax(1), "size": model(x)["size"] + 0.1 * torch.randn(120, 1)}


def fitted(make=wrap, model=Net):
    model, x, y = problem(model)
    return make(model, output_fn=PICKS, loss=LOSSES).fit(x, y), model, x, y


@pytest.mark.parametrize(
    "make",
    [
        wrap,
        LaplaceWrapper,
        BootstrapWrapper,
        functools.partial(DropoutWrapper, p=0.1),
        functools.partial(LaplaceWrapper, layers="all"),
    ],
)
@pytest.mark.filterwarnings("ignore:p=0.1 is not used")  # by the head that has dropout
def test_each_head_is_as_if_wrapped_alone(make):
    model, x, y = problem()
    held_out = x[80:], {name: targets[80:] for name, targets in y.items()}
    wrapped = make(model, output_fn=PICKS, loss=LOSSES).fit(x[:80], {n: y[n][:80] for n in y}, validation=held_out)
    for name in PICKS:
        alone = make(model, output_fn=PICKS[name], loss=LOSSES[name])
        alone.fit(x[:80], y[name][:80], validation=(x[80:], y[name][80:]))
        assert len(wrapped(x[:0])[name]) == 0
        for rows in (x[:7], 3 * x[7:8], x[:7]):
            assert_same(wrapped(rows)[name], alone(rows))
            assert_close(wrapped(rows)[name].novelty, alone(rows).novelty)
        assert_same(wrapped.predict((x, y), batch_size=50)[name], alone.predict(x))


@pytest.mark.parametrize("make", [wrap, LaplaceWrapper, BootstrapWrapper])
def test_the_trunk_runs_once(make):
    model, x, y = problem()
    calls = []
    model.blocks[2][0].register_forward_hook(lambda *_: calls.append(1))
    wrapped = make(model, output_fn=PICKS, loss=LOSSES).fit(x, y)
    wrapped(x[:5]), calls.clear()
    wrapped(x[5:10])
    assert len(calls) == 1


def test_a_trunk_with_a_side_effect_runs_for_each_head():
    class Noting(nn.Linear):
        def forward(self, x):
            self.gain = x.square().mean((1, 2))[:, None]
            return super().forward(x)

    class Reading(Net):
        def __init__(self):
            super().__init__()
            self.first = Noting(3, 3)

        def forward(self, x):
            x = self.first(x)
            return super().forward(x * self.first.gain[..., None])

    wrapped, model, x, _ = fitted(LaplaceWrapper, Reading)
    model(x[:5])  # which leaves the right gain for the first call
    for rows in (x[:5], x[5:10]):
        assert_same(wrapped(rows)["size"], wrapped["size"](rows))


def test_forms_of_data_give_one_fit():
    wrapped, model, x, y = fitted(LaplaceWrapper)
    expected = wrapped(x)
    rows = [(x[row], {name: y[name][row] for name in y}) for row in range(120)]
    frame = pandas.DataFrame({name: targets.flatten().cpu() for name, targets in y.items()})
    for data in (
        (x, y),
        (x, frame),
        {"x": x, **y},
        {"x": x, "labels": y},
        ({"x": x}, y),
        DataLoader(rows, 50),
        [(x, y)],
    ):
        results = wrapped.fit(data).predict(data)
        for name in y:
            assert_same(results[name], expected[name].cpu())


def test_it_is_saved_copied_and_nested(tmp_path):
    wrapped, model, x, y = fitted()
    wrapped.save(tmp_path / "file")
    blank = wrap(model, output_fn=PICKS, loss=LOSSES)
    blank.load_state_dict(wrapped.state_dict())
    nested = wrap(LaplaceWrapper(model, output_fn=PICKS, loss=LOSSES)).fit(x, y)
    copies = copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)).fit(x, y)
    for other in (load(tmp_path / "file", model, output_fn=PICKS, kind=MultiHead), blank, nested, *copies):
        for name in y:
            assert_same(other(x)[name], wrapped(x)[name])


def test_mistakes_are_named_and_a_failed_fit_changes_no_head(tmp_path):
    wrapped, model, x, y = fitted(LaplaceWrapper)
    before = wrapped(x)["kind"]
    wrapped.save(tmp_path / "file")
    for call, message in [
        (lambda: wrapped.fit(x, y["kind"]), "dict by head"),
        (lambda: wrapped.fit(x[:30], {"kind": y["kind"][:30]}), "dict by head"),
        (lambda: wrapped.fit(iter([(x, y)])), "only once"),
        (lambda: wrap(model, output_fn=kind).fit(x, y), "output_fn as a dict"),
        (lambda: wrapped.summary(), r"wrapped\['kind'\].summary"),
        (lambda: wrapped["sise"], "no head"),
        (lambda: wrap(model, output_fn=PICKS, loss={"sise": nn.MSELoss()}), "'sise'"),
        (lambda: EnsembleWrapper(model, output_fn=PICKS), "alone"),
        (lambda: MultiHead({"a": wrap(model), "b": wrap(Net())}), "another model"),
        (lambda: compare({"both": wrapped}, (x, y)), r"wrapped\['kind'\]"),
        (lambda: load(tmp_path / "file", model), "output_fn"),
        (lambda: load(tmp_path / "file", model, output_fn=PICKS, kind=LaplaceWrapper), "holds a MultiHead"),
    ]:
        with pytest.raises(CapsaError, match=message):
            call()
    assert_same(wrapped(x)["kind"], before)


def test_a_head_is_compared_on_its_own_targets_alone():
    wrapped, _, x, y = fitted(LaplaceWrapper)
    for targets in (y, y["size"]):
        assert compare({"size": wrapped["size"]}, (x, targets))["size"]["rmse"] == pytest.approx(0.1, rel=0.3)
    twins = LaplaceWrapper(nn.Linear(4, 3), output_fn={"most": torch.positive, "least": torch.negative})
    twins.fit(x[..., 0], labels := {"most": y["kind"], "least": 2 - y["kind"]})
    with pytest.raises(CapsaError, match="once for each head"):
        compare({name: twins[name] for name in twins}, (x[..., 0], labels))


def test_a_head_that_no_dropout_reaches_is_refused_or_gets_one():
    model, x, _ = problem()
    options = {"output_fn": size, "task": "regression", "noise_std": 1}
    with pytest.raises(CapsaError, match="no dropout.*before this output"):
        DropoutWrapper(model, **options)(x)
    features = []
    hook = model.size.register_forward_pre_hook(lambda _, args: features.append(args[0]))
    model(x)
    hook.remove()
    variance = (2 * model.size.weight * features[0]).square().sum(1, keepdim=True)  # times p / (1 − p), which is 1
    assert_close(DropoutWrapper(model, p=0.5, n_samples=2000, **options)(x).epistemic, variance, rtol=0.15, atol=0)


def test_predict_does_not_cut_a_sequence_into_batches():
    model = Then(nn.Sequential(nn.Dropout(), nn.RNN(2, 3)), lambda out: {"kind": out[0][-1], "size": out[1][0]})
    with pytest.raises(CapsaError, match="not on axis 0"):
        DropoutWrapper(model, output_fn=PICKS, task="classification").predict(torch.randn(200, 6, 2))
