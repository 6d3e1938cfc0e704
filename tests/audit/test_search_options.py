"""How far the audit searches, and what it says of that."""

import json
import re
import signal
import subprocess
import sys

import pytest

from pytest_llmfault._audit import progress
from pytest_llmfault._explorer import budget

APP = """
import openai

client = openai.OpenAI(timeout=30, max_retries=0)

def complete(prompt, client=client):
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model="gpt-4o", messages=messages)
    return reply.choices[0].message.content

def make_app():
    def ask(prompt):
        try:
            return complete(prompt)
        except openai.AuthenticationError:
            return complete(prompt)
        except Exception as error:
            return str(error)
    return ask
"""
TWO_STAGES = (
    APP
    + """
def make_pipeline():
    patient = client.with_options(max_retries=2)
    def ask(prompt):
        plan = complete(f"Plan: {prompt}")
        return complete(f"Write: {plan}", patient)
    return ask
"""
)


def rules_in(project):
    document = json.loads((project.path / "audit.json").read_text("utf-8"))
    return {finding["rule"] for finding in document["findings"]}, document["summary"]


@pytest.mark.slow
def test_every_way_to_search_finds_the_same(audit, project):
    results = []
    for options in (["--workers", "1"], ["--workers", "3"], ["--exhaustive"]):
        audit(APP, "--json", "audit.json", *options)
        results.append(rules_in(project))
    (one, few), (three, as_few), (exhaustive, many) = results
    assert one == three == exhaustive >= {"permanent-retried", "error-as-answer"}
    assert few["requests"] == as_few["requests"] < many["requests"]
    assert few["complete"]


def test_only_narrows_the_faults_and_the_findings(audit, project):
    _, output, _ = audit(APP, "--only", "auth_error,hang", "--json", "audit.json")
    assert "permanent-retried" in rules_in(project)[0]
    assert "Only the scenarios with these faults were tried: auth_error, hang." in output
    assert "unavailable" not in output
    audit(APP, "--only", "hang", "--json", "audit.json")
    assert "permanent-retried" not in rules_in(project)[0]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--only", "hnag"], "'hang'"),
        (["--budget", "0"], "above 0"),
        (["--budget", "nan"], "above 0"),
        (["--budget", "1m"], "above 0"),
    ],
)
def test_a_bad_value_is_refused(audit, capfd, arguments, complaint):
    with pytest.raises(SystemExit):
        audit(APP, *arguments)
    assert complaint in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--only", "hang", "--policy"], "--policy needs every fault"),
        (["--only", "tool_loop"], "selects no fault"),
        (["--budget", "0.000001"], "was spent before any fault"),
    ],
)
def test_options_that_leave_nothing_to_do_are_refused(audit, arguments, complaint):
    status, _, errors = audit(APP, *arguments)
    assert status == 2
    assert complaint in errors


def test_a_search_that_is_cut_short_keeps_the_baselines_other_findings(audit, project, monkeypatch):
    audit(APP, "--only", "auth_error,hang", "--baseline", "known.json", "--update-baseline")
    before = (project.path / "known.json").read_text("utf-8")
    assert "permanent-retried" in before
    audit(APP, "--only", "hang", "--baseline", "known.json", "--update-baseline")
    assert (project.path / "known.json").read_text("utf-8") == before

    monkeypatch.setattr(budget, "MOST_REQUESTS", 35)
    _, output, _ = audit(
        APP, "--baseline", "known.json", "--update-baseline", "--json", "audit.json"
    )
    assert "permanent-retried" in (project.path / "known.json").read_text("utf-8")
    assert "Not tried: " in output
    assert rules_in(project)[1]["complete"] is False


def test_each_stage_has_a_table_of_its_own(audit):
    _, output, _ = audit(TWO_STAGES, "--only", "unavailable", factory="app:make_pipeline")
    tables = re.findall(r"(?s)gpt-4o fails at app.py:(\d+) in ask.*?unavailable +(\d)", output)
    lines = TWO_STAGES.strip().splitlines()
    assert "bad-reply-accepted" not in output
    assert [("Plan" in lines[int(line) - 1], attempts) for line, attempts in tables] == [
        (True, "1"),
        (False, "3"),
    ]


def test_progress_has_an_estimate_once_there_is_something_to_go_by(monkeypatch):
    now, shown = [0], []
    monkeypatch.setattr(progress, "real_monotonic", lambda: now[0])
    told = progress.Progress(lambda *arguments: shown.append(arguments))
    told.begin("Trying")
    told.step(1, share_done=0.01)
    now[0] = 5
    told.step(20, share_done=0.25)
    assert shown == [("Trying", 0, None), ("Trying", 1, None), ("Trying", 20, 15)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_in_a_report_of_what_was_found_and_not_tried(project, number, status):
    project.makepyfile(app=APP.replace("    def ask(", "    sum(range(3_000_000))\n    def ask("))
    code = "import sys; from pytest_llmfault._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "audit", "app:make_app", "--json", "audit.json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("Trying every fault"))
        next(line for line in process.stderr if line.startswith("Found "))
        process.send_signal(number)
        output, _ = process.communicate(timeout=60)
    assert process.returncode == status
    assert re.search("(?s)error-as-answer.*it was interrupted.*Not tried: ", output)
    rules, summary = rules_in(project)
    assert "error-as-answer" in rules
    assert summary["complete"] is False


@pytest.mark.parametrize("lifted", [[], ["--budget", "600"]], ids=["by default", "with a budget"])
def test_a_dear_program_gets_the_most_telling_scenarios_at_each_stage(
    audit, project, monkeypatch, lifted
):
    monkeypatch.setattr("pytest_llmfault._audit.audit.MOST_WORK", 1)
    _, output, _ = audit(TWO_STAGES, "--json", "audit.json", *lifted, factory="app:make_pipeline")
    rules, summary = rules_in(project)
    assert "bad-reply-accepted" in rules
    assert output.count("When openai/gpt-4o fails at") == 2
    assert summary["complete"] == bool(lifted)
    assert ("--budget SECONDS takes the place" in " ".join(output.split())) == (not lifted)
    assert (summary["scenarios"] < 60) == (not lifted)


def test_the_bound_on_work_stops_every_run_at_the_same_place(audit, project, monkeypatch):
    monkeypatch.setattr("pytest_llmfault._audit.audit.MOST_WORK", 1_000_000)
    summaries = []
    for workers in ("1", "2"):
        audit(APP, "--json", "audit.json", "--workers", workers)
        summaries.append(rules_in(project)[1])
    assert not summaries[0]["complete"]
    assert summaries[0]["requests"] == summaries[1]["requests"]


def test_a_dear_program_has_a_caller_who_leaves(audit, monkeypatch):
    monkeypatch.setattr("pytest_llmfault._audit.audit.MOST_WORK", 1)
    source = (
        APP
        + """
import asyncio

async def ask(prompt):
    create = openai.AsyncOpenAI(timeout=30).chat.completions.create
    try:
        for _ in range(3):
            await create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])
        reply = await create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])
    except asyncio.CancelledError:
        raise
    return reply.choices[0].message.content
"""
    )
    _, output, _ = audit(source, factory="app:ask")
    assert "1 of 1 error handler" in output
    assert "The search is not complete" in output
