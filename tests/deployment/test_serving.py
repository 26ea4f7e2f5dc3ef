"""Many threads, many calls, and too little memory."""

import gc
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from problems import WRAPPERS, assert_same, innermost, problem, quietly
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from capsa_like import load

pytestmark = pytest.mark.slow


@pytest.fixture
def _switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("_switching_often")
@pytest.mark.parametrize("kind", WRAPPERS)
def test_first_calls_from_many_threads_while_the_bare_model_is_in_use(kind, tmp_path):
    model, x, y = problem()
    wrapped, batches, start = (
        WRAPPERS[kind](model).fit(x, y),
        [x[n : 2 * n + 1] for n in range(6)],
        threading.Barrier(6),
    )
    wrapped.save(tmp_path / "file")
    loaded, filters = load(tmp_path / "file", innermost(wrapped)), list(warnings.filters)

    def serve(rows):
        start.wait()
        with torch.inference_mode(len(rows) % 2 == 0):
            return [(loaded(rows), model(rows)) for _ in range(3)]

    with ThreadPoolExecutor(6) as pool:
        for rows, results in zip(batches, list(pool.map(serve, batches)), strict=True):
            for out, bare in results:
                assert_same(out, wrapped(rows), tolerance=0)
                assert torch.equal(bare, model(rows))
    assert warnings.filters == filters


@pytest.mark.parametrize("kind", ["trained", "laplace", "network"])
def test_the_models_cache_of_computed_weights_is_not_shared(kind):
    _, x, y = problem()
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 5)), parametrizations.weight_norm(nn.Linear(5, 3)))
    wrapped = quietly(WRAPPERS[kind](model).fit, x, y, batch_size=50)
    expected = wrapped(x)
    with parametrize.cached():
        model(x)
        assert_same(wrapped(x), expected, tolerance=0)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_calls_leave_no_object_behind(kind):
    model, x, y = problem()
    wrapped = WRAPPERS[kind](model).fit(x, y)

    def tensors_after(calls):
        for call in range(calls):
            wrapped(x[: 1 + call % 5].clone().requires_grad_(call % 2 == 0))
        return sum(issubclass(type(obj), torch.Tensor) for obj in gc.get_objects())

    gc.freeze()  # so that only new objects are counted
    gc.disable()  # a cycle would hold its tensors, on a GPU too, until the collector happened to run
    try:
        assert tensors_after(10) == tensors_after(10)
    finally:
        gc.enable()


CAPPED = """
import resource, torch
from torch import nn
from capsa_like import *

torch.set_num_threads(1)
x, y = torch.randn(40, 200), torch.randint(2, (40,))
wide, deep = nn.Linear(200, 60), nn.Sequential(nn.Linear(200, 2000), nn.Dropout(), nn.Linear(2000, 60))
fitted = LaplaceWrapper(wide, link="probit", n_samples=400_000).fit(x, y)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
works = {
    "curvature='kfac'": lambda: LaplaceWrapper(wide, curvature="full").fit(x, y),
    "fewer layers": lambda: LaplaceWrapper(wide, layers="all", curvature="full").fit(x, y),
    "heads": lambda: BootstrapWrapper(wide, n_members=50_000).fit(x, y),
    "Caching": lambda: BootstrapWrapper(wide).fit(x[:1].expand(10**6, -1), y[:1].expand(10**6)),
    "A bootstrap": lambda: BootstrapWrapper(deep, method="influence", layers="all", n_members=500).fit(x, y),
    "Keeping 2,000": lambda: EnsembleWrapper(deep, n_members=2000).fit(x, y),
    "Keeping 1,500": lambda: BootstrapWrapper(deep, method="retrain", n_members=1500).fit(x, y),
    "400,000 draws": lambda: fitted.sample(x),
    "500 draws": lambda: DropoutWrapper(deep, n_samples=500).sample(x.repeat(400, 1)),
    "covariance": lambda: fitted.covariance(x.repeat(2000, 1)),
    "n_samples": lambda: LaplaceWrapper(wide, n_samples=10**7).fit(x, y)(x),
}
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for cause, work in works.items():
    try:
        work()
    except CapsaError as error:
        assert isinstance(error, MemoryError) and cause in str(error), error
    else:
        raise AssertionError(cause)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 600 * 1024
print(LaplaceWrapper(deep).fit(x, y)(x).task)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_under_a_memory_cap_each_method_refuses_before_it_allocates():
    done = subprocess.run([sys.executable, "-c", CAPPED], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout == "classification\n", done.stderr
