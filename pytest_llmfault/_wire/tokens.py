"""Token counts, estimated without a tokenizer."""

import math
from collections.abc import Iterable

from pytest_llmfault._model.messages import Request, ToolCall
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.documents import dump, write_arguments

_CHARACTERS_PER_TOKEN = 4
_PER_MESSAGE = 3
_PER_ATTACHMENT = 85


def estimate_tokens(request: Request) -> int:
    """The size of a request's input."""
    tokens = 0
    for message in request.messages:
        tokens += _PER_MESSAGE + count(message.content, message.tool_calls)
        tokens += _PER_ATTACHMENT * len(message.attachments)
    if request.tools:
        tokens += _in_tokens(len(dump(dict(request.tools))))
    return tokens


def count(text: str, calls: Iterable[ToolCall] = ()) -> int:
    characters = len(text)
    for call in calls:
        characters += len(call.name) + len(write_arguments(call.arguments))
    return _in_tokens(characters)


def _in_tokens(characters: int) -> int:
    return math.ceil(characters / _CHARACTERS_PER_TOKEN)


def context_tokens(request: Request) -> int:
    """What must fit the context window: the whole request, or the longest input to embed."""
    if APIS[request.api].has_text:
        return estimate_tokens(request)
    return max((_PER_MESSAGE + count(message.content) for message in request.messages), default=0)
