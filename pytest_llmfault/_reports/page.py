"""A report document as one HTML file that needs nothing else.

Servers of CI artifacts often forbid scripts, so all that is text is written here. The script adds
the timelines, the plots and the list of tests, from the document that the page holds as data.
"""

import base64
import hashlib
import html
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from string import Template

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._reports import outline
from pytest_llmfault._reports.history_data import Data

_SCRIPTS = ("elements.js", "events.js", "timeline.js", "plot.js", "scenario.js", "page.js")
_SIGNS = {"error": "✕", "failed": "✕", "finding": "!", "warning": "▲"}
_FIRST_ROWS, _MOST_ROWS = 5, 50
_ALIKE = "skipped as alike to a fault that was tested"


class _Markup(str):
    """Only `_el` makes this. Any other string is text, and is escaped."""


_Child = str | Iterable["_Child"] | None


def to_html(document: Data) -> str:
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    data = json.dumps(document, separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=html.escape(document["title"]),
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        style=style,
        body=_body(document),
        script=script,
        # Without a "<", nothing in it can end the element or begin a comment.
        data=data.replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _el(selector: str, *children: _Child, **attributes: object) -> _Markup:
    tag, *classes = selector.split(".")
    given = {"class": " ".join(classes).strip() or None, **attributes}
    written = "".join(
        f' {name.replace("_", "-")}="{html.escape("" if value is True else str(value))}"'
        for name, value in given.items()
        if value is not None and value is not False
    )
    return _Markup(f"<{tag}{written}>{_joined(children)}</{tag}>")


def _joined(child: _Child) -> str:
    if isinstance(child, str):
        return child if isinstance(child, _Markup) else html.escape(child)
    return "".join(map(_joined, child or ()))


def _body(document: Data) -> str:
    sections: list[tuple[str, str, _Child]] = [("findings", "Findings", _findings(document))]
    for number, section in enumerate(document["sections"], 1):
        sections.append((f"section-{number}", section["title"], map(_block, section["blocks"])))
    if document["faults"]["targets"]:
        sections.append(("faults", "Faults tested", _fault_table(document)))
    if document["tests"]:
        noun = outline.noun_of(document)
        advice = f"Timelines and the list of {noun}s need scripts, which cannot run here. "
        advice += "Download this file and open it to see them."
        sections.append(("tests", f"{noun.capitalize()}s", _el("p.card.empty.scriptless", advice)))
    links = (_el("a", title, href=f"#{name}") for name, title, _ in sections)
    main = (_el("section", _el("h2", title), body, id=name) for name, title, body in sections)
    contents = _el("nav.contents", links, aria_label="Sections")
    return _joined([_header(document), contents, _el("main", main)])


def _header(document: Data) -> _Markup:
    summary, targets = document["summary"], document["faults"]["targets"]
    tested, never = sum(map(outline.covered, targets)), sum(len(row["never"]) for row in targets)

    def tile(section: str, value: str, label: str, look: str = "") -> _Markup:
        return _el(f"a.tile.{look}", _el("b", value), " ", _el("span", label), href=f"#{section}")

    tiles = [
        tile("findings", f"{n:,}", level + "s" * (n != 1), level * bool(n))
        for level, n in (("error", summary["errors"]), ("warning", summary["warnings"]))
    ]
    on_targets = f"faults tested, on {count(len(targets), 'target')}"
    in_runs = f"{outline.noun_of(document)}s failed, in {count(summary['runs'], 'run')}"
    tiles.append(tile("faults", f"{tested:,} of {tested + never:,}", on_targets))
    tiles.append(tile("tests", f"{summary['failed']:,} of {summary['tests']:,}", in_runs))
    title = _el("h1", _el("span.quiet", "llmfault report "), document["title"])
    notes = (_el("p.note", note) for note in document.get("notes", ()))
    return _el("header", _el("div.heading", title), _el("div.tiles", tiles), notes)


def _findings(document: Data) -> _Child:
    groups, tests = outline.groups(document), document["tests"]
    positions = {id(finding): index for index, finding in enumerate(document["findings"])}
    cards = [_rule_card(group, document, positions) for group in groups]
    if failed := outline.other_failures(document):
        rows = [_test_row(index, tests[index]) for index in failed[:_MOST_ROWS]]
        card = _card("error", [_badge("failed"), "Other tests that failed"], rows, len(failed))
        cards.insert(sum(group.impact != "low" for group in groups), card)
    if flagged := [index for index, test in enumerate(tests) if test["flags"]]:
        rows = [_test_row(index, tests[index]) for index in flagged[:_MOST_ROWS]]
        title = [_badge("warning"), "Load runs with high rates or slow calls"]
        cards.append(_card("warning", title, rows, len(flagged)))
    return cards or _el("p.card.empty", "✓ No findings." if tests else outline.NOTHING)


def _rule_card(group: outline.Group, document: Data, positions: Mapping[int, int]) -> _Markup:
    cases = group.cases
    impact = group.impact and _el(f"span.badge.{group.impact}", f"{group.impact} impact")
    title = [_badge(group.level), impact, _el("code", group.rule), _el("span", cases[0]["message"])]
    rows = [
        _case_row(case, document, positions[id(case)], is_open=not index and group.impact != "low")
        for index, case in enumerate(cases[:_MOST_ROWS])
    ]
    return _card(group.level, title, rows, len(cases))


def _card(level: str, title: Sequence[_Child], rows: Sequence[_Markup], total: int) -> _Markup:
    more = None
    if total > _FIRST_ROWS:
        rest = f"The other {total - len(rows):,} are in the list below, and in the JSON report."
        note = _el("p.empty.quiet", rest) if total > len(rows) else None
        summary = _el("summary", f"{total - _FIRST_ROWS:,} more")
        more = _el("details.rest", summary, rows[_FIRST_ROWS:], note)
    top = _el("div.top", _el("h3", ([part, " "] for part in title)))
    return _el(f"article.card.{level}", top, _el("div", rows[:_FIRST_ROWS], more))


def _case_row(finding: Data, document: Data, position: int, *, is_open: bool) -> _Markup:
    test, scenario = document["tests"][finding["test"]], outline.scenario_of(finding, document)
    place = outline.place_of(finding)
    name, about = outline.name_of(test), [scenario["title"] if test.get("sweep_of") else "", place]
    if document["source"] == "audit":
        name, about = place or "No line of the application", []
    summary = _el("summary", _el("code", name), " ", _quiet(about))
    facts = [
        [_el("dt", label), _el("dd", _el("code", text) if label in ("At", "From") else text)]
        for label, text in outline.facts_of(finding).items()
    ]
    code = scenario["reproduction"] or (None if test.get("sweep_of") else test.get("command"))
    body = _el(
        "div.body",
        _el("dl.facts", facts),
        (_el("p.note", note) for note in scenario["notes"]),
        _el("div.scripted", data_finding=position),
        code and [_el("h4", "Reproduce"), _code(code)],
    )
    return _el("details.row", summary, body, open=is_open)


def _test_row(index: int, test: Data) -> _Markup:
    """The script puts the whole test in place of this body."""
    texts = [test["failure"], *(each["reproduction"] for each in test["scenarios"])]
    summary = _el("summary", _el("code", outline.name_of(test)), " ", _quiet(test["flags"]))
    codes = map(_code, filter(None, [*texts, test.get("command")]))
    return _el("details.row", summary, _el("div.body.scripted", codes, data_test=index))


def _quiet(parts: Iterable[str]) -> _Markup:
    return _el("span.quiet", " · ".join(filter(None, parts)))


def _badge(name: str) -> _Markup:
    return _el(f"span.badge.{name}", f"{_SIGNS[name]} {name}")


def _code(text: str) -> _Markup:
    return _el("div.code", _el("pre", _el("code", text), tabindex=0))


def _block(block: Data) -> _Child:
    if block["type"] == "code":
        return _code(block["text"])
    if block["type"] != "table":
        return _el("p", block["text"])
    marked = block.get("marked", ())
    rows = [
        _el(
            "tr.marked" if index in marked else "tr",
            _el("th", first, [" ", _badge("finding")] if index in marked else None, scope="row"),
            (_el("td", text) for text in others),
        )
        for index, (first, *others) in enumerate(block["rows"])
    ]
    head = _el("tr", (_el("th", name, scope="col") for name in block["columns"]))
    table = _el("table.plain", _el("thead", head), _el("tbody", rows))
    return _el("div.card.wide", table, tabindex=0)


def _fault_table(document: Data) -> _Child:
    kinds = [each["kind"] for each in document["faults"]["kinds"]]
    sizes = Counter(each["group"] for each in document["faults"]["kinds"])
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
        _el("tbody", (_el("tr", _fault_row(row, kinds)) for row in document["faults"]["targets"])),
    )
    has_alike = any(row.get("alike") for row in document["faults"]["targets"])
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
    covered = outline.covered(row)
    share = _el("span.share", f"{covered} of {covered + len(row['never'])}")
    yield _el("th", _el("code", target), " ", share, scope="row", title=outline.coverage_of(row))
    for kind in kinds:
        cell = None
        if kind in tested or kind in row.get("alike", ()):
            is_broken = kind in row["broken"]
            how = f"fired {count(tested[kind], 'time')}" if kind in tested else _ALIKE
            label = f"{kind} on {target}: {how}"
            label += ", and led to an error" * is_broken
            sign = "✕" if is_broken else "●" if kind in tested else "≈"
            names = {"title": label, "aria_label": label, "data_target": target, "data_kind": kind}
            cell = _el("button.cell" + ".broken" * is_broken, sign, tabindex=-1, **names)
        elif kind in row["never"]:
            label = f"{kind}: never tested"
            cell = _el("span.never", role="img", title=label, aria_label=label)
        yield _el("td", cell)
