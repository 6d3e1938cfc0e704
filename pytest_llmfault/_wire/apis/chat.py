"""OpenAI's Chat Completions."""

from collections.abc import Iterator, Sequence

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import models, reasoning
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import CREATED, Api, EventShape, ParsedRequest
from pytest_llmfault._wire.documents import (
    Json,
    as_count,
    as_object,
    as_objects,
    as_text,
    read_arguments,
    write_arguments,
)
from pytest_llmfault._wire.framing import SSE
from pytest_llmfault._wire.reading import Finish, Reading

_DONE = Chunk(SSE.frame(b"[DONE]"))
_FINISHES: dict[str, Finish] = {"length": "length", "content_filter": "filtered"}
_REASONS = {finish: reason for reason, finish in _FINISHES.items()}
_FAILURES = ("error", "insufficient_system_resource")  # OpenRouter and DeepSeek send these.
_OPAQUE = ("reasoning", "reasoning_content", "reasoning_details", "audio", "images")
_MAX_CHOICES = 128
# Azure opens a stream with its verdict on the prompt, in a chunk that has no choices.
_AZURE_OPENING = {
    "choices": [],
    "created": 0,
    "id": "",
    "model": "",
    "object": "",
    "prompt_filter_results": [{"prompt_index": 0, "content_filter_results": {}}],
}


class Chat(Api):
    name = "chat"
    owner = "openai"
    paths = ("/chat/completions",)
    reply_prefix = "chatcmpl-"
    content_fields = ("choices",)

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        if not isinstance(body.get("messages"), list):
            return None
        functions = content.openai_functions(body)
        tools = content.declared(functions or as_objects(body.get("functions")), "parameters")
        choice = body.get("tool_choice", body.get("function_call"))
        return ParsedRequest(
            as_text(body.get("model")),
            bool(body.get("stream")),
            [parse_message(turn) for turn in as_objects(body["messages"])],
            tools,
            content.openai_required(choice, tools),
            choice == "none",
            content.openai_schema(body.get("response_format")),
        )

    def write(self, request: Request, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        if reply.parts or not (reply.tool_calls or reply.finish == "filtered"):
            message[_text_field(reply)] = reply.text
        calls = [write_call(call, write_arguments(call.arguments)) for call in reply.tool_calls]
        if calls:
            message |= _carrying(request, calls)
        thought = self._thought(request, reply)
        if "content" in thought and reply.text:
            thought["content"].append({"type": "text", "text": reply.text})
        choices = _choices(request, "message", message | thought, _reason(request, reply))
        return _envelope(reply, "chat.completion") | {
            "choices": choices,
            "usage": self._usage(request, reply),
        }

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        envelope = _envelope(reply, "chat.completion.chunk")

        def event(delta: Json, reason: str | None = None, **more: object) -> Chunk:
            choices = _choices(request, "delta", delta, reason)
            return Chunk(SSE.event(envelope | {"choices": choices} | more), settles=bool(reason))

        opening, *deltas = _deltas(request, reply)
        thought = self._thought(request, reply)
        thoughts = [thought] if thought else []
        chunks = list(map(event, [opening, *thoughts, *deltas]))
        if request.provider == "azure":
            chunks.insert(0, Chunk(SSE.event(_AZURE_OPENING)))
        reason, usage = _reason(request, reply), self._usage(request, reply)
        if request.provider in ("mistral", "deepseek"):  # They send usage unasked, with the reason.
            return [*chunks, event({"content": ""}, reason, usage=usage), _DONE]
        chunks.append(event({}, reason))
        if as_object(request.body.get("stream_options")).get("include_usage"):
            chunks.append(Chunk(SSE.event(envelope | {"choices": [], "usage": usage})))
        return [*chunks, _DONE]

    def reasons(self, request: Request) -> bool:
        body = request.body
        if request.provider == "deepseek":
            return deepseek_thinks(request)
        options = as_object(body.get("reasoning"))  # OpenRouter has them in an object.
        effort = body.get("reasoning_effort") or options.get("effort")
        is_asked = effort or options.get("enabled") or options.get("max_tokens")
        if is_asked or body.get("reasoning_format") == "parsed":
            return effort != "none"
        return models.base_name(request.model) in models.OPENAI_ALWAYS_REASONING

    def output_tokens(self, request: Request, visible: int) -> int:
        return _choice_count(request) * super().output_tokens(request, visible)

    def _thought(self, request: Request, reply: Reply) -> Json:
        """The fields of a message that hold its reasoning, which OpenAI itself does not show."""
        body, text = request.body, reasoning.TEXT
        # DeepSeek has no option to hide its reasoning, and requires it to be sent back.
        is_hidden = request.provider != "deepseek" and (
            body.get("reasoning_format") == "hidden" or body.get("include_reasoning") is False
        )
        if is_hidden or not (self.reasons(request) and reasoning.precedes(reply)):
            return {}
        match request.provider:
            case "deepseek" | "xai":
                return {"reasoning_content": text}
            case "groq" | "cerebras" | "ollama":
                return {"reasoning": text}
            case "openrouter" if not as_object(body.get("reasoning")).get("exclude"):
                detail = {"type": "reasoning.text", "text": text, "format": "unknown", "index": 0}
                return {"reasoning": text, "reasoning_details": [detail]}
            case "mistral":
                return {
                    "content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]
                }
        return {}

    def _usage(self, request: Request, reply: Reply) -> Json:
        given, made = reply.usage.input_tokens, reply.usage.output_tokens
        thought = min(self.output_tokens(request, 0), made)
        unused = "audio_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens"
        usage = {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": thought, **dict.fromkeys(unused, 0)},
        }
        if request.provider == "deepseek":
            usage |= {"prompt_cache_hit_tokens": 0, "prompt_cache_miss_tokens": given}
        return usage

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(document.get("id"), document.get("model"))
        reading.count(document.get("usage"), "prompt_tokens", "completion_tokens")
        for choice in as_objects(document.get("choices")):
            if not choice.get("index"):
                _read_choice(choice, reading)

    def unfinish(self, data: Json) -> None:
        for choice in as_objects(data.get("choices")):
            choice["finish_reason"] = None

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        if shape != "in_chunk":
            return super().write_error_events(request, body, shape, sent, so_far)
        choices = _choices(request, "delta", {"content": ""}, None)
        chunk = _envelope(so_far, "chat.completion.chunk") | {"choices": choices} | body
        return [Chunk(SSE.event(chunk), settles=True), _DONE]


def deepseek_thinks(request: Request) -> bool:
    switch = as_object(request.body.get("thinking")).get("type")
    if switch is not None or request.body.get("reasoning_effort") == "none":
        return bool(switch == "enabled")
    return request.model in models.DEEPSEEK_THINKING


def parse_message(turn: Json) -> Message:
    calls = [_parse_call(call) for call in _calls_in(turn)]
    return content.message(turn.get("role"), turn.get("content"), calls, turn.get("tool_call_id"))


def _parse_call(call: Json) -> ToolCall:
    function = as_object(call.get("function") or call.get("custom"))
    arguments = read_arguments(function.get("arguments", function.get("input")))
    return ToolCall(as_text(function.get("name")), arguments, id=as_text(call.get("id")) or None)


def _calls_in(message: Json) -> list[Json]:
    if legacy := message.get("function_call"):
        return [{"function": legacy}]
    return as_objects(message.get("tool_calls"))


def _read_choice(choice: Json, reading: Reading) -> None:
    message = as_object(choice.get("message") or choice.get("delta"))
    said = message.get("content")
    if isinstance(said, list):  # Mistral sends a list when it reasons.
        reading.opaque = True
        said = "".join(as_text(part.get("text")) for part in as_objects(said))
    reading.say(said)
    reading.refuse(message.get("refusal"))
    reading.opaque |= any(map(message.get, _OPAQUE))
    for position, call in enumerate(_calls_in(message)):
        if call.get("custom"):  # A custom tool's input is free text.
            reading.opaque = True
            continue
        function = as_object(call.get("function"))
        index = as_count(call.get("index")) or position
        reading.call(index, function.get("name"), call.get("id"), function.get("arguments"))
    reason = as_text(choice.get("finish_reason"))
    if reason in _FAILURES:
        reading.fail(choice.get("error", reason))
    elif reason:
        reading.end(_FINISHES.get(reason, "stop"))


def _envelope(reply: Reply, kind: str) -> Json:
    return {"id": reply.id, "object": kind, "created": CREATED, "model": reply.model}


def _choice_count(request: Request) -> int:
    return min(max(as_count(request.body.get("n")), 1), _MAX_CHOICES)


def _choices(request: Request, key: str, value: Json, reason: str | None) -> list[Json]:
    return [
        {"index": index, key: value, "logprobs": None, "finish_reason": reason}
        for index in range(_choice_count(request))
    ]


def _deltas(request: Request, reply: Reply) -> Iterator[Json]:
    field = _text_field(reply)
    opening = "" if field == "content" and (reply.parts or not reply.tool_calls) else None
    yield {"role": "assistant", "content": opening, "refusal": None}
    for part in reply.parts:
        yield {field: part}
    # The legacy `function_call` holds only one call.
    calls = reply.tool_calls[:1] if _is_legacy(request) else reply.tool_calls
    for index, call in enumerate(calls):
        yield _carrying(request, [{"index": index} | write_call(call, "")])
        for piece in content.pieces(write_arguments(call.arguments)):
            yield _carrying(request, [{"index": index, "function": {"arguments": piece}}])


def write_call(call: ToolCall, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _is_legacy(request: Request) -> bool:
    return bool(request.body.get("functions")) and not request.body.get("tools")


def _carrying(request: Request, calls: list[Json]) -> Json:
    return {"function_call": calls[0]["function"]} if _is_legacy(request) else {"tool_calls": calls}


def _text_field(reply: Reply) -> str:
    return "refusal" if reply.finish == "refusal" else "content"


def _reason(request: Request, reply: Reply) -> str:
    if reply.finish in _REASONS:
        return _REASONS[reply.finish]
    if not reply.tool_calls:
        return "stop"
    return "function_call" if _is_legacy(request) else "tool_calls"
