"""The message of a `SpecViolation`."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from textwrap import fill, indent

from pytest_llmfault._checks.rules import Breach, count
from pytest_llmfault._model.errors import Finding
from pytest_llmfault._model.events import Record, Site
from pytest_llmfault._reports.safe_text import plain
from pytest_llmfault._reports.timeline import timeline

_WIDTH = 96
_MAX_CASES = 3


def violation_text(findings: Sequence[Finding], record: Record, reproduction: str) -> str:
    """Each broken rule once, then the timeline, then the code that reproduces the failure."""
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.rule, finding.level].append(finding)
    names = dict.fromkeys(rule for rule, _ in groups)
    sections = [f"{count(len(names), 'rule')} broken: {', '.join(names)}"]
    sections += ["\n".join(_describe(group)) for group in groups.values()]

    if record.attempts or record.calls:
        shown = [finding for group in groups.values() for finding in group[:_MAX_CASES]]
        attempts = {attempt.number for finding in shown for attempt in finding.attempts}
        calls = {f.call for f in shown if isinstance(f, Breach) and f.call and _is_about_call(f)}
        clock = "simulated" if record.simulated else "real"
        table = indent(timeline(record, attempts, calls), "  ")
        sections.append(f"Timeline, in {clock} seconds (> marks the evidence):\n{table}")
    if reproduction:
        sections.append(f"Reproduce with:\n{indent(reproduction, '    ')}")
    return "\n\n".join(sections)


def _is_about_call(breach: Breach) -> bool:
    return f"call {breach.call} " in breach.observed


def _describe(group: list[Finding]) -> Iterator[str]:
    first = group[0]
    yield f"{first.level.upper()} {first.rule}: {plain(first.message)}"
    # Cases that read alike add nothing, and without attempts to look up each one counts.
    cases = list({(case.expected, case.observed): case for case in group}.values())
    shown = cases[: 1 if first.attempts else _MAX_CASES]
    for case in shown:
        yield _field("Expected", case.expected)
        yield _field("Observed", case.observed)
    if len(group) > len(shown):
        yield _field("Also", f"{count(len(group) - len(shown), 'more case')} like this")
    if site := _site(first):
        # A short path is one that editors and terminals can follow.
        file = site.file.removeprefix(os.getcwd() + os.sep)
        yield f"    At:       {plain(f'{file}:{site.line} in {site.function}')}"
    if first.fix:
        yield _field("Fix", first.fix)


def _site(finding: Finding) -> Site | None:
    if isinstance(finding, Breach):
        return finding.site
    return finding.attempts[-1].site if finding.attempts else None


def _field(label: str, text: str) -> str:
    head = f"    {label + ':':<10}"
    return fill(
        plain(text),
        _WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )
