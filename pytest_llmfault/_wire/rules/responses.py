"""What providers refuse in a request to Responses."""

from collections.abc import Iterator

from pytest_llmfault._model.messages import Request
from pytest_llmfault._wire import models
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.apis.responses import is_reference, reasoning_id
from pytest_llmfault._wire.dialects import ORPHAN, Wording
from pytest_llmfault._wire.documents import Json, as_object, as_text
from pytest_llmfault._wire.rules.base import (
    Facts,
    RequestRule,
    Sent,
    any_field,
    body_where,
    field,
    foreign_model,
    is_bad_name,
    part_where,
    request_where,
    tool_where,
    turn_where,
    turn_with_field,
)
from pytest_llmfault._wire.rules.chat import OPENAI, invalid, missing

_API = APIS["responses"]
_ROLES = (None, "system", "developer", "user", "assistant")
_FOREIGN_PARTS = ("text", "image_url", "tool_use", "tool_result", "image")


def _of_type(sent: Sent, kind: str) -> Iterator[tuple[int, Json]]:
    return ((index, item) for index, item in enumerate(sent.turns) if item.get("type") == kind)


def _is_unstored(sent: Sent, id: object) -> bool:
    """An id that we did not issue may come from a recording, and is taken to be stored."""
    issuer = sent.issuer(id)
    return issuer is not None and issuer.request.body.get("store") is False


def _unstored_previous(sent: Sent) -> Iterator[Facts]:
    if _is_unstored(sent, id := sent.body.get("previous_response_id")):
        yield {"id": id}


def _left_open(sent: Sent) -> Iterator[Facts]:
    previous = sent.issuer(sent.body.get("previous_response_id"))
    if previous and previous.reply and previous.reply.finish == "stop":
        answered = [message.tool_call_id for message in sent.request.messages]
        yield from ({"ids": c.id} for c in previous.reply.tool_calls if c.id not in answered)


def _stray_outputs(sent: Sent) -> Iterator[Facts]:
    called = {
        as_text(i.get("call_id")) for i in sent.turns if as_text(i.get("type")).endswith("_call")
    }
    for index, item in _of_type(sent, "function_call_output"):
        id = as_text(item.get("call_id"))
        if id and id not in called and not _API.is_stateful(sent.request):
            yield {"turn": index, "id": id}


def _unstored_items(sent: Sent) -> Iterator[Facts]:
    for index, item in sent.new_turns:
        is_bare = item.get("type") == "reasoning" and not item.get("encrypted_content")
        if (is_bare or is_reference(item)) and _is_unstored(sent, item.get("id")):
            yield {"turn": index, "id": item["id"]}


def _dangling_reasoning(sent: Sent) -> Iterator[Facts]:
    for index, item in sent.new_turns:
        if (
            item.get("type") == "reasoning"
            and item.get("id")
            and sent.body.get("store") is not False
        ):
            following = sent.turns[index + 1 : index + 2]
            if not following or ("role" in following[0] and not following[0].get("id")):
                yield {"turn": index, "id": item["id"]}


def _calls_without_reasoning(sent: Sent) -> Iterator[Facts]:
    ids = {as_text(item.get("id")) for item in sent.turns}
    for index, item in sent.new_turns:
        issuer = sent.issuer(item.get("id")) if item.get("type") == "function_call" else None
        if issuer and issuer.reply and _API.reasons(issuer.request):
            lost = reasoning_id(issuer.reply)
            if lost not in ids and not _is_unstored(sent, lost):
                yield {"turn": index, "id": item["id"], "lost": lost}


def _repeated_ids(sent: Sent) -> Iterator[Facts]:
    previous, seen = sent.issuer(sent.body.get("previous_response_id")), set[str]()
    for index, item in enumerate(sent.turns):
        id = as_text(item.get("id"))
        if id and (id in seen or (previous and sent.issuer(id) is previous)):
            yield {"turn": index, "id": id}
        seen.add(id)


def _interleaved_calls(sent: Sent) -> Iterator[Facts]:
    waiting: list[object] = []
    interrupted = False
    for index, item in enumerate(sent.turns):
        if item.get("type") == "function_call_output":
            waiting = [id for id in waiting if id != item.get("call_id")]
        elif item.get("type") == "function_call":
            if interrupted:
                yield {"turn": index - 1, "id": waiting[0]}
            waiting.append(item.get("call_id"))
        interrupted = bool(waiting) and item.get("role") == "assistant"


def _never_says_json(request: Request) -> bool:
    wants_object = field(as_object(request.body.get("text")), "format", "type") == "json_object"
    if not wants_object or _API.is_stateful(request) or request.body.get("prompt"):
        return False
    return "json" not in str(request.body.get("input")).lower()


def _samples_while_reasoning(request: Request) -> bool:
    return request.body.get("temperature") not in (None, 1) and _API.reasons(request)


RULES = (
    RequestRule(
        "Chat Completions' `messages`, `max_tokens` or `response_format` is given",
        any_field("messages", "max_tokens", "max_completion_tokens", "response_format", "system"),
        invalid("Unsupported parameter: '{field}'.", "unsupported_parameter", "{field}"),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "`input` is missing, and nothing stands in for it",
        body_where(
            lambda body: all(
                body.get(name) is None
                for name in ("input", "previous_response_id", "conversation", "prompt")
            )
        ),
        missing("input"),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "The model is another maker's",
        foreign_model,
        "model_not_found",
        "recorded",
        ("openai", "xai"),
        kind="model_not_found",
    ),
    RequestRule(
        "A role is unknown, as `tool` is",
        turn_where(lambda item: item.get("role") not in _ROLES),
        invalid(
            "Invalid value: '{role}'. Supported values are: 'assistant', 'system', 'developer', "
            "and 'user'.",
            "invalid_value",
            "input[{turn}]",
        ),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A message has `tool_calls`",
        turn_with_field("tool_calls"),
        invalid(
            "Unknown parameter: 'input[{turn}].{field}'.",
            "unknown_parameter",
            "input[{turn}].{field}",
        ),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A message's `content` is null",
        turn_where(
            lambda item: (
                "role" in item
                and item.get("type", "message") == "message"
                and item.get("content") is None
            )
        ),
        missing("input[{turn}].content"),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A part belongs to another API, as `text` or `image_url` does",
        part_where(lambda part: part.get("type") in _FOREIGN_PARTS),
        invalid(
            "Invalid value: '{type}'. Supported values are: 'input_text', 'input_image', "
            "'output_text', 'refusal', and 'input_file'.",
            "invalid_value",
            "input[{turn}].content[{part}].type",
        ),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A tool has no `type`, as in Anthropic's form",
        tool_where(lambda tool: "type" not in tool),
        missing("tools[{tool}].type"),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A function tool has no `name`, as in Chat Completions' form",
        tool_where(lambda tool: tool.get("type") == "function" and "name" not in tool),
        missing("tools[{tool}].name"),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A function's name has more than letters, digits, `_` and `-`",
        tool_where(lambda tool: tool.get("type") == "function" and is_bad_name(tool.get("name"))),
        invalid(
            "Invalid 'tools[{tool}].name': string does not match pattern.",
            "invalid_value",
            "tools[{tool}].name",
        ),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "Both `previous_response_id` and `conversation` are given",
        body_where(lambda body: body.get("previous_response_id") and body.get("conversation")),
        invalid(
            "Mutually exclusive parameters: 'previous_response_id' and 'conversation'.",
            "mutually_exclusive_parameters",
        ),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "`previous_response_id` names a response that was not stored",
        _unstored_previous,
        invalid(
            "Previous response with id '{id}' not found.",
            "previous_response_not_found",
            "previous_response_id",
        ),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "A call of the previous response gets no output",
        _left_open,
        ORPHAN,
        "reported",
        OPENAI,
        is_orphan=True,
    ),
    RequestRule(
        "An output has no call",
        _stray_outputs,
        invalid("No tool call found for function call output with call_id {id}.", param="input"),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "An item that was not stored is given by its id alone",
        _unstored_items,
        Wording(
            404,
            "Item with id '{id}' not found. Items are not persisted when `store` is set to false.",
            param="input",
        ),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "On `gpt-5`, a reasoning item has lost the item that followed it",
        _dangling_reasoning,
        invalid(
            "Item '{id}' of type 'reasoning' was provided without its required following item.",
            param="input",
        ),
        "recorded",
        ("openai",),
        models.GPT_5,
    ),
    RequestRule(
        "A call keeps its id and has lost its reasoning item",
        _calls_without_reasoning,
        invalid(
            "Item '{id}' of type 'function_call' was provided without its required 'reasoning' "
            "item: '{lost}'.",
            param="input",
        ),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "An item's id occurs twice, counting the previous response",
        _repeated_ids,
        invalid(
            "Duplicate item found with id {id}. Remove duplicate items from your input and try "
            "again.",
            param="input",
        ),
        "reported",
        OPENAI,
    ),
    RequestRule(
        'The format is `json_object`, and no input says "json"',
        request_where(_never_says_json),
        invalid(
            "Response input messages must contain the word 'json' in some form to use "
            "'text.format' of type 'json_object'.",
            param="input",
        ),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "`temperature` is given to a GPT-5 model that is reasoning",
        request_where(_samples_while_reasoning),
        invalid(
            "Unsupported parameter: 'temperature' is not supported with this model.",
            param="temperature",
        ),
        "reported",
        ("openai",),
        {*models.GPT_5, "gpt-5.2", "gpt-5.2-codex"},
    ),
    RequestRule(
        "An assistant's message stands between two calls",
        _interleaved_calls,
        invalid("No tool output found for tool call {id}."),
        "recorded",
        ("deepseek",),
    ),
)
