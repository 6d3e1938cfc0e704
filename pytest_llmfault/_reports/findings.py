"""The messages of failed tests and of warnings, each with its findings explained in full."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from textwrap import indent

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._reports.facts import facts_of
from pytest_llmfault._reports.grouping import by_bug
from pytest_llmfault._reports.printing import PrintedTest
from pytest_llmfault._reports.reach import Reach
from pytest_llmfault._reports.stored import finding_data, short_file
from pytest_llmfault._reports.terminal import WIDTH, fact_lines, heading
from pytest_llmfault._reports.timeline import timeline
from pytest_llmfault._safety.text import plain

_MAX_CASES = 3


@dataclass(frozen=True)
class Case:
    """A finding with its example: the smallest scenario that shows the bug."""

    finding: Finding
    record: Record
    fails: bool
    reproduction: PrintedTest | None = None
    notes: tuple[str, ...] = ()


def place(site: Site) -> str:
    return plain(f"{short_file(site.file)}:{site.line} in {site.function}")


def _describe(same_bug: Sequence[Finding], notes: Iterable[str]) -> Iterator[str]:
    worst, others = same_bug[0], []
    if not worst.attempts:
        # The timeline cannot show these cases, so those that read differently are spelled out.
        distinct = {(case.expected, case.observed): case for case in same_bug}
        others = [finding_data(case) for case in list(distinct.values())[1:_MAX_CASES]]
    yield heading(worst.level, worst.rule, worst.message)
    yield from fact_lines(facts_of(finding_data(worst, cases=len(same_bug)), notes, others))


def explain(
    findings: Sequence[Finding], record: Record, reproduction: object = "", *notes: str
) -> str:
    """Each bug once, then the timeline, then the code that reproduces the failure."""
    bugs = by_bug(findings)
    sections = ["\n".join(_describe(same_bug, notes)) for same_bug in bugs]
    if record.all_attempts or record.calls:
        shown = [finding for same_bug in bugs for finding in same_bug[:_MAX_CASES]]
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


def cases_text(
    cases: Sequence[Case], scenarios: int, reach: Reach, shortfall: Sequence[str] = ()
) -> str:
    """The message of a failed `verify`. It ends in a test, which can be pasted as it stands."""
    rules = ", ".join(case.finding.rule for case in cases)
    headline = f"{count(len(cases), 'rule')} broken in {count(scenarios, 'scenario')}: {rules}"
    sections = ["\n".join([headline, str(reach), *shortfall])]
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
