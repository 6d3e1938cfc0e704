"""Which recording a request gets, and what a miss says."""

import base64
import contextlib
import json
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest

from pytest_llmfault import LLMFault
from pytest_llmfault._model.errors import HarnessError
from tests.cassette.support import (
    ask,
    client,
    completion,
    error,
    events,
    interaction,
    question,
    replay,
    said,
)


def miss(path, prompt="a", options=(), **parameters):
    with (
        pytest.raises(HarnessError, match="no recording") as caught,
        LLMFault(cassette=path, **dict(options)),
        contextlib.suppress(Exception),
    ):
        ask(prompt, **parameters)
    return str(caught.value)


@pytest.mark.parametrize("key", ["sk-proj-" + "a1" * 40, "Zq7f" * 8])
def test_a_miss_shows_no_key(cassette, monkeypatch, key):
    monkeypatch.setenv("MISTRAL_API_KEY", "Zq7f" * 8)
    message = miss(cassette(said(f"Use {key} today", "A")), f"Use {key} for task-1")
    assert "+ user: 'Use *** for task-1'" in message
    assert key[-8:] not in message


def test_requests_find_their_recording_in_any_order(cassette):
    assert replay(cassette(said("a", "A"), said("b", "B")), "b", "a") == ["B", "A"]


def test_repeats_play_in_order_and_the_last_repeats(cassette):
    path = cassette(said("a", "1"), said("b", "B"), said("a", "2"))
    assert replay(path, "a", "a", "a") == ["1", "2", "2"]
    assert replay(path, "a") == ["1"]


def test_host_headers_parameters_and_key_order_do_not_matter(cassette):
    body = {"messages": [{"content": "a", "role": "user"}], "seed": 1, "model": "gpt-4o"}
    path = cassette(interaction(body, completion("A"), url="http://gateway:81/x/chat/completions"))
    with LLMFault(cassette=path):
        assert ask("a", temperature=0, extra_headers={"x-trace": "1"}) == "A"


def test_a_recorded_400_stays_with_the_parameter_that_earned_it(cassette):
    refused = interaction(question("a", stop=["x"]), error("Unsupported: stop"), status=400)
    with LLMFault(cassette=cassette(refused, said("a", "A"))):
        assert ask("a") == "A"
        for _ in range(2):
            with pytest.raises(openai.BadRequestError):
                ask("a", stop=["x"])


def test_a_recorded_outage_stays_with_its_host(cassette):
    down = interaction(question("a"), error("down"), status=503)
    spare = interaction(question("a"), completion("A"), url="https://spare.test/chat/completions")
    with LLMFault(cassette=cassette(down, spare)):
        assert ask("a", via=client().with_options(base_url="https://spare.test")) == "A"
        with pytest.raises(openai.InternalServerError):
            ask("a")


def test_recordings_without_a_request_body_play_in_order(cassette):
    bodies = [completion("1"), events("2", "2"), completion("3")]
    with LLMFault(cassette=cassette(*(interaction(None, body) for body in bodies))):
        assert [ask("x"), ask("y", stream=True), ask("z"), ask("x")] == ["1", "22", "3", "3"]


def test_a_recording_without_a_request_body_answers_only_its_own_api(cassette):
    miss(cassette(interaction(None, "{}", url="https://api.anthropic.com/v1/messages")))


def test_a_recording_serves_the_other_mode_unless_that_has_its_own(cassette):
    streamed = interaction(question("s", stream=True), events("str", "eam"))
    with LLMFault(cassette=cassette(streamed, said("p", "plain"))):
        assert [ask("s"), ask("p", stream=True)] == ["stream", "plain"]
    with LLMFault(cassette=cassette(streamed, said("s", "its own"))):
        assert [ask("s", seed=1), ask("s", stream=True, seed=1)] == ["its own", "stream"]


def test_a_cut_off_stream_is_not_passed_off_as_a_whole_plain_reply(cassette):
    cut = events("half", "rest").partition("\n\n")[0] + "\n\n"
    assert "too broken" in miss(cassette(interaction(question("a", stream=True), cut)))


def tool_turns(call_id, result_id, arguments='{"x": 1, "y": 2}'):
    function = {"name": "add", "arguments": arguments}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": result_id, "content": "3"},
    ]


def test_tool_calls_match_whatever_their_ids_and_spacing(cassette):
    path = cassette(said("", "A", messages=tool_turns("one", "one")))
    with LLMFault(cassette=path):
        assert ask("", messages=tool_turns("two", "two", '{"y":2,"x":1}')) == "A"
    assert "result of call 2" in miss(path, messages=tool_turns("two", "other"))
    assert '"x": 5' in miss(path, messages=tool_turns("one", "one", '{"x": 5, "y": 2}'))


def test_another_image_is_another_conversation(cassette):
    def image(name):
        return [{"type": "image_url", "image_url": {"url": f"https://images.test/{name}"}}]

    path = cassette(said(image("cat"), "A cat"))
    assert replay(path, image("cat")) == ["A cat"]
    assert "attachment" in miss(path, image("dog"))


@pytest.mark.current_sdks
@pytest.mark.parametrize(
    ("name", "recorded", "other"),
    [("previous_response_id", "resp_1", "resp_2"), ("prompt", {"id": "one"}, {"id": "two"})],
)
def test_a_stored_conversation_is_part_of_the_conversation(cassette, name, recorded, other):
    request = {"model": "gpt-4o", "input": "Go on"}
    body, url = json.dumps({"id": "resp_9", "output": []}), "https://api.openai.com/v1/responses"
    path = cassette(interaction({**request, name: recorded}, body, url=url))
    with LLMFault(cassette=path):
        assert client().responses.create(**request, **{name: recorded}).id == "resp_9"
    with pytest.raises(HarnessError, match=f"- {name}: "), LLMFault(cassette=path):
        client().responses.create(**request, **{name: other})


def test_key_order_within_a_gemini_tool_result_does_not_matter(cassette):
    def turn(**result):
        part = {"functionResponse": {"name": "add", "response": result}}
        return {"contents": [{"role": "user", "parts": [part]}]}

    url = "https://generativelanguage.googleapis.com/v1beta/models/gemini:generateContent"
    path = cassette(interaction(turn(x=1, y=2), '{"responseId": "r"}', url=url))
    with LLMFault(cassette=path):
        assert httpx2.post(url, json=turn(y=2, x=1)).json() == {"responseId": "r"}


VECTOR = [0.5, -1.25]
ENCODED = {"float": VECTOR, "base64": base64.b64encode(struct.pack("<2f", *VECTOR)).decode()}


@pytest.mark.parametrize("recorded", ENCODED)
def test_embeddings_come_in_the_encoding_asked_for(cassette, recorded):
    data = [{"object": "embedding", "index": 0, "embedding": ENCODED[recorded]}]
    path = cassette(
        interaction(
            {"model": "small", "input": "a", "encoding_format": recorded},
            json.dumps({"object": "list", "model": "small", "data": data}),
            url="https://api.openai.com/v1/embeddings",
        )
    )
    with LLMFault(cassette=path):
        for asked, expected in [*ENCODED.items(), (openai.NOT_GIVEN, VECTOR)]:
            answer = client().embeddings.create(model="small", input="a", encoding_format=asked)
            assert answer.data[0].embedding == expected


def test_embeddings_that_are_not_floats_are_played_as_recorded(cassette):
    asked, url = {"model": "small", "input": "a"}, "https://api.openai.com/v1/embeddings"
    recorded = {"data": [{"embedding": base64.b64encode(bytes([1, 2, 3, 4])).decode()}]}
    with LLMFault(cassette=cassette(interaction(asked, json.dumps(recorded), url=url))):
        assert httpx2.post(url, json=asked).json() == recorded


def test_threads_each_get_a_recording_of_their_own(cassette):
    path = cassette(*(said("a", str(n)) for n in range(40)))
    with LLMFault(cassette=path, virtual_time=False), ThreadPoolExecutor(8) as pool:
        assert sorted(map(int, pool.map(ask, "a" * 40))) == list(range(40))


def dated(day, prompt="a"):
    return [
        {"role": "system", "content": f"Be brief. Today is {day}."},
        {"role": "user", "content": prompt},
    ]


@pytest.mark.parametrize(
    "field", ["messages.0.content", "messages.0", "*.-2.content", re.compile(r"\d{4}-\d\d-\d\d")]
)
def test_an_ignored_field_may_change_but_nothing_else(cassette, field):
    path = cassette(said("", "A", messages=dated("2026-01-01")))
    miss(path, messages=dated("2027-02-02"))
    with LLMFault(cassette=path, ignore_fields=[field]):
        assert ask("", messages=dated("2027-02-02")) == "A"
    miss(path, options={"ignore_fields": [field]}, messages=dated("2027-02-02", "b"))


def test_the_model_or_the_whole_conversation_can_be_ignored(cassette):
    path = cassette(said("a", "A"), said("b", "B"))
    with LLMFault(cassette=path, ignore_fields=["model"]):
        assert ask("b", model="gpt-5") == "B"
    assert replay(path, "x", "y", ignore_fields=["messages"]) == ["A", "B"]


def test_anthropics_system_prompt_can_be_ignored(cassette):
    request = question("a", model="claude", max_tokens=9)
    reply = {"type": "message", "role": "assistant", "stop_reason": "end_turn"}
    body = json.dumps({**reply, "content": [{"type": "text", "text": "A"}]})
    path = cassette(interaction(request, body, url="https://api.anthropic.com/v1/messages"))
    with LLMFault(cassette=path, ignore_fields=["system", "max_tokens"]):
        assert anthropic.Anthropic().messages.create(**request, system="New").content[0].text == "A"


@pytest.mark.parametrize("field", ["", "a..b", r"\d+", "messages[0].content", 3])
def test_a_malformed_ignored_field_is_named(cassette, field):
    with pytest.raises((ValueError, TypeError), match=re.escape(f"ignore_fields has {field!r}")):
        replay(cassette(), ignore_fields=[field])


def test_a_miss_names_an_ignored_field_that_is_not_there(cassette):
    message = miss(cassette(said("b", "B")), options={"ignore_fields": ["mesages", "model"]})
    assert "'mesages' names nothing" in message
    assert "'model' names nothing" not in message


def test_a_swallowed_miss_fails_with_a_diff_against_the_nearest(cassette):
    path = cassette(said("Tell me a joke", "A"), said("Where is order 17?", "B"))
    assert (
        "The nearest is recording 2 of 2 (- recorded, + sent):\n"
        "  - user: 'Where is order 17?'\n"
        "  + user: 'Where is order 18?'\n"
    ) in miss(path, "Where is order 18?")
    assert "- model: gpt-4o\n  + model: o3\n" in miss(path, "Tell me a joke", model="o3")


def test_the_diff_of_a_long_prompt_is_short_and_shows_the_change(cassette):
    prompt = "line\n" * 5000 + "word " * 5000 + "{}" + " word" * 5000
    path = cassette(said(prompt.format("Monday"), "A"))
    message = miss(path, prompt.format("Friday\x1b[2J"))
    assert "Monday" in message
    assert r"Friday\x1b[2J" in message
    assert len(message) < 1000
    assert len(miss(path, "other\n" * 5000)) < 1000


def test_a_miss_says_when_the_file_has_no_model_calls(cassette):
    assert "holds no request" in miss(cassette(interaction({}, "{}", url="https://a.test/b")))
