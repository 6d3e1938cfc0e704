"""No vacuous pass: faults must fire and specs must be exercised, in one example at least."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

from pytest_llmfault import _reports
from pytest_llmfault._harness.tools import runs_seen
from pytest_llmfault._model.errors import NotExercised
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.project import projects
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._provider.schedule import Entry

__tracebackhide__ = True

# What must be shown, with the complaint to make, or None if it has been.
Evidence = Mapping[Hashable, str | None]


def require(evidence: Evidence, *, of_any_example: bool) -> None:
    pooled = projects[-1].evidence
    if pooled is None or not of_any_example:
        _complain(evidence)
        return
    for key, complaint in evidence.items():
        if complaint is None or key not in pooled:
            pooled[key] = complaint


@contextmanager
def pooling() -> Iterator[None]:
    """Judges the evidence of all of a test's examples together, when they are done."""
    project = projects[-1]
    pooled: dict[Hashable, str | None] = {}
    outer, project.evidence = project.evidence, pooled
    try:
        yield
    finally:
        project.evidence = outer
    _complain(pooled, "Over all the examples that Hypothesis tried:\n")


def _complain(evidence: Evidence, preface: str = "") -> None:
    if complaints := dict.fromkeys(filter(None, evidence.values())):
        raise NotExercised(preface + "\n".join(complaints))


def unfired(entry: Entry, record: Record) -> str:
    if entry.fired:
        what = f"{entry} fired only {entry.fired} of {entry.times} times."
    else:
        what = f"{entry} never fired."
    seen = runs_seen(record) if entry.target.provider == TOOL else requests_seen(record)
    return f"{what}\n{seen}\n  If that is as it should be, pass allow_unfired=True or call heal()."


def requests_seen(record: Record) -> str:
    if not record.attempts:
        return (
            "  No request to a provider was seen. Is the SDK replaced by a mock, or does the "
            "request come from another process?"
        )
    counts = Counter(
        f"{attempt.provider}/{attempt.model} at {attempt.host}, answered with "
        + (attempt.fault.kind if attempt.fault else "a healthy reply")
        for attempt in record.attempts
    )
    lines = [f"    {count} x {_reports.plain(what)}" for what, count in counts.items()]
    if len(lines) > 12:
        lines[12:] = [f"    and {len(lines) - 12} other kinds of request"]
    return "\n".join(["  Requests seen:", *lines])
