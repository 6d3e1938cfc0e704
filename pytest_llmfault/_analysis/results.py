"""What a call's caller got."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pytest_llmfault._analysis import commands
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.events import Call, Record
from pytest_llmfault._model.snapshots import Reader, Snapshot


@dataclass(frozen=True, slots=True)
class Result:
    pieces: tuple[str, ...]  # the strings in it, or in the user's `answer` of it, in order
    is_text: bool  # the result is known to be exactly what the user sees

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def has_failed(call: Call[Any]) -> bool:
    result = call.snapshot
    return call.raised is not None or (result.status or 0) >= 400 or result.has_error_event


def describe_status(result: Snapshot) -> str:
    """How an HTTP response tells whether its request has succeeded."""
    return "an error event" if result.has_error_event else f"status {result.status}"


def is_interruption(raised: Raised | None) -> bool:
    """Whether it is one that `except Exception` lets through, such as a cancellation."""
    return raised is not None and not raised.is_a(Exception)


def was_aborted(call: Call[Any]) -> bool:
    """Whether the call crashed, was cancelled or lost its caller."""
    return call.caller_exit is not None or is_interruption(call.raised)


def was_cut_short(call: Call[Any]) -> bool:
    """Whether the call was aborted, or cancelled by its own deadline, as `asyncio.timeout` does."""
    raised = call.raised
    timed_out = raised is not None and raised.is_a(TimeoutError) and is_interruption(raised.context)
    return was_aborted(call) or timed_out


def gave_items_before_failing(call: Call[Any]) -> bool:
    """Whether the call's iterator yielded something, and then raised."""
    return call.raised is not None and bool(call.snapshot.items)


def read_result(call: Call[Any], answer: Reader | None, record: Record) -> Result:
    if answer is not None and not has_failed(call):
        return Result(call.snapshot.read(answer).strings, is_text=True)
    if commands.is_command(call):
        is_printed = record.derived(commands.prints_replies)
        pieces = (commands.output_of(call),) if is_printed else commands.answer_in_files(call)
        return Result(pieces, is_text=True)
    if call.snapshot.streamed_text is not None:
        return Result((call.snapshot.streamed_text,), is_text=True)
    return Result(call.snapshot.strings, is_plain_text(call))


def is_plain_text(call: Call[Any]) -> bool:
    """Whether the result is a string, a list of strings, a body of text, or a command's output."""
    result = call.snapshot
    if result.status:
        return [leaf.path for leaf in result.leaves if isinstance(leaf.value, str)] == [""]
    is_list_of_text = result.type_name == "list" and None not in (result.items or ())
    return result.text is not None or is_list_of_text or commands.is_command(call)


def text_arguments(call: Call[Any]) -> tuple[str, ...]:
    """The text among the call's arguments."""
    texts: tuple[str, ...] = ()
    for given in call.inputs.values():
        texts += given.strings
    return texts


def repeats_an_item(call: Call[Any]) -> bool:
    """Whether the caller handed over a batch that holds one prompt several times."""
    batches = (given.items or () for given in call.inputs.values())
    prompts = ([item for item in batch if item is not None] for batch in batches)
    return any(len(set(batch)) < len(batch) for batch in prompts)


def label_of(value: Snapshot, known: Collection[str]) -> str:
    """The name that an application's string or enum stands for."""
    lowered = (label.lower() for label in value.labels)
    return next((label for label in lowered if label in known), value.labels[-1])
