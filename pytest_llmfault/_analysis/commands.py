"""Where a command's answer is: on its standard output, or else in files."""

from typing import Any

from pytest_llmfault._analysis.attempts import conversation_of
from pytest_llmfault._model.events import Call, Record


def is_command(call: Call[Any]) -> bool:
    return call.snapshot.exit_status is not None


def output_of(call: Call[Any]) -> str:
    return call.snapshot.strings[0]


def prints_replies(record: Record) -> bool:
    """Whether the command answers on standard output. Its files are then only logs or state."""
    healthy = record.control or record
    calls = [call for call in healthy.calls if is_command(call)]
    is_printed = any(
        attempt.is_quoted_in(output_of(call))
        for call in calls
        for attempt in call.attempts
        if attempt.outcome == "ok" or healthy is record
    )
    return is_printed or not any(call.snapshot.files for call in calls)


def answer_in_files(call: Call[Any]) -> tuple[str, ...]:
    """For each reply that was not replaced by another, the shortest file that holds it.

    A longer one is taken for a log or a history, which rightly holds fragments and older replies.
    """
    files = call.snapshot.files
    last_whole = {conversation_of(a): a.number for a in call.attempts if a.outcome == "ok"}
    chosen = set()
    for attempt in call.attempts:
        if attempt.outcome == "ok" or attempt.number > last_whole.get(conversation_of(attempt), 0):
            holding = [path for path, text in files.items() if attempt.is_quoted_in(text)]
            chosen.update(sorted(holding, key=lambda path: len(files[path]))[:1])
    return tuple(files[path] for path in sorted(chosen))
