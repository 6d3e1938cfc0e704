import aiohttp
import pytest
from google import genai

from pytest_llmfault import ToolCall, faults, specs
from tests.frameworks.judging import broken_rules, statuses

MODEL = "gemini-2.5-flash"


def client(**options):
    return genai.Client(http_options={"timeout": 30_000, **options})


def ask(client, prompt, **config):
    return client.models.generate_content(model=MODEL, contents=prompt, config=config).text


async def aask(client, prompt, **config):
    async with client.aio as aio:
        return (await aio.models.generate_content(model=MODEL, contents=prompt, config=config)).text


def stream(client, prompt):
    for chunk in client.models.generate_content_stream(model=MODEL, contents=prompt):
        yield chunk.text or ""


async def astream(client, prompt):
    async with client.aio as aio:
        async for chunk in await aio.models.generate_content_stream(model=MODEL, contents=prompt):
            yield chunk.text or ""


every_entry = pytest.mark.parametrize("entry", [ask, aask, stream, astream])
streams = pytest.mark.parametrize("entry", [stream, astream])


@every_entry
def test_a_healthy_call(llmfault, entry):
    llmfault.reply("Your refund is on its way.")
    call = llmfault.run(entry, client(), "Hi")
    assert "".join(call.result()) == "Your refund is on its way."
    assert [(attempt.provider, attempt.model) for attempt in call.attempts] == [("gemini", MODEL)]
    llmfault.check(strict=True)


@pytest.mark.parametrize("entry", [ask, aask])
def test_automatic_function_calling(llmfault, entry):
    def find_order(number: int) -> str:
        return f"Order {number} has shipped."

    llmfault.reply(ToolCall("find_order", {"number": 7}), lambda asked: asked.messages[-1].content)
    assert "Order 7 has" in llmfault.run(entry, client(), "Hi", tools=[find_order]).result()
    llmfault.check(strict=True)


@every_entry
def test_its_retry_options(llmfault, entry):
    llmfault.inject("overloaded", "connect_error", "hang")
    assert llmfault.run(entry, client(retry_options={"attempts": 4}), "Hi").result()
    assert statuses(llmfault) == [503, None, None, 200]
    retry = specs.Retry(4, backoff=specs.Backoff(1, max=60, jitter=1))
    llmfault.check(retry, specs.Timeouts(read=31), strict=True)


def test_the_async_client_retries_a_lost_connection_once_unasked(llmfault):
    llmfault.outage("connection_reset")
    assert isinstance(llmfault.run(aask, client(), "Hi").error, aiohttp.ClientOSError)
    llmfault.check(specs.Retry(2), strict=True)


@streams
@pytest.mark.parametrize("fault", [faults.stream_cut, faults.stream_error, faults.stream_stall])
def test_a_broken_stream_raises(llmfault, entry, fault):
    llmfault.inject(fault(after=2))
    call = llmfault.run(entry, client(), "Hi")
    assert call.error
    assert len(call.value) == 2
    llmfault.check(strict=True)


@streams
def test_a_stream_that_ends_early_is_passed_off_as_whole(llmfault, entry):
    llmfault.inject(faults.stream_truncated(after=2))
    assert llmfault.run(entry, client(), "Hi").result()
    assert broken_rules(llmfault) == {"bad-reply-accepted"}


@pytest.mark.parametrize("entry", [ask, aask])
def test_there_is_no_timeout_by_default(llmfault, entry):
    llmfault.inject("hang")
    llmfault.run(entry, genai.Client(), "Hi")
    assert broken_rules(llmfault) == {"no-timeout"}
