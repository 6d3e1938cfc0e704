"""Coverage and debuggers see the same with the recorder at work as without it."""

import bdb
import json
import sys

import pytest

from pytest_llmfault import faults
from tests.provider.test_handlers import CASES, retrying, shown, translating, waiting_for_a_task

APP = """
import asyncio, threading, time
import httpx

def send():
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
    return httpx.post("https://api.openai.com/v1/chat/completions", json=body).raise_for_status()

def ask():
    for _ in range(2):
        try:
            return send().text
        except KeyError:
            return "never"
        except httpx.HTTPError:
            time.sleep(1)

def in_a_thread():
    thread = threading.Thread(target=ask)
    thread.start()
    thread.join()

async def in_a_task():
    try:
        await asyncio.to_thread(send)
    except httpx.HTTPError:
        await asyncio.sleep(1)
    return "done"

def afterwards():
    return "done"
"""
TESTS = """
import app
from pytest_llmfault import faults

def test_recorded(llmfault):
    for ask in app.in_a_thread, app.in_a_task:
        llmfault.inject(faults.unavailable())
        llmfault.run(ask)
    runs = llmfault._simulation.provider.record().handlers
    taken = [run.site.function for run in runs if run.kind == "except" and run.was_entered]
    assert taken == ["ask", "in_a_task"]
    app.afterwards()

def test_swept(llmfault):
    assert app.ask()
"""


def missed_by_coverage(pytester, monkeypatch, core, *arguments):
    if core == "sysmon" and sys.version_info < (3, 12):
        pytest.skip("sys.monitoring came with Python 3.12")
    monkeypatch.setenv("COVERAGE_CORE", core)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)
    pytester.makepyfile(app=APP, test_app=TESTS)
    coverage = sys.executable, "-m", "coverage"
    branches = [] if core == "sysmon" else ["--branch"]
    plugin = "-p", "pytest_llmfault._plugin"
    result = pytester.run(
        *coverage, "run", *branches, "--include=app.py", "-m", "pytest", *plugin, *arguments
    )
    result.stdout.fnmatch_lines(["*1 passed*"])
    assert "CoverageWarning" not in result.stderr.str()
    pytester.run(*coverage, "json")
    report = json.loads((pytester.path / "coverage.json").read_text())
    lines = (pytester.path / "app.py").read_text().splitlines()
    return [lines[number - 1].strip() for number in report["files"]["app.py"]["missing_lines"]]


@pytest.mark.slow
@pytest.mark.parametrize("core", ["ctrace", "pytrace", "sysmon"])
def test_coverage_misses_only_the_line_that_never_ran(pytester, monkeypatch, core):
    assert missed_by_coverage(pytester, monkeypatch, core, "-k", "recorded") == ['return "never"']


@pytest.mark.slow
@pytest.mark.parametrize("core", ["ctrace", "sysmon"])
def test_the_sweeps_reruns_add_to_coverage(pytester, monkeypatch, core):
    sweep = "--llmfault-sweep=unavailable"
    missed = missed_by_coverage(pytester, monkeypatch, core, "-k", "swept", sweep)
    assert 'return "never"' in missed
    assert "time.sleep(1)" not in missed


class FrameByFrame:
    """As pydevd does, it gives each frame a function of its own, and skips other files."""

    def __init__(self):
        self.events = []

    def __call__(self, frame, event, arg):
        if frame.f_code.co_filename != retrying.__code__.co_filename:
            return None

        def trace_frame(frame, event, arg):
            self.events.append((frame.f_code.co_name, frame.f_lineno, event))
            return trace_frame

        return trace_frame(frame, event, arg)


@pytest.mark.parametrize("ask", [retrying, translating, waiting_for_a_task])
def test_a_trace_function_hears_the_same_events(llmfault, monkeypatch, ask):
    def events():
        debugger, before = FrameByFrame(), sys.gettrace()
        llmfault.inject(faults.unavailable())
        sys.settrace(debugger)
        try:
            llmfault.run(ask)
            assert sys.gettrace() is debugger
        finally:
            sys.settrace(before)
        return debugger.events

    with_the_recorder = events()
    assert shown(llmfault) == CASES[ask]
    monkeypatch.setattr("pytest_llmfault._provider.execution.listen", lambda listener: None)
    assert with_the_recorder == events()


class Stepper(bdb.Bdb):
    """Types `next` at each stop, as far as the end of `debugged`."""

    def __init__(self):
        super().__init__()
        self.stops = []

    def user_line(self, frame):
        self.stops.append((frame.f_code.co_name, frame.f_lineno - frame.f_code.co_firstlineno))
        if self.stops[-1] == ("debugged", 3):
            self.set_continue()
        else:
            self.set_next(frame)


def handling(debugger):
    try:
        raise KeyError
    except KeyError:
        debugger.set_trace()
        return 1


def debugged(debugger):
    retrying()
    number = handling(debugger)
    return number + 1


def test_a_debugger_that_starts_in_a_handler_steps_out_to_the_caller(llmfault):
    debugger, before = Stepper(), sys.gettrace()
    llmfault.inject(faults.unavailable())
    try:
        assert llmfault.run(debugged, debugger).value == 2
    finally:
        sys.settrace(before)
    assert debugger.stops[-2:] == [("handling", 5), ("debugged", 3)]


def test_a_debuggers_breakpoint_in_a_handler_is_hit(llmfault):
    class Continuer(bdb.Bdb):
        def user_line(self, frame):
            if self.break_here(frame):
                hits.append(frame.f_lineno)
            self.set_continue()

    hits, debugger, before = [], Continuer(), sys.gettrace()
    line = retrying.__code__.co_firstlineno + 5
    debugger.set_break(retrying.__code__.co_filename, line)
    llmfault.inject(faults.unavailable())
    try:
        debugger.runcall(llmfault.run, retrying)
    finally:
        debugger.clear_all_breaks()
        sys.settrace(before)
    assert hits == [line]
    assert shown(llmfault) == CASES[retrying]
