"""Reaches pytest-httpx, which replaces the methods of httpx's own transports."""

import inspect
import sys
from typing import Any

from pytest_llmfault._clock import private


def is_patched(transport: Any) -> bool:
    return _patch_of(transport) is not None


def can_answer(transport: Any, request: Any) -> bool:
    """Whether pytest-httpx has a reply for this request.

    We check before asking it, because pytest-httpx fails a test at teardown if it got a request
    that it could not answer, and a retry that our fault caused may be such a request.
    """
    patch = _patch_of(transport)
    if patch is None:
        return False
    mock = inspect.getclosurevars(patch).nonlocals.get("mock")
    if not getattr(getattr(mock, "_options", None), "should_mock", bool)(request):
        return False
    callbacks = private(mock, "_callbacks")
    matchers = [matcher for matcher, _ in callbacks if matcher.match(transport, request)]
    if not matchers:
        return False
    if any(not matcher.nb_calls for matcher in matchers):
        return True
    # Older versions have no such flag, and reuse every reply.
    return bool(getattr(matchers[-1], "is_reusable", True))


def _patch_of(transport: Any) -> Any:
    if "pytest_httpx" not in sys.modules:
        return None
    for base in type(transport).__mro__:
        for name in ("handle_request", "handle_async_request"):
            method = vars(base).get(name)
            if getattr(method, "__module__", None) == "pytest_httpx":
                return method
    return None
