"""Decides where to insert the simulation, given the transport that a client picked."""

import sys
from collections.abc import Iterator
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._transports.httpx_simulated import AsyncTransport, SyncTransport
from pytest_llmfault._transports.httpx_upstream import is_in_process
from pytest_llmfault._transports.patches import installed

__tracebackhide__ = True

# The transports that send a request once, and add no behaviour of their own. They are listed by
# name, because importing openai rewrites `__module__` on httpx2's classes, and SDKs vendor their
# own copies.
_PLAIN = {
    "AiohttpTransport",
    "AsyncHTTP2ConnectionSpread",
    "AsyncHTTPTransport",
    "HTTPTransport",
    "LiteLLMAiohttpTransport",
    "MockTransport",
    "TryTransport",
}
_MAX_NESTING = 4


class _Hooked:
    """Marks the classes that put the simulation beneath a user's own transport."""


def simulated_transport(httpx: ModuleType, transport: Any, is_async: bool, is_service: bool) -> Any:
    method = "handle_async_request" if is_async else "handle_request"
    simulated = AsyncTransport if is_async else SyncTransport
    cls: type = type(transport)
    if is_in_process(cls) and not is_service:
        return transport
    if is_in_process(cls) or _is_plain(cls, method):
        return simulated(httpx, transport, getattr(transport, method))
    # The user's own transport may retry, so it has to run, and to meet the faults itself.
    if _hook_beneath(httpx, transport, method, _MAX_NESTING):
        return transport
    return simulated(httpx, transport, getattr(transport, method), opaque=True)


@lru_cache(maxsize=256)
def _is_plain(cls: type, method: str) -> bool:
    owner = next((base for base in cls.__mro__ if method in vars(base)), cls)
    return _is_known_to_be_plain(owner) and not issubclass(cls, _Hooked)


def _is_known_to_be_plain(cls: type) -> bool:
    """The application's own transport may retry, even if it shares a name with a library's."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__name__ in _PLAIN and file is not None and Sources().source_of(file) is None


def _hook_beneath(httpx: ModuleType, transport: Any, method: str, depth: int) -> bool:
    """Hooks the plain transports that this one extends or wraps. False if it has none."""
    cls: type = type(transport)
    if isinstance(transport, _Hooked | httpx.Client | httpx.AsyncClient) or is_in_process(cls):
        return True
    if hooked := _hooked_class(httpx, cls, method):
        transport.__class__ = hooked
        installed.on_undo(partial(setattr, transport, "__class__", cls))
        return True
    wrapped = _wrapped_by(httpx, transport, method) if depth else ()
    return any([_hook_beneath(httpx, inner, method, depth - 1) for inner in wrapped])  # noqa: C419


def _wrapped_by(httpx: ModuleType, transport: Any, method: str) -> Iterator[Any]:
    for value in getattr(transport, "__dict__", {}).values():
        if isinstance(value, dict):
            held = list(value.values())
        elif isinstance(value, list | tuple):
            held = list(value)
        else:
            held = [value]
        for item in held:
            if hasattr(type(item), method) or isinstance(item, httpx.Client | httpx.AsyncClient):
                yield item


@lru_cache(maxsize=256)
def _hooked_class(httpx: ModuleType, cls: type, method: str) -> type | None:
    """`cls`, with the simulation just above its plain base, where `super()` finds it."""
    for base in cls.__mro__:
        if method not in vars(base):
            continue
        if _is_known_to_be_plain(base):
            hook = _hook(httpx, base)
            return hook if cls is base else type(cls.__name__, (cls, hook), {})
        code = getattr(vars(base)[method], "__code__", None)
        if code is None or "__class__" not in code.co_freevars:  # It never calls `super()`.
            return None
    return None


def _hook(httpx: ModuleType, plain: Any) -> type:
    def handle_request(self: Any, request: Any) -> Any:
        send = partial(plain.handle_request, self)
        return SyncTransport(httpx, self, send).handle_request(request)

    async def handle_async_request(self: Any, request: Any) -> Any:
        send = partial(plain.handle_async_request, self)
        return await AsyncTransport(httpx, self, send).handle_async_request(request)

    methods = {
        method.__name__: method
        for method in (handle_request, handle_async_request)
        if hasattr(plain, method.__name__)
    }
    return type(plain.__name__, (plain, _Hooked), methods)
