"""What a type that parses a reply, such as a pydantic model, expects of it."""

import ast
from contextlib import suppress

from pytest_llmfault._explorer.playing_along.definitions import (
    Located,
    constant,
    members,
    pattern_of,
    resolved,
)
from pytest_llmfault._explorer.playing_along.expectations import EACH, Expected
from pytest_llmfault._explorer.reach.functions import last_name
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._wire import strings
from pytest_llmfault._wire.schemas import example

_MOST_STEPS = 8  # from a type to one within it
_KINDS = {
    **{kind.__name__: kind for kind in (str, int, float, bool, list, dict)},
    **dict.fromkeys(("List", "Sequence", "set", "Set", "tuple", "Tuple"), list),
    **dict.fromkeys(("Dict", "Mapping"), dict),
}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_FORMATS = {
    "date": "date",
    "datetime": "date-time",
    "UUID": "uuid",
    "EmailStr": "email",
    **dict.fromkeys(("HttpUrl", "AnyUrl", "AnyHttpUrl"), "url"),
}


def expect_type(value: Expected, annotation: Located, steps: int = _MOST_STEPS) -> None:
    """Notes that a JSON value must fit a type, such as a pydantic model or `list[int]`."""
    if steps <= 0:
        return
    code = resolved(annotation)
    match code.node:
        case ast.ClassDef():
            _expect_class(value, code.node, code, steps - 1)
        case ast.Constant(str(name)):
            expect_type(value, code.at(ast.Name(name)), steps - 1)
        case ast.BinOp(first) | ast.Tuple([first, *_]) | ast.Call(ast.Name("TypeAdapter"), [first]):
            expect_type(value, code.at(first), steps - 1)
        case ast.Subscript(generic, given):
            arguments = given.elts if isinstance(given, ast.Tuple) else [given]
            if last_name(generic) == "Literal":
                value.limit_to(members(code.at(ast.List(arguments))))
            elif kind := _KINDS.get(last_name(generic)):
                value.kind = kind
                item = arguments[-1] if kind is dict else arguments[0]
                expect_type(value.part(EACH), code.at(item), steps - 1)
            else:  # `Optional`, `Union` or `Annotated`
                expect_type(value, code.at(arguments[0]), steps - 1)
        case ast.Name(name) if name in _KINDS:
            value.kind = value.kind or _KINDS[name]
        case ast.Name(name) | ast.Attribute(_, name) if name in _FORMATS:
            value.limit_to([strings.fitting({"format": _FORMATS[name]}, "", 0)])


def _expect_class(value: Expected, written: ast.ClassDef, code: Located, steps: int) -> None:
    if choices := members(code):
        value.limit_to(choices)
    for base in written.bases:
        expect_type(value, code.at(base), steps)
    for each in written.body:
        if isinstance(each, ast.AnnAssign) and "ClassVar" not in ast.unparse(each.annotation):
            _expect_field(value, each, code, steps)


def _expect_field(value: Expected, field: ast.AnnAssign, owner: Located, steps: int) -> None:
    keywords = (node for node in ast.walk(field) if isinstance(node, ast.keyword))
    settings = {each.arg: owner.at(each.value) for each in keywords}
    known = {name: constant(code) for name, code in settings.items()}
    part = value.part(known.get("alias") or last_name(field.target))
    expect_type(part, owner.at(field.annotation), steps)
    if "pattern" in settings and (pattern := pattern_of(settings["pattern"], [])):
        part.limit_to([strings.fitting({"pattern": pattern}, "", 0)])
    bounds = {_BOUNDS[name]: known[name] for name in _BOUNDS if known.get(name) is not None}
    if bounds and part.kind in (int, float):
        with suppress(HarnessError):
            kind = "integer" if part.kind is int else "number"
            part.values.append(example({"type": kind, **bounds}, "a field", None))
