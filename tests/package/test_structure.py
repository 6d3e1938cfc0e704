"""The source has no import circle, and its public types work in a user's type checker."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def imports_by_module(package):
    """Counts the imports inside functions and under TYPE_CHECKING too."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for file in package.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    graph = {}
    for module, file in files.items():
        graph[module] = found = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                named = (f"{node.module}.{alias.name}" for alias in node.names)
                found.update(name if name in files else node.module for name in named)
    return graph


def test_no_module_imports_itself_by_any_route():
    graph = imports_by_module(ROOT / "pytest_llmfault")
    assert "pytest_llmfault._verify.verify" in graph["pytest_llmfault._harness.harness"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_circle_through_a_function_would_be_found(tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    (package / "a.py").write_text("from package import b")
    (package / "b.py").write_text("def f():\n    from package.a import name")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_by_module(package)).prepare()


@pytest.mark.slow
def test_the_public_types(tmp_path):
    pytest.importorskip("mypy")
    usage = Path(__file__).with_name("typed_usage.py")
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={tmp_path}", str(usage)]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout
