"""Seeded property tests of the wire layer and of the parsers beneath it."""

import contextlib
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_llmfault import _wire, faults
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.faults import ErrorStatus, StreamBreak
from pytest_llmfault._model.messages import Reply, ToolCall
from pytest_llmfault._model.targets import Target
from pytest_llmfault._wire.framing import SSE
from tests.wire.support import (
    BODIES,
    PLACES,
    STAMP,
    TEXT_APIS,
    TOOLS,
    body_of,
    dumped,
    events_of,
    healthy,
    readopted,
    request_for,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
arguments = st.dictionaries(st.text(), scalars, max_size=3)
replies = st.builds(
    Reply,
    parts=st.lists(st.text(min_size=1), max_size=4).map(tuple),
    tool_calls=st.lists(st.builds(ToolCall, st.just("weather"), arguments), max_size=2).map(tuple),
    finish=st.sampled_from(["stop", "length"]),
)
text_apis = st.sampled_from(TEXT_APIS)
ON_THE_WIRE = [f for f in plain_faults() if f.severity and not f.kind.startswith("tool_")]
ON_THE_WIRE.append(faults.tool_loop())


@seeded
@given(text_apis, replies)
def test_a_stream_joins_back_to_its_plain_reply(api, reply):
    def heard(stream):
        request = request_for(api, stream=stream, stream_options={"include_usage": True})
        sent = _wire.render(request, reply, STAMP)
        read = readopted(request, sent).reply
        assert (read.text, read.tool_calls) == (reply.text, sent.reply.tool_calls)
        return replace(read, parts=(read.text,))

    assert heard(stream=True) == heard(stream=False)


@seeded
@given(text_apis, replies, st.integers(0, 12))
def test_a_broken_stream_is_an_unfinished_beginning(api, reply, after):
    request = request_for(api, stream=True)
    whole = _wire.render(request, reply, STAMP)
    broken = _wire.apply(request, faults.stream_truncated(after=after), whole, STAMP)
    assert broken.reply.parts == whole.reply.parts[:after]
    assert (broken.reply.finish, broken.intact) == (None, whole.reply)
    assert not any(chunk.settles for chunk in broken.chunks)
    assert not broken.chunks or readopted(request, broken).fault.kind == "stream_truncated"


@pytest.mark.parametrize("api", TEXT_APIS)
def test_a_stream_may_end_at_any_byte(api):
    request = request_for(api, stream=True)
    whole = healthy(request)
    body = body_of(whole)
    for length in range(len("event:"), len(body), 3):
        response = _wire.adopt(request, 200, [], body[:length])
        assert body_of(response) == body[:length]
        assert whole.reply.text.startswith(response.reply.text)
        if response.fault is None:
            assert response.reply.text == whole.reply.text
        else:
            assert response.fault.kind == "stream_truncated"


seconds = st.integers(0, 10**6) | st.floats(0, 10**6)


@st.composite
def any_fault(draw):
    times = draw(st.none() | st.integers(1, 9))
    fault = draw(st.sampled_from([*plain_faults(), faults.http(500), faults.latency(1)]))
    options = {}
    if isinstance(fault.effect, ErrorStatus):
        options["retry_after"] = draw(st.none() | seconds)
    if isinstance(fault.effect, StreamBreak):
        options["after"] = draw(st.integers(0, 9))
    if fault.kind == "stream_error":
        options["shape"] = draw(st.sampled_from(["nested", "flat", "failed"]))
    if fault.kind in ("latency", "trickle"):
        options["seconds"] = draw(seconds)
    if fault.kind == "http":
        options["status"] = draw(st.integers(200, 599))
        options["body"] = draw(st.text() | st.binary() | st.dictionaries(st.text(), st.text()))
    return getattr(faults, fault.kind)(times=times, **options)


@settings(seeded, max_examples=300)
@given(any_fault())
def test_a_faults_repr_evaluates_to_itself(fault):
    again = eval(repr(fault), {"faults": faults})
    assert (again, again.effect) == (fault, fault.effect)


@seeded
@given(st.text("ab/*?[]:.- \n", max_size=8) | st.text())
def test_a_target_is_refused_clearly_or_reads_back(text):
    try:
        target = Target.parse(text)
    except ValueError as error:
        refusal = str(error)
    else:
        assert Target.parse(str(target)) == target
        assert target.matches(request_for("chat")) in (True, False)
        return
    assert repr(text) in refusal


@settings(seeded, max_examples=200)
@given(
    st.lists(
        st.sampled_from([b"data:", b"event: error", b"\n", b"\r", b": ", b"{}", b"[DONE]", b"["])
        | st.binary(max_size=3)
    ).map(b"".join),
    st.sampled_from(list(PLACES)),
    st.sampled_from([200, 204, 302, 429, 999]),
)
def test_any_bytes_are_adopted_unchanged(body, api, status):
    assert b"".join(SSE.split(body)) == body
    assert body_of(_wire.adopt(request_for(api, stream=True), status, [], body)) == body


ODD_VALUES = [None, True, -1, 1.5, "", "x", [], [None], [[]], [{}], {}, {"": {}}]


def mutations(value):
    """`value` with one of its parts, at any depth, replaced by something odd."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (value | {key: odd} for odd in mutations(inner))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from ([*value[:index], odd, *value[index + 1 :]] for odd in mutations(inner))


@pytest.mark.parametrize("api", PLACES)
def test_an_odd_request_is_answered_or_passed_over(api):
    extras = {"tool_choice": {"type": "any", "function": {"name": "weather"}}, "n": 1, "stream": 1}
    body = BODIES[api] | extras | {"tools": TOOLS.get(api), "response_format": {"type": "x"}}
    answered = 0
    for odd in mutations(body):
        request = _wire.recognize("POST", *PLACES[api], dumped(odd), _wire.Hosts())
        if request is not None:
            with contextlib.suppress(HarnessError):  # for a schema that is none
                assert readopted(request, healthy(request, call_tool=True)).reply is not None
                answered += 1
    assert answered > 50


def test_bottomless_json_is_passed_over():
    body = b'{"model": "m", "messages": ' + b"[" * 100_000
    assert _wire.recognize("POST", *PLACES["chat"], body, _wire.Hosts()) is None
    assert _wire.adopt(request_for("chat"), 200, [], body).fault == faults.malformed_body()


@pytest.mark.parametrize("api", TEXT_APIS)
@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_odd_response_is_adopted_and_takes_damage(api, stream):
    request = request_for(api, stream=stream, with_tools=True)
    reply = Reply(parts=("a",), tool_calls=(ToolCall("weather", {}),))
    sound = _wire.render(request, reply, STAMP)
    damage = [fault for fault in ON_THE_WIRE if _wire.needs_reply(request, fault)]
    documents = events_of(sound) if stream else json.loads(body_of(sound))
    for number, odd in enumerate(mutations(documents)):
        body = b"".join(map(SSE.event, odd)) if stream and isinstance(odd, list) else dumped(odd)
        response = _wire.adopt(request, 200, [], body)
        assert body_of(response) == body
        assert _wire.apply(request, damage[number % len(damage)], response, STAMP).status == 200
