import litellm
import pytest

from pytest_llmfault import LLMFault, faults, specs
from tests.frameworks.judging import broken_rules, providers, statuses
from tests.sdks import user

GPT, CLAUDE, GEMINI = "openai/gpt-4o", "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-flash"


def ask(prompt, model=GPT, via=litellm, **options):
    return via.completion(model, user(prompt), **options).choices[0].message.content


async def aask(prompt, model=GPT, via=litellm, **options):
    return (await via.acompletion(model, user(prompt), **options)).choices[0].message.content


def stream(prompt, model=GPT, via=litellm, **options):
    for chunk in via.completion(model, user(prompt), stream=True, **options):
        yield chunk.choices[0].delta.content or ""


async def astream(prompt, model=GPT, via=litellm, **options):
    async for chunk in await via.acompletion(model, user(prompt), stream=True, **options):
        yield chunk.choices[0].delta.content or ""


def router(**options):
    deployments = [
        {"model_name": name, "litellm_params": {"model": model}}
        for name, model in (("main", GPT), ("spare", CLAUDE))
    ]
    return {"model": "main", "via": litellm.Router(deployments, **options)}


every_model = pytest.mark.parametrize("model", [GPT, CLAUDE, GEMINI])
every_entry = pytest.mark.parametrize("entry", [ask, aask, stream, astream])
streams = pytest.mark.parametrize("entry", [stream, astream])


@every_entry
@every_model
def test_a_healthy_call(llmfault, model, entry):
    llmfault.reply("Your refund is on its way.")
    assert "".join(llmfault.run(entry, "Hi", model).result()) == "Your refund is on its way."
    assert providers(llmfault) == [model.partition("/")[0]]
    llmfault.check(strict=True)


@every_entry
def test_its_own_retry(llmfault, entry):
    llmfault.inject(faults.rate_limit(retry_after=20), "hang")
    assert llmfault.run(entry, "Hi", timeout=30).result()
    assert statuses(llmfault) == [429, None, 200]
    llmfault.check(specs.Retry(3), specs.Timeouts(read=30), strict=True)


@every_entry
def test_the_routers_retry(llmfault, entry):
    llmfault.inject(faults.rate_limit(retry_after=20), "unavailable")
    assert llmfault.run(entry, "Hi", **router(num_retries=2)).result()
    assert statuses(llmfault) == [429, 503, 200]
    llmfault.check(specs.Retry(3), strict=True)


@every_entry
def test_the_routers_fallback(llmfault, entry):
    llmfault.outage(target="openai")
    routed = router(num_retries=1, fallbacks=[{"main": ["spare"]}])
    assert llmfault.run(entry, "Hi", **routed).result()
    assert providers(llmfault) == ["openai", "openai", "anthropic"]
    llmfault.check(specs.Retry(2), specs.Fallback("openai", "anthropic"), strict=True)


def test_the_routers_fallback_on_a_context_overflow(llmfault):
    llmfault.inject("context_overflow")
    routed = router(context_window_fallbacks=[{"main": ["spare"]}])
    assert llmfault.run(aask, "Hi", **routed).result()
    llmfault.check(specs.Fallback("openai", "anthropic"), strict=True)


@pytest.mark.parametrize("entry", [ask, aask])
def test_a_fallback_without_a_router(llmfault, entry):
    llmfault.outage(target="openai")
    assert llmfault.run(entry, "Hi", fallbacks=[CLAUDE]).result()
    llmfault.check(specs.Fallback("openai", "anthropic"), strict=True)


@streams
@every_model
def test_a_broken_stream_raises(llmfault, model, entry):
    llmfault.inject(faults.stream_cut(after=2))
    assert llmfault.run(entry, "Hi", model).error
    llmfault.check(strict=True)


@streams
def test_a_chat_stream_that_ends_early_raises(llmfault, entry):
    llmfault.inject(faults.stream_truncated(after=2))
    assert isinstance(llmfault.run(entry, "Hi").error, litellm.exceptions.MidStreamFallbackError)
    llmfault.check(strict=True)


@pytest.mark.parametrize("entry", [ask, aask])
def test_an_exhausted_quota_is_resent(llmfault, entry):
    llmfault.outage("quota_exhausted")
    llmfault.run(entry, "Hi")
    assert statuses(llmfault) == [429] * 3
    assert broken_rules(llmfault) == {"sdk-retried-permanent"}


def test_responses_and_embeddings(llmfault):
    assert llmfault.run(litellm.responses, "Hi", GPT).result().output_text
    assert llmfault.run(litellm.embedding, "text-embedding-3-small", ["Hi"]).result().data
    assert [attempt.api for attempt in llmfault.history.attempts] == ["responses", "embeddings"]
    llmfault.check(strict=True)


@pytest.mark.parametrize("entry", ["create", "acreate"])
def test_the_route_that_is_written_in_rust_is_refused(entry, gateway):
    create = getattr(litellm.anthropic.messages, entry)
    with pytest.raises(AssertionError, match=r"litellm.* Rust"), LLMFault() as harness:
        harness.run(create, model=CLAUDE, max_tokens=9, messages=user("Hi"), api_base=gateway.url)
    assert gateway.seen == []
