"""What a dialect is, and what all of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_llmfault._wire.apis.base import EventShape
from pytest_llmfault._wire.documents import Json

# The key for the wording of an orphaned tool call, which is not a kind of fault.
ORPHAN = "orphaned_tool_call"


@dataclass(frozen=True)
class Wording:
    status: int
    message: str
    type: str | None = None  # By default, the dialect's usual type for the status.
    code: str | None = None
    param: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # More fields of the error.
    content_type: str = "application/json"
    # Appended to the message if it asks for a wait. It may hold {wait} or {seconds}.
    wait: str = ""
    bare: bool = False  # Use the dialect's minimal form of an error, as a gateway sends it.
    in_stream: bool = False  # A streamed request gets a 200 and an error event.
    as_blocked_reply: bool = False  # The answer is a 200 that says that the prompt was blocked.


@dataclass(frozen=True, kw_only=True)
class Dialect:
    apis: tuple[str, ...]
    wordings: Mapping[str, Wording]  # by "kind", or by "kind/api" where an API differs
    body: Callable[[Wording, str], Json]  # It is given the request's id.
    id_header: str = "x-request-id"
    stream_error: str = "server_error"  # This kind of error breaks off a stream.
    event_shapes: Mapping[str, EventShape] = field(default_factory=dict)  # by API, where unusual
    retry_after: Literal["header", "body"] | None = "header"  # None: it never says how long.
    headers: Callable[[Wording], Mapping[str, str]] = lambda wording: {}  # Those of an error.
    says_should_retry: bool = False
    limit_headers: Literal["openai", "anthropic"] | None = "openai"


def page(status: int, title: str) -> Wording:
    page = (
        f"<html>\r\n<head><title>{status} {title}</title></head>\r\n<body>\r\n"
        f"<center><h1>{status} {title}</h1></center>\r\n<hr><center>cloudflare</center>\r\n"
        "</body>\r\n</html>\r\n"
    )
    return Wording(status, page, content_type="text/html")


EDGE = {"bad_gateway": page(502, "Bad Gateway")}
