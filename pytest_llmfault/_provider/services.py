"""The declared services, and the healthy reply that each gives."""

import inspect
import ipaddress
import json
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Source
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.services import Sender, ServiceRequest, Undeclared, request_line
from pytest_llmfault._provider.asgi import call_asgi
from pytest_llmfault._provider.healthy import FAULT_OF, Fetch, Fetched
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._safety import secrets
from pytest_llmfault._safety.urls import hide_in_urls, tagged
from pytest_llmfault._wire import services as wire

__tracebackhide__ = True

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Service:
    name: str
    url: str
    host: str  # with its port, unless that is the scheme's default
    prefix: str
    reply: object

    @classmethod
    def parse(cls, name: str, url: str, reply: object) -> "Service":
        if not isinstance(name, str) or not name or set(name) & set("/*?[]"):
            raise ValueError(f"name={name!r} must be a plain name, such as 'refunds'.")
        parts = urlsplit(str(url))
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or parts.query:
            # Without a scheme, nothing tells which part of the text is the host.
            given = f"={hide_in_urls(str(url))!r}" if parts.scheme and parts.netloc else ""
            raise ValueError(
                f"url{given} must be a scheme, a host and perhaps the start of a path, such as "
                "'https://pay.internal/v1'."
            )
        if not callable(reply):
            _as_response(name, reply)
        port = None if parts.port == _DEFAULT_PORTS[parts.scheme] else parts.port
        host = f"{parts.hostname}:{port}" if port else parts.hostname
        secrets.note_url(str(url), with_path=True)
        return cls(name, str(url), host, unquote(parts.path).rstrip("/"), reply)

    def holds(self, host: str, path: str) -> bool:
        """Whether a request lies under the URL. A reproduction gives a secret segment `tagged`."""
        if self.host != host.lower():
            return False
        declared, sent = self.prefix.split("/"), path.split("/")
        return len(declared) <= len(sent) and all(
            own == other or own == tagged(other) for own, other in zip(declared, sent, strict=False)
        )

    @property
    def is_loopback(self) -> bool:
        hostname = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(hostname).is_loopback
        except ValueError:
            return hostname == "localhost"


class Services:
    def __init__(self, cassette: Path | None, sources: Sources) -> None:
        self._sources = sources
        self.declared: dict[str, Service] = {}
        self.undeclared: dict[str, Undeclared] = {}
        self._recordings = None
        if cassette:
            from pytest_llmfault._cassette.services import ServiceRecordings

            self._recordings = ServiceRecordings(cassette)

    def declare(self, service: Service) -> None:
        for other in self.declared.values():
            if (other.host, other.prefix) == (service.host, service.prefix) and (
                other.name != service.name
            ):
                url = hide_in_urls(service.url)
                raise ValueError(f"{url} is declared already, as {other.name!r}.")
        self.declared[service.name] = service

    def find(self, host: str, path: str) -> Service | None:
        """The service with the longest URL that the request lies under."""
        if not self.declared:
            return None
        fitting = (service for service in self.declared.values() if service.holds(host, path))
        return max(fitting, key=lambda service: len(service.prefix), default=None)

    def note_undeclared(self, method: str, url: str) -> None:
        parts = urlsplit(url)
        origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        if origin not in self.undeclared:
            secrets.note_url(url)
            line = hide_in_urls(request_line(method, url))
            self.undeclared[origin] = Undeclared(origin, line, self._sender())

    def _sender(self) -> Sender:
        roles = [frame.role for frame in self._sources.current_path() if frame.role != "retrier"]
        if "application" not in roles:
            return "a library alone"
        return "the user" if roles[-1] == "application" else "a library"

    def answer(
        self, request: ServiceRequest, fetch: Fetch
    ) -> Generator[Fetch, None, tuple[Response, Source]]:
        """Has the service do its work."""
        service = self.declared[request.model]
        if service.reply is not None:
            return (yield from _given(service, request, fetch)), "reply"
        if self._recordings and (played := self._recordings.play(request)):
            return played, "cassette"
        fetch.live = service.is_loopback
        yield fetch
        if not isinstance(fetch.result, Fetched):
            raise HarnessError(
                f"Nothing answers {request.line} for the service {service.name!r}, and a host "
                f"other than a loopback one is never contacted. Write llmfault.service("
                f"{service.name!r}, {service.url!r}, reply=...), or answer the request from a "
                "cassette or a mock."
            )
        return _adopt(fetch.result), fetch.result.source


def _given(
    service: Service, request: ServiceRequest, fetch: Fetch
) -> Generator[Fetch, None, Response]:
    reply = service.reply
    if not callable(reply):
        return wire.render(reply)
    value = call_asgi(reply, request) if _is_asgi(reply) else reply(request)
    if inspect.isawaitable(value):
        found: list[object] = []
        fetch.work = partial(_finish, value, found)
        yield fetch
        value = found[0]
    return _as_response(service.name, value)


async def _finish(value: Awaitable[object], found: list[object]) -> None:
    found.append(await value)


def _is_asgi(reply: Callable[..., Any]) -> bool:
    try:
        inspect.signature(reply).bind("request")
    except TypeError:
        return True
    except ValueError:  # A built-in has no signature.
        pass
    return False


def _as_response(name: str, value: Any) -> Response:
    if isinstance(value, Response):
        return value
    # This fits the responses of httpx, httpx2 and requests, and Starlette's.
    if isinstance(getattr(value, "status_code", None), int):
        body = value.content if hasattr(value, "content") else value.body
        return wire.adopt(value.status_code, value.headers.items(), body)
    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"The reply of the service {name!r} must be a JSON value, an HTTP response, a function "
            f"of the request that returns one, or an ASGI application: {error}."
        ) from None
    return wire.render(value)


def _adopt(fetched: Fetched) -> Response:
    if fetched.status is None:
        assert fetched.broke is not None
        return Response(status=None, ending="reset", fault=FAULT_OF[fetched.broke])
    response = wire.adopt(fetched.status, fetched.headers, fetched.body)
    if fetched.broke is None:
        return response
    headers = response.headers[:-1]  # The length of the whole body is not known.
    return replace(response, headers=headers, ending="cut", fault=FAULT_OF[fetched.broke])
