"""Holds the corpus's verdicts, and the text of each kind of output, to the files in `expected/`.

After a change that is meant, run with LLMFAULT_UPDATE_SNAPSHOTS=1 and read the difference.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import hypothesis
import pytest

from fixtures.corpus.bugs import BUGS
from pytest_llmfault import HarnessError, LLMFault, NotExercised, Runaway, SpecViolation, faults
from pytest_llmfault._cli import main
from tests.audit.support import without_logs

# The SDKs' own waits and messages are part of the text.
pytestmark = pytest.mark.current_sdks

ROOT = Path(__file__).parents[2]
# What Hypothesis draws differs between its releases, so only the directed scenarios are played.
DIRECTED = hypothesis.settings(database=None, phases=[hypothesis.Phase.shrink])
FAMILIES = sorted({bug.app.__module__.rpartition(".")[2] for bug in BUGS.values()})
DOWN = faults.unavailable(times=40)
HISTORIES = {
    "transient": [None, faults.rate_limit(retry_after=30), faults.hang(), faults.http(520)],
    "permanent": [faults.auth_error(times=9), faults.context_overflow(times=9)],
    "content": [None, faults.max_tokens(), faults.empty_reply(), faults.html_body()],
    "outage": [None, *[DOWN] * 7, 5, None, 120, DOWN, None, 120, None, None],
}

APP = """
import time
import openai

def ask(prompt):
    client = openai.OpenAI(max_retries=0, timeout=9)
    messages = [{"role": "user", "content": prompt}]
    for wait in (1, 2):
        try:
            reply = client.chat.completions.create(model="gpt-4o", messages=messages)
            return reply.choices[0].message.content
        except openai.APIError:
            time.sleep(wait)
    raise RuntimeError("gave up")

def make_app():
    return ask
"""


def assert_snapshot(name, text):
    path = Path(__file__).with_name("expected") / f"{name}.txt"
    if os.environ.get("LLMFAULT_UPDATE_SNAPSHOTS"):
        path.write_text(f"{text}\n", encoding="utf-8")
    assert f"{text}\n" == path.read_text(encoding="utf-8")


def verdict_on(bug, faults_in_turn):
    """Makes one call under each fault, or with none for None, and waits for a number."""
    with without_logs(), LLMFault() as llmfault, suppress(Runaway, NotExercised):
        ask = bug.app.make_app()
        for number, step in enumerate(faults_in_turn):
            llmfault.heal()
            if isinstance(step, int):
                llmfault.clock.advance(step)
                continue
            if step:
                llmfault.inject(step)
            try:
                llmfault.run(ask, f"Question {number % 7}?")
            except Runaway:
                raise
            except HarnessError:  # The call is stuck, which `check` reports.
                break
        llmfault.heal()
        try:
            return llmfault.check(*(spec for spec in bug.specs if not spec.needs_sdk_errors))
        except SpecViolation as violation:
            return violation.findings
    return []


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_verdicts_on_the_corpus(family):
    lines = []
    for name, bug in BUGS.items():
        if bug.app.__module__.endswith(f".{family}"):
            lines.append(name)
            for title, history in HISTORIES.items():
                first = {f.rule: f.observed for f in reversed(verdict_on(bug, history))}
                # A stuck call also names where the test waits, which depends on how it was started.
                first = {rule: text.partition(", and at ")[0] for rule, text in first.items()}
                lines += (f"  {title}: {rule}: {first[rule]}" for rule in sorted(first))
    assert_snapshot(f"corpus_{family}", "\n".join(lines))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["OpensOneLate", "AnswerKeptOnTheInstance"])
def test_the_failure_of_verify(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    bug, options = BUGS[name], {"strict": True, "ignore": "sdk-retried-permanent"}
    with without_logs(), LLMFault() as llmfault, pytest.raises(SpecViolation) as raised:
        llmfault.verify(bug.app.make_app, *bug.specs, settings=DIRECTED, **options)
    assert_snapshot(f"verify_{name}", str(raised.value))


@pytest.fixture
def app(project, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(project.path), *sys.path])
    monkeypatch.delitem(sys.modules, "app", raising=False)
    project.makepyfile(app=APP)
    yield
    sys.modules.pop("app", None)


def test_the_failure_of_check(app, llmfault):
    from app import ask

    llmfault.inject(faults.rate_limit(retry_after=30), faults.html_body(), faults.max_tokens())
    llmfault.run(ask, "Hello")
    llmfault.run(ask, "Hello again")
    with pytest.raises(SpecViolation) as raised:
        llmfault.check()
    assert_snapshot("check", str(raised.value))


def test_the_audit(app, capsys):
    assert main(["audit", "app:make_app", "--policy"]) == 1
    assert_snapshot("audit", capsys.readouterr().out)


def test_the_sweep_and_the_report(app, project):
    project.makepyfile(test_it="import app\ndef test_it(llmfault):\n    assert app.ask('Hello')")
    kinds = "rate_limit,html_body,auth_error"
    result = project.runpytest(f"--llmfault-sweep={kinds}", "--llmfault-report", "-q", "-rN")
    output = result.stdout.str()
    assert_snapshot("sweep", re.sub(r" in [\d.]+s.*", "", output[output.index("= FAILURES =") :]))
