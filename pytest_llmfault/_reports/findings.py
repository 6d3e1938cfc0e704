"""Findings as text. Every failure, summary and command shows them through this module."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from textwrap import indent, wrap

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding, worst_first
from pytest_llmfault._reports.printing import PrintedTest
from pytest_llmfault._reports.timeline import timeline
from pytest_llmfault._safety.text import plain

WIDTH = 96
_MAX_CASES = 3
_INSTALLED = re.compile(r".*(?:site|dist)-packages[/\\]")


@dataclass(frozen=True)
class Case:
    """One broken rule, in the smallest scenario that breaks it."""

    finding: Finding
    record: Record
    fails: bool
    reproduction: PrintedTest | None = None
    notes: tuple[str, ...] = ()


def heading(level: str, rule: str, message: str) -> str:
    return plain(f"{level.upper()} {rule}: {message}")


def field(label: str, text: str, width: int = WIDTH) -> list[str]:
    """The lines of one labelled field. Empty text has none."""
    head = f"    {label + ':' if label else '':<10}"
    return wrap(
        plain(text),
        width,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )


def impact_text(impact: str, owner: str) -> str:
    whose = {"application": "the application", "sdk": "the SDK's defaults"}
    return f"{impact}, and the cause is in {whose.get(owner, f'the library {owner}')}"


def short_file(file: str, root: str | None = None) -> str:
    """A library's file from its package on, and the application's from the project's root."""
    return _INSTALLED.sub("", file).removeprefix((root or os.getcwd()) + os.sep)


def place(site: Site) -> str:
    return plain(f"{short_file(site.file)}:{site.line} in {site.function}")


def way_to(path: Sequence[Site]) -> Iterator[str]:
    """For a line in a library: the application's line that leads to it, and the way between."""
    own = [index for index, site in enumerate(path) if not _INSTALLED.match(site.file)]
    if own and own[-1] < len(path) - 1:
        yield f"    From:     {place(path[own[-1]])}"
    between = path[own[-1] + 1 if own else 0 : -1]
    names = dict.fromkeys(site.function for site in between if not site.function.startswith("<"))
    yield from field("Through", " > ".join(names))


def describe(alike: Sequence[Finding], notes: Iterable[str] = ()) -> Iterator[str]:
    """The heading and the fields of findings that broke the same rule."""
    first = alike[0]
    yield heading(first.level, first.rule, first.message)
    # Cases that read alike add nothing. Those without attempts to look up are each spelled out.
    cases = list({(case.expected, case.observed): case for case in alike}.values())
    shown = cases[: 1 if first.attempts else _MAX_CASES]
    for case in shown:
        yield from field("Expected", case.expected)
        yield from field("Observed", case.observed)
    if len(alike) > len(shown):
        yield from field("Also", f"{count(len(alike) - len(shown), 'more case')} like this")
    yield from field("Impact", impact_text(first.impact, first.owner))
    if first.at:
        # Editors and terminals can follow a path only if it is on one line.
        yield f"    At:       {place(first.at)}"
        yield from way_to(first.path)
    yield from field("Fix", first.fix)
    for note in notes:
        yield from field("Note", note)


def explain(
    findings: Sequence[Finding], record: Record, reproduction: object = "", *notes: str
) -> str:
    """Each broken rule once, then the timeline, then the code that reproduces the failure."""
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.rule, finding.level].append(finding)
    for group in groups.values():
        group.sort(key=worst_first)
    sections = ["\n".join(describe(group, notes)) for group in groups.values()]
    if record.all_attempts or record.calls:
        shown = [finding for group in groups.values() for finding in group[:_MAX_CASES]]
        attempts = {attempt.number for finding in shown for attempt in finding.attempts}
        calls = {f.call for f in shown if f.call and f.about_call}
        clock = "simulated" if record.simulated else "real"
        table = indent(timeline(record, attempts, calls), "  ")
        sections.append(f"Timeline, in {clock} seconds (> marks the evidence):\n{table}")
    if reproduction:
        sections.append(f"Reproduce with:\n{indent(str(reproduction), '    ')}")
    return "\n\n".join(sections)


def violation_text(findings: Sequence[Finding], record: Record, reproduction: str) -> str:
    """The message of a failed `check`."""
    names = dict.fromkeys(finding.rule for finding in findings)
    summary = f"{count(len(names), 'rule')} broken: {', '.join(names)}"
    return f"{summary}\n\n{explain(findings, record, reproduction)}"


def cases_text(cases: Sequence[Case], scenarios: int) -> str:
    """The message of a failed `verify`."""
    rules = ", ".join(case.finding.rule for case in cases)
    sections = [f"{count(len(cases), 'rule')} broken in {count(scenarios, 'scenario')}: {rules}"]
    for number, case in enumerate(cases, 1):
        if len(cases) > 1:
            sections.append(f" {number} of {len(cases)} ".center(WIDTH, "-"))
        sections.append(explain([case.finding], case.record, case.reproduction, *case.notes))
    return "\n\n".join(sections)


def warning_text(finding: Finding) -> str:
    """The message of a `ResilienceWarning`."""
    lines = (
        f"{finding.rule}: {finding.message}",
        f"Expected: {finding.expected}. Observed: {finding.observed}.",
        f"{finding.fix} To accept this, add the rule to ignore= or llmfault_ignore.",
    )
    return "\n".join(map(plain, lines))


def outside_warning(explorer: str, hosts: Iterable[str]) -> str:
    return plain(
        f"{explorer} repeated real connections to {', '.join(sorted(hosts))}. Declare each with "
        "llmfault.service(...), mock it, or name a model's gateway in llmfault_hosts."
    )
