"""Tells an SDK's own retries from the requests that the application asked for."""

import sys
from collections.abc import Mapping
from functools import cache
from types import FrameType

from pytest_llmfault import _wire
from pytest_llmfault._clock import private, unsupported
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.libraries import RetryCounter, library_named
from pytest_llmfault._model.owners import Owners
from pytest_llmfault._provider import Provider

__tracebackhide__ = True

_OWNERS = Owners()


def sdk_retry_number(provider: Provider, headers: Mapping[str, str]) -> int:
    """Which of an SDK's own retries the request that is being sent is, or 0 for a first try."""
    if (count := _wire.sdk_retry(headers)) or "x-stainless-retry-count" in headers:
        return count
    try:
        return _read_from_the_stack()
    except HarnessError as error:
        provider.note_error(error)  # The SDK or the application may swallow it.
        raise


def _read_from_the_stack() -> int:
    recursions = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        owner = _OWNERS.of(code.co_filename)
        if owner.role == "sdk":
            # The SDKs that Stainless generated before it sent a count retry by recursion.
            if code.co_name == "_retry_request":
                recursions += 1
            elif counter := library_named(owner.package).retry_counter:
                _require_functions(owner.package, counter)
                module = frame.f_globals["__name__"]
                if module.endswith(counter.module) and code.co_qualname in counter.functions:
                    return _read_counter(frame, counter)
        frame = frame.f_back
    return recursions


def _read_counter(frame: FrameType, counter: RetryCounter) -> int:
    if counter.variable not in frame.f_locals:
        missing = f"variable {counter.variable!r} in {frame.f_code.co_qualname}"
        raise unsupported(sys.modules[frame.f_globals["__name__"]], missing)
    return int(frame.f_locals[counter.variable])


@cache
def _require_functions(package: str, counter: RetryCounter) -> None:
    """If a release moved them, its retries would be taken for the application's, in silence."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(f"{package}.") and name.endswith(counter.module)
    ]
    if not modules:
        raise unsupported(sys.modules[package], f"module {counter.module.lstrip('.')}")
    for module in modules:
        for function in counter.functions:
            private(module, function)
