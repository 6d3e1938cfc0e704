"""Notices a call that borrows something which the whole process shares, such as `sys.stdout`.

Such a function is written to be called once at a time, as the main function of a command is.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pytest_llmfault._model.messages import Request
from pytest_llmfault._provider import Provider

__tracebackhide__ = True


def _settings() -> dict[str, object]:
    found: dict[str, object] = {
        f"sys.{name}": id(getattr(sys, name)) for name in ("stdout", "stderr", "stdin", "argv")
    }
    with suppress(OSError):
        found["the working folder"] = os.getcwd()
    return found


@contextmanager
def watching_for_borrowing(provider: Provider, note: Callable[[str], None]) -> Iterator[None]:
    """Surrounds one call. Notes what it has replaced during a request, and then put back."""
    before, earlier_hook = _settings(), provider.on_request
    replaced: set[str] = set()

    def look(request: Request) -> None:
        replaced.update(name for name, value in _settings().items() if value != before.get(name))
        if earlier_hook:
            earlier_hook(request)

    provider.on_request = look
    try:
        yield
    finally:
        provider.on_request = earlier_hook
    after = _settings()
    if borrowed := [name for name in replaced if after.get(name) == before.get(name)]:
        note(min(borrowed))
