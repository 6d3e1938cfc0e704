"""`--cassette` and `--record`, against a provider of our own on this machine."""

import json
import multiprocessing
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from pytest_llmfault import LLMFault
from tests.audit.test_functions import assert_reproduced

KEY = "sk-4f9a1c77d02e5b384f9a1c77d02e5b38"
APP = """
import openai

def complete(text):
    client = openai.OpenAI(max_retries=0, timeout=None)
    messages = [{"role": "user", "content": text}]
    reply = client.chat.completions.create(model="gpt-4o", messages=messages)
    return reply.choices[0].message.content

def ask(prompt):
    open("notes.txt", "w").close()
    if sum(map(ord, complete(f"Name the topic of this: {prompt}"))) == sum(b"ZQ7"):
        return complete(f"Write to the customer, who asks: {prompt}")
"""
QUICK = "--only", "hang", "--workers", "1"
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}


def completion(content, **more):
    message = {"role": "assistant", "content": content, **more}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if more else "stop"}
    return json.dumps({"id": "a", "object": "chat.completion", "model": "m", "choices": [choice]})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        with self.server.log.open("a") as log:
            print(self.path, file=log)
        body = completion("ZQ7" if b"topic" in request else "Dear customer").encode()
        self.send_response(200 if KEY in self.headers["Authorization"] else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def provider_log(monkeypatch, tmp_path):
    """The server has its own process, or the audit would take it for the application's."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.log = tmp_path / "requests.log"
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    yield server.log
    process.kill()
    process.join()


def test_one_call_is_recorded_and_serves_every_prompt(audit, project, provider_log):
    options = "--cassette", "tapes/a.yaml", "--record", "once", *QUICK
    _, output, errors = audit(APP, *options, factory="app:ask")
    assert "Reached 2 stages" in output, errors
    assert "never used" not in output
    recorded = (project.path / "tapes/a.yaml").read_text()
    assert "Dear customer" in recorded
    assert KEY not in recorded
    assert not (project.path / "notes.txt").exists()
    assert "llmfault.reply_from('tapes/a.yaml')" in output
    assert_reproduced(project, output)
    _, output, _ = audit(APP, *options, "--prompt", "Something else", factory="app:ask")
    assert "Reached 2 stages" in output
    assert len(provider_log.read_text().splitlines()) == 2


def test_a_refused_call_writes_no_cassette(audit, project, provider_log):
    wrong_key = "--env", "OPENAI_API_KEY=wrong"
    status, _, errors = audit(
        APP, *wrong_key, "--cassette", "a.yaml", "--record", "all", factory="app:ask"
    )
    assert status == 2
    assert "Nothing was recorded, since the call raised AuthenticationError" in errors
    assert not (project.path / "a.yaml").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--record", "once"], "--record needs --cassette"),
        (["--cassette", "a.yaml"], "Add --record once"),
        (["--cassette", "tox.ini", "--json", "tox.ini"], "the same file"),
        (["--cassette", "tox.ini"], "The cassette"),
    ],
)
def test_a_cassette_that_will_not_do_is_refused(audit, options, message):
    status, _, errors = audit(APP, *options, factory="app:ask")
    assert status == 2
    assert message in errors


def user(text):
    return {"role": "user", "content": text}


def tool_turn():
    result = {"role": "tool", "tool_call_id": "c1", "content": "42"}
    return [{"role": "assistant", "content": None, "tool_calls": [CALL]}, result]


@pytest.fixture
def cassette(tmp_path):
    recordings = [
        ({"messages": [user("Classify the question below. Old prompt")]}, completion("billing")),
        ({"messages": [user("Say whether the work is done.")]}, completion("no")),
        ({"messages": [user("Say whether the work is done.")]}, completion("yes")),
        ({"messages": [user("Old prompt")], "tools": [TOOL]}, completion(None, tool_calls=[CALL])),
        ({"messages": [user("Old prompt"), *tool_turn()], "tools": [TOOL]}, completion("It is 42")),
    ]
    uri = "https://api.openai.com/v1/chat/completions"
    interactions = [
        {
            "request": {"method": "POST", "uri": uri, "body": json.dumps({"model": "m", **body})},
            "response": {"status": {"code": 200}, "headers": {}, "body": {"string": reply}},
        }
        for body, reply in recordings
    ]
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"version": 1, "interactions": interactions}))
    return path


def test_a_request_gets_the_reply_of_its_stage_or_else_a_simulated_one(cassette):
    def send(*messages, model="m", **more):
        reply = openai.OpenAI().chat.completions.create(model=model, messages=messages, **more)
        message = reply.choices[0].message
        return message.content or message.tool_calls[0].function.name

    def ask(prompt):
        return [
            send(user(f"Classify the question below. {prompt}")),
            *(send(user("Say whether the work is done.")) for _ in range(3)),
            send(user(prompt), tools=[TOOL]),
            send(user(prompt), *tool_turn(), tools=[TOOL]),
            send(user(f"Translate this into French: {prompt}")),
            send(user(f"Classify the question below. {prompt}"), model="other"),
        ]

    with LLMFault() as llmfault:
        llmfault.reply_from(cassette)
        for prompt in "A question with many more words than the template has", "Another":
            llmfault.inject("unavailable")  # The retry gets the reply.
            *recorded, other_text, other_model = llmfault.run(ask, prompt).result()
            assert recorded == ["billing", "no", "yes", "yes", "look_up", "It is 42"]
            assert "sim" in other_text
            assert "sim" in other_model
