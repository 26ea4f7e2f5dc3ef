"""The API reference: every public name is on a page, describes its arguments, and has an example that runs."""

import copy
import functools
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import griffe
import pytest
import torch
import yaml

import capsa_like

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "docs" / "api"
PUBLIC = [
    f"{module.__name__}.{name}"
    for module in (capsa_like, capsa_like.extend, capsa_like.testing)
    for name in module.__all__
    if not isinstance(getattr(module, name), ModuleType)
]
RENDERED = {
    name: (yaml.safe_load(settings) or {}).get("options", {})
    for page in PAGES.glob("*.md")
    for name, settings in re.findall(r"^::: (\S+)\n((?:    .*\n)*)", page.read_text("utf-8"), re.MULTILINE)
}
"""The options of each `:::` block."""
BUILT_BY_THE_LIBRARY = {"capsa_like.Detections", "capsa_like.Wrapper", "capsa_like.extend.TrainingBatch"}
CALLED_BY_TORCH = {"extra_repr", "get_extra_state", "set_extra_state"}


@functools.cache
def package():
    """As mkdocstrings reads it. Unlike `__doc__`, that has the docstrings of constants."""
    return griffe.load("capsa_like", search_paths=[ROOT], docstring_parser="google")


def documented(name):
    return package()[name.removeprefix("capsa_like.")]


def sections(obj):
    return obj.docstring.parse("google", warnings=False) if obj.docstring else []


def described(obj):
    kinds = ("parameters", "other parameters", "attributes")
    lists = [part.value for part in sections(obj) if part.kind.value in kinds]
    return {entry.name.lstrip("*") for entries in lists for entry in entries if entry.description}


def undescribed(obj):
    return {parameter.name for parameter in obj.parameters} - {"self", "cls"} - described(obj)


def blocks(text):
    return [textwrap.dedent(block) for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]


@pytest.fixture(scope="module")
def preamble():
    (block,), scope = blocks((PAGES / "index.md").read_text("utf-8")), {}
    exec(block, scope)
    return {name: scope[name] for name in ("model", "x", "y", "x_new", "y_new", "wrapped", "out")}


def test_the_pages_render_the_public_names_and_no_others():
    assert sorted(RENDERED) == sorted(PUBLIC)


def test_wrapper_describes_the_shared_options():
    assert described(documented("capsa_like.Wrapper")) == set(package()["_wrappers.nest.SharedOptions"].members)


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    obj = documented(name)
    if not obj.is_attribute and name not in BUILT_BY_THE_LIBRARY:
        assert not undescribed(obj)
    for key in RENDERED[name].get("members", obj.all_members) if obj.is_class else ():
        member = obj.all_members[key]
        is_public = not key.startswith("_") or (key == "__call__" and "forward" not in obj.all_members)
        if is_public and key not in CALLED_BY_TORCH and (member.is_function or "property" in member.labels):
            assert member.docstring, key
            assert not (member.is_function and undescribed(member)), key


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, preamble, tmp_path, monkeypatch):
    (example,) = [part.value.contents for part in sections(documented(name)) if getattr(part, "title", "") == "Example"]
    (block,) = blocks(example)
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": name, "torch": torch, "nn": torch.nn, "capsa_like": capsa_like, **copy.deepcopy(preamble)}
    try:
        exec(compile(block, name, "exec"), scope)
    finally:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
