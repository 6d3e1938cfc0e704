"""Turns a report document into the one list of blocks from which every form of it is written."""

from collections.abc import Iterator, Mapping, Sequence

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.findings import IMPACTS
from pytest_llmfault._reports.blocks import (
    Block,
    Code,
    Example,
    Fact,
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
from pytest_llmfault._reports.facts import also_broken, facts_of, place_of
from pytest_llmfault._reports.fault_table import kinds_covered
from pytest_llmfault._reports.grouping import Group, counts_of, groups_in
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.reach import Reach, reach_from_data, reach_sentences

NOTHING = "No test sent a request through llmfault."
_MOST_NAMED = 5
_LONGEST_FAILURE = 300


def blocks_of(document: Data) -> list[Block]:
    """What matters most comes first, so a writer that is short of room can cut from the end."""
    groups = groups_in(document)
    positions = {id(finding): index for index, finding in enumerate(document["findings"])}
    findings = [_finding_block(group, document, positions) for group in groups]
    # A report has no reach if nothing searched, or if it is from a release before 0.3.0.
    reach = reach_from_data(document["reach"]) if document.get("reach") else None
    blocks: list[Block] = [_headline(document, counts_of(groups))]
    if reach:
        blocks += reach_sentences(reach)
    blocks += document.get("notes", ())
    blocks += (finding for finding in findings if finding.impact != "low")
    if failed := _other_failures(document):
        blocks.append(Listing("failed", "Other tests that failed", failed))
    blocks += (finding for finding in findings if finding.impact == "low")
    tests = enumerate(document["tests"])
    if flagged := [_listed(position, test) for position, test in tests if test["flags"]]:
        blocks.append(Listing("flagged", "Load runs with high rates or slow calls", flagged))
    for section in document["sections"]:
        blocks.append(Section(section["title"], [*map(_stored_block, section["blocks"])]))
    if document["faults"]["targets"]:
        blocks.append(FaultsTested(document["faults"]["kinds"], document["faults"]["targets"]))
    if reach:
        blocks.append(_reach_tables(reach))
    return blocks


def audit_result(counts: Mapping[str, int], scenarios: int, requests: int) -> str:
    """The sentence that sums up an audit. `counts` is from `counts_of`."""
    work = f"{count(scenarios, 'scenario')}, with {requests:,} simulated requests"
    if not counts["total"]:
        return f"No findings in {work}."
    *others, last = (f"{counts[impact]} {impact}" for impact in IMPACTS if counts[impact])
    impacts = f"{', '.join(others)} and {last}" if others else last
    return f"{count(counts['total'], 'finding')} ({impacts}) in {work}."


def noun_of(document: Data) -> str:
    return "test" if document["source"] == "pytest" else "scenario"


def _headline(document: Data, counts: Mapping[str, int]) -> Headline:
    summary, noun = document["summary"], noun_of(document)
    runs = count(summary["runs"], "run")
    if "scenarios" in summary:  # An audit plays more scenarios than its report lists.
        text = audit_result(counts, summary["scenarios"], summary["requests"])
        listed = f"scenarios, of which {summary['tests']:,} are listed"
        extent = Figure(f"{summary['scenarios']:,}", listed, "tests")
    else:
        found = f"{count(counts['errors'], 'error')}, {count(counts['warnings'], 'warning')}"
        tests = f"{count(summary['tests'], noun)} ({summary['failed']} failed)"
        text = f"{tests}, {runs}: {found}" if summary["tests"] else NOTHING
        failed = f"{summary['failed']:,} of {summary['tests']:,}"
        extent = Figure(failed, f"{noun}s failed, in {runs}", "tests")
    figures = [
        _findings_figure("error", counts["errors"]),
        _findings_figure("warning", counts["warnings"]),
        _faults_figure(document["faults"]["targets"]),
        extent,
    ]
    return Headline(document["title"], text, figures)


def _findings_figure(level: str, number: int) -> Figure:
    label = level if number == 1 else f"{level}s"
    return Figure(f"{number:,}", label, "findings", level if number else "")


def _faults_figure(targets: Sequence[Data]) -> Figure:
    tested = sum(map(kinds_covered, targets))
    never = sum(len(row["never"]) for row in targets)
    label = f"faults tested, on {count(len(targets), 'target')}"
    return Figure(f"{tested:,} of {tested + never:,}", label, "faults")


def _finding_block(group: Group, document: Data, positions: Mapping[int, int]) -> FindingBlock:
    worst = group.worst
    examples = [_example(each, group, document, positions[id(each)]) for each in group.findings]
    facts = [*examples[0].facts, *also_broken(group)]
    if document["source"] == "pytest":
        facts += _test_names(examples)
    return FindingBlock(
        worst["level"], worst.get("impact"), worst["rule"], worst["message"], facts, examples
    )


def _example(finding: Data, group: Group, document: Data, position: int) -> Example:
    test = document["tests"][finding["test"]]
    scenario = test["scenarios"][finding["scenario"]]
    details, reproduction = [], scenario["reproduction"]
    if finding["rule"] != group.worst["rule"]:
        details.append(f"also breaks {finding['rule']}")
    if test.get("sweep_of"):
        details.append(scenario["title"])
    else:  # The command of a sweep is incomplete, since it lacks the fault.
        reproduction = reproduction or test.get("command")
    if document["source"] == "audit":
        name = place_of(finding) or "No line of the application"
    else:
        name = _name_of(test)
        details.append(place_of(finding))
    facts = facts_of(finding, scenario["notes"])
    return Example(name, details, facts, reproduction or "", position)


def _test_names(examples: Sequence[Example]) -> Iterator[Fact]:
    first, *others = dict.fromkeys(example.name for example in examples)
    named, unnamed = others[: _MOST_NAMED - 1], others[_MOST_NAMED - 1 :]
    yield Fact("In", first, is_code=True)
    yield from (Fact("", name, is_code=True) for name in named)
    if unnamed:
        yield Fact("", f"and {len(unnamed)} more")


def _other_failures(document: Data) -> list[ListedTest]:
    """The tests that failed without an error. An audit's failed scenarios only repeat a finding."""
    if document["source"] != "pytest":
        return []
    explained = {each["test"] for each in document["findings"] if each["level"] == "error"}
    return [
        _listed(position, test)
        for position, test in enumerate(document["tests"])
        if test["outcome"] == "failed" and position not in explained
    ]


def _listed(position: int, test: Data) -> ListedTest:
    failure = test["failure"] or ""
    reproductions = (scenario["reproduction"] for scenario in test["scenarios"])
    snippets = [text for text in (failure, *reproductions, test.get("command")) if text]
    first_line = failure.partition("\n")[0][:_LONGEST_FAILURE]
    return ListedTest(position, _name_of(test), first_line, test["flags"], snippets)


def _name_of(test: Data) -> str:
    """The id that selects the test. A sweep's own id selects none, so the swept test's is given."""
    return str(test.get("sweep_of") or test["id"])


def _reach_tables(reach: Reach) -> ReachTables:
    stages = [
        [
            f"{stage.file}:{stage.line}" if stage.file else "No line of the application",
            stage.model,
            " > ".join(f"{site.file}:{site.line}" for site in stage.callers),
            " > ".join(site.function for site in stage.through),
        ]
        for stage in reach.stages
    ]
    tools = [[tool.name, "yes" if tool.called else "no"] for tool in reach.tools]
    handlers = [
        [f"{each.file}:{each.line}", each.clause, "yes" if each.reached else "no"]
        for each in reach.handlers
    ]
    tables = {
        "Stages": Table(["Place", "Model", "Callers", "Through"], stages),
        "Tools": Table(["Tool", "Called"], tools),
        "Error handlers": Table(["Place", "Clause", "Reached"], handlers),
    }
    return ReachTables({title: table for title, table in tables.items() if table.rows})


def _stored_block(block: Data) -> str | Table | Code:
    if block["type"] == "table":
        return Table(block["columns"], block["rows"], block.get("marked", ()))
    if block["type"] == "code":
        return Code(block["text"])
    return str(block["text"])
