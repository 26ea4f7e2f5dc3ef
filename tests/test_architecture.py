"""The package's layout: what is public, what a bare import loads, and which way imports point."""

import ast
import graphlib
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import capsa_like

PACKAGE = Path(capsa_like.__file__).parent
GUIDE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
LAYERS = [re.findall(r"`(_\w+)", line.split("|")[1]) for line in GUIDE.splitlines() if line.startswith("| `_")]


def imports():
    """For each module, those that it imports at its top level. Both are tuples of names."""
    modules = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
    found = {}
    for own, path in modules.items():
        found[own] = set()
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*own[: -node.level], *filter(None, (node.module or "").split(".")))
                for name in node.names:
                    found[own].add(next(m for m in ((*base, name.name), base, (*base, "__init__")) if m in modules))
    return found


def test_imports_point_down_the_guides_table():
    def depth(module):
        return next((number for number, names in enumerate(LAYERS) if module[0] in names), len(LAYERS))

    graph = imports()
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= {name for row in LAYERS for name in row}
    assert [(own, other) for own in graph for other in graph[own] if depth(other) < depth(own)] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


@pytest.mark.parametrize("name", capsa_like.__all__)
def test_every_export_pickles_under_its_public_name(name):
    assert name in dir(capsa_like)
    assert pickle.dumps(getattr(capsa_like, name), 0).startswith(f"ccapsa_like\n{name}\n".encode())


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Laplace'"):
        capsa_like.Laplace  # noqa: B018


def test_a_name_brings_in_only_what_it_needs_and_publishes_all_of_that():
    code = """
import sys, capsa_like
assert "capsa_like._model" not in sys.modules and capsa_like.UncertaintyOutput.__module__ == "capsa_like"
capsa_like.load
assert sys.modules["capsa_like._wrappers.laplace"].LaplaceWrapper.__module__ == "capsa_like"
assert not {"capsa_like._evaluation.plots", "matplotlib", "torchmetrics", "torch._dynamo"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent).returncode == 0
