"""Which request gets which fault."""

import openai
import pytest

from pytest_llmfault import LLMFault, NotExercised, faults, strategies
from tests.sdks import chat, claude


def kinds(harness):
    return [attempt.fault and attempt.fault.kind for attempt in harness.history.attempts]


def send(harness, count=1, ask=chat, **options):
    for _ in range(count):
        harness.run(ask, max_retries=0, **options)


def test_a_script_gives_one_entry_to_each_request_sdk_retries_included(llmfault):
    llmfault.inject(faults.server_error(times=2), "ok", "auth_error")
    assert chat()
    with pytest.raises(openai.AuthenticationError):
        chat()
    assert kinds(llmfault) == ["server_error", "server_error", None, "auth_error"]
    assert [attempt.sdk_retry for attempt in llmfault.history.attempts] == [0, 1, 2, 0]
    assert [attempt.status for attempt in llmfault.history.attempts] == [500, 500, 200, 401]


@pytest.mark.parametrize(
    ("target", "hit"),
    [
        ("openai", [True, True, False]),
        ("anthropic", [False, False, True]),
        ("openai/gpt-4o", [True, False, False]),
        ("*/*-mini", [False, True, False]),
        ("api.anthropic.com:443", [False, False, True]),
        (None, [True, True, True]),
    ],
)
def test_targets(llmfault, target, hit):
    llmfault.outage(target=target)
    send(llmfault)
    send(llmfault, model="gpt-4o-mini")
    send(llmfault, ask=claude)
    assert [kind is not None for kind in kinds(llmfault)] == hit


def test_an_unknown_host_belongs_to_the_apis_owner(llmfault):
    llmfault.inject("server_error", target="127.0.0.1:9")
    send(llmfault, base_url="http://127.0.0.1:9/v1")
    [attempt] = llmfault.history.attempts
    assert (attempt.provider, attempt.host, attempt.status) == ("openai", "127.0.0.1:9", 500)


def test_an_outage_shadows_a_script_without_using_it_up(llmfault):
    llmfault.inject("server_error", target="openai")
    llmfault.inject("bad_gateway")
    llmfault.outage(duration=10)
    send(llmfault)
    llmfault.clock.advance(10)
    send(llmfault, 3)
    assert kinds(llmfault) == ["unavailable", "server_error", "bad_gateway", None]


def test_an_outage_begins_some_seconds_from_now(llmfault):
    llmfault.clock.advance(100)
    llmfault.outage("overloaded", start=5, duration=5)
    for _ in range(3):
        send(llmfault)
        llmfault.clock.advance(5)
    assert kinds(llmfault) == [None, "overloaded", None]


def test_an_outage_can_hit_a_seeded_share():
    def pattern(seed):
        with LLMFault(seed=seed) as harness:
            harness.outage(rate=0.3)
            send(harness, 100, client=openai.OpenAI(max_retries=0))
        return kinds(harness)

    assert pattern(1) == pattern(1) != pattern(2)
    assert 15 < pattern(1).count("unavailable") < 45


def test_heal_drops_and_forgives(llmfault):
    llmfault.outage(target="openai/gpt-4o")
    llmfault.inject(faults.hang(times=None), target="openai")
    llmfault.heal("openai")
    send(llmfault)
    assert kinds(llmfault) == [None]


def test_heal_lets_one_target_off_a_wider_outage(llmfault):
    llmfault.outage()
    llmfault.heal("openai")
    send(llmfault)
    send(llmfault, ask=claude)
    assert kinds(llmfault) == [None, "unavailable"]


@pytest.mark.parametrize(
    ("arrange", "complaint"),
    [
        (
            lambda h: h.inject("hang", target="anthropic"),
            "faults.hang() on 'anthropic' never fired",
        ),
        (lambda h: h.inject(faults.auth_error(times=3)), "fired only 1 of 3 times"),
        (lambda h: h.outage(start=60), "the outage of faults.unavailable() never fired"),
    ],
)
def test_an_unfired_fault_fails_and_lists_the_requests(arrange, complaint):
    harness = LLMFault()
    arrange(harness)
    with pytest.raises(NotExercised) as caught, harness:
        send(harness)
    assert complaint in str(caught.value)
    assert "1 x openai/gpt-4o at api.openai.com" in str(caught.value)


def test_unfired_faults_can_be_allowed():
    with LLMFault(allow_unfired=True) as harness:
        harness.inject("hang")
    assert harness.history.attempts == []


def test_the_tests_own_failure_is_not_hidden_by_an_unfired_fault():
    harness = LLMFault()
    harness.inject("hang")
    with pytest.raises(ZeroDivisionError), harness:
        _ = 1 / 0


def test_a_fault_that_cannot_apply_fails_even_if_the_sdk_swallows_it(llmfault):
    llmfault.inject("bad_tool_arguments")
    with pytest.raises(AssertionError, match=r"bad_tool_arguments\(\) cannot apply"):
        llmfault.run(claude)
    llmfault.heal()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda h: h.inject("rate_limt"), "Did you mean 'rate_limit'"),
        (lambda h: h.inject(faults.hang), r"write faults.hang\(\)"),
        (lambda h: h.inject("latency"), "needs an argument"),
        (lambda h: h.inject(strategies.plans()), "goes in the llm_faults marker"),
        (lambda h: faults.rate_limit(30), r"rate_limit\(\*, retry_after=None, times=1\)"),
        (lambda h: faults.rate_limit(retry=30), "Did you mean 'retry_after'"),
        (lambda h: faults.ratelimit(), "Did you mean 'rate_limit'"),
        (lambda h: h.inject("hang", target="gpt-4.1"), r"write '\*/gpt-4.1'"),
        (lambda h: h.run(lambda: None, "Hi"), "takes 0 positional arguments"),
        (lambda h: bool(h.run(chat)), r"write llmfault.run\(...\).result\(\)"),
        (lambda h: h.inject(429), "Expected a fault"),
        (lambda h: h.inject("hang", target="antropic"), "Did you mean 'anthropic'"),
        (lambda h: h.inject("hang", target="openai/"), "must read"),
        (lambda h: h.inject(faults.hang(times=None), "ok"), "can never fire"),
        (lambda h: h.inject(faults.hang(times=0)), "times=0"),
        (lambda h: h.inject(faults.rate_limit(retry_after=-1)), "retry_after=-1"),
        (lambda h: h.outage(duration=-1), "duration=-1"),
        (lambda h: h.outage(rate=2), "rate=2"),
        (lambda h: h.outage(faults.hang(times=3)), "duration="),
        (lambda h: h.clock.advance(-1), "-1"),
        (lambda h: h.reply(3), "A reply is text"),
        (lambda h: h.run("Hi"), "Expected the function"),
        (lambda h: h.check(ignore=["no-timout"]), "Did you mean 'no-timeout'"),
        (lambda h: h.exception("hang", provider="opnai"), "Did you mean 'openai'"),
        (lambda h: LLMFault(upstream="lve"), "Did you mean 'live'"),
        (lambda h: LLMFault(record="once"), "need a cassette"),
    ],
)
def test_bad_input_is_named(llmfault, mistake, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        mistake(llmfault)
