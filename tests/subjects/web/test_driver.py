"""What an application gets from our server and client, and how its response is read."""

import asyncio
from contextlib import asynccontextmanager
from typing import Annotated

import flask
import pytest
import quart
from fastapi import BackgroundTasks, FastAPI, Form, UploadFile
from fastapi.responses import StreamingResponse

from pytest_llmfault import HarnessError, apps, faults
from tests.subjects.web import services

AWKWARD = 'a "b" & c=d + 100% \\ é\n#?'
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
MULTIPART = {"Content-Type": "multipart/form-data"}


def ask_once(llmfault, application, prompt="Hello?"):
    async def scenario():
        async with application as ask:
            return await llmfault.arun(ask, prompt)

    return asyncio.run(scenario())


def echo():
    app = flask.Flask(__name__)
    request = flask.request
    app.post("/json", endpoint="json")(lambda: request.json["a"][0])
    app.post("/form", endpoint="form")(lambda: request.form["a"])
    app.post("/file", endpoint="file")(lambda: request.files["a"].read())
    app.post("/text", endpoint="text")(lambda: request.get_data())
    app.get("/query", endpoint="query")(lambda: request.args["a"])
    app.get("/path/<a>", endpoint="path")(lambda a: a)
    app.post("/slash/", endpoint="slash")(lambda: request.get_data())
    return app


@pytest.mark.parametrize(
    ("route", "body", "headers"),
    [
        ("POST /json", {"a": ["{prompt}"]}, None),
        ("/json", '{"a": ["{prompt}"]}', None),
        ("POST /form", "a={prompt}&b=1", None),
        ("POST /form", {"a": "{prompt}"}, FORM),
        ("POST /form", {"a": "{prompt}"}, MULTIPART),
        ("POST /file", {"a": {"filename": "{prompt}.txt", "content": "{prompt}"}}, MULTIPART),
        ("POST /text", "{prompt}", None),
        ("GET /query?a={prompt}", None, None),
        ("/path/{prompt}", None, None),
        ("POST /slash", "{prompt}", None),
    ],
)
def test_the_prompt_arrives_as_it_was(route, body, headers):
    with apps.http(echo, route, body=body, headers=headers) as ask:
        assert ask(AWKWARD).text == AWKWARD


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((echo, "chat"), {}, "a method and a path"),
        ((echo,), {"body": {}}, "needs a route"),
        ((echo, "/json"), {"body": "{'a': 1}"}, "not valid JSON"),
        ((echo, "/json"), {"body": {"a": {1}}}, "not JSON serializable"),
        ((echo, "/json"), {"headers": {"A": "b\r\nC: d"}}, "one line of text"),
        ((lambda prompt: prompt,), {}, "not an ASGI or a WSGI application"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        apps.http(*arguments, **keywords)


def test_verify_names_apps_http_for_a_bare_application_or_its_factory(llmfault):
    with pytest.raises(TypeError, match=r"apps.http\(app\)"):
        llmfault.verify(echo())
    with pytest.raises(HarnessError, match=r"apps.http\(make_app\)"):
        llmfault.verify(echo)


@pytest.mark.parametrize(
    ("chunks", "text", "has_error"),
    [
        (["data: Hi\n\n", ": ping\n\n", "data:  42\n\n", "data: [DONE]\n\n"], "Hi 42", False),
        (['{"id": "a", "t": "ha"}\n', '{"id": "a", "t": " ho"}\n'], "ha ho", False),
        (
            ["event: t\ndata: a\n\n", "event: t\ndata:  b\n\n", "event: t\ndata: a b\n\n"],
            "a b",
            False,
        ),
        (["data: Hi\n\n", "event: error\ndata: No.\n\n"], "Hi", True),
        (['{"t": "Hi", "error": null}\n'], "Hi", False),
        (['{"t": "Hi"}\n', '{"error": "No."}\n'], "Hi", True),
    ],
)
def test_events_are_joined(llmfault, chunks, text, has_error):
    app = FastAPI()
    app.post("/")(lambda: StreamingResponse(iter(chunks)))
    response = ask_once(llmfault, apps.http(app, "POST /")).result()
    assert (response.text, response.has_error_event) == (text, has_error)


def test_the_lifespan_surrounds_the_calls(llmfault):
    steps = []

    @asynccontextmanager
    async def lifespan(app):
        steps.append("start")
        yield
        steps.append("stop")

    app = FastAPI(lifespan=lifespan)
    app.post("/")(lambda: steps.append("call"))
    ask_once(llmfault, apps.http(app, "POST /"))
    assert steps == ["start", "call", "stop"]


def fail():
    raise ConnectionError("no database")


def failing_quart():
    app = quart.Quart(__name__)
    app.before_serving(fail)
    return app


@pytest.mark.parametrize("factory", [lambda: FastAPI(lifespan=lambda app: fail()), failing_quart])
def test_a_failure_to_start_is_raised_with_its_cause(llmfault, factory):
    with pytest.raises(ConnectionError, match="no database"):
        ask_once(llmfault, apps.http(factory, "POST /"))


@pytest.mark.parametrize("route", ["POST /starlette", "POST /asyncio"])
def test_work_after_the_response_belongs_to_the_call(llmfault, route):
    app, tasks = FastAPI(), []

    async def work():
        return [event async for event in services.aevents("Sum it up.")]

    @app.post("/starlette")
    async def by_starlette(background: BackgroundTasks):
        background.add_task(work)

    @app.post("/asyncio")
    async def by_asyncio():
        tasks.append(asyncio.ensure_future(work()))

    llmfault.inject(faults.latency(5))
    call = ask_once(llmfault, apps.http(app, route))
    assert [attempt.outcome for attempt in call.attempts] == ["ok"]
    assert call.duration >= 5


def test_earlier_requests_give_ids_cookies_and_documents(llmfault):
    app, stored = FastAPI(), {}

    @app.post("/chats")
    async def create(file: UploadFile, name: Annotated[str, Form()]):
        stored["c7"] = name, await file.read()
        return {"id": "c7"}

    app.post("/chats/{chat_id}")(lambda chat_id: stored[chat_id])
    body = {"name": "Ann", "file": {"filename": "a.txt", "content": "Oslo"}}
    application = apps.http(app, "POST /chats/{chat_id}").after(
        "POST /chats", body=body, headers=MULTIPART
    )
    assert ask_once(llmfault, application).result().json() == ["Ann", "Oslo"]


def test_a_session_keeps_its_cookie():
    app = flask.Flask(__name__)
    app.secret_key = "only for this test"

    @app.post("/")
    def count():
        flask.session["calls"] = flask.session.get("calls", 0) + 1
        return str(flask.session["calls"])

    with apps.http(app, "POST /") as ask:
        assert [ask("a").text, ask("b").text] == ["1", "2"]
