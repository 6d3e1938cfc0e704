"""The healthy replies that a test gives to `reply` and `reply_when`, or that a search makes up."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.markers import MOST_PARTS, Marker
from pytest_llmfault._model.messages import Reply, Request, ToolCall
from pytest_llmfault._model.reply_rules import FREE_TEXT, ReplyRule, RuleReply, rule_for
from pytest_llmfault._model.targets import Target
from pytest_llmfault._provider.recorded_replies import RecordedReplies
from pytest_llmfault._wire import has_text

Content = str | Mapping[str, Any] | ToolCall | Sequence[ToolCall]
GivenReply = Content | Callable[[Request], Content | Fault]


def as_reply(content: object) -> Reply:
    if isinstance(content, Reply):
        return content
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


def as_rule_reply(content: Content | None) -> RuleReply:
    if content is None:
        return None
    if callable(content):
        raise TypeError(f"reply_when() takes no function. Give {content!r} to reply().")
    reply = as_reply(content)
    return reply.tool_calls or reply.text


class Replies:
    """A reply for one target comes first, then the rules, and then a reply for every model.

    A recording of the request's stage yields to all that the test has given, but not to a rule that
    a search has made up.
    """

    def __init__(self) -> None:
        self._queues: dict[Target, list[GivenReply]] = {}
        self.rules: list[ReplyRule] = []  # the test's own
        self.recorded: RecordedReplies | None = None
        self.matched: set[str] = set()  # the patterns of the test's rules that have applied
        self.made_up_rules: Sequence[ReplyRule] = ()
        self.has_made_one_up = False  # One of the made-up rules has given a reply.
        self._taken: Counter[tuple[int | None, int]] = Counter()  # by call and rule

    def set(self, replies: Sequence[GivenReply], target: Target) -> None:
        self._queues[target] = list(replies)

    def take(self, attempt: Attempt, *, consume: bool) -> GivenReply | Reply | None:
        request = attempt.request
        has_any = self._queues or self.rules or self.recorded or self.made_up_rules
        if not has_any or not has_text(request):
            return None
        targets = (target for target in self._queues if target.matches(request))
        target = max(targets, key=lambda target: target.specificity, default=None)
        is_free = target is None and rule_for(request, self.rules) is None
        if is_free and self.recorded and (recorded := self.recorded.take(attempt, consume=consume)):
            return recorded
        if target in (None, Target()) and (reply := self._by_rule(attempt, consume)) is not None:
            return reply
        if target is None:
            return self.recorded.take(attempt, consume=consume) if self.recorded else None
        queue = self._queues[target]
        return queue.pop(0) if consume and len(queue) > 1 else queue[0]

    def _by_rule(self, attempt: Attempt, consume: bool) -> Content | None:
        rules = [*self.rules, *self.made_up_rules]
        if (index := rule_for(attempt.request, rules)) is None:
            return None
        pattern, replies = rules[index]
        if index < len(self.rules):
            self.matched.add(pattern)
        reply = replies[min(self._taken[attempt.call, index], len(replies) - 1)]
        self._taken[attempt.call, index] += consume
        self.has_made_one_up |= reply is not None and index >= len(self.rules)
        markers = (str(Marker(attempt.stamp, n % MOST_PARTS)) for n in itertools.count())
        marked: Content | None = _with_markers(reply, markers)
        return marked


def _with_markers(value: Any, markers: Iterator[str]) -> Any:
    match value:
        case str():
            first, *others = value.split(FREE_TEXT)
            return first + "".join(next(markers) + piece for piece in others)
        case ToolCall():
            return replace(value, arguments=_with_markers(value.arguments, markers))
        case Mapping():
            return {key: _with_markers(item, markers) for key, item in value.items()}
        case list() | tuple():
            return [_with_markers(item, markers) for item in value]
    return value
