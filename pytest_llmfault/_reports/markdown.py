"""Writes a report's blocks as GitHub's Markdown, short enough for a comment on a pull request."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._reports.blocks import (
    Block,
    Code,
    FaultsTested,
    FindingBlock,
    Headline,
    ListedTest,
    Listing,
    ReachTables,
    Section,
    Table,
)
from pytest_llmfault._reports.fault_table import coverage_of, never_tested
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.outline import blocks_of
from pytest_llmfault._reports.terminal import table_lines

# GitHub refuses a comment of over 65,536 characters.
MOST_BYTES = 60_000
_MOST_FLAGGED = 5
_MOST_ITEMS = 20
# No word of this form is markup, mentions a person, or becomes a link.
_PLAIN_WORD = re.compile(
    r"""(?!.*(?:www\.|gh-\d))\(?['"]?[^\W_]+(?:[-'/.,_][^\W_]+)*[%'"]?\)?[,.;:?]?""", re.IGNORECASE
)


def to_markdown(document: Data) -> str:
    """The worst comes first, so what does not fit matters least."""
    parts, room, left_out = [], MOST_BYTES - 200, 0
    for part in _parts(blocks_of(document)):
        if (size := len(part.encode()) + len("\n\n")) <= room:
            parts.append(part)
            room -= size
        else:
            left_out += 1
    if left_out:
        parts.append(f"For its length, this leaves out {count(left_out, 'part')} of the report.")
    return "\n\n".join(parts) + "\n"


def _parts(blocks: Sequence[Block]) -> Iterator[str]:
    """Each part can be left out without breaking the markup of another."""
    findings = [block for block in blocks if isinstance(block, FindingBlock)]
    first_low = next((finding for finding in findings if finding.impact == "low"), None)
    for block in blocks:
        if findings and block is findings[0]:
            yield _overview(findings)
        if block is first_low:
            yield "### Findings with a low impact"
        yield _block(block)


def _block(block: Block) -> str:
    match block:
        case Headline():
            return f"## llmfault: {_prose(block.title)}\n\n**{block.text}**"
        case str():
            return _prose(block)
        case FindingBlock(impact="low"):
            return _details(block.rule, _finding(block))
        case FindingBlock():
            return _finding(block)
        case Listing(reason="failed"):
            return _list(block.title, [*map(_failure, block.tests)], _MOST_ITEMS)
        case Listing():
            return _list(block.title, [*map(_flags, block.tests)], _MOST_FLAGGED)
        case Section():
            return "\n\n".join([f"### {_prose(block.title)}", *map(_block, block.blocks)])
        case Table():
            summary = "The table, in which ! marks a finding" if block.marked else "The table"
            return _details(summary, _fence("\n".join(table_lines(block))))
        case Code():
            return _fence(block.text)
        case FaultsTested():
            rows = [_coverage(row, block.kinds) for row in block.targets]
            return _list("Faults tested", rows, _MOST_ITEMS)
        case ReachTables():
            tables = (
                _details(title, _fence("\n".join(table_lines(table))))
                for title, table in block.tables.items()
            )
            return "\n\n".join(["### Reach", *tables])


def _overview(findings: Iterable[FindingBlock]) -> str:
    """The table holds only our own words, since no escape is safe in every renderer's cells."""
    numbers = Counter((finding.impact or "", finding.level, finding.rule) for finding in findings)
    rows = [
        f"| {impact} | {level} | `{rule}` | {number} |"
        for (impact, level, rule), number in numbers.items()
    ]
    return "\n".join(["| Impact | Level | Rule | Findings |", "|---|---|---|---|", *rows])


def _finding(finding: FindingBlock) -> str:
    items: list[str] = []
    for fact in finding.facts:
        text = _code(fact.text) if fact.is_code else _prose(fact.text)
        if fact.label:
            items.append(f"- **{fact.label}:** {text}")
        else:
            items[-1] += f", {text}"
    title = f"### {finding.level.capitalize()}: `{finding.rule}`"
    parts = [title, _prose(finding.message), "\n".join(items)]
    if reproduction := finding.examples[0].reproduction:
        parts.append(_details("Reproduce", _fence(reproduction)))
    return "\n\n".join(parts)


def _failure(test: ListedTest) -> str:
    return ": ".join(_code(text) for text in (test.name, test.failure) if text)


def _flags(test: ListedTest) -> str:
    return f"{_code(test.name)}: {_prose('; '.join(test.flags))}"


def _coverage(row: Data, kinds: Sequence[Data]) -> str:
    text = f"{_code(row['target'])}: {coverage_of(row)}."
    if never := ", ".join(never_tested(row, kinds)):
        text += f" Never tested: {_prose(never)}."
    return text


def _list(title: str, items: Sequence[str], most: int) -> str:
    shown = list(items[:most])
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return f"### {title}\n\n" + "\n".join(f"- {item}" for item in shown)


def _details(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _prose(text: str) -> str:
    """Any word that could be read as markup goes into a code span, where it cannot be."""
    words = text.split()
    runs: list[tuple[bool, list[str]]] = []
    for index, word in enumerate(words):
        starts_a_list = index == 0 and re.fullmatch(r"\d+[.)]", word)
        is_plain = bool(_PLAIN_WORD.fullmatch(word)) and not starts_a_list
        if not runs or runs[-1][0] != is_plain:
            runs.append((is_plain, []))
        runs[-1][1].append(word)
    return " ".join(" ".join(run) if is_plain else _phrase(" ".join(run)) for is_plain, run in runs)


def _phrase(text: str) -> str:
    """Leaves the sentence's punctuation outside the code span."""
    return _code(text[:-1]) + text[-1] if len(text) > 1 and text[-1] in ",." else _code(text)


def _code(text: str) -> str:
    ticks = _ticks(text, 1)
    pad = " " if "`" in text else ""
    return f"{ticks}{pad}{' '.join(text.splitlines())}{pad}{ticks}"


def _fence(text: str) -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}\n{text.rstrip()}\n{ticks}"


def _ticks(text: str, fewest: int) -> str:
    """More backticks than the text has in a row."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
