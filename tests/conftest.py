import gc
import random
from collections import Counter, defaultdict

import pytest
import torch

torch.set_num_threads(1)  # the tensors here are tiny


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
    repeats = set(_repeats(items))
    items[:] = [item for item in items if item not in repeats]


def pytest_collection_finish():
    gc.freeze()  # or every full collection, and every count of live tensors, walks all that has been imported


def _repeats(items):
    """Of tests marked `sparse`, the combinations in which every parameter's value has had two turns already."""
    groups = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sparse"):
            groups[item.function].append(item)
    for group in groups.values():
        turns = Counter()
        for item in random.Random(0).sample(group, len(group)):
            values = [(name, repr(value)) for name, value in item.callspec.params.items()]
            if min(turns[value] for value in values) >= 2:
                yield item
            else:
                turns.update(values)
