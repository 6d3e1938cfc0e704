"""A history as plain data. docs/reports.md describes the shape, which is a stored format."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

from pytest_llmfault._checks import Analysis
from pytest_llmfault._checks.analysis.attempts import retry_after_of
from pytest_llmfault._checks.breaker_changes import breaker_changes
from pytest_llmfault._checks.metrics import measure
from pytest_llmfault._checks.tiers import inferred_tier
from pytest_llmfault._model.events import Attempt, BlockedLoop, Call, LogLine, Record, ToolRun
from pytest_llmfault._model.messages import Reply
from pytest_llmfault._reports.figures import Data, load_data, metrics_data, rounded
from pytest_llmfault._reports.masking import Mask

T = TypeVar("T")
_Event = Attempt | Call[Any] | ToolRun | LogLine | BlockedLoop

_EXCERPT = 300
_MOST_FIELDS = 12
_MOST_LOADS = 10


def history_data(
    record: Record,
    mask: Mask,
    *,
    limit: int | None = None,
    evidence: Collection[int] = (),
    calls: Collection[int] = (),
) -> Data:
    """With a `limit` on events, the numbered `evidence` attempts and `calls` are kept first."""
    analysis = Analysis(record)
    events: list[_Event] = [
        *record.calls,
        *record.attempts,
        *record.tool_runs,
        *record.logs,
        *record.blocked_loops,
    ]
    kept = events if limit is None else _choose(events, limit, evidence, calls)
    kept.sort(key=_order)
    roles = dict(_roles(analysis))
    changes = breaker_changes(analysis)
    loads = record.loads[: None if limit is None else _MOST_LOADS]
    left_out = len(events) + len(changes) + len(record.loads)
    left_out -= len(kept) + len(changes[:limit]) + len(loads)
    return {
        "clock": "simulated" if record.simulated else "real",
        # In real time, `now` would include whatever the test did after its last request.
        "duration": rounded(record.now if record.simulated else max(map(_end, events), default=0)),
        "calls": [_call(e, analysis, mask) for e in kept if isinstance(e, Call)],
        "attempts": [_attempt(e, roles, mask) for e in kept if isinstance(e, Attempt)],
        "tool_calls": [_tool_call(e, mask) for e in kept if isinstance(e, ToolRun)],
        "logs": [_log(e, mask) for e in kept if isinstance(e, LogLine)],
        "blocked_loops": [_blocked_loop(e) for e in kept if isinstance(e, BlockedLoop)],
        "breaker_changes": [
            {"at": rounded(at), "target": mask.text(target), "state": state}
            for at, target, state in changes[:limit]
        ],
        "loads": [load_data(analysis, during) for during in loads],
        "metrics": metrics_data(measure(record, analysis=analysis)),
        "events_left_out": left_out,
    }


def _order(event: _Event) -> int:
    return event.order if isinstance(event, LogLine | BlockedLoop) else event.start_order


def _end(event: _Event) -> float:
    return event.at if isinstance(event, LogLine | BlockedLoop) else event.ended or event.started


def _choose(
    events: list[_Event], limit: int, evidence: Collection[int], calls: Collection[int]
) -> list[_Event]:
    """Whole calls as far as possible: those with evidence, and then the first and the last."""
    if len(events) <= limit:
        return events

    def is_key(event: _Event) -> bool:
        if isinstance(event, Call):
            return event.number in calls
        return isinstance(event, Attempt) and event.number in evidence

    by_call: dict[int | None, list[_Event]] = defaultdict(list)
    for event in sorted(events, key=_order):
        by_call[event.number if isinstance(event, Call) else event.call].append(event)
    groups = sorted(_ends_first([*by_call.values()]), key=lambda g: not any(map(is_key, g)))
    share = max(limit // len(groups), limit // 3)
    kept: list[_Event] = []
    for group in groups:
        room = min(len(group), share)
        if len(kept) + room > limit:
            break
        ranked = sorted(_ends_first(group), key=lambda e: (not isinstance(e, Call), not is_key(e)))
        kept += ranked[:room]
    return kept


def _ends_first(items: Sequence[T]) -> list[T]:
    return [items[i] for i in sorted(range(len(items)), key=lambda i: min(i, len(items) - 1 - i))]


def _roles(analysis: Analysis) -> Iterator[tuple[int, Data]]:
    for step in analysis.steps:
        for before, leg in zip(step.legs, step.legs[1:], strict=False):
            tried = [a.number for a in before.attempts if a.number < leg.first.number]
            yield leg.first.number, {"role": "fallback", "follows": tried[-1]}
        for resend in (resend for leg in step.legs for resend in leg.resends):
            role = "sdk-retry" if resend.by_sdk else "retry"
            data = {"role": role, "follows": resend.failed.number, "wait": rounded(resend.wait)}
            yield resend.attempt.number, data


def _span(event: Attempt | Call[Any] | ToolRun) -> Data:
    return {
        "number": event.number,
        "started": rounded(event.started),
        "ended": rounded(event.ended),
        "start_order": event.start_order,
        "end_order": event.end_order,
    }


def _error(error: BaseException | None, mask: Mask) -> Data | None:
    if error is None:
        return None
    return {"type": mask.text(type(error).__name__), "message": mask.value(error, _EXCERPT, str)}


def _call(call: Call[Any], analysis: Analysis, mask: Mask) -> Data:
    given = [mask.value(value, _EXCERPT) for value in call.args]
    given += (f"{name}={mask.value(value, _EXCERPT)}" for name, value in call.kwargs.items())
    return {
        **_span(call),
        "name": mask.text(call.name),
        "arguments": mask.text(", ".join(given), _EXCERPT),
        "result": None if call.value is None else mask.value(call.value, _EXCERPT),
        "error": _error(call.error, mask),
        "tier": inferred_tier(analysis.provenance.served[call.number], analysis),
    }


def _attempt(attempt: Attempt, roles: dict[int, Data], mask: Mask) -> Data:
    fault, reply, messages = attempt.fault, attempt.reply, attempt.request.messages
    return {
        **_span(attempt),
        "call": attempt.call,
        "provider": mask.text(attempt.provider),
        "host": mask.text(attempt.host),
        "model": mask.text(attempt.model),
        "api": attempt.api,
        "stream": attempt.stream,
        "fault": fault and fault.kind,
        "severity": fault and fault.severity,
        "status": attempt.status,
        "retry_after": rounded(retry_after_of(attempt)),
        "outcome": attempt.outcome,
        "timed_out": attempt.timed_out,
        "endless": attempt.endless,
        **{"role": "first", "follows": None, "wait": None} | roles.get(attempt.number, {}),
        "source": attempt.source,
        "prompt": mask.text(messages[-1].content, _EXCERPT) if messages else None,
        "reply": mask.text(_said(reply), _EXCERPT) if reply else None,
    }


def _said(reply: Reply) -> str:
    return reply.text or ", ".join(f"{call.name}(...)" for call in reply.tool_calls)


def _tool_call(run: ToolRun, mask: Mask) -> Data:
    return {
        **_span(run),
        "call": run.call,
        "name": mask.text(run.name),
        "arguments": mask.value(dict(run.arguments), _EXCERPT),
        "fault": run.fault and run.fault.kind,
        "outcome": run.outcome,
        "result": None if run.value is None else mask.value(run.value, _EXCERPT),
        "error": _error(run.error, mask),
    }


def _log(line: LogLine, mask: Mask) -> Data:
    fields = {}
    for name, value in list(line.fields.items())[:_MOST_FIELDS]:
        # Masked as a pair, since a field's name may be all that shows its value to be a key.
        pair = mask.text(f"{name}={mask.value(value, _EXCERPT)}", 2 * _EXCERPT)
        shown_name, _, shown_value = pair.partition("=")
        fields[shown_name] = shown_value
    return {
        "at": rounded(line.at),
        "order": line.order,
        "call": line.call,
        "logger": mask.text(line.logger),
        "level": mask.text(logging.getLevelName(line.level)),
        "message": mask.text(line.message, _EXCERPT),
        "fields": fields,
    }


def _blocked_loop(block: BlockedLoop) -> Data:
    at, seconds = rounded(block.at), rounded(block.seconds)
    return {"at": at, "order": block.order, "call": block.call, "seconds": seconds}
