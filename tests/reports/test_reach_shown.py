"""Reach in the audit, in `verify` and in the reports, and the flags that require a share of it."""

import json
import sys
from pathlib import Path

import pytest

from pytest_llmfault._cli import main
from pytest_llmfault._reports.markdown import to_markdown
from pytest_llmfault._reports.page import to_html

APP = """
import openai

def ask(prompt):
    create = openai.OpenAI(timeout=30, max_retries=0).chat.completions.create
    try:
        reply = create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])
    except openai.APIError:
        raise
    except ZeroDivisionError:
        raise
    return RESULT

def make_app():
    return ask
"""
ANSWERING = APP.replace("RESULT", "reply.choices[0].message.content")
HALF = "Reached 1 stage and 1 of 2 error handlers."
MISSED = "Not reached: except ZeroDivisionError at app.py:9."
NO_REPLY = "no reply was seen to reach the result"


@pytest.fixture
def audit(project, monkeypatch, capfd):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(source, *arguments):
        project.makepyfile(app=source)
        sys.modules.pop("app", None)
        return main(["audit", "app:make_app", *arguments]), *capfd.readouterr()

    return run


def test_the_audit_begins_with_its_reach_and_every_file_has_it(audit):
    files = "--json", "r.json", "--html", "r.html", "--markdown", "r.md"
    _, out, err = audit(ANSWERING, *files)
    assert out.splitlines()[:2] == [HALF, f"  {MISSED}"]
    assert NO_REPLY not in out + err
    reach = json.loads(Path("r.json").read_text())["reach"]
    assert [(s["file"], s["line"], s["model"]) for s in reach["stages"]] == [
        ("app.py", 6, "gpt-4o")
    ]
    assert [(h["file"], h["line"], h["reached"]) for h in reach["handlers"]] == [
        ("app.py", 7, True),
        ("app.py", 9, False),
    ]
    for file in ("r.html", "r.md"):
        shown = Path(file).read_text(encoding="utf-8").partition("<script")[0]
        assert HALF in shown
        assert "except openai.APIError" in shown  # Only the table names one that was reached.


def test_an_audit_below_the_share_fails_and_a_dead_end_is_told_first(audit):
    source = APP.replace("RESULT", "'Nothing found.'")
    status, out, err = audit(source, "--min-reach", "50.5", "--fail-on", "high", "--json", "r.json")
    shortfall = "The run reached 50% of the error handlers, and --min-reach asks for 50.5%."
    assert (status, out.splitlines()[-1]) == (1, shortfall)
    document = json.loads(Path("r.json").read_text())
    assert (document["notes"], document["summary"]["distinct"]["high"]) == ([shortfall], 0)
    assert err.index(NO_REPLY) < err.index("Trying every fault")
    assert NO_REPLY in out


def test_an_audit_at_the_share_passes_and_a_file_is_no_dead_end(audit):
    source = APP.replace("RESULT", "__import__('pathlib').Path('out').write_text(str(reply))")
    status, out, err = audit(source, "--min-reach", "50", "--fail-on", "high")
    assert status == 0
    assert NO_REPLY not in out + err


BAD_SHARES = ["-1", "100.1", "nan", "inf", "half", ""]


@pytest.mark.parametrize("share", BAD_SHARES)
def test_the_audit_refuses_a_share_that_is_none(share, capsys):
    try:
        status = main(["audit", "app:make_app", f"--min-reach={share}"])
    except SystemExit as error:
        status = error.code
    assert status == 2
    assert "must be a number from 0 to 100" in capsys.readouterr().err


@pytest.mark.parametrize("share", BAD_SHARES)
def test_pytest_refuses_a_share_that_is_none(project, share):
    result = project.runpytest(f"--llmfault-min-reach={share}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*--llmfault-min-reach*must be a number from 0 to 100*"])


VERIFYING = """
import hypothesis
import app
from pytest_llmfault import Reach

def test_it(llmfault):
    settings = hypothesis.settings(max_examples=1, database=None, phases=["generate"])
    try:
        coverage = llmfault.verify(app.make_app, settings=settings, ignore=["unexpected-error"])
    except KeyError:
        raise
    assert isinstance(coverage.reach, Reach)
    print(coverage)
"""
QUIET = APP.replace("RESULT", "None")


def test_verify_returns_its_reach_and_the_report_has_it(project):
    project.makepyfile(app=QUIET, test_it=VERIFYING)
    result = project.runpytest("-s", "--llmfault-min-reach=50", "--llmfault-json=r.json")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*Verified in *", HALF, f"  {MISSED}"])
    document = json.loads(Path("r.json").read_text())
    assert [each["reached"] for each in document["reach"]["handlers"]] == [True, False]


def test_verify_fails_below_the_share(project):
    project.makepyfile(app=QUIET, test_it=VERIFYING)
    result = project.runpytest("--llmfault-min-reach=51")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E *NotExercised: The run reached 50% *", f"E *{MISSED}"])


def test_a_failing_verify_shows_its_reach_and_then_its_findings(project):
    leaking = ANSWERING.replace("APIError:\n        raise", "APIError as e:\n        return str(e)")
    project.makepyfile(app=leaking, test_it=VERIFYING)
    result = project.runpytest("--llmfault-min-reach=51")
    result.stdout.fnmatch_lines(["E *SpecViolation*", f"E *{HALF}", f"E *{MISSED}", "E *ERROR*"])


def test_a_report_from_before_reach_still_opens():
    document = json.loads(Path(__file__).with_name("report-v1.json").read_text(encoding="utf-8"))
    document.pop("reach", None)
    assert "Reached" not in to_markdown(document) + to_html(document).partition("<script")[0]
