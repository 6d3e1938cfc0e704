"""Reads from the source what cannot be recorded: a line's loop, its decorator and its `return`."""

import ast
import gc
import linecache
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from pytest_llmfault._model.code import Site, SourceFacts

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def source_facts(site: Site, first_line: int = 1) -> SourceFacts:
    """`first_line` is where the line's function begins. With no source, nothing is known."""
    if not site.line:
        return SourceFacts()
    nodes = list(_holding(_function_at(site.file, first_line), site.line))
    if not nodes:
        nodes = list(_holding(parsed_module(site.file), site.line))
    if site.function == "<lambda>":
        bodies = (node.body for node in nodes if isinstance(node, ast.Lambda))
        return SourceFacts(returns_whole=any(map(_is_a_call, bodies)))
    start = max((i for i, node in enumerate(nodes) if isinstance(node, _FUNCTIONS)), default=0)
    found = SourceFacts()
    for node in nodes[start:]:  # An inner node overrules an outer one.
        if isinstance(node, _FUNCTIONS) and node.decorator_list:
            found = found._replace(decorator=node.decorator_list[0].lineno)
        elif isinstance(node, _LOOPS) and _within(node.body, site.line):
            found = found._replace(loop=node.lineno)
        elif isinstance(node, ast.Return):
            found = found._replace(returns_whole=_is_a_call(node.value))
    return found


@lru_cache(maxsize=64)
def _function_at(file: str, first_line: int) -> ast.AST:
    """Parses one function, since a library's file may be long. Empty if that cannot be done."""
    lines = linecache.getlines(file)[first_line - 1 :]
    if not lines or not lines[0].lstrip().startswith(("@", "def ", "async def ")):
        return _parsed("")
    text = "".join(lines[: _length_of_function(lines)])
    if lines[0][0].isspace():
        return _parsed("\n" * (first_line - 2) + "if True:\n" + text)
    return _parsed("\n" * (first_line - 1) + text)


def _length_of_function(lines: Sequence[str]) -> int:
    """Its lines end at the first statement after the `def` that is indented no deeper."""
    depth = len(lines[0]) - len(lines[0].lstrip())
    has_begun = False
    for index, line in enumerate(lines):
        text = line.lstrip()
        if text and not text.startswith("#") and len(line) - len(text) <= depth:
            if has_begun and not text.startswith((")", "]")):
                return index
            has_begun = has_begun or text.startswith(("def ", "async def "))
    return len(lines)


@lru_cache(maxsize=32)
def parsed_module(file: str) -> ast.Module:
    """Empty if the file has no source."""
    return _parsed("".join(linecache.getlines(file)))


def _parsed(text: str) -> ast.Module:
    # Python 3.11 raises SystemError if a finalizer parses something in the middle of our parse.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
    finally:
        if was_collecting:
            gc.enable()


def _holding(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The nodes that span the line, the outermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or _within([child], line):
            yield child
            yield from _holding(child, line)


def _within(nodes: Iterable[ast.AST], line: int) -> bool:
    return any(vars(node)["lineno"] <= line <= vars(node)["end_lineno"] for node in nodes)


def _is_a_call(value: ast.AST | None) -> bool:
    """`str(call())` and `call().strip()` take a part of the result, and so do not count."""
    value = value.value if isinstance(value, ast.Await) else value
    if not isinstance(value, ast.Call):
        return False
    is_conversion = isinstance(value.func, ast.Name) and value.func.id == "str"
    on_a_result = isinstance(value.func, ast.Attribute) and isinstance(value.func.value, ast.Call)
    return not is_conversion and not on_a_result
