"""What providers refuse in a request to Chat Completions."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pytest_llmfault._model.messages import Request
from pytest_llmfault._wire import models
from pytest_llmfault._wire.apis.chat import deepseek_thinks
from pytest_llmfault._wire.dialects import ORPHAN, Wording
from pytest_llmfault._wire.documents import Json, as_object, as_objects, as_text, load
from pytest_llmfault._wire.rules.base import (
    Check,
    Facts,
    RequestRule,
    Sent,
    any_field,
    body_where,
    field,
    foreign_model,
    is_bad_name,
    last_turn_where,
    part_where,
    request_where,
    tool_where,
    turn_where,
)

OPENAI = ("openai", "azure")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_FOREIGN_PARTS = (
    "tool_use",
    "tool_result",
    "thinking",
    "image",
    "document",
    "input_text",
    "output_text",
    "input_image",
)
_MOST_TOOLS = 128
_LONGEST_ID = 64  # Most routes stop at 40, and some of GPT-5 at this.


def invalid(message: str, code: str | None = None, param: str | None = None) -> Wording:
    return Wording(400, message, code=code, param=param)


def missing(param: str) -> Wording:
    return invalid(f"Missing required parameter: '{param}'.", "missing_required_parameter", param)


def _invalid_value(param: str, problem: str, code: str) -> Wording:
    return invalid(f"Invalid '{param}': {problem}.", code, param)


def _call_where(is_wrong: Callable[[Json], object]) -> Check:
    return lambda sent: (
        {"turn": index, "call": position}
        for index, turn in sent.new_turns
        for position, call in enumerate(as_objects(turn.get("tool_calls")))
        if is_wrong(call)
    )


def _late_results(sent: Sent) -> Iterator[Facts]:
    asker, waiting = 0, list[str]()
    for index, turn in sent.new_turns:
        if turn.get("role") == "tool":
            waiting = [id for id in waiting if id != turn.get("tool_call_id")]
            continue
        if waiting:
            break
        calls = as_objects(turn.get("tool_calls"))
        asker, waiting = index, [id for call in calls if (id := as_text(call.get("id")))]
    if waiting:
        yield {"turn": asker, "ids": ", ".join(waiting)}


def _stray_results(sent: Sent) -> Iterator[Facts]:
    asked: list[object] = []
    for index, turn in sent.new_turns:
        if turn.get("role") != "tool":
            asked = [call.get("id") for call in as_objects(turn.get("tool_calls"))]
        elif turn.get("tool_call_id") not in asked:
            yield {"turn": index}


def _result_after_user(sent: Sent) -> Iterator[Facts]:
    for index, turn in sent.new_turns:
        if index and (sent.turns[index - 1].get("role"), turn.get("role")) == ("user", "tool"):
            yield {"turn": index}


def _lost_reasoning(sent: Sent) -> Iterator[Facts]:
    """Checks only the turns after the user's last message, since reports differ on the others."""
    if not deepseek_thinks(sent.request):
        return
    for index in reversed(range(len(sent.turns))):
        turn = sent.turns[index]
        if turn.get("role") == "user":
            return
        if turn.get("tool_calls") and turn.get("reasoning_content") is None:
            yield {"turn": index}


def _has_no_content(turn: Json) -> bool:
    others = "tool_calls", "function_call", "audio", "refusal"
    return turn.get("content") is None and not any(map(turn.get, others))


def _is_empty_reply(turn: Json) -> bool:
    return turn.get("role") == "assistant" and not (turn.get("content") or turn.get("tool_calls"))


def _has_broken_arguments(call: Json) -> bool:
    arguments = as_text(field(call, "function", "arguments"))
    return arguments not in ("", "null") and load(arguments) is None


def _reasons_with_tools(request: Request) -> bool:
    return bool(request.tools) and request.body.get("reasoning_effort") not in (None, "none")


_NO_CONTENT = RequestRule(
    "A message's `content` is null, and it has no tool calls",
    turn_where(lambda turn: turn.get("role") != "function" and _has_no_content(turn)),
    invalid(
        "Invalid value for 'content': expected a string, got null.",
        param="messages.[{turn}].content",
    ),
    "documented",
    OPENAI,
)
_STRAY_RESULT = RequestRule(
    "A `tool` message answers no call of the assistant's message before it",
    _stray_results,
    invalid(
        "Invalid parameter: messages with role 'tool' must be a response to a preceeding message "
        "with 'tool_calls'.",
        param="messages.[{turn}].role",
    ),
    "reported",
    OPENAI,
)

_FORM = (
    RequestRule(
        "`messages` is missing",
        body_where(lambda body: not isinstance(body.get("messages"), list)),
        missing("messages"),
        "documented",
        None,
    ),
    RequestRule(
        "`messages` is empty",
        body_where(lambda body: body.get("messages") == []),
        _invalid_value("messages", "empty array", "empty_array"),
        "reported",
        (*OPENAI, "deepseek", "mistral", "groq"),
    ),
    RequestRule(
        "`model` is missing",
        request_where(lambda request: not request.model),
        invalid("you must provide a model parameter"),
        "documented",
        ("openai",),
    ),
    RequestRule(
        "The model is another maker's",
        foreign_model,
        "model_not_found",
        "recorded",
        ("openai", "deepseek", "mistral", "groq", "xai"),
        kind="model_not_found",
    ),
    RequestRule(
        "A field belongs to another API, as `system` or `input` does",
        any_field(
            "system",
            "input",
            "instructions",
            "contents",
            "max_output_tokens",
            "stop_sequences",
            "thinking",
            "top_k",
        ),
        invalid("Unrecognized request argument supplied: {field}"),
        "reported",
        ("openai",),
    ),
    RequestRule(
        "A message has no `role`",
        turn_where(lambda turn: "role" not in turn),
        missing("messages[{turn}].role"),
        "documented",
        None,
    ),
    RequestRule(
        "A role is unknown, as Gemini's `model` is",
        turn_where(lambda turn: turn.get("role") not in _ROLES),
        invalid(
            "Invalid value: '{role}'. Supported values are: 'system', 'assistant', 'user', "
            "'function', 'tool', and 'developer'.",
            "invalid_value",
            "messages[{turn}].role",
        ),
        "documented",
        (*OPENAI, "deepseek", "mistral", "groq"),
    ),
    RequestRule(
        "A message's `content` is neither text nor a list",
        turn_where(lambda turn: not isinstance(turn.get("content"), str | list | None)),
        invalid(
            "Invalid type for 'messages[{turn}].content': expected one of a string or array of "
            "objects.",
            "invalid_type",
            "messages[{turn}].content",
        ),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A part of the content has no `type`",
        part_where(lambda part: "type" not in part),
        missing("messages[{turn}].content[{part}].type"),
        "recorded",
        OPENAI,
    ),
    RequestRule(
        "A part belongs to another API, as `tool_use` or `input_text` does",
        part_where(lambda part: part.get("type") in _FOREIGN_PARTS),
        invalid(
            "Invalid value: '{type}'. Supported values are: 'text', 'image_url', 'input_audio', "
            "'refusal', 'audio', and 'file'.",
            "invalid_value",
            "messages[{turn}].content[{part}].type",
        ),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A `tool` message has no `tool_call_id`",
        turn_where(lambda turn: turn.get("role") == "tool" and "tool_call_id" not in turn),
        missing("messages[{turn}].tool_call_id"),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A tool call has no `id`",
        _call_where(lambda call: call.get("id") is None),
        missing("messages[{turn}].tool_calls[{call}].id"),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A tool call's `arguments` is an object, and not its JSON text",
        _call_where(lambda call: isinstance(field(call, "function", "arguments"), dict)),
        invalid(
            "Invalid type for 'messages[{turn}].tool_calls[{call}].function.arguments': expected "
            "a string, but got an object instead.",
            "invalid_type",
        ),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A tool has no `type`, as in Anthropic's form",
        tool_where(lambda tool: "type" not in tool and "function" not in tool),
        missing("tools[{tool}].type"),
        "documented",
        (*OPENAI, "deepseek", "mistral", "groq"),
    ),
    RequestRule(
        "A function tool has no `function`, as in the Responses form",
        tool_where(
            lambda tool: tool.get("type") == "function" and not as_object(tool.get("function"))
        ),
        missing("tools[{tool}].function"),
        "documented",
        (*OPENAI, "deepseek", "mistral", "groq"),
    ),
    RequestRule(
        "A function has no `name`",
        tool_where(lambda tool: "function" in tool and field(tool, "function", "name") is None),
        missing("tools[{tool}].function.name"),
        "documented",
        OPENAI,
    ),
    RequestRule(
        "A function's name has more than letters, digits, `_` and `-`",
        tool_where(lambda tool: is_bad_name(field(tool, "function", "name"))),
        _invalid_value(
            "tools[{tool}].function.name", "string does not match pattern", "invalid_value"
        ),
        "documented",
        OPENAI,
    ),
)
_CONVERSATION = (
    _NO_CONTENT,
    RequestRule(
        "`tool_calls` is an empty list",
        turn_where(lambda turn: turn.get("tool_calls") == []),
        _invalid_value("messages[{turn}].tool_calls", "empty array", "empty_array"),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "A tool call's id has over 64 characters",
        _call_where(lambda call: len(as_text(call.get("id"))) > _LONGEST_ID),
        _invalid_value(
            "messages[{turn}].tool_calls[{call}].id", "string too long", "string_above_max_length"
        ),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "A message has over 128 tool calls",
        turn_where(lambda turn: len(as_objects(turn.get("tool_calls"))) > _MOST_TOOLS),
        _invalid_value("messages[{turn}].tool_calls", "array too long", "array_above_max_length"),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "There are over 128 tools",
        body_where(lambda body: len(as_objects(body.get("tools"))) > _MOST_TOOLS),
        _invalid_value("tools", "array too long", "array_above_max_length"),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "`tool_choice` is given without `tools`",
        body_where(lambda body: body.get("tool_choice") and not body.get("tools")),
        invalid(
            "Invalid value for 'tool_choice': 'tool_choice' is only allowed when 'tools' are "
            "specified.",
            param="tool_choice",
        ),
        "reported",
        OPENAI,
    ),
    RequestRule(
        "A `tool` message follows a user's",
        _result_after_user,
        Wording(
            400, "Unexpected role 'tool' after role 'user'", "invalid_request_message_order", "3230"
        ),
        "reported",
        ("mistral",),
    ),
    RequestRule(
        "Another message stands between a tool call and its result",
        _late_results,
        ORPHAN,
        "reported",
        (*OPENAI, "deepseek", "mistral"),
    ),
    _STRAY_RESULT,
    replace(
        _STRAY_RESULT,
        wording=invalid(
            "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'"
        ),
        providers=("deepseek",),
    ),
    replace(_STRAY_RESULT, wording=ORPHAN, providers=("mistral",)),
    RequestRule(
        "An assistant's message has null content and no tool calls",
        turn_where(lambda turn: _is_empty_reply(turn) and turn.get("content") is None),
        invalid("Invalid assistant message: content or tool_calls must be set"),
        "reported",
        ("deepseek",),
    ),
    RequestRule(
        "An assistant's message has no content and no tool calls",
        turn_where(_is_empty_reply),
        invalid("Assistant message must have either content or tool_calls, but not none."),
        "reported",
        ("mistral",),
    ),
    RequestRule(
        "The last message is the assistant's, without `prefix`",
        last_turn_where(lambda turn: turn.get("role") == "assistant" and not turn.get("prefix")),
        invalid(
            "Expected last role User or Tool (or Assistant with prefix True) for serving but got "
            "assistant"
        ),
        "reported",
        ("mistral",),
    ),
    RequestRule(
        "While thinking, a tool call since the user's last message has lost its "
        "`reasoning_content`",
        _lost_reasoning,
        invalid("The `reasoning_content` in the thinking mode must be passed back to the API."),
        "reported",
        ("deepseek",),
    ),
    RequestRule(
        "A tool is forced while thinking",
        request_where(lambda request: request.required_tools and deepseek_thinks(request)),
        invalid("Thinking mode does not support this tool_choice"),
        "reported",
        ("deepseek",),
    ),
    RequestRule(
        "`response_format` is a JSON schema",
        body_where(lambda body: field(body, "response_format", "type") == "json_schema"),
        invalid("This response_format type is unavailable now"),
        "reported",
        ("deepseek",),
    ),
    RequestRule(
        "An earlier tool call's arguments are not JSON",
        _call_where(_has_broken_arguments),
        Wording(
            400,
            "The arguments of a tool call in messages[{turn}] are not valid JSON.",
            "BadRequestError",
        ),
        "reported",
        ("vllm",),
    ),
)
_BY_MODEL = (
    RequestRule(
        "`max_tokens` is given to GPT-5 or later",
        any_field("max_tokens"),
        invalid(
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use "
            "'max_completion_tokens' instead.",
            "unsupported_parameter",
            "max_tokens",
        ),
        "reported",
        ("openai",),
        models.GPT_FROM_5,
    ),
    RequestRule(
        "`temperature` is not 1 on `gpt-5`, its mini or its nano",
        body_where(lambda body: body.get("temperature") not in (None, 1)),
        invalid(
            "Unsupported value: 'temperature' does not support this value with this model. Only "
            "the default (1) value is supported.",
            "unsupported_value",
            "temperature",
        ),
        "reported",
        ("openai",),
        models.GPT_5,
    ),
    RequestRule(
        "Function tools come with a `reasoning_effort` on GPT-5.4, 5.6 or 6",
        request_where(_reasons_with_tools),
        invalid(
            "Function tools with reasoning_effort are not supported for {model} in "
            "/v1/chat/completions. Please use /v1/responses instead.",
            param="reasoning_effort",
        ),
        "reported",
        ("openai",),
        models.GPT_FROM_5_4,
    ),
    RequestRule(
        "`o1-mini` gets a `system` or `developer` message",
        turn_where(lambda turn: turn.get("role") in ("system", "developer")),
        invalid(
            "Unsupported value: 'messages[{turn}].role' does not support '{role}' with this model.",
            "unsupported_value",
            "messages[{turn}].role",
        ),
        "recorded",
        ("openai",),
        ("o1-mini",),
    ),
)
RULES = (*_FORM, *_CONVERSATION, *_BY_MODEL)
