"""Decides which findings are shown as one, and counts them. No output does either by itself."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_llmfault._model.findings import IMPACTS, Bug, Finding, worst_first
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.stored import bug_of
from pytest_llmfault._specs import all_rules


def by_bug(findings: Iterable[Finding]) -> list[list[Finding]]:
    """The findings of each bug, with the worst first in each list."""
    bugs: dict[Bug, list[Finding]] = defaultdict(list)
    for finding in findings:
        bugs[finding.bug].append(finding)
    return [sorted(same_bug, key=worst_first) for same_bug in bugs.values()]


class Group(NamedTuple):
    """What a summary shows and counts as one finding: a bug, and those that the same edit fixes.

    Each bug is the list of its stored findings, from any number of tests, with the worst first.
    """

    bugs: list[list[Data]]

    @property
    def worst(self) -> Data:
        return self.bugs[0][0]

    @property
    def findings(self) -> list[Data]:
        return [finding for same_bug in self.bugs for finding in same_bug]


def grouped(findings: Iterable[Data]) -> list[Group]:
    """Groups stored findings. Of equal impact and level, the most frequent comes first."""
    bugs: dict[Bug, list[Data]] = defaultdict(list)
    for finding in findings:
        bugs[bug_of(finding)].append(finding)
    for same_bug in bugs.values():
        same_bug.sort(key=lambda finding: (_is_warning(finding), _impact_rank(finding)))

    def rank(same_bug: list[Data]) -> tuple[int, bool, int]:
        return _impact_rank(same_bug[0]), _is_warning(same_bug[0]), -len(same_bug)

    groups: list[Group] = []
    for same_bug in sorted(bugs.values(), key=rank):
        if group := next((each for each in groups if _covers(each.worst, same_bug[0])), None):
            group.bugs.append(same_bug)
        else:
            groups.append(Group([same_bug]))
    return groups


def groups_in(document: Data) -> list[Group]:
    """The findings of a report, without the errors that their tests expected."""
    findings = [finding for finding in document["findings"] if not finding["caught"]]
    if document["source"] == "audit":
        # An audit has ranked its findings already, and lists their scenarios in that order.
        findings.sort(key=lambda finding: finding["test"])
    return grouped(findings)


def counts_of(groups: Sequence[Group]) -> dict[str, int]:
    """How many findings there are: in all, of each level, and of each impact."""
    warnings = sum(_is_warning(group.worst) for group in groups)
    impacts = [group.worst.get("impact") for group in groups]
    return {
        "total": len(groups),
        "errors": len(groups) - warnings,
        "warnings": warnings,
        **{impact: impacts.count(impact) for impact in IMPACTS},
    }


def _covers(worse: Data, other: Data) -> bool:
    """One retry loop often breaks several rules, and a single edit fixes them all."""
    if _is_warning(worse) and not _is_warning(other):
        return False  # An error fails the run, so it must not be hidden under a warning.
    at = bug_of(worse).at
    return at is not None and at == bug_of(other).at and all(map(_is_retry_loop, (worse, other)))


def _is_retry_loop(finding: Data) -> bool:
    """An SDK's retries are left out, since their line is only where the request was sent."""
    rule = all_rules().get(finding["rule"])
    return rule is not None and rule.is_about_retries and finding.get("owner") != "sdk"


def _is_warning(finding: Data) -> bool:
    return bool(finding["level"] != "error")


def _impact_rank(finding: Data) -> int:
    return IMPACTS.index(finding.get("impact", "medium"))
