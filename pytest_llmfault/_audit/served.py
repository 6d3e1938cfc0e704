"""The audit through the server, for an application whose HTTP stack cannot be intercepted.

Such a stack keeps real time. So each fault gets one call, and no policy is inferred.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from pytest_llmfault import _wire, faults
from pytest_llmfault._analysis.wording import count
from pytest_llmfault._audit import advice, startup
from pytest_llmfault._audit.loading import load
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.progress import Display
from pytest_llmfault._explorer.cases import ranked
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.explorer import Explorer, SearchMode
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Ask, Inject, Outage, Scenario
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._reports.findings import Case, explain
from pytest_llmfault._reports.terminal import WIDTH
from pytest_llmfault._safety.text import plain
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.served import CALL_LIMIT, ServedProgram
from pytest_llmfault._subjects.subject import Conditions, Play

_MODE = SearchMode(name="audit", most_bugs_per_rule=1, tries_recovery=False)
_RETRY_AFTER = 2
# A socket cannot refuse a connection after it has read the request, so through the server these
# two faults would only repeat others.
_REDUNDANT = (faults.connect_error(), faults.connect_timeout())


@dataclass(frozen=True)
class ServedAudit:
    name: str  # of the subject
    calls: dict[Fault, Record]  # A call that was stopped is missing from its record.
    cases: list[Case]
    notes: list[str]


def audit_served(
    simulation: Simulation,
    named: NamedSubject,
    prompt: str,
    ignore: Sequence[str],
    progress: Display,
) -> ServedAudit:
    """Nothing is shrunk or replayed, and no leak looked for, since each call takes real time."""
    subject = ServedProgram(simulation, lambda: load(named))
    policy, confinement = Policy(ignore=tuple(ignore)), simulation.project.confinement
    calls: dict[Fault, Record] = {}
    with Executor(subject, Conditions(simulation, ignore=policy.ignore)) as executor:
        explorer = Explorer(executor, policy, _MODE, LeakWatch())
        try:
            healthy = finish(executor.observe(Play(Scenario((Ask(prompt),))))).record
        except Exception as error:
            raised = startup.describe(raised_by(error))
            raise startup.Unauditable(f"The application raised {raised}.") from None
        _require_healthy(healthy, prompt, confinement)
        for fault in _faults_for(healthy):
            progress("Trying every fault", len(calls))
            trouble = Outage(fault) if fault.times is None else Inject((fault,))
            calls[fault] = finish(explorer.observe(Scenario((trouble, Ask(prompt))))).record
    notes = advice.notes_on_refusals([healthy, *calls.values()], confinement)
    cases = (explorer.trials.case_of(bug) for bug in explorer.reported_bugs())
    return ServedAudit(named.name, calls, ranked(cases), notes)


def _require_healthy(record: Record, prompt: str, confinement: Confinement | None) -> None:
    asked = f"With no fault, ask({prompt[:60]!r})"
    if not record.calls:
        problem = f"{asked} took over {CALL_LIMIT} s."
    elif error := record.calls[-1].raised:
        problem = f"{asked} raised {startup.describe(error)}."
    elif not record.attempts:
        problem = (
            f"{asked} sent nothing to the server. Its address is in OPENAI_BASE_URL and the like."
        )
    else:
        return
    raise startup.Unauditable(
        problem, *advice.for_record(record, confinement, True), shows_shape=False
    )


def _faults_for(healthy: Record) -> list[Fault]:
    lasting = [
        replace(fault, times=None)
        for fault in plain_faults()
        if fault.severity and fault not in _REDUNDANT
        if not any(_wire.why_inapplicable(each.request, fault) for each in healthy.attempts)
    ]
    return [faults.rate_limit(retry_after=_RETRY_AFTER), *lasting]


def served_lines(audit: ServedAudit) -> Iterator[str]:
    yield plain(f"== What {audit.name} does through the server ").ljust(WIDTH, "=")
    yield "One call for each fault, in real time. No policy is inferred."
    yield ""
    for fault, record in audit.calls.items():
        name = fault.kind if fault.times is None else f"Retry-After={fault.retry_after}, once"
        yield plain(f"  {name:<22}{_traffic(record)}; {_ending(record)}")
    for case in audit.cases:
        yield from ("", explain([case.finding], case.record))
    yield from (f"\nNote: {note}" for note in audit.notes)
    errors = sum(case.fails for case in audit.cases)
    tally = f"{count(errors, 'error')} and {count(len(audit.cases) - errors, 'warning')}"
    yield from ("", f"{tally} in {count(len(audit.calls), 'call')}.")


def _traffic(record: Record) -> str:
    pairs = pairwise(record.attempts[:5])
    waits = [
        f"{later.started - (earlier.ended or earlier.started):.1f}" for earlier, later in pairs
    ]
    requests = count(len(record.attempts), "request")
    return f"{requests} (waits {', '.join(waits)} s)" if waits else requests


def _ending(record: Record) -> str:
    if not record.calls:
        return f"still going after {CALL_LIMIT} s, so not judged"
    call = record.calls[-1]
    if call.raised:
        return f"raises {call.raised.name}"
    if call.snapshot.text is not None:
        return f"returns {count(len(call.snapshot.text), 'character')}"
    return f"returns {call.snapshot.type_name}"
