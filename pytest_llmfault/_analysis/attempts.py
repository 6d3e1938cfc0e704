"""What can be told from one attempt alone, and where an event lies in the history."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from pytest_llmfault import faults
from pytest_llmfault._model.catalogue import is_selected
from pytest_llmfault._model.events import Attempt, Call, Event
from pytest_llmfault._model.faults import (
    Delay,
    ErrorStatus,
    Fault,
    NoResponse,
    StreamBreak,
    Trickle,
    has_trait,
)
from pytest_llmfault._model.values import leaves
from pytest_llmfault._wire import asks_to_wait
from pytest_llmfault._wire.apis import APIS

_WORDED_AS_RATE_LIMIT = ("anthropic", "bedrock", "cohere", "gemini", "ollama", "vertex")
_HANG = faults.hang()
# Generated scenarios demand no retry of a 408. The SDKs resend one, but neither OpenAI nor
# Anthropic is known to send it, and "retry 429 and 5xx" is a sound policy.
REQUEST_TIMEOUT = faults.http(408, resend="allowed")


class Moment(NamedTuple):
    """A point in the history. Many share one time, so they sort by `order`."""

    order: float
    time: float

    def just_before(self) -> "Moment":
        """The same time, between this event and the one before: events have whole orders."""
        return Moment(self.order - 0.5, self.time)


NEVER = Moment(float("inf"), float("inf"))


class Destination(NamedTuple):
    provider: str
    host: str
    model: str

    def __str__(self) -> str:
        return f"{self.provider}/{self.model}"


def start_of(event: Event | Call[Any]) -> Moment:
    return Moment(event.start_order, event.started)


def end_of(event: Event | Call[Any] | None) -> Moment:
    if event is None or event.end_order is None or event.ended is None:
        return NEVER
    return Moment(event.end_order, event.ended)


def destination_of(attempt: Attempt) -> Destination:
    request = attempt.request
    return Destination(request.provider, request.host, request.model)


def scope_of(attempt: Attempt) -> Hashable:
    """The attempt's call or, if the test did not use `run`, its task or thread."""
    return ("actor", attempt.actor) if attempt.call is None else attempt.call


def conversation_of(attempt: Attempt) -> Hashable:
    """What was asked, less what a fallback may reword: the system prompt and tool-call ids."""
    messages = attempt.request.messages
    turns = [message for message in messages if message.role != "system"] or messages
    return tuple(
        (turn.role, turn.content, turn.attachments, *(call.name for call in turn.tool_calls))
        for turn in turns
    )


def system_prompt_of(attempt: Attempt) -> tuple[str, ...]:
    return tuple(turn.content for turn in attempt.request.messages if turn.role == "system")


def last_prompt_of(attempt: Attempt) -> str:
    turns = reversed(attempt.request.messages)
    return next((turn.content for turn in turns if turn.role == "user"), "")


def is_embedding(attempt: Attempt) -> bool:
    return not APIS[attempt.api].has_text if attempt.api in APIS else False


def is_trouble(event: Event) -> bool:
    """Whether anything went wrong with the event. A slow reply that arrived is no trouble."""
    fault = event.fault
    if fault is None:
        return event.outcome == "failed"
    return event.outcome != "ok" or not isinstance(fault.effect, Delay)


def error_text_of(attempt: Attempt) -> str:
    """The provider's message, which is the longest string in the body of its error."""
    return _longest_string(attempt.error_body)


@lru_cache(maxsize=256)  # The scenarios of a search meet the same errors.
def _longest_string(body: bytes) -> str:
    try:
        found = leaves(json.loads(body))
    except ValueError:
        return ""
    return max((leaf.value for leaf in found if isinstance(leaf.value, str)), key=len, default="")


def stalls(attempt: Attempt) -> bool:
    """Whether the provider kept the application waiting, or would have."""
    match attempt.fault and attempt.fault.effect:
        case NoResponse(ending="stall" | "unreachable") | StreamBreak(form="stall") | Trickle():
            return True
        case Delay(seconds=seconds):
            return seconds > 0
    return attempt.timed_out


def was_abandoned(attempt: Attempt) -> bool:
    """Whether the application cancelled the attempt after waiting in vain, as a timeout does."""
    if attempt.outcome != "cancelled" or attempt.ended == attempt.started or attempt.caller_left:
        return False
    if attempt.fault is None or isinstance(attempt.fault.effect, Delay):
        return attempt.status is None
    return attempt.status is None or stalls(attempt)


def fault_met(attempt: Attempt) -> Fault | None:
    """The fault as the application saw it: a reply too slow to wait for is a hang."""
    if attempt.outcome != "failed" and not was_abandoned(attempt):
        return None
    fault = attempt.fault
    if attempt.status is None and (attempt.timed_out or attempt.outcome == "cancelled"):
        return fault if fault and isinstance(fault.effect, NoResponse) else _HANG
    if fault is None or isinstance(fault.effect, Delay):
        return _HANG
    return as_told_by(attempt.provider, fault)


def resend_advice(attempt: Attempt) -> str | None:
    """The `resend` of the fault that the attempt met: "expected", "allowed" or "wrong"."""
    fault = fault_met(attempt)
    return fault.resend if fault else None


def as_told_by(provider: str, fault: Fault) -> Fault:
    """A fault that the provider has no documented way to tell from a rate limit may be resent."""
    never_fits = has_trait(fault, "counts_tokens") and has_trait(fault, "oversized")
    if never_fits and provider in _WORDED_AS_RATE_LIMIT:
        return replace(fault, severity="transient", resend="allowed")
    return fault


def header_of(fault: Fault, name: str) -> str | None:
    headers = fault.effect.headers if isinstance(fault.effect, ErrorStatus) else {}
    return next((value for key, value in headers.items() if key.lower() == name), None)


def retry_after_of(attempt: Attempt) -> float | None:
    fault = fault_met(attempt)
    if fault is None:
        return None
    if fault.retry_after is not None:
        # Bedrock, for one, has no way to pass it on.
        is_told = attempt.source or has_trait(fault, "custom") or asks_to_wait(attempt.request)
        return fault.retry_after if is_told else None
    written = header_of(fault, "retry-after") or ""
    return float(written) if written.replace(".", "", 1).isdecimal() else None


def text_of(attempt: Attempt) -> str:
    return attempt.reply.text if attempt.reply else ""


def is_cut_off(attempt: Attempt) -> bool:
    """Whether the reply's text stops short, and the response showed that."""
    reply, intact = attempt.reply, attempt.intact
    has_failed = attempt.outcome == "failed" or (was_abandoned(attempt) and not attempt.had_enough)
    if not has_failed or reply is None or intact is None or not reply.text.strip():
        return False
    return reply.finish in (None, "length") and reply.text.strip() != intact.text.strip()


def is_empty(attempt: Attempt) -> bool:
    """Whether the response was a 200 that held nothing."""
    if attempt.outcome != "failed" or attempt.status != 200:
        return False
    if attempt.reply is None:
        return attempt.stream
    return not (attempt.reply.text.strip() or attempt.reply.tool_calls or attempt.reply.opaque)


def may_be_whole(attempt: Attempt) -> bool:
    """Whether the attempt got a reply that the application could take for a whole one."""
    if attempt.outcome == "ok":
        return True
    return attempt.reply is not None and not is_cut_off(attempt) and not is_empty(attempt)


def triggers(on: Iterable[str] | None, attempt: Attempt) -> bool:
    """Whether `attempt` met a fault that a spec with this `on=` must act on."""
    fault, selectors = fault_met(attempt), ("expected",) if on is None else tuple(on)
    if fault is None:
        return False
    # A fault that can be read in two ways calls for action only if both readings do.
    meant = attempt.fault if attempt.fault and attempt.fault.kind == fault.kind else fault
    return is_selected(fault, selectors) and is_selected(meant, selectors)
