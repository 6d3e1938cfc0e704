"""The contributor's guide is right about the places that each kind of addition touches."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USES_THEM = """
import openai, pytest
from pytest_llmfault import SpecViolation, faults, specs
from pytest_llmfault._subjects.jobs import Job

def ask(prompt):
    return openai.OpenAI().completions.create(model="davinci", prompt=prompt).choices[0].text

@pytest.mark.llm_faults("unavailable", faults.payment_required())
def test_fault_and_api(llmfault):
    assert llmfault.run(ask, "Hi").error.status_code == 402
    assert llmfault.run(ask, "Hi").result()
    assert {attempt.api for attempt in llmfault.history.attempts} == {"completions"}

def test_spec(llmfault):
    with pytest.raises(SpecViolation) as caught:
        llmfault.verify(lambda: ask, specs.NoDrift())
    assert "nodrift-served" in [finding.rule for finding in caught.value.findings]

def test_default_rule(llmfault):
    llmfault.run(ask, "Hi")
    llmfault.check()
    llmfault.run(ask, "")
    with pytest.raises(SpecViolation) as caught:
        llmfault.check()
    (found,) = caught.value.findings
    assert (found.rule, found.impact, found.at.function) == ("blank-prompt", "low", "ask")

def nightly():
    return ask("Summarise the day").upper()

def test_subject(llmfault):
    with pytest.raises(SpecViolation, match=r"run\\(lambda prompt: nightly\\(\\)"):
        llmfault.verify(Job(nightly))
"""


@pytest.mark.slow
def test_the_guides_examples(project):
    shutil.copytree(ROOT / "pytest_llmfault", project.path / "pytest_llmfault")
    guide = (ROOT / "docs" / "contributing.md").read_text()
    for path, code in re.findall(r"^# Append to (\S+)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL):
        with (project.path / path).open("a") as file:
            file.write(f"\n{code}")
    project.runpytest_subprocess(project.makepyfile(USES_THEM)).assert_outcomes(passed=4)
