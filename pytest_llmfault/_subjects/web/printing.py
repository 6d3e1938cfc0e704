"""Writes a request, and the name of its application, as source for a reproduction."""

import re
import sys
from types import ModuleType
from typing import Any

from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._safety.secrets import is_credential, looks_random, may_be_credential
from pytest_llmfault._safety.urls import hide_in_urls
from pytest_llmfault._subjects.inputs import PROMPT
from pytest_llmfault._subjects.web.openapi import FREE_TEXT
from pytest_llmfault._subjects.web.requests import RequestTemplate, is_secret_header

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def arguments_for(request: RequestTemplate, source: SourceWriter) -> list[str]:
    """A printed test reads each secret from the environment."""
    arguments = [_route(request.route, source)]
    if request.body is not None:
        arguments.append(f"body={_body(request.body, source)}")
    pairs = [
        f"{name!r}: {_secret(name, source) if is_secret_header(name) else repr(value)}"
        for name, value in request.headers.items()
    ]
    return [*arguments, f"headers={{{', '.join(pairs)}}}"] if pairs else arguments


def _route(route: str, source: SourceWriter) -> str:
    """Output hides each part of a URL that is not known to be harmless, but a test needs them all.

    So a route with such parts is written as a sum, in which only its secrets are left out.
    """
    if hide_in_urls(route) == route:
        return repr(route)
    terms: list[str] = []
    text = ""
    pieces = re.split(r"([/?&=])", route)
    for index, piece in enumerate(pieces):
        name = pieces[index - 2] if pieces[index - 1] == "=" else ""
        is_token = looks_random(piece) and not _UUID.fullmatch(piece)
        if is_token or (may_be_credential(name) and piece not in (PROMPT, FREE_TEXT)):
            terms += repr(text), _secret(name or "path", source)
            text = ""
        elif hide_in_urls(text + piece) != text + piece:
            terms.append(repr(text))
            text = piece
        else:
            text += piece
    return " + ".join([*terms, repr(text)] if text else terms)


def _body(value: Any, source: SourceWriter, name: str = "") -> str:
    if isinstance(value, dict):
        pairs = (f"{key!r}: {_body(item, source, str(key))}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(_body(item, source, name) for item in value)}]"
    is_given = isinstance(value, str) and PROMPT not in value and value not in ("", FREE_TEXT)
    return _secret(name, source) if is_given and is_credential(name) else repr(value)


def _secret(name: str, source: SourceWriter) -> str:
    variable = "HTTP_" + re.sub(r"\W", "_", name.upper())
    return f"{source.module('os')}.environ[{variable!r}]"


def global_name_of(app: object) -> str | None:
    """The `module:name` of an object, which does not know where it was made."""
    owners = Sources()
    for name, module in list(sys.modules.items()):
        names = vars(module) if type(module) is ModuleType else {}
        is_importable = name != "__main__" and all(map(str.isidentifier, name.split(".")))
        if is_importable and owners.source_of(names.get("__file__") or "<frozen"):
            for key, value in list(names.items()):
                if value is app:
                    return f"{name}:{key}"
    return None
