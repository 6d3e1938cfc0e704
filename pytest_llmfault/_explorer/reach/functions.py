"""The application's functions as they are written, and which of them a call may refer to."""

import ast
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import PurePath

from pytest_llmfault._model.code import Site
from pytest_llmfault._provider.source_facts import parsed_module

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CONSTRUCTORS = ("__init__", "__post_init__")


@dataclass(eq=False)
class Scope:
    """A function, a class or the top level of a module."""

    file: str
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Module
    outer: "Scope | None" = None
    inner: list["Scope"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<module>")

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @property
    def owner(self) -> "Scope | None":
        """The class of a method."""
        return self.outer if self.outer and self.outer.is_class else None

    @cached_property
    def parameters(self) -> list[str]:
        """Those that take an argument by position come first."""
        if not isinstance(self.node, FUNCTIONS):
            return []
        given = self.node.args
        every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
        return [parameter.arg for parameter in every if parameter]

    @cached_property
    def instance(self) -> str | None:
        """The parameter in which a method gets its object or its class."""
        if not self.owner or not self.parameters:
            return None
        is_static = any(last_name(each) == "staticmethod" for each in self.decorators)
        return None if is_static else self.parameters[0]

    @property
    def decorators(self) -> list[ast.expr]:
        return getattr(self.node, "decorator_list", [])

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """All of its own code. An inner function or class is there without its contents."""
        found: list[ast.AST] = []
        waiting: list[ast.AST] = list(self.node.body)
        while waiting:
            found.append(node := waiting.pop())
            if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                waiting += ast.iter_child_nodes(node)
        return found

    @cached_property
    def tries(self) -> list[ast.Try | ast.TryStar]:
        return [node for node in self.nodes if isinstance(node, ast.Try | ast.TryStar)]

    @cached_property
    def withs(self) -> list[ast.With | ast.AsyncWith]:
        return [node for node in self.nodes if isinstance(node, ast.With | ast.AsyncWith)]

    def with_all_inner(self) -> Iterator["Scope"]:
        yield self
        for scope in self.inner:
            yield from scope.with_all_inner()

    def with_all_outer(self) -> Iterator["Scope"]:
        yield self
        if self.outer:
            yield from self.outer.with_all_outer()


def lines_of(statements: list[ast.stmt]) -> range:
    if not statements:
        return range(0)
    return range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1)


def last_name(expression: ast.expr) -> str:
    """Of `a.b.c` this is "c"."""
    if isinstance(expression, ast.Attribute):
        return expression.attr
    return expression.id if isinstance(expression, ast.Name) else ""


@lru_cache(maxsize=256)
def module_of(file: str) -> Scope:
    """It is empty if the file has no source."""
    return _with_inner_scopes(Scope(file, parsed_module(file)))


def _with_inner_scopes(scope: Scope) -> Scope:
    """Only statements can hold a definition, and looking into expressions would be slow."""
    waiting: list[ast.AST] = list(scope.node.body)
    while waiting:
        node = waiting.pop()
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            scope.inner.append(_with_inner_scopes(Scope(scope.file, node, scope)))
        else:
            waiting += (
                each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)
            )
    return scope


@lru_cache(maxsize=4096)
def scope_at(site: Site) -> Scope | None:
    """None for a lambda or a comprehension, which may run far from where it is written."""
    found = None
    for scope in module_of(site.file).with_all_inner():
        if scope.name == site.function and site.line in lines_of(scope.node.body):
            found = scope
    return found


@lru_cache(maxsize=256)
def _imports_of(file: str) -> dict[str, list[str]]:
    """For each name that an import binds, the parts of the dotted name that it stands for."""
    imports = {}
    for node in ast.walk(module_of(file).node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = (getattr(node, "module", None) or "").split(".")
            for alias in node.names:
                imports[alias.asname or alias.name] = [*module, *alias.name.split(".")]
    return imports


class Functions:
    """Finds definitions among the files that a search has seen running."""

    def __init__(self, files: Iterable[str], lines: Collection[tuple[str, int]]) -> None:
        self._files = sorted(set(files))
        self._lines = lines

    @cached_property
    def _by_name(self) -> dict[str, list[Scope]]:
        by_name: dict[str, list[Scope]] = {}
        for file in self._files:
            for scope in module_of(file).with_all_inner():
                by_name.setdefault(scope.name, []).append(scope)
        return by_name

    def named(self, name: str) -> list[Scope]:
        return self._by_name.get(name, [])

    def has_run(self, function: Scope) -> bool:
        return any((function.file, line) in self._lines for line in lines_of(function.node.body))

    def meant_by(self, expression: ast.expr, scope: Scope) -> list[Scope]:
        """The functions that a call of the expression may run, if it is written in `scope`."""
        found: list[Scope] = []
        for definition in self._definitions(expression, scope):
            if definition.is_class:
                found += (each for each in definition.inner if each.name in _CONSTRUCTORS)
            else:
                found.append(definition)
        return found

    def _definitions(self, expression: ast.expr, scope: Scope) -> list[Scope]:
        imports = _imports_of(scope.file)
        if isinstance(expression, ast.Name):
            for visible in scope.with_all_outer():
                written = [each for each in visible.inner if each.name == expression.id]
                if written and not visible.is_class:
                    return written
                if expression.id in visible.parameters:
                    return []
            *modules, name = imports.get(expression.id, [""])
            return self._in_module(modules[-1], name) if modules else []
        if not isinstance(expression, ast.Attribute):
            return []
        name, receiver = expression.attr, last_name(expression.value)
        if scope.owner and receiver == scope.instance:
            own = [each for each in scope.owner.inner if each.name == name]
            if own:
                return own
        if in_module := self._in_module(imports.get(receiver, [receiver])[-1], name):
            return in_module
        # The class of the receiver is unknown, but a method that never ran cannot be the one.
        return [each for each in self.named(name) if each.owner and self.has_run(each)]

    def _in_module(self, module: str, name: str) -> list[Scope]:
        """`module` is the last part of a dotted name. A package may pass on its modules' names."""
        return [
            each
            for each in self.named(name)
            if each.outer is module_of(each.file)
            and (not module or module in PurePath(each.file).with_suffix("").parts)
        ]
