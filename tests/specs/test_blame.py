"""Each finding says how much harm it does, whose code is at fault, and which line to fix."""

import asyncio
import importlib.util
import linecache
import warnings

import openai
import pytest

from pytest_llmfault import SpecViolation, faults

LIBRARY = """
import asyncio, threading, time
from concurrent.futures import ThreadPoolExecutor
import openai, tenacity

def send(prompt, client=None, **options):
    client = client or openai.OpenAI(max_retries=0, timeout=30)
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options)  # send

def in_a_thread(prompt):
    with ThreadPoolExecutor() as pool:
        return pool.submit(send, prompt).result()

def in_a_task(prompt):
    async def work():
        return await asyncio.ensure_future(asyncio.to_thread(send, prompt))
    return asyncio.run(work())

def with_an_idle_loop(prompt, retries=0):
    for n in range(retries + 1):
        try:
            return send(prompt)
        except openai.APIError:
            if n == retries:
                raise
            time.sleep(9)

def looping(prompt, once):
    for n in range(3):
        try:
            return once(prompt)
        except openai.APIError:  # except
            time.sleep(1)  # wait

def recursing(prompt, once, left=2):
    try:
        return once(prompt)
    except openai.APIError:  # except
        time.sleep(1)  # wait
        return recursing(prompt, once, left - 1) if left else None

@tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_fixed(1))  # decorator
def decorated(prompt):
    return send(prompt)

def swallowing(prompt):
    try:
        return text(prompt)
    except openai.APIError as error:  # except
        return str(error)

def text(prompt):
    return send(prompt).choices[0].message.content

def streamed(prompt):
    chunks, text = send(prompt, stream=True), ""
    for chunk in chunks:  # read
        text += chunk.choices[0].delta.content or ""
    return text

def chatting():
    turns = []
    def ask(prompt):
        turns.extend([{"role": "user", "content": prompt}, turn := {"role": "assistant"}])
        create = openai.OpenAI(max_retries=0).chat.completions.create
        chunks = create(model="gpt-4o", messages=turns[:-1], stream=True)
        for chunk in chunks:  # read
            turn["content"] = chunk.choices[0].delta.content or turn.get("content")
    return ask

def shouting(prompt):
    return text(prompt).upper()  # raise
"""


@pytest.fixture
def library(tmp_path):
    file = tmp_path / "site-packages" / "agentkit.py"
    file.parent.mkdir()
    file.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("agentkit", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def found(llmfault, rule, ask, fault):
    llmfault.run(ask, "Who signs for a parcel?")
    llmfault.inject(fault)
    llmfault.run(ask, "Where is my refund?")
    with pytest.raises(SpecViolation) as raised, warnings.catch_warnings(action="ignore"):
        llmfault.check(strict=True)
    (finding,) = (each for each in raised.value.findings if each.rule == rule)
    return finding, linecache.getline(finding.at.file, finding.at.line), str(raised.value)


@pytest.mark.parametrize("loop", ["looping", "recursing"])
@pytest.mark.parametrize("once", ["send", "in_a_thread", "in_a_task", "with_an_idle_loop"])
@pytest.mark.parametrize(
    ("rule", "fault", "mark"),
    [
        ("permanent-retried", faults.auth_error(), "# except"),
        ("retry-after-ignored", faults.rate_limit(retry_after=30), "# wait"),
    ],
)
def test_a_librarys_retry_is_shown_at_its_own_line(
    llmfault, library, loop, once, rule, fault, mark
):
    def ask(prompt):
        return getattr(library, loop)(prompt, getattr(library, once))

    finding, line, text = found(llmfault, rule, ask, fault)
    assert (finding.impact, finding.owner, finding.at.function) == ("medium", "agentkit", loop)
    assert mark in line
    assert f"At:       agentkit.py:{finding.at.line} in {loop}" in text
    assert "test_blame.py" in text.partition("From:")[2].partition("Fix:")[0]


@pytest.mark.parametrize(
    ("function", "fault", "rule", "impact", "mark"),
    [
        ("decorated", faults.auth_error(), "permanent-retried", "medium", "# decorator"),
        ("swallowing", faults.unavailable(), "error-as-answer", "high", "# except"),
        ("shouting", faults.refusal(), "unexpected-error", "low", "# raise"),
        ("streamed", faults.stream_truncated(), "bad-reply-accepted", "high", "# read"),
        ("text", faults.max_tokens(), "bad-reply-accepted", "medium", "# send"),
        ("text", faults.empty_reply(), "bad-reply-accepted", "low", "# send"),
    ],
)
def test_impact_and_line(llmfault, library, function, fault, rule, impact, mark):
    finding, line, _ = found(llmfault, rule, getattr(library, function), fault)
    assert (finding.impact, finding.owner) == (impact, "agentkit")
    assert mark in line


def test_an_application_that_takes_only_the_text_is_at_fault_itself(llmfault, library):
    def ask(prompt):
        return library.send(prompt).choices[0].message.content

    finding, line, _ = found(llmfault, "bad-reply-accepted", ask, faults.max_tokens())
    assert finding.owner == "application"
    assert "message.content" in line


def test_what_the_sdk_does_by_default_is_low(llmfault, library):
    def ask(prompt):
        return library.send(prompt, openai.OpenAI())

    finding, _, _ = found(llmfault, "sdk-retried-permanent", ask, faults.quota_exhausted())
    assert (finding.impact, finding.owner) == ("low", "sdk")


def test_a_request_from_a_task_of_its_own_has_a_line(llmfault):
    async def ask(prompt):
        async with openai.AsyncOpenAI(timeout=None) as client:
            messages = [{"role": "user", "content": prompt}]
            request = client.chat.completions.create(model="gpt-4o", messages=messages)
            return await asyncio.ensure_future(request)

    finding, line, _ = found(llmfault, "no-timeout", ask, faults.hang())
    assert (finding.impact, finding.owner) == ("high", "application")
    assert "ensure_future" in line


def test_a_half_kept_turn_is_shown_where_its_stream_was_read(llmfault, library):
    ask = library.chatting()
    llmfault.inject(faults.stream_cut(after=0))
    for prompt in ("Where is my refund?", "Who signs for a parcel?"):
        llmfault.run(ask, prompt)
    with pytest.raises(SpecViolation) as raised, warnings.catch_warnings(action="ignore"):
        llmfault.check()
    (at,) = (each.at for each in raised.value.findings if each.rule == "invalid-request")
    assert "# read" in linecache.getline(at.file, at.line)
