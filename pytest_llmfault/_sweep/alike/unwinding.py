"""Tells whether the application only cleaned up after an exception, without asking which it was.

Such lines do the same for every error that the same clauses catch, whatever values they read. So
one probe shows what they do in a test, and only the classes that the clauses name need to agree.
"""

import ast
from collections.abc import Collection, Iterator

from pytest_llmfault._provider.source_facts import parsed_module
from pytest_llmfault._sweep.alike.footprints import Footprint
from pytest_llmfault._sweep.alike.situations import Place
from pytest_llmfault._sweep.alike.statements import Statement, last_name, statements_at

# The methods by which the standard library keeps a value, which a later line may then look at.
_KEEPING = frozenset(
    {"append", "appendleft", "add", "extend", "insert", "update", "setdefault", "setattr", "set"}
    | {"put", "put_nowait", "set_exception", "set_result"}
)
# The ways to the exception in hand that need no variable.
_FETCHING = frozenset({"exc_info", "format_exc", "__context__", "__cause__"})
_DECIDING = (ast.Subscript, ast.BoolOp, ast.IfExp, ast.Compare, ast.comprehension, ast.NamedExpr)


def clauses_if_only_unwinding(footprint: Footprint) -> set[Place] | None:
    """The clauses that could have caught it. None if the application may have looked further."""
    if not footprint.met_only_exceptions:
        return None
    places = (footprint.in_earlier_calls - footprint.of_the_test) | footprint.in_later_calls
    lines = {
        each: statements_at(parsed_module(each.code.co_filename), each.line) for each in places
    }
    clauses, variables = set(), set(footprint.given_errors)
    for place, statements in lines.items():
        for node, _ in statements:
            if isinstance(node, ast.ExceptHandler):
                clauses.add(place)
                variables.add((place.code, node.name or ""))
            # The lines of the user's own context manager speak for it, unlike those of `suppress`.
            elif isinstance(node, ast.With | ast.AsyncWith) and (
                len(node.items) > 1 or place not in footprint.calling_lines
            ):
                clauses.add(place)
    for place, statements in lines.items():
        # A nested function may use the variable of the one that holds it.
        names = {n for code, n in variables if code == place.code or n in place.code.co_freevars}
        calls_the_user = place in footprint.calling_lines
        if not statements or any(_looks_at(names, each, calls_the_user) for each in statements):
            return None
    return clauses


def _looks_at(errors: Collection[str], statement: Statement, calls_the_user: bool) -> bool:
    nodes = [node for part in statement.parts for node in ast.walk(part)]
    harmless = set(_handed_on(statement.node, calls_the_user))
    for node in nodes:
        match node:
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                harmless.add(left)
            case ast.Call(ast.Attribute(attr="__exit__" | "__aexit__")):
                harmless.update(_arguments_of(node))
            case ast.Call(ast.Attribute(ast.Name("sys"), "exception")):
                return True
            case ast.Name() | ast.Attribute() if last_name(node) in _FETCHING:
                return True
    names = (node for node in nodes if isinstance(node, ast.Name))
    return any(name.id in errors and name not in harmless for name in names)


def _handed_on(statement: ast.AST, calls_the_user: bool) -> Iterator[ast.AST | None]:
    """What is raised, or given to a call whose result is not used, as a logger's is not."""
    match statement:
        case ast.Raise(call, cause):
            yield from (call, cause)
        case ast.Expr(ast.Await(call) | call):
            pass
        case _:
            return
    if not isinstance(call, ast.Call) or last_name(call.func) in _KEEPING:
        return
    for argument in _arguments_of(call):
        yield argument
        # The user's function would get the error's text or status in a variable that we miss.
        parts = list(ast.walk(argument))
        if not calls_the_user and not any(isinstance(part, _DECIDING) for part in parts):
            yield from parts


def _arguments_of(call: ast.Call) -> Iterator[ast.expr]:
    for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
        yield argument.value if isinstance(argument, ast.Starred) else argument
