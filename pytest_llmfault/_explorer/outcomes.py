"""What makes two runs alike, and what makes a run worth keeping or varying."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.events import Attempt, Call, Event, Record
from pytest_llmfault._model.faults import Fault, ReplyEdit, StreamBreak
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import Handling
from pytest_llmfault._model.scenarios import Aim
from pytest_llmfault._model.stages import stage_of
from pytest_llmfault._model.targets import Target

_MOST_LAYERS = 4


def meaning_of(fault: Fault | None) -> Hashable:
    """What two faults must agree in, since equal traffic is right for a 503 and wrong for a 401."""
    return fault and (fault.severity, fault.resend, fault.retry_after, _data_of(fault))


def _data_of(fault: Fault | None) -> Hashable:
    """A damaged reply is data that the application may keep, and no two kinds of it are alike."""
    if fault and isinstance(fault.effect, ReplyEdit):
        return fault.kind
    if fault and isinstance(fault.effect, StreamBreak):
        return "part of a stream" if fault.effect.after else "an empty stream"
    return None


def handling_of(aim: Aim, trial: Trial) -> Handling:
    """Reads the trial of one fault that lasts from one stage on."""
    record = trial.observation.body.record
    traffic = tuple(
        (_place_of(event), event.outcome, _has_stalled(event), getattr(event, "sdk_retry", 0))
        for event in record.events
    )
    code = record.lines, _handlers(record), record.halt and record.halt.reason
    endings = tuple(map(_ending, record.calls))
    outcome = meaning_of(aim.fault), code, traffic, endings, frozenset(trial.bugs)
    return Handling(outcome, _layers(record, aim))


def may_have_left_state(record: Record) -> bool:
    """False for a command that has written no file and used no service."""
    results = [call.snapshot for call in record.calls]
    is_clean = all(each.exit_status is not None and not each.written for each in results)
    return not is_clean or bool(record.attempts_on("service") or record.programs)


def state_after(record: Record) -> int:
    """A hash that is equal for two runs that should leave the application in the same state.

    The very same faults must have struck as often. Two that run the same lines may still leave
    different data behind, such as the length of a pause.
    """
    if record.calls and all(call.snapshot.exit_status is not None for call in record.calls):
        # A command leaves only files: which it wrote, and which of those hold a reply.
        files = [(call.snapshot.written, *call.snapshot.files) for call in record.calls]
        return hash((frozenset(files), call_shapes(record)))
    troubles = [event for event in record.events if event.fault or event.outcome != "ok"]
    met = Counter((_place_of(each), each.outcome, _kind_and_wait(each.fault)) for each in troubles)
    failed_calls = len({event.call for event in troubles})
    return hash((frozenset(met.items()), call_shapes(record), failed_calls))


def call_shapes(record: Record) -> frozenset[Hashable]:
    """For each call, how each of its stages and tools ended up, and how the call itself did."""
    shapes = set()
    for call in record.calls:
        last = {_place_of(event): event.outcome for event in record.events_of(call)}
        shapes.add((frozenset(last.items()), _ending(call)))
    return frozenset(shapes)


def faults_behind(finding: Finding) -> Hashable:
    faulted = (attempt for attempt in finding.attempts if attempt.fault)
    return frozenset((_place_of(attempt), _kind_and_wait(attempt.fault)) for attempt in faulted)


def reached_by(trial: Trial) -> set[Hashable]:
    """A scenario that reaches any of this for the first time is worth varying."""
    record = trial.observation.record
    clauses = ((spec, name) for spec, names in trial.verdict.clauses.items() for name in names)
    return {*record.lines, *_handlers(record), *call_shapes(record), *trial.bugs, *clauses}


def evidence_in(trial: Trial) -> Iterator[Hashable]:
    """A report needs one trial with each of these, and with each thing that was reached."""
    record, verdict = trial.observation.record, trial.verdict
    is_directed = bool(trial.observation.scenario.clause)
    yield from ((_finding_shape(finding), is_directed) for finding in verdict.findings)
    yield from (("exercised", spec) for spec in verdict.clauses if spec not in verdict.unexercised)
    yield from ((event.target, event.fault and event.fault.kind) for event in record.events)
    yield from (("ended", call.raised is None) for call in record.calls)
    yield record.reached_hosts, record.refused_hosts, record.programs, record.services


def _handlers(record: Record) -> frozenset[Hashable]:
    return frozenset((run.site, run.kind, run.outcome) for run in record.handlers)


def _place_of(event: Event) -> Hashable:
    return event.target, stage_of(event) if isinstance(event, Attempt) else None


def _has_stalled(event: Event) -> bool:
    return event.ended is None or event.ended - event.started >= 1


def _kind_and_wait(fault: Fault | None) -> Hashable:
    return fault and (fault.kind, fault.retry_after)


def _ending(call: Call[Any]) -> Hashable:
    """An SDK has an exception for each status. Any that the code tells apart take other lines."""
    error = call.raised and (call.raised.origin_role == "sdk" or call.raised.name)
    status = call.snapshot.status, call.snapshot.exit_status, call.snapshot.has_error_event
    return error, call.snapshot.type_name, status, call.caller_exit is not None


def _finding_shape(finding: Finding) -> Hashable:
    """All that a baseline or a report tells the findings of one bug apart by."""
    how_bad = finding.level, finding.impact, finding.explained_by
    began = [attempt.outcome for attempt in finding.attempts[:1]]
    return finding.bug, finding.site, finding.path, how_bad, faults_behind(finding), *began


def _layers(record: Record, aim: Aim) -> tuple[int, ...]:
    """A request is another layer's if it takes a new path, or re-enters another part of one."""
    target = Target.parse(aim.target)
    failed = [a for a in record.all_attempts if a.fault and target.matches(a.request)]
    firsts: dict[Hashable, int] = {}
    for count, attempt in enumerate(failed[1:], 1):
        if not attempt.sdk_retry:  # The application never learns of those.
            firsts.setdefault((attempt.path, attempt.new_frames), count)
    return tuple(firsts.values())[:_MOST_LAYERS]
