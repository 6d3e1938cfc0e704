"""Reads the source around a line, for the `except`, the loop and the wait that govern it."""

import ast
import linecache
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache

from pytest_llmfault._model.code import Site, Surroundings

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_NO_PROVIDERS_ERROR = (
    *("CancelledError", "GeneratorExit", "KeyboardInterrupt"),
    *("StopAsyncIteration", "StopIteration"),
)


@lru_cache(maxsize=1024)
def surroundings(site: Site) -> Surroundings:
    """With no source to read, nothing is known."""
    nodes = list(_holding(_parsed(site.file), site.line))
    if site.function == "<lambda>":
        bodies = (node.body for node in nodes if isinstance(node, ast.Lambda))
        return Surroundings(returns_whole=any(map(_is_a_call, bodies)))
    start = max((i for i, node in enumerate(nodes) if isinstance(node, _FUNCTIONS)), default=0)
    found = Surroundings()
    loop: ast.AST | None = None
    for node in nodes[start:]:  # An inner node overrules an outer one.
        if isinstance(node, _FUNCTIONS) and node.decorator_list:
            found = found._replace(decorator=node.decorator_list[0].lineno)
        elif isinstance(node, _LOOPS) and _within(node.body, site.line):
            loop, found = node, found._replace(loop=node.lineno, wait=_sleep_in(node) or found.wait)
        elif isinstance(node, ast.Try | ast.TryStar) and _within(node.body, site.line):
            handlers = _likeliest_first(node.handlers)
            if handler := next(filter(_may_swallow, handlers), None):
                # One that only calls a function may have that raise.
                gives = (ast.Return, ast.Yield, *([] if loop else [ast.Assign]))
                ends_it = not _has(handler, ast.Raise) and _has(handler, *gives)
                found = found._replace(handler=handler.lineno, handler_ends_it=ends_it)
            if loop and (handler := next(filter(_may_go_on, handlers), None)):
                wait = _sleep_in(handler) or found.wait
                found = found._replace(loop_handler=handler.lineno, wait=wait)
        elif isinstance(node, ast.ExceptHandler):
            found = found._replace(handling=node.lineno, wait=_sleep_in(node) or found.wait)
        elif isinstance(node, ast.Return):
            found = found._replace(returns_whole=_is_a_call(node.value))
    return found


@lru_cache(maxsize=32)
def _parsed(file: str) -> ast.AST:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _holding(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The nodes that span the line, the outermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or _within([child], line):
            yield child
            yield from _holding(child, line)


def _within(nodes: Iterable[ast.AST], line: int) -> bool:
    return any(vars(node)["lineno"] <= line <= vars(node)["end_lineno"] for node in nodes)


def _likeliest_first(handlers: Iterable[ast.ExceptHandler]) -> list[ast.ExceptHandler]:
    """Those that can catch a provider's error. One that catches everything surely does."""
    caught = {each: ast.unparse(each.type) if each.type else "BaseException" for each in handlers}
    able = (each for each in caught if caught[each].rpartition(".")[2] not in _NO_PROVIDERS_ERROR)
    return sorted(able, key=lambda each: caught[each] not in ("Exception", "BaseException"))


def _has(node: ast.AST, *kinds: type[ast.AST]) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


def _may_swallow(handler: ast.ExceptHandler) -> bool:
    return _has(handler, ast.Return, ast.Continue) or not isinstance(handler.body[-1], ast.Raise)


def _may_go_on(handler: ast.ExceptHandler) -> bool:
    goes_on = _has(handler, ast.Continue)
    return goes_on or not isinstance(handler.body[-1], ast.Raise | ast.Return | ast.Break)


def _sleep_in(node: ast.AST) -> int | None:
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    sleeps = (f.lineno for f in calls if getattr(f, "attr", getattr(f, "id", "")) == "sleep")
    return min(sleeps, default=None)


def _is_a_call(value: ast.AST | None) -> bool:
    """`str(call())` and `call().strip()` take a part of the result, and so do not count."""
    value = value.value if isinstance(value, ast.Await) else value
    if not isinstance(value, ast.Call):
        return False
    is_conversion = isinstance(value.func, ast.Name) and value.func.id == "str"
    on_a_result = isinstance(value.func, ast.Attribute) and isinstance(value.func.value, ast.Call)
    return not is_conversion and not on_a_result
