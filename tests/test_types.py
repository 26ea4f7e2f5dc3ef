"""A type checker finds a user's mistakes, and none in the docs or the examples."""

import re
from pathlib import Path

import mypy.api
import pytest
from pages import PAGES, ROOT

SCRIPT = """
from typing import assert_type

import torch

import capsa_like as cl

model, x = torch.nn.Linear(2, 3), torch.randn(4, 2)
wrapped: cl.Wrapper = cl.wrap(model).fit(x)
out = assert_type(wrapped(x), cl.UncertaintyOutput)
assert_type(cl.load("file", model), cl.Wrapper)
assert_type(cl.load("file", kind=cl.NoveltyRule)(out), torch.Tensor)
assert_type(cl.wrap(model, output_fn={"a": abs}).fit(x)(x)["a"], cl.UncertaintyOutput)
print(out.novelty > 3, out[0].epistemic.item(), cl.LaplaceWrapper(model, layers=["0"]).fit(x).summary())

out.epistemc  # wrong
cl.load("file", model)(x).totl  # wrong
out.numpy().aleatory  # wrong
out + 1  # wrong
out.argmax(1)  # wrong
torch.softmax(out, 1)  # wrong
cl.LaplaceWrapper(model, curvature="kron")  # wrong
cl.LaplaceWrapper(model, layers="al")  # wrong
cl.BootstrapWrapper(model, method="heads")  # wrong
cl.wrap(model, task="regresion")  # wrong
cl.DropoutWrapper(model, seeed=1)  # wrong
cl.ConformalRule(by="classes")  # wrong
cl.acquire(wrapped, x, 2, "balt")  # wrong
wrapped.predict(x, measure="kl")  # wrong
"""


@pytest.mark.slow
def test_mypy_finds_each_mistake_and_passes_every_example(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "script.py").write_text(SCRIPT)
    for page, code in PAGES.items():
        (tmp_path / re.sub(r"\W", "_", page)).with_suffix(".py").write_text(code)
    report = mypy.api.run([*map(str, tmp_path.glob("*.py")), *map(str, ROOT.glob("examples/*.py"))])[0]
    reported = {(Path(path).name, int(line)) for path, line in re.findall(r"^(.+?):(\d+): error", report, re.MULTILINE)}
    wrong = {("script.py", at) for at, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}
    assert reported == wrong, report
