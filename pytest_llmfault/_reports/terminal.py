"""A report document as lines for a terminal."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._reports import outline
from pytest_llmfault._reports.findings import field, heading
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._safety.text import plain

_MOST_LISTED = 5


class Line(NamedTuple):
    text: str = ""
    style: Literal["bold", "red", "green", "yellow"] | None = None


def to_lines(document: Data) -> list[Line]:
    """Lists the findings, worst first, the flags of load runs, and the fault table."""
    if not document["summary"]["tests"]:
        return [Line(outline.NOTHING)]
    title = Line(outline.headline(document), "bold")
    return [title, *_findings(document), *_flags(document), *_faults(document)]


def _findings(document: Data) -> Iterator[Line]:
    for group in outline.groups(document):
        first, is_error = group.cases[0], group.level == "error"
        title = heading(group.level, group.rule, first["message"])
        yield Line()
        yield Line(title, "red" if is_error else "yellow")
        for label, text in outline.facts_of(first).items():
            yield from _field(label, text)
        places = list(group.by_place.items())
        for index, (place, cases) in enumerate(places[:_MOST_LISTED]):
            if index:
                yield from _field("Also at", place or "no line of the application")
            yield from _tests([outline.name_of(document["tests"][case["test"]]) for case in cases])
        if more := places[_MOST_LISTED:]:
            yield from _field("Also at", count(len(more), "more place"))


def _tests(names: list[str]) -> Iterator[Line]:
    names = list(dict.fromkeys(names))
    for index, name in enumerate(names[:_MOST_LISTED]):
        yield from _field("" if index else "In", name)
    if more := names[_MOST_LISTED:]:
        yield from _field("", f"... and {len(more)} more")


def _flags(document: Data) -> Iterator[Line]:
    flagged = [test for test in document["tests"] if test["flags"]]
    for test in flagged[:_MOST_LISTED]:
        yield Line()
        yield Line(plain(f"LOAD {test['id']}"), "yellow")
        for flag in test["flags"]:
            yield from _field("Flag", flag)
    if len(flagged) > _MOST_LISTED:
        yield Line(f"... and {count(len(flagged) - _MOST_LISTED, 'more load test')} with flags")


def _faults(document: Data) -> Iterator[Line]:
    for row in document["faults"]["targets"]:
        yield Line()
        yield Line(f"{plain(row['target'])}: {outline.coverage_of(row)}", "bold")
        yield from _field("Tested", ", ".join(f"{kind}({n})" for kind, n in row["tested"].items()))
        yield from _field("Never", ", ".join(outline.never_tested(row, document)))


def _field(label: str, text: str) -> Iterator[Line]:
    return map(Line, field(label, text))
