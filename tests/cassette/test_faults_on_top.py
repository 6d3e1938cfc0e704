"""Faults and specs over recorded replies."""

import openai
import pytest

from pytest_llmfault import LLMFault, SpecViolation, faults, specs
from pytest_llmfault._model.errors import HarnessError
from tests.cassette.support import ask, client, error, events, interaction, question, said


def test_an_error_fault_uses_up_no_recording(cassette):
    with LLMFault(cassette=cassette(said("a", "1"), said("a", "2"))) as llm:
        llm.inject(faults.rate_limit(retry_after=30))
        assert ask("a", via=client().with_options(max_retries=1)) == "1"
        assert llm.history.waits == [30]


def test_a_stream_is_cut_between_events_and_the_retry_gets_it_again(cassette):
    request = question("a", stream=True)
    path = cassette(interaction(request, events(*"123")), interaction(request, events("next")))
    with LLMFault(cassette=path) as llm:
        llm.inject(faults.stream_truncated(after=2))
        assert [ask("a", stream=True) for _ in range(3)] == ["12", "123", "next"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_content_fault_edits_the_recorded_reply(cassette, stream):
    with LLMFault(cassette=cassette(said("a", "abcdefgh"), said("a", "next"))) as llm:
        llm.inject(faults.max_tokens())
        assert [ask("a", stream=stream) for _ in range(2)] == ["abcd", "abcdefgh"]


def test_a_scripted_reply_comes_before_the_cassette(cassette):
    with LLMFault(cassette=cassette(said("a", "recorded"))) as llm:
        llm.reply("scripted")
        assert ask("a") == "scripted"


@pytest.mark.parametrize(
    ("fault", "second"),
    [("unavailable", {"prompt": "a b", "model": "o3"}), ("context_overflow", {"prompt": "a"})],
)
def test_a_detour_that_a_fault_caused_gets_a_synthetic_reply(cassette, fault, second):
    def application():
        try:
            return ask("a b")
        except openai.APIError:
            return ask(**second)

    with LLMFault(cassette=cassette(said("a b", "recorded"))) as llm:
        llm.inject(fault)
        assert llm.run(application).result() not in ("recorded", "", None)
        assert llm.history.attempts[1].source == "off-cassette"
        assert "off-cassette" in llm.history.timeline()


def test_a_fault_in_an_earlier_call_excuses_no_miss(cassette):
    def session():
        with LLMFault(cassette=cassette(said("a", "A"))) as llm:
            llm.inject("unavailable")
            llm.run(ask, "a", via=client().with_options(max_retries=1))
            llm.run(ask, "never recorded")

    with pytest.raises(HarnessError, match="never recorded"):
        session()


@pytest.fixture
def incident(cassette):
    limited = error("Rate limit reached", "rate_limit_exceeded")
    first = interaction(question("a"), limited, status=429, headers={"Retry-After": ["20"]})
    return cassette(first, said("a", "A"))


def test_specs_pass_correct_handling_of_a_recorded_error(incident):
    with LLMFault(cassette=incident) as llm:
        assert llm.run(ask, "a", via=client().with_options(max_retries=2)).result() == "A"
        assert llm.history.attempts[0].fault.kind == "rate_limit"
        assert llm.history.waits == [20]
        llm.check(specs.Retry(max_attempts=3))


def test_rules_catch_wrong_handling_of_a_recorded_error(incident):
    def impatient():
        try:
            return ask("a")
        except openai.RateLimitError:
            return ask("a")

    with LLMFault(cassette=incident) as llm:
        llm.run(impatient)
        with pytest.raises(SpecViolation, match="retry-after-ignored"):
            llm.check()


def test_a_content_fault_uses_up_no_recorded_error(incident):
    with LLMFault(cassette=incident) as llm:
        llm.inject(faults.empty_reply())
        assert not ask("a")
        assert ask("a", via=client().with_options(max_retries=1)) == "A"
        assert [attempt.status for attempt in llm.history.attempts] == [200, 429, 200]
