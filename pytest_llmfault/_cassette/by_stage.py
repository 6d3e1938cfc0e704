"""Finds a recorded reply for a request whose prompt differs from the recorded one.

A recording holds no stack, so a stage is known by the form of its request: the model, the tools,
the schema, the turn of the loop, and the text that does not come from the prompt.
"""

import json
import re
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from pytest_llmfault._cassette.recordings import Recording
from pytest_llmfault._model.markers import without_markers
from pytest_llmfault._model.messages import Reply, Request
from pytest_llmfault._wire import has_text

_LEAST_SHARE = 0.5  # of a request's fixed words, which a recording of its stage must have
# A template may be far shorter than the documents that are put in it. So a recording also fits if
# it begins with so many of the same words.
_OPENING_WORDS = 5


class RecordedReply(NamedTuple):
    number: int  # in the order of the file
    request: Request
    words: frozenset[str]
    opening: list[str]
    reply: Reply


class RepliesByStage:
    def __init__(self, recordings: Iterable[Recording]) -> None:
        """Errors and broken replies are left out, since they are not healthy."""
        self._by_form: dict[Hashable, list[RecordedReply]] = {}
        for number, recording in enumerate(recordings):
            request, response = recording.request, recording.response
            reply = response.reply
            if reply and reply.finish == "stop" and not response.fault and has_text(request):
                # A conversation may get this reply twice, and its tool calls then need new ids.
                calls = tuple(replace(call, id=None) for call in reply.tool_calls)
                words = _words(request)
                recorded = RecordedReply(
                    number,
                    request,
                    frozenset(words),
                    words[:_OPENING_WORDS],
                    Reply(parts=reply.parts, tool_calls=calls),
                )
                self._by_form.setdefault(_form(request), []).append(recorded)

    def __bool__(self) -> bool:
        return bool(self._by_form)

    def find(
        self, request: Request, prompts: Collection[str], used: Collection[int]
    ) -> RecordedReply | None:
        """Of recordings that fit equally well, the first that this call has not `used` is taken."""
        candidates = self._by_form.get(_form(request), [])
        fixed = _words(request, without=prompts) if candidates else []
        distinct = set(fixed)

        def share(recorded: RecordedReply) -> float:
            return len(distinct & recorded.words) / len(distinct) if distinct else 1

        def rank(recorded: RecordedReply) -> tuple[bool, float, bool, int]:
            is_new = recorded.number not in used
            order = -recorded.number if is_new else recorded.number  # The last one repeats.
            return recorded.request.messages == request.messages, share(recorded), is_new, order

        fitting = (
            each
            for each in candidates
            if share(each) >= _LEAST_SHARE or each.opening == fixed[:_OPENING_WORDS]
        )
        return max(fitting, key=rank, default=None)


def _form(request: Request) -> Hashable:
    since_the_user = takewhile(lambda each: each.role != "user", reversed(request.messages))
    return (
        request.model,
        frozenset(request.tools),
        frozenset(request.required_tools),
        request.tools_forbidden,
        json.dumps(request.schema, sort_keys=True),
        any(message.role == "system" for message in request.messages),
        sum(bool(message.tool_calls) for message in since_the_user),
    )


def _words(request: Request, without: Collection[str] = ()) -> list[str]:
    """The words of the instructions, and of the last thing that the user said."""
    texts = [message.content for message in request.messages if message.role == "system"]
    texts += [message.content for message in request.messages if message.role == "user"][-1:]
    text = without_markers("\n".join(texts), " ").casefold()
    for prompt in sorted(filter(None, without), key=len, reverse=True):
        text = text.replace(prompt.casefold(), " ")
    return re.findall(r"\w+", text)
