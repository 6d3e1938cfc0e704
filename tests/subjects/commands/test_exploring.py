"""Commands under `verify` and the audit, and the tests that those print."""

import json
import os
import re
import shutil
from textwrap import dedent

import pytest

from pytest_llmfault import HarnessError, LLMFault, SpecViolation, apps
from pytest_llmfault._cli import main
from pytest_llmfault._subjects import served
from pytest_llmfault._subjects.commands import preloading
from pytest_llmfault._subjects.commands.command_lines import python_line
from tests.explorer.pasting import QUICK, reproductions, run_pasted
from tests.workspace.support import require_overlay

SUMMARY = """
import sys, openai
from asking import chat
try:
    reply = chat(sys.argv[1])
except openai.APIError:
    sys.exit(3)
open("last.txt", "w").write(reply or "")
print(reply)
"""
CURL = r"""
#!/bin/sh
curl -sf "$OPENAI_BASE_URL/chat/completions" -H "content-type: application/json" -o reply.json \
  -d "{\"model\": \"gpt-4o\", \"messages\": [{\"role\": \"user\", \"content\": \"$(cat)\"}]}" ||
  exit 3
sed -n 's/.*"content": *"\([^"]*\)".*/\1/p' reply.json
"""
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


def audit(capfd, *words):
    status = main(["audit", *words])
    output, errors = capfd.readouterr()
    return status, output, " ".join((output + errors).split())


def assert_the_printed_test_fails(output):
    test = dedent(re.search(r"(?ms)^    def test_bad_reply_accepted.*?check\(.*?\)$", output)[0])
    before = sorted(os.listdir())
    with pytest.raises(SpecViolation, match="bad-reply-accepted"):
        run_pasted(f"from pytest_llmfault import apps, faults\n{test}")
    assert set(os.listdir()) - {"__pycache__"} <= set(before)


@pytest.mark.slow
def test_the_audit_of_a_script(write, capfd):
    words = "--only", "max_tokens,auth_error", "--", "python", write(SUMMARY), "{prompt}"
    status, output, text = audit(capfd, *words)
    assert (status, os.path.exists("last.txt")) == (1, False)
    assert "1 of 1 error handler" in text
    assert "0 s exits with 3" in text
    assert_the_printed_test_fails(output)


@pytest.mark.slow
def test_a_call_that_is_slow_under_one_fault_does_not_end_the_audit(write, capfd, monkeypatch):
    monkeypatch.setattr("pytest_llmfault._simulation.forking.children.PATIENCE", 0.1)
    monkeypatch.setattr("pytest_llmfault._simulation.forking.children._TIMES_LONGEST", 0)
    slow = SUMMARY.replace("sys.exit(3)", "__import__('subprocess').run(['sleep', '0.5']); exit(3)")
    words = "--allow-subprocess", "--only", "auth_error", "--", "python", write(slow), "Hi"
    status, _, text = audit(capfd, *words)
    assert (status, "1 of 1 error handler" in text) == (0, True), text


@pytest.mark.slow
def test_verify_takes_a_command(llmfault, write):
    command = apps.command(
        "python", write("from asking import chat; print(chat().missing)"), "One input"
    )
    with pytest.raises(SpecViolation) as caught:
        llmfault.verify(command, budget=10, settings=QUICK)
    with pytest.raises(SpecViolation, match="unexpected-error"):
        run_pasted(reproductions(caught.value)["unexpected-error"])


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import sys; sys.exit('Give a file')", "exited with 1, and printed 'Give a file'"),
        ("print('No author is set\\n\\nSee --help'); exit(1)", "with: No author is set See --help"),
        ("print('Nothing to do')", "sent no request to a model. It exited with 0"),
        ("len(1)", "exited with 1 on TypeError"),
        ("input()", "Give it some with --stdin TEXT"),
    ],
)
def test_a_command_that_does_not_work_with_no_fault(write, capfd, source, said):
    status, _, text = audit(capfd, "--", "python", write(source))
    assert (status, said in text) == (2, True), text
    assert "--args" not in text


@pytest.mark.slow
@needs_curl
def test_the_audit_of_any_other_command(write, capfd, monkeypatch):
    require_overlay()
    monkeypatch.setattr(served, "CALL_LIMIT", 1)
    options = "--only", "max_tokens,auth_error,hang", "--json", "r.json", "--stdin", "{prompt}"
    status, output, text = audit(capfd, *options, "--", f"./{write(CURL, 'ask')}")
    assert (status, os.path.exists("reply.json")) == (1, False)
    assert "Error handlers cannot be seen through the server" in text
    assert re.search(r"auth_error 1 \d s exits with 3", text)
    assert "Not judged: the calls that were still going 1 s after hang" in text
    with open("r.json") as report:
        assert json.load(report)["reach"]["stages"]
    assert_the_printed_test_fails(output)


@needs_curl
def test_without_an_overlay_another_command_must_be_allowed(write, monkeypatch):
    monkeypatch.setattr("pytest_llmfault._workspace.overlay.mount_over", lambda *_, **__: {})
    command = apps.command(f"./{write(CURL, 'ask')}", stdin="Hi")
    with pytest.raises(HarnessError, match="allow_subprocess=True"), LLMFault(), command():
        pass
    with LLMFault() as llmfault:
        llmfault.confine(allow_subprocess=True)
        with command() as ask:
            assert ask().stdout.startswith("Simulated reply")


@pytest.mark.parametrize(
    ("source", "is_preloaded"),
    [
        ("import json; TABLE = json.loads('[1]')", True),
        ("import sys; FIRST = sys.argv[1:]", False),
        ("import os; HAS_STATE = os.path.exists('state.json')", False),
        ("try: STATE = open('state.json').read()\nexcept: STATE = ''", False),
        ("open('made', 'w').close()", False),
        ("print('Hello')", False),
        ("import time; STARTED = time.time()", False),
        ("import uuid; RUN = uuid.uuid4()", False),
        ("import atexit; atexit.register(print)", False),
        ("import asking; asking.chat()", False),
    ],
)
def test_only_imports_that_are_alike_in_each_call_are_done_ahead(
    llmfault, write, monkeypatch, source, is_preloaded
):
    monkeypatch.setattr(preloading, "_WORTHWHILE", 0)
    monkeypatch.setattr(preloading, "_preloaded", {})
    write(source, "tool.py")
    preloading.preload(python_line(["python", write("import tool")]), llmfault._simulation.provider)
    (found,) = preloading._preloaded.values()
    assert ("tool" in found.modules) == is_preloaded
    assert not os.path.exists("made")
    assert not llmfault.history.attempts
