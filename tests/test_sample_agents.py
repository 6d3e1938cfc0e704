"""The sample agents under the tests that the demo shows."""

from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "fixtures" / "test_agents.py"


def test_only_the_tutorial_agent_fails(project):
    result = project.runpytest(SAMPLES, "-p", "no:cacheprovider", "-k", "not policy")
    result.assert_outcomes(passed=2, failed=1, deselected=1)
    result.stdout.fnmatch_lines(
        ["*SpecViolation*", "*@pytest.mark.llm_faults(*", "FAILED*tutorial*"]
    )
