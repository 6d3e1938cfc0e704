"""What one operation on a reply says about the reply: a comparison, a split, a parser's call."""

import ast
import re
from datetime import UTC, datetime
from typing import Any

from pytest_llmfault._explorer.playing_along.declared_types import expect_type
from pytest_llmfault._explorer.playing_along.definitions import (
    Located,
    constant,
    is_module,
    members,
    pattern_of,
    resolved,
)
from pytest_llmfault._explorer.playing_along.expectations import EACH, Expected
from pytest_llmfault._explorer.playing_along.listings import HARMLESS_PROGRAMS
from pytest_llmfault._explorer.reach.functions import last_name

# The fields in which providers and frameworks wrap a reply's text, and those that stand beside it.
_ENVELOPE = re.compile(
    "body|candidates|choices|completion|content|delta|messages?|output|parts|response|text"
)
_BESIDE_THE_TEXT = re.compile(
    r"\w*(?:_reason|usage|metadata|tool_calls|status)\w*|id|model|refusal|role|type"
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
_ANY_TIME = datetime(2030, 1, 1, tzinfo=UTC)
_SEARCHES = frozenset(("search", "match", "fullmatch", "findall", "finditer"))
_SPLITS = frozenset(("split", "rsplit", "partition", "rpartition", "splitlines"))


def note_comparison(value: Expected, operator: ast.cmpop, other: Located, *, is_left: bool) -> None:
    known = constant(other)
    if isinstance(operator, ast.In | ast.NotIn):
        if is_left:
            value.values += members(other)
        elif value.method == "json" and value.kind is not str:
            note_keys(value, other)
        else:
            value.prefixes += _strings(other)
    elif isinstance(known, int | float) and not isinstance(known, bool):
        step = 1 if isinstance(known, int) else 0.1
        around = (
            [known] if isinstance(operator, ast.Eq | ast.NotEq) else [known + step, known - step]
        )
        is_inclusive = isinstance(operator, ast.GtE | ast.LtE)
        value.values += [round(each, 6) for each in ([known] * is_inclusive + around)]
    elif known not in (None, ""):
        value.values.append(known)


def note_keys(value: Expected, keys: Located) -> None:
    for key in _strings(keys) if value.method == "json" else ():
        value.part(key)


def part_at(value: Expected, key: Any) -> Expected | None:
    """What `value[key]` gives. `key` is None if it is no constant."""
    if value.kind is str:
        return None
    if value.method == "json" and isinstance(key, int):  # The items of an array are alike.
        return value.part(EACH)
    if value.method:
        return value.part(key)
    if not isinstance(key, str) or _ENVELOPE.fullmatch(key):
        return value
    if value.may_be_parsed and not _BESIDE_THE_TEXT.fullmatch(key):
        return value.read_by("json").part(key)
    return None


def attribute_of(value: Expected, name: str) -> Expected | None:
    if value.method == "json":
        return value.parts.get(name)
    return None if _BESIDE_THE_TEXT.fullmatch(name) else value


def each_of(value: Expected) -> Expected:
    """What a loop over the value gives. The chunks of a stream stand for its whole text."""
    if value.method == "pattern":
        return value
    return value.part(EACH) if value.method else value


def list_of(item: Expected) -> Expected:
    """A list that the code has built from parts of the reply."""
    return Expected("split", parts={EACH: item})


def as_text(value: Expected) -> Expected:
    """`findall` gives the text of a pattern's only group in place of a match."""
    return value.part(1) if value.method == "pattern" else value


def result_of_method(value: Expected, name: str, arguments: list[Located]) -> Expected | None:
    """What `value.name(*arguments)` gives."""
    first = constant(arguments[0]) if arguments else None
    if name in ("group", "get", "pop") and (value.method or isinstance(first, str)):
        part = part_at(value, first if arguments or name != "group" else 0)
        if part and name != "group" and len(arguments) > 1:
            _note_default(part, arguments[1])
        return part
    if name in ("groups", "groupdict"):
        return value
    if name in ("items", "keys", "values") and value.method == "json":
        value.kind = dict
        return value if name == "keys" else None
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


def result_of_call(call: ast.Call, code: Located, value: Expected) -> Expected | None:
    """What a function that is not the application's gives, if `value` is among its arguments."""
    function, arguments = call.func, [code.at(each) for each in call.args]
    name = last_name(function)
    receiver = code.at(function.value if isinstance(function, ast.Attribute) else function)
    if name in _JSON_PARSERS or name in _MODEL_PARSERS:
        is_parsed = value.method == "json" and name in _MODEL_PARSERS
        parsed = value if is_parsed else as_text(value).read_by("json")
        if name in _MODEL_PARSERS:
            expect_type(parsed, receiver)
        return parsed
    if name in _SEARCHES:
        flags = [*call.args[2:], *(each.value for each in call.keywords)]
        patterns = (pattern_of(each, flags) for each in (receiver, *arguments[:1]))
        pattern = next(filter(None, patterns), None)
        return as_text(value).read_by("pattern", pattern) if pattern else None
    if name in ("int", "float", "round", "Decimal"):
        as_text(value).kind = int if name == "int" else float
        return as_text(value)
    if name == "len":
        value.length = value.length or Expected()
        return value.length
    if name == "join":
        return each_of(value)
    if isinstance(resolved(code.at(function)).node, ast.ClassDef):
        is_unpacked = any(each.arg is None for each in call.keywords)
        if is_unpacked or members(code.at(function)):  # `Model(**data)`, or an enum
            expect_type(value, code.at(function))
        return value if is_unpacked else None
    if _note_final_use(value, name, receiver, arguments):
        return None
    # A function such as `re.sub` tidies a text up. An object, such as a store, does more with it.
    is_method = isinstance(function, ast.Attribute) and not is_module(receiver)
    return None if is_method else value


def _note_final_use(
    value: Expected, name: str, receiver: Located, arguments: list[Located]
) -> bool:
    """Whether the function is one that gives nothing of the reply back."""
    match name:
        case "get" | "index" if keys := members(receiver):
            value.values += keys
        case "issubset":
            note_keys(value, receiver)
        case "isinstance" if value.method == "json":
            expect_type(value, arguments[-1])
        case "fromisoformat":
            as_text(value).limit_to([_ANY_TIME.date().isoformat()])
        case "strptime" if layouts := _strings(arguments[-1]):
            as_text(value).limit_to([_ANY_TIME.strftime(layouts[0])])
        case "execute" | "read_sql" | "read_sql_query":
            as_text(value).values.append(HARMLESS_PROGRAMS["sql"])
        case "exec":
            as_text(value).values.append(HARMLESS_PROGRAMS["python"])
        case _:
            return name in ("isinstance", "print", "hasattr", "dumps")
    return True


def note_arithmetic(value: Expected, operator: ast.operator, other: Located) -> None:
    """Texts and lists can be added too, but not to a number. Sets of keys can be subtracted."""
    if members(other) and isinstance(operator, ast.Sub | ast.BitAnd):
        note_keys(value, other)
    elif value.method == "json" and (
        isinstance(constant(other), int | float) or isinstance(operator, ast.Sub | ast.Mult)
    ):
        value.kind = value.kind or int


def _strings(code: Located) -> list[str]:
    """The variable of a loop stands for every string that it runs over."""
    return [
        each for each in members(code) or [constant(code)] if isinstance(each, str) and each.strip()
    ]


def _note_default(value: Expected, default: Located) -> None:
    if isinstance(default.node, ast.List):
        value.kind = list
    elif (known := constant(default)) is not None:
        value.kind = value.kind or type(known)
