"""Correct code, as it is commonly written, that the rules must let pass."""

import contextlib

import openai
import pytest
import tenacity

from pytest_llmfault import SpecViolation, faults, specs
from tests.sdks import chat


def none_on_error():
    try:
        return chat(max_retries=0)
    except (openai.APIError, ValueError):
        return None


@pytest.mark.parametrize("fault", ["stream_cut", "stream_stall", "stream_corrupt", "unavailable"])
def test_none_may_stand_for_an_error(llmfault, fault):
    llmfault.inject(fault)
    llmfault.run(none_on_error)
    assert llmfault.check() == []


def test_none_that_came_from_the_model_is_noticed(llmfault):
    llmfault.inject("filtered_reply")
    llmfault.run(none_on_error)
    assert [finding.rule for finding in llmfault.check()] == ["bad-reply-accepted"]


def test_a_backoff_with_a_floor(llmfault):
    retrying = tenacity.Retrying(wait=tenacity.wait_exponential(min=4, max=10))
    llmfault.inject(faults.unavailable(times=5))
    llmfault.run(retrying, chat, max_retries=0)
    assert llmfault.history.waits == [4, 4, 4, 8, 10]
    assert llmfault.check(specs.Retry(6, backoff=specs.Backoff(1, min=4, max=10))) == []
    for floor in (0, 5):
        with pytest.raises(SpecViolation, match="retry-wait"):
            llmfault.check(specs.Retry(6, backoff=specs.Backoff(1, min=floor, max=10)))


def with_each_key(*keys):
    for key in keys:
        with contextlib.suppress(openai.APIError):
            return chat(api_key=key, max_retries=0)
    return None


@pytest.mark.parametrize(
    "fault", [faults.rate_limit(retry_after=30), "auth_error", "quota_exhausted"]
)
def test_another_key_may_be_tried_at_once(llmfault, fault):
    llmfault.inject(fault)
    llmfault.run(with_each_key, "first", "second")
    assert llmfault.check() == []


def test_going_back_to_a_limited_key_is_a_retry(llmfault):
    llmfault.inject(faults.rate_limit(retry_after=30, times=2))
    llmfault.run(with_each_key, "first", "second", "first")
    with pytest.raises(SpecViolation, match="retry-after-ignored"):
        llmfault.check()


def test_another_key_does_not_mend_a_bad_request(llmfault):
    llmfault.inject("bad_request")
    llmfault.run(with_each_key, "first", "second")
    with pytest.raises(SpecViolation, match="permanent-retried"):
        llmfault.check()
