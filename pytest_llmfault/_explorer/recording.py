"""Decides which scenarios are played with the recorder, which can double the time of a run.

Single faults always are, since their lines sort them into classes. A longer scenario is first
played without it, and then again with it only if it shows something that no recorded run has.
"""

from collections.abc import Hashable
from dataclasses import replace

from pytest_llmfault._explorer.epilogues import has_trouble
from pytest_llmfault._explorer.outcomes import call_shapes, faults_behind
from pytest_llmfault._explorer.reach import ReachTally
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._specs import all_rules
from pytest_llmfault._specs.blame import needs_handlers
from pytest_llmfault._subjects.subject import RecorderMode


def recording_for(scenario: Scenario) -> RecorderMode:
    if not has_trouble(scenario.actions):
        return "lines"
    return "lines after a fault" if scenario.aim else "nothing"


class RecordedRuns:
    """What the runs with the recorder have shown."""

    def __init__(self, reach: ReachTally) -> None:
        self._reach = reach
        self._findings: dict[Hashable, Finding] = {}
        self._calls: set[Hashable] = set()

    def add(self, trial: Trial) -> None:
        self._calls |= call_shapes(trial.observation.body.record)
        for finding in trial.verdict.findings:
            self._findings.setdefault(_evidence_of(finding), finding)

    def explain(self, trial: Trial) -> bool:
        """Whether recording this trial could neither place a finding nor reach a handler."""
        if any(_evidence_of(finding) not in self._findings for finding in trial.verdict.findings):
            return False
        shapes = call_shapes(trial.observation.body.record)
        if shapes <= self._calls:
            return True
        if all(handler.reached for handler in self._reach.reach().handlers):
            self._calls |= shapes
            return True
        return False

    def placed(self, trial: Trial) -> Trial:
        """Gives each finding the line to fix that a recorded run with its evidence has shown."""

        def place(finding: Finding) -> Finding:
            known = self._findings.get(_evidence_of(finding), finding)
            return replace(finding, path=known.path, owner=known.owner)

        placed = {id(finding): place(finding) for finding in trial.verdict.findings}
        failures = [placed[id(finding)] for finding in trial.verdict.failures]
        verdict = replace(trial.verdict, findings=list(placed.values()), failures=failures)
        return replace(trial, verdict=verdict)


def _evidence_of(finding: Finding) -> Hashable:
    """All that tells one finding from another, apart from what only the recorder knows."""
    path = None if needs_handlers(all_rules()[finding.rule]) else finding.path
    how_bad = finding.level, finding.impact
    return finding.rule, finding.site, finding.error, path, how_bad, faults_behind(finding)
