"""The contributor's guide is right that a fault, a spec and an API each take one definition."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USES_ALL_THREE = """
import openai, pytest
from pytest_llmfault import SpecViolation, faults, specs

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
"""


@pytest.mark.slow
def test_the_guides_examples(project):
    shutil.copytree(ROOT / "pytest_llmfault", project.path / "pytest_llmfault")
    guide = (ROOT / "docs" / "contributing.md").read_text()
    for path, code in re.findall(r"^# Append to (\S+)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL):
        with (project.path / path).open("a") as file:
            file.write(f"\n{code}")
    project.runpytest_subprocess(project.makepyfile(USES_ALL_THREE)).assert_outcomes(passed=2)
