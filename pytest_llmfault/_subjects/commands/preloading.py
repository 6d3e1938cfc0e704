"""Runs the imports at the top of a program once, ahead of its calls, where that changes nothing.

A large program spends most of a call on importing its own modules. A fork of a process that has
just imported them is as good as a new process, unless they looked at something that differs from
call to call, or did something that each call must do. So they are imported under a guard, which
stops at the first such act. Each call then imports the rest for itself.
"""

import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._provider import Provider
from pytest_llmfault._subjects.commands import interpreter
from pytest_llmfault._subjects.commands.command_lines import PythonLine
from pytest_llmfault._subjects.commands.import_guard import ImportGuard, MustBeRepeated

__tracebackhide__ = True

_WORTHWHILE = 0.05  # real seconds. Each call repeats imports that are quicker than this.


class _Preloaded(NamedTuple):
    modules: dict[str, ModuleType]
    path: list[str]
    environment: dict[str, str]  # The modules hold only while the environment is still this.


_preloaded: dict[tuple[str, str], _Preloaded] = {}  # by the kind and the target of a line


def preload(line: PythonLine, provider: Provider) -> None:
    """Only a process of our own may do this, since an import can change any library's settings."""
    if _current(line):
        return
    owners, started = provider.sources.owners, real_monotonic()
    modules: dict[str, ModuleType] = {}
    earlier = {name: sys.modules.pop(name) for name in interpreter.users_modules(owners)}
    with mock.patch.object(sys, "path", interpreter.path_for(line)):
        path = list(sys.path)
        with suppress(Exception, SystemExit, MustBeRepeated), ImportGuard(provider) as guard:
            for statement in _first_imports(line):
                exec(statement, {"__name__": "__main__", "__package__": _package_of(line)})
                guard.check()
                modules = {name: sys.modules[name] for name in interpreter.users_modules(owners)}
                path = list(sys.path)
    for name in interpreter.users_modules(owners):
        del sys.modules[name]
    sys.modules.update(earlier)
    if real_monotonic() - started < _WORTHWHILE:
        modules, path = {}, interpreter.path_for(line)
    _preloaded[line.kind, line.target] = _Preloaded(modules, path, dict(os.environ))


def use_preloaded(line: PythonLine) -> None:
    """Call this in a command's process."""
    if found := _current(line):
        sys.modules.update(found.modules)
        sys.path = list(found.path)


def _current(line: PythonLine) -> _Preloaded | None:
    found = _preloaded.get((line.kind, line.target))
    return found if found and found.environment == dict(os.environ) else None


def _package_of(line: PythonLine) -> str | None:
    spec = _spec_of_main(line.target) if line.kind == "module" else None
    return spec.parent if spec else None


def _spec_of_main(module: str) -> Any:
    spec = importlib.util.find_spec(module)
    is_package = spec is not None and spec.submodule_search_locations is not None
    return importlib.util.find_spec(f"{module}.__main__") if is_package else spec


def _first_imports(line: PythonLine) -> Iterator[Any]:
    """The program's import statements, compiled, as far as its first other statement."""
    if line.kind == "code" or interpreter.is_package(line):
        return
    file = line.target if line.kind == "script" else _spec_of_main(line.target).origin
    with open(file, "rb") as source:
        statements = ast.parse(source.read()).body
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            yield compile(ast.Module([statement], []), file, "exec", dont_inherit=True)
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            return
