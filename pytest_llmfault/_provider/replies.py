"""The healthy replies that a test gives to `reply(...)`."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import Reply, Request, ToolCall
from pytest_llmfault._model.targets import Target
from pytest_llmfault._wire import has_text

Content = str | Mapping[str, Any] | ToolCall | Sequence[ToolCall]
GivenReply = Content | Callable[[Request], Content | Fault]


def as_reply(content: object) -> Reply:
    if isinstance(content, str):
        return Reply(parts=(content,))
    if isinstance(content, Mapping):
        return Reply(parts=(json.dumps(dict(content)),))
    calls = tuple(content) if isinstance(content, list | tuple) else (content,)
    tool_calls = tuple(call for call in calls if isinstance(call, ToolCall))
    if not calls or tool_calls != calls:
        raise TypeError(
            "A reply is text, a dict, a ToolCall, a list of ToolCalls, or a function of the "
            f"request that returns one of these or a fault: got {content!r}."
        )
    return Reply(tool_calls=tool_calls)


class Replies:
    def __init__(self) -> None:
        self._queues: dict[Target, list[GivenReply]] = {}

    def set(self, replies: Sequence[GivenReply], target: Target) -> None:
        self._queues[target] = list(replies)

    def take(self, request: Request, *, consume: bool) -> GivenReply | None:
        if not self._queues or not has_text(request):
            return None
        targets = [target for target in self._queues if target.matches(request)]
        if not targets:
            return None
        queue = self._queues[max(targets, key=lambda target: target.specificity)]
        return queue.pop(0) if consume and len(queue) > 1 else queue[0]
