import time
from dataclasses import replace

import pybreaker
import pytest

from pytest_llmfault import NotExercised
from pytest_llmfault.specs import Breaker, Fallback, Retry
from tests.specs.apps import ERRORS, chain, claude, found, gpt, retrying, sorry

SPEC = Breaker("openai", fail_max=3, reset_timeout=60, success_threshold=2)
CHAIN = Fallback("openai", "anthropic")
CYCLE = "FFSFFFF~F~FF~~SFF~~SSFFS"


def guarded(ask=gpt, **changes):
    return pybreaker.CircuitBreaker(
        **{"fail_max": 3, "reset_timeout": 60, "success_threshold": 2, **changes}
    )(ask)


def drive(llmfault, app, story):
    """F: a call in an outage. S: a healthy call. B: a bad request. ~: 31 seconds pass."""
    for number, letter in enumerate(story):
        if letter == "~":
            time.sleep(31)
            continue
        if letter != "S":
            llmfault.outage("unavailable" if letter == "F" else "bad_request", target="openai")
        llmfault.run(app, f"question {number}")
        llmfault.heal()


@pytest.mark.parametrize(
    ("changes", "story", "rules"),
    [
        ({}, CYCLE, []),
        ({"fail_max": 4}, CYCLE, ["breaker-opened-late"]),
        ({"fail_max": 2}, CYCLE, ["breaker-opened-early"]),
        ({"reset_timeout": 30}, CYCLE, ["breaker-probed-early"]),
        ({"reset_timeout": 90}, CYCLE, ["breaker-probe-missing"]),
        ({"success_threshold": 1}, CYCLE, ["breaker-closed-early"]),
        ({"success_threshold": 3}, CYCLE, ["breaker-closed-late"]),
        ({}, "BBBS", ["breaker-counts-caller-error"]),
        ({"exclude": [lambda error: error.status_code == 400]}, "BBBSFFFS", []),
    ],
)
def test_each_cause_is_one_finding(llmfault, changes, story, rules):
    drive(llmfault, chain(guarded(**changes), claude), story)
    assert found(llmfault, SPEC, CHAIN) == rules


def test_a_breaker_that_starts_afresh_after_its_timeout(llmfault):
    failures = []

    def ask(prompt):
        if len(failures) == 3:
            if time.monotonic() - failures[-1] < 60:
                return sorry(prompt)
            failures.clear()
        try:
            return gpt(prompt)
        except ERRORS:
            failures.append(time.monotonic())
            raise

    drive(llmfault, ask, "FFFF~~FF")
    assert found(llmfault, SPEC) == ["breaker-not-reopened"]


def test_an_open_breaker_must_lead_to_the_fallback(llmfault):
    app = chain(guarded(throw_new_error_on_trip=False), claude, catch=ERRORS)
    drive(llmfault, app, "FFFF")
    assert found(llmfault, SPEC, CHAIN) == ["breaker-blocks-others"]


@pytest.mark.parametrize("inside", [False, True])
def test_inside_or_outside_the_retries(llmfault, inside):
    app = retrying(guarded()) if inside else guarded(retrying(gpt))
    drive(llmfault, chain(app, claude), CYCLE)
    right, wrong = ("sdk_calls", "steps") if inside else ("steps", "sdk_calls")
    assert found(llmfault, replace(SPEC, counts=right), CHAIN, Retry(3)) == []
    assert found(llmfault, replace(SPEC, counts=wrong), CHAIN, Retry(3)) == [
        "breaker-opened-early" if inside else "breaker-opened-late"
    ]


def test_only_a_declared_breaker_excuses_a_skipped_target(llmfault):
    drive(llmfault, chain(guarded(), claude), "FFFF")
    assert found(llmfault, CHAIN) == ["fallback-skipped-target"]


def test_the_fallback_may_have_a_breaker_too(llmfault):
    app = chain(guarded(), guarded(claude), sorry)
    llmfault.outage()
    for number in range(5):
        llmfault.run(app, f"question {number}")
    assert found(llmfault, SPEC, CHAIN) == []


def test_a_cache_hit_is_no_refusal(llmfault):
    cache = {}

    def ask(prompt):
        return cache.get(prompt) or cache.setdefault(prompt, gpt(prompt))

    llmfault.run(ask, "known")
    drive(llmfault, ask, "F")
    llmfault.run(ask, "known")
    with pytest.raises(NotExercised, match="never seen open"):
        llmfault.check(SPEC)
