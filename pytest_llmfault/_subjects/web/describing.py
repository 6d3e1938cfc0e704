"""Asks a running application what routes it has."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._subjects.web.client import WebClient
from pytest_llmfault._subjects.web.requests import METHODS, RequestTemplate

# Where FastAPI and Quart-Schema, Django Ninja and Litestar serve their schemas.
_SCHEMA_PATHS = ("/openapi.json", "/api/openapi.json", "/schema/openapi.json")


class Description(NamedTuple):
    schema: dict[str, Any] | None  # in OpenAPI's form
    routes: list[str]  # from the framework's own table, as in "POST /chat"
    failure: str = ""  # set if it has raised an exception for every request


async def describe(app: Any, client: WebClient, headers: dict[str, str]) -> str:
    """A `Description` as JSON, which can leave a fork."""
    schema, errors = None, []
    for path in _SCHEMA_PATHS:
        try:
            response = await client.send(RequestTemplate("GET", path, None, headers), "")
        except HarnessError:
            raise
        except Exception as error:
            errors.append(repr(error))
            continue
        with suppress(ValueError):
            if _is_a_schema(document := response.json()):
                schema = document
                break
    if schema is None and hasattr(app, "openapi"):  # FastAPI has one even if it does not serve it.
        with suppress(Exception):
            schema = app.openapi()
    failure = errors[0] if len(errors) == len(_SCHEMA_PATHS) else ""
    routes = list(dict.fromkeys(_routes_of(app)))
    return json.dumps(Description(schema if _is_a_schema(schema) else None, routes, failure))


def _is_a_schema(document: object) -> bool:
    return isinstance(document, dict) and "openapi" in document and "paths" in document


def _routes_of(app: Any) -> Iterator[str]:
    if hasattr(app, "url_map"):  # Flask and Quart
        for rule in app.url_map.iter_rules():
            if rule.endpoint != "static":
                yield from _with_methods(rule.rule, rule.methods)
    elif hasattr(app, "routes"):
        yield from _starlette_routes(app.routes, "")
    elif type(app).__module__.startswith("django.") and (urls := sys.modules.get("django.urls")):
        yield from _django_routes(urls.get_resolver().url_patterns, "/")


def _with_methods(path: str, methods: Iterable[str] | None) -> Iterator[str]:
    """A view that takes any method is listed as a POST."""
    return (f"{method} {path}" for method in METHODS if method in (methods or ["POST"]))


def _starlette_routes(routes: Iterable[Any], prefix: str) -> Iterator[str]:
    for route in routes:
        path = prefix + getattr(route, "path", "")
        if hasattr(route, "routes"):
            yield from _starlette_routes(route.routes, path)
        elif hasattr(route, "methods"):
            yield from _with_methods(path, route.methods)


def _django_routes(patterns: Iterable[Any], prefix: str) -> Iterator[str]:
    for each in patterns:
        path = prefix + str(each.pattern).removeprefix("^").removesuffix("$")
        if not hasattr(each, "url_patterns"):
            yield from _with_methods(path, None)
        elif each.app_name != "admin":
            yield from _django_routes(each.url_patterns, path)
