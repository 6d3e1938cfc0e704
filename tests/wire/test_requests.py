"""Which traffic is recognised, and how a request reads."""

import json

import pytest

from pytest_llmfault import _wire, faults
from pytest_llmfault._model.messages import Message, ToolCall
from tests.wire.support import BODIES, SCHEMA, TEXT_APIS, body_of, dumped, request_for

HOSTS = _wire.Hosts({"llm.corp": "corp", "*.gw.corp": "openai", "127.0.0.1:9000": "local"})


@pytest.mark.parametrize(
    ("host", "provider", "guarded"),
    [
        ("api.openai.com", "openai", True),
        ("API.OpenAI.com.:8443", "openai", True),
        ("eu.api.openai.com", "openai", True),
        ("acme.openai.azure.com", "azure", True),
        ("bedrock-runtime.us-east-1.amazonaws.com", "bedrock", True),
        ("europe-west4-aiplatform.googleapis.com", "vertex", True),
        ("llm.corp:8443", "corp", True),
        ("a.gw.corp", "openai", True),
        ("127.0.0.1:9000", "local", True),
        ("localhost:11434", "ollama", False),
        ("[::1]:8000", "vllm", False),
        ("127.0.0.1:9001", None, False),
        ("example.com:8000", None, False),
        ("api.openai.com.example.com", None, False),
        ("s3.us-east-1.amazonaws.com", None, False),
    ],
)
def test_hosts(host, provider, guarded):
    assert (HOSTS.provider_of(host), HOSTS.is_guarded(host)) == (provider, guarded)
    assert provider is None or provider in HOSTS.providers


@pytest.mark.parametrize(("api", "owner"), [("chat", "openai"), ("messages", "anthropic")])
def test_on_an_unknown_host_the_provider_is_the_apis_owner(api, owner):
    assert request_for(api, host="127.0.0.1:5000").provider == owner


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/rooms/1/messages", {"model": "sedan", "messages": ["hello"]}),
        ("/v1/messages", {"to": "+4712345678", "text": "hello"}),
        ("/surveys/1/responses", {"input": "yes"}),
        ("/api/chat", {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}),
        ("/chain/invoke", {"model": "claude", "messages": [], "anthropic_version": "1"}),
        ("/v1/rerank", {"model": "jina", "query": "a", "documents": ["b"]}),
        ("/v1/chat/completions", ["not", "an", "object"]),
        ("/v1/messages/count_tokens", BODIES["messages"]),
    ],
)
def test_lookalikes_are_not_recognised(path, body):
    assert _wire.recognize("POST", "example.com", path, dumped(body), HOSTS) is None


def test_only_likely_requests_have_their_body_read():
    assert _wire.may_be_llm("post", "/gateway/v1/chat/completions/")
    assert not _wire.may_be_llm("GET", "/v1/chat/completions")
    assert not _wire.may_be_llm("POST", "/orders")


@pytest.mark.parametrize(
    ("host", "path", "answered"),
    [
        ("api.groq.com", "/openai/v1/models", True),
        ("localhost:8000", "/v1/models", True),
        ("localhost:8000", "/cars/models", False),
        ("example.com", "/v1/models", False),
    ],
)
def test_only_a_provider_lists_models(host, path, answered):
    assert (_wire.side_response("GET", host, path, b"", HOSTS) is not None) == answered


def test_an_azure_deployment_names_the_model():
    path, body = "/openai/deployments/mine/chat/completions", dumped({"messages": []})
    assert _wire.recognize("POST", "a.openai.azure.com", path, body, HOSTS).model == "mine"


def conversation(api, image="aGk/Pz4+"):
    """One conversation in each API's terms, ending with a tool's result."""
    url, arguments = f"data:image/png;base64,{image}", {"city": "Oslo"}
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    source = {"type": "base64", "media_type": "image/png", "data": image}
    inline = {"mimeType": "image/png", "data": image.replace("/", "_").replace("+", "-")}
    # fmt: off
    return {
        "chat": {"messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [
                {"type": "text", "text": "Here?"}, {"type": "image_url", "image_url": {"url": url}},
            ]},
            {"role": "assistant", "content": "Looking.",
             "tool_calls": [{"id": "c1", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
        ]},
        "responses": {"instructions": "Be brief.", "input": [
            {"role": "user", "content": [
                {"type": "input_text", "text": "Here?"},
                {"type": "input_image", "image_url": url, "detail": "auto"},
            ]},
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {"type": "function_call", "call_id": "c1", **function},
            {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
        ]},
        "messages": {"system": [{"type": "text", "text": "Be brief."}], "messages": [
            {"role": "user", "content": [
                {"type": "text", "text": "Here?"}, {"type": "image", "source": source},
            ]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "s"},
                {"type": "text", "text": "Looking."},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": arguments},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": "Rain"},
            ]},
        ]},
        "gemini": {"system_instruction": {"parts": {"text": "Be brief."}}, "contents": [
            {"role": "user", "parts": [{"text": "Here?"}, {"inlineData": inline}]},
            {"role": "model", "parts": [
                {"text": "Looking."},
                {"functionCall": {"id": "c1", "name": "weather", "args": arguments}},
            ]},
            {"role": "user", "parts": [
                {"functionResponse": {"name": "weather", "response": {"result": "Rain"}}},
            ]},
        ]},
    }[api]
    # fmt: on


@pytest.mark.parametrize("api", TEXT_APIS)
def test_one_conversation_reads_alike_in_every_api(api):
    request = request_for(api, with_tools=True, **conversation(api))
    picture = request_for("chat", **conversation("chat")).messages[1].attachments
    assert request.messages == (
        Message("system", "Be brief."),
        Message("user", "Here?", attachments=picture),
        Message("assistant", "Looking.", (ToolCall("weather", {"city": "Oslo"}, id="c1"),)),
        Message("tool", "Rain", tool_call_id="c1"),
    )
    assert request.tools == {"weather": SCHEMA}
    assert request_for(api, **conversation(api, image="b3RoZXI=")).messages != request.messages


@pytest.mark.parametrize(
    ("given", "texts"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], ["[1,2]"]), ([[1], [2]], ["[1]", "[2]"])],
)
def test_the_inputs_of_embeddings(given, texts):
    assert [m.content for m in request_for("embeddings", input=given).messages] == texts


def allowed(mode):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("api", "choice", "meaning"),
    [
        ("chat", "auto", "free"),
        ("chat", "none", "forbidden"),
        ("chat", "required", "required"),
        ("chat", {"type": "function", "function": {"name": "weather"}}, "required"),
        ("chat", allowed("required"), "required"),
        ("chat", allowed("auto"), "free"),
        ("responses", {"type": "function", "name": "weather"}, "required"),
        ("responses", {"type": "web_search"}, "free"),
        ("messages", {"type": "any"}, "required"),
        ("messages", {"type": "tool", "name": "weather"}, "required"),
        ("messages", {"type": "none"}, "forbidden"),
        ("gemini", {"functionCallingConfig": {"mode": "ANY"}}, "required"),
        ("gemini", {"function_calling_config": {"mode": "NONE"}}, "forbidden"),
    ],
)
def test_tool_choice(api, choice, meaning):
    field = "toolConfig" if api == "gemini" else "tool_choice"
    request = request_for(api, with_tools=True, **{field: choice})
    assert request.required_tools == (("weather",) if meaning == "required" else ())
    assert bool(_wire.why_inapplicable(request, faults.tool_loop())) == (meaning == "forbidden")


def rejection(request):
    return _wire.Validator(_wire.Hosts()).rejection(request)


def unanswered(api, *, goes_on=True, **fields):
    body = conversation(api)
    turns = body[next(key for key in ("messages", "input", "contents") if key in body)]
    turns.pop()
    if goes_on:
        turns.append({"role": "user", "content": "Well?", "parts": [{"text": "Well?"}]})
    return request_for(api, **body, **fields)


@pytest.mark.parametrize(
    ("api", "phrase"),
    [
        ("chat", b"did not have response messages: c1"),
        ("responses", b"No tool output found for function call c1"),
        ("messages", b"without `tool_result` blocks immediately after: c1"),
        ("gemini", b"number of function response parts"),
    ],
)
def test_a_tool_call_without_a_result_is_rejected(api, phrase):
    assert rejection(request_for(api, **conversation(api))) is None
    response = rejection(unanswered(api))
    assert (response.status, response.fault) == (400, faults.bad_request())
    assert phrase in body_of(response)
    assert _wire.orphaned_tool_calls(unanswered(api)) == ("c1",)


def test_only_openai_rejects_a_conversation_that_ends_with_the_call():
    rejected = [api for api in TEXT_APIS if rejection(unanswered(api, goes_on=False))]
    assert rejected == ["chat", "responses"]


def test_what_a_provider_would_accept_is_not_rejected():
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    on = {"role": "user", "content": "Go on"}
    result = {"type": "function_call_output", "call_id": "c1", "output": "Rain"}
    accepted = [
        unanswered("responses", conversation="conv_1"),
        unanswered("chat", host="localhost:11434"),
        request_for("responses", previous_response_id="resp_1", input=[result]),
        request_for("responses", input=[{"type": "web_search_call", "id": "ws_1"}, on]),
        request_for("messages", messages=[{"role": "assistant", "content": [search]}, on]),
    ]
    assert [request for request in accepted if rejection(request)] == []


def test_tokens_grow_with_the_text_and_the_tools():
    request = request_for("chat", messages=[{"role": "user", "content": "word " * 800}])
    assert _wire.estimate_tokens(request) == 1003
    with_tools = request_for("chat", with_tools=True)
    assert _wire.estimate_tokens(with_tools) > _wire.estimate_tokens(request_for("chat"))
