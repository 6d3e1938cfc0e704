"""What one operation on a reply says about the reply: a comparison, a split, a parser's call."""

import ast
from typing import Any

from pytest_llmfault._explorer.playing_along.definitions import (
    Located,
    constant,
    expect_type,
    members,
    pattern_of,
    resolved,
)
from pytest_llmfault._explorer.playing_along.expectations import EACH, Expected
from pytest_llmfault._explorer.reach.functions import last_name

# The fields in which providers and frameworks wrap a reply's text.
_ENVELOPE = frozenset(
    [
        "body",
        "candidates",
        "choices",
        "completion",
        "content",
        "delta",
        "message",
        "messages",
        "output",
        "parts",
        "response",
        "text",
    ]
)
_JSON_PARSERS = frozenset(("loads", "literal_eval", "raw_decode", "safe_load", "from_json"))
_MODEL_PARSERS = frozenset(
    [
        "model_validate_json",
        "model_validate",
        "parse_raw",
        "parse_obj",
        "validate_json",
        "validate_python",
    ]
)
_SEARCHES = frozenset(("search", "match", "fullmatch", "findall", "finditer"))
_SPLITS = frozenset(("split", "rsplit", "partition", "rpartition", "splitlines"))


def note_comparison(value: Expected, operator: ast.cmpop, other: Located, *, is_left: bool) -> None:
    known = constant(other)
    if isinstance(operator, ast.In | ast.NotIn):
        if is_left:
            value.values += members(other)
        elif value.method == "json" and isinstance(known, str) and value.kind is not str:
            value.part(known)
        else:  # `any(word in reply for word in WORDS)` has bound the name to the collection.
            value.prefixes += _strings(other)
    elif isinstance(known, int | float) and not isinstance(known, bool):
        step = 1 if isinstance(known, int) else 0.1
        around = [known] if isinstance(operator, ast.Eq) else [known + step, known - step]
        is_inclusive = isinstance(operator, ast.GtE | ast.LtE)
        value.values += [round(each, 6) for each in ([known] * is_inclusive + around)]
    elif known not in (None, ""):
        value.values.append(known)


def part_at(value: Expected, key: Any) -> Expected:
    """What `value[key]` gives. `key` is None if it is no constant."""
    if value.method:
        return value.part(key)
    if isinstance(key, str) and key not in _ENVELOPE:  # A library has parsed the reply.
        return value.read_by("json").part(key)
    return value


def each_of(value: Expected) -> Expected:
    """What a loop over the value gives. The chunks of a stream stand for its whole text."""
    if value.method == "pattern":
        return value
    return value.part(EACH) if value.method else value


def as_text(value: Expected) -> Expected:
    """`findall` gives the text of a pattern's only group in place of a match."""
    return value.part(1) if value.method == "pattern" else value


def result_of_method(value: Expected, name: str, arguments: list[Located]) -> Expected | None:
    """What `value.name(*arguments)` gives."""
    first = constant(arguments[0]) if arguments else None
    if name in ("group", "get", "pop") and (value.method or isinstance(first, str)):
        part = part_at(value, first if arguments or name != "group" else 0)
        if name != "group" and len(arguments) > 1:
            _note_default(part, arguments[1])
        return part
    if name in ("groups", "groupdict"):
        return value
    if name in ("items", "keys", "values") and value.method == "json":
        value.kind = dict
        return None
    value = as_text(value)
    if value.method == "json" and not value.parts and hasattr(str, name):
        value.kind = value.kind or str
    if name in _SPLITS:
        separator = first if isinstance(first, str) and first else "\n" if "lines" in name else " "
        return value.read_by("split", separator)
    if name in ("startswith", "removeprefix", "find", "index") and arguments:
        value.prefixes += _strings(arguments[0])
    elif name in ("endswith", "removesuffix") and arguments:
        value.suffixes += _strings(arguments[0])
    elif name == "isdigit":
        value.kind = int
    return (
        None
        if name.startswith(("is", "starts", "ends", "find", "rfind", "index", "count"))
        else value
    )


def result_of_call(call: Located, value: Expected) -> Expected | None:
    """What a function that is not the application's gives, if `value` is among its arguments."""
    assert isinstance(call.node, ast.Call)
    function, arguments = call.node.func, call.node.args
    name = last_name(function)
    receiver = call.at(function.value if isinstance(function, ast.Attribute) else function)
    if name in _JSON_PARSERS or name in _MODEL_PARSERS:
        is_parsed = value.method == "json" and name not in _JSON_PARSERS
        parsed = value if is_parsed else as_text(value).read_by("json")
        if name in _MODEL_PARSERS:
            expect_type(parsed, receiver)
        return parsed
    if name in _SEARCHES:
        flags = [*arguments[2:], *(each.value for each in call.node.keywords)]
        pattern = pattern_of(receiver, []) or (
            pattern_of(call.at(arguments[0]), flags) if arguments else None
        )
        return as_text(value).read_by("pattern", pattern) if pattern else None
    if name in ("int", "float", "round", "Decimal"):
        as_text(value).kind = int if name == "int" else float
        return as_text(value)
    if name in ("get", "index") and (keys := members(receiver)):
        value.values += keys
        return None
    if name == "isinstance" and value.method == "json":
        expect_type(value, call.at(arguments[-1]))
    elif name == "join" and value.method:
        return each_of(value)
    elif isinstance((called := resolved(call.at(function))).node, ast.ClassDef):
        is_unpacked = any(each.arg is None for each in call.node.keywords)
        if is_unpacked and value.method == "json":
            expect_type(value, called)
            return value
        value.values += members(called)
        return None
    return None if name in ("len", "isinstance", "print", "hasattr", "dumps") else value


def result_of_arithmetic(operation: ast.BinOp, value: Expected | None) -> Expected | None:
    """`value` is one of the operands. Texts and lists can be added too, but not to a number."""
    operands = (getattr(each, "value", None) for each in (operation.left, operation.right))
    has_number = any(isinstance(each, int | float) for each in operands)
    if value and value.method == "json" and (has_number or not isinstance(operation.op, ast.Add)):
        value.kind = value.kind or int
    return value


def _strings(code: Located) -> list[str]:
    return [
        each for each in members(code) or [constant(code)] if isinstance(each, str) and each.strip()
    ]


def _note_default(value: Expected, default: Located) -> None:
    if isinstance(default.node, ast.List):
        value.kind = list
    elif (known := constant(default)) is not None:
        value.kind = value.kind or type(known)
