"""What Gemini refuses in a request to generateContent, on its own API and on Vertex."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise, takewhile

from pytest_llmfault._wire import models
from pytest_llmfault._wire.apis.gemini import get, parts_of
from pytest_llmfault._wire.dialects import ORPHAN, Wording
from pytest_llmfault._wire.documents import Json
from pytest_llmfault._wire.rules.base import (
    Facts,
    RequestRule,
    Sent,
    any_field,
    body_where,
    foreign_model,
    last_turn_where,
    tool_where,
    turn_where,
    turn_with_field,
)

_GOOGLE = ("gemini", "vertex")


def _unknown(name: str, place: str = "") -> Wording:
    where = f" at '{place}'" if place else ""
    return Wording(
        400, f'Invalid JSON payload received. Unknown name "{name}"{where}: Cannot find field.'
    )


def _parts_with(turn: Json, kind: str) -> list[Json]:
    return [part for part in parts_of(turn) if get(part, kind)]


def _unmatched_turns(sent: Sent) -> Iterator[tuple[int, int]]:
    """Each turn whose calls are not answered in number, with that number."""
    # Gemini's own API is recorded to take the responses in several turns. Vertex does not.
    most_turns = 1 if sent.request.provider == "vertex" else None
    for (is_reply, run), (_, following) in pairwise(_runs(sent)):
        calls = sum(len(_parts_with(turn, "functionCall")) for _, turn in run) if is_reply else 0
        responses = (_parts_with(turn, "functionResponse") for _, turn in following[:most_turns])
        if calls and sum(takewhile(bool, map(len, responses))) != calls:
            yield run[0][0], calls


def _runs(sent: Sent) -> Iterator[tuple[bool, list[tuple[int, Json]]]]:
    runs = groupby(sent.new_turns, lambda entry: entry[1].get("role") == "model")
    return ((is_reply, list(run)) for is_reply, run in runs)


def _unanswered_calls(sent: Sent) -> Iterator[Facts]:
    for index, calls in _unmatched_turns(sent):
        if sum(len(_parts_with(turn, "functionResponse")) for turn in sent.turns[index:]) < calls:
            yield {"turn": index}


def _miscounted_responses(sent: Sent) -> Iterator[Facts]:
    return ({"turn": index} for index, _ in _unmatched_turns(sent))


def _opening_calls(sent: Sent) -> Iterator[Facts]:
    if get(sent.body, "cachedContent"):  # The cache holds the start of the conversation.
        return
    for index, turn in enumerate(sent.turns):
        if turn.get("role") != "model":
            return
        if _parts_with(turn, "functionCall"):
            yield {"turn": index}


def _stray_responses(sent: Sent) -> Iterator[Facts]:
    was_asked = bool(get(sent.body, "cachedContent"))
    for is_reply, run in _runs(sent):
        if is_reply:
            was_asked = any(_parts_with(turn, "functionCall") for _, turn in run)
        elif not was_asked:
            yield from ({"turn": i} for i, turn in run if _parts_with(turn, "functionResponse"))


def _unsigned_calls(sent: Sent) -> Iterator[Facts]:
    """Judges the steps since the user's last words. Only a step's first call is signed."""
    unsigned = None
    for index in reversed(range(len(sent.turns))):
        turn = sent.turns[index]
        if turn.get("role") == "model":
            if calls := _parts_with(turn, "functionCall"):
                unsigned = None if get(calls[0], "thoughtSignature") else index
        elif unsigned is not None:
            yield {"turn": unsigned}
        elif len(_parts_with(turn, "functionResponse")) < len(parts_of(turn)):
            return


_NO_PARTS = RequestRule(
    "A turn has no parts",
    turn_where(lambda turn: not turn.get("parts")),
    Wording(
        400, "* GenerateContentRequest.contents[{turn}].parts: contents.parts must not be empty."
    ),
    "reported",
    ("gemini",),
)

RULES = (
    RequestRule(
        "A field belongs to another API, as `messages` or `max_tokens` does",
        any_field("messages", "input", "system", "max_tokens", "temperature", "tool_choice"),
        _unknown("{field}"),
        "documented",
        _GOOGLE,
    ),
    RequestRule(
        "`contents` is missing or empty",
        body_where(lambda body: not body.get("contents") and not get(body, "cachedContent")),
        Wording(400, "* GenerateContentRequest.contents: contents is not specified"),
        "documented",
        _GOOGLE,
    ),
    RequestRule(
        "The model is another maker's",
        foreign_model,
        "model_not_found",
        "recorded",
        ("gemini",),
        kind="model_not_found",
    ),
    RequestRule(
        "A turn has `content` or `tool_calls`",
        turn_with_field("content", "tool_calls"),
        _unknown("{field}", "contents[{turn}]"),
        "documented",
        _GOOGLE,
    ),
    RequestRule(
        "A role is `assistant` or `system`",
        turn_where(lambda turn: turn.get("role") in ("assistant", "system")),
        Wording(400, "Please use a valid role: user, model."),
        "documented",
        _GOOGLE,
    ),
    RequestRule(
        "A tool is in another API's form",
        tool_where(lambda tool: "function" in tool or "input_schema" in tool),
        _unknown("function", "tools[{tool}]"),
        "documented",
        _GOOGLE,
    ),
    _NO_PARTS,
    replace(
        _NO_PARTS,
        wording=Wording(
            400, "Unable to submit request because it must include at least one parts field."
        ),
        providers=("vertex",),
    ),
    RequestRule(
        "The conversation opens with a call",
        _opening_calls,
        Wording(
            400,
            "Please ensure that function call turn comes immediately after a user turn or after a"
            " function response turn.",
        ),
        "reported",
        _GOOGLE,
    ),
    RequestRule(
        "A call without an id gets no response",
        _unanswered_calls,
        ORPHAN,
        "reported",
        _GOOGLE,
        is_orphan=True,
    ),
    RequestRule(
        "The turn after some calls holds another number of responses",
        _miscounted_responses,
        ORPHAN,
        "reported",
        _GOOGLE,
    ),
    RequestRule(
        "A response follows no call",
        _stray_responses,
        Wording(
            400,
            "Please ensure that function response turn comes immediately after a function call "
            "turn.",
        ),
        "reported",
        _GOOGLE,
    ),
    RequestRule(
        "On Gemini 3, a step's first call has lost its `thoughtSignature`",
        _unsigned_calls,
        Wording(400, "Function call is missing a thought_signature in functionCall parts."),
        "documented",
        _GOOGLE,
        models.GEMINI_3,
    ),
    RequestRule(
        "The last turn is the model's, on 3.5 Flash-Lite or 3.6 Flash and later",
        last_turn_where(lambda turn: turn.get("role") == "model"),
        Wording(400, "Requests ending with a model turn are not supported."),
        "reported",
        _GOOGLE,
        models.GEMINI_WITHOUT_PREFILL,
    ),
)
