"""No vacuous pass: faults must fire and specs must be exercised, in one example at least."""

from collections import Counter

from pytest_llmfault import _reports
from pytest_llmfault._model.errors import NotExercised
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._provider.schedule import ScheduledFault
from pytest_llmfault._simulation.cancelling import PlannedCancel
from pytest_llmfault._simulation.project import Exercised

__tracebackhide__ = True

_ADVICE = "\n  If that is as it should be, pass allow_unfired=True or call heal()."


def require(evidence: Exercised, preface: str = "") -> None:
    if complaints := dict.fromkeys(filter(None, evidence.values())):
        raise NotExercised(preface + "\n".join(complaints))


def unfired(entry: ScheduledFault, record: Record, advises_test: bool) -> str:
    if entry.fired:
        what = f"{entry} fired only {entry.fired} of {entry.times} times."
    else:
        what = f"{entry} never fired."
    seen = _runs_seen(record) if entry.target.provider == TOOL else requests_seen(record)
    if undeclared := entry.target.why_undeclared(record.services):
        seen = f"  {undeclared}"
    return f"{what}\n{seen}{_ADVICE if advises_test else ''}"


def unstruck(cancel: PlannedCancel) -> str:
    return f"cancel(after={cancel.after:g}) never struck.\n  {cancel.missed}{_ADVICE}"


def requests_seen(record: Record) -> str:
    if not record.all_attempts:
        return (
            "  No request to a provider was seen. Is the SDK replaced by a mock, or does the "
            "request come from another process?"
        )
    counts = Counter(
        f"{attempt.provider}/{attempt.model} at {attempt.host}, answered with "
        + (attempt.fault.kind if attempt.fault else "a healthy reply")
        for attempt in record.all_attempts
    )
    lines = [f"    {count} x {_reports.plain(what)}" for what, count in counts.items()]
    if len(lines) > 12:
        lines[12:] = [f"    and {len(lines) - 12} other kinds of request"]
    return "\n".join(["  Requests seen:", *lines])


def _runs_seen(record: Record) -> str:
    """Why a tool's fault may not have fired."""
    replies = (attempt.reply for attempt in record.attempts if attempt.reply)
    asked = Counter(call.name for reply in replies for call in reply.tool_calls)
    ran = Counter(run.name for run in record.tool_runs)
    lines = [f"  The model asked for: {_listed(asked)}. Runs seen: {_listed(ran)}."]
    if not asked:
        lines.append("  Make it ask, with llmfault.reply(ToolCall(name, arguments), 'Done.').")
    elif asked.keys() - ran.keys():
        lines.append(
            "  The application must call what llmfault.tool() returns. A dotted path replaces that"
            " one name, and not a reference taken earlier, as by a dict of tools."
        )
    return "\n".join(map(_reports.plain, lines))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in counts.items()) or "no tool"
