"""Small services on each framework. Those with no `bug` are correct."""

import asyncio
import json
from contextlib import asynccontextmanager

import flask
import openai
import quart
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse, StreamingHttpResponse
from django.urls import path
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Route

OPTIONS = {"timeout": 20, "max_retries": 0}
BODY = {"message": "{prompt}"}


class NoAnswer(Exception):
    pass


def request_for(message):
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": message}]}


def whole_text(reply, bug=None):
    if bug == "crash":
        return reply.choices[0].message.content.strip()
    choices = getattr(reply, "choices", None)
    if not choices or not choices[0].message.content:
        raise NoAnswer
    if choices[0].finish_reason != "stop" and bug != "half":
        raise NoAnswer
    return choices[0].message.content


FAILURES = (NoAnswer, openai.OpenAIError, ValueError)


def answer(message, bug=None):
    """The body and the status."""
    try:
        with openai.OpenAI(**OPTIONS) as client:
            reply = client.chat.completions.create(**request_for(message))
        return {"answer": whole_text(reply, bug)}, 200
    except FAILURES:
        return {"detail": "Try again later."}, 502


def sse(**fields):
    return f"data: {json.dumps(fields)}\n\n"


def last_event(text, finish, bug):
    if text and (finish == "stop" or bug == "half"):
        return sse(type="message", content=text)
    return sse(type="error", content="Try again later.")


def events(message, bug=None):
    text, finish = "", None
    try:
        client = openai.OpenAI(**OPTIONS)
        with client.chat.completions.create(**request_for(message), stream=True) as stream:
            for choice in (choice for chunk in stream for choice in chunk.choices or ()):
                text, finish = text + (choice.delta.content or ""), choice.finish_reason
                yield sse(type="token", content=choice.delta.content or "")
    except Exception:
        text = ""
    yield last_event(text, finish, bug)


async def aevents(message, bug=None):
    text, finish = "", None
    try:
        create = openai.AsyncOpenAI(**OPTIONS).chat.completions.create
        async with await create(**request_for(message), stream=True) as stream:
            async for chunk in stream:
                for choice in chunk.choices or ():
                    text, finish = text + (choice.delta.content or ""), choice.finish_reason
                    yield sse(type="token", content=choice.delta.content or "")
    except Exception:
        text = ""
    yield last_event(text, finish, bug)


async def relayed(message):
    """The bug: the task that reads the model's stream is never cancelled."""
    queue = asyncio.Queue()

    async def produce():
        async for event in aevents(message):
            queue.put_nowait(event)
        queue.put_nowait(None)

    task = asyncio.ensure_future(produce())
    while event := await queue.get():
        yield event
    await task


class Question(BaseModel):
    message: str
    user: str
    temperature: float = 0.5


def fastapi_app(bug=None):
    @asynccontextmanager
    async def lifespan(app):
        yield {"bug": bug}

    app = FastAPI(lifespan=lifespan)

    @app.post("/v1/chat")
    @app.post("/chat")
    def chat(question: Question, request: Request):
        body, status = answer(question.message, request.state.bug)
        if status != 200:
            raise HTTPException(status, body["detail"])
        return body

    @app.post("/stream")
    async def stream(question: Question):
        body = relayed(question.message) if bug == "goes on" else aevents(question.message, bug)
        return StreamingResponse(body, media_type="text/event-stream")

    @app.get("/health")
    def health():
        return "ok"

    return app


def starlette_app(bug=None):
    async def stream(request):
        body = aevents((await request.json())["message"], bug)
        return StreamingResponse(body, media_type="text/event-stream")

    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["localhost"])
    return Starlette(routes=[Route("/stream", stream, methods=["POST"])], middleware=[hosts])


def quart_app(bug=None):
    app = quart.Quart(__name__)

    @app.post("/chat")
    async def chat():
        return await asyncio.to_thread(answer, (await quart.request.json)["message"], bug)

    @app.post("/stream")
    async def stream():
        body = aevents((await quart.request.json)["message"], bug)
        return body, {"Content-Type": "text/event-stream"}

    return app


def flask_app(bug=None):
    app = flask.Flask(__name__)

    @app.post("/chat")
    def chat():
        return answer(flask.request.json["message"], bug)

    @app.post("/stream")
    def stream():
        return events(flask.request.json["message"], bug), {"Content-Type": "text/event-stream"}

    return app


def django_chat(request):
    body, status = answer(json.loads(request.body)["message"], request.headers.get("X-Bug"))
    return JsonResponse(body, status=status)


def django_stream(request):
    produce = aevents if hasattr(request, "scope") else events
    body = produce(json.loads(request.body)["message"], request.headers.get("X-Bug"))
    return StreamingHttpResponse(body, content_type="text/event-stream")


urlpatterns = [path("chat", django_chat), path("stream", django_stream)]


def _configure_django():
    if not settings.configured:
        settings.configure(
            ROOT_URLCONF=__name__,
            ALLOWED_HOSTS=["localhost"],
            MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
            LOGGING_CONFIG=None,
        )


def django_wsgi_app(bug=None):
    _configure_django()
    return get_wsgi_application()


def django_asgi_app(bug=None):
    _configure_django()
    return get_asgi_application()
