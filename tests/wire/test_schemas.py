"""Values made up for a JSON schema."""

import datetime
import json
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from pytest_llmfault import _wire
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.markers import find_markers
from tests.wire.support import SCHEMA, STAMP, request_for


def reply_for(schema):
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return _wire.synthesize(request_for("chat", response_format=format), STAMP)


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Sum(BaseModel):
    left: "Sum | int"
    right: "Sum | int"


class Tree(BaseModel):
    children: list["Tree"]
    parent: "Tree | None" = None


def within(kind, **rules):
    return Annotated[kind, Field(**rules)]


@pytest.mark.parametrize(
    "kind",
    [
        Sum,
        Tree,
        within(Cat | Dog, discriminator="kind"),
        tuple[int, str, bool],
        tuple[()],
        list[Any],
        within(set[int], min_length=3),
        within(set[str], min_length=3),
        within(set[Literal["a", "b"]], min_length=2),
        within(set[within(int, le=0)], min_length=3),
        within(set[uuid.UUID], min_length=2),
        within(list[int], max_length=0),
        within(dict[str, int], min_length=2),
        within(dict[Literal["a", "b"], int], min_length=1),
        within(dict[within(str, pattern="^x-[a-z]+$"), int], min_length=2),
        within(int, gt=5, lt=7),
        within(int, lt=-3, multiple_of=7),
        within(float, gt=0, lt=0.001),
        within(float, ge=0.3, multiple_of=0.25),
        within(str, min_length=50),
        within(str, max_length=1),
        within(str, pattern=r"^\w+@\w+\.com$", max_length=9),
        within(str, pattern=r"^[a-z ]+$", min_length=40, max_length=41),
        within(str, pattern=r"^(\+47|0047)?[^0\D]\d{7}$"),
        datetime.time,
        pydantic.AwareDatetime,
        pydantic.FutureDate,
        pydantic.HttpUrl,
        pydantic.UUID1,
        pydantic.IPvAnyNetwork,
        pydantic.Base64Str,
        None,
    ],
    ids=lambda kind: str(kind)[-60:],
)
def test_what_pydantic_emits(kind):
    adapter = pydantic.TypeAdapter(kind)
    reply = reply_for(adapter.json_schema())
    adapter.validate_json(reply.text)
    jsonschema.validate(json.loads(reply.text), adapter.json_schema())
    assert reply == reply_for(adapter.json_schema())


@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["null", "integer"], "minimum": 3},
        {
            "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
            "required": ["next"],
        },
        {"allOf": [SCHEMA, {"properties": {"days": {"minimum": 9}}}]},
        {"allOf": [{"type": "number"}, {"type": "integer", "maximum": -1}]},
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"const": [1]}}},
        {"type": "object", "required": ["x"], "additionalProperties": {"type": "integer"}},
        {"type": "object", "properties": {"a": True, "b": False, "c": {}}, "maxProperties": 1},
    ],
    ids=json.dumps,
)
def test_what_people_write(schema):
    jsonschema.validate(json.loads(reply_for(schema).text), schema)


@pytest.mark.parametrize("link", ["optional", "nullable", "list"])
def test_many_types_that_refer_to_each_other(link):
    def field(name):
        reference = {"$ref": f"#/$defs/{name}"}
        nullable = {"anyOf": [reference, {"type": "null"}]}
        return {"optional": reference, "nullable": nullable, "list": {"items": reference}}[link]

    names = list("abcdefghi")
    required = ["id"] if link == "optional" else ["id", *names]
    fields = {name: field(name) for name in names} | {"id": {"type": "integer"}}
    schema = {
        "$ref": "#/$defs/a",
        "$defs": {name: {"properties": fields, "required": required} for name in names},
    }
    jsonschema.validate(json.loads(reply_for(schema).text), schema)


def test_geminis_dialect():
    numbers = {"type": "ARRAY", "min_items": "2", "items": {"type": "INTEGER", "enum": ["7"]}}
    schema = {"type": "OBJECT", "properties": {"n": numbers, "b": {"type": "BOOLEAN"}}}
    assert json.loads(reply_for(schema).text) == {"n": [7, 7], "b": True}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "integer", "minimum": 5, "maximum": 4}, "no number"),
        ({"type": "string", "pattern": r"^\p{Greek}+$"}, "no string"),
        ({"type": "string", "minLength": 10**12}, "no string"),
        ({"type": "array", "minItems": 10**12}, "more than 20000 values"),
        ({"items": {"type": "boolean"}, "minItems": 3, "uniqueItems": True}, "different items"),
        ({"properties": {"x": {"$ref": "#"}}, "required": ["x"]}, "without end"),
        ({"$ref": "https://example.com/schema"}, "outside"),
        ({"$ref": "#/missing"}, "not valid"),
        ({"type": "string", "not": {"const": "a"}}, "'not' is not supported"),
    ],
)
def test_what_cannot_be_satisfied_says_so(schema, cause):
    with pytest.raises(HarnessError, match=rf"{cause}.*llmfault\.reply"):
        reply_for(schema)


def test_markers_are_unique_and_whole_within_the_parts():
    reply = reply_for({"type": "array", "items": {"type": "string"}, "minItems": 150})
    markers = [marker for part in reply.parts for marker in find_markers(part)]
    assert [marker.part for marker in markers] == list(range(100))


def test_the_global_generator_is_left_alone():
    state = random.getstate()
    reply_for({"type": "string", "pattern": "^[a-f]{3,9}!$"})
    assert random.getstate() == state


def test_required_tools_are_called_in_turn_and_then_the_last_again():
    tools = [{"type": "function", "function": {"name": name}} for name in ("search", "finish")]
    messages, names = [], []
    for _ in range(3):
        request = request_for("chat", messages=messages, tools=tools, tool_choice="required")
        (call,) = _wire.synthesize(request, STAMP).tool_calls
        names.append(call.name)
        messages.append({"role": "assistant", "tool_calls": [{"function": {"name": call.name}}]})
    assert names == ["search", "finish", "finish"]
