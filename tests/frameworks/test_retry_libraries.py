"""stamina and backoff around the SDK, and the SDK on its own."""

import backoff
import openai
import pytest
import stamina

from pytest_llmfault import faults, specs
from tests.frameworks.judging import broken_rules, statuses
from tests.sdks import achat, achat_stream, chat, chat_stream, httpx

TRANSIENT = (openai.APIConnectionError, openai.InternalServerError, httpx.TransportError)
POLICIES = {
    "stamina": (
        stamina.retry(
            on=TRANSIENT, attempts=4, timeout=None, wait_initial=1, wait_max=30, wait_jitter=1
        ),
        specs.Retry(4, backoff=specs.Backoff(1, max=30, jitter=1)),
    ),
    "backoff": (
        backoff.on_exception(backoff.expo, TRANSIENT, max_tries=4),
        specs.Retry(4, backoff=specs.Backoff(1, scale=(0, 1))),
    ),
}
either_library = pytest.mark.parametrize(("retrying", "spec"), POLICIES.values(), ids=POLICIES)
sync_and_async = pytest.mark.parametrize("ask", [chat, achat])


def gathered(prompt, **options):
    return "".join(chat_stream(prompt, **options))


async def agathered(prompt, **options):
    return "".join([text async for text in achat_stream(prompt, **options)])


@sync_and_async
@either_library
def test_a_healthy_call_then_retries_then_giving_up(llmfault, retrying, spec, ask):
    llmfault.inject("ok", "unavailable", "hang", "ok", "auth_error", faults.server_error(times=4))
    calls = [llmfault.run(retrying(ask), f"Question {n}", max_retries=0) for n in range(4)]
    assert [len(call.attempts) for call in calls] == [1, 3, 1, 4]
    assert [call.error is None for call in calls] == [True, True, False, False]
    llmfault.check(spec, strict=True)


@either_library
@pytest.mark.parametrize("ask", [gathered, agathered])
def test_a_broken_stream_is_asked_for_again(llmfault, retrying, spec, ask):
    llmfault.inject(faults.stream_cut(after=2))
    assert llmfault.run(retrying(ask), "Hi", max_retries=0).result()
    assert [attempt.outcome for attempt in llmfault.history.attempts] == ["failed", "ok"]
    llmfault.check(spec, strict=True)


@either_library
def test_the_sdks_retries_multiply_the_librarys(llmfault, retrying, spec):
    llmfault.outage()
    llmfault.run(retrying(chat), "Hi")
    assert statuses(llmfault) == [503] * 12
    assert broken_rules(llmfault) == {"retry-storm"}


@sync_and_async
def test_the_sdk_resends_an_exhausted_quota(llmfault, ask):
    llmfault.outage("quota_exhausted")
    llmfault.run(ask, "Hi")
    assert statuses(llmfault) == [429] * 3
    assert broken_rules(llmfault) == {"sdk-retried-permanent"}


@pytest.mark.parametrize("ask", [gathered, agathered])
def test_the_sdk_passes_off_a_stream_that_ends_early(llmfault, ask):
    llmfault.inject(faults.stream_truncated(after=2))
    assert llmfault.run(ask, "Hi").result()
    assert broken_rules(llmfault) == {"bad-reply-accepted"}
