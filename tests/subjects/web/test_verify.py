"""`verify` on web applications: correct ones pass, bugs are found, and reproductions run."""

import asyncio
import textwrap
from functools import partial

import flask
import hypothesis
import openai
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from pytest_llmfault import LLMFault, NotExercised, SpecViolation, apps, faults
from tests.subjects.web import services

NO_DRAWING = hypothesis.settings(database=None, phases=[hypothesis.Phase.shrink])
BODY = {"message": "{prompt}", "user": "ann"}
PLAIN = ["fastapi", "quart", "flask", "django_wsgi", "django_asgi"]
STREAMING = [*PLAIN, "starlette"]


def subject(framework, route, bug=None):
    app = getattr(services, f"{framework}_app")(bug)
    return apps.http(app, route, body=BODY, headers={"X-Bug": bug or ""})


def play(llmfault, application, *planned, leaves_after=None):
    """A healthy call as the control, and then one that meets the faults."""

    async def scenario():
        async with application as ask:
            with llmfault.control():
                await llmfault.arun(ask, "Hello?")
            llmfault.inject(*planned)
            if leaves_after is not None:
                llmfault.cancel(leaves_after)
            call = await llmfault.arun(ask, "Hello?")
            await asyncio.sleep(30)
            return call

    return asyncio.run(scenario())


def broken_rules(llmfault):
    try:
        llmfault.check(strict=True)
    except SpecViolation as violation:
        return {finding.rule: finding for finding in violation.findings}
    return {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "route"),
    [
        ("starlette", "POST /stream"),
        ("quart", "POST /stream"),
        ("flask", "POST /stream"),
        ("django_wsgi", "POST /chat"),
    ],
)
def test_a_correct_service_passes(llmfault, framework, route):
    factory = getattr(services, f"{framework}_app")
    coverage = llmfault.verify(
        apps.http(factory, route, body=BODY), strict=True, settings=NO_DRAWING
    )
    assert coverage.complete
    assert not any("overlap" in each for each in coverage.unchecked)


@pytest.mark.slow
def test_with_no_route_each_that_asks_a_model_is_verified_once(llmfault):
    coverage = llmfault.verify(apps.http(services.fastapi_app), strict=True, settings=NO_DRAWING)
    assert len(coverage.reach.stages) == 2
    assert coverage.unchecked[0].startswith("POST /v1/chat runs the same code as POST /chat")


@pytest.mark.parametrize(
    ("framework", "route"),
    [*((each, "POST /chat") for each in PLAIN), *((each, "POST /stream") for each in STREAMING)],
)
@pytest.mark.parametrize("bug", [None, "half"])
def test_half_a_reply_must_come_with_an_error(llmfault, framework, route, bug):
    play(llmfault, subject(framework, route, bug), faults.max_tokens())
    assert list(broken_rules(llmfault)) == (["bad-reply-accepted"] if bug else [])


@pytest.mark.parametrize("framework", PLAIN)
def test_an_unhandled_exception_is_found_at_its_line(llmfault, framework):
    call = play(llmfault, subject(framework, "POST /chat", "crash"), faults.refusal())
    assert isinstance(call.error, AttributeError)
    assert broken_rules(llmfault)["unexpected-error"].site.function == "whole_text"


@pytest.mark.parametrize("framework", STREAMING)
def test_a_disconnect_closes_the_models_stream(llmfault, framework):
    slow = faults.latency(5)
    call = play(llmfault, subject(framework, "POST /stream"), slow, leaves_after=2)
    assert call.cancelled_at is not None
    assert call.attempts[0].outcome == "cancelled"
    assert not broken_rules(llmfault)


@pytest.mark.llm_faults(allow_unfired=True)
@pytest.mark.parametrize("framework", PLAIN)
def test_a_plain_handler_may_run_on_after_a_disconnect(llmfault, framework):
    call = play(llmfault, subject(framework, "POST /chat"), faults.latency(5), leaves_after=2)
    assert llmfault.history.attempts[-1].outcome == "ok"
    assert call.error is None or isinstance(call.error, asyncio.CancelledError)
    assert not broken_rules(llmfault)


def test_a_stream_that_goes_on_after_a_disconnect_is_found(llmfault):
    slow = faults.latency(5)
    play(llmfault, subject("fastapi", "POST /stream", "goes on"), slow, leaves_after=2)
    assert "cancel-ignored" in broken_rules(llmfault)


def test_quarts_own_client_disconnects_too(llmfault):
    async def ask(prompt):
        client = services.quart_app().test_client()
        return await (await client.post("/stream", json={"message": prompt})).get_data()

    llmfault.inject(faults.latency(5))
    llmfault.cancel(2)
    assert llmfault.run(ask, "Hello?").attempts[0].outcome == "cancelled"
    assert not broken_rules(llmfault)


BUG = "half"


async def switchable_asgi():
    return services.starlette_app(BUG)


def switchable_wsgi():
    return services.flask_app(BUG)


@pytest.mark.slow
@pytest.mark.parametrize("factory", [switchable_asgi, switchable_wsgi])
def test_a_reproduction_fails_until_the_bug_is_fixed(llmfault, monkeypatch, factory):
    route = "POST /stream?lang=en&token=s3cr3t&page=2"
    application = apps.http(factory, route, body=BODY, headers={"X-Api-Key": "s3cr3t"})
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(application, settings=NO_DRAWING)
    text = str(raised.value)
    assert "s3cr3t" not in text
    assert "call 1: POST /stream?lang=***&token=***&page=*** ('Where is my refund?')" in text
    assert "'en&token=' + os.environ['HTTP_TOKEN'] + '&page=2'" in text
    start = text.index("    import ")
    end = text.index("llmfault.check()", start) + len("llmfault.check()")
    names = {}
    exec(textwrap.dedent(text[start:end]), names)
    monkeypatch.setenv("HTTP_TOKEN", "s3cr3t")
    monkeypatch.setenv("HTTP_X_API_KEY", "s3cr3t")

    def run():
        with LLMFault() as harness:
            names["test_bad_reply_accepted"](harness)

    with pytest.raises(SpecViolation, match="bad-reply-accepted"):
        run()
    monkeypatch.setitem(globals(), "BUG", None)
    run()


@pytest.mark.parametrize(
    ("application", "message"),
    [
        (partial(apps.http, services.flask_app), "no OpenAPI schema.*\n.*POST /chat, POST /stream"),
        (partial(apps.http, services.django_wsgi_app), "POST /chat, POST /stream"),
        (partial(apps.http, services.starlette_app), r"apps.http\(app, 'POST /stream', body="),
        (partial(subject, "flask", "POST /chats"), "status 404.*\n.*include POST /chat,"),
        (
            partial(apps.http, services.fastapi_app, "POST /chat", body={"user": "ann"}),
            "status 422.*\n.*body={'message': '{prompt}'}",
        ),
        (
            partial(apps.http, services.starlette_app, "/stream", body=BODY, headers={"Host": "a"}),
            "Invalid host header\n.*'Host'",
        ),
    ],
)
def test_a_request_that_asks_no_model_gets_advice(llmfault, application, message):
    with pytest.raises(NotExercised, match=message):
        llmfault.verify(application())


def test_a_service_may_refuse_a_later_request_but_not_fail_it(llmfault):
    app, statuses = flask.Flask(__name__), iter([200, 409, 503])
    app.post("/")(lambda: (services.answer("Hello?")[0], next(statuses)))
    with apps.http(app, "POST /") as ask:
        llmfault.run(ask, "a")
        llmfault.run(ask, "a")
        assert not broken_rules(llmfault)
        llmfault.run(ask, "a")
    assert list(broken_rules(llmfault)) == ["unexpected-error"]


def test_a_middleware_is_not_blamed_for_the_wait_before_a_retry(llmfault):
    app = FastAPI()

    @app.middleware("http")
    async def passing(request, call_next):
        return await call_next(request)

    create = openai.AsyncOpenAI(**services.OPTIONS).chat.completions.create

    async def retrying():
        for _ in range(2):
            try:
                async with await create(**services.request_for("Hello?"), stream=True) as stream:
                    async for chunk in stream:
                        yield chunk.choices[0].delta.content or ""
                return
            except openai.OpenAIError:
                await asyncio.sleep(1)

    @app.post("/")
    async def chat(question: services.Question):
        return StreamingResponse(retrying())

    async def scenario():
        async with apps.http(app, "POST /", body=BODY) as ask:
            llmfault.inject(faults.rate_limit(retry_after=30))
            await llmfault.arun(ask, "Hello?")

    asyncio.run(scenario())
    assert broken_rules(llmfault)["retry-after-ignored"].site.function == "retrying"
