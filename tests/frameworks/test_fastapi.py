"""A streaming endpoint behind TestClient, which runs the application on other threads."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import fastapi
import openai
import pytest
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from pytest_llmfault import faults, specs
from tests.frameworks.judging import broken_rules, providers
from tests.sdks import achat_stream, chat_stream, claude, httpx

FAILURES = (openai.APIError, anthropic.APIError, httpx.TransportError)
app = fastapi.FastAPI()


def events(prompt):
    has_spoken = False
    try:
        for text in chat_stream(prompt):
            has_spoken = True
            yield f"data: {text}\n\n"
    except FAILURES:
        yield "event: error\n\n" if has_spoken else f"data: {claude(prompt)}\n\n"


async def aevents(prompt):
    has_spoken = False
    try:
        async for text in achat_stream(prompt):
            has_spoken = True
            yield f"data: {text}\n\n"
    except FAILURES:
        if has_spoken:
            yield "event: error\n\n"
        else:
            yield f"data: {await fastapi.concurrency.run_in_threadpool(claude, prompt)}\n\n"


def restarting(prompt):
    try:
        yield from chat_stream(prompt)
    except FAILURES:
        yield from chat_stream(prompt)


@app.get("/{style}")
def answer(style: str, prompt: str):
    generate = {"sync": events, "async": aevents, "restarting": restarting}[style]
    return StreamingResponse(generate(prompt), media_type="text/event-stream")


@pytest.fixture(scope="module")
def long_lived():
    """Its event loop's thread is older than any harness."""
    with TestClient(app) as client:
        yield client


@pytest.fixture(params=["per request", "per test", "per module"])
def client(request, long_lived):
    if request.param == "per test":
        with TestClient(app) as client:
            yield client
    else:
        yield long_lived if request.param == "per module" else TestClient(app)


@pytest.fixture(params=["sync", "async"])
def ask(request, client):
    return lambda prompt: client.get(f"/{request.param}", params={"prompt": prompt})


def test_each_call_owns_its_requests_and_retries(llmfault, ask):
    llmfault.inject("ok", faults.rate_limit(retry_after=20))
    calls = [llmfault.run(ask, "Hi") for _ in range(2)]
    assert all(call.result().text.count("data:") > 2 for call in calls)
    assert [[attempt.status for attempt in call.attempts] for call in calls] == [[200], [429, 200]]
    assert [call.duration for call in calls] == [0, 20]
    llmfault.check(specs.Retry(3), strict=True)


def test_concurrent_calls_with_one_prompt_are_kept_apart(llmfault, ask):
    llmfault.inject(faults.rate_limit(retry_after=20, times=4))
    with ThreadPoolExecutor(4) as pool:
        calls = list(pool.map(lambda _: llmfault.run(ask, "Hi"), range(4)))
    assert [[attempt.status for attempt in call.attempts] for call in calls] == [[429, 200]] * 4
    assert llmfault.clock.now == 20
    llmfault.check(specs.Retry(3), strict=True)


def test_a_fallback(llmfault, ask):
    llmfault.outage(target="openai")
    assert len(llmfault.run(ask, "Hi").attempts) == 4
    assert providers(llmfault)[-1] == "anthropic"
    llmfault.check(specs.Fallback("openai", "anthropic"), strict=True)


def test_a_broken_stream_that_is_reported(llmfault, ask):
    llmfault.inject("ok", faults.stream_cut(after=2))
    llmfault.run(ask, "Hi")
    assert llmfault.run(ask, "Hello").result().text.endswith("event: error\n\n")
    llmfault.check(strict=True)


def test_a_stream_that_ends_early_is_passed_off_as_whole(llmfault, ask):
    llmfault.inject("ok", faults.stream_truncated(after=2))
    llmfault.run(ask, "Hi")
    llmfault.run(ask, "Hello")
    assert broken_rules(llmfault) == {"bad-reply-accepted"}


def test_a_stream_that_starts_again_unannounced(llmfault, client):
    llmfault.inject(faults.stream_cut(after=2))
    llmfault.run(client.get, "/restarting", params={"prompt": "Hi"})
    assert broken_rules(llmfault) == {"duplicated-output"}
