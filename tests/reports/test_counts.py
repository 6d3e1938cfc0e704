"""Every form of a report shows the same findings, and counts them alike."""

import json
import re
import sys
from pathlib import Path

import pytest

from pytest_llmfault._reports.grouping import grouped
from tests.reports.support import sample

# One line breaks two rules about retries, and another line has a bug of its own.
APP = """
import openai, tenacity

client = openai.OpenAI(max_retries=0, timeout=9)

@tenacity.retry(stop=tenacity.stop_after_attempt(2), wait=tenacity.wait_fixed(1), reraise=True)
def complete(prompt):
    turns = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="gpt-4o", messages=turns)

def ask(prompt):
    return complete(prompt).choices[0].message.content
"""
FORMS = {"json": "out.json", "html": "out.html", "markdown": "out.md"}


def written():
    document, page, markdown = (Path(file).read_text("utf-8") for file in FORMS.values())
    return json.loads(document), page.partition("<script")[0], markdown


def assert_the_files_show(rules, sentences):
    document, page, markdown = written()
    assert re.findall(r"impact</span> <code>([\w-]+)</code>", page) == rules
    assert re.findall(r"^### (?:Error|Warning): `(.+)`", markdown, re.M) == rules
    counts = document["summary"]["distinct"]
    assert counts["total"] == len(rules) < len(document["findings"])
    tiles = re.findall(r"<b>(\d+)</b> <span>(?:error|warning)", page)
    assert tiles == [str(counts["errors"]), str(counts["warnings"])]
    for sentence in sentences:
        assert sentence in page
        assert sentence in markdown


@pytest.mark.slow
def test_the_forms_of_an_audit_agree(project):
    project.makepyfile(app=APP)
    flags = [f"--{form}={file}" for form, file in FORMS.items()]
    lines = project.run(
        sys.executable, "-m", "pytest_llmfault", "audit", "app:ask", *flags
    ).outlines
    rules = re.findall(r"^(?:ERROR|WARNING) ([\w-]+)", "\n".join(lines), re.M)
    assert_the_files_show(rules, [lines[-1]])
    document, page, _ = written()
    findings, scenarios = re.match(r"(\d+) findings .* in (\d+) scenarios", lines[-1]).groups()
    assert (int(findings), int(scenarios)) == (len(rules), document["summary"]["scenarios"])
    assert f"<b>{scenarios}</b> <span>scenarios" in page


def test_the_forms_of_a_sweep_agree(project):
    tests = "import app\ndef test_a(llmfault): app.ask('A')\ndef test_b(llmfault): app.ask('B')"
    project.makepyfile(app=APP, test_it=tests)
    flags = [f"--llmfault-{form}={file}" for form, file in FORMS.items()]
    sweep = "--llmfault-sweep=rate_limit,auth_error,html_body"
    output = project.runpytest(sweep, "--llmfault-report", *flags).stdout.str()
    report, _, summary = output.partition("= llmfault report =")[2].partition("= llmfault sweep =")
    rules = ["permanent-retried", "unexpected-error"]
    assert re.findall(r"^ERROR ([\w-]+)", report, re.M) == rules
    assert re.findall(r"^app.py:\d+ in \w+: ([\w-]+).*, in 2 tests$", summary, re.M) == rules
    for text in report, summary, written()[2]:
        assert "This line breaks retry-after-ignored too" in text
    headline = re.search(r"^.*: 2 errors, 0 warnings$", report, re.M)[0]
    totals = re.search(r"^2 tests swept in 12 runs: .*", summary, re.M)[0]
    assert_the_files_show(rules, [headline, totals])


def finding(rule, line=1, **fields):
    at = {"file": "app.py", "line": line, "function": "ask"}
    usual = {"rule": rule, "at": at, "level": "error", "impact": "medium", "owner": "application"}
    return sample()["findings"][0] | usual | fields


@pytest.mark.parametrize(
    ("one", "other", "groups"),
    [
        (finding("no-timeout"), finding("no-timeout", level="warning", impact="low"), 1),
        (finding("no-timeout"), finding("no-timeout", line=2), 2),
        (finding("unexpected-error", error="A"), finding("unexpected-error", error="B"), 2),
        (finding("no-timeout"), finding("permanent-retried"), 2),
        (finding("retry-storm"), finding("permanent-retried"), 1),
        (finding("retry-storm"), finding("permanent-retried", line=2), 2),
        (finding("retry-storm"), finding("permanent-retried", owner="sdk"), 2),
        (finding("retry-storm", level="warning", impact="high"), finding("permanent-retried"), 2),
        (finding("retry-storm"), finding("a-rule-of-a-later-release"), 2),
    ],
)
def test_what_counts_as_one_finding(one, other, groups):
    assert len(grouped([one, other])) == len(grouped([other, one])) == groups
