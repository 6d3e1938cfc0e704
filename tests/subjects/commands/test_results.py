"""How the rules read an exit status, two streams and the files that were written."""

from textwrap import dedent

import pytest

from pytest_llmfault import SpecViolation, apps, faults

HEAD = """
import sys
from asking import request

def streamed(show):
    text, finish = "", None
    for chunk in request(sys.argv[1], stream=True):
        for choice in chunk.choices:
            show(choice.delta.content or "")
            text, finish = text + (choice.delta.content or ""), choice.finish_reason
    return text, finish == "stop"

def printing(part): print(part, end="")
def silent(part): pass
def log(text): print(text, file=open("log", "a"))
"""
ACCEPTED, DOUBLED = ["bad-reply-accepted"], ["duplicated-output"]
CASES = {
    "half a reply": ("streamed(printing)", ACCEPTED),
    "half a reply, and a log": ("log(streamed(printing))", ACCEPTED),
    "half a reply, and the usual remark": (
        "print('Asking', file=sys.stderr); streamed(printing)",
        ACCEPTED,
    ),
    "half a reply in a file": ("open('out', 'w').write(streamed(silent)[0])", ACCEPTED),
    "a silent restart": ("streamed(printing)[1] or streamed(printing)", DOUBLED),
    "a status": ("sys.exit(not streamed(printing)[1])", []),
    "a warning": ("streamed(printing)[1] or print('Cut off', file=sys.stderr)", []),
    "a warning that quotes it": (
        "text, ok = streamed(printing)\nif not ok: print('Only', text, file=sys.stderr)",
        [],
    ),
    "an error after the text": ("streamed(printing)[1] or print(' [connection lost]')", []),
    "an error with status 0": ("text, ok = streamed(silent); print(text if ok else 'Error')", []),
    "a restart with a notice": (
        "if not streamed(printing)[1]: print('Again', file=sys.stderr); streamed(printing)",
        [],
    ),
    "a fragment in a log": (
        "text, ok = streamed(log); print(text if ok else streamed(log)[0])",
        [],
    ),
    "a fragment in a log, and an error": (
        "text, ok = streamed(silent); log(text); print(text if ok else 'Sorry')",
        [],
    ),
    "a fragment in a log beside the output file": (
        "text, ok = streamed(log); open('out', 'w').write(text if ok else streamed(log)[0])",
        [],
    ),
    "a file and a notice": (
        "text, ok = streamed(silent); open('out', 'w').write(text); print(ok or 'Partial')",
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stream_that_ends_early(llmfault, write, name):
    source, expected = CASES[name]
    command = apps.command("python", write(HEAD + dedent(source)), "{prompt}")
    with llmfault.control(), command() as ask:
        llmfault.run(ask, "Why?")
    llmfault.inject(faults.stream_truncated())
    with command() as ask:
        llmfault.run(ask, "Why?")
    try:
        found = llmfault.check(strict=True)
    except SpecViolation as violation:
        found = violation.findings
    assert [finding.rule for finding in found] == expected


def test_a_history_on_disk_is_no_answer_to_another_prompt(llmfault, write):
    source = """
try:
    text = streamed(silent)[0]
except Exception:
    text = "Failed"
log(text)
print(text)
"""
    llmfault.inject(faults.ok(), faults.bad_request())
    with apps.command("python", write(HEAD + source), "{prompt}")() as ask:
        llmfault.run(ask, "First?")
        assert "Simulated reply" in "".join(llmfault.run(ask, "Second?").value.files.values())
    assert llmfault.check() == []
