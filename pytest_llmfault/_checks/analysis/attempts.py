"""What can be told from one attempt alone."""

import re
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from pytest_llmfault import faults
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import (
    Delay,
    ErrorStatus,
    Fault,
    NoResponse,
    StreamBreak,
    Trickle,
)

_HANG = faults.hang()
_STAMP = re.compile(
    r"(\d{4}-\d\d-\d\d[T ])?\d\d?:\d\d(:\d\d(\.\d+)?)?"  # a time
    r"|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"  # a UUID
)
# For scenarios that the user did not write. The SDKs resend a 408, but neither OpenAI nor Anthropic
# is known to send one, and "retry 429 and 5xx" is a sound policy.
REQUEST_TIMEOUT = faults.http(408, resend="allowed")


class Moment(NamedTuple):
    """A point in the history. Many share one time, so they sort by `order`."""

    order: float
    time: float


class Destination(NamedTuple):
    provider: str
    host: str
    model: str

    def __str__(self) -> str:
        return f"{self.provider}/{self.model}"


def start_of(attempt: Attempt) -> Moment:
    return Moment(attempt.start_order, attempt.started)


def end_of(attempt: Attempt) -> Moment:
    if attempt.end_order is None or attempt.ended is None:
        return Moment(float("inf"), float("inf"))
    return Moment(attempt.end_order, attempt.ended)


def destination_of(attempt: Attempt) -> Destination:
    request = attempt.request
    return Destination(request.provider, request.host, request.model)


def scope_of(attempt: Attempt) -> Hashable:
    """Its call or, without `run`, its task or thread."""
    return ("actor", attempt.actor) if attempt.call is None else attempt.call


def conversation_of(attempt: Attempt) -> Hashable:
    """What was asked, less what a fallback may reword: the system prompt and tool-call ids."""
    messages = attempt.request.messages
    turns = [message for message in messages if message.role != "system"] or messages
    return tuple(
        (turn.role, turn.content, turn.attachments, *(call.name for call in turn.tool_calls))
        for turn in turns
    )


def is_restamped(earlier: Attempt, later: Attempt) -> bool:
    """Whether two bodies differ only in what is made anew for each try, such as the time."""

    def unstamped(attempt: Attempt) -> str:
        body = {key: value for key, value in attempt.request.body.items() if key != "metadata"}
        return _STAMP.sub("", repr(body))

    return unstamped(earlier) == unstamped(later)


def stalls(attempt: Attempt) -> bool:
    """Whether the provider kept the application waiting, or would have."""
    match attempt.fault and attempt.fault.effect:
        case NoResponse(ending="stall" | "unreachable") | StreamBreak(form="stall") | Trickle():
            return True
        case Delay(seconds=seconds):
            return seconds > 0
    return attempt.timed_out


def was_abandoned(attempt: Attempt) -> bool:
    """Whether the application cancelled it after a fruitless wait, as its own timeout would."""
    if attempt.outcome != "cancelled" or attempt.ended == attempt.started:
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


def as_told_by(provider: str, fault: Fault) -> Fault:
    """A fault that the provider has no documented way to tell from a rate limit may be resent."""
    if fault.kind == "exceeds_token_limit" and provider in ("anthropic", "gemini"):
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
        return fault.retry_after
    written = header_of(fault, "retry-after") or ""
    return float(written) if written.replace(".", "", 1).isdecimal() else None


def text_of(attempt: Attempt) -> str:
    return attempt.reply.text if attempt.reply else ""


def is_cut_off(attempt: Attempt) -> bool:
    """Whether its text stops short, and the response showed that."""
    reply, intact = attempt.reply, attempt.intact
    if attempt.outcome != "failed" or reply is None or intact is None or not reply.text.strip():
        return False
    return reply.finish in (None, "length") and reply.text.strip() != intact.text.strip()


def is_empty(attempt: Attempt) -> bool:
    """Whether it was a 200 that held nothing."""
    if attempt.outcome != "failed" or attempt.status != 200:
        return False
    if attempt.reply is None:
        return attempt.stream
    return not (attempt.reply.text.strip() or attempt.reply.tool_calls or attempt.reply.opaque)


def may_be_whole(attempt: Attempt) -> bool:
    """Whether it gave a reply in which the application need not have found a flaw."""
    if attempt.outcome == "ok":
        return True
    return attempt.reply is not None and not is_cut_off(attempt) and not is_empty(attempt)
