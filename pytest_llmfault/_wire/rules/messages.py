"""What Claude refuses in a request to Messages, wherever it is served."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise, takewhile
from typing import Any

from pytest_llmfault._wire import models, reasoning
from pytest_llmfault._wire.apis.messages import binding_of, thinking_signature
from pytest_llmfault._wire.dialects import ORPHAN, Wording
from pytest_llmfault._wire.documents import Json, as_count, as_objects, as_text
from pytest_llmfault._wire.rules.base import (
    Check,
    EvidenceGrade,
    Facts,
    RequestRule,
    Sent,
    any_field,
    body_where,
    fewest_tokens,
    field,
    foreign_model,
    is_bad_name,
    last_turn_where,
    part_where,
    request_where,
    tool_where,
    turn_where,
    turn_with_field,
)

_CLAUDE = ("anthropic", "bedrock", "vertex", "azure")
_WITH_PREFILL = models.CLAUDE_BEFORE_4_5 | models.CLAUDE_4_5
_FOREIGN_FIELDS = (
    "max_completion_tokens",
    "max_output_tokens",
    "response_format",
    "stream_options",
    "stop",
    "n",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "parallel_tool_calls",
    "reasoning_effort",
    "input",
    "instructions",
)
_FOREIGN_PARTS = ("image_url", "input_text", "output_text", "input_image", "input_audio")
_SMALLEST_BUDGET = 1024
_OLD_WINDOW = 200_000


def _rule(
    condition: str, check: Check, message: str, evidence: EvidenceGrade, **options: Any
) -> RequestRule:
    return RequestRule(condition, check, Wording(400, message), evidence, _CLAUDE, **options)


def _ids(blocks: list[Json], kind: str, key: str) -> list[str]:
    return [as_text(block.get(key)) for block in blocks if block.get("type") == kind]


def _unanswered_by(answers: Callable[[list[Json]], list[Json]]) -> Check:
    def check(sent: Sent) -> Iterator[Facts]:
        for (index, _, blocks), (_, _, following) in pairwise(sent.new_runs):
            if calls := _ids(blocks, "tool_use", "id"):
                answered = _ids(answers(following), "tool_result", "tool_use_id")
                if open_ids := [id for id in calls if id not in answered]:
                    yield {"turn": index, "ids": ", ".join(open_ids), "count": len(calls)}

    return check


def _leading_results(blocks: list[Json]) -> list[Json]:
    return list(takewhile(lambda block: block.get("type") == "tool_result", blocks))


def _stray_results(sent: Sent) -> Iterator[Facts]:
    # With message threads, the provider holds the turn before the first.
    if any("previous" in name or "thread" in name for name in sent.body):
        return
    asked: list[str] = []
    for index, _, blocks in sent.new_runs:
        for id in _ids(blocks, "tool_result", "tool_use_id"):
            if id not in asked:
                yield {"turn": index, "id": id}
        asked = _ids(blocks, "tool_use", "id")


def _repeated_ids(sent: Sent) -> Iterator[Facts]:
    ids = [call.id for message in sent.request.messages for call in message.tool_calls]
    # A recording shows a repeated id to be accepted where a tool search is replayed.
    if len(set(ids)) < len(ids) and "tool_reference" not in str(sent.turns):
        for index, _, block in reversed(sent.new_parts):
            if block.get("type") == "tool_use" and ids.count(block.get("id")) > 1:
                yield {"turn": index}


def _empty_turns(sent: Sent) -> Iterator[Facts]:
    for index, turn in sent.new_turns:
        is_prefill = index == len(sent.turns) - 1 and turn.get("role") == "assistant"
        if turn.get("content") in ("", []) and not is_prefill and turn.get("role") != "system":
            yield {"turn": index}


def _blank_texts(sent: Sent) -> Iterator[Facts]:
    """Judges only a turn with nothing else, since Claude itself puts blanks between blocks."""
    for index, _, blocks in sent.new_runs:
        if blocks and all(as_text(block.get("text")).isspace() for block in blocks):
            yield {"turn": index}


def _is_prefill(turn: Json) -> bool:
    """Whether the turn is an assistant's text for the model to continue.

    A turn that the provider paused is also sent back last, but it holds blocks of the provider's
    own tools.
    """
    content = turn.get("content")
    ends_in_text = [block.get("type") for block in as_objects(content)[-1:]] == ["text"]
    is_paused = any("tool" in as_text(block.get("type")) for block in as_objects(content))
    return (
        turn.get("role") == "assistant" and bool(as_text(content) or ends_in_text) and not is_paused
    )


def _ends_in_whitespace(turn: Json) -> bool:
    blocks = as_objects(turn.get("content"))
    text = as_text(blocks[-1].get("text") if blocks else turn.get("content"))
    return _is_prefill(turn) and text[-1:].isspace()


def _has_bad_signature(block: Json) -> bool:
    signature = as_text(block.get("signature"))
    is_foreign = reasoning.is_ours(signature) and not signature.startswith(
        reasoning.sign("messages")
    )
    return block.get("type") == "thinking" and (not signature or is_foreign)


def _latest_thinking(sent: Sent) -> Iterator[tuple[int, str, str]]:
    """The index, text and signature of the blocks that we signed in the assistant's latest turn."""
    replies = [run for run in sent.new_runs if run[1] == "assistant"]
    if not replies:
        return
    index, _, blocks = replies[-1]
    for block in blocks:
        if reasoning.is_ours(signature := as_text(block.get("signature"))):
            yield index, as_text(block.get("thinking")), signature


def _edited_thinking(sent: Sent) -> Iterator[Facts]:
    for index, text, signature in _latest_thinking(sent):
        if not signature.startswith(thinking_signature(text)):
            yield {"turn": index}


def _unbound_thinking(sent: Sent) -> Iterator[Facts]:
    if field(sent.body, "thinking", "block_binding"):  # The request says what to do instead.
        return
    messages = sent.request.messages
    for index, text, signature in _latest_thinking(sent):
        replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
        if replies and signature != thinking_signature(text):
            binding = binding_of(sent.request, messages[: replies[-1]])
            if signature != thinking_signature(text, binding):
                yield {"turn": index}


def _has_budget(body: Mapping[str, Any]) -> bool:
    return bool(field(body, "thinking", "type") == "enabled")


def _forces_tool(body: Mapping[str, Any]) -> bool:
    return field(body, "tool_choice", "type") in ("any", "tool")


def _sampling_settings(sent: Sent) -> Iterator[Facts]:
    for name, default in ("temperature", 1), ("top_p", 1), ("top_k", None):
        if sent.body.get(name) not in (None, default):
            yield {"field": name}


def _no_room_to_answer(sent: Sent) -> Iterator[Facts]:
    wanted = as_count(sent.body.get("max_tokens"))
    texts = [message.content for message in sent.request.messages]
    # This cheap check saves counting the tokens of most requests.
    if sum(map(len, texts)) + wanted > _OLD_WINDOW:
        tokens = sum(map(fewest_tokens, texts))
        if tokens + wanted > _OLD_WINDOW:
            yield {"requested": tokens, "wanted": wanted, "limit": _OLD_WINDOW}


_FORM = (
    _rule(
        "`messages` is missing or empty",
        body_where(lambda body: not body.get("messages")),
        "messages: at least one message is required",
        "documented",
    ),
    _rule(
        "`model` is missing",
        request_where(lambda request: not request.model),
        "model: Field required",
        "documented",
    ),
    _rule(
        "`max_tokens` is missing",
        body_where(lambda body: body.get("max_tokens") is None),
        "max_tokens: Field required",
        "documented",
    ),
    RequestRule(
        "The model is another maker's",
        foreign_model,
        "model_not_found",
        "recorded",
        ("anthropic",),
        kind="model_not_found",
    ),
    _rule(
        "A field belongs to another API, as `response_format` or `stop` does",
        any_field(*_FOREIGN_FIELDS),
        "{field}: Extra inputs are not permitted",
        "reported",
    ),
    _rule(
        "A role is unknown, as `tool` or `developer` is",
        turn_where(lambda turn: turn.get("role") not in ("user", "assistant", "system")),
        'messages: Unexpected role "{role}". Allowed roles are "user" or "assistant"',
        "documented",
    ),
    _rule(
        "A message has `tool_calls`, `tool_call_id` or `parts`",
        turn_with_field("tool_calls", "tool_call_id", "parts"),
        "messages.{turn}.{field}: Extra inputs are not permitted",
        "reported",
    ),
    _rule(
        "A message's `content` is neither text nor a list",
        turn_where(
            lambda turn: (
                turn.get("role") != "system" and not isinstance(turn.get("content"), str | list)
            )
        ),
        "messages.{turn}.content: Input should be a valid list",
        "documented",
    ),
    _rule(
        "A block has no `type`, or another API's, as `image_url` is",
        part_where(lambda block: block.get("type") in (None, *_FOREIGN_PARTS)),
        "messages.{turn}.content.{part}: Input tag '{type}' found using 'type' does not match any"
        " of the expected tags",
        "documented",
    ),
    _rule(
        "A call's `input` is not an object",
        part_where(
            lambda block: (
                block.get("type") == "tool_use" and not isinstance(block.get("input"), dict)
            )
        ),
        "messages.{turn}.content.{part}.tool_use.input: Input should be a valid dictionary",
        "documented",
    ),
    _rule(
        "A tool is in OpenAI's form",
        tool_where(lambda tool: tool.get("type") == "function"),
        "tools.{tool}: Input tag 'function' found using 'type' does not match any of the expected"
        " tags",
        "documented",
    ),
    _rule(
        "A tool has no `input_schema`",
        tool_where(
            lambda tool: tool.get("type") in (None, "custom") and "input_schema" not in tool
        ),
        "tools.{tool}.custom.input_schema: Field required",
        "documented",
    ),
    _rule(
        "A tool's name has more than letters, digits, `_` and `-`",
        tool_where(lambda tool: is_bad_name(tool.get("name"))),
        "tools.{tool}.custom.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'",
        "documented",
    ),
    _rule(
        "`tool_choice` is a string",
        body_where(lambda body: isinstance(body.get("tool_choice"), str)),
        "tool_choice: Input should be a valid dictionary",
        "documented",
    ),
)
_CONVERSATION = (
    _rule(
        "A message is empty, other than a last one of the assistant's",
        _empty_turns,
        "messages.{turn}: all messages must have non-empty content except for the optional final "
        "assistant message",
        "reported",
    ),
    _rule(
        "A text block is empty",
        part_where(lambda block: block.get("type") == "text" and not block.get("text")),
        "messages: text content blocks must be non-empty",
        "reported",
    ),
    _rule(
        "A turn is only whitespace",
        _blank_texts,
        "messages: text content blocks must contain non-whitespace text",
        "reported",
    ),
    _rule(
        "A call's id is empty, or has more than letters, digits, `_` and `-`",
        part_where(
            lambda block: block.get("type") == "tool_use" and is_bad_name(block.get("id") or "")
        ),
        "messages.{turn}.content.{part}.tool_use.id: String should match pattern "
        "'^[a-zA-Z0-9_-]+$'",
        "reported",
    ),
    _rule(
        "Two calls share an id",
        _repeated_ids,
        "messages.{turn}: `tool_use` ids must be unique",
        "reported",
    ),
    RequestRule(
        "A call's result is not in the next message",
        _unanswered_by(list),
        ORPHAN,
        "reported",
        _CLAUDE,
    ),
    _rule(
        "A result has no call in the previous message",
        _stray_results,
        "messages.{turn}: unexpected `tool_use_id` found in `tool_result` blocks: {id}. Each "
        "`tool_result` block must have a corresponding `tool_use` block in the previous message.",
        "reported",
    ),
    _rule(
        "The message after a call does not begin with the results",
        _unanswered_by(_leading_results),
        "messages.{turn}: Messages following `tool_use` blocks must begin with a matching number "
        "of `tool_result` blocks.",
        "reported",
    ),
    _rule(
        "A thinking block has no signature, or another API's",
        part_where(_has_bad_signature),
        "messages.{turn}.content.{part}: Invalid `signature` in `thinking` block",
        "documented",
    ),
    _rule(
        "The latest turn's thinking was edited",
        _edited_thinking,
        "messages.{turn}: `thinking` or `redacted_thinking` blocks in the latest assistant "
        "message cannot be modified.",
        "documented",
    ),
    _rule(
        "A tool is forced while thinking is `enabled`",
        body_where(lambda body: _has_budget(body) and _forces_tool(body)),
        "Thinking may not be enabled when tool_choice forces tool use.",
        "reported",
    ),
    _rule(
        "`budget_tokens` is under 1,024",
        body_where(
            lambda body: (
                _has_budget(body)
                and as_count(field(body, "thinking", "budget_tokens")) < _SMALLEST_BUDGET
            )
        ),
        "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024",
        "documented",
    ),
)
_BY_MODEL = (
    _rule(
        "The last message is the assistant's, on Claude 4.6 or later",
        last_turn_where(_is_prefill),
        "This model does not support assistant message prefill. The conversation must end with a "
        "user message.",
        "documented",
        models=models.CLAUDE_4_6 | models.CLAUDE_FROM_4_7,
    ),
    _rule(
        "A prefill ends in whitespace",
        last_turn_where(_ends_in_whitespace),
        "messages: final assistant content cannot end with trailing whitespace",
        "reported",
    ),
    _rule(
        "A message's role is `system`, before Opus 4.8 and Sonnet 5",
        turn_where(lambda turn: turn.get("role") == "system"),
        "messages.{turn}: role 'system' is not supported on this model. Use the top-level "
        "`system` parameter.",
        "reported",
        models={*_WITH_PREFILL, *models.CLAUDE_4_6, "claude-opus-4-7"},
    ),
    _rule(
        "Thinking is replayed after what came before it changed, on Fable or Mythos 5.2",
        _unbound_thinking,
        "messages.{turn}: Invalid `signature` in `thinking` block. The block is bound to a "
        "different conversation.",
        "documented",
        models=models.CLAUDE_BOUND_THINKING,
    ),
    _rule(
        "A tool is forced on Opus or Sonnet 5.5, or on Fable or Mythos 5.1 or 5.2",
        body_where(_forces_tool),
        'tool_choice: type "tool" and "any" are not supported for this model.',
        "reported",
        models=models.CLAUDE_UNFORCED,
    ),
    _rule(
        "Thinking is `enabled` on Opus 4.7 or later",
        body_where(_has_budget),
        '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".',
        "reported",
        models=models.CLAUDE_FROM_4_7,
    ),
    _rule(
        "`temperature`, `top_p` or `top_k` is changed on Opus 4.7 or later",
        _sampling_settings,
        "`{field}` is deprecated for this model.",
        "reported",
        models=models.CLAUDE_FROM_4_7,
    ),
    _rule(
        "Both `temperature` and `top_p` are given to Claude 4.5 or 4.6",
        body_where(lambda body: None not in (body.get("temperature"), body.get("top_p"))),
        "`temperature` and `top_p` cannot both be specified for this model. Please use only one.",
        "reported",
        models=models.CLAUDE_4_5 | models.CLAUDE_4_6,
    ),
    _rule(
        "The input and `max_tokens` exceed 200,000, before Claude 4.5",
        _no_room_to_answer,
        "input length and `max_tokens` exceed context limit: {requested} + {wanted} > {limit}",
        "reported",
        kind="context_overflow",
        # Sonnet 4 has a wider window behind a header.
        models=models.CLAUDE_BEFORE_4_5 - {"claude-sonnet-4", "claude-sonnet-4-0"},
    ),
)
RULES = (*_FORM, *_CONVERSATION, *_BY_MODEL)
# InvokeModel has these in addition.
INVOKE_RULES = (
    _rule(
        "`anthropic_version` is missing",
        body_where(lambda body: "anthropic_version" not in body),
        "anthropic_version: Field required",
        "documented",
    ),
    _rule(
        "`stream` is in the body",
        any_field("stream"),
        "{field}: Extra inputs are not permitted",
        "reported",
    ),
)
