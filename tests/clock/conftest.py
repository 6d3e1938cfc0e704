import textwrap

import pytest

from pytest_llmfault._clock import SimulatedClock, waits, watchdog

PRELUDE = """
from pytest_llmfault._clock import SimulatedClock, real_monotonic, real_sleep

def make_clock():
    return SimulatedClock(on_error=print, on_blocked_loop=print)
"""


@pytest.fixture
def errors():
    """What the clocks reported. A test that expects a report takes it out."""
    reported = []
    yield reported
    assert reported == []


@pytest.fixture
def blocked():
    """The lengths of the sleeps that blocked an event loop."""
    return []


@pytest.fixture
def make_clock(errors, blocked):
    return lambda: SimulatedClock(on_error=errors.append, on_blocked_loop=blocked.append)


@pytest.fixture
def clock(make_clock):
    with make_clock() as clock:
        yield clock


@pytest.fixture
def impatient(monkeypatch):
    """Shorten the real seconds after which being stuck is an error."""
    monkeypatch.setattr(watchdog, "STALL_BLOCKED", 0.3)
    monkeypatch.setattr(watchdog, "STALL_COMPUTING", 0.3)
    monkeypatch.setattr(watchdog, "STALL_POLLING", 0.45)
    monkeypatch.setattr(watchdog, "TURN", 0.2)
    monkeypatch.setattr(watchdog, "IDLE_FOR_SLEEPS", 0.1)
    monkeypatch.setattr(watchdog, "IDLE_FOR_TIMEOUTS", 0.2)
    monkeypatch.setattr(watchdog, "_idled", {})
    monkeypatch.setattr(waits, "_SPIN_SECONDS", 0.05)


@pytest.fixture
def run_script(pytester):
    def run(source):
        result = pytester.runpython(pytester.makepyfile(PRELUDE + textwrap.dedent(source)))
        assert (result.ret, result.errlines) == (0, [])
        return result.outlines

    return run
