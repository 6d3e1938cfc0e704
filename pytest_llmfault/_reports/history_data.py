"""A history as plain data. docs/reports.md describes the shape, which is a stored format."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count, groupby
from typing import Any, TypeVar

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import retry_after_of
from pytest_llmfault._analysis.breakers import breaker_changes
from pytest_llmfault._analysis.metrics import Metrics, measure
from pytest_llmfault._analysis.tiers import inferred_tier
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.events import (
    Attempt,
    BlockedLoop,
    Call,
    LogLine,
    OutageSpan,
    Record,
    ToolRun,
)
from pytest_llmfault._model.messages import Reply
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._reports.roles import AttemptRole, roles_of
from pytest_llmfault._safety.text import Mask

T = TypeVar("T")
Data = dict[str, Any]
_TimelineEvent = Attempt | Call[Any] | ToolRun | LogLine | BlockedLoop

_EXCERPT = 300
_MOST_FIELDS = 12
_MOST_LOADS = 10
_MOST_BUCKETS = 120

# This rises only when a field goes or changes its meaning. Every earlier version must still render.
VERSION = 1
# The figures are named one by one, so that a change to `Metrics` cannot change the stored format.
_FIGURES = (
    *("calls", "attempts", "attempts_per_call", "retry_rate", "fallback_rate"),
    *("p50", "p95", "p99", "healthy_p95", "tokens", "wasted_tokens"),
    *("peak_rps", "peak_concurrency"),
)


def to_json(document: Data) -> str:
    """Writes only ASCII, so that the text survives any encoding."""
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def history_json(record: Record) -> str:
    heading = {"format": "llmfault-history", "version": VERSION}
    return to_json(heading | history_data(record, Mask()))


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
    events: list[_TimelineEvent] = [
        *record.calls,
        *record.all_attempts,
        *record.tool_runs,
        *record.logs,
        *record.blocked_loops,
    ]
    kept = events if limit is None else _choose(events, limit, evidence, calls)
    kept.sort(key=_order)
    roles = roles_of(analysis)
    changes = breaker_changes(analysis)
    loads = record.loads[: None if limit is None else _MOST_LOADS]
    left_out = len(events) + len(changes) + len(record.loads)
    left_out -= len(kept) + len(changes[:limit]) + len(loads)
    return {
        "clock": "simulated" if record.simulated else "real",
        # In real time, `now` would include whatever the test did after its last request.
        "duration": rounded(record.now if record.simulated else max(map(_end, events), default=0)),
        "calls": [_call(e, analysis, mask) for e in kept if isinstance(e, Call)],
        "attempts": [_attempt(e, roles[e.number], mask) for e in kept if isinstance(e, Attempt)],
        "tool_calls": [_tool_call(e, mask) for e in kept if isinstance(e, ToolRun)],
        "logs": [_log(e, mask) for e in kept if isinstance(e, LogLine)],
        "blocked_loops": [_blocked_loop(e) for e in kept if isinstance(e, BlockedLoop)],
        "breaker_changes": [
            {"at": rounded(at), "target": mask.text(target), "state": state}
            for at, target, state in changes[:limit]
        ],
        "loads": [load_data(analysis, during, mask) for during in loads],
        "metrics": metrics_data(measure(record, analysis=analysis), mask),
        "outages": [
            _outage(span, record, mask)
            for span in record.outages[:limit]
            if span.started <= min(span.ended, record.now)
        ],
        "gaps": list(_gaps(events, kept)),
        "events_left_out": left_out,
    }


def _outage(span: OutageSpan, record: Record, mask: Mask) -> Data:
    return {
        "target": span.target and mask.text(span.target),
        "fault": span.kind,
        "started": rounded(span.started),
        "ended": rounded(span.ended) if span.ended <= record.now else None,
        "rate": span.rate,
    }


def _gaps(events: Sequence[_TimelineEvent], kept: Sequence[_TimelineEvent]) -> Iterator[Data]:
    """Each series of events that were left out, with the times when its first and last began."""
    shown = set(map(id, kept))
    for is_shown, group in groupby(sorted(events, key=_order), key=lambda e: id(e) in shown):
        if not is_shown:
            series = list(group)
            yield {
                "events": len(series),
                "started": rounded(_start(series[0])),
                "ended": rounded(_start(series[-1])),
                "start_order": _order(series[0]),
                "end_order": _order(series[-1]),
            }


def _start(event: _TimelineEvent) -> float:
    return event.at if isinstance(event, LogLine | BlockedLoop) else event.started


def _order(event: _TimelineEvent) -> int:
    return event.order if isinstance(event, LogLine | BlockedLoop) else event.start_order


def _end(event: _TimelineEvent) -> float:
    return event.at if isinstance(event, LogLine | BlockedLoop) else event.ended or event.started


def _choose(
    events: list[_TimelineEvent], limit: int, evidence: Collection[int], calls: Collection[int]
) -> list[_TimelineEvent]:
    """Picks `limit` events by whole calls: those with evidence, then the first and the last.

    The first and the last call that met a fault are kept too: a load may begin and end healthy.
    """
    if len(events) <= limit:
        return events

    def is_key(event: _TimelineEvent) -> bool:
        if isinstance(event, Call):
            return event.number in calls
        return isinstance(event, Attempt) and event.number in evidence

    by_call: dict[int | None, list[_TimelineEvent]] = defaultdict(list)
    for event in sorted(events, key=_order):
        by_call[event.number if isinstance(event, Call) else event.call].append(event)
    hit = [g for g in by_call.values() if any(isinstance(e, Attempt) and e.fault for e in g)]
    samples = set(map(id, hit[:1] + hit[-1:]))
    groups = _ends_first([*by_call.values()])
    groups.sort(key=lambda group: (not any(map(is_key, group)), id(group) not in samples))
    # A call may take a third of the room, because a few whole calls say more than many fragments.
    share = max(limit // len(groups), limit // 3)
    kept: list[_TimelineEvent] = []
    for group in groups:
        room = min(len(group), share)
        if len(kept) + room > limit:
            break
        ranked = sorted(_ends_first(group), key=lambda e: (not isinstance(e, Call), not is_key(e)))
        kept += ranked[:room]
    return kept


def _ends_first(items: Sequence[T]) -> list[T]:
    return [items[i] for i in sorted(range(len(items)), key=lambda i: min(i, len(items) - 1 - i))]


def _span(event: Attempt | Call[Any] | ToolRun) -> Data:
    return {
        "number": event.number,
        "started": rounded(event.started),
        "ended": rounded(event.ended),
        "start_order": event.start_order,
        "end_order": event.end_order,
    }


def _error(error: Raised | None, mask: Mask) -> Data | None:
    if error is None:
        return None
    return {"type": mask.text(error.name), "message": mask.text(error.message, _EXCERPT)}


def _value(value: Snapshot, mask: Mask) -> str:
    """Shows a string as it is, without quotes."""
    return mask.text(value.shown if value.text is None else value.text, _EXCERPT)


def _call(call: Call[Any], analysis: Analysis, mask: Mask) -> Data:
    given = (
        _value(value, mask) if isinstance(key, int) else f"{key}={_value(value, mask)}"
        for key, value in call.inputs.items()
    )
    return {
        **_span(call),
        "name": mask.text(call.name),
        "arguments": mask.text(", ".join(given), _EXCERPT),
        "result": None if call.snapshot.is_none else _value(call.snapshot, mask),
        "error": _error(call.raised, mask),
        "cancelled_at": rounded(call.cancelled_at),
        "tier": inferred_tier(analysis.provenance.by_call[call.number], analysis),
    }


def _attempt(attempt: Attempt, role: AttemptRole, mask: Mask) -> Data:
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
        "role": role.name,
        "follows": role.follows,
        "wait": rounded(role.wait),
        "source": attempt.source,
        "prompt": mask.text(messages[-1].content, _EXCERPT) if messages else None,
        "reply": mask.text(_reply_text(reply), _EXCERPT) if reply else None,
    }


def _reply_text(reply: Reply) -> str:
    return reply.text or ", ".join(f"{call.name}(...)" for call in reply.tool_calls)


def _tool_call(run: ToolRun, mask: Mask) -> Data:
    arguments = ", ".join(f"{name!r}: {value.shown}" for name, value in run.inputs.items())
    return {
        **_span(run),
        "call": run.call,
        "name": mask.text(run.name),
        "arguments": mask.text(f"{{{arguments}}}", _EXCERPT),
        "fault": run.fault and run.fault.kind,
        "outcome": run.outcome,
        "result": None if run.snapshot.is_none else _value(run.snapshot, mask),
        "error": _error(run.raised, mask),
    }


def _log(line: LogLine, mask: Mask) -> Data:
    fields = {}
    for name, value in list(line.fields.items())[:_MOST_FIELDS]:
        # Name and value are masked together, since only the name may show that the value is a key.
        pair = mask.text(f"{name}={_value(value, mask)}", 2 * _EXCERPT)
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


def rounded(number: float | None) -> float | None:
    return None if number is None else round(number, 6)


def metrics_data(metrics: Metrics, mask: Mask) -> Data:
    return {
        **{name: rounded(getattr(metrics, name)) for name in _FIGURES},
        "tiers": {name: rounded(share) for name, share in metrics.tiers.items()},
        "tokens_by_model": {mask.text(name): n for name, n in metrics.tokens_by_model.items()},
        "flags": metrics.flags,
    }


def load_data(analysis: Analysis, during: tuple[int, int], mask: Mask) -> Data:
    """Counts a load's requests by when they began, and its calls by when they ended."""
    began, ended = during
    attempts = [a for a in analysis.record.attempts if began < a.start_order < ended]
    origins = [each for each in analysis.provenance if began < each.call.start_order < ended]
    start = min((each.call.started for each in origins), default=0)
    end = max([start, *(each.call.ended for each in origins), *(a.started for a in attempts)])
    # A bucket is 1, 2, 5, 10, 20, 50, ... seconds wide: the narrowest that fits `_MOST_BUCKETS`.
    widths = (step * 10**power for power in count() for step in (1, 2, 5))
    width = next(width for width in widths if end - start < width * _MOST_BUCKETS)

    def bucket(at: float) -> int:
        return max(int(round(at - start, 6) // width), 0)

    names = "requests_ok", "requests_failed", "calls_full", "calls_degraded", "calls_failed"
    series = {name: [0] * (bucket(end) + 1) for name in names}
    for attempt in attempts:
        name = "requests_ok" if attempt.outcome == "ok" else "requests_failed"
        series[name][bucket(attempt.started)] += 1
    for origin in origins:
        tier = inferred_tier(origin, analysis)
        name = f"calls_{tier}" if tier in ("full", "failed") else "calls_degraded"
        series[name][bucket(origin.call.ended)] += 1
    return {
        "started": rounded(start),
        "ended": rounded(end),
        "bucket_seconds": width,
        "series": series,
        "metrics": metrics_data(measure(analysis.record, during=during, analysis=analysis), mask),
    }
