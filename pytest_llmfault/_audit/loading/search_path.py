"""Puts on `sys.path` the folders that a subject expects there, such as `src` or a script's own."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from pytest_llmfault._audit.loading.named import NamedSubject

added: list[str] = []  # A printed test has to add these too. They start from the working folder.


@contextmanager
def from_working_folder(extra: str = "") -> Iterator[None]:
    """Meanwhile the working folder is searched, and the `extra` ones, written as in PYTHONPATH."""
    before = sys.path[:]
    if os.getcwd() not in sys.path:  # `python -m` adds it, but a console script does not.
        sys.path.insert(0, os.getcwd())
    for folder in reversed(extra.split(os.pathsep)):
        if folder:
            _add(Path(folder))
    try:
        yield
    finally:
        sys.path[:] = before
        added.clear()


def add_folders_for(named: NamedSubject) -> None:
    """Adds a folder only if it holds something that could not be imported otherwise."""
    parts = named.module.split(".")
    if named.folder:
        _add(Path(named.folder))
    _add_holder_of(parts[0], [Path("src")])
    for root in Path(named.folder), Path("src"):
        for file in root.joinpath(*parts).with_suffix(".py"), root.joinpath(*parts, "__init__.py"):
            if file.is_file():
                for name in _imported_by(file):
                    _add_holder_of(name, [*file.parents, Path("src")])
                return


def _imported_by(file: Path) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):  # The import will report it.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (each.name.partition(".")[0] for each in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def _add_holder_of(name: str, folders: list[Path]) -> None:
    if name in sys.modules or find_spec(name):
        return
    for folder in folders:
        if PathFinder.find_spec(name, [os.path.abspath(folder)]):
            _add(folder)
            return


def _add(folder: Path) -> None:
    if os.path.abspath(folder) not in sys.path:
        sys.path.insert(0, os.path.abspath(folder))
        added.append(folder.as_posix())
