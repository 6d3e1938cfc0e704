"""The flags, the reports, and the sample suite."""

import json
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

MIXED = """
def test_bug(): app.shout()
def test_fine(): app.ask()
def test_plain(): pass
@pytest.mark.llm_faults(virtual_time=False)
def test_left_out(): app.ask()
"""


def summary(result):
    return result.stdout.str().partition("= llmfault sweep =")[2].partition("short test summ")[0]


def swept_in_report(project):
    """Without the test that runs in real time, which never repeats."""
    report = json.loads((project.path / "report.json").read_text())
    return report | {"tests": [test for test in report["tests"] if "sweep" in test["id"]]}


def cases(path):
    return sorted(
        (
            case.get("classname"),
            case.get("name"),
            [child.tag for child in case if child.tag != "properties"],
            {each.get("name"): each.get("value") for each in case.iter("property")},
        )
        for case in ElementTree.parse(path).iter("testcase")
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--llmfault-sweep", "test_it.py"], "*Put the path first: pytest test_it.py --llmf*"),
        (["--llmfault-sweep", "test_it.py::test_bug"], "*took the path*"),
        (["--llmfault-sweep", "transient"], "*took the path 'transient'*"),
        (["--llmfault-sweep=rate_limt"], "*Did you mean 'rate_limit'?"),
        (["--llmfault-sweep="], "*Unknown fault kind ''*"),
        (["--llmfault-sweep", "--llmfault-min-swept=101"], "*must be from 0 to 100."),
        (["--llmfault-sweep", "--llmfault-fail-on=hihg"], "*invalid choice: 'hihg'*"),
        (["--llmfault-sweep=crash"], "*'crash' cannot be swept*"),
        (["--llmfault-sweep", "--llmfault-update-baseline"], "*needs*--llmfault-baseline=FILE."),
        (["--llmfault-sweep", "--llmfault-baseline=b.json"], "*b.json*does not exist*"),
    ],
)
def test_bad_flags(project, write, args, message):
    write(MIXED)
    project.mkdir("transient")
    result = project.runpytest(*args)
    result.stderr.fnmatch_lines([message])
    assert result.ret == pytest.ExitCode.USAGE_ERROR


def test_a_sweep_of_nothing_does_not_pass(sweep):
    result = sweep("def test_it(): pass", "all")
    result.stdout.fnmatch_lines(["Nothing was swept*"])
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.mark.parametrize(("impact", "failed"), [("low", 2), ("medium", 1), ("high", 0)])
def test_only_a_finding_of_the_chosen_impact_fails(sweep, impact, failed):
    tests = "def test_low(): app.crash()\ndef test_medium(): app.ask()"
    app = "def crash(): return len(ask())"
    result = sweep(tests, "refusal,max_tokens", f"--llmfault-fail-on={impact}", app=app)
    result.assert_outcomes(passed=2, failed=failed)
    assert result.ret == bool(failed)
    assert summary(result).index("bad-reply-accepted") < summary(result).index("unexpected-error")


LEFT_OUT = """
seen = set()
def test_fine(): app.ask()
@pytest.mark.parametrize("n", range(3))
def test_once(n):
    app.ask()
    assert n not in seen, "again"
    seen.add(n)
"""


def test_what_was_left_out_shows_its_line_and_can_fail_the_run(sweep, monkeypatch):
    monkeypatch.setattr("pytest_llmfault._sweep.text._MAX_NAMED", 2)
    result = sweep(LEFT_OUT, "auth_error", "--llmfault-min-swept=25")
    result.stdout.fnmatch_lines(
        [
            '    It failed at test_it.py:*: assert n not in seen, "again"',
            "  Add -v to see the whole list of 3.",
            "The sweep included 1 of the 4 passing tests that asked a model (25%).",
        ]
    )
    assert result.ret == 0
    result = sweep(LEFT_OUT, "auth_error", "--llmfault-min-swept=26", "-v")
    assert summary(result).count("It failed at") == 3
    assert "The run fails, because --llmfault-min-swept asks for 26%." in summary(result)
    assert result.ret == 1


def test_collecting_is_not_sweeping(sweep):
    assert sweep(MIXED, "all", "--collect-only").ret == 0


@pytest.mark.slow
def test_progress_junit_and_the_command_to_rerun(sweep, project):
    result = sweep(MIXED, "refusal,permanent", "-v", "--junitxml=out.xml")
    result.stdout.fnmatch_lines(["*::llmfault-sweep::test_fine SWEPT*", "*NOT SWEPT*100%*"])
    reason = "it runs in real time, in which one hang takes minutes"
    assert [case[1:] for case in cases(project.path / "out.xml") if "sweep" in case[0]] == [
        ("test_bug", ["failure"], {"llmfault_failed_cleanly": "10", "llmfault_finding": "2"}),
        ("test_fine", [], {"llmfault_failed_cleanly": "10", "llmfault_survived": "2"}),
        ("test_left_out", ["skipped"], {"llmfault_shortfall": reason}),
    ]
    command = summary(result).partition("Rerun:")[2].splitlines()[0]
    again = project.runpytest(*shlex.split(command)[1:])
    again.stdout.fnmatch_lines(["1 test swept in 2 runs: 2 with a finding."])


def test_the_command_to_rerun_works_without_a_key_in_a_parameter(sweep):
    tests = "@pytest.mark.parametrize('p', ['sk-' + 'a1' * 12])\ndef test_it(p): app.shout(p)"
    result = sweep(tests, "refusal", "-v")
    assert "Rerun:  pytest test_it.py::test_it --llmfault-sweep=refusal" in summary(result)


def test_exitfirst_stops_the_sweep(sweep):
    result = sweep(MIXED, "refusal", "-x")
    result.stdout.fnmatch_lines(["The sweep was cut short, with 2 tests to go."])
    assert result.ret == 1


@pytest.mark.slow
def test_xdist_gives_the_same(project, write):
    write(MIXED)
    flags = "--llmfault-sweep=refusal,permanent", "--llmfault-json=report.json"
    alone = project.runpytest(*flags, "--junitxml=alone.xml")
    report = swept_in_report(project)
    shared = project.runpytest_subprocess(*flags, "--junitxml=shared.xml", "-n2")
    assert swept_in_report(project) == report
    assert "unexpected-error" in summary(alone)
    assert summary(shared).replace("shared.xml", "alone.xml") == summary(alone)
    assert cases(project.path / "shared.xml") == cases(project.path / "alone.xml")
    assert shared.ret == alone.ret == 1


@pytest.mark.slow
def test_the_command_to_rerun_leaves_out_xdists_group(project, write):
    write("@pytest.mark.xdist_group('db')\ndef test_bug(): app.shout()")
    result = project.runpytest_subprocess(
        "--llmfault-sweep=refusal", "-n1", "--dist=loadgroup", "-v"
    )
    assert "Rerun:  pytest test_it.py::test_bug --llmfault-sweep=refusal" in summary(result)
    assert "cut short" not in summary(result)


@pytest.mark.slow
def test_the_sample_suite(project):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "sweep_suite", project.path / "suite")
    result = project.runpytest("suite/test_tutorial.py", "--llmfault-sweep")
    result.stdout.fnmatch_lines(
        [
            "*tutorial_agent.py:* in ask_openai: permanent-retried, in 2 tests",
            "  Also:   This line breaks retry-after-ignored too. *",
        ]
    )
    result = project.runpytest("suite/test_hardened.py", "--llmfault-sweep")
    result.stdout.re_match_lines([r"2 tests swept in \d+ runs: \d+ survived, \d+ failed cleanly\."])
    assert "Warning" not in summary(result)
    assert result.ret == 0
