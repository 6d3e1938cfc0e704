"""Watches the tools of MCP servers, and fails them as the MCP SDK reports failures.

Every client and framework calls them through `ClientSession.call_tool`, whatever the transport.
"""

import json
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from pytest_llmfault import faults
from pytest_llmfault._clock import Clock, Patches, private
from pytest_llmfault._model.faults import (
    BadBody,
    Delay,
    ErrorStatus,
    Fault,
    NoResponse,
    StreamBreak,
    ToolError,
    ToolHang,
    ToolResult,
    has_trait,
)
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._provider.exchange import ENDLESS
from pytest_llmfault._provider.tool_runs import ToolExchange, running_tool
from pytest_llmfault._transports.patches import active_provider

__tracebackhide__ = True

# The code and the message with which the SDK raises each of its errors.
_ERRORS = {
    "ConnectionClosedError": (-32000, "Connection closed"),
    "RequestTimeoutError": (-32001, "Request 'tools/call' timed out"),
    "SessionNotFoundError": (-32600, "Session terminated"),
    "MCPError": (-32603, "Server returned an error response"),
}
_PARSE_ERROR = -32700, "Failed to parse JSON response"
# From this version of the protocol on, there is no session to lose.
_SESSIONLESS = "2026-07-28"
_SESSION_LOST = faults.http(404)

_watched: list[object] = []
_patches = Patches()
# A session that is lost stays so, because the SDK's client never initialises again.
_lost: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def is_mcp(tool: object) -> bool:
    """Whether it is a client or a session of the MCP SDK, or the class of one."""
    mcp, cls = sys.modules.get("mcp"), tool if isinstance(tool, type) else type(tool)
    classes = (getattr(mcp, name, ()) for name in ("Client", "ClientSession", "ClientSessionGroup"))
    if not issubclass(cls, tuple(classes)):
        return False
    if not hasattr(sys.modules["mcp.shared.exceptions"], "SessionNotFoundError"):
        raise TypeError("Watching an MCP client needs mcp 2.4 or later.")
    return True


def watch(client: object) -> Callable[[], None]:
    """Starts to watch the tools that `client` calls. Returns a function that undoes this."""
    _watched.append(client)
    _patches.wrap(sys.modules["mcp"].ClientSession, "call_tool", _intercepted)

    def undo() -> None:
        del _watched[next(index for index, other in enumerate(_watched) if other is client)]
        if not _watched:
            _patches.undo()
            _lost.clear()

    return undo


def _is_watched(session: object) -> bool:
    # To watch a class is to watch every session.
    return any(isinstance(client, type) or session in _sessions_of(client) for client in _watched)


def _sessions_of(client: Any) -> list[object]:
    """A client has a new session each time that it is entered, and a group has several."""
    mcp = sys.modules["mcp"]
    if isinstance(client, mcp.Client):
        return [private(client, "_session")]
    if isinstance(client, mcp.ClientSessionGroup):
        return list(client.sessions)
    return [client]


def _intercepted(original: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    async def call_tool(
        session: Any,
        name: str,
        arguments: dict[str, Any] | None = None,
        read_timeout_seconds: float | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        timeout, provider = read_timeout_seconds, active_provider()
        send = partial(original, session, name, arguments, timeout, *args, **kwargs)
        if provider is None or not _is_watched(session):
            return await send()
        if timeout is None:
            timeout = private(session, "_session_read_timeout_seconds")
        with running_tool(provider, name, arguments or {}, _why_unfit) as exchange:
            exchange.write(transport_faults=_transport_faults(session))
            return await _Call(session, exchange, provider.clock, timeout).play(send)

    return call_tool


def _why_unfit(fault: Fault) -> str | None:
    match fault.effect:
        case ErrorStatus() | NoResponse("reset" | "stall"):
            return None
        case StreamBreak("cut") | BadBody("malformed"):
            return None
    return None if fault.hits_tools else "an MCP client does not report it from call_tool"


def _transport_faults(session: Any) -> tuple[Fault, ...]:
    """The ways in which this session can really fail, besides those of any tool."""
    stream = getattr(private(session, "_dispatcher"), "_write_stream", None)
    if stream is None:  # The server is called directly, in this process.
        return ()
    if type(stream).__module__.startswith("anyio."):  # Only stdio uses anyio's stream as it is.
        return faults.response_lost(), faults.connection_reset()
    over_http = faults.response_lost(), faults.stream_cut(), faults.unavailable()
    has_session = (session.protocol_version or "") < _SESSIONLESS
    return (*over_http, _SESSION_LOST) if has_session else over_http


class _Call:
    def __init__(
        self, session: object, exchange: ToolExchange, clock: Clock, timeout: float | None
    ) -> None:
        self._session = session
        self._exchange = exchange
        self._clock = clock
        self._timeout = timeout
        self._mcp: ModuleType = sys.modules["mcp"]

    async def play(self, send: Callable[[], Awaitable[Any]]) -> Any:
        if self._session in _lost:
            raise self._error(_lost[self._session])
        fault = self._exchange.run.fault
        match fault and fault.effect:
            case ToolError(exception, after):
                if after:
                    await self._work(send)
                return self._returned(self._failure(exception))
            case ToolResult(value):
                return self._returned(self._result(value))
            case Delay(seconds):
                result = await self._work(send)
                await self._silence(seconds)
                return self._returned(result)
            case ToolHang() | ErrorStatus() | NoResponse() | StreamBreak() | BadBody():
                assert fault
                raise await self._break(fault, send)
        self._exchange.raise_fault(after=False)  # Only a crash is left.
        result = await self._work(send)
        self._exchange.raise_fault(after=True)
        return self._returned(result)

    async def _break(self, fault: Fault, send: Callable[[], Awaitable[Any]]) -> Exception:
        if isinstance(fault.effect, StreamBreak | BadBody) or has_trait(fault, "does_work"):
            await self._work(send)
        match fault.effect:
            case ErrorStatus(status=404):
                return self._lose("SessionNotFoundError")
            case ErrorStatus():
                return self._error("MCPError")
            case NoResponse("reset"):
                return self._lose("ConnectionClosedError")
            case BadBody():
                return self._mcp.MCPError(*_PARSE_ERROR)  # type: ignore[no-any-return]
            case ToolHang() | NoResponse():
                await self._silence(ENDLESS)
                self._exchange.write(endless=True)
        return self._error("ConnectionClosedError")

    async def _work(self, send: Callable[[], Awaitable[Any]]) -> Any:
        result = await send()
        self._exchange.write(did_work=not _is_error(result))
        return result

    async def _silence(self, seconds: float) -> None:
        if self._timeout is not None and self._timeout <= seconds:
            await self._clock.await_(self._timeout)
            raise self._error("RequestTimeoutError")
        await self._clock.await_(seconds)

    def _returned(self, result: Any) -> Any:
        self._exchange.write(snapshot=Snapshot(result))
        if _is_error(result):
            self._exchange.write(outcome="failed")
        return result

    def _error(self, name: str) -> Exception:
        error: Exception = getattr(sys.modules["mcp.shared.exceptions"], name)(*_ERRORS[name])
        return error

    def _lose(self, name: str) -> Exception:
        _lost[self._session] = name
        return self._error(name)

    def _failure(self, exception: BaseException | type[BaseException] | None) -> Any:
        """The result of a tool that raises this on the server. The SDK's own errors are raised."""
        cls = exception if isinstance(exception, type) else type(exception)
        names = [base.__name__ for base in cls.__mro__]
        if issubclass(cls, self._mcp.MCPError):
            name = next(name for name in names if name in _ERRORS)
            error = self._lose(name) if name == "SessionNotFoundError" else self._error(name)
            raise exception if isinstance(exception, BaseException) else error
        text = f"Error executing tool {self._exchange.run.name}"
        # The server gives the reason only for the failures that the tool saw coming.
        if "MCPServerError" in names:
            text += f": {'it is unavailable' if exception is cls else exception}"
        return self._text(text, is_error=True)

    def _result(self, value: object) -> Any:
        types = self._mcp.types
        if isinstance(value, types.CallToolResult):
            return value
        if value is None:
            return types.CallToolResult(content=[])
        if isinstance(value, str):
            return self._text(value)
        structured = value if isinstance(value, dict) else {"result": value}
        return self._text(json.dumps(value, default=str), structured_content=structured)

    def _text(self, text: str, **fields: object) -> Any:
        types = self._mcp.types
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], **fields)


def _is_error(result: object) -> bool:
    return bool(getattr(result, "is_error", False))
