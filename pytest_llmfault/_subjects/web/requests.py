"""A request with `{prompt}` in it, and how that is encoded for each prompt."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, quote_plus, urlencode

from pytest_llmfault._provider.asgi import ClientRequest
from pytest_llmfault._safety import secrets
from pytest_llmfault._subjects.inputs import PROMPT, has_prompt, with_prompt

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MULTIPART, TEXT = "multipart/form-data", "text/plain"
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
# A name in braces in a route. Unless it is `prompt`, an earlier response gives its value.
PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")

# Django accepts this host while DEBUG is on, and most lists of trusted hosts have it.
_USUAL_HEADERS = {"host": "localhost", "accept": "*/*", "user-agent": "pytest-llmfault"}
_BOUNDARY = "llmfault-6f1d0c52b7e94a38"
_FORM_FIELDS = re.compile(r"[\w.\[\]-]+=[^&\n]*(&[\w.\[\]-]+=[^&\n]*)*")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class RequestTemplate:
    method: str
    target: str  # the path, with any query
    body: Any = None  # None, text, bytes, or a value to send as JSON or as the fields of a form
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def route(self) -> str:
        return f"{self.method} {self.target}"

    @property
    def has_prompt(self) -> bool:
        return has_prompt([self.target, self.body, dict(self.headers)])

    def filled(self, prompt: str, values: Mapping[str, str]) -> ClientRequest:
        """`values` are those of the route's other placeholders."""
        known = {**values, "prompt": prompt}
        target = PLACEHOLDER.sub(
            lambda found: quote(known.get(found[1], found[0]), safe=""), self.target
        )
        headers = dict(_USUAL_HEADERS)
        for name, value in self.headers.items():
            headers[name.lower()] = value.replace(PROMPT, " ".join(prompt.split()))
        content = b""
        if self.body is not None:
            content_type = headers.get("content-type") or _usual_type(self.body)
            headers["content-type"], content = _encoded(self.body, content_type, prompt)
        if content or self.method != "GET":
            headers["content-length"] = str(len(content))
        url = f"http://{headers['host']}{quote(target, safe='/%?&=:@!$()*+,;~')}"
        return ClientRequest(self.method, url, headers, content)


def request_template(route: str, body: Any, headers: Mapping[str, str]) -> RequestTemplate:
    """Checks what a user has given. A bare path is a POST, unless the prompt is in it."""
    words = route.strip().split(maxsplit=1) if isinstance(route, str) else []
    if len(words) == 1:
        words.insert(0, "GET" if body is None and PROMPT in route else "POST")
    if len(words) != 2 or words[0].upper() not in METHODS or not words[1].startswith("/"):
        raise ValueError(f"The route {route!r} must be a method and a path, as in 'POST /chat'.")
    template = RequestTemplate(words[0].upper(), words[1], checked_body(body, headers), headers)
    secrets.note_url(template.filled("", {}).url)  # This also refuses a body that cannot be sent.
    return template


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(headers, Mapping | None):
        raise TypeError("The headers must be a dictionary, as in {'X-User': '1'}.")
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise ValueError(f"{name!r} is not the name of a header.")
        if not isinstance(value, str) or "\n" in value or "\r" in value:
            raise ValueError(f"The value of the header {name} must be one line of text.")
        if is_secret_header(name):  # The application may repeat it in an error.
            secrets.note_sent([value])
    return dict(headers or {})


def is_secret_header(name: str) -> bool:
    return secrets.may_be_credential(name) or name.lower() == "cookie"


def checked_body(body: Any, headers: Mapping[str, str]) -> Any:
    """Text that is JSON is parsed, so that a prompt in it can be escaped."""
    given_type = next((v for name, v in headers.items() if name.lower() == "content-type"), JSON)
    if not isinstance(body, str) or not ("json" in given_type or MULTIPART in given_type):
        return body
    try:
        return json.loads(body) if body.lstrip().startswith(("{", "[")) else body
    except ValueError as error:
        if body.lstrip().startswith(PROMPT):
            return body
        raise ValueError(
            f"The body is not valid JSON: {error}. To send it as it is, give a Content-Type."
        ) from None


def _usual_type(body: Any) -> str:
    if isinstance(body, bytes):
        return "application/octet-stream"
    if not isinstance(body, str):
        return JSON
    if _FORM_FIELDS.fullmatch(body):
        return FORM
    with suppress(ValueError):
        if isinstance(json.loads(body), str):
            return JSON
    return f"{TEXT}; charset=utf-8"


def _encoded(body: Any, content_type: str, prompt: str) -> tuple[str, bytes]:
    """The content type, which may have gained a boundary, and the bytes."""
    if isinstance(body, bytes):
        return content_type, body
    if isinstance(body, str):
        if content_type.startswith(FORM):
            prompt = quote_plus(prompt)
        elif "json" in content_type:
            prompt = json.dumps(prompt)[1:-1]
        return content_type, body.replace(PROMPT, prompt).encode()
    if not content_type.startswith((FORM, MULTIPART)):
        return content_type, json.dumps(with_prompt(body, prompt), allow_nan=False).encode()
    if not isinstance(body, dict):
        raise TypeError("The body of a form must be a dictionary of its fields.")
    if content_type.startswith(FORM):
        fields = [(name, _as_text(value, prompt)) for name, value in _fields(body)]
        return content_type, urlencode(fields).encode()
    parts = [f"--{_BOUNDARY}\r\n{_part(name, value, prompt)}\r\n" for name, value in _fields(body)]
    return f"{MULTIPART}; boundary={_BOUNDARY}", f"{''.join(parts)}--{_BOUNDARY}--\r\n".encode()


def _fields(form: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in form.items():
        for item in value if isinstance(value, list) else [value]:
            yield name, item


def _as_text(value: Any, prompt: str) -> str:
    filled = with_prompt(value, prompt)
    return filled if isinstance(filled, str) else json.dumps(filled)


def _part(name: str, value: Any, prompt: str) -> str:
    """A file is a dictionary with a `filename` and a `content`."""
    heading = f'Content-Disposition: form-data; name="{_in_quotes(name)}"'
    if isinstance(value, dict) and value.keys() == {"filename", "content"}:
        # A prompt may be too long for the name of a file, so its checksum stands for it.
        filename = value["filename"].replace(PROMPT, f"{zlib.crc32(prompt.encode()):08x}")
        heading += f'; filename="{_in_quotes(filename)}"\r\nContent-Type: {TEXT}'
        value = value["content"]
    return f"{heading}\r\n\r\n{_as_text(value, prompt)}"


def _in_quotes(name: str) -> str:
    """Escapes a name as browsers do."""
    return name.replace('"', "%22").replace("\r", "%0D").replace("\n", "%0A")
