"""Finds what a name in the source stands for: a constant, a regular expression or a class."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from pytest_llmfault._explorer.reach.functions import Scope, last_name, module_of

_MOST_STEPS = 8  # from one name to the next
_FLAGS = {
    "I": "i",
    "IGNORECASE": "i",
    "S": "s",
    "DOTALL": "s",
    "M": "m",
    "MULTILINE": "m",
    "X": "x",
    "VERBOSE": "x",
}


class Located(NamedTuple):
    """An expression or a class, and where it is written."""

    node: ast.AST
    scope: Scope
    # What the function's parameters were given, and what the variables of its loops run over.
    given: Mapping[str, Any] = MappingProxyType({})  # each a `Located`

    def at(self, node: ast.AST) -> "Located":
        return self._replace(node=node)


def resolved(code: Located) -> Located:
    """Follows names through assignments and imports, as far as the source shows."""
    for _ in range(_MOST_STEPS):
        if not (definition := next(_definitions(code), None)):
            break
        code = definition
    return code


def constant(code: Located, steps: int = _MOST_STEPS) -> Any:
    """Its value if that is a known string, number or boolean, and else None."""
    code = resolved(code)
    match code.node:
        case ast.Constant(str() | int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.FormattedValue(value) | ast.Attribute(value, "value") if steps:
            return constant(code.at(value), steps - 1)
        case ast.JoinedStr(values) if steps:
            pieces = [constant(code.at(each), steps - 1) for each in values]
            return None if None in pieces else "".join(map(str, pieces))
    return None


def members(code: Located) -> list[Any]:
    """The constants in a collection, the keys of a table, or the values of an enum."""
    code = resolved(code)
    nodes: list[ast.expr | None] = []
    match code.node:
        case ast.List(elements) | ast.Tuple(elements) | ast.Set(elements):
            nodes += elements
        case ast.Dict(keys):
            nodes += keys
        case ast.Call(ast.Attribute(table, "keys")):
            return (
                members(code.at(table))
                if isinstance(resolved(code.at(table)).node, ast.Dict)
                else []
            )
        case ast.Call(
            ast.Name("set" | "frozenset" | "tuple" | "list"),
            [ast.List(elements) | ast.Tuple(elements) | ast.Set(elements)],
        ):
            nodes += elements
        case ast.Call(ast.Name("dict"), keywords=keywords):
            return [each.arg for each in keywords if each.arg]
        case ast.ClassDef(bases=bases, body=body) if any("Enum" in last_name(b) for b in bases):
            for each in body:
                if isinstance(each, ast.Assign):
                    is_automatic = isinstance(each.value, ast.Call)
                    nodes.append(
                        ast.Constant(last_name(each.targets[0]).lower())
                        if is_automatic
                        else each.value
                    )
    values = (constant(code.at(node)) for node in nodes if node)
    return [value for value in values if value is not None]


def is_module(code: Located) -> bool:
    imports = (
        node
        for scope in code.scope.with_all_outer()
        for node in scope.nodes
        if isinstance(node, ast.Import)
    )
    return any(
        (alias.asname or alias.name) == ast.unparse(code.node)
        for node in imports
        for alias in node.names
    )


def pattern_of(code: Located, flags: list[ast.expr]) -> str | None:
    """A regular expression, compiled or not, with its flags written into it."""
    code = resolved(code)
    match code.node:
        case ast.Call(function, [source, *others], keywords) if last_name(function) == "compile":
            code, flags = code.at(source), [*others, *(each.value for each in keywords)]
    if not isinstance(pattern := constant(code) or next(iter(members(code)), None), str):
        return None
    names = (
        node.attr for flag in flags for node in ast.walk(flag) if isinstance(node, ast.Attribute)
    )
    letters = "".join(sorted({_FLAGS[name] for name in names if name in _FLAGS}))
    pattern = f"(?{letters}){pattern}" if letters else pattern
    try:
        re.compile(pattern)
    except re.error:
        return None
    return pattern


def _definitions(code: Located) -> Iterator[Located]:
    match code.node:
        case ast.Name(name) if name in code.given:
            yield code.given[name]
        case ast.Name(name):
            for scope in code.scope.with_all_outer():
                if name in scope.parameters:
                    return
                yield from _bound_in(scope, name)
        case ast.Attribute(ast.Name(receiver), name) if receiver == code.scope.instance:
            assert code.scope.owner
            yield from _bound_in(code.scope.owner, name)
            for method in code.scope.owner.inner:
                yield from _bound_in(method, f"{method.instance}.{name}")
        case ast.Attribute(ast.Name() as receiver, name):
            holder = next(_definitions(code.at(receiver)), None)
            if holder and holder.node is holder.scope.node:
                yield from _bound_in(holder.scope, name)


def _bound_in(scope: Scope, name: str, steps: int = _MOST_STEPS) -> Iterator[Located]:
    yield from (
        Located(each.node, each) for each in scope.inner if each.is_class and each.name == name
    )
    for node in reversed(scope.nodes):
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                is_attribute = isinstance(target, ast.Attribute)
                if (ast.unparse(target) if is_attribute else last_name(target)) == name:
                    yield Located(value, scope)
            case ast.ImportFrom(module, aliases) if steps:
                for alias in aliases:
                    if (alias.asname or alias.name) == name:
                        for source in _modules(module or "", scope.file):
                            yield from _bound_in(source, alias.name, steps - 1)
                        for source in _modules(f"{module or ''}.{alias.name}", scope.file):
                            yield Located(source.node, source)
            case ast.Import(aliases):
                for alias in aliases:
                    if (alias.asname or alias.name) == name:
                        yield from (
                            Located(each.node, each) for each in _modules(alias.name, scope.file)
                        )


def _modules(dotted: str, importer: str) -> Iterator[Scope]:
    """The nearest file of this name. A file that only defines constants has no line that ran."""
    for folder in Path(importer).parents:
        path = folder.joinpath(*dotted.split("."))
        for file in (Path(f"{path}.py"), path / "__init__.py"):
            if file.is_file() and str(file) != importer:
                yield module_of(str(file))
                return
