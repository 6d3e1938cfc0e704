"""Services: the HTTP dependencies, other than models, that a test declares."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pytest_llmfault._model.messages import Request
from pytest_llmfault._safety.urls import hide_in_urls

# Stands in the place of a provider: "service" is every service, and "service/refunds" is one.
SERVICE = "service"
# These are the safe methods of RFC 9110.
_READS = ("GET", "HEAD", "OPTIONS", "TRACE")

Sender = Literal["the user", "a library", "a library alone"]


class Headers(Mapping[str, str]):
    """A request's headers, whose names are found in any case."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._values: dict[str, str] = {}
        for name, value in pairs:
            earlier = self._values.get(name.lower())
            self._values[name.lower()] = value if earlier is None else f"{earlier}, {value}"

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<Headers: {', '.join(self)}>"  # The values may be secrets.


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class ServiceRequest(Request):
    """A request to a service, whose name is in `model`.

    `body` is the parsed JSON or form, or else the bytes, and `content` is always the bytes.
    """

    method: str
    url: str
    query: Mapping[str, str] = field(hash=False)
    headers: Headers = field(hash=False)
    content: bytes
    body: Any = field(default=None, hash=False)

    @property
    def line(self) -> str:
        return request_line(self.method, self.url)

    def __repr__(self) -> str:
        return f"<ServiceRequest to {self.model}: {hide_in_urls(self.line)}>"


def request_line(method: str, url: str) -> str:
    """Such as "POST /refunds". The path stays encoded, so that a mask can tell where it ends."""
    return f"{method} {urlsplit(url).path or '/'}"


class Undeclared(NamedTuple):
    """An HTTP request that went to neither a model nor a declared service."""

    origin: str  # such as "https://pay.internal"
    line: str  # such as "POST /refunds"
    # Whose code sent it. A library is alone if none of the user's code led to the request.
    sender: Sender = "the user"

    @property
    def name(self) -> str:
        """A name for its service."""
        url = urlsplit(self.origin)
        labels = (url.hostname or "").split(".")
        name = next((label for label in labels if label not in ("api", "www")), "api")
        return f"port-{url.port or 80}" if name == "localhost" or not name[:1].isalpha() else name

    @property
    def advice(self) -> str:
        return (
            f"Requests to {self.origin}, such as {self.line}, since it is not declared. Write"
            f' llmfault.service("{self.name}", "{self.origin}", reply=...) in the test or in a'
            " factory that takes llmfault."
        )


def is_write(request: Request) -> bool:
    return isinstance(request, ServiceRequest) and request.method not in _READS
