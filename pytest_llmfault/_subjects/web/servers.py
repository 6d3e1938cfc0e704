"""Serves one request to an ASGI or a WSGI application, and waits for what it leaves to do."""

import asyncio
import io
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from pytest_llmfault._clock import lineage
from pytest_llmfault._provider import asgi
from pytest_llmfault._provider.asgi import AsgiApplication, ClientRequest, SentResponse
from pytest_llmfault._provider.journal import OpenCall
from pytest_llmfault._provider.leaving import current_leaving
from pytest_llmfault._simulation.cancelling import drain
from pytest_llmfault._subjects.web.unhandled import ending_as_for_a_server
from pytest_llmfault._transports.asgi import behind_a_server

__tracebackhide__ = True

WsgiApplication = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]

_MOMENT = 1e-6  # Simulated time moves only when every task and thread waits.
_LONGEST_BACKGROUND_WORK = 3600  # Three attempts that each meet an SDK's timeout take half of this.


async def serve_asgi(
    app: AsgiApplication, state: Mapping[str, object], request: ClientRequest
) -> SentResponse:
    sent, earlier_tasks = SentResponse(), asyncio.all_tasks()

    async def handle() -> SystemExit | None:
        try:
            await asgi.serve(partial(behind_a_server, app), request, sent, state)
        except SystemExit as exit:  # Out of a task, it would stop the event loop.
            return exit
        return None

    with ending_as_for_a_server(sent):
        # Each request has a task of its own, and so its own context variables.
        if exit := await asyncio.ensure_future(handle()):
            raise exit
    await _finish_background_tasks(earlier_tasks)
    return sent


async def _finish_background_tasks(earlier: set[asyncio.Task[Any]]) -> None:
    """Waits for the tasks that the request has started, if they use a model after the response."""
    call = lineage.get(None)
    if not isinstance(call, OpenCall):
        await asyncio.sleep(_MOMENT)
        return
    journal, answered = call.journal, call.journal.next_order()
    await asyncio.sleep(_MOMENT)
    attempts = (journal.attempts[number - 1] for number in call.attempts)
    busy = {each.actor for each in attempts if each.end_order is None or each.end_order > answered}
    if busy and (tasks := [t for t in asyncio.all_tasks() - earlier if journal.actor(t) in busy]):
        await asyncio.wait(tasks, timeout=_LONGEST_BACKGROUND_WORK)


def serve_wsgi(app: WsgiApplication, request: ClientRequest) -> SentResponse:
    """A server learns that its client has gone when it next writes, and then calls `close`."""
    sent = SentResponse()

    def start_response(
        status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info and any(sent.chunks):
            raise exc_info[1]
        sent.status, sent.headers = int(status.split()[0]), list(headers)
        return sent.chunks.append

    with ending_as_for_a_server(sent):
        body = app(_environ_of(request), start_response)
        is_streamed = all(name.lower() != "content-length" for name, _ in sent.headers)
        try:
            drain(_chunks_of(body), sent.chunks, current_leaving.get() if is_streamed else None)
            sent.is_complete = sent.status is not None
        finally:
            if close := getattr(body, "close", None):
                close()
    time.sleep(_MOMENT)  # A thread that the request has started gets to do its work.
    return sent


def _chunks_of(body: Iterable[bytes]) -> Iterator[bytes]:
    """Unlike `yield from`, this leaves it to its caller to close the body."""
    for chunk in body:
        if not isinstance(chunk, bytes):
            raise TypeError(f"A WSGI application must yield bytes, not {type(chunk).__name__}.")
        yield chunk


def _environ_of(request: ClientRequest) -> dict[str, Any]:
    url = urlsplit(request.url)
    environ = {
        "REQUEST_METHOD": request.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote(url.path, "latin-1"),
        "QUERY_STRING": url.query,
        "SERVER_NAME": url.hostname,
        "SERVER_PORT": str(url.port or asgi.DEFAULT_PORTS[url.scheme]),
        "SERVER_PROTOCOL": "HTTP/1.1",
        "REMOTE_ADDR": asgi.CLIENT_ADDRESS[0],
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": url.scheme,
        "wsgi.input": io.BytesIO(request.body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
    }
    for name, value in request.headers.items():
        key = name.upper().replace("-", "_")
        prefix = "" if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else "HTTP_"
        environ[prefix + key] = value.encode().decode("latin-1")
    return environ
