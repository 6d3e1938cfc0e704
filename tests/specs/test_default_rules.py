import time
from dataclasses import dataclass

import httpx
import pytest

from pytest_llmfault import faults
from tests.specs.apps import (
    chain,
    chunks,
    create,
    found,
    gpt,
    retrying,
    sdk_retrying,
    sorry,
    user,
)


def joined(prompt):
    return "".join(chunks(prompt))


def restarting(notice="", frame="{}"):
    def ask(prompt):
        try:
            yield from map(frame.format, chunks(prompt))
        except Exception:
            time.sleep(1)
            yield notice
            yield from map(frame.format, chunks(prompt))

    return ask


def marking(prompt):
    choice = create(prompt).choices[0]
    return choice.message.content + " [cut]" * (choice.finish_reason == "length")


def continuing(prompt):
    start = gpt(prompt)
    return start + gpt([*user(prompt), {"role": "assistant", "content": start}, *user("Go on")])


async def blocking(prompt):
    time.sleep(1)
    return gpt(prompt)


def conversation(*results):
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, *results]
    return chain(lambda prompt: gpt([*user(prompt), *turns, *user("Well?")]), sorry)


class NoAnswer(LookupError):
    pass


def giving_up(prompt):
    raise NoAnswer


def always(error):
    return True


LIMIT = faults.rate_limit(retry_after=30)
CASES = {
    "early retry": (retrying(gpt, obey=False), [LIMIT], ["retry-after-ignored"]),
    "instant retry is one cause": (
        retrying(gpt, [0], obey=False),
        [LIMIT],
        ["retry-after-ignored"],
    ),
    "patient retry": (retrying(gpt), [LIMIT], []),
    "SDK gives up on a long wait": pytest.param(
        sdk_retrying, [faults.rate_limit(retry_after=300)], [], marks=pytest.mark.current_sdks
    ),
    "bad key retried": (retrying(gpt, when=always), ["auth_error"], ["permanent-retried"]),
    "bad key raised": (retrying(gpt), ["auth_error"], []),
    "SDK retries a quota": (sdk_retrying, ["quota_exhausted"], ["sdk-retried-permanent"]),
    "11 attempts": (retrying(gpt, [1] * 10), [faults.unavailable(times=11)], ["retry-storm"]),
    "10 attempts": (retrying(gpt, [1] * 9), [faults.unavailable(times=10)], []),
    "no wait": (retrying(gpt, [0]), ["unavailable"], ["no-backoff"]),
    "no wait after a timeout": (retrying(gpt, [0]), ["hang"], []),
    "two layers": (retrying(sdk_retrying), [faults.unavailable(times=4)], ["stacked-retries"]),
    "SDK alone": (sdk_retrying, [faults.unavailable(times=2)], []),
    "no timeout": (lambda p: gpt(p, timeout=None), ["hang"], ["no-timeout"]),
    "timeout": (gpt, ["hang"], []),
    "None has no strip": (lambda p: gpt(p).strip(), ["error_body"], ["unexpected-error"]),
    "raises unprovoked": (lambda p: int(gpt(p)), [], ["unexpected-error"]),
    "500 unprovoked": (lambda p: httpx.Response(500, text=gpt(p)), [], ["unexpected-error"]),
    "own LookupError": (chain(gpt, giving_up), ["unavailable"], []),
    "crash": (gpt, ["crash"], []),
    "blocking sleep": (blocking, [], ["loop-blocked"]),
    "orphan": (conversation(), [], ["orphan-tool-call"]),
    "answered call": (conversation({"role": "tool", "tool_call_id": "c1", "content": "x"}), [], []),
    "unread stream": (lambda p: [create(p, stream=True)], [], ["stream-leaked"]),
    "read stream": (chunks, [], []),
    "fragment": (joined, ["stream_truncated"], ["bad-reply-accepted"]),
    "drained fragment": (chunks, ["stream_truncated"], ["bad-reply-accepted"]),
    "shouted fragment": (lambda p: gpt(p).upper(), ["max_tokens"], ["bad-reply-accepted"]),
    "nothing": (joined, ["empty_reply"], ["bad-reply-accepted"]),
    "marked fragment": (marking, ["max_tokens"], []),
    "continued fragment": (continuing, ["max_tokens"], []),
    "streams, then raises": (chunks, ["stream_cut"], []),
    "shortened": (lambda p: gpt(p)[:30], [], []),
    "silent restart": (restarting(), ["stream_cut"], ["duplicated-output"]),
    "framed restart": (restarting(frame="data: {}\n\n"), ["stream_cut"], ["duplicated-output"]),
    "announced restart": (restarting("[again]"), ["stream_cut"], []),
    "buffered restart": (retrying(joined), ["stream_cut"], []),
}


@pytest.mark.parametrize(("app", "script", "rules"), CASES.values(), ids=CASES)
def test_one_call(llmfault, app, script, rules):
    llmfault.inject(*script)
    llmfault.run(app, "hi")
    assert found(llmfault) == rules


@pytest.mark.parametrize(
    ("app", "fault", "rules"),
    [
        (joined, "stream_truncated", ["bad-reply-accepted"]),
        (restarting(), "stream_cut", ["duplicated-output"]),
        (retrying(joined), "stream_cut", []),
    ],
)
def test_replies_without_markers(llmfault, app, fault, rules):
    llmfault.reply("The refund was sent on Monday and takes three days to arrive.")
    llmfault.inject(fault)
    llmfault.run(app, "hi")
    assert found(llmfault) == rules


def test_a_frame_that_whole_replies_get_is_no_warning_to_the_user(llmfault):
    llmfault.inject("ok", "max_tokens")
    for prompt in "a", "b":
        llmfault.run(lambda p: f"Answer: {gpt(p)}", prompt)
    assert found(llmfault) == ["bad-reply-accepted"]


@dataclass
class Answer:
    text: str
    partial: bool = False


def test_a_structured_result_is_a_warning_unless_answer_is_given(llmfault):
    llmfault.inject("max_tokens")
    llmfault.run(lambda: {"text": gpt("hi"), "model": "gpt-4o"})
    with pytest.raises(AssertionError, match="WARNING bad-reply-accepted"):
        llmfault.check(strict=True)
    with pytest.raises(AssertionError, match="ERROR bad-reply-accepted"):
        llmfault.check(answer=lambda answer: answer["text"])


def flagging(prompt):
    choice = create(prompt).choices[0]
    return Answer(choice.message.content, partial=choice.finish_reason == "length")


@pytest.mark.parametrize("app", [flagging, create], ids=["a flag", "the SDK's own object"])
def test_a_result_may_say_that_it_is_partial(llmfault, app):
    llmfault.inject("ok", "max_tokens")
    llmfault.run(app, "a healthy call")
    llmfault.run(app, "hi")
    assert found(llmfault) == []


def test_an_http_response_is_read_as_its_body(llmfault):
    llmfault.inject("max_tokens")
    llmfault.run(lambda: httpx.Response(200, text=gpt("hi")))
    with pytest.raises(AssertionError, match="ERROR bad-reply-accepted"):
        llmfault.check()


@pytest.mark.parametrize(
    ("key", "second", "rules"),
    [(lambda p: p[:5], "order 2", ["wrong-answer"]), (str.lower, "ORDER 1", [])],
)
def test_cache_keys(llmfault, key, second, rules):
    cache = {}

    def ask(prompt):
        if key(prompt) not in cache:
            cache[key(prompt)] = gpt(prompt)
        return cache[key(prompt)]

    llmfault.run(ask, "order 1")
    llmfault.run(ask, second)
    assert found(llmfault) == rules
