"""`wrap`, and what calibration and novelty share: the contract, the data that they take, and nesting."""

import functools
import pickle

import pytest
import torch
from problems import TASKS, WRAPPERS, assert_same, in_turn, innermost, new_rows, problem, quietly, staged
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, TensorDataset
from zoo import ZOO
from zoo_case import main_output
from zoo_runner import on_every_case

import capsa_like as cl
from capsa_like._runtime import budgets
from capsa_like.testing import check_wrapper


def fitted(wrapped, task="classification"):
    return wrapped.fit(*problem(task)[1:], validation=new_rows(task))


@pytest.mark.slow
def test_the_public_checks():
    check_wrapper(cl.wrap)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "method"), [("classification", "neighbours"), ("regression", "noise")])
def test_the_public_checks_with_features_in_use(task, method):
    check_wrapper(lambda model: staged(cl.LaplaceWrapper(model), method), problem(task))


ORDERS = [
    (cl.NoveltyWrapper, cl.CalibrationWrapper, cl.LaplaceWrapper),
    (cl.CalibrationWrapper, cl.LaplaceWrapper, cl.NoveltyWrapper),
]


@pytest.mark.parametrize(("task", "order"), in_turn(TASKS, ORDERS))
def test_wrap_is_the_three_wrappers(task, order):
    (model, x, _), (outer, middle, inner) = problem(task), order
    wrapped = fitted(cl.wrap(model), task)
    out = wrapped(x)
    assert_same(out, fitted(outer(middle(inner(model))), task)(x), tolerance=0)
    assert out.novelty.shape == (len(x),) and (out.epistemic > 0).all() and wrapped(x[:0]).novelty.shape == (0,)
    assert f"calibration: {wrapped.method_}" in repr(wrapped) and "cross-validation on 200" in wrapped.summary()


def test_novelty_follows_its_rows_everywhere():
    model, x, _ = problem()
    wrapped = fitted(cl.wrap(model))
    out = wrapped(x)
    for copy in (wrapped.predict(x, batch_size=10), tree_map(torch.clone, out), pickle.loads(pickle.dumps(out))):
        assert_same(copy, out)
    assert_close(out[3:6].to(torch.float64).novelty, out.novelty[3:6].double())
    assert fitted(cl.LaplaceWrapper(model))(x).novelty is None


@pytest.mark.parametrize("kind", WRAPPERS)
def test_stages_go_around_every_wrapper(kind, tmp_path):
    model, x, y = problem()
    wrapped = fitted(staged(WRAPPERS[kind](model), "neighbours"))
    inner, out = WRAPPERS[kind](model).fit(x, y), wrapped(x)
    again = cl.decompose(wrapped.sample(x), sources=list(out.components))
    assert list(out.components) == list(inner(x).components) and not torch.allclose(out.logits, inner(x).logits)
    assert_close(out.prediction, again.prediction, atol=0.08 if "posterior" in out.components else 1e-5, rtol=0)
    assert_same(wrapped(x[5:7]), out[5:7])
    wrapped.save(tmp_path / "file")
    assert_same(cl.load(tmp_path / "file", innermost(wrapped))(x), out, tolerance=0)
    passes = []
    model.body[0].register_forward_hook(lambda *_: passes.append(1))
    inner(x), wrapped(x)  # each first checks that the hook changes nothing
    passes.clear()
    inner(x)
    alone = len(passes)
    wrapped(x)
    assert len(passes) == 2 * alone + (kind not in ("laplace", "probit", "bootstrap", "influence"))


@pytest.mark.parametrize("kind", ["laplace", "dropout", "nested"])
def test_chunks_and_groups_of_rows_get_their_own_evidence(kind, monkeypatch):
    x, wrapped = new_rows(count=30)[0], fitted(staged(WRAPPERS[kind](problem()[0]), "neighbours"))
    expected = wrapped(x)
    for name in ("LARGE_CHUNK", "CPU_DROPOUT_ROWS", "DROPOUT_PASS"):
        monkeypatch.setattr(budgets, name, 200)
    assert_same(wrapped(x), expected)


# The stages see a model only through its inputs, its early layers, its head and its outputs, in which these differ.
STAGED_MODELS = ["branches", "conv3d", "group_norm", "encoder_time_first", "cross_attention", "gru", "called_twice"]
STAGED_MODELS += ["spectral_norm", "auxiliary_head", "reshape", "hf_sequence", "hf_gpt2", "compiled", "bfloat16"]
STAGED_MODELS += ["binary", "heteroscedastic"]


@pytest.mark.slow
@functools.partial(on_every_case, names=STAGED_MODELS)
def test_models_of_the_zoo(name, case):
    """On new rows of the same form."""

    def rows(count):
        picks = torch.randint(len(case.targets), (count,))

        def varied(x):
            picked = x[picks]
            if x.is_floating_point():
                return torch.randn_like(picked)
            return torch.randint_like(picked, 1, 7) * (picked > 0) if x.ndim == 2 and x.max() > 1 else picked

        args, kwargs = tree_map(varied, (case.args, case.kwargs))
        return {**kwargs, "labels": case.targets[picks]} if kwargs else (*args, case.targets[picks])

    wrapped = quietly(cl.wrap(case.model, **case.options).fit, [rows(40), rows(30)], validation=[rows(40)])
    out, bare = map(case.on_new, (wrapped, quietly(cl.NoveltyWrapper(case.model, **case.options).fit, [rows(40)])))
    assert out.novelty.shape == (4,) and out.novelty.isfinite().all() and out.total.isfinite().all()
    args, kwargs = tree_map(lambda x: x[2:], (case.new_args, case.new_kwargs))
    assert_same(wrapped(*args, **kwargs), out[2:], tolerance=1e-4 if case.dtype.itemsize > 2 else 0.05)
    assert not bare.components["model"].any()
    if case.task == "classification":
        expected = main_output(case.on_new(ZOO[name]().inner)).float().softmax(case.class_dim)
        assert_close(bare.prediction.float(), expected, atol=1e-4, rtol=0)


def test_a_fitted_wrapper_inside_keeps_its_fit():
    model, x, y = problem()
    trainings = []

    def train(member, _):
        trainings.append(member.load_state_dict(model.state_dict()))
        member.head.bias.data[0] += len(trainings)

    ensemble = cl.EnsembleWrapper(model, n_members=2, train_fn=train)
    quietly(ensemble.fit, x, y)
    calibrated = cl.CalibrationWrapper(ensemble, method="temperature").fit(validation=new_rows())
    out = cl.NoveltyWrapper(calibrated).fit(x)(x)
    assert len(trainings) == 2 and out.logits.equal(calibrated(x).logits) and out.novelty is not None


def test_after_new_weights_the_wrapper_inside_is_fitted_again():
    model, x, y = problem()
    wrapped = cl.NoveltyWrapper(cl.LaplaceWrapper(model).fit(x, y))
    model.head.weight.data *= 2
    assert_same(wrapped.fit(x, y)(x), cl.NoveltyWrapper(cl.LaplaceWrapper(model)).fit(x, y)(x))


def test_wrap_uses_what_it_is_given():
    model, x, y = problem()
    plain = cl.LaplaceWrapper(model).fit(x, y)(x)
    for arguments in ({"data": x}, {"data": x, "targets": y}, {"data": x, "validation": new_rows()[0]}):
        wrapped = cl.wrap(model).fit(**arguments)
        assert wrapped.method_ is None and "left out" in repr(wrapped) and "left out" in wrapped.summary()
        assert_close(wrapped(x).epistemic, plain.epistemic)
    for arguments in ({}, {"data": x}):
        assert cl.wrap(model).fit(**arguments, validation=new_rows()).method_ is not None
    with pytest.raises(cl.CapsaError, match="validation="):
        cl.CalibrationWrapper(model).fit(x, y)
    with pytest.raises(cl.CapsaError, match="no targets"):
        cl.CalibrationWrapper(model).fit(x, y, validation=new_rows()[0])
    with pytest.raises(cl.CapsaError, match="no data"):
        cl.wrap(model).fit()


@pytest.mark.parametrize("layers", ["last", "all"])
@pytest.mark.parametrize("task", ["classification", "binary", "multilabel", "heteroscedastic"])
def test_laplace_needs_no_targets(task, layers):
    model, x, y = problem(task)
    wrap = functools.partial(cl.LaplaceWrapper, model, task=task, layers=layers)
    wrapped = wrap().fit(DataLoader(TensorDataset(x), 32, shuffle=True))
    assert_same(wrapped(x), wrap().fit(x, y)(x))
    with pytest.raises(cl.CapsaError, match="with targets"):
        _ = wrapped.log_evidence_


def test_what_needs_targets_says_so():
    model, x, y = problem()
    for wrapped in (cl.BootstrapWrapper(model), cl.LaplaceWrapper(model, loss=nn.CrossEntropyLoss(torch.rand(3)))):
        with pytest.raises(cl.CapsaError, match="no targets"):
            wrapped.fit(x)
    for batches in ([(x,), (x, y)], [(x, y), (x,)]):
        with pytest.raises(cl.CapsaError, match="targets in batch 1"):
            cl.LaplaceWrapper(model).fit(batches)


@pytest.mark.parametrize("layers", ["last", "all"])
def test_a_regression_takes_its_noise_from_whichever_rows_have_targets(layers):
    (model, x, y), held_out = problem("regression"), new_rows("regression")
    wrap = functools.partial(cl.LaplaceWrapper, model, layers=layers)
    assert_same(wrap().fit(x, validation=held_out)(x), wrap().fit(x, y, validation=held_out)(x))
    with pytest.raises(cl.CapsaError, match="noise needs some"):
        cl.wrap(model, task="regression").fit(x)


def test_novelty_alone_leaves_an_unknown_noise_as_nan():
    model, x, _ = problem("regression")
    wrapped = cl.NoveltyWrapper(model, task="regression").fit(x)
    out = wrapped(x)
    assert out.aleatoric.isnan().all() and out.novelty.isfinite().all() and "NaN" in wrapped.summary()
    assert_close(out.prediction, model(x).detach())
    assert cl.NoveltyRule().fit(wrapped(new_rows()[0]))(wrapped(50 * x)).all()


@pytest.mark.parametrize("kind", WRAPPERS)
def test_held_out_rows_alone(kind):
    model, held_out = problem("regression")[0], new_rows("regression")
    wrapped = WRAPPERS[kind](model)
    if kind in ("trained", "retrained", "nested"):
        with pytest.raises(cl.CapsaError, match="cannot stand in"):
            wrapped.fit(validation=held_out)
        return
    out = wrapped.fit(validation=held_out)(held_out[0])
    assert_close(((held_out[1] - out.prediction).square() / out.total).mean(0), torch.ones(2), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "wrap", [cl.wrap, cl.NoveltyWrapper, functools.partial(cl.CalibrationWrapper, method="temperature")]
)
def test_held_out_rows_must_be_enough_and_new(wrap):
    model, x, y = problem()
    with pytest.raises(cl.CapsaError, match="at least 20.*There are 19"):
        wrap(model).fit(x, y, validation=new_rows(count=19))
    order, (others, labels) = torch.randperm(len(x))[:40], new_rows(count=40)
    for held_out in ((x, y), (torch.cat([x[order], others]).double().cpu().numpy(), torch.cat([y[order], labels]))):
        with pytest.raises(cl.CapsaError, match="0% of the validation rows are in the training data"):
            wrap(model).fit(x, y, validation=held_out)


def test_rows_that_repeat_by_nature_are_not_taken_for_a_leak():
    (x, y), held_out = new_rows(count=600), new_rows(seed=3)
    wrapped = cl.wrap(problem()[0]).fit(x.sign(), y, validation=(held_out[0].sign(), held_out[1]))
    assert (wrapped(x.sign()).novelty > 3).float().mean() < 0.1


def test_batches_make_no_difference():
    (model, x, y), held_out = problem(), new_rows()
    loaders = [DataLoader(TensorDataset(*rows), 16, shuffle=True) for rows in ((x, y), held_out)]
    wrapped = staged(cl.LaplaceWrapper(model), "neighbours")
    assert_same(wrapped.fit(loaders[0], validation=loaders[1])(x), fitted(wrapped)(x), tolerance=1e-3)


def test_the_state_holds_no_row_and_is_bounded(monkeypatch):
    """The model's features are its inputs. Half of the rows are copies of one, and one class has a single row."""
    head, sizes = nn.Linear(16, 4), []
    monkeypatch.setattr(budgets, "MAX_CENTRES", 50)
    monkeypatch.setattr(budgets, "SKETCHED_ROWS", 100)
    for count in (300, 3000):
        x, held_out = torch.randn(count, 16), torch.randn(100, 16)
        y = torch.cat([torch.tensor([3]), x[1:, :3].argmax(1)])
        rows = [torch.cat([tensor, tensor[1:2].expand_as(tensor)]) for tensor in (x, y)]
        wrapped = quietly(staged(head, "neighbours").fit, *rows, validation=(held_out, held_out[:, :3].argmax(1)))
        calibration, novelty = wrapped._estimator.fit.stage_states
        bank, unit = calibration.correction.bank, nn.functional.normalize
        whitened = (unit(x - bank.feature_mean) - bank.unit_mean) @ bank.cosine_whitening
        assert (unit(x) @ novelty.reference.centres.T).max() < 0.97
        assert (unit(whitened) @ bank.centres.T).max() < 0.97
        assert bank.classes.tolist() == [0, 1, 2]
        sizes.append(wrapped.get_extra_state().numel())
    assert sizes[1] < 1.2 * sizes[0]


def test_a_bare_model_cannot_acquire():
    with pytest.raises(cl.CapsaError, match="no epistemic"):
        cl.acquire(fitted(cl.NoveltyWrapper(problem()[0])), problem()[1], 3)


@pytest.mark.parametrize(("task", "method"), [("classification", "neighbours"), ("regression", "noise")])
def test_no_tensor_is_made_on_the_default_device(task, method):
    (model, x, y), held_out = problem(task), new_rows(task)
    expected = staged(cl.LaplaceWrapper(model), method).fit(x, y, validation=held_out)(x)
    with torch.device("meta"):
        out = staged(cl.LaplaceWrapper(model), method).fit(x, y, validation=held_out)(x)
    assert_same(out, expected, tolerance=0)
