"""What is public, what an import loads, and the rules of the layout that import-linter cannot see."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import capsa_like
from capsa_like._runtime import registry

PACKAGE = Path(capsa_like.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
PUBLIC = [(module, name) for module in (capsa_like, capsa_like.extend, capsa_like.testing) for name in module.__all__]
PUBLIC.remove((capsa_like, "OUT_OF_SCOPE"))


def nodes(kind):
    return ((path, node) for path, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind))


@pytest.mark.parametrize(("module", "name"), PUBLIC, ids=[name for _, name in PUBLIC])
def test_every_public_name_has_its_source(module, name):
    member = getattr(module, name)
    assert ("__all__" if inspect.ismodule(member) else f" {name}") in inspect.getsource(member)


def test_only_the_likelihoods_compare_with_a_tasks_name():
    names = set(registry.built_in("likelihood"))
    assert {"classification", "count", "quantile"} <= names
    comparisons = [
        (path, node.lineno)
        for path, node in nodes(ast.Compare | ast.MatchValue | ast.Dict)
        if path.parts[0] != "_likelihoods"
        and any(isinstance(leaf, ast.Constant) and leaf.value in names for leaf in ast.walk(node))
    ]
    assert comparisons == []


def test_one_module_calls_the_kernel():
    splits = {"from_draws", "from_draws_with_measure", "from_gaussian", "from_second_order", "pool_draws"}
    callers = {path for path, node in nodes(ast.Call) if getattr(node.func, "id", None) in splits}
    assert {path.as_posix() for path in callers if path.parts[0] != "_kernel"} == {"_core/predictive.py"}


def test_whatever_catches_every_exception_passes_it_on():
    for path, handler in nodes(ast.ExceptHandler):
        if handler.type is None or getattr(handler.type, "id", "") in ("Exception", "BaseException"):
            code = "\n".join(map(ast.unparse, handler.body))
            assert (handler.name or "exc_info=True") in code, (path, handler.lineno)


@pytest.mark.slow
def test_an_import_brings_in_no_extra_and_no_compiler():
    code = """
import sys, capsa_like
assert not {"matplotlib", "torchmetrics", "torch._dynamo", "pytest"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent).returncode == 0
