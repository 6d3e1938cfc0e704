"""What the audit reports first, what it folds, and which options change that."""

import os
import re

import pytest

from pytest_llmfault._audit import progress
from tests.audit.test_command import CAREFUL, CLIENT, NAIVE, code_in

pytestmark = pytest.mark.slow

SWALLOWING = CAREFUL.replace(
    'except Exception:\n        return "Sorry."', "except Exception as e:\n        return str(e)"
)
# It retries around the SDK's own retries. Each test fills in the rest.
AROUND_THE_SDK = """
import asyncio, time, openai

def make_app():
    client = openai.OpenAI(timeout=60)
    def once(prompt):
        messages = [{{"role": "user", "content": prompt}}]
        return client.chat.completions.create(model="gpt-4o", messages=messages)
    def ask(prompt):
        start = time.monotonic()
        for n in range(4):
            try:
                return asyncio.run(asyncio.to_thread(once, prompt))
            except {caught}:
                if n == 3 or {too_late}:
                    raise
                {wait}
    return ask
"""


def assert_pasted_policy_breaks_only_what_it_says(output, project):
    said = re.search(r"it fails with ([^.]*)\.", " ".join(output.split()))
    project.makepyfile(test_pasted=code_in(output, "Inferred policy"))
    result = project.runpytest("test_pasted.py")
    result.assert_outcomes(failed=1)
    broken = re.search(r"broken in \d+ scenarios: (.*)", result.stdout.str())
    assert set(broken[1].split(", ")) == set(re.split(", | and ", said[1]))


@pytest.mark.parametrize(
    ("source", "options", "status"),
    [
        (NAIVE, ["--fail-on", "high"], 0),
        (NAIVE, ["--fail-on", "medium"], 1),
        (SWALLOWING, [], 0),
        (SWALLOWING, ["--fail-on", "high"], 1),
    ],
    ids=["below", "reached", "a warning", "a high warning"],
)
def test_fail_on(audit, source, options, status):
    assert audit(source, *options)[0] == status


def test_one_careless_loop_is_one_finding(audit, project):
    source = AROUND_THE_SDK.format(caught="openai.APIError", too_late=False, wait="pass")
    _, output, _ = audit(source, "--policy")
    assert re.findall(r"^medium +(.*)", output, re.M) == ["retry-storm at app.py:13 in ask"]
    also = re.findall(r"This line breaks (\S+) too", output)
    assert {"permanent-retried", "retry-after-ignored", "no-backoff"} <= set(also)
    assert_pasted_policy_breaks_only_what_it_says(output, project)


@pytest.mark.parametrize("compared", [">=", ">"])
def test_a_deadline_around_the_sdk_is_inferred(audit, project, compared):
    source = AROUND_THE_SDK.format(
        caught="(openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError)",
        too_late=f"time.monotonic() - start {compared} 60",
        wait="time.sleep(4 * 2**n)",
    )
    _, output, _ = audit(source, "--policy")
    printed = re.search(r"max_attempts=12, waits=\[4, 8, 16\], deadline=\((\d+), (\d+)\)", output)
    assert 58 <= int(printed[1]) <= 60 <= int(printed[2]) <= 60 + 16 + 2
    if compared == ">=":
        assert_pasted_policy_breaks_only_what_it_says(output, project)


def test_a_status_that_its_like_do_not_share_is_found(audit):
    listing = """
import time
def make_app():
    def retrying(prompt):
        try:
            return complete(prompt)
        except openai.APIStatusError as error:
            if error.status_code not in (500, 502, 503):
                raise
            time.sleep(100)
            return complete(prompt)
    return retrying
"""
    assert "medium  transient-unhandled at app.py:" in audit(CLIENT + listing)[1]


LABELLED = """
def make_app():
    def labelled(prompt):
        text = ask(prompt)
        return {"parts": [text], "meta": {"mode": "static" if text == "Sorry." else "full"}}
    return labelled

def text_of(result):
    return result["parts"][0]
"""


@pytest.mark.parametrize(
    ("answer", "printed"),
    [("parts.0", "lambda result: result['parts'][0]"), ("app:text_of", "text_of")],
)
def test_answer_and_tier_reach_the_table_and_the_policy(audit, project, answer, printed):
    status, output, _ = audit(
        CAREFUL + LABELLED, "--policy", "--answer", answer, "--tier", "meta.mode"
    )
    assert status == 0
    assert "(tier static)" in " ".join(output.split())
    assert f"answer={printed}," in output
    assert "tier=lambda result: result['meta']['mode']" in output
    project.makepyfile(test_pasted=code_in(output, "Inferred policy"))
    project.runpytest("test_pasted.py").assert_outcomes(passed=1)


def test_a_field_that_the_result_lacks_is_refused(audit):
    status, _, errors = audit(CAREFUL + LABELLED, "--tier", "meta.tier")
    assert (status, "--tier cannot read a healthy result" in errors) == (2, True)


OPTIONAL_KEY = """
import os
if os.getenv("OPENROUTER_API_KEY"):
    client.base_url = "https://openrouter.ai/api/v1"
"""


def test_an_optional_key_is_left_unset(audit, monkeypatch):
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    _, output, _ = audit(CAREFUL + OPTIONAL_KEY, "--policy")
    assert "When openai/gpt-4o fails" in output
    assert "monkeypatch.delenv('OPENROUTER_API_KEY', raising=False)" in output


def test_a_key_that_the_user_has_set_stays(audit, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "one-of-my-own")
    assert "When openrouter/gpt-4o fails" in audit(CAREFUL + OPTIONAL_KEY)[1]


def test_a_fallback_does_not_make_the_first_models_key_optional(audit, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    source = """
import os, anthropic, openai

def make_app():
    def ask(prompt):
        messages = [{"role": "user", "content": prompt}]
        try:
            first = openai.OpenAI(api_key=os.getenv("OPENAI_API_KEY"), max_retries=0)
            return first.chat.completions.create(model="gpt-4o", messages=messages)
        except Exception:
            second = anthropic.Anthropic(max_retries=0)
            return second.messages.create(model="claude", max_tokens=9, messages=messages)
    return ask
"""
    assert "When openai/gpt-4o fails" in audit(source)[1]


def test_a_key_that_is_needed_is_filled_in_whatever_its_name(audit):
    status, output, _ = audit(
        CAREFUL + 'import os\nclient.api_key = os.environ["ACME_API_KEY"]', "--policy"
    )
    assert status == 0
    assert "monkeypatch.setenv('ACME_API_KEY'" in output
    assert "ACME_API_KEY" not in os.environ


def test_a_slow_phase_says_why_once(audit, monkeypatch):
    monkeypatch.setattr(progress, "SLOW_PHASE", 0)
    assert audit(CAREFUL)[2].count("This is slow because ") == 1


def test_a_request_that_is_always_refused_is_a_finding_and_the_audit_goes_on(audit):
    source = NAIVE.replace('model="gpt-4o"', 'model="gpt-5-mini"').replace(
        "=messages)", "=messages, temperature=0.1)"
    )
    status, output, _ = audit(source)
    assert status == 1
    assert re.findall(r"^(?:high|medium) +(\S+)", output, re.M) == [
        "invalid-request",
        "bad-reply-accepted",
    ]
