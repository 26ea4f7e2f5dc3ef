"""Every public tool on every wrapper: each pair works, or is refused with a stated reason."""

import copy
import io
import json
import pickle

import pytest
import torch
from matplotlib.figure import Figure
from problems import TRAINING, WRAPPERS, assert_same, innermost, new_rows, problem, quietly
from torch.testing import assert_close

import capsa_like
from capsa_like import CalibrationWrapper, CapsaError, NoveltyWrapper, wrap


def around(kind):
    return lambda model: wrap(WRAPPERS[kind](model))


KINDS = WRAPPERS | {"novelty": NoveltyWrapper, "calibration": CalibrationWrapper, "wrap": wrap}
KINDS |= {f"wrap({kind})": around(kind) for kind in WRAPPERS if kind not in ("laplace", "probit", "influence in all")}
BARE = ("novelty", "calibration")
LAPLACES = ("laplace", "probit", "network", "nested", "wrap")
BOOTSTRAPS = ("bootstrap", "retrained", "influence", "influence in all")
TOOLS = {}


def tool(refuses=lambda kind: False, reason=""):
    """`refuses` is asked of the kind of wrapper, without any `wrap` around it."""
    return lambda function: TOOLS.setdefault(function.__name__, (function, refuses, reason))


class Case:
    def __init__(self, kind, task, folder, axes):
        (model, *self.train), self.held_out = problem(task), new_rows(task, 60)
        self.x, self.y = new_rows(task, 120, seed=3)
        self.wrapped = quietly(KINDS[kind](model).fit, *self.train, validation=self.held_out)
        self.out, self.classes = self.wrapped(self.x), task == "classification"
        self.folder, self.axes = folder, axes


@tool()
def predict_and_cat(case):
    assert_same(case.wrapped.predict(case.x, batch_size=70), case.out)
    assert_same(capsa_like.cat([case.out[:50], case.out[50:]]), case.out)


@tool()
def convert(case):
    assert len(case.out.to_frame()) == len(case.out.numpy()) == len(json.loads(json.dumps(case.out.to_dict()))["total"])
    torch.save(case.out, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), case.out, tolerance=0)


@tool()
def sample(case):
    assert case.wrapped.sample(case.x[:3]).shape[-2:] == case.out.prediction[:3].shape


@tool()
def evaluate_and_compare(case):
    metrics = capsa_like.evaluate(case.out, case.y, case.wrapped(5 * case.x[:20]), per_class=True)
    report = capsa_like.compare({"it": case.wrapped}, (case.x, case.y), 5 * case.x[:20])
    assert report["it"]["nll"] == pytest.approx(metrics["nll"], rel=1e-3)


@tool(lambda kind: kind in BARE, "no epistemic")
def acquire(case):
    for strategy in ("power", "bald", "batchbald", "epig"):
        assert len(capsa_like.acquire(case.wrapped, case.x[:12], 3, strategy).unique()) == 3


@tool(lambda kind: kind in (*BARE, *TRAINING, "dropout", "listed"), "curvature of one model")
def attribute(case):
    shares = capsa_like.attribute(case.wrapped, case.x[:2], tuple(case.train))
    assert_close(shares.sum(1), torch.ones(2, device="cpu"))
    assert_close(capsa_like.top_attributions(case.wrapped, case.x[:2], tuple(case.train), 3)[0], shares.topk(3).values)


@tool()
def rules(case):
    abstention = capsa_like.AbstentionRule(max_error=0.5, tolerance=None if case.classes else 3.0)
    for rule in (abstention, capsa_like.ConformalRule(coverage=0.9)):
        quietly(rule.fit, case.out, case.y)(case.out)
        assert rule.summary()
    assert capsa_like.NoveltyRule(0.1).fit(case.out)(case.out).shape == (120,)


@tool()
def monitor(case):
    monitor = capsa_like.DriftMonitor().fit(case.out)
    monitor.update(case.wrapped(case.held_out[0][:10] + 0.1))
    capsa_like.plot_drift(monitor, ax=case.axes[0])


@tool()
def plots(case):
    capsa_like.plot_reliability(case.out, case.y, ax=case.axes[1])
    capsa_like.plot_risk_coverage(case.out, case.y, ax=case.axes[1])
    capsa_like.plot_decomposition(case.out, ax=case.axes[2])
    if not case.classes:
        capsa_like.plot_bands(case.x[:, 0], case.out, case.y, output=0, ax=case.axes[1])
    capsa_like.plot_histograms(case.out, case.out[:20], ax=case.axes[3])


@tool()
def save_and_copy(case):
    case.wrapped.save(path := case.folder / "wrapper")
    loaded = capsa_like.load(path, innermost(case.wrapped))
    for other in (loaded, copy.deepcopy(case.wrapped), pickle.loads(pickle.dumps(case.wrapped))):
        assert_same(other(case.x[:4]), case.out[:4])


@tool()
def as_model(case):
    logits = case.wrapped.as_model(with_uncertainty=True)(case.x[:4])
    assert_same(logits.uncertainty, case.out[:4])
    assert_close(logits.softmax(1) if case.classes else logits, case.out.prediction[:4], rtol=1e-3, atol=1e-4)


@tool(lambda kind: kind not in LAPLACES, "LaplaceWrapper")
def covariance(case):
    outputs = case.out.prediction.shape[1]
    assert case.wrapped.covariance(case.x[:4]).shape[-3:] == (4, outputs, outputs)


@tool(lambda kind: kind not in LAPLACES or kind == "nested", "LaplaceWrapper|has members")
def log_evidence(case):
    assert case.wrapped.log_evidence_ < 0


@tool(lambda kind: kind not in (*LAPLACES, *BOOTSTRAPS) or kind == "retrained", "LaplaceWrapper|no prior")
def prior_precision(case):
    assert case.wrapped.prior_precision_.min() >= 0


@tool(lambda kind: kind not in BOOTSTRAPS, "BootstrapWrapper")
def example_weights(case):
    assert case.wrapped.example_weights_.shape[-1] == len(case.train[0])


@tool()
def describe(case):
    assert repr(case.wrapped) and (case.wrapped.noise_std_ is None) == case.classes


@pytest.fixture(scope="module")
def axes():
    """Made once and never drawn, since new axes take longer than all that is plotted on them."""
    return Figure().subplots(1, 4)


# The kinds take turns at the two tasks, and `wrap` itself gets both.
CASES = [(name, ("classification", "regression")[number % 2]) for number, name in enumerate(KINDS)]
CASES = list(dict.fromkeys([*CASES, ("wrap", "classification"), ("wrap", "regression")]))


@pytest.mark.parametrize(("name", "task"), CASES)
def test_every_tool_works_or_says_why_not(name, task, tmp_path, axes):
    case, kind = Case(name, task, tmp_path, axes), name.removeprefix("wrap(").removesuffix(")")
    for function, refuses, reason in TOOLS.values():
        if refuses(kind):
            with pytest.raises(CapsaError, match=reason):
                function(case)
        else:
            function(case)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["network", "listed"])
def test_export_takes_what_wrap_returns(kind, tmp_path):
    """A trace takes seconds, so `tests/deployment` has the other wrappers."""
    case = Case(f"wrap({kind})", "classification", tmp_path, None)
    if kind == "network":
        with pytest.raises(CapsaError, match="exported only on a linear last layer"):
            case.wrapped.export(case.x[:4])
    else:
        assert_same(case.wrapped.export(case.x[:4]).module()(case.x), case.out)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("laplace", ("prior_precision_", "log_evidence_", "n_samples")),
        ("influence", ("prior_precision_", "example_weights_")),
    ],
)
def test_wrap_has_the_fitted_attributes_of_the_wrapper_inside(kind, names):
    model, x, y = problem()
    alone, around_it = WRAPPERS[kind](model).fit(x, y), wrap(WRAPPERS[kind](model)).fit(x, y)
    for name in names:
        assert_close(getattr(around_it, name), getattr(alone, name))
    assert_close(*(capsa_like.attribute(wrapped, x[:2], (x, y)) for wrapped in (around_it, alone)))
