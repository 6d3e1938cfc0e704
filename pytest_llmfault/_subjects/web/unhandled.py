"""The exceptions that end a request.

Starlette lets one through to the server. Flask, Quart and Django answer 500 and send a signal.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pytest_llmfault._provider.asgi import SentResponse
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._specs.defaults.behaviour import bug_in

__tracebackhide__ = True

_unhandled: ContextVar[list[BaseException]] = ContextVar("llmfault_unhandled")


class ResponseCutOff(ConnectionError):
    """The application returned in the middle of its response, so a server would hang up."""


def _note(sender: object, exception: BaseException | None = None, **others: object) -> None:
    error = exception or sys.exception()  # Django does not pass it.
    if error is not None:
        _unhandled.get([]).append(error)


async def _note_on_loop(sender: object, exception: BaseException, **others: object) -> None:
    _note(sender, exception)


_RECEIVERS = {"flask.signals": _note, "django.core.signals": _note, "quart.signals": _note_on_loop}


@contextmanager
def ending_as_for_a_server(sent: SentResponse) -> Iterator[None]:
    """Surrounds one request. It raises what a server would log, unless the client was served."""
    for name, receiver in _RECEIVERS.items():
        if signals := sys.modules.get(name):
            signals.got_request_exception.connect(receiver)  # Doing so again changes nothing.
    errors: list[BaseException] = []
    token = _unhandled.set(errors)
    try:
        yield
    except Exception as error:
        errors.append(error)
    finally:
        _unhandled.reset(token)
    was_served = sent.is_complete and (sent.status or 0) < 500
    for each in errors:
        # The client never hears of a background task's failure. A mistake in it is still a bug.
        if not was_served or isinstance(each, AssertionError) or bug_in(as_raised(each, Sources())):
            raise each
    if not sent.is_complete:
        raise ResponseCutOff("The application returned without completing a response.")
