"""Shows an audit as lines for a terminal of 100 columns, or as a report document."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from textwrap import indent, shorten, wrap

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._audit import tables
from pytest_llmfault._audit.audit import Audit
from pytest_llmfault._audit.inference.drafts import join_names
from pytest_llmfault._model.findings import IMPACTS, Finding
from pytest_llmfault._reports.document import Code, Section, Table, build_report
from pytest_llmfault._reports.entries import Probe, ShownRun
from pytest_llmfault._reports.findings import Case, describe, field, heading, place
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.printing import block, import_lines
from pytest_llmfault._safety.text import plain, plain_lines
from pytest_llmfault._specs import all_rules

# This takes a text and the name of a style, and returns the text in that style.
Paint = Callable[[str, str], str]

_WIDTH = 100
_SHORTEST_GIST = 40
_MOST_STRETCH = 4
_GAP = "  "
_INDENT = "    "
# Each column but the first wraps its cells at this width. The first gets the room that is left.
_ROOM = (8, 7, 13, 8, 15, 20)


def to_document(audit: Audit) -> Data:
    shown_runs = [ShownRun.of(case.finding.rule, case) for case in audit.cases]
    sections = [Section("Inferred policy", [_test_intro(audit), Code(audit.test), *audit.notes])]
    for behaviour in audit.behaviours:
        rows = [tables.cells(reaction) for reaction in behaviour.reactions]
        marked = [row for row, each in enumerate(behaviour.reactions) if each.breaks_a_rule]
        sections.append(Section(tables.heading(behaviour), [Table(tables.COLUMNS, rows, marked)]))
        shown_runs += (
            ShownRun(
                f"{behaviour.target}: {tables.name_of(reaction.fault)}",
                reaction.record,
                probe=Probe(
                    behaviour.target, reaction.fault.kind, reaction.findings, reaction.is_endless
                ),
            )
            for reaction in behaviour.reactions
        )
    return build_report(f"Audit of {audit.factory}", shown_runs, sections)


def _test_intro(audit: Audit) -> str:
    intro = "Paste this test to keep the policy that was seen. Check first that you mean it."
    if audit.test_breaks:
        return (
            f"{intro} Until the findings are mended, it fails with {join_names(audit.test_breaks)}."
        )
    return intro


def audit_lines(audit: Audit, paint: Paint) -> Iterator[str]:
    if audit.cases:
        yield from (*_findings(audit.cases, paint), "")
    yield from _behaviour(audit, paint)
    yield from ("", *_policy(audit, paint), "", *_summary(audit, paint))


def _title(text: str, paint: Paint) -> str:
    return paint(f"== {plain(text)} ".ljust(_WIDTH, "="), "bold")


def _behaviour(audit: Audit, paint: Paint) -> Iterator[str]:
    groups = [(tables.heading(each), tables.grouped_rows(each)) for each in audit.behaviours]
    rows = [row for _, own in groups for row in own]
    widths = _widths([row.cells for row in rows])
    yield _title(f"What {audit.factory} does", paint)
    yield "In each row, a fault hits all of one call's requests to the model. Time is simulated."
    for title, own in groups:
        yield ""
        yield from (paint(line, "bold") for line in _wrapped(title, _WIDTH, _GAP))
        yield from _row(tables.COLUMNS, widths, " ")
        yield from _row(["-" * width for width in widths], widths, " ")
        for row in own:
            yield from _row(row.cells, widths, paint("!", "red") if row.breaks_a_rule else " ")
    yield ""
    counted = "The attempts include the SDK's retries. " * bool(widths[2])
    yield f"{counted}`llmfault faults` lists each group of faults."
    if any(row.breaks_a_rule for row in rows):
        yield "A row that begins with ! shows a finding of high or medium impact."


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """A column that says nothing in any row gets no width, and is left out."""
    _, *columns = zip(tables.COLUMNS, *rows, strict=True)
    widths = [
        _width(column, room) * (set(column[1:]) != {"-"})
        for column, room in zip(columns, _ROOM, strict=True)
    ]
    # Each row starts with a mark and a space.
    return [_WIDTH - len("! ") - sum(widths) - len(_GAP) * sum(map(bool, widths)), *widths]


def _width(column: Sequence[str], room: int) -> int:
    """It takes more than its room rather than break a name, unless that is very long."""
    cells = [plain(cell) for cell in column]
    longest_word = max(len(word) for cell in cells for word in cell.split(" "))
    return max(min(max(map(len, cells)), room), min(longest_word, room + _MOST_STRETCH))


def _row(cells: Sequence[str], widths: Sequence[int], mark: str) -> Iterator[str]:
    first, *others = itertools.compress(cells, widths)
    widths = list(filter(None, widths))
    columns = [_wrapped(first, widths[0], _GAP)]
    columns += (_wrapped(cell, width) for cell, width in zip(others, widths[1:], strict=True))
    for parts in itertools.zip_longest(*columns, fillvalue=""):
        padded = (part.ljust(width) for part, width in zip(parts, widths, strict=True))
        yield f"{mark} {_GAP.join(padded)}".rstrip()
        mark = " "


def _wrapped(text: str, width: int, hanging: str = "") -> list[str]:
    return wrap(plain(text), width, subsequent_indent=hanging, break_on_hyphens=False)


def by_cause(cases: Sequence[Case]) -> list[list[Case]]:
    """One retry loop often breaks several rules, and a single edit fixes it."""
    groups: dict[object, list[Case]] = {}
    for index, case in enumerate(cases):
        finding = case.finding
        is_shared = (
            finding.at and finding.owner != "sdk" and all_rules()[finding.rule].is_about_retries
        )
        groups.setdefault(finding.at if is_shared else index, []).append(case)
    return list(groups.values())


def _findings(cases: Sequence[Case], paint: Paint) -> Iterator[str]:
    groups = by_cause(cases)
    serious = [group for group in groups if group[0].finding.impact != "low"]
    tests = [test for group in serious if (test := group[0].reproduction)]
    yield _title("Findings, worst first", paint)
    if serious:
        yield "Each has a test that fails until it is mended. The tests need these imports:"
        yield from ("", block(import_lines(each for test in tests for each in test.imports)))
    for case, *others in serious:
        title, *fields = describe([case.finding], case.notes)
        yield ""
        yield from (paint(line, _style(case)) for line in _wrapped(title, _WIDTH, _INDENT))
        yield from fields
        for other in (each.finding for each in others):
            text = f"This line breaks {other.rule} too. {other.message} {other.fix}"
            yield from field("Also", text)
        yield from ("", block([case.reproduction.function])) if case.reproduction else ()
    if minor := [group for group in groups if group not in serious]:
        yield from [""] * bool(serious)
        yield "These are of low impact. The report that --html writes has their details and tests."
        yield from (paint(_in_a_line(case.finding), _style(case)) for case, *_ in minor)


def _style(case: Case) -> str:
    return "red" if case.fails else "yellow"


def _in_a_line(finding: Finding) -> str:
    at = finding.at
    where = "in the SDK" if finding.owner == "sdk" else f"at {place(at)}" if at else ""
    # Every unexpected error has the same message, so only its exception says anything.
    what = finding.observed if finding.rule == "unexpected-error" else finding.message
    start = heading(finding.level, f"{finding.rule} {where}".strip(), "")
    return start + shorten(
        plain(what), max(_WIDTH - len(start), _SHORTEST_GIST), placeholder=" ..."
    )


def _policy(audit: Audit, paint: Paint) -> Iterator[str]:
    yield _title("Inferred policy", paint)
    yield from _wrapped(_test_intro(audit), _WIDTH)
    yield ""
    yield indent(plain_lines(audit.test), _INDENT)
    if audit.notes:
        yield ""
        yield "Notes:"
    for note in audit.notes:
        yield from _wrapped(f"  - {note}", _WIDTH, _INDENT)


def _summary(audit: Audit, paint: Paint) -> Iterator[str]:
    """It names the serious findings again, since the end is what stays on the screen."""
    work = f"{count(audit.scenarios, 'scenario')}, with {audit.requests:,} simulated requests"
    leads = [group[0] for group in by_cause(audit.cases)]
    if not leads:
        yield paint(f"No findings in {work}.", "green")
        return
    for finding in (case.finding for case in leads if case.finding.impact != "low"):
        at = finding.at
        yield f"{finding.impact:<8}{finding.rule}" + (f" at {place(at)}" if at else "")
    impacts = [case.finding.impact for case in leads]
    tally = join_names([f"{impacts.count(each)} {each}" for each in IMPACTS if each in impacts])
    style = "red" if any(case.fails for case in audit.cases) else "yellow"
    yield paint(f"{count(len(leads), 'finding')} ({tally}) in {work}.", style)
