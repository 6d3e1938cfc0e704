"""Writes a report's blocks as one HTML file that needs nothing else.

Servers of CI artifacts often forbid scripts, so all that is text is written here. The script adds
the timelines, the plots and the list of tests, from the document that the page holds as data.
"""

import base64
import hashlib
import html
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from string import Template

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._reports.blocks import (
    Block,
    Code,
    Example,
    FaultsTested,
    Figure,
    FindingBlock,
    Headline,
    ListedTest,
    Listing,
    ReachTables,
    Section,
    Table,
)
from pytest_llmfault._reports.facts import facts_of
from pytest_llmfault._reports.fault_table import coverage_of, kinds_covered
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.outline import NOTHING, blocks_of, noun_of

_SCRIPTS = ("elements.js", "events.js", "timeline.js", "plot.js", "scenario.js", "page.js")
_SIGNS = {"error": "✕", "failed": "✕", "finding": "!", "warning": "▲"}
_FIRST_ROWS, _MOST_ROWS = 5, 50
_ALIKE = "skipped as alike to a fault that was tested"


class _Markup(str):
    """Only `_el` makes this. Any other string is text, and is escaped."""


_Content = str | Iterable["_Content"] | None


def to_html(document: Data) -> str:
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    findings = [finding | {"facts": facts_of(finding)} for finding in document["findings"]]
    data = json.dumps(document | {"findings": findings}, separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=html.escape(document["title"]),
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        style=style,
        body=_body(document),
        script=script,
        # Without a "<", nothing in the data can end the element or begin a comment.
        data=data.replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _el(selector: str, *children: _Content, **attributes: object) -> _Markup:
    tag, *classes = selector.split(".")
    given = {"class": " ".join(classes).strip() or None, **attributes}
    written = "".join(
        f' {name.replace("_", "-")}="{html.escape("" if value is True else str(value))}"'
        for name, value in given.items()
        if value is not None and value is not False
    )
    return _Markup(f"<{tag}{written}>{_joined(children)}</{tag}>")


def _joined(child: _Content) -> str:
    if isinstance(child, str):
        return child if isinstance(child, _Markup) else html.escape(child)
    return "".join(map(_joined, child or ()))


def _body(document: Data) -> str:
    blocks = blocks_of(document)
    header = [_block(block) for block in blocks if isinstance(block, Headline)]
    header += (_el("p.note", block) for block in blocks if isinstance(block, str))
    cards = [_block(block) for block in blocks if isinstance(block, FindingBlock | Listing)]
    if not cards:
        verdict = "✓ No findings." if document["tests"] else NOTHING
        cards = [_el("p.card.empty", verdict)]
    sections: list[tuple[str, str, _Content]] = [("findings", "Findings", cards)]
    for block in blocks:
        if isinstance(block, Section):
            sections.append((f"section-{len(sections)}", block.title, _block(block)))
        elif isinstance(block, FaultsTested):
            sections.append(("faults", "Faults tested", _block(block)))
        elif isinstance(block, ReachTables):
            sections.append(("reach", "Reach", _block(block)))
    if document["tests"]:
        noun = noun_of(document)
        advice = f"Timelines and the list of {noun}s need scripts, which cannot run here. "
        advice += "Download this file and open it to see them."
        sections.append(("tests", f"{noun.capitalize()}s", _el("p.card.empty.scriptless", advice)))
    links = (_el("a", title, href=f"#{name}") for name, title, _ in sections)
    main = (_el("section", _el("h2", title), body, id=name) for name, title, body in sections)
    contents = _el("nav.contents", links, aria_label="Sections")
    return _joined([_el("header", header), contents, _el("main", main)])


def _block(block: Block) -> _Content:
    match block:
        case Headline():
            title = _el("h1", _el("span.quiet", "llmfault report "), block.title)
            tiles = _el("div.tiles", map(_tile, block.figures))
            return [_el("div.heading", title), _el("p", block.text), tiles]
        case str():
            return _el("p", block)
        case FindingBlock():
            return _finding_card(block)
        case Listing():
            return _listing_card(block)
        case Section():
            return map(_block, block.blocks)
        case Table():
            return _table(block)
        case Code():
            return _code(block.text)
        case FaultsTested():
            return _fault_table(block)
        case ReachTables():
            return ([_el("h4", title), _table(table)] for title, table in block.tables.items())


def _tile(figure: Figure) -> _Markup:
    text = _el("b", figure.value), " ", _el("span", figure.label)
    return _el(f"a.tile.{figure.level}", text, href=f"#{figure.section}")


def _finding_card(finding: FindingBlock) -> _Markup:
    impact = finding.impact and _el(f"span.badge.{finding.impact}", f"{finding.impact} impact")
    title = [_badge(finding.level), impact, _el("code", finding.rule), _el("span", finding.message)]
    rows = [
        _example_row(example, is_open=index == 0 and finding.impact != "low")
        for index, example in enumerate(finding.examples[:_MOST_ROWS])
    ]
    return _card(finding.level, title, rows, len(finding.examples))


def _listing_card(listing: Listing) -> _Markup:
    level, badge = ("error", "failed") if listing.reason == "failed" else ("warning", "warning")
    rows = [_test_row(test) for test in listing.tests[:_MOST_ROWS]]
    return _card(level, [_badge(badge), listing.title], rows, len(listing.tests))


def _card(level: str, title: Sequence[_Content], rows: Sequence[_Markup], total: int) -> _Markup:
    more = None
    if total > _FIRST_ROWS:
        rest = f"The other {total - len(rows):,} are in the list below, and in the JSON report."
        note = _el("p.empty.quiet", rest) if total > len(rows) else None
        summary = _el("summary", f"{total - _FIRST_ROWS:,} more")
        more = _el("details.rest", summary, rows[_FIRST_ROWS:], note)
    top = _el("div.top", _el("h3", ([part, " "] for part in title)))
    return _el(f"article.card.{level}", top, _el("div", rows[:_FIRST_ROWS], more))


def _example_row(example: Example, *, is_open: bool) -> _Markup:
    summary = _el("summary", _el("code", example.name), " ", _quiet(example.details))
    facts = (
        [_el("dt", label), _el("dd", _el("code", text) if is_code else text)]
        for label, text, is_code in example.facts
    )
    body = [_el("dl.facts", facts), _el("div.scripted", data_finding=example.position)]
    if example.reproduction:
        body += _el("h4", "Reproduce"), _code(example.reproduction)
    return _el("details.row", summary, _el("div.body", body), open=is_open)


def _test_row(test: ListedTest) -> _Markup:
    """The script puts the whole test in place of this body."""
    summary = _el("summary", _el("code", test.name), " ", _quiet(test.flags))
    body = _el("div.body.scripted", map(_code, test.snippets), data_test=test.position)
    return _el("details.row", summary, body)


def _quiet(parts: Iterable[str]) -> _Markup:
    return _el("span.quiet", " · ".join(filter(None, parts)))


def _badge(name: str) -> _Markup:
    return _el(f"span.badge.{name}", f"{_SIGNS[name]} {name}")


def _code(text: str) -> _Markup:
    return _el("div.code", _el("pre", _el("code", text), tabindex=0))


def _table(table: Table) -> _Markup:
    rows = [
        _el(
            "tr.marked" if index in table.marked else "tr",
            _el(
                "th",
                first,
                [" ", _badge("finding")] if index in table.marked else None,
                scope="row",
            ),
            (_el("td", text) for text in others),
        )
        for index, (first, *others) in enumerate(table.rows)
    ]
    head = _el("tr", (_el("th", name, scope="col") for name in table.columns))
    element = _el("table.plain", _el("thead", head), _el("tbody", rows))
    return _el("div.card.wide", element, tabindex=0)


def _fault_table(faults: FaultsTested) -> _Content:
    kinds = [kind["kind"] for kind in faults.kinds]
    sizes = Counter(kind["group"] for kind in faults.kinds)
    groups = (_el("th.group", name, scope="colgroup", colspan=n) for name, n in sizes.items())
    head = [
        _el("tr", _el("td.corner", rowspan=2), groups),
        _el("tr", (_el("th.kind", _el("span", kind), scope="col") for kind in kinds)),
    ]
    table = _el(
        "table.matrix",
        _el("colgroup"),
        (_el("colgroup.group", span=size) for size in sizes.values()),
        _el("thead", head),
        _el("tbody", (_el("tr", _fault_row(row, kinds)) for row in faults.targets)),
    )
    has_alike = any(row.get("alike") for row in faults.targets)
    legend = _el(
        "p.legend",
        _el("span", _el("span.cell", "●"), "tested"),
        _el("span", _el("span.cell.broken", "✕"), "tested, and led to an error"),
        _el("span", _el("span.cell", "≈"), _ALIKE) if has_alike else None,
        _el("span", _el("span.never"), "never tested"),
    )
    return [legend, _el("div.card.wide", table)]


def _fault_row(row: Data, kinds: Sequence[str]) -> Iterator[_Markup]:
    target, tested = row["target"], row["tested"]
    covered = kinds_covered(row)
    share = _el("span.share", f"{covered} of {covered + len(row['never'])}")
    yield _el("th", _el("code", target), " ", share, scope="row", title=coverage_of(row))
    for kind in kinds:
        cell = None
        if kind in tested or kind in row.get("alike", ()):
            how = f"fired {count(tested[kind], 'time')}" if kind in tested else _ALIKE
            label = f"{kind} on {target}: {how}"
            selector, sign = "button.cell", "●" if kind in tested else "≈"
            if kind in row["broken"]:
                selector, sign = "button.cell.broken", "✕"
                label += ", and led to an error"
            names = {"title": label, "aria_label": label, "data_target": target, "data_kind": kind}
            cell = _el(selector, sign, tabindex=-1, **names)
        elif kind in row["never"]:
            label = f"{kind}: never tested"
            cell = _el("span.never", role="img", title=label, aria_label=label)
        yield _el("td", cell)
