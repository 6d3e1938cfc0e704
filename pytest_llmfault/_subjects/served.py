"""Programs whose requests cannot be intercepted, so that they ask our server, in real time."""

import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_llmfault import faults
from pytest_llmfault._model.scenarios import Ask, AskTogether, Cancel, Scenario, Wait
from pytest_llmfault._provider import Provider
from pytest_llmfault._transports import patches

__tracebackhide__ = True

CALL_LIMIT = 6  # real seconds after its first fault. A call that takes longer is not judged.
HEALTHY_LIMIT = 60
LONGEST_RETRY_AFTER = 2
# A socket cannot refuse a connection after it has read the request, so through the server these
# faults would only repeat others.
_REDUNDANT = (faults.connect_error().kind, faults.connect_timeout().kind)
_LOOKS_EVERY = 0.1


class OutOfTime(BaseException):
    """A call's real time is up. Not an `Exception`, which the application might catch."""


def fits_real_time(scenario: Scenario) -> bool:
    """Whether it is one call, with no long wait."""
    kinds = [type(action) for action in scenario.actions]
    is_one_call = kinds.count(Ask) == 1 and not {AskTogether, Cancel, Wait}.intersection(kinds)
    return is_one_call and not any(
        fault.kind in _REDUNDANT or (fault.retry_after or 0) > LONGEST_RETRY_AFTER
        for fault in scenario.faults
    )


class TimeLimit:
    """Counts from the first fault, so that a program which is slow to start loses no time."""

    def __init__(self, provider: Provider) -> None:
        self._provider, self._started = provider, provider.clock.now
        self._earlier = len(provider.journal.attempts)

    def is_reached(self) -> bool:
        attempts = self._provider.journal.attempts[self._earlier :]
        ends = (attempt.started + CALL_LIMIT for attempt in attempts if attempt.fault)
        return self._provider.clock.now > next(ends, self._started + HEALTHY_LIMIT)


@contextmanager
def serving(
    provider: Provider,
    port: int = 0,
    unbound: socket.socket | None = None,
    shows_port: bool = False,
) -> Iterator[str]:
    """Gives the server's address. Time is real from then on."""
    from pytest_llmfault._transports.server import Server  # Most runs need not load the server.

    # Enclosing harnesses switch to real time too. Otherwise their clocks would take over, and
    # simulate the sleeps.
    for each in reversed(patches.providers):
        each.keep_real_time()
    with Server(provider, port=port, unbound=unbound, shows_port=shows_port) as server:
        yield server.url


@contextmanager
def serving_this_process(provider: Provider, port: int) -> Iterator[None]:
    """Raises `OutOfTime` on the main thread if the calls in the block take too long."""

    def look(*_: object) -> None:
        if limit.is_reached():
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise OutOfTime

    with serving(provider, port):
        limit = TimeLimit(provider)
        earlier = signal.signal(signal.SIGALRM, look)
        signal.setitimer(signal.ITIMER_REAL, _LOOKS_EVERY, _LOOKS_EVERY)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, earlier)
