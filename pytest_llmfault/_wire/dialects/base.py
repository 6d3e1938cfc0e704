"""What a dialect is, and what all of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_llmfault._wire.apis.base import EventShape
from pytest_llmfault._wire.documents import Json

ORPHAN = "orphaned_tool_call"  # not a fault, but worded like one


@dataclass(frozen=True)
class Shape:
    status: int
    message: str
    type: str | None = None  # None: the dialect's usual one for the status
    code: str | None = None
    param: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # more fields of the error object
    content_type: str = "application/json"
    wait: str = ""  # ends the message if the client is told to {wait} some {seconds}
    bare: bool = False  # the error object has nothing beside it
    in_stream: bool = False  # a streamed request gets a 200 and an error event


@dataclass(frozen=True, kw_only=True)
class Dialect:
    apis: tuple[str, ...]
    shapes: Mapping[str, Shape]  # by "kind", or by "kind/api" where an API differs
    body: Callable[[Shape, str], Json]  # given the request's id
    model_list: Json
    id_header: str = "x-request-id"
    stream_error: str = "server_error"  # the kind that breaks off a stream
    event_shapes: Mapping[str, EventShape] = field(default_factory=dict)  # by API, where unusual
    retry_after: Literal["header", "body"] = "header"
    says_should_retry: bool = False
    limit_headers: Literal["openai", "anthropic"] | None = "openai"


def page(status: int, title: str) -> Shape:
    page = (
        f"<html>\r\n<head><title>{status} {title}</title></head>\r\n<body>\r\n"
        f"<center><h1>{status} {title}</h1></center>\r\n<hr><center>cloudflare</center>\r\n"
        "</body>\r\n</html>\r\n"
    )
    return Shape(status, page, content_type="text/html")


EDGE = {"bad_gateway": page(502, "Bad Gateway")}
MODEL = "simulated-model"
