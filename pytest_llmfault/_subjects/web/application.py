"""A web application or its factory, with the request that each call sends to it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.web import WebResponse
from pytest_llmfault._reports.printing import block, call
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.actions import Invoke
from pytest_llmfault._subjects.functions import Factory, NotCallable
from pytest_llmfault._subjects.interfaces import interface_of
from pytest_llmfault._subjects.program import NeedsLoop, Program, finish
from pytest_llmfault._subjects.web import lifespan
from pytest_llmfault._subjects.web.client import WebClient, wsgi_client
from pytest_llmfault._subjects.web.describing import describe
from pytest_llmfault._subjects.web.printing import arguments_for, global_name_of
from pytest_llmfault._subjects.web.requests import (
    RequestTemplate,
    checked_headers,
    request_template,
)
from pytest_llmfault._subjects.web.servers import serve_asgi

__tracebackhide__ = True

# What `{prompt}` stands for in a request that prepares the application. It shares words with the
# default prompts, so that a search for one of those finds it.
DOCUMENT = (
    "Where is my refund? Acme Outfitters pays each refund within five days. How do I reset a "
    "password? Acme Outfitters sends a link by email. Can you ship to Norway? It ships from Oslo."
)


class NotAWebApplication(HarnessError):
    """A factory has returned something else."""


@dataclass(frozen=True, kw_only=True)
class WebTarget:
    """What a user has said of an application."""

    app: Any  # the application, or its factory
    path: str | None = None  # the `module:name` under which the command line has found it
    headers: Mapping[str, str] = field(default_factory=dict)  # of every request
    request: RequestTemplate | None = None  # With none, its routes have yet to be found.
    earlier: tuple[RequestTemplate, ...] = ()  # sent once, when the application has started

    @property
    def is_incomplete(self) -> bool:
        """Whether the application's schema may have to supply a route or a body."""
        request = self.request
        return request is None or (request.body is None and not request.has_prompt)


def web_application(
    app: object,
    route: str | None,
    body: object,
    headers: Mapping[str, str] | None,
    path: str | None = None,
) -> "WebApplication":
    """Checks what a user has given."""
    if not callable(app) or not (interface_of(app) or Factory(app).can_be_called()):
        raise TypeError(
            f"{path or type(app).__name__} is not an ASGI or a WSGI application, or a factory that "
            "takes no arguments and returns one."
        )
    if route is None and body is not None:
        raise ValueError("A body needs a route, such as 'POST /chat'.")
    headers = checked_headers(headers)
    request = None if route is None else request_template(route, body, headers)
    return WebApplication(WebTarget(app=app, path=path, headers=headers, request=request))


class WebApplication(Program):
    """Give it to `verify`, or use it in a `with` or an `async with`, which yields `ask(prompt)`."""

    def __init__(self, target: WebTarget) -> None:
        super().__init__()
        self.aim(target)
        self._factory = None if interface_of(target.app) else Factory(target.app, target.path)
        self.starts_afresh = self._factory is not None
        self._entered: list[AsyncExitStack] = []

    def aim(self, target: WebTarget, in_turn: Sequence[RequestTemplate] = ()) -> None:
        """Later scenarios send the request of `target`, which has the same application.

        With `in_turn`, each call of a scenario sends the next of those instead.
        """
        self.target, self._in_turn = target, in_turn
        self.takes_prompts = target.request is None or target.request.has_prompt

    def after(
        self, route: str, *, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> "WebApplication":
        """The same, with one more request that prepares the application, such as an upload."""
        request = request_template(route, body, {**self.target.headers, **(headers or {})})
        return WebApplication(replace(self.target, earlier=(*self.target.earlier, request)))

    @property
    def name(self) -> str:
        app, request = self.target.app, self.target.request
        name = self.target.path or getattr(app, "__qualname__", type(app).__name__)
        return f"{name} {request.route}" if request else name

    async def start(self, simulation: Simulation, exits: AsyncExitStack, on_loop: bool) -> Invoke:
        takes_harness = self._factory is not None and self._factory.takes_harness
        given = {"llmfault": simulation.make_harness(simulation)} if takes_harness else {}
        return await self._start(given, exits, on_loop)

    async def _start(
        self, given: dict[str, object], exits: AsyncExitStack, on_loop: bool
    ) -> Invoke:
        app = await self._build(given, exits, on_loop)
        if interface_of(app) == "WSGI":
            client = wsgi_client(app, on_loop)
        elif on_loop:
            state = await exits.enter_async_context(lifespan.running(app))
            client = WebClient(partial(serve_asgi, app, state))
        else:
            self.learned.starts_async = True
            raise NeedsLoop
        for request in self.target.earlier:
            response = await client.send(request, DOCUMENT)
            if response.status_code >= 400:
                raise HarnessError(
                    f"{request.route}, which comes before the calls, was answered with status "
                    f"{response.status_code}: {response.text[:300]!r}"
                )
            client.remember(response)

        in_turn = iter(self._in_turn)

        async def ask(prompt: str) -> WebResponse | str:
            if request := next(in_turn, self.target.request):
                return await client.send(request, prompt)
            return await describe(app, client, dict(self.target.headers))

        invoke = ask if on_loop else lambda prompt: finish(ask(prompt))
        # A timeline puts the prompt after this name. The space keeps that out of the URL.
        invoke.__name__ = f"{self.target.request.route} " if self.target.request else "request"
        return invoke

    async def _build(self, given: dict[str, object], exits: AsyncExitStack, on_loop: bool) -> Any:
        if self._factory is None:
            return self.target.app
        try:
            app = await self._factory.build(given, exits, on_loop)
        except NeedsLoop:
            self.learned.starts_async = True
            raise
        except NotCallable as error:
            shown = error.args[0]
        else:
            if interface_of(app):
                return app
            shown = repr(app)
        raise NotAWebApplication(
            f"The factory returned {shown[:200]}, which is not an ASGI or a WSGI application."
        )

    def __enter__(self) -> Invoke:
        if asyncio._get_running_loop():
            raise HarnessError("An event loop is running. Write `async with apps.http(...)`.")
        try:
            return finish(self._enter(on_loop=False))
        except NeedsLoop:
            raise HarnessError(
                "This application needs an event loop. Write `async with apps.http(...)`."
            ) from None

    def __exit__(self, *error: object) -> None:
        finish(self.__aexit__())

    async def __aenter__(self) -> Invoke:
        return await self._enter(on_loop=True)

    async def __aexit__(self, *error: object) -> None:
        await self._entered.pop().aclose()

    async def _enter(self, on_loop: bool) -> Invoke:
        if self.target.request is None:
            raise HarnessError("Only verify() finds routes. Give one, as in 'POST /chat'.")
        async with AsyncExitStack() as exits:
            invoke = await self._start({}, exits, on_loop)
            self._entered.append(exits.pop_all())
        return invoke

    def as_argument(self, source: SourceWriter) -> str:
        return self._expression(source, source.write_named(self.target.app, self._path, "app"))

    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        app = source.write_named(self.target.app, self._path, "app")
        if self._factory and self._factory.takes_harness:
            app = f"{source.module('functools')}.partial({app}, llmfault=llmfault)"
        learned = self.learned
        keyword = "async with" if learned.starts_async or learned.calls_async else "with"
        return [f"{keyword} {self._expression(source, app)} as ask:", block(statements("ask"))]

    @property
    def _path(self) -> str | None:
        return self.target.path or (None if self._factory else global_name_of(self.target.app))

    def _expression(self, source: SourceWriter, app: str) -> str:
        request = self.target.request
        assert request
        text = call(f"{source.use('apps')}.http", [app, *arguments_for(request, source)])
        for earlier in self.target.earlier:
            text += call(".after", arguments_for(earlier, source))
        return text
