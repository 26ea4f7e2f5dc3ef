"""The Python blocks of each page run, in order."""

import re
from pathlib import Path

import pytest
from hugging_face import require_download

import capsa_like

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for name in set(re.findall(r'from_pretrained\("(.+?)"', "".join(PAGES[page]))):
        require_download(name)
    exec("\n".join(PAGES[page]), scope)
    assert scope["out"].total.isfinite().all()


def test_every_export_is_documented():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in (*capsa_like.__all__, *capsa_like.extend.__all__) if name not in reference] == []
