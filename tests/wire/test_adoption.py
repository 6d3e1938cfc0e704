"""Responses that we did not make: how they read, and how they take damage."""

import json
from dataclasses import replace

import pytest

from pytest_llmfault import _wire, faults
from pytest_llmfault._model.messages import Reply, ToolCall
from tests.wire.support import (
    STAMP,
    TEXT_APIS,
    body_of,
    dumped,
    healthy,
    readopted,
    request_for,
)


def adopted(api, body, stream=False, **fields):
    data = body if isinstance(body, bytes) else dumped(body)
    return _wire.adopt(request_for(api, stream=stream, **fields), 200, [("Retry-After", "9")], data)


def sse(*documents):
    return b"".join(b"data: %b\n\n" % dumped(document) for document in documents)


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {}),
        ("chat", {"choices": [{"message": {"content": "Hi"}}], "error": None}),
        ("chat", {"choices": [{"message": {"content": ""}}]}),
        ("chat", {"choices": [{"message": {"reasoning_content": "Hm"}, "finish_reason": "stop"}]}),
        ("chat", sse(delta(content="Hi")) + b"data: [DONE]"),
        ("chat", sse(delta("stop", content="Hi"))),
        ("messages", {"content": [{"text": "Hi"}]}),
        ("messages", {"content": [{"type": "thinking"}], "stop_reason": "end_turn"}),
        ("responses", {"status": "queued", "output": []}),
        ("responses", {"status": "completed", "output": [{"type": "image_generation_call"}]}),
        (
            "responses",
            sse(
                {"type": "response.output_text.delta", "delta": "Hi"},
                {"type": "response.completed"},
            ),
        ),
        ("gemini", [{"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]}]),
        ("embeddings", {"data": [{"embedding": [0.1]}]}),
    ],
)
def test_sloppy_or_wordless_replies_are_healthy(api, body):
    response = adopted(api, body)
    assert (response.fault, response.reply.finish) == (None, "stop")


def test_silence_after_a_tools_result_is_no_fault():
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1"}]}
    body = {"content": [], "stop_reason": "end_turn"}
    assert adopted("messages", body, messages=[result]).fault is None
    assert adopted("messages", body).fault == faults.empty_reply()


@pytest.mark.parametrize("api", TEXT_APIS)
@pytest.mark.parametrize(
    ("stream", "fault"),
    [
        *[
            (stream, make())
            for stream in (False, True)
            for make in (faults.html_body, faults.error_body, faults.empty_reply, faults.refusal)
        ],
        (False, faults.malformed_body()),
        (False, faults.max_tokens()),
        (True, faults.max_tokens()),
        (True, faults.bad_tool_arguments()),
        (True, faults.stream_error(after=2)),
        (True, faults.stream_corrupt(after=2)),
        (True, faults.stream_truncated(after=2)),
    ],
    ids=str,
)
def test_a_bad_200_is_classified_as_what_it_was(api, stream, fault):
    request = request_for(api, stream=stream, with_tools=True)
    assert readopted(request, _wire.apply(request, fault, None, STAMP)).fault == fault


@pytest.mark.parametrize("shape", ["flat", "failed"])
def test_the_silent_errors_of_responses_are_found(shape):
    request = request_for("responses", stream=True)
    response = _wire.apply(request, faults.stream_error(shape=shape), None, STAMP)
    assert readopted(request, response).fault == faults.stream_error()


def test_calls_that_all_claim_the_first_index_are_kept_apart():
    def piece(id, name, arguments):
        function = {"name": name, "arguments": arguments}
        return delta(tool_calls=[{"index": 0, "id": id, "function": function}])

    body = sse(
        piece("a", "f", '{"x"'),
        piece(None, None, ":1}"),
        piece("b", "g", '{"y"'),
        piece(None, None, ":2}"),
        delta("tool_calls"),
    )
    calls = ToolCall("f", {"x": 1}, id="a"), ToolCall("g", {"y": 2}, id="b")
    assert adopted("chat", body, stream=True).reply.tool_calls == calls


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_stream_keeps_its_bytes_and_loses_its_framing_headers(newline):
    body = b"\xef\xbb\xbf: hello\n\n" + sse(delta(content="Hi"), delta("stop"))
    body = body.replace(b"\n", newline)
    headers = [("Content-Type", "text/plain"), ("Content-Length", "1"), ("content-encoding", "br")]
    response = _wire.adopt(request_for("chat", stream=True), 200, headers, body)
    assert (body_of(response), response.headers) == (body, (headers[0],))
    assert [chunk.settles for chunk in response.chunks] == [False, False, True]


def test_a_break_takes_the_finish_reason_out_of_the_last_content():
    request = request_for("chat", stream=True)
    whole = adopted("chat", sse(delta("stop", content="Hi")), stream=True)
    broken = _wire.apply(request, faults.stream_truncated(), whole, STAMP)
    assert (broken.reply.text, broken.reply.finish, broken.intact) == ("Hi", None, whole.reply)
    assert b"stop" not in body_of(broken)


def test_an_edit_keeps_the_other_fields():
    choice = {"message": {"content": "one two"}, "finish_reason": "stop"}
    document = {"id": "real", "model": "gpt-x", "service_tier": "flex", "choices": [choice]}
    request, whole = request_for("chat"), adopted("chat", document)
    cut = json.loads(body_of(_wire.apply(request, faults.max_tokens(), whole, STAMP)))
    assert (cut["id"], cut["model"], cut["service_tier"]) == ("real", "gpt-x", "flex")
    assert cut["choices"][0]["message"]["content"] == "one"
    drifted = json.loads(body_of(_wire.apply(request, faults.model_drift(), whole, STAMP)))
    assert drifted == document | {"model": "drifted-model"}


def test_an_error_response_gives_way_to_a_synthetic_reply():
    request = request_for("chat", stream=True)
    error = _wire.adopt(request, 500, [], b"")
    broken = _wire.apply(request, faults.stream_cut(), error, STAMP)
    assert (broken.status, broken.fault, broken.intact) == (200, None, healthy(request).reply)


@pytest.mark.parametrize("text", ["{}", "[1]", "12", '"a"', "", 'Sure:\n```json\n{"a": 1}\n```'])
def test_invalid_json_leaves_nothing_to_parse(text):
    request = request_for("chat")
    whole = _wire.render(request, Reply(parts=(text,)), STAMP)
    edited = _wire.apply(request, faults.invalid_json(), whole, STAMP).reply.text
    assert "}" not in edited
    with pytest.raises(json.JSONDecodeError):
        json.loads(edited)


def test_invalid_json_does_not_cut_prose_unnoticeably():
    request = request_for("chat")
    response = _wire.apply(request, faults.invalid_json(), None, STAMP)
    assert response.intact.text in response.reply.text


def test_a_tool_loop_repeats_the_last_call_under_a_new_id():
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c1"}]
    request = request_for("chat", with_tools=True, messages=messages)
    (again,) = _wire.apply(request, faults.tool_loop(), None, STAMP).reply.tool_calls
    assert replace(again, id=None) == ToolCall("weather", {"city": "Oslo"})
    assert again.id not in (None, "c1")


@pytest.mark.parametrize(
    ("api", "fault", "reason"),
    [
        ("chat", faults.unknown_tool(), "declares no tools"),
        ("chat", faults.schema_violation(), "asks for no JSON and declares no tools"),
        ("chat", faults.stream_error(shape="flat"), "no error of the shape 'flat'"),
        ("embeddings", faults.refusal(), "holds no text"),
    ],
)
def test_why_a_fault_cannot_apply(api, fault, reason):
    assert reason in _wire.why_inapplicable(request_for(api), fault)
    assert _wire.why_inapplicable(request_for("responses", with_tools=True), fault) is None
