"""A caller that goes away in the middle of its call."""

from contextvars import ContextVar
from typing import Literal

from pytest_llmfault._model.events import CallerExit
from pytest_llmfault._provider.journal import OpenCall


class Leaving:
    """The planned exit of one caller. Whoever can interrupt the call on time calls `leave`."""

    def __init__(self, call: OpenCall, after: float) -> None:
        self.call = call
        # The call has ended, so any work that it left running has no caller to lose.
        self.is_over = False
        self.is_closing = False  # Its generator is being closed, and may take time to clean up.
        # The caller is the client of a server, which tells of its leaving. No task is cancelled.
        self.is_remote = False
        self.connections = 0  # How many of its requests an ASGI application is serving now.
        self._due = call.started + after

    @property
    def remaining(self) -> float:
        """The seconds until the caller leaves, which are negative once that is overdue."""
        return round(self._due - self.call.journal.clock.now, 9)

    @property
    def has_left(self) -> bool:
        return self.call.caller_exit is not None

    def leave(self, how: Literal["cancelled", "closed", "disconnected"]) -> None:
        call, journal = self.call, self.call.journal
        with journal.lock:
            journal.abandoned_calls.add(call.number)
            if call.caller_exit is None:
                call.caller_exit = CallerExit(journal.clock.now, journal.next_order(), how)
            # With a server in between, the application sees a disconnect however the caller left.
            if how == "disconnected":
                call.caller_exit = call.caller_exit._replace(how=how, noticed=False)

    def notice(self) -> None:
        """The ASGI application has been told of the disconnect."""
        if self.call.caller_exit:
            self.call.caller_exit = self.call.caller_exit._replace(noticed=True)


current_leaving: ContextVar[Leaving | None] = ContextVar("llmfault_leaving", default=None)
