"""The parts of a report. `outline` decides what they say, and each writer only how they look.

Every string here is plain text, which a writer must never let pass for markup.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_llmfault._reports.history_data import Data


class Figure(NamedTuple):
    """One number of the headline, for a writer that has room to show it large."""

    value: str
    label: str
    section: Literal["findings", "faults", "tests"]  # where the details are
    level: str = ""  # "error" or "warning", if the number should alarm


@dataclass(frozen=True)
class Headline:
    title: str
    text: str
    figures: Sequence[Figure]


class Fact(NamedTuple):
    """One labelled field. With no label, it continues the list that the field before began."""

    label: str
    text: str
    is_code: bool = False  # A place or a command, which is of use only on one unbroken line.


class Example(NamedTuple):
    """One test or scenario in which a finding showed."""

    name: str
    details: Sequence[str]
    facts: Sequence[Fact]
    reproduction: str
    position: int  # among the findings of the report document


@dataclass(frozen=True)
class FindingBlock:
    level: str
    impact: str | None  # A report of release 0.1.0 has none.
    rule: str
    message: str
    facts: Sequence[Fact]  # of the worst example, and then where else the finding showed
    examples: Sequence[Example]  # The worst comes first.


class ListedTest(NamedTuple):
    position: int  # among the tests of the report document
    name: str
    failure: str  # the first line only
    flags: Sequence[str]
    snippets: Sequence[str]  # the whole failure, and the code and the command that repeat it


@dataclass(frozen=True)
class Listing:
    """Tests that need a look, although they have no finding to show."""

    reason: Literal["failed", "flagged"]
    title: str
    tests: Sequence[ListedTest]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    marked: Sequence[int] = ()  # the indexes of the rows with a finding of high or medium impact


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Section:
    """A part of the report that its maker adds."""

    title: str
    blocks: Sequence[str | Table | Code]


@dataclass(frozen=True)
class FaultsTested:
    """The `kinds` and `targets` of `fault_table`."""

    kinds: Sequence[Data]
    targets: Sequence[Data]


@dataclass(frozen=True)
class ReachTables:
    """Every stage, tool and handler. The sentences on reach are paragraphs, near the top."""

    tables: Mapping[str, Table]  # by title


# A string is a paragraph.
Block = (
    Headline | str | FindingBlock | Listing | Section | Table | Code | FaultsTested | ReachTables
)
