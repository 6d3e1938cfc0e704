"""Waits, deadlines and reset timeouts that a spec states as ranges."""

import hypothesis
import pytest

from pytest_llmfault import SpecViolation, faults, specs
from pytest_llmfault.specs import Breaker, Retry
from tests.specs.apps import chain, claude, found, gpt, retrying
from tests.specs.test_breaker import CYCLE, drive, guarded

DOWN = faults.unavailable(times=None)
LIMIT = faults.rate_limit(retry_after=30)
RANGES = Retry(3, waits=[(1, 2), (4, 6)])
CASES = {
    "exact": (Retry(3, waits=[1, 2]), retrying(gpt), [DOWN], []),
    "at the ends": (RANGES, retrying(gpt, [1, 6]), [DOWN], []),
    "below": (RANGES, retrying(gpt, [2, 3.9]), [DOWN], ["retry-wait-too-short"]),
    "above": (RANGES, retrying(gpt, [2.1, 4]), [DOWN], ["retry-wait-too-long"]),
    "past the list": (Retry(3, waits=[1]), retrying(gpt, [1, 50]), [DOWN], []),
    "no wait on purpose": (Retry(3, waits=[0, 0]), retrying(gpt, [0, 0]), [DOWN], []),
    "a Retry-After may count": (Retry(3, waits=[5, 1]), retrying(gpt, [5, 1]), [LIMIT, DOWN], []),
    "or not": (Retry(3, waits=[5, 1]), retrying(gpt, [5, 5]), [LIMIT, DOWN], []),
    "Retry-After above the limit": (Retry(3, max_retry_after=29), gpt, [LIMIT], []),
    "Retry-After at the limit": (Retry(3, max_retry_after=30), gpt, [LIMIT], ["retry-missing"]),
    "stops within the deadline": (Retry(3, deadline=(19, 30)), gpt, ["hang"], []),
    "goes on within it": (Retry(3, deadline=(19, 30)), retrying(gpt), ["hang"], []),
    "stops before it": (Retry(3, deadline=(40, 50)), gpt, ["hang"], ["retry-missing"]),
    "goes on after it": (
        Retry(3, deadline=(10, 19)),
        retrying(gpt),
        ["hang"],
        ["retry-past-deadline"],
    ),
}


@pytest.mark.parametrize(("spec", "app", "script", "rules"), CASES.values(), ids=CASES)
def test_retry(llmfault, spec, app, script, rules):
    llmfault.inject(*script)
    llmfault.run(app, "hi")
    assert found(llmfault, spec) == rules


@pytest.mark.slow
def test_a_range_of_waits_demands_jitter(llmfault):
    settings = hypothesis.settings(database=None, phases=())
    with pytest.raises(SpecViolation, match=r"vary, as \[\(1, 2\), \(4, 6\)\] declares"):
        llmfault.verify(lambda: retrying(gpt, [1, 4]), RANGES, settings=settings)


@pytest.mark.parametrize(
    ("reset_timeout", "rules"),
    [(40, []), (60, []), (30, ["breaker-probed-early"]), (90, ["breaker-probe-missing"])],
)
def test_breaker(llmfault, reset_timeout, rules):
    drive(llmfault, chain(guarded(reset_timeout=reset_timeout), claude), CYCLE)
    spec = Breaker("openai", fail_max=3, reset_timeout=(40, 60), success_threshold=2)
    assert found(llmfault, spec) == rules


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Retry(3, waits=1)", "must be a list"),
        ("Retry(3, waits=[1, (3, 2)])", r"waits\[1\]=\(3, 2\) must have the smaller number first"),
        ("Retry(3, waits=[(1, 2, 3)])", "or a pair"),
        ("Retry(3, waits=[1], backoff=specs.Backoff(1))", "only one"),
        ("Retry(3, deadline=(-1, 2))", r"deadline\[0\]=-1"),
        ("Retry(3, max_retry_after=True)", "max_retry_after=True"),
        ("Breaker('openai', fail_max=1, reset_timeout=(1, '2'))", r"reset_timeout\[1\]='2'"),
    ],
)
def test_a_bad_range_is_refused(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(f"specs.{source}", {"specs": specs})


def test_ranges_print_as_they_are_written():
    spec = Retry(3, waits=([1, 2], 4), deadline=[44, 46])
    assert repr(spec) == "specs.Retry(max_attempts=3, waits=[(1, 2), 4], deadline=(44, 46))"
    assert {eval(repr(spec), {"specs": specs})} == {spec}
