"""What a result must hold to be a bad, a doubled or a misdelivered reply."""

import enum
import time
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import pytest

from pytest_llmfault import faults
from tests.specs.apps import chain, chunks, create, gpt, sorry, user
from tests.specs.edges.support import asking, cases, in_turn, judged, only_finding, verdict

BAD, DOUBLED, WRONG = ["bad-reply-accepted"], ["duplicated-output"], ["wrong-answer"]
JSON = {"content-type": "application/json"}
PLAIN = "The refund was sent on Monday and takes three days to arrive."


def joined(prompt):
    return "".join(chunks(prompt))


def events(prompt):
    return "".join(f"data: {chunk}\n\n" for chunk in chunks(prompt))


def prefixed(prompt):
    return f"Answer: {joined(prompt)}"


def or_none(ask):
    return chain(ask, lambda prompt: None)


@cases(
    ("app", "fault", "rules"),
    {
        "the usual frame around nothing": (prefixed, "empty_reply", BAD),
        "other words in place of nothing": (lambda p: joined(p) or "No.", "empty_reply", []),
        "a fragment in framed chunks": (events, faults.stream_truncated(after=2), BAD),
        "nothing, as always": (lambda p: gpt(p) and None, "empty_reply", []),
        "nothing, for once": (lambda p: gpt(p) or None, "empty_reply", BAD),
        "None after an exception": (or_none(joined), faults.stream_cut(after=0), []),
        "None after a silent end": (
            lambda p: joined(p) or None,
            faults.stream_truncated(after=0),
            BAD,
        ),
        "a notice in the next chunk": (
            lambda p: [*chunks(p), "[cut]" * (p != "a")],
            "max_tokens",
            [],
        ),
        "a fragment among other strings": (lambda p: [p, gpt(p)], "max_tokens", BAD),
        "a fragment beside a whole reply": (
            lambda p: {"a": gpt(p), "b": gpt("b")},
            "max_tokens",
            BAD,
        ),
    },
)
def test_a_bad_reply_is_compared_with_a_whole_one(llmfault, app, fault, rules):
    llmfault.run(app, "a")
    assert judged(llmfault, app, [fault]) == rules


def test_an_empty_result_is_only_usual_if_it_followed_a_whole_reply(llmfault):
    llmfault.inject("unavailable", "ok")
    llmfault.run(or_none(gpt), "failed")
    llmfault.inject("empty_reply")
    llmfault.run(lambda: gpt("one") and gpt("two"))
    assert verdict(llmfault) == BAD


def test_a_fragment_is_found_after_one_that_was_continued(llmfault):
    def ask(prompt):
        start = gpt(prompt)
        return [start, gpt([*user(prompt), {"role": "assistant", "content": start}, *user("On")])]

    assert judged(llmfault, ask, [faults.max_tokens(times=2)]) == BAD


class Status(enum.Enum):
    OK = 1
    TRUNCATED = 2


@dataclass(slots=True)
class Slotted:
    text: str


class BareSlots:
    __slots__ = ("text",)

    def __init__(self, text):
        self.text = text


Pair = namedtuple("Pair", "text partial")


def nested(text, depth):
    return {"inner": nested(text, depth - 1)} if depth else text


def circular(text):
    result = {"text": text}
    return result.setdefault("self", result)


def as_json(status=200):
    return lambda text: httpx.Response(status, json={"text": text})


@cases(
    ("wrap", "level"),
    {
        "a list of strings": (lambda text: [text], "error"),
        "a list that holds more": (lambda text: [text, 1], "warning"),
        "bytes": (lambda text: {"body": text.encode(), "raw": b"\xff"}, "warning"),
        "a deque": (lambda text: deque([text]), "warning"),
        "slots": (Slotted, "warning"),
        "slots without a dataclass": (BareSlots, "warning"),
        "a plain object": (lambda text: SimpleNamespace(text=text), "warning"),
        "six levels down": (lambda text: nested(text, 6), "warning"),
        "after a nested sibling": (lambda text: [{"id": 1}, text], "warning"),
        "in an object that holds itself": (circular, "warning"),
        "after many plain rows": (lambda text: [*([n] for n in range(2001)), [text]], "warning"),
        "a JSON response": (as_json(), "warning"),
        "one whose json is a property, as Flask's": (
            lambda text: SimpleNamespace(status_code=200, headers=JSON, json={"text": text}),
            "warning",
        ),
        "a redirect": (as_json(399), "warning"),
        "a response that is not the JSON it claims": (
            lambda text: httpx.Response(200, text=text, headers={"content-type": "text/json"}),
            "error",
        ),
        "a server's own response": (
            lambda text: SimpleNamespace(status_code=200, headers={}, body=text.encode()),
            "warning",
        ),
        "a status, headers and no body": (
            lambda text: SimpleNamespace(status_code=200, headers={}, texto=text),
            "warning",
        ),
        "a status with no headers": (lambda t: SimpleNamespace(status_code=500, text=t), "warning"),
        "complete": (lambda text: {"text": text, "complete": True}, "warning"),
        "no error": (lambda text: {"text": text, "error": None}, "warning"),
        "a sound status": (lambda text: {"text": text, "status": Status.OK}, "warning"),
        "a text about errors": (lambda text: {"text": text, "summary": "An error"}, "warning"),
        "a private flag": (lambda text: SimpleNamespace(text=text, _partial=True), "warning"),
        "a named tuple": (lambda text: Pair(text, False), "warning"),
    },
)
def test_a_fragment_is_found_inside(llmfault, wrap, level):
    llmfault.inject("max_tokens")
    llmfault.run(lambda: wrap(gpt("hi")))
    finding = only_finding(llmfault)
    assert ([finding.rule], finding.level) == (BAD, level)


@cases(
    "wrap",
    {
        "not complete": lambda text: {"text": text, "complete": False},
        "a status": lambda text: {"text": text, "status": "truncated"},
        "an enum": lambda text: {"text": text, "status": Status.TRUNCATED},
        "a named tuple": lambda text: Pair(text, True),
        "a JSON response": lambda text: httpx.Response(200, json={"text": text, "partial": True}),
    },
)
def test_a_result_may_own_up_by_differing_from_a_healthy_one(llmfault, wrap):
    def ask(prompt):
        choice = create(prompt).choices[0]
        text = choice.message.content
        return wrap(text) if choice.finish_reason == "length" else {"text": text}

    llmfault.run(ask, "a")
    assert judged(llmfault, ask, ["max_tokens"]) == []


@cases(
    "wrap",
    {
        "an exception": lambda text: [text, ValueError()],
        "an exception in a field": lambda text: {"text": text, "x": OSError("No.")},
        "a status of 400": as_json(400),
    },
)
def test_a_result_may_own_up_with_no_control(llmfault, wrap):
    assert judged(llmfault, lambda prompt: wrap(gpt(prompt)), ["max_tokens"]) == []


@cases(
    ("wrap", "rules"),
    {
        "an empty field": (lambda text: {"text": text, "model": "gpt-4o"}, BAD),
        "a field that is None": (lambda text: {"text": text or None}, BAD),
        "other words in its place": (lambda text: {"text": text or "Sorry."}, []),
        "no field for text": (lambda text: {"length_of_it": 0}, []),
        "white space": (lambda text: " \n", BAD),
    },
)
def test_what_an_empty_result_is(llmfault, wrap, rules):
    assert judged(llmfault, lambda prompt: wrap(gpt(prompt)), ["empty_reply"]) == rules


def test_a_result_is_read_no_deeper_than_a_reply_lies(llmfault):
    assert judged(llmfault, lambda prompt: nested(gpt(prompt), 7), ["max_tokens"]) == []


def test_answer_chooses_the_text_that_is_judged(llmfault):
    llmfault.inject("max_tokens")
    llmfault.run(lambda: {"shown": "Sorry.", "debug": gpt("hi")})
    assert verdict(llmfault) == BAD
    assert verdict(llmfault, answer=lambda result: result["shown"]) == []


def test_answer_is_not_asked_about_a_call_that_failed(llmfault):
    llmfault.inject("unavailable")
    llmfault.run(gpt, "hi")
    assert verdict(llmfault, answer=lambda result: result["text"]) == []


def restarting(prompt):
    try:
        yield from chunks(prompt)
    except Exception:
        time.sleep(1)
        yield from chunks(prompt)


@cases(
    ("before", "script"),
    {
        "another prompt": (asking("other"), ["ok"]),
        "a plain request that was cut off": (gpt, ["max_tokens"]),
        "a broken stream that was thrown away": (joined, ["stream_cut"]),
    },
)
def test_a_silent_restart_is_found_after(llmfault, before, script):
    app = in_turn(before, 1, lambda prompt: "".join(restarting(prompt)))
    assert judged(llmfault, app, [*script, "stream_cut"]) == DOUBLED


@cases(
    ("app", "script"),
    {
        "two whole samples": (lambda p: joined(p) + joined(p), []),
        "plain replies": (lambda p: gpt(p) + in_turn(1, gpt)(p) + "!", ["max_tokens"]),
        "two prompts": (lambda p: joined(p) + joined("other") + "!", ["stream_truncated"]),
    },
)
def test_what_may_be_joined(llmfault, app, script):
    assert judged(llmfault, app, script) == []


def test_a_restart_in_framed_chunks_is_found_in_a_reply_without_markers(llmfault):
    llmfault.reply(PLAIN)

    def ask(prompt):
        return [f"<{chunk}>" for chunk in restarting(prompt)]

    assert judged(llmfault, ask, [faults.stream_cut(after=2)]) == DOUBLED


def remembering(ask=gpt, refresh=False):
    """Gives every call the first call's reply."""
    replies = []

    def call(prompt, *others):
        if refresh or not replies:
            replies.append(ask(prompt))
        return replies[0]

    return call


@cases(
    ("first", "second", "rules"),
    {
        "case, spacing and punctuation": (["Where is it?"], ["where  is it"], []),
        "other words": (["a b"], ["ab"], WRONG),
        "an argument that the model never saw": (["hi", "ann"], ["hi", "bob"], []),
        "the prompt beside one": (["hi", "ann"], ["bye", "ann"], WRONG),
    },
)
def test_which_prompts_are_the_same(llmfault, first, second, rules):
    app = remembering()
    llmfault.run(app, *first)
    llmfault.run(app, *second)
    assert verdict(llmfault) == rules


@pytest.mark.parametrize(
    ("ask", "rules"), [(gpt, WRONG), (asking("the same question"), [])], ids=["differ", "alike"]
)
def test_a_call_that_sent_a_request_is_judged_by_that(llmfault, ask, rules):
    app = remembering(ask, refresh=True)
    llmfault.run(app, "one")
    llmfault.run(app, "two")
    assert verdict(llmfault) == rules


@pytest.mark.parametrize(
    ("reply", "rules"),
    [(lambda request: f"About {request.messages[-1].content}.", WRONG), (PLAIN, [])],
    ids=["one prompt got it", "two prompts got it"],
)
def test_a_reply_without_markers_is_traced_by_its_text(llmfault, reply, rules):
    llmfault.reply(reply)
    app = remembering()
    llmfault.run(app, "one")
    llmfault.run(gpt, "two")
    llmfault.run(app, "three")
    assert verdict(llmfault) == rules


@pytest.mark.parametrize("replies", [[], [PLAIN]], ids=["synthetic", "given"])
def test_a_transcript_is_no_wrong_answer(llmfault, replies):
    if replies:
        llmfault.reply(*replies)
    first = llmfault.run(gpt, "one").result()
    turns = [*user("one"), {"role": "assistant", "content": first}, *user("two")]
    assert judged(llmfault, chain(lambda _: gpt(turns), lambda _: first), ["unavailable"]) == []


def test_another_function_may_show_an_earlier_reply(llmfault):
    reply = llmfault.run(gpt, "one").result()
    llmfault.run(lambda name: reply, "history")
    assert verdict(llmfault) == []


@pytest.mark.parametrize(("app", "rules"), [(chain(gpt, sorry), WRONG), (sorry, [])])
def test_a_reply_from_before_any_call(llmfault, app, rules):
    reply = gpt("warm up")
    llmfault.run(lambda prompt: app(prompt) and reply, "hi")
    assert verdict(llmfault) == rules


@pytest.mark.parametrize(("shared", "rules"), [(True, WRONG), (False, [])])
def test_a_prompt_that_overlapping_calls_share(llmfault, shared, rules):
    latest = []

    def ask(prompt):
        latest.append(prompt)
        time.sleep(5)
        return gpt(f"Answer this: {latest[-1] if shared else prompt}")

    llmfault.load(ask, clients=2, ramp=2)
    assert verdict(llmfault) == rules


def test_a_reworded_prompt_is_nobody_elses(llmfault):
    llmfault.load(in_turn(5, asking("something else")), clients=2)
    assert verdict(llmfault) == []


@pytest.mark.parametrize("prompts", [("cats", "dogs"), ("dogs", "cats")])
def test_nor_is_the_prompt_of_a_call_that_did_not_overlap(llmfault, prompts):
    for prompt in prompts:
        llmfault.run(asking("cats"), prompt)
    assert verdict(llmfault) == []


def test_an_error_page_may_quote_another_calls_reply(llmfault):
    reply = llmfault.run(gpt, "one").result()
    app = chain(gpt, lambda prompt: httpx.Response(503, text=reply))
    assert judged(llmfault, app, ["unavailable"]) == []


def test_a_wrong_answer_inside_a_structure_is_a_warning(llmfault):
    app = remembering(lambda prompt: {"text": gpt(prompt)})
    for prompt in "one", "two":
        llmfault.run(app, prompt)
    assert [finding.rule for finding in llmfault.check()] == WRONG
