"""Which waits `Timeouts` measures, and what a spent total excuses."""

import time

import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Backoff, Fallback, Retry, Timeouts
from tests.specs.apps import chain, chunks, claude, gpt, retrying, sdk_retrying
from tests.specs.edges.support import (
    UNSEEN,
    cancelled_after,
    cases,
    in_turn,
    judged,
    no_timeout,
    on_a_thread,
    verdict,
)

READ, TOTAL = ["timeouts-read-exceeded"], ["timeouts-total-exceeded"]
SLOW = faults.latency(20)
IMPATIENT = on_a_thread(gpt, 5)


@pytest.fixture(autouse=True)
def _later(llmfault):
    """A limit counts from its call's start, which only shows if that is not 0."""
    time.sleep(10_000)


@cases(
    ("spec", "app", "script", "rules"),
    {
        "two milliseconds over": (Timeouts(read=29.998), gpt, ["hang"], READ),
        "a total that is just met": (Timeouts(total=30), gpt, ["hang"], []),
        "a total that is just missed": (Timeouts(total=29.998), gpt, ["hang"], TOTAL),
        "under a second": (Timeouts(read=1), lambda p: gpt(p, timeout=0.5), ["hang"], []),
        "keep-alives are no silence": (Timeouts(read=5), gpt, ["trickle"], UNSEEN),
        "silence is no connecting": (Timeouts(connect=5), gpt, ["hang"], UNSEEN),
        "a slow reply in time": (Timeouts(read=30, total=30), gpt, [SLOW], UNSEEN),
        "a slow reply given up": (Timeouts(read=5), in_turn(cancelled_after(5)), [SLOW], []),
        "an error at once": (Timeouts(read=30, total=30), gpt, ["unavailable"], UNSEEN),
        "another target's silence": (Timeouts(read=5, target="anthropic"), gpt, ["hang"], UNSEEN),
        "another target's call": (Timeouts(total=5, target="anthropic"), gpt, ["hang"], UNSEEN),
        "the target's call": (Timeouts(total=5, target="openai"), gpt, ["hang"], TOTAL),
        "a call that sends nothing": (Timeouts(total=5), in_turn(6), [], TOTAL),
    },
)
def test_what_is_measured(llmfault, spec, app, script, rules):
    assert judged(llmfault, app, script, spec) == rules


@cases(
    ("app", "script", "rules"),
    {
        "a backoff follows it": (in_turn(IMPATIENT, 9, IMPATIENT), ["hang"], []),
        "and it ends in a reply": (in_turn(IMPATIENT, 9, IMPATIENT), [SLOW], []),
        "the last try is judged": (in_turn(IMPATIENT, 9, on_a_thread(gpt, 6)), ["hang"] * 2, READ),
        "a fallback shows the wait": (in_turn(on_a_thread(gpt, 6), claude), ["hang"], READ),
        "so does a cancellation": (in_turn(cancelled_after(6), 1, gpt), ["hang"], READ),
        "and a retry on the same thread": (retrying(gpt), ["hang"], READ),
        "and the SDK's own": (sdk_retrying, ["hang"], READ),
    },
)
def test_a_request_left_on_a_thread_hides_its_timeout(llmfault, app, script, rules):
    assert judged(llmfault, app, script, Timeouts(read=5)) == rules


@pytest.mark.parametrize(("total", "rules"), [(29, TOTAL), (30, [])])
def test_without_run_each_request_is_held_to_the_total(llmfault, total, rules):
    llmfault.inject(faults.hang(times=2))
    in_turn(gpt, 1, gpt)("hi")
    assert verdict(llmfault, Timeouts(read=30, total=total)) == rules * 2


@cases(
    ("spec", "rules"),
    {
        "a limit that is passed takes its place": (Timeouts(total=60), TOTAL),
        "a limit that is not": (Timeouts(total=9000), ["no-timeout"]),
        "a limit on connecting": (Timeouts(connect=5), ["no-timeout"]),
        "a limit on another target": (Timeouts(read=5, target="anthropic"), ["no-timeout"]),
    },
)
def test_an_endless_wait_is_reported_once(llmfault, spec, rules):
    assert judged(llmfault, no_timeout, ["hang"], spec) == rules


def test_it_replaces_no_other_default_rule(llmfault):
    found = judged(llmfault, in_turn(gpt, 1, gpt), ["hang", "auth_error"], Timeouts(read=5))
    assert found == READ
    llmfault.inject("hang")
    llmfault.run(lambda: in_turn(gpt)("again") + None)
    assert "unexpected-error" in verdict(llmfault, Timeouts(read=5))


@pytest.mark.parametrize(("total", "rules"), [(71, []), (71.1, ["retry-missing"])])
def test_a_retry_as_long_as_the_last_attempt_must_fit_the_total(llmfault, total, rules):
    policy = Retry(3, backoff=Backoff(1)), Timeouts(total=total)
    assert judged(llmfault, in_turn(10, gpt), ["hang"], *policy) == rules


@pytest.mark.parametrize(("total", "rules"), [(60, []), (60.1, ["fallback-missing"])])
def test_so_must_a_fallback_and_without_run_too(llmfault, total, rules):
    llmfault.inject("hang", "unavailable")
    in_turn(gpt)("hi")
    llmfault.run(chain(gpt, claude), "evidence")
    policy = Fallback("openai", "anthropic"), Timeouts(read=30, total=total)
    assert verdict(llmfault, *policy) == rules


@pytest.mark.parametrize("spec", [Timeouts(read=30), Timeouts(total=31, target="anthropic")])
def test_only_a_total_on_that_target_excuses(llmfault, spec):
    assert judged(llmfault, gpt, ["hang"], Retry(3), spec) == ["retry-missing"]


def test_a_total_excuses_no_target_that_is_skipped_at_the_start(llmfault):
    policy = Fallback("openai", "anthropic"), Timeouts(total=1)
    assert judged(llmfault, claude, [], *policy) == ["fallback-skipped-target"]


def test_the_time_before_a_stream_falls_silent_is_no_part_of_the_silence(llmfault):
    llmfault.simulate(latency=20)
    assert judged(llmfault, chunks, ["stream_stall"], Timeouts(read=30)) == []
    assert llmfault.history.calls[0].duration == 50


@cases(
    ("limit", "app", "fault"),
    {
        "connect": ("connect", gpt, "connect_timeout"),
        "read": ("read", lambda prompt: list(chunks(prompt)), "stream_stall"),
    },
)
def test_a_wait_that_goes_on_in_a_thread_is_measured(llmfault, limit, app, fault):
    found = judged(llmfault, in_turn(on_a_thread(app, 6)), [fault], Timeouts(**{limit: 5}))
    assert found == [f"timeouts-{limit}-exceeded"]


def test_a_fallback_ends_the_wait_however_long_the_call_goes_on(llmfault):
    assert judged(llmfault, in_turn(IMPATIENT, claude, 20), ["hang"], Timeouts(read=5)) == []
