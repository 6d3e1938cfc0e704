"""Writes a test's own values, its lambdas included, as source for a reproduction."""

import ast
import builtins
import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import symtable
import sys
import textwrap
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import ToolCall
from pytest_llmfault._model.owners import REWRITTEN, Owners
from pytest_llmfault._model.tools import watch_of
from pytest_llmfault._reports.printing import Import, PrintedTest
from pytest_llmfault._specs import Spec

_MISSING = object()


class _Unwritable(Exception):
    pass


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


class SourceWriter:
    """Collects the imports and definitions that the expressions which it writes depend on."""

    def __init__(self) -> None:
        self.imports: set[Import] = set()
        self.definitions: list[str] = []
        self.names: dict[str, object] = {}

    def write(self, value: object, name: str) -> str:
        """Returns an expression for `value`, or failing that a placeholder called `name`."""
        try:
            return self._expression(value)
        except _Unwritable:
            self._placeholder(name, value)
            return name

    def write_named(self, value: object, path: str | None, name: str) -> str:
        """As `write`, but imports the value from `path`, a `module:name`.

        With no path, an object that one of the user's modules holds is imported from there.
        """
        if not path and isinstance(value, MethodType):
            holder = self.global_name(value.__self__)
            path = holder and f"{holder}.{value.__name__}"
        if not (path := path or self.global_name(value)):
            return self.write(value, name)
        module, _, attributes = path.partition(":")
        first = attributes.partition(".")[0]
        self.imports.add(Import(module, first))
        self.names.setdefault(first, getattr(sys.modules.get(module), first, value))
        return attributes

    def global_name(self, value: object) -> str | None:
        """Where one of the user's modules holds an instance, as `module:name`. Tests come last."""
        if type(value).__module__ == "builtins" or isinstance(value, type):
            return None
        owners = Owners()
        found: list[tuple[bool, str]] = []
        for module, loaded in list(sys.modules.items()):
            names = vars(loaded) if type(loaded) is ModuleType and _can_import(module) else {}
            if owners.of(names.get("__file__") or "").is_the_users:
                held = (name for name, each in names.items() if each is value)
                found += ((REWRITTEN in names, f"{module}:{name}") for name in held)
        return min(found)[1] if found else None

    def use(self, name: str) -> str:
        """Imports a name from this package, and returns it."""
        self.imports.add(Import("pytest_llmfault", name))
        return name

    def module(self, name: str) -> str:
        self.imports.add(Import(name))
        return name

    def test(self, header: str, body: list[str]) -> PrintedTest:
        return PrintedTest(frozenset(self.imports), header, [*self.definitions, *body])

    def _expression(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, str, bytes):
            return repr(value)
        if type(value) in (list, tuple, set, dict):
            return repr(self._container(value))
        if isinstance(value, re.Pattern):
            self.module("re")
            flags = re.RegexFlag(value.flags) & ~re.UNICODE
            # A pattern's own repr would cut a long one short.
            return f"re.compile({value.pattern!r}{f', {flags!r}' if flags else ''})"
        if isinstance(value, Spec):
            return self._spec(value)
        if isinstance(value, Fault | ToolCall):
            self.use("faults" if isinstance(value, Fault) else "ToolCall")
            return repr(value)
        if hasattr(type(value), "_printed_as"):
            return str(value._printed_as)
        if (watched := watch_of(value)) and watched.wrapper is value:
            return f"llmfault.tool({self._expression(watched.function)}, name={watched.name!r})"
        if isinstance(value, MethodType):
            return f"{self._expression(value.__self__)}.{value.__name__}"
        if isinstance(value, functools.partial):
            self.module("functools")
            arguments = [self._expression(each) for each in (value.func, *value.args)]
            arguments += (f"{k}={self._expression(v)}" for k, v in value.keywords.items())
            return f"functools.partial({', '.join(arguments)})"
        return self._imported(value) or self._copied(value)

    def _container(self, value: Any) -> object:
        def written(item: object) -> _Verbatim:
            return _Verbatim(self._expression(item))

        if isinstance(value, dict):
            return {written(key): written(item) for key, item in value.items()}
        return type(value)(map(written, value))

    def _spec(self, spec: Any) -> str:
        self.use("specs")
        spec = copy.copy(spec)
        for field in dataclasses.fields(spec):
            if callable(function := getattr(spec, field.name)):
                object.__setattr__(spec, field.name, _Verbatim(self.write(function, field.name)))
        return repr(spec)

    def _imported(self, value: object) -> str | None:
        module, path = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
        found: object = sys.modules.get(module or "")
        for part in path.split("."):
            found = getattr(found, part, None)
        if found is not value or not module or not _can_import(module):
            return None
        name = path.partition(".")[0]
        owner = getattr(sys.modules[module], name)
        if self.names.setdefault(name, owner) is not owner:
            return f"{self.module(module)}.{path}"
        if module != "builtins":
            self.imports.add(Import(module, name))
        return path

    def _copied(self, value: object) -> str:
        """Copies the source of a lambda, or of a function or class that cannot be imported."""
        if not isinstance(value, FunctionType | type):
            raise _Unwritable
        name = value.__name__
        if self.names.get(name) is value:
            return name
        try:
            if isinstance(value, FunctionType) and name == "<lambda>":
                text = self._lambda(value)
            else:
                text = textwrap.dedent(inspect.getsource(value)).expandtabs(4).rstrip()
            needed = set(_global_names(symtable.symtable(text, name, "exec")))
        except (OSError, SyntaxError, TypeError):
            raise _Unwritable from None
        if name != "<lambda>":
            self.names[name] = value
        for each in sorted(needed):
            self._bind(each, value)
        if name == "<lambda>":
            return text
        self.definitions.append(text)
        return name

    def _lambda(self, function: FunctionType) -> str:
        lines, _ = inspect.findsource(function)
        nodes = [
            node
            for node in ast.walk(ast.parse("".join(lines)))
            if isinstance(node, ast.Lambda) and _is_compiled_from(function.__code__, node)
        ]
        if not nodes:
            raise _Unwritable
        node = nodes[-1]  # The last is the innermost.
        node.args.defaults = [ast.Name(self._expression(v)) for v in function.__defaults__ or ()]
        return ast.unparse(node)

    def _bind(self, name: str, user: FunctionType | type) -> None:
        """Makes `name` mean what it means to `user`."""
        if name in self.names:
            return
        enclosed = _enclosed(user)
        home = vars(sys.modules[user.__module__]) if user.__module__ in sys.modules else {}
        value = enclosed.get(name, getattr(user, "__globals__", home).get(name, _MISSING))
        if value is _MISSING:
            if not hasattr(builtins, name):
                self._placeholder(name, value)
        elif isinstance(value, ModuleType):
            self.names[name] = value
            self.imports.add(_import_of(value, name))
        elif self._is_global_data(name, value, user) and name not in enclosed:
            self.names[name] = value
            self.imports.add(Import(user.__module__, name))
        elif (written := self.write(value, name)) != name:
            self.names[name] = value
            self.definitions.append(f"{name} = {written}")

    def _is_global_data(self, name: str, value: object, user: FunctionType | type) -> bool:
        is_there = getattr(sys.modules.get(user.__module__), name, _MISSING) is value
        has_a_home = getattr(value, "__qualname__", None) == name
        return is_there and not has_a_home and _can_import(user.__module__)

    def _placeholder(self, name: str, value: object) -> None:
        if name not in self.names:
            self.names[name] = value
            what = "" if value is _MISSING else f" ({type(value).__name__})"
            self.definitions.append(f"{name} = ...  # put your own {name}{what} here")


def _can_import(module: str) -> bool:
    return module != "__main__" and all(part.isidentifier() for part in module.split("."))


def _import_of(module: ModuleType, name: str) -> Import:
    package, _, last = module.__name__.rpartition(".")
    named = last if last == name else f"{last} as {name}"
    return Import(package, named) if package else Import(named)


def _enclosed(value: object) -> Mapping[str, object]:
    """The variables of enclosing functions that a function, or a class's methods, can see."""
    found: dict[str, object] = {}
    if isinstance(value, type):
        found = {base.__name__: base for base in value.__bases__}
        for member in vars(value).values():
            if isinstance(function := getattr(member, "__func__", member), FunctionType):
                found.update(_enclosed(function))
    elif isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable may not be assigned yet.
                found[name] = cell.cell_contents
    return found


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and symbol.is_referenced():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)


def _is_compiled_from(code: CodeType, node: ast.Lambda) -> bool:
    """Tells apart the lambdas of one line, by the columns of their instructions."""
    if node.lineno != code.co_firstlineno:
        return False
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and column is not None and end_column
    ]
    inside = all(start <= first and last <= end for first, last in spans)
    arguments = [argument.arg for argument in node.args.posonlyargs + node.args.args]
    return inside and arguments == list(code.co_varnames[: code.co_argcount])
