"""Default rules on the form of the application's requests."""

from collections.abc import Iterator, Sequence

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.wording import excerpt
from pytest_llmfault._model.events import Attempt, Event, Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.messages import Defect
from pytest_llmfault._specs.rules import Rule, shown
from pytest_llmfault._wire import orphaned_tool_calls

INVALID_REQUEST = Rule(
    "invalid-request",
    "The provider refused a request for its form.",
    "Fix the request where it is built. Keep only whole turns in a conversation, trim it between"
    " exchanges, and translate it for a fallback's API.",
    impact="high",
    points_at="request content",
)
ORPHAN_TOOL_CALL = Rule(
    "orphan-tool-call",
    "A request holds a tool call without its result, which providers reject.",
    "Answer every tool call under its id, with an error message if the tool failed, or drop the"
    " assistant's turn from the conversation.",
    impact="high",
)
RULES = (INVALID_REQUEST, ORPHAN_TOOL_CALL)
_LONGEST_QUOTE = 200


def check(analysis: Analysis) -> Iterator[Finding]:
    yield from _orphans(analysis)
    yield from _refused(analysis.record)


def _orphans(analysis: Analysis) -> Iterator[Finding]:
    reported: set[str] = set()
    for sequence in analysis.sequences:
        # An orphan stays in the conversation, and so in every later request.
        if orphans := sorted(set(orphaned_tool_calls(sequence.first.request)) - reported):
            reported.update(orphans)
            yield ORPHAN_TOOL_CALL.broken(
                (sequence.first,),
                expected="a result for every tool call",
                observed=f"#{sequence.first.number} has none for {', '.join(map(repr, orphans))}",
            )


def _refused(record: Record) -> Iterator[Finding]:
    reported: set[tuple[str, str, str]] = set()
    for attempt in record.attempts:
        defect = attempt.defect
        # A bad turn stays in the conversation, and so in every later request.
        if defect is None or (key := (attempt.provider, defect.condition, defect.turn)) in reported:
            continue
        reported.add(key)
        if defect.is_orphan and orphaned_tool_calls(attempt.request):
            continue  # `_orphans` reports the orphans that the request itself shows.
        said = excerpt(defect.message, _LONGEST_QUOTE)
        observed = f"{defect.condition}, so #{attempt.number} got {attempt.status} {said}"
        if defect.place:
            observed += f". {defect.place} is {excerpt(defect.turn, _LONGEST_QUOTE)}"
        cause = _cause(attempt, defect, record)
        if cause:
            where = "in" if cause.dependency == "tool" else "at"
            observed += f". It follows {cause.fault!r} {where} {cause.label}"
        yield (ORPHAN_TOOL_CALL if defect.is_orphan else INVALID_REQUEST).broken(
            (*shown(cause), attempt),
            expected=f"a request that {attempt.provider} accepts",
            observed=observed,
        )


def _cause(refused: Attempt, defect: Defect, record: Record) -> Event | None:
    """The fault whose reply is the bad turn, or else the latest, by preference in this call."""
    requests = [attempt for attempt in record.attempts if attempt.fault and not attempt.defect]
    requests = [attempt for attempt in requests if attempt.number < refused.number]
    runs = [run for run in record.tool_runs if run.fault and run.start_order < refused.start_order]
    quoted = [attempt for attempt in requests if attempt.stamp in defect.turn]
    # An empty reply leaves a turn that quotes nothing.
    empty = [attempt for attempt in requests if defect.turn and _got_an_empty_reply(attempt)]
    suspects: Sequence[Event] = quoted or empty or [*requests, *runs]
    return max(
        suspects, key=lambda event: (event.call == refused.call, event.start_order), default=None
    )


def _got_an_empty_reply(attempt: Attempt) -> bool:
    return attempt.reply is not None and not (attempt.reply.parts or attempt.reply.tool_calls)
