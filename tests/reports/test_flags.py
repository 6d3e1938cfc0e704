"""The report, through pytest."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

HEAD = """
import hypothesis, logging, pytest
from pytest_llmfault import SpecViolation, faults, specs, strategies
from tests.reports.support import HOSTILE, impatient, load
from tests.sdks import chat

FEW = hypothesis.settings(max_examples=12, derandomize=True, database=None)
"""


def run(project, code, *flags):
    project.makepyfile(test_app=HEAD + code)
    result = project.runpytest("--llmfault-json=out/report.json", *flags)
    return result, json.loads((project.path / "out/report.json").read_text())


def test_findings_and_faults_end_the_run(project):
    result, document = run(
        project,
        """
def test_impatient(llmfault):
    impatient(llmfault)
    for _ in range(2):
        with pytest.raises(SpecViolation):
            llmfault.check()
    llmfault.check()

def test_load(llmfault):
    load(llmfault)

def test_unrelated():
    assert False
""",
        "--llmfault-report",
    )
    result.stdout.fnmatch_lines(
        [
            "*= llmfault report =*",
            "2 tests (1 failed), 2 runs: 1 error, 0 warnings",
            "ERROR retry-after-ignored: *",
            "    In:       test_app.py::test_impatient",
            "LOAD test_app.py::test_load",
            "    Flag:     retry rate 50% is above 20%",
            "anthropic/claude-x: 0 of * fault kinds, 1 request",
            "    Never:    any transient fault, any degraded fault, any permanent fault",
            "openai/gpt-4o: 3 of * fault kinds, 8 requests",
            "    Tested:   rate_limit(1), unavailable(2), hang(1)",
            "Wrote *report.json",
        ]
    )
    assert [(each["attempts"], each["cases"]) for each in document["findings"]] == [([1, 2], 1)]


def test_each_place_that_breaks_a_rule_is_listed_with_its_own_tests(project):
    code = """
def here(): return {}[0]
def there(): return {}[1]

@pytest.mark.parametrize("app", [here, there])
def test_it(llmfault, app):
    llmfault.run(app)
    llmfault.check()
"""
    result, _ = run(project, code, "--llmfault-report")
    result.stdout.fnmatch_lines(["*= llmfault report =*", "    At:       test_app.py:* in here"])
    report = result.stdout.str().partition("= llmfault report =")[2]
    listed = re.findall(r"At: +test_app.py:\d+ in (\w+)(?s:.*?)In: +\S+\[(\w+)\]\n", report)
    assert listed == [("here", "here"), ("there", "there")]


def test_an_expected_error_is_no_finding_and_any_failure_shows(project):
    _, document = run(
        project,
        """
def test_a_raises(llmfault):
    impatient(llmfault)
    with pytest.raises(SpecViolation):
        llmfault.check()

@pytest.mark.xfail
def test_b_xfail(llmfault):
    impatient(llmfault)
    llmfault.check()

@pytest.mark.llm_faults("hang")
def test_c_unfired():
    pass
""",
    )
    assert [test["outcome"] for test in document["tests"]] == ["passed", "xfailed", "failed"]
    assert [finding["caught"] for finding in document["findings"]] == [True, True]
    assert document["summary"]["errors"] == 0
    assert "NotExercised" in document["tests"][2]["failure"]


def test_a_fuzzed_test_counts_every_run_and_shows_few(project):
    _, document = run(
        project,
        """
@pytest.mark.llm_faults(strategies.plans(kinds=["server_error"]), settings=FEW)
def test_fails(llmfault):
    llmfault.run(chat).result()

@pytest.mark.llm_faults(strategies.plans(), settings=FEW)
def test_passes(llmfault):
    llmfault.run(chat).error
""",
    )
    fails, passes = document["tests"]
    (shrunk,) = fails["scenarios"]
    assert [attempt["status"] for attempt in shrunk["history"]["attempts"]] == [500] * 3
    assert "faults.server_error(times=3)" in shrunk["reproduction"]
    assert fails["targets"][0]["tested"]["server_error"] > 3
    assert (passes["runs"], len(passes["scenarios"])) == (12, 3)


def test_verify_shows_each_shrunk_scenario(project):
    _, document = run(
        project,
        """
def test_policy(llmfault):
    llmfault.verify(lambda: chat, specs.Retry(max_attempts=2), settings=FEW)
""",
    )
    (test,) = document["tests"]
    errors = [finding for finding in document["findings"] if finding["level"] == "error"]
    assert errors
    assert test["runs"] > len(test["scenarios"]) == len(document["findings"])
    for finding in errors:
        scenario = test["scenarios"][finding["scenario"]]
        assert "def test_" in scenario["reproduction"]
        assert {*finding["attempts"]} <= {a["number"] for a in scenario["history"]["attempts"]}


SWEPT = """
from tests.sdks import completion, httpx

def ask(**options):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=completion("Hello")))
    return chat(http_client=httpx.Client(transport=transport), max_retries=0, **options)

def test_bug(): ask(timeout=None)
def test_fine(): ask(timeout=5)
"""


def test_a_sweep_brings_its_findings_and_its_faults(project):
    flag = "--llmfault-sweep=hang,connect_timeout,auth_error"
    result, document = run(project, SWEPT, flag, "--llmfault-report")
    result.stdout.fnmatch_lines(["2 tests (1 failed), 12 runs: 1 error, 0 warnings"])
    (target,) = document["faults"]["targets"]
    assert target["tested"] == {"connect_timeout": 4, "hang": 4, "auth_error": 4}
    assert target["broken"] == ["connect_timeout", "hang"]
    (finding,) = document["findings"]
    test = document["tests"][finding["test"]]
    assert (finding["rule"], test["id"]) == ("no-timeout", "test_app.py::llmfault-sweep::test_bug")
    scenario = test["scenarios"][finding["scenario"]]
    assert scenario["history"]["attempts"][0]["endless"]
    assert scenario["reproduction"].endswith("::test_bug --llmfault-sweep=connect_timeout")


def test_a_finding_that_the_baseline_accepts_is_not_reported(project):
    baseline = "--llmfault-baseline=b.json", "--llmfault-update-baseline"
    run(project, SWEPT, "--llmfault-sweep=hang", *baseline)
    _, document = run(project, SWEPT, "--llmfault-sweep=hang,connect_timeout", baseline[0])
    (target,) = document["faults"]["targets"]
    assert (target["tested"]["hang"], target["broken"]) == (4, ["connect_timeout"])
    _, document = run(project, SWEPT, "--llmfault-sweep=hang", baseline[0])
    assert (document["findings"], document["summary"]["failed"]) == ([], 0)


def test_text_stays_text_and_keys_stay_out(project):
    key = "Zq7f" * 8
    result, document = run(
        project,
        """
@pytest.mark.parametrize("name", ["</script>"])
def test_text(llmfault, monkeypatch, name):
    monkeypatch.setenv("MISTRAL_API_KEY", "Zq7f" * 8)
    text = f"{'Zq7f' * 8} {HOSTILE}"
    llmfault.reply(text.replace("\\ud800", ""))
    impatient(llmfault, text.replace("\\ud800", ""))
    def fail():
        raise KeyError(text)
    assert llmfault.run(fail).error
    llmfault.check()
""",
        *("--llmfault-report", "--llmfault-html=r.html", "--junitxml=junit.xml"),
        "--show-capture=no",
    )
    page, junit = ((project.path / name).read_text() for name in ("r.html", "junit.xml"))
    assert ElementTree.fromstring(junit).find(".//failure") is not None
    assert page.count("</script>") == page.count("<script") == 2
    assert (
        "\\x1b[31m\\u202e"
        in document["tests"][0]["scenarios"][0]["history"]["logs"][0]["fields"]["prompt"]
    )
    for text in (result.stdout.str(), page, junit, json.dumps(document, ensure_ascii=False)):
        assert [bad for bad in (key, "\x1b", "\u202e", "\x00", "\ud800") if bad in text] == []


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--llmfault-html=."], "--llmfault-html: cannot write *: Is a directory."),
        (["--llmfault-json=test_app.py/r.json"], "--llmfault-json: cannot write *"),
        (["--llmfault-html", "test_app.py"], "* would overwrite test_app.py."),
        (["--llmfault-html=r", "--llmfault-json=./r"], "* name the same file."),
    ],
)
def test_a_bad_path_is_refused_before_the_tests(project, flags, complaint):
    project.makepyfile(test_app="def test(): open('ran', 'w').close()")
    result = project.runpytest(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {complaint}"])
    assert not (project.path / "ran").exists()


def test_a_write_that_fails_at_the_end_fails_the_run(project):
    project.makepyfile("import os\ndef test(): os.mkdir('r.html')")
    result = project.runpytest("--llmfault-html=r.html")
    assert result.ret != 0
    result.stdout.fnmatch_lines(["Cannot write *r.html: Is a directory"])


def test_an_idle_suite_says_so_and_collecting_keeps_the_old_report(project):
    result, _ = run(project, "def test(): pass", "--llmfault-report")
    result.stdout.fnmatch_lines(["No test sent a request through llmfault."])
    (project.path / "out/report.json").write_text('"old"')
    assert run(project, "def test(): pass", "--collect-only")[1] == "old"


def test_without_a_flag_there_is_no_report(project):
    project.makepyfile(
        """
        def test(pytestconfig):
            assert not pytestconfig.pluginmanager.has_plugin("llmfault-gatherer")
        """
    )
    result = project.runpytest()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*llmfault report*")


@pytest.mark.slow
@pytest.mark.current_sdks
def test_xdist_changes_no_byte(project):
    suite = Path(__file__).with_name("sample_suite.py").read_text()
    project.makepyfile(test_app=suite + "\ntest_tools = pytest.mark.xdist_group('g')(test_tools)")

    def outputs(*flags):
        report = "--llmfault-report", "--llmfault-html=r.html", "--llmfault-json=r.json"
        printed = project.runpytest_subprocess(*report, "-k", "not survives", *flags).stdout.str()
        summary = printed.partition("llmfault report")[2].partition("Wrote")[0]
        return summary, (project.path / "r.html").read_text(), (project.path / "r.json").read_text()

    serial = outputs()
    assert serial[0].count("retry-after-ignored") == 1
    assert outputs("-n2", "--dist=loadgroup") == serial


@pytest.mark.parametrize("flags", [[], ["-n", "1"]], ids=["alone", "xdist"])
@pytest.mark.slow
def test_a_test_that_is_rerun_counts_once_as_it_ended(project, flags):
    code = """
tries = []

def test_flaky(llmfault):
    tries.append(chat())
    assert len(tries) == 2

def test_broken(llmfault):
    assert not chat()
"""
    _, document = run(project, code, "--reruns=1", *flags)
    outcomes = {test["id"].partition("::")[2]: test["outcome"] for test in document["tests"]}
    assert outcomes == {"test_flaky": "passed", "test_broken": "failed"}
    assert (document["summary"]["tests"], document["summary"]["failed"]) == (2, 1)


def test_a_failed_write_leaves_the_previous_report(project, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    code = "def test_one(llmfault): chat()"
    _, before = run(project, code)
    monkeypatch.setattr("os.fsync", full)
    result, after = run(project, code.replace("one", "two"))
    result.stdout.fnmatch_lines(["Cannot write *report.json: No space left on device"])
    assert (after, len(list((project.path / "out").iterdir()))) == (before, 1)
