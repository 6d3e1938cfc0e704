"""One user's client of a running application. It keeps cookies, and follows redirects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http.cookies import CookieError, SimpleCookie
from urllib.parse import urljoin, urlsplit

from pytest_llmfault._model.values import leaves
from pytest_llmfault._model.web import WebResponse
from pytest_llmfault._provider.asgi import DEFAULT_PORTS, ClientRequest, SentResponse
from pytest_llmfault._provider.leaving import current_leaving
from pytest_llmfault._subjects.web.requests import PLACEHOLDER, RequestTemplate
from pytest_llmfault._subjects.web.responses import read_response
from pytest_llmfault._subjects.web.servers import WsgiApplication, serve_wsgi

__tracebackhide__ = True

Serve = Callable[[ClientRequest], Awaitable[SentResponse]]

_MOST_REDIRECTS = 5


class WebClient:
    def __init__(self, serve: Serve) -> None:
        self._serve = serve
        self._cookies: dict[str, str] = {}
        self._fields: dict[str, str] = {}  # of the responses that `remember` was given

    async def send(self, template: RequestTemplate, prompt: str) -> WebResponse:
        if leaving := current_leaving.get():
            leaving.is_remote = True
        request = template.filled(prompt, self._values_for(template))
        for _ in range(_MOST_REDIRECTS):
            sent = await self._serve(self._with_cookies(request))
            self._keep_cookies(sent)
            response = read_response(sent)
            following = _redirected(request, response)
            if following is None:
                break
            request = following
        return response

    def remember(self, response: WebResponse) -> None:
        """Later routes may name the fields of this response, as in /chats/{chat_id}."""
        with suppress(ValueError):
            for path, value in leaves(response.json()):
                self._fields[path.rpartition(".")[2]] = str(value)

    def _values_for(self, template: RequestTemplate) -> dict[str, str]:
        """A response that creates something mostly calls its id just `id`."""
        names = PLACEHOLDER.findall(template.target)
        found = {name: self._fields.get(name) or self._fields.get("id") for name in names}
        return {name: value for name, value in found.items() if value}

    def _with_cookies(self, request: ClientRequest) -> ClientRequest:
        kept = [f"{name}={value}" for name, value in self._cookies.items()]
        header = "; ".join(filter(None, [request.headers.get("cookie"), *kept]))
        return request._replace(headers={**request.headers, "cookie": header}) if kept else request

    def _keep_cookies(self, sent: SentResponse) -> None:
        for name, value in sent.headers:
            if name.lower() == "set-cookie":
                with suppress(CookieError):
                    cookies = SimpleCookie(value.partition(";")[0])
                    self._cookies |= {key: each.coded_value for key, each in cookies.items()}


def wsgi_client(app: WsgiApplication, on_loop: bool) -> WebClient:
    """Unless it is `on_loop`, this client never suspends."""

    async def serve(request: ClientRequest) -> SentResponse:
        if on_loop:  # Flask and Django refuse to do some things on the thread of an event loop.
            return await asyncio.to_thread(serve_wsgi, app, request)
        return serve_wsgi(app, request)

    return WebClient(serve)


def _redirected(request: ClientRequest, response: WebResponse) -> ClientRequest | None:
    """None if there is no redirect within the application, or if following it would lose a body.

    A form's handler redirects to the page of its result, and that is followed with a GET.
    """
    status, location = response.status_code, response.headers.get("location")
    url = urljoin(request.url, location)
    here, there = urlsplit(request.url), urlsplit(url)
    if not location or there.hostname != here.hostname or there.scheme not in DEFAULT_PORTS:
        return None
    if status in (307, 308) or (status in (301, 302, 303) and request.method == "GET"):
        return request._replace(url=url)
    if status == 301 and there.path == here.path and there.scheme != here.scheme:
        return request._replace(url=url)  # A real client would have begun with https.
    if status in (302, 303):
        kept = {k: v for k, v in request.headers.items() if not k.startswith("content-")}
        return ClientRequest("GET", url, kept, b"")
    return None
