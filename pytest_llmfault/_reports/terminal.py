"""A report document as lines for a terminal."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from textwrap import wrap
from typing import Literal, NamedTuple

from pytest_llmfault._checks.rules import count
from pytest_llmfault._reports.figures import Data
from pytest_llmfault._reports.safe_text import plain

_WIDTH = 96
_MOST_LISTED = 5


class Line(NamedTuple):
    text: str = ""
    style: Literal["bold", "red", "green", "yellow"] | None = None


def to_lines(document: Data) -> list[Line]:
    """The findings by rule, the flags of load runs, and the fault table."""
    summary = document["summary"]
    if not summary["tests"]:
        return [Line("No test sent a request through llmfault.")]
    tests = count(summary["tests"], "test" if document["source"] == "pytest" else "scenario")
    found = f"{count(summary['errors'], 'error')}, {count(summary['warnings'], 'warning')}"
    heading = f"{tests} ({summary['failed']} failed), {count(summary['runs'], 'run')}: {found}"
    return [Line(heading, "bold"), *_findings(document), *_flags(document), *_faults(document)]


def _findings(document: Data) -> Iterator[Line]:
    findings = [finding for finding in document["findings"] if not finding["caught"]]
    for (level, rule), group in groupby(findings, key=lambda f: (f["level"], f["rule"])):
        cases = list(group)
        first = cases[0]
        yield Line()
        heading = plain(f"{level.upper()} {rule}: {first['message']}")
        yield Line(heading, "red" if level == "error" else "yellow")
        yield from _field("Expected", first["expected"])
        yield from _field("Observed", first["observed"])
        by_place = defaultdict(list)
        for case in cases:
            by_place[_place(case)].append(document["tests"][case["test"]]["id"])
        place, *others = by_place
        yield from _field("At", place)
        yield from _field("Fix", first["fix"])
        yield from _tests(by_place[place])
        for other in others[: _MOST_LISTED - 1]:
            yield from _field("Also at", other or "no line of the application")
            yield from _tests(by_place[other])
        if more := others[_MOST_LISTED - 1 :]:
            yield from _field("Also at", count(len(more), "more place"))


def _place(finding: Data) -> str:
    site = finding["site"]
    return f"{site['file']}:{site['line']} in {site['function']}" if site else ""


def _tests(names: list[str]) -> Iterator[Line]:
    for index, name in enumerate(_some(list(dict.fromkeys(names)))):
        yield from _field("" if index else "In", name)


def _flags(document: Data) -> Iterator[Line]:
    flagged = [test for test in document["tests"] if test["flags"]]
    for test in flagged[:_MOST_LISTED]:
        yield Line()
        yield Line(plain(f"LOAD {test['id']}"), "yellow")
        for flag in test["flags"]:
            yield from _field("Flag", flag)
    if len(flagged) > _MOST_LISTED:
        yield Line(f"... and {count(len(flagged) - _MOST_LISTED, 'more load test')} with flags")


def _faults(document: Data) -> Iterator[Line]:
    for row in document["faults"]["targets"]:
        tested, never = row["tested"], row["never"]
        kinds = f"{len(tested)} of {len(tested) + len(never)} fault kinds"
        yield Line()
        yield Line(f"{plain(row['target'])}: {kinds}, {count(row['requests'], 'request')}", "bold")
        yield from _field("Tested", ", ".join(f"{kind}({n})" for kind, n in tested.items()))
        yield from _field("Never", ", ".join(_by_group(never, document["faults"]["kinds"])))


def _by_group(never: list[str], kinds: list[Data]) -> Iterator[str]:
    for group, members in groupby(kinds, key=lambda kind: kind["group"]):
        names = [kind["kind"] for kind in members]
        missed = [name for name in names if name in never]
        yield from [f"any {group} fault"] if missed == names else missed


def _some(names: list[str]) -> list[str]:
    more = len(names) - _MOST_LISTED
    return names[:_MOST_LISTED] + [f"... and {more} more"] * (more > 0)


def _field(label: str, text: str) -> Iterator[Line]:
    head = f"    {label + ':' if label else '':<10}"
    for line in wrap(
        plain(text), _WIDTH - len(head), break_long_words=False, break_on_hyphens=False
    ):
        yield Line(head + line)
        head = " " * len(head)
