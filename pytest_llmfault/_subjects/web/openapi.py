"""Makes up requests that fit the operations of an OpenAPI schema."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._subjects.inputs import PROMPT
from pytest_llmfault._subjects.web.requests import FORM, MULTIPART, RequestTemplate
from pytest_llmfault._wire.documents import Json
from pytest_llmfault._wire.schemas import example

# A DELETE is never made up: it asks no model, and may remove what nobody can restore.
_METHODS = ("post", "put", "patch", "get")
# `example` begins each string with this, unless a format or a pattern forbids it.
FREE_TEXT = "simulated"
_MOST_OPTIONAL_TEXTS = 3
_FIXED_POST = re.compile(r"POST (/[\w/.-]*)")
_TEXT = {"type": "string"}
_MESSAGE = {
    "type": "object",
    "properties": {"role": {"const": "user"}, "content": _TEXT},
    "required": ["role", "content"],
}
_FILE = {
    "type": "object",
    "properties": {"filename": {"const": f"{PROMPT}.txt"}, "content": _TEXT},
    "required": ["filename", "content"],
}
# A handler that reads the body itself has no schema for it. These are the fields that most read.
_USUAL_FIELDS = dict.fromkeys(("message", "prompt", "query", "question", "text", "input"), _TEXT)
_USUAL_BODY = {
    "type": "object",
    "properties": {**_USUAL_FIELDS, "messages": {"type": "array", "items": _MESSAGE}},
    "required": [*_USUAL_FIELDS, "messages"],
}


@dataclass(frozen=True)
class Draft:
    """A request whose free texts have yet to be chosen. They are numbered from 0."""

    method: str
    path: str
    values: Json  # under "path", "query", "header" and "body", as OpenAPI names the places
    content_type: str | None
    is_guessed: bool = False  # The schema does not describe the body.

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def texts(self) -> int:
        found: list[int] = []
        self._with_texts(lambda number: found.append(number))
        return len(found)

    def with_open_path(self) -> "Draft":
        """Leaves the path's placeholders for an earlier response to fill."""
        return replace(self, values=self.values | {"path": {}})

    def request(
        self, text_for: Callable[[int], str | None], headers: Mapping[str, str]
    ) -> RequestTemplate:
        """Where `text_for` gives None, the text is a plain word. `headers` are the user's."""
        values, target = self._with_texts(text_for), self.path
        for name, value in values["path"].items():
            target = target.replace(f"{{{name}}}", _in_url(value))
        query = (
            f"{quote(name)}={_in_url(item)}"
            for name, value in values["query"].items()
            for item in (value if isinstance(value, list) else [value])
        )
        target = "?".join(filter(None, [target, "&".join(query)]))
        made_up = {name: str(value) for name, value in self.values["header"].items()}
        if self.content_type:
            made_up["Content-Type"] = self.content_type
        given = {name.lower() for name in headers}
        made_up = {name: value for name, value in made_up.items() if name.lower() not in given}
        body = values.get("body")
        if self.is_guessed:
            body = {k: v for k, v in values["body"].items() if PROMPT in repr(v)} or None
        return RequestTemplate(self.method, target, body, {**made_up, **headers})

    def _with_texts(self, text_for: Callable[[int], str | None]) -> Json:
        numbers = itertools.count()

        def filled(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: filled(item) for key, item in value.items()}
            if isinstance(value, list):
                return [filled(item) for item in value]
            is_free = isinstance(value, str) and value.startswith(FREE_TEXT)
            return (text_for(next(numbers)) or value) if is_free else value

        return {place: filled(value) for place, value in self.values.items() if place != "header"}


def _in_url(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return PROMPT.join(quote(piece, safe="") for piece in text.split(PROMPT))


def drafts_of(document: Json) -> dict[str, list[Draft]]:
    """For each route, the request with just what is required, and then some with one more text.

    The list is empty if nothing could be made up.
    """
    drafts: dict[str, list[Draft]] = {}
    reader = _SchemaReader(document)
    for path, item in document["paths"].items():
        for method in filter(item.__contains__, _METHODS):
            own = drafts[f"{method.upper()} {path}"] = []
            with suppress(HarnessError, LookupError):
                own += reader.drafts(method.upper(), path, item[method], item.get("parameters", []))
    return drafts


def schema_for(routes: Iterable[str]) -> Json:
    """Stands in for a missing schema, with those routes that take a POST at a fixed path."""
    paths = (found[1] for route in routes if (found := _FIXED_POST.fullmatch(route)))
    return {"paths": {path: {"post": {}} for path in paths}}


class _SchemaReader:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._components = self._as_a_user_would(document.get("components", {}))
        self._known_values = dict(self._find_known_values())

    def drafts(
        self, method: str, path: str, operation: Json, shared: list[Json]
    ) -> Iterator[Draft]:
        places: Json = {place: _object({}, []) for place in ("path", "query", "header")}
        for parameter in map(self._resolved, [*shared, *operation.get("parameters", [])]):
            if place := places.get(parameter["in"]):
                place["properties"][parameter["name"]] = self._schema_of(parameter)
                if parameter.get("required"):
                    place["required"].append(parameter["name"])
        content_type, body = self._body_of(operation)
        takes_nothing = not any(place["required"] for place in places.values())
        if body is None and method != "GET" and takes_nothing:
            body = _USUAL_BODY
        if body is not None:
            places["body"] = body

        def draft(schemas: Json) -> Draft:
            whole = _object(schemas, list(schemas)) | {"components": self._components}
            values = example(whole, f"{method} {path}", None)
            return Draft(method, path, values, content_type, is_guessed=body is _USUAL_BODY)

        yield draft(places)
        optional = (
            (place, name)
            for place in ("body", "query")
            for name, schema in places.get(place, {}).get("properties", {}).items()
            if name not in places[place].get("required", ()) and self._holds_text(schema)
            if not (place == "query" and "body" in places)
        )
        for place, name in itertools.islice(optional, _MOST_OPTIONAL_TEXTS):
            required = [*places[place].get("required", ()), name]
            yield draft(places | {place: places[place] | {"required": required}})

    def _schema_of(self, parameter: Json) -> Json:
        """A path's parameter mostly names something that must exist, so a known value is kept."""
        if parameter["in"] != "query" and parameter["name"] in self._known_values:
            return {"const": self._known_values[parameter["name"]]}
        schema: Json = parameter.get("schema", _TEXT)
        return schema

    def _find_known_values(self) -> Iterator[tuple[str, object]]:
        """The defaults and examples that any operation gives for a parameter of each name."""
        for item in self._document["paths"].values():
            for holder in (item, *(item[method] for method in _METHODS if method in item)):
                for parameter in map(self._resolved, holder.get("parameters", ())):
                    schema = parameter.get("schema", {})
                    known = [parameter.get("example"), schema.get("default")]
                    known += schema.get("examples", ())
                    yield from ((parameter["name"], value) for value in known if value is not None)

    def _body_of(self, operation: Json) -> tuple[str | None, Json | None]:
        """The content type, unless it is JSON, and the schema."""
        content = self._resolved(operation.get("requestBody", {})).get("content", {})
        if not content:
            return None, None
        media_type = min(content, key=lambda name: "json" not in name)
        schema = self._as_a_user_would(self._resolved(content[media_type].get("schema", {})))
        if "json" not in media_type:
            return media_type, schema if media_type in (FORM, MULTIPART) else _TEXT
        if schema.get("type") == "string":
            return media_type, schema
        return None, _USUAL_BODY if _is_any_object(schema) else schema

    def _as_a_user_would(self, node: Any) -> Any:
        """Narrows each schema within, so that a chat has a user's message, and a file has text."""
        if isinstance(node, list):
            return [self._as_a_user_would(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node.get("type") == "string" and (
            node.get("format") == "binary" or "contentMediaType" in node
        ):
            return _FILE
        schema = {key: self._as_a_user_would(value) for key, value in node.items()}
        for keyword in ("anyOf", "oneOf"):
            if isinstance(branches := schema.get(keyword), list):
                schema[keyword] = sorted(branches, key=lambda each: not self._is_from_user(each))
        if schema.get("type") == "array" and _is_any_object(schema.get("items", {})):
            schema["items"] = _MESSAGE
        if schema.get("type") == "object" and "properties" in schema:
            self._narrow_fields(schema)
        return schema

    def _narrow_fields(self, schema: Json) -> None:
        fields = schema["properties"]
        for name in schema.get("required", ()):
            if name in fields and self._resolved(fields[name]).keys() <= {"title", "description"}:
                fields[name] = {"const": {}}  # It takes any value, and is seldom a text.
        if self._is_from_user(schema):
            fields["role"] = {"const": "user"}
            schema["required"] = [*schema.get("required", ()), *({"content"} & fields.keys())]
        # A constant may tell the members of a union apart, and then cannot be left out.
        constants = [name for name, each in fields.items() if "const" in self._resolved(each)]
        schema["required"] = [*schema.get("required", ()), *constants]
        if any(map(self._is_chat, fields.values())):  # Its other lists, as of tools, stay empty.
            for name, each in fields.items():
                if each.get("type") == "array" and not (self._is_chat(each) or "minItems" in each):
                    fields[name] = {"const": []}

    def _is_from_user(self, schema: Any) -> bool:
        """Whether it is a chat's message, with a role that may be the user's."""
        role = self._resolved(schema).get("properties", {}).get("role")
        if role is None:
            return False
        role = self._resolved(role)
        return "user" in role.get("enum", [role.get("const", "user")])

    def _is_chat(self, schema: Any) -> bool:
        items = self._resolved(self._resolved(schema).get("items", {}))
        return any(map(self._is_from_user, _branches(items)))

    def _holds_text(self, schema: Any) -> bool:
        return any(
            each == _FILE
            or each.get("items") == _TEXT
            or self._is_chat(each)
            or (each.get("type") == "string" and not {"enum", "const", "format"} & each.keys())
            for each in map(self._resolved, _branches(self._resolved(schema)))
        )

    def _resolved(self, node: Any) -> Json:
        if not isinstance(node, dict):
            return {}
        if not str(node.get("$ref")).startswith("#/"):
            return node
        found = self._document
        for part in node["$ref"].split("/")[1:]:
            found = found[part]
        return found


def _object(properties: Json, required: list[str]) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _branches(schema: Json) -> list[Any]:
    return schema.get("anyOf") or schema.get("oneOf") or [schema]


def _is_any_object(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return False
    return not {"properties", "$ref", "anyOf", "oneOf", "allOf"} & schema.keys()
