"""The baseline, for `check` and `verify`, and for what it shares with the sweep and the audit."""

import json
import shutil
from pathlib import Path

import pytest

USE = "--llmfault-baseline=known.json"
UPDATE = (USE, "--llmfault-update-baseline")
APP = """
import openai

def complete(prompt):
    client = openai.OpenAI(max_retries=0, timeout=30)
    turns = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="gpt-4o", messages=turns).object

def summarize(prompt):
    try:
        return complete(prompt)
    except openai.AuthenticationError:
        return complete(prompt)

def classify(prompt):
    try:
        return complete(prompt)
    except openai.AuthenticationError:
        return complete(prompt)
"""
HEAD = """
import hypothesis, pytest
import app
from pytest_llmfault import SpecViolation, faults, specs

FEW = hypothesis.settings(max_examples=3, database=None)
"""
CHECK = """
def test_{0}(llmfault):
    llmfault.inject("{1}")
    llmfault.run(app.{0}, "Hi")
    llmfault.check()
"""
SUMMARIZE, CLASSIFY = (CHECK.format(name, "auth_error") for name in ("summarize", "classify"))


@pytest.fixture
def run(project):
    def run(tests, *flags, app=APP):
        project.makepyfile(app=app, test_it=HEAD + tests)
        return project.runpytest("-p", "no:cacheprovider", *flags)

    return run


@pytest.fixture
def entries(project):
    return lambda: json.loads((project.path / "known.json").read_text())["findings"]


def test_check_accepts_one_offender_and_not_the_next_behind_the_same_wrapper(run, entries):
    run(SUMMARIZE, USE).assert_outcomes(failed=1)  # A file that is not there accepts nothing.
    assert run(SUMMARIZE, *UPDATE).ret == 0
    assert entries() == [
        {
            "file": "app.py",
            "function": "complete",
            "code": 'return client.chat.completions.create(model="gpt-4o", messages=turns).object',
            "rule": "permanent-retried",
            "found_by": "check",
            "callers": ["app.py::summarize"],
            "faults": ["auth_error"],
            "test": "test_it.py::test_summarize",
        }
    ]
    result = run(SUMMARIZE + CLASSIFY, USE, "--llmfault-markdown=out.md", app="\n\n#" + APP)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["known.json accepted 1 known finding.", "FAILED *test_classify*"])
    summary = Path("out.md").read_text()
    assert "accepted 1 known finding" in summary
    assert "test_summarize" not in summary


def test_an_entry_without_callers_accepts_any_and_stays_so(run, entries, project):
    run(SUMMARIZE, *UPDATE)
    (entry,) = entries()
    del entry["callers"]
    document = {"llmfault_baseline": 2, "findings": [entry]}
    (project.path / "known.json").write_text(json.dumps(document))
    run(SUMMARIZE + CLASSIFY, USE).assert_outcomes(passed=2)
    run(SUMMARIZE + CLASSIFY, *UPDATE)
    assert entries() == [entry]


def test_another_fault_is_new(run):
    wider = APP.replace("AuthenticationError", "APIStatusError")
    run(SUMMARIZE, *UPDATE)
    run(CHECK.format("summarize", "bad_request"), USE, app=wider).assert_outcomes(failed=1)


def test_an_update_drops_only_what_it_has_seen_mended(run, entries):
    run(SUMMARIZE + CLASSIFY, *UPDATE)
    fixed = APP.replace("AuthenticationError", "APITimeoutError")
    result = run(SUMMARIZE + CLASSIFY, USE, "-k", "classify", app=fixed)
    result.stdout.fnmatch_lines(["known.json lists 1 finding that this run no longer shows.*"])
    run(SUMMARIZE + CLASSIFY, *UPDATE, "-k", "classify", app=fixed)
    assert [each["callers"] for each in entries()] == [["app.py::summarize"]]


@pytest.mark.parametrize(
    "test",
    [
        SUMMARIZE.replace(
            "llmfault.check()", "with pytest.raises(SpecViolation): llmfault.check()"
        ),
        "@pytest.mark.xfail" + SUMMARIZE,
    ],
    ids=["raises", "xfail"],
)
def test_a_violation_that_a_test_expects_is_not_written(run, entries, test):
    run(test, *UPDATE).stdout.fnmatch_lines(["It leaves out the findings of 1 test *"])
    assert entries() == []


def test_a_warning_is_accepted_only_where_it_would_fail(run, entries):
    test = """
def test_it(llmfault):
    llmfault.outage("quota_exhausted")
    create = app.openai.OpenAI(timeout=9).chat.completions.create
    llmfault.run(create, model="gpt-4o", messages=[dict(role="user", content="Hi")])
    assert len(llmfault.check(strict={0})) == (not {0})
"""
    assert (run(test.format(False), *UPDATE).ret, entries()) == (0, [])
    run(test.format(True), *UPDATE)
    assert [each["rule"] for each in entries()] == ["sdk-retried-permanent"]
    assert run(test.format(True), USE).ret == 0


@pytest.mark.slow
def test_workers_write_the_same_file(run, entries):
    run(SUMMARIZE + CLASSIFY, *UPDATE)
    alone = entries()
    Path("known.json").unlink()
    assert run(SUMMARIZE + CLASSIFY, *UPDATE, "-n2").ret == 0
    assert entries() == alone


@pytest.mark.slow
def test_verify_finds_a_second_offender_of_a_known_rule(run, entries):
    test = """
def test_policy(llmfault):
    llmfault.verify(lambda: app.ask, prompts=["Hi"], settings=FEW)
"""
    ask = "\ndef ask(prompt):\n    return summarize(prompt), {}('Label: ' + prompt)\n"
    one, two = APP + ask.format("complete"), APP + ask.format("classify")
    assert run(test, *UPDATE, app=one).ret == 0
    assert {each["found_by"] for each in entries()} == {"verify"}
    assert run(test, USE, app=one).ret == 0

    result = run(test + SUMMARIZE, USE, "--llmfault-json=out.json", app=two)
    result.assert_outcomes(failed=2)  # What `verify` found does not excuse a reproduction.
    findings = json.loads(Path("out.json").read_text())["findings"]
    found = [each for each in findings if each["rule"] == "permanent-retried"]
    assert [each["at"]["function"] for each in found] == ["classify", "summarize"]


@pytest.mark.slow
def test_the_sweep_tells_two_offenders_in_one_test_apart(run):
    sweep = "--llmfault-sweep=auth_error"
    test = "def test_it(llmfault):\n    app.summarize('Hi')\n"
    assert run(test, sweep, *UPDATE).ret == 0
    assert run(test, sweep, USE).ret == 0
    result = run(test + "    app.classify('Ho')\n", sweep, USE)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["    At: * in classify"])
    result.stdout.no_fnmatch_line("*At: * in summarize")


@pytest.mark.slow
def test_a_file_of_the_first_release_covers_a_finding_under_its_new_rule(project, entries):
    """Release 0.1.0 wrote the file for this suite, and called the tool loop a retry storm."""
    shutil.copytree(Path(__file__).with_name("baseline-v1"), project.path, dirs_exist_ok=True)
    command = "suite.py", "--llmfault-sweep=tool_loop,refusal"
    project.runpytest(*command).stdout.fnmatch_lines(["*endless-loop*"])
    assert [each["rule"] for each in entries()] == ["retry-storm", "unexpected-error"]
    result = project.runpytest(*command, USE)
    assert result.ret == 0
    result.stdout.no_fnmatch_line("*no longer shows*")
    project.runpytest(*command, *UPDATE).stdout.fnmatch_lines(["*: 0 added, 0 dropped."])
    assert [each["rule"] for each in entries()] == ["endless-loop", "unexpected-error"]
    assert project.runpytest(*command, USE).ret == 0


@pytest.mark.slow
def test_a_test_whose_check_has_a_known_finding_can_be_swept(run):
    tests = """
def test_first(llmfault):
    llmfault.inject("auth_error")
    app.summarize("Hi")
    llmfault.check()

def test_last(): pass
"""
    run(tests, *UPDATE)
    run(tests, USE, "--llmfault-sweep=bad_request").stdout.fnmatch_lines(["1 test swept in *"])


@pytest.mark.slow
def test_a_version_2_file_of_an_earlier_release_accepts_its_findings(project):
    """Release 0.2.0 wrote the file for this suite, and did not mask the URL in one entry."""
    shutil.copytree(Path(__file__).with_name("baseline-v2"), project.path, dirs_exist_ok=True)
    command = "suite.py", "--llmfault-sweep=auth_error"
    result = project.runpytest(*command, USE)
    result.stdout.fnmatch_lines(["known.json accepted 2 known findings."])
    assert result.ret == 0
    project.runpytest(*command, *UPDATE).stdout.fnmatch_lines(["*: 0 added, 0 dropped."])
