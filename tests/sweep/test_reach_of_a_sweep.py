"""The sweep's reach, over all its tests and workers."""

import json

import pytest

APP = """
import parsing

def guarded():
    try:
        return parsing.read(ask())
    except openai.RateLimitError:
        raise
    except ZeroDivisionError:
        raise

def impatient():
    try:
        return ask()
    except openai.APIError:
        raise
"""
PARSING = """
def read(text):
    try:
        return text.upper()
    except KeyError:
        return ""
"""
TESTS = """
@pytest.fixture
def answer():
    def answer():
        try:
            return app.guarded()
        except KeyError:
            raise
    return answer

def test_one(answer):
    try:
        assert answer() == "HELLO"
    finally:
        time.monotonic()

def test_two():
    assert app.guarded() == "HELLO"

def test_three():
    assert app.impatient() == "Hello"
"""
COUNTS = "Reached 2 stages and 2 of 4 error handlers."


@pytest.fixture(autouse=True)
def _parsing(project):
    project.makepyfile(parsing=PARSING)


@pytest.mark.parametrize("workers", [(), pytest.param(("-n", "2"), marks=pytest.mark.slow)])
def test_the_sweep_sums_up_what_the_applications_code_reached(sweep, project, workers):
    flags = "--llmfault-min-reach=50", "--llmfault-json=r.json", *workers
    result = sweep(TESTS, "rate_limit", *flags, app=APP)
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(
        [
            COUNTS,
            "  Not reached: except ZeroDivisionError at app.py:*; except KeyError at parsing.py:4.",
        ]
    )
    reach = json.loads((project.path / "r.json").read_text())["reach"]
    assert [(each["clause"], each["reached"]) for each in reach["handlers"]] == [
        ("except openai.RateLimitError", True),
        ("except ZeroDivisionError", False),
        ("except openai.APIError", True),
        ("except KeyError", False),
    ]
    callers = [[site["function"] for site in stage["callers"]] for stage in reach["stages"]]
    assert callers == [["guarded"], ["impatient"]]


def test_a_sweep_below_the_share_fails(sweep):
    result = sweep(TESTS, "rate_limit", "--llmfault-min-reach=51", app=APP)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([COUNTS, "The run reached 50% of the error handlers, and * 51%."])


def test_a_helper_among_the_tests_is_not_the_application(project, write):
    write("", APP)
    suite = project.mkdir("suite")
    (suite / "helping.py").write_text(
        "def patiently(work):\n    try:\n        return work()\n    except KeyError:\n        raise"
    )
    (suite / "test_helped.py").write_text(
        "import app, helping\ndef test_it():\n    assert helping.patiently(app.impatient)"
    )
    project.syspathinsert()
    result = project.runpytest("suite", "--llmfault-sweep=rate_limit")
    result.stdout.fnmatch_lines(["Reached 1 stage and 1 of 1 error handler."])
