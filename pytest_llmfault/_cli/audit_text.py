"""An audit as lines for a terminal of 100 columns."""

import itertools
from collections.abc import Iterator, Sequence
from textwrap import indent, wrap

from pytest_llmfault._checks.rules import count
from pytest_llmfault._cli.colour import Style, paint
from pytest_llmfault._explore.audit import Audit, tables
from pytest_llmfault._explore.audit.document import about_the_test
from pytest_llmfault._explore.report import Case
from pytest_llmfault._reports import plain, violation_text

_WIDTH = 100
_GAP = "  "
_INDENT = "    "
# What each column but the first may take before its cells wrap. The first has the rest.
_ROOM = (11, 15, 8, 17, 22)


def audit_lines(audit: Audit) -> Iterator[str]:
    yield from _behaviour(audit)
    if audit.cases:
        yield from _findings(audit.cases)
    yield from _policy(audit)
    yield ""
    yield _summary(audit)


def _title(text: str) -> str:
    return paint(f"== {plain(text)} ".ljust(_WIDTH, "="), "bold")


def _behaviour(audit: Audit) -> Iterator[str]:
    groups = [(tables.heading(each), tables.grouped_rows(each)) for each in audit.conducts]
    rows = [row for _, own in groups for row in own]
    widths = _widths([tables.COLUMNS, *(row.cells for row in rows)])
    yield _title(f"What {audit.factory} does")
    yield "One call for each fault, which hits every request to one model. Time is simulated."
    for heading, own in groups:
        yield ""
        yield from (paint(line, "bold") for line in _wrapped(heading, _WIDTH, _GAP))
        yield from _row(tables.COLUMNS, widths, " ")
        yield from _row(["-" * width for width in widths], widths, " ")
        for row in own:
            yield from _row(row.cells, widths, paint("!", "red") if row.breaks_a_rule else " ")
    yield ""
    legend = "* except those named in another row; `llmfault faults` lists them all"
    yield legend + "    ! an error, shown below" * any(row.breaks_a_rule for row in rows)


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    _, *columns = zip(*rows, strict=True)
    widths = [
        min(max(len(plain(cell)) for cell in column), room)
        for column, room in zip(columns, _ROOM, strict=True)
    ]
    return [_WIDTH - 2 - sum(widths) - len(_GAP) * len(widths), *widths]


def _row(cells: Sequence[str], widths: Sequence[int], mark: str) -> Iterator[str]:
    first, *others = cells
    columns = [_wrapped(first, widths[0], _GAP)]
    columns += (_wrapped(cell, width) for cell, width in zip(others, widths[1:], strict=True))
    for parts in itertools.zip_longest(*columns, fillvalue=""):
        padded = (part.ljust(width) for part, width in zip(parts, widths, strict=True))
        yield f"{mark} {_GAP.join(padded)}".rstrip()
        mark = " "


def _wrapped(text: str, width: int, hanging: str = "") -> list[str]:
    return wrap(plain(text), width, subsequent_indent=hanging, break_on_hyphens=False)


def _findings(cases: Sequence[Case]) -> Iterator[str]:
    parts = [case.reproduction.partition("\n\n") for case in cases]
    yield ""
    yield _title("Findings, worst first")
    yield "Each has a test that fails until it is mended. The tests need these imports:"
    yield ""
    yield from (_INDENT + line for line in _merged([imports for imports, _, _ in parts]))
    for case, (_, _, test) in zip(cases, parts, strict=True):
        head, *fields = violation_text([case.finding], case.record, "").split("\n\n")[1].split("\n")
        yield ""
        yield from (
            paint(line, "red" if case.fails else "yellow")
            for line in _wrapped(head, _WIDTH, _INDENT)
        )
        yield from fields
        for note in case.notes:
            yield from _wrapped(f"{_INDENT}Note:     {note}", _WIDTH, " " * 14)
        yield ""
        yield indent(test.strip("\n"), _INDENT)


def _merged(blocks: Sequence[str]) -> list[str]:
    """Import statements, with one line for each module."""
    names: dict[str, set[str]] = {}
    for line in sorted({line for block in blocks for line in block.splitlines()}):
        start, is_from, imported = line.partition(" import ")
        names.setdefault(start, set()).update(imported.split(", ") if is_from else ())
    return [
        f"{start} import {', '.join(sorted(each))}" if each else start
        for start, each in sorted(names.items(), key=lambda item: bool(item[1]))
    ]


def _policy(audit: Audit) -> Iterator[str]:
    yield ""
    yield _title("Inferred policy")
    yield about_the_test(audit)
    yield ""
    yield indent(audit.test, _INDENT)
    if audit.notes:
        yield ""
        yield "Notes:"
    for note in audit.notes:
        yield from _wrapped(f"  - {note}", _WIDTH, _INDENT)


def _summary(audit: Audit) -> str:
    errors = sum(case.fails for case in audit.cases)
    warnings = len(audit.cases) - errors
    found = f"{count(errors, 'error')} and {count(warnings, 'warning')}"
    work = f"{count(audit.scenarios, 'scenario')}, with {audit.requests:,} simulated requests"
    style: Style = "red" if errors else "yellow" if warnings else "green"
    return paint(f"{found if audit.cases else 'No findings'} in {work}.", style)
