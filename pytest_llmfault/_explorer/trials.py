"""The scenarios that have been judged, and the bugs that they show."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_llmfault._explorer.shrinking import Size, size
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Bug, Finding, worst_first
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._specs import Verdict
from pytest_llmfault._specs.rules import explanations


@dataclass(frozen=True)
class Trial:
    """An observation, with its control, and the verdict on it."""

    observation: Observation
    verdict: Verdict

    @property
    def bugs(self) -> list[Bug]:
        return list(dict.fromkeys(finding.bug for finding in self.verdict.findings))

    @property
    def faults(self) -> list[Fault]:
        """Those that fired, in order."""
        return [event.fault for event in self.observation.record.events if event.fault]

    def finding_of(self, bug: Bug) -> Finding:
        """The worst of its findings of that bug."""
        return min((each for each in self.verdict.findings if each.bug == bug), key=worst_first)

    def fails_with(self, bug: Bug) -> bool:
        return any(finding.bug == bug for finding in self.verdict.failures)

    def weight(self, bug: Bug) -> tuple[tuple[bool, int], tuple[int, int, Size]]:
        """Sorts first the trial that best shows a bug: at its worst, and in few steps."""
        return worst_first(self.finding_of(bug)), length_of(self.observation)


def length_of(observation: Observation) -> tuple[int, int, Size]:
    record = observation.record
    return len(record.calls), len(record.attempts), size(observation.scenario)


class Trials(dict[Scenario, Trial]):
    """The trials that a search has kept, by their scenarios, and the best example of each bug."""

    def __init__(self) -> None:
        super().__init__()
        self.examples: dict[Bug, Trial] = {}

    def case_of(self, bug: Bug) -> Case:
        trial = self.examples[bug]
        return Case(trial.finding_of(bug), trial.observation.record, trial.fails_with(bug))

    def findings(self, rule: str) -> Iterator[Finding]:
        for trial in self.values():
            yield from (finding for finding in trial.verdict.findings if finding.rule == rule)

    def bugs_by_rule(self) -> dict[str, list[Bug]]:
        """Of each rule's bugs, the one with the best example comes first."""
        bugs = defaultdict(list)
        for bug in self.examples:
            bugs[bug.rule].append(bug)
        for same_rule in bugs.values():
            same_rule.sort(key=lambda bug: self.examples[bug].weight(bug))
        return dict(bugs)

    def failing_rules(self) -> list[str]:
        """The rules that fail the test, less those that only show another's bug."""
        failing = self._all_failing_rules()
        return [rule for rule in failing if not self.causes_of(rule)] or failing

    def causes_of(self, rule: str) -> set[str]:
        """The failing rules that explain this one, if each of its findings has such a cause."""
        failing = self._all_failing_rules()
        causes = [explanations(finding, "search", failing) for finding in self.findings(rule)]
        return set().union(*causes) if all(causes) else set()

    def _all_failing_rules(self) -> list[str]:
        failing = {bug.rule for bug, trial in self.examples.items() if trial.fails_with(bug)}
        return [
            rule for rule in dict.fromkeys(bug.rule for bug in self.examples) if rule in failing
        ]
