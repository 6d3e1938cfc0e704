import anthropic
import instructor
import openai
import pydantic
import pytest

from pytest_llmfault import faults, specs
from tests.frameworks.judging import broken_rules, statuses
from tests.sdks import user


class Refund(pydantic.BaseModel):
    reason: str
    cents: int


def wrapped(sdk, **options):
    is_openai = sdk in (openai.OpenAI, openai.AsyncOpenAI)
    return (instructor.from_openai if is_openai else instructor.from_anthropic)(sdk(**options))


def asking(prompt):
    return {"model": "any", "max_tokens": 99, "messages": user(prompt), "response_model": Refund}


every_sdk = pytest.mark.parametrize(
    "sdk", [openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic]
)


@every_sdk
def test_a_healthy_call(llmfault, sdk):
    assert isinstance(llmfault.run(wrapped(sdk).create, **asking("Hi")).result(), Refund)
    llmfault.check(strict=True)


@every_sdk
def test_the_sdks_retry(llmfault, sdk):
    llmfault.inject(faults.rate_limit(retry_after=20))
    assert llmfault.run(wrapped(sdk).create, **asking("Hi")).result()
    assert llmfault.history.waits == [20]
    llmfault.check(specs.Retry(3), strict=True)


@every_sdk
def test_output_that_fails_validation_is_asked_for_again(llmfault, sdk):
    llmfault.inject(faults.schema_violation(times=2))
    assert llmfault.run(wrapped(sdk).create, max_retries=3, **asking("Hi")).result()
    assert statuses(llmfault) == [200] * 3
    llmfault.check(strict=True)


def test_an_exhausted_quota_is_not_resent(llmfault):
    llmfault.outage("quota_exhausted")
    client = wrapped(openai.OpenAI, max_retries=0)
    assert llmfault.run(client.create, max_retries=3, **asking("Hi")).error
    assert statuses(llmfault) == [429]
    llmfault.check(strict=True)


def test_its_max_retries_does_not_cover_the_providers_errors(llmfault):
    llmfault.inject("unavailable")
    llmfault.run(wrapped(openai.OpenAI, max_retries=0).create, max_retries=3, **asking("Hi"))
    assert statuses(llmfault) == [503]
    assert broken_rules(llmfault, specs.Retry(3)) == {"retry-missing"}


@every_sdk
def test_a_whole_stream_and_a_broken_one(llmfault, sdk):
    llmfault.inject("ok", faults.stream_cut(after=1))
    assert llmfault.run(wrapped(sdk).create_partial, **asking("Hi")).result()[-1].reason
    assert llmfault.run(wrapped(sdk).create_partial, **asking("Hello")).error
    llmfault.check(strict=True)
