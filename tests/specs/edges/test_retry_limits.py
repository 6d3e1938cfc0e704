"""How often and how late an application may retry, and when it may give up."""

import time

import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Backoff, Retry, Timeouts
from tests.specs.apps import chain, claude, gpt, retrying, sdk_retrying
from tests.specs.edges.support import (
    DOWN,
    UNSEEN,
    asking,
    cases,
    in_turn,
    judged,
    on_a_thread,
    only_finding,
    together,
    verdict,
)

MISSING, FEW, MANY = ["retry-missing"], ["retry-too-few-attempts"], ["retry-too-many-attempts"]
SHORT, LONG = ["retry-wait-too-short"], ["retry-wait-too-long"]


@pytest.fixture(autouse=True)
def _later(llmfault):
    """A limit counts from its call's start, which only shows if that is not 0."""
    time.sleep(1000)


def limit(seconds):
    return faults.rate_limit(retry_after=seconds)


def waiting(*waits):
    return retrying(gpt, waits, obey=False)


def sdk_once(prompt):
    return gpt(prompt, max_retries=1)


@cases(
    ("backoff", "waits", "rules"),
    {
        "within a millisecond": (Backoff(1), [0.9995, 2.0005], []),
        "two milliseconds short": (Backoff(1), [0.998], SHORT),
        "two milliseconds long": (Backoff(1), [1.002], LONG),
        "the third has grown twice": (Backoff(1), [1, 2, 2], SHORT),
        "constant": (Backoff(3, factor=1), [3, 3, 3], []),
        "constant, but grows": (Backoff(3, factor=1), [3, 4], LONG),
        "both ends of the scale": (Backoff(10, scale=(0.5, 1.5)), [15, 10], []),
        "above the scale": (Backoff(10, scale=(0.5, 1.5)), [15.1], LONG),
        "full jitter": (Backoff(10, scale=(0, 1)), [0, 20], []),
        "the cap is scaled too": (Backoff(10, max=10, scale=(1, 1.5), jitter=9), [15], []),
        "above the scaled cap": (Backoff(10, max=10, scale=(1, 1.5), jitter=9), [15.1], LONG),
        "raised to the floor": (Backoff(1, min=3), [3, 3, 4], []),
        "below the floor": (Backoff(1, min=3), [1], SHORT),
        "no-backoff is replaced": (Backoff(0), [0], []),
    },
)
def test_waits(llmfault, backoff, waits, rules):
    assert (
        judged(llmfault, waiting(*waits), [DOWN], Retry(len(waits) + 1, backoff=backoff)) == rules
    )


@cases(
    ("app", "script", "options", "rules"),
    {
        "an allowed fault": (waiting(9), ["stream_cut"], {}, []),
        "may leave the backoff as it was": (waiting(9, 1), ["stream_cut", DOWN], {}, []),
        "or advance it": (waiting(9, 2), ["stream_cut", DOWN], {}, []),
        "but by one step only": (waiting(9, 4), ["stream_cut", DOWN], {}, LONG),
        "another target in between": (in_turn(gpt, claude, 9, gpt), ["overloaded"] * 2, {}, []),
        "a Retry-After obeyed by choice": (waiting(9), [limit(9)], {"retry_after": False}, []),
        "one that is ignored": (waiting(5), [limit(9)], {"retry_after": False}, LONG),
        "one that must not be": (waiting(5), [limit(9)], {}, ["retry-after-ignored"]),
    },
)
def test_waits_that_the_backoff_does_not_describe(llmfault, app, script, options, rules):
    spec = Retry(3, backoff=Backoff(1), target="openai", **options)
    assert judged(llmfault, app, script, spec) == rules


@cases(
    ("app", "spec", "rules"),
    {
        "the application's, over the SDK's": (
            retrying(sdk_once, [5]),
            Retry(4, backoff=Backoff(1)),
            LONG,
        ),
        "the SDK's, with no room for two rounds": (sdk_once, Retry(3, backoff=Backoff(9)), SHORT),
        "not the SDK's, with room for two": (sdk_once, Retry(4, backoff=Backoff(9)), []),
    },
)
def test_whose_waits_the_backoff_describes(llmfault, app, spec, rules):
    failures = 1 if app is sdk_once else 2
    assert judged(llmfault, app, [faults.unavailable(times=failures)], spec) == rules


@cases(
    ("app", "attempts", "rules"),
    {
        "the SDK alone": (sdk_retrying, 2, MANY),
        "one retry of the application's": (retrying(sdk_once, [1]), 2, ["retry-multiplied-by-sdk"]),
        "too many even without the SDK": (retrying(sdk_once, [1, 1]), 2, MANY),
    },
)
def test_who_is_blamed_for_too_many_attempts(llmfault, app, attempts, rules):
    assert judged(llmfault, app, [DOWN], Retry(attempts)) == rules


@cases(
    ("spec", "app", "fault", "rules"),
    {
        "Retry-After of a minute": (Retry(3), gpt, limit(60), MISSING),
        "at the backoff's max": (Retry(3, backoff=Backoff(1, max=8)), gpt, limit(8), MISSING),
        "past the backoff's max": (Retry(3, backoff=Backoff(1, max=8)), gpt, limit(9), []),
        "a long one that is ignored": (Retry(3, retry_after=False), gpt, limit(99), MISSING),
        "one that passes the deadline": (Retry(3, deadline=20), gpt, limit(20), []),
        "the next wait reaches it": (Retry(5, backoff=Backoff(10), deadline=10), gpt, DOWN, []),
        "the next wait fits": (Retry(5, backoff=Backoff(10), deadline=10.1), gpt, DOWN, MISSING),
        "a short one fits": (Retry(5, backoff=Backoff(0.1), deadline=0.5), gpt, DOWN, MISSING),
        "a first wait may be 2 s": (Retry(5, deadline=2), gpt, DOWN, []),
        "and no more": (Retry(5, deadline=2.1), gpt, DOWN, MISSING),
        "a later one twice the last and 2 s": (Retry(5, deadline=17), waiting(5), DOWN, []),
        "and no more than that": (Retry(5, deadline=17.1), waiting(5), DOWN, FEW),
        "the deadline began with the call": (Retry(5, deadline=50), in_turn(49, gpt), DOWN, []),
        "an allowed fault asks for nothing": (Retry(3), gpt, "stream_cut", UNSEEN),
        "nor does one outside on=": (Retry(3, on="hang"), gpt, DOWN, UNSEEN),
        "a permanent one is evidence": (Retry(3), gpt, "auth_error", []),
        "another kind was retried": (Retry(3, on=["hang", "unavailable"]), gpt, DOWN, MISSING),
    },
)
def test_giving_up(llmfault, spec, app, fault, rules):
    assert judged(llmfault, app, [fault], spec) == rules


@pytest.mark.parametrize(("deadline", "rules"), [(2, []), (2.1, MISSING)])
def test_without_run_the_deadline_begins_with_the_request(llmfault, deadline, rules):
    llmfault.inject(DOWN)
    in_turn(gpt)("hi")
    assert verdict(llmfault, Retry(3, deadline=deadline)) == rules


@pytest.mark.parametrize(("deadline", "rules"), [(30, []), (29.99, ["retry-past-deadline"])])
def test_an_attempt_that_ends_on_the_deadline_may_be_retried(llmfault, deadline, rules):
    assert judged(llmfault, waiting(1), ["hang"], Retry(3, deadline=deadline)) == rules


def test_a_total_excuses_no_late_retry(llmfault):
    policy = Retry(2, backoff=Backoff(1)), Timeouts(total=40)
    assert judged(llmfault, waiting(5), ["hang"], *policy) == LONG


@cases(
    ("rival", "rules"),
    {
        "a rival answered": (claude, []),
        "it was asked only later": (in_turn(1, claude), MISSING),
    },
)
def test_a_lost_race_need_not_be_retried(llmfault, rival, rules):
    llmfault.outage(target="openai")
    llmfault.run(in_turn(together(gpt, rival), asking("other", retrying(claude))), "hi")
    llmfault.heal()
    llmfault.inject("unavailable")
    llmfault.run(waiting(1), "evidence")
    assert verdict(llmfault, Retry(2)) == rules


def test_a_fallback_is_no_race(llmfault):
    assert judged(llmfault, chain(gpt, claude), ["unavailable"], Retry(2)) == MISSING


def test_a_request_that_was_left_behind_calls_for_no_retry(llmfault):
    assert judged(llmfault, in_turn(on_a_thread(gpt, 5)), ["hang"], Retry(3)) == UNSEEN
    time.sleep(60)
    assert verdict(llmfault, Retry(3)) == UNSEEN


@cases(
    ("app", "script", "spec", "rules"),
    {
        "no backoff declared": (waiting(0), ["unavailable"], Retry(2), ["no-backoff"]),
        "the SDK retries a quota": (
            sdk_once,
            ["quota_exhausted"],
            Retry(2),
            ["sdk-retried-permanent"],
        ),
        "as on= wishes": (sdk_once, ["quota_exhausted"], Retry(2, on="quota_exhausted"), []),
        "another target's storm": (
            chain(claude, waiting(*[1] * 10)),
            ["auth_error", DOWN],
            Retry(1, target="anthropic"),
            ["retry-storm"],
        ),
    },
)
def test_which_default_rules_it_replaces(llmfault, app, script, spec, rules):
    assert judged(llmfault, app, script, spec) == rules


@cases(
    ("app", "script", "rules"),
    {
        "half a millisecond early": (waiting(6.9995), [limit(7)], []),
        "two milliseconds early": (waiting(6.998), [limit(7)], ["retry-after-ignored"]),
        "after another fault": (waiting(1, 1), ["unavailable", limit(7)], ["retry-after-ignored"]),
        "in a header of the test's": (
            waiting(2),
            [faults.http(503, headers={"Retry-After": "2.5"})],
            ["retry-after-ignored"],
        ),
        "in a header that is no number": (
            waiting(1),
            [faults.http(503, headers={"Retry-After": "1.2.3"})],
            [],
        ),
        "on a fault that no wait fixes": (
            retrying(gpt, [1], when=bool, obey=False),
            [faults.quota_exhausted(retry_after=7)],
            ["permanent-retried"],
        ),
    },
)
def test_retry_after(llmfault, app, script, rules):
    assert judged(llmfault, app, script) == rules


@pytest.mark.parametrize(("ask", "rules"), [(gpt, ["permanent-retried"]), (claude, [])])
def test_only_openai_tells_an_oversized_request_from_a_rate_limit(llmfault, ask, rules):
    assert judged(llmfault, in_turn(ask, 1, ask), ["exceeds_token_limit"]) == rules


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [(Backoff(2), "a wait of 2 s after"), (Backoff(2, jitter=1), "a wait of 2 s to 3 s after")],
)
def test_a_finding_gives_the_range_of_the_wait(llmfault, backoff, expected):
    llmfault.inject("unavailable")
    llmfault.run(waiting(1), "hi")
    assert only_finding(llmfault, Retry(2, backoff=backoff)).expected.startswith(expected)


def test_an_application_may_find_its_deadline_passed_after_the_wait(llmfault):
    spec = Retry(5, backoff=Backoff(1), deadline=10)
    assert judged(llmfault, in_turn(gpt, 10), ["unavailable"], spec) == []


@cases(
    ("fault", "on", "rules"),
    {
        "no connection is itself": ("connect_timeout", "connect_timeout", MISSING),
        "and no hang": ("connect_timeout", "hang", UNSEEN),
        "a reply too slow to wait for is a hang": (faults.latency(99), "hang", MISSING),
        "a stall after the headers is not": ("stream_stall", "hang", UNSEEN),
    },
)
def test_which_timeouts_are_a_hang(llmfault, fault, on, rules):
    assert judged(llmfault, gpt, [fault], Retry(3, on=on)) == rules


@pytest.mark.current_sdks
@pytest.mark.parametrize(("limit", "rules"), [(6, []), (9, FEW)])
def test_attempts_that_the_sdk_gave_up_are_not_owed(llmfault, limit, rules):
    llmfault.inject(faults.rate_limit(retry_after=300), faults.rate_limit(times=None))
    llmfault.run(retrying(sdk_retrying, waits=[1]), "hi")
    assert len(llmfault.history.attempts) == 4
    assert verdict(llmfault, Retry(limit), ignore=["stacked-retries"]) == rules
