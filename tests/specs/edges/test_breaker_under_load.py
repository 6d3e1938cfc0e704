"""When calls overlap, a breaker may hear of their outcomes in another order than the wire's."""

import time

import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Breaker
from tests.specs.apps import ERRORS, gpt, sorry
from tests.specs.edges.support import UNSEEN, together, verdict

SPEC = Breaker("openai", fail_max=2, reset_timeout=60)


class App:
    """A correct breaker, asked `before` seconds into a call and told `after` its request."""

    def __init__(self):
        self.failures, self.failed_at = 0, None

    def ask(self, prompt, before=0, after=0):
        time.sleep(before)
        if self.failures >= 2 and time.monotonic() - self.failed_at < 60:
            return sorry(prompt)
        try:
            reply = gpt(prompt)
        except ERRORS:
            reply = None
        time.sleep(after)
        if reply:
            self.failures = 0
        else:
            self.failures, self.failed_at = self.failures + 1, time.monotonic()
        return reply or sorry(prompt)


def play(llmfault, *calls):
    """Each call is its start, and the options of `App.ask`."""
    app = App()

    def caller(start, options):
        return lambda _: time.sleep(start) or llmfault.run(app.ask, f"at {start}", **options)

    together(*(caller(*call) for call in calls))(None)
    assert len(llmfault.history.calls) == len(calls)
    return verdict(llmfault, SPEC)


def test_a_failure_that_is_heard_of_after_a_later_success_counts(llmfault):
    llmfault.inject("unavailable", "ok", "unavailable")
    assert play(llmfault, (0, {"after": 2}), (1, {}), (5, {}), (6, {})) == []
    assert len(llmfault.history.attempts) == 3


def test_two_failures_may_be_heard_of_in_a_row_with_a_success_between_them(llmfault):
    llmfault.inject("unavailable", "ok", "unavailable")
    assert play(llmfault, (0, {"after": 2}), (1, {}), (1.5, {"after": 0.5}), (6, {})) == []
    assert len(llmfault.history.attempts) == 3


def test_a_call_may_be_refused_for_a_failure_that_came_after_its_start(llmfault):
    llmfault.outage()
    assert play(llmfault, (0, {}), (1, {"before": 5}), (2, {})) == UNSEEN
    assert len(llmfault.history.attempts) == 2


@pytest.mark.parametrize(
    ("late", "next_call", "attempts", "rules"),
    [(faults.latency(20), 40, 4, UNSEEN), (faults.hang(), 80, 3, [])],
    ids=["a success may close it", "a failure may restart its timer"],
)
def test_an_outcome_that_comes_when_it_is_open(llmfault, late, next_call, attempts, rules):
    llmfault.inject(late, faults.unavailable(times=2))
    assert play(llmfault, (0, {}), (1, {}), (2, {}), (next_call, {})) == rules
    assert len(llmfault.history.attempts) == attempts


def test_a_late_failure_does_not_close_it(llmfault):
    llmfault.inject("hang", faults.unavailable(times=2))
    app = App()
    llmfault.load(app.ask, clients=3, ramp=3)
    llmfault.run(gpt, "past the breaker")
    assert verdict(llmfault, SPEC) == ["breaker-opened-late"]
