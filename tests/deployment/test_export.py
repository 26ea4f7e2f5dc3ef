"""Exported programs, ONNX Runtime and `torch.compile`, against the wrapper's own call."""

import copy
import functools

import onnxruntime
import pytest
import torch
from problems import WRAPPERS, Then, assert_same, in_turn, listed, new_rows, problem, staged
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from zoo import ZOO

from capsa_like import CapsaError, DropoutWrapper, EnsembleWrapper, LaplaceWrapper, NotFittedError, NoveltyWrapper

pytestmark = pytest.mark.slow


def in_onnx(program):
    session = onnxruntime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())

    def run(*args, **kwargs):
        feeds = zip(session.get_inputs(), tree_leaves((args, kwargs)), strict=True)
        return list(map(torch.tensor, session.run(None, {one.name: x.cpu().numpy() for one, x in feeds})))

    return run


def check(wrapped, args, kwargs=None, *, onnx=True):
    """At two other numbers of rows than the example's."""
    program = wrapped.export(*args, **(kwargs or {}))
    module, run = program.module(), in_onnx(program) if onnx else None
    for rows in ([1], [0, 1, 1, 0, 1, 0, 0, 1, 1]):
        positional, named = tree_map(lambda x, rows=rows: x[rows], (args, kwargs or {}))
        out, expected = module(*positional, **named), wrapped(*positional, **named)
        assert_same(out, expected)
        assert out.fit_id == expected.fit_id
        if run:
            assert_close(run(*positional, **named), tree_leaves(expected), rtol=0, atol=1e-4)
    return program


KINDS = WRAPPERS | {
    "dropout": functools.partial(DropoutWrapper, n_samples=3),
    "two levels": lambda model: DropoutWrapper(listed(model), n_samples=2),
}


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("probit", "multilabel"),
        ("two levels", "heteroscedastic"),
    ],
)
def test_onnx_runtime_matches(kind, task):
    model, x, y = problem(task)
    check(KINDS[kind](model).fit(x, y), (x[:4],))


@pytest.mark.parametrize(
    ("kind", "task", "method"),
    [("laplace", "classification", "neighbours"), ("dropout", "regression", "noise")],
)
def test_stages_are_exported(kind, task, method):
    model, x, y = problem(task)
    check(staged(KINDS[kind](model), method).fit(x, y, validation=new_rows(task)), (x[:4],))


def test_early_layers_are_exported():
    case, ids = ZOO["hf_sequence"](), torch.randint(7, (60, 5))
    wrapped = NoveltyWrapper(case.model).fit({"input_ids": ids, "attention_mask": ids > 0})
    check(wrapped, (), case.new_kwargs, onnx=False)
    x, cnn = torch.randn(60, 2, 8, 8), nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 3))
    check(NoveltyWrapper(cnn).fit(x), (x[:4],))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("laplace", "temperature"),
        ("bootstrap", "segmentation"),
        ("influence", "lstm"),
        ("dropout", "encoder_time_first"),
        ("listed", "encoder_padded"),
    ],
)
def test_other_kinds_of_model(kind, name):
    case = ZOO[name]()
    check(KINDS[kind](case.model, **case.options).fit(case.batches()), case.new_args, case.new_kwargs, onnx=False)


def test_a_tiny_information_keeps_its_digits_in_onnx():
    model, x, _ = problem()
    other = copy.deepcopy(model)
    other.head.bias.data[0] += 2e-3
    wrapped = EnsembleWrapper([model, other])
    expected = wrapped(x).epistemic
    assert expected.max() < 1e-6
    assert_close(in_onnx(wrapped.export(x[:1]))(x)[4], expected, rtol=0.01, atol=1e-10)


def test_a_program_is_saved_and_outlives_changes_to_the_model(tmp_path):
    model, x, y = problem()
    wrapped = LaplaceWrapper(model).fit(x, y)
    expected, program = wrapped(x), wrapped.export(x[:2])
    assert_same(wrapped(x), expected, tolerance=0)
    model.head.weight.data *= 2
    torch.export.save(program, tmp_path / "program.pt2")
    assert_same(torch.export.load(tmp_path / "program.pt2").module()(x), expected)


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (lambda z: z if z.sum() > -1e9 else -z, "branch on values"),
        (lambda z: z.view(len(z), -1), "fixes the number of rows"),
        (lambda z: z if z.shape[0] < 100 else 2 * z, "differs from the wrapper on 129"),
    ],
)
def test_a_model_that_no_trace_can_follow_is_refused(tail, cause):
    net, x, _ = problem()
    with pytest.raises(CapsaError, match=cause):
        DropoutWrapper(Then(net, tail), n_samples=2).export(x[:3])


def test_compiled_wrappers_do_not_share_a_graph_and_keep_their_gradients():
    model, x, y = problem()
    for prior in (1, 100):
        wrapped = LaplaceWrapper(model, prior_precision=prior).fit(x, y)
        compiled = torch.compile(wrapped, backend="aot_eager")
        assert_same(compiled(x), wrapped(x), tolerance=0)
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(call(x).total.sum(), x) for call in (compiled, wrapped)))


def test_what_cannot_be_exported_says_so():
    (model, x, y), case = problem(), ZOO["cross_attention"]()
    with pytest.raises(NotFittedError):
        LaplaceWrapper(model).export(x)
    mistakes = {
        "linear last layer": functools.partial(LaplaceWrapper(model, layers="all").fit(x, y).export, x),
        "an example": DropoutWrapper(model).export,
        "told apart": functools.partial(case.on_new, DropoutWrapper(case.model, **case.options).export),
        r"wrapped.export\(": functools.partial(torch.export.export, DropoutWrapper(model), (x,)),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(CapsaError, match=cause):
            mistake()


@pytest.mark.parametrize(("kind", "enclosed"), in_turn(WRAPPERS, [False, True]))
def test_compiling_changes_no_value(kind, enclosed):
    model, x, y = problem()
    wrapped = WRAPPERS[kind](model).fit(x, y)
    torch.compiler.reset()
    compiled = torch.compile(nn.Sequential(wrapped) if enclosed else wrapped, fullgraph=True, backend="aot_eager")
    for rows in (x, x[:3]):
        assert_same(compiled(rows), wrapped(rows), tolerance=1e-5)
    model.head.bias.data += 1
    with pytest.raises(NotFittedError):
        compiled(x)
