"""A fragment is found however it is joined to other replies, unless a notice comes with it."""

import json

import openai
import pytest

from pytest_llmfault import faults
from tests.specs.apps import chunks, create, found, gpt, user
from tests.specs.edges.support import cases, only_finding

BAD = ["bad-reply-accepted"]
PLAIN = "The refund was sent on Monday and takes three days to arrive."

JOINS = {
    "new lines": lambda prompt, parts: "\n".join(parts),
    "rules": lambda prompt, parts: "\n---\n".join(parts),
    "words": lambda prompt, parts: " and then ".join(parts),
    "headings": lambda prompt, parts: "".join(f"## Part {n}\n{p}\n" for n, p in enumerate(parts)),
    "the prompt": lambda prompt, parts: f"You asked {prompt}. <p>{'</p><p>'.join(parts)}</p> Bye.",
    "JSON": lambda prompt, parts: json.dumps({"parts": parts}),
    "a field": lambda prompt, parts: {"about": prompt, "text": " | ".join(parts), "parts": 3},
}
SCRIPTS = {
    "all": [faults.max_tokens(times=3)],
    "first": ["max_tokens"],
    "middle": ["ok", "max_tokens"],
    "last": ["ok", "ok", "max_tokens"],
}


def in_parts(join, ask=gpt):
    return lambda prompt: join(prompt, [ask(f"Part {n}: {prompt}") for n in range(3)])


def run_after_a_control(llmfault, app, script):
    with llmfault.control():
        llmfault.run(app, "Where is my order?")
    llmfault.inject(*script)
    llmfault.run(app, "Where is my refund?")


def with_notice(prompt):
    choice = create(prompt).choices[0]
    return choice.message.content + ("..." if choice.finish_reason == "length" else "")


@cases("script", SCRIPTS)
@cases("join", JOINS)
def test_a_fragment_among_other_replies(llmfault, join, script):
    run_after_a_control(llmfault, in_parts(join), script)
    finding = only_finding(llmfault)
    assert ([finding.rule], finding.level) == (BAD, "error")


@cases("script", SCRIPTS)
@cases("join", JOINS)
def test_a_notice_after_each_fragment(llmfault, join, script):
    run_after_a_control(llmfault, in_parts(join, with_notice), script)
    assert found(llmfault) == []


@cases("script", SCRIPTS)
@pytest.mark.parametrize(("ask", "rules"), [(gpt, BAD), (with_notice, [])])
def test_with_no_control(llmfault, ask, rules, script):
    llmfault.inject(*script)
    llmfault.run(in_parts(JOINS["new lines"], ask), "Hi")
    assert found(llmfault) == rules


def test_with_no_control_punctuation_is_a_joint(llmfault):
    llmfault.inject(*SCRIPTS["all"])
    llmfault.run(in_parts(JOINS["rules"]), "Hi")
    assert found(llmfault) == BAD


@pytest.mark.parametrize(("ask", "rules"), [(gpt, BAD), (with_notice, [])])
def test_replies_without_markers(llmfault, ask, rules):
    llmfault.reply(lambda request: PLAIN)
    run_after_a_control(llmfault, in_parts(JOINS["headings"], ask), SCRIPTS["middle"])
    assert found(llmfault) == rules


def test_streams_that_follow_one_another(llmfault):
    def ask(prompt):
        for number in range(2):
            yield from (f"data: {chunk}\n\n" for chunk in chunks(f"Part {number}: {prompt}"))

    run_after_a_control(llmfault, ask, [faults.stream_truncated(after=2)])
    assert found(llmfault) == BAD


def test_a_fragment_that_was_replaced_is_not_found_in_the_whole_reply(llmfault):
    def until_whole(prompt):
        while (choice := create(prompt).choices[0]).finish_reason == "length":
            prompt += " Be brief."
        return choice.message.content

    llmfault.reply(lambda request: PLAIN)
    run_after_a_control(llmfault, in_parts(JOINS["new lines"], until_whole), ["max_tokens"])
    assert found(llmfault) == []


def test_a_fragment_that_is_continued_from_its_last_words(llmfault):
    def ask(prompt):
        start = gpt(prompt)
        return start + gpt(user(f"Go on from: {start[-25:]}"))

    llmfault.reply(PLAIN, "It is on its way.")
    llmfault.inject("max_tokens")
    llmfault.run(ask, "Hi")
    assert found(llmfault) == []


@pytest.mark.current_sdks
def test_a_fragment_that_is_continued_by_its_id(llmfault):
    def ask(prompt):
        respond = openai.OpenAI(timeout=30).responses.create
        start = respond(model="gpt-4o", input=prompt)
        rest = respond(model="gpt-4o", input="Go on.", previous_response_id=start.id)
        return start.output_text + rest.output_text

    llmfault.inject("max_tokens")
    llmfault.run(ask, "Hi")
    assert found(llmfault) == []
