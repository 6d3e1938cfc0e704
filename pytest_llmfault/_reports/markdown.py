"""A report document as GitHub's Markdown, short enough for a comment on a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._reports import outline
from pytest_llmfault._reports.history_data import Data

# GitHub refuses a comment of over 65,536 characters.
MOST_BYTES = 60_000
_MOST_LISTED = 5
_MOST_FAILURES = 20
_LONGEST_FAILURE = 300
# No word of this form is markup, mentions a person, or becomes a link.
_PLAIN_WORD = re.compile(
    r"""(?!.*(?:www\.|gh-\d))\(?['"]?[^\W_]+(?:[-'/.,_][^\W_]+)*[%'"]?\)?[,.;:?]?""", re.IGNORECASE
)


def to_markdown(document: Data) -> str:
    """The worst comes first, so what does not fit matters least."""
    parts, room, left_out = [], MOST_BYTES - 200, 0
    for part in _parts(document):
        if (size := len(part.encode()) + len("\n\n")) <= room:
            parts.append(part)
            room -= size
        else:
            left_out += 1
    if left_out:
        parts.append(f"For its length, this leaves out {count(left_out, 'part')} of the report.")
    return "\n\n".join(parts) + "\n"


def _parts(document: Data) -> Iterator[str]:
    yield f"## llmfault: {_prose(document['title'])}"
    has_tests = document["summary"]["tests"]
    yield f"**{outline.headline(document) if has_tests else outline.NOTHING}**"
    yield from map(_prose, document.get("notes", ()))
    groups = outline.groups(document)
    if groups:
        yield _overview(groups)
    yield from (_finding(group, document) for group in groups if group.impact != "low")
    if failures := [document["tests"][index] for index in outline.other_failures(document)]:
        yield _listing("Other tests that failed", [*map(_failure, failures)], _MOST_FAILURES)
    if low := [group for group in groups if group.impact == "low"]:
        yield "### Findings with a low impact"
        yield from (_details(group.rule, _finding(group, document)) for group in low)
    if flagged := [test for test in document["tests"] if test["flags"]]:
        flags = [f"{_code(test['id'])}: {_prose('; '.join(test['flags']))}" for test in flagged]
        yield _listing("Load runs with high rates or slow calls", flags, _MOST_LISTED)
    for section in document["sections"]:
        yield "\n\n".join([f"### {_prose(section['title'])}", *map(_block, section["blocks"])])
    if rows := document["faults"]["targets"]:
        yield _listing("Faults tested", [_coverage(row, document) for row in rows], _MOST_FAILURES)


def _overview(groups: Iterable[outline.Group]) -> str:
    """The table holds only our own words, since no escape is safe in every renderer's cells."""
    rows = [
        f"| {group.impact or ''} | {group.level} | `{group.rule}` | {len(group.by_place)} |"
        for group in groups
    ]
    return "\n".join(["| Impact | Level | Rule | Places |", "|---|---|---|---|", *rows])


def _finding(group: outline.Group, document: Data) -> str:
    first = group.cases[0]
    scenario = outline.scenario_of(first, document)
    items = [
        f"**{label}:** {_code(text) if label in ('At', 'From') else _prose(text)}"
        for label, text in outline.facts_of(first).items()
    ]
    items += (f"**Note:** {_prose(note)}" for note in scenario["notes"])
    for index, (place, cases) in enumerate(list(group.by_place.items())[:_MOST_LISTED]):
        where = _code(place) if place else "no line of the application"
        if document["source"] == "pytest":
            tests = _tests(outline.name_of(document["tests"][case["test"]]) for case in cases)
            items.append(f"**Also at:** {where}, in {tests}" if index else f"**In:** {tests}")
        elif index:
            items.append(f"**Also at:** {where}")
    if (more := len(group.by_place) - _MOST_LISTED) > 0:
        items.append(f"**Also at:** {count(more, 'more place')}")
    test = document["tests"][first["test"]]
    parts = [f"### {group.level.capitalize()}: `{group.rule}`", _prose(first["message"])]
    parts.append("\n".join(f"- {item}" for item in items))
    if code := scenario["reproduction"] or (not test.get("sweep_of") and test.get("command")):
        parts.append(_details("Reproduce", _fence(code)))
    return "\n\n".join(parts)


def _tests(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_LISTED
    return ", ".join(map(_code, distinct[:_MOST_LISTED])) + f" and {more} more" * (more > 0)


def _failure(test: Data) -> str:
    first_line = (test["failure"] or "").partition("\n")[0][:_LONGEST_FAILURE]
    return ": ".join(map(_code, filter(None, [outline.name_of(test), first_line])))


def _coverage(row: Data, document: Data) -> str:
    text = f"{_code(row['target'])}: {outline.coverage_of(row)}."
    if never := ", ".join(outline.never_tested(row, document)):
        text += f" Never tested: {_prose(never)}."
    return text


def _listing(title: str, items: Sequence[str], most: int) -> str:
    more = [f"and {len(items) - most} more"] * (len(items) > most)
    return f"### {title}\n\n" + "\n".join(f"- {item}" for item in [*items[:most], *more])


def _block(block: Data) -> str:
    if block["type"] == "code":
        return _fence(block["text"])
    if block["type"] != "table":
        return _prose(block["text"])
    marked = block.get("marked", ())
    rows = [["", *block["columns"]]]
    rows += (["!" * (index in marked), *row] for index, row in enumerate(block["rows"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    legend = ", in which ! marks a finding" * bool(marked)
    return _details(f"The table{legend}", _fence("\n".join(lines)))


def _details(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _prose(text: str) -> str:
    """Any word that could be more than text goes into a code span, where nothing is."""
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
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{' '.join(text.splitlines())}{pad}{ticks}"


def _fence(text: str) -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}\n{text.rstrip()}\n{ticks}"


def _ticks(text: str, fewest: int) -> str:
    """More backticks than the text has in a row."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
