"""Bedrock, Vertex, Ollama and Cohere under frameworks, specs, cassettes and the guard."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from functools import partial

import anthropic
import boto3
import botocore.exceptions
import cohere
import hypothesis
import litellm
import ollama
import pytest
import vcr
from botocore.exceptions import ClientError
from langchain_aws import ChatBedrock, ChatBedrockConverse

from pytest_llmfault import HarnessError, LLMFault, SpecViolation, faults, specs
from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._cassette.layouts import read_interactions
from tests.frameworks import clients
from tests.frameworks.clients import BLOCKS, CLAUDE, MESSAGES, bedrock, outcome
from tests.loopback import Handler, loopback_server
from tests.wire.support import SCHEMA, TOOLS

TOOL_CONFIG = {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]}
QUICK = hypothesis.settings(max_examples=5, database=None)


def converse_call(stream):
    asked = {"modelId": CLAUDE, "messages": BLOCKS, "toolConfig": TOOL_CONFIG}
    if not stream:
        (block,) = bedrock().converse(**asked)["output"]["message"]["content"]
        return block["toolUse"]["name"], json.dumps(block["toolUse"]["input"])
    _, start, *events = bedrock().converse_stream(**asked)["stream"]
    deltas = [
        e["contentBlockDelta"]["delta"]["toolUse"] for e in events if "contentBlockDelta" in e
    ]
    return start["contentBlockStart"]["start"]["toolUse"]["name"], "".join(
        d["input"] for d in deltas
    )


def invoke_call(stream):
    create = anthropic.AnthropicBedrock().messages.create
    reply = create(
        model=CLAUDE, max_tokens=99, messages=MESSAGES, tools=TOOLS["messages"], stream=stream
    )
    if not stream:
        return reply.content[0].name, json.dumps(reply.content[0].input)
    _, start, *events = reply
    return start.content_block.name, "".join(e.delta.partial_json for e in events[:-3])


def ollama_call(stream):
    reply = ollama.Client().chat("qwen3", MESSAGES, tools=TOOLS["chat"], stream=stream)
    (call,) = (next(reply) if stream else reply).message.tool_calls
    return call.function.name, json.dumps(call.function.arguments)


def cohere_call(stream):
    client, asked = cohere.ClientV2(), {"model": "m", "messages": MESSAGES, "tools": TOOLS["chat"]}
    if not stream:
        (call,) = client.chat(**asked).message.tool_calls
        return call.function.name, call.function.arguments
    _, *events, _, _ = client.chat_stream(**asked)
    pieces = [event.delta.message.tool_calls.function for event in events]
    return pieces[0].name, "".join(piece.arguments for piece in pieces)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call", [converse_call, invoke_call, ollama_call, cohere_call])
def test_tool_calls_and_their_faults(llmfault, call, stream):
    llmfault.inject("tool_loop", "unknown_tool", "schema_violation", "bad_tool_arguments")
    sound, unknown, misfit, broken = (call(stream) for _ in range(4))
    assert (sound[0], set(json.loads(sound[1]))) == ("weather", {"city", "days"})
    assert unknown == ("no_such_tool", sound[1])
    assert json.loads(misfit[1]) == {"unexpected": True}
    assert "INVALID_JSON" in broken[1] or not broken[1].endswith("}")


def test_reasoning_comes_first_when_asked(llmfault):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    reply = bedrock().converse(
        modelId=CLAUDE, messages=BLOCKS, additionalModelRequestFields=thinking
    )
    assert [*map(list, reply["output"]["message"]["content"])] == [["reasoningContent"], ["text"]]
    assert ollama.Client().chat("qwen3", MESSAGES, think=True).message.thinking
    reply = cohere.ClientV2().chat(model="m", messages=MESSAGES, thinking={"type": "enabled"})
    assert [block.type for block in reply.message.content] == ["thinking", "text"]


def test_tokens_are_counted_without_an_attempt(llmfault):
    counted = bedrock().count_tokens(modelId=CLAUDE, input={"converse": {"messages": BLOCKS}})
    vertex = anthropic.AnthropicVertex(region="global", project_id="shop").messages
    assert (
        counted["inputTokens"]
        == vertex.count_tokens(model="claude", messages=MESSAGES).input_tokens
    )
    assert llmfault.history.attempts == []


@pytest.mark.parametrize("make", [ChatBedrock, ChatBedrockConverse])
def test_langchain_aws(llmfault, make):
    llmfault.inject("rate_limit", "ok", faults.stream_error(after=2))
    model = make(model=CLAUDE)
    assert "and ends" in model.invoke("Hi").text
    with pytest.raises(botocore.exceptions.EventStreamError):
        list(model.stream("Hi"))
    assert "and ends" in "".join(chunk.text for chunk in model.stream("Hi"))
    assert [attempt.sdk_retry for attempt in llmfault.history.attempts] == [0, 1, 0, 0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "provider"),
    [
        (f"bedrock/{CLAUDE}", "bedrock"),
        (f"bedrock/invoke/{CLAUDE}", "bedrock"),
        ("vertex_ai/gemini-2.5-flash", "vertex"),
        ("ollama_chat/qwen3", "ollama"),
        ("cohere_chat/v1/command-a-03-2025", "cohere"),
    ],
)
def test_litellm(llmfault, model, provider, stream):
    def ask():
        reply = litellm.completion(model=model, messages=MESSAGES, stream=stream)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
        return reply.choices[0].message.content

    llmfault.inject("ok", "rate_limit", target=provider)
    assert "and ends" in llmfault.run(ask).result()
    assert "429" in str(getattr(llmfault.run(ask).error, "status_code", ""))


def test_botocores_retries_are_the_sdks_and_hear_of_no_wait(llmfault):
    llmfault.inject(faults.rate_limit(retry_after=30, times=2))
    reply = llmfault.run(bedrock(attempts=3).converse, modelId=CLAUDE, messages=BLOCKS).result()
    assert reply["ResponseMetadata"]["RetryAttempts"] == 2
    attempts = llmfault.history.attempts
    assert [(each.sdk_retry, each.timeouts.read) for each in attempts] == [
        (0, 60),
        (1, 60),
        (2, 60),
    ]
    assert llmfault.check(specs.Retry(max_attempts=3)) == []


def test_earlier_calls_do_not_spend_botocores_retry_budget(llmfault):
    ask = partial(bedrock(attempts=3).converse, modelId=CLAUDE, messages=BLOCKS)
    llmfault.outage("unavailable")
    assert {len(llmfault.run(ask).attempts) for _ in range(60)} == {3}


def test_coheres_retries_are_the_sdks(llmfault):
    llmfault.inject(faults.unavailable(times=2))
    cohere.ClientV2().chat(model="m", messages=MESSAGES)
    assert [attempt.sdk_retry for attempt in llmfault.history.attempts] == [0, 1, 2]


def says(role, *blocks):
    return {"role": role, "content": list(blocks)}


USE = says("assistant", {"toolUse": {"toolUseId": "a", "name": "weather", "input": {}}})
RESULT = {"toolUseId": "a", "content": [{"text": "Rain"}]}
ANSWER, REPLY = says("user", {"toolResult": RESULT}), says("assistant", {"text": "Hello"})
EXCHANGE = [*BLOCKS, USE, ANSWER]


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(
    ("phrase", "bad", "good"),
    [
        ("must start with a user message", {"messages": []}, {}),
        ("enum value set", {"messages": [says("tool", {"text": "Hi"})]}, {}),
        (
            "content field in the Message",
            {"messages": [*BLOCKS, says("assistant"), *BLOCKS]},
            {"messages": [*BLOCKS, REPLY, *BLOCKS]},
        ),
        ("is blank", {"messages": [says("user", {"text": ""})]}, {}),
        (
            "status value is error",
            {
                "messages": [
                    *BLOCKS,
                    USE,
                    says("user", {"toolResult": RESULT | {"content": [], "status": "error"}}),
                ]
            },
            {
                "messages": [
                    *BLOCKS,
                    USE,
                    says("user", {"toolResult": RESULT | {"status": "error"}}),
                ]
            },
        ),
        (
            "toolConfig field must be defined",
            {"messages": EXCHANGE, "toolConfig": None},
            {"messages": EXCHANGE},
        ),
        (
            "Expected toolResult blocks",
            {"messages": [*BLOCKS, USE, *BLOCKS, REPLY, ANSWER]},
            {"messages": EXCHANGE},
        ),
        (
            "exceeds the number of toolUse",
            {"messages": [*BLOCKS, REPLY, ANSWER]},
            {"messages": EXCHANGE},
        ),
        (
            "prefill",
            {"messages": [*BLOCKS, REPLY], "modelId": "us.anthropic.claude-sonnet-4-6"},
            {"messages": [*BLOCKS, REPLY]},
        ),
    ],
)
def test_converse_refuses(llmfault, phrase, bad, good, served):
    def send(url, changes):
        asked = {"modelId": CLAUDE, "messages": BLOCKS, "toolConfig": TOOL_CONFIG} | changes
        return bedrock(url).converse(**{k: v for k, v in asked.items() if v is not None})

    with llmfault.serve() as server:
        assert send(server.url if served else None, good)["stopReason"] == "end_turn"
        with pytest.raises(ClientError, match=f"ValidationException.*{phrase}"):
            send(server.url if served else None, bad)
    with pytest.raises(SpecViolation, match="invalid-request"):
        llmfault.check()


@pytest.mark.parametrize(
    ("phrase", "changes"),
    [
        ("anthropic_version: Field required", {"anthropic_version": None}),
        ("stream: Extra inputs", {"stream": False}),
        ("role 'system'", {"messages": [{"role": "system", "content": "Hi"}, *MESSAGES]}),
    ],
)
def test_invoke_refuses(llmfault, phrase, changes):
    body = {"anthropic_version": "2023-06-01", "max_tokens": 9, "messages": MESSAGES} | changes
    sent = json.dumps({name: value for name, value in body.items() if value is not None})
    with pytest.raises(ClientError, match=phrase):
        bedrock().invoke_model(modelId=CLAUDE, body=sent)


def test_a_fallback_from_anthropic_to_bedrock_to_vertex(llmfault):
    options = {"max_retries": 0, "timeout": 30}
    chain = [
        (anthropic.Anthropic(**options), "claude-haiku-4-5"),
        (anthropic.AnthropicBedrock(**options), CLAUDE),
        (
            anthropic.AnthropicVertex(region="global", project_id="shop", **options),
            "claude-haiku-4-5",
        ),
    ]

    def ask(links, prompt):
        for client, model in links:
            try:
                turns = [{"role": "user", "content": prompt}]
                reply = client.messages.create(model=model, max_tokens=99, messages=turns)
            except (anthropic.APIError, ValueError):
                continue
            if getattr(reply, "stop_reason", None) == "end_turn" and reply.content:
                return reply.content[0].text
        raise RuntimeError("No model answered.")

    fallback = specs.Fallback("anthropic", "bedrock", "vertex")
    llmfault.verify(lambda: partial(ask, chain), fallback, specs.Timeouts(read=30), settings=QUICK)
    with pytest.raises(SpecViolation, match="fallback-"):
        llmfault.verify(lambda: partial(ask, chain[::2]), fallback, settings=QUICK)


@pytest.mark.parametrize(
    ("provider", "raised"),
    [
        ("bedrock", "ThrottlingException"),
        ("vertex", "ClientError"),
        ("ollama", "ResponseError"),
        ("cohere", "TooManyRequestsError"),
    ],
)
def test_exception(llmfault, provider, raised):
    assert type(llmfault.exception("rate_limit", provider=provider)).__name__ == raised


def test_a_classifier_is_given_the_errors_of_the_sdk_that_it_uses(llmfault):
    def by_code(error):
        if not isinstance(error, ClientError):
            return True
        return error.response["Error"]["Code"] not in (
            "ValidationException",
            "AccessDeniedException",
        )

    with pytest.raises(SpecViolation, match=r"bedrock's ClientError.*UnrecognizedClient"):
        llmfault.check(specs.Classifier(by_code))


def test_a_recorded_agent_loop_replays_and_takes_faults(real_cassettes):
    path = real_cassettes / "langchain-ai__langchain-aws" / "test_agent_loop[v1].yaml.gz"
    with LLMFault(cassette=path) as llmfault:
        for recorded in read_interactions(read_document(path)):
            llmfault.inject("unavailable")
            model = urllib.parse.unquote(recorded.url.split("/")[-2])
            asked = {"modelId": model, **json.loads(recorded.request_body)}
            reply = bedrock(attempts=2).converse(**asked)
            assert reply["output"] == json.loads(recorded.body)["output"]
        assert [each.source for each in llmfault.history.attempts] == [None, "cassette"] * 2


@pytest.mark.parametrize(
    "client", [clients.converse, clients.invoke, clients.ollama_chat, clients.cohere_chat]
)
def test_a_stream_is_recorded_and_then_replayed_with_faults(tmp_path, client):
    command = [sys.executable, "-m", "pytest_llmfault", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as upstream:
        url = upstream.stdout.readline().split()[-1]
        try:
            with LLMFault(cassette=tmp_path / "it.yaml", record="once"):
                recorded = client(url, True, 60)
        finally:
            upstream.kill()
    with LLMFault(cassette=tmp_path / "it.yaml") as llmfault:
        llmfault.inject(faults.stream_truncated(after=2))
        assert outcome(llmfault.run(client, url, True, 60)) == "part, None"
        assert client(url, True, 60) == recorded == client(url, False, 60)


def test_the_sweep_reaches_botocore(project):
    project.makepyfile("""
        from tests.frameworks.clients import BLOCKS, CLAUDE, bedrock

        def test_it(llmfault):
            assert bedrock().converse(modelId=CLAUDE, messages=BLOCKS)["output"]["message"]
    """)
    project.runpytest("--llmfault-sweep=html_body").stdout.fnmatch_lines(
        ["*1 test swept in 2 runs*"]
    )


class Listening(Handler):
    do_PUT = Handler.do_POST


def test_no_credentials_are_looked_for(monkeypatch, tmp_path):
    (tmp_path / "config").write_text(
        "[profile shop]\nrole_arn = arn:aws:iam::123456789012:role/shop\ncredential_source = "
        "EcsContainer\n"
    )
    with loopback_server(Listening) as listener:
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        for name in (
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            "AWS_ENDPOINT_URL_STS",
        ):
            monkeypatch.setenv(name, listener.url)
        for name in "GCE_METADATA_HOST", "GCE_METADATA_IP":
            monkeypatch.setenv(name, listener.host)
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        sessions = [boto3.Session(region_name="us-east-1", profile_name=p) for p in (None, "shop")]
        with LLMFault() as llmfault:
            for session in sessions:
                session.client("bedrock-runtime").converse(modelId=CLAUDE, messages=BLOCKS)
            for client in (
                clients.anthropic_bedrock,
                clients.anthropic_vertex,
                clients.gemini_vertex,
            ):
                client(None, False, 60)
            assert len(llmfault.history.attempts) == 5
    assert listener.seen == []
    assert "AWS_ACCESS_KEY_ID" not in os.environ
    assert sessions[0]._session._credentials is None


def test_a_stand_in_for_ollama_hears_nothing(llmfault):
    with loopback_server() as stand_in:
        assert "and ends" in clients.ollama_chat(stand_in.url, False, 60)[0]
    assert (stand_in.seen, llmfault.history.attempts[0].provider) == ([], "ollama")


def test_another_model_on_invoke_is_refused_by_name(llmfault):
    invoke = partial(bedrock().invoke_model, modelId="meta.llama3", body='{"prompt": "Hi"}')
    with pytest.raises(HarnessError, match=r"/model/meta\.llama3/invoke.*Nothing was sent"):
        llmfault.run(invoke)


def test_a_subprocess_is_pointed_at_the_server(llmfault):
    code = f"""
import boto3, cohere, ollama
boto3.client("bedrock-runtime").converse(modelId="m", messages={BLOCKS})
ollama.chat("m", {MESSAGES})
cohere.ClientV2().chat(model="m", messages={MESSAGES})
"""
    with llmfault.serve() as server:
        subprocess.run([sys.executable, "-c", code], env=server.env, check=True)
    assert [each.provider for each in llmfault.history.attempts] == ["bedrock", "ollama", "cohere"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", [clients.converse, clients.ollama_chat, clients.cohere_chat])
def test_a_careful_application_is_verified(llmfault, client, stream):
    def ask(prompt):
        with contextlib.suppress(Exception):
            text, reason = client(None, stream, 30)
            if text and reason in ("end_turn", "stop", "COMPLETE"):
                return text
        raise RuntimeError("No whole answer.")

    llmfault.verify(lambda: ask, specs.Timeouts(read=30), settings=QUICK)


def test_faults_go_on_top_of_the_tests_own_vcr_cassette(llmfault, tmp_path):
    said = {"output": {"message": {"content": [{"text": "Recorded"}]}}, "stopReason": "end_turn"}
    url = "https://bedrock-runtime.us-east-1.amazonaws.com/model/m/converse"
    request = {"method": "POST", "uri": url, "body": "{}", "headers": {}}
    response = {
        "status": {"code": 200, "message": "OK"},
        "headers": {},
        "body": {"string": json.dumps(said)},
    }
    path = tmp_path / "it.yaml"
    path.write_text(
        json.dumps({"version": 1, "interactions": [{"request": request, "response": response}]})
    )
    llmfault.inject("unavailable")
    with vcr.use_cassette(str(path), record_mode="none"):
        assert (
            bedrock(attempts=2).converse(modelId="m", messages=BLOCKS)["output"] == said["output"]
        )
    assert [attempt.status for attempt in llmfault.history.attempts] == [503, 200]
