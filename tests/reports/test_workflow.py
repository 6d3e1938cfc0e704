"""The workflow of docs/ci.md, run step by step on a small project."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pytest_llmfault._cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "ci.md").read_text(encoding="utf-8")
APP = """
import openai

client = openai.OpenAI(max_retries=0, timeout=9)

def complete(prompt):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message

def summarize(prompt):
    return complete(prompt).content.strip()

def label(text):
    return text

def make_app():
    return lambda prompt: label(summarize(prompt))
"""
WORSE = APP.replace("    return text", "    return complete('Label: ' + text).content.strip()")


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "summary.md"}
    return subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)


def run_workflow():
    Path("summary.md").write_text("")
    shutil.rmtree("reports", ignore_errors=True)  # A job starts with a fresh checkout.
    steps = yaml.safe_load(block("yaml"))["jobs"]["faults"]["steps"]
    done = {step["name"]: shell(step["run"]) for step in steps if "name" in step}
    return done, Path("summary.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_it_passes_with_known_findings_and_fails_on_a_new_one(project):
    project.makepyfile(app=APP, test_app="import app\ndef test_it(llmfault): app.make_app()('Hi')")
    assert [shell(line).returncode for line in block("console").splitlines()] == [0, 0]
    entries = json.loads(Path("llmfault-baseline.json").read_text())["findings"]
    assert {each["found_by"] for each in entries} == {"sweep", "audit"}

    done, summary = run_workflow()
    assert [step.returncode for step in done.values()] == [0, 0, 0]
    assert "Found " not in done["Audit"].stderr
    assert summary.count("0 errors") == summary.count("No findings in ") == 1
    assert len(re.findall(r"accepted \d+ known", summary)) == 2
    assert "The sweep included 1 of 1 passing test" in summary

    project.makepyfile(app=WORSE)
    done, summary = run_workflow()
    assert [step.returncode for step in done.values()] == [1, 1, 0]
    assert re.search(r"`app.py:\d+ in label`", Path("reports/tests.md").read_text("utf-8"))
    assert "def test_unexpected_error" in Path("reports/audit.md").read_text("utf-8")
    assert "def test_bad_reply_accepted" in summary


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--update-baseline", "needs --baseline FILE"),
        ("--baseline known.json", "does not exist. Add --update-baseline"),
        ("--baseline known.json --json known.json", "--json and --baseline name the same file"),
    ],
)
def test_the_audit_refuses_before_it_starts(project, capfd, flags, message):
    assert main(["audit", "app:make_app", *flags.split()]) == 2
    assert message in capfd.readouterr().err
