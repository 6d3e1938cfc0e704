"""Without `run`, the stack tells an application's retry from a test that asks again."""

import contextlib
import time

import openai
import pytest

from pytest_llmfault import LLMFault, SpecViolation, faults, specs
from tests.sdks import achat, chat


def asks_once():
    with contextlib.suppress(openai.APIError):
        chat(max_retries=0)


def resends_at_once():
    asks_once()
    asks_once()


def test_an_instant_resend_is_a_retry(llmfault):
    llmfault.inject(faults.rate_limit(retry_after=30))
    resends_at_once()
    assert llmfault.history.waits == [0]
    with pytest.raises(SpecViolation, match="retry-after-ignored"):
        llmfault.check()


def test_the_same_holds_outside_pytests_fixture():
    with LLMFault() as harness:
        harness.inject("auth_error")
        resends_at_once()
    with pytest.raises(SpecViolation, match="permanent-retried"):
        harness.check()


@pytest.mark.asyncio
async def test_the_same_holds_for_async_code(llmfault):
    async def resends():
        for _ in range(2):
            with contextlib.suppress(openai.APIError):
                await achat(max_retries=0)

    llmfault.inject("auth_error")
    await resends()
    with pytest.raises(SpecViolation, match="permanent-retried"):
        llmfault.check()


@pytest.mark.parametrize("pause", [0, 5])
@pytest.mark.parametrize("fault", [faults.rate_limit(retry_after=30), faults.auth_error()])
def test_a_test_that_asks_again_is_no_retry(llmfault, fault, pause):
    llmfault.outage(fault)
    for _ in range(12):
        asks_once()
        time.sleep(pause)
    assert llmfault.check() == []


def test_two_calls_do_not_add_up_to_too_many_attempts(llmfault):
    llmfault.outage()
    for _ in range(2):
        with contextlib.suppress(openai.APIError):
            chat()
        llmfault.clock.advance(61)
    assert llmfault.check(specs.Retry(max_attempts=3)) == []
