"""What a report document says, in the order in which every form of it says so."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.findings import IMPACTS
from pytest_llmfault._reports.findings import impact_text
from pytest_llmfault._reports.history_data import Data

NOTHING = "No test sent a request through llmfault."


class Group(NamedTuple):
    """The findings of one rule that do the same harm."""

    impact: str | None  # A report of release 0.1.0 has none.
    level: str
    rule: str
    by_place: dict[str, list[Data]]

    @property
    def cases(self) -> list[Data]:
        """The first at each place comes early, since it may be another bug."""
        lists = self.by_place.values()
        return [each[0] for each in lists] + [case for each in lists for case in each[1:]]


def groups(document: Data) -> list[Group]:
    """The findings, worst first: by impact, errors before warnings, and then the most frequent."""
    found: dict[tuple[str | None, str, str], dict[str, list[Data]]] = {}
    for finding in document["findings"]:
        if not finding["caught"]:
            key = finding.get("impact"), finding["level"], finding["rule"]
            found.setdefault(key, defaultdict(list))[place_of(finding)].append(finding)

    def rank(group: Group) -> tuple[int, bool, int]:
        cases = group.cases
        # An audit has ranked its findings already, and shows each in one scenario.
        order = cases[0]["test"] if document["source"] == "audit" else -len(cases)
        return IMPACTS.index(group.impact or "medium"), group.level != "error", order

    return sorted((Group(*key, places) for key, places in found.items()), key=rank)


def other_failures(document: Data) -> list[int]:
    """The indexes of the tests that failed without an error. An audit's only repeat a finding."""
    explained = {each["test"] for each in document["findings"] if each["level"] == "error"}
    return [
        index
        for index, test in enumerate(document["tests"])
        if test["outcome"] == "failed" and index not in explained and document["source"] == "pytest"
    ]


def noun_of(document: Data) -> str:
    return "test" if document["source"] == "pytest" else "scenario"


def headline(document: Data) -> str:
    summary = document["summary"]
    tests = count(summary["tests"], noun_of(document))
    found = f"{count(summary['errors'], 'error')}, {count(summary['warnings'], 'warning')}"
    return f"{tests} ({summary['failed']} failed), {count(summary['runs'], 'run')}: {found}"


def name_of(test: Data) -> str:
    """The id that pytest takes. That of a sweep's own report selects no test."""
    return str(test.get("sweep_of") or test["id"])


def scenario_of(finding: Data, document: Data) -> Data:
    return dict(document["tests"][finding["test"]]["scenarios"][finding["scenario"]])


def place_of(finding: Data) -> str:
    return _place(finding.get("at") or finding["site"])


def _place(site: Data | None) -> str:
    return f"{site['file']}:{site['line']} in {site['function']}" if site else ""


def facts_of(finding: Data) -> dict[str, str]:
    """The labelled fields of one finding, without those that are empty."""
    more = f" (and {count(finding['cases'] - 1, 'more case')})" * (finding["cases"] > 1)
    is_own = finding.get("owner", "application") == "application"
    facts = {
        "Expected": finding["expected"],
        "Observed": finding["observed"] + more,
        "Impact": impact_text(finding["impact"], finding["owner"]) if "impact" in finding else "",
        "At": place_of(finding),
        "From": "" if is_own else _place(finding["site"]),
        "Fix": finding["fix"],
    }
    if facts["From"] == facts["At"]:
        del facts["From"]
    return {label: text for label, text in facts.items() if text}


def covered(row: Data) -> int:
    return len(row["tested"]) + len(row.get("alike", ()))


def coverage_of(row: Data) -> str:
    kinds = f"{covered(row)} of {covered(row) + len(row['never'])} fault kinds"
    if alike := row.get("alike"):
        kinds += f" ({len(alike)} of them skipped as alike)"
    return f"{kinds}, {count(row['requests'], 'request')}"


def never_tested(row: Data, document: Data) -> Iterator[str]:
    """The kinds that never fired on a target. A whole group of them is named as one."""
    for group, members in groupby(document["faults"]["kinds"], key=lambda kind: kind["group"]):
        names = [kind["kind"] for kind in members]
        missed = [name for name in names if name in row["never"]]
        yield from [f"any {group} fault"] if missed == names else missed
