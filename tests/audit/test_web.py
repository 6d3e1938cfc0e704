"""`llmfault audit` on a web application, and the routes that it finds."""

import json

import pytest

FEW = "--only", "max_tokens,bad_request", "--workers", "1"

SERVICE = """
import openai
from fastapi import FastAPI, Header, HTTPException, UploadFile
from pydantic import BaseModel

def complete(text):
    messages = [{"role": "user", "content": text}]
    client = openai.OpenAI(timeout=20, max_retries=0)
    try:
        reply = client.chat.completions.create(model="gpt-4o", messages=messages)
        return reply.choices[0].message.content
    except openai.OpenAIError:
        raise HTTPException(502)

class Message(BaseModel):
    role: str
    content: str

class Chat(BaseModel):
    session: str
    messages: list[Message]
    style: str = "brief"

def make_app():
    app, documents, chats = FastAPI(), [], set()

    @app.post("/v1/chat")
    @app.post("/chat")
    def chat(chat: Chat):
        assert chat.messages[-1].role == "user" and chat.style == "brief"
        return {"answer": complete(chat.messages[-1].content)}

    @app.post("/documents")
    async def upload(file: UploadFile):
        documents.append((await file.read()).decode())

    @app.get("/search")
    def search(q: str):
        return {"answer": complete(f"{documents[0]} {q}") if documents else "Nothing found."}

    @app.post("/threads")
    def create():
        chats.add("t1")
        return {"id": "t1"}

    @app.post("/threads/{thread_id}/messages")
    def reply(thread_id: str, message: Message):
        if thread_id not in chats:
            raise HTTPException(404)
        return {"answer": complete(message.content)}

    @app.delete("/everything")
    def delete():
        raise SystemExit("It must not be tried.")

    return app

app = FastAPI()

@app.post("/private")
def private(chat: Chat, authorization: str = Header("")):
    if authorization != "Bearer opensesame123":
        raise HTTPException(401, "Who are you?")
    return complete(chat.messages[-1].content)

def broken():
    return FastAPI(lifespan=lambda app: {}["DATABASE_URL"])

def never_content():
    app = FastAPI()

    @app.post("/")
    def chat(message: Message):
        raise HTTPException(502, complete(message.content) and "Not the right answer.")

    return app

def two_arguments(prompt, user):
    return prompt.strip()
"""


def in_one_line(text):
    return " ".join(text.split())


@pytest.mark.slow
def test_routes_are_found_and_each_bug_is_reported_once(audit, project):
    status, out, _ = audit(SERVICE, *FEW, "--json", "report.json")
    text = in_one_line(out)
    assert status == 1
    assert out.count("ERROR bad-reply-accepted") == 1
    assert "POST /v1/chat runs the same code as POST /chat" in text
    body = '{"session": "simulated", "messages": [{"role": "user", "content": "{prompt}"}]}'
    assert f"Audited POST /chat with --body '{body}'." in text
    assert "Audited GET /search?q={prompt} after POST /documents." in text
    assert "after POST /threads." in text
    assert "POST /chat, when openai/gpt-4o fails" in text
    assert "status 502" in text
    assert len(json.loads((project.path / "report.json").read_text())["reach"]["stages"]) == 3


def test_a_refusal_is_shown_with_the_option_that_gets_further(audit):
    status, _, errors = audit(SERVICE, factory="app:app")
    assert status == 2
    assert 'POST /private was answered with status 401: {"detail":"Who are you?"}' in errors
    assert "--header 'Authorization: Bearer ...'" in errors


@pytest.mark.slow
def test_a_route_takes_its_body_from_the_schema_and_its_secret_stays_hidden(audit):
    header = "--header", "Authorization: Bearer opensesame123"
    status, out, errors = audit(SERVICE, *FEW, "--route", "/private", *header, factory="app:app")
    assert status == 1
    assert "os.environ['HTTP_AUTHORIZATION']" in out
    assert "opensesame" not in out + errors


@pytest.mark.parametrize(
    ("factory", "arguments", "message"),
    [
        ("app:broken", (), "As it started, the application raised KeyError"),
        ("app:never_content", (), "With no fault, the request was answered with status 502."),
        ("app:two_arguments", (), "--args"),
        ("app:complete", ("--route", "POST /chat"), "not an ASGI or a WSGI application"),
        ("app:app", ("--body", "{prompt}"), "A body needs a route"),
        ("app:app", ("--route", "POST /chat"), "Its routes include POST /private."),
    ],
)
def test_what_cannot_be_audited_is_explained(audit, factory, arguments, message):
    status, _, errors = audit(SERVICE, *arguments, factory=factory)
    assert status == 2
    assert message in in_one_line(errors)


@pytest.mark.parametrize(
    ("field", "status", "message"),
    [
        ("question", 1, """Audited POST /chat with --body '{"question": "{prompt}"}'."""),
        ("frage", 2, "POST /chat raised KeyError"),
        ("frage", 2, "llmfault audit app:site --route 'POST /chat' --body"),
    ],
)
def test_with_no_schema_the_usual_fields_are_tried(audit, field, status, message):
    site = f"""
import flask
site = flask.Flask(__name__)
site.post("/chat", endpoint="chat")(lambda: complete(flask.request.json[{field!r}]))
site.post("/users/<name>", endpoint="rename")(lambda name: complete(name))
"""
    found, out, errors = audit(SERVICE + site, *FEW, factory="app:site")
    assert (found, message in in_one_line(out + errors)) == (status, True), out + errors
    assert "Audited POST /users" not in out


@pytest.mark.parametrize("allowed", [(), ("--allow-host", "localhost:1")])
def test_nothing_is_guessed_where_a_real_server_can_be_reached(audit, allowed):
    site = """
import flask
site = flask.Flask(__name__)
site.post("/reset", endpoint="reset")(lambda: flask.abort(418))
"""
    status, _, errors = audit(SERVICE + site, *allowed, factory="app:site")
    assert (status, "status 418" in errors) == (2, not allowed)
