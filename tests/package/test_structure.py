"""The shape of the source: its imports, its names, its tests' folders and its public types."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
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


def types_defined_twice(package):
    """A type is a class or an alias: a top-level name in CapWords."""
    files = defaultdict(list)
    for file in package.rglob("*.py"):
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            name = node.name if isinstance(node, ast.ClassDef) else ""
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                name = node.targets[0].id
            bare = name.lstrip("_")
            if bare[:1].isupper() and not bare.isupper():
                files[name].append(file.name)
    return {name: sorted(found) for name, found in files.items() if len(found) > 1}


def test_a_type_name_has_one_meaning():
    assert types_defined_twice(ROOT / "pytest_llmfault") == {}


def test_a_second_meaning_would_be_found(tmp_path):
    (tmp_path / "a.py").write_text("class Step: ...\nLIMIT = 1")
    (tmp_path / "b.py").write_text("Step = int\nLIMIT = 2")
    assert types_defined_twice(tmp_path) == {"Step": ["a.py", "b.py"]}


def test_the_test_folders_are_named_after_packages():
    packages = {path.parent.name.lstrip("_") for path in ROOT.glob("pytest_llmfault/*/__init__.py")}
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    # These three are about the whole product.
    assert folders - packages == {"frameworks", "package", "snapshots"}


@pytest.mark.slow
def test_the_public_types(tmp_path):
    pytest.importorskip("mypy")
    usage = Path(__file__).with_name("typed_usage.py")
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={tmp_path}", str(usage)]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout
