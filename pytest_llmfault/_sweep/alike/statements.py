"""Reads from the source which names a line uses, and how much of each value it can see."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

# size: its length is taken, or it is appended to. attributes: it stands before a dot.
Extent = Literal["size", "attributes", "whole"]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCK_MEMBERS = (ast.stmt, ast.ExceptHandler, ast.match_case)


class Statement(NamedTuple):
    node: ast.AST
    parts: Sequence[ast.AST]  # what it evaluates itself, which leaves out the blocks inside it


class Use(NamedTuple):
    name: str
    is_attribute: bool
    extent: Extent
    is_passed_on: bool  # It is among the arguments of the call that leads to the request.


@lru_cache(maxsize=8192)
def uses_in(module: ast.AST, line: int, callees: Collection[str] = ()) -> frozenset[Use] | None:
    """The uses in the statements at a line. None if the source has no statement there.

    `callees` names the functions that are running beneath the line, on the way to the request.
    """
    if not (statements := statements_at(module, line)):
        return None
    parts = [part for statement in statements for part in statement.parts]
    calls = [
        node
        for part in parts
        for node in ast.walk(part)
        if isinstance(node, ast.Call) and last_name(node.func) in callees
    ]
    running = calls[0] if len(calls) == 1 else None
    return frozenset(use for part in parts for use in _uses(part, running))


@lru_cache(maxsize=1024)
def is_inside_try(module: ast.AST, line: int) -> bool:
    tries = (node for node in ast.walk(module) if isinstance(node, ast.Try | ast.TryStar))
    return any(node.lineno <= line <= (node.end_lineno or line) for node in tries)


def statements_at(module: ast.AST, line: int) -> Sequence[Statement]:
    return _statements_by_line(module).get(line, ())


@lru_cache(maxsize=256)
def _statements_by_line(module: ast.AST) -> dict[int, list[Statement]]:
    found: dict[int, list[Statement]] = defaultdict(list)

    def visit(node: ast.AST, is_in_function: bool) -> None:
        children = list(ast.iter_child_nodes(node))
        parts = [child for child in children if not isinstance(child, _BLOCK_MEMBERS)]
        lines = [
            getattr(inner, end)
            for part in parts
            for inner in ast.walk(part)
            for end in ("lineno", "end_lineno")
            if hasattr(inner, end)
        ]
        if hasattr(node, "lineno"):
            lines.append(node.lineno)
        if is_in_function and isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            parts = children  # To define a closure is to hand it the variables that it names.
        elif isinstance(node, ast.AugAssign):
            parts = [node]
        for line in range(min(lines, default=1), max(lines, default=0) + 1):
            found[line].append(Statement(node, parts))
        for child in children:
            if isinstance(child, _BLOCK_MEMBERS):
                visit(child, is_in_function or isinstance(node, _FUNCTIONS))

    visit(module, False)
    return dict(found)


def _uses(
    node: ast.AST, running: ast.Call | None, extent: Extent = "whole", is_passed_on: bool = False
) -> Iterator[Use]:
    inner: list[tuple[ast.AST, Extent]] = [(each, "whole") for each in ast.iter_child_nodes(node)]
    match node:
        case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
            yield Use(name, False, extent, is_passed_on)
        case ast.alias(name) | ast.AugAssign(ast.Attribute(attr=name)):
            yield Use(name, True, extent, is_passed_on)
        case ast.Attribute(value, name, context):
            if isinstance(context, ast.Load):
                yield Use(name, True, extent, is_passed_on)
            inner = [(value, "size" if name in ("append", "extend") else "attributes")]
        case ast.Call(ast.Name("len"), [value]):
            inner = [(value, "size")]
        case ast.Call(ast.Name("getattr" | "hasattr"), [value, ast.Constant(str(name)), *default]):
            yield Use(name, True, extent, is_passed_on)
            inner = [(value, "attributes"), *((each, "whole") for each in default)]
    for child, part in inner:
        is_argument = node is running and child is not running.func
        yield from _uses(child, running, part, is_passed_on or is_argument)


def last_name(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
    return None
