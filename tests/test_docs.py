"""The Python blocks of each hand-written page run, in order."""

import re
import sys

import pytest
from hugging_face import require_download
from pages import PAGES

from capsa_like import UncertaintyOutput

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in set(re.findall(r'from_pretrained\("(.+?)"', PAGES[page])):
        require_download(name)
    exec(PAGES[page], scope := {})
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
    assert all(out.total.isfinite().all() for out in scope.values() if isinstance(out, UncertaintyOutput))
