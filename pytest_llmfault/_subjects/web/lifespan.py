"""Starts and stops an ASGI application, by the lifespan protocol."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._provider.asgi import AsgiApplication, AsgiMessage

__tracebackhide__ = True

# After so many seconds a process manager would kill a server that has not stopped.
_GRACE = 60


class StartupFailed(RuntimeError):
    """The application has said that it cannot start, and has raised nothing."""


class _Lifespan:
    def __init__(self, app: AsgiApplication) -> None:
        self.state: dict[str, object] = {}
        self.error: BaseException | None = None
        self._app = app
        self._to_app: asyncio.Queue[AsgiMessage] = asyncio.Queue()
        self._answers: asyncio.Queue[AsgiMessage] = asyncio.Queue()
        self.task = asyncio.ensure_future(self._run())

    async def announce(self, event: str) -> AsgiMessage:
        """The application's answer. It is empty if the application has ended without one."""
        self._to_app.put_nowait({"type": f"lifespan.{event}"})
        return await self._answers.get()

    async def _run(self) -> None:
        versions = {"version": "3.0", "spec_version": "2.0"}
        scope = {"type": "lifespan", "asgi": versions, "state": self.state}
        try:
            await self._app(scope, self._to_app.get, self._send)
        except (Exception, SystemExit) as error:
            self.error = error
        finally:
            self._answers.put_nowait({})

    async def _send(self, message: AsgiMessage) -> None:
        if not message["type"].startswith("lifespan."):
            raise RuntimeError(f"The ASGI message {message['type']!r} is not one of a lifespan.")
        if message["type"].endswith(".failed"):
            # Frameworks send this as they handle the exception, and some never raise it again.
            self.error = sys.exception()
        self._answers.put_nowait(message)


@asynccontextmanager
async def running(app: AsgiApplication) -> AsyncIterator[dict[str, object]]:
    """Yields the lifespan's state. An application that ends with no answer has no lifespan."""
    lifespan = _Lifespan(app)
    try:
        answer = await lifespan.announce("startup")
        if answer.get("type") == "lifespan.startup.failed":
            raise lifespan.error or StartupFailed(answer.get("message", ""))
        if isinstance(lifespan.error, HarnessError):
            raise lifespan.error
        try:
            yield lifespan.state
        finally:
            if not lifespan.task.done():
                await _shut_down(lifespan)
    finally:
        lifespan.task.cancel()


async def _shut_down(lifespan: _Lifespan) -> None:
    """A server only logs a failure to stop. An assertion may be the test's, though."""
    try:
        async with asyncio.timeout(_GRACE):
            await lifespan.announce("shutdown")
    except TimeoutError:
        lifespan.task.cancel()
        await asyncio.wait([lifespan.task], timeout=_GRACE)
    if isinstance(lifespan.error, AssertionError):
        raise lifespan.error
