import gc

import pytest
import torch

torch.set_num_threads(1)  # the tensors here are tiny
gc.set_threshold(50_000)  # imports and traces make millions of objects, and few of them are garbage


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session", autouse=True)
def device(request):
    """Where every test makes its models and data."""
    chosen = torch.device(request.config.getoption("--device"))
    if chosen.type != "cpu":
        torch.set_default_device(chosen)
        torch.backends.cudnn.deterministic = True
    return chosen


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that runs on every wrapper, a quick run leaves out the kinds that add most time and least code."""
    for item in items:
        kind = getattr(item, "callspec", None) and item.callspec.params.get("kind")
        if kind in ("probit", "retrained", "influence", "influence in all", "nested"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection, and every count of live tensors, walks all that has been imported
