"""Tool calls that a conversation leaves without a result, which providers reject."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.markers import stamp_for
from pytest_llmfault._model.messages import Message, Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.dialects import ORPHAN
from pytest_llmfault._wire.errors import catalogued, write_error
from pytest_llmfault._wire.hosts import LOCAL_PORTS


def orphaned_tool_calls(request: Request) -> tuple[str, ...]:
    """The ids of the calls that the conversation has moved on from without a result."""
    messages = request.messages
    ends_open = bool(messages) and messages[-1].role == "assistant"
    is_prefill = ends_open and APIS[request.api].allows_open_call(request)
    return _unanswered(messages[:-1] if is_prefill else messages)


def rejection(request: Request) -> Response | None:
    """The 400 that the provider would answer with, if any."""
    api = APIS[request.api]
    ids = orphaned_tool_calls(request)
    # A local server only fills in a chat template, and checks nothing.
    if not ids or api.is_stateful(request) or request.provider in LOCAL_PORTS.values():
        return None
    stamp = stamp_for(0, request, ORPHAN)
    response = write_error(request, ORPHAN, catalogued("bad_request"), stamp, ids=", ".join(ids))
    return replace(response, fault=faults.bad_request())


def _unanswered(messages: Sequence[Message]) -> tuple[str, ...]:
    waiting: dict[str, None] = {}
    for message in messages:
        for call in message.tool_calls:
            if call.id:
                waiting[call.id] = None
        if message.tool_call_id:
            waiting.pop(message.tool_call_id, None)
    return tuple(waiting)
