"""Writes a report's blocks as lines for a terminal."""

from collections.abc import Iterable, Iterator
from textwrap import indent, wrap
from typing import Literal, NamedTuple

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._reports.blocks import (
    Block,
    Code,
    Fact,
    FaultsTested,
    FindingBlock,
    Headline,
    Listing,
    ReachTables,
    Section,
    Table,
)
from pytest_llmfault._reports.fault_table import coverage_of, never_tested
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.outline import blocks_of
from pytest_llmfault._safety.text import plain, plain_lines

WIDTH = 96
_MOST_LISTED = 5


class Line(NamedTuple):
    text: str = ""
    style: Literal["bold", "red", "green", "yellow"] | None = None


def to_lines(document: Data) -> list[Line]:
    return [line for block in blocks_of(document) for line in _block(block)]


def heading(level: str, rule: str, message: str) -> str:
    return plain(f"{level.upper()} {rule}: {message}")


def fact_lines(facts: Iterable[Fact], *, margin: int = 4, label_width: int = 10) -> Iterator[str]:
    """Writes the labels in one column, and the texts in another. An empty text has no line."""
    for label, text, is_code in facts:
        head = " " * margin + (f"{label}: " if label else "").ljust(label_width)
        if is_code:
            yield head + plain(text)
            continue
        yield from wrap(
            plain(text),
            WIDTH,
            initial_indent=head,
            subsequent_indent=" " * len(head),
            break_long_words=False,
            break_on_hyphens=False,
        )


def table_lines(table: Table) -> list[str]:
    """Aligns the columns, and starts each marked row with a "!"."""
    rows = [["", *table.columns]]
    rows += (["!" if index in table.marked else "", *row] for index, row in enumerate(table.rows))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _block(block: Block) -> Iterator[Line]:
    match block:
        case Headline():
            yield Line(block.text, "bold")
        case str():
            yield from map(Line, wrap(plain(block), WIDTH))
        case FindingBlock():
            title = heading(block.level, block.rule, block.message)
            yield Line()
            yield Line(title, "red" if block.level == "error" else "yellow")
            yield from map(Line, fact_lines(block.facts))
        case Listing(reason="flagged"):
            yield from _flagged(block)
        case Listing(reason="failed"):
            pass  # pytest lists the failed tests in the terminal itself.
        case Section():
            yield Line()
            yield Line(plain(block.title), "bold")
            for inner in block.blocks:
                yield from _block(inner)
        case Table():
            yield from (Line(plain(line)) for line in table_lines(block))
        case Code():
            yield from map(Line, indent(plain_lines(block.text), "    ").split("\n"))
        case FaultsTested():
            yield from _faults(block)
        case ReachTables():
            pass  # The sentences at the top have named what was not reached.


def _flagged(listing: Listing) -> Iterator[Line]:
    for test in listing.tests[:_MOST_LISTED]:
        yield Line()
        yield Line(plain(f"LOAD {test.name}"), "yellow")
        yield from map(Line, fact_lines(Fact("Flag", flag) for flag in test.flags))
    if more := listing.tests[_MOST_LISTED:]:
        yield Line(f"... and {count(len(more), 'more load test')} with flags")


def _faults(faults: FaultsTested) -> Iterator[Line]:
    for row in faults.targets:
        tested = ", ".join(f"{kind}({times})" for kind, times in row["tested"].items())
        never = ", ".join(never_tested(row, faults.kinds))
        yield Line()
        yield Line(f"{plain(row['target'])}: {coverage_of(row)}", "bold")
        yield from map(Line, fact_lines([Fact("Tested", tested), Fact("Never", never)]))
