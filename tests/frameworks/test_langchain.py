import openai
import pydantic
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.output_parsers import StrOutputParser
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from pytest_llmfault import faults, specs
from tests.frameworks.judging import broken_rules, providers, statuses

TRANSIENT = (openai.APIConnectionError, openai.InternalServerError)
every_entry = pytest.mark.parametrize("entry", ["invoke", "ainvoke", "stream", "astream"])
whole_replies = pytest.mark.parametrize("entry", ["invoke", "ainvoke"])
streams = pytest.mark.parametrize("entry", ["stream", "astream"])


def gpt(**options):
    return ChatOpenAI(model="gpt-4o", **{"timeout": 30, "max_retries": 0, **options})


def claude(**options):
    return ChatAnthropic(model="claude-sonnet-4-5", **{"timeout": 30, "max_retries": 0, **options})


def gpt_on_responses(**options):
    return gpt(use_responses_api=True, **options)


every_model = pytest.mark.parametrize("model", [gpt, gpt_on_responses, claude])


def text_of(runnable, entry="invoke"):
    return getattr(runnable | StrOutputParser(), entry)


@every_entry
@every_model
def test_a_healthy_call(llmfault, model, entry):
    llmfault.reply("Your refund is on its way.")
    call = llmfault.run(text_of(model(), entry), "Hi")
    assert "".join(call.result()) == "Your refund is on its way."
    assert [attempt.stream for attempt in call.attempts] == ["stream" in entry]
    llmfault.check(strict=True)


@every_entry
@every_model
def test_the_sdks_retry(llmfault, model, entry):
    llmfault.inject(faults.rate_limit(retry_after=20))
    assert llmfault.run(text_of(model(max_retries=2), entry), "Hi").result()
    assert llmfault.history.waits == [20]
    llmfault.check(specs.Retry(3), strict=True)


@whole_replies
def test_with_retry(llmfault, entry):
    ask = text_of(gpt().with_retry(retry_if_exception_type=TRANSIENT), entry)
    llmfault.inject("unavailable", "hang", "ok", "auth_error")
    assert llmfault.run(ask, "Hi").result()
    assert llmfault.run(ask, "Hello").error
    assert statuses(llmfault) == [503, None, 200, 401]
    llmfault.check(specs.Retry(3, backoff=specs.Backoff(1, jitter=1)), strict=True)


def test_with_retry_resends_an_exhausted_quota_by_default(llmfault):
    llmfault.outage("quota_exhausted")
    llmfault.run(gpt().with_retry().invoke, "Hi")
    assert statuses(llmfault) == [429] * 3
    assert broken_rules(llmfault) == {"permanent-retried"}


def test_with_retry_ignores_retry_after(llmfault):
    llmfault.inject(faults.rate_limit(retry_after=20))
    llmfault.run(gpt().with_retry().invoke, "Hi")
    assert broken_rules(llmfault) == {"retry-after-ignored"}


@every_entry
def test_with_fallbacks(llmfault, entry):
    llmfault.outage(target="openai")
    assert llmfault.run(text_of(gpt().with_fallbacks([claude()]), entry), "Hi").result()
    assert providers(llmfault) == ["openai", "anthropic"]
    llmfault.check(specs.Fallback("openai", "anthropic"), strict=True)


@streams
@every_model
@pytest.mark.parametrize("fault", [faults.stream_cut(after=2), faults.stream_error(after=2)])
def test_a_broken_stream_raises_and_does_not_fall_back(llmfault, model, entry, fault):
    llmfault.inject(fault)
    call = llmfault.run(text_of(model().with_fallbacks([gpt()]), entry), "Hi")
    assert call.error
    assert (len(list(filter(None, call.value))), len(call.attempts)) == (2, 1)
    llmfault.check()


@streams
@pytest.mark.parametrize("shape", ["flat", "failed"])
def test_a_failed_response_raises_although_the_sdk_does_not(llmfault, entry, shape):
    llmfault.inject(faults.stream_error(shape=shape))
    assert llmfault.run(text_of(gpt_on_responses(), entry), "Hi").error
    llmfault.check(strict=True)


@streams
def test_a_stream_that_ends_early_is_noticed_only_on_openais_own_host(llmfault, entry, gateway):
    llmfault.inject(faults.stream_truncated(after=2, times=2))
    assert llmfault.run(text_of(gpt(), entry), "Hi").error
    llmfault.check(strict=True)
    assert llmfault.run(text_of(gpt(base_url=gateway.url), entry), "Hi").result()
    assert broken_rules(llmfault) == {"bad-reply-accepted"}


@pytest.mark.parametrize("model", [ChatOpenAI, ChatAnthropic])
def test_the_models_have_no_timeout_by_default(llmfault, model):
    llmfault.inject("hang")
    llmfault.run(model(model="any").invoke, "Hi")
    assert broken_rules(llmfault) == {"no-timeout"}


@whole_replies
def test_a_batch_of_prompts_is_no_retry(llmfault, entry):
    llmfault.inject("unavailable")
    batch = text_of(gpt(max_retries=2), entry.replace("invoke", "batch"))
    call = llmfault.run(batch, ["One", "Two", "Three"])
    assert (len(call.result()), len(call.attempts), len(llmfault.history.waits)) == (3, 4, 1)
    llmfault.check(specs.Retry(3), strict=True)


@every_model
def test_structured_output(llmfault, model):
    class Refund(pydantic.BaseModel):
        cents: int
        reason: str

    assert isinstance(model().with_structured_output(Refund).invoke("Hi"), Refund)
    llmfault.check(strict=True)


def test_embeddings(llmfault):
    llmfault.inject("unavailable")
    embeddings = OpenAIEmbeddings(check_embedding_ctx_length=False, timeout=30)
    assert len(llmfault.run(embeddings.embed_documents, ["One", "Two"]).result()) == 2
    llmfault.check(specs.Retry(3), strict=True)


@whole_replies
def test_what_langchain_makes_of_a_crash_is_not_held_against_the_application(llmfault, entry):
    llmfault.inject("crash")
    assert llmfault.run(text_of(gpt(), entry), "Hi").error
    llmfault.check(strict=True)
