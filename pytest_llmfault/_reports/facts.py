"""The labelled fields of a finding. Every failure, summary and report takes them from here."""

from collections.abc import Iterable, Iterator, Sequence

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._reports.blocks import Fact
from pytest_llmfault._reports.grouping import Group
from pytest_llmfault._reports.history_data import Data


def facts_of(finding: Data, notes: Iterable[str] = (), others: Sequence[Data] = ()) -> list[Fact]:
    """`others` are further cases of the same bug to spell out. Empty fields are left out."""
    facts: list[Fact] = []
    for case in (finding, *others):
        facts += Fact("Expected", case["expected"]), Fact("Observed", case["observed"])
    if more := finding["cases"] - 1 - len(others):
        facts.append(Fact("Also", f"{count(more, 'more case')} like this"))
    facts += cause_and_fix(finding)
    facts += (Fact("Note", note) for note in notes)
    return [fact for fact in facts if fact.text]


def cause_and_fix(finding: Data) -> list[Fact]:
    """The fields that hold for the bug, whichever run shows it."""
    facts = [
        Fact("Impact", _impact(finding)),
        Fact("At", place_of(finding), is_code=True),
        Fact("From", _entered_from(finding), is_code=True),
        Fact("Through", " > ".join(finding.get("through", ()))),
        Fact("Fix", finding["fix"]),
    ]
    return [fact for fact in facts if fact.text]


def also_broken(group: Group) -> Iterator[Fact]:
    """Names the other rules that the line of a group's worst finding breaks."""
    for other, *_ in group.bugs[1:]:
        text = f"This line breaks {other['rule']} too. {other['message']} {other['fix']}"
        yield Fact("Also", text)


def place_of(finding: Data) -> str:
    """The line to fix, or "" if there is none."""
    return site_text(finding.get("at") or finding["site"])


def site_text(site: Data | None) -> str:
    return f"{site['file']}:{site['line']} in {site['function']}" if site else ""


def _impact(finding: Data) -> str:
    if "impact" not in finding:
        return ""
    owner = finding["owner"]
    whose = {"application": "the application", "sdk": "the SDK's defaults"}
    return f"{finding['impact']}, and the cause is in {whose.get(owner, f'the library {owner}')}"


def _entered_from(finding: Data) -> str:
    """For a line in a library, the application's line that leads there."""
    if "from" in finding:
        return site_text(finding["from"])
    # A report of release 0.2.0 has only the line that sent the request.
    is_in_library = finding.get("owner", "application") != "application"
    site = site_text(finding["site"])
    return site if is_in_library and site != place_of(finding) else ""
