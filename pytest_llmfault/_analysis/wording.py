"""The phrases that findings, metrics and reports share."""

from typing import Any

from pytest_llmfault._analysis.attempts import fault_met
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.commands import CHOSEN_EXIT, name_of_status
from pytest_llmfault._model.events import Attempt, Call, Event
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._safety.urls import hide_in_urls


def seconds(value: float) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".") + " s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def abridged(names: list[str], most: int, rest: str = "{} more") -> list[str]:
    """Keeps a list to `most` items, of which the last counts the names that were left out."""
    return names if len(names) <= most else [*names[: most - 1], rest.format(len(names) - most + 1)]


def excerpt(text: str, limit: int = 120) -> str:
    """Quotes text and shortens it in the middle, since prompts often differ only at the end."""
    text = hide_in_urls(text)  # A URL that is cut might no longer be recognised.
    if len(text) <= limit:
        return repr(text)
    # Cut between words: half of an API key would not be recognised, and so not be masked.
    head, tail = text[: limit // 2].rpartition(" ")[0], text[-limit // 2 :].partition(" ")[2]
    return repr(f"{head} ... {tail}".strip())


def describe_error(error: Raised) -> str:
    return f"{error.name}({error.message and excerpt(error.message, 200)})"


def describe_exit(call: Call[Any]) -> str:
    """How a command ended, with its uncaught exception or else the last line that it printed."""
    assert call.snapshot.exit_status is not None
    ending, error = f"exited with {name_of_status(call.snapshot.exit_status)}", call.raised
    if error and error.classes[0] != CHOSEN_EXIT:
        return f"{ending} on {describe_error(error)}"
    said = error.message if error else call.snapshot.strings[0].strip()
    return f"{ending}, and printed {excerpt(said)}" if said else ending


def describe_failure(attempt: Attempt) -> str:
    """Names an attempt and its fault, as in "#2 (rate_limit)"."""
    fault = fault_met(attempt) or attempt.fault
    if fault is None:
        return f"#{attempt.number}"
    return f"#{attempt.number} ({attempt.status if has_trait(fault, 'custom') else fault.kind})"


def describe_trouble(event: Event) -> str:
    if isinstance(event, Attempt):
        return describe_failure(event)
    return f"{event.label} ({event.fault.kind if event.fault else 'an error of its own'})"
