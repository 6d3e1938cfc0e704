"""What Bedrock refuses in a request to Converse."""

from collections.abc import Iterator
from itertools import pairwise

from pytest_llmfault._wire import models
from pytest_llmfault._wire.dialects import ORPHAN, Wording
from pytest_llmfault._wire.documents import Json, as_object, as_objects, as_text
from pytest_llmfault._wire.rules.base import (
    Check,
    EvidenceGrade,
    Facts,
    RequestRule,
    Sent,
    field,
    last_turn_where,
    part_where,
    request_where,
    turn_where,
)

_BEDROCK = ("bedrock",)


def _rule(
    condition: str, check: Check, message: str, evidence: EvidenceGrade = "reported"
) -> RequestRule:
    return RequestRule(condition, check, Wording(400, message), evidence, _BEDROCK)


def _ids(blocks: list[Json], kind: str) -> list[str]:
    """Leaves out the tools that Bedrock runs itself, which have a `type` of their own."""
    found = (as_object(block[kind]) for block in blocks if kind in block)
    return [
        as_text(item.get("toolUseId")) for item in found if item.get("type") in (None, "tool_use")
    ]


def _late_results(sent: Sent) -> Iterator[Facts]:
    for (index, _, blocks), (_, _, following) in pairwise(sent.new_runs):
        answered = _ids([*blocks, *following], "toolResult")
        if open_ids := [id for id in _ids(blocks, "toolUse") if id not in answered]:
            yield {"turn": index, "ids": ", ".join(open_ids)}


def _stray_results(sent: Sent) -> Iterator[Facts]:
    calls = 0
    for index, role, blocks in sent.new_runs:
        if role == "user" and len(_ids(blocks, "toolResult")) > calls:
            yield {"turn": index}
        calls = sum("toolUse" in block for block in blocks)


def _undeclared_tools(sent: Sent) -> Iterator[Facts]:
    if not sent.body.get("toolConfig") and any(
        message.tool_call_id for message in sent.request.messages
    ):
        yield {}


def _is_empty_error(block: Json) -> bool:
    return field(block, "toolResult", "status") == "error" and not field(
        block, "toolResult", "content"
    )


def _is_prefill(turn: Json) -> bool:
    return turn.get("role") == "assistant" and all(
        "text" in b for b in as_objects(turn.get("content"))
    )


RULES = (
    _rule(
        "`messages` is missing or empty",
        request_where(
            lambda request: not request.body.get("messages") and ":prompt/" not in request.model
        ),
        "A conversation must start with a user message.",
        "documented",
    ),
    _rule(
        "A role is unknown, as `tool` is",
        turn_where(lambda turn: turn.get("role") not in ("user", "assistant", "system")),
        "Value '{role}' at 'messages.{turn}.member.role' failed to satisfy constraint: Member "
        "must satisfy enum value set: [user, assistant]",
        "documented",
    ),
    _rule(
        "A message's `content` is empty",
        turn_where(lambda turn: not turn.get("content")),
        "The content field in the Message object at messages.{turn} is empty.",
    ),
    _rule(
        "A text block is empty",
        part_where(lambda block: block.get("text") == ""),
        "The text field in the ContentBlock object at messages.{turn}.content.{part} is blank.",
    ),
    _rule(
        "A result is an error and has no content",
        part_where(_is_empty_error),
        "The content field at messages.{turn}.content.{part}.toolResult cannot be empty when "
        "status value is error.",
    ),
    _rule(
        "The history has tool results, and there is no `toolConfig`",
        _undeclared_tools,
        "The toolConfig field must be defined when using toolUse and toolResult content blocks.",
    ),
    RequestRule("The next message lacks some results", _late_results, ORPHAN, "reported", _BEDROCK),
    _rule(
        "There are more results than the previous turn had calls",
        _stray_results,
        "The number of toolResult blocks at messages.{turn}.content exceeds the number of toolUse"
        " blocks of previous turn.",
    ),
    RequestRule(
        "The last message is the assistant's text, on Claude 4.6 or later",
        last_turn_where(_is_prefill),
        Wording(
            400,
            "The model returned the following errors: This model does not support assistant "
            "message prefill.",
        ),
        "documented",
        _BEDROCK,
        models.CLAUDE_4_6 | models.CLAUDE_FROM_4_7,
    ),
)
