"""What an accelerator needs, checked on whatever device is at hand."""

import functools

import pytest
import torch
from accelerators import TF32, make_waiting_costly
from last_layers import CASES, SLOW, Model, data
from problems import TRAINING, WRAPPERS, Then, assert_same, problem, quietly
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import ZOO
from zoo_models import Net

from capsa_like import CalibrationWrapper, LaplaceWrapper, NoveltyWrapper

pytestmark = pytest.mark.slow

KINDS = WRAPPERS | {
    f"network, {curvature}": functools.partial(LaplaceWrapper, layers="all", curvature=curvature, link="probit")
    for curvature in ("ekfac", "diagonal", "full")
}


def fitted(kind, name):
    case = ZOO[name]()
    options = case.options | ({"p": 0.1} if kind == "dropout" and not case.dropout else {})
    return case, functools.partial(quietly, KINDS[kind](case.model, **options).fit, case.batches())


def meta_by_default(kind):
    if kind in TRAINING and torch.__version__ < "2.13":
        pytest.skip("this Adam counts its steps on the default device")
    return torch.device("meta")


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("laplace", "classification"),
        ("probit", "multilabel"),
        ("network", "classification"),
        ("bootstrap", "regression"),
        ("dropout", "multilabel"),
        ("trained", "classification"),
        ("listed", "regression"),
        ("retrained", "regression"),
        ("influence", "classification"),
        ("influence in all", "multilabel"),
        ("nested", "regression"),
        ("network, ekfac", "multilabel"),
        ("network, diagonal", "regression"),
        ("network, full", "classification"),
        ("laplace", "regression"),
        ("network", "regression"),
        ("bootstrap", "classification"),
    ],
)
def test_no_tensor_is_made_on_the_default_device(kind, task):
    """With "meta" as the default, a tensor that does not follow the model has no values."""
    model, x, y = problem(task)
    first, second = KINDS[kind](model), KINDS[kind](model)
    expected = first.fit(x, y, validation=(x, y))(x)
    with meta_by_default(kind):
        out, draws = second.fit(x, y, validation=(x, y))(x), second.sample(x)
    assert_same(out, expected, tolerance=0)
    assert torch.equal(draws, first.sample(x))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("laplace", "segmentation"),
        ("laplace", "tied_head"),
        ("network", "residual"),
        ("network", "encoder_padded"),
        ("network", "bare_parameters"),
        ("bootstrap", "temperature"),
        ("dropout", "lstm"),
        ("trained", "residual"),
        ("listed", "encoder_padded"),
        ("influence", "segmentation"),
        ("influence in all", "lstm"),
    ],
)
def test_no_kind_of_model_makes_a_tensor_on_the_default_device(kind, name):
    case, fit = fitted(kind, name)
    expected = case.on_new(fit())
    with meta_by_default(kind):
        out = case.on_new(fit())
    assert_same(out, expected)


class Waits(TorchDispatchMode):
    """Notes each operation that makes the host wait for an accelerator."""

    NAMES = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_linalg_check_errors"}
    NAMES |= {"_linalg_eigh", "_linalg_svd", "_unique2", "bincount", "repeat_interleave", "lift_fresh"}

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        if name in self.NAMES or any(index is not None and index.dtype == torch.bool for index in indices):
            self.seen.append(name)
        return func(*args, **(kwargs or {}))


class Transfers(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_transfer = getattr(func, "__name__", "") in ("tolist", "numpy", "cpu")
        if is_transfer and args[0].ndim:  # a flag on the host is no wait
            self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


def waits(function):
    function()
    with Waits() as mode, Transfers(mode.seen):
        function()
    return mode.seen


@pytest.fixture
def _as_on_an_accelerator(monkeypatch):
    make_waiting_costly(monkeypatch)


@pytest.mark.usefixtures("_as_on_an_accelerator")
@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("laplace", "classification"),
        ("probit", "multilabel"),
        ("network", "classification"),
        ("bootstrap", "binary"),
        ("dropout", "classification"),
        ("trained", "heteroscedastic"),
        ("listed", "multilabel"),
        ("retrained", "regression"),
        ("influence", "classification"),
        ("influence in all", "regression"),
        ("nested", "binary"),
        ("network, ekfac", "regression"),
        ("network, diagonal", "heteroscedastic"),
        ("network, full", "binary"),
        ("laplace", "binary"),
        ("laplace", "regression"),
        ("probit", "classification"),
        ("dropout", "heteroscedastic"),
    ],
)
def test_a_repeated_call_never_waits_for_the_device(kind, task):
    model, x, y = problem(task)
    wrapped = KINDS[kind](model).fit(x, y)
    assert waits(lambda: wrapped(x)) == []
    assert waits(lambda: float(x.sum())) == ["_local_scalar_dense"]


@pytest.mark.usefixtures("_as_on_an_accelerator")
@pytest.mark.parametrize(("method", "n_rows"), [("neighbours", 100), ("temperature", 3000)])
def test_nor_does_one_with_calibration_and_novelty(method, n_rows):
    """The first of these draws, and the second has enough rows for the second-order formula."""
    model, x = nn.Linear(4, 3), torch.randn(n_rows + 200, 4)
    y = model(x).softmax(1).multinomial(1)[:, 0]
    wrapped = NoveltyWrapper(CalibrationWrapper(LaplaceWrapper(model), method=method))
    wrapped.fit(x[200:], y[200:], validation=(x[:200], y[:200]))(x)
    assert waits(lambda: wrapped(x)) == []


@pytest.mark.usefixtures("_as_on_an_accelerator")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("laplace", "segmentation"),
        ("probit", "temperature"),
        ("network", "encoder_padded"),
        ("network", "lstm"),
        ("bootstrap", "tied_head"),
        ("dropout", "encoder_padded"),
        ("dropout", "lstm"),
        ("trained", "residual"),
        ("listed", "bare_parameters"),
        ("retrained", "tied_head"),
        ("influence", "segmentation"),
        ("influence in all", "bare_parameters"),
        ("nested", "dropout"),
    ],
)
def test_a_repeated_call_waits_no_more_than_the_model_does(kind, name):
    case, fit = fitted(kind, name)
    wrapped = fit()
    assert set(waits(lambda: case.on_new(wrapped))) <= set(waits(lambda: case.on_new(case.model.eval())))


@pytest.mark.usefixtures("_as_on_an_accelerator")
@pytest.mark.parametrize("wrapper", ["laplace", "bootstrap"])
@pytest.mark.parametrize("case", [*CASES, "max pooling", "transposed"])
def test_any_last_layer_follows_the_device_and_never_waits(wrapper, case):
    model = Model((CASES | SLOW)[case][0]).double()
    x, y = data(model)
    with torch.device("meta"):
        wrapped = WRAPPERS[wrapper](model).fit([(x, y)], validation=[(x, y)])
        assert wrapped(x).epistemic.isfinite().all() and wrapped.sample(x).isfinite().all()
    routes = "max" in case or "sort" in case  # values then choose where a pre-activation goes
    assert routes or waits(lambda: (wrapped(x), wrapped.sample(x))) == []


class LikeCudnn(TorchFunctionMode):
    """Fails where cuDNN would: in the backward pass of an RNN that ran in eval mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.lstm and not args[6] and result[0].requires_grad:
            result[0].register_hook(lambda _: pytest.fail("backward through an RNN in eval mode"))
        return result


@pytest.mark.parametrize("kind", WRAPPERS)
def test_no_backward_pass_goes_through_an_rnn_in_eval_mode(kind):
    parts = {"rnn": nn.LSTM(2, 3, 2, dropout=0.3, batch_first=True), "head": nn.Linear(3, 2)}
    model, x = Net(lambda net, x: net.head(net.rnn(x)[0][:, -1]), **parts), torch.randn(9, 4, 2)
    with LikeCudnn():
        wrapped = quietly(WRAPPERS[kind](model).fit, x, torch.randint(2, (9,)))
        plain, out = wrapped(x), wrapped(x.requires_grad_())
        assert torch.autograd.grad(out.epistemic.sum(), x)[0].any()
    assert_same(out, plain)


@pytest.mark.parametrize("layers", ["last", "all"])
@pytest.mark.parametrize("curvature", ["kfac", "ekfac", "diagonal", "full"])
@pytest.mark.parametrize("precision", ["tf32", "autocast"])
def test_low_precision_does_not_corrupt_the_curvature(layers, curvature, precision, device):
    """Features far from 0 put the small eigenvalues of AᵀA below the rounding of its large ones."""
    model, x = Then(nn.Linear(3, 1), lambda z: z.float()), (30 + torch.randn(400, 3)).bfloat16().float()
    options = {"layers": layers, "curvature": curvature, "prior_precision": 1e-3, "noise_std": 1}
    y, wrapped = model(x).detach(), LaplaceWrapper(model, **options)
    expected = wrapped.fit(x, y)(x).epistemic
    with TF32(products=True) if precision == "tf32" else torch.autocast(device.type, torch.bfloat16):
        wrapped.fit(x, y)
    assert_close(wrapped(x).epistemic, expected, rtol=0.02, atol=0)
