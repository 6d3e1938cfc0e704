"""Shows an audit as lines for a terminal of 100 columns, or as a report document."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from textwrap import indent, shorten, wrap

from pytest_llmfault._audit import tables
from pytest_llmfault._audit.audit import Audit
from pytest_llmfault._audit.behaviour import Behaviour, Reaction
from pytest_llmfault._audit.inference.policy import InferredPolicy
from pytest_llmfault._model.events import Record
from pytest_llmfault._reports.blocks import Code, Section, Table
from pytest_llmfault._reports.document import Report
from pytest_llmfault._reports.entries import EntryBuilder
from pytest_llmfault._reports.facts import also_broken, facts_of, place_of
from pytest_llmfault._reports.fault_table import FaultTally
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.grouping import Group, counts_of, grouped
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.outline import audit_result
from pytest_llmfault._reports.printing import block, import_lines
from pytest_llmfault._reports.reach import reach_lines
from pytest_llmfault._reports.stored import finding_data
from pytest_llmfault._reports.terminal import fact_lines, heading
from pytest_llmfault._safety.text import Mask, plain, plain_lines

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
    report, mask = Report(), Mask()
    report.add_reach(audit.reach)
    for case in audit.cases:
        outcome = "failed" if case.finding.level == "error" else "warned"
        entry = EntryBuilder(case.finding.rule, outcome, _tally_of(case.record), mask)
        entry.show_case(case.finding.rule, case)
        report.add(entry.data())
    sections = []
    if policy := audit.policy:
        test = Code(str(policy.test))
        sections.append(Section("Inferred policy", [policy.introduction, test, *policy.notes]))
    if audit.notes:
        sections.append(Section("Notes", audit.notes))
    for behaviour in audit.behaviours:
        rows = [tables.cells(reaction) for reaction in behaviour.reactions]
        marked = [row for row, each in enumerate(behaviour.reactions) if each.breaks_a_rule]
        sections.append(Section(tables.heading(behaviour), [Table(tables.COLUMNS, rows, marked)]))
        for reaction in behaviour.reactions:
            report.add(_reaction_entry(behaviour, reaction, mask))
    document = report.document(f"Audit of {audit.name}", source="audit", sections=sections)
    document["summary"] |= {"scenarios": audit.scenarios, "requests": audit.requests}
    document["summary"]["complete"] = not audit.shortfall
    document["notes"] += map(mask.text, audit.shortfall)
    return document


def _reaction_entry(behaviour: Behaviour, reaction: Reaction, mask: Mask) -> Data:
    """Only names the rules that the fault breaks. The entry of a case shows each in full."""
    outcome, failure, tally = "passed", None, _tally_of(reaction.record)
    if broken := dict.fromkeys(f"{each.rule} ({each.level})" for each in reaction.findings):
        outcome, failure = "warned", f"This scenario breaks {', '.join(broken)}."
    elif reaction.is_endless:
        failure = "The application retried for as long as the fault lasted."
    if reaction.is_endless or any(finding.level == "error" for finding in reaction.findings):
        outcome = "failed"
        tally.mark_broken(behaviour.target, reaction.fault.kind)
    title = (
        f"{behaviour.target}{tables.place_of_stage(behaviour)}: {tables.name_of(reaction.fault)}"
    )
    entry = EntryBuilder(title, outcome, tally, mask)
    entry.show(title, reaction.record)
    return entry.data(failure=failure)


def _tally_of(record: Record) -> FaultTally:
    tally = FaultTally()
    tally.count(record)
    return tally


def audit_lines(audit: Audit, paint: Paint) -> Iterator[str]:
    # As in the report document, a finding's `test` is the index of its case.
    cases = enumerate(audit.cases)
    groups = grouped(finding_data(case.finding) | {"test": index} for index, case in cases)
    yield from (*reach_lines(audit.reach), "")
    if groups:
        yield from (*_findings(groups, audit.cases, paint), "")
    if audit.behaviours:
        yield from _behaviour(audit, paint)
    if audit.policy:
        yield from ("", *_policy(audit.policy, paint))
    elif not audit.shortfall and not audit.reach.through_server:
        yield "Add --policy to get a test that keeps its retries, timeouts, breakers and fallbacks."
    if notes := [*(audit.policy.notes if audit.policy else ()), *audit.notes]:
        yield from ("", *_notes(notes))
    yield from ("", *_summary(audit, groups, paint))


def _title(text: str, paint: Paint) -> str:
    return paint(f"== {plain(text)} ".ljust(_WIDTH, "="), "bold")


def _behaviour(audit: Audit, paint: Paint) -> Iterator[str]:
    groups = [(tables.heading(each), tables.grouped_rows(each)) for each in audit.behaviours]
    rows = [row for _, own in groups for row in own]
    widths = _widths([row.cells for row in rows])
    yield _title(f"What {audit.name} does", paint)
    time = "real" if audit.reach.through_server else "simulated"
    yield f"In each row, one fault hits the model for the rest of one call. Time is {time}."
    for title, own in groups:
        yield ""
        yield from (paint(line, "bold") for line in _wrapped(title, _WIDTH, _GAP))
        yield from _row(tables.COLUMNS, widths, " ")
        yield from _row(["-" * width for width in widths], widths, " ")
        for row in own:
            yield from _row(row.cells, widths, paint("!", "red") if row.breaks_a_rule else " ")
    yield ""
    counted = "The attempts include the SDK's retries. " if widths[2] else ""
    yield f"{counted}`llmfault faults` lists each group of faults."
    if any(row.breaks_a_rule for row in rows):
        yield "A row that begins with ! shows a finding of high or medium impact."


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """A column that says nothing in any row gets no width, and is left out."""
    _, *columns = zip(tables.COLUMNS, *rows, strict=True)
    widths = [
        0 if set(column[1:]) == {"-"} else _width(column, room)
        for column, room in zip(columns, _ROOM, strict=True)
    ]
    # Each row starts with a mark and a space.
    return [_WIDTH - len("! ") - sum(widths) - len(_GAP) * sum(map(bool, widths)), *widths]


def _width(column: Sequence[str], room: int) -> int:
    """A column takes more than its room rather than break a name, unless the name is very long."""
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


def _findings(groups: Sequence[Group], cases: Sequence[Case], paint: Paint) -> Iterator[str]:
    serious = [(g, cases[g.worst["test"]]) for g in groups if g.worst["impact"] != "low"]
    minor = [group.worst for group in groups if group.worst["impact"] == "low"]
    yield _title("Findings, worst first", paint)
    if serious:
        tests = [case.reproduction for _, case in serious if case.reproduction]
        sentence = "Each has a test that fails until it is fixed."
        if imports := block(import_lines(each for test in tests for each in test.imports)):
            yield from (f"{sentence} The tests need these imports:", "", imports)
        else:
            yield sentence
    for group, case in serious:
        finding = group.worst
        title = heading(finding["level"], finding["rule"], finding["message"])
        yield ""
        yield from (paint(line, _style(finding)) for line in _wrapped(title, _WIDTH, _INDENT))
        yield from fact_lines([*facts_of(finding, case.notes), *also_broken(group)])
        if case.reproduction:
            yield from ("", block([case.reproduction.function]))
    if serious and minor:
        yield ""
    if minor:
        yield "These are of low impact. The report that --html writes has their details and tests."
        yield from (paint(_in_a_line(finding), _style(finding)) for finding in minor)


def _style(finding: Data) -> str:
    return "red" if finding["level"] == "error" else "yellow"


def _in_a_line(finding: Data) -> str:
    name = f"{finding['rule']} in the SDK" if finding["owner"] == "sdk" else _rule_at_place(finding)
    # Every unexpected error has the same message, so only its exception says anything.
    what = finding["observed"] if finding["rule"] == "unexpected-error" else finding["message"]
    start = heading(finding["level"], name, "")
    return start + shorten(what, max(_WIDTH - len(start), _SHORTEST_GIST), placeholder=" ...")


def _rule_at_place(finding: Data) -> str:
    place = place_of(finding)
    return f"{finding['rule']} at {place}" if place else str(finding["rule"])


def _policy(policy: InferredPolicy, paint: Paint) -> Iterator[str]:
    yield _title("Inferred policy", paint)
    yield from _wrapped(policy.introduction, _WIDTH)
    yield ""
    yield indent(plain_lines(str(policy.test)), _INDENT)


def _notes(notes: Sequence[str]) -> Iterator[str]:
    yield "Notes:"
    for note in notes:
        sentence, *to_paste = note.split("\n")
        yield from _wrapped(f"  - {sentence}", _WIDTH, _INDENT)
        yield from (_INDENT + plain(line) for line in to_paste)


def _summary(audit: Audit, groups: Sequence[Group], paint: Paint) -> Iterator[str]:
    """Names the serious findings again, since the end is what stays on the screen."""
    for finding in (group.worst for group in groups):
        if finding["impact"] != "low":
            yield f"{finding['impact']:<8}{_rule_at_place(finding)}"
    counts = counts_of(groups)
    style = "red" if counts["errors"] else "yellow" if counts["warnings"] else "green"
    if audit.shortfall and style == "green":
        style = "yellow"
    yield paint(audit_result(counts, audit.scenarios, audit.requests), style)
    for sentence in audit.shortfall:
        yield from _wrapped(sentence, _WIDTH, _GAP)
