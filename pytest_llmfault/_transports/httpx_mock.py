"""Reaches pytest-httpx, which replaces the methods of httpx's own transports."""

import inspect
import sys
from typing import Any

from pytest_llmfault._clock import private


def is_patched(transport: Any) -> bool:
    return _patch_of(transport) is not None


def can_answer(transport: Any, request: Any) -> bool:
    """Asking without a reply to give would fail the test at teardown, for our retry's sake."""
    patch = _patch_of(transport)
    if patch is None:
        return False
    mock = inspect.getclosurevars(patch).nonlocals.get("mock")
    if not getattr(getattr(mock, "_options", None), "should_mock", bool)(request):
        return False
    matchers = [each for each, _ in private(mock, "_callbacks") if each.match(transport, request)]
    # Older versions have no such flag, and reuse every reply.
    return any(not each.nb_calls for each in matchers) or any(
        getattr(last, "is_reusable", True) for last in matchers[-1:]
    )


def _patch_of(transport: Any) -> Any:
    for base in type(transport).__mro__ if "pytest_httpx" in sys.modules else ():
        for name in ("handle_request", "handle_async_request"):
            method = vars(base).get(name)
            if getattr(method, "__module__", None) == "pytest_httpx":
                return method
    return None
