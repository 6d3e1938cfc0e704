"""`simulate`: a healthy provider that takes time and has limits."""

import openai
import pytest

from pytest_llmfault import faults
from tests.sdks import achat, chat, claude


def error_of(llmfault, *args, ask=chat, **options):
    return llmfault.run(ask, *args, max_retries=0, **options).error


@pytest.mark.parametrize("ask", [chat, achat])
def test_latency_delays_replies_and_not_errors(llmfault, ask):
    llmfault.simulate(latency=2)
    llmfault.simulate(target="*/slow", latency=40)
    llmfault.inject("auth_error")
    durations = [llmfault.run(ask, model=model).duration for model in ("a", "a", "slow")]
    assert durations == [0, 2, 40]


def test_latency_beyond_the_timeout_is_a_failure_like_any_other(llmfault):
    llmfault.simulate(latency=40)
    call = llmfault.run(chat, timeout=30)
    assert isinstance(call.error, openai.APITimeoutError)
    assert [attempt.fault for attempt in call.attempts] == [faults.latency(40)] * 3
    assert len(llmfault.history.waits) == 2


def test_the_request_limit_tells_the_truth(llmfault):
    llmfault.simulate(target="openai", rpm=2)
    chat()
    llmfault.clock.advance(15)
    chat()
    headers = error_of(llmfault).response.headers
    assert headers["retry-after"] == "45"
    assert headers["x-ratelimit-limit-requests"] == "2"
    assert headers["x-ratelimit-remaining-requests"] == "0"
    assert error_of(llmfault, ask=claude) is None
    llmfault.clock.advance(44.9)
    assert error_of(llmfault).status_code == 429
    llmfault.clock.advance(0.1)
    assert error_of(llmfault) is None


def test_the_token_limit(llmfault):
    llmfault.simulate(tpm=1000)
    for size in (600, 600, 1200):
        error_of(llmfault, "abcd" * size)
    llmfault.clock.advance(60)
    error_of(llmfault, "abcd" * 600)
    assert [attempt.fault for attempt in llmfault.history.attempts] == [
        None,
        faults.token_rate_limit(retry_after=60),
        faults.exceeds_token_limit(),
        None,
    ]


def test_the_context_window(llmfault):
    llmfault.simulate(context_window=100)
    assert "100 tokens" in str(error_of(llmfault, "abcd" * 200))
    assert error_of(llmfault, "abcd" * 50) is None


def test_a_script_beats_a_limit(llmfault):
    llmfault.simulate(rpm=1)
    chat()
    llmfault.inject("server_error", "ok")
    for _ in range(3):
        error_of(llmfault)
    assert [attempt.status for attempt in llmfault.history.attempts] == [200, 500, 200, 429]


@pytest.mark.parametrize(
    "limit", [{"rpm": 0}, {"tpm": -5}, {"latency": -1}, {"context_window": 0.5}]
)
def test_an_impossible_limit_is_named(llmfault, limit):
    with pytest.raises((TypeError, ValueError), match=next(iter(limit))):
        llmfault.simulate(**limit)
