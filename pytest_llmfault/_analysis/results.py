"""What a call's caller got."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pytest_llmfault._model.events import Call
from pytest_llmfault._model.values import Leaf, leaves


@dataclass(frozen=True, slots=True)
class Result:
    pieces: tuple[str, ...]  # the strings in it, or in the user's `answer` of it, in order
    is_text: bool  # the result is known to be exactly what the user sees

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def has_failed(call: Call[Any]) -> bool:
    return call.error is not None or (call.snapshot.status or 0) >= 400


def was_aborted(call: Call[Any]) -> bool:
    """Whether the call crashed, was cancelled or lost its caller."""
    return call.departure is not None or not isinstance(call.error, Exception | None)


def was_cut_short(call: Call[Any]) -> bool:
    """Whether the call was aborted, or cancelled by its own deadline, as `asyncio.timeout` does."""
    is_timeout = isinstance(call.error, TimeoutError)
    cause = call.error.__context__ if call.error and is_timeout else None
    return was_aborted(call) or not isinstance(cause, Exception | None)


def read_result(call: Call[Any], answer: Callable[[Any], object] | None) -> Result:
    if answer is not None and not has_failed(call):
        return Result(_strings(leaves(answer(call.returned))), is_text=True)
    return Result(_strings(call.snapshot.leaves), is_plain_text(call))


def is_plain_text(call: Call[Any]) -> bool:
    """Whether the result is a string, a list of strings, or a response whose body is text."""
    found, value = call.snapshot.leaves, call.snapshot.copy
    if call.snapshot.status:
        return [leaf.path for leaf in found if isinstance(leaf.value, str)] == [""]
    items = value if type(value) is list else [value]
    return all(issubclass(type(item), str) for item in items)


def _strings(found: Iterable[Leaf]) -> tuple[str, ...]:
    return tuple(leaf.value for leaf in found if isinstance(leaf.value, str))


def text_arguments(call: Call[Any]) -> tuple[str, ...]:
    """The text among the call's arguments."""
    given = (*call.args, *call.kwargs.values())
    return given if all(type(each) is str for each in given) else _strings(leaves(given))


def repeats_an_item(call: Call[Any]) -> bool:
    """Whether the caller handed over a batch that holds one prompt several times."""
    batches = [each for each in (*call.args, *call.kwargs.values()) if type(each) in (list, tuple)]
    prompts = [[item for item in batch if type(item) is str] for batch in batches]
    return any(len(set(batch)) < len(batch) for batch in prompts)


def label_of(value: object, known: Collection[str]) -> str:
    """The name that an application's string or enum stands for."""
    names = [value.value, value.name] if isinstance(value, Enum) else [value]
    labels = [str(name).lower() for name in names]
    return next((label for label in labels if label in known), str(names[-1]))
