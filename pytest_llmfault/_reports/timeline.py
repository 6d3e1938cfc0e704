"""A history as a short table, in simulated seconds."""

import logging
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import destination_of
from pytest_llmfault._analysis.results import describe_status
from pytest_llmfault._analysis.wording import count, describe_error, describe_exit, excerpt, seconds
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.services import ServiceRequest
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._reports.roles import AttemptRole, roles_of
from pytest_llmfault._safety.text import plain

_MAX_ROWS = 40
_SHORTEST_FOLD = 5
_CONTEXT = 3  # This many rows are kept on each side of a flagged one.


@dataclass(frozen=True, slots=True)
class _Row:
    order: float
    time: float | None
    text: str
    likeness: Hashable = None  # Neighbouring rows with the same likeness are folded.
    flagged: bool = False
    events: int = 1


def timeline(record: Record, attempts: Collection[int] = (), calls: Collection[int] = ()) -> str:
    """Writes a line for each event, and flags those of the numbered `attempts` and `calls`."""
    rows = [*_attempt_rows(record, attempts), *_other_rows(record, calls)]
    rows += [*_tool_rows(record), *_log_rows(record)]
    if not rows:
        return "(no requests)"
    rows.sort(key=lambda row: row.order)
    rows = _shorten(list(_fold(rows)))
    times = ["" if row.time is None else f"{row.time:.3f}s" for row in rows]
    width = max(map(len, times))
    return "\n".join(
        f"{'>' if row.flagged else ' '} {time:>{width}}  {plain(row.text)}"
        for row, time in zip(rows, times, strict=True)
    )


def _attempt_rows(record: Record, flagged: Collection[int]) -> Iterator[_Row]:
    roles = roles_of(Analysis(record))
    several_calls = _calls_overlap(record)
    for attempt in record.all_attempts:
        what = str(destination_of(attempt))
        if isinstance(attempt.request, ServiceRequest):
            what += f" {attempt.request.line}"
        elif attempt.stream:
            what += " stream"
        what += f" -> {_outcome(attempt)}"
        notes = []
        if role := _role_text(roles[attempt.number]):
            notes.append(role)
        if attempt.did_work and attempt.outcome != "ok":
            notes.append("its work done")
        if several_calls and attempt.call:
            notes.append(f"call {attempt.call}")
        if attempt.source == "off-cassette":
            notes.append("off-cassette")
        if attempt.bypassed_transport:
            notes.append(f"bypassed {attempt.bypassed_transport}")
        text = f"  #{attempt.number} {what}" + (f"  ({', '.join(notes)})" if notes else "")
        is_flagged = attempt.number in flagged
        likeness = what, is_flagged, attempt.source, attempt.bypassed_transport
        yield _Row(attempt.start_order, attempt.started, text, likeness, is_flagged)


def _role_text(role: AttemptRole) -> str:
    if role.name == "first":
        return ""
    if role.name == "fallback":
        return "fallback"
    if role.wait is None:
        return f"resent while #{role.follows} waits"
    name = "SDK retry" if role.name == "sdk-retry" else "retry"
    return f"{name} after {seconds(role.wait)}"


def _calls_overlap(record: Record) -> bool:
    calls = record.calls
    return any(b.start_order < a.end_order for a, b in pairwise(calls))


def _outcome(attempt: Attempt) -> str:
    kind = attempt.fault.kind if attempt.fault else "ok" if attempt.outcome == "ok" else None
    words = " ".join(str(word) for word in (attempt.status, kind) if word) or "no answer"
    if attempt.fault and attempt.fault.retry_after is not None:
        words += f", Retry-After {seconds(attempt.fault.retry_after)}"
    if attempt.ended is None:
        return f"{words}, still open"
    took = seconds(attempt.ended - attempt.started)
    if attempt.endless:
        return f"{words}, no timeout in {took}"
    if attempt.timed_out or attempt.outcome == "cancelled":
        return f"{words}, {'timed out' if attempt.timed_out else 'cancelled'} after {took}"
    return words if took == seconds(0) else f"{words}, took {took}"


def _other_rows(record: Record, flagged: Collection[int]) -> Iterator[_Row]:
    for call in record.calls:
        given = _arguments(call.inputs)
        text = f"call {call.number}: {call.name}({', '.join(given)})"
        yield _Row(call.start_order, call.started, text, "start")
        if left := call.caller_exit:
            text = f"  the caller of call {call.number} left ({left.how})"
            yield _Row(left.order, left.at, text, "left")
        text = f"call {call.number} {_ending(call)}"
        is_flagged = call.number in flagged
        likeness = "end", call.raised and call.raised.name, is_flagged
        yield _Row(call.end_order, call.ended, text, likeness, is_flagged)
    for block in record.blocked_loops:
        text = f"  event loop blocked for {seconds(block.seconds)}"
        yield _Row(block.order, block.at, text, text)


def _tool_rows(record: Record) -> Iterator[_Row]:
    for run in record.tool_runs:
        if run.ended is None:
            ending = "still running"
        elif run.outcome == "ok":
            ending = f"returned {_brief(run.snapshot)}"
        else:
            ending = run.outcome if run.raised is None else f"raised {describe_error(run.raised)}"
        if run.ended is not None and run.ended > run.started:
            ending += f" after {seconds(run.ended - run.started)}"
        if run.fault:
            work = ", its work done" if run.did_work else ""
            ending += f"  ({run.fault.kind}{work})"
        text = f"  tool {run.name}({', '.join(_arguments(run.inputs))}) {ending}"
        yield _Row(run.start_order, run.started, text, ("tool", run.name, run.outcome))


def _log_rows(record: Record) -> Iterator[_Row]:
    for line in record.logs:
        level = logging.getLevelName(line.level)
        text = " ".join([f"  log {level}", excerpt(line.message, 80), *_arguments(line.fields)[:6]])
        yield _Row(line.order, line.at, text, ("log", line.logger, level))


def _arguments(values: Mapping[Any, Snapshot]) -> list[str]:
    """A positional argument has a number for its key, and is shown without the key."""
    return [
        _brief(value) if isinstance(key, int) else f"{key}={_brief(value)}"
        for key, value in values.items()
    ]


def _ending(call: Call[Any]) -> str:
    if call.snapshot.exit_status is not None:
        return describe_exit(call)
    if call.raised:
        return f"raised {describe_error(call.raised)}"
    if call.snapshot.status:
        return f"answered with {describe_status(call.snapshot)}"
    return f"returned {_brief(call.snapshot)}"


def _brief(value: Snapshot) -> str:
    if value.text is not None:
        return excerpt(value.text, 60)
    text = plain((value.shown if value.has_repr else value.type_name)[:1000])
    return text if len(text) <= 80 else f"{text[:77]}..."


def _fold(rows: list[_Row]) -> Iterator[_Row]:
    for _, group in groupby(rows, key=lambda row: row.likeness):
        run = list(group)
        if len(run) < _SHORTEST_FOLD:
            yield from run
        else:
            first, second, *hidden, last = run
            text = f"  ... {len(hidden)} more like it"
            folded = replace(hidden[0], time=None, text=text, events=len(hidden))
            yield from (first, second, folded, last)


def _shorten(rows: list[_Row]) -> list[_Row]:
    """Keeps what lies around the flagged rows, then the start and the end."""
    if len(rows) <= _MAX_ROWS:
        return rows
    flagged = [index for index, row in enumerate(rows) if row.flagged]
    centres = flagged[:3] + flagged[-2:]  # Five rows, with their context, fit in `_MAX_ROWS`.
    kept = {i for centre in centres for i in range(centre - _CONTEXT, centre + _CONTEXT + 1)}
    for distance in range(_MAX_ROWS):
        if len(kept) + 2 <= _MAX_ROWS:
            kept |= {distance, len(rows) - 1 - distance}
    shown = []
    for is_kept, group in groupby(enumerate(rows), key=lambda pair: pair[0] in kept):
        run = [row for _, row in group]
        left_out = count(sum(row.events for row in run), "event")
        shown += run if is_kept else [_Row(0, None, f"... {left_out} left out")]
    return shown
